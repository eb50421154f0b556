"""The scheduling policy: which request gets which workers, and when.

It runs in the scheduler, as a state machine with no Dask, no I/O and no clock of its own. `Allocator.handle`
takes events and returns decisions. After each event it calls `cycle.schedule`, whose steps are the scheduling
rules. `fair_share`, `quotas`, `backfill`, `preemption`, `placement` and `deadlock` each hold one rule's
logic. `lending` then divides what is left among the elastic holders, and `loans` takes it back for a request.
`explain` tells users why they wait, and `forecast` for how long.
"""

from scheduler_plugins.policy.allocator import Allocator
from scheduler_plugins.policy.cluster_state import ClusterState
from scheduler_plugins.policy.events import (
    Allocate,
    Amended,
    Configured,
    Decision,
    Diagnosed,
    Drained,
    Ended,
    Event,
    Expire,
    Forgotten,
    Obstructed,
    Paused,
    Preempt,
    Refuse,
    Remembered,
    Requested,
    Resize,
    ResizeNotice,
    Revoke,
    Tick,
    Trimmed,
    Vacated,
    Wished,
    WorkerJoined,
    WorkerLeft,
)
from scheduler_plugins.policy.explain import Explainer
from scheduler_plugins.policy.invariants import check_invariants
from scheduler_plugins.policy.records import (
    WHOLE_GPU,
    Allocation,
    Gpu,
    Interruption,
    Kind,
    Request,
    Selector,
    Settings,
    SizeWish,
    Team,
    UserLimits,
    Worker,
    count_gpus,
)

__all__ = [
    "WHOLE_GPU",
    "Allocate",
    "Allocation",
    "Allocator",
    "Amended",
    "ClusterState",
    "Configured",
    "Decision",
    "Diagnosed",
    "Drained",
    "Ended",
    "Event",
    "Expire",
    "Explainer",
    "Forgotten",
    "Gpu",
    "Interruption",
    "Kind",
    "Obstructed",
    "Paused",
    "Preempt",
    "Refuse",
    "Remembered",
    "Request",
    "Requested",
    "Resize",
    "ResizeNotice",
    "Revoke",
    "Selector",
    "Settings",
    "SizeWish",
    "Team",
    "Tick",
    "Trimmed",
    "UserLimits",
    "Vacated",
    "Wished",
    "Worker",
    "WorkerJoined",
    "WorkerLeft",
    "check_invariants",
    "count_gpus",
]
