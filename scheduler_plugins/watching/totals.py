"""Counts since the scheduler started, for a bounded number of teams."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from scheduler_plugins.policy import Cluster
from scheduler_plugins.policy.ledger import Use
from scheduler_plugins.policy.settings import DEFAULT_TEAM

# Where no teams are configured, any name that a user makes up is one.
MOST_UNLISTED_TEAMS = 20
OTHER_TEAMS = "(other)"
WAIT_BOUNDS = (0.1, 1, 10, 30, 60, 300, 900, 1800, 3600, 4 * 3600, 12 * 3600, 24 * 3600)


@dataclass
class TeamTotals:
    events: Counter[str] = field(default_factory=Counter)  # By action.
    gpu_seconds: float = 0.0
    waits: Counter[int] = field(default_factory=Counter)  # By the index of the first bound that is no less.
    seconds_waited: float = 0.0

    def count_wait(self, seconds: float) -> None:
        self.waits[bisect_left(WAIT_BOUNDS, seconds)] += 1
        self.seconds_waited += seconds


class Totals:
    def __init__(self, cluster: Cluster) -> None:
        self.by_label: defaultdict[str, TeamTotals] = defaultdict(TeamTotals)
        self._cluster = cluster
        self._unlisted: set[str] = set()

    def label(self, team: str) -> str:
        if team in self._cluster.settings.teams or team == DEFAULT_TEAM or team in self.by_label:
            return team
        # Once teams are configured, another name is a mistake, and its request is refused.
        if not self._cluster.settings.teams and len(self._unlisted) < MOST_UNLISTED_TEAMS:
            self._unlisted.add(team)
        return team if team in self._unlisted else OTHER_TEAMS

    def of(self, team: str) -> TeamTotals:
        return self.by_label[self.label(team)]

    def charge(self, uses: Mapping[tuple[str, str], Use]) -> None:
        for (team, _), use in uses.items():
            self.of(team).gpu_seconds += use.gpu_seconds
