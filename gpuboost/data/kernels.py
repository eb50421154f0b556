"""What finding cuts and binning need from a device."""

from types import ModuleType
from typing import Any, Protocol

import numpy as np

from gpuboost.data.lanes import LaneTables
from gpuboost.data.layouts import DenseBins, SparseBins
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.formulas import Apply
from gpuboost.runtime.scratch import Stored

# No number has these bits, so they mark a free slot in a table of values.
FREE_SLOT = -1


class Slot(Protocol):
    """Room on the device for one page's bins."""

    data: Array  # uint8

    def load(self, source: np.ndarray | Stored) -> None:
        """Start to fill it, once the kernels so far have run. Does not wait."""

    def await_load(self) -> None:
        """Kernels that are launched after this see the page. Raises if it was damaged."""

    def on_host(self, size: int) -> np.ndarray:
        """Its first bytes, until the slot is used again."""

    def kept_on_host(self, size: int) -> np.ndarray:
        """A lasting copy of them, from which it loads fast."""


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

    def row_array(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Like `xp.empty`, for what a job keeps for every row. The CPU may map it from a file."""

    def new_slot(self, size: int, reads_disk: bool) -> Slot: ...

    def bin_rows(self, values: Array, lanes: LaneTables, bins: DenseBins, first_row: int) -> None:
        """Write the bins of `values` into a page, from its row `first_row` on."""

    def bin_entries(
        self, features: Array, values: Array, lanes: LaneTables, bins: SparseBins, first: int
    ) -> None:
        """Write sparse entries into a page, from its entry `first` on. `features` is int32."""
