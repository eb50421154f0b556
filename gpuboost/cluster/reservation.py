"""`reserve`, `Reservation` and `status`."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Self, TypeVar, cast

from dask.typing import Key
from distributed import Client

from gpuboost.cluster import scope
from gpuboost.cluster.awaiting import Opening, awaitable, in_thread, is_asynchronous
from gpuboost.cluster.channel import ensure_plugin, wait_on
from gpuboost.cluster.environment import call_with_comm
from gpuboost.cluster.launch import launch
from gpuboost.cluster.lease import Lease
from gpuboost.cluster.parcel import pack
from gpuboost.cluster.request import build_request
from gpuboost.cluster.spreading import spread
from gpuboost.errors import ReservationError
from scheduler_plugins import protocol
from scheduler_plugins.internals import is_shared_by_tasks, leave_thread_pool
from scheduler_plugins.protocol import Message, Op

T = TypeVar("T")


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

    @awaitable
    def run(self, fn: Callable[..., T], *args: Any) -> list[T]:
        """Call `fn(comm, *args)` on every worker at once, and return the results in rank order.

        If a rank raises, the others are aborted and its exception is raised here. Meanwhile the
        environment has the variables that `torch.distributed` starts from.
        """
        return launch(self._lease, [pack(partial(call_with_comm, fn, args))] * len(self.workers))

    @awaitable
    def persist(self, collection: T) -> T:
        """Compute a Dask collection, or copy a persisted one, into the workers' memory, evenly.

        Of n workers, rank i % n gets partition i, so collections that are partitioned alike stay aligned.
        """
        return spread(self._lease, collection)

    @awaitable
    def release(self) -> None:
        """Give the workers back, stopping any run. Releasing twice does nothing."""
        self._lease.release()

    def __enter__(self) -> Self:
        if is_asynchronous(self):
            raise TypeError("This reservation's client is asynchronous. Use `async with`.")
        scope.enter(self._lease)
        return self

    def __exit__(self, *exc_info: object) -> None:
        scope.leave(self._lease)
        self._lease.release()

    async def __aenter__(self) -> Self:
        scope.enter(self._lease)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        scope.leave(self._lease)
        await in_thread(self._lease.release)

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

    With an asynchronous client, use `await` or `async with`.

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
    request = build_request(n_gpus, n_workers, keywords)
    if not is_asynchronous(client):
        return obtain(client, request, captures=True)
    waiting = partial(obtain, client, request, captures=True)
    return cast(Reservation, Opening(in_thread(waiting, undo=lambda held: lease_of(held).abandon())))


@awaitable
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
    # For good: the workers may include this task's own, or be held by a task that waits for this thread.
    leave_thread_pool()
    client_wide = captures and not is_shared_by_tasks(client)
    lease = Lease(client)
    try:
        lease.acquire({**request, "inside": scope.enclosing()}, captures=client_wide, near=near)
        if captures:
            scope.capture(lease, client_wide=client_wide)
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


def _with_lists(value: Any) -> Any:
    """Dask's comms deliver lists as tuples."""
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return [_with_lists(item) for item in value] if isinstance(value, list | tuple) else value
