"""Finds the one schema that fits every partition on every rank."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpuboost.data import columns
from gpuboost.data.columns import Category, Column, Kind
from gpuboost.data.partitions import Partition, naming_partition
from gpuboost.data.schema import Feature, Schema
from gpuboost.data.tables import Matrix, listed
from gpuboost.errors import DataError

MOST_CATEGORIES = 100_000
_SECONDS_PER_HOUR = 3600


@dataclass
class _Findings:
    """What some partitions hold in one column."""

    kind: Kind
    partition: int  # One of them, for messages.
    categories: set[Category] = field(default_factory=set)
    hours: np.ndarray = field(default_factory=lambda: np.empty(0))  # Those that occur, since 1970.


@dataclass
class Survey:
    """What some partitions hold. Surveys merge in any order to the same schema."""

    partition: int  # The first of them. Its column order is the model's.
    names: tuple[str, ...]
    has_names: bool
    findings: dict[str, _Findings]

    def absorb(self, other: "Survey") -> None:
        self._require_same_columns(other)
        if other.partition < self.partition:
            self.partition, self.names = other.partition, other.names
        for name, theirs in other.findings.items():
            mine = self.findings.setdefault(name, _Findings(theirs.kind, theirs.partition))
            if mine.kind != theirs.kind:
                raise DataError(
                    f"Column {name!r} is a {mine.kind} in partition {mine.partition} but a {theirs.kind} in "
                    f"partition {theirs.partition}. Give it one type."
                )
            mine.categories |= theirs.categories
            mine.hours = np.union1d(mine.hours, theirs.hours) if len(theirs.hours) else mine.hours
            _require_few(mine.categories, name)

    def schema(self) -> Schema:
        if not self.names:
            raise DataError("The data has no feature columns.")
        return Schema(tuple(_feature(name, self.findings.get(name)) for name in self.names), self.has_names)

    def _require_same_columns(self, other: "Survey") -> None:
        odd = sorted(set(self.names) ^ set(other.names))
        if odd:
            raise DataError(
                f"Partitions {self.partition} and {other.partition} have different columns: only one has "
                f"{listed(odd)}. Add what is absent, or choose columns with `Dataset(features=...)`."
            )


def survey(partition: Partition) -> Survey:
    table = partition.features
    if isinstance(table, Matrix):
        return Survey(partition.index, tuple(f"f{position}" for position in range(table.width)), False, {})
    with naming_partition(partition.index):
        findings = {name: _examine(column, name, partition.index) for name, column in table.columns.items()}
    return Survey(
        partition.index, tuple(findings), True, {name: found for name, found in findings.items() if found}
    )


def merge(surveys: Iterable[Survey | None]) -> Survey | None:
    merged = None
    for one in filter(None, surveys):
        merged = merged or Survey(one.partition, one.names, one.has_names, {})
        merged.absorb(one)
    return merged


def _examine(column: Column, name: str, partition: int) -> _Findings | None:
    kind = columns.kind_of(column, name)
    if kind == Kind.CATEGORY:
        categories = {columns.as_category(value) for value in columns.distinct_values(column)}
        return _Findings(kind, partition, categories) if categories else None
    if kind == Kind.DATE:
        hours = np.floor(columns.seconds_since(column.drop_null(), 0) / _SECONDS_PER_HOUR)
        return _Findings(kind, partition, hours=np.unique(hours))
    return _Findings(kind, partition) if kind else None


def _feature(name: str, found: _Findings | None) -> Feature:
    if found is None or found.kind == Kind.NUMBER:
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
