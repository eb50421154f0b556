"""Gives a job its binned dataset: a new one, or the one that an earlier job left in the worker's cache."""

import secrets
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from gpuboost.engine.binned_dataset import BinnedDataset, bin_dataset
from gpuboost.engine.job import Job, TrainingRank
from gpuboost.engine.learner import Learner
from gpuboost.engine.load import load
from gpuboost.kernels.devices import new_backend, open_backend, require_device
from gpuboost.runtime.budget import MemoryBudget, open_budget
from gpuboost.runtime.cpu.interruptible import InterruptibleThreads
from gpuboost.runtime.cuda.allocator import return_unused_memory
from gpuboost.runtime.scratch import Scratch


@dataclass(frozen=True)
class _CacheEntry:
    """A dataset in a worker's cache, and what identifies it."""

    key: Hashable
    token: str  # The same on the ranks that binned it together.
    dataset: BinnedDataset
    cleanup: ExitStack

    def close(self) -> None:
        self.cleanup.close()
        if self.dataset.backend.name == "cuda":
            self.dataset.backend.free_cached_memory()
            return_unused_memory()


@contextmanager
def open_job_budget(job: Job, rank: TrainingRank) -> Iterator[MemoryBudget]:
    """Measure the memory that `job` may use, after evicting a cached dataset that it is to replace."""
    require_device(rank.device)
    if job.data.cache_key is not None:
        entry = rank.cache.item
        is_usable = job.uses_cache and entry and entry.key == _cache_key(job, rank)
        tokens = rank.comm.allgather(entry.token if is_usable else None)
        if None in tokens or len(set(tokens)) > 1:
            rank.cache.clear()
    with open_budget(rank.device, job.learner.params.memory_limit, rank.limits) as budget:
        yield budget


@contextmanager
def open_dataset(
    job: Job,
    rank: TrainingRank,
    budget: MemoryBudget,
    *,
    other_learners: Sequence[Learner] = (),
    must_fit: bool = False,
) -> Iterator[BinnedDataset]:
    """Load and bin the rank's partitions, unless the cache has them, and open a stream for this thread.

    `budget` comes from `open_job_budget`. The keywords are those of `bin_dataset`.
    """
    start, threads = time.perf_counter(), InterruptibleThreads(rank.threads_for(job), rank.comm)
    entry: _CacheEntry | None = rank.cache.item if job.uses_cache else None
    with ExitStack() as stream, ExitStack() as cleanup:
        if entry:
            stream.enter_context(open_backend(rank.device, rank.comm, threads.count))
            dataset = entry.dataset
            dataset.seconds, dataset.bytes_moved = {}, 0  # This job has paid for neither.
        else:
            raw = load(job, rank.inputs, rank.comm, threads, budget)
            loaded = time.perf_counter()
            stream.enter_context(open_backend(rank.device, rank.comm, threads.count))
            own_budget = replace(budget, scratch=cleanup.enter_context(closing(Scratch(rank.limits.folder))))
            backend = cleanup.enter_context(closing(new_backend(rank.device, rank.comm, threads.count)))
            dataset = bin_dataset(
                job,
                raw,
                backend,
                own_budget,
                threads,
                rank.comm,
                other_learners=other_learners,
                must_fit=must_fit,
            )
            cleanup.callback(dataset.free)
            if job.uses_cache:
                _add_to_cache(job, rank, dataset, cleanup)
            dataset.seconds = {"loading": loaded - start, "binning": time.perf_counter() - loaded}
        try:
            yield dataset
        except BaseException:
            if job.uses_cache and not dataset.plan.trees.is_resident:  # A pass over its pages was cut short.
                rank.cache.clear()
            raise


def _add_to_cache(job: Job, rank: TrainingRank, dataset: BinnedDataset, cleanup: ExitStack) -> None:
    """Hand the dataset and its `cleanup` to the worker's cache."""
    # Other streams will read the bins, and cannot reuse what binning has left in this one's pool.
    dataset.backend.wait()
    dataset.backend.free_cached_memory()
    token = rank.comm.broadcast(secrets.token_hex(8))
    rank.cache.put(
        _CacheEntry(key=_cache_key(job, rank), token=token, dataset=dataset, cleanup=cleanup.pop_all())
    )


def _cache_key(job: Job, rank: TrainingRank) -> Hashable:
    spec, place = job.data, (rank.device, rank.comm.rank, rank.comm.size)
    inputs = tuple(spec.evals.items()), spec.scores_training_rows
    return spec.cache_key, inputs, spec.has_checksums, job.learner.binning_key, place
