"""When a request could start, if every holder stays to the end of its time limit."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from math import inf
from operator import attrgetter

from scheduler_plugins.policy.cluster import Cluster
from scheduler_plugins.policy.queue import Pending
from scheduler_plugins.policy.quotas import Tally
from scheduler_plugins.policy.state import WHOLE, Holding, Unit


@dataclass
class Timeline:
    free_at: dict[Unit, float]
    holders: dict[Unit, list[Holding]]
    holdings: dict[str, Holding]
    tally: Tally

    @classmethod
    def of(cls, cluster: Cluster) -> "Timeline":
        return cls(cluster.inventory.free_at, cluster.inventory.holders, cluster.holdings, cluster.tally)

    def copy(self) -> "Timeline":
        return Timeline(dict(self.free_at), dict(self.holders), dict(self.holdings), self.tally.copy())

    def earliest(self, pending: Pending, among: Set[Unit]) -> tuple[float, Sequence[Unit]]:
        """The start and the units that it rests on; infinity and none, if it cannot be known.

        Of the units that are ready by then, these are the last to come free, which spares the idle ones.
        """
        request = pending.request
        units = [unit for unit in pending.shape.pool.workers if unit in among]
        if len(units) < request.count:
            return inf, ()
        ready: Mapping[Unit, float] = self.free_at
        if request.share < WHOLE:
            ready = {unit: _has_room_at(self.holders.get(unit, ()), request.share) for unit in units}
        units.sort(key=ready.__getitem__)
        start = max(ready[units[request.count - 1]], self._allowed_at(pending))
        if start == inf:
            return inf, ()
        return start, [unit for unit in units if ready[unit] <= start][-request.count :]

    def book(self, holding: Holding) -> None:
        """Only for a copy."""
        self.holdings[holding.request.id] = holding
        self.tally.change(holding.request, holding.gpus)
        for unit in holding.held:
            self.holders[unit] = [*self.holders.get(unit, ()), holding]
            self.free_at[unit] = max(self.free_at[unit], holding.ends)

    def _allowed_at(self, pending: Pending) -> float:
        request, gpus = pending.request, pending.shape.gpus
        if self.tally.allowance(request) >= gpus:
            return -inf
        tally = self.tally.copy()
        holdings: Iterable[Holding] = self.holdings.values()
        if request.preemptible or tally.uncovered == inf:
            holdings = [holding for holding in holdings if holding.request.team == request.team]
        for holding in sorted(holdings, key=attrgetter("ends")):
            if holding.ends == inf:
                break
            tally.change(holding.request, -holding.gpus)
            if tally.allowance(request) >= gpus:
                return holding.ends
        return inf


def _has_room_at(holders: Sequence[Holding], share: int) -> float:
    room, when = WHOLE - sum(holder.request.share for holder in holders), -inf
    for holder in sorted(holders, key=attrgetter("ends")):
        if room < share:
            room, when = room + holder.request.share, holder.ends
    return when
