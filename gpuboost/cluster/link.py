"""An NCCL link that does not wait for a rank that has returned."""

from gpuboost.collective import Transport
from gpuboost.collective.nccl import NcclLink
from gpuboost.runtime.arrays import Array


class WatchedLink(NcclLink):
    """Counts its calls: NCCL cannot tell a peer that is late from one that will never come."""

    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        self._returned: tuple[int, int] | None = None  # A rank that makes no more calls, and its count.

    def begin_run(self) -> None:
        self.calls, self._returned = 0, None

    def peer_returned(self, rank: int, calls: int) -> str | None:
        """Returns the reason to abort, if this rank already waits for that one."""
        self._returned = min(self._returned or (rank, calls), (rank, calls), key=lambda pair: pair[1])
        return self._desertion()

    def reduce_in_place(self, array: Array, op: str, transport: Transport) -> None:
        self._count()
        super().reduce_in_place(array, op, transport)

    def broadcast(self, array: Array, root: int, transport: Transport) -> None:
        self._count()
        super().broadcast(array, root, transport)

    def _count(self) -> None:
        self.calls += 1
        if reason := self._desertion():
            self.abort(reason)

    def _desertion(self) -> str | None:
        if self._returned and self.calls > self._returned[1]:
            return f"rank {self._returned[0]} returned while another waited in a GPU collective"
        return None
