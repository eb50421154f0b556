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
    label: Array
    weight: Array | None

    @property
    def rows(self) -> int:
        return len(self.label)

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
        pages.append(
            Page(device.new_bins(size, lanes.count_, for_histograms), xp.empty(size, np.float32), weight)
        )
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
