"""Jobs: running a function on every rank of a reservation, each with its shard of the partitions."""

from collections.abc import Callable, Sequence
from typing import Any

from distributed import Client

from gpuboost.cluster.client.queue_status import WaitCallback, log_wait
from gpuboost.cluster.client.rank_groups import JobResult, RankGroup, launch_groups
from gpuboost.cluster.client.request import WorkerCount, build_request
from gpuboost.cluster.client.reservation import Reservation, ReservationOptions, acquire_reservation, grant_of
from gpuboost.cluster.client.staging import persisted_keys
from gpuboost.cluster.partitions.graph import Partitions
from gpuboost.cluster.worker.job import WorkerContext


def reserve_for_job(
    client: Client,
    n_gpus: WorkerCount | float | None,
    n_workers: WorkerCount | None,
    *,
    near: Sequence[Partitions],
    resumes: bool = False,
    on_wait: WaitCallback | None = log_wait,
    **request: Any,
) -> Reservation:
    """Reserve workers for one job.

    Unlike `reserve`, it leaves the client's other tasks alone, and prefers the workers that have the
    persisted data of `near`. A job that `resumes` gives its workers up as soon as it is preempted, and must
    run under `run_with_retries`.
    """
    options = ReservationOptions(
        is_job=True, requeues_on_preemption=resumes, near=persisted_keys(near), on_wait=on_wait
    )
    return acquire_reservation(client, build_request(n_gpus, n_workers, request), options)


def run_job(
    reservation: Reservation,
    fn: Callable[[WorkerContext], Any],
    inputs: Sequence[Partitions],
    *,
    on_message: Callable[[Any], object] | None = None,
    capacities: Sequence[int] | None = None,
    stops_for_resize: bool = False,
) -> JobResult:
    """Call `fn(context)` on every rank. Each input is divided equally, or in proportion to `capacities`.

    `on_message` runs in this thread. If it returns `True`, the ranks are asked to stop; if it raises, they
    are aborted, which costs the reservation its NCCL communicator.

    With `stops_for_resize`, they are also asked to stop when an elastic reservation is to be resized. If work
    remains, the caller then raises `ResizePending`. Until one has sent a message, they may be aborted.
    """
    all_ranks = RankGroup(fn, inputs, capacities or [1] * len(reservation.workers))
    return run_rank_groups(reservation, [all_ranks], on_message=on_message, stops_for_resize=stops_for_resize)


def run_rank_groups(
    reservation: Reservation,
    groups: Sequence[RankGroup],
    *,
    on_message: Callable[[Any], object] | None = None,
    on_query: Callable[[Any], Any] = lambda query: None,
    stops_for_resize: bool = False,
) -> JobResult:
    """Run several groups of ranks side by side, each as `run_job` would. If one fails, all do.

    `on_query` runs in this thread, and answers the ranks' calls of `WorkerContext.query_client`.
    """
    grant = grant_of(reservation)
    return launch_groups(
        grant, groups, on_message=on_message, on_query=on_query, stops_for_resize=stops_for_resize
    )
