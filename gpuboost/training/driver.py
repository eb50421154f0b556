"""The driver, which runs attempts at a job until the model is complete."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from gpuboost.cluster import JobResult, ResizePending
from gpuboost.cluster.client.submitted import current_job
from gpuboost.data.diagnostics import warn
from gpuboost.engine.boosting.divergence import LossDiverged
from gpuboost.engine.early_stopping import metrics_at
from gpuboost.engine.fit import fit
from gpuboost.engine.job import RankResult
from gpuboost.engine.job_size import RanksReady
from gpuboost.engine.tree_batches import RanksDisagree, TreeBatch
from gpuboost.errors import GPUBoostError, TrainingError
from gpuboost.model import Model
from gpuboost.model.report import Report
from gpuboost.training.callbacks import Callback, asks_to_stop
from gpuboost.training.checkpoint.checkpointer import CheckpointMismatch, checkpointing
from gpuboost.training.executor import Executor
from gpuboost.training.executor_spec import ExecutorSpec
from gpuboost.training.inputs import Inputs
from gpuboost.training.progress import Progress, showing_progress
from gpuboost.training.signals import DeferredTermination
from gpuboost.training.size_choice import Demand
from gpuboost.training.size_watch import SizeWatch
from gpuboost.training.state import TrainingState

logger = logging.getLogger("gpuboost")


def run_training(
    state: TrainingState,
    inputs: Inputs,
    executor_spec: ExecutorSpec,
    *,
    callbacks: Sequence[Callback] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Model:
    """Drive a job to its end from the calling process. A submitted job gets an automatic checkpoint."""
    drive = partial(_drive, state, inputs, executor_spec, callbacks, progress)
    with current_job.training() as automatic:
        if checkpoint is not None or automatic is None or not state.job.data.has_checksums:
            return drive(checkpoint)
        try:
            return drive(automatic)
        except CheckpointMismatch as error:
            logger.warning("Training starts afresh and not from its checkpoint, as %s.", error.args[1])
        automatic.unlink()
        state.clear()
        return drive(automatic)


def _drive(
    state: TrainingState,
    inputs: Inputs,
    executor_spec: ExecutorSpec,
    callbacks: Sequence[Callback],
    progress: bool | None,
    checkpoint: str | os.PathLike[str] | None,
) -> Model:
    """Run the attempts, with this process's signals and progress bar."""
    learner, driver = state.job.learner, Driver(state, callbacks)
    with (
        DeferredTermination(is_wanted=checkpoint is not None) as termination,
        checkpointing(checkpoint, state, restore=driver.add_rounds, tables=inputs.tables),
        termination.interrupting(),
        _attaching_model_to_errors(state),
        showing_progress(progress, learner.rounds, learner.round_name) as display,
    ):
        driver.raise_callback_error()  # From a round of the checkpoint.
        with executor_spec.open(inputs, Demand(state.job), learner.params.device, display) as executor:
            watch = SizeWatch(learner, inputs, executor.device, is_size_given=not executor_spec.is_auto)
            return driver.run(executor, display, watch)


class Driver:
    """Runs attempts on an executor. Each resumes from the rounds that earlier ones left in the state."""

    def __init__(self, state: TrainingState, callbacks: Sequence[Callback] = ()) -> None:
        self._state, self._callbacks = state, callbacks
        self._callback_error: Exception | None = None
        self._returned: list[Sequence[RankResult]] = []  # By attempt. Only a resize lets several return.

    def run(self, executor: Executor, progress: Progress, watch: SizeWatch) -> Model:
        """Return the finished model, after as many attempts as faults, preemptions and resizes take."""
        attempt = partial(self._attempt, executor, progress, watch)
        return executor.with_retries(lambda: self._run_until_stopped(attempt), lambda: self._state.rounds)

    def add_rounds(self, batch: TreeBatch) -> None:
        """Show each round to the callbacks, and keep the rounds up to the one at which they stop the job."""
        state = self._state
        if state.is_stopped:
            return
        last = self._call_callbacks(batch) if self._callbacks else None
        state.add(batch if last is None else batch.until(last + 1))
        state.is_stopped = last is not None

    def raise_callback_error(self) -> None:
        if self._callback_error is not None:
            raise self._callback_error

    def _run_until_stopped(self, attempt: Callable[[], Model]) -> Model:
        """Run an attempt. An error in rounds that a callback has dropped must not change the outcome."""
        was_stopped = self._state.is_stopped
        try:
            model = attempt()
        except Exception as error:
            if not self._is_moot(error, was_stopped):
                raise
            if isinstance(error, LossDiverged):  # Perhaps only in rounds that the callback has dropped.
                warn(str(error))
            model = None
        self.raise_callback_error()
        # After a moot error all rounds are there. One more attempt grows nothing, but gives the report.
        return model or attempt()

    def _is_moot(self, error: Exception, was_stopped: bool) -> bool:
        """Whether a callback had ended the job before the ranks ran into `error`."""
        if self._callback_error is not None:
            return True
        if was_stopped or not self._state.is_stopped:
            return False
        return isinstance(error, TrainingError) and not isinstance(error, RanksDisagree)

    def _attempt(self, executor: Executor, progress: Progress, watch: SizeWatch) -> Model:
        state = self._state

        def receive(batch: TreeBatch | RanksReady | None) -> bool:
            if isinstance(batch, RanksReady):
                watch.on_ready(batch)
                return False
            if batch:
                watch.on_rounds(batch.rounds.stop)
                self.add_rounds(batch)
            progress.update(state.rounds, state.last_metrics)
            return state.is_stopped

        progress.set_phase("loading")
        with watch.watching(executor.reservation) as is_watched:
            job = replace(
                state.remaining_job(),
                is_stoppable=state.job.is_stoppable or executor.is_elastic,
                must_fit=executor.may_enlarge,
                reports_size=is_watched,
            )
            done = executor.run(
                fit,
                job,
                on_message=lambda group, message: receive(message),
                on_query=lambda group: not state.is_stopped,  # Whether a stop is only a pause.
            )
        start, first = time.perf_counter(), done.results[0]
        receive(first.last_batch)
        self._returned.append(done.results)
        if first.is_paused and not state.is_stopped:
            raise ResizePending("The job has paused for a resize.")
        for message in first.warnings:
            warn(message)
        state.extras = [extra for rank in done.results for extra in rank.extras]
        report = _report(executor, done, self._returned)
        model = state.model(report)
        report.seconds["training"] += time.perf_counter() - start
        return model

    def _call_callbacks(self, batch: TreeBatch) -> int | None:
        """Return the round at which a callback has stopped the job, if any has."""
        first_round = self._state.job.learner.first_round
        for index, number in enumerate(batch.rounds):
            try:
                if asks_to_stop(self._callbacks, first_round + number, metrics_at(batch.history, index)):
                    return number
            except Exception as error:
                self._callback_error = error  # It is raised once the ranks have stopped, to avoid an abort.
                return number
        return None


def _report(executor: Executor, done: JobResult, attempts: Sequence[Sequence[RankResult]]) -> Report:
    ranks = attempts[-1]
    seconds = {
        phase: sum(max(rank.seconds[phase] for rank in attempt) for attempt in attempts)
        for phase in ranks[0].seconds
    }
    return Report(
        workers=done.workers,
        rows_per_worker=[rank.rows for rank in ranks],
        bytes_moved=executor.bytes_moved + sum(rank.bytes_moved for attempt in attempts for rank in attempt),
        device=executor.device,
        seconds={"reserving": executor.retries.seconds_waited, **seconds},
        restarts=executor.retries.restarts,
        pages={tier: sum(rank.pages[tier] for rank in ranks) for tier in ranks[0].pages},
        resizes=executor.retries.resizes,
        sizing=executor.sizing,
    )


@contextmanager
def _attaching_model_to_errors(state: TrainingState) -> Iterator[None]:
    try:
        yield
    except GPUBoostError as error:
        error.model = state.model() if state.rounds else None
        raise
