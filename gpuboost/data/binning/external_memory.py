"""External memory: splits a rank's rows into pages, and streams those that do not fit on the device."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import accumulate, cycle
from typing import NamedTuple

import numpy as np

from gpuboost.data.adapters.sparse import CsrMatrix, indptr_of_dense
from gpuboost.data.ingest.blocks import EncodedBlock, EncodedRows
from gpuboost.errors import DataError
from gpuboost.kernels.backend import Backend, StagingBuffer
from gpuboost.kernels.layouts import Bins, DenseBins, PageLayout, PageShape
from gpuboost.runtime.arrays import Array, namespace_of, to_host
from gpuboost.runtime.scratch import Scratch, ScratchBuffer

# Kernels number a page's rows in 32 bits.
PAGE_ROWS = 1 << 30
_MAX_BOUNDARIES = 1 << 18  # The most rows that are considered as the start of a page.
_MAX_COUNTED_CELLS, _BYTES_PER_COUNTED_CELL = 1 << 25, 32


class StorageTier(StrEnum):
    """Where a page's bins are kept."""

    DEVICE = "device"
    HOST = "host"
    DISK = "disk"


@dataclass(frozen=True)
class PagePlacement:
    """The layout, the shapes and the storage tiers of one dataset's pages on one rank."""

    layout: PageLayout
    page_shapes: Sequence[PageShape]
    tiers: Sequence[StorageTier]
    buffers: int = 0  # Staging buffers, through which the pages that are not on the device pass.

    @property
    def largest_page(self) -> int:
        """The bytes of the largest page."""
        return max(map(self.layout.size, self.page_shapes), default=0)

    def sizes_in(self, *tiers: StorageTier) -> list[int]:
        """Return the bytes of each page in those tiers."""
        pages = zip(self.page_shapes, self.tiers, strict=True)
        return [self.layout.size(shape) for shape, tier in pages if tier in tiers]


class PagedBins:
    """The bins of a dataset's pages, wherever they are kept.

    Iterating gives each page's bins on the device. Launch its kernels before taking the next. The staging
    buffers prefetch in a cycle, so a pass finds its first pages loaded already.
    """

    def __init__(self, placement: PagePlacement, device: Backend, scratch: Scratch) -> None:
        self.placement = placement
        self._device, self._scratch = device, scratch
        self._resident: dict[int, Bins] = {}
        self._offloaded: list[np.ndarray | ScratchBuffer] = []
        self._upcoming: Iterator[np.ndarray | ScratchBuffer] | None = None
        sizes = placement.sizes_in(StorageTier.HOST, StorageTier.DISK)
        reads_disk = StorageTier.DISK in placement.tiers
        self._buffers = deque(
            device.new_staging_buffer(max(sizes), reads_disk) for _ in sizes[: placement.buffers]
        )

    @property
    def is_resident(self) -> bool:
        """Whether all pages are on the device."""
        return not self._buffers

    @contextmanager
    def filling(self, number: int) -> Iterator[Bins]:
        """Give the memory to bin a page into. Call it for each page in turn, before any is read."""
        placement = self.placement
        layout, shape, tier = placement.layout, placement.page_shapes[number], placement.tiers[number]
        size = layout.size(shape)
        if tier == StorageTier.DEVICE:
            self._resident[number] = layout.view(self._device.xp.empty(size, np.uint8), shape)
            yield self._resident[number]
            return
        buffer = self._buffers[0]
        yield layout.view(buffer.data, shape)
        self._offloaded.append(self._offload(buffer, size, tier))

    def rewriting(self) -> Iterator[Bins]:
        """Yield each page's bins on the device, and keep what is written to them. Take all pages."""
        if self._upcoming is not None:  # What was prefetched is about to be stale.
            for buffer in self._buffers:
                buffer.wait_loaded()
            self._upcoming = None
        layout, offloaded = self.placement.layout, 0
        pages = zip(self.placement.page_shapes, self.placement.tiers, strict=True)
        for number, (shape, tier) in enumerate(pages):
            if number in self._resident:
                yield self._resident[number]
                continue
            buffer = self._buffers[0]
            buffer.load(self._offloaded[offloaded])
            buffer.wait_loaded()
            yield layout.view(buffer.data, shape)
            self._offloaded[offloaded] = self._offload(buffer, layout.size(shape), tier)
            offloaded += 1

    def copied(self) -> "PagedBins":
        """Return a copy of dense pages that are all resident."""
        other = copy(self)
        other._resident = {
            number: DenseBins(*(None if part is None else part.copy() for part in bins))  # type: ignore[union-attr]
            for number, bins in self._resident.items()
        }
        return other

    def __iter__(self) -> Iterator[Bins]:
        if self._buffers and self._upcoming is None:
            self._upcoming = cycle(self._offloaded)
            for buffer in self._buffers:
                self._load(buffer)
        for number, shape in enumerate(self.placement.page_shapes):
            if number in self._resident:
                yield self._resident[number]
                continue
            buffer = self._buffers[0]
            buffer.wait_loaded()
            yield self.placement.layout.view(buffer.data, shape)
            self._load(buffer)
            self._buffers.rotate(-1)

    def _offload(self, buffer: StagingBuffer, size: int, tier: StorageTier) -> np.ndarray | ScratchBuffer:
        if tier == StorageTier.HOST:
            return buffer.copy_to_host(size)
        return self._scratch.write(buffer.on_host(size))

    def _load(self, buffer: StagingBuffer) -> None:
        assert self._upcoming is not None
        buffer.load(next(self._upcoming))


@dataclass(frozen=True)
class EntryCounter:
    """Counts the entries that rows would have in a sparse page: their values that are not missing."""

    upload: Callable[[Array], Array]
    max_bytes: int  # Of working memory.

    def indptr(self, block: EncodedBlock) -> Iterator[Array]:
        """Yield the CSR row offsets of each chunk of a block."""
        values = block.values
        if isinstance(values, CsrMatrix):
            yield to_host(values.indptr)
            return
        cells = min(self.max_bytes // _BYTES_PER_COUNTED_CELL, _MAX_COUNTED_CELLS)
        step = max(cells // values.shape[1], 1)
        for begin in range(0, block.rows, step):
            yield indptr_of_dense(self.upload(values[begin : begin + step]))


class _Boundaries(NamedTuple):
    """The rows at which a page may begin or end."""

    offsets: np.ndarray  # The rows before each.
    entries: np.ndarray  # The entries before each.


@dataclass(frozen=True)
class PageSplitter:
    """Chooses where a rank's rows are split into pages.

    It reads the rows at most once, and only with a `counter`, which sparse pages need.
    """

    rows: EncodedRows
    counter: EntryCounter | None = None

    @cached_property
    def whole(self) -> PageShape:
        """The shape of all rows as one page."""
        known = [block.entries for block in self.rows.blocks]
        is_unknown = self.counter and None in known
        return PageShape(
            self.rows.local_rows,
            int(self._boundaries.entries[-1]) if is_unknown else sum(filter(None, known)),
        )

    @cached_property
    def largest_group(self) -> PageShape:
        """The most rows and the most entries that cannot be split, as in a query group."""
        return PageShape(*(int(np.diff(before).max(initial=0)) for before in self._boundaries))

    def pages(self, layout: PageLayout, max_bytes: float, max_rows: float) -> list[PageShape]:
        """Split the rows into pages. A query group stays whole, even if that makes its page too large."""
        whole, max_rows = self.whole, min(max_rows, PAGE_ROWS)
        if whole.rows <= max_rows and layout.size(whole) <= max_bytes:
            return [whole] if whole.rows else []
        offsets, entries = self._boundaries
        sizes = np.asarray(layout.size(PageShape(offsets, entries)))  # type: ignore[arg-type]
        page_shapes, first = [], 0
        while first < len(offsets) - 1:
            by_bytes = np.searchsorted(sizes, sizes[first] + min(max_bytes, sizes[-1]), side="right")
            by_rows = np.searchsorted(offsets, offsets[first] + max_rows, side="right")
            end = max(min(by_bytes, by_rows) - 1, first + 1)
            page_shapes.append(
                PageShape(int(offsets[end] - offsets[first]), int(entries[end] - entries[first]))
            )
            if page_shapes[-1].rows > PAGE_ROWS:
                raise DataError(f"A query group has more than {PAGE_ROWS:,} rows. Split it.")
            first = end
        return page_shapes

    @cached_property
    def _boundaries(self) -> _Boundaries:
        offsets, count = group_bounds(self.rows), self.rows.local_rows
        if offsets is None:
            offsets = np.append(np.arange(0, count, count // _MAX_BOUNDARIES + 1), count)
        if self.counter is None:
            return _Boundaries(offsets, np.zeros_like(offsets))
        runs = (indptr for block in self.rows.blocks for indptr in self.counter.indptr(block))
        return _count_entries(offsets, runs)


def group_bounds(rows: EncodedRows) -> np.ndarray | None:
    """Return where the query groups begin among this rank's rows, and then their end."""
    firsts = [0, *accumulate(block.rows for block in rows.blocks)]
    starts = [
        first + block.group_starts
        for first, block in zip(firsts, rows.blocks, strict=False)
        if block.group_starts is not None
    ]
    return np.concatenate([*starts, firsts[-1:]]) if starts else None


def _count_entries(offsets: np.ndarray, runs: Iterator[Array]) -> _Boundaries:
    found, first, before = np.zeros_like(offsets), 0, 0
    for indptr in runs:
        rows = len(indptr) - 1
        own = slice(*offsets.searchsorted([first, first + rows + 1]))
        wanted = namespace_of(indptr).asarray(np.concatenate([[0], offsets[own] - first, [rows]]))
        taken = to_host(indptr[wanted]).astype(np.int64)
        found[own] = before + taken[1:-1] - taken[0]
        first, before = first + rows, before + int(taken[-1] - taken[0])
    return _Boundaries(offsets, found)
