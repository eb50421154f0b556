"""The cluster's reservations as plain data. Times are seconds since 1970."""

import time
from itertools import chain, islice
from math import inf
from typing import Any

from scheduler_plugins.desk import Desk
from scheduler_plugins.devices import Reading
from scheduler_plugins.policy import WHOLE, Explainer, Holding, Request
from scheduler_plugins.policy.queue import Pending
from scheduler_plugins.policy.state import Unit

GPU_STATES = ("free", "reserved", "stopping", "draining", "drained", "faulty", "retiring")
RUNNING_STATES = ("reserved", "preempted", "stopping")


def overview(desk: Desk, most_waiting: int | None = None) -> dict[str, Any]:
    cluster, now = desk.cluster, desk.now()
    explainer, to_calendar = Explainer(cluster, now), time.time() - now
    waiting = cluster.queue.pending
    in_turn = chain(explainer.prospects, (id for id in waiting if id not in explainer.prospects))
    return {
        "gpus": gpus_of(desk),
        "running": [_running(holding, desk, now, to_calendar) for holding in cluster.holdings.values()],
        "pending": [_pending(waiting[id], explainer, to_calendar) for id in islice(in_turn, most_waiting)],
    }


def gpus_of(desk: Desk) -> list[dict[str, Any]]:
    return [_gpu(unit, desk) for unit, on in sorted(desk.cluster.inventory.on.items()) if on[0].gpu]


def state_of(holding: Holding) -> str:
    return "stopping" if holding.ended else "preempted" if holding.notice else "reserved"


def gpu_count(amount: float) -> float | None:
    """Whole GPUs as an int, and no limit as None."""
    if amount == inf:
        return None
    return amount / WHOLE if amount % WHOLE else int(amount) // WHOLE


def _gpu(unit: Unit, desk: Desk) -> dict[str, Any]:
    inventory = desk.cluster.inventory
    workers, holders = inventory.on[unit], inventory.holders.get(unit, [])
    gpu = workers[0].gpu
    assert gpu is not None
    absence, held = inventory.absence_of(unit), "stopping" if all(h.ended for h in holders) else "reserved"
    if absence == "drained" and holders:
        absence = "draining"
    member = desk.roster.members.get(workers[0].address)
    return {
        "host": workers[0].host,
        "uuid": gpu.uuid,
        "model": gpu.model,
        "memory": gpu.memory,
        **vars(member.reading if member else Reading()),
        "workers": sorted(worker.address for worker in workers),
        "labels": sorted({label for worker in workers for label in worker.labels}),
        "state": absence or (held if holders else "free"),
        "reason": inventory.fault_of(unit) or inventory.drained.get(unit) or None,
        "reservation": holders[0].request.id if holders else None,
        "shares": {holder.request.id: gpu_count(holder.request.share) for holder in holders},
    }


def _running(holding: Holding, desk: Desk, now: float, to_calendar: float) -> dict[str, Any]:
    lease = desk.leases.get(holding.request.id)
    gpus = sum(worker.gpu is not None for worker in holding.ranks)
    return {
        **_request(holding.request, gpus, len(holding.ranks)),
        "workers": [worker.address for worker in holding.ranks],
        "state": state_of(holding),
        "seconds": now - holding.since,
        "deadline": holding.deadline + to_calendar if holding.deadline < inf else None,
        "progress": lease.progress.latest if lease else None,
    }


def _pending(pending: Pending, explainer: Explainer, to_calendar: float) -> dict[str, Any]:
    request, start = pending.request, explainer.expected_start(pending)
    return {
        **_request(request, pending.shape.gpus // request.share, request.count),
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
        "n_gpus": gpu_count(gpus * request.share),
        "n_workers": workers - gpus,
        "priority": request.priority,
        "preemptible": request.preemptible,
        "time_limit": request.time_limit if request.time_limit < inf else None,
    }
