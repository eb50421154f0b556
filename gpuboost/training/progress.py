"""The progress bar, and news of a wait."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from gpuboost.cluster import clock_time
from gpuboost.engine.stopping import Metrics

logger = logging.getLogger("gpuboost")

_SECONDS_BETWEEN_LOGS = 60.0


class WaitLog:
    """For a job that has no bar."""

    def __init__(self) -> None:
        self._logged_at = -math.inf

    def wait(self, reason: str, seconds: float | None) -> None:
        if time.monotonic() - self._logged_at >= _SECONDS_BETWEEN_LOGS:
            self._logged_at = time.monotonic()
            logger.warning("Waiting for workers: %s", _news(reason, seconds))


def _news(reason: str, seconds: float | None) -> str:
    if seconds is None:
        return f"{reason}."
    return f"{reason}. Expected to start by {clock_time(time.time() + seconds)}."


class Bar:
    def __init__(self, progress: Progress, rounds: int) -> None:
        self._progress = progress
        self._task = progress.add_task("", total=rounds, metrics="")

    def say(self, phase: str) -> None:
        self._progress.update(self._task, description=phase, metrics="")

    def wait(self, reason: str, seconds: float | None) -> None:
        self._progress.update(self._task, description="waiting", metrics=_news(reason, seconds))

    def update(self, done: int, metrics: Metrics) -> None:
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
        TextColumn("{task.fields[metrics]}", markup=False, table_column=Column(overflow="fold")),
    )
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        yield Bar(progress, rounds)
