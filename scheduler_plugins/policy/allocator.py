"""The policy's one entrance."""

from collections.abc import Callable

from scheduler_plugins.policy.cycle import deadlines, schedule
from scheduler_plugins.policy.events import (
    Decision,
    Ended,
    Event,
    Refuse,
    Requested,
    Revoke,
    Vacated,
    WorkerJoined,
    WorkerLeft,
)
from scheduler_plugins.policy.matching import candidates
from scheduler_plugins.policy.reasons import why_impossible
from scheduler_plugins.policy.state import Cluster, Pending, Request, Worker


class Allocator:
    def __init__(self, clock: Callable[[], float], load: Callable[[str], float] = lambda address: 0) -> None:
        """`load` says how busy a worker is with ordinary tasks; it only orders equally good workers."""
        self.cluster = Cluster()
        self._clock = clock
        self._load = load

    def handle(self, event: Event) -> list[Decision]:
        now = self._clock()
        return [*self._apply(event, now), *schedule(self.cluster, now, self._load)]

    def next_deadline(self) -> float | None:
        """When a `Tick` is next needed."""
        return min((when for p in self.cluster.pending.values() for when in deadlines(p)), default=None)

    def _apply(self, event: Event, now: float) -> list[Decision]:
        match event:
            case WorkerJoined(worker):
                self.cluster.workers[worker.address] = worker
            case WorkerLeft(address) if address in self.cluster.workers:
                return self._lose(self.cluster.workers.pop(address))
            case Requested(request):
                return self._admit(request, now)
            case Ended(id) if id in self.cluster.holdings:
                self.cluster.holdings[id].ended = True
            case Ended(id):
                self.cluster.pending.pop(id, None)
            case Vacated(id, address):
                self._free(id, address)
        return []

    def _admit(self, request: Request, now: float) -> list[Decision]:
        if not request.wait_for_workers and len(candidates(request, self.cluster)) < request.count:
            return [Refuse(request.id, why_impossible(request, self.cluster))]
        self.cluster.pending[request.id] = Pending(request, now)
        return []

    def _lose(self, worker: Worker) -> list[Decision]:
        holding = self.cluster.holdings.get(self.cluster.holder_of.get(worker.unit, ""))
        if holding is None or holding.ended or worker not in holding.ranks:
            return []
        holding.ended = True
        reason = f"worker {worker.address} (rank {holding.ranks.index(worker)}) left the cluster"
        return [Revoke(holding.request.id, reason)]

    def _free(self, id: str, address: str) -> None:
        holding = self.cluster.holdings.get(id)
        if holding is None or not holding.ended:
            return
        held = [worker for worker in holding.ranks if self.cluster.holder_of.get(worker.unit) == id]
        for worker in held:
            if worker.address == address:
                del self.cluster.holder_of[worker.unit]
        if all(worker.address == address for worker in held):
            del self.cluster.holdings[id]
