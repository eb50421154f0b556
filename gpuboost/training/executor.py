"""Executors, which run a function on every rank of a job: in this process, or on reserved workers."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from gpuboost.cluster import (
    JobResult,
    RankGroup,
    Reservation,
    RetryStats,
    WorkerContext,
    capacities_of,
    elastic_range_of,
    gpu_fraction_of,
    min_gpu_memory_of,
    run_job,
    run_rank_groups,
    run_with_retries,
)
from gpuboost.collective import Communicator, SingleRank
from gpuboost.data.diagnostics import warn
from gpuboost.engine.binned_dataset import DatasetTooLarge
from gpuboost.engine.job import Job, TrainingRank
from gpuboost.errors import ReservationError, TrainingError
from gpuboost.kernels.devices import prepare_device
from gpuboost.runtime.cpu.threads import available_cores
from gpuboost.runtime.cuda.launch import why_no_gpu
from gpuboost.runtime.tracebacks import clearing_frames_kept_by_imports
from gpuboost.runtime.worker_cache import WorkerCache
from gpuboost.training.auto_size import AutoSize
from gpuboost.training.inputs import Inputs
from gpuboost.training.on_worker import RankFunction, WorkerGroup, run_on_worker
from gpuboost.training.process_limits import open_process_limits
from gpuboost.training.progress import Progress

T = TypeVar("T")
OnMessage: TypeAlias = Callable[[WorkerGroup, Any], object]
OnQuery: TypeAlias = Callable[[WorkerGroup], Any]


class Executor(ABC):
    """Runs functions on a job's ranks, each rank with its partitions of the job's inputs."""

    device: str
    retries: RetryStats  # The restarts so far, and the time spent waiting for workers.
    reservation: Reservation | None = None
    sizing: str | None = None  # How "auto" chose the workers.
    bytes_moved = 0  # Between workers, to give the ranks their partitions, in all runs that have returned.

    @property
    @abstractmethod
    def workers(self) -> Sequence[str]:
        """The workers' addresses, which change when a lost worker is replaced."""

    @property
    def gpu_memory(self) -> int | None:
        """The memory of each worker's GPU in bytes, where the scheduler knows it."""
        return None

    @property
    def may_enlarge(self) -> bool:
        """Whether `with_retries` answers `DatasetTooLarge` with more workers."""
        return False

    @property
    def is_elastic(self) -> bool:
        return self.reservation is not None and elastic_range_of(self.reservation) is not None

    @abstractmethod
    def run(
        self,
        function: RankFunction,
        job: Job,
        *,
        on_message: OnMessage,
        on_query: OnQuery = lambda group: None,
        groups: Sequence[WorkerGroup] | None = None,
    ) -> JobResult:
        """Call `function(job, rank)` on every rank. By default all workers form one group.

        The callbacks answer `rank.send` and `rank.ask`. If `on_message` returns True, the ranks are asked
        to stop, as they are for a resize. Workers that are in none of the `groups` stay idle.
        """

    @abstractmethod
    def with_retries(self, work: Callable[[], T], progress: Callable[[], int]) -> T:
        """Call `work`, and again after each resize, and each interruption while `progress` keeps rising."""

    @abstractmethod
    def set_inputs(self, inputs: Inputs) -> None:
        """Have later runs take other rows, on the same workers."""

    @abstractmethod
    def clear_cache(self) -> None:
        """Free the binned dataset that the ranks have cached."""


class LocalExecutor(Executor):
    """Runs one rank in the calling thread."""

    def __init__(self, inputs: Inputs, device: str) -> None:
        self.device, self.retries, self._inputs, self._cache = device, RetryStats(), inputs, WorkerCache()

    @property
    def workers(self) -> Sequence[str]:
        return [""]

    def run(
        self,
        function: RankFunction,
        job: Job,
        *,
        on_message: OnMessage,
        on_query: OnQuery = lambda group: None,
        groups: Sequence[WorkerGroup] | None = None,
    ) -> JobResult:
        group, is_stop_requested = tuple(self.workers), False

        def send(message: Any) -> None:
            nonlocal is_stop_requested
            if on_message(group, message) is True:
                is_stop_requested = True

        with clearing_frames_kept_by_imports(), open_process_limits() as limits:
            rank = TrainingRank(
                device=self.device,
                threads=available_cores(),
                comm=Communicator(SingleRank()),
                inputs=[partitions.local() for partitions in self._inputs.partitions],
                send=send,
                ask=partial(on_query, group),
                is_stop_requested=lambda: is_stop_requested,
                limits=limits,
                cache=self._cache,
            )
            return JobResult([function(job, rank)], bytes_moved=0, workers=[])

    def with_retries(self, work: Callable[[], T], progress: Callable[[], int]) -> T:
        return work()

    def set_inputs(self, inputs: Inputs) -> None:
        self._inputs = inputs

    def clear_cache(self) -> None:
        self._cache.clear()

    close = clear_cache


class ClusterExecutor(Executor):
    """Runs a rank on each worker of a reservation."""

    reservation: Reservation

    def __init__(
        self, reservation: Reservation, inputs: Inputs, device: str, progress: Progress, auto: AutoSize | None
    ) -> None:
        self.reservation, self.device, self._progress, self._auto = reservation, device, progress, auto
        self.retries = auto.retries if auto else RetryStats()
        if auto:
            self.sizing, self.bytes_moved = auto.sizing, auto.sampler.bytes_moved
        self._split_for = cache(inputs.split_for)
        progress.report_to(reservation)

    @property
    def workers(self) -> Sequence[str]:
        return self.reservation.workers

    @property
    def gpu_memory(self) -> int | None:
        return min_gpu_memory_of(self.reservation) if self.device == "cuda" else None

    @property
    def may_enlarge(self) -> bool:
        return self._auto is not None and self._auto.may_enlarge

    def run(
        self,
        function: RankFunction,
        job: Job,
        *,
        on_message: OnMessage,
        on_query: OnQuery = lambda group: None,
        groups: Sequence[WorkerGroup] | None = None,
    ) -> JobResult:
        workers = tuple(self.workers)
        capacity = dict(
            zip(workers, capacities_of(self.reservation, job.learner.params.memory_limit), strict=True)
        )
        group_of = {worker: group for group in groups or [workers] for worker in group}
        rank_groups = []
        for group, members in groupby(workers, group_of.get):
            capacities = [capacity[worker] for worker in members]
            rank_groups.append(
                self._rank_group(function, job, group, capacities)
                if group
                else RankGroup(_idle, [], capacities)
            )
        done = run_rank_groups(
            self.reservation,
            rank_groups,
            on_message=lambda sent: on_message(*sent),
            on_query=on_query,
            stops_for_resize=True,
        )
        self.bytes_moved += done.bytes_moved
        return done

    def with_retries(self, work: Callable[[], T], progress: Callable[[], int]) -> T:
        while True:
            try:
                return run_with_retries(
                    self.reservation, lambda retries: work(), progress, self._progress.on_wait, self.retries
                )
            except DatasetTooLarge as error:
                if self._auto is None:
                    raise
                factor = error.args[0]
            self._enlarge(self._auto, factor)

    def set_inputs(self, inputs: Inputs) -> None:
        self._split_for = cache(inputs.split_for)

    def clear_cache(self) -> None:
        run_job(self.reservation, _clear_cache, [])

    def _enlarge(self, auto: AutoSize, factor: float) -> None:
        start = time.perf_counter()
        auto.enlarge(factor)
        self.reservation, self.sizing = auto.reservation, auto.sizing
        self.retries.seconds_waited += time.perf_counter() - start
        self._progress.report_to(self.reservation)

    def _rank_group(
        self, function: RankFunction, job: Job, group: WorkerGroup, capacities: Sequence[int]
    ) -> RankGroup:
        common = math.gcd(*capacities)  # Groups with the same proportions share one split of the data.
        inputs = self._split_for(tuple(capacity // common for capacity in capacities))
        job = replace(job, data=replace(job.data, roles=inputs.roles))
        on_worker = partial(
            run_on_worker, function, job, group, self.device, gpu_fraction_of(self.reservation)
        )
        return RankGroup(on_worker, inputs.partitions, capacities, partial(prepare_device, self.device))


def _idle(context: WorkerContext) -> None:
    pass


def _clear_cache(context: WorkerContext) -> None:
    context.cache.clear()


def device_on_workers(asked: str | None, holds_gpus: bool) -> str:
    """Return the device that reserved workers train on, given the parameter `device`."""
    if asked == "cuda" and not holds_gpus:
        raise TrainingError(
            'device="cuda" needs GPU workers, but the reserved ones are CPU workers. Pass `n_gpus=`.'
        )
    return asked or ("cuda" if holds_gpus else "cpu")


def device_in_process(asked: str | None, n_gpus: object, n_workers: object) -> str:
    """Return the device that this process trains on: by default its GPU, if it has one that works."""
    if n_gpus not in (None, 1) or n_workers not in (None, 1) or (n_gpus and n_workers):
        raise ReservationError(
            "Without a client there is one process, so one GPU or one CPU worker. Pass a Client."
        )
    if asked or n_gpus or n_workers:
        return device_on_workers(asked, holds_gpus=not n_workers)
    obstacle = why_no_gpu()
    if obstacle and Path("/dev/nvidiactl").exists():
        warn(f'Using the CPU, though this host has a GPU: {obstacle}. device="cpu" says so.')
    return "cpu" if obstacle else "cuda"
