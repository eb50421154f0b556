"""Letting a holder's scattered data onto its workers, which Dask takes for paused."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.utils_comm import scatter_to_workers

from scheduler_plugins.internals.hooks import wrap_handler


def among_reserved(reservations: Sequence[str], workers: Sequence[Any] | None) -> dict[str, Any]:
    """Stands in for the argument `workers`, which a client passes on unread."""
    return {"reservations": reservations, "workers": workers}


def admit_scattered_data(scheduler: Scheduler, workers_of: Callable[[Sequence[str]], list[str]]) -> None:
    """Teach the three handlers behind `Client.scatter` to read `among_reserved`."""

    def resolve(workers: Any) -> tuple[list[str], Any]:
        """The reserved workers that are meant, if any; and the argument as the user gave it."""
        if not isinstance(workers, Mapping) or "reservations" not in workers:
            return [], workers
        reserved, named = workers_of(workers["reservations"]), workers["workers"]
        if named is None:
            return reserved, None
        addresses = {scheduler.coerce_address(name) for name in named}
        return [address for address in reserved if address in addresses], named

    def count_threads(usual: Callable, workers: Any = None) -> dict[str, int]:
        reserved, named = resolve(workers)
        return {at: scheduler.workers[at].nthreads for at in reserved} or usual(workers=named)

    async def scatter(usual: Callable, data: dict, workers: Any, client: str, **options: Any) -> list[Key]:
        reserved, named = resolve(workers)
        if not reserved:
            return await usual(data=data, workers=named, client=client, **options)
        keys, who_has, nbytes = await scatter_to_workers(reserved, data, rpc=scheduler.rpc)
        scheduler.update_data(who_has=who_has, nbytes=nbytes, client=client)
        return keys

    async def replicate(usual: Callable, workers: Any = None, **options: Any) -> Any:
        reserved, named = resolve(workers)
        if reserved:
            return await _copy(scheduler, options["keys"], reserved, options["n"] or len(reserved))
        if named is not workers and named is not None:  # `scatter` takes names; `replicate` does not.
            named = [scheduler.coerce_address(name) for name in named]
        return await usual(workers=named, **options)

    wrap_handler(scheduler.handlers, "ncores_running", count_threads)
    wrap_handler(scheduler.handlers, "scatter", scatter)
    wrap_handler(scheduler.handlers, "replicate", replicate)


async def _copy(scheduler: Scheduler, keys: Collection[Key], workers: Sequence[str], copies: int) -> None:
    wanted: dict[str, dict[Key, list[str]]] = {address: {} for address in workers}
    for task in filter(None, map(scheduler.tasks.get, keys)):
        holders = [worker.address for worker in task.who_has or ()]
        lacking = sorted(set(workers) - set(holders), key=lambda address: len(wanted[address]))
        for address in lacking[: max(copies - (len(workers) - len(lacking)), 0)]:
            wanted[address][task.key] = holders
    await asyncio.gather(*(scheduler.gather_on_worker(at, held) for at, held in wanted.items() if held))
