"""Reserving workers of a Dask cluster, and running one function on all of them. This package knows no trees.

- `client` runs in the caller's process. It reserves workers, launches runs and retries them.
- `partitions` turns Dask collections into partitions, and assigns those to ranks.
- `worker` runs on each Dask worker. It starts the ranks and feeds them their partitions.

A *run* is one call of a function on every reserved worker. A *rank* is one worker's part of a run, numbered
from 0. A *job* is a run with partitioned inputs. The scheduler's side is `scheduler_plugins`, and
`scheduler_plugins.protocol` lists the messages between the three.
"""

from typing import TYPE_CHECKING

from gpuboost.lazy import lazy_names
from scheduler_plugins.policy import SizeWish
from scheduler_plugins.progress import ProgressUpdate, Stall

# Imported on first use: a worker needs neither the client's side nor the scheduler's plugin.
_MODULES = {
    "JobResult": "client.rank_groups",
    "Partitions": "partitions.graph",
    "PendingResize": "client.grant",
    "RankGroup": "client.rank_groups",
    "Reservation": "client.reservation",
    "ResizePending": "client.grant",
    "RetryStats": "client.retry",
    "WaitCallback": "client.queue_status",
    "WorkerContext": "worker.job",
    "WorkerCount": "client.request",
    "awaitable": "client.async_api",
    "capacities_of": "client.reservation",
    "elastic_range_of": "client.resizing",
    "enclosing_reservation": "client.reservation",
    "format_clock_time": "client.queue_status",
    "gpu_fraction_of": "client.reservation",
    "holds_gpus": "client.reservation",
    "hosts_of": "client.reservation",
    "min_gpu_memory_of": "client.reservation",
    "partitions_from_calls": "partitions.graph",
    "partitions_from_values": "partitions.graph",
    "partitions_of": "partitions.align",
    "pending_resize": "client.resizing",
    "reporting_progress": "client.reservation",
    "reserve": "client.reservation",
    "reserve_for_job": "client.job",
    "run_job": "client.job",
    "run_rank_groups": "client.job",
    "run_with_retries": "client.retry",
    "status": "client.admin",
    "trim": "client.resizing",
    "wishing": "client.resizing",
}

if TYPE_CHECKING:
    from gpuboost.cluster.client.admin import status
    from gpuboost.cluster.client.async_api import awaitable
    from gpuboost.cluster.client.grant import PendingResize, ResizePending
    from gpuboost.cluster.client.job import reserve_for_job, run_job, run_rank_groups
    from gpuboost.cluster.client.queue_status import WaitCallback, format_clock_time
    from gpuboost.cluster.client.rank_groups import JobResult, RankGroup
    from gpuboost.cluster.client.request import WorkerCount
    from gpuboost.cluster.client.reservation import (
        Reservation,
        capacities_of,
        enclosing_reservation,
        gpu_fraction_of,
        holds_gpus,
        hosts_of,
        min_gpu_memory_of,
        reporting_progress,
        reserve,
    )
    from gpuboost.cluster.client.resizing import elastic_range_of, pending_resize, trim, wishing
    from gpuboost.cluster.client.retry import RetryStats, run_with_retries
    from gpuboost.cluster.partitions.align import partitions_of
    from gpuboost.cluster.partitions.graph import Partitions, partitions_from_calls, partitions_from_values
    from gpuboost.cluster.worker.job import WorkerContext
else:
    __getattr__ = lazy_names(__name__, _MODULES)

__all__ = [
    "JobResult",
    "Partitions",
    "PendingResize",
    "ProgressUpdate",
    "RankGroup",
    "Reservation",
    "ResizePending",
    "RetryStats",
    "SizeWish",
    "Stall",
    "WaitCallback",
    "WorkerContext",
    "WorkerCount",
    "awaitable",
    "capacities_of",
    "elastic_range_of",
    "enclosing_reservation",
    "format_clock_time",
    "gpu_fraction_of",
    "holds_gpus",
    "hosts_of",
    "min_gpu_memory_of",
    "partitions_from_calls",
    "partitions_from_values",
    "partitions_of",
    "pending_resize",
    "reporting_progress",
    "reserve",
    "reserve_for_job",
    "run_job",
    "run_rank_groups",
    "run_with_retries",
    "status",
    "trim",
    "wishing",
]
