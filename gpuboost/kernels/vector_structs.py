"""The records of the kernels for vector leaves. `cuda/vector_splits.cu` declares the same layout."""

from typing import NamedTuple

from gpuboost.kernels.structs import SplitBuffers
from gpuboost.runtime.arrays import Array


class SketchHistograms(NamedTuple):
    """A level's histograms for each output of a gradient sketch. All outputs have them in the same places.

    Only the first output's hessian sums hold a count of rows.
    """

    sums: Array  # int64 [outputs, capacity, 2]
    outputs: int
    capacity: int
    first: int  # Where the level's slots start.
    first_parent: int  # And those of the level above.
    units: Array  # float64 [outputs, 2]

    def by_output(self, first: SplitBuffers) -> list[SplitBuffers]:
        """Return each output's buffers, given those of the first."""
        shape, end = first.histograms.shape, self.first + first.histograms.size // 2
        return [
            first._replace(histograms=sums[self.first : end].reshape(shape), units=units)
            for sums, units in zip(self.sums, self.units, strict=True)
        ]
