"""Reads the document that `to_xgboost` writes, and refuses one that does not hold together."""

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from gpuboost.data.columns import Category, Kind
from gpuboost.data.labels import Classes
from gpuboost.data.lanes import MOST_LANES
from gpuboost.data.schema import Feature, Schema
from gpuboost.errors import DataError
from gpuboost.losses import OBJECTIVES
from gpuboost.losses.objectives import Task
from gpuboost.model.contents import Contents
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.to_xgboost import ATTRIBUTE, FORMAT_VERSION
from gpuboost.model.trees import LEAF, Trees, require


def from_document(document: Any) -> Contents:
    learner = document["learner"]
    if ATTRIBUTE not in learner["attributes"]:
        raise DataError("gpuboost did not write it")
    ours = json.loads(learner["attributes"][ATTRIBUTE])
    if ours["format_version"] != FORMAT_VERSION:
        raise DataError(
            f"it has format version {ours['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade gpuboost"
        )
    schema, ensemble = _schema(learner, ours["date_origins"]), _ensemble(learner)
    ensemble.trees.check(np.array([len(feature.categories) for feature in schema.features]))
    # If XGBoost has trained it further, the model no longer ends at its best round.
    best = ours["best_iteration"] if ours["best_iteration"] == ensemble.rounds - 1 else None
    return Contents(ensemble, schema, _classes(ours["classes"], ensemble), ours["history"], best)


def _schema(learner: Any, origins: dict[str, int]) -> Schema:
    count = int(learner["learner_model_param"]["num_feature"])
    require(0 < count <= MOST_LANES, f"it has {count} features")
    names = [str(name) for name in learner["feature_names"]] or [f"f{position}" for position in range(count)]
    encodings = learner["gradient_booster"]["model"]["cats"]["enc"] or [None] * count
    require(len(set(names)) == len(names) == len(encodings) == count, "its lists of features disagree")
    features = []
    for name, encoding in zip(names, encodings, strict=True):
        categories = _categories(encoding) if encoding else ()
        kind = Kind.CATEGORY if categories else Kind.DATE if name in origins else Kind.NUMBER
        features.append(Feature(name, kind, categories, int(origins.get(name, 0))))
    return Schema(tuple(features), has_names=bool(learner["feature_names"]))


def _categories(encoding: Any) -> tuple[Category, ...]:
    if "offsets" not in encoding:
        return tuple(int(value) for value in encoding["values"])
    text = np.array(encoding["values"], np.int8).tobytes()
    return tuple(text[begin:end].decode() for begin, end in pairwise(encoding["offsets"]))


def _ensemble(learner: Any) -> Ensemble:
    name, booster = learner["objective"]["name"], learner["gradient_booster"]["model"]
    require(name in OBJECTIVES, f"its objective {name!r} is unknown to this release")
    task, classes = OBJECTIVES[name].task, int(learner["learner_model_param"]["num_class"])
    base_score = _array(json.loads(learner["learner_model_param"]["base_score"]), np.float32)
    outputs = len(base_score)
    require(
        outputs == classes >= 2 if task == Task.MULTICLASS else outputs == 1,
        "its outputs and classes disagree",
    )
    least, most = (0, 1) if task in (Task.BINARY, Task.PROBABILITY) else (-np.inf, np.inf)
    require((least < base_score) & (base_score < most), "its base_score is out of range")
    in_turn = list(range(outputs)) * (len(booster["trees"]) // outputs)
    require(
        booster["tree_info"] == in_turn and len(in_turn) == len(booster["trees"]), "its rounds are incomplete"
    )
    return Ensemble(_trees(booster["trees"]), name, base_score)


def _trees(trees: Sequence[Any]) -> Trees:
    sizes = [len(tree["left_children"]) for tree in trees]

    def joined(key: str, dtype: type) -> np.ndarray:
        require([len(tree[key]) for tree in trees] == sizes, f"a tree's {key} has the wrong length")
        return _array([item for tree in trees for item in tree[key]], dtype)

    left, conditions = joined("left_children", np.int32), joined("split_conditions", np.float32)
    is_categorical = joined("split_type", np.int32) != 0
    sets = [found for tree in trees for found in _category_sets(tree)]
    category_counts = np.zeros(len(left), np.int64)
    category_counts[is_categorical] = [len(found) for found in sets]
    return Trees(
        starts=np.cumulative_sum(sizes, dtype=np.int64, include_initial=True),
        left=left,
        right=joined("right_children", np.int32),
        feature=joined("split_indices", np.int32),
        threshold=np.where((left == LEAF) | is_categorical, 0, conditions),
        missing_left=joined("default_left", np.int32) != 0,
        value=np.where(left == LEAF, conditions, joined("base_weights", np.float32)),
        gain=joined("loss_changes", np.float32),
        cover=joined("sum_hessian", np.float32),
        category_starts=np.cumulative_sum(category_counts, include_initial=True),
        categories=_array([category for found in sets for category in found], np.int32),
    )


def _category_sets(tree: Any) -> list[list[int]]:
    nodes = [node for node, kind in enumerate(tree["split_type"]) if kind]
    spans = list(zip(tree["categories_segments"], tree["categories_sizes"], strict=True))
    fits = all(0 <= begin < begin + size <= len(tree["categories"]) for begin, size in spans)
    require(
        tree["categories_nodes"] == nodes and len(spans) == len(nodes) and fits,
        "a tree's categories disagree",
    )
    return [tree["categories"][begin : begin + size] for begin, size in spans]


def _classes(stored: Any, ensemble: Ensemble) -> Classes | None:
    expected = {Task.BINARY: 2, Task.MULTICLASS: ensemble.outputs}.get(ensemble.objective.task, 0)
    require(len(stored or ()) == expected, "its classes do not suit its objective")
    return tuple(stored) if stored else None


def _array(items: Any, dtype: type) -> np.ndarray:
    with np.errstate(over="ignore"):  # What overflows is refused as not finite.
        array: np.ndarray = np.array(items, dtype)
    require(array.ndim == 1, "a list of numbers holds something else")
    return array
