"""An NCCL link that does not wait for a rank that has returned."""

from gpuboost.collective import Transport
from gpuboost.collective.attendance import Attendance
from gpuboost.collective.nccl import NcclLink
from gpuboost.runtime.arrays import Array


class WatchedLink(NcclLink):
    """Counts its calls: NCCL cannot tell a peer that is late from one that will never come."""

    def __init__(self) -> None:
        super().__init__()
        self.attendance = Attendance()

    def begin_run(self) -> None:
        self.attendance = Attendance()

    def peer_returned(self, rank: int, calls: int) -> str | None:
        """Returns the reason to abort, if this rank already waits for that one."""
        self.attendance.peer_returned(rank, calls)
        return self._desertion()

    def reduce_in_place(self, array: Array, op: str, transport: Transport) -> None:
        self._count()
        super().reduce_in_place(array, op, transport)

    def broadcast(self, array: Array, root: int, transport: Transport) -> None:
        self._count()
        super().broadcast(array, root, transport)

    def _count(self) -> None:
        self.attendance.calls += 1
        if reason := self._desertion():
            self.abort(reason)

    def _desertion(self) -> str | None:
        if (deserter := self.attendance.deserter) is not None:
            return f"rank {deserter} returned while another waited in a GPU collective"
        return None
