"""The policy's entry point, which applies events, enforces deadlines and runs the scheduling cycle."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import inf

from sortedcontainers import SortedList

from scheduler_plugins.policy import events as e
from scheduler_plugins.policy.cluster_state import REPLACEMENT_WAIT_SECONDS, ClusterState, keeps_place_until
from scheduler_plugins.policy.cycle import schedule
from scheduler_plugins.policy.deadlock import would_deadlock
from scheduler_plugins.policy.explain import (
    Explainer,
    unknown_workers,
    why_deadlocked,
    why_impossible,
    why_queue_is_full,
    why_time_ran_out,
)
from scheduler_plugins.policy.forecast import MAX_FORECAST_REQUESTS
from scheduler_plugins.policy.lending import Lender
from scheduler_plugins.policy.placement import BusySeconds, Load
from scheduler_plugins.policy.queue import PendingRequest, RequestClass
from scheduler_plugins.policy.records import Allocation, Interruption, Request, Settings, Worker

# A long queue's forecast costs as much as ten events, so requests that expire this close together share one.
_FORECAST_SECONDS = 1.0
_LENDER = ""  # The id of its timer, which no request has.


class Timers:
    """The time at which each request or allocation next needs attention."""

    def __init__(self) -> None:
        self._times: dict[str, float] = {}
        self._by_time = SortedList()

    def set(self, id: str, when: float) -> None:
        """Set or move the timer of this id. Infinity cancels it."""
        if id in self._times:
            self._by_time.remove((self._times.pop(id), id))
        if when < inf:
            self._times[id] = when
            self._by_time.add((when, id))

    def first(self) -> float | None:
        return self._by_time[0][0] if self._by_time else None

    def due(self, now: float) -> list[str]:
        return [id for _, id in self._by_time.irange(maximum=(now, "\U0010ffff"))]


class Allocator:
    """The policy's state machine: events go in, and decisions come out."""

    def __init__(
        self,
        clock: Callable[[], float],
        load: Load = lambda address: 0,
        settings: Settings | None = None,
        busy_seconds: BusySeconds = lambda address, request: 0,
    ) -> None:
        """Start with no workers. The two callbacks only affect which of the free workers a request gets.

        `load` counts a worker's ordinary tasks. `busy_seconds` says how long a task of somebody other than
        the requester has been running there.
        """
        self.cluster = ClusterState(settings or Settings())
        self._clock = clock
        self._load, self._busy_seconds = load, busy_seconds
        self._timers = Timers()
        self._lender = Lender(self.cluster, busy_seconds)
        self._explainer = Explainer(self.cluster, -inf)

    def handle(self, *events: e.Event) -> list[e.Decision]:
        """Apply all the events, then schedule, and return the decisions."""
        now = self._clock()
        decisions = [decision for event in events for decision in self._apply(event, now)]
        decisions += [*self._enforce_deadlines(now), *self._schedule(now)]
        # After the cycle, so that a request with no time to wait still has its one chance.
        if removals := self._remove_overdue(now):
            decisions += [*removals, *self._schedule(now)]
        decisions += self._lender.decide(now)
        self._timers.set(_LENDER, self._lender.next_time())
        return decisions

    def next_deadline(self) -> float | None:
        """Return the time at which a `Tick` is next needed."""
        return self._timers.first()

    def refusal_of(self, request: Request) -> str | None:
        """Say why the request would be refused if it arrived now, or return None. Nothing changes."""
        return self._refusal_of(self.cluster.classify(self.cluster.settings.with_defaults(request)))

    def _apply(self, event: e.Event, now: float) -> list[e.Decision]:
        cluster = self.cluster
        match event:
            case e.Requested(request, waited):
                return self._admit(cluster.settings.with_defaults(request), waited, now)
            case e.Amended(id) if id in cluster.queue.pending:
                pending = cluster.queue.pending[id]
                cluster.queue.amend(pending, self._amended(pending.request, event))
            case e.Amended(id) if id in cluster.allocations:
                allocation = cluster.allocations[id]
                allocation.request = self._amended(allocation.request, event)
                cluster.inventory.recount(allocation.held)
                self._set_allocation_timer(allocation, now)
            case e.Obstructed(id, addresses) if id in cluster.allocations:
                workers = filter(None, map(cluster.inventory.workers.get, addresses))
                cluster.set_unbilled(cluster.allocations[id], {worker.unit for worker in workers}, now)
            case e.Wished(id, wish) if id in cluster.elastic:
                request = cluster.elastic[id].request
                size = min(max(wish.workers, request.count), request.count + request.extra)
                cluster.elastic[id].elasticity.wish = replace(wish, workers=size)
            case e.Paused(id) if id in cluster.elastic:
                cluster.elastic[id].elasticity.has_paused = True
            case e.Trimmed(id, keep) if id in cluster.allocations and not cluster.allocations[id].ended:
                if cluster.trim(cluster.allocations[id], keep, now):
                    return [e.Resize(id, cluster.allocations[id].ranks, is_trim=True)]
            case e.Ended(id) if id in cluster.allocations:
                self._end(cluster.allocations[id], now)
            case e.Ended(id) if id in cluster.queue.pending:
                self._withdraw(cluster.queue.pending[id])
            case e.Vacated(id, addresses) if id in cluster.allocations:
                allocation = cluster.allocations[id]
                cluster.vacate(allocation, set(addresses), now)
                self._set_allocation_timer(allocation, now)
            case _ if isinstance(event, e.ClusterChange):
                decisions = self._change_cluster(event, now)
                # An operator who forgets a worker expects no replacement, so nobody waits for one.
                self._refresh(now, is_final=isinstance(event, e.Forgotten))
                return decisions
        return []

    def _change_cluster(self, event: e.ClusterChange, now: float) -> list[e.Decision]:
        cluster, inventory = self.cluster, self.cluster.inventory
        match event:
            case e.WorkerJoined(worker) if worker.address not in inventory.workers:
                inventory.add(worker)
                cluster.idle_since[worker.unit] = now
            case e.WorkerLeft(address, may_return, reason) if address in inventory.workers:
                return self._lose(inventory.workers[address], reason if may_return else None, now)
            case e.Remembered(workers):
                inventory.remember(workers)
            case e.Forgotten(workers):
                inventory.forget(workers)
            case e.Diagnosed(address, fault) if address in inventory.workers:
                inventory.diagnose(address, fault)
            case e.Drained(targets):
                inventory.drain(targets)
            case e.Configured(settings):
                cluster.ledger.set_half_life(settings.half_life, now)
                earlier, cluster.settings = cluster.settings, settings
                inventory.cordon_gpus(settings.require_reservation)
                for allocation in cluster.allocations.values():
                    self._set_allocation_timer(allocation, now)
                for pending in cluster.regroup_queue():
                    self._set_pending_timer(pending, now)
                return self._refuse_forbidden_requests(earlier)
        return []

    def _refuse_forbidden_requests(self, earlier: Settings) -> list[e.Decision]:
        """Refuse the waiting requests that new settings forbid."""

        @cache
        def refusal_reason(team: str, user: str, priority: int) -> str | None:
            was_granted_by_operator = priority > earlier.team(team).max_priority
            return self.cluster.settings.refusal_reason(
                team, user, -inf if was_granted_by_operator else priority
            )

        decisions: list[e.Decision] = []
        for pending in list(self.cluster.queue.pending.values()):
            request = pending.request
            if refusal := refusal_reason(request.team, request.user, request.priority):
                self._withdraw(pending)
                decisions.append(e.Refuse(request.id, refusal))
        return decisions

    def _admit(self, request: Request, waited: float, now: float) -> list[e.Decision]:
        """Queue a new request, or refuse it."""
        request_class = self.cluster.classify(request)
        if refusal := self._refusal_of(request_class):
            return [e.Refuse(request.id, refusal)]
        self._set_pending_timer(self.cluster.queue.add(request, request_class, now - waited), now)
        return []

    def _refusal_of(self, request_class: RequestClass) -> str | None:
        """Say why a new class's one request is forbidden, or why waiting would not help it."""
        cluster, request = self.cluster, request_class.example
        if refusal := self._why_forbidden(request):
            return refusal
        may_wait = (
            request.wait_for_workers
            or request.interrupted_by is not None
            or self._clock() < request.keeps_place_until
        )
        if not request_class.possible and (request_class.over_limit or not may_wait):
            return why_impossible(request_class, cluster)
        if not may_wait and (unknown := unknown_workers(request, cluster)):
            return f"Of `workers`, {unknown}. Correct the name, or leave it out."
        if not may_wait and request.inside and would_deadlock(request_class, cluster):
            return why_deadlocked(request_class)
        return None

    def _why_forbidden(self, request: Request) -> str | None:
        settings, user = self.cluster.settings, request.user
        # An operator may have raised a stored job's priority above its team's maximum.
        priority = -inf if request.was_accepted else request.priority
        if (refusal := settings.refusal_reason(request.team, user, priority)) or not request.is_new:
            return refusal
        if self.cluster.queue.waiting_by_user.get(user, 0) >= settings.max_queued_for(user):
            return why_queue_is_full(user, settings)
        return settings.time_limit_refusal(request.time_limit)

    def _amended(self, request: Request, event: e.Amended) -> Request:
        amended = replace(request, priority=event.priority, time_limit=event.time_limit)
        # A job that was accepted without a limit does not get one with a change of its priority.
        is_unchanged = event.time_limit == request.time_limit
        return amended if is_unchanged else self.cluster.settings.with_defaults(amended)

    def _withdraw(self, pending: PendingRequest) -> None:
        self.cluster.queue.remove(pending)
        self._timers.set(pending.request.id, inf)

    def _lose(self, worker: Worker, outage: str | None, now: float) -> list[e.Decision]:
        """Remove a worker and revoke its allocations. `outage` is why it is down, if it may return."""
        self.cluster.inventory.remove(worker, outage)
        self.cluster.idle_since.pop(worker.unit, None)
        decisions: list[e.Decision] = []
        for allocation in self.cluster.inventory.occupants_of(worker.unit):
            if not allocation.ended and worker in allocation.ranks:
                reason = f"worker {worker.address} (rank {allocation.ranks.index(worker)}) left the cluster"
                decisions.append(self._revoke(allocation, reason, "fault", now))
        return decisions

    def _revoke(
        self, allocation: Allocation, reason: str, interruption: Interruption | None, now: float
    ) -> e.Revoke:
        allocation.revoked = True
        self._end(allocation, now)
        return e.Revoke(allocation.request.id, reason, interruption)

    def _end(self, allocation: Allocation, now: float) -> None:
        was_running = not allocation.ended
        if was_running:
            allocation.ended_at = now
        self.cluster.reindex(allocation)
        self._set_allocation_timer(allocation, now)
        if was_running and any(
            allocation.request.id in each.request.inside for each in self.cluster.queue.nested
        ):
            self._refresh(now)

    def _refresh(self, now: float, is_final: bool = False) -> None:
        """Reassess the waiting requests. With `is_final`, none waits for a lost worker's replacement."""
        before = {
            request_class: (request_class.possible, request_class.over_limit)
            for request_class in self.cluster.queue.classes.values()
        }
        self.cluster.refresh(now)
        if changed := {
            request_class
            for request_class, was in before.items()
            if (request_class.possible, request_class.over_limit) != was
        }:
            for pending in self.cluster.queue.pending.values():
                if pending.request_class in changed:
                    if is_final:
                        pending.short_since = now - REPLACEMENT_WAIT_SECONDS
                    self._set_pending_timer(pending, now)

    def _schedule(self, now: float) -> list[e.Decision]:
        self.cluster.kept, self.cluster.claims = [], []
        if not self.cluster.queue.pending or self.cluster.is_saturated():
            return []
        decisions = schedule(self.cluster, now, self._load, self._busy_seconds)
        for decision in decisions:
            self._set_allocation_timer(self.cluster.allocations[decision.id], now)
        return decisions

    def _set_pending_timer(self, pending: PendingRequest, now: float) -> None:
        """Ask for a `Tick` when time alone next affects this request, since only events start a cycle."""
        request = pending.request
        if pending.request_class.possible or (
            request.wait_for_workers and not pending.request_class.over_limit
        ):
            pending.short_since = None
        elif pending.short_since is None:
            pending.short_since = now
        times = [pending.expires_at]
        if pending.short_since is not None:
            times.append(pending.short_since + REPLACEMENT_WAIT_SECONDS)
        if now < (place_ends := keeps_place_until(pending)):
            times.append(place_ends)
        self._timers.set(request.id, min(times))

    def _set_allocation_timer(self, allocation: Allocation, now: float) -> None:
        settings = self.cluster.settings
        times = [inf if allocation.revoked else allocation.deadline]
        if allocation.ended_at is not None and not allocation.is_lingering:
            times.append(allocation.ended_at + settings.stop_grace)
        if allocation.request.preemptible and now < allocation.since + settings.least_run_time:
            times.append(allocation.since + settings.least_run_time)
        self._timers.set(allocation.request.id, min(times) if allocation.held or allocation.loans else inf)

    def _enforce_deadlines(self, now: float) -> list[e.Decision]:
        decisions: list[e.Decision] = []
        for allocation in filter(None, map(self.cluster.allocations.get, self._timers.due(now))):
            if (
                allocation.ended_at is not None
                and now >= allocation.ended_at + self.cluster.settings.stop_grace
            ):
                allocation.is_lingering = True
                self.cluster.reindex(allocation)
            if allocation.revoked or now < allocation.deadline:
                self._set_allocation_timer(allocation, now)
            elif allocation.deadline == allocation.grace_ends_at:
                decisions.append(self._revoke(allocation, allocation.preemption_reason, "preemption", now))
            else:
                reason = why_time_ran_out(allocation.request, self.cluster.settings)
                decisions.append(self._revoke(allocation, reason, None, now))
        return decisions

    def _was_lately_forecast(self, pending: PendingRequest, now: float) -> bool:
        is_recent = pending.since < self._explainer.now and now < self._explainer.now + _FORECAST_SECONDS
        return is_recent and len(self.cluster.queue.pending) > MAX_FORECAST_REQUESTS

    def _remove_overdue(self, now: float) -> list[e.Decision]:
        """Remove the requests that have timed out, or for which the cluster has long been too small."""
        cluster, explainer = self.cluster, Explainer(self.cluster, now)
        decisions: list[e.Decision] = []
        for pending in filter(None, map(cluster.queue.pending.get, self._timers.due(now))):
            request = pending.request
            if now >= pending.expires_at:
                if not self._was_lately_forecast(pending, now):
                    self._explainer = explainer
                decisions.append(e.Expire(request.id, self._explainer.why_expired(pending)))
            elif pending.short_since is not None and now >= pending.short_since + REPLACEMENT_WAIT_SECONDS:
                decisions.append(e.Refuse(request.id, why_impossible(cluster.classify(request), cluster)))
            else:
                self._set_pending_timer(pending, now)
        for decision in decisions:
            self._withdraw(cluster.queue.pending[decision.id])
        return decisions
