"""The policy's whole state, and the updates that keep its parts consistent."""

from collections.abc import Collection, Iterable, Set
from dataclasses import replace
from math import inf

from scheduler_plugins.policy.inventory import Inventory, WorkerPool
from scheduler_plugins.policy.queue import PendingRequest, RequestClass, RequestQueue
from scheduler_plugins.policy.quotas import QuotaUsage
from scheduler_plugins.policy.records import (
    WHOLE_GPU,
    Allocation,
    Loan,
    Request,
    Selector,
    Settings,
    SizeWish,
    Unit,
    Worker,
    count_gpus,
)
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
        self.claims: list[
            tuple[PendingRequest, Set[Unit]]
        ] = []  # Of those, the ones that are about to start.
        self.elastic: dict[str, Allocation] = {}  # The running allocations that borrow workers.
        self.idle_since: dict[Unit, float] = {}  # When each unit joined, or a request last had use for it.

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

    def quotas_after_claims(self) -> QuotaUsage:
        """Return the quota usage with the requests that are about to start."""
        quotas = self.quotas.copy()
        for pending, _ in self.claims:
            quotas.change(pending.request, pending.request_class.gpus)
        return quotas

    def spoken_for(self) -> set[Unit]:
        """Return the units that are not to be lent, as a request is about to start or to resume on them."""
        resuming = [units for pending, units in self.kept if not pending.request_class.servable]
        return set().union(*resuming, *(units for _, units in self.claims))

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

    def start_elastic(self, allocation: Allocation, lent: Collection[Worker], now: float) -> None:
        """Lend a new elastic allocation its first workers. It wishes for no others until it says so."""
        self.elastic[allocation.request.id] = allocation
        self._lend(allocation, lent, now)
        allocation.elasticity.wish, allocation.elasticity.resized_at = SizeWish(len(allocation.ranks)), now

    def resize(self, allocation: Allocation, now: float) -> None:
        """Take the recalled workers out of an elastic allocation's ranks, or add the offered ones."""
        state, recalled = allocation.elasticity, allocation.recalled()
        if needed := [loan for loan in recalled if loan.is_needed]:
            state.back_off(now - max(loan.since for loan in needed))
        self._lend(allocation, state.offered, now)
        self._step_down(allocation, recalled, now)
        state.resizes += 1

    def trim(self, allocation: Allocation, keep: Collection[str], now: float) -> bool:
        """Take the workers with other addresses out of the ranks. Return False if none can go."""
        request, state = allocation.request, allocation.elasticity
        leaving = [worker for worker in allocation.ranks if worker.address not in keep]
        size = len(allocation.ranks) - len(leaving)
        essential = allocation.ranks[: request.count if request.elastic else 1]
        if not leaving or size < request.count or any(worker in leaving for worker in essential):
            return False
        for worker in (each for each in leaving if each.unit in allocation.held):
            self.quotas.change(request, -request.fraction * count_gpus([worker]))
            self._free(allocation, worker, now)
            # As a loan that is on its way back, it counts as free and is granted once it is vacated.
            self.inventory.loans[worker.unit] = allocation.loans[worker.unit] = Loan(allocation, worker, now)
        self._step_down(allocation, [allocation.loans[worker.unit] for worker in leaving], now)
        state.wish = replace(state.wish, workers=size)
        return True

    def _step_down(self, allocation: Allocation, loans: Collection[Loan], now: float) -> None:
        for loan in loans:
            loan.begin_vacating()
        leaving, state = {loan.worker.unit for loan in loans}, allocation.elasticity
        allocation.ranks = tuple(worker for worker in allocation.ranks if worker.unit not in leaving)
        state.offered, state.notice, state.resized_at = (), (0, ()), now

    def _lend(self, allocation: Allocation, workers: Collection[Worker], now: float) -> None:
        allocation.ranks += tuple(workers)
        for worker in workers:
            self.inventory.loans[worker.unit] = allocation.loans[worker.unit] = Loan(allocation, worker, now)
        self.inventory.recount(worker.unit for worker in workers)
        self.ledger.change(allocation.request, workers, 1, now)

    def reindex(self, allocation: Allocation) -> None:
        """Update the indexes after an allocation has been preempted, has ended, or has begun to linger."""
        id = allocation.request.id
        self.terminating.pop(id, None)
        self.preemptible.pop(id, None)
        if allocation.ended:
            self.elastic.pop(id, None)
            for loan in allocation.loans.values():
                loan.begin_vacating()
        if allocation.preemption_reason or (allocation.ended and not allocation.is_lingering):
            self.terminating[id] = allocation
        elif allocation.request.preemptible and allocation.held and not allocation.revoked:
            self.preemptible[id] = allocation
        self.inventory.recount(allocation.held)

    def set_unbilled(self, allocation: Allocation, units: Set[Unit], now: float) -> None:
        """Charge for all of the allocation's units but these."""
        occupied = allocation.occupied
        before, allocation.unbilled = allocation.unbilled, occupied.keys() & units
        for changed, sign in ((before - allocation.unbilled, 1), (allocation.unbilled - before, -1)):
            self.ledger.change(allocation.request, [occupied[unit] for unit in changed], sign, now)

    def vacate(self, allocation: Allocation, addresses: Collection[str], now: float) -> None:
        """Free those of these workers that the allocation has lost. An ended one goes with its last."""
        request, before = allocation.request, allocation.gpus
        lost = [loan.worker for loan in allocation.loans.values() if loan.is_vacating]
        lost += allocation.held.values() if allocation.ended else ()
        freed = [worker for worker in lost if worker.address in addresses]
        if allocation.unbilled:
            self.set_unbilled(allocation, allocation.unbilled - {worker.unit for worker in freed}, now)
        for worker in freed:
            self._free(allocation, worker, now)
        self.quotas.change(request, allocation.gpus - before)
        self.ledger.change(request, freed, -1, now)
        if not allocation.held:
            self.terminating.pop(request.id, None)
            self.preemptible.pop(request.id, None)
            if not allocation.loans:
                del self.allocations[request.id]

    def _free(self, allocation: Allocation, worker: Worker, now: float) -> None:
        unit = worker.unit
        if loan := allocation.loans.pop(unit, None):
            del self.inventory.loans[unit]
            self.inventory.recount([unit])
        else:
            allocation.give_up(worker)
            self.inventory.vacate(allocation, unit)
        # A worker that only passes from one elastic holder to another need not stand idle first.
        if unit in self.inventory.on and (loan is None or loan.is_needed or allocation.ended):
            self.idle_since[unit] = now
