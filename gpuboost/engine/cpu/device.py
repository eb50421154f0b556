"""Runs the CPU kernels over threads. `engine/device.py` says what each does."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil

from gpuboost.collective import Communicator
from gpuboost.data.lanes import LaneTables
from gpuboost.engine.cpu import (
    binning,
    categories,
    exact,
    histograms,
    interactions,
    routing,
    sampling,
    splits,
)
from gpuboost.engine.cpu.waves import Waves
from gpuboost.engine.exact import LIMBS
from gpuboost.engine.structures import Draw, Features, Level, Search, SplitParams, Tree
from gpuboost.runtime.arrays import Array, to_host
from gpuboost.runtime.formulas import Apply, apply_on_cpu

_NO_POSITIONS = np.empty(0, np.int32)
_NO_PAIRS = np.empty((0, 2), np.float32)
_SEARCH_STEPS = 8  # About what a binary search, or scoring a cell, costs.
_ROW_STEPS = 4  # And moving or fetching a row.


class Bins(NamedTuple):
    by_lane: np.ndarray
    by_row: np.ndarray | None  # For histograms.


class Routes(NamedTuple):
    positions: np.ndarray
    root_rows: np.ndarray
    listed_rows: np.ndarray
    spans: np.ndarray  # Where the root's rows start and end in its list, and then those of each built node.
    sampled: np.ndarray  # bool [rows]; empty if all are.


class CpuDevice:
    name = "cpu"
    xp = np
    has_queue = False

    def __init__(self, comm: Communicator, threads: int) -> None:
        self._comm = comm
        self.threads = Waves(threads, comm)
        self.apply: Apply = partial(apply_on_cpu, self.threads)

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

    def write(self, source: np.ndarray, target: Array) -> None:
        target[:] = source

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        return step

    def collect_distinct(self, values: Array, slots: Array, counts: Array, limit: int) -> None:
        self.threads.over(len(slots), len(values), binning.collect_distinct, values, slots, counts, limit)

    def new_bins(self, rows: int, lanes: int, for_histograms: bool) -> Bins:
        return Bins(
            np.empty((lanes, rows), np.uint8), np.empty((rows, lanes), np.uint8) if for_histograms else None
        )

    def bin_rows(self, values: Array, lanes: LaneTables, bins: Any, first_row: int) -> None:
        rows, steps = len(values), lanes.count_ * _SEARCH_STEPS
        self.threads.over(rows, steps, binning.bin_rows, values, lanes, bins.by_lane, first_row)
        if bins.by_row is not None:
            self.threads.over(rows, lanes.count_, binning.copy_by_row, bins.by_lane, bins.by_row, first_row)

    def add_exactly(self, values: Array, limbs: Array, absolute: bool = False) -> None:
        batch, rows, columns = values.shape
        self._add_up(exact.add_exactly, rows, batch * columns, limbs, values.view(np.int32), absolute)

    def choose_units(self, magnitudes: Array, total_rows: int, units: Array) -> None:
        exact.choose_units(magnitudes.reshape(-1, LIMBS), total_rows, units.reshape(-1))

    def new_routes(self, rows: int, is_sampled: bool) -> Routes:
        sampled = np.empty(rows if is_sampled else 0, bool)
        positions, all_rows = np.empty(rows, np.int32), np.arange(rows, dtype=np.int32)
        return Routes(positions, all_rows, np.empty(rows, np.int32), np.array([[0, rows]]), sampled)

    def widen_routes(self, routes: Any, tree: Tree) -> Routes:
        return routes._replace(spans=np.resize(routes.spans, (len(tree.nodes) // 2 + 2, 2)))

    def count_importances(self, gradients: Array, counts: Array) -> None:
        self._add_up(sampling.count_importances, len(gradients), _ROW_STEPS, counts, gradients)

    def choose_odds(self, counts: Array, wanted_rows: float, odds: Array) -> None:
        odds[0] = sampling.choose_odds(counts, wanted_rows)

    def sample_rows(
        self, routes: Any, runs: Array, draw: Draw, odds: Array, gradients: Array | None, scaled: Array | None
    ) -> None:
        pairs = (_NO_PAIRS, _NO_PAIRS) if gradients is None else (gradients, scaled)
        self.threads.over(
            len(routes.sampled), _ROW_STEPS, sampling.sample_rows, runs, draw, odds[0], *pairs, routes.sampled
        )
        taken = np.flatnonzero(routes.sampled)
        routes.root_rows[: len(taken)], routes.spans[0, 1] = taken, len(taken)

    def keep_features(self, offered: Array, count: int, draw: Draw, kept: Array) -> None:
        self.threads.over(
            len(kept), len(offered) * _SEARCH_STEPS, sampling.keep_features, offered, count, draw, kept
        )

    def forbid_interactions(
        self, tree: Tree, level: Level, lanes: LaneTables, groups: Array, allowed: Array
    ) -> None:
        nodes = _level_size(tree, level.depth)
        self.threads.over(
            nodes, groups.size, interactions.forbid, tree, level.depth, lanes.feature, groups, allowed
        )

    def build_histograms(
        self,
        bins: Any,
        gradients: Array,
        routes: Any,
        tree: Tree,
        level: Level,
        lanes: LaneTables,
        features: Features,
        search: Search,
    ) -> None:
        spans = routes.spans[1 : 1 + level.pairs] if level.depth else routes.spans[:1]
        ends, built = np.cumsum(spans[:, 1] - spans[:, 0]), search.histograms
        listed = routes.listed_rows if level.depth else routes.root_rows
        is_wanted = features.in_tree[lanes.feature]
        is_wanted[0] = 1
        common = (
            bins.by_row,
            gradients,
            search.units,
            listed,
            spans,
            lanes.first_cell,
            is_wanted.nonzero()[0],
            built,
        )
        for first, last in self.threads.spans(int(ends[-1]), lanes.count_ + _ROW_STEPS):
            ranges = [(first + b, first + e) for b, e in self.threads.divide(last - first, lanes.count_)]
            starts_in = np.searchsorted(ends[:-1], [begin for begin, _ in ranges], side="right")
            # No other thread writes to the histogram in which the first one starts.
            spills = [built[starts_in[0]], *(np.zeros_like(built[0]) for _ in ranges[1:])]
            calls = [(*common, spill, *span) for spill, span in zip(spills, ranges, strict=True)]
            self.threads.run(histograms.build_histograms, calls)
            for spill, pair in zip(spills[1:], starts_in[1:], strict=True):
                built[pair] += spill

    def find_splits(
        self,
        tree: Tree,
        level: Level,
        lanes: LaneTables,
        features: Features,
        search: Search,
        params: SplitParams,
    ) -> None:
        if not level.depth:
            splits.make_root(tree, lanes, search, params)
        steps = 2 * level.pairs * search.histograms.shape[1] // lanes.count_ * _SEARCH_STEPS
        arguments = (tree, level, lanes, features, search, params)
        self.threads.over(lanes.count_, steps, splits.find_splits, *arguments)
        if categorical := len(features.categorical_lanes):
            self.threads.over(categorical, steps, categories.find_splits, *arguments)
        splits.rank_candidates(search, _level_size(tree, level.depth))

    def apply_splits(
        self,
        tree: Tree,
        level: Level,
        lanes: LaneTables,
        features: Features,
        search: Search,
        params: SplitParams,
        most: int,
    ) -> None:
        splits.apply_splits(tree, level, lanes, features, search, params)

    def route_rows(self, bins: Any, routes: Any, tree: Tree, depth: int) -> None:
        ranges = self.threads.divide(len(routes.positions), _ROW_STEPS)
        buckets = 1 + _level_size(tree, depth + 1)
        # The spare counts keep each thread's own off the next one's cache line.
        counts = np.zeros((len(ranges), buckets + 16), np.int64)
        shares = [
            (routes.positions, routes.sampled, own, *span) for own, span in zip(counts, ranges, strict=True)
        ]
        self.threads.run_ranges(
            routing.move_down, [(bins.by_lane, tree, depth, *s) for s in shares], _ROW_STEPS
        )
        routing.plan_spans(tree, depth, counts, buckets, routes.spans)
        first_child = int(tree.level_starts[depth + 1])
        self.threads.run_ranges(
            routing.list_rows, [(first_child, routes.listed_rows, *s) for s in shares], _ROW_STEPS
        )

    def add_leaves(
        self, bins: Any, routes: Any | None, tree: Tree, margins: Array, scale: float = 1.0
    ) -> None:
        positions = _NO_POSITIONS if routes is None else routes.positions
        arguments = (bins.by_lane, tree, positions, np.float32(scale), margins)
        self.threads.over(len(margins), _SEARCH_STEPS, routing.add_leaves, *arguments)

    def _add_up(
        self, function: Callable[..., None], items: int, steps: int, total: Array, *args: Any
    ) -> None:
        """Each thread calls `function(*args, its own part of the total, begin, end)`."""
        ranges = self.threads.divide(items, steps)
        parts = np.zeros((len(ranges), *total.shape), np.int64)
        calls = [(*args, part, *span) for part, span in zip(parts, ranges, strict=True)]
        self.threads.run_ranges(function, calls, steps)
        total += parts.sum(axis=0)


def _level_size(tree: Tree, depth: int) -> int:
    return int(tree.level_starts[depth + 1] - tree.level_starts[depth])
