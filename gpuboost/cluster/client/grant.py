"""The workers that a lease has at one time, and what the scheduler says about them until they change."""

import asyncio
from collections.abc import Callable, Collection, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from distributed import Client

from gpuboost.cluster.client.connection import wait_on
from gpuboost.errors import ReservationError, ReservationLost
from scheduler_plugins.multiplexing import MultiplexedStream
from scheduler_plugins.policy import Interruption, SizeWish
from scheduler_plugins.progress import Stall
from scheduler_plugins.protocol import Message, Op, message

T = TypeVar("T")

DISCONNECTED = "the connection to the scheduler closed"
_CLIENT_CLOSED = "its client closed"
# The scheduler starts one run at a time, so further threads need no connection while they wait.
_MAX_OPEN_RUNS = 8


@dataclass(frozen=True)
class PendingResize:
    """A change of an elastic reservation's workers, which waits for its run to end."""

    size: int
    leaving: tuple[str, ...]  # Their addresses. None leave when it grows.


class ResizePending(ReservationError):
    """A job has stopped for a resize. `run_with_retries` catches it, and goes on with the new workers."""


class GrantedWorkers:
    """One grant of workers to a lease, which lasts until it is released, lost or resized."""

    def __init__(
        self,
        answer: Message,
        client: Client,
        stream: MultiplexedStream,
        survivable: list[tuple[Interruption, ...]],
        on_amended: Callable[[Message], None],
        on_resized: Callable[["GrantedWorkers", Message], None],
    ) -> None:
        """Call this on the client's event loop. `survivable` has an entry for each job that can resume."""
        self.client = client
        self.id: str = answer["id"]
        self.workers: tuple[str, ...] = tuple(answer["workers"])
        self.hosts: tuple[str, ...] = tuple(answer["hosts"])
        self.generation: int = answer["generation"]
        self.least: int = answer["least"]  # With `most`, the range that was asked for.
        self.most: int = answer["most"]
        self.is_elastic: bool = answer["elastic"]
        self.has_gpus: bool = answer["gpus"]
        self.gpu_memory: tuple[int | None, ...] = tuple(answer["gpu_memory"])  # Where it is known.
        self.gpu_fraction: float = answer["gpu_fraction"]  # 1, unless it is a fraction of one GPU.
        self.has_unlabelled_gpu: bool = answer["unlabelled_gpu"]
        self.left_out_warning: str | None = answer["left_out"]  # About workers that can never be granted.
        self.preempted = False
        self.released = False
        self.interruption: Interruption | None = None  # What ended it, if it can be renewed.
        self.interruption_was_planned = False  # The job cannot have caused it, as it can a worker's death.
        self.stall: Stall | None = None
        self.pending_resize: PendingResize | None = None
        self.successor: GrantedWorkers | None = None  # Set once it has been resized.
        self.run_slots = asyncio.Semaphore(_MAX_OPEN_RUNS)
        self._stream, self._survivable, self._on_amended = stream, survivable, on_amended
        self._on_resized = on_resized
        self._wish: SizeWish | None = None
        self._resize_is_void = asyncio.Event()
        self.final_message = asyncio.create_task(self._read_until_ended())

    @property
    def is_held(self) -> bool:
        return not self.released and not self.final_message.done()

    @property
    def resumes(self) -> bool:
        """Whether a job on these workers would resume after an interruption."""
        return bool(self._survivable)

    @property
    def reason(self) -> str:
        """Why the grant has ended."""
        if self.final_message.cancelled():  # With its client's event loop.
            return _CLIENT_CLOSED
        return self.final_message.result().get(
            "reason", "it was resized" if self.successor else "it was released"
        )

    def raise_if_over(self) -> None:
        """Raise `ReservationError` if the workers were released or lost."""
        if self.released:
            raise ReservationError(f"Reservation {self.id} was released. Reserve again.")
        if self.final_message.done():
            raise self._lost(self.reason)
        if self.client.status == "closed":
            raise self._lost(_CLIENT_CLOSED)

    def wait_on(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the client's event loop. Raises `ReservationLost` if the grant ends first."""
        try:
            self.raise_if_over()
        except ReservationError:
            coroutine.close()
            raise
        try:
            return wait_on(self.client, self._while_held(coroutine))
        except OSError as error:
            raise self._lost(DISCONNECTED) from error

    async def ended(self) -> ReservationLost:
        """Wait for the grant to end, and return the error that says why."""
        await asyncio.shield(self.final_message)
        return self._lost(self.reason)

    def wish_for(self, wish: SizeWish) -> None:
        """Send the wish, if it is new. Call this on the client's event loop."""
        if self.is_elastic and self.is_held and wish != self._wish:
            self._wish = wish
            fields = {"workers": int(wish.workers), "resize_seconds": float(wish.resize_seconds)}
            self._stream.send(message(Op.WISH, across_hosts=bool(wish.across_hosts), **fields))

    def pause(self) -> None:
        """Let the pending resize happen, and raise `ReservationLost` then. Return if it is called off."""

        async def until_void() -> None:
            if self.pending_resize:
                self._resize_is_void.clear()
                self._stream.send(message(Op.PAUSED, generation=self.generation))
                await self._resize_is_void.wait()

        self.wait_on(until_void())

    def trim(self, keep: Collection[str]) -> "GrantedWorkers":
        """Ask to give back all workers but these, and return the next grant."""

        async def until_ended() -> None:
            self._stream.send(message(Op.TRIM, keep=list(keep)))
            raise await self.ended()

        try:
            self.wait_on(until_ended())
        except ReservationLost:
            if self.successor is None:
                raise
        assert self.successor is not None
        return self.successor

    def _lost(self, reason: str) -> ReservationLost:
        return ReservationLost(f"Reservation {self.id} has ended: {reason}. Reserve again.")

    async def _read_until_ended(self) -> Message:
        try:
            while self._take_note(received := await self._stream.read()):
                pass
        except OSError:
            received = self._disconnection()
        if received["op"] == Op.RESIZED:
            self._hand_over(received)
        elif any(received.get("interruption") in interruptions for interruptions in self._survivable):
            self.interruption, self.interruption_was_planned = received["interruption"], received["planned"]
        else:
            self._stream.close()
        self.stall = None
        return received

    def _take_note(self, received: Message) -> bool:
        """Act on a message. Return False if it is the grant's last."""
        match received["op"]:
            case Op.NOTICE:
                self.preempted = True
            case Op.AMENDED:
                self._on_amended(received["changes"])
            case Op.STALLED:
                self.stall = received["stall"] and Stall(**received["stall"])
            case Op.RESIZE_NOTICE:
                change = received["joining"] - len(received["leaving"])
                resize = PendingResize(len(self.workers) + change, tuple(received["leaving"]))
                self.pending_resize = resize if change else None
                if not change:
                    self._resize_is_void.set()
            case _:
                return False
        return True

    def _hand_over(self, resized: Message) -> None:
        successor = GrantedWorkers(
            resized, self.client, self._stream, self._survivable, self._on_amended, self._on_resized
        )
        successor.preempted, successor.released = self.preempted, self.released
        self._on_resized(successor, resized)
        self.successor = successor

    def _disconnection(self) -> Message:
        """Return what stands in for the scheduler's last message, if the stream breaks before that."""
        if self.client.status in ("closing", "closed"):
            return message(Op.LOST, reason=_CLIENT_CLOSED)
        interruption = "preemption" if self.preempted else "fault"
        return message(Op.LOST, reason=DISCONNECTED, interruption=interruption, planned=True)

    async def _while_held(self, coroutine: Coroutine[Any, Any, T]) -> T:
        work = asyncio.create_task(coroutine)
        try:
            await asyncio.wait([work, self.final_message], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                try:
                    return work.result()
                except OSError:
                    if not self.final_message.done():  # Another connection to the scheduler broke first.
                        self._stream.close()
            raise await self.ended()
        finally:
            work.cancel()
