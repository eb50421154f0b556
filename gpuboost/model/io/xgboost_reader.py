"""Reading of XGBoost's model document, whether gpuboost or XGBoost wrote it.

A file is untrusted input, so a document whose parts disagree is refused. gpuboost's metadata is JSON text in
one of the document's attributes. A file of format version 1 lacks much of it, and one of XGBoost's all.
"""

import json
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from gpuboost.data.adapters.columns import MAX_CATEGORIES, Category, FeatureKind
from gpuboost.data.binning.bin_columns import MAX_BIN_COLUMNS
from gpuboost.data.diagnostics import warn
from gpuboost.data.ingest.labels import MAX_CLASSES, Classes
from gpuboost.data.io.csv.dates import DATE_ORDERS
from gpuboost.data.schema import Feature, Schema
from gpuboost.data.zeros import ZeroStorage
from gpuboost.model.ensemble import FOREST_OBJECTIVE, Ensemble
from gpuboost.model.io.derived_metadata import extra_column_count, fitted_to, read_compact
from gpuboost.model.io.tree_reader import (
    are_all,
    are_integers,
    has_vector_leaves,
    read_array,
    read_integers,
    read_trees,
)
from gpuboost.model.io.xgboost_writer import ATTRIBUTE, FORMAT_VERSION, INTEGER_TYPES
from gpuboost.model.model_data import History, ModelData
from gpuboost.model.stored_form import category_counts
from gpuboost.model.trees import LEAF, MAX_CODES, Trees, require
from gpuboost.objectives import OBJECTIVES, Objective
from gpuboost.objectives.objectives import Task
from gpuboost.objectives.xgboost_config import from_config

_MAX_ORIGIN = 2**62
_UNSIGNED_BITS = {12: 16, 14: 32}  # By XGBoost's number for the type. UBJSON stores these as signed.
_FIRST_WITH_FULL_NAMES = [3, 3]  # Before it, XGBoost measured a category's name in characters, not bytes.


def from_document(document: Any) -> ModelData:
    """Return the model in a parsed JSON or UBJSON document, or raise `DataError`."""
    learner = document["learner"]
    has_metadata = ATTRIBUTE in learner["attributes"]
    metadata = json.loads(learner["attributes"][ATTRIBUTE]) if has_metadata else {}
    if has_metadata:
        _check_version(metadata["format_version"])
    booster = _booster(learner["gradient_booster"])
    ensemble, encodings = _ensemble(learner, booster, metadata), booster.get("cats", {"enc": []})["enc"]
    if not has_metadata:
        _check_untruncated_names(encodings, document["version"])
        metadata = _default_metadata(ensemble)
    schema = _schema(learner, () if metadata.get("categories") else encodings, metadata, ensemble.trees)
    if metadata.get("categories") and encodings:
        _check_same_codes(schema, encodings, document["version"])
    ensemble, schema = read_compact(ensemble, schema, metadata)
    ensemble.trees.check_nodes(_counts_of_all(schema, ensemble))
    classes, history = _classes(metadata["classes"], ensemble), _history(metadata["history"])
    model_data = ModelData(
        ensemble=ensemble, schema=schema, classes=classes, history=history, best_iteration=None
    )
    model_data = _with_metadata(model_data, metadata, learner["attributes"])
    model_data.ensemble.trees.check_set_memory()  # Only now, since unused categories widen the sets.
    derived = fitted_to(ensemble.derived, model_data.schema, metadata)
    return replace(model_data, ensemble=replace(model_data.ensemble, derived=derived))


def _counts_of_all(schema: Schema, ensemble: Ensemble) -> np.ndarray:
    """Return the number of categories of each input, and 0 for each derived feature."""
    return np.pad(category_counts(schema), (0, len(ensemble.derived)))


def _default_metadata(ensemble: Ensemble) -> dict[str, Any]:
    return {
        "classes": list(range(_class_count(ensemble))),
        "date_origins": {},
        "history": {},
        "best_iteration": None,
    }


def _check_untruncated_names(encodings: Any, version: Any) -> None:
    if read_integers(version) < _FIRST_WITH_FULL_NAMES:
        require(
            all(
                min(read_integers(each["values"]), default=0) >= 0 for each in encodings if "offsets" in each
            ),
            "the XGBoost that trained it cut short the names of categories that are not ASCII. "
            "Train it with XGBoost 3.4 or later",
        )


def _check_same_codes(schema: Schema, encodings: Any, version: Any) -> None:
    """Refuse a model that XGBoost has trained further with other category codes.

    XGBoost then stores the new frame's categories without comparing them with the old ones.
    """
    has_full_names = read_integers(version) >= _FIRST_WITH_FULL_NAMES
    for feature, encoding in zip(schema.features, encodings, strict=True):
        if has_full_names or all(str(category).isascii() for category in feature.categories):
            require(
                _categories(encoding) == feature.categories,
                f"XGBoost trained it further with other codes for the categories of {feature.name!r}. "
                "Train on model.encode(X), or from a file that was saved without xgboost_recodes=False",
            )


def _check_version(version: Any) -> None:
    require(type(version) is int and version >= 1, "its format version is not a version")
    require(
        version <= FORMAT_VERSION,
        f"it has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade gpuboost",
    )


def _schema(learner: Any, encodings: Any, metadata: Any, trees: Trees) -> Schema:
    count = int(learner["learner_model_param"]["num_feature"])
    require(0 < count - extra_column_count(metadata) <= MAX_BIN_COLUMNS, f"it has {count} features")
    stored_names, origins = learner.get("feature_names", []), metadata["date_origins"]
    require(are_all(stored_names, str), "a feature's name is not text")
    names = stored_names or [f"f{position}" for position in range(count)]
    encodings, stored_types = encodings or [None] * count, learner.get("feature_types")
    types = stored_types or ["float"] * count
    require(
        len(set(names)) == len(names) == len(encodings) == len(types) == count,
        "its lists of features disagree",
    )
    empty = set(metadata.get("empty_features", ()))
    listed = metadata.get("categories", {})
    require(
        {*origins, *empty} <= set(stored_names) and listed.keys() <= set(names),
        "it describes a feature that it lacks",
    )
    # XGBoost may have trained it further, on rows that do have the feature.
    used = set(trees.feature[trees.left != LEAF].tolist())
    empty -= {name for position, name in enumerate(names) if position in used}
    features = tuple(
        _feature(
            name,
            _listed(listed[name]) if name in listed else _categories(encoding),
            origins.get(name),
            name in empty,
        )
        for name, encoding in zip(names, encodings, strict=True)
    )
    # A categorical feature whose categories have no names stays a number: its code.
    is_marked = np.array([kind == "c" for kind in types])
    require(
        all(is_marked[at] for at, feature in enumerate(features) if feature.categories)
        and (not stored_types or is_marked[trees.feature[trees.is_categorical]].all()),
        "its features' types and categories disagree",
    )
    has_threshold = (trees.left != LEAF) & ~trees.is_categorical
    require(
        not (
            trees.has_vector_leaves and np.isin(trees.feature[has_threshold], np.flatnonzero(is_marked)).any()
        ),
        "some categorical splits have no categories. XGBoost 3.2 and earlier drop them when they save or "
        "copy vector leaves, so use the original file",
    )
    features = tuple(
        _with_integer_type(feature, INTEGER_TYPES[encoding["type"]])
        if encoding and "type" in encoding
        else feature
        for feature, encoding in zip(features, encodings, strict=True)
    )
    return Schema(features, has_names=bool(stored_names))


def _feature(name: str, categories: tuple[Category, ...], origin: Any, is_empty: bool) -> Feature:
    require(
        [bool(categories), origin is not None, is_empty].count(True) <= 1,
        f"its feature {name!r} has two types",
    )
    if origin is not None:
        require(type(origin) is int and abs(origin) < _MAX_ORIGIN, "a date's origin is out of range")
        return Feature(name, FeatureKind.DATE, origin=origin)
    return Feature(
        name,
        FeatureKind.CATEGORY if categories else FeatureKind.EMPTY if is_empty else FeatureKind.NUMBER,
        categories,
    )


def _categories(encoding: Any) -> tuple[Category, ...]:
    if encoding is None:
        return ()
    if "offsets" in encoding:
        text, offsets = (
            read_array(encoding["values"], np.int8).tobytes(),
            read_integers(encoding["offsets"]) or [0],
        )
        # Spans that overlapped could make a small file's names fill the memory.
        in_order = offsets == sorted(offsets) and (offsets[0], offsets[-1]) == (0, len(text))
        require(in_order, "the names of its categories are out of order")
        categories: list[Any] = [text[begin:end].decode() for begin, end in pairwise(offsets)]
    else:
        categories = read_integers(encoding["values"])
        if bits := _UNSIGNED_BITS.get(encoding["type"]):
            categories = [category % 2**bits for category in categories]
    return _distinct(categories)


def _listed(stored: Any) -> tuple[Category, ...]:
    require(are_integers(stored) or are_all(stored, str), "a feature's categories are not of one type")
    return _distinct(stored)


def _distinct(categories: list[Any]) -> tuple[Category, ...]:
    require(len(categories) <= MAX_CATEGORIES, f"a feature has more than {MAX_CATEGORIES:,} categories")
    require(len(set(categories)) == len(categories), "a feature has a category twice")
    return tuple(categories)


def _booster(stored: Any) -> Any:
    """Return the part with the trees. Up to XGBoost 3.2, DART wraps it and keeps its weights outside."""
    if stored["name"] == "dart":
        return stored["gbtree"]["model"] | {"weight_drop": stored["weight_drop"]}
    require(stored["name"] == "gbtree", f"its booster is {stored['name']}, and gpuboost has only trees")
    return stored["model"]


def _ensemble(learner: Any, booster: Any, metadata: Any) -> Ensemble:
    name, settings = from_config(learner["objective"])
    require(name in OBJECTIVES, f"its objective {name!r} is unknown to this release")
    base_score = _base_score(learner["learner_model_param"], OBJECTIVES[name])
    stored, outputs = booster["trees"], len(base_score)
    has_vectors = has_vector_leaves(stored, outputs) if stored else metadata.get("vector_leaves") is True
    trees = read_trees(stored, booster.get("weight_drop", []), outputs if has_vectors else 1)
    return Ensemble(
        trees=trees,
        objective_name=name,
        base_score=base_score,
        settings=settings,
        parallel_trees=_parallel_trees(booster, 1 if has_vectors else outputs),
    )


def _parallel_trees(booster: Any, groups: int) -> int:
    """Return the trees in each of a round's `groups`: one for each output, or just one for vector leaves."""
    count, sizes = len(booster["trees"]), booster["gbtree_model_param"]
    output_of = read_integers(booster["tree_info"])
    require(count == len(output_of) == int(sizes["num_trees"]), "its rounds are incomplete")
    parallel = int(sizes.get("num_parallel_tree", 1))
    require(1 <= parallel < 2**31, "its num_parallel_tree is out of range")
    round_starts = list(range(0, count + 1, groups * parallel))
    require(
        round_starts[-1] == count
        and read_integers(booster.get("iteration_indptr", round_starts)) == round_starts
        and output_of == [tree // parallel % groups for tree in range(count)],
        "its rounds do not all have the same number of trees for each output",
    )
    return parallel


def _base_score(settings: Any, objective: Objective) -> np.ndarray:
    classes, targets = int(settings["num_class"]), int(settings.get("num_target", 1))
    outputs = max(classes, targets)
    require(outputs <= MAX_CLASSES, f"it has more than {MAX_CLASSES:,} classes or targets")
    stored = json.loads(settings["base_score"])  # One number for all outputs, before XGBoost 3.1.
    base_score = read_array(stored if type(stored) is list else [stored], np.float32)
    fits = classes >= 2 and targets == 1 if objective.task == Task.MULTICLASS else targets >= 1
    require(fits and len(base_score) in (1, outputs), "its outputs and classes disagree")
    in_range = bool(np.isfinite(base_score).all()) and objective.link.base_scores.holds(base_score)
    require(in_range, "its base_score is out of range")
    return np.resize(base_score, outputs)


def _class_count(ensemble: Ensemble) -> int:
    return {Task.BINARY: 2, Task.MULTICLASS: ensemble.outputs}.get(ensemble.objective.task, 0)


def _classes(stored: Any, ensemble: Ensemble) -> Classes | None:
    is_forest = stored and ensemble.objective_name == FOREST_OBJECTIVE and ensemble.outputs != 2
    count = max(ensemble.outputs, 2) if is_forest else _class_count(ensemble)
    require(len(stored or ()) == count, "its classes do not suit its objective")
    if not stored:
        return None
    require(
        are_integers(stored) or are_all(stored, bool) or are_all(stored, str),
        "its classes are not of one type",
    )
    require(len(set(stored)) == len(stored), "it has a class twice")
    return tuple(stored)


def _history(stored: Any) -> History:
    scores = [values for metrics in stored.values() for values in metrics.values()]
    require(all(are_all(values, float) for values in scores), "its history is not lists of numbers")
    return stored


def _with_metadata(model_data: ModelData, metadata: Any, attributes: Any) -> ModelData:
    """Add how the input was read and how the model is to be used. `attributes` are XGBoost's own."""
    custom_objective = metadata.get("custom_objective")
    require(type(custom_objective) in (str, type(None)), "the name of its objective is not text")
    model_data = replace(
        model_data,
        schema=_with_input_options(model_data.schema, metadata),
        constraints=_constraints(metadata.get("constraints", {}), len(model_data.schema.features)),
        custom_objective=custom_objective,
    )
    return _with_best_round(_with_unused_categories(model_data, metadata), metadata, attributes)


def _with_integer_type(feature: Feature, name: Any) -> Feature:
    require(name in INTEGER_TYPES.values(), "the type of a feature's categories is unknown")
    lowest, highest = np.iinfo(name).min, np.iinfo(name).max
    fits = all(isinstance(one, str) or lowest <= one <= highest for one in feature.categories)
    require(fits, "a category does not fit its type")
    return replace(feature, integer_type=name)


def _with_input_options(schema: Schema, metadata: Any) -> Schema:
    orders, zones, types = (metadata.get(key, {}) for key in ("date_orders", "date_zones", "integer_types"))
    ordinals, texts = (set(metadata.get(key, ())) for key in ("ordinal_features", "text_features"))
    require(all(order in DATE_ORDERS for order in orders.values()), "a date's order is unknown")
    require(are_all([*zones.values()], bool), "a date's zone is neither true nor false")
    features, described = list(schema.features), {*zones, *types, *ordinals, *texts}
    for position, feature in enumerate(features):
        if (name := feature.name) in described:
            features[position] = replace(
                _with_integer_type(feature, types.get(name, feature.integer_type)),
                has_zone=zones.get(name),
                is_text=name in texts,
                is_ordinal=name in ordinals and bool(feature.categories),
            )
    missing, margin, zeros = metadata.get("missing"), metadata.get("base_margin"), metadata.get("zeros")
    require(missing is None or (type(missing) is float and missing == missing), "its missing is not a number")
    require(margin is None or are_all(margin, str), "the names of its base margin are not text")
    return replace(
        schema,
        features=tuple(features),
        missing=missing,
        base_margin=None if margin is None else tuple(margin),
        zeros=None if zeros is None else ZeroStorage(zeros),
    ).with_date_orders(orders)


def _with_unused_categories(model_data: ModelData, metadata: Any) -> ModelData:
    """Set apart the unused categories, which the file may list after the others.

    They stay ordinary categories if XGBoost has added trees, which may use them.
    """
    listed, trees = metadata.get("unused_categories"), model_data.ensemble.trees
    if not listed or metadata["rounds"] != model_data.ensemble.rounds:
        return model_data
    features = list(model_data.schema.features)
    for position, feature in enumerate(features):
        if unused := set(listed.get(feature.name, ())):
            used = tuple(one for one in feature.categories if one not in unused)
            require(
                bool(used) and feature.categories[: len(used)] == used,
                "its unused categories do not come last",
            )
            features[position] = replace(feature, categories=used).with_declared(unused)
    schema = replace(model_data.schema, features=tuple(features))
    counts = _counts_of_all(schema, model_data.ensemble)
    trees = trees.with_categories_below(np.where(counts > 0, counts, MAX_CODES))
    trees.check_nodes(counts)
    return replace(model_data, schema=schema, ensemble=replace(model_data.ensemble, trees=trees))


def _with_best_round(model_data: ModelData, metadata: Any, attributes: Any) -> ModelData:
    best, rounds, stops = (
        metadata["best_iteration"],
        model_data.ensemble.rounds,
        metadata.get("stops_at_best") is True,
    )
    if attributes.get("best_iteration", str(best)) != str(best):  # XGBoost has stopped it early.
        best, stops = int(attributes["best_iteration"]), True
        if "scikit_learn" not in attributes and 0 <= 2 * (best + 1) < rounds:
            # XGBoost keeps that attribute when it trains a model further, so nothing tells if it still holds.
            warn(
                f"XGBoost marked round {best} of this model's {rounds} as its best, so the later ones are "
                "left out. If it was trained further after that, first call "
                "`booster.set_attr(best_iteration=None)`."
            )
    elif type(best) is not int or metadata.get("rounds", best + 1) != rounds:
        return model_data  # If XGBoost has trained it further since we wrote it, the best round is not known.
    if not 0 <= best < rounds:
        return model_data
    score = float(attributes["best_score"]) if stops and "best_score" in attributes else None
    return replace(model_data, best_iteration=best, best_score=score, stops_at_best=stops)


def _constraints(stored: Any, features: int) -> dict[str, list[Any]]:
    signs, groups = stored.get("monotone_constraints", []), stored.get("interaction_constraints", [])
    require(
        stored.keys() <= {"monotone_constraints", "interaction_constraints"}
        and are_integers(signs)
        and len(signs) in (0, features)
        and set(signs) <= {-1, 0, 1}
        and are_all(groups, list)
        and all(are_integers(group) and all(0 <= one < features for one in group) for group in groups),
        "its constraints do not suit its features",
    )
    return stored
