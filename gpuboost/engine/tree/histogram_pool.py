"""The memory for histograms and split candidates, and the batches of a level that does not fit."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from gpuboost.data.binning.bin_columns import BinColumns
from gpuboost.kernels.backend import Backend, as_records
from gpuboost.kernels.structs import CANDIDATE, HISTOGRAM_BIN_BYTES, Level
from gpuboost.kernels.vector_structs import SketchHistograms
from gpuboost.runtime.arrays import Array

# Deeper, room for the worst case costs more than asking the device for each level's size.
MAX_STATIC_DEPTH = 12


def max_pairs_by_level(depth: int, total_rows: int) -> list[int]:
    """Return the most sibling pairs that each level of a tree can have, down to its leaves."""
    return [max(1, min(2**level, total_rows) // 2) for level in range(depth + 1)]


def full_level(bin_columns: BinColumns, depth: int, pairs: int, keep_histograms: bool) -> Level:
    """Describe a level with all of its nodes and columns."""
    return Level(
        depth=depth,
        first_pair=0,
        pairs=pairs,
        first_column=0,
        end_column=len(bin_columns),
        first_bin=0,
        total_bins=bin_columns.total_bins,
        builds_both=False,
        keep_histograms=keep_histograms,
    )


def pool_bytes_for(levels: Sequence[Level]) -> int:
    """Return the bytes needed to evaluate these levels in turn, unbatched and with histogram subtraction."""
    return max(
        _histogram_bytes(above) + _level_bytes(level) for above, level in pairwise([levels[0], *levels])
    )


def min_pool_bytes(bin_columns: BinColumns) -> int:
    """Return the bytes of the smallest batch: one sibling pair and the largest feature."""
    return int(np.diff(_pair_bytes_before(bin_columns)[batch_boundaries(bin_columns)]).max())


def all_columns_bytes(bin_columns: BinColumns) -> int:
    """Return the bytes of one sibling pair with all columns. With so many, no batch lacks a column."""
    return int(_pair_bytes_before(bin_columns)[-1])


class HistogramPool:
    """One buffer for histograms. Levels use its two ends in turn, so the parents' histograms are still there.

    Every rank is given the same limit, and so makes the same batches and the same all-reduces. Each of the
    `outputs` of a gradient sketch has an equal share, laid out as the first is. Sizes are of one share.
    """

    def __init__(self, bin_columns: BinColumns, max_bytes: int, backend: Backend, outputs: int = 1) -> None:
        self._bin_columns, self._backend, self._outputs = bin_columns, backend, outputs
        self.max_bytes = max_bytes // (outputs * HISTOGRAM_BIN_BYTES) * HISTOGRAM_BIN_BYTES
        self._allocate(0)

    def reserve(self, size: int) -> None:
        """Grow the buffer to `size` bytes, within the limit. Growing discards its contents."""
        if (size := min(size, self.max_bytes)) > self._words.nbytes:
            self._allocate(0)  # So that the two never exist together.
            self._allocate(size // HISTOGRAM_BIN_BYTES)

    def _allocate(self, bins: int) -> None:
        self._shares = self._backend.xp.empty((self._outputs, bins, 2), np.int64)
        self._words = self._shares[0].reshape(2 * bins)
        self._above: Level | None = None  # If its histograms were kept.

    def batches(self, depth: int, pairs: int, is_last: bool) -> list[Level]:
        """Plan the next level in the cheapest way that fits, and return its batches."""
        full = full_level(self._bin_columns, depth, pairs, not is_last)
        needed = _level_bytes(full) + self._parent_bytes(full)
        if needed > self._words.nbytes:  # Growing loses the parents, so it is done in large steps.
            self.reserve(4 * needed)
        layouts = [full, full._replace(keep_histograms=False)] if self._above or not depth else []
        for layout in (*layouts, full._replace(builds_both=depth > 0)):
            if _level_bytes(layout) + self._parent_bytes(layout) <= self._words.nbytes:
                return [layout]
        return self._split_into_batches(full._replace(builds_both=depth > 0))

    def enter(self, level: Level) -> tuple[Array, Array, Array]:
        """Start a batch, and return its histograms, its parents' histograms and its candidates."""
        is_odd, size, words = level.depth % 2, _histogram_bytes(level) // 8, self._words
        parents, end = self._parent_bytes(level) // 8, _level_bytes(level) // 8

        def part(begin: int, end: int, from_the_back: int) -> Array:
            return words[len(words) - end : len(words) - begin] if from_the_back else words[begin:end]

        self._above = level if level.keep_histograms else None
        return (
            part(0, size, is_odd).reshape(level.slots, level.total_bins, 2),
            part(0, parents, not is_odd).reshape(parents // (2 * level.total_bins), level.total_bins, 2),
            as_records(
                part(size, end, is_odd), CANDIDATE, (2 * level.pairs, level.end_column - level.first_column)
            ),
        )

    def sketch_histograms(self, level: Level, units: Array) -> SketchHistograms:
        """Return where all outputs' histograms will lie for the batch that is entered next."""
        capacity, is_odd = self._shares.shape[1], level.depth % 2
        size, parents = (
            n // HISTOGRAM_BIN_BYTES for n in (_histogram_bytes(level), self._parent_bytes(level))
        )
        return SketchHistograms(
            sums=self._shares,
            outputs=self._outputs,
            capacity=capacity,
            first=capacity - size if is_odd else 0,
            first_parent=0 if is_odd else capacity - parents,
            units=units,
        )

    def _parent_bytes(self, level: Level) -> int:
        return _histogram_bytes(self._above) if self._above and level.depth and not level.builds_both else 0

    def _split_into_batches(self, level: Level) -> list[Level]:
        """Divide by nodes if possible, since each batch of columns would read all the rows again."""
        pool_bytes, before, first_bin = (
            self._words.nbytes,
            _pair_bytes_before(self._bin_columns),
            self._bin_columns.first_bin,
        )
        boundaries, by_columns, first = batch_boundaries(self._bin_columns), [], 0
        while first < len(self._bin_columns):
            end = int(
                boundaries[np.searchsorted(before[boundaries], before[first] + pool_bytes, side="right") - 1]
            )
            by_columns.append(
                level._replace(
                    first_column=first,
                    end_column=end,
                    first_bin=int(first_bin[first]),
                    total_bins=int(first_bin[end] - first_bin[first]),
                    keep_histograms=False,
                )
            )
            first = end
        step = max(pool_bytes // int(before[-1]), 1)
        return [
            batch._replace(first_pair=pair, pairs=min(step, level.pairs - pair))
            for pair in range(0, level.pairs, step)
            for batch in by_columns
        ]


def _histogram_bytes(level: Level) -> int:
    return level.slots * level.total_bins * HISTOGRAM_BIN_BYTES


def _level_bytes(level: Level) -> int:
    return (
        _histogram_bytes(level)
        + 2 * level.pairs * (level.end_column - level.first_column) * CANDIDATE.itemsize
    )


def _pair_bytes_before(bin_columns: BinColumns) -> np.ndarray:
    return 2 * (
        bin_columns.first_bin.astype(np.int64) * HISTOGRAM_BIN_BYTES
        + np.arange(len(bin_columns) + 1) * CANDIDATE.itemsize
    )


def batch_boundaries(bin_columns: BinColumns) -> np.ndarray:
    """Return the columns at which a batch may start or end. A categorical feature's columns stay together."""
    return np.append(np.flatnonzero(bin_columns.first_category <= 0), len(bin_columns))
