"""Getting a job's inputs to where each partition can be made alone, from data that exists."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dask.typing import Key
from distributed import Client, Future

from gpuboost.cluster.grant import Grant
from gpuboost.cluster.graph import Graph
from gpuboost.cluster.partitions import Partitions
from gpuboost.errors import DataError
from scheduler_plugins import protocol
from scheduler_plugins.internals import is_lost_with_reservation, until_done

_NEWS_SECONDS = 0.02
# Each check walks the graph, so they grow rarer.
_FIRST_CHECK_SECONDS, _CHECK_SECONDS = 0.5, 30.0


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


def stage(grant: Grant, inputs: Sequence[Partitions]) -> Staged:
    """Compute on the reserved workers what partitions share, and wait for data that is still being made."""
    separable = [each for each in inputs if each.graph.is_separable()]
    entangled = [each.graph for each in inputs if each not in separable]
    graphs = [each.graph if each in separable else Graph({}, each.graph.outputs) for each in inputs]
    keys = [*persisted_keys(separable), *(key for graph in entangled for key in graph.outputs)]
    if not keys:
        return Staged(graphs, {}, [], 0)
    client = grant.client
    # Unclaimed, the tasks would find no worker if this reservation has them all.
    grant.wait_on(_call(grant, protocol.CLAIM, keys))
    futures: list[Future] = [
        Future(key, client) for key in persisted_keys(separable) if key in client.futures
    ]
    futures += _submit(client, entangled)
    try:
        found = _locate_when_made(grant, keys, futures)
        return Staged(graphs, _locations(keys, found), futures, found["moved"])
    except BaseException:
        for future in futures:  # The traceback would keep them, and so their computation, alive.
            future.release()
        raise


def _locate_when_made(grant: Grant, keys: Sequence[Key], futures: Sequence[Future]) -> Mapping[str, Any]:
    while True:
        grant.wait_on(_wait_unless_stuck(grant, keys, futures))
        failed = wait_for_all(grant, futures)
        found = grant.wait_on(_call(grant, protocol.LOCATE, keys, patient=failed is None))
        if found is None:
            raise grant.wait_on(grant.ended())
        if found:
            return found
        # The scheduler is making a partition again, and this client has yet to hear that it was lost.
        grant.wait_on(asyncio.sleep(_NEWS_SECONDS))


async def _wait_unless_stuck(grant: Grant, keys: Sequence[Key], futures: Sequence[Future]) -> None:
    """Dask would wait for ever for a worker that has died, if a task is pinned to it."""
    waiting, pause = asyncio.create_task(_first_failure(futures)), _FIRST_CHECK_SECONDS
    try:
        while not (await asyncio.wait([waiting], timeout=pause))[0]:
            if stuck := await _call(grant, protocol.CLAIM, keys):
                raise DataError(
                    f"The data cannot be recomputed: its task {stuck['key']} may run only on workers that "
                    f"have left the cluster (the first is {stuck['workers'][0]}). "
                    "Persist it without `workers=`, or with `allow_other_workers=True`."
                )
            pause = min(2 * pause, _CHECK_SECONDS)
    finally:
        waiting.cancel()


def _submit(client: Client, graphs: Sequence[Graph]) -> list[Future]:
    if not graphs:
        return []
    tasks = {key: task for graph in graphs for key, task in graph.tasks.items()}
    return client.get(tasks, [key for graph in graphs for key in graph.outputs], sync=False)


def wait_for_all(grant: Grant, futures: Sequence[Future]) -> Future | None:
    """Returns one that was cancelled, if any."""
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


async def _call(grant: Grant, handler: str, keys: Sequence[Key], **options: Any) -> Any:
    return await getattr(grant.client.scheduler, handler)(reservation=grant.id, keys=keys, **options)


def _locations(keys: Sequence[Key], found: Mapping[str, Any]) -> dict[Key, Location]:
    locations = dict(zip(keys, map(Location, found["holders"], found["nbytes"]), strict=True))
    for key, location in locations.items():
        if not location.holders:
            raise DataError(
                f"The partition {key} is not in the cluster's memory and cannot be recomputed: it was "
                "scattered to a worker that is gone, or cancelled, or another client is still computing it. "
                "Scatter or persist the data again with this client."
            )
    return locations
