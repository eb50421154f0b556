"""One rank's part in a job: load the rows, bin them, and grow the trees."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpuboost.data.binning.external_memory import StorageTier
from gpuboost.engine.binned_dataset import BinnedDataset
from gpuboost.engine.context import open_context
from gpuboost.engine.dataset_cache import open_dataset, open_job_budget
from gpuboost.engine.job import Job, RankResult, TrainingRank
from gpuboost.engine.job_size import JobSize, RanksReady
from gpuboost.engine.learner import Trainer
from gpuboost.engine.load import load
from gpuboost.engine.tree_batches import TreeBatchSender
from gpuboost.errors import TrainingError
from gpuboost.runtime.budget import MemoryBudget
from gpuboost.runtime.cpu.interruptible import InterruptibleThreads

_NO_SECONDS = {"loading": 0.0, "binning": 0.0, "training": 0.0}


def fit(job: Job, rank: TrainingRank) -> RankResult:
    """Run one attempt at `job`. Rank 0 sends the driver a `TreeBatch` about ten times a second at most.

    If the driver stops it early, `rank.ask` says whether that is only a pause.
    """
    with open_job_budget(job, rank) as budget:
        if job.resumption and not job.resumption.earlier:
            return _check_data(job, rank, budget)
        reports_size = job.reports_size and rank.comm.rank == 0
        memory = budget.device_bytes() if reports_size else 0
        with open_dataset(job, rank, budget, must_fit=job.must_fit) as dataset:
            if reports_size:
                size = JobSize.of(job, dataset)
                fewest = size.fewest_ranks(rank.device, memory, rank.comm.size - 1)
                rank.send(RanksReady(size.workload, fewest, rank.threads_for(job)))
            start = time.perf_counter()
            result = _train(job, rank, dataset, budget)
        # Freeing the graphs and the buffers is part of the cost of training.
        return replace(result, seconds=result.seconds | {"training": time.perf_counter() - start})


def _train(job: Job, rank: TrainingRank, dataset: BinnedDataset, budget: MemoryBudget) -> RankResult:
    with open_context(
        job, rank, dataset, partial(dataset.spare_bytes, budget), rank.threads_for(job)
    ) as context:
        trainer = job.learner.trainer(context)
        sender, is_paused = _grow(job, rank, trainer)
        if job.learner.needs_raw_rows:  # `finish` is then a long pass, which any later attempt repeats.
            sender.send()
        # Otherwise the last rounds wait for its checks, so that no checkpoint looks complete without them.
        last_batch = sender.take()
        try:
            extras = () if is_paused else trainer.finish()
        except TrainingError:
            # A callback may yet stop the job before the rounds at fault, however fast they were grown.
            if rank.comm.rank == 0 and len(last_batch.rounds) > 1:
                rank.send(last_batch.until(last_batch.rounds.stop - 1))
            raise
    return RankResult(
        last_batch=last_batch if rank.comm.rank == 0 else None,
        extras=extras,
        rows=dataset.raw.rows[0].local_rows,
        seconds=_NO_SECONDS | dataset.seconds,
        pages=dataset.plan.pages,
        warnings=dataset.raw.warnings_for(context.task),
        bytes_moved=dataset.bytes_moved + trainer.bytes_moved,
        is_paused=is_paused,
    )


def _grow(job: Job, rank: TrainingRank, trainer: Trainer) -> tuple[TreeBatchSender, bool]:
    """Grow rounds until the last one, early stopping, or the driver's request to stop. Say if it pauses."""
    earlier, is_stopped = job.earlier_rounds, False
    numbers = range(earlier.rounds.stop if earlier else 0, job.learner.rounds)
    early_stopping = job.learner.early_stopping(earlier.history if earlier else {})
    send = rank.send if rank.comm.rank == 0 else lambda batch: None
    sender = TreeBatchSender(trainer.header, trainer.export, numbers.start, send)

    def talk_to_driver() -> None:
        nonlocal is_stopped
        sender.send_if_due()
        if job.is_stoppable:  # The ranks agree through their hosts, while the GPUs work.
            is_stopped = any(rank.comm.allgather(rank.is_stop_requested()))

    runs_to_end = early_stopping.patience is None and not job.is_stoppable
    try:
        for grown in trainer.grow(numbers, talk_to_driver, runs_to_end):
            sender.add(grown)
            early_stopping.add(grown.metrics)
            if early_stopping.should_stop:
                break
            if is_stopped and grown.rounds.stop < numbers.stop:
                return sender, rank.comm.broadcast(bool(rank.ask()) if rank.comm.rank == 0 else None)
    except BaseException:
        with suppress(Exception):  # The first error says more.
            sender.send()
        raise
    return sender, False


def _check_data(job: Job, rank: TrainingRank, budget: MemoryBudget) -> RankResult:
    """Load the rows of a job that has all its rounds, which raises if they are not the same rows."""
    start = time.perf_counter()
    raw = load(job, rank.inputs, rank.comm, InterruptibleThreads(rank.threads_for(job), rank.comm), budget)
    return RankResult(
        rows=raw.rows[0].local_rows,
        seconds=_NO_SECONDS | {"loading": time.perf_counter() - start},
        pages={tier.value: 0 for tier in StorageTier},
        warnings=raw.warnings,
        bytes_moved=raw.bytes_moved,
    )
