"""The client's side of the RESERVE conversation."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from distributed import Client

from gpuboost.cluster.channel import Channel, wait_on
from gpuboost.cluster.grant import DISCONNECTED, Grant
from gpuboost.cluster.heartbeat import beat_for
from gpuboost.errors import ReservationError, ReservationLost, ReservationTimeout
from scheduler_plugins import protocol
from scheduler_plugins.policy import Setback
from scheduler_plugins.progress import Advance
from scheduler_plugins.protocol import Message, Op, message

# Told why a request waits, and in how many seconds it is expected to start, if that is known.
OnWait: TypeAlias = Callable[[str, float | None], None]

_RELEASE_SECONDS = 10.0


class Lease:
    """The reservation lasts as long as this conversation, so no failure of the client can leak it."""

    def __init__(self, client: Client, survives: tuple[Setback, ...] = ()) -> None:
        self.client = client
        self.grant: Grant
        self.is_abandoned = False
        self._channel = Channel(client)
        self._survivable = [survives] if survives else []
        self._renewing = threading.Lock()
        self.reporters: list[Callable[[], Advance]] = []  # The outermost job comes first, and speaks for all.
        self._reported: dict[str, Message | None] = {}

    @property
    def is_over(self) -> bool:
        return self._channel.is_over

    def take_news(self) -> dict[str, Message | None]:
        reporters = self.reporters[:1]
        if not reporters and not self._reported:
            return {}
        news = {self.grant.id: reporters[0]().as_message() if reporters else None}
        is_new, self._reported = news != self._reported, news
        return news if is_new else {}

    def acquire(self, fields: Message, on_wait: OnWait | None) -> None:
        try:
            answer = self._await_answer(self._ask(fields), on_wait)
        except OSError as error:
            raise ReservationError(f"No workers were granted: {DISCONNECTED}.") from error
        if answer["op"] != Op.GRANTED:
            raise (ReservationTimeout if answer["op"] == Op.EXPIRED else ReservationError)(answer["reason"])

    @contextmanager
    def surviving(self, *setbacks: Setback) -> Iterator[None]:
        """In this block the conversation outlasts these setbacks, so that `renew` can follow them."""
        self._survivable.append(setbacks)
        try:
            yield
        finally:
            self._survivable.remove(setbacks)
            if not self._survivable and self.grant.setback:
                self.abandon()

    def renew(self, lost: Grant, on_wait: OnWait | None) -> None:
        """Wait for new workers, unless another thread has already tried."""
        with self._renewing:
            if self.grant is not lost or self.is_abandoned:
                return
            try:
                answer = self._await_answer(self._ask_again(), on_wait)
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
        self.is_abandoned = True
        self._channel.close()

    def release(self) -> None:
        grant, clean = self.grant, False
        if grant.released:
            return
        was_held, grant.released = grant.is_held, True
        try:
            with suppress(OSError):  # Hanging up releases too.
                clean = was_held and wait_on(self.client, self._release(grant))
        finally:
            self._channel.close(clean=clean)

    def _await_answer(self, asking: Coroutine[Any, Any, Message], on_wait: OnWait | None) -> Message:
        note = wait_on(self.client, asking)
        while note["op"] == Op.WAITING:
            if on_wait:
                on_wait(note["reason"], note["seconds"])
            note = wait_on(self.client, self._hear_answer())
        return note

    async def _ask(self, fields: Message) -> Message:
        beat_for(self.client, self)
        # The plugin sees this for itself, but only once the cluster has next asked it for a target.
        adaptive = getattr(getattr(self.client.cluster, "_adaptive", None), "state", "") == "running"
        opening = {"version": protocol.VERSION, "client": self.client.id, "adaptive": adaptive}
        await self._channel.open(protocol.RESERVE, **opening, **fields)
        return await self._hear_answer()

    async def _ask_again(self) -> Message:
        await self._channel.write(message(Op.RENEW))
        return await self._hear_answer()

    async def _hear_answer(self) -> Message:
        answer = await self._channel.read()
        if answer["op"] == Op.GRANTED:
            self.grant = Grant(answer, self._channel, self._survivable)
        return answer

    async def _release(self, grant: Grant) -> bool:
        await self._channel.write(message(Op.RELEASE))
        await asyncio.wait([grant.last_word], timeout=_RELEASE_SECONDS)
        return grant.last_word.done() and grant.last_word.result()["op"] == Op.RELEASED
