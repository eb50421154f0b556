"""Monotone and interaction constraints: as users write them, and as tables by feature."""

import ast
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from gpuboost.data.columns import Kind
from gpuboost.data.schema import Schema
from gpuboost.errors import DataError

FeatureKey: TypeAlias = int | str  # A position or a name.
Directions: TypeAlias = tuple[tuple[FeatureKey, int], ...]
Groups: TypeAlias = tuple[tuple[FeatureKey, ...], ...]


def check_directions(name: str, value: Any) -> Directions:
    given = _unquoted(value)
    given = [given] if isinstance(given, Real) else given  # "(1)"
    items: list[tuple[Any, Any]] = list(
        given.items() if isinstance(given, Mapping) else enumerate(given) if _is_list(given) else [(0, None)]
    )
    if not all(_is_key(key) and isinstance(sign, Real) and sign in (-1, 0, 1) for key, sign in items):
        raise DataError(
            f"{name} must give -1, 0 or 1 for each feature, in a list or in a dict by name; got {value!r}."
        )
    return tuple((_plain(key), int(sign)) for key, sign in items)


def check_groups(name: str, value: Any) -> Groups:
    given = _unquoted(value)
    groups = [list(group) if _is_list(group) else [None] for group in given] if _is_list(given) else [[None]]
    if not all(_is_key(key) for group in groups for key in group):
        raise DataError(
            f'{name} must be lists of names or positions, such as [["a", "b"], ["c"]]; got {value!r}.'
        )
    return tuple(tuple(sorted(map(_plain, group), key=repr)) for group in groups if group)


def direction_table(directions: Directions, schema: Schema) -> np.ndarray:
    """int8 `[features]`."""
    table = np.zeros(len(schema.features), np.int8)
    for key, sign in directions:
        position = _position(key, schema, "monotone_constraints")
        if sign and schema.features[position].kind == Kind.CATEGORY:
            raise DataError(
                f"monotone_constraints names {schema.names[position]!r}, whose categories have no order. "
                "Convert it to numbers, or set it to 0."
            )
        table[position] = sign
    return table


def group_table(groups: Groups, schema: Schema) -> np.ndarray:
    """uint8 `[groups, features]`: 1 for a member."""
    table = np.zeros((len(groups), len(schema.features)), np.uint8)
    for members, group in zip(table, groups, strict=True):
        members[[_position(key, schema, "interaction_constraints") for key in group]] = 1
    return table


def _position(key: FeatureKey, schema: Schema, called: str) -> int:
    names = schema.names
    if isinstance(key, int):
        if key >= len(names):
            raise DataError(f"{called} has an entry for position {key}, but there are {len(names)} features.")
        return key
    if key not in names:
        hints = [f" Did you mean {nearest!r}?" for nearest in get_close_matches(key, names, n=1)]
        raise DataError(f"{called} names {key!r}, which is not a feature.{''.join(hints)}")
    return names.index(key)


def _unquoted(value: Any) -> Any:
    """XGBoost takes both constraints as text too."""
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
