"""A model's features, and how any table becomes the float32 matrix that trees see."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np

from gpuboost.data.adapters import columns
from gpuboost.data.adapters.columns import Category, Column, FeatureKind
from gpuboost.data.adapters.cudf import DeviceColumn
from gpuboost.data.adapters.frames import (
    Frame,
    Table,
    column_names,
    is_frame,
    match_columns,
    read_frame,
    read_table,
)
from gpuboost.data.adapters.pandas import plain_numbers
from gpuboost.data.adapters.sparse import CsrMatrix
from gpuboost.data.categories import (
    CategoryMatcher,
    UnseenCategories,
    date_in,
    is_plain_value,
    is_word_for_missing,
    look_up_counting,
    number_in,
    seconds_of,
)
from gpuboost.data.column_pool import SERIAL, ColumnPool
from gpuboost.data.diagnostics import format_list
from gpuboost.data.zeros import ZeroStorage
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import Array, namespace_of

MAX_FEATURES = 65_535  # Kernels number bin columns in 16 bits, and each feature needs at least one.
# On so few rows, picking the columns of a pandas frame one by one takes far longer than copying them.
_FEW_ROWS = 1024


@dataclass(frozen=True)
class Feature:
    """One input of a model: its name, its kind, and what it takes to encode its values as in training."""

    name: str
    kind: FeatureKind = FeatureKind.NUMBER
    categories: tuple[Category, ...] = ()  # All integers or all strings. In the order of their codes.
    origin: int = 0  # A date is counted from here (seconds since 1970), which float32 resolves better.
    # How training's CSV files ordered a date such as 01/02/2024. Only files that leave it open depend on it.
    date_order: str | None = field(default=None, compare=False)
    # Whether training's times had a zone. `None` if the model's file does not say.
    has_zone: bool | None = field(default=None, compare=False)
    integer_type: str = field(default="int64", compare=False)  # Of categories. XGBoost insists on the same.
    is_text: bool = field(default=False, compare=False)  # Whether its numbers or dates may come as strings.
    # Categories that a categorical declared, but that no training row had. They count as missing.
    unused: tuple[Category, ...] = field(default=(), compare=False, repr=False)
    is_ordinal: bool = False  # Whether its categories are in a declared order, which its splits keep to.
    # What an ordered categorical declared. It matters only until a constraint has asked for it.
    declared_order: tuple[Category, ...] | None = field(default=None, compare=False, repr=False)

    @property
    def is_split_by_sets(self) -> bool:
        """Whether training looks for the best set of its categories, as against a threshold."""
        return self.kind == FeatureKind.CATEGORY and not self.is_ordinal

    def with_declared(self, declared: Iterable[Category]) -> "Feature":
        """Return the feature with those of `declared` as `unused` that match none of its categories."""
        kind = type(self.categories[0])
        unused = {one for one in declared if type(one) is kind and not self._matcher.knows(one)}
        return replace(self, unused=tuple(sorted(unused)))

    def encode(
        self, column: Column, unseen: UnseenCategories | None = None, out: Array | None = None
    ) -> Array:
        """Return a column as numbers, with NaN for what is missing and for unseen categories.

        Codes may be written into `out`, float32 `[rows]`.
        """
        kind = None if self.kind == FeatureKind.EMPTY else columns.kind_of(column, self.name)
        if kind is None:
            xp = column.xp if isinstance(column, DeviceColumn) else np
            return xp.full(len(column), np.nan, np.float32)
        holds_numbers = columns.is_numeric(columns.value_type(column.type))
        if self.kind == FeatureKind.CATEGORY and (
            self._matcher.has_numbers if holds_numbers else kind == self.kind
        ):
            return self._matcher.encode(column, self.name, unseen, out)
        if self.is_text and columns.is_string(columns.value_type(column.type)):
            return look_up_counting(column, self._parse, self.name, unseen)
        if self.kind == kind == FeatureKind.DATE:
            self._require_zone_as_in_training(columns.has_zone(column))
            return columns.seconds_since(column, self.origin)
        if self.kind == FeatureKind.NUMBER and (kind == FeatureKind.NUMBER or holds_numbers):
            numbers = columns.as_numbers(column)
            # Beside a null an integer is rounded twice, by way of float64. So it must be in every partition.
            is_long = numbers.dtype.kind in "iu" and numbers.itemsize == 8
            return numbers.astype(np.float64) if is_long else numbers
        raise DataError(
            f"Column {self.name!r} holds {columns.value_type(column.type)}, but in training it was "
            f"a {self.kind}{f' ({format_list(self.categories, 3)})' if self.categories else ''}. Convert it."
        )

    def encode_into(self, target: Array, column: Column, unseen: UnseenCategories | None = None) -> None:
        """Write `encode(column)` into float32 `[rows]`."""
        begin = 0
        for chunk in columns.split_chunks(column) if self.kind == FeatureKind.NUMBER else [column]:
            part = target[begin : begin + len(chunk)]
            if (numbers := self.encode(chunk, unseen, part)) is not part:
                columns.narrow_into(part, numbers)
            begin += len(chunk)

    @property
    def needs_text(self) -> bool:
        """Whether a file that stores no types must give it as written, rather than as what it looks like."""
        return self.kind == FeatureKind.EMPTY or not all(
            isinstance(each, int) or is_plain_value(each) for each in self.categories
        )

    def __getstate__(self) -> dict[str, Any]:
        """Leave the matcher out of pickles: its tables are several times the size of the categories."""
        return {name: value for name, value in vars(self).items() if name != "_matcher"}

    @cached_property
    def _matcher(self) -> CategoryMatcher:
        return CategoryMatcher(self.categories)

    def _parse(self, text: str) -> float | None:
        """Parse a number or a date. A word gives `None`, and counts as a category that training never saw."""
        if is_word_for_missing(text):
            return math.nan
        if self.kind == FeatureKind.NUMBER and (number := number_in(text)) is not None:
            return float(number)
        if self.kind == FeatureKind.DATE and (date := date_in(text)):
            self._require_zone_as_in_training(date.tzinfo is not None)
            return seconds_of(date, self.origin)
        return None

    def _require_zone_as_in_training(self, has_zone: bool) -> None:
        """A clock's reading and an instant differ by hours, and nothing here says by how many."""
        if self.has_zone is None or has_zone == self.has_zone:
            return
        if self.has_zone:
            problem = "has no time zone, but in training it had one"
            fix = 'Give it one: `.dt.tz_localize("UTC")`'
        else:
            problem = "has a time zone, but in training it had none"
            fix = "Convert it to the clock of training's times: `.dt.tz_convert(zone).dt.tz_localize(None)`"
        raise DataError(f"Column {self.name!r} {problem}. {fix}.")


@dataclass(frozen=True)
class Schema:
    """The features of a model, in order. Training infers it, and prediction encodes its rows by it."""

    features: tuple[Feature, ...]
    has_names: bool  # False after training on an array: columns then go by position.
    missing: float | None = None  # A number that stands for a missing value, as NaN does.
    # `None` if training had no base margin. Else the names of its columns, or none if it came as values.
    base_margin: tuple[str, ...] | None = None
    zeros: ZeroStorage | None = None  # How training's rows held their zeros, if they showed it.

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    def with_date_orders(self, orders: Mapping[str, str]) -> "Schema":
        """Return the schema with the order of day and month that each date column's files had."""
        features = (replace(one, date_order=orders.get(one.name)) for one in self.features)
        return replace(self, features=tuple(features)) if orders else self

    def read(self, source: Any, unseen: UnseenCategories | None = None) -> Array:
        """Read a user's frame or array, and encode it."""
        if nw.dependencies.is_pandas_dataframe(source) and len(source) <= _FEW_ROWS:
            return self.with_nan_for_missing(self._read_few_rows(source, unseen))
        table = read_table(source, self.names if self.has_names and is_frame(source) else None)
        return self.with_nan_for_missing(self.encode(table, unseen=unseen))

    def _read_few_rows(self, frame: Any, unseen: UnseenCategories | None) -> np.ndarray:
        """Encode a pandas frame as `encode` would, but take all its plain numbers in one call."""
        present = column_names(frame)
        names, places = self.matched(present), {name: place for place, name in enumerate(present)}
        numeric = [at for at, feature in enumerate(self.features) if feature.kind is FeatureKind.NUMBER]
        found, numbers = plain_numbers(frame, [places[names[at]] for at in numeric])
        values, done = np.empty((len(numbers), len(names)), np.float32), [numeric[at] for at in found]
        values[:, done] = columns.as_float32(numbers)
        if others := sorted(set(range(len(names))).difference(done)):
            table = read_frame(frame, [names[at] for at in others])
            for at in others:
                self.features[at].encode_into(values[:, at], table.columns[names[at]], unseen)
        return values

    def with_nan_for_missing(self, values: Array | CsrMatrix) -> Array | CsrMatrix:
        """Return encoded rows with NaN in place of the number `missing`, as a copy if there is one."""
        if self.missing is None:
            return values
        marker, nan = np.float32(self.missing), np.float32(np.nan)
        if isinstance(values, CsrMatrix):
            return replace(values, data=values.xp.where(values.data == marker, nan, values.data))
        xp = namespace_of(values)
        is_number = xp.asarray([feature.kind == FeatureKind.NUMBER for feature in self.features])
        return xp.where((values == marker) & is_number, nan, values)

    def encode(
        self, table: Table, pool: ColumnPool = SERIAL, unseen: UnseenCategories | None = None
    ) -> Array:
        """Encode a table as float32 `[rows, features]`."""
        if not isinstance(table, Frame):
            self.require_array(table.width)
            return table.dense() if isinstance(table, CsrMatrix) else table.values
        values = table.xp.empty((table.rows, len(self.features)), np.float32, order="F")
        names = self.matched(list(table.columns))

        def fill(position: int) -> None:
            self.features[position].encode_into(values[:, position], table.columns[names[position]], unseen)

        pool.map(fill, range(len(names)), table.rows, table.xp is not np)
        return values

    def require_array(self, width: int) -> None:
        """Raise unless a numeric array of that width can stand for the features."""
        self._require_width(width)
        kinds = (FeatureKind.CATEGORY, FeatureKind.DATE)
        if others := [feature.name for feature in self.features if feature.kind in kinds]:
            raise DataError(
                f"An array cannot stand for the categories or dates in {format_list(others)}. Pass a frame."
            )

    def matched(self, names: Sequence[str]) -> Sequence[str]:
        """Return each feature's column among a frame's `names`."""
        if not self.has_names and set(names) != set(self.names):
            self._require_width(len(names))
            return names
        return list(match_columns(self.names, names).values())

    def _require_width(self, width: int) -> None:
        if width != len(self.features):
            raise DataError(f"The data has {width} columns, but training had {len(self.features)}.")
