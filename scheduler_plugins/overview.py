"""The cluster's reservations as plain data."""

from dataclasses import asdict
from typing import Any

from scheduler_plugins.policy import Cluster, Holding, Request, Worker
from scheduler_plugins.policy.matching import kind_of
from scheduler_plugins.policy.reasons import why_waiting
from scheduler_plugins.policy.state import Pending


def overview(cluster: Cluster, now: float) -> dict[str, list[dict[str, Any]]]:
    on_gpu: dict[str, list[Worker]] = {}
    for _, worker in sorted(cluster.workers.items()):
        if worker.gpu:
            on_gpu.setdefault(worker.unit, []).append(worker)
    return {
        "gpus": [_gpu(workers, cluster) for workers in on_gpu.values()],
        "running": [_running(holding, now) for holding in cluster.holdings.values()],
        "pending": [_pending(pending, cluster, now) for pending in cluster.pending.values()],
    }


def _gpu(workers: list[Worker], cluster: Cluster) -> dict[str, Any]:
    first = workers[0]
    assert first.gpu is not None
    holder = cluster.holder_of.get(first.unit)
    return {
        "host": first.host,
        **asdict(first.gpu),
        "workers": [worker.address for worker in workers],
        "labels": sorted({label for worker in workers for label in worker.labels}),
        "state": "free" if holder is None else _state(cluster.holdings[holder]),
        "reservation": holder,
    }


def _running(holding: Holding, now: float) -> dict[str, Any]:
    return {
        **_request(holding.request, n_gpus=sum(worker.gpu is not None for worker in holding.ranks)),
        "workers": [worker.address for worker in holding.ranks],
        "state": _state(holding),
        "seconds": now - holding.since,
    }


def _pending(pending: Pending, cluster: Cluster, now: float) -> dict[str, Any]:
    request = pending.request
    return {
        **_request(request, n_gpus=request.count if kind_of(request, cluster) == "gpu" else 0),
        "seconds": now - pending.since,
        "reason": why_waiting(request, cluster),
        "expected_start": None,
    }


def _request(request: Request, n_gpus: int) -> dict[str, Any]:
    return {
        "id": request.id,
        "name": request.name,
        "user": request.user,
        "n_gpus": n_gpus,
        "n_workers": request.count - n_gpus,
    }


def _state(holding: Holding) -> str:
    return "stopping" if holding.ended else "reserved"
