"""Counts the rows of each histogram bin for `min_child_samples`, in the low bits of its hessian sum.

Counts add and subtract as hessians do, so histograms keep their size, and subtraction, batches and the
collectives need not know of them. A second pass over the rows adds the counts, with the same kernels.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from gpuboost.engine.boosting.quantize import GradientScaling
from gpuboost.errors import DataError
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.exact_sum import TYPICAL_BITS, WIDE_BITS
from gpuboost.runtime.arrays import Array

_SUM_BITS = 62  # Kernels double a sum, to find the heavier child.
MAX_COUNTED_ROWS = 2**28 - 1  # With more, the count would leave an average row's hessian under 4 bits.


class RowCounter:
    """The buffers and steps that count a tree's rows. No step allocates or reads a result on the host.

    `total_rows` are those that any tree may learn from on all ranks, and `local_rows` those of this rank's
    pages.
    """

    def __init__(self, total_rows: int, local_rows: int, scaling: GradientScaling, backend: Backend) -> None:
        if total_rows > MAX_COUNTED_ROWS:
            raise DataError(
                f"min_child_samples can count {MAX_COUNTED_ROWS:,} rows, and the data has {total_rows:,}. "
                "Use min_child_weight instead."
            )
        self.bits, self._backend = total_rows.bit_length(), backend
        self.count_units = backend.upload(np.ones(2))
        self._coarsening = backend.upload(np.array([1.0, 2.0 ** dropped_bits(total_rows, scaling)]))
        self._units = backend.zeros((2,), np.float64)
        self._pairs = backend.row_array((local_rows, 2), np.float32)
        self._pairs.fill(0)

    def coarsened(self, units: Array) -> Array:
        """Return the units in which the sum of all hessians leaves room for the count."""
        self._backend.xp.multiply(units, self._coarsening, out=self._units)
        return self._units

    def count_pairs(self, gradients: Iterable[Array]) -> Sequence[Array]:
        """Return for each page the pairs that count its rows: (0, 1), or (0, 0) if the hessian is 0."""
        by_page, begin = [], 0
        for pairs in gradients:
            by_page.append(self._pairs[begin : begin + len(pairs)])
            self._backend.apply(_is_counted, (pairs[:, 1],), (by_page[-1][:, 1],))
            begin += len(pairs)
        return by_page

    def make_room(self, histograms: Array) -> None:
        """Shift the hessian sums of int64 `[slots, bins, 2]` out of the count's bits."""
        hessians = histograms[:, :, 1]
        hessians <<= self.bits


def largest_sum(total_rows: int, scaling: GradientScaling) -> int:
    """Return a bound on any sum of gradients or of hessians, in fixed point."""
    # What `choose_units` lets all rows add up to, with a unit each for rounding up and for rounding error.
    if scaling.has_wide_sums:
        return 2**WIDE_BITS + 2 * total_rows
    return math.ceil(total_rows * scaling.copies_per_row) * (2**TYPICAL_BITS + 2)


def dropped_bits(total_rows: int, scaling: GradientScaling) -> int:
    """Return how many bits coarser the hessians' fixed point must be. It depends only on global sizes."""
    room = 2 ** (_SUM_BITS - total_rows.bit_length()) - total_rows - 1
    return (largest_sum(total_rows, scaling) // room).bit_length()


def _is_counted(hessian: Array) -> Array:
    return (hessian > 0.0).astype(np.float32)
