"""Infers the one schema that fits every partition on every rank.

Each chunk of rows is summarized as it is read. Summaries merge to the same schema in any order, so the schema
does not depend on the partitioning.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import numpy as np

from gpuboost.data.adapters import columns
from gpuboost.data.adapters.columns import MAX_CATEGORIES, Category, Column, FeatureKind
from gpuboost.data.adapters.frames import Frame, Table
from gpuboost.data.categories import date_in, is_word_for_missing, number_in, seconds_of
from gpuboost.data.column_pool import ColumnPool
from gpuboost.data.diagnostics import RowLocation, format_list
from gpuboost.data.io.csv.values import DATE_FORMATS, FEW_VALUES, ValueFormat, format_of
from gpuboost.data.schema import MAX_FEATURES, Feature, Schema
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import namespace_of, to_host

_SECONDS_PER_HOUR = 3600
# Integers alone are ids, which are rightly strings.
_CONTINUOUS_FORMATS = DATE_FORMATS | {ValueFormat.POINT, ValueFormat.POINT_OR_THOUSANDS}
_NEUTRAL_FORMATS = {ValueFormat.INTEGER, ValueFormat.FLOAT, ValueFormat.PLACEHOLDER}
_SAMPLE_VALUES = 100
# With fewer rows for each value, or more values, categories would be of little use even if they were codes.
_MIN_ROWS_PER_CODE, _MAX_CODES = 10, 1000


@dataclass
class _ColumnSummary:
    """The type of one column in some partitions, with its categories or its dates."""

    kind: FeatureKind
    location: RowLocation  # Of one of the partitions, for messages.
    categories: set[Category] = field(default_factory=set)
    hours: np.ndarray = field(default_factory=lambda: np.empty(0))  # The hours since 1970 that occur.
    has_zone: bool = False
    declared: set[Category] = field(default_factory=set)  # The categories that a categorical declares.
    is_string: bool = False  # As against a categorical, which says that it holds categories.
    integer_type: str = "int64"
    order: tuple[Category, ...] | None = None  # The order that an ordered categorical declares.


@dataclass
class TableSummary:
    """The columns of some partitions, and a summary of each that has values."""

    partition: int  # The first of the partitions. Its column order is the model's.
    location: RowLocation
    names: tuple[str, ...]
    has_names: bool
    by_column: dict[str, _ColumnSummary]

    def update(self, other: "TableSummary") -> None:
        """Add the summary of other rows. Raises if their columns or types differ."""
        self._require_same_columns(other)
        if other.partition < self.partition:
            self.partition, self.location, self.names = other.partition, other.location, other.names
        for name, theirs in other.by_column.items():
            mine = self.by_column.setdefault(name, replace(theirs, categories=set(), declared=set()))
            if mine.kind != theirs.kind:
                raise DataError(
                    f"Column {name!r} is a {mine.kind} in {mine.location} but a {theirs.kind} in "
                    f"{theirs.location}. Give it one type."
                )
            if mine.has_zone != theirs.has_zone:
                raise DataError(
                    f"The times of column {name!r} have a zone in only one of {mine.location} and "
                    f"{theirs.location}. Give all of them a zone, or none."
                )
            mine.integer_type = columns.common_integer_type(mine.integer_type, theirs.integer_type)
            mine.order = columns.common_order([mine.order, theirs.order])
            mine.declared |= theirs.declared
            mine.is_string &= theirs.is_string
            mine.categories |= theirs.categories
            mine.hours = np.union1d(mine.hours, theirs.hours) if len(theirs.hours) else mine.hours
            if len(mine.categories) > MAX_CATEGORIES:
                raise _too_many_categories(name)

    def _require_same_columns(self, other: "TableSummary") -> None:
        odd = sorted(set(self.names) ^ set(other.names))
        if odd:
            raise DataError(
                f"The columns differ between {self.location} and {other.location}: only one has "
                f"{format_list(odd)}. Add what is absent, or choose columns with `Dataset(features=...)`."
            )


def summarize(table: Table, partition: int, location: RowLocation, pool: ColumnPool) -> TableSummary:
    """Summarize a chunk of a partition."""
    _check_feature_count(table.width)
    if not isinstance(table, Frame):
        names = tuple(f"f{position}" for position in range(table.width))
        return TableSummary(
            partition=partition, location=location, names=names, has_names=False, by_column={}
        )
    names = tuple(table.columns)
    _check_names(names)
    not_numeric = [name for name in names if not columns.is_numeric(table.columns[name].type)]

    def examine(name: str) -> _ColumnSummary | None:
        found = _examine(table.columns[name], name, location)
        return replace(found, is_string=True) if found and name in table.strings else found

    examined = pool.map(examine, not_numeric, table.rows, table.xp is not np)
    by_column = dict(zip(not_numeric, examined, strict=True))
    # Of numbers only a value or so is read, which is not worth a thread.
    numbers = [name for name in names if name not in by_column]
    by_column.update(zip(numbers, pool.map(examine, numbers, rows=1), strict=True))
    present = {name: found for name in names if (found := by_column[name])}
    return TableSummary(
        partition=partition, location=location, names=names, has_names=True, by_column=present
    )


def hstack_summaries(summaries: Sequence[TableSummary]) -> TableSummary | None:
    """Join the summaries of different columns of the same rows."""
    if len(summaries) <= 1:
        return next(iter(summaries), None)
    names = tuple(name for one in summaries for name in one.names)
    _check_feature_count(len(names))
    by_column = {name: found for one in summaries for name, found in one.by_column.items()}
    return replace(summaries[0], names=names, by_column=by_column)


def merge_summaries(first: TableSummary | None, second: TableSummary | None) -> TableSummary | None:
    """Merge the summaries of different rows. It updates `first`."""
    if first and second:
        first.update(second)
    return first or second


def infer_schema(summaries: Iterable[TableSummary | None], missing: float | None) -> tuple[Schema, set[str]]:
    """Return the schema that fits the summaries of all ranks, and the columns that hold plain strings."""
    first, *others = filter(None, summaries)
    merged = replace(first, by_column={})
    for summary in (first, *others):
        merged.update(summary)
    if not merged.names:
        raise DataError("The data has no feature columns.")
    if not merged.has_names:
        return Schema(tuple(map(Feature, merged.names)), has_names=False, missing=missing), set()
    features = tuple(_infer_feature(name, merged.by_column.get(name), missing) for name in merged.names)
    strings = {name for name, column in merged.by_column.items() if column.is_string}
    return Schema(features, has_names=True, missing=missing), strings


def _check_feature_count(width: int) -> None:
    if width > MAX_FEATURES:
        raise DataError(
            f"The data has {width:,} features, and the limit is {MAX_FEATURES:,}. "
            "Drop the columns that are empty or rare, or hash them into fewer."
        )


def _check_names(names: Sequence[str]) -> None:
    """Refuse a name that cannot be saved, now rather than after training."""
    columns.require_short(names, "The column name")
    for name in names:
        if name.encode(errors="replace").decode() != name:
            raise DataError(f"The column name {name!r} is not valid Unicode. Rename the column.")


def _examine(column: Column, name: str, location: RowLocation) -> _ColumnSummary | None:
    kind = columns.kind_of(column, name)
    if kind == FeatureKind.CATEGORY:
        if (categories := columns.distinct_categories(column, MAX_CATEGORIES)) is None:
            raise _too_many_categories(name)
        columns.require_short(categories, f"In column {name!r}, the value")
        if not categories:
            return None
        return _ColumnSummary(
            kind,
            location,
            categories=categories,
            declared=columns.declared_categories(column),
            integer_type=columns.integer_type(column),
            order=columns.declared_order(column),
        )
    if kind == FeatureKind.DATE:
        seconds = columns.seconds_since(column, 0)
        xp = namespace_of(seconds)
        hours = xp.floor(seconds[~xp.isnan(seconds)] / _SECONDS_PER_HOUR)
        return _ColumnSummary(
            kind, location, hours=to_host(xp.unique(hours)), has_zone=columns.has_zone(column)
        )
    return _ColumnSummary(kind, location) if kind else None


def _infer_feature(name: str, found: _ColumnSummary | None, missing: float | None) -> Feature:
    if found is None:
        return Feature(name, FeatureKind.EMPTY)
    if found.kind == FeatureKind.NUMBER:
        return Feature(name)
    if found.kind == FeatureKind.DATE:
        # float32 is finest near the origin. A stand-in such as 1900-01-01, however frequent, is one hour.
        origin = int(found.hours[len(found.hours) // 2]) * _SECONDS_PER_HOUR
        return Feature(name, FeatureKind.DATE, origin=origin, has_zone=found.has_zone)
    # Among integer categories, the number that stands for a missing value is none.
    present = found.categories - {missing} if missing in found.categories else found.categories
    if not (categories := sorted_categories(present)):
        return Feature(name, FeatureKind.EMPTY)
    order = found.order and _with_one_type([category for category in found.order if category != missing])
    feature = Feature(
        name, FeatureKind.CATEGORY, categories, integer_type=found.integer_type, declared_order=order
    )
    return feature.with_declared(found.declared - present)


def _with_one_type(categories: Collection[Category]) -> tuple[Category, ...]:
    """Return the same integers, or if there is a string among them, all as strings."""
    are_integers = all(isinstance(category, int) for category in categories)
    return tuple(categories if are_integers else dict.fromkeys(map(str, categories)))


def sorted_categories(categories: Collection[Category]) -> tuple[Category, ...]:
    """Return categories of one type, in the order of their values."""
    is_ready = isinstance(categories, set) and len(set(map(type, categories))) == 1
    return tuple(sorted(categories if is_ready else _with_one_type(categories)))


def _too_many_categories(name: str) -> DataError:
    return DataError(
        f"Column {name!r} has more than {MAX_CATEGORIES:,} different values, too many for categories. "
        "If it holds free text or an id for each row, leave it out; if numbers or dates, convert it."
    )


def parse_string_features(schema: Schema, names: Collection[str], rows: int) -> Schema:
    """Make numeric or date features of those string columns `names` whose values all are such.

    Dask makes strings of decimals and `date` objects unasked.
    """
    features = (
        _parse_feature(one, rows) if one.name in names and _look_continuous(one.categories) else one
        for one in schema.features
    )
    return replace(schema, features=tuple(features)) if names else schema


def _parse_feature(feature: Feature, rows: int) -> Feature:
    """Numbers are codes if they recur often, or if two spell one value, as the versions 1.1 and 1.10 do."""
    texts = [text for text in map(str, feature.categories) if not is_word_for_missing(text)]
    numbers = {number_in(text) for text in texts} - {None}
    if len(numbers) == len(texts) and len(texts) > min(rows / _MIN_ROWS_PER_CODE, _MAX_CODES):
        return Feature(feature.name, is_text=True)
    dates: list[datetime] = [date for text in texts if (date := date_in(text))]
    zones = {date.tzinfo is not None for date in dates}
    if len(dates) < len(texts) or len(zones) > 1:
        return feature
    hours = sorted({math.floor(seconds_of(date, 0) / _SECONDS_PER_HOUR) for date in dates})
    origin = hours[len(hours) // 2] * _SECONDS_PER_HOUR
    return Feature(feature.name, FeatureKind.DATE, origin=origin, has_zone=True in zones, is_text=True)


def require_label_unlike_numbers(label_name: str, classes: Sequence[Any] | None) -> None:
    """Raise if a label's classes look like numbers or dates. Call it if the label decides the objective."""
    if _look_continuous(classes or ()):
        raise DataError(
            f"The {label_name} is text, but its values look like numbers or dates. Convert it, or if they "
            "are classes, name a classifier's objective or criterion."
        )


def type_warnings(schema: Schema) -> list[str]:
    """Return a warning if categorical features look like numbers or dates."""
    names = [feature.name for feature in schema.features if _look_continuous(feature.categories)]
    if not names:
        return []
    return [
        f"The values of column {format_list(names)} look like numbers or dates, but were read as categories, "
        "which have no order. Convert them, unless they are codes."
    ]


def _look_continuous(values: Sequence[Any]) -> bool:
    if len(values) <= FEW_VALUES or not isinstance(values[0], str):
        return False
    formats = set()
    for value in values[:: 1 + len(values) // _SAMPLE_VALUES]:
        formats.add(format_of(value))
        if ValueFormat.WORD in formats:
            return False
    return bool(formats & _CONTINUOUS_FORMATS) and formats <= _CONTINUOUS_FORMATS | _NEUTRAL_FORMATS
