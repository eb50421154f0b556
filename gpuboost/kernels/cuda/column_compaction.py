"""Copies a tree's sampled columns into a compact page, so that its histograms read and sum nothing else."""

from pathlib import Path

import numpy as np

from gpuboost.kernels.backend import Backend
from gpuboost.kernels.cuda.feature_groups import (
    FeatureGroups,
    column_major_of,
    feature_groups_of,
    packed_width,
)
from gpuboost.kernels.layouts import BINS, BinColumnTables, ColumnPacking, ColumnUse, DenseBins
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda.launch import Kernel, blocks_for

_HERE = Path(__file__).parent
_COPY_BY_COLUMN = Kernel("copy_by_column", _HERE / "column_compaction.cu")
_LIST_COLUMNS = Kernel("list_columns", _HERE / "column_compaction.cu")
_PACK_COLUMNS = Kernel("pack_columns", _HERE / "column_compaction.cu")

_THREADS = 256
_COPY_COST = 0.5  # Of reading or writing a byte, in units of adding it to a histogram.
_MAX_COST = 0.85  # As a part of the plain histograms' cost. A smaller gain is not worth the memory.
_MIN_SAVED_ADDITIONS = 1 << 26  # For a tree. Fewer do not repay two more launches.


class CudaColumnCompactor:
    """The `ColumnCompactor` of a GPU. It reads from a column-major copy, which it makes if there is none."""

    def __init__(
        self, page: DenseBins, bin_columns: BinColumnTables, use: ColumnUse, backend: Backend
    ) -> None:
        groups, rows, _ = page.feature_groups.shape
        per_byte, stored = _per_byte(use), _stored_columns(use)
        width, columns = packed_width(stored), page.columns
        if columns is None:
            columns = backend.xp.empty((bin_columns.count_, rows), np.uint8)
            arguments = feature_groups_of(page), len(columns), FeatureGroups.of(columns, rows, 1)
            _COPY_BY_COLUMN((blocks_for(rows, _THREADS), groups), _THREADS, *arguments)
        sources = backend.zeros((stored * per_byte,), np.int32)
        self.page = DenseBins(
            feature_groups=backend.xp.empty((stored // width, rows, width), np.uint8),
            columns=columns,
            packing=ColumnPacking(sources, len(sources), per_byte, use.max_bins),
        )
        self._bin_columns = bin_columns

    @staticmethod
    def pays(page: DenseBins, bin_columns: BinColumnTables, use: ColumnUse, max_bytes: int) -> bool:
        """Return whether a compact page makes trees faster, and fits in `max_bytes`."""
        groups, rows, width = page.feature_groups.shape
        stored = _stored_columns(use)
        plain = use.passes * groups * width
        compact = use.passes * stored + use.samples_by_tree * _COPY_COST * (use.max_columns + stored)
        needed_bytes = rows * (stored + (bin_columns.count_ if page.columns is None else 0))
        return (
            compact <= _MAX_COST * plain
            and rows * (plain - compact) >= _MIN_SAVED_ADDITIONS
            and needed_bytes <= max_bytes
        )

    def gather(self, in_tree: Array) -> None:
        page = self.page
        groups, rows, _ = page.feature_groups.shape
        _LIST_COLUMNS(1, 4 * _THREADS, self._bin_columns, in_tree, page.packing)
        arguments = column_major_of(page), page.packing, feature_groups_of(page)
        _PACK_COLUMNS((blocks_for(rows, _THREADS), groups), _THREADS, *arguments)


def _per_byte(use: ColumnUse) -> int:
    return max(count for count in range(1, 9) if use.max_bins**count <= BINS)


def _stored_columns(use: ColumnUse) -> int:
    """Return the bytes of a row in the compact page, with its padding."""
    needed = blocks_for(use.max_columns, _per_byte(use))
    return needed + -needed % packed_width(needed)
