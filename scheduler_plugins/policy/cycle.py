"""One pass over the waiting requests."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

from scheduler_plugins.policy.events import Decision, Expire, Grant, Refuse
from scheduler_plugins.policy.matching import candidates, choose
from scheduler_plugins.policy.reasons import why_impossible, why_waiting
from scheduler_plugins.policy.state import Cluster, Holding, Pending, Request, Unit

# A request that fitted when it came outlasts the restart of a worker.
PATIENCE_SECONDS = 60.0


@dataclass(frozen=True)
class _Blocked:
    """A request that must wait, with the units that later ones may not take from under it."""

    count: int
    units: Set[Unit]


def schedule(cluster: Cluster, now: float, load: Callable[[str], float]) -> list[Decision]:
    """Grant what can be granted in arrival order, and drop what has waited too long."""
    decisions: list[Decision] = []
    blocked: list[_Blocked] = []
    for pending in list(cluster.pending.values()):
        request = pending.request
        units = candidates(request, cluster)
        fits = len(units) >= request.count
        _note_shortage(pending, fits, now)
        taken = {*cluster.holder_of, *_spoken_for(request, blocked, cluster)}
        free = {unit: workers for unit, workers in units.items() if unit not in taken}
        if len(free) >= request.count:
            decisions.append(_start(Holding(request, choose(request, free, load), now), cluster))
        elif dismissal := _dismissal(pending, cluster, now):
            del cluster.pending[request.id]
            decisions.append(dismissal)
        elif fits:
            blocked.append(_Blocked(request.count, units.keys()))
    return decisions


def deadlines(pending: Pending) -> Iterator[float]:
    if pending.request.timeout is not None:
        yield pending.since + pending.request.timeout
    if pending.short_since is not None:
        yield pending.short_since + PATIENCE_SECONDS


def _note_shortage(pending: Pending, fits: bool, now: float) -> None:
    if fits or pending.request.wait_for_workers:
        pending.short_since = None
    elif pending.short_since is None:
        pending.short_since = now


def _spoken_for(request: Request, blocked: list[_Blocked], cluster: Cluster) -> Iterator[Unit]:
    own = {unit for unit, holder in cluster.holder_of.items() if holder in request.inside}
    for earlier in blocked:
        # Waiting behind a request that itself waits for this caller would be a deadlock.
        if len(earlier.units - own) >= earlier.count:
            yield from earlier.units


def _start(holding: Holding, cluster: Cluster) -> Grant:
    id = holding.request.id
    del cluster.pending[id]
    cluster.holdings[id] = holding
    cluster.holder_of.update({worker.unit: id for worker in holding.ranks})
    return Grant(id, holding.ranks)


def _dismissal(pending: Pending, cluster: Cluster, now: float) -> Refuse | Expire | None:
    request = pending.request
    if request.timeout is not None and now >= pending.since + request.timeout:
        return Expire(request.id, f"{why_waiting(request, cluster)}. Gave up after {request.timeout:g} s.")
    if pending.short_since is not None and now >= pending.short_since + PATIENCE_SECONDS:
        return Refuse(request.id, why_impossible(request, cluster))
    return None
