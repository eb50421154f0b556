"""The gradient sketch: a few outputs that stand in for all of a vector leaf's while splits are searched.

Each tree deals the outputs at random among the sketch's, and adds them up with random signs. The square of
such a sum is on average the sum of the squares, so gains keep their order, while the histograms cost as much
as those of a few trees. That is the idea of SketchBoost (Iosipoi and Vakhrushev, 2022), with a count sketch.
"""

from collections.abc import Sequence

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.binning.pages import BinnedMatrix
from gpuboost.engine.boosting.quantize import GradientQuantizer
from gpuboost.engine.folds import RowSubset
from gpuboost.engine.random import hashed
from gpuboost.engine.tree.gradient_noise import GradientNoise
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.structs import RandomStream
from gpuboost.runtime.arrays import Array


class GradientSketch:
    """The sketch of one rank's rows. With room for all outputs it is a copy, and the search is exact."""

    def __init__(
        self,
        size: int,
        data: BinnedMatrix,
        subset: RowSubset | None,
        is_wide: bool,
        backend: Backend,
        comm: Communicator,
    ) -> None:
        self.size, self._backend = size, backend
        self.units, self.noise = backend.zeros((size, 2), np.float64), backend.zeros((size,), np.float64)
        self.pages = [backend.row_array((size, page.rows, 2), np.float32) for page in data.pages]
        for pairs in self.pages:  # Rows outside the subset are never written.
            pairs.fill(0)
        self._targets: list[tuple[Array | None, Array]] = [(None, pairs) for pairs in self.pages]
        if subset:
            self._targets = list(zip(subset.rows, (self.pages[at] for at in subset.sources), strict=True))
        rows = (subset.data if subset else data).total_rows
        self._quantizer = GradientQuantizer(size, rows, backend, comm, is_wide)

    def compute(self, gradients: Sequence[Array], units: Array, random: RandomStream) -> None:
        """Fill `pages` and `units` from the learned pages' float32 `[outputs, rows, 2]`."""
        outputs = len(units)
        members = self._backend.upload(self._deal(outputs, random))
        for pairs, (chosen, sketch) in zip(gradients, self._targets, strict=True):
            self._backend.sketch_gradients(pairs, members, chosen, sketch)
        if outputs > self.size:
            self._quantizer.choose(self.pages)
        self.units[:] = self._quantizer.units if outputs > self.size else units

    def measure_noise(self, meter: GradientNoise) -> None:
        """Fill `noise` for each of the sketch's outputs."""
        for output, units in enumerate(self.units):
            meter.measure([pairs[output] for pairs in self.pages], units)
            self.noise[output : output + 1] = meter.value

    def _deal(self, outputs: int, random: RandomStream) -> np.ndarray:
        """Return the `members` that `Backend.sketch_gradients` takes."""
        if outputs == self.size:
            return 2 * np.arange(outputs, dtype=np.int32)
        key = hashed(int(self._backend.download(random.key)[0]), random.salt)
        # Unlike a Generator's methods, the raw bits are the same in every NumPy.
        bits = np.asarray(np.random.PCG64(key % 2**64).random_raw(outputs))
        return (2 * np.argsort(bits, kind="stable") + (bits & 1).astype(np.int64)).astype(np.int32)
