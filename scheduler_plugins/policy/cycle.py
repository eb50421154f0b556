"""The scheduling cycle: one pass over the waiting requests, in which each starts, preempts or waits."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import cached_property
from math import inf

from scheduler_plugins.policy.backfill import Timeline
from scheduler_plugins.policy.cluster_state import ClusterState, keeps_place_until
from scheduler_plugins.policy.deadlock import BlockedCallers
from scheduler_plugins.policy.events import Allocate, Decision, Preempt
from scheduler_plugins.policy.fair_share import BackfillWindows, in_fair_share_order
from scheduler_plugins.policy.loans import lent_gpus, loans_in_the_way, recall_share, room_beside
from scheduler_plugins.policy.placement import BusySeconds, Load, place, shortlist
from scheduler_plugins.policy.preemption import ProjectedState, choose_victims, earliest_preemptions
from scheduler_plugins.policy.queue import PendingRequest, RequestClass
from scheduler_plugins.policy.records import WHOLE_GPU, Allocation, Loan, Request, Unit, Worker

# The backfill window that no time limit fits.
_CLOSED = -1.0
# Each backfill reservation is checked against all before it. Past this many, a blocked request just keeps
# every unit that it could use.
_MAX_BACKFILL_RESERVATIONS = 16


def schedule(cluster: ClusterState, now: float, load: Load, busy_seconds: BusySeconds) -> list[Decision]:
    """Decide which waiting requests start now, and which allocations are preempted for them.

    Each request goes through the steps below until one of them deals with it. A new scheduling rule is one
    more step: a method of `Cycle` that returns True to end the request's turn. `explain.py` must learn the
    rule too, to tell users why they wait and for how long.
    """
    cycle = Cycle(cluster, now, load, busy_seconds)
    for pending in cycle.in_fair_share_order():
        if cycle.skip_if_unservable(pending):
            continue
        free = cycle.free_units_for(pending)
        if cycle.skip_if_nothing_is_left(pending, free):
            continue
        offer = cycle.apply_quotas_and_backfill(pending, free)
        if cycle.recall_loans_for(offer):
            continue
        if cycle.start_if_it_fits(offer):
            continue
        if cycle.wait_behind_blocked_requests(offer):
            continue
        if cycle.claim_terminating_units(offer):
            continue
        if cycle.preempt_for(offer):
            continue
        if cycle.wait_for_user_limit(offer):
            continue
        cycle.make_backfill_reservation(offer)
    return cycle.finish()


@dataclass(frozen=True)
class BackfillReservation:
    """The units that a blocked request will start on. Others may use them only for `window` seconds."""

    pending: PendingRequest
    units: Set[Unit]
    window: float


@dataclass(slots=True)
class Offer:
    """What a request could have at its turn in the cycle."""

    pending: PendingRequest
    free: Set[Unit]  # The units, lent or not, on which it fits, and that no earlier request has claimed.
    units: Set[Unit]  # Those, less the ones that the `binding` backfill reservations keep from it.
    binding: list[BackfillReservation]  # Those whose windows its time limit exceeds.
    # The blocked requests for which it must leave room under the caps: the limits, and others' quotas.
    ahead: list[PendingRequest]
    remaining_quota: float  # The most that the quotas and limits let it take, in millionths of a GPU.
    is_within_user_limit: bool

    @property
    def has_enough_units(self) -> bool:
        return len(self.units) >= self.pending.request.count

    @property
    def is_within_caps(self) -> bool:
        return self.remaining_quota >= self.pending.request_class.gpus


class Cycle:
    """The steps of `schedule`, and what the earlier requests of one cycle have taken or claimed.

    A step that sets a backfill window rules out a whole size or class of requests for the rest of the cycle,
    which is what keeps a cycle fast with thousands waiting. A step whose reason holds for one request only
    must leave the windows alone.
    """

    def __init__(self, cluster: ClusterState, now: float, load: Load, busy_seconds: BusySeconds) -> None:
        self._cluster, self._now, self._load, self._busy_seconds = cluster, now, load, busy_seconds
        self._free = cluster.inventory.free
        self._projected = ProjectedState.of(cluster)
        # What a request is sure to get from terminating allocations is closed to all later ones.
        self._claimed_units: set[Unit] = set()
        self._quotas = cluster.quotas.copy()  # With those claims.
        self._windows = BackfillWindows()
        self._backfill: list[BackfillReservation] = []
        # Only the first blocked request that could use a unit, or that a cap holds up, may reserve it.
        self._awaited_units: set[Unit] = set()
        self._awaited_caps: set[str | None] = set()  # A team's limit, or None for what no quota covers.
        # Each user's first request that waits for their own limit. It holds up only that user's later ones.
        self._awaited_user_limits: dict[str, BackfillReservation] = {}
        self._kept_units: set[Unit] = set()  # For blocked requests that have no backfill reservation.
        self._keeping_place: set[RequestClass] = set()
        self._started: list[PendingRequest] = []
        # The elastic ones among those, each with the workers that it borrows if no later request takes them.
        self._borrowing: list[tuple[Allocation, list[Worker]]] = []
        self._decisions: list[Decision] = []

    def in_fair_share_order(self) -> Iterator[PendingRequest]:
        """Yield the requests lazily, so that each one's turn reflects what was granted before it."""

        def usage_score(team: str, user: str | None) -> float:
            return self._cluster.ledger.usage_score((team, user), self._now)

        return in_fair_share_order(self._cluster, self._windows, usage_score, self._projected.claimed)

    def skip_if_unservable(self, pending: PendingRequest) -> bool:
        """Skip a request that could not start even on an idle cluster, as its workers are now.

        It blocks nobody, except that a running job keeps its other workers while a lost one restarts, and so
        does a restored job while the workers join a restarted scheduler.
        """
        request_class = pending.request_class
        if request_class.servable:
            return False
        if self._now < keeps_place_until(pending):
            self._keep_place(pending)
            self._windows[request_class] = _CLOSED
        elif self._now >= request_class.keeps_place_until:
            self._windows[request_class] = _CLOSED
        return True

    def free_units_for(self, pending: PendingRequest) -> set[Unit]:
        """Return the units on which the request fits, and that no earlier request has claimed."""
        free = self._free.fitting(pending.request.fraction, pending.request_class.usable)
        free -= self._claimed_units
        if not pending.request.inside:
            free -= self._kept_units
        return free

    def skip_if_nothing_is_left(self, pending: PendingRequest, free: Set[Unit]) -> bool:
        """Skip all requests of this size if, whatever their time limits, none can start or claim a unit."""
        request_class = pending.request_class
        if len(free) >= pending.request.count or not request_class.usable <= self._awaited_units:
            return False
        self._windows[request_class.size] = _CLOSED
        return True

    def apply_quotas_and_backfill(self, pending: PendingRequest, free: set[Unit]) -> Offer:
        """Work out what the request may take without passing a cap or delaying a blocked request."""
        request = pending.request
        binding = [each for each in self._backfill if request.time_limit > each.window]
        if (own := self._awaited_user_limits.get(request.user)) and request.time_limit > own.window:
            binding.append(own)
        if request.inside:
            # Waiting behind a request that itself waits for callers that wait would be a deadlock.
            binding = [each for each in binding if self._blocked_callers.admits(each.pending.request_class)]
        ahead = []
        if gpus := pending.request_class.gpus:
            ahead = [each.pending for each in binding if each.pending.request_class.gpus]
        is_limited = gpus and pending.request_class.limited_user is not None
        return Offer(
            pending=pending,
            free=free,
            units=free.difference(*(each.units for each in binding)),
            binding=binding,
            ahead=ahead,
            remaining_quota=self._quotas.remaining_quota(request, ahead),
            is_within_user_limit=not is_limited or self._quotas.under_user_limit(request.user, ahead) >= gpus,
        )

    def recall_loans_for(self, offer: Offer) -> bool:
        """If only loans keep the request from starting, recall them, and claim its units meanwhile."""
        pending, cluster = offer.pending, self._cluster
        if not (cluster.inventory.loans and offer.has_enough_units and offer.is_within_caps):
            return False
        if not (loans := loans_in_the_way(pending, offer.units, self._quotas, cluster, self._now)):
            return False
        for loan in loans:
            loan.is_recalled = loan.is_needed = True
            if not loan.is_vacating:
                loan.deadline = min(loan.deadline, self._now + cluster.settings.preemption_grace)
        self._claim_units(pending, units := self._units_after(loans, offer))
        if pending.request.elastic and not pending.has_recalled:
            ranks = tuple(pending.request_class.pool.workers[unit][0] for unit in units)
            newcomer = Allocation(pending.request, ranks, self._now)
            recall_share(newcomer, loans, offer.units, self._quotas, cluster, self._now)
        pending.has_recalled = True
        return True

    def start_if_it_fits(self, offer: Offer) -> bool:
        """Place the request and allocate its workers, if the offer is enough."""
        if not (offer.has_enough_units and offer.is_within_caps):
            return False
        pending, cluster = offer.pending, self._cluster
        request, pool = pending.request, pending.request_class.pool
        units = offer.units - cluster.inventory.loans.keys() if cluster.inventory.loans else offer.units
        count = self._size_of_grant(offer, len(units))
        if pool.kind == "gpu":
            count, units = shortlist(request, count, units, cluster.inventory, self._busy_seconds)
        ranks = place(request, count, units, pool, self._free, self._load)
        if request.elastic:
            own = place(request, request.count, {each.unit for each in ranks}, pool, self._free, self._load)
            allocation = cluster.start(pending, own, self._now)
            self._borrowing.append((allocation, [worker for worker in ranks if worker not in own]))
        else:
            allocation = cluster.start(pending, ranks, self._now)
            self._decisions.append(Allocate(request.id, ranks))
        self._projected.hold(allocation)
        self._quotas.change(request, allocation.gpus)
        self._started.append(pending)
        self._record_backfill(allocation)
        return True

    def wait_behind_blocked_requests(self, offer: Offer) -> bool:
        """Let the request wait if an earlier one already waits for the same units, or under the same cap.

        Later requests like it are then worth considering only if they are short enough to be backfilled.
        """
        request_class = offer.pending.request_class
        window = max((each.window for each in offer.binding), default=_CLOSED)
        if not offer.has_enough_units and request_class.usable <= self._awaited_units:
            self._windows[request_class.size] = window
            return True
        if not offer.is_within_caps and self._is_its_cap_awaited(offer):
            self._windows[request_class] = window
            return True
        return False

    def claim_terminating_units(self, offer: Offer) -> bool:
        """Claim units for the request if it can start once the terminating allocations are gone."""
        if not self._cluster.terminating and not self._cluster.preemptible:
            return False
        among = self._claimable_by(offer.pending)
        if not self._projected.admits(offer.pending, among, offer.ahead):
            return False
        self._claim(offer.pending, among)
        return True

    def preempt_for(self, offer: Offer) -> bool:
        """Preempt allocations and claim their units, but only if that lets the request start."""
        pending = offer.pending
        if not self._cluster.preemptible or self._now >= pending.since + pending.request.timeout:
            return False
        among = self._claimable_by(pending)
        victims = choose_victims(pending, among, offer.ahead, self._projected, self._cluster, self._now)
        if not victims:
            return False
        for victim in victims:
            self._preempt(victim, pending)
        self._claim(pending, among)
        return True

    def wait_for_user_limit(self, offer: Offer) -> bool:
        """Let the request wait if its user's limit holds it up. No units are kept for it.

        That user's later requests may take room under the limit only if they end before it has enough.
        """
        if offer.is_within_user_limit:
            return False
        pending, user, window = offer.pending, offer.pending.request.user, _CLOSED
        has_room = self._cluster.quotas.under_user_limit(user) > 0  # Most who wait have none.
        if has_room and (start := Timeline.of(self._cluster).under_user_limit_at(pending)) < inf:
            window = max(_CLOSED, start - self._now)
        self._awaited_user_limits[user] = BackfillReservation(pending, frozenset(), window)
        if self._quotas.under_user_limit(user) < pending.request_class.gpus:  # It needs all that is left.
            for each in self._cluster.queue.classes_of_limited_user[user]:
                if each.gpus and not each.example.inside:
                    self._windows[each] = min(window, self._windows.get(each, inf))
        return True

    def make_backfill_reservation(self, offer: Offer) -> None:
        """Keep units for a blocked request. Later requests may use them only if they end before it starts."""
        pending, usable = offer.pending, offer.pending.request_class.usable
        if not offer.is_within_caps:
            # Idle GPUs are kept for it only as far as its cap would let it take them now.
            window, _ = self._earliest_start(pending)
            cap = self._cap_on(offer)
            self._awaited_caps.add(cap)
            count = int(offer.remaining_quota) // WHOLE_GPU if cap is None else 0
            self._reserve(pending, set(sorted(offer.units - self._awaited_units)[:count]), window)
        elif len(self._backfill) < _MAX_BACKFILL_RESERVATIONS:
            window, chosen = self._earliest_start(pending)
            self._reserve(pending, (chosen or set(usable)) - self._awaited_units, window)
            self._awaited_units |= usable
        else:
            self._keep_every_unit(pending)
        self.skip_if_nothing_is_left(pending, offer.free)  # The others of its size need no turn.

    def finish(self) -> list[Decision]:
        """Take the started requests off the queue, and return the cycle's decisions."""
        for pending in self._started:
            self._cluster.queue.remove(pending)
        for allocation, workers in self._borrowing:
            self._cluster.start_elastic(allocation, self._still_spare(allocation, workers), self._now)
        # These come first, since a later request of this cycle may have preempted one.
        grants = [Allocate(allocation.request.id, allocation.ranks) for allocation, _ in self._borrowing]
        return [*grants, *self._decisions]

    def _still_spare(self, allocation: Allocation, workers: list[Worker]) -> list[Worker]:
        """Return those of the workers that the whole queue has left, as far as the limits allow."""
        loans, spoken_for = self._cluster.inventory.loans, self._cluster.spoken_for()
        spare = [
            w for w in workers if w.unit in self._free.whole and not (w.unit in loans or w.unit in spoken_for)
        ]
        room = self._room_beside_loans(allocation.request) if allocation.gpus else inf
        return spare[: max(0, int(min(room, len(spare) * WHOLE_GPU))) // WHOLE_GPU]

    def _room_beside_loans(self, request: Request) -> float:
        return room_beside(lent_gpus(self._cluster.inventory.loans.values()), request, self._quotas)

    def _units_after(self, loans: list[Loan], offer: Offer) -> list[Unit]:
        """Return the units that the request will start on: the recalled ones, and idle ones near them."""
        workers, hosts = offer.pending.request_class.pool.workers, {loan.worker.host for loan in loans}
        recalled = [loan.worker.unit for loan in loans if loan.worker.unit in offer.units]
        idle = offer.units - self._cluster.inventory.loans.keys()
        nearest = sorted(idle, key=lambda unit: (workers[unit][0].host not in hosts, unit))
        return [*recalled, *nearest][: offer.pending.request.count]

    @cached_property
    def _blocked_callers(self) -> BlockedCallers:
        nested = {pending.request_class for pending in self._cluster.queue.nested}
        return BlockedCallers(self._cluster, nested, all_healthy=False)

    def _keep_place(self, pending: PendingRequest) -> None:
        request, request_class = pending.request, pending.request_class
        is_recovering = request.interrupted_by == "fault"
        if request_class in self._keeping_place and not is_recovering:
            return
        self._keeping_place.add(request_class)
        if is_recovering or len(self._backfill) < _MAX_BACKFILL_RESERVATIONS:
            self._reserve(pending, self._free.fitting(request.fraction, request_class.usable), _CLOSED)
            self._awaited_units |= request_class.usable
        else:
            self._keep_every_unit(pending)

    def _keep_every_unit(self, pending: PendingRequest) -> None:
        usable = pending.request_class.usable
        self._cluster.kept.append((pending, kept := usable - self._awaited_units))
        self._kept_units |= kept
        self._awaited_units |= usable

    def _size_of_grant(self, offer: Offer, idle: int) -> int:
        """Return how many of the idle units the request takes. Only a range takes more than its minimum."""
        pending, quotas = offer.pending, self._cluster.quotas
        request, remaining_quota = pending.request, offer.remaining_quota
        count = min(request.count + request.extra, idle)
        if not request.extra or pending.request_class.pool.kind != "gpu":
            return count
        if request.elastic:  # Loans count against the limits, but against no quota.
            return int(min(count * WHOLE_GPU, self._room_beside_loans(request))) // WHOLE_GPU
        remaining_quota = min(remaining_quota, self._room_beside_loans(request))
        # It went first for being within its team's quota, so it must stay within that while others wait.
        if quotas.is_within_quota(pending) and self._other_teams_wait(request.team):
            remaining_quota = min(remaining_quota, quotas.unused_quota(request.team))
        return int(min(count * WHOLE_GPU, remaining_quota)) // WHOLE_GPU

    def _other_teams_wait(self, team: str) -> bool:
        return any(other != team for teams in self._cluster.queue.fifos.values() for other in teams)

    def _record_backfill(self, allocation: Allocation) -> None:
        """Note the blocked requests that it overtook, so that its usage does not cost them their turn."""
        overtaken = self._cluster.queue.backfilled_around
        for blocked in (each.pending for each in self._backfill):
            if not blocked.request_class.usable.isdisjoint(allocation.held):
                own = [allocation] if allocation.request.team == blocked.request.team else []
                overtaken[blocked] = [earlier for earlier in overtaken.get(blocked, ()) if earlier.held] + own

    def _is_its_cap_awaited(self, offer: Offer) -> bool:
        if offer.is_within_user_limit:
            return self._cap_on(offer) in self._awaited_caps
        return offer.pending.request.user in self._awaited_user_limits

    def _cap_on(self, offer: Offer) -> str | None:
        """Return the team if its limit holds the request up, or None if the others' quotas do."""
        team, gpus = offer.pending.request.team, offer.pending.request_class.gpus
        reserved = sum(other.request_class.gpus for other in offer.ahead if other.request.team == team)
        return team if self._quotas.under_limit(team) - reserved < gpus else None

    def _claimable_by(self, pending: PendingRequest) -> Set[Unit]:
        usable = pending.request_class.usable
        return usable - self._awaited_units if self._awaited_units else usable

    def _claim(self, pending: PendingRequest, among: Set[Unit]) -> None:
        """Claim idle units first, so that no later request takes them; for a fraction, the tightest fit."""
        request, free_later = pending.request, self._projected.free
        fitting = free_later.fitting(request.fraction, among)
        if request.fraction < WHOLE_GPU and (shared := free_later.parts.keys() & fitting):
            units = [min(sorted(shared), key=free_later.free_on)]
        else:
            idle = self._free.whole
            units = [*sorted(fitting & idle), *sorted(fitting - idle)][: request.count]
        self._claim_units(pending, units)

    def _claim_units(self, pending: PendingRequest, units: list[Unit]) -> None:
        self._projected.claim(pending, units)
        self._claimed_units.update(units)
        self._cluster.kept.append((pending, set(units)))
        self._cluster.claims.append((pending, set(units)))
        self._quotas.change(pending.request, pending.request_class.gpus)

    def _preempt(self, victim: Allocation, pending: PendingRequest) -> None:
        winner, cluster = pending.request, self._cluster
        if victim.request.priority < winner.priority:
            reason = f"it was preempted by user {winner.user!r}, at priority {winner.priority}"
        else:
            reason = f"it was preempted, as team {winner.team!r} needs its quota back"
        victim.preemption_reason = reason
        victim.grace_ends_at = self._now + cluster.settings.preemption_grace
        cluster.reindex(victim)
        cluster.ledger.usage_of(victim.request).preemptions += 1
        self._decisions.append(Preempt(victim.request.id, reason))

    def _earliest_start(self, pending: PendingRequest) -> tuple[float, set[Unit]]:
        """Return the request's backfill window, and the units that it will start on if those are known."""
        reserved = (each.units for each in self._backfill)
        among = pending.request_class.usable.difference(self._kept_units, self._claimed_units, *reserved)
        sooner = earliest_preemptions(pending, among, self._projected, self._cluster, self._now)
        start, chosen = Timeline.of(self._cluster).earliest(pending, among, sooner)
        if not {unit for allocation in sooner for unit in allocation.held}.isdisjoint(chosen):
            chosen = ()  # Any unit that comes free spares a victim.
        return (start - self._now if start < inf else _CLOSED), set(chosen)

    def _reserve(self, pending: PendingRequest, units: Set[Unit], window: float) -> None:
        self._backfill.append(BackfillReservation(pending, units, window))
        self._cluster.kept.append((pending, units))
