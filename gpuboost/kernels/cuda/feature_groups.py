"""The layout of dense bins on a GPU: columns are divided into feature groups, each stored row by row."""

from typing import NamedTuple

from gpuboost.kernels.layouts import DenseBins, DenseLayout
from gpuboost.runtime.arrays import Array

BLOCK_COLUMNS = 32  # The most that one block bins or sums.
# Memory is fetched this many bytes at a time, so what one block brings in for a row serves a second.
_MAX_GROUP_WIDTH, _MIN_COLUMNS_TO_PAD = 64, 512
RUN_COLUMNS = 16  # A thread loads so many at once.
_MAX_COLUMNS_IN_ONE_GROUP = 144  # Beyond this, half a block of padding is little.
# On wider data histograms dwarf partitioning, and a copy by columns would only double the memory.
_MAX_COLUMNS_TO_COPY = 128


class FeatureGroups(NamedTuple):
    """Dense bins as a kernel's argument: uint8 `[groups, rows, width]`. A width of 1 is column-major."""

    data: Array | None
    rows: int
    width: int
    width_log2: int  # Rounded up.

    @classmethod
    def of(cls, data: Array | None, rows: int, width: int) -> "FeatureGroups":
        """Describe bins of that shape."""
        return cls(data=data, rows=rows, width=width, width_log2=(width - 1).bit_length())


def dense_layouts(bin_columns: int) -> tuple[DenseLayout, DenseLayout]:
    """Return the fastest and the smallest layout for that many columns."""
    fastest, smallest = _group_widths(bin_columns)
    has_columns = bin_columns <= _MAX_COLUMNS_TO_COPY
    return DenseLayout(bin_columns, fastest, has_columns), DenseLayout(bin_columns, smallest, False)


def _group_widths(bin_columns: int) -> tuple[int, int]:
    """Return the fastest and the smallest width. A single group pads least, but its rows straddle the
    fetches.
    """
    aligned = _aligned_width(bin_columns)
    if (
        bin_columns <= BLOCK_COLUMNS
        or bin_columns > _MAX_COLUMNS_IN_ONE_GROUP
        or -bin_columns % BLOCK_COLUMNS < RUN_COLUMNS
    ):
        return aligned, aligned
    lone = bin_columns + -bin_columns % RUN_COLUMNS
    return lone if bin_columns < _MAX_GROUP_WIDTH else aligned, lone


def _aligned_width(bin_columns: int) -> int:
    if bin_columns >= _MIN_COLUMNS_TO_PAD or -bin_columns % _MAX_GROUP_WIDTH < BLOCK_COLUMNS:
        return _MAX_GROUP_WIDTH
    return min(max(4, 1 << (bin_columns - 1).bit_length()), BLOCK_COLUMNS)


def packed_width(columns: int) -> int:
    """Return the width of the feature groups of a compact page, whose rows have that many bytes."""
    return max(_aligned_width(columns), RUN_COLUMNS)


def columns_per_block(bin_columns: int) -> int:
    """Return how many columns one thread block bins or sums."""
    return min(_aligned_width(bin_columns), BLOCK_COLUMNS)


def feature_groups_of(bins: DenseBins) -> FeatureGroups:
    """Return a page's feature groups as a kernel's argument."""
    return FeatureGroups.of(bins.feature_groups, *bins.feature_groups.shape[1:])


def column_major_of(bins: DenseBins) -> FeatureGroups:
    """Return a page's column-major copy as a kernel's argument."""
    return FeatureGroups.of(bins.columns, bins.columns.shape[1], 1)
