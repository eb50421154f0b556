"""The start time of a blocked request, which bounds the jobs that may be backfilled around it."""

from bisect import insort
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from math import inf
from operator import attrgetter
from types import MappingProxyType

from scheduler_plugins.policy.cluster_state import ClusterState
from scheduler_plugins.policy.queue import PendingRequest
from scheduler_plugins.policy.quotas import QuotaUsage
from scheduler_plugins.policy.records import WHOLE_GPU, Allocation, Settings, Unit

Ends = Callable[[Allocation], float]


@dataclass
class Timeline:
    """When each unit comes free, if every allocation lasts to the end of its time limit."""

    free_at: dict[Unit, float]
    allocations_on: dict[Unit, list[Allocation]]
    allocations: dict[str, Allocation]
    quotas: QuotaUsage
    settings: Settings
    visits: int = 0  # The units and allocations that `earliest` has looked at, which is what it costs.
    # The allocations of each user with a limit that has been asked about, in the order of their ends.
    _of_user: dict[str, list[Allocation]] = field(default_factory=dict)

    @classmethod
    def of(cls, cluster: ClusterState) -> "Timeline":
        return cls(
            free_at=cluster.inventory.free_at,
            allocations_on=cluster.inventory.allocations_on,
            allocations=cluster.allocations,
            quotas=cluster.quotas,
            settings=cluster.settings,
        )

    def copy(self) -> "Timeline":
        return Timeline(
            free_at=dict(self.free_at),
            allocations_on=dict(self.allocations_on),
            allocations=dict(self.allocations),
            quotas=self.quotas.copy(),
            settings=self.settings,
        )

    def earliest(
        self,
        pending: PendingRequest,
        among: Set[Unit],
        sooner: Mapping[Allocation, float] = MappingProxyType({}),
    ) -> tuple[float, Sequence[Unit]]:
        """Return the request's earliest start and its units then; infinity and none, if that cannot be known.

        Of the units that are ready by then, it picks the last to come free, which spares the idle ones.
        `sooner` has the allocations that can be preempted before their ends, and when.
        """
        request = pending.request
        units = [unit for unit in pending.request_class.pool.workers if unit in among]
        self.visits += len(units)
        if len(units) < request.count:
            return inf, ()
        ends = (lambda allocation: sooner.get(allocation, allocation.ends)) if sooner else attrgetter("ends")
        ready = self.free_at
        if request.fraction < WHOLE_GPU:
            sharing = {unit: self.allocations_on.get(unit, ()) for unit in units}
            self.visits += sum(map(len, sharing.values()))
            ready = {unit: _fits_at(on_unit, request.fraction, ends) for unit, on_unit in sharing.items()}
        elif sooner:
            ready = ready | {
                unit: max(map(ends, self.allocations_on[unit])) for held in sooner for unit in held.held
            }
        units.sort(key=ready.__getitem__)
        allowed_at = max(self._allowed_at(pending, ends), self.under_user_limit_at(pending))
        start = max(ready[units[request.count - 1]], allowed_at)
        if start == inf:
            return inf, ()
        return start, [unit for unit in units if ready[unit] <= start][-request.count :]

    def under_user_limit_at(self, pending: PendingRequest) -> float:
        """Return the time from which the request fits under its user's limit."""
        user, gpus = pending.request.user, pending.request_class.gpus
        if not gpus or self.quotas.under_user_limit(user) >= gpus:
            return -inf
        if user not in self._of_user:
            own = (allocation for allocation in self.allocations.values() if allocation.request.user == user)
            self._of_user[user] = sorted(own, key=attrgetter("ends"))
        room = self.settings.limits_of(user).gpus - gpus
        for allocation in reversed(self._of_user[user]):
            if (room := room - allocation.gpus) < 0:
                return allocation.ends
        return inf

    def book(self, allocation: Allocation) -> None:
        """Add a future allocation. Call it only on a copy."""
        self.allocations[allocation.request.id] = allocation
        self.quotas.change(allocation.request, allocation.gpus)
        if allocation.request.user in self._of_user:
            insort(self._of_user[allocation.request.user], allocation, key=attrgetter("ends"))
        for unit in allocation.held:
            self.allocations_on[unit] = [*self.allocations_on.get(unit, ()), allocation]
            self.free_at[unit] = max(self.free_at[unit], allocation.ends)

    def _allowed_at(self, pending: PendingRequest, ends: Ends) -> float:
        request, gpus = pending.request, pending.request_class.gpus
        if self.quotas.remaining_for_team(request) >= gpus:
            return -inf
        quotas = self.quotas.copy()
        allocations: Iterable[Allocation] = self.allocations.values()
        if request.preemptible or quotas.uncovered == inf:
            allocations = [
                allocation for allocation in allocations if allocation.request.team == request.team
            ]
        self.visits += len(self.allocations)
        for allocation in sorted(allocations, key=ends):
            if ends(allocation) == inf:
                break
            quotas.change(allocation.request, -allocation.gpus)
            if quotas.remaining_for_team(request) >= gpus:
                return ends(allocation)
        return inf


def _fits_at(allocations: Sequence[Allocation], fraction: int, ends: Ends) -> float:
    free, when = WHOLE_GPU - sum(allocation.request.fraction for allocation in allocations), -inf
    for allocation in sorted(allocations, key=ends):
        if free < fraction:
            free, when = free + allocation.request.fraction, ends(allocation)
    return when
