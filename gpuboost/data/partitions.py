"""Splits each partition of a user's data into features and the columns that have other roles."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.files import Part, Wanted
from gpuboost.data.pairing import cut_alike, outline_of
from gpuboost.data.places import Place, naming
from gpuboost.data.precision import is_wide, sampled_rows
from gpuboost.data.schema import Schema
from gpuboost.data.tables import (
    Frame,
    Table,
    Vector,
    column_names,
    is_frame,
    read_table,
    read_vector,
    read_vectors,
    require_columns,
    row_count,
)
from gpuboost.errors import DataError

# The name of a column of a partition's first piece, several such names, or the position of another piece.
Role: TypeAlias = str | tuple[str, ...] | int
ROLE_NAMES = ("label", "weight", "group", "base_margin")


@dataclass(frozen=True)
class Roles:
    """How to read a partition: a tuple of pieces, of which the first holds the features."""

    label: Role
    weight: Role | None = None
    features: tuple[str, ...] | None = None
    group: Role | None = None
    base_margin: Role | None = None
    # For a first piece that is a `Part`, still unread: the columns that were text in training.
    texts: Mapping[str, Collection[Any]] = field(default_factory=dict, compare=False, repr=False)
    # By partition, where we did the cutting. Only messages depend on it.
    places: tuple[Place, ...] = field(default=(), compare=False, repr=False)

    @property
    def given(self) -> dict[str, Role]:
        """By the name of `Dataset`'s keyword."""
        return {called: role for called in ROLE_NAMES if (role := getattr(self, called)) is not None}

    @property
    def pieces(self) -> dict[str, int]:
        return {called: role for called, role in self.given.items() if isinstance(role, int)}

    @property
    def named_columns(self) -> list[str]:
        return [name for role in self.given.values() for name in names_in(role)]

    @property
    def needed_columns(self) -> list[str] | None:
        """`None` for all of them."""
        return None if self.features is None else list(dict.fromkeys([*self.features, *self.named_columns]))

    def choosing(self, schema: Schema, classes: Sequence[Any] | None) -> "Roles":
        """Read a schema's features as training did, and none of a frame's other columns."""
        texts: dict[str, Collection[Any]] = dict(schema.texts)
        if classes and isinstance(classes[0], str) and isinstance(self.label, str):
            texts[self.label] = classes
        return replace(self, texts=texts, features=tuple(schema.names) if schema.has_names else self.features)


def names_in(role: Role) -> tuple[str, ...]:
    return () if isinstance(role, int) else (role,) if isinstance(role, str) else role


@dataclass(frozen=True)
class Partition:
    index: int
    place: Place
    features: Table
    labels: dict[str, Vector]
    weight: Vector | None
    group: Vector | None
    base_margins: dict[str, Vector]
    exact_rows: np.ndarray | None  # Of an array that `features` holds rounded: its `sampled_rows`.


@dataclass(frozen=True)
class _Unpaired:
    """A partition whose other pieces may yet prove to be those of other rows."""

    place: Place
    features: Table
    exact_rows: np.ndarray | None
    outline: Any
    given: dict[str, Any]  # By role: columns that are read, or a piece as it came.


def read_partitions(
    partitions: Iterable[tuple[int, Sequence[Any]]], roles: Roles, comm: Communicator
) -> tuple[list[Partition], int]:
    """This rank's that have rows (an empty one's types are only a guess), and the bytes moved for them."""
    bytes_moved = 0
    found = {index: _read_features(index, pieces, roles, comm) for index, pieces in partitions}
    if not roles.places:  # Dask did the cutting, perhaps at other rows for the label than for the features.
        outlines = {index: one.outline for index, one in found.items()}
        for role in roles.pieces:
            blocks = {index: one.given[role] for index, one in found.items()}
            blocks, received = cut_alike(blocks, outlines, comm)
            bytes_moved += received
            for index, block in blocks.items():
                found[index].given[role] = block
    paired = (_pair(index, one, roles, comm) for index, one in found.items())
    return [partition for partition in paired if partition.features.rows], bytes_moved


def _read_features(index: int, pieces: Sequence[Any], roles: Roles, comm: Communicator) -> _Unpaired:
    comm.raise_if_aborted()
    place = roles.places[index] if roles.places else Place(index)
    source = _read_part(pieces[0], roles) if isinstance(pieces[0], Part) else pieces[0]
    with place.naming():
        if not is_frame(source) and roles.named_columns:
            raise DataError("An array has no column names. Pass `(X, y)`, or a frame.")
        names = _feature_names(source, roles) if is_frame(source) else None
        features = read_table(source, names, comm.raise_if_aborted)
        given = {
            called: pieces[role] if isinstance(role, int) else _read_columns(source, names_in(role))
            for called, role in roles.given.items()
        }
    exact_rows = None
    if is_wide(source):
        exact_rows = np.asarray(np.ma.filled(source[sampled_rows(features.rows, index)], 0))
    return _Unpaired(place, features, exact_rows, outline_of(source), given)


def _pair(index: int, found: _Unpaired, roles: Roles, comm: Communicator) -> Partition:
    def read(called: str) -> dict[str, Vector]:
        if called not in roles.pieces:
            return found.given.get(called, {})
        comm.raise_if_aborted()
        piece = found.given[called]
        is_single = called in ("weight", "group")
        vectors = {called: read_vector(piece, called)} if is_single else read_vectors(piece, called)
        require_aligned(found.outline, piece, called)
        return vectors

    with found.place.naming():
        labels, weights, groups, margins = map(read, ROLE_NAMES)
    weight, group = (next(iter(one.values()), None) for one in (weights, groups))
    return Partition(index, found.place, found.features, labels, weight, group, margins, found.exact_rows)


def naming_evaluation_set(name: str) -> AbstractContextManager[None]:
    return naming(f"Evaluation set {name!r}")


def require_aligned(features: Any, values: Any, role: str) -> None:
    """Rows are paired by position, so indexes that disagree mean that the pairs are wrong."""
    rows, given = row_count(features), row_count(values)
    if given != rows:
        raise DataError(
            f"The features have {rows:,} rows but the {role} has {given:,}. "
            f"Give {'a query id' if role == 'group' else 'a value'} for each row."
        )
    if hasattr(features, "iloc") and hasattr(values, "iloc") and not features.index.equals(values.index):
        raise DataError(
            f"The features and the {role} have different indexes. Put them in one order, "
            f"or pass the {role} as an array to pair the rows by position."
        )


def _read_part(part: Part, roles: Roles) -> Any:
    names = roles.needed_columns or part.names
    require_columns(names, part.names, part.reader.file.path)
    return part.choosing([Wanted.of(name, roles.texts) for name in names])()


def _feature_names(frame: Any, roles: Roles) -> Sequence[str]:
    if roles.features is not None:
        return roles.features
    taken = set(roles.named_columns)
    return [name for name in column_names(frame) if name not in taken]


def _read_columns(frame: Any, names: Sequence[str]) -> dict[str, Vector]:
    table = read_table(frame, names)
    assert isinstance(table, Frame)
    return table.columns
