"""Who must yield to a request."""

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field

from scheduler_plugins.policy.cluster import Cluster
from scheduler_plugins.policy.queue import Pending
from scheduler_plugins.policy.quotas import Tally
from scheduler_plugins.policy.room import Room
from scheduler_plugins.policy.state import Holding, Unit


@dataclass
class Outlook:
    """What will be free once those that are leaving have left."""

    room: Room
    tally: Tally
    claimed: Counter[str] = field(default_factory=Counter)  # The part of each team's tally that still waits.

    @classmethod
    def of(cls, cluster: Cluster) -> "Outlook":
        outlook = cls(cluster.inventory.room.copy(), cluster.tally.copy())
        for holding in cluster.leaving.values():
            outlook.release(holding)
        return outlook

    def release(self, holding: Holding) -> None:
        self.room.change(holding.held, holding.request.share)
        self.tally.change(holding.request, -holding.gpus)

    def hold(self, holding: Holding) -> None:
        self.room.change(holding.held, -holding.request.share)
        self.tally.change(holding.request, holding.gpus)

    def claim(self, pending: Pending, units: Iterable[Unit]) -> None:
        self.room.change(units, -pending.request.share)
        self.tally.change(pending.request, pending.shape.gpus)
        self.claimed[pending.request.team] += pending.shape.gpus

    def is_borrower(self, holding: Holding) -> bool:
        """Quotas cover no CPU workers."""
        team = holding.request.team
        return self.tally.unused_quota(team) + self.claimed[team] < 0 or not holding.gpus

    def admits(self, pending: Pending, among: Set[Unit], ahead: Sequence[Pending]) -> bool:
        request = pending.request
        return (
            len(self.room.fitting(request.share, among)) >= request.count
            and self.tally.allowance(request, ahead) >= pending.shape.gpus
        )


def choose_victims(
    pending: Pending,
    among: Set[Unit],
    ahead: Sequence[Pending],
    outlook: Outlook,
    cluster: Cluster,
    now: float,
) -> list[Holding]:
    """Holders whose leaving admits the request, none of them spare; or nobody. `outlook` loses them."""
    request = pending.request
    reclaims = outlook.tally.is_within_quota(pending)

    def has_a_right_to(holding: Holding) -> bool:
        outranks = holding.request.priority < request.priority
        if holding.request.team == request.team:
            return outranks
        return (outranks or reclaims) and not among.isdisjoint(holding.held)

    candidates = [
        holding
        for holding in cluster.preemptible.values()
        if has_a_right_to(holding)
        and now >= holding.since + cluster.settings.least_run_time
        and holding.request.id not in request.inside
    ]
    candidates.reverse()  # The last granted comes first, also among those of one instant.
    candidates.sort(key=lambda holding: (holding.request.priority, -holding.since))
    victims: dict[Holding, None] = {}
    # A team stops being a borrower as its holders are taken, so each is judged in its turn.
    for is_fair in (outlook.is_borrower, lambda holding: holding.request.team == request.team):
        for holding in candidates:
            if holding not in victims and is_fair(holding):
                victims[holding] = None
                outlook.release(holding)
                if outlook.admits(pending, among, ahead):
                    return _without_spares(list(victims), pending, among, ahead, outlook)
    for holding in victims:
        outlook.hold(holding)
    return []


def _without_spares(
    victims: list[Holding], pending: Pending, among: Set[Unit], ahead: Sequence[Pending], outlook: Outlook
) -> list[Holding]:
    needed = []
    for holding in reversed(victims):
        outlook.hold(holding)
        if not outlook.admits(pending, among, ahead):
            outlook.release(holding)
            needed.append(holding)
    return needed[::-1]
