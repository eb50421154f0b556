"""The order in which the scheduling cycle considers waiting requests: by quota, priority and fair share."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from heapq import heapify, heappop, heapreplace, merge
from math import inf
from operator import attrgetter
from typing import TypeAlias

from scheduler_plugins.policy.cluster_state import ClusterState
from scheduler_plugins.policy.queue import Fifo, FifosByClass, PendingRequest, RequestClass, SizeClass

UsageScore: TypeAlias = Callable[[str, str | None], float]  # Of a team, or of one of its users.
_NOT_FETCHED = -1


class BackfillWindows(dict[SizeClass | RequestClass, float]):
    """The longest time limit with which a request of some size or class is still worth considering."""

    def of(self, request_class: RequestClass) -> float:
        return min(self.get(request_class.size, inf), self.get(request_class, inf))


def in_fair_share_order(
    cluster: ClusterState, windows: BackfillWindows, usage_score: UsageScore, claimed: Counter[str]
) -> Iterator[PendingRequest]:
    """Yield the jobs that lost a worker, then the requests within their team's quota, then the rest.

    The last two groups go by priority; then come those that others were backfilled around; then the team with
    the lowest usage score for its weight; then that team's user likewise; then arrival. The order is lazy: it
    follows the scores as they grow, and never visits the requests that `windows` has come to rule out.
    `claimed` is what each team is about to get, which counts against its quota.
    """
    yield from (seen := dict.fromkeys(cluster.queue.recovering.values()))
    for within_quota_only in (True, False):
        one_pass = _Pass(
            cluster=cluster,
            windows=windows,
            usage_score=usage_score,
            claimed=claimed,
            within_quota_only=within_quota_only,
        )
        for pending in one_pass.requests():
            if pending not in seen:
                seen[pending] = None
                yield pending


@dataclass(frozen=True)
class _Pass:
    """One pass over the queue, from the highest priority down."""

    cluster: ClusterState
    windows: BackfillWindows
    usage_score: UsageScore
    claimed: Counter[str]
    within_quota_only: bool

    def requests(self) -> Iterator[PendingRequest]:
        queue, settings = self.cluster.queue, self.cluster.settings
        backfilled_around = defaultdict(list)
        for pending, backfilled in queue.backfilled_around.items():
            backfilled_around[pending.request.priority].append((pending, backfilled))
        # A class that is ruled out stays so, and is dropped: there may be as many priorities as requests.
        classes = {
            team: set(of_team)
            for team, of_team in queue.classes_of_team.items()
            if not self.within_quota_only or self._unused_quota(team) > 0
        }
        for priority in sorted(queue.fifos, reverse=True):
            for pending, backfilled in backfilled_around.pop(priority, ()):
                lent = sum(allocation.gpus for allocation in backfilled)
                if (
                    not self.within_quota_only
                    or 0 < pending.request_class.gpus <= self._unused_quota(pending.request.team) + lent
                ):
                    yield pending
            if not backfilled_around and not any(classes.values()):
                return
            streams = {
                team: self._of_team(team, users, classes[team])
                for team, users in queue.fifos[priority].items()
                if classes.get(team)
            }
            yield from _round_robin(
                streams, lambda team: self.usage_score(team, None) / settings.team(team).weight
            )

    def _of_team(
        self, team: str, users: Mapping[str, FifosByClass], classes: set[RequestClass]
    ) -> Iterator[PendingRequest]:
        classes -= {request_class for request_class in classes if not self._is_open(request_class)}
        weight_of = self.cluster.settings.team(team).weight_of
        streams = {
            user: self._of_user(fifos, classes)
            for user, fifos in users.items()
            if not classes.isdisjoint(fifos)
        }
        still_open = list(classes)
        for pending in _round_robin(
            streams,
            lambda user: self.usage_score(team, user) / weight_of(user),
            lambda user: _first_arrival(users[user]),
        ):
            if self._is_open(pending.request_class):  # It may have closed since the merging looked ahead.
                yield pending
            while still_open and not self._is_open(still_open[-1]):
                still_open.pop()
            if not still_open:  # On a full cluster, the first user's turn usually rules out all the others.
                return

    def _of_user(self, fifos: FifosByClass, classes: set[RequestClass]) -> Iterator[PendingRequest]:
        open_fifos = [
            self._of_fifo(each, fifo)
            for each, fifo in fifos.items()
            if each in classes and self._is_open(each)
        ]
        # Most users have one, and every cycle comes here for each user.
        yield from open_fifos[0] if len(open_fifos) == 1 else merge(*open_fifos, key=attrgetter("arrival"))

    def _of_fifo(self, request_class: RequestClass, fifo: Fifo) -> Iterator[PendingRequest]:
        window = self.windows.of(request_class)
        for pending in fifo.values():
            if pending.request.time_limit <= window:
                yield pending
                if not self._is_open(request_class):
                    return
                window = self.windows.of(request_class)

    def _is_open(self, request_class: RequestClass) -> bool:
        windows, shortest = self.windows, request_class.shortest
        if shortest > windows.get(request_class.size, inf) or shortest > windows.get(request_class, inf):
            return False
        if self.within_quota_only:
            return 0 < request_class.gpus <= self._unused_quota(request_class.example.team)
        return True

    def _unused_quota(self, team: str) -> int:
        return self.cluster.quotas.unused_quota(team) - self.claimed.get(team, 0)


def _first_arrival(fifos: FifosByClass) -> int:
    """Return the arrival of a user's earliest request, if that is quick to find, or else an earlier one."""
    if len(fifos) > 1:
        return _NOT_FETCHED
    (fifo,) = fifos.values()
    return next(iter(fifo.values())).arrival


def _round_robin(
    streams: Mapping[str, Iterator[PendingRequest]],
    score: Callable[[str], float],
    first_arrival: Callable[[str], int] = lambda name: _NOT_FETCHED,
) -> Iterator[PendingRequest]:
    """Yield the next request of the stream with the lowest score; among equals, the earliest.

    A stream is advanced only when its turn comes, and only serving it changes its score. None of its
    requests came before its `first_arrival`, which spares looking into every stream of an equal score.
    """
    heap: list[tuple[float, int, str, PendingRequest | None]] = [
        (score(name), first_arrival(name), name, None) for name in streams
    ]
    heapify(heap)
    while heap:
        lowest, _, name, pending = heap[0]
        if pending:
            yield pending
            heapreplace(heap, (score(name), _NOT_FETCHED, name, None))
        elif pending := next(streams[name], None):
            heapreplace(heap, (lowest, pending.arrival, name, pending))
        else:
            heappop(heap)
