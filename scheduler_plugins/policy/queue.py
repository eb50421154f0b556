"""The waiting requests, indexed so that a scheduling cycle can skip most of them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count
from math import inf
from operator import attrgetter
from typing import TypeAlias
from weakref import WeakValueDictionary

from sortedcontainers import SortedList

from scheduler_plugins.policy.inventory import WorkerPool
from scheduler_plugins.policy.records import Allocation, Request, Unit

# However short its timeout, a request that only lent workers keep from starting waits this long for them.
_STEP_DOWN_SECONDS = 3.0


class SizeClass:
    """A token for all requests that want the same units. It hashes much faster than their fields."""


@dataclass(eq=False)
class RequestClass:
    """The waiting requests that agree in the fields of `_class_key`, and so wait for the same reason.

    `ClusterState.assess` fills it in.
    """

    example: Request  # The others may differ from it in any other field, such as the name or the time limit.
    pool: WorkerPool
    # A user with a limit on GPUs has classes of their own, as that is a further reason to wait.
    limited_user: str | None = None
    size: SizeClass = field(default_factory=SizeClass)
    time_limits: SortedList = field(default_factory=SortedList)
    shortest: float = inf  # The shortest of those time limits.
    usable: frozenset[Unit] = frozenset()  # The pool's units in service, less the enclosing reservations'.
    gpus: int = 0  # What one such request takes, in millionths.
    servable: bool = True  # Whether it could start if every allocation ended.
    possible: bool = True  # The same, if no worker were down or out of service.
    over_limit: bool = False  # Whether it exceeds its team's or user's limit, so more workers would not help.
    keeps_place_until: float = -inf  # No earlier than that of any of its requests.


@dataclass(eq=False, slots=True)
class PendingRequest:
    """A request in the queue."""

    request: Request
    since: float
    request_class: RequestClass
    arrival: int
    # When the cluster became too small for a request that it could once meet.
    short_since: float | None = None
    has_recalled: bool = False  # Whether elastic holders have been told to step down for it.

    @property
    def expires_at(self) -> float:
        return self.since + max(self.request.timeout, _STEP_DOWN_SECONDS if self.has_recalled else 0)


Fifo: TypeAlias = dict[str, PendingRequest]  # By id, in order of arrival.
FifosByClass: TypeAlias = dict[RequestClass, Fifo]  # One user's requests of one priority.


class RequestQueue:
    """The waiting requests, in one FIFO for each priority, team, user and request class."""

    def __init__(self) -> None:
        self.pending: dict[str, PendingRequest] = {}
        self.fifos: dict[int, dict[str, dict[str, FifosByClass]]] = {}  # By priority, team and user.
        self.recovering: Fifo = {}  # Running jobs that lost a worker.
        # The blocked requests that others have overtaken, each with those of them that are of its own team.
        self.backfilled_around: dict[PendingRequest, list[Allocation]] = {}
        self.classes: dict[Hashable, RequestClass] = {}
        self.nested: set[PendingRequest] = set()  # The requests that were made inside a reservation.
        self.classes_of_team: dict[str, dict[RequestClass, None]] = {}
        self.classes_of_limited_user: dict[str, dict[RequestClass, None]] = {}
        self.waiting_by_user: dict[str, int] = {}
        self._sizes: WeakValueDictionary[Hashable, SizeClass] = WeakValueDictionary()
        self._arrivals = count(1)

    def add(self, request: Request, request_class: RequestClass, now: float) -> PendingRequest:
        # A job that has run before goes ahead of its user's others.
        arrival = 0 if request.interrupted_by else next(self._arrivals)
        pending = self.pending[request.id] = PendingRequest(
            request=request, since=now, request_class=request_class, arrival=arrival
        )
        self._enter_class(pending)
        if request.interrupted_by == "fault":
            self.recovering[request.id] = pending
        if request.inside:
            self.nested.add(pending)
        self.waiting_by_user[request.user] = self.waiting_by_user.get(request.user, 0) + 1
        return pending

    def amend(self, pending: PendingRequest, request: Request) -> None:
        """Replace a request by one with another priority or time limit, which keeps its order of arrival."""
        self._leave_class(pending)
        pending.request = request
        self._enter_class(pending)

    def reclassify(self, pending: PendingRequest, request_class: RequestClass) -> None:
        """Move a request to another class. It keeps its order of arrival."""
        self._leave_class(pending)
        pending.request_class = request_class
        self._enter_class(pending)

    def size_of(self, request: Request, pool: WorkerPool) -> SizeClass:
        return self._sizes.setdefault((pool, request.count, request.fraction, request.inside), SizeClass())

    def waiting_classes(self) -> list[RequestClass]:
        return list(self.classes.values())

    def remove(self, pending: PendingRequest) -> None:
        request = pending.request
        del self.pending[request.id]
        self.recovering.pop(request.id, None)
        self.backfilled_around.pop(pending, None)
        self.nested.discard(pending)
        self._leave_class(pending)
        self.waiting_by_user[request.user] -= 1
        if not self.waiting_by_user[request.user]:
            del self.waiting_by_user[request.user]

    def _enter_class(self, pending: PendingRequest) -> None:
        """Put the request in its class and its FIFO. An equal class that exists replaces its own."""
        request = pending.request
        request_class = self.classes.setdefault(_class_key(pending.request_class), pending.request_class)
        pending.request_class = request_class
        users = self.fifos.setdefault(request.priority, {}).setdefault(request.team, {})
        fifos = users.setdefault(request.user, {})
        fifo = fifos.setdefault(request_class, {})
        if fifo and pending.arrival <= next(reversed(fifo.values())).arrival:
            in_order = sorted([pending, *fifo.values()], key=attrgetter("arrival"))
            fifos[request_class] = {each.request.id: each for each in in_order}
        else:
            fifo[request.id] = pending
        request_class.time_limits.add(request.time_limit)
        request_class.shortest = request_class.time_limits[0]
        request_class.keeps_place_until = max(request_class.keeps_place_until, request.keeps_place_until)
        self.classes_of_team.setdefault(request.team, {})[request_class] = None
        if request_class.limited_user is not None:
            self.classes_of_limited_user.setdefault(request.user, {})[request_class] = None

    def _leave_class(self, pending: PendingRequest) -> None:
        request, request_class = pending.request, pending.request_class
        _delete(self.fifos, request.priority, request.team, request.user, request_class, request.id)
        request_class.time_limits.remove(request.time_limit)
        if request_class.time_limits:
            request_class.shortest = request_class.time_limits[0]
        else:
            _delete(self.classes_of_team, request.team, request_class)
            del self.classes[_class_key(request_class)]
            if request_class.limited_user is not None:
                _delete(self.classes_of_limited_user, request.user, request_class)


def _class_key(request_class: RequestClass) -> Hashable:
    """Return the fields that a request class shares. More fields mean more classes, and a slower cycle."""
    request = request_class.example
    return (
        request.selector,
        request.count,
        request.fraction,
        request.inside,
        request.team,
        request.preemptible,
        request_class.limited_user,
    )


def _delete(tree: dict, key: Hashable, *deeper: Hashable) -> None:
    """Delete a leaf of nested dicts, and the branches that this leaves empty."""
    if deeper:
        _delete(tree[key], *deeper)
    if not deeper or not tree[key]:
        del tree[key]
