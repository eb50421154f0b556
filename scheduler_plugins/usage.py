"""A period's accounts as plain data."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from scheduler_plugins.overview import gpu_count
from scheduler_plugins.policy import Cluster
from scheduler_plugins.policy.ledger import Account, Use
from scheduler_plugins.store import HOUR, Period


def usage_report(period: Period, cluster: Cluster, now: float) -> dict[str, Any]:
    uses: defaultdict[Account, list[Use]] = defaultdict(list)
    for (team, user), use in period.uses.items():
        uses[team, user].append(use)
        uses[team, None].append(use)
    held: Counter[Account] = Counter()
    for holding in cluster.holdings.values():
        request = holding.request
        held.update({(request.team, None): holding.gpus, (request.team, request.user): holding.gpus})
    settings = cluster.settings
    teams = {name: settings.team(name) for name in sorted({*settings.teams, *(team for team, _ in uses)})}
    all_weights = sum(team.weight for team in teams.values())

    def figures(account: Account) -> dict[str, Any]:
        return {
            "gpus": gpu_count(held[account]),
            "recent_gpu_hours": cluster.ledger.recent(account, now) / HOUR,
            **_totals(uses.get(account, ()), period.capacity),
        }

    return {
        "available_gpu_hours": period.capacity / HOUR,
        **_totals(period.uses.values(), period.capacity),
        "teams": [
            {"team": name, "weight": team.weight, "share": team.weight / all_weights}
            | {"quota": gpu_count(team.quota), "limit": gpu_count(team.limit), **figures((name, None))}
            for name, team in teams.items()
        ],
        "users": [
            {"user": user, "team": team, **figures((team, user))} for team, user in sorted(period.uses)
        ],
    }


def _totals(uses: Collection[Use], capacity: float) -> dict[str, Any]:
    gpu_seconds, grants = sum(use.gpu_seconds for use in uses), sum(use.grants for use in uses)
    waiting = sum(use.waiting_seconds for use in uses)
    return {
        "gpu_hours": gpu_seconds / HOUR,
        "cpu_worker_hours": sum(use.cpu_worker_seconds for use in uses) / HOUR,
        "utilisation": gpu_seconds / capacity if capacity else 0.0,
        "grants": grants,
        "preemptions": sum(use.preemptions for use in uses),
        "waiting_seconds": waiting,
        "mean_waiting_seconds": waiting / grants if grants else 0.0,
    }
