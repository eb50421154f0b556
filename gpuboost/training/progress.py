"""The progress bar, and the messages that feed it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

Metrics: TypeAlias = dict[str, dict[str, float]]
Update: TypeAlias = tuple[int, Metrics]  # Rounds done, and the last one's metrics.

_SECONDS_BETWEEN_UPDATES = 0.1


class Throttle:
    """A GPU finishes rounds far faster than anyone reads them."""

    def __init__(self, send: Callable[[Update], None] | None) -> None:
        self._send = send
        self._sent_at = -math.inf
        self._unsent: Update | None = None

    def __call__(self, number: int, metrics: Metrics) -> None:
        self._unsent = (number + 1, metrics)
        if time.monotonic() - self._sent_at >= _SECONDS_BETWEEN_UPDATES:
            self.flush()

    def flush(self) -> None:
        if self._send and self._unsent:
            self._send(self._unsent)
        self._sent_at, self._unsent = time.monotonic(), None


class Bar:
    def __init__(self, progress: Progress, rounds: int) -> None:
        self._progress = progress
        self._task = progress.add_task("", total=rounds, metrics="")

    def say(self, phase: str) -> None:
        self._progress.update(self._task, description=phase)

    def update(self, update: Any) -> None:
        done, metrics = update
        shown = [
            f"{name}-{metric} {value:.5g}"
            for name, values in metrics.items()
            for metric, value in values.items()
        ]
        self._progress.update(self._task, description="training", completed=done, metrics="  ".join(shown))


@contextmanager
def progress_bar(wanted: bool | None, rounds: int) -> Iterator[Bar | None]:
    """By default there is a bar only where somebody is watching."""
    if not (Console(stderr=True).is_terminal if wanted is None else wanted):
        yield None
        return
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[metrics]}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        yield Bar(progress, rounds)
