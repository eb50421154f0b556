"""The link between Dask and the policy, which passes events in and executes the decisions."""

import asyncio
import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from distributed import Scheduler
from distributed.metrics import time

from scheduler_plugins import policy
from scheduler_plugins.background import spawn
from scheduler_plugins.config_reload import ConfigWatcher
from scheduler_plugins.dask_internals import IdleGuard, is_own_retirement, wrap_handler
from scheduler_plugins.protocol import Op, job_of, message
from scheduler_plugins.reservations.isolation import Isolation
from scheduler_plugins.reservations.lease import LeaseState
from scheduler_plugins.reservations.unreserved import UnreservedTasks
from scheduler_plugins.workers.registration import GPU_RESOURCE
from scheduler_plugins.workers.registry import WorkerRegistry

logger = logging.getLogger(__name__)

_MAX_FINAL_ENDINGS = 10_000


@dataclass(frozen=True)
class Caller:
    """The user behind a request or a command."""

    name: str
    # Without a certificate a name is only a claim, and to refuse it would protect nothing.
    is_certified: bool
    is_operator: bool


class Controller:
    """Owns the allocator and the scheduler-side state that its decisions act on.

    Everything else in the plugin reaches the policy through `dispatch`, and reads its state from `cluster`.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._loop = asyncio.get_running_loop()
        self.now = self._loop.time
        self.scheduler = scheduler
        self.isolation = Isolation(scheduler)
        self.idle_guard = IdleGuard(scheduler)
        self.unreserved = UnreservedTasks(self)
        self._allocator = policy.Allocator(
            self.now, self.isolation.cordon.load, busy_seconds=self._busy_seconds
        )
        self.cluster = self._allocator.cluster
        self.config = ConfigWatcher(lambda config: self.dispatch(policy.Configured(config.policy)))
        self.registry = WorkerRegistry(
            scheduler, self.config, self.dispatch, self.replace_worker, self.isolation.cordon.status_of
        )
        self.isolation.cordon.on_status = self._on_status
        wrap_handler(scheduler.handlers, "retire_workers", self._retire)
        self.leases: dict[str, LeaseState] = {}
        self.job_leases: dict[str, LeaseState] = {}  # Of the submitted jobs that run, by their tokens.
        # Why the latest jobs were ended for good, by job id. A client that was cut off has yet to hear it.
        self.final_endings: dict[str, str] = {}
        self.on_decided: Callable[[list[policy.Event | policy.Decision]], None] = lambda entries: None
        self._events: list[policy.Event] | None = None  # While some are being gathered or handled.
        self._timer: asyncio.TimerHandle | None = None
        self._explainer, self._explained_at = policy.Explainer(self.cluster, -math.inf), -math.inf

    @property
    def is_in_use(self) -> bool:
        """Whether anything holds workers or waits for them."""
        return not all(lease.is_dormant for lease in self.leases.values())

    def dispatch(self, *events: policy.Event) -> None:
        """Pass events to the policy, and execute its decisions. Inside `batch`, this is deferred."""
        with self.batch():
            assert self._events is not None
            self._events += events

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Pass the events that are dispatched in this block to the policy together, at its end."""
        if self._events is not None:
            yield
            return
        self._events = []
        try:
            yield
            while events := self._events:
                self._events = []
                decisions = self._allocator.handle(*events)
                self._publish([*events, *decisions])
                for decision in decisions:
                    self._execute(decision)
        finally:
            self._events = None
        self.isolation.move(self.cluster.inventory.take_cordon_changes())
        self._cordon_unregistered()
        if self.is_in_use:
            self.idle_guard.set_active(True)
        self._set_timer()

    def explainer(self, since: float) -> policy.Explainer:
        """Return an explainer whose view of the cluster is no older than `since`."""
        if self._explained_at < since:
            self._explainer = policy.Explainer(self.cluster, self.now())
            # Make the forecast now, and count its age from its end. Otherwise a slow one would be out of date
            # at once, and each caller would repeat it.
            _ = self._explainer.positions
            self._explained_at = self.now()
        return self._explainer

    def identify(self, certified: str | None, claimed: str, token: str | None) -> Caller:
        """Settle who is calling. A job's processes have their host's certificate, and count as its user."""
        job = self.job_leases.get(token or "")
        name = job.request.user if job else certified or claimed
        is_certified = certified is not None
        return Caller(name, is_certified, not is_certified or name in self.config.config.operators)

    def refusal_of(self, request: policy.Request) -> str | None:
        """Say why the request would be refused if it were made now."""
        refusal = self._allocator.refusal_of(request)
        return refusal and refusal + self.registry.refusal_suffix()

    def attached_leases(self, client: str | None = None) -> list[LeaseState]:
        """Return the leases that depend on this client, or on any. Those of submitted jobs depend on none."""
        return [
            lease
            for lease in self.leases.values()
            if not lease.owner.is_submitted and client in (None, lease.owner.client)
        ]

    def end(
        self, leases: Iterable[LeaseState], reason: str, interruption: policy.Interruption | None = None
    ) -> None:
        """End these leases. Their clients may renew them only after an `interruption`."""
        with self.batch():
            for lease in list(leases):
                lease.end(reason, interruption)
                if not interruption:
                    lease.forbid_renewal(reason)

    def interrupt(self, leases: Iterable[LeaseState], reason: str) -> None:
        """End these leases for a reason that is no fault of their jobs. Their clients may renew them."""
        with self.batch():
            for lease in list(leases):
                if not lease.ended.done():
                    lease.is_blameless = True
                    lease.end(reason, "fault")

    def record_final_ending(self, id: str, reason: str) -> None:
        self.final_endings[job_of(id)] = reason
        if len(self.final_endings) > _MAX_FINAL_ENDINGS:
            del self.final_endings[next(iter(self.final_endings))]

    def leases_on(self, address: str) -> list[LeaseState]:
        """Return the leases that have a rank on this worker."""
        inventory = self.cluster.inventory
        worker = inventory.workers.get(address)
        allocations = inventory.occupants_of(worker.unit) if worker else ()
        return [self.leases[each.request.id] for each in allocations if worker in each.ranks]

    def leases_occupying(self, address: str) -> list[LeaseState]:
        """Return the leases that hold this worker's unit, or have yet to vacate it."""
        inventory = self.cluster.inventory
        worker = inventory.workers.get(address)
        return (
            [self.leases[each.request.id] for each in inventory.occupants_of(worker.unit)] if worker else []
        )

    def is_silent(self, address: str) -> bool:
        """Whether the worker has missed its heartbeats for as long as a frozen one may."""
        state = self.scheduler.workers.get(address)
        return state is not None and time() - state.last_seen > self.config.config.worker_timeout

    def replace_worker(self, address: str, cause: str) -> None:
        """Restart a worker, or close it if it has no nanny. Its reservations may be renewed."""
        if self.registry.mark_for_restart(address, f"it is being restarted, as {cause}"):
            reason = f"worker {address} was restarted, as {cause}"
            logger.warning("Restarting worker %s, as %s", address, cause)
            self.end(self.leases_on(address), reason, "fault")
            spawn(self._restart(address))

    def close(self) -> None:
        self.registry.close()
        self.end(self.attached_leases(), "the scheduler is closing")

    def _busy_seconds(self, address: str, request: policy.Request) -> float:
        return math.inf if self.is_silent(address) else self.unreserved.busy_seconds(address, request)

    def _on_status(self, address: str, asked_by_itself: bool) -> None:
        self.registry.follow_status(address, asked_by_itself)
        member = self.registry.members.get(address)
        for lease in self.leases_on(address):
            lease.closing_workers.discard(address)
            if member and member.is_closing:
                lease.closing_workers.add(address)

    async def _retire(
        self, dask_handler: Callable, workers: Collection[str] | None = None, **options: Any
    ) -> Any:
        if is_own_retirement(options.get("stimulus_id")):
            for address in workers or ():
                await self._postpone_restart(address)
        return await dask_handler(workers=workers, **options)

    async def _postpone_restart(self, address: str) -> None:
        """Delay a worker's `--lifetime-restart` for as long as it would end a reservation for good.

        A lifetime without a restart is usually a batch job's time limit, which nothing here can extend.
        """
        if (member := self.registry.members.get(address)) and member.restarts_itself:
            member.is_overdue = True
            while endings := [lease.ended for lease in self.leases_on(address) if lease.would_be_lost]:
                await asyncio.wait(endings)

    def _cordon_unregistered(self) -> None:
        """Cordon workers that the policy does not know, as they may prove to be drained or to have a GPU."""
        requires = self.cluster.settings.require_reservation
        states = self.scheduler.workers
        unusable = self.registry.unusable
        closed = {
            at for at in unusable if requires and at in states and states[at].resources.get(GPU_RESOURCE)
        }
        if requires or self.cluster.inventory.drains:
            closed.update(self.registry.registering)
        self.isolation.cordon_unregistered(closed)
        unknown = {*unusable, *self.registry.registering}
        if opened := (unknown - closed) & self.isolation.cordoned.keys():
            self.isolation.move(dict.fromkeys(opened))

    def _publish(self, entries: list[policy.Event | policy.Decision]) -> None:
        try:
            self.on_decided(entries)
        except Exception:
            logger.exception("gpuboost could not record an event, and goes on")

    def _execute(self, decision: policy.Decision) -> None:
        lease = self.leases[decision.id]
        match decision:
            case policy.Allocate(ranks=ranks):
                lease.grant(ranks)
            case policy.Refuse(reason=reason):
                lease.answer.set_result(message(Op.REFUSED, reason=reason + self.registry.refusal_suffix()))
            case policy.Expire(reason=reason):
                lease.answer.set_result(message(Op.EXPIRED, reason=reason))
            case policy.Preempt(reason=reason):
                lease.notify_preemption(reason)
            case policy.Revoke(reason=reason, interruption=interruption):
                lease.force(reason, interruption)
            case policy.ResizeNotice():
                lease.resizer.notify(decision)
            case policy.Resize():
                lease.resizer.resize(decision)

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        when = self._allocator.next_deadline()
        self._timer = None if when is None else self._loop.call_at(when, self.dispatch, policy.Tick())

    async def _restart(self, address: str) -> None:
        stimulus_id = f"gpuboost-restart-{address}"
        try:
            await self.scheduler.restart_workers(
                [address], wait_for_workers=False, on_error="return", stimulus_id=stimulus_id
            )
        except Exception:
            logger.exception("Could not restart worker %s", address)
        await self.scheduler.remove_worker(address, stimulus_id=stimulus_id)
