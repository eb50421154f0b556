"""Turns each kind of `data` into partitions, and says how to read them."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import Any

import dask
import numpy as np
from dask.tokenize import tokenize
from narwhals.dependencies import is_pandas_index

from gpuboost.cluster import Partitions, partitions_from_calls, partitions_from_values, partitions_of
from gpuboost.data import Dataset, vectors
from gpuboost.data.files import open_table
from gpuboost.data.partitions import ROLE_NAMES, Role, Roles, names_in, require_aligned
from gpuboost.data.places import Place
from gpuboost.data.sparse import is_sparse
from gpuboost.data.tables import (
    collected,
    column_names,
    is_frame,
    listed,
    read_vector,
    require_columns,
    row_count,
    select_columns,
    slice_rows,
)
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import to_host


@dataclass(frozen=True)
class Source:
    roles: Roles
    partitions: Partitions


def as_dataset(data: Any, label: Any) -> Dataset:
    if isinstance(data, tuple):
        if len(data) != 2:
            raise DataError(f"A tuple of data must be the pair (X, y); this one has {len(data)} items.")
        data = Dataset(data[0], label=data[1])
    dataset = data if isinstance(data, Dataset) else Dataset(data)
    dataset = replace(
        dataset, **{part: collected(getattr(dataset, part)) for part in ("source", *ROLE_NAMES)}
    )
    if dataset.label is None and label is None:
        raise DataError("Name the column to learn with `label=`, or pass the pair `(X, y)`.")
    label = label if dataset.label is None else dataset.label
    return replace(dataset, label=label, features=_feature_names(dataset.features))


def as_evaluation_set(data: Any, training: Dataset) -> Dataset:
    """It takes the label's column names from training; a bare frame or path also the group's and margins'."""
    pieces = _roles_and_pieces(training)[0].pieces
    named = {called: getattr(training, called) for called in ROLE_NAMES if called not in pieces}
    if not isinstance(data, Dataset | tuple):
        data = Dataset(data, group=named.get("group"), base_margin=named.get("base_margin"))
    return as_dataset(data, named.get("label"))


def _feature_names(given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = list(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str) else []
    if not names or len(set(names)) < len(names):
        raise DataError(f"features must be a list of different column names; got {given!r}.")
    # Their order decides ties between splits, and a set's differs from process to process.
    return tuple(sorted(names) if isinstance(given, set | frozenset) else names)


def require_label_apart(dataset: Dataset) -> None:
    """After `label=frame["y"]`, the trees would learn `y` from itself."""
    frame, label = dataset.source, dataset.label
    has_columns = hasattr(label, "columns") and getattr(label, "ndim", 2) == 2  # A Dask series has them too.
    names = (
        [*getattr(label, "column_names", label.columns)] if has_columns else [getattr(label, "name", None)]
    )
    shared = [name for name in names if isinstance(name, str) and name in (dataset.features or names)]
    if not shared:
        return
    key = names if has_columns else names[0]
    if dask.is_dask_collection(frame):
        is_same = set(names) <= set(getattr(frame, "columns", ())) and tokenize(frame[key]) == tokenize(label)
    else:
        is_comparable = (
            hasattr(label, "equals") and is_frame(frame) and set(names) <= set(column_names(frame))
        )
        kind = type(frame if has_columns else frame[key]) if is_comparable else None
        is_same = kind is type(label) and label.equals(frame[key])
    if is_same:
        raise DataError(
            f"The label {shared[0]!r} is also among the features. Pass `label={key!r}`, or drop that column."
        )


def open_source(dataset: Dataset, ranks: int, for_evaluation: bool = False) -> Source:
    """What is not partitioned already is cut into at least `ranks` parts."""
    roles, pieces = _roles_and_pieces(dataset)
    if isinstance(dataset.source, str | os.PathLike):
        return _from_files(dataset.source, roles, ranks, for_evaluation)
    if dask.is_dask_collection(dataset.source):
        return _from_dask(roles, pieces)
    return _from_memory(roles, pieces, ranks)


def _roles_and_pieces(dataset: Dataset) -> tuple[Roles, list[Any]]:
    pieces = [dataset.source]

    def role(called: str) -> Role | None:
        given = getattr(dataset, called)
        if given is None:
            return None
        names = None if called == "group" and _are_counts(given) else _column_names_in(given, dataset.source)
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
    if not (isinstance(given, list | tuple) or is_pandas_index(given)):
        return None
    is_text = all(isinstance(item, str) for item in given)
    if isinstance(source, str | os.PathLike):
        return tuple(given) if is_text else None
    frame = getattr(source, "_meta", source)
    if not is_frame(frame) or len(given) > len(present := column_names(frame)):
        return None
    names = tuple(map(str, given))
    are_columns = set(names) <= set(present)
    if frame is source and len(given) == len(frame):
        return names if names and is_text and are_columns and len(set(names)) == len(names) else None
    return names if is_text or are_columns else None


def _are_counts(given: Any) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(item, Integral) for item in given)


def _is_tuple_name(given: Any, source: Any) -> bool:
    """pandas names the columns of a MultiIndex by tuples."""
    levels = getattr(getattr(source, "columns", None), "nlevels", 1)
    return isinstance(given, tuple) and len(given) == levels > 1


def _from_files(path: Any, roles: Roles, ranks: int, for_evaluation: bool) -> Source:
    for called in roles.pieces:
        raise DataError(f"With a path, the {called} must name a column of its files.{_hint(called)}")
    table = open_table(path, columns=roles.needed_columns, min_parts=ranks, defer_refusals=for_evaluation)
    require_columns(roles.named_columns, table.names)
    # Only the ranks will know which columns were text in training, so they get evaluation rows unread.
    calls = [partial(tuple, [part]) if for_evaluation else partial(_as_pieces, part) for part in table.parts]
    return Source(
        replace(roles, places=tuple(part.place for part in table.parts)), partitions_from_calls(calls)
    )


def _as_pieces(read: Callable[[], Any]) -> tuple[Any]:
    return (read(),)


def _from_dask(roles: Roles, pieces: list[Any]) -> Source:
    for called, position in roles.pieces.items():
        if not dask.is_dask_collection(pieces[position]):
            raise DataError(
                f"The features are a Dask collection, so the {called} must be too, or name a column."
                + _hint(called)
            )
    source = pieces[0]
    _check_columns(source._meta if hasattr(type(source), "columns") else source, roles)
    if needed := roles.needed_columns:
        source = select_columns(source, needed)
    return Source(roles, partitions_of(source, *pieces[1:]))


def _from_memory(roles: Roles, pieces: list[Any], ranks: int) -> Source:
    source = pieces[0]
    for called, position in roles.pieces.items():
        if dask.is_dask_collection(pieces[position]):
            raise DataError(f"The {called} is a Dask collection, so the features must be too.")
    if not (is_frame(source) or isinstance(source, list) or hasattr(source, "shape")):
        raise DataError(f"The data must be a frame, a 2-D array or a path; got a {type(source).__name__}.")
    _check_columns(source, roles)
    if isinstance(roles.group, int):
        pieces = _with_group_sizes_spelled_out(roles, pieces)
    if ranks == 1:
        return Source(replace(roles, places=(Place(),)), partitions_from_values([tuple(pieces)]))
    for called, position in roles.pieces.items():
        require_aligned(source, pieces[position], called)
    pieces = [piece.tocsr() if is_sparse(piece) and piece.ndim == 2 else piece for piece in pieces]
    spans = list(pairwise(row_count(source) * rank // ranks for rank in range(ranks + 1)))
    return Source(
        replace(roles, places=tuple(Place(None, begin) for begin, _ in spans)),
        partitions_from_values([tuple(slice_rows(piece, *span) for piece in pieces) for span in spans]),
    )


def _with_group_sizes_spelled_out(roles: Roles, pieces: list[Any]) -> list[Any]:
    """XGBoost takes the size of each group, and a weight for each. Fewer values than rows cannot be ids."""
    rows, places = row_count(pieces[0]), roles.pieces
    if len(pieces[places["group"]]) >= rows:
        return pieces
    sizes = _numbers_on_host(pieces[places["group"]], "group")
    if sizes is None or sizes.sum() != rows or (sizes < 0).any() or (sizes % 1).any():
        raise DataError(
            f"The features have {rows:,} rows but the group has {len(pieces[places['group']]):,} values. "
            "Give a query id for each row, or the sizes of the groups, which add up to the rows."
        )
    pieces, ids = list(pieces), np.repeat(np.arange(len(sizes)), sizes.astype(np.int64))
    pieces[places["group"]] = ids
    if "weight" in places and len(pieces[places["weight"]]) == len(sizes):
        weights = _numbers_on_host(pieces[places["weight"]], "weight")
        if weights is not None:
            pieces[places["weight"]] = weights[ids]
    return pieces


def _numbers_on_host(given: Any, called: str) -> np.ndarray | None:
    vector = read_vector(given, called)
    return None if vectors.kind_of(vector, called) == "text" else to_host(vectors.numbers_of(vector))


def _hint(called: str) -> str:
    return " It holds each row's query id, not the sizes of the groups." * (called == "group")


def _check_columns(source: Any, roles: Roles) -> None:
    """Before any worker is reserved for it."""
    named = roles.needed_columns or roles.named_columns
    if is_frame(source):
        require_columns(named, column_names(source))
    elif named:
        raise DataError(f"An array has no columns named {listed(named)}. Pass the pair `(X, y)`, or a frame.")
