"""Per-team figures for the metrics and the dashboard. Unlike the usage report, they need no state file."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from scheduler_plugins.admin.reports import gpu_count, state_of
from scheduler_plugins.policy import WHOLE_GPU, ClusterState
from scheduler_plugins.policy.records import DEFAULT_TEAM
from scheduler_plugins.policy.usage import Usage

# Where no teams are configured, any name that a user makes up is one.
MAX_UNLISTED_TEAMS = 20
OTHER_TEAMS = "(other)"
WAIT_BOUNDS = (0.1, 1, 10, 30, 60, 300, 900, 1800, 3600, 4 * 3600, 12 * 3600, 24 * 3600)


@dataclass
class TeamCounters:
    """One team's counters since the scheduler started."""

    events: Counter[str] = field(default_factory=Counter)  # By action.
    gpu_seconds: float = 0.0
    waits: Counter[int] = field(default_factory=Counter)  # By the index of the first bound that is no less.
    seconds_waited: float = 0.0

    def count_wait(self, seconds: float) -> None:
        self.waits[bisect_left(WAIT_BOUNDS, seconds)] += 1
        self.seconds_waited += seconds


class EventCounters:
    """The counters of all teams, under a bounded number of labels."""

    def __init__(self, cluster: ClusterState) -> None:
        self.by_label: defaultdict[str, TeamCounters] = defaultdict(TeamCounters)
        self._cluster = cluster
        self._unlisted: set[str] = set()

    def label(self, team: str) -> str:
        """Return the team's Prometheus label, which is `OTHER_TEAMS` once too many names have been seen."""
        if team in self._cluster.settings.teams or team == DEFAULT_TEAM or team in self.by_label:
            return team
        # Once teams are configured, another name is a mistake, and its request is refused.
        if not self._cluster.settings.teams and len(self._unlisted) < MAX_UNLISTED_TEAMS:
            self._unlisted.add(team)
        return team if team in self._unlisted else OTHER_TEAMS

    def of(self, team: str) -> TeamCounters:
        return self.by_label[self.label(team)]

    def charge(self, usages: Mapping[tuple[str, str], Usage]) -> None:
        for (team, _), usage in usages.items():
            self.of(team).gpu_seconds += usage.gpu_seconds


@dataclass
class TeamStatus:
    """What a team holds and waits for at this moment. Its fields are keys of the dashboard's snapshot."""

    team: str
    share: float  # Of all these teams' weights.
    recent_use: float  # Of all their GPU time, decayed as for fair share.
    quota: float
    limit: float | None
    held_gpus: float = 0
    waiting_gpus: float = 0
    longest_wait: float = 0
    reservations: Counter[str] = field(default_factory=Counter)  # By state, "waiting" among them.


def team_statuses(cluster: ClusterState, now: float) -> list[TeamStatus]:
    """Return the status of each team that is configured, waits, holds GPUs, or has lately held some."""
    settings = cluster.settings
    names = sorted({*settings.teams, *cluster.queue.classes_of_team, *cluster.ledger.teams()})
    recent = {name: cluster.ledger.recent((name, None), now) for name in names}
    all_weights, all_recent = sum(settings.team(name).weight for name in names), sum(recent.values()) or 1
    teams = {}
    for name in names:
        team = settings.team(name)
        teams[name] = TeamStatus(
            team=name,
            share=team.weight / all_weights,
            recent_use=recent[name] / all_recent,
            quota=team.quota / WHOLE_GPU,
            limit=gpu_count(team.limit),
        )
    for allocation in cluster.allocations.values():
        status = teams[allocation.request.team]
        status.held_gpus += allocation.occupied_gpus / WHOLE_GPU
        status.reservations[state_of(allocation)] += 1
    _count_waiting(cluster, teams, now)
    return list(teams.values())


def _count_waiting(cluster: ClusterState, teams: dict[str, TeamStatus], now: float) -> None:
    for request_class in cluster.queue.classes.values():
        status, count = teams[request_class.example.team], len(request_class.time_limits)
        status.waiting_gpus += count * request_class.gpus / WHOLE_GPU
        status.reservations["waiting"] += count
    # They are in order of arrival, so each team's first is what stays.
    oldest = {pending.request.team: pending.since for pending in reversed(cluster.queue.pending.values())}
    for name, since in oldest.items():
        teams[name].longest_wait = now - since
