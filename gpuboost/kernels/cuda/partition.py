"""Launches the kernels that move a page's rows down a tree."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuboost.kernels.cuda import histogram
from gpuboost.kernels.cuda.feature_groups import FeatureGroups, column_major_of, feature_groups_of
from gpuboost.kernels.layouts import Bins, SparseBins
from gpuboost.kernels.structs import HISTOGRAM_BIN_BYTES, Level, Tree
from gpuboost.runtime.arrays import Array, to_gpu
from gpuboost.runtime.cuda.launch import Kernel, blocks_for, filling_grid

_HERE = Path(__file__).parent
_PLAN_SPANS = Kernel("plan_spans", _HERE / "partition_spans.cu")
_PLAN_ALL_SPANS = Kernel("plan_all_spans", _HERE / "partition_spans.cu")
_LIST_SIBLINGS = Kernel("list_siblings", _HERE / "partition_spans.cu")

# These follow the kernels' own constants.
_WARP, _THREADS, _MAX_THREADS = 32, 256, 1024
_ROWS_PER_BLOCK = 8 * _THREADS

# The array of the nodes' row counts is made longer than needed, so that they lie far apart in memory.
# That matters less for a small page, where few blocks add to them.
_ROWS_PER_COUNT, _MAX_SPREAD_COUNTS = 64, 1 << 14
_GRADIENT_PAIR_BYTES = 8
# The gradients of fewer rows stay in the L2 cache, where a copy saves nothing.
_MIN_ROWS_TO_LIST_GRADIENTS = 1 << 22


class RowPartitioner(NamedTuple):
    """The node that each row of a page is in, and the rows of each built node. See `structs.cuh`."""

    positions: Array
    rows: int
    max_position_bytes: int
    listed_rows: Array
    listed_gradients: Array | None
    segments: Array
    spans: Array
    sampled: Array | None
    counts: Array
    count_capacity: int


_NO_PARTITIONER = (0,) * len(RowPartitioner._fields)  # Null pointers, which depth 0 does not read.


class CudaPartitionKernels:
    """The part of `CudaBackend` that partitions rows."""

    def new_partitioner(self, rows: int, is_sampled: bool, spare_bytes: int = 0) -> RowPartitioner:
        import cupy

        lists_gradients = _MIN_ROWS_TO_LIST_GRADIENTS <= rows <= spare_bytes // _GRADIENT_PAIR_BYTES
        root = np.array([(0, rows)], np.int32)
        return RowPartitioner(
            positions=cupy.empty((0, rows), np.uint8),
            rows=rows,
            max_position_bytes=0,
            listed_rows=cupy.empty(rows, np.int32),
            listed_gradients=cupy.empty((rows, 2), np.float32) if lists_gradients else None,
            segments=to_gpu(root),
            spans=to_gpu(root),
            sampled=cupy.zeros(rows, np.uint8) if is_sampled else None,
            counts=None,
            count_capacity=0,
        )

    def grow_partitioner(self, partitioner: Any, tree: Tree) -> RowPartitioner:
        import cupy

        nodes = len(tree.masks)
        position_bytes = blocks_for((nodes - 1).bit_length(), 8)
        counts = max(nodes, min(partitioner.rows // _ROWS_PER_COUNT, _MAX_SPREAD_COUNTS))
        return partitioner._replace(
            positions=_lengthened(partitioner.positions, position_bytes),
            max_position_bytes=position_bytes,
            segments=_lengthened(partitioner.segments, nodes),
            spans=_lengthened(partitioner.spans, nodes // 2 + 2),
            counts=cupy.zeros(counts, np.int32),
            count_capacity=counts,
        )

    def reset_partitioner(self, partitioner: Any, rows: int) -> None:
        partitioner.segments[0, 1] = partitioner.spans[0, 1] = rows

    def partition_rows(
        self, bins: Bins, gradients: Array, partitioner: Any, tree: Tree, level: Level, to_clear: Array | None
    ) -> bool:
        above = level.depth - 1
        rows = _launch_by_layout("partition_rows", bins, gradients, partitioner, tree, above)
        cleared_bins = 0
        if to_clear is not None and to_clear.nbytes < histogram.MIN_BYTES_TO_REPLACE:
            cleared_bins = to_clear.nbytes // HISTOGRAM_BIN_BYTES
        threads = max(threads_for_nodes(2 * level.pairs), _THREADS)
        clearing_blocks, _ = filling_grid(blocks_for(cleared_bins, 4 * threads), 1, 2)
        _PLAN_SPANS(1 + clearing_blocks, threads, partitioner, tree, above, to_clear, cleared_bins)
        if level.builds_both:
            _LIST_SIBLINGS(blocks_for(rows, _THREADS), _THREADS, partitioner, rows, tree, level.depth)
            _PLAN_ALL_SPANS(1, _THREADS, partitioner, tree, level.depth)
        return cleared_bins > 0

    def add_leaves(
        self,
        bins: Bins,
        partitioner: Any | None,
        tree: Tree,
        margins: Array,
        scale: float = 1.0,
        depth: int = 0,
    ) -> None:
        _launch_by_layout("add_leaves", bins, partitioner or _NO_PARTITIONER, tree, depth, scale, margins)


def threads_for_nodes(nodes: int) -> int:
    """Return the size of the one block that goes through a level's nodes. A small block is quicker."""
    return min(max(blocks_for(nodes, _WARP), 1) * _WARP, _MAX_THREADS)


def _launch_by_layout(name: str, bins: Bins, *arguments: Any) -> int:
    """Launch a kernel on each layout, for the rows that faster ones lack. Return all rows' count."""
    done = 0
    for file, source in _fastest_first(bins):
        if blocks := blocks_for(source.rows - done, _ROWS_PER_BLOCK):
            _partition_kernel(name, file)(blocks, _THREADS, source, done, *arguments)
        done = source.rows
    return done


def _fastest_first(bins: Bins) -> Iterator[tuple[str, FeatureGroups | SparseBins]]:
    if isinstance(bins, SparseBins):
        yield "sparse.cu", bins
        return
    if bins.columns is not None:
        yield "partition_column_major.cu", column_major_of(bins)
    if bins.feature_groups is not None:
        yield "partition.cu", feature_groups_of(bins)


@cache
def _partition_kernel(name: str, file: str) -> Kernel:
    return Kernel(name, _HERE / file)


def _lengthened(array: Array, length: int) -> Array:
    import cupy

    if length <= len(array):
        return array
    longer = cupy.zeros((length, *array.shape[1:]), array.dtype)
    cupy.copyto(longer[: len(array)], array)  # Unlike an assignment, it has no kernel to compile.
    return longer
