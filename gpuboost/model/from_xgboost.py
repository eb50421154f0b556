"""Reads the document that `to_xgboost` writes, and refuses one that does not hold together."""

import json
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from gpuboost.data.columns import MOST_CATEGORIES, Category, Kind
from gpuboost.data.labels import MOST_CLASSES, Classes
from gpuboost.data.lanes import MOST_LANES
from gpuboost.data.schema import Feature, Schema
from gpuboost.errors import DataError
from gpuboost.losses import OBJECTIVES
from gpuboost.losses.objectives import Task
from gpuboost.model.contents import Contents, History
from gpuboost.model.ensemble import Ensemble, is_probability
from gpuboost.model.to_xgboost import ATTRIBUTE, FORMAT_VERSION
from gpuboost.model.trees import LEAF, Trees, require

_MOST_ORIGIN = 2**62


def from_document(document: Any) -> Contents:
    learner = document["learner"]
    if ATTRIBUTE not in learner["attributes"]:
        raise DataError("gpuboost did not write it")
    ours = json.loads(learner["attributes"][ATTRIBUTE])
    _check_version(ours["format_version"])
    ensemble = _ensemble(learner)
    schema = _schema(learner, ours, ensemble.trees)
    ensemble.trees.check(np.array([len(feature.categories) for feature in schema.features]))
    # If XGBoost has trained it further, the model no longer ends at its best round.
    last = ensemble.rounds - 1
    best = last if ours["best_iteration"] == last >= 0 else None
    return Contents(ensemble, schema, _classes(ours["classes"], ensemble), _history(ours["history"]), best)


def _check_version(version: Any) -> None:
    require(type(version) is int and version >= 1, "its format version is not a version")
    require(
        version <= FORMAT_VERSION,
        f"it has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade gpuboost",
    )


def _schema(learner: Any, ours: Any, trees: Trees) -> Schema:
    count = int(learner["learner_model_param"]["num_feature"])
    require(0 < count <= MOST_LANES, f"it has {count} features")
    stored_names, origins = learner["feature_names"], ours["date_origins"]
    require(_are_all(stored_names, str), "a feature's name is not text")
    names = stored_names or [f"f{position}" for position in range(count)]
    encodings = learner["gradient_booster"]["model"]["cats"]["enc"] or [None] * count
    types = learner["feature_types"] or ["float"] * count
    require(
        len(set(names)) == len(names) == len(encodings) == len(types) == count,
        "its lists of features disagree",
    )
    empty = set(ours.get("empty_features", ()))
    require({*origins, *empty} <= set(stored_names), "it describes a feature that it lacks")
    # XGBoost may have trained it further, on rows that do have the feature.
    used = set(trees.feature[trees.left != LEAF].tolist())
    empty -= {name for position, name in enumerate(names) if position in used}
    features = tuple(
        _feature(name, _categories(encoding), origins.get(name), name in empty)
        for name, encoding in zip(names, encodings, strict=True)
    )
    require(
        [kind == "c" for kind in types] == [feature.kind == Kind.CATEGORY for feature in features],
        "its features' types and categories disagree",
    )
    return Schema(features, has_names=bool(stored_names))


def _feature(name: str, categories: tuple[Category, ...], origin: Any, is_empty: bool) -> Feature:
    require(bool(categories) + (origin is not None) + is_empty <= 1, f"its feature {name!r} has two types")
    if origin is not None:
        require(type(origin) is int and abs(origin) < _MOST_ORIGIN, "a date's origin is out of range")
        return Feature(name, Kind.DATE, origin=origin)
    return Feature(name, Kind.CATEGORY if categories else Kind.EMPTY if is_empty else Kind.NUMBER, categories)


def _categories(encoding: Any) -> tuple[Category, ...]:
    if encoding is None:
        return ()
    if "offsets" in encoding:
        text, offsets = _array(encoding["values"], np.int8).tobytes(), encoding["offsets"] or [0]
        # Spans that overlapped could make a small file's names fill the memory.
        in_order = offsets == sorted(offsets) and (offsets[0], offsets[-1]) == (0, len(text))
        require(in_order, "the names of its categories are out of order")
        categories = [text[begin:end].decode() for begin, end in pairwise(offsets)]
    else:
        categories = _array(encoding["values"], np.int64).tolist()
    require(len(categories) <= MOST_CATEGORIES, f"a feature has more than {MOST_CATEGORIES:,} categories")
    require(len(set(categories)) == len(categories), "a feature has a category twice")
    return tuple(categories)


def _ensemble(learner: Any) -> Ensemble:
    name, booster = learner["objective"]["name"], learner["gradient_booster"]["model"]
    require(name in OBJECTIVES, f"its objective {name!r} is unknown to this release")
    require(learner["gradient_booster"]["name"] == "gbtree", "its booster is not gbtree")
    base_score = _base_score(learner["learner_model_param"], OBJECTIVES[name].task)
    trees, sizes = booster["trees"], booster["gbtree_model_param"]
    in_turn = list(range(len(base_score))) * (len(trees) // len(base_score))
    require(
        booster["tree_info"] == in_turn
        and len(in_turn) == len(trees) == int(sizes["num_trees"])
        and booster["iteration_indptr"] == list(range(0, len(trees) + 1, len(base_score))),
        "its rounds are incomplete",
    )
    return Ensemble(_trees(trees), name, base_score)


def _base_score(settings: Any, task: Task) -> np.ndarray:
    base_score, classes = _array(json.loads(settings["base_score"]), np.float32), int(settings["num_class"])
    require(classes <= MOST_CLASSES, f"it has more than {MOST_CLASSES:,} classes")
    fits = len(base_score) == classes >= 2 if task == Task.MULTICLASS else len(base_score) == 1
    require(fits and int(settings["num_target"]) == 1, "its outputs and classes disagree")
    in_range = (
        is_probability(base_score) if task in (Task.BINARY, Task.PROBABILITY) else np.isfinite(base_score)
    )
    require(in_range, "its base_score is out of range")
    return base_score


def _trees(trees: Sequence[Any]) -> Trees:
    sizes = [int(tree["tree_param"]["num_nodes"]) for tree in trees]
    require([tree["id"] for tree in trees] == list(range(len(trees))), "its trees are out of order")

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
    bounds = [0, *accumulate(tree["categories_sizes"])]
    # Sets that overlapped could make a small file fill the memory.
    require(
        tree["categories_nodes"] == nodes
        and tree["categories_segments"] == bounds[:-1] == sorted(set(bounds))[:-1]
        and (len(bounds) - 1, bounds[-1]) == (len(nodes), len(tree["categories"])),
        "a tree's categories disagree",
    )
    return [tree["categories"][begin:end] for begin, end in pairwise(bounds)]


def _classes(stored: Any, ensemble: Ensemble) -> Classes | None:
    expected = {Task.BINARY: 2, Task.MULTICLASS: ensemble.outputs}.get(ensemble.objective.task, 0)
    require(len(stored or ()) == expected, "its classes do not suit its objective")
    if not stored:
        return None
    are_integers = _are_all(stored, int) and all(-(2**63) <= label < 2**63 for label in stored)
    require(
        are_integers or _are_all(stored, bool) or _are_all(stored, str), "its classes are not of one type"
    )
    require(len(set(stored)) == len(stored), "it has a class twice")
    return tuple(stored)


def _history(stored: Any) -> History:
    scores = [values for metrics in stored.values() for values in metrics.values()]
    require(all(_are_all(values, float) for values in scores), "its history is not lists of numbers")
    return stored


def _are_all(items: Any, kind: type) -> bool:
    if kind is str:
        "".join(item for item in items if type(item) is str).encode()  # JSON can spell what UTF-8 cannot.
    return type(items) is list and all(type(item) is kind for item in items)


def _array(items: Any, dtype: type) -> np.ndarray:
    # NumPy would parse text, and cut 1.5 down to a child's number.
    allowed = {int, float} if dtype is np.float32 else {int}
    require(type(items) is list and set(map(type, items)) <= allowed, "a list of numbers is malformed")
    with np.errstate(over="ignore"):  # What overflows is refused as not finite.
        return np.array(items, dtype)
