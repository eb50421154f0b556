"""What a model's features are, and how any table becomes the float32 matrix that trees see."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpuboost.data import columns
from gpuboost.data.columns import Category, Column, Kind
from gpuboost.data.tables import Frame, Matrix, Table, is_frame, listed, read_table, require_columns
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import Array


@dataclass(frozen=True)
class Feature:
    name: str
    kind: Kind = Kind.NUMBER
    categories: tuple[Category, ...] = ()  # In order of value; all integers or all text.
    origin: int = 0  # A date is counted from here (seconds since 1970), which float32 resolves better.

    def encode(self, column: Column) -> np.ndarray:
        """Numbers, with NaN for what is missing, and for a category that training never saw."""
        kind = columns.kind_of(column, self.name)
        if kind is None:
            return np.full(len(column), np.nan, np.float32)
        if self.kind == Kind.CATEGORY and kind != Kind.DATE:
            return columns.look_up(column, self._codes, lambda value: str(columns.as_category(value)))
        if self.kind == kind == Kind.DATE:
            return columns.seconds_since(column, self.origin)
        if self.kind == Kind.NUMBER and (
            kind == Kind.NUMBER or columns.is_numeric(columns.value_type(column.type))
        ):
            return columns.as_numbers(column)
        raise DataError(
            f"Column {self.name!r} holds {columns.value_type(column.type)}, but in training it was "
            f"a {self.kind}. Convert it."
        )

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {str(category): code for code, category in enumerate(self.categories)}


@dataclass(frozen=True)
class Schema:
    features: tuple[Feature, ...]
    has_names: bool  # False after training on an array: columns then go by position.

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    def read(self, source: Any) -> Array:
        """`encode` for a user's frame or array."""
        return self.encode(read_table(source, self.names if self.has_names and is_frame(source) else None))

    def encode(self, table: Table) -> Array:
        """Return float32 `[rows, features]`."""
        if isinstance(table, Matrix):
            self._require_width(table)
            self._require_numbers()
            return table.values
        values = np.empty((table.rows, len(self.features)), np.float32, order="F")
        for position, (feature, column) in enumerate(zip(self.features, self._matched(table), strict=True)):
            with np.errstate(over="ignore"):  # Beyond float32's range is infinite, which trees can split.
                values[:, position] = feature.encode(column)
        return values

    def _matched(self, frame: Frame) -> list[Column]:
        if not self.has_names:
            self._require_width(frame)
            return list(frame.columns.values())
        require_columns(self.names, list(frame.columns))
        return [frame.columns[name] for name in self.names]

    def _require_width(self, table: Table) -> None:
        if table.width != len(self.features):
            raise DataError(f"The data has {table.width} columns, but training had {len(self.features)}.")

    def _require_numbers(self) -> None:
        others = [feature.name for feature in self.features if feature.kind != Kind.NUMBER]
        if others:
            raise DataError(
                f"An array cannot stand for the categories or dates in {listed(others)}. Pass a frame."
            )
