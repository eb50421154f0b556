"""Launches the kernels that sum gradients into histograms."""

from pathlib import Path
from typing import Any

from gpuboost.data.lanes import BINS, LaneTables
from gpuboost.data.layouts import Bins, SparseBins
from gpuboost.engine.cuda.tiles import BLOCK_LANES, lanes_of_block, tiles_of
from gpuboost.engine.structures import Features, Level, Search, Tree
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda import Kernel, blocks_for, filling_grid

_HERE = Path(__file__).parent
_BUILD_DENSE = Kernel("build_histograms", _HERE / "histograms.cu")
_BUILD_NARROW = Kernel("build_narrow_histograms", _HERE / "histograms.cu")
_CLEAR_SHARED_NODES = Kernel("clear_shared_nodes", _HERE / "histograms.cu")
_BUILD_SPARSE = Kernel("build_histograms", _HERE / "sparse.cu")
_FILL_MISSING = Kernel("fill_missing", _HERE / "sparse.cu")

# These follow the kernels' own constants.
_WARP, _SPARSE_THREADS, _DENSE_THREADS = 32, 256, 1024
_RUN_LANES = 16
_SHARED_BYTES = BINS * 2 * BLOCK_LANES * 4

# Smaller histograms stay in the L2 cache, where clearing them all costs less than choosing.
_LEAST_BYTES_TO_REPLACE = 10 << 20
# On few rows, writing sums out takes longer than making them. Blocks with fewer lanes write less.
_MOST_CACHED_BYTES, _LANES_OF_CACHED = 64 << 20, 16


def build_histograms(
    bins: Bins,
    gradients: Array,
    routes: Any,
    tree: Tree,
    level: Level,
    lanes: LaneTables,
    features: Features,
    search: Search,
    is_first: bool,
) -> None:
    built, arguments = search.histograms[: level.built], (routes, tree, level, lanes, features, search)
    replaces = is_first and not isinstance(bins, SparseBins) and built.nbytes >= _LEAST_BYTES_TO_REPLACE
    if is_first and not replaces:
        built.fill(0)
    if isinstance(bins, SparseBins):
        grid = filling_grid(blocks_for(bins.rows, _SPARSE_THREADS), 1, 16)
        _BUILD_SPARSE(grid, _SPARSE_THREADS, bins, gradients, *arguments)
        return
    width = lanes_of_block(lanes.count_)
    if bins.tiles.nbytes <= _MOST_CACHED_BYTES:
        width = min(width, _LANES_OF_CACHED)
    grid = _whole_waves(
        len(gradients) + level.built, blocks_for(level.end_lane, width) - level.first_lane // width
    )
    if replaces:
        _CLEAR_SHARED_NODES(grid, _DENSE_THREADS, *arguments, width)
    build = _BUILD_DENSE if width >= _RUN_LANES else _BUILD_NARROW
    build(
        grid,
        _DENSE_THREADS,
        tiles_of(bins),
        gradients,
        *arguments,
        width,
        int(replaces),
        shared_bytes=_SHARED_BYTES,
    )


def fill_missing(level: Level, lanes: LaneTables, search: Search) -> None:
    for first, end in ((level.first_lane + 1, level.end_lane), (level.first_lane, level.first_lane + 1)):
        grid = level.built, blocks_for(end - first, _SPARSE_THREADS // _WARP)
        _FILL_MISSING(grid, _SPARSE_THREADS, level, lanes, search, first, end)


def _whole_waves(most: int, groups: int) -> tuple[int, int]:
    """One block fills a processor. Many groups do not divide them well, and a second wave evens that out."""
    return filling_grid(most, groups, 1 if groups <= 8 else 2)
