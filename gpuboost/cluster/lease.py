"""The client's hold on a reservation."""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from dask.typing import Key
from distributed import Client

from gpuboost.cluster.channel import Channel, wait_on
from gpuboost.errors import ReservationError, ReservationLost, ReservationTimeout
from scheduler_plugins import protocol
from scheduler_plugins.internals import current_task
from scheduler_plugins.protocol import Message, Op, message

T = TypeVar("T")

_RELEASE_SECONDS = 10.0
_RELEASED = "it was released"
_DISCONNECTED = "the connection to the scheduler closed"


class Lease:
    """The reservation lasts as long as this conversation, so no failure of the client can leak it."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.grant: Message = {}
        self._channel = Channel(client)
        self._last_word: asyncio.Task[Message]
        self.released = False

    @property
    def id(self) -> str:
        return self.grant["id"]

    @property
    def workers(self) -> list[str]:
        return list(self.grant["workers"])

    @property
    def is_held(self) -> bool:
        return not self.released and not self._last_word.done()

    def raise_if_over(self) -> None:
        if self.released:
            raise ReservationError(f"Reservation {self.id} was released. Reserve again.")
        if self.client.status == "closed":
            raise self.lost("its client closed")
        if self._last_word.done():
            cancelled = self._last_word.cancelled()  # With its client's event loop.
            raise self.lost(_DISCONNECTED if cancelled else self._last_word.result().get("reason", _RELEASED))

    def acquire(self, request: Message, *, captures: bool, near: Sequence[Key]) -> None:
        try:
            self.grant = wait_on(self.client, self._acquire(request, captures, near, current_task()))
        except OSError as error:
            raise ReservationError(f"No workers were granted: {_DISCONNECTED}.") from error
        if self.grant["op"] != Op.GRANTED:
            kind = ReservationTimeout if self.grant["op"] == Op.EXPIRED else ReservationError
            raise kind(self.grant["reason"])

    def abandon(self) -> None:
        self.released = True
        self._channel.close()

    def release(self) -> None:
        if self.released:
            return
        self.released, clean = True, False
        try:
            with suppress(OSError):  # Hanging up releases too.
                clean = wait_on(self.client, self._release())
        finally:
            self._channel.close(clean=clean)

    def wait_on(self, steps: Coroutine[Any, Any, T]) -> T:
        """Run on the client's event loop, for as long as the reservation lasts."""
        try:
            self.raise_if_over()
        except ReservationError:
            steps.close()
            raise
        try:
            return wait_on(self.client, self._while_held(steps))
        except OSError as error:
            raise self.lost(_DISCONNECTED) from error

    def lost(self, reason: str) -> ReservationLost:
        return ReservationLost(f"Reservation {self.id} has ended: {reason}. Reserve again.")

    async def ended(self) -> ReservationLost:
        last_word = await asyncio.shield(self._last_word)
        return self.lost(last_word.get("reason", _RELEASED))

    async def _acquire(
        self, request: Message, captures: bool, near: Sequence[Key], task: Key | None
    ) -> Message:
        await self._channel.open(
            protocol.RESERVE,
            version=protocol.VERSION,
            client=self.client.id,
            request=request,
            captures=captures,
            near=near,
            task=task,
            # The plugin sees this for itself, but only once the cluster has next asked it for a target.
            adaptive=getattr(getattr(self.client.cluster, "_adaptive", None), "state", "") == "running",
        )
        answer = await self._channel.read()
        if answer["op"] == Op.GRANTED:
            self._last_word = asyncio.create_task(self._await_end())
        return answer

    async def _await_end(self) -> Message:
        try:
            return await self._channel.read()
        except OSError:
            return message(Op.LOST, reason=_DISCONNECTED)

    async def _release(self) -> bool:
        await self._channel.write(message(Op.RELEASE))
        await asyncio.wait([self._last_word], timeout=_RELEASE_SECONDS)
        return self._last_word.done() and self._last_word.result()["op"] == Op.RELEASED

    async def _while_held(self, steps: Coroutine[Any, Any, T]) -> T:
        work = asyncio.create_task(steps)
        try:
            await asyncio.wait([work, self._last_word], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                return work.result()
            raise await self.ended()
        finally:
            work.cancel()
