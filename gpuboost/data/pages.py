"""Binned rows, in pages."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.blocks import Rows
from gpuboost.data.kernels import BinningDevice
from gpuboost.data.lanes import LaneTables
from gpuboost.runtime.arrays import Array

# Kernels number a page's rows in 32 bits.
PAGE_ROWS = 1 << 30


@dataclass(frozen=True)
class Page:
    bins: Any  # In the device's own layout.
    labels: Array  # float32 [columns, rows]
    weight: Array | None  # The same throughout a query group.
    # int64 [runs, 2], on the host: where each run of adjacent rows starts, in this page and among all rows.
    runs: np.ndarray
    base_margin: Array | None = None  # float32 [columns, rows]
    group_starts: np.ndarray | None = None  # int64 [groups + 1], on the host. A query group is in one page.

    @property
    def label(self) -> Array:
        return self.labels[0]

    @property
    def rows(self) -> int:
        return self.labels.shape[1]

    @property
    def weight_or_one(self) -> Array | float:
        return 1.0 if self.weight is None else self.weight


@dataclass(frozen=True)
class Binned:
    """This rank's share of a data set. It may have no pages."""

    pages: list[Page]
    total_rows: int


def bin_pages(
    rows: Rows, lanes: LaneTables, device: BinningDevice, comm: Communicator, for_histograms: bool
) -> Binned:
    """Empties `rows`, so that each block is freed once it is binned."""
    xp, own_rows = device.xp, rows.own_rows
    pages = []
    for first in range(0, own_rows, PAGE_ROWS):
        size = min(PAGE_ROWS, own_rows - first)
        weight = xp.empty(size, np.float32) if rows.is_weighted else None
        bins = device.new_bins(size, lanes.count_, for_histograms)
        pages.append(Page(bins, xp.empty((1, size), np.float32), weight, _runs(rows, first, size)))
    filled = 0
    while rows.blocks:
        comm.raise_if_aborted()
        block, begin = rows.blocks.pop(0), 0
        while begin < block.rows:
            page, offset = pages[filled // PAGE_ROWS], filled % PAGE_ROWS
            count = min(block.rows - begin, page.rows - offset)
            source, target = slice(begin, begin + count), slice(offset, offset + count)
            device.bin_rows(device.upload(block.values[source]), lanes, page.bins, offset)
            page.label[target] = device.upload(block.label[source])
            if page.weight is not None and block.weight is not None:
                page.weight[target] = device.upload(block.weight[source])
            begin, filled = begin + count, filled + count
        device.wait()  # The block's memory may belong to another stream, which could reuse it at once.
    return Binned(pages, rows.total_rows)


def _runs(rows: Rows, first: int, size: int) -> np.ndarray:
    runs: list[tuple[int, int]] = []
    begin = -first
    for block in rows.blocks:
        skipped = max(-begin, 0)
        if (
            skipped < block.rows
            and begin < size
            and not (runs and runs[-1][1] - runs[-1][0] == block.first_row - begin)
        ):
            runs.append((begin + skipped, block.first_row + skipped))
        begin += block.rows
    return np.array(runs, np.int64)
