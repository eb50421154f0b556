"""Turns each kind of `data` into partitions, and says how to read them."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import dask
from dask.tokenize import tokenize

from gpuboost.cluster import Partitions, partitions_from_calls, partitions_from_values, partitions_of
from gpuboost.data import Dataset
from gpuboost.data.files import open_table
from gpuboost.data.partitions import Roles, require_aligned
from gpuboost.data.places import Place
from gpuboost.data.tables import column_names, is_frame, listed, require_columns, select_columns, slice_rows
from gpuboost.errors import DataError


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
    if dataset.label is None and label is None:
        raise DataError("Name the column to learn with `label=`, or pass the pair `(X, y)`.")
    label = label if dataset.label is None else dataset.label
    return replace(dataset, label=label, features=_feature_names(dataset.features))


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
    name = next(iter(label.columns), None) if has_columns else getattr(label, "name", None)
    if not isinstance(name, str) or name not in (dataset.features or [name]):
        return
    key = [name] if has_columns else name
    if dask.is_dask_collection(frame):
        is_same = name in getattr(frame, "columns", ()) and tokenize(frame[key]) == tokenize(label)
    else:
        is_comparable = hasattr(label, "equals") and is_frame(frame) and name in column_names(frame)
        kind = type(frame if has_columns else frame[name]) if is_comparable else None
        is_same = kind is type(label) and label.equals(frame[key])
    if is_same:
        raise DataError(
            f"The label {name!r} is also among the features. Pass `label={name!r}`, or drop that column."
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

    def place(given: Any) -> str | int:
        if (
            isinstance(given, str)
            or _is_tuple_name(given, dataset.source)
            or not (hasattr(given, "__len__") or dask.is_dask_collection(given))
        ):
            return str(given)
        pieces.append(given)
        return len(pieces) - 1

    roles = Roles(place(dataset.label), None if dataset.weight is None else place(dataset.weight))
    if dataset.features is None:
        return roles, pieces
    features = tuple(map(str, dataset.features))
    if roles.label in features:
        raise DataError(f"The label {roles.label!r} is also among the features. Leave it out of them.")
    return replace(roles, features=features), pieces


def _is_tuple_name(given: Any, source: Any) -> bool:
    """pandas names the columns of a MultiIndex by tuples."""
    levels = getattr(getattr(source, "columns", None), "nlevels", 1)
    return isinstance(given, tuple) and len(given) == levels > 1


def _from_files(path: Any, roles: Roles, ranks: int, for_evaluation: bool) -> Source:
    if isinstance(roles.label, int) or isinstance(roles.weight, int):
        raise DataError("With a path, the label and the weight must name columns of its files.")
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
    if not all(dask.is_dask_collection(piece) for piece in pieces):
        raise DataError("The features are a Dask collection, so the label and the weight must be too.")
    source = pieces[0]
    _check_columns(source._meta if hasattr(type(source), "columns") else source, roles)
    if needed := roles.needed_columns:
        source = select_columns(source, needed)
    return Source(roles, partitions_of(source, *pieces[1:]))


def _from_memory(roles: Roles, pieces: list[Any], ranks: int) -> Source:
    source = pieces[0]
    if any(dask.is_dask_collection(piece) for piece in pieces):
        raise DataError("The label or the weight is a Dask collection, so the features must be too.")
    if not (is_frame(source) or isinstance(source, list) or hasattr(source, "shape")):
        raise DataError(f"The data must be a frame, a 2-D array or a path; got a {type(source).__name__}.")
    _check_columns(source, roles)
    if ranks == 1:
        return Source(replace(roles, places=(Place(),)), partitions_from_values([tuple(pieces)]))
    for role, place in (("label", roles.label), ("weight", roles.weight)):
        if isinstance(place, int):
            require_aligned(source, pieces[place], role)
    spans = list(pairwise(len(source) * rank // ranks for rank in range(ranks + 1)))
    return Source(
        replace(roles, places=tuple(Place(None, begin) for begin, _ in spans)),
        partitions_from_values([tuple(slice_rows(piece, *span) for piece in pieces) for span in spans]),
    )


def _check_columns(source: Any, roles: Roles) -> None:
    """Before any worker is reserved for it."""
    named = roles.needed_columns or roles.named_columns
    if is_frame(source):
        require_columns(named, column_names(source))
    elif named:
        raise DataError(f"An array has no columns named {listed(named)}. Pass the pair `(X, y)`, or a frame.")
