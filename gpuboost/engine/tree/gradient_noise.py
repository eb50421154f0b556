"""Measures the noise in a tree's gradients, which tells how much a split by many categories gains by chance.

A category of pure noise has a squared gradient sum of about this noise times its hessian sum. The best half
of k such categories gains about 2/pi times k times the noise, and a smaller set less. Where a feature has
category statistics too, kernels subtract a bound on that, so that sets which fit noise lose to honest splits.
"""

from collections.abc import Sequence

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.kernels import exact_sum
from gpuboost.kernels.backend import Backend
from gpuboost.runtime.arrays import Array


class GradientNoise:
    """The sum of the squared gradients over that of the hessians, on all ranks. `measure` can be captured."""

    def __init__(self, page_rows: int, backend: Backend, comm: Communicator) -> None:
        """No page has more than `page_rows`."""
        self.value = backend.zeros((1,), np.float64)
        self._sums = backend.zeros((2,), np.float64)
        self._backend, self._comm = backend, comm
        self._terms = backend.row_array((1, page_rows, 2), np.float32)
        self._limbs = backend.zeros((1, 2, exact_sum.LIMBS), np.int64)

    def measure(self, gradients: Sequence[Array], units: Array) -> None:
        """Set `value` from each page's float32 `[rows, 2]`. In their `units`, no square overflows."""
        backend = self._backend
        self._limbs.fill(0)
        for pairs in gradients:
            terms, unit = self._terms[:, : len(pairs)], backend.xp.broadcast_to(units[:1], (len(pairs),))
            backend.apply(_square_and_hessian, (*pairs.T, unit), tuple(terms[0].T))
            backend.add_exactly(terms, self._limbs)
        self._comm.reduce_in_place(self._limbs)
        backend.apply(exact_sum.rounded, tuple(self._limbs[0].T), (self._sums,))
        backend.apply(_ratio, (units[:1], self._sums[:1], self._sums[1:]), (self.value,))


def _square_and_hessian(gradient: Array, hessian: Array, unit: Array) -> tuple[Array, Array]:
    scaled = gradient.astype(np.float64) / unit
    return (scaled * scaled).astype(np.float32), hessian


def _ratio(unit: Array, squares: Array, hessians: Array) -> Array:
    return squares * unit * unit / np.maximum(hessians, 1e-300)
