"""Who gets which workers when. Events go in and decisions come out; there is no Dask and no I/O."""

from scheduler_plugins.policy.allocator import Allocator
from scheduler_plugins.policy.events import (
    Decision,
    Ended,
    Event,
    Expire,
    Grant,
    Refuse,
    Requested,
    Revoke,
    Tick,
    Vacated,
    WorkerJoined,
    WorkerLeft,
)
from scheduler_plugins.policy.invariants import check_invariants
from scheduler_plugins.policy.state import Cluster, Gpu, Holding, Kind, Request, Worker

__all__ = [
    "Allocator",
    "Cluster",
    "Decision",
    "Ended",
    "Event",
    "Expire",
    "Gpu",
    "Grant",
    "Holding",
    "Kind",
    "Refuse",
    "Request",
    "Requested",
    "Revoke",
    "Tick",
    "Vacated",
    "Worker",
    "WorkerJoined",
    "WorkerLeft",
    "check_invariants",
]
