"""Resumes a job from its checkpoint, and keeps the checkpoint up to date while the job runs."""

import logging
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import dask.config
from dask.utils import parse_timedelta

from gpuboost.data.roles import names_in
from gpuboost.engine.model_header import DataChanged
from gpuboost.engine.tree_batches import TreeBatch
from gpuboost.errors import DataError
from gpuboost.objectives import objective_for
from gpuboost.training.checkpoint.file import CheckpointFile
from gpuboost.training.checkpoint.format import Checkpoint, TableVersions, from_bytes, to_bytes
from gpuboost.training.checkpoint.settings import adapted_to, differences, function_hashes, settings_of
from gpuboost.training.state import TrainingState

logger = logging.getLogger(__name__)

_INTERVAL_SETTING, _DEFAULT_INTERVAL = "gpuboost.checkpoint-interval", "30s"


class CheckpointMismatch(DataError):
    """A checkpoint is damaged or is another job's. The arguments are its URL and what is wrong."""

    def __str__(self) -> str:
        url, fault = self.args
        return (
            f"Cannot resume from the checkpoint {url}: {fault}. It is left as it is. "
            "To start afresh, delete it or choose another name."
        )


@contextmanager
def checkpointing(
    url: str | os.PathLike[str] | None,
    state: TrainingState,
    restore: Callable[[TreeBatch], None],
    tables: TableVersions,
) -> Iterator[None]:
    """Pass the rounds that are saved at `url` to `restore`, and keep saving those of `state` there."""
    if url is None:
        yield
        return
    assert state.job.data.has_checksums, "A job with a checkpoint needs DatasetSpec(has_checksums=True)."
    interval, checkpointer = _interval(), _Checkpointer(CheckpointFile(url), state, tables)
    checkpointer.open(restore)
    if resumed_rounds := state.rounds:
        logger.info("Resuming after round %d, from the checkpoint", resumed_rounds)
    try:
        with checkpointer.saving_every(interval):
            yield
    except DataChanged as error:
        if state.rounds > resumed_rounds or not resumed_rounds:
            raise
        raise checkpointer.refusal(f"it was made from other data: {error.args[0]}") from None


class _Checkpointer:
    """Keeps one checkpoint file in step with a job's state."""

    def __init__(self, file: CheckpointFile, state: TrainingState, tables: TableVersions) -> None:
        self._file, self._job, self._state, self._tables = file, state.job, state, tables
        self._functions = function_hashes(state.job)
        self._saved_rounds = 0

    def open(self, restore: Callable[[TreeBatch], None]) -> None:
        if (data := self._file.read()) is not None:
            try:
                saved = from_bytes(data)
            except DataError as error:
                raise self.refusal(str(error)) from error
            self._job = self._state.job = adapted_to(saved, self._job)
            if found := differences(saved, self._job):
                raise self.refusal(f"it was made with other parameters: {'; '.join(found)}")
            self._saved_rounds = len(saved.batch.rounds)
            restore(self._with_own_settings(saved.batch.until(self._job.learner.rounds)))
        self._file.require_writable()

    def _with_own_settings(self, batch: TreeBatch) -> TreeBatch:
        """Complete the objective's settings, of which a stored model has only those that XGBoost stores."""
        assert batch.header is not None
        empty_model = batch.header.empty_model
        settings = objective_for(empty_model.ensemble.objective_name, self._job.learner.params.loss).settings
        empty_model = replace(empty_model, ensemble=replace(empty_model.ensemble, settings=settings))
        # A checkpoint of version 1 does not name the base margin's column.
        if (role := self._job.data.roles[0].base_margin) is not None:
            empty_model = replace(empty_model, schema=replace(empty_model.schema, base_margin=names_in(role)))
        return replace(batch, header=replace(batch.header, empty_model=empty_model))

    def _unchanged_functions(self) -> dict[str, dict[str, str]]:
        """Return the custom functions' hashes, less those of values that have changed during training.

        Such a value, like a count of calls, is state and not a setting, so it must not prevent resuming.
        """
        with suppress(RuntimeError):  # The training thread changed a container while it was being hashed.
            for name, now in function_hashes(self._job).items():
                self._functions[name] = dict(self._functions[name].items() & now.items())
        return self._functions

    def refusal(self, fault: str) -> CheckpointMismatch:
        return CheckpointMismatch(self._file.url, fault)

    @contextmanager
    def saving_every(self, seconds: float) -> Iterator[None]:
        """Save regularly and at the end. A thread does it, so that a slow store holds up no round."""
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
        """Save any new rounds. A failure must neither end the job nor hide its model or its own error."""
        if self._state.rounds <= self._saved_rounds:
            return
        batch = self._state.all_rounds()
        saved = Checkpoint(settings_of(self._job), batch, self._unchanged_functions(), tables=self._tables)
        try:
            self._file.write(to_bytes(saved))
        except DataError as error:
            warnings.warn(f"The latest rounds are not saved. {error}", stacklevel=1)
        else:
            self._saved_rounds = len(batch.rounds)


def _interval() -> float:
    given = dask.config.get(_INTERVAL_SETTING, _DEFAULT_INTERVAL)
    with suppress(ValueError, TypeError, LookupError, AttributeError):
        if 0 < (seconds := float(parse_timedelta(given))) < math.inf:
            return min(seconds, threading.TIMEOUT_MAX)
    raise DataError(f'{_INTERVAL_SETTING} must be a positive duration, such as "30s"; got {given!r}.')
