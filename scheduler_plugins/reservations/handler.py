"""The scheduler's side of the RESERVE exchange, from a client's request to the end of its reservation."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from math import inf
from typing import Any

from distributed.comm import Comm
from distributed.core import Status

from scheduler_plugins import protocol
from scheduler_plugins.background import spawn
from scheduler_plugins.controller import Controller
from scheduler_plugins.dask_internals import disable_tcp_user_timeout
from scheduler_plugins.multiplexing import MultiplexedStream, Multiplexer
from scheduler_plugins.policy import Request, Requested
from scheduler_plugins.policy.cluster_state import REPLACEMENT_WAIT_SECONDS
from scheduler_plugins.policy.explain import why_impossible
from scheduler_plugins.progress import Stall
from scheduler_plugins.protocol import Message, Op, certified_user, job_of, message, new_id, next_id
from scheduler_plugins.reservations.adoption import serve_adoption
from scheduler_plugins.reservations.lease import LeaseOwner, LeaseState
from scheduler_plugins.reservations.tickets import REJOIN_SECONDS, Readmission, Ticket, settled_kind
from scheduler_plugins.validation import InvalidRequest, amount, parse_request
from scheduler_plugins.workers.autoscaling import Autoscaler
from scheduler_plugins.workers.liveness import LivenessMonitor

logger = logging.getLogger(__name__)

# `release` usually returns with the workers free, but does not wait for a rank that is slow to stop.
_VACATE_SECONDS = 1.0
_FIRST_STATUS_SECONDS, _STATUS_SECONDS = 0.25, 1.0
_MAX_STATUS_MESSAGES_PER_SECOND = 200


class ReserveHandler:
    """Serves each client's session, the one connection that carries all its RESERVE streams."""

    def __init__(self, controller: Controller, autoscaler: Autoscaler, liveness: LivenessMonitor) -> None:
        self._controller, self._autoscaler, self._liveness = controller, autoscaler, liveness
        self._by_client: dict[str, Multiplexer] = {}
        self._readmission = Readmission()

    async def serve(self, comm: Comm, version: object, client: object) -> None:
        """Serve one session until its connection closes."""
        if mismatch := protocol.version_mismatch(version, "The client", "the scheduler"):
            await comm.write(message(Op.REFUSED, reason=mismatch))
            return
        scheduler = self._controller.scheduler
        if scheduler.status != Status.running or str(client) not in scheduler.clients:
            comm.abort()  # The client tries again once Dask has reconnected it.
            return
        await comm.write(message(Op.OPENED))
        self.hang_up(str(client))  # Only the client has noticed that its last session broke.
        disable_tcp_user_timeout(comm)  # A client that has vanished is noticed on Dask's own stream.
        session = self._by_client[str(client)] = Multiplexer(comm)
        session.on_received = partial(self._liveness.record_heartbeat, str(client))
        try:
            await session.serve(partial(self._on_stream, certified_user(comm)))
        finally:
            if self._by_client.get(str(client)) is session:
                del self._by_client[str(client)]

    def answer_heartbeat(self, client: str) -> None:
        if session := self._by_client.get(client):
            session.ping()

    def hang_up(self, client: str) -> None:
        """Close a client's session without a word, which leaves it free to repeat its requests."""
        if session := self._by_client.get(client):
            session.abort()

    def hang_up_on_all(self) -> None:
        for client in self._by_client:
            self.hang_up(client)

    def _on_stream(self, user: str | None, stream: MultiplexedStream, fields: Message) -> None:
        spawn(self._handle_stream(stream, fields, user))

    async def _handle_stream(self, stream: MultiplexedStream, fields: Message, user: str | None) -> None:
        try:
            if "adopts" in fields:
                await serve_adoption(stream, self._controller, fields["client"], fields["adopts"])
                return
            self._autoscaler.set_job_size(fields.get("workers_per_job"))
            adaptive = bool(fields.get("adaptive")) or self._autoscaler.is_on
            exchange = _ReserveExchange(stream, self._controller, self._readmission, fields, user, adaptive)
            await exchange.run()
        except InvalidRequest as error:
            stream.send(message(Op.REFUSED, reason=str(error)))
        except Exception as error:
            logger.exception("A reservation failed")
            stream.send(message(Op.REFUSED, reason=f"The scheduler's plugin failed with {error!r}"))
        finally:
            stream.close()


class _ReserveExchange:
    """One RESERVE stream: a request, its reservation, and any renewals after an interruption."""

    def __init__(
        self,
        peer: MultiplexedStream,
        controller: Controller,
        readmission: Readmission,
        fields: Mapping[str, Any],
        user: str | None,
        adaptive: bool,
    ) -> None:
        """Validate the opening message. `user` is the name in the client's certificate."""
        if mismatch := protocol.version_mismatch(fields.get("version"), "The client", "the scheduler"):
            raise InvalidRequest(mismatch)
        if not isinstance(client := fields.get("client"), str) or client not in controller.scheduler.clients:
            raise InvalidRequest("The request comes from no connected client.")
        controller.config.require_valid()
        self._peer, self._controller, self._fields, self._certified_user = peer, controller, fields, user
        self._owner = LeaseOwner(
            client=client,
            captures=bool(fields.get("captures")),
            is_job=bool(fields.get("is_job")),
            requeues_on_preemption=bool(fields.get("requeues")),
        )
        self._readmission = readmission
        self._request = self._parse(adaptive)
        self._asked_at = controller.now() - amount("waited", fields.get("waited"), 0)
        self._first_asked_at = time.time()
        # Until a repeated request is granted, the workers that it needs may still be rejoining.
        self._awaits_rejoining = "waited" in fields
        if fields.get("ticket") is not None:
            self._redeem(Ticket.parse(fields["ticket"]))
        controller.unreserved.set_user(client, self._request.user)

    async def run(self) -> None:
        lease: LeaseState | None = None
        while lease is None or lease.interruption:
            lease = await self._serve(lease)

    def _parse(self, adaptive: bool) -> Request:
        controller = self._controller
        request = parse_request(new_id(), self._fields.get("request"), adaptive=adaptive)
        # Only a wait without a timeout, for what the same client holds, is taken for a deadlock.
        enclosing = [
            id
            for id in request.inside
            if id in controller.leases and controller.leases[id].owner.client == self._owner.client
        ]
        # A task that asks belongs to the reservations that it runs in.
        enclosing += controller.isolation.reservations_of(self._fields.get("task"))
        user = controller.identify(self._certified_user, request.user, self._fields.get("token")).name
        return replace(request, user=user, inside=tuple(enclosing) if request.timeout == inf else ())

    def _redeem(self, ticket: Ticket) -> None:
        if reason := self._controller.final_endings.get(job_of(ticket.id)):
            raise _refusal(reason, has_run=bool(ticket.interrupted_by))
        self._request = replace(ticket.applied_to(self._request), id=self._id_after(ticket.id))
        self._first_asked_at = ticket.asked_at

    def _id_after(self, id: str) -> str:
        """Return the job's next id that is free. A client that was cut off may not know the latest."""
        while (id := next_id(id)) in self._controller.leases:
            pass
        return id

    async def _serve(self, previous: LeaseState | None) -> LeaseState:
        """Serve one lease from request to end. It keeps its `interruption` only if the client renews it."""
        lease = LeaseState(
            self._renewal_of(previous) if previous else self._request, self._owner, self._controller
        )
        self._controller.leases[lease.id] = lease
        lease.on_amended = self._send_amendment
        if previous and previous.ranks:
            self._asked_at, self._awaits_rejoining = self._controller.now(), False
        client_op = asyncio.create_task(self._end_on_client_message(lease))
        is_renewed = False
        try:
            await self._submit(lease, previous)
            if await self._send_answer(lease):
                is_renewed = await self._send_end(lease, client_op)
        finally:
            client_op.cancel()
            lease.end("it is no longer held")
            if not is_renewed:
                lease.interruption = None
                lease.release_workers()
            lease.forget_once_vacated()
        return lease

    def _renewal_of(self, previous: LeaseState) -> Request:
        request = replace(previous.request, id=self._id_after(previous.id))
        if not previous.ranks:
            return request
        selector = replace(request.selector, kind=settled_kind(request, previous.ranks))
        return replace(request, selector=selector, interrupted_by=previous.interruption)

    async def _submit(self, lease: LeaseState, previous: LeaseState | None) -> None:
        """Queue the request, once `previous` has left its workers, its turn has come, or new workers have
        registered.
        """
        controller, is_complete = self._controller, True
        try:
            if previous:
                clearing = asyncio.create_task(previous.clear_for_successor())
                outcomes: list[asyncio.Future[Any]] = [clearing, lease.ended]
                await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
                clearing.cancel()
            elif self._awaits_rejoining:
                if lease.request.interrupted_by != "fault":
                    await self._readmission.wait_for_turn(self._first_asked_at)
                lease.request = self._with_stable_names(lease.request)
            else:
                is_complete = await controller.registry.wait_for_registrations(
                    max(lease.request.timeout, protocol.MIN_WAIT_SECONDS)
                )
                lease.request = self._with_stable_names(lease.request)
        finally:
            request = lease.request  # It may have been amended during the wait.
            if not is_complete:  # Then it is its timeout that ends it, and not the size of the cluster.
                request = replace(request, wait_for_workers=True)
            with controller.batch():
                if previous:
                    previous.release_workers()
                if not lease.ended.done():
                    controller.dispatch(self._requested(request, previous))

    def _with_stable_names(self, request: Request) -> Request:
        if not request.selector.workers:
            return request
        names = self._controller.cluster.inventory.stable_names(request.selector.workers)
        return replace(request, selector=replace(request.selector, workers=names))

    def _requested(self, request: Request, previous: LeaseState | None) -> Requested:
        now = self._controller.now()
        if request.interrupted_by:
            request = replace(request, timeout=max(request.timeout, REPLACEMENT_WAIT_SECONDS))
        if self._awaits_rejoining:
            request = replace(
                request, wait_for_workers=True, keeps_place_until=now + REPLACEMENT_WAIT_SECONDS
            )
        return Requested(replace(request, data_bytes=self._bytes_held(previous)), waited=now - self._asked_at)

    def _bytes_held(self, previous: LeaseState | None) -> Counter[str]:
        """Count the bytes of the job's data on each worker, which placement prefers."""
        # One byte for each earlier rank breaks ties in favour of the workers that have compiled its kernels.
        held = Counter(worker.address for worker in previous.ranks) if previous else Counter()
        for task in filter(None, map(self._controller.scheduler.tasks.get, self._fields.get("near", ()))):
            for worker in task.who_has or filter(None, [task.processing_on]):
                held[worker.address] += task.get_nbytes()
        return held

    async def _send_answer(self, lease: LeaseState) -> bool:
        """Wait for the policy's answer and send it. Return whether the lease's end is to be sent too."""
        if not (lease.answer.done() or lease.ended.done()):
            self._peer.send(message(Op.QUEUED, ticket=self._ticket_for(lease)))
            if self._awaits_rejoining and not lease.request.wait_for_workers:
                self._limit_wait_for_rejoining(lease)
            await self._await_answer(lease)
        if not lease.answer.done():
            if lease.interruption:
                return True
            raise _refusal(lease.ended.result(), has_run=False)
        least = REPLACEMENT_WAIT_SECONDS if lease.request.interrupted_by else protocol.MIN_WAIT_SECONDS
        await lease.wait_for_evictions(
            self._asked_at + max(lease.request.timeout, least) - self._controller.now()
        )
        if lease.ranks:
            self._peer.send(lease.resizer.announce() | {"ticket": self._ticket_for(lease)})
        else:
            self._peer.send(lease.answer.result())
        lease.on_stall = self._send_stall
        return bool(lease.ranks)

    def _ticket_for(self, lease: LeaseState) -> Message:
        return vars(Ticket.issue(lease.request, lease.ranks, self._controller.cluster, self._first_asked_at))

    def _limit_wait_for_rejoining(self, lease: LeaseState) -> None:
        """End a repeated request if the cluster stays too small for it."""
        cluster = self._controller.cluster

        def check() -> None:
            if (pending := cluster.queue.pending.get(lease.id)) and pending.request_class.possible:
                self._limit_wait_for_rejoining(lease)
            elif pending:
                why = why_impossible(pending.request_class, cluster).rstrip(".")
                lease.end(f"its workers have not rejoined within {REJOIN_SECONDS:g} s. {why}")

        timer = asyncio.get_running_loop().call_later(REJOIN_SECONDS, check)
        lease.ended.add_done_callback(lambda _: timer.cancel())

    def _send_stall(self, stall: Stall | None) -> None:
        self._peer.send(message(Op.STALLED, stall=stall and asdict(stall)))

    def _send_amendment(self, changes: Message) -> None:
        self._peer.send(message(Op.AMENDED, changes=changes))

    async def _await_answer(self, lease: LeaseState) -> None:
        controller, last_sent = self._controller, None
        outcomes: list[asyncio.Future[Any]] = [lease.answer, lease.ended]
        pause = _FIRST_STATUS_SECONDS if self._fields.get("wants_queue_status") else None
        while not (lease.answer.done() or lease.ended.done()):
            await asyncio.wait(outcomes, timeout=pause, return_when=asyncio.FIRST_COMPLETED)
            if pause and (pending := controller.cluster.queue.pending.get(lease.id)):
                pause = max(
                    _STATUS_SECONDS, len(controller.cluster.queue.pending) / _MAX_STATUS_MESSAGES_PER_SECOND
                )
                explainer = controller.explainer(since=controller.now() - _FIRST_STATUS_SECONDS)
                reason, start = explainer.reason(pending), explainer.expected_start(pending)
                if (reason, start) != last_sent:
                    last_sent, seconds = (reason, start), None if start is None else start - controller.now()
                    self._peer.send(message(Op.WAITING, reason=reason, seconds=seconds))

    async def _send_end(self, lease: LeaseState, client_op: asyncio.Task[str | None]) -> bool:
        """Wait for the reservation's end and report it. Return whether the client renews it."""
        await asyncio.wait([lease.preemption_notice, lease.ended], return_when=asyncio.FIRST_COMPLETED)
        if lease.preemption_notice.done():
            self._peer.send(message(Op.NOTICE))
        reason = await lease.ended
        if client_op.done() and client_op.result() == Op.RELEASE:
            lease.release_workers()
            if not lease.vacated.done():
                await asyncio.wait([lease.vacated], timeout=_VACATE_SECONDS)
            self._peer.send(message(Op.RELEASED))
            return False
        interruption, planned = lease.interruption, lease.was_planned
        self._peer.send(message(Op.LOST, reason=reason, interruption=interruption, planned=planned))
        if interruption is None:
            return False
        # A refusal is sent unasked, since the scheduler may be gone by the time that the client asks.
        outcomes: list[asyncio.Future[Any]] = [client_op, lease.renewal_refusal]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if lease.renewal_refusal.done():
            has_run = bool(lease.ranks or lease.request.interrupted_by)
            raise _refusal(lease.renewal_refusal.result(), has_run=has_run)
        return client_op.result() == Op.RENEW

    async def _end_on_client_message(self, lease: LeaseState) -> str | None:
        """End the lease when its client releases it, renews it or hangs up. Return the message's type."""
        try:
            client_op = (await lease.resizer.serve(self._peer))["op"]
        except Exception:
            lease.end("its client hung up")
            return None
        lease.end("it was released", released=True)
        return client_op


def _refusal(reason: str, *, has_run: bool) -> InvalidRequest:
    """Return the error for a request that was ended. A job that has run puts it in a sentence of its own."""
    return InvalidRequest(f"{reason}." if has_run else f"No workers were granted: {reason}.")
