"""The public `reserve` and `Reservation`, and what the rest of gpuboost may ask of a reservation."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Self, TypeVar, cast

from dask.typing import Key
from distributed import Client

from gpuboost.cluster.client import scope
from gpuboost.cluster.client.async_api import AwaitableContext, awaitable, is_asynchronous, run_in_thread
from gpuboost.cluster.client.connection import require_running
from gpuboost.cluster.client.grant import GrantedWorkers
from gpuboost.cluster.client.launch import launch
from gpuboost.cluster.client.lease import ClientLease, ProgressSource
from gpuboost.cluster.client.queue_status import StallCallback, WaitCallback, log_stall, log_wait
from gpuboost.cluster.client.rank_groups import RankGroup, launch_groups
from gpuboost.cluster.client.request import WorkerCount, build_request
from gpuboost.cluster.client.staging import persist_balanced
from gpuboost.cluster.partitions.user_data import open_partitions
from gpuboost.cluster.serialize import pack
from gpuboost.cluster.worker.job import call_with_partitions
from gpuboost.cluster.worker.rank import call_with_comm
from scheduler_plugins.dask_internals import current_task, is_shared_by_tasks, leave_thread_pool
from scheduler_plugins.progress import ProgressUpdate
from scheduler_plugins.protocol import Message
from scheduler_plugins.validation import is_fraction

T = TypeVar("T")


@dataclass(frozen=True)
class ReservationOptions:
    """The settings of how a reservation is held, as opposed to which workers are requested."""

    is_job: bool = False  # If so, it takes none of its client's tasks.
    requeues_on_preemption: bool = False  # If so, it gives its workers up at once, and queues again.
    near: Sequence[Key] = ()  # Persisted data. The workers that have it are preferred.
    on_wait: WaitCallback | None = log_wait
    # The token of a reservation that was granted to a submitted job. Whatever ends that one is final.
    adopts: str | None = None


class Reservation:
    """Workers held for one client until `release`, or the end of the `with` block. `reserve` returns one."""

    def __init__(self, lease: ClientLease) -> None:
        self._lease = lease

    @property
    def id(self) -> str:
        """The reservation's id, as `status` shows it and `gpuboost cancel` takes it."""
        return self._lease.grant.id

    @property
    def workers(self) -> list[str]:
        """The workers' addresses, in rank order."""
        return list(self._lease.visible_grant.workers)

    @property
    def preempted(self) -> bool:
        """Whether the reservation has had a preemption notice. It then ends when the grace period does."""
        return self._lease.grant.preempted

    @awaitable
    def run(self, fn: Callable[..., T], *args: Any, data: Any = None) -> list[T]:
        """Call `fn(comm, *args)` on every worker at once, and return the results in rank order.

        `comm` joins the ranks. It has the attributes `rank`, `size` and `preempted`, and the methods
        `allreduce`, `broadcast`, `allgather`, `barrier` and `raise_if_aborted`.

        If a rank raises, the others are aborted and its exception is raised here. While `fn` runs, the
        environment has the variables that `torch.distributed` starts from.

        With `data`, the call is `fn(comm, partitions, *args)`. `partitions` is a list of that rank's own, in
        the data's order, placed as `train` places them; it may be empty. `data` is a Dask collection, a
        frame, an array, a tuple of those with the same rows, or a path. A tuple's partitions are tuples, and
        those of Parquet and CSV files are pandas frames.
        """
        grant = self._lease.visible_grant
        if data is None:
            return launch(grant, [pack(partial(call_with_comm, fn, args))] * len(grant.workers)).results
        grant.raise_if_over()
        call, capacities = (
            partial(call_with_partitions, fn, args, isinstance(data, tuple)),
            _capacities(grant, None),
        )
        return launch_groups(
            grant, [RankGroup(call, [open_partitions(data, capacities)], capacities)]
        ).results

    @awaitable
    def persist(self, collection: T) -> T:
        """Compute a Dask collection, or copy a persisted one, into the workers' memory, evenly.

        Of n workers, rank i % n gets partition i, so collections that are partitioned alike stay aligned.
        """
        return persist_balanced(self._lease, collection)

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
        await run_in_thread(self._lease.release)

    def __repr__(self) -> str:
        return f"<Reservation {self.id}: {', '.join(self.workers)}>"

    def __reduce__(self) -> Any:
        raise TypeError("A Reservation belongs to its client's process and cannot be sent elsewhere.")


def reserve(
    client: Client,
    n_gpus: WorkerCount | float | None = None,
    *,
    n_workers: WorkerCount | None = None,
    workers: Iterable[str] | None = None,
    worker_labels: Iterable[str] = (),
    min_gpu_memory: int | str | None = None,
    user: str | None = None,
    team: str | None = None,
    priority: int = 0,
    preemptible: bool = False,
    time_limit: float | str | timedelta | None = None,
    timeout: float | str | timedelta | None = None,
    wait_for_workers: bool | None = None,
    name: str | None = None,
) -> Reservation:
    """Wait for workers and hold them: the client's tasks run there, and nobody else's start there.

    With an asynchronous client, use `await` or `async with`.

    Parameters
    ----------
    client
        The `distributed.Client` that holds the reservation. Closing it releases the workers.
    n_gpus, n_workers
        How many GPU workers, or how many CPU workers. With neither: one GPU if the cluster has any,
        else one CPU worker. `(min, max)` takes what is free within that range. An `n_gpus` below 1 is a
        fraction of one GPU, for `train` and `run` only.
    workers
        Addresses or names. Without a count all of them are reserved; with one, that many of them.
    worker_labels
        Dask resources that each worker must have.
    min_gpu_memory
        Bytes, or a size such as `"40GiB"`, that each GPU must have in total.
    user, team
        Whose fair share it counts against. The user is the TLS certificate's common name, else this, else the
        login name. The team defaults to the first that lists the user.
    priority
        Higher goes first, and may preempt lower.
    preemptible
        Whether the workers may be taken back, after a preemption notice. Only such requests borrow
        others' quotas.
    time_limit
        Seconds, or a duration such as `"2h"`, after which the reservation ends. It lets the request start
        ahead of a larger one that it will not delay.
    timeout
        Seconds, or a duration such as `"5m"`, after which waiting ends in `ReservationTimeout`.
    wait_for_workers
        Whether a request larger than the cluster waits rather than fails. By default it waits only on
        an adaptive cluster. Workers that are down count as part of the cluster, and are always waited for.
    name
        Shown by `status`, and taken by `gpuboost cancel`.
    """
    keywords = {
        "workers": workers,
        "worker_labels": worker_labels,
        "min_gpu_memory": min_gpu_memory,
        "user": user,
        "team": team,
        "priority": priority,
        "preemptible": preemptible,
        "time_limit": time_limit,
        "timeout": timeout,
        "wait_for_workers": wait_for_workers,
        "name": name,
    }
    request = build_request(n_gpus, n_workers, keywords)
    if not is_asynchronous(client):
        return acquire_reservation(client, request, ReservationOptions())
    waiting = partial(acquire_reservation, client, request, ReservationOptions())
    return cast(
        Reservation, AwaitableContext(run_in_thread(waiting, undo=lambda held: lease_of(held).abandon()))
    )


def acquire_reservation(client: Client, request: Message, options: ReservationOptions) -> Reservation:
    """Send a request, block until it is granted, and route the client's tasks as the options say."""
    require_running(client, or_reconnecting=options.adopts is None)
    # The thread never rejoins the pool: the workers may include this task's own, or be held by
    # a task that waits for this thread.
    leave_thread_pool()
    takes_tasks = not options.is_job and not is_fraction(request["n_gpus"])
    client_wide = takes_tasks and not is_shared_by_tasks(client)
    fields = {
        "request": {**request, "inside": scope.enclosing()},
        "task": current_task(),
        "near": options.near,
        "captures": client_wide,
        "is_job": not takes_tasks,
        "requeues": options.requeues_on_preemption,
        "wants_queue_status": options.on_wait is not None,
    }
    if options.adopts is not None:
        fields["adopts"] = options.adopts
    lease = ClientLease(
        client,
        survives=("fault", "preemption") if options.requeues_on_preemption else (),
        is_adopted=options.adopts is not None,
    )
    try:
        lease.acquire(fields, options.on_wait)
        if takes_tasks:
            scope.capture(lease, client_wide=client_wide)
        if lease.grant.has_unlabelled_gpu:
            warnings.warn(
                "Reserved a CPU worker, as no worker is a GPU worker, though a worker's host has a GPU. "
                "To use it, start that worker with dask-cuda or with `--resources GPU=1`.",
                stacklevel=3,
            )
        if lease.grant.left_out_warning:
            warnings.warn(lease.grant.left_out_warning, stacklevel=3)
        return Reservation(lease)
    except BaseException:
        lease.abandon()
        raise


def enclosing_reservation() -> Reservation | None:
    """Return the reservation whose `with` block the caller is in, if any."""
    lease = scope.innermost()
    return Reservation(lease) if lease else None


def holds_gpus(reservation: Reservation) -> bool:
    """Whether every reserved worker is a GPU worker."""
    return lease_of(reservation).grant.has_gpus


def hosts_of(reservation: Reservation) -> list[str]:
    """Return each rank's host."""
    return list(grant_of(reservation).hosts)


def capacities_of(reservation: Reservation, memory_limit: int | None) -> list[int]:
    """Return the weights by which rows are divided among the ranks: the memory of each one's GPU.

    They are equal unless every GPU's memory is known.
    """
    return _capacities(grant_of(reservation), memory_limit)


def _capacities(grant: GrantedWorkers, memory_limit: int | None) -> list[int]:
    memories = grant.gpu_memory
    known = [min(memory, memory_limit or memory) for memory in memories if memory]
    return known if len(known) == len(memories) else [1] * len(memories)


def min_gpu_memory_of(reservation: Reservation) -> int | None:
    """Return the smallest amount of GPU memory that any rank may use, in bytes, if that is known."""
    grant = grant_of(reservation)
    return int(min(filter(None, grant.gpu_memory), default=0) * grant.gpu_fraction) or None


def gpu_fraction_of(reservation: Reservation) -> float:
    """Return the fraction of its GPU that each rank may use, which is 1 for whole workers."""
    return lease_of(reservation).grant.gpu_fraction


@contextmanager
def reporting_progress(
    reservation: Reservation, progress: Callable[[], ProgressUpdate], on_stall: StallCallback = log_stall
) -> Iterator[None]:
    """Report `progress()` to the scheduler during this block, and stalls to `on_stall`.

    Both are called twice a second from another thread.
    """
    progress_sources, source = lease_of(reservation).progress_sources, ProgressSource(progress, on_stall)
    progress_sources.append(source)
    try:
        yield
    finally:
        progress_sources.remove(source)


def grant_of(reservation: Reservation) -> GrantedWorkers:
    """Return the reservation's workers as this thread sees them. It is private to this package."""
    return lease_of(reservation).visible_grant


def lease_of(reservation: Reservation) -> ClientLease:
    """Return a reservation's lease, which is private to this package."""
    return reservation._lease
