"""What the file formats share: row groups, the splits that workers read, and the choice of columns.

A scan describes each file as a list of row groups. `split_file` joins or divides those into splits, each of
which becomes one partition of the data set.
"""

import math
import zlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import accumulate
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa

from gpuboost.data.adapters.columns import FeatureKind
from gpuboost.data.adapters.frames import find_columns, match_columns
from gpuboost.data.diagnostics import RowLocation
from gpuboost.data.io.csv.values import NULL_VALUES
from gpuboost.data.io.files import InputFile
from gpuboost.data.schema import Schema
from gpuboost.errors import DataError

MAX_SPLIT_BYTES = 128 * 2**20


@dataclass(frozen=True, kw_only=True)
class RowGroup:
    """The smallest part of a file that can be read by itself: a Parquet row group or a block of text."""

    start: int  # Counts row groups in Parquet, and bytes in text.
    stop: int
    rows: int  # Without those that are deleted or filtered out.
    nbytes: int  # In memory, roughly.
    line: int = 0  # In text, the number of its first line.
    # If it skips rows: how many it stores, and a compressed bit for each.
    kept: tuple[int, bytes] | None = field(default=None, repr=False)

    def keeping(self, mask: np.ndarray) -> Self:
        """Return the row group with only the stored rows for which `mask` is true."""
        if (rows := int(mask.sum())) == len(mask):
            return self
        kept = len(mask), zlib.compress(np.packbits(mask).data, 1)
        return replace(self, rows=rows, nbytes=self.nbytes * rows // len(mask), kept=kept)

    def mask(self) -> np.ndarray:
        """Return whether each stored row is kept."""
        if self.kept is None:
            return np.ones(self.rows, bool)
        stored, bits = self.kept
        return np.unpackbits(np.frombuffer(zlib.decompress(bits), np.uint8), count=stored).view(bool)


@dataclass(frozen=True)
class RowGroupSlice:
    """The rows from `start` to `stop` of consecutive row groups."""

    row_groups: tuple[RowGroup, ...]
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def is_whole(self) -> bool:
        return self.rows == sum(group.rows for group in self.row_groups)


@dataclass(frozen=True, kw_only=True)
class FileSplit:
    """Consecutive rows of one file, which any worker can read. Subclasses read a format."""

    file: InputFile
    row_range: RowGroupSlice
    first_row: int  # Within the file.

    @property
    def rows(self) -> int:
        return self.row_range.rows

    @property
    def location(self) -> RowLocation:
        return RowLocation(str(self.file), self.first_row)

    def slice(self, begin: int, end: int) -> Self:
        """Return the split of these rows, which must be at least one. It reads only their row groups."""
        groups = self.row_range.row_groups
        start, stop = self.row_range.start + begin, self.row_range.start + end
        edges = list(accumulate((group.rows for group in groups), initial=0))
        first, last = bisect_right(edges, start) - 1, bisect_right(edges, stop - 1) - 1
        row_range = RowGroupSlice(groups[first : last + 1], start - edges[first], stop - edges[first])
        return replace(self, row_range=row_range, first_row=self.first_row + begin)


def split_file(
    row_groups: Sequence[RowGroup], splits_per_row: Fraction
) -> Iterator[tuple[int, RowGroupSlice]]:
    """Yield the first row and the rows of each split of a file.

    Small row groups are joined and large ones divided, so that no split has more than `1 / splits_per_row`
    rows or `MAX_SPLIT_BYTES`.
    """
    first_row = 0
    for row_range in _row_ranges(row_groups, splits_per_row):
        yield first_row, row_range
        first_row += row_range.rows


def _row_ranges(row_groups: Sequence[RowGroup], splits_per_row: Fraction) -> Iterator[RowGroupSlice]:
    joined: list[RowGroup] = []
    filled = Fraction(0)
    for group in row_groups:
        if not group.rows:
            continue
        size = max(group.rows * splits_per_row, Fraction(group.nbytes, MAX_SPLIT_BYTES))  # In splits.
        if joined and filled + size > 1:
            yield _whole(joined)
            joined, filled = [], Fraction(0)
        if size > 1:
            count = min(math.ceil(size), group.rows)
            for i in range(count):
                yield RowGroupSlice((group,), group.rows * i // count, group.rows * (i + 1) // count)
        else:
            joined.append(group)
            filled += size
    if joined:
        yield _whole(joined)


def _whole(row_groups: Sequence[RowGroup]) -> RowGroupSlice:
    return RowGroupSlice(tuple(row_groups), 0, sum(group.rows for group in row_groups))


@dataclass(frozen=True)
class ColumnRequest:
    """A column to read, and what training knows about it that the files may leave open."""

    name: str
    # If given, the column is read as strings where the files store no type, and these strings are null.
    string_nulls: tuple[str, ...] | None = None
    date_order: str | None = None  # For dates such as 01/02/2024, if no value shows it.
    # Read the numbers that are stored, whatever pandas' metadata calls them: a period as its ordinal.
    is_number: bool = False

    @classmethod
    def text(cls, name: str, known: Collection[Any]) -> "ColumnRequest":
        """Request a column of strings. A value among `known` is not missing, even if it is spelled `NA`."""
        return cls(name, tuple(word for word in NULL_VALUES if not word or word not in known))

    @classmethod
    def for_features(cls, schema: Schema) -> dict[str, "ColumnRequest"]:
        """Return, by name, how to read each of a model's features as training did."""
        return {
            one.name: cls.text(one.name, one.categories)
            if one.needs_text
            else cls(one.name, date_order=one.date_order, is_number=one.kind == FeatureKind.NUMBER)
            for one in schema.features
        }


@dataclass(frozen=True)
class ColumnSelection:
    """The columns to scan, under the names that the table gives them."""

    columns: Sequence[str] | None  # `None` for all, as the first file that has each spells it.
    also: Sequence[str] = ()  # With `columns`: further names, which may mean the same columns again.


class FileReader(Protocol):
    """The reader of one Parquet or CSV file."""

    @property
    def file(self) -> InputFile: ...

    def read(self, row_groups: Sequence[RowGroup], requests: Sequence[ColumnRequest]) -> Iterator[pa.Table]:
        """Yield tables with a column for each of `requests`, which may name one twice."""


@dataclass(frozen=True)
class FileScan:
    """The result of scanning all the Parquet or CSV files of a table."""

    schema: pa.Schema  # Of the columns that are stored in the files, and not in the names of folders.
    files: list[tuple[FileReader, list[RowGroup]]]
    date_orders: Mapping[str, str] = field(default_factory=dict)  # Of CSV columns whose dates showed one.
    pandas_types: Mapping[str, str] = field(default_factory=dict)  # Parquet has them for Hive folders too.


def all_names(lists: Iterable[Sequence[str]]) -> list[str]:
    """Return the names in any of the lists, without a later list's spellings in another letter case."""
    names: list[str] = []
    for more in lists:
        known = set(find_columns(names, more).values())
        names += dict.fromkeys(name for name in more if name not in known)
    return names


def choose_columns(
    headers: Sequence[tuple[InputFile, Sequence[str]]], selection: ColumnSelection
) -> list[dict[str, str]]:
    """Return each file's spelling of the selected columns that all files store. It must hold each once."""
    columns = all_names(names for _, names in headers) if selection.columns is None else selection.columns
    also = () if selection.columns is None else selection.also
    spellings = []
    for file, names in headers:
        counts, present = Counter(names), [*names, *dict(file.partition_values)]
        spelling = match_columns(columns, present, str(file))
        spelling |= match_columns([name for name in also if name not in spelling], present, str(file))
        for spelled in spelling.values():
            if counts[spelled] > 1:
                raise DataError(
                    f"{file} has {counts[spelled]} columns named {spelled!r}. Rename all but one."
                )
        spellings.append({name: spelled for name, spelled in spelling.items() if spelled in counts})
    stored = set(spellings[0]).intersection(*spellings)
    return [{name: spelled for name, spelled in each.items() if name in stored} for each in spellings]
