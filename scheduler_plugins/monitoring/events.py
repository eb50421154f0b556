"""The life cycle of each request, as it is logged, counted and shown on the dashboard's timeline."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from scheduler_plugins import policy
from scheduler_plugins.admin.reports import gpu_count
from scheduler_plugins.controller import Controller
from scheduler_plugins.monitoring.team_stats import EventCounters

TOPIC = "gpuboost"
ACTIONS = ("requested", "granted", "refused", "expired", "withdrawn", "preempted", "resized", "ended")

_MAX_TIMELINE_ENTRIES = 1_000
_MAX_TIMELINE_RANKS = 10_000  # In all of them.


@dataclass(slots=True)
class TimelineEntry:
    """The time for which one reservation had the same workers."""

    request: policy.Request
    ranks: tuple[policy.Worker, ...]
    start: float
    end: float | None = None
    outcome: str | None = None
    was_preempted: bool = False
    was_resized: bool = False  # If so, another entry follows it.
    granted: float = 0.0  # Earlier than the start, after a resize.


class EventLog:
    """Writes the policy's events and decisions to Dask's event log, counts them, and keeps the latest."""

    def __init__(self, controller: Controller) -> None:
        self.counters = EventCounters(controller.cluster)
        self.present: dict[str, TimelineEntry] = {}
        self.past: deque[TimelineEntry] = deque()
        self.complete_since = controller.now()
        self._controller = controller
        self._waiting: dict[str, tuple[policy.Request, float]] = {}
        self._past_ranks = 0

    def record(self, entries: Iterable[policy.Event | policy.Decision]) -> None:
        now, cluster = self._controller.now(), self._controller.cluster
        for entry in entries:
            match entry:
                case policy.Requested(request):
                    self._admit(request, now)
                case policy.Allocate(id, ranks):
                    self._grant(id, ranks, now)
                case policy.Refuse(id, reason) if id in self._waiting:
                    self._leave_queue("refused", id, reason, now)
                case policy.Expire(id, reason) if id in self._waiting:
                    self._leave_queue("expired", id, reason, now)
                case policy.Preempt(id, reason):
                    self.present[id].was_preempted = True
                    self._log("preempted", self.present[id].request, reason=reason)
                case policy.Resize(id):
                    self._resize(self.present[id], entry, now)
                case policy.Ended(id) if id in self._waiting:
                    self._leave_queue("withdrawn", id, self._why_it_ended(id), now)
                case policy.Ended(id) if id in self.present:
                    self._end(self.present[id], now)
                case policy.Vacated(id) if id in self.present and id not in cluster.allocations:
                    self._archive(self.present.pop(id), now)

    def _admit(self, request: policy.Request, now: float) -> None:
        self._waiting[request.id] = request, now
        self._log("requested", request)

    def _grant(self, id: str, ranks: tuple[policy.Worker, ...], now: float) -> None:
        request, since = self._controller.cluster.allocations[id].request, self._waiting.pop(id)[1]
        self.present[id] = TimelineEntry(request, ranks, now, granted=now)
        self.counters.of(request.team).count_wait(now - since)
        self._log("granted", request, seconds=now - since, **_size(request, ranks))

    def _resize(self, item: TimelineEntry, resize: policy.Resize, now: float) -> None:
        reason = f"it went from {len(item.ranks)} to {len(resize.ranks)} workers"
        reason += ", by force" if resize.is_forced else ""
        self.present[resize.id] = replace(item, ranks=resize.ranks, start=now)
        item.outcome, item.was_resized = reason, True
        self._archive(item, now)
        self._log("resized", item.request, reason=reason, **_size(item.request, resize.ranks))

    def _leave_queue(self, action: str, id: str, reason: str, now: float) -> None:
        request, since = self._waiting.pop(id)
        self._log(action, request, seconds=now - since, reason=reason)

    def _end(self, item: TimelineEntry, now: float) -> None:
        item.outcome = self._why_it_ended(item.request.id)
        self._log("ended", item.request, seconds=now - item.granted, reason=item.outcome)

    def _why_it_ended(self, id: str) -> str:
        return self._controller.leases[id].ended.result()

    def _archive(self, item: TimelineEntry, now: float) -> None:
        item.end = now
        self.past.append(item)
        self._past_ranks += len(item.ranks)
        while len(self.past) > _MAX_TIMELINE_ENTRIES or self._past_ranks > _MAX_TIMELINE_RANKS:
            forgotten = self.past.popleft()
            self._past_ranks -= len(forgotten.ranks)
            self.complete_since = forgotten.end or now

    def _log(self, action: str, request: policy.Request, **details: Any) -> None:
        team = self._controller.cluster.settings.team_for(request)
        self.counters.of(team).events[action] += 1
        who = {"id": request.id, "name": request.name, "user": request.user, "team": team}
        self._controller.scheduler.log_event(TOPIC, {"action": action, **who, **details})


def _size(request: policy.Request, ranks: tuple[policy.Worker, ...]) -> dict[str, Any]:
    gpus = gpu_count(request.fraction * policy.count_gpus(ranks))
    return {"n_gpus": gpus, "workers": [worker.address for worker in ranks]}
