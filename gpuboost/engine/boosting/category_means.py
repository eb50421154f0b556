"""The arithmetic of one table of category statistics: smoothed means from sums, and the cuts that bin them.

A cell is one fold of one of the table's entries. Every operation here is a kernel of its own, so a GPU fuses
none and rounds as a CPU does. Floats are only summed in fixed point.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuboost.data.binning.bin_columns import STATISTIC_CUTS
from gpuboost.data.binning.category_codes import FOLDS
from gpuboost.kernels.backend import Backend
from gpuboost.runtime.arrays import Array

# Statistics that predict no better than chance get few cuts, and so few chances to fit noise. The feature may
# still matter together with others, so they get none only if it has sets to show that.
_FEW_CUTS, _MIN_STANDARD_ERRORS = 6, 3.0
# A model's file holds the means, and that of a single row would be its label. So fewer rows have none.
_MIN_ROWS_FOR_MEAN = 2
_SUM_BITS = 32
_OTHER_FOLDS = (FOLDS - 1) / FOLDS
_MIN_FLOAT32, _MAX_FLOAT32 = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class Statistic(NamedTuple):
    """One statistic of a table. The values are float32, on the device."""

    of_entries: Array  # From all folds.
    of_cells: Array  # From the other folds, for each cell that has rows.
    cuts: np.ndarray
    is_informative: bool  # Whether it predicts the labels of the fold that it leaves out.


@dataclass(frozen=True)
class OccupiedCells:
    """The cells of a table that have rows on any rank."""

    entry: Array  # int64 [cells], as are the next two
    fold: Array
    rows: Array
    entry_rows: Array  # int64 [entries]
    total_rows: int
    has_sets: bool  # Whether the table's feature can be split by sets too.
    backend: Backend

    @classmethod
    def of(cls, counts: Array, has_sets: bool, backend: Backend) -> "OccupiedCells":
        """Find them among the int64 `[entries, FOLDS]` counts of rows."""
        entry, fold = backend.xp.nonzero(counts)
        entry_rows = counts.sum(axis=1)
        total_rows = int(backend.download(entry_rows.sum()))
        return cls(entry, fold, counts[entry, fold], entry_rows, total_rows, has_sets, backend)

    def mean(self, sums: Array, scale: float, smoothing: float) -> Statistic:
        """Return the Newton steps from int64 `[2, entries, FOLDS]` sums of gradient pairs, times `scale`."""
        xp, totals, own = self.backend.xp, sums.sum(axis=2), sums[:, self.entry, self.fold]
        gradient, hessian = self.backend.download(totals.sum(axis=1)).tolist()
        overall, damping = gradient / max(hessian, 1), smoothing * hessian / self.total_rows

        def residuals(of: Array) -> Array:
            return overall * of[1].astype(np.float64) - of[0].astype(np.float64)

        def steps(of: Array, rows: Array, damping: float) -> Array:
            step = residuals(of) / xp.maximum(of[1].astype(np.float64) + damping, 1.0)
            return xp.where(rows < _MIN_ROWS_FOR_MEAN, 0.0, step)

        def scaled(of: Array) -> Array:
            means = xp.clip(of * scale, -_MAX_FLOAT32 / 2, _MAX_FLOAT32 / 2)
            # A GPU would round what is smaller to zero.
            return xp.where(xp.abs(means) < _MIN_FLOAT32, 0.0, means).astype(np.float32)

        # With less damping, a mean from fewer rows is shrunk as far as that from all.
        out_of_fold = steps(totals[:, self.entry] - own, self._other_rows, damping * _OTHER_FOLDS)
        of_entries = scaled(steps(totals, self.entry_rows, damping))
        is_informative = self._predicts(out_of_fold, residuals(own), xp.maximum(own[1], 1).astype(np.float64))
        # Between the entries' own means, so that no cut parts an entry's folds if it has many rows.
        cuts = self._cuts(of_entries, self.entry_rows, is_informative)
        return Statistic(of_entries, scaled(out_of_fold), cuts, is_informative)

    def count(self, is_informative: bool) -> Statistic:
        """Return the numbers of rows. Those from the other folds are scaled up, as if from all."""
        of_cells = (self._other_rows / _OTHER_FOLDS).astype(np.float32)
        cuts = self._cuts(of_cells, self.rows, is_informative)
        return Statistic(self.entry_rows.astype(np.float32), of_cells, cuts, is_informative)

    @property
    def _other_rows(self) -> Array:
        """For each cell, its entry's rows in the other folds."""
        return self.entry_rows[self.entry] - self.rows

    def _predicts(self, steps: Array, residuals: Array, hessians: Array) -> bool:
        """Test whether the cells' steps from the other folds agree with their own residuals beyond chance."""
        xp = self.backend.xp
        terms = xp.stack([steps * residuals, residuals * residuals / hessians, steps * steps * hessians])
        largest = xp.maximum(xp.abs(terms).max(axis=1), 1e-290)
        integers = xp.rint(terms / largest[:, None] * 2.0**_SUM_BITS).astype(np.int64)
        sums = integers.sum(axis=1) * (largest * 2.0**-_SUM_BITS)
        agreement, noise, spread = self.backend.download(sums).tolist()
        # Two cells of an entry predict each other, which doubles the variance.
        return agreement > _MIN_STANDARD_ERRORS * math.sqrt(2 * noise / len(steps) * spread)

    def _cuts(self, values: Array, rows: Array, is_informative: bool) -> np.ndarray:
        """Return cuts midway between neighbouring values.

        Half of them divide the rows evenly, and half the range, which sets rare but extreme values apart.
        """
        if self.has_sets and not is_informative:
            return np.empty(0, np.float32)
        backend, count = self.backend, (STATISTIC_CUTS if is_informative else _FEW_CUTS) // 2
        xp, numbers, order = backend.xp, backend.xp.arange(1, count + 1), backend.xp.argsort(values)
        ordered = values.take(order).astype(np.float64)
        by_rows = (
            rows.take(order).cumsum().searchsorted(self.total_rows * numbers // (count + 1), side="right")
        )
        by_range = ordered[0] + (ordered[-1] - ordered[0]) * ((numbers - 0.5) / count)
        above = ordered.searchsorted(xp.concatenate([ordered.take(by_rows), by_range]))
        lower, upper = backend.download(
            ordered.take(xp.clip(xp.stack([above - 1, above]), 0, len(ordered) - 1))
        )
        middles = ((lower + upper) / 2).astype(np.float32)
        return np.unique(np.where(np.abs(middles) < _MIN_FLOAT32, np.float32(0), middles)[lower < upper])
