"""Splits one partition of a user's data into features, labels and weights."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpuboost.data.files import Part, Wanted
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
    require_columns,
)
from gpuboost.errors import DataError


@dataclass(frozen=True)
class Roles:
    """How to read a partition: a tuple of pieces, of which the first holds the features.

    `label` and `weight` are each the name of a column of the first piece, or the position of another piece.
    """

    label: str | int
    weight: str | int | None = None
    features: tuple[str, ...] | None = None
    # For a first piece that is a `Part`, still unread: the columns that were text in training.
    texts: Mapping[str, Collection[Any]] = field(default_factory=dict, compare=False, repr=False)
    # By partition, where we did the cutting. Only messages depend on it.
    places: tuple[Place, ...] = field(default=(), compare=False, repr=False)

    @property
    def named_columns(self) -> list[str]:
        return [role for role in (self.label, self.weight) if isinstance(role, str)]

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


@dataclass(frozen=True)
class Partition:
    index: int
    place: Place
    features: Table
    label: Vector
    weight: Vector | None
    exact_rows: np.ndarray | None  # Of an array that `features` holds rounded: its `sampled_rows`.


def read_partition(index: int, pieces: Sequence[Any], roles: Roles) -> Partition:
    place = roles.places[index] if roles.places else Place(index)
    if isinstance(pieces[0], Part):
        pieces = (_read_part(pieces[0], roles),)
    with place.naming():
        source = pieces[0]
        if not is_frame(source) and roles.named_columns:
            raise DataError("An array has no column names. Pass `(X, y)`, or a frame.")
        features = read_table(source, _feature_names(source, roles) if is_frame(source) else None)
        label = _read_role(pieces, roles.label, "label")
        weight = None if roles.weight is None else _read_role(pieces, roles.weight, "weight")
    exact_rows = None
    if is_wide(source):
        exact_rows = np.asarray(np.ma.filled(source[sampled_rows(features.rows, index)], 0))
    return Partition(index, place, features, label, weight, exact_rows)


def naming_evaluation_set(name: str) -> AbstractContextManager[None]:
    return naming(f"Evaluation set {name!r}")


def require_aligned(features: Any, values: Any, role: str) -> None:
    """Rows are paired by position, so indexes that disagree mean that the pairs are wrong."""
    if len(values) != len(features):
        raise DataError(f"The features have {len(features):,} rows but the {role} has {len(values):,}.")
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
    return [name for name in column_names(frame) if name not in roles.named_columns]


def _read_role(pieces: Sequence[Any], place: str | int, role: str) -> Vector:
    if isinstance(place, int):
        vector = read_vector(pieces[place], role)
        require_aligned(pieces[0], pieces[place], role)
        return vector
    table = read_table(pieces[0], [place])
    assert isinstance(table, Frame)
    return table.columns[place]
