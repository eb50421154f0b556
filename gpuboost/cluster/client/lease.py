"""The client's side of the RESERVE exchange: waiting for workers, holding them, and renewing after a fault.

A `ClientLease` lasts as long as its reservation. Each time that the scheduler grants it workers, at first and
after every renewal or resize, it gets a new `GrantedWorkers`. If its stream breaks while it waits or runs a
job that resumes, it repeats its request on a new one.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from distributed import Client

from gpuboost.cluster.client.connection import (
    SchedulerGone,
    SchedulerTimeout,
    call_on_loop,
    has_closed,
    introduction,
    keep_reconnecting,
    wait_on,
)
from gpuboost.cluster.client.grant import DISCONNECTED, GrantedWorkers
from gpuboost.cluster.client.queue_status import (
    SILENT_SCHEDULER,
    QueueStatusReporter,
    StallCallback,
    WaitCallback,
    log_stall,
)
from gpuboost.cluster.client.session import session_of
from gpuboost.errors import ReservationError, ReservationLost, ReservationTimeout
from scheduler_plugins import protocol
from scheduler_plugins.dask_internals import is_connected
from scheduler_plugins.multiplexing import MultiplexedStream, Multiplexer
from scheduler_plugins.policy import Interruption, SizeWish
from scheduler_plugins.policy.cluster_state import REPLACEMENT_WAIT_SECONDS
from scheduler_plugins.progress import ProgressUpdate, Stall
from scheduler_plugins.protocol import Message, Op, message

_RELEASE_SECONDS = 10.0
# The scheduler says why a timeout ran out. The client waits this much longer for that before it gives up.
_ANSWER_SECONDS = 3.0


@dataclass(frozen=True, eq=False)
class ProgressSource:
    """A job's callbacks for reading its progress and for telling it of stalls. Both run on the event loop."""

    progress: Callable[[], ProgressUpdate]
    on_stall: StallCallback


class ClientLease:
    """The client's hold on one reservation, from its request to its release.

    The reservation lasts only as long as the lease's stream is open, so no failure of the client can leak it.
    """

    def __init__(
        self, client: Client, survives: tuple[Interruption, ...] = (), *, is_adopted: bool = False
    ) -> None:
        """A lease that `is_adopted` was granted to a submitted job, and never asks again."""
        self.client = client
        self.grant: GrantedWorkers
        self.is_abandoned = False
        self.progress_sources: list[ProgressSource] = []  # Only the first, the outermost job's, is reported.
        self.wish_sources: list[Callable[[], SizeWish | None]] = []  # Only the last is asked.
        self.resizes = 0  # Over all its grants, and without trims.
        self._pins: dict[int, GrantedWorkers] = {}  # By thread.
        self._stream: MultiplexedStream | None = None
        self._is_closed, self._is_adopted = False, is_adopted
        self._survivable = [survives] if survives and not is_adopted else []
        self._fields: Message = {}
        self._ticket: Message | None = None
        self._asking: asyncio.Task[Any] | None = None
        self._asked_at = 0.0  # When that task began.
        self._granted_on: MultiplexedStream | None = None
        self._renewal_lock = threading.Lock()
        self._timeout = math.inf
        self._queue_status: QueueStatusReporter | None = None
        self._reported: dict[str, Message | None] = {}

    @property
    def visible_grant(self) -> GrantedWorkers:
        """The grant that this thread is to use: the newest, unless it has pinned one."""
        return self._pins.get(threading.get_ident()) or self.grant

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Hide resizes from this thread in this block, so that all it reads is about the same workers."""
        thread = threading.get_ident()
        is_outermost, self._pins[thread] = thread not in self._pins, self.grant
        try:
            yield
        finally:
            if is_outermost:
                del self._pins[thread]

    def repin(self, grant: GrantedWorkers) -> None:
        """Let this thread see a later grant, if it has pinned one."""
        if threading.get_ident() in self._pins:
            self._pins[threading.get_ident()] = grant

    @property
    def is_over(self) -> bool:
        is_cut_off = self._stream is not None and self._stream.is_over
        return self._is_closed or (is_cut_off and not self._will_resume)

    @property
    def _will_resume(self) -> bool:
        """Whether it has a job that runs or is interrupted, and that would ask again on a new stream."""
        if not hasattr(self, "grant") or self.grant.released or self.is_abandoned:
            return False
        return self.grant.interruption is not None or (self.grant.is_held and self.grant.resumes)

    def on_connected(self, multiplexer: Multiplexer) -> None:
        """Repeat the request of an interrupted job, before any other request can use the new connection.

        This does not wait for `renew`: the job's thread may be busy, even with one of those other requests.
        """
        if self._will_resume:
            self._begin(multiplexer, is_repeated=True)

    def on_heartbeat(self) -> dict[str, Message | None]:
        """Call the wait and stall callbacks, and return the progress that has changed, by reservation id."""
        outage = session_of(self.client).outage
        if queue_status := self._queue_status:
            queue_status.repeat(outage)
        if not hasattr(self, "grant"):
            return {}
        for wish in filter(None, (source() for source in self.wish_sources[-1:])):
            self.grant.wish_for(wish)
        progress_sources = self.progress_sources[:1]
        on_stall = progress_sources[0].on_stall if progress_sources else log_stall
        on_stall(Stall(outage, is_blocked=True) if outage else self.grant.stall)
        if not progress_sources and not self._reported:
            return {}
        progress = {self.grant.id: progress_sources[0].progress().as_message() if progress_sources else None}
        is_new, self._reported = progress != self._reported, progress
        return progress if is_new else {}

    def acquire(self, fields: Message, on_wait: WaitCallback | None) -> None:
        """Send the request, and block until workers are granted."""
        self._fields = fields
        if (timeout := fields["request"]["timeout"]) is not None:
            self._timeout = timeout
        try:
            answer = self._await_answer(on_wait, self._timeout)
        except OSError as error:
            raise ReservationError(f"No workers were granted: {DISCONNECTED}.") from error
        except SchedulerGone as error:
            raise ReservationError(f"No workers were granted: {error}.") from None
        if answer["op"] != Op.GRANTED:
            raise (ReservationTimeout if answer["op"] == Op.EXPIRED else ReservationError)(answer["reason"])

    @contextmanager
    def surviving(self, *interruptions: Interruption) -> Iterator[None]:
        """Keep the stream open through these interruptions in this block, so that `renew` can follow."""
        if self._is_adopted:
            yield
            return
        self._survivable.append(interruptions)
        try:
            with keep_reconnecting(self.client):
                yield
        finally:
            self._survivable.remove(interruptions)
            if not self._survivable and self.grant.interruption:
                self.abandon()

    def renew(self, lost: GrantedWorkers, on_wait: WaitCallback | None) -> None:
        """Wait for new workers, unless another thread has already tried."""
        with self._renewal_lock:
            if self.grant is not lost or self.is_abandoned:
                return
            try:
                answer = self._await_answer(on_wait, max(self._timeout, REPLACEMENT_WAIT_SECONDS))
            except SchedulerGone as error:
                answer = message(Op.REFUSED, reason=f"{error}.")
            except OSError:
                answer = message(
                    Op.REFUSED, reason="it was released." if lost.released else f"{DISCONNECTED}."
                )
            except BaseException:
                self.abandon()
                raise
            if answer["op"] != Op.GRANTED:
                self.abandon()
                ending = f"Reservation {lost.id} has ended: {lost.reason}"
                raise ReservationLost(f"{ending}. The job could not go on: {answer['reason']}")

    def abandon(self) -> None:
        """Withdraw the request or give up the workers, without waiting for the scheduler."""
        self.is_abandoned = True
        call_on_loop(self.client, self._close)

    def release(self) -> None:
        """Give up the workers, and wait a while for the scheduler to confirm it."""
        grant = self.grant
        if grant.released:
            return
        was_held, grant.released = grant.is_held or grant.successor is not None, True
        try:
            if was_held:
                with suppress(OSError, SchedulerTimeout):  # Closing the stream releases them too.
                    wait_on(self.client, self._release(), time.monotonic() + _RELEASE_SECONDS)
        finally:
            call_on_loop(self.client, self._close)

    def _await_answer(self, on_wait: WaitCallback | None, timeout: float) -> Message:
        """Block this thread until the answer. The queue status is reported from the event loop meanwhile."""
        deadline = time.monotonic() + max(timeout, protocol.MIN_WAIT_SECONDS) + _ANSWER_SECONDS
        self._queue_status = QueueStatusReporter(on_wait) if on_wait else None
        try:
            with keep_reconnecting(self.client):
                return wait_on(self.client, self._ask(), deadline)
        except SchedulerTimeout:
            outage = session_of(self.client).outage or SILENT_SCHEDULER
            return message(Op.EXPIRED, reason=f"Gave up after {timeout:g} s, as {outage}.")
        finally:
            self._queue_status = None

    async def _ask(self) -> Message:
        """Send the request or its renewal, repeat it whenever the stream breaks, and return the answer."""
        self._asked_at, self._asking = time.monotonic(), asyncio.current_task()
        try:
            if self._stream is None:
                await self._open_stream()
            elif self._stream is self._granted_on:  # On a later one, `on_connected` has asked already.
                self._send(Op.RENEW)
            while True:
                try:
                    return await self._read_answer()
                except OSError:
                    if self._is_closed or self._is_adopted or has_closed(self.client):
                        raise
                await self._open_stream()
        finally:
            self._asking = None

    async def _open_stream(self) -> None:
        client = self.client
        # Dask's own stream, unless the scheduler may have restarted since the request was made.
        unbroken = client.scheduler_comm if self._stream is None and is_connected(client) else None
        self._stream = None
        multiplexer = await session_of(client).join(client, self, reconnects=not self._is_adopted)
        if self._stream is None:  # Unless `on_connected` has opened it meanwhile.
            self._begin(multiplexer, is_repeated=client.scheduler_comm is not unbroken)

    def _begin(self, multiplexer: Multiplexer, *, is_repeated: bool) -> None:
        opening = introduction(self.client)
        if is_repeated:
            waited = time.monotonic() - self._asked_at if self._asking else 0.0
            opening |= {"waited": waited, "ticket": self._ticket}
        self._stream = multiplexer.begin(opening | self._fields)
        if self._is_closed:
            self._stream.close()

    async def _read_answer(self) -> Message:
        assert self._stream is not None
        while True:
            received = await self._stream.read()
            self._ticket = received.get("ticket", self._ticket)
            match received["op"]:
                case Op.WAITING if queue_status := self._queue_status:
                    queue_status.update(received["reason"], received["seconds"])
                case Op.AMENDED:
                    self._amend(received["changes"])
                case Op.LOST if received["interruption"] and not self._is_adopted:
                    self._send(Op.RENEW)
                case Op.GRANTED if self._is_adopted or not _is_interrupted(self._stream):
                    self._queue_status, self._granted_on = None, self._stream
                    self.grant = GrantedWorkers(
                        received, self.client, self._stream, self._survivable, self._amend, self._on_resized
                    )
                    return received
                case Op.REFUSED | Op.EXPIRED | Op.LOST:
                    return received

    def _on_resized(self, grant: GrantedWorkers, resized: Message) -> None:
        self.grant = grant
        self.resizes += not resized["is_trim"]

    def _amend(self, changes: Message) -> None:
        """Keep a change of the request, which a restarted scheduler learns of only from its repetition."""
        self._fields = self._fields | {"request": self._fields["request"] | changes}

    async def _release(self) -> None:
        self.grant.released = True  # It may have been resized just now.
        self._send(Op.RELEASE)
        while not self.grant.final_message.done():
            await asyncio.wait([self.grant.final_message])

    def _send(self, op: Op) -> None:
        assert self._stream is not None
        self._stream.send(message(op))

    def _close(self) -> None:
        self._is_closed = True
        if self._stream:
            self._stream.close()
        if self._asking:
            self._asking.cancel()


def _is_interrupted(stream: MultiplexedStream) -> bool:
    """Whether the grant that was just read has already been taken back, as from a client that slept."""
    for msg in stream.unread():
        if isinstance(msg, Exception) or msg["op"] == Op.LOST:
            return isinstance(msg, Exception) or msg["interruption"] is not None
    return False
