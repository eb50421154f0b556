"""The records of the kernels for vector leaves. `cuda/vector_splits.cu` declares the same layout."""

from typing import NamedTuple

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
