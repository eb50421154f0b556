"""The kernels that the training loop is written against. `cpu/` and `cuda/` give the same bits."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from gpuboost.data.kernels import BinningDevice
from gpuboost.data.lanes import LaneTables
from gpuboost.engine.structures import Level, Search, SplitParams, Tree, TreeShape
from gpuboost.runtime.arrays import Array


class Device(BinningDevice, Protocol):
    name: str
    # Rounds are handed to the device in batches of about this many histogram additions, so that it
    # seldom waits for the host.
    batch_cells: int

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """A record type may come as bytes along one more axis; `as_records` undoes that on the host.

        Raises `MemoryError` if there is no room.
        """

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """A callable that repeats `step`, which must do the same calls on the same arrays every time."""

    def add_exactly(self, values: Array, limbs: Array, absolute: bool = False) -> None:
        """Add float32 `[batch, rows, 1 or 2]` over its rows into int64 `[batch, 1 or 2, LIMBS]`."""

    def choose_units(self, magnitudes: Array, total_rows: int, units: Array) -> None:
        """From exact sums of absolute values, choose a power of two for each; NaN if a sum overflowed."""

    def new_routes(self, rows: int, shape: TreeShape) -> Any:
        """Room to track which node each of a page's rows is in."""

    def narrow(self, tree: Tree, level: Level) -> Level:
        """The level with the pairs that it really has, if the device can tell without waiting."""

    def build_histograms(
        self,
        bins: Any,
        gradients: Array,
        routes: Any,
        tree: Tree,
        level: Level,
        lanes: LaneTables,
        search: Search,
    ) -> None:
        """Add a page's float32 `[rows, 2]` gradient pairs to the level's built histograms.

        Hessians round up, so that a row with any weight always counts.
        """

    def find_splits(
        self, tree: Tree, level: Level, lanes: LaneTables, search: Search, params: SplitParams
    ) -> None:
        """Subtract the siblings' histograms, and rank each lane's best split of each node."""

    def apply_splits(
        self, tree: Tree, level: Level, lanes: LaneTables, search: Search, params: SplitParams
    ) -> None:
        """Give each node its best split, and create the next level."""

    def route_rows(self, bins: Any, routes: Any, tree: Tree, level: Level) -> None:
        """Move a page's rows down from `level`, and list those of the nodes to be built."""

    def add_leaves(self, bins: Any, routes: Any | None, tree: Tree, margins: Array) -> None:
        """Add each row's leaf value to its margin. Without `routes`, rows start at the root."""


def as_records(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return array if array.dtype == dtype else array.view(dtype)[..., 0]
