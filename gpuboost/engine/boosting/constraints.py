"""Validates constraints and the features' weights, and turns them into tables by feature."""

import ast
from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from gpuboost.data.schema import Schema
from gpuboost.errors import DataError
from gpuboost.model.trees import LEAF, Trees
from gpuboost.validation import number

FeatureKey: TypeAlias = int | str  # A position or a name.
MonotoneConstraints: TypeAlias = tuple[tuple[FeatureKey, int], ...]
InteractionConstraints: TypeAlias = tuple[tuple[FeatureKey, ...], ...]
FeatureWeights: TypeAlias = tuple[tuple[FeatureKey, float], ...]


def check_monotone_constraints(name: str, value: Any) -> MonotoneConstraints:
    """Validate a list, a dict or a string of signs, and return pairs of a feature and its sign."""
    given = _parsed(value)
    given = [given] if isinstance(given, Real) else given  # "(1)"
    items: list[tuple[Any, Any]] = list(
        given.items() if isinstance(given, Mapping) else enumerate(given) if _is_list(given) else [(0, None)]
    )
    if not all(_is_key(key) and isinstance(sign, Real) and sign in (-1, 0, 1) for key, sign in items):
        raise DataError(
            f"{name} must give -1, 0 or 1 for each feature, in a list or in a dict by name; got {value!r}."
        )
    return tuple((_plain(key), int(sign)) for key, sign in items)


def check_interaction_constraints(name: str, value: Any) -> InteractionConstraints:
    """Validate lists of features, or a string of them, and return each non-empty one sorted."""
    given = _parsed(value)
    groups = [list(group) if _is_list(group) else [None] for group in given] if _is_list(given) else [[None]]
    if not all(_is_key(key) for group in groups for key in group):
        raise DataError(
            f'{name} must be lists of names or positions, such as [["a", "b"], ["c"]]; got {value!r}.'
        )
    return tuple(tuple(sorted(map(_plain, group), key=repr)) for group in groups if group)


def check_feature_weights(name: str, value: Any) -> FeatureWeights:
    """Validate a list of weights, or a dict or series of them by name, and return pairs."""
    if not (_is_list(value) or isinstance(value, Mapping)):
        raise DataError(
            f"{name} must be a list with a weight for each feature, or a dict by name; got {value!r}."
        )
    has_names = hasattr(value, "items") and all(isinstance(key, str) for key, _ in value.items())
    if isinstance(value, Mapping) and not has_names:
        raise DataError(f"The keys of {name} must be the features' names; got {value!r}.")
    items = value.items() if has_names else enumerate(value)
    return tuple((_plain(key), number(0)(f"Each of {name}", weight)) for key, weight in items)


def weight_table(weights: FeatureWeights, schema: Schema) -> np.ndarray:
    """Return each feature's weight in column sampling, as float64. One that a dict leaves out has 1."""
    table = np.ones(len(schema.features))
    if weights and isinstance(weights[0][0], int) and len(weights) != len(table):
        raise DataError(f"feature_weights has {len(weights):,} weights for {len(table):,} features.")
    for key, weight in weights:
        table[feature_position(key, schema, "feature_weights")] = weight
    if not table.any():
        raise DataError("feature_weights are all 0. Give some feature a weight.")
    return table


def monotone_table(monotone: MonotoneConstraints, schema: Schema) -> np.ndarray:
    """Return each feature's sign, as int8 `[features]`."""
    table = np.zeros(len(schema.features), np.int8)
    for key, sign in monotone:
        table[feature_position(key, schema, "monotone_constraints")] = sign
    return table


def with_ordinal_features(schema: Schema, monotone: MonotoneConstraints) -> Schema:
    """Number each constrained feature's categories in their declared order, to be split by thresholds."""
    features = list(schema.features)
    for position in np.flatnonzero(monotone_table(monotone, schema)):
        feature = features[position]
        if not feature.is_split_by_sets:
            continue
        if not set(feature.declared_order or ()) >= set(feature.categories):
            raise DataError(
                f"monotone_constraints names {feature.name!r}, whose categories have no one order. Make it "
                "an ordered categorical with the same categories throughout, or numbers, or set it to 0. "
                "Parquet keeps an order only for text."
            )
        features[position] = replace(
            feature, categories=feature.declared_order or (), is_ordinal=True, unused=()
        )
    return replace(schema, features=tuple(features))


def with_category_sets(trees: Trees, schema: Schema) -> Trees:
    """Restate each threshold on an ordinal feature as the set of the categories from there on."""
    sizes = np.array([len(feature.categories) if feature.is_ordinal else 0 for feature in schema.features])
    if not sizes.any():
        return trees
    is_ordinal = np.isin(trees.feature, np.flatnonzero(sizes))  # A derived feature is past their end.
    nodes = np.flatnonzero((trees.left != LEAF) & is_ordinal)
    firsts = np.maximum(trees.threshold[nodes], 0).astype(np.int64)
    counts = sizes[trees.feature[nodes]] - firsts
    codes = np.arange(counts.sum()) + np.repeat(firsts - (counts.cumsum() - counts), counts)
    threshold = trees.threshold.copy()
    threshold[nodes] = 0
    return replace(trees, threshold=threshold).with_more_categories(np.repeat(nodes, counts), codes)


def constraints_by_position(
    monotone: MonotoneConstraints, groups: InteractionConstraints, schema: Schema
) -> dict[str, list[Any]]:
    """Return the constraints as a model stores them: plain lists, under their parameters' names."""
    signs, members = monotone_table(monotone, schema), interaction_table(groups, schema)
    found = {
        "monotone_constraints": signs.tolist() if signs.any() else [],
        "interaction_constraints": [np.flatnonzero(group).tolist() for group in members],
    }
    return {name: value for name, value in found.items() if value}


def interaction_table(groups: InteractionConstraints, schema: Schema) -> np.ndarray:
    """Return uint8 `[groups, features]`, with 1 where a feature is in a group."""
    table = np.zeros((len(groups), len(schema.features)), np.uint8)
    for members, group in zip(table, groups, strict=True):
        members[[feature_position(key, schema, "interaction_constraints") for key in group]] = 1
    return table


def feature_position(key: FeatureKey, schema: Schema, parameter: str) -> int:
    """Return the position of a feature that `parameter` names, or raise if there is no such feature."""
    names = schema.names
    if isinstance(key, int):
        if key >= len(names):
            raise DataError(
                f"{parameter} has an entry for position {key}, but there are {len(names)} features."
            )
        return key
    if key not in names:
        hints = [f" Did you mean {nearest!r}?" for nearest in get_close_matches(key, names, n=1)]
        raise DataError(f"{parameter} names {key!r}, which is not a feature.{''.join(hints)}")
    return names.index(key)


def _parsed(value: Any) -> Any:
    """Parse a string, since XGBoost takes both constraints in that form too."""
    try:
        return ast.literal_eval(value.strip() or "()") if isinstance(value, str) else value
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _is_list(value: Any) -> bool:
    return (
        isinstance(value, Iterable)
        and not isinstance(value, str | bytes | Mapping)
        and getattr(value, "ndim", 1) > 0
    )


def _is_key(key: Any) -> bool:
    return isinstance(key, str) or (isinstance(key, Integral) and not isinstance(key, bool) and int(key) >= 0)


def _plain(key: Any) -> FeatureKey:
    return str(key) if isinstance(key, str) else int(key)
