"""Which trials wait, and which gang has which."""

from collections import Counter
from collections.abc import Collection, Sequence
from threading import Lock
from typing import TypeAlias

from gpuboost.engine.trials import Trial

Crew: TypeAlias = tuple[str, ...]  # A gang's workers.

_MOST_DEATHS = 3
_DEEPEST = 12


class Board:
    """A trial that has begun waits for the gang that holds its rounds, as long as that gang exists."""

    def __init__(self) -> None:
        self.open: dict[int, Trial] = {}
        self._waiting: list[int] = []
        self._running: set[int] = set()
        self._owners: dict[int, Crew] = {}
        self._deaths: Counter[int] = Counter()
        self._lock = Lock()

    def post(self, trials: Sequence[Trial]) -> None:
        """The longest go first, so that the workers finish together."""
        self.open = {trial.id: trial for trial in sorted(trials, key=_length, reverse=True)}

    def begin_run(self, crews: Collection[Crew]) -> None:
        self._owners = {id: crew for id, crew in self._owners.items() if crew in crews}
        self._waiting, self._running = sorted(self.open, key=lambda id: id not in self._owners), set()

    def take(self, crew: Crew) -> int | None:
        with self._lock:
            for id in self._waiting:
                if self._owners.setdefault(id, crew) == crew:
                    self._waiting.remove(id)
                    self._running.add(id)
                    return id
        return None

    @property
    def has_begun(self) -> bool:
        """Whether a trial of this run is under way."""
        return bool(self._running)

    def owner(self, id: int) -> Crew:
        return self._owners[id]

    def close(self, id: int) -> Trial | None:
        """`None` if it was closed before."""
        self._running.discard(id)
        return self.open.pop(id, None)

    def note_deaths(self, alive: Collection[str]) -> list[int]:
        """Returns the trials that have now been running on too many workers as those died."""
        lost = [id for id in self._running if not set(self._owners[id]) <= set(alive)]
        self._deaths.update(lost)
        return [id for id in lost if self._deaths[id] >= _MOST_DEATHS]


def _length(trial: Trial) -> int:
    return trial.stops[-1] * min(trial.job.params.max_depth or _DEEPEST, _DEEPEST)
