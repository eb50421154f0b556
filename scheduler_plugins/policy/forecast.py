"""The forecast of each waiting request's place in the queue, and of its start."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from heapq import heappop, heappush
from itertools import islice
from math import inf

from scheduler_plugins.policy.backfill import Timeline
from scheduler_plugins.policy.cluster_state import ClusterState, keeps_place_until
from scheduler_plugins.policy.fair_share import BackfillWindows, in_fair_share_order
from scheduler_plugins.policy.inventory import WorkerPool
from scheduler_plugins.policy.queue import PendingRequest
from scheduler_plugins.policy.records import Allocation

# These keep a forecast to some tens of milliseconds of the scheduler's event loop.
MAX_FORECAST_REQUESTS = 500
_MAX_VISITS = 10_000  # Later requests get a place in the queue, but no expected start.
# So that one user's requests, which hold up nobody else, do not crowd the others out of the forecast.
_MAX_DEFERRED_PER_USER = 100


@dataclass(frozen=True)
class QueuePosition:
    """A waiting request's place in the queue, and its expected start."""

    ahead: int  # Earlier requests that could use the same workers.
    start: float | None  # If nothing else arrives, and every job stays to its time limit.


def forecast(cluster: ClusterState, now: float) -> dict[str, QueuePosition]:
    """Return the positions of the first `MAX_FORECAST_REQUESTS` requests, by id, in scheduling order.

    It simulates fair share, quotas and limits itself, and does not run the steps of `cycle.schedule`.
    """
    simulation = _Simulation(cluster, now)
    for pending in islice(simulation.in_fair_share_order(), MAX_FORECAST_REQUESTS):
        simulation.add(pending)
    return simulation.finish()


class _Simulation:
    """Books waiting requests on a timeline, one after another.

    A request that its user's limit holds up is deferred: it takes its turn only once the limit allows it.
    """

    def __init__(self, cluster: ClusterState, now: float) -> None:
        self._cluster, self._now = cluster, now
        self._timeline = Timeline.of(cluster).copy()
        self._windows = BackfillWindows()
        self._positions: dict[str, QueuePosition] = {}
        self._competing: Counter[WorkerPool] = Counter()
        self._served: Counter[tuple[str, str | None]] = Counter()
        self._deferred: dict[str, deque[PendingRequest]] = {}  # By user.
        self._next_turns: list[tuple[float, str]] = []  # A heap of when each of those users may go on.

    def in_fair_share_order(self) -> Iterator[PendingRequest]:
        def usage_score(team: str, user: str | None) -> float:
            return self._cluster.ledger.usage_score((team, user), self._now, self._served[team, user])

        return in_fair_share_order(self._cluster, self._windows, usage_score, Counter())

    def add(self, pending: PendingRequest) -> None:
        request, request_class = pending.request, pending.request_class
        if not request_class.servable:
            self._positions[request.id] = QueuePosition(self._count_ahead(pending), None)
            self._book_survivors(pending)
            return
        for user in (None, request.user):
            self._served[request.team, user] += request_class.gpus
        if self._timeline.under_user_limit_at(pending) > -inf or (
            request_class.gpus and request.user in self._deferred
        ):
            self._defer(pending)
            return
        while self._is_overtaken_by_deferred(pending):
            self._place_next_deferred()
        self._place(pending)

    def finish(self) -> dict[str, QueuePosition]:
        while self._next_turns:
            self._place_next_deferred()
        return self._positions

    @property
    def _may_book(self) -> bool:
        return self._timeline.visits < _MAX_VISITS

    def _defer(self, pending: PendingRequest) -> None:
        user = pending.request.user
        if user not in self._deferred:
            self._deferred[user] = deque()
            heappush(self._next_turns, (self._timeline.under_user_limit_at(pending), user))
        self._deferred[user].append(pending)
        if len(self._deferred[user]) >= _MAX_DEFERRED_PER_USER:
            self._windows[pending.request_class] = -inf

    def _is_overtaken_by_deferred(self, pending: PendingRequest) -> bool:
        if not self._next_turns or self._next_turns[0][0] == inf or not self._may_book:
            return False
        start, _ = self._timeline.earliest(pending, pending.request_class.usable)
        return self._next_turns[0][0] <= max(start, self._now)

    def _place_next_deferred(self) -> None:
        _, user = heappop(self._next_turns)
        deferred = self._deferred[user]
        self._place(deferred.popleft())
        if deferred:
            heappush(self._next_turns, (self._timeline.under_user_limit_at(deferred[0]), user))
        else:
            del self._deferred[user]

    def _place(self, pending: PendingRequest) -> None:
        start = self._book(pending) if self._may_book else inf
        position = QueuePosition(self._count_ahead(pending), start if start < inf else None)
        self._positions[pending.request.id] = position
        self._competing[pending.request_class.pool] += 1

    def _count_ahead(self, pending: PendingRequest) -> int:
        usable = pending.request_class.usable
        return sum(count for pool, count in self._competing.items() if not pool.usable.isdisjoint(usable))

    def _book(self, pending: PendingRequest) -> float:
        request, request_class, timeline = pending.request, pending.request_class, self._timeline
        start, units = timeline.earliest(pending, request_class.usable)
        start = max(start, self._now)
        if start == inf and timeline.quotas.remaining_quota(request) >= request_class.gpus:
            # It keeps every unit that comes free, for an unknown time.
            units, request = list(request_class.usable), replace(request, team="", user="", preemptible=True)
        ranks = tuple(request_class.pool.workers[unit][0] for unit in units)
        timeline.book(Allocation(request, ranks, start))
        return start

    def _book_survivors(self, pending: PendingRequest) -> None:
        """Book the workers that a job keeps for a while, though they are too few for it to start."""
        request_class, until = pending.request_class, keeps_place_until(pending)
        if not self._may_book or until <= self._now:
            return
        self._timeline.visits += len(request_class.usable)
        request = replace(
            pending.request, team="", user="", preemptible=True, time_limit=until - pending.since
        )
        survivors = tuple(request_class.pool.workers[unit][0] for unit in request_class.usable)
        self._timeline.book(Allocation(request, survivors, pending.since))
