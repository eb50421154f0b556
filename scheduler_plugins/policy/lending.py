"""Lending: dividing the workers that no request needs among the elastic holders, and resizing those."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from heapq import heapify, heappop, heapreplace
from itertools import chain
from math import inf
from operator import itemgetter

from scheduler_plugins.policy.cluster_state import ClusterState
from scheduler_plugins.policy.events import Decision, Resize, ResizeNotice
from scheduler_plugins.policy.inventory import WorkerPool
from scheduler_plugins.policy.loans import Cap, Shares, Standing, caps_of, lent_gpus, room_beside
from scheduler_plugins.policy.placement import LONG_TASK_SECONDS, BusySeconds
from scheduler_plugins.policy.records import WHOLE_GPU, Allocation, Loan, Unit, Worker

# A plan costs as much as many events, so it is made at most this often.
_PLAN_SECONDS = 0.25
# The policy is not told when an ordinary task ends, so it looks again at a busy worker after this long.
_BUSY_SECONDS = 5.0


class Lender:
    """Runs after each scheduling cycle, so that it only ever lends what the queue has left."""

    def __init__(self, cluster: ClusterState, busy_seconds: BusySeconds) -> None:
        self._cluster, self._busy_seconds = cluster, busy_seconds
        self._planned_at, self._next_plan = -inf, inf

    def decide(self, now: float) -> list[Decision]:
        """Resize the holders that have paused or are overdue, and tell the others what is coming."""
        holders = list(self._cluster.elastic.values())
        if not holders:
            return []
        if now >= self._planned_at + _PLAN_SECONDS or any(each.elasticity.has_paused for each in holders):
            self._planned_at, self._next_plan = now, _Plan(self._cluster, now, self._busy_seconds).make()
        else:
            self._next_plan = self._planned_at + _PLAN_SECONDS
        return [decision for holder in holders for decision in self._decide_for(holder, now)]

    def next_time(self) -> float:
        """Return the time at which `decide` is next needed, if no event comes first."""
        if not self._cluster.elastic:
            return inf
        return min([self._next_plan, *(loan.deadline for loan in self._cluster.inventory.loans.values())])

    def _decide_for(self, holder: Allocation, now: float) -> Iterator[Decision]:
        state, recalled = holder.elasticity, holder.recalled()
        if recalled:
            state.offered = ()
        is_overdue = any(now >= loan.deadline for loan in recalled)
        has_paused, state.has_paused = state.has_paused, False
        if (recalled or state.offered) and (has_paused or is_overdue):
            self._cluster.resize(holder, now)
            self._next_plan = min(self._next_plan, now + _PLAN_SECONDS)
            yield Resize(holder.request.id, holder.ranks, is_forced=not has_paused)
        elif (
            notice := (len(state.offered), tuple(loan.worker.address for loan in recalled))
        ) != state.notice:
            state.notice = notice
            yield ResizeNotice(holder.request.id, *notice)


class _Plan:
    """One division of the spare units by fair share. It recalls loans, and sets each holder's offer.

    Spare units are the idle ones, and those on their way back that no request has claimed. Counting the
    latter keeps a second plan from recalling more for the same holder.
    """

    def __init__(self, cluster: ClusterState, now: float, busy_seconds: BusySeconds) -> None:
        self._cluster, self._now, self._busy_seconds = cluster, now, busy_seconds
        self._holders = [each for each in cluster.elastic.values() if not each.preemption_reason]
        for holder in cluster.elastic.values():
            holder.elasticity.offered = ()
            self._recall_unwanted(holder)
        self._shares, self._quotas = Shares(cluster, now), cluster.quotas_after_claims()
        in_use = {unit for unit, loan in cluster.inventory.loans.items() if not loan.is_recalled}
        self._spare = cluster.inventory.free.whole - in_use - cluster.spoken_for()
        self._candidates: dict[Allocation, Iterator[Worker]] = {}
        self._by_host: dict[WorkerPool, dict[str, list[Worker]]] = {}
        self._has_met_busy_worker = False
        self._planned: dict[Allocation, list[Worker]] = {}
        self._donors: list[tuple[Standing, Allocation]] | None = None  # The worst claim first.

    def make(self) -> float:
        """Return the time at which a new plan may come out differently."""
        if not (hungry := [holder for holder in self._holders if self._wants_more(holder)]):
            return inf
        self._divide(hungry)
        lent = lent_gpus(self._cluster.inventory.loans.values())
        times = [
            self._now + _BUSY_SECONDS if self._has_met_busy_worker else inf,
            *map(self._settled_at, self._holders),
        ]
        for holder, workers in self._planned.items():
            self._offer(holder, workers, lent)
            times += [self._ready_at(holder, worker.unit) for worker in workers]
        return min(time for time in times if time > self._now)

    def _recall_unwanted(self, holder: Allocation) -> None:
        """Recall what the holder no longer wishes for, and what an operator has drained."""
        wish, drained = holder.elasticity.wish, self._cluster.inventory.drained
        room = wish.workers - len(holder.held)
        for unit, loan in holder.loans.items():
            if room <= 0 or unit in drained or not holder.is_within_reach(loan.worker):
                loan.is_recalled = True
            room -= not loan.is_recalled

    def _wants_more(self, holder: Allocation) -> bool:
        size = len(holder.held) + self._shares.borrowed[holder]
        return size < holder.elasticity.wish.workers and _can_join(holder.ranks[0])

    def _divide(self, hungry: list[Allocation]) -> None:
        """Give one worker after another to the holder that then has the best claim."""
        heap = [(self._shares.turn(holder, 1), order, holder) for order, holder in enumerate(hungry)]
        heapify(heap)
        while heap:
            earlier, order, holder = heap[0]
            # A gain by another holder of its team may have changed its standing.
            if (turn := self._shares.turn(holder, 1)) == earlier:
                if not (self._wants_more(holder) and (self._take_spare(holder) or self._take_lent(holder))):
                    heappop(heap)
                    continue
                self._donors, turn = None, self._shares.turn(holder, 1)
            heapreplace(heap, (turn, order, holder))

    def _take_spare(self, holder: Allocation) -> bool:
        if not self._spare or (holder.gpus and self._shares.room(holder.request, self._quotas) < WHOLE_GPU):
            return False
        if holder not in self._candidates:
            self._candidates[holder] = self._spare_workers_for(holder)
        if (worker := next(self._candidates[holder], None)) is None:
            return False
        self._spare.remove(worker.unit)
        self._shares.move(holder, 1)
        self._planned.setdefault(holder, []).append(worker)
        return True

    def _spare_workers_for(self, holder: Allocation) -> Iterator[Worker]:
        """Yield the spare workers that it can use: on its hosts, of its model and linked to it first."""
        on_host, own = self._spare_by_host(self._cluster.pool_for(holder.request)), _hosts(holder)
        gpus = [worker.gpu for worker in holder.ranks if worker.gpu]
        models, uuids = {gpu.model for gpu in gpus}, {gpu.uuid for gpu in gpus}

        def likeness(worker: Worker) -> tuple[bool, int]:
            return (
                (worker.gpu.model not in models, -len(worker.gpu.peers & uuids)) if worker.gpu else (False, 0)
            )

        def preference(worker: Worker) -> tuple[object, ...]:
            return likeness(worker), self._ready_at(holder, worker.unit) > self._now, worker.unit

        def other_hosts() -> Iterator[str]:
            others = (host for host in on_host if host not in own)
            yield from sorted(others, key=lambda host: likeness(on_host[host][0])[0])

        for host in chain(own, other_hosts()) if holder.elasticity.wish.across_hosts else own[:1]:
            spare = (worker for worker in on_host.get(host, ()) if worker.unit in self._spare)
            for worker in sorted(spare, key=preference):
                if worker.unit in self._spare and not self._is_busy(worker, holder):
                    yield worker

    def _spare_by_host(self, pool: WorkerPool) -> dict[str, list[Worker]]:
        """Group the pool's spare workers by host. The hosts with the most come first."""
        if pool not in self._by_host:
            hosts = defaultdict(list)
            for worker in filter(
                _can_join, (pool.workers[unit][0] for unit in sorted(self._spare & pool.usable))
            ):
                hosts[worker.host].append(worker)
            self._by_host[pool] = dict(sorted(hosts.items(), key=lambda item: -len(item[1])))
        return self._by_host[pool]

    def _is_busy(self, worker: Worker, holder: Allocation) -> bool:
        on_unit = self._cluster.inventory.on[worker.unit]
        is_busy = any(
            self._busy_seconds(each.address, holder.request) >= LONG_TASK_SECONDS for each in on_unit
        )
        self._has_met_busy_worker |= is_busy
        return is_busy

    def _take_lent(self, holder: Allocation) -> bool:
        """Recall a loan for it, if its claim to that worker is better than that of the job that has it."""
        shares, own = self._shares, self._shares.standing(holder)
        if self._now < self._settled_at(holder):
            return False
        for standing, donor in self._settled_donors():
            if standing <= own:
                break
            if shares.standing(holder, 1, donor.request) < standing and (
                loan := self._loan_for(holder, donor)
            ):
                shares.move(donor, -1)
                if not holder.gpus or shares.room(holder.request, self._quotas) >= WHOLE_GPU:
                    shares.move(holder, 1)
                    loan.is_recalled = True
                    return True
                shares.move(donor, 1)
        return False

    def _settled_donors(self) -> list[tuple[Standing, Allocation]]:
        if self._donors is None:
            settled = (each for each in self._holders if each.loans and self._now >= self._settled_at(each))
            standings = ((self._shares.standing(each), each) for each in settled)
            self._donors = sorted(standings, key=itemgetter(0), reverse=True)
        return self._donors

    def _loan_for(self, holder: Allocation, donor: Allocation) -> Loan | None:
        loans = (loan for loan in reversed(donor.loans.values()) if not loan.is_recalled)
        usable = self._cluster.pool_for(holder.request).usable
        return next(
            (loan for loan in loans if loan.worker.unit in usable and holder.is_within_reach(loan.worker)),
            None,
        )

    def _offer(self, holder: Allocation, workers: list[Worker], lent: Counter[Cap]) -> None:
        """Offer those of its planned workers that are ready, and that fit its limits even now."""
        if any(loan.is_recalled for loan in holder.loans.values()):
            return
        ready = [worker for worker in workers if self._now >= self._ready_at(holder, worker.unit)]
        if holder.gpus:
            room = min(room_beside(lent, holder.request, self._quotas), len(ready) * WHOLE_GPU)
            ready = ready[: max(0, int(room)) // WHOLE_GPU]
            lent.update(dict.fromkeys(caps_of(holder.request), len(ready) * WHOLE_GPU))
        holder.elasticity.offered = tuple(ready)

    def _settled_at(self, holder: Allocation) -> float:
        return holder.elasticity.resized_at + holder.elasticity.patience(self._cluster.settings)

    def _ready_at(self, holder: Allocation, unit: Unit) -> float:
        """Return the time from which the holder may have the unit: both have then been left alone a while."""
        if unit in self._cluster.inventory.loans:
            return inf
        since = max(holder.elasticity.resized_at, self._cluster.idle_since.get(unit, -inf))
        return since + holder.elasticity.patience(self._cluster.settings)


def _hosts(holder: Allocation) -> list[str]:
    return list(dict.fromkeys(worker.host for worker in holder.ranks))


def _can_join(worker: Worker) -> bool:
    """NCCL cannot join a MIG instance to another GPU."""
    return not (worker.gpu and worker.gpu.is_mig)
