"""What a job can learn of a cluster before it asks for workers, and notes that it leaves for later jobs."""

import time
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed import Client
from distributed.comm import CommClosedError

from gpuboost.cluster.client.admin import answer_seconds, ask_through_restarts
from gpuboost.cluster.client.connection import (
    SchedulerTimeout,
    retry_after_reconnection,
    wait_on,
    while_connected,
)
from gpuboost.cluster.client.reservation import Reservation, grant_of, lease_of
from gpuboost.errors import ReservationError
from scheduler_plugins.protocol import Message

_OUT_OF_SERVICE = ("draining", "drained", "faulty", "retiring", "down")
_NOTES = "gpuboost-notes"


@dataclass(frozen=True)
class WorkerInfo:
    """One worker that a request could be granted."""

    host: str
    threads: int
    memory_limit: int | None  # Dask's, for its process.
    gpu_memory: int | None


@dataclass(frozen=True)
class ClusterSurvey:
    """The workers that suit a request, free or not, and whether anybody waits."""

    workers: list[WorkerInfo]  # One for each GPU, however many workers share it.
    has_queue: bool

    @property
    def per_host(self) -> int:
        """The most of them that one host has."""
        return max(Counter(one.host for one in self.workers).values(), default=1)


def survey_cluster(client: Client, request: Message, wants_gpus: bool) -> ClusterSurvey:
    """Find the GPU workers or the CPU workers that a request from `build_request` allows."""
    status = ask_through_restarts(client, "status")
    try:
        known = retry_after_reconnection(client, lambda: _ask(client, lambda rpc: rpc.identity(n_workers=-1)))
    except SchedulerTimeout:
        raise ReservationError(f"The scheduler gave no answer within {answer_seconds():g} s.") from None
    allowed = {address: info for address, info in known["workers"].items() if _allows(request, address, info)}
    if not wants_gpus:
        on_gpus = {address for gpu in status["gpus"] for address in gpu["workers"]}
        workers = [
            _info(info, info["host"], None) for address, info in allowed.items() if address not in on_gpus
        ]
    else:
        workers = [
            _info(allowed[addresses[0]], gpu["host"], gpu["memory"])
            for gpu in status["gpus"]
            if (addresses := [address for address in gpu["workers"] if address in allowed])
            and gpu["state"] not in _OUT_OF_SERVICE
            and (gpu["memory"] or 0) >= (request["min_gpu_memory"] or 0)
        ]
    return ClusterSurvey(workers, has_queue=bool(status["pending"]))


def _allows(request: Message, address: str, info: Mapping[str, Any]) -> bool:
    is_named = not request["workers"] or not {address, str(info["name"])}.isdisjoint(request["workers"])
    return is_named and all(label in (info["resources"] or ()) for label in request["worker_labels"])


def _info(info: Mapping[str, Any], host: str, gpu_memory: int | None) -> WorkerInfo:
    return WorkerInfo(host, info["nthreads"], info["memory_limit"] or None, gpu_memory)


def client_of(holder: Client | Reservation) -> Client:
    """Return the client itself, or the one that holds the reservation."""
    return lease_of(holder).client if isinstance(holder, Reservation) else holder


def least_of(reservation: Reservation) -> int:
    """Return the fewest workers that the reservation asked for."""
    return grant_of(reservation).least


def read_note(client: Client, name: str) -> Any:
    """Return what `write_note` has left on the scheduler, or None. Notes do not outlast the scheduler."""
    with suppress(OSError, SchedulerTimeout):
        return _ask(client, lambda rpc: rpc.get_metadata(keys=[_NOTES, name], default=None))
    return None


def write_note(client: Client, name: str, value: Any) -> None:
    """Leave plain data on the scheduler for all clients, if it answers."""
    with suppress(OSError, SchedulerTimeout):
        _ask(client, lambda rpc: rpc.set_metadata(keys=[_NOTES, name], value=value))


def _ask(client: Client, call: Callable[[Any], Coroutine[Any, Any, Any]]) -> Any:
    async def ask() -> Any:
        if client.scheduler is None:
            raise CommClosedError("the client is closed")
        return await call(client.scheduler)

    return wait_on(client, while_connected(client, ask()), time.monotonic() + answer_seconds())
