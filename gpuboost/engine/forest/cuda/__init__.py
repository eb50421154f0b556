"""Launches a forest's CUDA kernels. `forest/kernels.py` says what each does."""

from pathlib import Path
from typing import Any

from gpuboost.data.lanes import LaneTables
from gpuboost.data.layouts import Bins, SparseBins
from gpuboost.engine.cuda.tiles import Tiles, tiles_of
from gpuboost.engine.forest.structures import Channels, Criterion, Histograms, Sample, Window
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda import Kernel, blocks_for

_ROWS, _SPLITS = Path(__file__).with_name("rows.cu"), Path(__file__).with_name("splits.cu")
_DRAW_ROWS = Kernel("draw_rows", _ROWS)
_LIST_ROWS = Kernel("list_rows", _ROWS)
_MARK_BINS = Kernel("mark_bins", _ROWS)
_COUNT_BINS = Kernel("count_bins", _ROWS)
_ADD_ROWS = Kernel("add_rows", _ROWS)
_ROUTE_ROWS = Kernel("route_rows", _ROWS)
_CHOOSE_LANES = Kernel("choose_lanes", _SPLITS)
_SEARCH_SMALL = Kernel("search_small", _SPLITS)
_SEARCH_LARGE = Kernel("search_large", _SPLITS)

# These follow the kernels' own constants.
_WARP, _WARPS, _THREADS = 32, 4, 256
_SHARED_SUMS = 768

_SMALL_ROWS = 4096  # With more, a step would wait for the warp that has them.
_LEAST_PARTS, _BUSY_WARPS = 4, 16_384


class CudaKernels:
    def small_rows(self, bins: int, channels: int) -> int:
        return _SMALL_ROWS if bins * channels <= _SHARED_SUMS else _SHARED_SUMS // channels

    def parts(self, nodes: int) -> int:
        return max(_LEAST_PARTS, _BUSY_WARPS // nodes)

    def draw_rows(
        self, sample: Sample, channels: Channels, runs: Array, keys: Array, odds: Array, sums: Array
    ) -> None:
        _DRAW_ROWS(_by_row(sample), _THREADS, sample, channels, runs, len(runs), keys, odds, sums)

    def choose_lanes(self, window: Window, first_lanes: Array, features: int) -> None:
        _CHOOSE_LANES(
            blocks_for(window.count_, _WARP), _WARP, window, first_lanes, len(first_lanes) - 1, features
        )

    def list_rows(self, sample: Sample, places: Array, ends: Array, listed: Array) -> None:
        _LIST_ROWS(_by_row(sample), _THREADS, sample, places, ends, listed)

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
        _SEARCH_SMALL(
            *_by_part(window), _page(bins), sample, listed, starts, window, lanes, channels, criterion
        )

    def mark_bins(self, bins: Bins, sample: Sample, window: Window, histograms: Histograms) -> None:
        _MARK_BINS(_by_row(sample, histograms.trees), _THREADS, _page(bins), sample, window, histograms)

    def count_bins(self, occupied: Array, counts: Array) -> None:
        _COUNT_BINS(blocks_for(len(counts), _THREADS), _THREADS, occupied, len(counts), counts)

    def add_rows(
        self, bins: Bins, sample: Sample, window: Window, histograms: Histograms, channels: Channels
    ) -> None:
        _ADD_ROWS(
            _by_row(sample, histograms.trees), _THREADS, _page(bins), sample, window, histograms, channels
        )

    def search_large(
        self,
        window: Window,
        histograms: Histograms,
        lanes: LaneTables,
        channels: Channels,
        criterion: Criterion,
    ) -> None:
        _SEARCH_LARGE(*_by_part(window), window, histograms, lanes, channels, criterion)

    def route_rows(self, bins: Bins, sample: Sample, finds: Array, successors: Array) -> None:
        _ROUTE_ROWS(_by_row(sample), _THREADS, _page(bins), sample, finds, finds.shape[1], successors)


def _by_row(sample: Sample, trees: int | None = None) -> tuple[int, int]:
    return blocks_for(sample.rows, _THREADS), trees or len(sample.positions)


def _by_part(window: Window) -> tuple[int, int]:
    return blocks_for(window.count_ * window.parts, _WARPS), _WARPS * _WARP


def _page(bins: Bins) -> tuple[Any, ...]:
    """The fields of `Tiles`, and then those of `SparseBins`."""
    if isinstance(bins, SparseBins):
        return (*Tiles.of(None, 0, 1), *bins)
    return (*tiles_of(bins), *[None] * len(SparseBins._fields))
