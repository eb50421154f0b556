"""`checkpoint=`: fills a job's journal from a file, and keeps the file up to date."""

import json
import math
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import Any

import dask.config
from dask.utils import parse_timedelta

from gpuboost.engine.basis import DataChanged
from gpuboost.engine.fit import Job
from gpuboost.engine.params import Params
from gpuboost.errors import DataError
from gpuboost.training.checkpoint_file import CheckpointFile
from gpuboost.training.checkpoint_format import Saved, from_bytes, to_bytes
from gpuboost.training.journal import Journal

_INTERVAL_SETTING, _DEFAULT_INTERVAL = "gpuboost.checkpoint-interval", "30s"
_WITHOUT_EFFECT_ON_THE_MODEL = ("device", "nthread")


@contextmanager
def checkpointing(url: str | os.PathLike[str] | None, job: Job, journal: Journal) -> Iterator[None]:
    if url is None:
        yield
        return
    interval, checkpoint = _interval(), _Checkpoint(CheckpointFile(url), job, journal)
    checkpoint.open()
    resumed_rounds = journal.rounds
    try:
        with checkpoint.saving_every(interval):
            yield
    except DataChanged as error:
        if journal.rounds > resumed_rounds or not resumed_rounds:
            raise
        raise checkpoint.refusal(f"it was made from other data: {error.args[0]}") from None


class _Checkpoint:
    def __init__(self, file: CheckpointFile, job: Job, journal: Journal) -> None:
        self._file, self._job, self._journal = file, job, journal
        self._settings = _settings(job.params, job.patience, list(job.evals))
        self._saved_rounds = 0

    def open(self) -> None:
        if (data := self._file.read()) is not None:
            try:
                saved = from_bytes(data)
            except DataError as error:
                raise self.refusal(str(error)) from error
            if differences := _differences(saved.settings, self._settings):
                raise self.refusal(f"it was made with other parameters: {'; '.join(differences)}")
            self._saved_rounds = len(saved.whole.rounds)
            self._journal.add(saved.whole.until(self._job.rounds))
        self._file.require_writable()

    def refusal(self, fault: str) -> DataError:
        return DataError(
            f"Cannot resume from the checkpoint {self._file.url}: {fault}. It is left as it is. "
            "To start afresh, delete it or choose another name."
        )

    @contextmanager
    def saving_every(self, seconds: float) -> Iterator[None]:
        """In a thread of its own, so that a slow store holds up no round. It also saves at the end."""
        is_over = threading.Event()

        def save_until_over() -> None:
            while not is_over.wait(seconds):
                self._save()

        thread = threading.Thread(target=save_until_over, name="gpuboost-checkpoint", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()
            self._save()

    def _save(self) -> None:
        """A failure must neither end the job nor hide its model or its own error."""
        if self._journal.rounds <= self._saved_rounds:
            return
        whole = self._journal.whole()
        try:
            self._file.write(to_bytes(Saved(self._settings, whole)))
        except DataError as error:
            warnings.warn(f"The latest rounds are not saved. {error}", stacklevel=1)
        else:
            self._saved_rounds = len(whole.rounds)


def _settings(params: Params, patience: int | None, evals: list[str]) -> dict[str, Any]:
    """All that decides the model or its history, as JSON gives it back."""
    deciding = {k: v for k, v in asdict(params).items() if k not in _WITHOUT_EFFECT_ON_THE_MODEL}
    return json.loads(json.dumps({**deciding, "early_stopping_rounds": patience, "evals": evals}))


def _differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    before = _settings(Params(), None, []) | saved  # A parameter newer than the file had its default.
    return [
        f"{name} was {value!r} and is {now.get(name)!r}"
        for name, value in before.items()
        if value != now.get(name)
    ]


def _interval() -> float:
    given = dask.config.get(_INTERVAL_SETTING, _DEFAULT_INTERVAL)
    with suppress(ValueError, TypeError, LookupError, AttributeError):
        if 0 < (seconds := float(parse_timedelta(given))) < math.inf:
            return min(seconds, threading.TIMEOUT_MAX)
    raise DataError(f'{_INTERVAL_SETTING} must be a positive duration, such as "30s"; got {given!r}.')
