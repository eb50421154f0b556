"""Where Dask meets the policy: it passes events in, and carries the decisions out."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from distributed import Scheduler

from scheduler_plugins import policy
from scheduler_plugins.chores import spawn
from scheduler_plugins.config_watch import ConfigWatch
from scheduler_plugins.fence import Fence
from scheduler_plugins.lease import Lease
from scheduler_plugins.protocol import Op, message
from scheduler_plugins.roster import Roster

logger = logging.getLogger(__name__)


class Desk:
    def __init__(self, scheduler: Scheduler) -> None:
        self._loop = asyncio.get_running_loop()
        self.now = self._loop.time
        self.scheduler = scheduler
        self.fence = Fence(scheduler)
        self._allocator = policy.Allocator(self.now, self.fence.gate.load)
        self.cluster = self._allocator.cluster
        self.config = ConfigWatch(lambda config: self.tell(policy.Configured(config.policy)))
        self.roster = Roster(scheduler, self.config, self.tell, self.replace_worker)
        self.fence.gate.on_status = lambda at: self.roster.set_closing(at, self.fence.gate.is_closing(at))
        self.leases: dict[str, Lease] = {}
        self.on_decided: Callable[[list[policy.Event | policy.Decision]], None] = lambda happenings: None
        self._events: list[policy.Event] | None = None  # While some are being gathered or handled.
        self._alarm: asyncio.TimerHandle | None = None
        self._explainer = policy.Explainer(self.cluster, -1)

    def tell(self, *events: policy.Event) -> None:
        with self.together():
            assert self._events is not None
            self._events += events

    @contextmanager
    def together(self) -> Iterator[None]:
        """The policy hears what is told in this block at its end, all at once."""
        if self._events is not None:
            yield
            return
        self._events = []
        try:
            yield
            while events := self._events:
                self._events = []
                decisions = self._allocator.handle(*events)
                self._make_known([*events, *decisions])
                for decision in decisions:
                    self._carry_out(decision)
        finally:
            self._events = None
        self.fence.move(self.cluster.inventory.take_fence_changes())
        self._set_alarm()

    def explainer(self, since: float) -> policy.Explainer:
        """One that has looked at the cluster since then."""
        if self._explainer.now < since:
            self._explainer = policy.Explainer(self.cluster, self.now())
        return self._explainer

    def end(self, leases: Iterable[Lease], reason: str, setback: policy.Setback | None = None) -> None:
        with self.together():
            for lease in list(leases):
                lease.end(reason, setback)
                if not setback:
                    lease.forbid_renewal(reason)

    def leases_on(self, address: str) -> list[Lease]:
        inventory = self.cluster.inventory
        worker = inventory.workers.get(address)
        holders = inventory.holders.get(worker.unit, ()) if worker else ()
        return [self.leases[holding.request.id] for holding in holders if worker in holding.ranks]

    def replace_worker(self, address: str, cause: str) -> None:
        """Restart a worker, or close it if it has no nanny. Its holders may ask for another."""
        if self.roster.condemn(address, f"it is being restarted, as {cause}"):
            reason = f"worker {address} was restarted, as {cause}"
            logger.warning("Restarting worker %s, as %s", address, cause)
            self.end(self.leases_on(address), reason, "fault")
            spawn(self._restart(address))

    def close(self) -> None:
        self.roster.close()
        self.end(self.leases.values(), "the scheduler is closing")

    def _make_known(self, happenings: list[policy.Event | policy.Decision]) -> None:
        try:
            self.on_decided(happenings)
        except Exception:
            logger.exception("gpuboost could not record an event, and goes on")

    def _carry_out(self, decision: policy.Decision) -> None:
        lease = self.leases[decision.id]
        match decision:
            case policy.Grant(ranks=ranks):
                lease.grant(ranks)
            case policy.Refuse(reason=reason):
                lease.answer.set_result(message(Op.REFUSED, reason=reason + self.roster.remark()))
            case policy.Expire(reason=reason):
                lease.answer.set_result(message(Op.EXPIRED, reason=reason))
            case policy.Notice(reason=reason):
                lease.give_notice(reason)
            case policy.Revoke(reason=reason, setback=setback):
                lease.force(reason, setback)

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        when = self._allocator.next_deadline()
        self._alarm = None if when is None else self._loop.call_at(when, self.tell, policy.Tick())

    async def _restart(self, address: str) -> None:
        stimulus_id = f"gpuboost-restart-{address}"
        try:
            await self.scheduler.restart_workers(
                [address], wait_for_workers=False, on_error="return", stimulus_id=stimulus_id
            )
        except Exception:
            logger.exception("Could not restart worker %s", address)
        await self.scheduler.remove_worker(address, stimulus_id=stimulus_id)
