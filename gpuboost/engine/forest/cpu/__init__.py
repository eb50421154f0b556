"""Runs a forest's numba kernels on threads. `forest/kernels.py` says what each does."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuboost.data.lanes import LaneTables
from gpuboost.data.layouts import Bins, SparseBins
from gpuboost.engine.cpu.waves import Waves
from gpuboost.engine.forest.cpu import rows, splits
from gpuboost.engine.forest.structures import (
    SHUFFLE_ROUNDS,
    SUMS,
    Channels,
    Criterion,
    Histograms,
    Sample,
    Window,
)
from gpuboost.runtime.arrays import Array

_SMALL_ROWS = 2048  # Their bins stay in a core's cache while it goes through the lanes.
_TASKS_PER_THREAD = 4
_STEPS = 16  # About what a row or a cell costs in one lane.


class CpuKernels:
    def __init__(self, threads: Waves) -> None:
        self._threads = threads

    def small_rows(self, bins: int, channels: int) -> int:
        return _SMALL_ROWS

    def parts(self, nodes: int) -> int:
        return max(1, _TASKS_PER_THREAD * self._threads.count // nodes)

    def draw_rows(
        self, sample: Sample, channels: Channels, runs: Array, keys: Array, odds: Array, sums: Array
    ) -> None:
        self._threads.over(
            len(keys), sample.rows * _STEPS, rows.draw, sample, channels, runs, keys, odds, sums
        )

    def choose_lanes(self, window: Window, first_lanes: Array, features: int) -> None:
        steps = features * SHUFFLE_ROUNDS * 4
        self._threads.over(window.count_, steps, splits.choose_lanes, window, first_lanes, features)

    def list_rows(self, sample: Sample, places: Array, ends: Array, listed: Array) -> None:
        self._threads.over(
            len(sample.positions), sample.rows * 4, rows.list_rows, sample, places, ends, listed
        )

    def search_small(
        self,
        bins: Bins,
        sample: Sample,
        listed: Array,
        starts: Array,
        window: Window,
        lanes: LaneTables,
        channels: Channels,
        criterion: Criterion,
    ) -> None:
        cells = int(window.frontier[window.nodes, SUMS].mean() * window.slots / window.parts) + 1
        arguments = (_by_row(bins), sample, listed, starts, window, lanes, channels, criterion)
        self._threads.over(window.count_ * window.parts, cells * _STEPS, splits.search_small, *arguments)

    def mark_bins(self, bins: Bins, sample: Sample, window: Window, histograms: Histograms) -> None:
        self._over_slots(rows.mark_bins, bins, sample, window, histograms)

    def count_bins(self, occupied: Array, counts: Array) -> None:
        np.bitwise_count(occupied.view(np.uint64)).sum(
            axis=2, dtype=np.int64, out=counts.reshape(len(occupied), -1)
        )

    def add_rows(
        self, bins: Bins, sample: Sample, window: Window, histograms: Histograms, channels: Channels
    ) -> None:
        self._over_slots(rows.add_rows, bins, sample, window, histograms, channels)

    def search_large(
        self,
        window: Window,
        histograms: Histograms,
        lanes: LaneTables,
        channels: Channels,
        criterion: Criterion,
    ) -> None:
        tasks, arguments = window.count_ * window.parts, (window, histograms, lanes, channels, criterion)
        self._threads.over(tasks, histograms.cells.size * _STEPS // tasks, splits.search_large, *arguments)

    def route_rows(self, bins: Bins, sample: Sample, finds: Array, successors: Array) -> None:
        steps = len(sample.positions) * 4
        self._threads.over(sample.rows, steps, rows.route, _by_row(bins), sample, finds, successors)

    def _over_slots(
        self,
        kernel: Callable[..., None],
        bins: Bins,
        sample: Sample,
        window: Window,
        histograms: Histograms,
        *more: Any,
    ) -> None:
        """Threads divide the slots, so that none writes to another's cells."""
        steps = histograms.trees * window.slots * 4
        shares = self._threads.divide(window.lanes.size, sample.rows * steps // window.lanes.size)
        for span in self._threads.spans(sample.rows, steps):
            arguments = (_by_row(bins), sample, window, histograms, *more, span)
            self._threads.run(kernel, [(*arguments, *share) for share in shares])


def _by_row(bins: Bins) -> Any:
    """A dense page as `[lanes, rows]`, with a row's bins side by side. Even one lane is one type to numba."""
    return bins if isinstance(bins, SparseBins) else bins.tiles[0].T
