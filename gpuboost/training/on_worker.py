"""A reserved worker's side of `ClusterExecutor`. It is apart, so that a worker does not import the driver."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from gpuboost.cluster.worker.job import WorkerContext
from gpuboost.engine.job import Job, TrainingRank
from gpuboost.training.process_limits import open_process_limits

WorkerGroup: TypeAlias = tuple[str, ...]  # The addresses of workers that share one copy of the data.
RankFunction: TypeAlias = Callable[[Job, TrainingRank], Any]


def run_on_worker(
    function: RankFunction,
    job: Job,
    group: WorkerGroup,
    device: str,
    gpu_fraction: float,
    context: WorkerContext,
) -> Any:
    """Call `function(job, rank)` on this worker's rank."""
    with open_process_limits(gpu_fraction) as limits:
        rank = TrainingRank(
            device=device,
            threads=context.threads_for(device),
            comm=context.comm,
            inputs=context.inputs,
            send=lambda message: context.send((group, message)),
            ask=partial(context.query_client, group),
            is_stop_requested=context.stop_requested,
            limits=limits,
            cache=context.cache,
        )
        return function(job, rank)
