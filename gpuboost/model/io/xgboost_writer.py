"""Writing of a model as XGBoost's document. gpuboost's metadata goes in one of the document's attributes."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from gpuboost.data.adapters.columns import FeatureKind
from gpuboost.data.schema import Feature, Schema
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.io.derived_metadata import derived_metadata
from gpuboost.model.model_data import ModelData
from gpuboost.model.stored_form import StoredForm
from gpuboost.model.trees import LEAF, Trees
from gpuboost.objectives.objectives import Task
from gpuboost.objectives.xgboost_config import from_config, to_config

ATTRIBUTE = "gpuboost"
FORMAT_VERSION = 3
# By XGBoost's numbers for them. UBJSON stores those that are unsigned and wider than a byte as signed.
INTEGER_TYPES = dict(enumerate(("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"), 9))
DELETED = 2**31 - 1  # In place of a pruned node's feature.

_XGBOOST_VERSION = [3, 2, 0]  # The oldest that is tested to read the file; a newer number makes it warn.
_NO_PARENT = 2**31 - 1
_IN_SIGNED_ORDER = bytes(byte ^ 0x80 for byte in range(256))
# XGBoost 3.0 and older would take a list of base scores for 0.5, and categories by their codes. They refuse
# this text after a number and quote it, while later versions and Treelite read past it.
_NEEDS_NEWER = " (this model needs XGBoost 3.1 or later)"


def to_document(model_data: ModelData, xgboost_recodes: bool = True) -> dict[str, Any]:
    """Return the document with plain lists, for JSON."""
    return _with_lists(to_typed_document(model_data, xgboost_recodes))


def to_typed_document(
    model_data: ModelData, xgboost_recodes: bool = True, restates: bool = True
) -> dict[str, Any]:
    """Return the document with NumPy arrays, for UBJSON, where XGBoost insists on each array's type.

    With `xgboost_recodes` the names of categories also go in XGBoost's own field, which Treelite refuses.
    Without `restates` all derived features are extra columns, which is small and fast, but is not what
    `encode` gives.
    """
    form = model_data.stored_form if restates else StoredForm(model_data.ensemble, model_data.schema)
    metadata = _metadata(model_data) | derived_metadata(form)
    if xgboost_recodes:
        form = _with_unused_categories(model_data, form)
    ensemble, schema = form.ensemble, form.schema
    classes = ensemble.outputs if ensemble.objective.task == Task.MULTICLASS else 0
    coded = set(model_data.coded_features)
    types = ["c" if f.kind == FeatureKind.CATEGORY or f.name in coded else "float" for f in schema.features]
    best = {"best_iteration": model_data.best_iteration, "best_score": model_data.best_score}
    categories = _categories(schema.features if xgboost_recodes else ())
    # Always, since XGBoost 3.1 and 3.2 drop their own names when they slice a model.
    metadata["categories"] = {f.name: f.categories for f in schema.features if f.categories}
    booster = _booster(ensemble, schema)
    # With an exponent, since XGBoost 3.0 and older misread a number of more than nine digits.
    base_scores = [f"{score:.8E}" for score in ensemble.base_score.tolist()]
    has_one_base_score = len(set(base_scores)) == 1
    if booster["trees"] and (categories["enc"] or not has_one_base_score):
        booster["trees"][0]["tree_param"]["num_deleted"] += _NEEDS_NEWER
    learner = {
        "attributes": {
            ATTRIBUTE: json.dumps(metadata),
            **{k: str(v) for k, v in best.items() if v is not None},
        },
        "feature_names": schema.names if schema.has_names else [],
        "feature_types": types if schema.has_names or "c" in types else [],
        "gradient_booster": {"name": "gbtree", "model": {"cats": categories, **booster}},
        "learner_model_param": {
            "base_score": base_scores[0] if has_one_base_score else f"[{','.join(base_scores)}]",
            "boost_from_average": "0",
            "num_class": str(classes),
            "num_feature": str(len(schema.features)),
            "num_target": str(1 if classes else ensemble.outputs),
        },
        "objective": to_config(ensemble.objective, ensemble.outputs),
    }
    return {"learner": learner, "version": _XGBOOST_VERSION}


def with_stored_settings(model_data: ModelData) -> ModelData:
    """Keep only the objective's parameters that a file holds.

    Further training then inherits the same ones before and after the model is saved.
    """
    ensemble = model_data.ensemble
    _, settings = from_config(to_config(ensemble.objective, ensemble.outputs))
    return replace(model_data, ensemble=replace(ensemble, settings=settings))


def _with_unused_categories(model_data: ModelData, form: StoredForm) -> StoredForm:
    """Add the categories that no training row had, which go where missing values go.

    XGBoost refuses a frame that so much as declares an unknown category.
    """
    features = model_data.schema.features
    if not any(feature.unused for feature in features):
        return form
    schema = replace(
        model_data.schema, features=tuple(replace(f, categories=f.categories + f.unused) for f in features)
    )
    return replace(form, inputs=schema, compact=replace(form.compact, trees=model_data.recoded_trees(schema)))


def _metadata(model_data: ModelData) -> dict[str, Any]:
    schema, features = model_data.schema, model_data.schema.features
    return {
        "format_version": FORMAT_VERSION,
        "classes": model_data.classes,
        "date_origins": {f.name: f.origin for f in features if f.kind == FeatureKind.DATE},
        "date_orders": {f.name: f.date_order for f in features if f.date_order},
        "date_zones": {f.name: f.has_zone for f in features if f.has_zone is not None},
        "empty_features": [f.name for f in features if f.kind == FeatureKind.EMPTY],
        "unused_categories": {f.name: f.unused for f in features if f.unused},
        "ordinal_features": [f.name for f in features if f.is_ordinal],
        "text_features": [f.name for f in features if f.is_text],
        "integer_types": {f.name: f.integer_type for f in features if f.integer_type != "int64"},
        "missing": schema.missing,
        "base_margin": schema.base_margin,
        "zeros": schema.zeros,
        "constraints": model_data.constraints,
        "custom_objective": model_data.custom_objective,
        "history": model_data.history,
        "best_iteration": model_data.best_iteration,
        "stops_at_best": model_data.stops_at_best,
        "rounds": model_data.ensemble.rounds,
        "vector_leaves": model_data.ensemble.trees.has_vector_leaves,  # For a model without trees.
    }


def _booster(ensemble: Ensemble, schema: Schema) -> dict[str, Any]:
    trees, parallel, is_pruned = ensemble.trees, ensemble.parallel_trees, ensemble.trees.is_pruned
    return {
        "gbtree_model_param": {"num_parallel_tree": str(parallel), "num_trees": str(len(trees))},
        "iteration_indptr": list(range(0, len(trees) + 1, ensemble.trees_per_round)),
        "tree_info": ensemble.output_of_trees.tolist(),
        "trees": [_tree(trees, index, len(schema.features), is_pruned) for index in range(len(trees))],
    }


def _categories(features: Sequence[Feature]) -> dict[str, Any]:
    features = features if any(feature.categories for feature in features) else ()
    segments = [0, *accumulate(len(feature.categories) for feature in features)] if features else []
    return {
        "enc": [_category_names(feature) for feature in features],
        "feature_segments": np.array(segments, np.int32),
        "sorted_idx": np.array([code for feature in features for code in _search_order(feature)], np.int32),
    }


def _category_names(feature: Feature) -> dict[str, Any]:
    if feature.categories and isinstance(feature.categories[0], int):
        values = np.array(feature.categories, feature.integer_type)
        number = next(number for number, name in INTEGER_TYPES.items() if name == feature.integer_type)
        # A list, since XGBoost 3.1 and 3.2 cannot read the unsigned arrays that they write.
        stored = values if values.itemsize == 1 else values.view(f"i{values.itemsize}")
        return {"type": number, "values": stored.tolist()}
    names = [str(category).encode() for category in feature.categories]
    offsets = [0, *accumulate(map(len, names))] if names else []
    return {"offsets": np.array(offsets, np.int32), "values": np.frombuffer(b"".join(names), np.int8)}


def _search_order(feature: Feature) -> list[int]:
    """Return the codes in the order in which XGBoost bisects them. It compares strings as signed bytes."""
    keys = [c.encode().translate(_IN_SIGNED_ORDER) if isinstance(c, str) else c for c in feature.categories]
    return sorted(range(len(keys)), key=keys.__getitem__)


def _tree(trees: Trees, index: int, features: int, is_pruned: np.ndarray) -> dict[str, Any]:
    begin, end = trees.starts[index : index + 2]
    nodes = slice(begin, end)
    left, right, pruned = trees.left[nodes], trees.right[nodes], is_pruned[nodes]
    splits = np.flatnonzero(left != LEAF)
    parents = np.where(pruned, 0, _NO_PARENT)
    parents[left[splits]] = parents[right[splits]] = splits
    category_starts = trees.category_starts[begin : end + 1]
    sizes = np.diff(category_starts)
    value = trees.value[nodes].astype(np.float32)
    conditions = np.where(left == LEAF, 0 if trees.has_vector_leaves else value, trees.threshold[nodes])
    vectors: dict[str, Any] = {}
    if trees.has_vector_leaves:  # A leaf's right child is its place among the leaves' weights.
        right = np.where(left == LEAF, np.cumsum(left == LEAF) - 1, right)
        parents[0], vectors = LEAF, {"leaf_weights": value[left == LEAF].ravel()}
    return vectors | {
        "id": index,
        "tree_param": {
            "num_deleted": str(pruned.sum()),
            "num_feature": str(features),
            "num_nodes": str(len(left)),
            "size_leaf_vector": str(value[0].size),
        },
        "left_children": left.astype(np.int32),
        "right_children": right.astype(np.int32),
        "parents": parents.astype(np.int32),
        "split_indices": np.where(pruned, DELETED, trees.feature[nodes]).astype(np.int32),
        "split_conditions": conditions.astype(np.float32),
        "split_type": (sizes > 0).astype(np.uint8),
        "default_left": (trees.missing_left[nodes] | pruned).astype(np.uint8),
        "base_weights": value.ravel(),
        "loss_changes": trees.gain[nodes].astype(np.float32),
        "sum_hessian": trees.cover[nodes].astype(np.float32),
        "categories": trees.categories[category_starts[0] : category_starts[-1]].astype(np.int32),
        "categories_nodes": np.flatnonzero(sizes).astype(np.int32),
        "categories_segments": (category_starts[:-1] - category_starts[0])[sizes > 0].astype(np.int64),
        "categories_sizes": sizes[sizes > 0].astype(np.int64),
    }


def _with_lists(part: Any) -> Any:
    if isinstance(part, dict):
        return {key: _with_lists(item) for key, item in part.items()}
    if isinstance(part, np.ndarray):
        return _floats(part) if part.dtype.kind == "f" else part.tolist()
    return [_with_lists(item) for item in part] if isinstance(part, list) else part


def _floats(values: np.ndarray) -> list[float]:
    """Round to nine digits, which identify a float32. XGBoost's reader misrounds longer numbers."""
    return [float(f"{value:.9g}") for value in values.tolist()]
