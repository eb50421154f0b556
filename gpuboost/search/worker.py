"""One rank's part in a search: it opens the binned dataset, and runs trials until none is left."""

import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from gpuboost.collective import Aborted
from gpuboost.data.schema import Schema
from gpuboost.engine.binned_dataset import BinnedDataset, estimate_for_all
from gpuboost.engine.context import open_context
from gpuboost.engine.dataset_cache import open_dataset, open_job_budget
from gpuboost.engine.folds import query_starts
from gpuboost.engine.job import Job, TrainingRank
from gpuboost.engine.learner import Learner
from gpuboost.engine.model_header import DatasetChecksums
from gpuboost.engine.task import LearningTask
from gpuboost.errors import DataError
from gpuboost.runtime.cuda.sticky_errors import has_sticky_cuda_error
from gpuboost.runtime.tracebacks import clear_traceback_locals
from gpuboost.search.concurrent_fits import Send, max_fits_at_once, run_in_threads, useful_fits_at_once
from gpuboost.search.trial import Trial, TrialFailure, TrialResult, gather_rows, run_trial

_USABLE_PERCENT = 95  # Of a concurrent fit's memory. The rest is for what pools waste.


@dataclass(frozen=True, kw_only=True)
class TrialSet:
    """Trials that can share one binned dataset, and how the workers are to run them."""

    learners: Sequence[Learner]  # What memory is planned for.
    trials: Mapping[int, Trial] = field(default_factory=dict)
    fits_at_once: int | None = None
    trials_per_group: int = 1
    must_fit: bool = False  # Whether to raise `DatasetTooLarge` rather than use external memory.
    wants_summary: bool = False


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    """What the coordinator must know of all training rows to make folds, and to score margins."""

    labels: np.ndarray  # float32 [columns, rows], with each class as its number
    weight: np.ndarray | None
    query_starts: np.ndarray | None
    checksums: DatasetChecksums | None
    schema: Schema
    task: LearningTask  # Of the first learner.
    binned_pairs: tuple[tuple[int, ...], ...]  # Of categorical features.

    @property
    def rows(self) -> int:
        return self.labels.shape[1]

    @property
    def has_classes(self) -> bool:
        return self.task.classes is not None

    @property
    def mean_weight(self) -> float:
        """The mean over the rows that have any weight."""
        if self.weight is None:
            return 1.0
        return math.fsum(self.weight) / max(int(np.count_nonzero(self.weight)), 1)


@dataclass(frozen=True, kw_only=True)
class GroupReady:
    """A worker group's first message, once it has the binned dataset."""

    checksums: DatasetChecksums | None
    warnings: tuple[str, ...]
    rows_by_rank: list[int]
    pages: dict[str, int]
    seconds: dict[str, float]  # Empty if the dataset was cached.
    bytes_moved: int
    fits_at_once: int
    max_fits_at_once: int  # If there were trials enough.
    threads_per_fit: int
    summary: DataSummary | None


def run_trials(trial_set: TrialSet, job: Job, rank: TrainingRank) -> None:
    """Bin the data for `job`, and run each trial whose id the coordinator answers `rank.ask` with.

    It sends `GroupReady`, and then a `TrialResult` or a `TrialFailure` for each trial. After a failure in a
    group of several ranks or in external memory it raises too: only a new run is sure to be in step again.
    """
    with (
        open_job_budget(job, rank) as budget,
        open_dataset(
            job, rank, budget, other_learners=trial_set.learners, must_fit=trial_set.must_fit
        ) as dataset,
    ):
        for id in dataset.trial_rounds.keys() - trial_set.trials.keys():
            del dataset.trial_rounds[id]
        worker = _SearchWorker(trial_set, job, rank, dataset, dataset.spare_bytes(budget))
        ready = worker.ready()
        if rank.comm.rank == 0:
            rank.send(ready)
        if worker.fits_at_once == 1:
            worker.run(rank.send)
        else:
            limit = worker.bytes_per_fit if job.learner.params.memory_limit else None
            run_in_threads(worker.fits_at_once, worker.run, rank, limit)


class _SearchWorker:
    """Runs trials on one rank's dataset, in one thread or in several."""

    def __init__(
        self, trial_set: TrialSet, job: Job, rank: TrainingRank, dataset: BinnedDataset, spare_bytes: int
    ) -> None:
        self._trial_set, self._job, self._rank, self._dataset = trial_set, job, rank, dataset
        needs = estimate_for_all(
            job,
            trial_set.learners,
            dataset.raw,
            dataset.bin_columns,
            rank.device,
            rank.comm.size,
            spare_bytes,
        )
        self._max_fits_at_once = min(
            trial_set.fits_at_once or useful_fits_at_once(dataset, rank),
            max_fits_at_once(dataset, needs, spare_bytes, rank),
        )
        self.fits_at_once = min(self._max_fits_at_once, max(trial_set.trials_per_group, 1))
        self.bytes_per_fit = spare_bytes // self.fits_at_once
        self._threads = max(rank.threads // self.fits_at_once, 1)
        # Setting a fit up takes thousands of short calls to a GPU. Threads that make them at once spend their
        # time handing the interpreter to each other.
        self._setup_lock = threading.Lock() if rank.device == "cuda" else nullcontext()

    def ready(self) -> GroupReady:
        dataset, raw = self._dataset, self._dataset.raw
        own = (raw.rows[0].local_rows, dataset.plan.pages, dataset.bytes_moved)
        rows, pages, bytes_moved = zip(*self._rank.comm.allgather(own), strict=True)
        warnings = list(raw.warnings_for(raw.task))
        for learner in self._trial_set.learners:
            with suppress(DataError):  # Its trials will say so.
                warnings += raw.warnings_for(raw.task_for(learner))
        return GroupReady(
            checksums=raw.checksums,
            warnings=tuple(dict.fromkeys(warnings)),
            rows_by_rank=list(rows),
            pages={tier: sum(of_rank[tier] for of_rank in pages) for tier in pages[0]},
            seconds=dataset.seconds,
            bytes_moved=sum(bytes_moved),
            fits_at_once=self.fits_at_once,
            max_fits_at_once=self._max_fits_at_once,
            threads_per_fit=self._threads,
            summary=self._summary() if self._trial_set.wants_summary else None,
        )

    def run(self, send: Send) -> None:
        id = self._next_trial()
        while id is not None:
            trial = self._trial_set.trials[id]
            try:
                result = self._run_trial(trial)
            except Aborted:
                raise
            except Exception as error:
                self._fail(trial, error, send)
            else:
                if self._rank.comm.rank == 0:
                    send(result)
            id = self._next_trial()  # Only its answer shows that a fault has not swallowed the result.
            if not trial.may_continue:
                self._dataset.trial_rounds.pop(trial.id, None)

    def _next_trial(self) -> int | None:
        comm = self._rank.comm
        return comm.broadcast(self._rank.ask() if comm.rank == 0 else None)

    def _run_trial(self, trial: Trial) -> TrialResult:
        job, at_once = replace(self._job, learner=trial.learner), self.fits_at_once
        spare_bytes = self.bytes_per_fit if at_once == 1 else self.bytes_per_fit * _USABLE_PERCENT // 100
        threads = min(self._threads, self._rank.threads_for(job))
        with open_context(
            job,
            self._rank,
            self._dataset,
            lambda: spare_bytes,
            threads,
            fold=trial.fold,
            fits_at_once=at_once,
        ) as context:
            return run_trial(trial, context, self._setup_lock)

    def _fail(self, trial: Trial, error: Exception, send: Send) -> None:
        self._rank.comm.raise_if_aborted()  # Then that is the cause.
        if has_sticky_cuda_error():
            raise error
        self._dataset.trial_rounds.pop(trial.id, None)
        clear_traceback_locals(error)
        send(TrialFailure(trial.id, error))
        if self._rank.comm.size > 1 or not self._dataset.plan.trees.is_resident:
            raise error

    def _summary(self) -> DataSummary:
        dataset, comm = self._dataset, self._rank.comm
        raw, data = dataset.raw, dataset.binned[0]
        gather = partial(gather_rows, data=data, mask=None, backend=dataset.backend, comm=comm)
        weights = [page.weight[None] for page in data.pages if page.weight is not None]
        return DataSummary(
            labels=gather([page.labels for page in data.pages]),
            weight=gather(weights).ravel() if raw.rows[0].is_weighted else None,
            query_starts=query_starts(raw.rows[0], comm),
            checksums=raw.checksums,
            schema=raw.schema,
            task=raw.task_for(self._trial_set.learners[0]),
            binned_pairs=tuple(dataset.category_codes.keys if dataset.category_codes else ()),
        )
