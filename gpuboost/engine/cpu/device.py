"""Runs the CPU kernels over threads. `engine/device.py` says what each does."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil

from gpuboost.collective import Communicator
from gpuboost.data.lanes import LaneTables
from gpuboost.engine.cpu import binning, exact, histograms, routing, splits
from gpuboost.engine.cpu.waves import Waves
from gpuboost.engine.exact import LIMBS
from gpuboost.engine.structures import Level, Search, SplitParams, Tree, TreeShape
from gpuboost.runtime.arrays import Array, to_host
from gpuboost.runtime.formulas import Apply, apply_on_cpu

_NO_POSITIONS = np.empty(0, np.int32)
_SEARCH_STEPS = 8  # About what a binary search, or scoring a cell, costs.
_ROW_STEPS = 4  # And moving or fetching a row.


class Bins(NamedTuple):
    by_lane: np.ndarray
    by_row: np.ndarray | None  # For histograms.


class Routes(NamedTuple):
    positions: np.ndarray
    all_rows: np.ndarray  # The root's list.
    listed_rows: np.ndarray
    spans: np.ndarray  # [slots, 2]: where each built node's rows start and end in its list.


class CpuDevice:
    name = "cpu"
    xp = np
    batch_cells = 0

    def __init__(self, comm: Communicator, threads: int) -> None:
        self._comm = comm
        self._threads = Waves(threads, comm)
        self.apply: Apply = partial(apply_on_cpu, self._threads)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        # The system would promise the memory now, and kill the process when it is used.
        if math.prod(shape) * np.dtype(dtype).itemsize > psutil.virtual_memory().available:
            raise MemoryError
        return np.zeros(shape, dtype)

    def upload(self, array: Array) -> Array:
        return to_host(array)

    def wait(self) -> None:
        self._comm.raise_if_aborted()

    def download(self, array: Array) -> np.ndarray:
        self.wait()
        return np.asarray(array)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        return step

    def collect_distinct(self, values: Array, slots: Array, counts: Array, limit: int) -> None:
        self._threads.over(len(slots), len(values), binning.collect_distinct, values, slots, counts, limit)

    def new_bins(self, rows: int, lanes: int, for_histograms: bool) -> Bins:
        return Bins(
            np.empty((lanes, rows), np.uint8), np.empty((rows, lanes), np.uint8) if for_histograms else None
        )

    def bin_rows(self, values: Array, lanes: LaneTables, bins: Any, first_row: int) -> None:
        rows, steps = len(values), lanes.count_ * _SEARCH_STEPS
        self._threads.over(rows, steps, binning.bin_rows, values, lanes, bins.by_lane, first_row)
        if bins.by_row is not None:
            self._threads.over(rows, lanes.count_, binning.copy_by_row, bins.by_lane, bins.by_row, first_row)

    def add_exactly(self, values: Array, limbs: Array, absolute: bool = False) -> None:
        steps = values.shape[0] * values.shape[2]
        ranges = self._threads.divide(values.shape[1], steps)
        parts = np.zeros((len(ranges), *limbs.shape), np.int64)
        calls = [
            (values.view(np.int32), part, absolute, *span) for part, span in zip(parts, ranges, strict=True)
        ]
        self._threads.run_ranges(exact.add_exactly, calls, steps)
        limbs += parts.sum(axis=0)

    def choose_units(self, magnitudes: Array, total_rows: int, units: Array) -> None:
        exact.choose_units(magnitudes.reshape(-1, LIMBS), total_rows, units.reshape(-1))

    def new_routes(self, rows: int, shape: TreeShape) -> Routes:
        spans = np.zeros((shape.slots, 2), np.int64)
        spans[0, 1] = rows
        return Routes(
            np.empty(rows, np.int32), np.arange(rows, dtype=np.int32), np.empty(rows, np.int32), spans
        )

    def narrow(self, tree: Tree, level: Level) -> Level:
        return level._replace(pairs=(_level_size(tree, level.depth) + 1) // 2)

    def build_histograms(
        self,
        bins: Any,
        gradients: Array,
        routes: Any,
        tree: Tree,
        level: Level,
        lanes: LaneTables,
        search: Search,
    ) -> None:
        slots = slice(level.first_slot, level.first_slot + level.pairs)
        spans, built = routes.spans[slots], search.histograms[slots]
        ends = np.cumsum(spans[:, 1] - spans[:, 0])
        listed = routes.listed_rows if level.depth else routes.all_rows
        common = (bins.by_row, gradients, search.units, listed, spans, lanes.first_cell, built)
        for first, last in self._threads.spans(int(ends[-1]), lanes.count_ + _ROW_STEPS):
            ranges = [(first + b, first + e) for b, e in self._threads.divide(last - first, lanes.count_)]
            starts_in = np.searchsorted(ends[:-1], [begin for begin, _ in ranges], side="right")
            # No other thread writes to the histogram in which the first one starts.
            spills = [built[starts_in[0]], *(np.zeros_like(built[0]) for _ in ranges[1:])]
            calls = [(*common, spill, *span) for spill, span in zip(spills, ranges, strict=True)]
            self._threads.run(histograms.build_histograms, calls)
            for spill, pair in zip(spills[1:], starts_in[1:], strict=True):
                built[pair] += spill

    def find_splits(
        self, tree: Tree, level: Level, lanes: LaneTables, search: Search, params: SplitParams
    ) -> None:
        steps = 2 * level.pairs * search.histograms.shape[1] // lanes.count_ * _SEARCH_STEPS
        self._threads.over(lanes.count_, steps, splits.find_splits, tree, level, lanes, search, params)

    def apply_splits(
        self, tree: Tree, level: Level, lanes: LaneTables, search: Search, params: SplitParams
    ) -> None:
        splits.apply_splits(tree, level, search, params)

    def route_rows(self, bins: Any, routes: Any, tree: Tree, level: Level) -> None:
        if not _level_size(tree, level.depth):
            return
        ranges = self._threads.divide(len(routes.positions), _ROW_STEPS)
        buckets = 1 + _level_size(tree, level.depth + 1)
        # The spare counts keep each thread's own off the next one's cache line.
        counts = np.zeros((len(ranges), buckets + 16), np.int64)
        shares = [(own, *span) for own, span in zip(counts, ranges, strict=True)]
        self._threads.run_ranges(
            routing.move_down, [(bins.by_lane, tree, level, routes.positions, *s) for s in shares], _ROW_STEPS
        )
        routing.plan_spans(tree, level, counts, buckets, routes.spans)
        first_child = int(tree.level_starts[level.depth + 1])
        calls = [(routes.positions, first_child, routes.listed_rows, *share) for share in shares]
        self._threads.run_ranges(routing.list_rows, calls, _ROW_STEPS)

    def add_leaves(self, bins: Any, routes: Any | None, tree: Tree, margins: Array) -> None:
        positions = _NO_POSITIONS if routes is None else routes.positions
        self._threads.over(
            len(margins), _SEARCH_STEPS, routing.add_leaves, bins.by_lane, tree, positions, margins
        )


def _level_size(tree: Tree, depth: int) -> int:
    return int(tree.level_starts[depth + 1] - tree.level_starts[depth])
