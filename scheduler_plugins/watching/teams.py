"""Where each team stands now. Unlike `usage`, this does not read the store."""

from collections import Counter
from dataclasses import dataclass, field

from scheduler_plugins.overview import gpu_count, state_of
from scheduler_plugins.policy import WHOLE, Cluster


@dataclass
class Standing:
    team: str
    share: float  # Of all these teams' weights.
    recent_use: float  # Of all their GPU time, decayed as for fair share.
    quota: float
    limit: float | None
    held_gpus: float = 0
    waiting_gpus: float = 0
    longest_wait: float = 0
    reservations: Counter[str] = field(default_factory=Counter)  # By state, "waiting" among them.


def standings(cluster: Cluster, now: float) -> list[Standing]:
    """Of the teams that are configured, wait, hold, or have lately held."""
    settings = cluster.settings
    names = sorted({*settings.teams, *cluster.queue.shapes_of_team, *cluster.ledger.teams()})
    recent = {name: cluster.ledger.recent((name, None), now) for name in names}
    all_weights, all_recent = sum(settings.team(name).weight for name in names), sum(recent.values()) or 1
    teams = {}
    for name in names:
        team = settings.team(name)
        shares = team.weight / all_weights, recent[name] / all_recent
        teams[name] = Standing(name, *shares, team.quota / WHOLE, gpu_count(team.limit))
    for holding in cluster.holdings.values():
        standing = teams[holding.request.team]
        standing.held_gpus += holding.gpus / WHOLE
        standing.reservations[state_of(holding)] += 1
    _count_waiting(cluster, teams, now)
    return list(teams.values())


def _count_waiting(cluster: Cluster, teams: dict[str, Standing], now: float) -> None:
    for shape in cluster.queue.shapes.values():
        standing, count = teams[shape.example.team], len(shape.time_limits)
        standing.waiting_gpus += count * shape.gpus / WHOLE
        standing.reservations["waiting"] += count
    # They are in order of arrival, so each team's first is what stays.
    oldest = {pending.request.team: pending.since for pending in reversed(cluster.queue.pending.values())}
    for name, since in oldest.items():
        teams[name].longest_wait = now - since
