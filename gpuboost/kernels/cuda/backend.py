"""The CUDA implementation of `Backend`, which launches the kernels on the current stream."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cupy
import numpy as np

from gpuboost.collective import Communicator
from gpuboost.kernels.backend import ColumnCompactor, StagingBuffer
from gpuboost.kernels.cuda import histogram
from gpuboost.kernels.cuda.column_compaction import make_compactor
from gpuboost.kernels.cuda.exact_sum import CudaExactSumKernels
from gpuboost.kernels.cuda.feature_groups import (
    BLOCK_COLUMNS,
    FeatureGroups,
    column_major_of,
    columns_per_block,
    dense_layouts,
    feature_groups_of,
)
from gpuboost.kernels.cuda.forest import CudaForestKernels
from gpuboost.kernels.cuda.messages import CudaMessageKernels
from gpuboost.kernels.cuda.partition import CudaPartitionKernels, threads_for_nodes
from gpuboost.kernels.cuda.ranking import CudaRankingKernels
from gpuboost.kernels.cuda.vector_leaves import CudaVectorLeafKernels
from gpuboost.kernels.layouts import BINS, BinColumnTables, ColumnUse, DenseBins, SparseBins
from gpuboost.kernels.structs import (
    AllowedFeatures,
    Level,
    RandomStream,
    SplitBuffers,
    SplitParams,
    Tree,
)
from gpuboost.kernels.vector_structs import SketchHistograms
from gpuboost.runtime.arrays import Array, to_gpu
from gpuboost.runtime.budget import release_cached_memory
from gpuboost.runtime.cuda.allocator import return_unused_memory
from gpuboost.runtime.cuda.compiler import compile_ahead
from gpuboost.runtime.cuda.fraction import allowing_graph_capture, fraction_allocator
from gpuboost.runtime.cuda.graph import CapturedStep
from gpuboost.runtime.cuda.launch import Kernel, StridedMatrix, blocks_for, borrowed_stream, filling_grid
from gpuboost.runtime.cuda.prefetch import PagePrefetcher
from gpuboost.runtime.cuda.transfers import is_worth_staging, staged_download, staged_upload, start_download
from gpuboost.runtime.elementwise import Apply, apply_on_gpu
from gpuboost.runtime.scratch import Scratch

_HERE = Path(__file__).parent
_COPY_IN_TURN = Kernel("copy_in_turn", _HERE / "round_buffers.cu")
_COLLECT_DISTINCT = Kernel("collect_distinct", _HERE / "binning.cu")
_BIN_ROWS = Kernel("bin_rows", _HERE / "binning.cu")
_COUNT_IMPORTANCES = Kernel("count_importances", _HERE / "row_sampling.cu")
_CHOOSE_SAMPLE_RATE = Kernel("choose_sample_rate", _HERE / "row_sampling.cu")
_SAMPLE_ROWS = Kernel("sample_rows", _HERE / "row_sampling.cu")
_TAKE_ROWS = Kernel("take_rows", _HERE / "folds.cu")
_SELECT_FOLD_ROWS = Kernel("select_fold_rows", _HERE / "folds.cu")
_SAMPLE_FEATURES = Kernel("sample_features", _HERE / "column_sampling.cu")
_FORBID_INTERACTIONS = Kernel("forbid_interactions", _HERE / "column_sampling.cu")
_MAKE_ROOT = Kernel("make_root", _HERE / "apply_splits.cu")
_EVALUATE_MANY_BINS = Kernel("evaluate_many_bins", _HERE / "evaluate_splits.cu")
_EVALUATE_FEW_BINS = Kernel("evaluate_few_bins", _HERE / "evaluate_splits.cu")
_EVALUATE_CATEGORICAL_SPLITS = Kernel("evaluate_categorical_splits", _HERE / "categorical_splits.cu")
_EVALUATE_VECTOR_SPLITS = Kernel("evaluate_vector_splits", _HERE / "vector_splits.cu")
_APPLY_SPLITS = Kernel("apply_splits", _HERE / "apply_splits.cu")
_KEEP_BEST_SPLITS = Kernel("keep_best_splits", _HERE / "apply_splits.cu")
_BIN_ENTRIES = Kernel("bin_entries", _HERE / "sparse.cu")
_TAKE_ENTRIES = Kernel("take_entries", _HERE / "sparse.cu")
# What nearly every job launches, in the order in which it does.
_USUAL_FILES = tuple(
    _HERE / f"{name}.cu"
    for name in (
        "binning",
        "quantile_sample",
        "quantile_words",
        "checksum",
        "exact_sum",
        "round_buffers",
        "histogram",
        "histogram_narrow",
        "apply_splits",
        "evaluate_splits",
        "partition_column_major",
        "partition_spans",
        "partition",
    )
)

# These follow the kernels' own constants.
_WARP, _THREADS = 32, 256
_SAMPLED_ROWS_PER_BLOCK = 8 * _THREADS
_SPLIT_THREADS, _SPLIT_COLUMNS_PER_BLOCK = 128, 2
_THREADS_PER_SPARSE_ROW = 8
_MAX_GRID_ROWS = 65_535

# Allocating would take most of a small job's time, so this much stays in CuPy's pool for the next job.
_MAX_CACHED_BYTES = 1 << 29


class CudaBackend(
    CudaExactSumKernels,
    CudaForestKernels,
    CudaMessageKernels,
    CudaPartitionKernels,
    CudaRankingKernels,
    CudaVectorLeafKernels,
):
    """The `Backend` for CuPy arrays. That protocol documents its methods."""

    name = "cuda"
    xp = cupy
    is_async = True

    def __init__(self, comm: Communicator, threads: int) -> None:
        self.apply: Apply = apply_on_gpu
        self._comm, self._threads = comm, threads
        self._captured: list[CapturedStep] = []
        self._prefetcher: PagePrefetcher | None = None
        self._side_streams: list[Any] = []

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        dtype = np.dtype(dtype)
        return cupy.zeros((*shape, dtype.itemsize), np.uint8) if dtype.names else cupy.zeros(shape, dtype)

    def set_host_limits(self, scratch: Scratch, mapped_bytes: int, thread_bytes: int) -> None:
        pass

    def row_array(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return cupy.empty(shape, dtype)

    def new_staging_buffer(self, size: int, reads_disk: bool) -> StagingBuffer:
        self._prefetcher = self._prefetcher or PagePrefetcher()
        return self._prefetcher.new_staging_buffer(size, reads_disk)

    def free_cached_memory(self) -> None:
        release_cached_memory()

    def upload(self, array: Array) -> Array:
        if array.dtype.names is not None:
            array = array[..., None].view(np.uint8)
        if isinstance(array, np.ndarray) and is_worth_staging(array):
            return staged_upload(array, self._threads)
        return to_gpu(array)

    def wait(self) -> None:
        self._comm.wait_for(cupy.cuda.get_current_stream())

    def download(self, array: Array) -> np.ndarray:
        self.wait()
        return staged_download(array, self._threads) if is_worth_staging(array) else array.get()

    def start_download(self, array: Array) -> Callable[[], np.ndarray]:
        # Pinning memory may wait for the GPU, which would hang if NCCL's link had broken.
        if self._comm.size == 1 and not is_worth_staging(array):
            return start_download(array)
        on_host = self.download(array)
        return lambda: on_host

    def write(self, source: np.ndarray, target: Array) -> None:
        target.set(source)

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        self._captured.append(CapturedStep(step, warms_up=self._comm.size > 1))
        return self._captured[-1]

    def run_concurrently(self, steps: Sequence[Callable[[], None]]) -> None:
        first, *others = steps
        while len(self._side_streams) < len(others):
            self._side_streams.append(cupy.cuda.Stream(non_blocking=True))
        main, sides = cupy.cuda.get_current_stream(), self._side_streams[: len(others)]
        for side in sides:
            side.wait_event(main.record())
        try:
            first()
            for side, step in zip(sides, others, strict=True):
                with side:
                    step()
        finally:
            for side in sides:
                main.wait_event(side.record())

    def copy_in_turn(self, source: Array, target: Array, counters: Array) -> None:
        arguments = (source, len(source), target, len(target), source.shape[1], counters)
        _COPY_IN_TURN(len(counters), _THREADS, *arguments)

    def close(self) -> None:
        """NCCL cannot finish an abort while a graph lives, and a traceback may keep one alive for long."""
        while self._captured:
            self._captured.pop().close()
        if self._prefetcher:
            self._prefetcher.close()

    def collect_distinct(self, values: Array, slots: Array, counts: Array, limit: int) -> None:
        grid = filling_grid(blocks_for(len(values), 256), blocks_for(values.shape[1], BLOCK_COLUMNS), 8)
        _COLLECT_DISTINCT(grid, _THREADS, StridedMatrix.of(values), slots, slots.shape[1], counts, limit)

    dense_layouts = staticmethod(dense_layouts)

    def bin_rows(self, values: Array, bin_columns: BinColumnTables, bins: DenseBins, first_row: int) -> None:
        width = columns_per_block(bin_columns.count_)
        groups = FeatureGroups.of(None, 0, width) if bins.feature_groups is None else feature_groups_of(bins)
        columns = FeatureGroups.of(None, 0, 1) if bins.columns is None else column_major_of(bins)
        grid = filling_grid(blocks_for(len(values), 512), blocks_for(bin_columns.count_, width), 12)
        _BIN_ROWS(grid, _THREADS, StridedMatrix.of(values), bin_columns, groups, columns, first_row)

    def bin_entries(
        self, features: Array, values: Array, bin_columns: BinColumnTables, bins: SparseBins, first: int
    ) -> None:
        _BIN_ENTRIES(
            blocks_for(len(values), _THREADS),
            _THREADS,
            features,
            values,
            len(values),
            bin_columns,
            bins,
            first,
        )

    def sampled_rows(self, partitioner: Any) -> Array:
        return partitioner.listed_rows[: self.download(partitioner.spans[0])[1]]

    def count_importances(self, gradients: Array, counts: Array) -> None:
        blocks, _ = filling_grid(blocks_for(len(gradients), 4096), 1, 8)
        _COUNT_IMPORTANCES(blocks, _THREADS, gradients, len(gradients), counts)

    def choose_sample_rate(self, counts: Array, wanted_rows: float, rate: Array) -> None:
        _CHOOSE_SAMPLE_RATE(1, _THREADS, counts, wanted_rows, rate)

    def sample_rows(
        self,
        partitioner: Any,
        runs: Array,
        random: RandomStream,
        rate: Array,
        gradients: Array | None,
        scaled: Array | None,
    ) -> None:
        rows = len(partitioner.sampled)
        partitioner.spans[0].fill(0)
        arguments = (partitioner, rows, runs, len(runs), random, rate, gradients, scaled)
        _SAMPLE_ROWS(blocks_for(rows, _SAMPLED_ROWS_PER_BLOCK), _THREADS, *arguments)

    def take_rows(self, values: Array, chosen: Array, taken: Array) -> None:
        lines = len(values) if values.ndim == 2 else 1
        grid = blocks_for(len(chosen), _THREADS), min(lines, _MAX_GRID_ROWS)
        _TAKE_ROWS(grid, _THREADS, values, lines, values.shape[-1], chosen, len(chosen), taken)

    def take_entries(self, bins: SparseBins, chosen: Array, starts: Array, taken: Array) -> None:
        blocks = blocks_for(len(chosen) * _THREADS_PER_SPARSE_ROW, _THREADS)
        _TAKE_ENTRIES(blocks, _THREADS, bins, chosen, len(chosen), starts, taken, len(taken))

    def select_fold_rows(
        self, partitioner: Any, chosen: Array, sample: Any | None, gradients: Array, spread: Array
    ) -> None:
        partitioner.spans[0].fill(0)
        arguments = (
            partitioner,
            chosen,
            len(chosen),
            None if sample is None else sample.sampled,
            gradients,
            spread,
        )
        _SELECT_FOLD_ROWS(blocks_for(len(chosen), _THREADS), _THREADS, *arguments)

    def sample_features(
        self, offered: Array, count: int, random: RandomStream, kept: Array, weights: Array | None = None
    ) -> None:
        _SAMPLE_FEATURES(len(kept), _THREADS, offered, len(offered), count, random, kept, weights)

    def new_column_compactor(
        self, page: DenseBins, bin_columns: BinColumnTables, use: ColumnUse, max_bytes: int
    ) -> ColumnCompactor | None:
        return make_compactor(page, bin_columns, use, max_bytes, self)

    def forbid_interactions(
        self, tree: Tree, depth: int, bin_columns: BinColumnTables, groups: Array, allowed: Array
    ) -> None:
        _FORBID_INTERACTIONS(len(allowed), _THREADS, tree, depth, bin_columns, groups, *groups.shape, allowed)

    build_histograms = staticmethod(histogram.build_histograms)
    fill_missing = staticmethod(histogram.fill_missing)

    def make_root(
        self, tree: Tree, bin_columns: BinColumnTables, buffers: SplitBuffers, params: SplitParams
    ) -> None:
        _MAKE_ROOT(1, _WARP, tree, bin_columns, buffers, params)

    def evaluate_splits(
        self,
        tree: Tree,
        level: Level,
        bin_columns: BinColumnTables,
        features: AllowedFeatures,
        buffers: SplitBuffers,
        params: SplitParams,
        sketch: SketchHistograms | None = None,
    ) -> None:
        arguments = (tree, level, bin_columns, features, buffers, params)
        nodes, columns = 2 * level.pairs, level.end_column - level.first_column
        if sketch:
            _EVALUATE_VECTOR_SPLITS((nodes, columns), BINS, *arguments, sketch)
        else:
            _evaluate_numeric_splits(level, bin_columns, arguments)
            _EVALUATE_CATEGORICAL_SPLITS((nodes, len(features.categorical_columns)), _THREADS, *arguments)
        if len(buffers.best_splits):
            _KEEP_BEST_SPLITS(blocks_for(nodes, _THREADS), _THREADS, *arguments[:-1])

    def apply_splits(
        self,
        tree: Tree,
        level: Level,
        bin_columns: BinColumnTables,
        features: AllowedFeatures,
        buffers: SplitBuffers,
        params: SplitParams,
        max_pairs: int,
    ) -> None:
        _APPLY_SPLITS(
            1,
            threads_for_nodes(2 * (level.first_pair + level.pairs)),
            tree,
            level,
            bin_columns,
            features,
            buffers,
            params,
            max_pairs,
        )


def _evaluate_numeric_splits(level: Level, bin_columns: BinColumnTables, arguments: tuple[Any, ...]) -> None:
    columns = level.end_column - level.first_column
    # Reading the list takes time too, so it is used only where it is shorter than the batch.
    listed = bin_columns.many_bin_columns if bin_columns.many_bin_count < columns else None
    blocks = blocks_for(min(bin_columns.many_bin_count, columns), _SPLIT_COLUMNS_PER_BLOCK)
    _EVALUATE_MANY_BINS((level.pairs, blocks), _SPLIT_THREADS, *arguments, listed)
    if bin_columns.few_bin_count:
        blocks = blocks_for(columns, _WARP * _SPLIT_COLUMNS_PER_BLOCK)
        _EVALUATE_FEW_BINS((level.pairs, blocks), _SPLIT_THREADS, *arguments)


def compile_usual_files() -> None:
    """Start to compile what nearly every job launches, for the current GPU, and return at once."""
    compile_ahead(_USUAL_FILES, int(cupy.cuda.Device().compute_capability))


@contextmanager
def open_cuda(comm: Communicator, threads: int) -> Iterator[CudaBackend]:
    """Yield a backend on a stream of its own, since the default stream cannot be captured in a graph."""
    compile_usual_files()
    cupy.cuda.get_current_stream().synchronize()
    return_unused_memory()
    backend, pool = CudaBackend(comm, threads), cupy.get_default_memory_pool()
    with borrowed_stream(non_blocking=True) as stream, allowing_graph_capture():
        try:
            yield backend
        finally:
            backend.close()
            if fraction_allocator() is None and pool.free_bytes() > _MAX_CACHED_BYTES:
                pool.free_all_blocks(stream)
