"""Lending: dividing the workers that no request needs among the elastic holders, and resizing those."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from heapq import heapify, heappop, heapreplace
from itertools import chain
from math import inf

from scheduler_plugins.policy.cluster_state import ClusterState
from scheduler_plugins.policy.events import Decision, Resize, ResizeNotice
from scheduler_plugins.policy.inventory import WorkerPool
from scheduler_plugins.policy.loans import Cap, Shares, caps_of, lent_gpus, room_beside
from scheduler_plugins.policy.placement import LONG_TASK_SECONDS, BusySeconds
from scheduler_plugins.policy.records import MAX_WAIT_IN_RESIZES, WHOLE_GPU, Allocation, Loan, Worker

# A plan costs as much as many events, so it is made at most this often.
_PLAN_SECONDS = 0.25
# The policy is not told when an ordinary task ends, so it looks again at a busy worker after this long.
_BUSY_SECONDS = 5.0
# Loans move at once if the part of its size that a job gains exceeds by this the parts that others lose.
_CLEAR_GAIN = 1.0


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
        self._next_plan = inf
        self._planned: dict[Allocation, list[Worker]] = {}
        self._awaiting: set[Allocation] = set()  # Those for which this plan has recalled loans.
        self._donors: list[Allocation] | None = None  # The first to give comes first.

    def make(self) -> float:
        """Return the time at which a new plan may come out differently."""
        if not (hungry := [holder for holder in self._holders if self._wants_more(holder)]):
            return inf
        self._divide(hungry)
        for holder in sorted(filter(self._wants_more, hungry), key=lambda each: self._shares.turn(each, 1)):
            self._recall_for(holder)
        lent = lent_gpus(self._cluster.inventory.loans.values())
        for holder, workers in self._planned.items():
            if self._is_ready_to_grow(holder, workers):
                self._offer(holder, workers, lent)
        return self._next_plan

    def _has_come(self, time: float) -> bool:
        """Whether it is that time yet. If not, a plan is made then."""
        if time > self._now:
            self._next_plan = min(self._next_plan, time)
        return time <= self._now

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
        """Give one spare worker after another to the holder that then has the best claim."""
        heap = [(self._shares.turn(holder, 1), order, holder) for order, holder in enumerate(hungry)]
        heapify(heap)
        while heap:
            earlier, order, holder = heap[0]
            # A gain by another holder of its team may have changed its standing.
            if (turn := self._shares.turn(holder, 1)) == earlier:
                if not (self._wants_more(holder) and self._take_spare(holder)):
                    heappop(heap)
                    continue
                turn = self._shares.turn(holder, 1)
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
            return likeness(worker), self._free_since(holder, worker), worker.unit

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
        if is_busy:
            self._next_plan = min(self._next_plan, self._now + _BUSY_SECONDS)
        return is_busy

    def _recall_for(self, holder: Allocation) -> None:
        """Recall the loans to which it has a better claim than the jobs that have them, if that is due."""
        if not (loans := list(self._count_loans_for(holder))):
            return
        # What is owed depends on the shares before the move: after it, no donor need be over its quota.
        for loan in loans:
            self._shares.transfer(holder, loan.holder)
        if self._has_come(self._moves_at(holder, loans)):
            for loan in loans:
                self._shares.transfer(loan.holder, holder)
                loan.is_recalled = True
            self._awaiting.add(holder)
            self._donors = None

    def _count_loans_for(self, holder: Allocation) -> Iterator[Loan]:
        """Yield those loans, and move their shares. One job gives all it owes before the next gives any."""
        shares, usable = self._shares, self._cluster.pool_for(holder.request).usable
        if self._donors is None:
            lenders = (each for each in self._holders if each.loans)
            self._donors = sorted(lenders, key=shares.turn_to_give, reverse=True)
        own = shares.standing(holder)
        for donor in (each for each in self._donors if each is not holder and shares.standing(each) > own):
            for loan in reversed(donor.loans.values()):
                if (
                    loan.is_recalled
                    or loan.worker.unit not in usable
                    or not holder.is_within_reach(loan.worker)
                ):
                    continue
                if not shares.pass_on(donor, holder, self._quotas):
                    break
                yield loan
                if not self._wants_more(holder):
                    return

    def _moves_at(self, holder: Allocation, loans: list[Loan]) -> float:
        """Return when to recall these loans for it. A move that gains little must not resize jobs often."""
        gain = len(loans) + len(self._planned.get(holder, ()))
        time = holder.elasticity.resized_at + self._patience(holder, gain)
        donors = dict.fromkeys(loan.holder for loan in loans)
        loss = sum(1 / len(loan.holder.ranks) for loan in loans)
        is_owed = any(self._shares.is_owed(holder, donor) for donor in donors)
        if is_owed or gain / len(holder.ranks) - loss >= _CLEAR_GAIN:
            return time
        states = [each.elasticity for each in (holder, *donors)]
        cost = sum(state.wish.resize_seconds for state in states)
        wait = max(self._cluster.settings.resize_interval, MAX_WAIT_IN_RESIZES * cost)
        return max(time, max(state.resized_at for state in states) + wait)

    def _is_ready_to_grow(self, holder: Allocation, workers: list[Worker]) -> bool:
        """Whether some of its planned workers have been idle for as long as a step of that many must wait."""
        if any(loan.is_recalled for loan in holder.loans.values()):
            return False
        times = sorted(self._free_since(holder, worker) for worker in workers)
        ready_at = min(since + self._patience(holder, count) for count, since in enumerate(times, 1))
        if times[-1] == inf or holder in self._awaiting:
            ready_at += holder.elasticity.wish.resize_seconds  # One resize may then take the others too.
        return self._has_come(ready_at)

    def _offer(self, holder: Allocation, workers: list[Worker], lent: Counter[Cap]) -> None:
        """Offer those of its planned workers that are idle, and that fit its limits even now."""
        ready = [worker for worker in workers if worker.unit not in self._cluster.inventory.loans]
        if holder.gpus:
            room = min(room_beside(lent, holder.request, self._quotas), len(ready) * WHOLE_GPU)
            ready = ready[: max(0, int(room)) // WHOLE_GPU]
            lent.update(dict.fromkeys(caps_of(holder.request), len(ready) * WHOLE_GPU))
        holder.elasticity.offered = tuple(ready)

    def _patience(self, holder: Allocation, more: int) -> float:
        return holder.elasticity.patience(self._cluster.settings, more / len(holder.ranks))

    def _free_since(self, holder: Allocation, worker: Worker) -> float:
        """Return the time since which both have been left alone, or infinity if the worker is still lent."""
        if worker.unit in self._cluster.inventory.loans:
            return inf
        return max(holder.elasticity.resized_at, self._cluster.idle_since.get(worker.unit, -inf))


def _hosts(holder: Allocation) -> list[str]:
    return list(dict.fromkeys(worker.host for worker in holder.ranks))


def _can_join(worker: Worker) -> bool:
    """NCCL cannot join a MIG instance to another GPU."""
    return not (worker.gpu and worker.gpu.is_mig)
