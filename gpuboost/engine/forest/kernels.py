"""The steps that touch rows or cells. `cpu/` and `cuda/` give the same bits.

All else in this package is written once, in int64 and float64, for NumPy and CuPy alike.
"""

from typing import Protocol

from gpuboost.data.lanes import LaneTables
from gpuboost.data.layouts import Bins
from gpuboost.engine.cpu.device import CpuDevice
from gpuboost.engine.device import Device
from gpuboost.engine.forest.structures import Channels, Criterion, Histograms, Sample, Window
from gpuboost.runtime.arrays import Array


class Kernels(Protocol):
    def small_rows(self, bins: int, channels: int) -> int:
        """The most rows of a node that `search_small` takes, if no lane has more bins than this."""

    def parts(self, nodes: int) -> int:
        """Into how many parts to divide each node's slots, to keep the device busy."""

    def draw_rows(
        self, sample: Sample, channels: Channels, runs: Array, keys: Array, odds: Array, sums: Array
    ) -> None:
        """Draw each tree's rows into its root, and add them to int64 `[trees, ROOT_COPIES, channels]`.

        `odds` is float64 `[MOST_DRAWS]`: the chance of being drawn at most 0, 1, ... times.
        """

    def choose_lanes(self, window: Window, first_lanes: Array, features: int) -> None:
        """Fill each node's slots with the lanes of its next `features` features."""

    def list_rows(self, sample: Sample, places: Array, ends: Array, listed: Array) -> None:
        """List the rows of each node that has no place, before its end, which moves to its start."""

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
        """Search nodes whose rows are all in this page, with histograms that never reach main memory."""

    def mark_bins(self, bins: Bins, sample: Sample, window: Window, histograms: Histograms) -> None:
        """Set the bits of the bins that a page's rows are in."""

    def count_bins(self, occupied: Array, counts: Array) -> None: ...

    def add_rows(
        self, bins: Bins, sample: Sample, window: Window, histograms: Histograms, channels: Channels
    ) -> None: ...

    def search_large(
        self,
        window: Window,
        histograms: Histograms,
        lanes: LaneTables,
        channels: Channels,
        criterion: Criterion,
    ) -> None:
        """It overwrites the cells."""

    def route_rows(self, bins: Bins, sample: Sample, finds: Array, successors: Array) -> None:
        """By each open node's find, move its rows to one of int64 `[open nodes, 2]`."""


def kernels_for(device: Device) -> Kernels:
    if isinstance(device, CpuDevice):
        from gpuboost.engine.forest.cpu import CpuKernels

        return CpuKernels(device.threads)
    from gpuboost.engine.forest.cuda import CudaKernels

    return CudaKernels()
