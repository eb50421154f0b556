"""The workers that a client was granted once. A lease that is renewed has several grants in turn."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from gpuboost.cluster.channel import Channel, wait_on
from gpuboost.errors import ReservationError, ReservationLost
from scheduler_plugins.policy import Setback
from scheduler_plugins.protocol import Message, Op, message

T = TypeVar("T")

DISCONNECTED = "the connection to the scheduler closed"


class Grant:
    def __init__(self, answer: Message, channel: Channel, survivable: list[tuple[Setback, ...]]) -> None:
        """Make it on the client's event loop. `survivable` has an entry for each job that can resume."""
        self.client = channel.client
        self.id: str = answer["id"]
        self.workers: tuple[str, ...] = tuple(answer["workers"])
        self.has_gpus: bool = answer["gpus"]
        self.gpu_memory: tuple[int | None, ...] = tuple(answer["gpu_memory"])  # Where it is known.
        self.share: float = answer["share"]  # Of each worker.
        self.passed_over_a_gpu: bool = answer["unlabelled_gpu"]
        self.left_out: str | None = answer["left_out"]  # A warning of workers that can never be granted.
        self.preempted = False
        self.released = False
        self.setback: Setback | None = None  # What ended it, if it can be renewed.
        self._channel, self._survivable = channel, survivable
        self.last_word = asyncio.create_task(self._listen())

    @property
    def is_held(self) -> bool:
        return not self.released and not self.last_word.done()

    @property
    def resumes(self) -> bool:
        return bool(self._survivable)

    @property
    def reason(self) -> str:
        """Why it has ended."""
        if self.last_word.cancelled():  # With its client's event loop.
            return DISCONNECTED
        return self.last_word.result().get("reason", "it was released")

    def raise_if_over(self) -> None:
        if self.released:
            raise ReservationError(f"Reservation {self.id} was released. Reserve again.")
        if self.client.status == "closed":
            raise self._lost("its client closed")
        if self.last_word.done():
            raise self._lost(self.reason)

    def wait_on(self, steps: Coroutine[Any, Any, T]) -> T:
        """Run on the client's event loop, for as long as the grant lasts."""
        try:
            self.raise_if_over()
        except ReservationError:
            steps.close()
            raise
        try:
            return wait_on(self.client, self._while_held(steps))
        except OSError as error:
            raise self._lost(DISCONNECTED) from error

    async def ended(self) -> ReservationLost:
        await asyncio.shield(self.last_word)
        return self._lost(self.reason)

    def _lost(self, reason: str) -> ReservationLost:
        return ReservationLost(f"Reservation {self.id} has ended: {reason}. Reserve again.")

    async def _listen(self) -> Message:
        try:
            while (note := await self._channel.read())["op"] == Op.NOTICE:
                self.preempted = True
        except OSError:
            note = message(Op.LOST, reason=DISCONNECTED)
        if any(note.get("setback") in setbacks for setbacks in self._survivable):
            self.setback = note["setback"]
        elif note["op"] == Op.LOST:
            self._channel.hang_up()
        return note

    async def _while_held(self, steps: Coroutine[Any, Any, T]) -> T:
        work = asyncio.create_task(steps)
        try:
            await asyncio.wait([work, self.last_word], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                return work.result()
            raise await self.ended()
        finally:
            work.cancel()
