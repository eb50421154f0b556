"""Finds the one schema that fits every partition on every rank."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gpuboost.data import columns
from gpuboost.data.columns import MOST_CATEGORIES, Category, Column, Kind
from gpuboost.data.crew import Crew
from gpuboost.data.lanes import MOST_LANES
from gpuboost.data.places import Place
from gpuboost.data.schema import Feature, Schema
from gpuboost.data.tables import Frame, Table, listed
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import namespace_of, to_host

_SECONDS_PER_HOUR = 3600


@dataclass
class _Findings:
    """What some partitions hold in one column."""

    kind: Kind
    place: Place  # Of one of them, for messages.
    categories: set[Category] = field(default_factory=set)
    hours: np.ndarray = field(default_factory=lambda: np.empty(0))  # Those that occur, since 1970.


@dataclass
class Survey:
    """What some partitions hold. Surveys merge in any order to the same schema."""

    partition: int  # The first of them. Its column order is the model's.
    place: Place
    names: tuple[str, ...]
    has_names: bool
    findings: dict[str, _Findings]

    def absorb(self, other: "Survey") -> None:
        self._require_same_columns(other)
        if other.partition < self.partition:
            self.partition, self.place, self.names = other.partition, other.place, other.names
        for name, theirs in other.findings.items():
            mine = self.findings.setdefault(name, _Findings(theirs.kind, theirs.place))
            if mine.kind != theirs.kind:
                raise DataError(
                    f"Column {name!r} is a {mine.kind} in {mine.place} but a {theirs.kind} in "
                    f"{theirs.place}. Give it one type."
                )
            mine.categories |= theirs.categories
            mine.hours = np.union1d(mine.hours, theirs.hours) if len(theirs.hours) else mine.hours
            _require_few(mine.categories, name)

    def schema(self) -> Schema:
        if not self.names:
            raise DataError("The data has no feature columns.")
        if not self.has_names:
            return Schema(tuple(map(Feature, self.names)), has_names=False)
        return Schema(tuple(_feature(name, self.findings.get(name)) for name in self.names), has_names=True)

    def _require_same_columns(self, other: "Survey") -> None:
        odd = sorted(set(self.names) ^ set(other.names))
        if odd:
            raise DataError(
                f"The columns differ between {self.place} and {other.place}: only one has "
                f"{listed(odd)}. Add what is absent, or choose columns with `Dataset(features=...)`."
            )


def survey(table: Table, partition: int, place: Place, crew: Crew) -> Survey:
    _require_narrow(table.width)
    if not isinstance(table, Frame):
        names = tuple(f"f{position}" for position in range(table.width))
        return Survey(partition, place, names, False, {})
    names = tuple(table.columns)
    _require_storable(names)
    slow = [name for name in names if not columns.is_numeric(table.columns[name].type)]

    def examine(name: str) -> _Findings | None:
        return _examine(table.columns[name], name, place)

    findings = dict(zip(slow, crew.map(examine, slow, table.rows, table.xp is not np), strict=True))
    # Of numbers only a value or so is read, which is not worth a thread.
    numbers = [name for name in names if name not in findings]
    findings.update(zip(numbers, crew.map(examine, numbers, rows=1), strict=True))
    return Survey(partition, place, names, True, {name: found for name in names if (found := findings[name])})


def joined(surveys: Sequence[Survey]) -> Survey:
    """Of different columns of the same rows."""
    if len(surveys) == 1:
        return surveys[0]
    names = tuple(name for one in surveys for name in one.names)
    _require_narrow(len(names))
    findings = {name: found for one in surveys for name, found in one.findings.items()}
    return replace(surveys[0], names=names, findings=findings)


def merge(surveys: Iterable[Survey | None]) -> Survey | None:
    merged = None
    for one in filter(None, surveys):
        merged = merged or Survey(one.partition, one.place, one.names, one.has_names, {})
        merged.absorb(one)
    return merged


def _require_narrow(width: int) -> None:
    if width > MOST_LANES:
        raise DataError(
            f"The data has {width:,} features, and the limit is {MOST_LANES:,}. "
            "Drop the columns that are empty or rare, or hash them into fewer."
        )


def _require_storable(names: Sequence[str]) -> None:
    """Now, rather than when the trained model is saved."""
    columns.require_short(names, "The column name")
    for name in names:
        if name.encode(errors="replace").decode() != name:
            raise DataError(f"The column name {name!r} is not valid Unicode. Rename the column.")


def _examine(column: Column, name: str, place: Place) -> _Findings | None:
    kind = columns.kind_of(column, name)
    if kind == Kind.CATEGORY:
        values = columns.distinct_values(column, MOST_CATEGORIES + 1)
        categories = {columns.as_category(value) for value in values}
        _require_few(categories, name)
        columns.require_short(categories, f"In column {name!r}, the value")
        return _Findings(kind, place, categories) if categories else None
    if kind == Kind.DATE:
        seconds = columns.seconds_since(column, 0)
        xp = namespace_of(seconds)
        hours = xp.floor(seconds[~xp.isnan(seconds)] / _SECONDS_PER_HOUR)
        return _Findings(kind, place, hours=to_host(xp.unique(hours)))
    return _Findings(kind, place) if kind else None


def _feature(name: str, found: _Findings | None) -> Feature:
    if found is None:
        return Feature(name, Kind.EMPTY)
    if found.kind == Kind.NUMBER:
        return Feature(name)
    if found.kind == Kind.DATE:
        # float32 is finest near the origin. A stand-in such as 1900-01-01, however frequent, is one hour.
        return Feature(name, Kind.DATE, origin=int(found.hours[len(found.hours) // 2]) * _SECONDS_PER_HOUR)
    return Feature(name, Kind.CATEGORY, tuple(_in_order(found.categories)))


def _in_order(categories: set[Category]) -> Sequence[Category]:
    if all(isinstance(category, int) for category in categories):
        return sorted(categories)
    return sorted({str(category) for category in categories})


def _require_few(categories: set[Category], name: str) -> None:
    if len(categories) > MOST_CATEGORIES:
        raise DataError(
            f"Column {name!r} has more than {MOST_CATEGORIES:,} different values, too many for categories. "
            "If it holds ids or free text, leave it out; if numbers or dates, convert it."
        )
