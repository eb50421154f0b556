"""Getting a job's inputs to where each partition can be made alone, from data that exists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dask.typing import Key
from distributed import Client, Future

from gpuboost.cluster.graph import Graph
from gpuboost.cluster.lease import Lease
from gpuboost.cluster.partitions import Partitions
from gpuboost.errors import DataError
from scheduler_plugins import protocol
from scheduler_plugins.internals import is_lost_with_reservation, until_done


@dataclass(frozen=True)
class Location:
    holders: Sequence[str]
    nbytes: int


@dataclass(frozen=True)
class Staged:
    graphs: Sequence[Graph]  # All separable.
    locations: Mapping[Key, Location]  # Of their sources in the cluster's memory.
    futures: Sequence[Future]  # These keep the sources alive.
    bytes_moved: int


def persisted_keys(inputs: Sequence[Partitions]) -> list[Key]:
    return list({key: None for each in inputs for key in each.graph.sources if key not in each.values})


def stage(lease: Lease, inputs: Sequence[Partitions]) -> Staged:
    """Compute on the reserved workers what partitions share, and wait for data that is still being made."""
    separable = [each for each in inputs if each.graph.is_separable()]
    entangled = [each.graph for each in inputs if each not in separable]
    graphs = [each.graph if each in separable else Graph({}, each.graph.outputs) for each in inputs]
    keys = [*persisted_keys(separable), *(key for graph in entangled for key in graph.outputs)]
    if not keys:
        return Staged(graphs, {}, [], 0)
    client = lease.client
    # Unclaimed, the tasks would find no worker if this reservation has them all.
    lease.wait_on(_call(lease, protocol.CLAIM, keys))
    futures: list[Future] = [
        Future(key, client) for key in persisted_keys(separable) if key in client.futures
    ]
    futures += _submit(client, entangled)
    try:
        wait_for_all(lease, futures)
        found = lease.wait_on(_call(lease, protocol.LOCATE, keys))
        if found["moved"] is None:
            raise lease.wait_on(lease.ended())
        return Staged(graphs, _locations(keys, found), futures, found["moved"])
    except BaseException:
        for future in futures:  # The traceback would keep them, and so their computation, alive.
            future.release()
        raise


def _submit(client: Client, graphs: Sequence[Graph]) -> list[Future]:
    if not graphs:
        return []
    tasks = {key: task for graph in graphs for key, task in graph.tasks.items()}
    return client.get(tasks, [key for graph in graphs for key in graph.outputs], sync=False)


def wait_for_all(lease: Lease, futures: Sequence[Future]) -> Future | None:
    """Returns one that was cancelled, if any."""
    failed = lease.wait_on(_first_failure(futures))
    if failed is not None and failed.status == "error":
        failed.result()  # Raises the task's own exception.
    if failed is not None and is_lost_with_reservation(failed):
        raise lease.wait_on(lease.ended())
    return failed


async def _first_failure(futures: Sequence[Future]) -> Future | None:
    for future in futures:
        await until_done(future)
        if future.status != "finished":
            return future
    return None


async def _call(lease: Lease, handler: str, keys: Sequence[Key]) -> Any:
    return await getattr(lease.client.scheduler, handler)(reservation=lease.id, keys=keys)


def _locations(keys: Sequence[Key], found: Mapping[str, Any]) -> dict[Key, Location]:
    locations = dict(zip(keys, map(Location, found["holders"], found["nbytes"]), strict=True))
    for key, location in locations.items():
        if not location.holders:
            raise DataError(
                f"The persisted partition {key} is not in the cluster's memory: it was cancelled or lost, "
                "or another client is still computing it. Persist the data again with this client."
            )
    return locations
