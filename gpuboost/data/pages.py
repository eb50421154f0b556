"""Binned rows, in pages."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.blocks import Block, Rows
from gpuboost.data.kernels import BinningDevice
from gpuboost.data.lanes import LaneTables
from gpuboost.errors import DataError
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
    pages = list(_empty_pages(rows, lanes, device, for_histograms))
    number = offset = 0
    while rows.blocks:
        comm.raise_if_aborted()
        block, begin = rows.blocks.pop(0), 0
        values = block.values
        while begin < block.rows:
            page = pages[number]
            count = min(block.rows - begin, page.rows - offset)
            device.bin_rows(device.upload(values[begin : begin + count]), lanes, page.bins, offset)
            _copy_columns(block, slice(begin, begin + count), page, slice(offset, offset + count), device)
            begin, offset = begin + count, offset + count
            if offset == page.rows:
                number, offset = number + 1, 0
        device.wait()  # The block's memory may belong to another stream, which could reuse it at once.
        del values  # Before the next block is made dense.
    return Binned(pages, rows.total_rows)


def _empty_pages(
    rows: Rows, lanes: LaneTables, device: BinningDevice, for_histograms: bool
) -> Iterator[Page]:
    xp, own_rows, bounds = device.xp, rows.own_rows, _group_bounds(rows)
    first = 0
    while first < own_rows:
        size, group_starts = min(PAGE_ROWS, own_rows - first), None
        if bounds is not None:
            group_starts = bounds[(bounds >= first) & (bounds <= first + size)] - first
            if not (size := int(group_starts[-1])):
                raise DataError(f"A query group has more than {PAGE_ROWS:,} rows. Split it.")
        label, margin = rows.blocks[0].label, rows.blocks[0].base_margin
        yield Page(
            device.new_bins(size, lanes.count_, for_histograms),
            xp.empty((len(label) if label.ndim == 2 else 1, size), np.float32),
            xp.empty(size, np.float32) if rows.is_weighted else None,
            _runs(rows, first, size),
            None if margin is None else xp.empty((len(margin), size), np.float32),
            group_starts,
        )
        first += size


def _group_bounds(rows: Rows) -> np.ndarray | None:
    """Among this rank's rows, with their end."""
    firsts = [0, *accumulate(block.rows for block in rows.blocks)]
    starts = [
        first + block.group_starts
        for first, block in zip(firsts, rows.blocks, strict=False)
        if block.group_starts is not None
    ]
    return np.concatenate([*starts, firsts[-1:]]) if starts else None


def _copy_columns(block: Block, source: slice, page: Page, target: slice, device: BinningDevice) -> None:
    for own, given in (
        (page.labels, block.label),
        (page.weight, block.weight),
        (page.base_margin, block.base_margin),
    ):
        if own is not None and given is not None:
            own[..., target] = device.upload(given[..., source])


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
