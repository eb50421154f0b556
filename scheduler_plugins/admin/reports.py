"""The reports of `gpuboost status`, `usage` and `doctor`, as plain data. Times are seconds since 1970."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, islice
from math import inf
from typing import Any

from scheduler_plugins.admin.accounting import HOUR, UsagePeriod
from scheduler_plugins.controller import Controller
from scheduler_plugins.jobs.commands import JobCommands
from scheduler_plugins.policy import (
    WHOLE_GPU,
    Allocation,
    ClusterState,
    Explainer,
    Request,
    Worker,
    count_gpus,
)
from scheduler_plugins.policy.inventory import Outage
from scheduler_plugins.policy.queue import PendingRequest
from scheduler_plugins.policy.records import Unit
from scheduler_plugins.policy.usage import Account, Usage
from scheduler_plugins.protocol import Message, job_of
from scheduler_plugins.reservations.lease import Idleness, LeaseState
from scheduler_plugins.workers.nvml import GpuReading

GPU_STATES = (
    "free",
    "busy",
    "kept",
    "reserved",
    "stopping",
    "draining",
    "drained",
    "faulty",
    "paused",
    "unresponsive",
    "retiring",
    "down",
)
RUNNING_STATES = ("reserved", "preempted", "stopping")
MAX_JOBS = 200
# A shorter pause, as between two cells of a notebook, is not worth flagging.
_MIN_IDLE_SECONDS = 60.0


def cluster_status(controller: Controller, max_waiting: int | None = None) -> dict[str, Any]:
    """Report every GPU, every running reservation, and the waiting requests in the order of their turns."""
    cluster, now = controller.cluster, controller.now()
    explainer, to_calendar = Explainer(cluster, now), time.time() - now
    waiting = cluster.queue.pending
    in_turn = chain(explainer.positions, (id for id in waiting if id not in explainer.positions))
    return {
        "gpus": gpus_of(controller),
        "running": [
            _running(allocation, controller, now, to_calendar) for allocation in cluster.allocations.values()
        ],
        "pending": [_pending(waiting[id], explainer, to_calendar) for id in islice(in_turn, max_waiting)],
    }


def jobs_report(jobs: JobCommands) -> dict[str, Any]:
    """Report up to `MAX_JOBS` submitted jobs, and how many of them all are in each state."""
    return {"jobs": jobs.list_jobs(MAX_JOBS), "job_counts": jobs.count_jobs()}


def gpus_of(controller: Controller) -> list[dict[str, Any]]:
    """Report every GPU, in the order of `gpu_units`."""
    inventory, kept_for = (
        controller.cluster.inventory,
        Explainer(controller.cluster, controller.now()).kept_for,
    )
    outages = {outage.worker.unit: outage for outage in inventory.outages}
    return [
        _gpu(unit, controller, kept_for)
        if unit in inventory.on
        else _gpu_that_is_down(outages[unit], controller)
        for unit in gpu_units(controller)
    ]


def gpu_units(controller: Controller) -> list[Unit]:
    """Return the sorted units of all known GPUs, including those that are down."""
    return sorted({worker.unit for worker in controller.cluster.inventory.known_workers() if worker.gpu})


def state_of(allocation: Allocation) -> str:
    """Return the allocation's state, which is one of `RUNNING_STATES`."""
    return "stopping" if allocation.ended else "preempted" if allocation.preemption_reason else "reserved"


def flagged_idleness(lease: LeaseState | None, now: float) -> Idleness | None:
    """Return a reservation's idleness, if it has lasted a while or its holder has been warned."""
    if lease is None or lease.ended.done() or (idleness := lease.idleness) is None:
        return None
    return idleness if idleness.warned_of or now >= idleness.since + _MIN_IDLE_SECONDS else None


def gpu_count(amount: float) -> float | None:
    """Convert millionths of a GPU for a report: whole GPUs to an integer, and no limit to None."""
    if amount == inf:
        return None
    return amount / WHOLE_GPU if amount % WHOLE_GPU else int(amount) // WHOLE_GPU


def _gpu(unit: Unit, controller: Controller, kept_for: Mapping[Unit, Request]) -> dict[str, Any]:
    inventory = controller.cluster.inventory
    workers = inventory.on[unit]
    member = controller.registry.members.get(workers[0].address)
    state, reason = _state_of_gpu(unit, controller, kept_for.get(unit))
    return {
        **_gpu_fields(workers, inventory.occupants_of(unit)),
        **vars(member.reading if member else GpuReading()),
        "state": state,
        "reason": reason,
    }


def _gpu_that_is_down(outage: Outage, controller: Controller) -> dict[str, Any]:
    drain = controller.cluster.inventory.drain_of(outage.worker)
    drained = "" if drain is None else f"; drained: {drain}" if drain else "; drained"
    return {
        **_gpu_fields([outage.worker], []),
        **vars(GpuReading()),
        "state": "down",
        "reason": outage.reason + drained,
    }


def _gpu_fields(workers: Sequence[Worker], allocations: Sequence[Allocation]) -> dict[str, Any]:
    gpu = workers[0].gpu
    assert gpu is not None
    return {
        "host": workers[0].host,
        "uuid": gpu.uuid,
        "model": gpu.model,
        "memory": gpu.memory,
        "workers": sorted(worker.address for worker in workers),
        "labels": sorted({label for worker in workers for label in worker.labels}),
        "reservation": allocations[0].request.id if allocations else None,
        "shares": {
            allocation.request.id: gpu_count(allocation.request.fraction) for allocation in allocations
        },
    }


def _state_of_gpu(unit: Unit, controller: Controller, kept_for: Request | None) -> tuple[str, str | None]:
    """Return the first state that applies, with its reason. `free` means that none does."""
    inventory = controller.cluster.inventory
    allocations, addresses = (
        inventory.occupants_of(unit),
        [worker.address for worker in inventory.on[unit]],
    )
    if unavailability := inventory.unavailability_of(unit):
        reason = inventory.fault_of(unit) or inventory.drained.get(unit) or None
        if unavailability != "drained":
            return unavailability, reason
        if not allocations and (running := controller.unreserved.describe(addresses)):
            return "draining", "; ".join(filter(None, [reason, f"it is still running {running}"]))
        return "draining" if allocations else "drained", reason
    loan = inventory.loans.get(unit)
    if (loan and loan.is_vacating) or (allocations and all(allocation.ended for allocation in allocations)):
        return "stopping", None
    if allocations:
        is_obstructed = any(unit in allocation.unbilled for allocation in allocations)
        running = controller.unreserved.describe(addresses) if is_obstructed else None
        if loan and not running:
            return (
                "reserved",
                "it is lent, and recalled" if loan.is_recalled else "it is lent to an elastic job",
            )
        return "reserved", running and f"it is still running {running}"
    if running := controller.unreserved.describe(addresses):
        return "busy", f"it is running {running}"
    if any(map(controller.is_silent, addresses)):
        return "unresponsive", "its worker has stopped sending heartbeats"
    if kept_for and kept_for.interrupted_by == "fault":
        return (
            "kept",
            f"job {job_of(kept_for.id)} of user {kept_for.user!r} has lost a worker, and keeps this one",
        )
    if kept_for:
        return "free", f"request {kept_for.id} of user {kept_for.user!r} has the first claim on it"
    return "free", None


def _running(
    allocation: Allocation, controller: Controller, now: float, to_calendar: float
) -> dict[str, Any]:
    lease = controller.leases.get(allocation.request.id)
    gpus, idleness = count_gpus(allocation.ranks), flagged_idleness(lease, now)
    return {
        **_request(allocation.request, gpus, len(allocation.ranks)),
        "workers": [worker.address for worker in allocation.ranks],
        "state": state_of(allocation),
        "resizes": allocation.elasticity.resizes,
        "resizing_to": _coming_size(allocation),
        "seconds": now - allocation.since,
        "deadline": allocation.deadline + to_calendar if allocation.deadline < inf else None,
        "progress": lease.progress.latest if lease else None,
        "reason": lease.stall.reason if lease and lease.stall and not allocation.ended else None,
        "idle_seconds": now - idleness.since if idleness else None,
        "reclaimable_from": idleness.reclaimable_from + to_calendar
        if idleness and idleness.warned_of
        else None,
    }


def _coming_size(allocation: Allocation) -> int | None:
    joining, leaving = allocation.elasticity.notice
    return (
        len(allocation.ranks) + joining - len(leaving)
        if (joining or leaving) and not allocation.ended
        else None
    )


def _pending(pending: PendingRequest, explainer: Explainer, to_calendar: float) -> dict[str, Any]:
    request, start = pending.request, explainer.expected_start(pending)
    return {
        **_request(request, pending.request_class.gpus // request.fraction, request.count),
        "seconds": explainer.now - pending.since,
        "reason": explainer.reason(pending),
        "expected_start": None if start is None else start + to_calendar,
    }


def _request(request: Request, gpus: int, workers: int) -> dict[str, Any]:
    return {
        "id": request.id,
        "name": request.name,
        "user": request.user,
        "team": request.team,
        "n_gpus": gpu_count(gpus * request.fraction),
        "n_workers": workers - gpus,
        "priority": request.priority,
        "preemptible": request.preemptible,
        "elastic": [request.count, request.count + request.extra] if request.elastic else None,
        "time_limit": request.time_limit if request.time_limit < inf else None,
    }


def usage_report(period: UsagePeriod, cluster: ClusterState, now: float) -> dict[str, Any]:
    """Report a period's usage in all, by team and by user."""
    usages: defaultdict[Account, list[Usage]] = defaultdict(list)
    for (team, user), usage in period.usages.items():
        usages[team, user].append(usage)
        usages[team, None].append(usage)
    held: Counter[Account] = Counter()
    for allocation in cluster.allocations.values():
        request, gpus = allocation.request, allocation.occupied_gpus
        held.update({(request.team, None): gpus, (request.team, request.user): gpus})
    settings = cluster.settings
    teams = {name: settings.team(name) for name in sorted({*settings.teams, *(team for team, _ in usages)})}
    all_weights = sum(team.weight for team in teams.values())

    def figures(account: Account) -> dict[str, Any]:
        return {
            "gpus": gpu_count(held[account]),
            "recent_gpu_hours": cluster.ledger.recent(account, now) / HOUR,
            **_totals(usages.get(account, ()), period.capacity),
        }

    return {
        "available_gpu_hours": period.capacity / HOUR,
        **_totals(period.usages.values(), period.capacity),
        "teams": [
            {"team": name, "weight": team.weight, "share": team.weight / all_weights}
            | {"quota": gpu_count(team.quota), "limit": gpu_count(team.limit), **figures((name, None))}
            for name, team in teams.items()
        ],
        "users": [
            {"user": user, "team": team, **figures((team, user))} for team, user in sorted(period.usages)
        ],
    }


def _totals(usages: Collection[Usage], capacity: float) -> dict[str, Any]:
    gpu_seconds, grants = sum(usage.gpu_seconds for usage in usages), sum(usage.grants for usage in usages)
    waiting = sum(usage.waiting_seconds for usage in usages)
    return {
        "gpu_hours": gpu_seconds / HOUR,
        "cpu_worker_hours": sum(usage.cpu_worker_seconds for usage in usages) / HOUR,
        "utilisation": gpu_seconds / capacity if capacity else 0.0,
        "grants": grants,
        "preemptions": sum(usage.preemptions for usage in usages),
        "waiting_seconds": waiting,
        "mean_waiting_seconds": waiting / grants if grants else 0.0,
    }


def worker_report(controller: Controller) -> dict[str, Message]:
    """Report every worker as the scheduler sees it, for `gpuboost doctor`."""
    return {address: _entry(controller, address) for address in controller.scheduler.workers}


def _entry(controller: Controller, address: str) -> Message:
    if (member := controller.registry.members.get(address)) is None:
        return {"left_out": controller.registry.why_left_out(address)}
    worker = member.worker
    return {
        "host": worker.host,
        "labels": sorted(worker.labels),
        "gpu": worker.gpu
        and {"uuid": worker.gpu.uuid, "model": worker.gpu.model, "memory": worker.gpu.memory},
        "fault": member.gpu_fault,
        "absence": controller.cluster.inventory.unavailability_of(worker.unit),
        "engagement": _current_work(controller, worker),
    }


def _current_work(controller: Controller, worker: Worker) -> str | None:
    """Describe what the worker, or another on its GPU, is doing."""
    inventory = controller.cluster.inventory
    if allocations := inventory.occupants_of(worker.unit):
        return f"user {allocations[0].request.user!r} has reserved it"
    states = [controller.scheduler.workers.get(other.address) for other in inventory.on[worker.unit]]
    return "it is running tasks" if any(state and state.processing for state in states) else None
