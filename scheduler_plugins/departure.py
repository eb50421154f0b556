"""Seeing an ended reservation's tasks off its workers."""

import asyncio
from collections.abc import Callable, Collection, Iterator

from distributed.scheduler import TaskState

from scheduler_plugins.internals import Tasks


class Departure:
    def __init__(
        self,
        workers: Collection[str],
        runs: range,
        tasks: Tasks,
        expel: Callable[[list[TaskState], str], None],
    ) -> None:
        self.workers = workers  # Those that were sent a task.
        self.forced = False
        self._runs = runs
        self._tasks = tasks
        self._expel = expel

    def force(self, reason: str, *, seceded: bool) -> None:
        """Cancel what is still on the workers."""
        if not self.forced:
            self.forced = True
            assigned = (self._tasks.assigned(at, self._runs, seceded=seceded) for at in self.workers)
            self._expel([task for tasks in assigned for task in tasks], reason)

    async def finished(self, address: str) -> None:
        """Returns once nobody waits for the result of a task that the holder left on this worker."""
        pauses = _pauses()
        while not self.forced and self._tasks.assigned(address, self._runs, seceded=False):
            await asyncio.sleep(next(pauses))

    async def stopped(self, address: str) -> None:
        """Returns once the worker itself says that the threads of the holder's cancelled tasks have left."""
        pauses = _pauses()
        while await self._tasks.abandoned(address, self._runs, seceded=self.forced):
            await asyncio.sleep(next(pauses))


def _pauses() -> Iterator[float]:
    # Polled, since a hook on transitions would cost every task of the cluster.
    seconds = 0.002
    while True:
        yield seconds
        seconds = min(2 * seconds, 0.1)
