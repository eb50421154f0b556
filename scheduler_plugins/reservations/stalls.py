"""Finding out what a reservation waits for when it makes no progress."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass

from distributed.scheduler import TaskState, WorkerState

from scheduler_plugins import protocol
from scheduler_plugins.background import spawn
from scheduler_plugins.controller import Controller
from scheduler_plugins.progress import Stall
from scheduler_plugins.reservations.lease import LeaseState
from scheduler_plugins.validation import printable
from scheduler_plugins.workers.liveness import LivenessMonitor

CHECK_SECONDS = 1.0
# A job is stalled once it has stood still this long, even if nothing is known to be in its way.
_NO_PROGRESS_SECONDS = 10.0
_ANSWER_SECONDS = 2.0
_MAX_TASKS = 1_000  # Of a graph, so that a look at it takes the scheduler about a millisecond.
_FOR_MEMORY = "which Dask has paused for lack of memory"
_SILENT = "which does not answer: it is frozen, out of reach, or holds its GIL"


@dataclass
class _LastProgress:
    """When a reservation last made progress."""

    mark: object  # Changes whenever the job gets anywhere.
    since: float
    ranks: Stall | None = None  # What they last said of themselves.
    is_asking: bool = False


class StallDetector:
    """Periodically diagnoses the reservations that make no progress, for their clients and for `status`."""

    def __init__(self, controller: Controller, liveness: LivenessMonitor) -> None:
        self._controller, self._liveness = controller, liveness
        self._last_progress: dict[str, _LastProgress] = {}

    async def check(self) -> None:
        controller = self._controller
        running = [id for id, allocation in controller.cluster.allocations.items() if not allocation.ended]
        self._last_progress = {id: self._last_progress[id] for id in running if id in self._last_progress}
        if self._liveness.has_lately_stalled():
            return
        for lease in filter(None, map(controller.leases.get, running)):
            lease.set_stall(self._diagnose(lease))

    def _diagnose(self, lease: LeaseState) -> Stall | None:
        now, progress = self._controller.now(), lease.progress.latest
        tasks = self._controller.isolation.awaited_by(lease.id, _MAX_TASKS)
        mark = frozenset(task.key for task in tasks), progress and (progress["phase"], progress["done"])
        last = self._last_progress.get(lease.id)
        if last is None or last.mark != mark:
            self._last_progress[lease.id] = _LastProgress(mark, now)
            return None
        if obstacle := self._obstacle(lease, tasks):
            return Stall(printable(f"it waits for {obstacle}"), is_blocked=True)
        if progress is None or now < last.since + _NO_PROGRESS_SECONDS:
            return None
        if self._liveness.silence_of(lease.owner.client) > _NO_PROGRESS_SECONDS:
            return Stall("its client does not answer: it is frozen, or holds its GIL", is_blocked=True)
        for task in tasks:
            if task.processing_on:
                return Stall(printable(f"it waits for {_name(task)}, on worker {task.processing_on.address}"))
        if not last.is_asking:
            last.is_asking = True
            spawn(self._ask_ranks(lease, last))
        return last.ranks

    def _obstacle(self, lease: LeaseState, tasks: Collection[TaskState]) -> str | None:
        for worker in lease.ranks:
            if self._controller.is_silent(worker.address):
                return f"worker {worker.address}, {_SILENT}"
        return next(filter(None, (self._obstacle_to(task, lease) for task in tasks)), None)

    def _obstacle_to(self, task: TaskState, lease: LeaseState) -> str | None:
        controller, worker = self._controller, task.processing_on
        if task.state == "no-worker":
            needs = task.resource_restrictions or task.worker_restrictions or task.host_restrictions
            return f"a worker that may run {_name(task)}" + (f", which needs {needs!r:.100}" if needs else "")
        if worker is None:
            return None
        if controller.is_silent(worker.address):
            return f"worker {worker.address}, {_SILENT}"
        if task in worker.executing:
            return None
        if controller.isolation.cordon.is_paused(worker.address):
            return f"worker {worker.address}, {_FOR_MEMORY}"
        is_own_turn = any(controller.isolation.reservations_of(started.key) for started in worker.executing)
        if not is_own_turn and (worker.address in lease.obstructed or _lacks_resources(task, worker)):
            running = controller.unreserved.describe([worker.address]) or "another's task"
            return f"worker {worker.address}, which is still running {running}"
        for replicas in (source.who_has or () for source in task.dependencies):
            if replicas and all(controller.is_silent(replica.address) for replica in replicas):
                return f"data from worker {next(iter(replicas)).address}, {_SILENT}"
        return None

    async def _ask_ranks(self, lease: LeaseState, last: _LastProgress) -> None:
        """Ask the ranks where they are, and name one that is not itself waiting for the others."""
        rpc, ranks = self._controller.scheduler.rpc, lease.ranks
        questions = [getattr(rpc(rank.address), protocol.WHERE)(reservation=lease.id) for rank in ranks]
        answers = await asyncio.gather(
            *(asyncio.wait_for(question, _ANSWER_SECONDS) for question in questions), return_exceptions=True
        )
        places = {rank: answer for rank, answer in enumerate(answers) if isinstance(answer, dict)}
        if places:
            rank = min(places, key=lambda rank: places[rank]["waits_for_peers"])
            where = f"on worker {ranks[rank].address}, which is in {places[rank]['place']:.200}"
            last.ranks = Stall(printable(f"it waits for rank {rank}, {where}"))
        elif not any(answers):
            last.ranks = Stall("it waits for its client, as no rank is running")
        await asyncio.sleep(_NO_PROGRESS_SECONDS / 2)
        last.is_asking = False


def _lacks_resources(task: TaskState, worker: WorkerState) -> bool:
    """Whether tasks that have seceded, and so take no thread, hold a Dask resource that this one needs."""
    held = [other.resource_restrictions or {} for other in worker.long_running]
    return any(
        amount + sum(each.get(name, 0) for each in held) > worker.resources.get(name, 0)
        for name, amount in (task.resource_restrictions or {}).items()
    )


def _name(task: TaskState) -> str:
    return f"task {task.key!r:.100}"
