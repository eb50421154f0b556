"""The policy's whole state, and the updates that keep its parts consistent."""

from collections.abc import Collection, Iterable, Set
from dataclasses import replace
from math import inf

from scheduler_plugins.policy.inventory import Inventory, WorkerPool
from scheduler_plugins.policy.queue import PendingRequest, RequestClass, RequestQueue
from scheduler_plugins.policy.quotas import QuotaUsage
from scheduler_plugins.policy.records import WHOLE_GPU, Allocation, Request, Selector, Settings, Unit, Worker
from scheduler_plugins.policy.usage import UsageLedger

# How long a job that lost a worker keeps its others, and a request waits for a retired one's replacement.
REPLACEMENT_WAIT_SECONDS = 60.0
_ANY_GPU = Selector("gpu")


def keeps_place_until(pending: PendingRequest) -> float:
    """Return the time until which the request keeps the workers that it has, while others are missing."""
    request = pending.request
    if request.interrupted_by == "fault":
        return max(request.keeps_place_until, pending.since + REPLACEMENT_WAIT_SECONDS)
    return request.keeps_place_until


class ClusterState:
    """The settings, the workers, the queue, the allocations and the usage."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.inventory = Inventory()
        self.inventory.cordon_gpus(settings.require_reservation)
        self.queue = RequestQueue()
        self.ledger = UsageLedger(settings.half_life)
        self.quotas = QuotaUsage(settings, 0)
        self.allocations: dict[str, Allocation] = {}
        self.preemptible: dict[str, Allocation] = {}  # Those that could be preempted.
        self.terminating: dict[str, Allocation] = {}  # Those whose units will soon be free.
        # The units that the last cycle kept for each blocked request.
        self.kept: list[tuple[PendingRequest, Set[Unit]]] = []

    def refresh(self, now: float) -> None:
        """Recompute what depends on the workers or the settings, after either has changed."""
        self.ledger.set_capacity(len(self.inventory.pool(_ANY_GPU).usable), now)
        self.quotas = self.quotas_with(self.allocations.values(), all_healthy=False)
        for request_class in self.queue.classes.values():
            self.assess(request_class)

    def classify(self, request: Request) -> RequestClass:
        """Return a new request class for this request."""
        return self.assess(RequestClass(request, self.pool_for(request), self._limited_user(request)))

    def regroup_queue(self) -> list[PendingRequest]:
        """Move the requests of users who have gained or lost a limit on GPUs to new classes; return those."""
        moved = []
        new_classes: dict[tuple[RequestClass, str | None], RequestClass] = {}
        for pending in self.queue.pending.values():
            earlier, user = pending.request_class, self._limited_user(pending.request)
            if user != earlier.limited_user:
                if (earlier, user) not in new_classes:
                    new_classes[earlier, user] = self.classify(pending.request)
                self.queue.reclassify(pending, new_classes[earlier, user])
                moved.append(pending)
            pending.request_class.example = pending.request  # The former one's user may now have a limit.
        return moved

    def _limited_user(self, request: Request) -> str | None:
        return request.user if self.settings.limits_of(request.user).gpus < inf else None

    def pool_for(self, request: Request) -> WorkerPool:
        """Return the units that match the request's selector.

        NCCL cannot join a MIG instance to another GPU, so a request for several units takes none.
        """
        selector = request.selector
        return self.inventory.pool(replace(selector, allows_mig=False) if request.count > 1 else selector)

    def assess(self, request_class: RequestClass) -> RequestClass:
        """Work out which units the class can use, and whether the cluster and the quotas could serve it."""
        request = request_class.example
        request_class.pool = pool = self.pool_for(request)
        request_class.size = self.queue.size_of(request, pool)
        own = self.units_of_caller(request)
        request_class.usable = pool.usable - own if own else pool.usable
        request_class.gpus = pool.gpus_among(request.count) * request.fraction
        has_units = len(pool.known) - len(own & pool.known) >= request.count
        idle, idle_now = (self.idle_quotas(request, all_healthy) for all_healthy in (True, False))
        allowed, allowed_now = idle.remaining_quota(request), idle_now.remaining_quota(request)
        under_limits = min(idle.under_limit(request.team), idle.under_user_limit(request.user))
        request_class.over_limit = request_class.gpus > max(0, under_limits)
        request_class.possible = has_units and request_class.gpus <= allowed
        request_class.servable = (
            len(request_class.usable) >= request.count and request_class.gpus <= allowed_now
        )
        return request_class

    def is_saturated(self) -> bool:
        """Whether no waiting request could use a unit that is free, even in part, or preempt anybody."""
        if self.preemptible:
            return False
        whole, shared = self.inventory.free.whole, set(self.inventory.free.parts)
        wanted = {request_class.usable for request_class in self.queue.classes.values()}
        return all(units.isdisjoint(whole) and units.isdisjoint(shared) for units in wanted)

    def enclosing(self, request: Request) -> list[Allocation]:
        """Return the running allocations inside which the request was made."""
        return [held for id in request.inside if (held := self.allocations.get(id)) and not held.ended]

    def units_of_caller(self, request: Request) -> set[Unit]:
        """Return the units on which the request does not fit beside its caller's own allocations."""
        return {
            unit
            for unit, left in self.capacity_beside(self.enclosing(request)).items()
            if left < request.fraction
        }

    @staticmethod
    def capacity_beside(allocations: Iterable[Allocation]) -> dict[Unit, int]:
        """Return the free capacity of these allocations' units, if nothing else ran on them."""
        left: dict[Unit, int] = {}
        for allocation in allocations:
            for unit in allocation.held:
                left[unit] = left.get(unit, WHOLE_GPU) - allocation.request.fraction
        return left

    def idle_quotas(self, request: Request, all_healthy: bool = True) -> QuotaUsage:
        """Return the quota usage if nothing were allocated but to the request's caller."""
        return self.quotas_with(self.enclosing(request), all_healthy)

    def quotas_with(self, allocations: Iterable[Allocation], all_healthy: bool) -> QuotaUsage:
        """Return the quota usage of just these allocations.

        `all_healthy` counts GPUs that are out of service.
        """
        gpus = self.inventory.pool(_ANY_GPU)
        quotas = QuotaUsage(self.settings, len(gpus.known if all_healthy else gpus.usable) * WHOLE_GPU)
        for allocation in allocations:
            quotas.change(allocation.request, allocation.gpus)
        return quotas

    def start(self, pending: PendingRequest, ranks: tuple[Worker, ...], now: float) -> Allocation:
        """Allocate these workers to the request, and start charging for them."""
        request = pending.request
        allocation = self.allocations[request.id] = Allocation(request, ranks, now)
        self.inventory.occupy(allocation)
        self.quotas.change(request, allocation.gpus)
        self.ledger.change(request, ranks, 1, now)
        usage = self.ledger.usage_of(request)
        usage.grants += 1
        usage.waiting_seconds += now - pending.since
        self.reindex(allocation)
        return allocation

    def reindex(self, allocation: Allocation) -> None:
        """Update the indexes after an allocation has been preempted, has ended, or has begun to linger."""
        id = allocation.request.id
        self.terminating.pop(id, None)
        self.preemptible.pop(id, None)
        if allocation.preemption_reason or (allocation.ended and not allocation.is_lingering):
            self.terminating[id] = allocation
        elif allocation.request.preemptible and not allocation.revoked:
            self.preemptible[id] = allocation
        self.inventory.recount(allocation.held)

    def set_unbilled(self, allocation: Allocation, units: Set[Unit], now: float) -> None:
        """Charge for all of the allocation's units but these."""
        before, allocation.unbilled = allocation.unbilled, allocation.held.keys() & units
        for changed, sign in ((before - allocation.unbilled, 1), (allocation.unbilled - before, -1)):
            self.ledger.change(allocation.request, [allocation.held[unit] for unit in changed], sign, now)

    def vacate(self, allocation: Allocation, addresses: Collection[str], now: float) -> None:
        """Free these workers of an ended allocation. The allocation goes with its last worker."""
        request, before = allocation.request, allocation.gpus
        freed = [worker for worker in allocation.held.values() if worker.address in addresses]
        if allocation.unbilled:
            self.set_unbilled(allocation, allocation.unbilled - {worker.unit for worker in freed}, now)
        for worker in freed:
            allocation.give_up(worker)
            self.inventory.vacate(allocation, worker.unit)
        self.quotas.change(request, allocation.gpus - before)
        self.ledger.change(request, freed, -1, now)
        if not allocation.held:
            for index in (self.allocations, self.terminating, self.preemptible):
                index.pop(request.id, None)
