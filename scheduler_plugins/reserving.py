"""The scheduler's side of the RESERVE conversation."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import Any

from distributed.comm import Comm

from scheduler_plugins import protocol
from scheduler_plugins.desk import Desk
from scheduler_plugins.identity import certified_user, new_id, next_id
from scheduler_plugins.lease import Holder, Lease
from scheduler_plugins.policy import Request, Requested
from scheduler_plugins.policy.cluster import PATIENCE_SECONDS
from scheduler_plugins.protocol import Op, message
from scheduler_plugins.validation import InvalidRequest, parse_request

logger = logging.getLogger(__name__)

# A worker whose running task holds the GIL cannot confirm an eviction; the grant goes ahead.
_EVICTION_SECONDS = 5.0
# `release` usually returns with the workers free, but does not wait for a rank that is slow to stop.
_VACATE_SECONDS = 1.0
_FIRST_NEWS_SECONDS, _NEWS_SECONDS = 0.25, 1.0
_MOST_NEWS_A_SECOND = 200


async def converse(comm: Comm, desk: Desk, fields: Mapping[str, Any], *, adaptive: bool) -> None:
    try:
        if await _Conversation(comm, desk, fields, adaptive).hold():
            return
    except OSError:
        pass
    except Exception as error:  # Dask would only log it, and leave the client waiting.
        if not isinstance(error, InvalidRequest):
            logger.exception("A reservation failed")
        reason = (
            str(error)
            if isinstance(error, InvalidRequest)
            else f"The scheduler's plugin failed with {error!r}"
        )
        with suppress(OSError):
            await comm.write(message(Op.REFUSED, reason=reason))
    await comm.close()  # A read may have been cut short, so Dask cannot use it again.


class _Conversation:
    def __init__(self, comm: Comm, desk: Desk, fields: Mapping[str, Any], adaptive: bool) -> None:
        if mismatch := protocol.version_mismatch(fields.get("version"), "The client", "the scheduler"):
            raise InvalidRequest(mismatch)
        if not isinstance(client := fields.get("client"), str) or client not in desk.scheduler.clients:
            raise InvalidRequest("The request comes from no connected client.")
        desk.config.check()
        if not desk.config.was_ever_valid:
            raise InvalidRequest(f"{desk.config.problem} Correct them, then run `gpuboost reload`.")
        self._comm, self._desk, self._fields = comm, desk, fields
        self._holder = Holder(client, *(bool(fields.get(flag)) for flag in ("captures", "is_job", "yields")))
        self._request = self._parse(adaptive)
        self._was_released = False

    async def hold(self) -> bool:
        """True if it ends in a release, after which the connection can serve again."""
        lease: Lease | None = None
        while lease is None or lease.setback:
            lease = await self._serve(lease)
        return self._was_released

    def _parse(self, adaptive: bool) -> Request:
        desk = self._desk
        request = parse_request(new_id(), self._fields.get("request"), adaptive=adaptive)
        # Only a wait without a timeout, for what the same client holds, is taken for a deadlock.
        own = [
            id
            for id in request.inside
            if id in desk.leases and desk.leases[id].holder.client == self._holder.client
        ]
        own += desk.fence.reservations_of(self._fields.get("task"))  # They enclose a task that asks.
        user = certified_user(self._comm) or request.user
        return replace(request, user=user, inside=tuple(own) if request.timeout == inf else ())

    async def _serve(self, earlier: Lease | None) -> Lease:
        """From a request to the end of its reservation. The lease keeps a setback only if it is renewed."""
        lease = Lease(self._following(earlier) if earlier else self._request, self._holder, self._desk)
        self._desk.leases[lease.id] = lease
        word = asyncio.create_task(self._end_on_word(lease))
        is_renewed = False
        try:
            await self._ask(lease, earlier)
            if await self._tell_answer(lease):
                is_renewed = await self._tell_end(lease, word)
        finally:
            word.cancel()
            lease.end("it is no longer held")
            if not is_renewed:
                lease.setback = None
                lease.let_go()
            lease.forget_once_vacated()
        return lease

    def _following(self, earlier: Lease) -> Request:
        lasting = {worker.address: worker.lasting_name for worker in earlier.ranks}
        request, selector = earlier.request, earlier.request.selector
        if selector.kind == "default":  # While the only GPU worker restarts, that would mean a CPU worker.
            selector = replace(selector, kind="gpu" if earlier.ranks[0].gpu else "cpu")
        return replace(
            request,
            id=next_id(request.id),
            selector=replace(selector, workers=tuple(lasting.get(name, name) for name in selector.workers)),
            timeout=max(request.timeout, PATIENCE_SECONDS),
            after=earlier.setback,
        )

    async def _ask(self, lease: Lease, earlier: Lease | None) -> None:
        desk = self._desk
        try:
            if earlier:
                clearing = asyncio.create_task(earlier.clear_for_successor())
                outcomes: list[asyncio.Future[Any]] = [clearing, lease.ended]
                await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
                clearing.cancel()
            else:
                await desk.roster.settled()
        finally:
            with desk.together():
                if earlier:
                    earlier.let_go()
                if not lease.ended.done():
                    desk.tell(Requested(replace(lease.request, data_bytes=self._bytes_held(earlier))))

    def _bytes_held(self, earlier: Lease | None) -> Counter[str]:
        # Other things being equal, a job goes back to the workers that have compiled its kernels.
        held = Counter(worker.address for worker in earlier.ranks) if earlier else Counter()
        for task in filter(None, map(self._desk.scheduler.tasks.get, self._fields.get("near", ()))):
            for worker in task.who_has or filter(None, [task.processing_on]):
                held[worker.address] += task.get_nbytes()
        return held

    async def _tell_answer(self, lease: Lease) -> bool:
        """True if it is a grant."""
        await self._await_answer(lease)
        if not lease.answer.done():
            raise InvalidRequest(f"No workers were granted: {lease.ended.result()}.")
        if evictions := self._desk.fence.evictions(lease.id, [worker.address for worker in lease.ranks]):
            await asyncio.wait(evictions, timeout=_EVICTION_SECONDS)
        await self._comm.write(lease.answer.result())
        return bool(lease.ranks)

    async def _await_answer(self, lease: Lease) -> None:
        desk, said = self._desk, None
        outcomes: list[asyncio.Future[Any]] = [lease.answer, lease.ended]
        pause = _FIRST_NEWS_SECONDS if self._fields.get("wants_news") else None
        while not (lease.answer.done() or lease.ended.done()):
            await asyncio.wait(outcomes, timeout=pause, return_when=asyncio.FIRST_COMPLETED)
            if pause and (pending := desk.cluster.queue.pending.get(lease.id)):
                pause = max(_NEWS_SECONDS, len(desk.cluster.queue.pending) / _MOST_NEWS_A_SECOND)
                explainer = desk.explainer(since=desk.now() - _FIRST_NEWS_SECONDS)
                reason, start = explainer.reason(pending), explainer.expected_start(pending)
                if (reason, start) != said:
                    said, seconds = (reason, start), None if start is None else start - desk.now()
                    await self._comm.write(message(Op.WAITING, reason=reason, seconds=seconds))

    async def _tell_end(self, lease: Lease, word: asyncio.Task[str | None]) -> bool:
        """True if the client asks again."""
        await asyncio.wait([lease.notice, lease.ended], return_when=asyncio.FIRST_COMPLETED)
        if lease.notice.done():
            await self._comm.write(message(Op.NOTICE))
        reason = await lease.ended
        if word.done() and word.result() == Op.RELEASE:
            lease.let_go()
            if not lease.vacated.done():
                await asyncio.wait([lease.vacated], timeout=_VACATE_SECONDS)
            await self._comm.write(message(Op.RELEASED))
            self._was_released = True
            return False
        setback = lease.setback
        await self._comm.write(message(Op.LOST, reason=reason, setback=setback))
        asks_again = setback is not None and await word == Op.RENEW
        if asks_again and not lease.setback:
            raise InvalidRequest(f"{lease.veto}.")
        return asks_again

    async def _end_on_word(self, lease: Lease) -> str | None:
        """End the lease when its client speaks or hangs up."""
        try:
            word = (await self._comm.read())["op"]
        except Exception:
            lease.end("its client hung up")
            return None
        lease.end("it was released", released=True)
        return word
