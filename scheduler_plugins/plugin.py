"""The scheduler plugin: it tells the policy what happens, and carries out what the policy decides."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.comm import Comm
from distributed.scheduler import WorkerState

from scheduler_plugins import protocol
from scheduler_plugins.fence import Fence, Tenant
from scheduler_plugins.lease import Lease
from scheduler_plugins.overview import overview
from scheduler_plugins.policy import (
    Allocator,
    Decision,
    Event,
    Expire,
    Grant,
    Refuse,
    Request,
    Requested,
    Revoke,
    Tick,
)
from scheduler_plugins.protocol import Message, Op, message
from scheduler_plugins.roster import Roster
from scheduler_plugins.validation import InvalidRequest, parse_request

# A worker whose running task holds the GIL cannot confirm an eviction; the grant goes ahead.
_EVICTION_SECONDS = 5.0
# `release` usually returns with the workers free, but does not wait for a rank that is slow to stop.
_VACATE_SECONDS = 1.0
# A cluster counts as adaptive this long after it last asked how many workers it should have.
_ADAPTIVE_SECONDS = 60.0
_OVER = "it is no longer held"


class ReservationPlugin(SchedulerPlugin):
    name = protocol.PLUGIN_NAME
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        # A preload registers the plugin before the scheduler starts its plugins.
        if protocol.RESERVE in scheduler.handlers:
            return
        self._scheduler = scheduler
        self._loop = asyncio.get_running_loop()
        self._fence = Fence(scheduler)
        self._allocator = Allocator(self._loop.time, self._fence.gate.load)
        self._roster = Roster(scheduler, self._tell)
        self._leases: dict[str, Lease] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self._adaptive_until = float("-inf")
        self._usual_target = scheduler.handlers["adaptive_target"]
        scheduler.handlers.update(
            {
                protocol.RESERVE: self._reserve,
                protocol.RUN: self._run,
                protocol.CLAIM: self._claim,
                protocol.LOCATE: self._locate,
                protocol.STATUS: self._status,
                "adaptive_target": self._adaptive_target,
            }
        )
        for address in scheduler.workers:
            self._roster.add(address)

    async def before_close(self) -> None:
        self._roster.close()
        self._end(self._leases.values(), "the scheduler is closing")

    def restart(self, scheduler: Scheduler) -> None:
        self._end(self._leases.values(), "the cluster was restarted")

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._roster.add(worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        for lease in self._leases.values():
            lease.worker_left(worker)
        self._fence.forget_worker(worker)
        self._roster.remove(worker)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self._end((lease for lease in self._leases.values() if lease.client == client), "its client closed")

    def update_graph(self, scheduler: Scheduler, *, client: str, keys: set[Key], **kwargs: Any) -> None:
        if self._fence.tenants:
            self._fence.on_graph(client, keys)

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        return [worker for worker in workers if worker.address not in self._fence.fenced]

    def _tell(self, event: Event) -> None:
        decisions = self._allocator.handle(event)
        # Grants first: ending a lease comes back here, and by then each holding must have its tenant.
        for decision in sorted(decisions, key=lambda decision: not isinstance(decision, Grant)):
            self._carry_out(decision)
        self._fence.move_to(self._allocator.cluster.fenced())
        self._forget_finished()
        self._set_alarm()

    def _carry_out(self, decision: Decision) -> None:
        lease = self._leases[decision.id]
        match decision:
            case Grant():
                workers = tuple(worker.address for worker in decision.ranks)
                self._fence.tenants[lease.id] = Tenant(lease.client, workers, lease.captures)
                lease.grant(workers, self._granted(decision))
            case Refuse(reason=reason):
                lease.answer.set_result(message(Op.REFUSED, reason=reason + self._roster.remark()))
            case Expire(reason=reason):
                lease.answer.set_result(message(Op.EXPIRED, reason=reason))
            case Revoke(reason=reason):
                lease.end(reason)

    def _granted(self, grant: Grant) -> Message:
        cluster = self._allocator.cluster
        gpus = all(worker.gpu for worker in grant.ranks)
        fell_back = not gpus and cluster.holdings[grant.id].request.kind == "default"
        return message(
            Op.GRANTED,
            id=grant.id,
            workers=[worker.address for worker in grant.ranks],
            gpus=gpus,
            unlabelled_gpu=fell_back and any(worker.host_has_gpu for worker in cluster.workers.values()),
        )

    def _forget_finished(self) -> None:
        holdings = self._allocator.cluster.holdings
        for id in [id for id, lease in self._leases.items() if lease.ended.done() and id not in holdings]:
            del self._leases[id]

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        when = self._allocator.next_deadline()
        self._alarm = None if when is None else self._loop.call_at(when, self._tell, Tick())

    def _end(self, leases: Iterable[Lease], reason: str) -> None:
        for lease in list(leases):
            lease.end(reason)

    async def _reserve(self, comm: Comm, version: object = None, **fields: Any) -> None:
        """Hold the RESERVE conversation."""
        try:
            request = self._parse(version, fields)
        except InvalidRequest as error:
            await comm.write(message(Op.REFUSED, reason=str(error)))
            return
        captures = bool(fields.get("captures"))
        lease = Lease(request.id, fields["client"], captures, self._scheduler, self._fence, self._tell)
        self._leases[lease.id] = lease
        hangup = asyncio.create_task(_end_on_word(comm, lease))
        try:
            await self._roster.settled()
            if not lease.ended.done():
                self._tell(Requested(replace(request, data_bytes=self._bytes_held(fields.get("near", ())))))
            with suppress(OSError):
                await self._converse(comm, lease, hangup)
        except Exception as error:  # Dask would only log it, and leave the client waiting.
            await comm.write(message(Op.REFUSED, reason=f"The scheduler's plugin failed with {error!r}"))
            raise
        finally:
            lease.end(_OVER)
            hangup.cancel()

    def _parse(self, version: object, fields: Mapping[str, Any]) -> Request:
        if mismatch := protocol.version_mismatch(version, "The client", "the scheduler"):
            raise InvalidRequest(mismatch)
        if not isinstance(client := fields.get("client"), str) or client not in self._scheduler.clients:
            raise InvalidRequest("The request comes from no connected client.")
        adaptive = bool(fields.get("adaptive")) or self._loop.time() < self._adaptive_until
        request = parse_request(secrets.token_hex(6), fields.get("request"), adaptive=adaptive)
        # Only a wait without a timeout, for what the same client holds, is taken for a deadlock.
        own = [id for id, lease in self._leases.items() if lease.client == client and id in request.inside]
        own += self._fence.reservations_of(fields.get("task"))  # They enclose a task that asks.
        return replace(request, inside=tuple(own) if request.timeout is None else ())

    async def _converse(self, comm: Comm, lease: Lease, hangup: asyncio.Task[bool]) -> None:
        news: list[asyncio.Future[Any]] = [lease.answer, lease.ended]
        await asyncio.wait(news, return_when=asyncio.FIRST_COMPLETED)
        if evictions := self._fence.evictions(lease.id):
            await asyncio.wait(evictions, timeout=_EVICTION_SECONDS)
        if lease.answer.done():
            await comm.write(lease.answer.result())
        reason = await lease.ended
        if hangup.done() and hangup.result():
            if lease.vacating:
                await asyncio.wait(lease.vacating, timeout=_VACATE_SECONDS)
            await comm.write(message(Op.RELEASED))
        else:
            await comm.write(message(Op.LOST, reason=reason))
            await comm.close()

    async def _run(self, comm: Comm, reservation: str, jobs: Message) -> None:
        lease = self._leases.get(reservation)
        parcels = list(jobs.pop("parcels"))  # Taken out, since Dask keeps a handler's arguments alive.
        if lease is None or len(parcels) != len(lease.workers):
            await comm.write(message(Op.LOST, reason=_OVER))
        else:
            await lease.run(comm, parcels)

    def _claim(self, reservation: str, keys: Collection[Key]) -> None:
        if reservation in self._fence.tenants:
            self._fence.claim(reservation, keys)

    def _locate(self, reservation: str, keys: Collection[Key]) -> Message:
        tasks = [self._scheduler.tasks.get(key) for key in keys]
        return {
            "holders": [[at.address for at in task.who_has or ()] if task else [] for task in tasks],
            "nbytes": [task.get_nbytes() if task else 0 for task in tasks],
            "moved": self._fence.settle_claim(reservation, keys),
        }

    async def _status(self, version: object = None) -> Message:
        if mismatch := protocol.version_mismatch(version, "The client", "the scheduler"):
            return message(Op.REFUSED, reason=mismatch)
        await self._roster.settled()
        return message(Op.DONE, overview=overview(self._allocator.cluster, self._loop.time()))

    def _adaptive_target(self, target_duration: float | None = None) -> int:
        """Count reserved and awaited workers, for which Dask sees no tasks."""
        self._adaptive_until = self._loop.time() + _ADAPTIVE_SECONDS
        awaited = sum(pending.request.count for pending in self._allocator.cluster.pending.values())
        return self._usual_target(target_duration) + len(self._fence.fenced) + awaited

    def _bytes_held(self, keys: Iterable[Key]) -> Counter[str]:
        held: Counter[str] = Counter()
        for task in filter(None, map(self._scheduler.tasks.get, keys)):
            for worker in task.who_has or filter(None, [task.processing_on]):
                held[worker.address] += task.get_nbytes()
        return held


async def _end_on_word(comm: Comm, lease: Lease) -> bool:
    """End the lease when its client speaks or hangs up. True if it spoke."""
    try:
        await comm.read()
    except OSError:
        lease.end("its client hung up")
        return False
    lease.end("it was released", released=True)
    return True
