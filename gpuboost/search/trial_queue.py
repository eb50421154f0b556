"""The queue of a search's trials, and the groups of workers that take them."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import groupby, pairwise
from threading import Lock

from gpuboost.search.trial import Trial
from gpuboost.training.executor import WorkerGroup

_MAX_WORKER_DEATHS = 3  # Under one trial, before that trial is taken for their cause.
_MAX_COSTED_DEPTH = 12  # Deeper trees take about as long.
_TIMED_TRIALS = 32  # The latest, whose mean time the waiting ones are taken to need.
_MIN_SAVED_SECONDS = 1.0


class TrialQueue:
    """The unfinished trials. One that has begun waits for the group that holds its rounds, if any does."""

    def __init__(self) -> None:
        self.unfinished: dict[int, Trial] = {}
        self._waiting: list[int] = []
        self._running: dict[int, float] = {}  # When each was taken.
        self._groups: dict[int, WorkerGroup] = {}
        self._deaths: Counter[int] = Counter()
        self._lock = Lock()
        self._seconds: list[float] = []  # That the finished ones took.

    @property
    def has_running(self) -> bool:
        return bool(self._running)

    def reset(self, trials: Sequence[Trial]) -> None:
        """Queue these trials, the longest first, so that the workers finish together."""
        self.unfinished = {trial.id: trial for trial in sorted(trials, key=_cost, reverse=True)}

    def begin_run(self, groups: Collection[WorkerGroup]) -> None:
        with self._lock:
            self._groups = {id: group for id, group in self._groups.items() if group in groups}
            self._waiting, self._running = sorted(self.unfinished, key=lambda id: id not in self._groups), {}

    def take(self, group: WorkerGroup) -> int | None:
        """Return the id of the group's next trial, or None if none is left for it."""
        with self._lock:
            for id in self._waiting:
                if self._groups.setdefault(id, group) == group:
                    self._waiting.remove(id)
                    self._running[id] = time.monotonic()
                    return id
        return None

    def group_of(self, id: int) -> WorkerGroup:
        return self._groups[id]

    def finish(self, id: int) -> Trial | None:
        """Remove a trial and return it, or None if it had finished before."""
        with self._lock:
            if (taken_at := self._running.pop(id, None)) is not None:
                self._seconds.append(time.monotonic() - taken_at)
        return self.unfinished.pop(id, None)

    def groups_that_pay(self, groups: int, most: int, fits_at_once: int, load_seconds: float) -> int:
        """Return the fewest groups, from `groups` to `most`, that end the waiting trials soonest.

        More groups must repay their loading, and the wait for the running trials, with which a resize begins.
        """
        with self._lock:
            waiting = sum(id not in self._groups for id in self._waiting)
            so_far = time.monotonic() - min(self._running.values(), default=time.monotonic())
            seconds = statistics.fmean(self._seconds[-_TIMED_TRIALS:] or [so_far])

        def time_on(count: int) -> float:
            resizing = load_seconds + seconds / 2 + _MIN_SAVED_SECONDS if count > groups else 0
            return resizing + seconds * math.ceil(waiting / (count * fits_at_once))

        return min(range(groups, max(min(most, waiting), groups) + 1), key=time_on)

    def count_deaths(self, alive: Collection[str]) -> list[int]:
        """Count a death for each running trial that has lost a worker. Return those with too many."""
        lost = [id for id in self._running if not set(self._groups[id]) <= set(alive)]
        self._deaths.update(lost)
        return [id for id in lost if self._deaths[id] >= _MAX_WORKER_DEATHS]


def _cost(trial: Trial) -> int:
    return trial.stops[-1] * min(trial.learner.params.max_depth or _MAX_COSTED_DEPTH, _MAX_COSTED_DEPTH)


def divide(workers: Sequence[str], min_size: int) -> list[WorkerGroup]:
    """Make as many groups as there can be. Workers that are left over make some of them larger."""
    groups = max(len(workers) // min_size, 1)
    return [tuple(workers[a:b]) for a, b in pairwise(len(workers) * i // groups for i in range(groups + 1))]


def regroup(workers: Sequence[str], before: Collection[WorkerGroup], min_size: int) -> list[WorkerGroup]:
    """Divide an elastic search's workers, but keep the groups that are still whole, and so their bins.

    Workers that are too few for a group of their own are left out.
    """
    ranks = {worker: rank for rank, worker in enumerate(workers)}
    kept = {
        worker: group
        for group in before
        if len(group) >= min_size and tuple(workers[ranks.get(group[0], 0) :][: len(group)]) == group
        for worker in group
    }
    groups = []
    for group, members in groupby(workers, kept.get):
        others = list(members)
        groups += [group] if group else divide(others, min_size) if len(others) >= min_size else []
    return groups or divide(workers, min_size)
