"""Cross-validation folds, as masks over a binned dataset.

An objective or a metric is shown only copies of the chosen rows' labels, weights and margins, as a data set
of their own. So the other rows cannot reach it, whatever it computes. Bins are never copied.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.binning.pages import BinnedMatrix, Page
from gpuboost.data.ingest.blocks import EncodedRows
from gpuboost.engine.boosting.margins import CachedPage, PredictionCache
from gpuboost.engine.random import POSITION_BITS, hashed_positions
from gpuboost.errors import DataError
from gpuboost.kernels.backend import Backend
from gpuboost.runtime.arrays import Array

VALIDATION_SET = "validation"  # The name, in a history, of the rows that `validation_fraction` holds out.
_HASHED_ROWS = 1 << 18  # At a time. A multiple of 8, so that their bits fill whole bytes.


@dataclass(frozen=True, eq=False)
class RowMask:
    """A choice among the rows of all ranks, with a bit for each position."""

    bits: np.ndarray
    rows: int  # That are chosen.

    @classmethod
    def of(cls, is_chosen: np.ndarray) -> "RowMask":
        return cls(np.packbits(is_chosen), int(np.count_nonzero(is_chosen)))

    @classmethod
    def from_bits(cls, bits: np.ndarray) -> "RowMask":
        return cls(bits, int(np.bitwise_count(bits).sum()))

    def between(self, begin: int, end: int) -> np.ndarray:
        return np.unpackbits(self.bits[begin // 8 : -(-end // 8)]).view(bool)[begin % 8 :][: end - begin]

    def positions(self) -> np.ndarray:
        return np.flatnonzero(np.unpackbits(self.bits).view(bool))

    def rows_before(self, positions: np.ndarray) -> np.ndarray:
        whole = np.cumulative_sum(np.bitwise_count(self.bits), dtype=np.int64, include_initial=True)
        return whole[positions // 8] + np.bitwise_count(self.bits[positions // 8] >> (8 - positions % 8))

    def of_pages(self, data: BinnedMatrix) -> list[np.ndarray]:
        """Return each page's chosen rows."""
        return [np.flatnonzero(np.concatenate([*map(self.between, *runs_of(page))])) for page in data.pages]


def runs_of(page: Page) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions at which the page's runs of consecutive rows begin and end."""
    starts, firsts = page.runs.T
    return firsts, firsts + np.diff(starts, append=page.rows)


@dataclass(frozen=True)
class Fold:
    """The training rows and the test rows of one fold. Together they need not cover all rows."""

    train: RowMask
    test: RowMask


def query_starts(rows: EncodedRows, comm: Communicator) -> np.ndarray | None:
    """Return the positions at which the query groups of all ranks begin, if there are groups."""
    own = [one.group_starts + one.first_row for one in rows.blocks if one.group_starts is not None]
    starts = [one for of_rank in comm.allgather(own) for one in of_rank]
    return np.sort(np.concatenate(starts)) if starts else None


def hold_out(among: RowMask | None, rows: EncodedRows, fraction: float, key: int, comm: Communicator) -> Fold:
    """Split the rows, or those `among` a mask, by a hash of their positions. Query groups stay whole."""
    starts, total = query_starts(rows, comm), rows.total_rows
    parts: tuple[list[np.ndarray], list[np.ndarray]] = ([], [])
    for begin in range(0, total, _HASHED_ROWS):
        positions = np.arange(begin, end := min(begin + _HASHED_ROWS, total))
        if starts is not None:
            positions = starts[starts.searchsorted(positions, side="right") - 1]
        is_chosen = among.between(begin, end) if among else True
        if among:  # As if there were no other rows.
            positions = among.rows_before(positions)
        is_held = hashed_positions(positions, key) < int(fraction * 2**POSITION_BITS)
        parts[0].append(np.packbits(~is_held & is_chosen))
        parts[1].append(np.packbits(is_held & is_chosen))
    train, test = (RowMask.from_bits(np.concatenate(part)) for part in parts)
    if not (train.rows and test.rows):
        raise DataError(
            f"validation_fraction={fraction} holds out {test.rows:,} of {train.rows + test.rows:,} rows, and "
            f"both sides need some. Change it, or give more {'rows' if starts is None else 'query groups'}."
        )
    return Fold(train, test)


class RowSubset:
    """A mask's rows as a dataset of their own, `data`, which shares the bins of all rows."""

    def __init__(self, whole: BinnedMatrix, mask: RowMask, device: Backend) -> None:
        self.whole, self._device = whole, device
        self.sources: list[int] = []  # For each of its pages, the page that it is part of.
        self.rows: list[Array] = []  # And its rows there, as int32 on the device.
        pages, firsts = [], [page.runs[:, 1] for page in whole.pages]
        renumbered = mask.rows_before(np.concatenate([np.empty(0, np.int64), *firsts]))
        for number, (page, rows) in enumerate(zip(whole.pages, mask.of_pages(whole), strict=True)):
            own, renumbered = np.split(renumbered, [len(page.runs)])
            if len(rows):
                self.sources.append(number)
                self.rows.append(device.row_array(rows.shape, np.int32))
                device.write(rows.astype(np.int32), self.rows[-1])
                pages.append(self._part_of(page, rows, own))
        self.data = replace(whole, pages=pages, total_rows=mask.rows)

    def _part_of(self, page: Page, rows: np.ndarray, firsts: np.ndarray) -> Page:
        starts = rows.searchsorted(page.runs[:, 0])
        runs = np.stack([starts, firsts], axis=1)[np.diff(starts, append=len(rows)) > 0]
        groups = None if page.group_starts is None else np.unique(rows.searchsorted(page.group_starts))
        labels, weight, base_margin = map(self._copy, (page.labels, page.weight, page.base_margin))
        return Page(labels, weight, runs, base_margin, groups)

    def _copy(self, values: Array | None) -> Array:
        if values is None:
            return None
        chosen = self._device.row_array((*values.shape[:-1], len(self.rows[-1])), np.float32)
        self._device.take_rows(values, self.rows[-1], chosen)
        return chosen


class ScoredSubset(PredictionCache):
    """The margins of a subset. Trees are added to those of all rows, and `refresh` copies the chosen ones."""

    def __init__(self, subset: RowSubset, whole: PredictionCache, device: Backend) -> None:
        self.subset, self._device = subset, device
        self._sources = [whole.pages[number] for number in subset.sources]
        pages = [
            CachedPage(
                page,
                *(device.row_array((len(one), page.rows), np.float32) for one in (of.margins, of.scratch)),
            )
            for page, of in zip(subset.data.pages, self._sources, strict=True)
        ]
        super().__init__(subset.data, pages)
        self.refresh()

    def refresh(self) -> None:
        for source, rows, own in zip(self._sources, self.subset.rows, self.pages, strict=True):
            self._device.take_rows(source.margins, rows, own.margins)
