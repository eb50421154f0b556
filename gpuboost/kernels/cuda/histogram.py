"""Launches the kernels that sum gradients into histograms."""

from pathlib import Path
from typing import Any

from gpuboost.kernels.cuda.feature_groups import (
    BLOCK_COLUMNS,
    RUN_COLUMNS,
    feature_groups_of,
)
from gpuboost.kernels.layouts import BINS, BinColumnTables, Bins, ColumnPacking, SparseBins
from gpuboost.kernels.structs import AllowedFeatures, Level, SplitBuffers, Tree
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda.launch import Kernel, attribute, blocks_for, filling_grid

_HERE = Path(__file__).parent
_BUILD_DENSE = Kernel("build_histograms", _HERE / "histogram.cu")
_BUILD_NARROW = Kernel("build_narrow_histograms", _HERE / "histogram.cu")
_BUILD_DENSE_BY_DIGITS = Kernel("build_histograms", _HERE / "histogram_wide.cu")
_BUILD_NARROW_BY_DIGITS = Kernel("build_narrow_histograms", _HERE / "histogram_wide.cu")
_CLEAR_SHARED_NODES = Kernel("clear_shared_nodes", _HERE / "histogram.cu")
_BUILD_SPARSE = Kernel("build_histograms", _HERE / "sparse_histogram.cu")
_FILL_MISSING = Kernel("fill_missing", _HERE / "sparse_histogram.cu")

# These follow the kernels' own constants.
_WARP, _SPARSE_THREADS, _PROCESSOR_THREADS = 32, 256, 1024
_SHARED_BYTES = BINS * 2 * BLOCK_COLUMNS * 4

# Smaller histograms stay in the L2 cache, where clearing them all costs less than choosing.
_MIN_BYTES_TO_REPLACE = 10 << 20
# Many groups of columns do not divide the processors well. Then two smaller blocks share each.
_MAX_GROUPS_ALONE = 8

_UNPACKED = ColumnPacking(sources=None, capacity=0, per_byte=1, radix=BINS)


def build_histograms(
    bins: Bins,
    gradients: Array,
    partitioner: Any,
    tree: Tree,
    level: Level,
    bin_columns: BinColumnTables,
    features: AllowedFeatures,
    buffers: SplitBuffers,
    is_first: bool,
    is_wide: bool = False,
) -> None:
    """Implement `Backend.build_histograms`, with the kernel and grid that suit the page's layout."""
    built, arguments = (
        buffers.histograms[: level.built],
        (partitioner, tree, level, bin_columns, features, buffers),
    )
    may_replace = is_first and not is_wide and not isinstance(bins, SparseBins)
    replaces = may_replace and built.nbytes >= _MIN_BYTES_TO_REPLACE
    if is_first and not replaces:
        built.fill(0)
    if isinstance(bins, SparseBins):
        shared_bins, shared_features = _shared_part(bins, level)
        grid = filling_grid(blocks_for(bins.rows, _SPARSE_THREADS), 1, 1)
        shared_bytes = 8 * shared_bins + 4 * shared_features
        _BUILD_SPARSE(
            grid,
            _PROCESSOR_THREADS,
            bins,
            gradients,
            *arguments,
            shared_bins,
            shared_features,
            shared_bytes=shared_bytes,
        )
        return
    page = feature_groups_of(bins), bins.packing or _UNPACKED
    width = min(1 << page[0].width_log2, BLOCK_COLUMNS)
    if bins.packing:
        count = bins.packing.capacity // bins.packing.per_byte // width
    else:
        count = blocks_for(level.end_column, width) - level.first_column // width
    together = 1 if count <= _MAX_GROUPS_ALONE else 2
    grid, threads = (
        filling_grid(len(gradients) + level.built, count, together),
        _PROCESSOR_THREADS // together,
    )
    if replaces:
        _CLEAR_SHARED_NODES(grid, threads, *page, *arguments)
    dense, narrow = (
        (_BUILD_DENSE_BY_DIGITS, _BUILD_NARROW_BY_DIGITS) if is_wide else (_BUILD_DENSE, _BUILD_NARROW)
    )
    build = dense if width >= RUN_COLUMNS else narrow
    build(grid, threads, *page, gradients, *arguments, int(replaces), shared_bytes=_SHARED_BYTES)


def _shared_part(bins: SparseBins, level: Level) -> tuple[int, int]:
    """Return how many of a batch's first bins, and of the features, a block holds in shared memory."""
    # Half of it is left to the cache. A feature takes one word, and at least two bins of two words each.
    words = attribute("MaxSharedMemoryPerBlockOptin") // 8
    features = min(len(bins.first_bin_columns) - 1, words // 5)
    return min(level.total_bins, (words - features) // 2), features


def fill_missing(level: Level, bin_columns: BinColumnTables, buffers: SplitBuffers) -> None:
    """Implement `Backend.fill_missing`. The first column comes last, since it holds the node's total."""
    for first, end in (
        (level.first_column + 1, level.end_column),
        (level.first_column, level.first_column + 1),
    ):
        grid = level.built, blocks_for(end - first, _SPARSE_THREADS // _WARP)
        _FILL_MISSING(grid, _SPARSE_THREADS, level, bin_columns, buffers, first, end)
