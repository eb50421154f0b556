"""Tells, for each keyword of a `Dataset`, whether it names columns or holds the values."""

import os
from numbers import Integral
from typing import Any

import dask
import numpy as np
from narwhals.dependencies import is_pandas_index

from gpuboost.data import Dataset, columns, vectors
from gpuboost.data.partitions import ROLE_NAMES, Role, Roles, names_in
from gpuboost.data.tables import column_names, is_frame, listed, read_vector, row_count
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import to_host


def roles_and_pieces(dataset: Dataset) -> tuple[Roles, list[Any]]:
    pieces = [dataset.source]

    def role(called: str) -> Role | None:
        given = getattr(dataset, called)
        if given is None:
            return None
        are_numbers = called == "group" and isinstance(given, list | tuple) and _are_all(Integral, given)
        names = None if are_numbers else _column_names_in(given, dataset.source)
        if names is None:
            pieces.append(given)
            return len(pieces) - 1
        if not names or len(set(names)) < len(names):
            raise DataError(f"{called} must name different columns, at least one; got {given!r}.")
        if len(names) > 1 and called in ("weight", "group"):
            raise DataError(f"The {called} must be one column; got {listed(names)}.")
        return names if len(names) > 1 else names[0]

    label, weight, group, base_margin = map(role, ROLE_NAMES)
    assert label is not None
    features = None if dataset.features is None else tuple(map(str, dataset.features))
    for name in set(names_in(label)).intersection(features or ()):
        raise DataError(f"The label {name!r} is also among the features. Leave it out of them.")
    return Roles(label, weight, features, group, base_margin), pieces


def _column_names_in(given: Any, source: Any) -> tuple[str, ...] | None:
    """`None` if it holds a value for each row."""
    is_sized = hasattr(given, "__len__") or dask.is_dask_collection(given)
    if isinstance(given, str) or _is_tuple_name(given, source) or not is_sized:
        return (str(given),)
    is_text_array = isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind in "UO"
    if not (isinstance(given, list | tuple) or is_pandas_index(given) or is_text_array):
        return None
    if isinstance(source, str | os.PathLike):
        return tuple(map(str, given)) if _are_all(str, given) else None
    frame = getattr(source, "_meta", source)
    if not is_frame(frame) or len(given) > len(present := column_names(frame)):
        return None
    names, is_text = tuple(map(str, given)), _are_all(str, given)
    are_columns = set(names) <= set(present)
    if frame is source and len(given) == len(frame):
        return names if names and is_text and are_columns and len(set(names)) == len(names) else None
    return names if is_text or are_columns else None


def _are_all(kind: type, items: Any) -> bool:
    return all(isinstance(item, kind) for item in items)


def _is_tuple_name(given: Any, source: Any) -> bool:
    """pandas names the columns of a MultiIndex by tuples."""
    levels = getattr(getattr(source, "columns", None), "nlevels", 1)
    return isinstance(given, tuple) and len(given) == levels > 1


def label_columns(dataset: Dataset) -> list[str]:
    """Those of an array are named by position."""
    roles, pieces = roles_and_pieces(dataset)
    if not isinstance(roles.label, int):
        return list(names_in(roles.label))
    label = pieces[roles.label]
    if is_frame(frame := getattr(label, "_meta", label)):
        return column_names(frame)
    shape: Any = np.shape(label[:1]) if isinstance(label, list | tuple) else getattr(label, "shape", ())
    return [str(position) for position in range(shape[1] if len(shape) == 2 else 1)]


def with_group_sizes_spelled_out(roles: Roles, pieces: list[Any]) -> list[Any]:
    """XGBoost takes the size of each group, and a weight for each. Fewer values than rows cannot be ids."""
    rows, places, pieces = row_count(pieces[0]), roles.pieces, list(pieces)
    if len(pieces[places["group"]]) < rows:
        sizes = _group_sizes(pieces[places["group"]], rows)
        pieces[places["group"]] = np.repeat(np.arange(len(sizes)), sizes)
    elif "weight" in places and len(pieces[places["weight"]]) < rows:
        sizes = _run_lengths(pieces[places["group"]])
    else:
        return pieces
    if "weight" in places and len(pieces[places["weight"]]) == len(sizes):
        weights = _numbers_on_host(pieces[places["weight"]], "weight")
        if weights is not None:
            pieces[places["weight"]] = np.repeat(weights, sizes)
    return pieces


def _group_sizes(given: Any, rows: int) -> np.ndarray:
    sizes = _numbers_on_host(given, "group")
    if sizes is None or sizes.sum() != rows or (sizes < 0).any() or (sizes % 1).any():
        raise DataError(
            f"The features have {rows:,} rows but the group has {len(given):,} values. "
            "Give a query id for each row, or the sizes of the groups, which add up to the rows."
        )
    return sizes.astype(np.int64)


def _run_lengths(given: Any) -> np.ndarray:
    vector = read_vector(given, "group")
    is_text = vectors.kind_of(vector, "group") == "text"
    ids = to_host(columns.text_codes(vector)[0] if is_text else vectors.numbers_of(vector))
    return np.diff(np.flatnonzero(ids[1:] != ids[:-1]) + 1, prepend=0, append=len(ids))


def _numbers_on_host(given: Any, called: str) -> np.ndarray | None:
    vector = read_vector(given, called)
    return None if vectors.kind_of(vector, called) == "text" else to_host(vectors.numbers_of(vector))
