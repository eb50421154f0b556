"""Splits one partition of a user's data into features, labels and weights."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from gpuboost.data.schema import Schema
from gpuboost.data.tables import Frame, Table, Vector, column_names, is_frame, read_table, read_vector
from gpuboost.errors import DataError


@dataclass(frozen=True)
class Roles:
    """How to read a partition: a tuple of pieces, of which the first holds the features.

    `label` and `weight` are each the name of a column of the first piece, or the position of another piece.
    """

    label: str | int
    weight: str | int | None = None
    features: tuple[str, ...] | None = None

    @property
    def named_columns(self) -> list[str]:
        return [role for role in (self.label, self.weight) if isinstance(role, str)]

    def choosing(self, schema: Schema) -> "Roles":
        """Read a schema's features from a frame, and none of its other columns."""
        return replace(self, features=tuple(schema.names)) if schema.has_names else self


@dataclass(frozen=True)
class Partition:
    index: int
    features: Table
    label: Vector
    weight: Vector | None


def read_partition(index: int, pieces: Sequence[Any], roles: Roles) -> Partition:
    with naming_partition(index):
        source = pieces[0]
        if not is_frame(source) and roles.named_columns:
            raise DataError("An array has no column names. Pass `(X, y)`, or a frame.")
        features = read_table(source, _feature_names(source, roles) if is_frame(source) else None)
        label = _read_role(pieces, roles.label, "label")
        weight = None if roles.weight is None else _read_role(pieces, roles.weight, "weight")
        return Partition(index, features, label, weight)


def naming_partition(index: int) -> AbstractContextManager[None]:
    return _naming(f"Partition {index}")


def naming_evaluation_set(name: str) -> AbstractContextManager[None]:
    return _naming(f"Evaluation set {name!r}")


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{place}: {error}") from error.__cause__


def require_aligned(features: Any, values: Any, role: str) -> None:
    """Rows are paired by position, so indexes that disagree mean that the pairs are wrong."""
    if len(values) != len(features):
        raise DataError(f"The features have {len(features):,} rows but the {role} has {len(values):,}.")
    if hasattr(features, "iloc") and hasattr(values, "iloc") and not features.index.equals(values.index):
        raise DataError(
            f"The features and the {role} have different indexes. Put them in one order, "
            f"or pass the {role} as an array to pair the rows by position."
        )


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
