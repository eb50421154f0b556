"""The search coordinator, which gets trials run whatever becomes of single trials and single workers."""

import logging
import math
import secrets
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

from gpuboost.cluster import Reservation, SizeWish, elastic_range_of, pending_resize, wishing
from gpuboost.cluster.serialize import picklable_error
from gpuboost.cluster.worker.job import PartitionLost
from gpuboost.data.diagnostics import warn
from gpuboost.engine.binned_dataset import DatasetTooLarge
from gpuboost.engine.early_stopping import Metrics
from gpuboost.engine.job import DatasetSpec, Job, TrainingRank
from gpuboost.engine.learner import Learner
from gpuboost.engine.model_header import DatasetChecksums
from gpuboost.errors import DataError, GPUBoostError, ReservationError, TrainingError
from gpuboost.model.report import Report
from gpuboost.search.trial import Trial, TrialFailure, TrialResult
from gpuboost.search.trial_queue import TrialQueue, divide, regroup
from gpuboost.search.worker import DataSummary, GroupReady, TrialSet, run_trials
from gpuboost.training.executor import Executor, WorkerGroup
from gpuboost.training.executor_spec import ExecutorSpec
from gpuboost.training.inputs import Datasets, Inputs
from gpuboost.training.progress import Progress, showing_progress
from gpuboost.training.size_choice import Demand
from gpuboost.training.train import DatasetOfClasses
from gpuboost.validation import integer

logger = logging.getLogger("gpuboost")

OnResult = Callable[[Trial, TrialResult | Exception], None]

_MAX_FITS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """How a search uses its workers."""

    # For choosing their number: about how many fits there will be, and a typical one.
    fits: int
    learner: Learner
    fits_at_once: int | None = None
    workers_per_fit: int | None = None
    keep_data: bool = False
    fold_evals: tuple[str, ...] = ()  # The masks of each fold whose metrics are taken after every round.
    wants_training_margins: bool = False
    wants_checksums: bool = False  # Even of rows in this process.
    progress: bool | None = None
    progress_unit: str = "rounds"
    device: str | None = None

    def __post_init__(self) -> None:
        for name, maximum in (("fits_at_once", _MAX_FITS_AT_ONCE), ("workers_per_fit", math.inf)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, integer(1, maximum)(name, value))


@contextmanager
def open_search(
    executor_spec: ExecutorSpec, datasets: Datasets, options: SearchOptions
) -> Iterator["SearchCoordinator"]:
    """Open the data and the executor, and free the workers' bins afterwards unless they are to be kept."""
    inputs = datasets.open(executor_spec.expected_ranks, with_key=options.keep_data)
    spec = _spec_of(datasets, inputs, options)
    demand = Demand(Job(options.learner, spec), options.fits, options.workers_per_fit)
    with (
        showing_progress(options.progress, 0, options.progress_unit) as progress,
        executor_spec.open(inputs, demand, options.device, progress) as executor,
    ):
        try:
            yield SearchCoordinator(executor, spec, inputs.cells, options, progress)
        finally:
            if isinstance(executor_spec.client, Reservation) and not options.keep_data:
                with suppress(GPUBoostError):  # The reservation has ended, and taken the bins with it.
                    executor.clear_cache()


def _spec_of(datasets: Datasets, inputs: Inputs, options: SearchOptions) -> DatasetSpec:
    return DatasetSpec(
        inputs.roles,
        evals=inputs.evals,
        has_classes=isinstance(datasets.all[0], DatasetOfClasses),
        # What is not in this process is read by each worker group for itself, and again after a fault.
        has_checksums=options.wants_checksums or not inputs.is_in_memory,
        cache_key=inputs.key or secrets.token_hex(16),
        has_folds=True,
        fold_evals=options.fold_evals,
        wants_training_margins=options.wants_training_margins,
    )


class SearchCoordinator:
    """Divides the workers into groups that each hold the data, hands out trials, and collects the results."""

    def __init__(
        self, executor: Executor, spec: DatasetSpec, values: int, options: SearchOptions, progress: Progress
    ) -> None:
        """`values` is the number of feature values in the data, as far as it is known."""
        self.executor, self.spec = executor, spec
        self._values, self._options, self._progress = values, options, progress
        self._queue = TrialQueue()
        self._ids = count(secrets.randbits(48))  # A cached dataset may hold rounds of an earlier search.
        self._group_size = options.workers_per_fit or 1
        self._faults_seen = self._finished_trials = self._rounds = self._bytes_moved = 0
        self._checksums: dict[Hashable, DatasetChecksums | None] = {}  # By binning key.
        self._warned: set[str] = set()
        self._groups: list[WorkerGroup] = []
        self._is_pausing = False  # For a resize, until the run ends.
        self._ready: dict[WorkerGroup, GroupReady] = {}
        self._seconds = {"loading": 0.0, "binning": 0.0}
        self._binning_key: Hashable = None  # Of the dataset that the workers hold.
        self._on_result: OnResult = lambda trial, result: None
        self._own_error: BaseException | None = None  # Raised in this process, not on a rank.

    def new_id(self) -> int:
        return next(self._ids)

    def expect_rounds(self, rounds: int) -> None:
        """Add to the progress bar's total."""
        self._progress.add_rounds(rounds)

    def count_rounds(self, rounds: int, metrics: Metrics | None = None) -> None:
        """Advance the progress bar."""
        self._rounds += rounds
        self._progress.update(self._rounds, metrics or {})

    @property
    def slots(self) -> int:
        """How many trials the workers could run at once, when they last had data."""
        return max(sum(ready.max_fits_at_once for ready in self._ready.values()), 1)

    def switch_to(self, datasets: Datasets) -> None:
        """Have later trials run on other rows. Their bins take the place of the present ones."""
        inputs = datasets.open(len(self.executor.workers))
        self.executor.set_inputs(inputs)
        self.spec, self._values = _spec_of(datasets, inputs, self._options), inputs.cells
        self._group_size, self._binning_key = self._options.workers_per_fit or 1, None
        self._checksums, self._seconds = {}, dict.fromkeys(self._seconds, 0.0)

    def summarize(self, learner: Learner) -> DataSummary:
        """Bin the data for `learner`, and return a summary of all rows."""
        self._queue.reset([])
        trial_set = TrialSet(learners=[learner], fits_at_once=self._options.fits_at_once, wants_summary=True)
        self._with_retries(partial(self._run_on_workers, trial_set, learner.for_binning()))
        summary = next(iter(self._ready.values())).summary
        assert summary is not None
        return summary

    def run(self, trials: Sequence[Trial], on_result: OnResult) -> None:
        """Run the trials. `on_result` is called once for each, and what it raises ends the search."""
        by_binning: dict[Hashable, list[Trial]] = {self._binning_key: []}  # The present bins come first.
        for trial in trials:
            by_binning.setdefault(trial.learner.binning_key, []).append(trial)
        self._on_result = on_result
        for alike in filter(None, by_binning.values()):
            self._queue.reset(alike)
            self._with_retries(partial(self._run_unfinished, alike))

    def report(self, training_seconds: float, trial: Trial | None = None) -> Report:
        """Return the report for a trial's model, or for a model that all worker groups have made."""
        groups = [self._queue.group_of(trial.id)] if trial else list(self._ready)
        ready, retries = [self._ready[group] for group in groups], self.executor.retries
        return Report(
            workers=[worker for group in groups for worker in group if worker],
            rows_per_worker=[rows for one in ready for rows in one.rows_by_rank],
            bytes_moved=self.executor.bytes_moved + self._bytes_moved,
            device=self.executor.device,
            seconds={"reserving": retries.seconds_waited, **self._seconds, "training": training_seconds},
            restarts=retries.restarts,
            pages={tier: sum(one.pages[tier] for one in ready) for tier in ready[0].pages},
            resizes=retries.resizes,
            sizing=self.executor.sizing,
        )

    def _with_retries(self, work: Callable[[], None]) -> None:
        self.executor.with_retries(work, lambda: self._finished_trials)

    def _run_unfinished(self, trials: Sequence[Trial]) -> None:
        self._fail_trials_that_kill_workers()
        trial_set = TrialSet(
            learners=list({id(one.learner): one.learner for one in trials}.values()),
            trials={one.id: one for one in trials},
            fits_at_once=self._options.fits_at_once,
        )
        while waiting := list(self._queue.unfinished.values()):
            binned_for, finished_before = waiting[0].learner.for_binning(), self._finished_trials
            try:
                self._run_on_workers(trial_set, binned_for)
            except (ReservationError, PartitionLost, DatasetTooLarge):
                raise
            except Exception as error:
                is_stuck = self._finished_trials == finished_before
                if error is self._own_error or (is_stuck and self._queue.has_running):
                    raise
                if is_stuck:  # The data cannot be binned as these trials would have it.
                    for trial in (one for one in waiting if one.learner.for_binning() == binned_for):
                        self._finish(trial.id, error)

    def _run_on_workers(self, trial_set: TrialSet, binned_for: Learner) -> None:
        """Run on ever larger groups, until the bins fit in their memory or one group has all the workers."""
        self._binning_key, job = binned_for.binning_key, Job(binned_for, self.spec)
        while True:
            workers, size = self.executor.workers, self._min_group_size(binned_for)
            groups = (
                regroup(workers, self._groups, size) if self.executor.is_elastic else divide(workers, size)
            )
            has_all_workers = len(groups[0]) == len(workers)
            may_enlarge = self.executor.may_enlarge or not has_all_workers
            trial_set = replace(
                trial_set,
                must_fit=may_enlarge and not self._options.workers_per_fit,
                trials_per_group=math.ceil(len(self._queue.unfinished) / len(groups)),
            )
            self._queue.begin_run(groups)
            self._groups, self._ready, self._is_pausing = groups, {}, False
            if not self._rounds:
                self._progress.set_phase("loading")
            function = partial(_run_trials_remotely if self.executor.reservation else run_trials, trial_set)
            try:
                with self._wishing(size):
                    self.executor.run(
                        function, job, groups=groups, on_message=self._receive, on_query=self._take
                    )
                return
            except DatasetTooLarge as error:
                self._group_size = math.ceil(min(map(len, groups)) * error.args[0])
                if has_all_workers:
                    raise

    def _take(self, group: WorkerGroup) -> int | None:
        """Hand out no more trials once a resize waits, so that the run ends with the present fits."""
        reservation = self.executor.reservation
        self._is_pausing |= bool(reservation and pending_resize(reservation))
        return None if self._is_pausing else self._queue.take(group)

    def _wishing(self, group_size: int) -> AbstractContextManager[None]:
        """Have an elastic search ask for whole further groups, as far as the waiting trials repay them."""
        reservation = self.executor.reservation
        if not (reservation and (allowed := elastic_range_of(reservation))):
            return nullcontext()
        held, groups, used = len(reservation.workers), len(self._groups), sum(map(len, self._groups))
        most = groups + (allowed[1] - used) // group_size

        def wish() -> SizeWish | None:
            if self._is_pausing or len(ready := list(self._ready.values())) < groups:
                return None
            loading, at_once = sum(self._seconds.values()), min(one.max_fits_at_once for one in ready)
            more = self._queue.groups_that_pay(groups, most, at_once, loading) - groups
            return SizeWish(
                max(held, used + more * group_size), across_hosts=True, resize_seconds=round(loading)
            )

        return wishing(reservation, wish)

    def _min_group_size(self, learner: Learner) -> int:
        """A value's bin takes a byte at least, so smaller groups need not even be tried."""
        memory = min(filter(None, (self.executor.gpu_memory, learner.params.memory_limit)), default=math.inf)
        return self._options.workers_per_fit or max(self._group_size, math.ceil(self._values / memory))

    def _receive(self, group: WorkerGroup, message: GroupReady | TrialResult | TrialFailure) -> None:
        try:
            if isinstance(message, GroupReady):
                self._register(group, message)
            else:
                self._finish(message.trial, message.error if isinstance(message, TrialFailure) else message)
        except BaseException as error:
            self._own_error = error
            raise

    def _register(self, group: WorkerGroup, ready: GroupReady) -> None:
        if self._checksums.setdefault(self._binning_key, ready.checksums) != ready.checksums:
            raise DataError(
                "The data differed from one loading to the next, so scores cannot be compared. Leave its "
                "files alone during a search; if it is computed with random steps or a shuffle, persist it."
            )
        self._ready[group] = ready
        self._bytes_moved += ready.bytes_moved
        self._seconds |= {phase: max(took, self._seconds[phase]) for phase, took in ready.seconds.items()}
        where = ", ".join(group) or "this process"
        if ready.seconds:
            logger.debug("Binned the data on %s.", where)
        if self._queue.unfinished:
            at_once, threads = ready.fits_at_once, ready.threads_per_fit
            logger.debug("Fits at once on %s: %d, with %d threads each.", where, at_once, threads)
        for text in (text for text in ready.warnings if text not in self._warned):
            self._warned.add(text)
            warn(text)

    def _finish(self, id: int, result: TrialResult | Exception) -> None:
        if trial := self._queue.finish(id):
            self._finished_trials += 1
            self._on_result(trial, result)

    def _fail_trials_that_kill_workers(self) -> None:
        if self._faults_seen < self.executor.retries.faults:
            self._faults_seen = self.executor.retries.faults
            for id in self._queue.count_deaths(self.executor.workers):
                advice = "It may use too much memory: see the workers' logs."
                self._finish(id, TrainingError(f"Worker after worker died while it ran this fit. {advice}"))


def _run_trials_remotely(trial_set: TrialSet, job: Job, rank: TrainingRank) -> None:
    """Run trials on a worker, from where a trial's error must survive pickling."""

    def send(message: Any) -> None:
        is_failure = isinstance(message, TrialFailure)
        rank.send(replace(message, error=picklable_error(message.error)) if is_failure else message)

    run_trials(trial_set, job, replace(rank, send=send))
