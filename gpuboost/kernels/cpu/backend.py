"""The CPU implementation of `Backend`, which runs the numba kernels on a rank's threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.kernels.cpu import (
    apply_splits,
    binning,
    categorical_splits,
    column_sampling,
    evaluate_splits,
    exact_sum,
    folds,
    histogram,
    partition,
    row_sampling,
    sparse,
    vector_leaves,
    vector_splits,
)
from gpuboost.kernels.cpu.forest import CpuForestKernels
from gpuboost.kernels.cpu.histogram_codegen import RowAdders
from gpuboost.kernels.cpu.messages import CpuMessageKernels
from gpuboost.kernels.cpu.ranking import CpuRankingKernels
from gpuboost.kernels.exact_sum import LIMBS
from gpuboost.kernels.layouts import (
    BINS,
    BinColumnTables,
    Bins,
    ColumnUse,
    DenseBins,
    DenseLayout,
    SparseBins,
)
from gpuboost.kernels.structs import (
    MASK_WORDS,
    AllowedFeatures,
    Level,
    RandomStream,
    SplitBuffers,
    SplitParams,
    Tree,
)
from gpuboost.kernels.vector_structs import SketchHistograms
from gpuboost.runtime.arrays import Array, to_host
from gpuboost.runtime.cpu.elementwise import CompiledElementwise
from gpuboost.runtime.cpu.interruptible import InterruptibleThreads
from gpuboost.runtime.cpu.mapped_arrays import MappedArrays
from gpuboost.runtime.elementwise import Apply, ElementwiseFunction, Inputs, apply_on_cpu
from gpuboost.runtime.scratch import Scratch, ScratchBuffer

_NO_POSITIONS = np.empty(0, np.int32)
_NO_PAIRS = np.empty((0, 2), np.float32)
_ALL_MARKED = np.empty(0, bool)
_SEARCH_STEPS = 8  # About what a binary search, or scoring a bin, costs.
_ROW_STEPS = 4  # And moving or fetching a row.


class CpuStagingBuffer:
    """A buffer that a reader thread fills with a page while kernels work on the previous page."""

    def __init__(self, size: int, reader: Executor) -> None:
        self.data, self._reader = np.empty(size, np.uint8), reader
        self._loading: Future[np.ndarray]

    def load(self, source: np.ndarray | ScratchBuffer) -> None:
        assert isinstance(source, ScratchBuffer)  # The host is the device, so no page is kept on it apart.
        self._loading = self._reader.submit(source.read_into, self.data)

    def wait_loaded(self) -> None:
        self._loading.result()

    def on_host(self, size: int) -> np.ndarray:
        return self.data[:size]

    def copy_to_host(self, size: int) -> np.ndarray:
        return self.on_host(size).copy()


class CpuRowPartitioner(NamedTuple):
    """The node that each row of a page is in, and the rows of each node that is built."""

    positions: np.ndarray
    root_rows: np.ndarray
    listed_rows: np.ndarray
    spans: np.ndarray  # Where the root's rows start and end in its list, and then those of each built node.
    sampled: np.ndarray  # bool [rows]; empty if all are.


class CpuBackend(CpuForestKernels, CpuMessageKernels, CpuRankingKernels):
    """The `Backend` for NumPy arrays. That protocol documents its methods."""

    name = "cpu"
    xp = np
    is_async = False

    def __init__(self, comm: Communicator, threads: int) -> None:
        self._comm = comm
        self.threads = InterruptibleThreads(threads, comm)
        self.apply: Apply = CompiledElementwise(self.threads, partial(apply_on_cpu, self.threads)).apply
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="gpuboost-pages")
        self._mapped: MappedArrays | None = None
        self._thread_bytes = 1 << 62
        self._all_rows = np.empty(0, np.int32)  # The root's list for every page that is not sampled.
        self._row_adders = RowAdders()
        self._spills = np.empty(0, np.int64)

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        if self._mapped:
            self._mapped.close()

    def set_host_limits(self, scratch: Scratch, mapped_bytes: int, thread_bytes: int) -> None:
        self._mapped = MappedArrays(scratch, mapped_bytes) if mapped_bytes else None
        self._thread_bytes = thread_bytes

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.zeros(shape, dtype)

    def row_array(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return (self._mapped.empty if self._mapped else np.empty)(shape, dtype)

    def new_staging_buffer(self, size: int, reads_disk: bool) -> CpuStagingBuffer:
        return CpuStagingBuffer(size, self._reader)

    def free_cached_memory(self) -> None:
        self._spills = np.empty(0, np.int64)

    def upload(self, array: Array) -> Array:
        return to_host(array)

    def wait(self) -> None:
        self._comm.raise_if_aborted()

    def download(self, array: Array) -> np.ndarray:
        self.wait()
        return np.asarray(array)

    def start_download(self, array: Array) -> Callable[[], np.ndarray]:
        copy = self.download(array).copy()
        return lambda: copy

    def write(self, source: np.ndarray, target: Array) -> None:
        target[:] = source

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return step

    def run_concurrently(self, steps: Sequence[Callable[[], None]]) -> None:
        for step in steps:
            step()

    def copy_in_turn(self, source: Array, target: Array, counters: Array) -> None:
        turn = int(counters[0])
        target[min(turn, len(target) - 1)] = source[min(turn, len(source) - 1)]
        counters += 1

    def collect_distinct(self, values: Array, slots: Array, counts: Array, limit: int) -> None:
        self.threads.parallel_for(
            len(slots), len(values), binning.collect_distinct, values, slots, counts, limit
        )

    def dense_layouts(self, bin_columns: int) -> tuple[DenseLayout, DenseLayout]:
        return DenseLayout(bin_columns, bin_columns, True), DenseLayout(bin_columns, bin_columns, False)

    def bin_rows(self, values: Array, bin_columns: BinColumnTables, bins: DenseBins, first_row: int) -> None:
        rows, steps = len(values), bin_columns.count_ * _SEARCH_STEPS
        self.threads.parallel_for(
            rows, steps, binning.bin_rows, values, bin_columns, _column_major(bins), first_row
        )
        if bins.feature_groups is not None and bins.columns is not None:
            self.threads.parallel_for(
                rows, bin_columns.count_, binning.copy_by_row, bins.columns, bins.feature_groups[0], first_row
            )

    def bin_entries(
        self, features: Array, values: Array, bin_columns: BinColumnTables, bins: SparseBins, first: int
    ) -> None:
        self.threads.parallel_for(
            len(values), _SEARCH_STEPS, binning.bin_entries, features, values, bin_columns.cuts, bins, first
        )

    def add_exactly(self, values: Array, limbs: Array, absolute: bool = False) -> None:
        batch, rows, columns = values.shape
        self._add_up(exact_sum.add_exactly, rows, batch * columns, limbs, values.view(np.int32), absolute)

    def apply_and_add_magnitudes(
        self, function: ElementwiseFunction, inputs: Inputs, pairs: Array, magnitudes: Array
    ) -> None:
        self.apply(function, inputs, (pairs[:, 0], pairs[:, 1]))
        self.add_exactly(pairs[None], magnitudes, absolute=True)

    def choose_units(self, magnitudes: Array, total_rows: int, units: Array, is_wide: bool = False) -> None:
        exact_sum.choose_units(magnitudes.reshape(-1, LIMBS), total_rows, units.reshape(-1), is_wide)
        magnitudes.fill(0)

    def new_partitioner(self, rows: int, is_sampled: bool, spare_bytes: int = 0) -> CpuRowPartitioner:
        if rows > len(self._all_rows):
            self._all_rows = np.arange(rows, dtype=np.int32)
        positions, listed_rows = self.row_array((2, rows), np.int32)
        root_rows = self._all_rows[:rows]
        if is_sampled:
            root_rows = self.row_array((rows,), np.int32)
            root_rows[:] = self._all_rows[:rows]
        sampled = self.row_array((rows if is_sampled else 0,), bool)
        sampled.fill(False)
        return CpuRowPartitioner(
            positions=positions,
            root_rows=root_rows,
            listed_rows=listed_rows,
            spans=np.array([[0, rows]]),
            sampled=sampled,
        )

    def reset_partitioner(self, partitioner: Any, rows: int) -> None:
        partitioner.spans[0, 1] = rows

    def sampled_rows(self, partitioner: Any) -> Array:
        return partitioner.root_rows[: partitioner.spans[0, 1]]

    def grow_partitioner(self, partitioner: Any, tree: Tree) -> CpuRowPartitioner:
        return partitioner._replace(spans=np.resize(partitioner.spans, (len(tree.nodes) // 2 + 2, 2)))

    def count_importances(self, gradients: Array, counts: Array) -> None:
        self._add_up(row_sampling.count_importances, len(gradients), _ROW_STEPS, counts, gradients)

    def choose_sample_rate(self, counts: Array, wanted_rows: float, rate: Array) -> None:
        rate[0] = row_sampling.choose_sample_rate(counts, wanted_rows)

    def sample_rows(
        self,
        partitioner: Any,
        runs: Array,
        random: RandomStream,
        rate: Array,
        gradients: Array | None,
        scaled: Array | None,
    ) -> None:
        pairs = (_NO_PAIRS, _NO_PAIRS) if gradients is None else (gradients, scaled)
        self.threads.spin_for(
            len(partitioner.sampled),
            _ROW_STEPS,
            row_sampling.sample_rows,
            runs,
            random,
            rate[0],
            *pairs,
            partitioner.sampled,
        )
        taken = np.flatnonzero(partitioner.sampled)
        partitioner.root_rows[: len(taken)], partitioner.spans[0, 1] = taken, len(taken)

    def take_rows(self, values: Array, chosen: Array, taken: Array) -> None:
        lines = (np.atleast_2d(values), chosen, np.atleast_2d(taken))
        self.threads.spin_for(len(chosen), len(lines[0]), folds.take_rows, *lines)

    def take_entries(self, bins: SparseBins, chosen: Array, starts: Array, taken: Array) -> None:
        steps = _ROW_STEPS + len(bins.entries) // bins.rows
        self.threads.parallel_for(len(chosen), steps, sparse.take_entries, bins, chosen, starts, taken)

    def select_fold_rows(
        self, partitioner: Any, chosen: Array, sample: Any | None, gradients: Array, spread: Array
    ) -> None:
        marks = _ALL_MARKED if sample is None else sample.sampled
        partitioner.spans[0, 1] = folds.select_fold_rows(
            chosen, marks, gradients, spread, partitioner.sampled, partitioner.root_rows
        )

    def sample_features(
        self, offered: Array, count: int, random: RandomStream, kept: Array, weights: Array | None = None
    ) -> None:
        self.threads.spin_for(
            len(kept),
            len(offered) * _SEARCH_STEPS,
            column_sampling.sample_features,
            offered,
            count,
            random,
            kept,
            np.empty(0) if weights is None else weights,
        )

    def new_column_compactor(
        self, page: DenseBins, bin_columns: BinColumnTables, use: ColumnUse, max_bytes: int
    ) -> None:
        return None

    def forbid_interactions(
        self, tree: Tree, depth: int, bin_columns: BinColumnTables, groups: Array, allowed: Array
    ) -> None:
        nodes = _level_size(tree, depth)
        self.threads.parallel_for(
            nodes,
            groups.size,
            column_sampling.forbid_interactions,
            tree,
            depth,
            bin_columns.feature,
            groups,
            allowed,
        )

    def build_histograms(
        self,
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
        if sketch:
            for pairs, own in zip(gradients, sketch.by_output(buffers), strict=True):
                self.build_histograms(
                    bins, pairs, partitioner, tree, level, bin_columns, features, own, is_first
                )
            return
        if is_first:
            sums = buffers.histograms[: level.built]
            self.threads.spin_for(sums.size, 1, histogram.clear, sums.reshape(-1))
        if level.depth:
            listed_rows, first_span = partitioner.listed_rows, 1 + level.built_by_pair * level.first_pair
        else:
            listed_rows, first_span = partitioner.root_rows, 0
        spans, built = partitioner.spans[first_span : first_span + level.built], buffers.histograms
        is_wanted = features.in_tree[bin_columns.feature] > 0
        is_wanted[0], is_wanted[: level.first_column], is_wanted[level.end_column :] = True, False, False
        first_bin = np.where(is_wanted, bin_columns.first_bin[:-1] - level.first_bin, -1)
        wanted_columns, rows = is_wanted.nonzero()[0], int((spans[:, 1] - spans[:, 0]).sum())
        build: Callable[..., None]
        row_adder = 0
        if isinstance(bins, SparseBins):
            build, source = histogram.build_sparse, bins
            steps = _ROW_STEPS * len(bins.entries) // bins.rows + 1
        else:
            build, source, steps = histogram.build_histograms, bins.feature_groups[0], len(wanted_columns)
            if len(wanted_columns) == len(first_bin):
                row_adder = self._row_adders.address(first_bin, rows)
        for begin, end in self.threads.chunks(rows, steps + _ROW_STEPS):
            # Each further thread needs a histogram of its own, which must be cleared and added.
            worthwhile_spills = (end - begin) * steps // (2 * level.total_bins)
            max_spills = min(self._thread_bytes // built[0].nbytes, worthwhile_spills)
            parts = min(self.threads.parts(end - begin, steps), 1 + max_spills)
            task = histogram.HistogramTask(
                gradients=gradients,
                units=buffers.units,
                listed_rows=listed_rows,
                spans=spans,
                first_bin=first_bin,
                wanted_columns=wanted_columns,
                row_adder=row_adder,
                histograms=built,
                spills=self._spill_buffers(parts - 1, level.total_bins),
                spilled_slots=np.full(parts - 1, -1),
            )
            self.threads.run_chunk(parts, build, source, task, begin=begin, end=end)
            if parts > 1:
                arguments = (task.spills, task.spilled_slots, built)
                self.threads.spin_for(level.total_bins, parts * _ROW_STEPS, histogram.add_spills, *arguments)

    def fill_missing(self, level: Level, bin_columns: BinColumnTables, buffers: SplitBuffers) -> None:
        first_bin = bin_columns.first_bin[level.first_column : level.end_column + 1] - level.first_bin
        self.threads.spin_for(
            level.built, level.total_bins, histogram.fill_missing, first_bin, buffers.histograms
        )

    def make_root(
        self, tree: Tree, bin_columns: BinColumnTables, buffers: SplitBuffers, params: SplitParams
    ) -> None:
        apply_splits.make_root(tree, bin_columns, buffers, params)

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
        nodes = min(2 * level.pairs, _level_size(tree, level.depth) - 2 * level.first_pair)
        batch_columns, arguments = (
            level.end_column - level.first_column,
            (tree, level, bin_columns, features, buffers, params),
        )
        steps = level.total_bins // batch_columns * _SEARCH_STEPS
        items, categorical = nodes * batch_columns, len(features.categorical_columns)
        if sketch:
            steps *= sketch.outputs
            scratch = np.empty((self.threads.parts(items, steps), sketch.outputs, BINS, 2), np.int64)
            self.threads.spin_for(
                items, steps, vector_splits.evaluate_vector_splits, *arguments, sketch, scratch
            )
        else:
            self.threads.spin_for(items, steps, evaluate_splits.evaluate_splits, *arguments)
        if categorical and not sketch:
            steps *= 2  # Their bins are sorted first.
            parts, n_bins = (
                self.threads.parts(nodes * categorical, steps),
                tree.mask_words // MASK_WORDS * BINS,
            )
            scratch = np.empty((parts, 2, n_bins, 2), np.int64)
            self.threads.spin_for(
                nodes * categorical, steps, categorical_splits.evaluate_splits, *arguments, scratch
            )
        self.threads.spin_for(
            nodes, batch_columns * _SEARCH_STEPS, evaluate_splits.pick_best_candidates, level, buffers
        )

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
        apply_splits.apply_splits(tree, level, bin_columns, features, buffers, params)

    def partition_rows(
        self, bins: Bins, gradients: Array, partitioner: Any, tree: Tree, level: Level, to_clear: Array | None
    ) -> bool:
        source = _column_major(bins)
        rows = source.rows if isinstance(source, SparseBins) else source.shape[1]
        buckets = 1 + _level_size(tree, level.depth)
        # The spare counts keep each thread's own off the next one's cache line.
        counts = np.zeros((self.threads.parts(rows, _ROW_STEPS), buckets + 16), np.int64)
        by_row = (partitioner.positions, partitioner.sampled, counts)
        self.threads.spin_for(
            rows, _ROW_STEPS, partition.update_positions, source, tree, level.depth - 1, *by_row
        )
        partition.plan_spans(tree, level, counts, buckets, partitioner.spans)
        first_child = int(tree.level_starts[level.depth])
        self.threads.spin_for(
            rows, _ROW_STEPS, partition.list_rows, first_child, partitioner.listed_rows, *by_row
        )
        return False

    def add_leaves(
        self,
        bins: Bins,
        partitioner: Any | None,
        tree: Tree,
        margins: Array,
        scale: float = 1.0,
        depth: int = 0,
    ) -> None:
        positions = partitioner.positions if partitioner and depth else _NO_POSITIONS
        arguments = (_column_major(bins), tree, positions, np.float32(scale), margins)
        self.threads.spin_for(len(margins), _SEARCH_STEPS, partition.add_leaves, *arguments)

    def sketch_gradients(self, gradients: Array, members: Array, chosen: Array | None, sketch: Array) -> None:
        arguments = (gradients, members, _NO_POSITIONS if chosen is None else chosen, sketch)
        self.threads.spin_for(gradients.shape[1], len(members), vector_leaves.sketch_gradients, *arguments)

    def sum_by_leaf(self, gradients: Array, units: Array, leaves: Array, sums: Array) -> None:
        steps = len(leaves) * _ROW_STEPS
        self.threads.spin_for(len(sums), steps, vector_leaves.sum_by_leaf, gradients, units, leaves, sums)

    def add_leaf_vectors(self, leaves: Array, values: Array, margins: Array, scale: float = 1.0) -> None:
        arguments = (leaves, values, np.float32(scale), margins)
        self.threads.spin_for(len(leaves), len(margins), vector_leaves.add_leaf_vectors, *arguments)

    def _add_up(
        self, function: Callable[..., None], items: int, steps: int, total: Array, *args: Any
    ) -> None:
        """Add to `total` the results of a kernel whose last array has one total for each part."""
        totals = np.zeros((self.threads.parts(items, steps), *total.shape), np.int64)
        self.threads.spin_for(items, steps, function, *args, totals)
        total += totals.sum(axis=0)

    def _spill_buffers(self, count: int, n_bins: int) -> np.ndarray:
        """Return histograms for the helper threads. They are reused, since new memory costs page faults."""
        if (words := 2 * count * n_bins) > len(self._spills):
            self._spills = np.empty(0, np.int64)
            self._spills = np.empty(words, np.int64)
        return self._spills[:words].reshape(count, n_bins, 2)


def _column_major(bins: Bins) -> Any:
    if isinstance(bins, SparseBins):
        return bins
    return bins.feature_groups[0].T if bins.columns is None else bins.columns


def _level_size(tree: Tree, depth: int) -> int:
    return int(tree.level_starts[depth + 1] - tree.level_starts[depth])
