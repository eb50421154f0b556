"""What a communicator needs from the layer that carries host data between ranks."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np

from gpuboost.errors import GPUBoostError

T = TypeVar("T")

REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


class Aborted(GPUBoostError):
    """This rank was told to stop. The cause lies elsewhere: with another rank, or with the holder."""


class Transport(Protocol):
    """Blocking collectives over host memory. Every rank makes the same calls in the same order."""

    rank: int
    size: int

    def reduce_in_place(self, array: np.ndarray, op: str) -> None:
        """Replace a C-contiguous array by its reduction over all ranks, the same bits on each."""

    def allgather(self, item: T) -> list[T]: ...

    def broadcast(self, item: T, root: int) -> T: ...

    def exchange(self, items: Sequence[T]) -> list[T]: ...

    def abort(self, reason: str) -> None:
        """Make the current and every later call raise `Aborted`. Safe from any thread; never blocks."""


class SingleRank:
    """The transport of a gang of one."""

    rank = 0
    size = 1

    def reduce_in_place(self, array: np.ndarray, op: str) -> None:
        pass

    def allgather(self, item: T) -> list[T]:
        return [item]

    def broadcast(self, item: T, root: int) -> T:
        return item

    def exchange(self, items: Sequence[T]) -> list[T]:
        return list(items)

    def abort(self, reason: str) -> None:
        pass
