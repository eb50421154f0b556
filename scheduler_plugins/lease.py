"""A reservation's life on the scheduler: its runs, and clearing its workers afterwards."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Scheduler
from distributed.comm import Comm

from scheduler_plugins import protocol
from scheduler_plugins.departure import Departure
from scheduler_plugins.fence import Fence
from scheduler_plugins.gang import Gang
from scheduler_plugins.policy import Ended, Event, Vacated
from scheduler_plugins.protocol import Message, Op

logger = logging.getLogger(__name__)

# The event loop holds tasks only weakly, and these outlive their lease.
_chores: set[asyncio.Task[None]] = set()


class Lease:
    def __init__(
        self,
        id: str,
        client: str,
        captures: bool,
        scheduler: Scheduler,
        fence: Fence,
        tell: Callable[[Event], None],
    ) -> None:
        loop = asyncio.get_running_loop()
        self.id = id
        self.client = client
        self.captures = captures
        self.workers: tuple[str, ...] = ()
        self.answer: asyncio.Future[Message] = loop.create_future()
        self.ended: asyncio.Future[str] = loop.create_future()  # With the reason.
        self.vacating: list[asyncio.Task[None]] = []
        self._scheduler = scheduler
        self._fence = fence
        self._tell = tell
        self._turn = asyncio.Lock()  # Held from a run's start until its last rank has left.
        self._gang: Gang | None = None
        self._departures: dict[str, asyncio.Task[None]] = {}  # Of the last run's ranks, by worker.
        self._gone: dict[str, asyncio.Event] = {}
        self._tasks: Departure | None = None
        self._restarted: set[str] = set()

    def grant(self, workers: tuple[str, ...], answer: Message) -> None:
        self.workers = workers
        self._gone = {address: asyncio.Event() for address in workers}
        self.answer.set_result(answer)

    def end(self, reason: str, *, released: bool = False) -> None:
        """Unless its holder `released` it, the holder's unfinished tasks are cancelled."""
        if self.ended.done():
            return
        self.ended.set_result(reason)
        if self._gang:
            self._gang.fail(Op.LOST, reason)
        self._tasks = self._fence.dismiss(self.id, None if released else reason)
        self._tell(Ended(self.id))
        self.vacating = [_spawn(self._vacate(address)) for address in self.workers]

    def force(self, reason: str) -> None:
        """Like `end`; and after a release, cancel the tasks that the workers are still waiting for."""
        self.end(reason)
        if self._tasks:
            self._tasks.force(reason, seceded=False)

    def worker_left(self, address: str) -> None:
        if address in self._gone:
            self._gone[address].set()

    async def run(self, client: Comm, jobs: list[Any]) -> None:
        """Hold the RUN conversation."""
        gang = Gang(self.id, self.workers, client, self._scheduler.rpc)
        listening = asyncio.create_task(_listen(client, gang))
        await self._turn.acquire()
        if self.ended.done():
            gang.fail(Op.LOST, self.ended.result())
        if not gang.outcome.done():
            self._gang = gang
            gang.start(jobs, self.end)
            self._departures = {at: _spawn(self._see_out(gang, at)) for at in self.workers}
        jobs.clear()  # They may hold rows.
        _spawn(self._pass_turn())
        with suppress(OSError):
            await client.write(await gang.outcome)
        await listening

    async def _pass_turn(self) -> None:
        try:
            await asyncio.gather(*self._departures.values())
        finally:
            self._gang = None
            self._turn.release()

    async def _see_out(self, gang: Gang, address: str) -> None:
        await gang.stopped.wait()
        await self._insist(gang.ranks[address], address)

    async def _vacate(self, address: str) -> None:
        if self._tasks and address in self._tasks.workers:
            await asyncio.gather(self._clear_ranks(address), self._clear_tasks(self._tasks, address))
        else:
            await self._clear_ranks(address)
        self._tell(Vacated(self.id, address))

    async def _clear_ranks(self, address: str) -> None:
        if address in self._departures:
            await self._departures[address]
            await self._insist(asyncio.create_task(self._forget_on(address)), address)

    async def _clear_tasks(self, tasks: Departure, address: str) -> None:
        await tasks.finished(address)
        await self._insist(asyncio.create_task(tasks.stopped(address)), address)

    async def _forget_on(self, address: str) -> None:
        """Returns once the worker itself says that no rank is left, or once it has left the cluster."""
        try:
            await getattr(self._scheduler.rpc(address), protocol.FORGET)(reservation=self.id)
        except Exception:
            await self._gone[address].wait()

    async def _insist(self, leaving: asyncio.Task[None], address: str) -> None:
        """Wait for the holder's code to leave a worker; failing that, restart the worker."""
        grace = parse_timedelta(dask.config.get("gpuboost.stop-grace", "30s"))
        gone = asyncio.create_task(self._gone[address].wait())
        done, _ = await asyncio.wait([leaving, gone], timeout=grace, return_when=asyncio.FIRST_COMPLETED)
        if not done and address not in self._restarted:
            self._restarted.add(address)
            reason = f"worker {address} was restarted, as its holder's code did not stop within {grace:g} s"
            logger.warning("Reservation %s: %s", self.id, reason)
            self.end(reason)
            await self._restart(address)
        leaving.cancel()
        gone.cancel()

    async def _restart(self, address: str) -> None:
        stimulus_id = f"gpuboost-restart-{self.id}"
        try:
            await self._scheduler.restart_workers([address], wait_for_workers=False, stimulus_id=stimulus_id)
        except Exception:
            logger.exception("Could not restart worker %s", address)
        await self._scheduler.remove_worker(address, stimulus_id=stimulus_id)


async def _listen(client: Comm, gang: Gang) -> None:
    try:
        while (note := await client.read())["op"] == Op.GIVE:
            gang.give(note["rank"], note.pop("parcel"))
    except Exception:
        client.abort()
    gang.fail(Op.FAILED, "the caller stopped the run")


def _spawn(chore: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(chore)
    _chores.add(task)
    task.add_done_callback(_chores.discard)
    return task
