"""Launches the kernels that sum gradients into histograms."""

from pathlib import Path
from typing import Any, NamedTuple

from gpuboost.kernels.cuda.feature_groups import (
    BLOCK_COLUMNS,
    RUN_COLUMNS,
    feature_groups_of,
)
from gpuboost.kernels.layouts import BINS, COLUMNS_PER_CODE, BinColumnTables, Bins, ColumnPacking, SparseBins
from gpuboost.kernels.structs import AllowedFeatures, Level, SplitBuffers, Tree
from gpuboost.kernels.vector_structs import SketchHistograms
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda.launch import Kernel, attribute, blocks_for, filling_grid

_HERE = Path(__file__).parent
_BUILD_DENSE = Kernel("build_histograms", _HERE / "histogram.cu")
_BUILD_NARROW = Kernel("build_narrow_histograms", _HERE / "histogram_narrow.cu")
_BUILD_MERGED = Kernel("build_merged_histograms", _HERE / "histogram_merged.cu")
_BY_DIGITS = {
    _BUILD_DENSE: Kernel("build_histograms", _HERE / "histogram_wide.cu"),
    _BUILD_NARROW: Kernel("build_narrow_histograms", _HERE / "histogram_wide.cu"),
    _BUILD_MERGED: Kernel("build_merged_histograms", _HERE / "histogram_wide.cu"),
}
_CLEAR_SHARED_NODES = Kernel("clear_shared_nodes", _HERE / "histogram.cu")
_BUILD_SPARSE = Kernel("build_histograms", _HERE / "sparse_histogram.cu")
_FILL_MISSING = Kernel("fill_missing", _HERE / "sparse_histogram.cu")

# These follow the kernels' own constants.
_WARP, _SPARSE_THREADS, _PROCESSOR_THREADS = 32, 256, 1024
_SHARED_BYTES = BINS * 2 * BLOCK_COLUMNS * 4
MERGED_SHARED_BYTES = COLUMNS_PER_CODE * BINS * BLOCK_COLUMNS * 4

# Smaller histograms stay in the L2 cache, where clearing them all costs less than choosing.
MIN_BYTES_TO_REPLACE = 10 << 20
# Many groups of columns do not divide the processors well. Then two smaller blocks share each.
_MAX_GROUPS_ALONE = 8
# A sketch multiplies the groups by its outputs. Several waves of short blocks leave fewer processors idle.
_MAX_WAVES = 4
# On few rows, a block spends most of its time writing its sums out, and fewer columns have fewer sums. These
# widths, narrowest first, are faster up to so many values (rows times columns) for each processor.
_MAX_VALUES_BY_WIDTH = {8: 32_000, 16: 80_000}

_UNPACKED = ColumnPacking(sources=None, capacity=0, per_byte=1, radix=BINS)


class _OutputStrides(NamedTuple):
    """From one output of a sketch to the next, in gradient pairs and in bins."""

    gradients: int
    histograms: int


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
    sketch: SketchHistograms | None = None,
) -> None:
    """Implement `Backend.build_histograms`, with the kernel and grid that suit the page's layout."""
    rows, outputs, built = gradients.shape[-2], 1, buffers.histograms[: level.built]
    if sketch:
        outputs, buffers = sketch.outputs, buffers._replace(units=sketch.units)
        built = sketch.sums[:, sketch.first : sketch.first + level.built * level.total_bins]
    strides = _OutputStrides(gradients=rows, histograms=sketch.capacity if sketch else 0)
    arguments = (partitioner, tree, level, bin_columns, features, buffers, strides)
    may_replace = is_first and not is_wide and not isinstance(bins, SparseBins)
    replaces = may_replace and built.nbytes >= MIN_BYTES_TO_REPLACE
    if is_first and not replaces:
        built.fill(0)
    if isinstance(bins, SparseBins):
        shared_bins, shared_features = _shared_part(bins, level)
        grid = *filling_grid(blocks_for(bins.rows, _SPARSE_THREADS), 1, 1), outputs
        arguments_of_sparse = (bins, gradients, *arguments, shared_bins, shared_features)
        _BUILD_SPARSE(
            grid, _PROCESSOR_THREADS, *arguments_of_sparse, shared_bytes=8 * shared_bins + 4 * shared_features
        )
        return
    groups, packing = feature_groups_of(bins), bins.packing or _UNPACKED
    width = widest = min(1 << groups.width_log2, BLOCK_COLUMNS)
    if bins.packing:
        count = packing.capacity // packing.per_byte // width
    else:
        width = _narrowed(widest, rows * outputs, level.built * outputs, level)
        count = _count_groups(level, width)
    together = 1 if packing.is_merged or count * outputs <= _MAX_GROUPS_ALONE else 2
    waves = min(outputs, _MAX_WAVES)
    grid = filling_grid(rows + level.built, count * outputs, together * waves)[0], count, outputs
    # Each thread repeats its block's setup. On few rows that dominates, so narrowed blocks get fewer threads.
    threads = _PROCESSOR_THREADS // (2 if width < widest else together)
    if replaces:
        _CLEAR_SHARED_NODES(grid, threads, packing, *arguments, width)
    build = _BUILD_MERGED if packing.is_merged else _BUILD_DENSE if width >= RUN_COLUMNS else _BUILD_NARROW
    launch = _BY_DIGITS[build] if is_wide else build
    shared_bytes = MERGED_SHARED_BYTES if packing.is_merged else _SHARED_BYTES
    launch(
        grid, threads, groups, packing, gradients, *arguments, width, int(replaces), shared_bytes=shared_bytes
    )


def _count_groups(level: Level, width: int) -> int:
    return blocks_for(level.end_column, width) - level.first_column // width


def _narrowed(width: int, rows: int, nodes: int, level: Level) -> int:
    """Return how many columns a block sums: `width`, or fewer if the rows and the nodes are few."""
    processors = attribute("MultiProcessorCount")
    values_per_processor = rows * (level.end_column - level.first_column) / processors
    for narrower, max_values in _MAX_VALUES_BY_WIDTH.items():
        has_few_nodes = nodes * _count_groups(level, narrower) <= processors
        if narrower < width and values_per_processor <= max_values and has_few_nodes:
            return narrower
    return width


def _shared_part(bins: SparseBins, level: Level) -> tuple[int, int]:
    """Return how many of a batch's first bins, and of the features, a block holds in shared memory."""
    # Half of the shared memory is left to the L1 cache. A feature takes at least five words of the rest:
    # one for its first bin's place, and two for each of its bins.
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
