"""Writes a model as XGBoost's JSON document. What is ours alone goes in one of its attributes."""

import json
from itertools import accumulate
from typing import Any

import numpy as np

from gpuboost.data.columns import Kind
from gpuboost.data.schema import Feature, Schema
from gpuboost.losses.objectives import Task
from gpuboost.model.contents import Contents
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.trees import LEAF, Trees

ATTRIBUTE = "gpuboost"
FORMAT_VERSION = 1

_XGBOOST_VERSION = [3, 2, 0]  # The oldest that is tested to read the file; a newer number makes it warn.
_NO_PARENT = 2**31 - 1
_INT64_TYPE = 15  # XGBoost's number for it.


def to_document(contents: Contents) -> dict[str, Any]:
    ensemble, schema = contents.ensemble, contents.schema
    classes = ensemble.outputs if ensemble.objective.task == Task.MULTICLASS else 0
    types = ["c" if feature.kind == Kind.CATEGORY else "float" for feature in schema.features]
    settings = {"softmax_multiclass_param": {"num_class": str(classes)}} if classes else _REGRESSION_SETTINGS
    best = {} if contents.best_iteration is None else {"best_iteration": str(contents.best_iteration)}
    learner = {
        "attributes": {ATTRIBUTE: json.dumps(_our_part(contents)), **best},
        "feature_names": schema.names if schema.has_names else [],
        "feature_types": types if schema.has_names else [],
        "gradient_booster": {"name": "gbtree", "model": _booster(ensemble, schema)},
        "learner_model_param": {
            "base_score": json.dumps(_floats(ensemble.base_score), separators=(",", ":")),
            "boost_from_average": "0",
            "num_class": str(classes),
            "num_feature": str(len(schema.features)),
            "num_target": "1",
        },
        "objective": {"name": ensemble.objective_name, **settings},
    }
    return {"learner": learner, "version": _XGBOOST_VERSION}


_REGRESSION_SETTINGS = {"reg_loss_param": {"scale_pos_weight": "1"}}


def _our_part(contents: Contents) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "classes": contents.classes,
        "date_origins": {f.name: f.origin for f in contents.schema.features if f.kind == Kind.DATE},
        "empty_features": [f.name for f in contents.schema.features if f.kind == Kind.EMPTY],
        "history": contents.history,
        "best_iteration": contents.best_iteration,
    }


def _booster(ensemble: Ensemble, schema: Schema) -> dict[str, Any]:
    trees = ensemble.trees
    return {
        "cats": _categories(schema),
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": list(range(0, len(trees) + 1, ensemble.outputs)),
        "tree_info": [index % ensemble.outputs for index in range(len(trees))],
        "trees": [_tree(trees, index, len(schema.features)) for index in range(len(trees))],
    }


def _categories(schema: Schema) -> dict[str, Any]:
    if not any(feature.categories for feature in schema.features):
        return {"enc": [], "feature_segments": [], "sorted_idx": []}
    return {
        "enc": [_category_names(feature) for feature in schema.features],
        "feature_segments": [0, *accumulate(len(feature.categories) for feature in schema.features)],
        "sorted_idx": [code for feature in schema.features for code in _search_order(feature)],
    }


def _category_names(feature: Feature) -> dict[str, Any]:
    if feature.categories and isinstance(feature.categories[0], int):
        return {"type": _INT64_TYPE, "values": list(feature.categories)}
    names = [str(category).encode() for category in feature.categories]
    offsets = [0, *accumulate(map(len, names))] if names else []
    return {"offsets": offsets, "values": np.frombuffer(b"".join(names), np.int8).tolist()}


def _search_order(feature: Feature) -> list[int]:
    """XGBoost finds a category by bisection, and compares text as signed bytes."""
    keys = [
        np.frombuffer(c.encode(), np.int8).tolist() if isinstance(c, str) else [c] for c in feature.categories
    ]
    return sorted(range(len(keys)), key=keys.__getitem__)


def _tree(trees: Trees, index: int, features: int) -> dict[str, Any]:
    begin, end = trees.starts[index : index + 2]
    nodes = slice(begin, end)
    left, right = trees.left[nodes], trees.right[nodes]
    splits = np.flatnonzero(left != LEAF)
    parents = np.full(len(left), _NO_PARENT)
    parents[left[splits]] = parents[right[splits]] = splits
    category_starts = trees.category_starts[begin : end + 1]
    sizes = np.diff(category_starts)
    return {
        "id": index,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(features),
            "num_nodes": str(len(left)),
            "size_leaf_vector": "1",
        },
        "left_children": left.tolist(),
        "right_children": right.tolist(),
        "parents": parents.tolist(),
        "split_indices": trees.feature[nodes].tolist(),
        "split_conditions": _floats(np.where(left == LEAF, trees.value[nodes], trees.threshold[nodes])),
        "split_type": (sizes > 0).astype(int).tolist(),
        "default_left": trees.missing_left[nodes].astype(int).tolist(),
        "base_weights": _floats(trees.value[nodes]),
        "loss_changes": _floats(trees.gain[nodes]),
        "sum_hessian": _floats(trees.cover[nodes]),
        "categories": trees.categories[category_starts[0] : category_starts[-1]].tolist(),
        "categories_nodes": np.flatnonzero(sizes).tolist(),
        "categories_segments": (category_starts[:-1] - category_starts[0])[sizes > 0].tolist(),
        "categories_sizes": sizes[sizes > 0].tolist(),
    }


def _floats(values: np.ndarray) -> list[float]:
    """Nine digits name a float32 exactly; XGBoost's reader misrounds longer numbers."""
    return [float(f"{value:.9g}") for value in values.tolist()]
