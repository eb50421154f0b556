"""What finding cuts and binning need from a device."""

from types import ModuleType
from typing import Protocol

import numpy as np

from gpuboost.data.lanes import LaneTables
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.formulas import Apply

# No number has these bits, so they mark a free slot in a table of values.
FREE_SLOT = -1


class BinningDevice(Protocol):
    apply: Apply

    @property
    def xp(self) -> ModuleType:
        """NumPy or CuPy."""

    def upload(self, array: Array) -> Array:
        """The array where this device's kernels can read it; no copy if it is there already."""

    def wait(self) -> None:
        """Return once the kernels and collectives so far have run; raise if the gang was aborted."""

    def download(self, array: Array) -> np.ndarray:
        """`wait`, then return the array on the host."""

    def collect_distinct(self, values: Array, slots: Array, counts: Array, limit: int) -> None:
        """Add the bits of each feature's values, NaN aside, to its hash table.

        `slots` is int32 `[features, a power of two above limit]`. `counts` says how many each table holds;
        a feature is given up once that passes `limit`.
        """

    def new_bins(self, rows: int, lanes: int, for_histograms: bool) -> object:
        """Room for a page's bins, in the layout that this device likes."""

    def bin_rows(self, values: Array, lanes: LaneTables, bins: object, first_row: int) -> None:
        """Write the bins of `values` into a page, from its row `first_row` on."""
