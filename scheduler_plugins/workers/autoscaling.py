"""Making an adaptive cluster grow for waiting requests, and keep the workers that are reserved."""

import asyncio
import math
import pickle
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import Any

from distributed.scheduler import WorkerState

from scheduler_plugins.controller import Controller
from scheduler_plugins.dask_internals import gateway_adapts, wrap_handler, wrap_method_and_handler
from scheduler_plugins.policy import WHOLE_GPU, ClusterState, Forgotten, Request, Worker
from scheduler_plugins.validation import MAX_COUNT

# A cluster counts as adaptive this long after it last asked how many workers it should have.
_ADAPTIVE_SECONDS = 60.0
# The cluster closes the workers that it was told of, whatever they do by then. It acts well within this.
_CLOSING_SECONDS = 0.5
# It replaces a lost worker by one of another name, so a worker is waited for only this long.
_OUTAGE_SECONDS = 300.0


class Autoscaler:
    """Wraps the scheduler's scaling handlers, so that they count reservations as well as tasks."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._asked_at = -math.inf
        self._is_counting = False
        self._offered: dict[str, asyncio.TimerHandle] = {}
        self._key: Callable[[WorkerState], Hashable] | None = None  # The `worker_key` of the call under way.
        self._declared_job_size = 1
        self._down_since: dict[Worker, float] = {}
        # Dask Gateway and Dask's HTTP API call the methods, and everybody else the handlers.
        wrap_method_and_handler(controller.scheduler, "adaptive_target", self._target)
        wrap_method_and_handler(controller.scheduler, "workers_to_close", self._offer)
        wrap_handler(controller.scheduler.handlers, "retire_workers", self._retire)

    @property
    def is_on(self) -> bool:
        """Whether the cluster is adaptive."""
        return self._controller.now() < self._asked_at + _ADAPTIVE_SECONDS or gateway_adapts(
            self._controller.scheduler
        )

    def set_job_size(self, workers: object) -> None:
        """Record how many workers a batch job has.

        A client that owns the cluster knows before any has joined.
        """
        if type(workers) is int and 1 <= workers <= MAX_COUNT:
            self._declared_job_size = workers

    async def forget_lost_workers(self) -> None:
        """On an adaptive cluster, stop waiting for the workers that have long been down."""
        now, down = (
            self._controller.now(),
            self._controller.cluster.inventory.outages.workers() if self.is_on else (),
        )
        self._down_since = {worker: self._down_since.get(worker, now) for worker in down}
        if lost := [worker for worker, since in self._down_since.items() if now - since > _OUTAGE_SECONDS]:
            self._controller.dispatch(Forgotten(lost))

    def filter_removable(self, workers: list[WorkerState]) -> list[WorkerState]:
        """Return the workers that may be closed without harming a reservation or a waiting request."""
        if self._is_counting:  # Dask's own target would include what is kept here, and count it twice.
            return workers
        cluster = self._controller.cluster
        inventory = cluster.inventory
        needed = {*inventory.allocations_on, *inventory.loans}
        for request_class in cluster.queue.waiting_classes():
            if request_class.gpus <= max(0, cluster.quotas.under_limit(request_class.example.team)):
                needed |= request_class.usable
        kept = {worker.address for unit in needed for worker in inventory.on.get(unit, ())}
        states = self._controller.scheduler.workers
        if cluster.queue.pending:  # A worker that has yet to register may be just what they wait for.
            kept.update(self._controller.registry.registering)
        # To close one worker of a batch job, the cluster ends the whole job.
        for key in filter(None, [self._job_of, self._key]):
            groups = {key(states[address]) for address in kept if address in states}
            workers = [worker for worker in workers if key(worker) not in groups]
        return workers

    def _target(self, usual: Callable, *args: Any, **options: Any) -> int:
        """Return the target size, counting reserved and awaited workers, for which Dask sees no tasks."""
        self._asked_at = self._controller.now()
        self._is_counting = True
        try:
            for_tasks = usual(*args, **options)
        finally:
            self._is_counting = False
        inventory, awaited = self._controller.cluster.inventory, _awaited(self._controller.cluster)
        units = {*inventory.allocations_on, *inventory.loans}
        if not units and not awaited:
            return for_tasks
        if awaited:  # Those that are out of service would otherwise pass for the ones that are awaited.
            units.update(
                unit for unit in inventory.on if inventory.unavailability_of(unit) not in (None, "retiring")
            )
        unavailable = {worker.address for unit in units for worker in inventory.on.get(unit, ())}
        return self._in_whole_jobs(unavailable, for_tasks + awaited)

    def _in_whole_jobs(self, unavailable: set[str], wanted: int) -> int:
        """Round up to whole batch jobs.

        Dask closes any worker over the target, and with it that worker's job.
        """
        states = self._controller.scheduler.workers
        sizes = Counter(map(self._job_of, states.values()))
        size = max(self._declared_job_size, *sizes.values(), 1)
        kept_jobs = {self._job_of(states[address]) for address in unavailable if address in states}
        kept = sum(max(sizes[job], self._declared_job_size) for job in kept_jobs)
        lacking = max(0, wanted - (kept - len(unavailable)))
        return kept + math.ceil(lacking / size) * size

    def _job_of(self, state: WorkerState) -> Hashable:
        """Identify the worker's batch job. Dask names the workers of one `NAME-0`, `NAME-1` and so on."""
        if not (numbered := re.fullmatch(r"(.+)-\d+", str(state.name))):
            return state.address
        if re.search(r"(^|-)\d+$", prefix := numbered[1]):  # A SpecCluster numbers its jobs too.
            return prefix
        # Or they may be jobs of one worker each, which is so unless one command started them.
        member = self._controller.registry.members.get(state.address)
        return (prefix, member.launcher) if member and member.launcher else state.address

    def _offer(self, usual: Callable, *args: Any, attribute: str = "address", **options: Any) -> list[Any]:
        if self._is_counting:
            return usual(*args, attribute=attribute, **options)
        key = options.get("key")
        self._key = pickle.loads(key) if isinstance(key, bytes) else key  # As Dask is about to do.
        try:
            addresses = usual(*args, attribute="address", **options)
        finally:
            self._key = None
        for address in addresses:
            self._keep_from_grants(address)
        return [getattr(self._controller.scheduler.workers[address], attribute) for address in addresses]

    def _retire(self, usual: Callable, workers: Collection[Any] | None = None, **options: Any) -> Any:
        """Note the workers that a SpecCluster is about to close.

        It passes its jobs' names, which Dask ignores.
        """
        states = self._controller.scheduler.workers
        # An unnamed worker is called by its address, which it passes itself at the end of its lifetime.
        names = set(map(str, workers or ())).difference(states)
        for address, state in states.items():
            if not names.isdisjoint([str(state.name), str(state.name).rpartition("-")[0]]):
                self._controller.registry.expect_retirement(address)
        return usual(workers=workers, **options)

    def _keep_from_grants(self, address: str) -> None:
        if timer := self._offered.get(address):
            timer.cancel()
        loop = asyncio.get_running_loop()
        self._offered[address] = loop.call_later(_CLOSING_SECONDS, self._take_back, address)
        self._controller.registry.set_retiring(address, True)

    def _take_back(self, address: str) -> None:
        del self._offered[address]
        self._controller.registry.set_retiring(address, False)


def _awaited(cluster: ClusterState) -> int:
    """Count the workers that waiting requests want, as far as their teams' limits allow."""
    gpus: Counter[str] = Counter()
    others = 0
    # One for which elastic jobs are stepping down will have started before any new worker can.
    served = Counter(pending.request_class for pending, _ in cluster.claims if pending.has_recalled)
    for request_class in cluster.queue.waiting_classes():
        request, waiting = request_class.example, len(request_class.time_limits) - served[request_class]
        gpus[request.team] += request_class.gpus * waiting
        others += (request.count - request_class.gpus // request.fraction) * waiting
    allowed = sum(min(wanted, max(0, cluster.quotas.under_limit(team))) for team, wanted in gpus.items())
    return others + math.ceil(max(allowed, _lacking_beside_quotas(cluster)) / WHOLE_GPU)


def _lacking_beside_quotas(cluster: ClusterState) -> float:
    """Return the GPUs needed for every quota, without which no non-preemptible job may exceed its team's."""
    non_preemptible: Counter[str] = Counter()
    for request_class in cluster.queue.waiting_classes():
        if not request_class.example.preemptible:
            non_preemptible[request_class.example.team] += request_class.gpus * len(request_class.time_limits)
    quotas = cluster.quotas.copy()
    for team, wanted in non_preemptible.items():
        quotas.change(Request("", team=team), int(min(wanted, max(0, quotas.under_limit(team)))))
    if (
        not cluster.settings.guaranteed
        or quotas.non_preemptible_over_quota == cluster.quotas.non_preemptible_over_quota
    ):
        return 0
    return cluster.settings.guaranteed + quotas.non_preemptible_over_quota - cluster.quotas.held.total()
