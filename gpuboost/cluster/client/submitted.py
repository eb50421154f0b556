"""What the process of a submitted function knows of its job, for the training calls that it makes."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from gpuboost.errors import ReservationLost
from scheduler_plugins.jobs.protocol import CHECKPOINT


class CurrentJob:
    """The job whose function this process runs, if it runs one."""

    def __init__(self) -> None:
        self.files: Path | None = None  # The folder whose checkpoints its worker sends to the scheduler.
        self.trainings: set[Path] = set()  # The checkpoints of the calls that are under way.
        self.has_lost_reservation = False  # Whether a training call has raised `ReservationLost`.
        self._numbers = count()

    @contextmanager
    def training(self) -> Iterator[Path | None]:
        """Yield the checkpoint of the job's next training call, or None outside a job.

        A job that starts again makes the same calls in the same order, so each finds its own.
        """
        if self.files is None:
            yield None
            return
        self.trainings.add(checkpoint := self.files / f"{CHECKPOINT}{next(self._numbers)}")
        try:
            yield checkpoint
        except ReservationLost:
            self.has_lost_reservation = True
            raise
        finally:
            self.trainings.remove(checkpoint)


current_job = CurrentJob()
