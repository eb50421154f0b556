"""Seeded random sequences of events, judged by rules that share no code with the policy."""

import random
from collections import Counter
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from math import inf

import pytest

from scheduler_plugins.policy import (
    WHOLE_GPU,
    Allocate,
    Amended,
    Configured,
    Diagnosed,
    Drained,
    Ended,
    Forgotten,
    Gpu,
    Paused,
    Preempt,
    Refuse,
    Requested,
    Resize,
    ResizeNotice,
    Revoke,
    SizeWish,
    Tick,
    Trimmed,
    Vacated,
    Wished,
    Worker,
    WorkerJoined,
    WorkerLeft,
)
from scheduler_plugins.policy.cluster_state import ClusterState
from scheduler_plugins.policy.fair_share import BackfillWindows
from scheduler_plugins.policy.usage import UsageLedger
from tests.scheduler_plugins.policy.driver import Policy, gpus, limits, request, team

QUOTAS, LIMITS = {"a": 2, "b": 1, "c": 0}, {"a": inf, "b": 3, "c": 4}
USER_LIMITS = {"x": 1.5, "y": 3, "z": inf}


def count_gpus(holdings):
    return sum(held.request.fraction for held, units in holdings for w in units.values() if w.gpu) / WHOLE_GPU


class RandomEvents:
    """Everything at once: workers that come, go, fail and drain, under every kind of request."""

    def __init__(self, seed, is_quiet=False):
        self.rng, self.is_quiet = random.Random(seed), is_quiet
        self.strict = seed % 2 == 0
        teams = {name: team(QUOTAS[name], LIMITS[name], weight=1 + QUOTAS[name]) for name in QUOTAS}
        self.policy = Policy(teams=teams, strict_quotas=self.strict, least_run_time=10, preemption_grace=5)
        self.user_limits = dict.fromkeys(USER_LIMITS, inf)
        self.allocations = self.policy.cluster.allocations
        self.workers, self.faulty, self.drained = {}, set(), set()
        self.waiting = set()
        self.seen = Counter()
        self.decisions_made = []
        self.made = 0
        self.ranks = {}  # As each holder was last told.
        self._tell, self.policy.tell = self.policy.tell, self.tell
        for _ in range(14 if is_quiet else 8):
            self.join()

    def tell(self, event):
        decisions = self._tell(event)
        self.decisions_made.append(decisions)
        for decision in decisions:
            self.seen[type(decision)] += 1
            if isinstance(decision, Preempt):
                self.check_preemption(self.allocations[decision.id])
            elif isinstance(decision, Resize):
                self.check_resize(decision)
            elif not isinstance(decision, Revoke | ResizeNotice):
                self.waiting.remove(decision.id)  # Answered at most once.
            if isinstance(decision, Allocate):
                self.check_grant(self.allocations[decision.id])
        assert self.waiting == self.policy.cluster.queue.pending.keys()
        assert all(
            held.ended or self.policy.now < held.since + held.request.time_limit
            for held in self.allocations.values()
        )
        assert all(self.policy.now < loan.deadline for loan in self.policy.cluster.inventory.loans.values())
        assert all(held.ranks == self.ranks[id] for id, held in self.allocations.items())
        return decisions

    def serves(self, worker, request):
        on_gpu = [other for other in self.workers.values() if other.unit == worker.unit]
        return (
            (worker.gpu is not None) == (request.selector.kind == "gpu")
            and request.selector.labels <= worker.labels
            and not any(other.address in self.faulty | self.drained for other in on_gpu)
        )

    def held(self, name, non_preemptible_only=False):
        own = [h for h in self.allocations.values() if h.request.team == name]
        if non_preemptible_only:  # What is lent can be taken back too.
            return count_gpus((h, h.held) for h in own if not h.request.preemptible)
        return count_gpus((h, h.occupied) for h in own)

    def held_by(self, user):
        return count_gpus((h, h.occupied) for h in self.allocations.values() if h.request.user == user)

    def uncovered(self):
        healthy = {w.unit for w in self.workers.values() if w.gpu}
        healthy -= {w.unit for w in self.workers.values() if w.address in self.faulty | self.drained}
        return max(0, len(healthy) - sum(QUOTAS.values())) if self.strict else inf

    def check_grant(self, allocation):
        request = allocation.request
        self.ranks[request.id] = allocation.ranks
        self.check_new_workers(allocation, allocation.ranks)
        beyond = {
            name: max(0, self.held(name, non_preemptible_only=True) - quota) for name, quota in QUOTAS.items()
        }
        if request.selector.kind == "gpu" and not request.preemptible and beyond[request.team]:
            assert sum(beyond.values()) <= self.uncovered()

    def check_new_workers(self, allocation, workers):
        request = allocation.request
        assert all(self.serves(worker, request) for worker in workers)
        assert self.held(request.team) <= LIMITS[request.team]
        assert self.held_by(request.user) <= self.user_limits[request.user] or not allocation.gpus

    def check_resize(self, resize):
        allocation, earlier = self.allocations[resize.id], self.ranks[resize.id]
        stayed = tuple(worker for worker in earlier if worker in resize.ranks)
        assert resize.ranks[0] == earlier[0]
        assert resize.ranks[: len(stayed)] == stayed
        assert resize.is_trim or allocation.request.elastic
        if joined := resize.ranks[len(stayed) :]:
            assert stayed == earlier
            assert not resize.is_forced
            self.check_new_workers(allocation, joined)
        self.seen["grown" if joined else "forced" if resize.is_forced else "shrunk"] += 1
        self.ranks[resize.id] = resize.ranks

    def check_preemption(self, allocation):
        assert allocation.request.preemptible
        assert self.policy.now >= allocation.since + 10

    def fits(self, request):
        units = {worker.unit for worker in self.workers.values() if self.serves(worker, request)}
        allowed = min(
            LIMITS[request.team], inf if request.preemptible else QUOTAS[request.team] + self.uncovered()
        )
        wanted = request.count * request.fraction / WHOLE_GPU if request.selector.kind == "gpu" else 0
        return len(units) >= request.count and wanted <= min(allowed, self.user_limits[request.user])

    def fresh_id(self):
        self.made += 1
        return f"{self.made:05}"

    def join(self):
        rng = self.rng
        device = rng.choice([None, Gpu(), *map(Gpu, "STUVWXYZ")])
        labels = frozenset(["fast"] if rng.random() < 0.4 else [])
        worker = Worker(self.fresh_id(), rng.choice("gh"), gpu=device, labels=labels)
        self.workers[worker.address] = worker
        self.tell(WorkerJoined(worker))

    def disturb(self):
        if not self.workers:
            return
        address, rng = self.rng.choice(sorted(self.workers)), self.rng
        if rng.random() < 0.5:
            del self.workers[address]
            self.tell(WorkerLeft(address, may_return=int(address) % 2 == 0))
        elif rng.random() < 0.5:
            self.faulty ^= {address}
            self.tell(Diagnosed(address, "lost" if address in self.faulty else None))
        else:
            self.drained = {address} - self.drained
            self.tell(Drained(dict.fromkeys(self.drained, "")))

    def ask(self):
        rng, id = self.rng, self.fresh_id()
        kind = rng.choice(["gpu"] * 5 + ["cpu"])
        count = rng.choice(
            [1, 1, 2, *([1] if self.is_quiet else [3, 4]), *([0.25, 0.5] if kind == "gpu" else [])]
        )
        extra = rng.choice([0, 2, 5, 5] if self.is_quiet else [0, 0, 2]) if count >= 1 else 0
        self.waiting.add(id)
        self.policy.ask(
            id,
            count,
            kind,
            extra=extra,
            elastic=extra > 0 and rng.random() < (0.9 if self.is_quiet else 0.6),
            labels=["fast"] if rng.random() < 0.2 else [],
            user=rng.choice("xyz"),
            team=rng.choice("abc"),
            priority=rng.choice([0, 0, 1, -1]),
            preemptible=rng.random() < 0.6,
            time_limit=rng.choice([inf, 15, 50, 200]),
            timeout=rng.choice([inf, inf, inf, 0, 40]),
            wait_for_workers=rng.random() < 0.3,
            interrupted_by=rng.choice([None] * 18 + ["fault", "preemption"]),
            inside=tuple(self.allocations)[:1] if rng.random() < 0.05 else (),
        )

    def end(self):
        if ids := sorted(self.waiting)[:1] + sorted(self.allocations):
            id = self.rng.choice(ids)
            self.waiting.discard(id)
            self.tell(Ended(id))

    def vacate(self):
        if leaving := [
            held for held in self.allocations.values() if held.ended or len(held.occupied) > len(held.ranks)
        ]:
            allocation = self.rng.choice(leaving)
            self.tell(
                Vacated(
                    allocation.request.id,
                    [w.address for w in allocation.occupied.values() if self.rng.random() < 0.8],
                )
            )

    def resize(self):
        rng = self.rng
        if ranges := [id for id, held in self.allocations.items() if held.request.extra and not held.ended]:
            id, workers = rng.choice(ranges), rng.choice([1, 3, 9, 9])
            wish = SizeWish(workers, rng.random() < 0.8, resize_seconds=len(self.allocations) % 3)
            keep = [worker.address for worker in self.allocations[id].ranks if rng.random() < 0.8]
            self.tell(rng.choice([Paused(id)] * 10 + [Wished(id, wish)] * 10 + [Trimmed(id, keep)]))

    def limit_users(self):
        self.user_limits = dict(zip(USER_LIMITS, self.rng.sample([*USER_LIMITS.values()], 3), strict=True))
        users = {user: limits(gpus) for user, gpus in self.user_limits.items()}
        self.tell(Configured(replace(self.policy.cluster.settings, users=users)))

    def amend(self):
        if ids := sorted({*self.waiting, *self.allocations}):
            self.tell(Amended(self.rng.choice(ids), self.rng.choice([0, 1, -1]), self.rng.choice([15, 200])))

    def wait(self):
        self.policy.wait(self.rng.choice([1, 5, 20]))

    def run(self, length, with_operators=False):
        steps = {self.ask: 10, self.end: 4, self.vacate: 8, self.wait: 5, self.explain: 1}
        steps |= {self.resize: 2, self.join: 1, self.disturb: 1.5}
        if self.is_quiet:
            steps |= {self.ask: 5, self.end: 3, self.resize: 10, self.wait: 4, self.disturb: 0.5}
        if with_operators:
            self.limit_users()
            steps |= {self.limit_users: 0.3, self.amend: 1}
        for step in self.rng.choices(list(steps), steps.values(), k=length):
            step()
        return self

    def explain(self):
        for id in sorted(self.waiting)[:3]:
            assert self.policy.reason(id).startswith("asked for ")
            assert (start := self.policy.expected_start(id)) is None or start >= self.policy.now


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "with_operators"), [(150, False), (40, True)])
def test_no_gpu_is_held_twice_no_grant_is_partial_no_limit_is_passed_and_all_that_fits_is_granted(
    seeds, with_operators
):
    seen = Counter()
    for seed in range(seeds):
        events = RandomEvents(seed).run(200, with_operators)
        events.tell(Forgotten(list(events.policy.cluster.inventory.outages.workers())))
        events.policy.wait(60)
        while events.allocations:
            events.policy.release(next(iter(events.allocations)))
        assert not any(events.fits(p.request) for p in events.policy.cluster.queue.pending.values()), seed
        assert set(events.policy.cordoned.values()) <= {""}
        seen += events.seen
    assert min(seen[kind] for kind in (Allocate, Preempt, Revoke, Refuse)) > seeds * 2 / 3


@pytest.mark.parametrize("seeds", [15, pytest.param(200, marks=pytest.mark.slow)])
def test_the_same_holds_on_a_quiet_cluster_where_elastic_holders_grow_and_shrink(seeds):
    seen = Counter()
    for seed in range(seeds):
        events = RandomEvents(seed, is_quiet=True).run(200, with_operators=seed % 3 == 0)
        seen += events.seen
        while events.allocations:
            events.policy.release(next(iter(events.allocations)))
        assert set(events.policy.cordoned.values()) <= {""}
        assert not events.policy.cluster.inventory.loans
    assert min(seen[kind] for kind in ("grown", "shrunk", "forced")) > seeds / 4


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "with_operators"), [(20, False), (10, True)])
def test_the_requests_that_a_cycle_skips_would_have_changed_nothing(monkeypatch, seeds, with_operators):
    def decisions():
        return [RandomEvents(seed).run(150, with_operators).decisions_made for seed in range(seeds)]

    skipping = decisions()
    monkeypatch.setattr(BackfillWindows, "__setitem__", lambda *_: None)
    monkeypatch.setattr(ClusterState, "is_saturated", lambda _: False)
    assert decisions() == skipping


def busy_day(seed, users, **settings):
    """Yields after each step of a day on 12 GPUs, whose jobs end at or before their time limits."""
    rng, policy, ends = random.Random(seed), Policy(*gpus(12), **settings), {}
    tell = policy.tell

    def tell_and_vacate(event):
        decisions = tell(event)
        for decision in list(decisions):
            if isinstance(decision, Allocate):
                limit = policy.cluster.allocations[decision.id].request.time_limit
                ends[decision.id] = policy.now + rng.choice([limit, rng.randint(1, limit)])
            elif isinstance(decision, Revoke):
                decisions += policy.release(decision.id)
        return decisions

    policy.tell = tell_and_vacate
    for second in range(600):
        yield policy, policy.wait(1) + policy.tell(Tick())
        for id in [id for id in policy.cluster.allocations if ends[id] <= policy.now]:
            yield policy, policy.release(id)
        if rng.random() < 0.2:
            count, user = rng.choice([0.5, 1, 1, 1, 2, 3, 5, 8]), rng.choice(users)
            yield (
                policy,
                policy.ask(str(second), count, user=user, team=user[0], time_limit=rng.randint(5, 60)),
            )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "seeds"),
    [({}, 12), ({"teams": {"a": team(limit=9)}}, 12), ({"user_limits": limits(9)}, 3)],
    ids=["no limit", "a limit", "a user's limit"],
)
def test_backfill_delays_no_first_job(settings, seeds):
    """With one user the first job is the oldest. It starts by the time that its holders' limits allow."""
    backfilled = 0
    for seed in range(seeds):
        promised = {}
        for policy, decisions in busy_day(seed, ["a1"], **settings):
            waiting = list(policy.cluster.queue.pending.values())
            assert all(policy.now <= promised.get(pending.request.id, inf) for pending in waiting)
            if waiting:
                first = waiting[0].request
                promised.setdefault(first.id, latest_start(first, policy))
                backfilled += sum(isinstance(d, Allocate) and int(d.id) > int(first.id) for d in decisions)
    assert backfilled > 200 * seeds / 12


def test_a_job_that_others_were_backfilled_around_starts_in_time_whatever_fair_share_says():
    promises = 0
    for seed in range(12):
        promised = {}
        for policy, _ in busy_day(seed, ["a1", "a2", "b1", "c1"], half_life=100):
            assert all(policy.now <= promised.get(id, inf) for id in policy.cluster.queue.pending)
            for pending in policy.cluster.queue.backfilled_around:
                promised.setdefault(pending.request.id, latest_start(pending.request, policy))
        promises += len(promised)
    assert promises > 100


def starts_on_a_day(seed, is_elastic, **settings):
    """Return each job's start on 12 GPUs, and the resizes. A job lasts as long whatever it borrows."""
    rng, policy, agenda = random.Random(seed), Policy(*gpus(12), resize_interval=0, **settings), []
    starts, lasts, resizes, order = {}, {}, [], count()

    def at(time, event):
        heappush(agenda, (time, next(order), event))

    for number in range(60):
        size, user, id = rng.choice([1, 1, 1, 2, 3, 5]), rng.choice(["a1", "a2", "b1", "c1"]), str(number)
        lasts[id], extra = rng.uniform(5, 60), rng.choice([0, 6]) * is_elastic
        fields = {"extra": extra, "elastic": extra > 0, "time_limit": lasts[id] + rng.uniform(1, 60)}
        at(rng.uniform(0, 450), Requested(request(id, size, user=user, team=user[0], **fields)))
    while agenda:
        if (deadline := policy.allocator.next_deadline()) is not None and deadline < agenda[0][0]:
            at(deadline, Tick())
        policy.now, _, event = heappop(agenda)
        for decision in policy.tell(event):
            id, everyone = decision.id, list(policy.cluster.inventory.workers)
            if isinstance(decision, Allocate):
                starts[id] = policy.now
                at(policy.now, Wished(id, SizeWish(12)))
                at(policy.now + lasts[id], Ended(id))
                at(policy.now + lasts[id], Vacated(id, everyone))
            elif isinstance(decision, ResizeNotice):
                at(policy.now, Paused(id))
            else:
                resizes.append(decision)
                at(policy.now, Vacated(id, everyone))
    return starts, resizes


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"teams": {"a": team(quota=3, limit=7), "b": team(quota=4), "c": team()}},
        {"user_limits": limits(6)},
    ],
    ids=["no limit", "quotas and a limit", "a user's limit"],
)
@pytest.mark.slow
def test_if_holders_step_down_at_once_every_job_starts_as_if_nothing_were_lent(monkeypatch, settings):
    # Borrowing is charged for, which rightly changes the order of the queue.
    monkeypatch.setattr(UsageLedger, "usage_score", lambda *_: 0)
    for seed in range(6):
        (fixed, _), (elastic, resizes) = (starts_on_a_day(seed, each, **settings) for each in (False, True))
        assert elastic == fixed, seed
        assert len(resizes) > 20


@pytest.mark.slow
def test_a_team_gets_its_quota_promptly_whatever_the_others_do():
    teams = {"a": team(quota=3), "b": team(quota=2), "c": team(), "owed": team(quota=3)}
    waits = []
    for seed in range(5):
        rng, policy = (
            random.Random(seed),
            Policy(*gpus(10), teams=teams, least_run_time=6, preemption_grace=2),
        )
        allocations, waiting = policy.cluster.allocations, policy.cluster.queue.pending
        for second in range(200):
            name = rng.choice("abc")
            fields = {"priority": rng.choice([0, 0, 1]), "preemptible": rng.random() < 0.7}
            limit = rng.choice([inf, 5, 20, 90])
            policy.ask(
                str(second),
                rng.choice([1, 1, 2, 4]),
                team=name,
                user=name,
                time_limit=limit,
                timeout=30,
                **fields,
            )
            if second % 40 == 20:
                policy.ask("owed", rng.randint(1, 3), team="owed")
            policy.wait(1)
            for id in [id for id, held in allocations.items() if held.ended or rng.random() < 0.03]:
                if id != "owed" and id in allocations:
                    policy.release(id)
            if "owed" in allocations:
                waits.append(second % 40 - 20)
                policy.release("owed")
            assert "owed" not in waiting or policy.now <= waiting["owed"].since + 2 * (6 + 2), seed
    assert max(waits) >= 6


def latest_start(request, policy):
    """The first time at which the request fits, if today's holders stay to their limits and nobody joins."""
    allocations, settings = policy.cluster.allocations.values(), policy.cluster.settings
    limit = min(settings.team(request.team).limit, settings.user_limits.gpus)
    for when in sorted({policy.now, *(held.since + held.request.time_limit for held in allocations)}):
        used = Counter()
        for held in allocations:
            if held.since + held.request.time_limit > when:
                used.update({worker.address: held.request.fraction for worker in held.ranks})
        roomy = sum(
            used[address] + request.fraction <= WHOLE_GPU for address in policy.cluster.inventory.workers
        )
        if roomy >= request.count and used.total() + request.count * request.fraction <= limit:
            return when
    raise AssertionError("It never fits.")


def test_a_large_job_does_not_starve_behind_an_endless_stream_of_small_ones():
    policy = Policy(*gpus(4), half_life=100)
    for second in range(1000):
        policy.ask(f"small {second}", user=f"user {second % 7}")
        if second == 20:
            policy.ask("large", 4, user="user 0")
        policy.wait(1)
        if "large" in policy.cluster.allocations:
            return
        for id in [id for id, held in policy.cluster.allocations.items() if policy.now >= held.since + 5]:
            policy.release(id)
    pytest.fail("It never started.")
