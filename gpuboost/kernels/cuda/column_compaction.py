"""Copies bin columns into a compact page, whose histograms take fewer additions.

A packed page has only a tree's sampled columns, several to a byte if they have few bins. A merged page has
one 16-bit code for the several columns of a feature with many bins. `ColumnPacking` describes both.
"""

from pathlib import Path

import numpy as np

from gpuboost.kernels.backend import Backend, ColumnCompactor
from gpuboost.kernels.cuda.feature_groups import (
    BLOCK_COLUMNS,
    FeatureGroups,
    column_major_of,
    feature_groups_of,
    packed_width,
)
from gpuboost.kernels.cuda.histogram import MERGED_SHARED_BYTES
from gpuboost.kernels.layouts import (
    BINS,
    COLUMNS_PER_CODE,
    BinColumnTables,
    ColumnPacking,
    ColumnUse,
    DenseBins,
)
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda.launch import Kernel, attribute, blocks_for

_HERE = Path(__file__).parent
_COPY_BY_COLUMN = Kernel("copy_by_column", _HERE / "column_compaction.cu")
_LIST_COLUMNS = Kernel("list_columns", _HERE / "column_compaction.cu")
_PACK_COLUMNS = Kernel("pack_columns", _HERE / "column_compaction.cu")
_MERGE_COLUMNS = Kernel("merge_columns", _HERE / "column_compaction.cu")

_THREADS = 256
_CODE_COST = 2.0  # Of adding a 16-bit code to a histogram, in units of adding a byte.
_COPY_COST = 0.5  # Of reading or writing a byte, in units of adding it to a histogram.
_MAX_COST = 0.85  # As a part of the plain histograms' cost. A smaller gain is not worth the memory.
_MIN_SAVED_ADDITIONS = 1 << 26  # For a tree. Fewer do not repay two more launches.


def make_compactor(
    page: DenseBins, bin_columns: BinColumnTables, use: ColumnUse, max_bytes: int, backend: Backend
) -> ColumnCompactor | None:
    """Implement `Backend.new_column_compactor`."""
    kind = cheapest_kind(page, bin_columns, use, max_bytes, attribute("MaxSharedMemoryPerBlockOptin"))
    return kind(_by_column(page, bin_columns, backend), bin_columns, use, backend) if kind else None


def cheapest_kind(
    page: DenseBins, bin_columns: BinColumnTables, use: ColumnUse, max_bytes: int, shared_bytes: int
) -> "type[ColumnPacker | ColumnMerger] | None":
    """Return the compactor that makes trees fastest within `max_bytes`, or None if none pays."""
    groups, rows, width = page.feature_groups.shape
    plain = use.passes * groups * width
    row_bytes = max_bytes // max(rows, 1) - (bin_columns.count_ if page.columns is None else 0)
    kinds = (ColumnPacker, ColumnMerger) if shared_bytes >= MERGED_SHARED_BYTES else (ColumnPacker,)
    costs = {kind: kind.cost(use) for kind in kinds if kind.row_bytes(use) <= row_bytes}
    best = min(costs, key=costs.__getitem__, default=None)
    if not best or costs[best] > _MAX_COST * plain or rows * (plain - costs[best]) < _MIN_SAVED_ADDITIONS:
        return None
    return best


class ColumnPacker:
    """The `ColumnCompactor` of a packed page, which it refills for each tree that samples columns."""

    def __init__(
        self, columns: Array, bin_columns: BinColumnTables, use: ColumnUse, backend: Backend
    ) -> None:
        per_byte, row_bytes = _per_byte(use), self.row_bytes(use)
        sources = backend.zeros((row_bytes * per_byte,), np.int32)
        packing = ColumnPacking(sources, len(sources), per_byte, use.max_bins)
        self.page, self._bin_columns = _empty_page(columns, row_bytes, packing, backend), bin_columns

    @staticmethod
    def row_bytes(use: ColumnUse) -> int:
        needed = blocks_for(use.max_columns, _per_byte(use))
        return needed + -needed % packed_width(needed)

    @classmethod
    def cost(cls, use: ColumnUse) -> float:
        """Return what a row costs a tree, in additions of a byte."""
        row_bytes = cls.row_bytes(use)
        return use.passes * row_bytes + use.samples_by_tree * _COPY_COST * (use.max_columns + row_bytes)

    def gather(self, in_tree: Array) -> None:
        _LIST_COLUMNS(1, 4 * _THREADS, self._bin_columns, in_tree, self.page.packing)
        _fill(self.page, _PACK_COLUMNS)


class ColumnMerger:
    """The `ColumnCompactor` of a merged page, which holds all columns and so is filled once."""

    def __init__(
        self, columns: Array, bin_columns: BinColumnTables, use: ColumnUse, backend: Backend
    ) -> None:
        row_bytes = self.row_bytes(use)
        sources = np.full((row_bytes // 2, COLUMNS_PER_CODE), -1, np.int32)
        sources[: len(use.merged)] = use.merged
        packing = ColumnPacking(
            backend.upload(sources), sources.size, COLUMNS_PER_CODE // 2, 1, is_merged=True
        )
        self.page = _empty_page(columns, row_bytes, packing, backend)
        _fill(self.page, _MERGE_COLUMNS)

    @staticmethod
    def row_bytes(use: ColumnUse) -> int:
        needed = max(2 * len(use.merged), BLOCK_COLUMNS)
        return needed + -needed % packed_width(needed)

    @classmethod
    def cost(cls, use: ColumnUse) -> float:
        """Return what a row costs a tree, in additions of a byte."""
        return use.passes * cls.row_bytes(use) / 2 * _CODE_COST

    def gather(self, in_tree: Array) -> None:
        pass


def _by_column(page: DenseBins, bin_columns: BinColumnTables, backend: Backend) -> Array:
    """Return the page's column-major copy, which is made if there is none."""
    if page.columns is not None:
        return page.columns
    groups, rows, _ = page.feature_groups.shape
    columns = backend.xp.empty((bin_columns.count_, rows), np.uint8)
    arguments = feature_groups_of(page), len(columns), FeatureGroups.of(columns, rows, 1)
    _COPY_BY_COLUMN((blocks_for(rows, _THREADS), groups), _THREADS, *arguments)
    return columns


def _empty_page(columns: Array, row_bytes: int, packing: ColumnPacking, backend: Backend) -> DenseBins:
    width = packed_width(row_bytes)
    return DenseBins(
        backend.xp.empty((row_bytes // width, columns.shape[1], width), np.uint8), columns, packing
    )


def _fill(page: DenseBins, launch: Kernel) -> None:
    groups, rows, _ = page.feature_groups.shape
    arguments = column_major_of(page), page.packing, feature_groups_of(page)
    launch((blocks_for(rows, _THREADS), groups), _THREADS, *arguments)


def _per_byte(use: ColumnUse) -> int:
    return max(count for count in range(1, 9) if use.max_bins**count <= BINS)
