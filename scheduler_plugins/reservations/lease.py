"""One request's life in the scheduler: its grant, its end, and the return of its workers."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from scheduler_plugins.background import spawn
from scheduler_plugins.policy import WHOLE_GPU, Ended, Interruption, Request, Vacated, Worker
from scheduler_plugins.progress import ProgressEstimator, Stall
from scheduler_plugins.protocol import Message, Op, message
from scheduler_plugins.reservations.isolation import TaskTeardown, Tenant
from scheduler_plugins.reservations.resizing import Resizer
from scheduler_plugins.reservations.runs import RunManager

if TYPE_CHECKING:
    from scheduler_plugins.controller import Controller

# Workers that clear within this time come free together, so the next job can have them all.
_TOGETHER_SECONDS = 0.25
# After a fault the surviving workers are kept this long, for a client that will renew.
KEPT_SECONDS = 2.0
# A worker whose running task holds the GIL cannot confirm an eviction; the grant goes ahead.
_EVICTION_SECONDS = 5.0


@dataclass(frozen=True)
class LeaseOwner:
    """The client that made a request, and how it uses the reservation."""

    client: str
    captures: bool  # Whether its client's ordinary tasks belong to the reservation.
    is_job: bool  # Whether the reservation is for one job of ours, which has no tasks to cancel.
    requeues_on_preemption: bool  # Whether it can resume, and so needs no grace period.
    # Whether the scheduler holds it for a submitted job, which has its own processes.
    is_submitted: bool = False


@dataclass
class Idleness:
    """A stretch of time in which nothing has run on a reservation."""

    since: float
    uses: int  # The runs and tasks before it. Those that begin and end between two checks show only here.
    warned_of: float | None = None  # The `idle-timeout` that its holder has been warned of.
    reclaimable_from: float = inf


class LeaseState:
    """The scheduler's record of one request, and of the reservation that it becomes.

    Its futures resolve in order: `answer`, perhaps `preemption_notice`, `ended` and `vacated`.
    """

    def __init__(self, request: Request, owner: LeaseOwner, controller: "Controller") -> None:
        loop = asyncio.get_running_loop()
        self.request, self.owner = request, owner
        self.id = request.id
        self.ranks: tuple[Worker, ...] = ()
        self.answer: asyncio.Future[Message] = loop.create_future()
        self.preemption_notice: asyncio.Future[str] = loop.create_future()
        self.ended: asyncio.Future[str] = loop.create_future()  # With the reason.
        self.vacated: asyncio.Future[None] = loop.create_future()
        self.interruption: Interruption | None = None  # While it is set, the client may renew.
        self.renewal_refusal: asyncio.Future[str] = loop.create_future()  # Why it no longer may.
        self.is_blameless = False  # It was interrupted by a restart on request, or by its client's silence.
        self.closing_workers: set[str] = set()  # Those of its workers that are shutting down in good order.
        self.obstructed: set[str] = set()  # The workers on its GPUs that still run others' tasks.
        self.progress = ProgressEstimator()
        self.stall: Stall | None = None
        self.on_stall: Callable[[Stall | None], None] | None = None
        self.on_amended: Callable[[Message], None] = lambda changes: None
        self.idleness: Idleness | None = None
        self.runs = RunManager(self, controller)
        self.resizer = Resizer(self, controller)
        self._controller = controller
        self._teardown: TaskTeardown | None = None
        # By worker, a task that ends when the reservation's code has left it.
        self._clearing: dict[str, asyncio.Task[None]] | None = None
        self._keeping: asyncio.TimerHandle | None = None  # Set while the workers are kept for a renewal.
        self._unreported: set[str] = set()  # The workers that the policy does not yet know to be vacated.
        self._leaving: set[str] = set()  # Those that a resize has taken away, until they are vacated.

    @property
    def would_be_lost(self) -> bool:
        """Whether losing a worker now would end it for good."""
        return not (self.ended.done() or self.owner.requeues_on_preemption or self.runs.resumes)

    @property
    def is_dormant(self) -> bool:
        """Whether it holds nothing, and remains only for a client that may yet wake and renew it."""
        return self.vacated.done() and not self.owner.is_submitted

    @property
    def was_planned(self) -> bool:
        """Whether its job cannot have caused its interruption, as it can a worker's death."""
        return self.is_blameless or bool(self.closing_workers)

    def grant(self, ranks: tuple[Worker, ...]) -> None:
        """Start the reservation on these workers, and answer the client."""
        self.ranks = ranks
        workers = tuple(worker.address for worker in ranks)
        self.runs.set_workers(workers)
        self._unreported = set(workers)
        self._controller.isolation.tenants[self.id] = Tenant(self.owner.client, workers, self.owner.captures)
        self._controller.unreserved.watch(self, ranks)
        self.answer.set_result(self.describe_grant(Op.GRANTED))

    def move_to(self, ranks: tuple[Worker, ...]) -> None:
        """Go on with these workers, and clear the others."""
        controller, earlier, self.ranks = self._controller, self.ranks, ranks
        workers = tuple(worker.address for worker in ranks)
        leaving = [worker for worker in earlier if worker not in ranks]
        self.runs.set_workers(workers)
        self._unreported = set(workers)
        controller.isolation.resize(self.id, workers)
        controller.unreserved.stop_watching(self, leaving)
        controller.unreserved.watch(self, [worker for worker in ranks if worker not in earlier])
        if addresses := {worker.address for worker in leaving}:
            self._leaving |= addresses
            self.closing_workers -= addresses
            clearing = {address: self.runs.clear_former(address) for address in addresses}
            spawn(_as_they_clear(clearing.values(), partial(self._report_leaving, clearing)))

    async def wait_for_evictions(self, max_seconds: float = _EVICTION_SECONDS) -> None:
        """Wait a while for the granted workers to drop the others' tasks that they have not started."""
        if evictions := self._controller.isolation.evictions(self.id, [each.address for each in self.ranks]):
            await asyncio.wait(evictions, timeout=min(_EVICTION_SECONDS, max_seconds))

    def set_stall(self, stall: Stall | None) -> None:
        if self.on_stall and stall != self.stall:
            self.stall = stall
            self.on_stall(stall)

    def notify_preemption(self, reason: str) -> None:
        """Warn the job of its preemption. One that requeues itself is ended at once."""
        if self.owner.requeues_on_preemption:
            self.end(reason, "preemption")
        else:
            self.preemption_notice.set_result(reason)
            self.runs.notify_preemption()

    def end(self, reason: str, interruption: Interruption | None = None, *, released: bool = False) -> None:
        """End the lease.

        Its unfinished tasks are cancelled, unless it is `released` or renewed after a fault.
        """
        if self.ended.done():
            return
        if interruption and self.preemption_notice.done():
            interruption = "preemption"  # A fault must not win back workers that another request has claimed.
        self.interruption = interruption
        self.ended.set_result(reason)
        self.runs.stop(reason)
        with self._controller.batch():
            self._controller.dispatch(Ended(self.id))
            for worker in self.ranks:
                self._controller.registry.retire_if_overdue(worker.address)
            if interruption == "fault":
                self._keeping = asyncio.get_running_loop().call_later(KEPT_SECONDS, self.release_workers)
            else:
                self._clear(cancels=not released)

    def force(self, reason: str, interruption: Interruption | None = None) -> None:
        """End the lease; or, if it has ended, cancel the tasks that its workers are still waiting for."""
        if not self.ended.done():
            self.end(reason, interruption)
        elif self._teardown:
            self._teardown.force(reason, seceded=False)
        if not interruption:
            self.forbid_renewal(reason)
            self._controller.record_final_ending(self.id, reason)

    def forbid_renewal(self, reason: str) -> None:
        self.interruption = None
        if not self.renewal_refusal.done():
            self.renewal_refusal.set_result(reason)
        self.forget_once_vacated()

    def forget_once_vacated(self) -> None:
        self.vacated.add_done_callback(lambda _: self._forget())

    def keep_workers(self) -> None:
        """If the workers are being kept after a fault, keep them until `release_workers`."""
        if self._keeping:
            self._keeping.cancel()

    async def clear_for_successor(self) -> None:
        """Wait a limited time for the kept workers to be clear. Call `release_workers` afterwards."""
        if not self._keeping:
            return
        self.keep_workers()
        clearing = self._clear(cancels=False)
        if kept := [
            address for address in clearing if not self._controller.registry.is_marked_for_restart(address)
        ]:
            if self.request.extra:  # A range would go on for good without those that are slow to stop.
                await self.runs.ranks_left(kept)
            await asyncio.wait([clearing[address] for address in kept], timeout=KEPT_SECONDS)

    def release_workers(self) -> None:
        """Stop keeping the workers for a renewal."""
        if keeping := self._keeping:
            keeping.cancel()
            self._keeping = None
            self._clear(cancels=True)
            self._report()

    def _forget(self) -> None:
        if self._controller.leases.get(self.id) is self:  # A repeated request may have taken the id since.
            del self._controller.leases[self.id]

    def describe_grant(self, op: Op) -> Message:
        """Return the message that tells the client of its present workers."""
        gpus = all(worker.gpu for worker in self.ranks)
        fell_back = not gpus and self.request.selector.kind == "default"
        everyone = self._controller.cluster.inventory.workers.values()
        return message(
            op,
            id=self.id,
            generation=self.resizer.generation,
            workers=[worker.address for worker in self.ranks],
            hosts=[worker.host for worker in self.ranks],
            least=self.request.count,
            most=self.request.count + self.request.extra,
            elastic=self.request.elastic,
            gpus=gpus,
            gpu_memory=[worker.gpu.memory if worker.gpu else None for worker in self.ranks],
            gpu_fraction=self.request.fraction / WHOLE_GPU,
            unlabelled_gpu=fell_back and any(worker.host_has_gpu for worker in everyone),
            left_out=self._controller.registry.warning(),
        )

    def _clear(self, *, cancels: bool) -> Mapping[str, asyncio.Task[None]]:
        if self._clearing is None:
            loss = self.ended.result() if cancels and not self.owner.is_job else None
            self._teardown = self._controller.isolation.dismiss(self.id, loss)
            self._clearing = self.runs.clear(self._teardown)
            if self._clearing:
                spawn(_as_they_clear(self._clearing.values(), self._report))
            else:
                self._report()
        return self._clearing

    def _report_leaving(self, clearing: dict[str, asyncio.Task[None]]) -> None:
        """Tell the policy which of these former workers have been vacated, and drop them from `clearing`."""
        if clear := {address for address, task in clearing.items() if task.done()}:
            for address in clear:
                del clearing[address]
            self._leaving -= clear
            self._controller.dispatch(Vacated(self.id, clear))
            self._report()

    def _report(self) -> None:
        """Tell the policy which workers have been vacated since the last call."""
        if self._keeping or self._clearing is None:
            return
        busy = {address for address, clearing in self._clearing.items() if not clearing.done()}
        if clear := self._unreported - busy:
            self._unreported -= clear
            self._controller.dispatch(Vacated(self.id, clear))
        if not (busy or self._leaving or self.vacated.done()):
            self.vacated.set_result(None)


async def _as_they_clear(tasks: Iterable[asyncio.Task[None]], report: Callable[[], None]) -> None:
    _, clearing = await asyncio.wait(set(tasks), timeout=_TOGETHER_SECONDS)
    report()
    while clearing:
        _, clearing = await asyncio.wait(clearing, return_when=asyncio.FIRST_COMPLETED)
        report()
