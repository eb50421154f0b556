"""Every worker as the scheduler sees it, for `gpuboost doctor`."""

from scheduler_plugins.desk import Desk
from scheduler_plugins.policy import Worker
from scheduler_plugins.protocol import Message


def census(desk: Desk) -> dict[str, Message]:
    return {address: _entry(desk, address) for address in desk.scheduler.workers}


def _entry(desk: Desk, address: str) -> Message:
    if (member := desk.roster.members.get(address)) is None:
        return {"left_out": desk.roster.why_left_out(address)}
    worker = member.worker
    return {
        "host": worker.host,
        "labels": sorted(worker.labels),
        "gpu": worker.gpu
        and {"uuid": worker.gpu.uuid, "model": worker.gpu.model, "memory": worker.gpu.memory},
        "fault": member.gpu_fault,
        "absence": desk.cluster.inventory.absence_of(worker.unit),
        "engagement": _engagement(desk, worker),
    }


def _engagement(desk: Desk, worker: Worker) -> str | None:
    """The work that it, or another worker on its GPU, is doing."""
    inventory = desk.cluster.inventory
    if holders := inventory.holders.get(worker.unit):
        return f"user {holders[0].request.user!r} has reserved it"
    states = [desk.scheduler.workers.get(other.address) for other in inventory.on[worker.unit]]
    return "it is running tasks" if any(state and state.processing for state in states) else None
