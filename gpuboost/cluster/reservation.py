"""`reserve`, `Reservation` and `status`."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any, Self, TypeVar

from dask.typing import Key
from distributed import Client

from gpuboost.cluster.channel import ensure_plugin, wait_on
from gpuboost.cluster.launch import launch
from gpuboost.cluster.lease import Lease
from gpuboost.cluster.parcel import pack
from gpuboost.cluster.rank import call_with_comm
from gpuboost.cluster.request import build_request
from gpuboost.errors import ReservationError
from scheduler_plugins import protocol
from scheduler_plugins.internals import annotate_submissions
from scheduler_plugins.protocol import Message, Op

T = TypeVar("T")

# The reservations whose `with` block this thread is in.
_enclosing: ContextVar[tuple[str, ...]] = ContextVar("gpuboost_enclosing", default=())


class Reservation:
    """Workers held for one client until `release`, or the end of the `with` block. Made by `reserve`."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease

    @property
    def id(self) -> str:
        return self._lease.id

    @property
    def workers(self) -> list[str]:
        """The workers' addresses, in rank order."""
        return self._lease.workers

    def run(self, fn: Callable[..., T], *args: Any) -> list[T]:
        """Call `fn(comm, *args)` on every worker at once, and return the results in rank order.

        If a rank raises, the others are aborted and its exception is raised here.
        """
        return launch(self._lease, [pack(partial(call_with_comm, fn, args))] * len(self.workers))

    def release(self) -> None:
        """Give the workers back, stopping any run. Releasing twice does nothing."""
        self._lease.release()

    def __enter__(self) -> Self:
        _enclosing.set((*_enclosing.get(), self.id))
        return self

    def __exit__(self, *exc_info: object) -> None:
        _enclosing.set(tuple(id for id in _enclosing.get() if id != self.id))
        self.release()

    def __repr__(self) -> str:
        return f"<Reservation {self.id}: {', '.join(self.workers)}>"

    def __reduce__(self) -> Any:
        raise TypeError("A Reservation belongs to its client's process and cannot be sent elsewhere.")


def reserve(
    client: Client,
    n_gpus: int | None = None,
    *,
    n_workers: int | None = None,
    workers: Iterable[str] | None = None,
    worker_labels: Iterable[str] = (),
    min_gpu_memory: int | str | None = None,
    user: str | None = None,
    timeout: float | str | timedelta | None = None,
    wait_for_workers: bool | None = None,
    name: str | None = None,
) -> Reservation:
    """Wait for workers and hold them: the client's tasks run there, and nobody else's start there.

    Parameters
    ----------
    n_gpus, n_workers
        How many GPU workers, or how many CPU workers. With neither: one GPU if the cluster has any,
        else one CPU worker.
    workers
        Addresses or names. Without a count all of them are reserved; with one, that many of them.
    worker_labels
        Dask resources that each worker must have.
    min_gpu_memory
        Bytes, or a size such as `"40GiB"`, that each GPU must have in total.
    user, name
        Shown by `status`. The user defaults to the login name.
    timeout
        Seconds, or a duration such as `"5m"`, after which waiting ends in `ReservationTimeout`.
    wait_for_workers
        Whether a request larger than the cluster waits rather than fails. By default it waits only on
        an adaptive cluster.
    """
    keywords = {
        "workers": workers,
        "worker_labels": worker_labels,
        "min_gpu_memory": min_gpu_memory,
        "user": user,
        "timeout": timeout,
        "wait_for_workers": wait_for_workers,
        "name": name,
    }
    return obtain(client, build_request(n_gpus, n_workers, keywords), captures=True)


def status(client: Client) -> dict[str, list[dict[str, Any]]]:
    """The cluster's `"gpus"`, its `"running"` reservations and its `"pending"` requests, as plain data."""
    ensure_plugin(client)
    try:
        reply = wait_on(client, getattr(client.scheduler, protocol.STATUS)(version=protocol.VERSION))
    except OSError as error:
        raise ReservationError("There is no status: the connection to the scheduler closed.") from error
    if reply["op"] == Op.REFUSED:
        raise ReservationError(reply["reason"])
    return _with_lists(reply["overview"])


def obtain(client: Client, request: Message, *, captures: bool, near: Sequence[Key] = ()) -> Reservation:
    ensure_plugin(client)
    if captures:
        annotate_submissions(client, _name_enclosing)
    lease = Lease(client)
    try:
        lease.acquire({**request, "inside": _enclosing.get()}, captures=captures, near=near)
        if lease.grant["unlabelled_gpu"]:
            warnings.warn(
                "Reserved a CPU worker, as no worker is a GPU worker, though a worker's host has a GPU. "
                "To use it, start that worker with dask-cuda or with `--resources GPU=1`.",
                stacklevel=3,
            )
        return Reservation(lease)
    except BaseException:
        lease.abandon()
        raise


def holds_gpus(reservation: Reservation) -> bool:
    """Whether every reserved worker is a GPU worker."""
    return lease_of(reservation).grant["gpus"]


def lease_of(reservation: Reservation) -> Lease:
    return reservation._lease


def _name_enclosing() -> dict[str, Any]:
    return {protocol.ANNOTATION: ids} if (ids := _enclosing.get()) else {}


def _with_lists(value: Any) -> Any:
    """Dask's comms deliver lists as tuples."""
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return [_with_lists(item) for item in value] if isinstance(value, list | tuple) else value
