"""The interface of the layer that carries host data between ranks, and what its implementations share."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np

from gpuboost.errors import GPUBoostError

T = TypeVar("T")

REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
# Up to this many bytes received, one exchange of whole arrays beats two exchanges of slices.
SMALL_BYTES = 256 * 1024


class Aborted(GPUBoostError):
    """The error of a rank that was told to stop. The cause lies with another rank, or with the client."""


class Transport(Protocol):
    """Blocking collectives over host memory. Every rank makes the same calls in the same order."""

    rank: int
    size: int

    def reduce_in_place(self, array: np.ndarray, op: str) -> None:
        """Replace a C-contiguous array by its reduction over all ranks, the same bits on each."""

    def reduce_scatter(self, parts: np.ndarray, total: np.ndarray) -> None:
        """Set `total` to the sum of every rank's `parts[self.rank]`. Both are C-contiguous."""

    def allgather(self, item: T) -> list[T]: ...

    def broadcast(self, item: T, root: int) -> T: ...

    def exchange(self, items: Sequence[T]) -> list[T]: ...

    def abort(self, reason: str) -> None:
        """Make the current and every later call raise `Aborted`. Safe from any thread; never blocks."""


class SingleRank:
    """The transport of a run with one rank, for which every collective is trivial."""

    rank = 0
    size = 1

    def reduce_in_place(self, array: np.ndarray, op: str) -> None:
        pass

    def reduce_scatter(self, parts: np.ndarray, total: np.ndarray) -> None:
        total[...] = parts[0]

    def allgather(self, item: T) -> list[T]:
        return [item]

    def broadcast(self, item: T, root: int) -> T:
        return item

    def exchange(self, items: Sequence[T]) -> list[T]:
        return list(items)

    def abort(self, reason: str) -> None:
        pass


class CallCounter:
    """Counts a rank's collectives, to tell a peer that is late from one that has already returned."""

    def __init__(self) -> None:
        self.calls = 0  # The collectives begun so far.
        self._returned: tuple[int, int] | None = None  # The peer that made the fewest, and its count.

    def peer_returned(self, rank: int, calls: int) -> None:
        """Record that a peer's function returned after that many collectives."""
        self._returned = min(self._returned or (rank, calls), (rank, calls), key=lambda pair: pair[1])

    @property
    def exited_peer(self) -> int | None:
        """The rank of a peer that returned before this rank's latest collective, if any."""
        returned = self._returned
        return returned[0] if returned and self.calls > returned[1] else None
