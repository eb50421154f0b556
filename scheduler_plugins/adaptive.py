"""Making an adaptive cluster grow for waiting requests, and keep what is reserved."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from distributed.scheduler import WorkerState

from scheduler_plugins.desk import Desk
from scheduler_plugins.internals import wrap_handler
from scheduler_plugins.policy import WHOLE, Cluster, Request

# A cluster counts as adaptive this long after it last asked how many workers it should have.
_ADAPTIVE_SECONDS = 60.0
# The cluster closes the workers that it was told of, whatever they do by then. It acts well within this.
_CLOSING_SECONDS = 0.5


class Adaptivity:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._asked_at = -math.inf
        self._is_counting = False
        self._offered: dict[str, asyncio.TimerHandle] = {}
        wrap_handler(desk.scheduler.handlers, "adaptive_target", self._target)
        wrap_handler(desk.scheduler.handlers, "workers_to_close", self._offer)

    @property
    def is_on(self) -> bool:
        return self._desk.now() < self._asked_at + _ADAPTIVE_SECONDS

    def dispensable(self, workers: list[WorkerState]) -> list[WorkerState]:
        if self._is_counting:  # Dask's own target would include what is kept here, and count it twice.
            return workers
        cluster = self._desk.cluster
        inventory = cluster.inventory
        needed = set(inventory.holders)
        for shape in cluster.queue.waiting_shapes():
            if shape.gpus <= max(0, cluster.tally.under_limit(shape.example.team)):
                needed |= shape.usable
        kept = {worker.address for unit in needed for worker in inventory.on.get(unit, ())}
        return [worker for worker in workers if worker.address not in kept]

    def _target(self, usual: Callable, **options: Any) -> int:
        """Count reserved and awaited workers, for which Dask sees no tasks."""
        self._asked_at = self._desk.now()
        self._is_counting = True
        try:
            for_tasks = usual(**options)
        finally:
            self._is_counting = False
        inventory, awaited = self._desk.cluster.inventory, _awaited(self._desk.cluster)
        unavailable = set(inventory.holders)
        if awaited:  # Those that are out of service would otherwise pass for the ones that are awaited.
            unavailable.update(
                unit for unit in inventory.on if inventory.absence_of(unit) in ("drained", "faulty")
            )
        return for_tasks + sum(len(inventory.on.get(unit, ())) for unit in unavailable) + awaited

    def _offer(self, usual: Callable, attribute: str = "address", **options: Any) -> list[Any]:
        scheduler = self._desk.scheduler
        addresses = usual(attribute="address", **options)
        for address in addresses:
            self._keep_from_grants(address)
        return [getattr(scheduler.workers[address], attribute) for address in addresses]

    def _keep_from_grants(self, address: str) -> None:
        if timer := self._offered.get(address):
            timer.cancel()
        loop = asyncio.get_running_loop()
        self._offered[address] = loop.call_later(_CLOSING_SECONDS, self._take_back, address)
        self._desk.roster.set_retiring(address, True)

    def _take_back(self, address: str) -> None:
        del self._offered[address]
        self._desk.roster.set_retiring(address, False)


def _awaited(cluster: Cluster) -> int:
    """The workers that waiting requests want, as far as their teams' limits would let them have them."""
    gpus: Counter[str] = Counter()
    others = 0
    for shape in cluster.queue.waiting_shapes():
        request, waiting = shape.example, len(shape.time_limits)
        gpus[request.team] += shape.gpus * waiting
        others += (request.count - shape.gpus // request.share) * waiting
    allowed = sum(min(wanted, max(0, cluster.tally.under_limit(team))) for team, wanted in gpus.items())
    return others + math.ceil(max(allowed, _lacking_beside_quotas(cluster)) / WHOLE)


def _lacking_beside_quotas(cluster: Cluster) -> float:
    """What cannot be preempted may exceed its team's quota only once there are GPUs for every quota."""
    firm: Counter[str] = Counter()
    for shape in cluster.queue.waiting_shapes():
        if not shape.example.preemptible:
            firm[shape.example.team] += shape.gpus * len(shape.time_limits)
    tally = cluster.tally.copy()
    for team, wanted in firm.items():
        tally.change(Request("", team=team), int(min(wanted, max(0, tally.under_limit(team)))))
    if not cluster.settings.guaranteed or tally.firm_beyond_quotas == cluster.tally.firm_beyond_quotas:
        return 0
    return cluster.settings.guaranteed + tally.firm_beyond_quotas - cluster.tally.held.total()
