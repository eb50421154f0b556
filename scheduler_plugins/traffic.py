"""Counting the bytes that one job's tasks move between workers."""

from collections.abc import Iterable

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from scheduler_plugins.internals import is_shuffle_barrier


class Traffic:
    def __init__(self, n_workers: int) -> None:
        self.nbytes = 0
        self._n_workers = n_workers
        self._fetched: set[tuple[Key, str]] = set()
        self._watched: set[Key] = set()

    def watch(self, tasks: Iterable[TaskState]) -> None:
        self._watched.update(task.key for task in tasks)

    def count(self, task: TaskState, worker: WorkerState) -> None:
        if task.key not in self._watched:
            return
        if is_shuffle_barrier(task.run_spec):
            self._count_shuffle(task)
            return
        for source in task.dependencies:
            if worker not in (source.who_has or ()) and (source.key, worker.address) not in self._fetched:
                self._fetched.add((source.key, worker.address))
                self.nbytes += source.get_nbytes()

    def _count_shuffle(self, barrier: TaskState) -> None:
        # An estimate: a P2P shuffle bypasses Dask's transfers, and one row in n stays where it is.
        sources = {source for sender in barrier.dependencies for source in sender.dependencies}
        shuffled = sum(source.get_nbytes() for source in sources)
        self.nbytes += shuffled * (self._n_workers - 1) // self._n_workers
