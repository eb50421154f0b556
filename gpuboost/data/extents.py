"""Where a rank's rows are cut into pages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gpuboost.data.blocks import Block, Rows
from gpuboost.data.layouts import Extent, Layout
from gpuboost.data.sparse import Sparse, bounds_of_present
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import Array, namespace_of, to_host

# Kernels number a page's rows in 32 bits.
PAGE_ROWS = 1 << 30
_MOST_PLACES = 1 << 18  # That are considered for a cut.
_MOST_COUNTED_CELLS, _BYTES_PER_COUNTED_CELL = 1 << 25, 32


@dataclass(frozen=True)
class EntryCounter:
    """The entries of dense rows are the values that are not missing."""

    upload: Callable[[Array], Array]
    most_bytes: int  # To work in.

    def bounds(self, block: Block) -> Iterator[Array]:
        """Of each run of its rows in turn, as in `Sparse`."""
        stored = block.stored
        if isinstance(stored, Sparse):
            yield to_host(stored.bounds)
            return
        cells = min(self.most_bytes // _BYTES_PER_COUNTED_CELL, _MOST_COUNTED_CELLS)
        step = max(cells // stored.shape[1], 1)
        for begin in range(0, block.rows, step):
            yield bounds_of_present(self.upload(stored[begin : begin + step]))


class _Cuts(NamedTuple):
    places: np.ndarray  # The rows before each possible one.
    entries: np.ndarray  # And the entries.
    longest_row: int


@dataclass(frozen=True)
class Cutter:
    """It reads the rows at most once, and only with a `counter`, which sparse pages need."""

    rows: Rows
    counter: EntryCounter | None = None

    @cached_property
    def whole(self) -> Extent:
        known = [block.entries for block in self.rows.blocks]
        is_unknown = self.counter and None in known
        return Extent(
            self.rows.own_rows, int(self._cuts.entries[-1]) if is_unknown else sum(filter(None, known))
        )

    @property
    def longest_row(self) -> int:
        """In entries."""
        return self._cuts.longest_row

    @cached_property
    def largest_uncut(self) -> Extent:
        """The most rows and the most entries that no cut parts, as in a query group."""
        return Extent(*(int(np.diff(before).max(initial=0)) for before in self._cuts[:2]))

    def pages(self, layout: Layout, most_bytes: float, most_rows: float) -> list[Extent]:
        """A query group stays whole, also where that makes its page too large."""
        whole, most_rows = self.whole, min(most_rows, PAGE_ROWS)
        if whole.rows <= most_rows and layout.size(whole) <= most_bytes:
            return [whole] if whole.rows else []
        places, entries, _ = self._cuts
        sizes = np.asarray(layout.size(Extent(places, entries)))  # type: ignore[arg-type]
        extents, first = [], 0
        while first < len(places) - 1:
            by_bytes = np.searchsorted(sizes, sizes[first] + min(most_bytes, sizes[-1]), side="right")
            by_rows = np.searchsorted(places, places[first] + most_rows, side="right")
            end = max(min(by_bytes, by_rows) - 1, first + 1)
            extents.append(Extent(int(places[end] - places[first]), int(entries[end] - entries[first])))
            if extents[-1].rows > PAGE_ROWS:
                raise DataError(f"A query group has more than {PAGE_ROWS:,} rows. Split it.")
            first = end
        return extents

    @cached_property
    def _cuts(self) -> _Cuts:
        places, count = group_bounds(self.rows), self.rows.own_rows
        if places is None:
            places = np.append(np.arange(0, count, count // _MOST_PLACES + 1), count)
        if self.counter is None:
            return _Cuts(places, np.zeros_like(places), 0)
        runs = (bounds for block in self.rows.blocks for bounds in self.counter.bounds(block))
        return _counted(places, runs)


def group_bounds(rows: Rows) -> np.ndarray | None:
    """Among this rank's rows, with their end."""
    firsts = [0, *accumulate(block.rows for block in rows.blocks)]
    starts = [
        first + block.group_starts
        for first, block in zip(firsts, rows.blocks, strict=False)
        if block.group_starts is not None
    ]
    return np.concatenate([*starts, firsts[-1:]]) if starts else None


def _counted(places: np.ndarray, runs: Iterator[Array]) -> _Cuts:
    found, first, before, longest = np.zeros_like(places), 0, 0, 0
    for bounds in runs:
        rows = len(bounds) - 1
        own = slice(*places.searchsorted([first, first + rows + 1]))
        wanted = namespace_of(bounds).asarray(np.concatenate([[0], places[own] - first, [rows]]))
        taken = to_host(bounds[wanted]).astype(np.int64)
        found[own] = before + taken[1:-1] - taken[0]
        first, before = first + rows, before + int(taken[-1] - taken[0])
        longest = max(longest, int((bounds[1:] - bounds[:-1]).max()))
    return _Cuts(places, found, longest)
