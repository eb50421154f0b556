"""The binned matrix as kernels see it: its bin columns, and how a page's bins lie in memory.

A page is one run of bytes, so it can be kept on the device, on the host or on disk alike.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuboost.runtime.arrays import Array

BINS = 256
OTHER_COLUMNS_BIN, FIRST_CATEGORY_BIN = 1, 2
VALUES_PER_COLUMN = BINS - 2  # The cuts or the categories that one bin column holds.
COLUMNS_PER_CODE = 4  # How many of a feature's bin columns a compact page can merge into 16 bits.
FEW_BINS = 8  # So few are searched by one GPU thread, and more by a warp.

# A sparse entry is its feature above a code: 0 if missing, else 1 plus the cuts passed in all its columns.
CODE_BITS = 16


class BinColumnTables(NamedTuple):
    """The arrays of `BinColumns`, on the device."""

    count_: int
    feature: Array  # int32 [bin columns]
    first_category: Array  # int32 [bin columns]
    cuts: Array  # float32 [bin columns, BINS], sorted, then NaN
    first_bin: Array  # int32 [bin columns + 1]: a histogram lists each column's bins in turn
    many_bin_columns: Array  # int32: the numeric columns of over `FEW_BINS` bins
    many_bin_count: int
    few_bin_count: int  # Of the other numeric columns.


class PageShape(NamedTuple):
    """The size of a page, in rows and in sparse entries."""

    rows: int
    entries: int  # Counted only in sparse pages.


class ColumnUse(NamedTuple):
    """How the trees of a fit use the bin columns."""

    max_columns: int  # That one tree builds histograms for.
    max_bins: int  # Of any column.
    passes: float  # About how often a tree sums each row.
    samples_by_tree: bool  # Whether each tree draws columns of its own.
    merged: np.ndarray  # int32 [codes, COLUMNS_PER_CODE]: the columns that can share each code; then -1


class ColumnPacking(NamedTuple):
    """Which bin columns the bytes of a compact page hold.

    Columns of few bins share a byte, as the digits of one number, and one histogram of that byte gives all of
    theirs.

    Or the page *is merged*: neighbouring numeric columns of one feature share a 16-bit code, which is 0 for a
    missing value, and else 1 plus the cuts passed in all of them. Each of its bytes lists two of the columns.
    """

    sources: Array  # int32 [capacity]: the columns of each byte in turn, lowest digit first; then -1
    capacity: int
    per_byte: int
    radix: int
    is_merged: bool = False


class DenseBins(NamedTuple):
    """A dense page: its bins in row-major feature groups, column-major, or both. Either may be `None`."""

    feature_groups: Array  # uint8 [groups, rows, bin columns of a group], for histograms
    columns: Array  # uint8 [bin columns, rows], for partitioning rows
    packing: ColumnPacking | None = None  # If the feature groups hold only some of the columns.

    def write(self, column: int, rows: slice, bins: Array) -> None:
        """Replace the bins of a range of rows in one column."""
        if self.feature_groups is not None:
            group, within = divmod(column, self.feature_groups.shape[2])
            self.feature_groups[group, rows, within] = bins
        if self.columns is not None:
            self.columns[column, rows] = bins


class SparseBins(NamedTuple):
    """A sparse page, in compressed sparse rows."""

    rows: int
    starts: Array  # int64 [rows + 1], into `entries`
    entries: Array  # uint32, sorted within a row
    column_features: Array  # int32 [bin columns]
    first_bin_columns: Array  # int32 [features + 1]: each feature's first bin column


@dataclass(frozen=True)
class DenseLayout:
    """The layout of dense pages, with a byte for each row of each bin column."""

    bin_columns: int
    group_width: int  # 0 for no feature groups.
    has_columns: bool  # Whether it has a column-major copy.

    def size(self, shape: PageShape) -> int:
        """Return a page's bytes."""
        return shape.rows * self._padded_columns + self._column_rows(shape) * self.bin_columns

    def view(self, data: Array, shape: PageShape) -> DenseBins:
        """View a page's bytes as its arrays."""
        end, column_rows = shape.rows * self._padded_columns, self._column_rows(shape)
        return DenseBins(
            data[:end].reshape(-1, shape.rows, self.group_width) if self.group_width else None,
            data[end : self.size(shape)].reshape(self.bin_columns, column_rows) if column_rows else None,
        )

    def _column_rows(self, shape: PageShape) -> int:
        return shape.rows if self.has_columns else 0

    @property
    def _padded_columns(self) -> int:
        return self.bin_columns + -self.bin_columns % self.group_width if self.group_width else 0


@dataclass(frozen=True, eq=False)
class SparseLayout:
    """The layout of sparse pages, with four bytes for each value that is not missing."""

    column_features: Array
    first_bin_columns: Array

    def size(self, shape: PageShape) -> int:
        """Return a page's bytes."""
        return 8 * (shape.rows + 1) + 4 * shape.entries

    def view(self, data: Array, shape: PageShape) -> SparseBins:
        """View a page's bytes as its arrays."""
        end = 8 * (shape.rows + 1)
        starts, entries = data[:end].view(np.int64), data[end : self.size(shape)].view(np.uint32)
        return SparseBins(
            rows=shape.rows,
            starts=starts,
            entries=entries,
            column_features=self.column_features,
            first_bin_columns=self.first_bin_columns,
        )


Bins: TypeAlias = DenseBins | SparseBins
PageLayout: TypeAlias = DenseLayout | SparseLayout
