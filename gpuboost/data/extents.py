"""Where a rank's rows are cut into pages."""

from itertools import accumulate

import numpy as np

from gpuboost.data.blocks import Rows
from gpuboost.data.layouts import Extent, Layout, SparseLayout
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import to_host

# Kernels number a page's rows in 32 bits.
PAGE_ROWS = 1 << 30
_MOST_PLACES = 1 << 18  # That are considered for a cut.


def whole_extent(rows: Rows) -> Extent:
    return Extent(rows.own_rows, sum(block.entries or 0 for block in rows.blocks))


def cut_into_pages(rows: Rows, layout: Layout, most_bytes: float, most_rows: float) -> list[Extent]:
    """A query group stays whole, also where that makes its page too large."""
    whole, most_rows = whole_extent(rows), min(most_rows, PAGE_ROWS)
    if whole.rows <= most_rows and layout.size(whole) <= most_bytes:
        return [whole] if whole.rows else []
    places, entries = _possible_cuts(rows, layout)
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


def largest_uncut(rows: Rows, layout: Layout) -> Extent:
    """The most rows and the most entries that no cut parts, as in a query group."""
    return Extent(*(int(np.diff(before).max(initial=0)) for before in _possible_cuts(rows, layout)))


def _possible_cuts(rows: Rows, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The rows and the entries before each."""
    places, count = group_bounds(rows), rows.own_rows
    if places is None:
        places = np.append(np.arange(0, count, count // _MOST_PLACES + 1), count)
    return places, _entries_before(places, rows) if isinstance(layout, SparseLayout) else np.zeros_like(
        places
    )


def group_bounds(rows: Rows) -> np.ndarray | None:
    """Among this rank's rows, with their end."""
    firsts = [0, *accumulate(block.rows for block in rows.blocks)]
    starts = [
        first + block.group_starts
        for first, block in zip(firsts, rows.blocks, strict=False)
        if block.group_starts is not None
    ]
    return np.concatenate([*starts, firsts[-1:]]) if starts else None


def _entries_before(places: np.ndarray, rows: Rows) -> np.ndarray:
    found, first, before = np.zeros_like(places), 0, 0
    for block in rows.blocks:
        bounds, own = (
            to_host(block.stored.bounds),
            slice(*places.searchsorted([first, first + block.rows + 1])),
        )
        found[own] = before + (bounds[places[own] - first] - bounds[0]).astype(np.int64)
        first, before = first + block.rows, before + int(bounds[-1] - bounds[0])
    return found
