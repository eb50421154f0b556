"""The context of one fit: the dataset, and the memory and backend that the fit has to itself."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from gpuboost.collective import Communicator
from gpuboost.engine.binned_dataset import BinnedDataset
from gpuboost.engine.folds import Fold
from gpuboost.engine.job import Job, TrainingRank
from gpuboost.engine.memory.plan import TreeBudget
from gpuboost.engine.task import LearningTask
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.devices import new_backend
from gpuboost.runtime.cpu.interruptible import InterruptibleThreads
from gpuboost.runtime.cpu.threads import Threads
from gpuboost.runtime.scratch import Scratch


@dataclass(frozen=True, kw_only=True)
class TrainContext:
    """Everything that a `Trainer` works with, on one rank."""

    job: Job
    dataset: BinnedDataset
    task: LearningTask
    fold: Fold | None  # None to learn from all rows.
    budget: TreeBudget
    backend: Backend
    threads: Threads
    comm: Communicator


@contextmanager
def open_context(
    job: Job,
    rank: TrainingRank,
    dataset: BinnedDataset,
    spare_bytes: Callable[[], int],
    threads: int,
    *,
    fold: Fold | None = None,
    fits_at_once: int = 1,
) -> Iterator[TrainContext]:
    """Set up one fit on `dataset`. The calling thread must have a stream open.

    A dataset outside the cache was planned for this one fit. On a cached one, the fit gets `spare_bytes()`.
    """
    task, budget, backend, plan = dataset.raw.task, dataset.plan.trees, dataset.backend, dataset.plan
    with ExitStack() as cleanup:
        if job.uses_cache:  # The dataset outlives this fit, whose graphs and files must not.
            task = dataset.raw.task_for(job.learner)
            copied_bytes = dataset.own_bins_bytes if fits_at_once > 1 else 0
            budget = dataset.tree_budget(job, task, spare_bytes() - copied_bytes, rank.comm)
            dataset = dataset.with_own_bins() if fits_at_once > 1 else dataset
            scratch = cleanup.enter_context(closing(Scratch(rank.limits.folder)))
            backend = cleanup.enter_context(closing(new_backend(rank.device, rank.comm, threads)))
            backend.set_host_limits(scratch, plan.mapped_bytes, plan.thread_bytes // fits_at_once)
        yield TrainContext(
            job=job,
            dataset=dataset,
            task=task,
            fold=fold,
            budget=budget,
            backend=backend,
            threads=InterruptibleThreads(threads, rank.comm),
            comm=rank.comm,
        )
        backend.wait()  # It may have run ahead of an early stop.
