"""The progress bar."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from gpuboost.engine.stopping import Metrics


class Bar:
    def __init__(self, progress: Progress, rounds: int) -> None:
        self._progress = progress
        self._task = progress.add_task("", total=rounds, metrics="")

    def say(self, phase: str) -> None:
        self._progress.update(self._task, description=phase)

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
        TextColumn("{task.fields[metrics]}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        yield Bar(progress, rounds)
