"""Computing data on the reserved workers with Dask's own tasks: before a job, or for `Reservation.persist`.

A rank computes its partitions one at a time, outside Dask's scheduling. That needs a separable graph, whose
partitions have no work in common. Any other graph, such as a shuffle, is first computed here.
"""

import asyncio
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import dask
from dask.base import get_name_from_key, replace_name_in_key
from dask.core import flatten
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from dask.utils import key_split
from distributed import Client, Future

from gpuboost.cluster.client import scope
from gpuboost.cluster.client.grant import GrantedWorkers
from gpuboost.cluster.client.lease import ClientLease
from gpuboost.cluster.partitions.graph import PartitionGraph, Partitions, identity
from gpuboost.cluster.partitions.placement import KeyLocation
from gpuboost.errors import DataError, ReservationError
from scheduler_plugins import protocol
from scheduler_plugins.dask_internals import is_lost_with_reservation, until_done

_RETRY_SECONDS = 0.02
# A check for stuck tasks walks the graph, so the interval between checks doubles.
_FIRST_CHECK_SECONDS, _CHECK_SECONDS = 0.5, 30.0


@dataclass(frozen=True)
class StagedInputs:
    """A job's inputs, once every partition can be computed alone from data that exists."""

    graphs: Sequence[PartitionGraph]  # All separable.
    locations: Mapping[Key, KeyLocation]  # Of their sources in the cluster's memory.
    futures: Sequence[Future]  # These keep the sources alive.
    bytes_moved: int


def persisted_keys(inputs: Sequence[Partitions]) -> list[Key]:
    """Return the keys in the cluster's memory that the inputs are computed from."""
    return list({key: None for each in inputs for key in each.graph.sources if key not in each.values})


def stage_inputs(grant: GrantedWorkers, inputs: Sequence[Partitions]) -> StagedInputs:
    """Compute the inseparable inputs on the reserved workers, and wait for persisted data that is still
    pending.
    """
    separable = [each for each in inputs if each.graph.is_separable()]
    inseparable = [each.graph for each in inputs if each not in separable]
    graphs = [each.graph if each in separable else PartitionGraph({}, each.graph.outputs) for each in inputs]
    keys = [*persisted_keys(separable), *(key for graph in inseparable for key in graph.outputs)]
    if not keys:
        return StagedInputs(graphs=graphs, locations={}, futures=[], bytes_moved=0)
    client = grant.client
    # Unclaimed, the tasks would find no worker if this reservation has them all.
    grant.wait_on(_call_handler(grant, protocol.CLAIM, keys))
    futures: list[Future] = [
        Future(key, client) for key in persisted_keys(separable) if key in client.futures
    ]
    futures += _submit(client, inseparable)
    try:
        found = _locate_when_computed(grant, keys, futures)
        return StagedInputs(
            graphs=graphs, locations=_locations(keys, found), futures=futures, bytes_moved=found["moved"]
        )
    except BaseException:
        for future in futures:  # The traceback would keep them, and so their computation, alive.
            future.release()
        raise


def _locate_when_computed(
    grant: GrantedWorkers, keys: Sequence[Key], futures: Sequence[Future]
) -> Mapping[str, Any]:
    while True:
        grant.wait_on(_wait_unless_stuck(grant, keys, futures))
        failed = wait_for_all(grant, futures)
        found = grant.wait_on(_call_handler(grant, protocol.LOCATE, keys, may_wait=failed is None))
        if found is None:
            raise grant.wait_on(grant.ended())
        if found:
            return found
        # The scheduler is recomputing a partition, and this client has yet to hear that it was lost.
        grant.wait_on(asyncio.sleep(_RETRY_SECONDS))


async def _wait_unless_stuck(grant: GrantedWorkers, keys: Sequence[Key], futures: Sequence[Future]) -> None:
    """Wait for the futures, but raise if a task is pinned to a dead worker. Dask would wait for ever."""
    waiting, pause = asyncio.create_task(_first_failure(futures)), _FIRST_CHECK_SECONDS
    try:
        while not (await asyncio.wait([waiting], timeout=pause))[0]:
            if stuck := await _call_handler(grant, protocol.CLAIM, keys):
                raise DataError(
                    f"The data cannot be recomputed: its task {stuck['key']} may run only on workers that "
                    f"have left the cluster (the first is {stuck['workers'][0]}). "
                    "Persist it without `workers=`, or with `allow_other_workers=True`."
                )
            pause = min(2 * pause, _CHECK_SECONDS)
    finally:
        waiting.cancel()


def _submit(client: Client, graphs: Sequence[PartitionGraph]) -> list[Future]:
    if not graphs:
        return []
    tasks = {key: task for graph in graphs for key, task in graph.tasks.items()}
    return client.get(tasks, [key for graph in graphs for key in graph.outputs], sync=False)


def wait_for_all(grant: GrantedWorkers, futures: Sequence[Future]) -> Future | None:
    """Wait for the futures, and raise a task's error. Return one that was cancelled, if any."""
    failed = grant.wait_on(_first_failure(futures))
    if failed is not None and failed.status == "error":
        failed.result()  # Raises the task's own exception.
    if failed is not None and is_lost_with_reservation(failed):
        raise grant.wait_on(grant.ended())
    return failed


async def _first_failure(futures: Sequence[Future]) -> Future | None:
    for future in futures:
        await until_done(future)
        if future.status != "finished":
            return future
    return None


async def _call_handler(grant: GrantedWorkers, handler: str, keys: Sequence[Key], **options: Any) -> Any:
    return await getattr(grant.client.scheduler, handler)(reservation=grant.id, keys=keys, **options)


def _locations(keys: Sequence[Key], found: Mapping[str, Any]) -> dict[Key, KeyLocation]:
    locations = dict(zip(keys, map(KeyLocation, found["holders"], found["nbytes"]), strict=True))
    for key, location in locations.items():
        if not location.workers:
            raise DataError(
                f"The partition {key} is not in the cluster's memory and cannot be recomputed: it was "
                "scattered to a worker that is gone, or cancelled, or lost with a restart of the cluster or "
                "with the client's connection, or another client is still computing it. Scatter or persist "
                "the data again with this client."
            )
    return locations


def persist_balanced(lease: ClientLease, collection: Any) -> Any:
    """Persist a collection so that rank i % n has partition i."""
    if not dask.is_dask_collection(collection):
        raise DataError(f"persist takes one Dask collection; got a {type(collection).__name__}.")
    grant = lease.grant
    grant.raise_if_over()
    if grant.gpu_fraction < 1:
        raise ReservationError(
            "A fraction of a GPU serves `train` and `run` only. To persist, reserve a whole one."
        )
    with scope.balanced_over(lease):
        result, futures = _under_new_keys(lease.client, lease.client.persist(collection))
    try:
        if failed := wait_for_all(grant, futures):
            raise DataError(
                f"The partition {failed.key} could not be persisted: what it is made from was cancelled "
                "or lost. Build the collection again."
            )
    except BaseException:
        for future in futures:  # The traceback would keep them, and so their computation, alive.
            future.release()
        raise
    return result


def _under_new_keys(client: Client, persisted: Any) -> tuple[Any, list[Future]]:
    """Copy a persisted collection to new keys.

    The old keys may be in memory elsewhere, where their other users want them to stay.
    """
    keys: list[Key] = list(flatten(persisted.__dask_keys__()))
    rename = {name: f"{key_split(name)}-{uuid4().hex}" for name in set(map(get_name_from_key, keys))}
    sources = {replace_name_in_key(key, rename): key for key in keys}
    copies = {key: Task(key, identity, TaskRef(source)) for key, source in sources.items()}
    futures = client.get({**persisted.__dask_graph__(), **copies}, list(copies), sync=False)
    rebuild, args = persisted.__dask_postpersist__()
    # A DataFrame takes whichever keys it is given.
    options = {"rename": rename} if "rename" in inspect.signature(rebuild).parameters else {}
    return rebuild(dict(zip(copies, futures, strict=True)), *args, **options), futures
