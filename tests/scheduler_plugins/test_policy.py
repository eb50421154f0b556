from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from scheduler_plugins.policy import (
    Allocator,
    Ended,
    Expire,
    Gpu,
    Grant,
    Refuse,
    Request,
    Requested,
    Revoke,
    Tick,
    Vacated,
    Worker,
    WorkerJoined,
    WorkerLeft,
    check_invariants,
)
from scheduler_plugins.policy.cycle import PATIENCE_SECONDS
from scheduler_plugins.policy.matching import candidates
from scheduler_plugins.policy.reasons import why_waiting


def gpu(address, uuid=None, host="h", memory=16, labels=()):
    return Worker(address, host, gpu=Gpu(uuid or address, "model", memory), labels=frozenset(labels))


def cpu(address):
    return Worker(address, "h", name=f"name-of-{address}")


class Policy:
    """An allocator with a clock that the test moves, checked after each event."""

    def __init__(self, *workers, load=None):
        self.now = 0.0
        self.allocator = Allocator(lambda: self.now, lambda address: (load or {}).get(address, 0))
        self.cluster = self.allocator.cluster
        for worker in workers:
            self.tell(WorkerJoined(worker))

    def tell(self, event):
        decisions = self.allocator.handle(event)
        check_invariants(self.cluster)
        return decisions

    def ask(self, id, count, kind="gpu", **fields):
        return self.tell(Requested(Request(id, kind, count, user=id, **fields)))

    def release(self, id):
        ranks = self.cluster.holdings[id].ranks
        events = [Ended(id), *(Vacated(id, worker.address) for worker in ranks)]
        return [decision for event in events for decision in self.tell(event)]

    def wait(self, seconds):
        self.now += seconds
        return self.tell(Tick())


def granted(decisions):
    assert all(isinstance(decision, Grant) for decision in decisions)
    return {decision.id: [worker.address for worker in decision.ranks] for decision in decisions}


def test_a_grant_is_whole_and_a_small_request_does_not_overtake():
    policy = Policy(gpu("a"), gpu("b"), gpu("c"))
    assert granted(policy.ask("first", 2)) == {"first": ["a", "b"]}
    assert policy.ask("large", 2) == policy.ask("small", 1) == []
    reason = why_waiting(policy.cluster.pending["small"].request, policy.cluster)
    assert reason == "asked for 1 GPU; 1 of 3 is free, user 'first' holds 2, 1 request came earlier"
    assert list(granted(policy.release("first"))) == ["large", "small"]


def test_a_blocked_request_holds_up_only_the_workers_it_could_use():
    policy = Policy(gpu("a", labels=["h100"]), gpu("b"), cpu("c"))
    policy.ask("holder", 1, labels=frozenset(["h100"]))
    assert policy.ask("blocked", 1, labels=frozenset(["h100"])) == []
    assert granted(policy.ask("other gpu", 1)) == {"other gpu": ["b"]}
    assert granted(policy.ask("cpu", 1, "cpu")) == {"cpu": ["c"]}


def test_workers_on_one_gpu_count_once_and_are_fenced_together():
    policy = Policy(gpu("a", "X"), gpu("b", "X"), gpu("c", "X", host="other"))
    (refusal,) = policy.ask("three", 3)
    assert "asked for 3 GPUs; the cluster has 2 GPUs and 0 CPU workers" in refusal.reason
    assert granted(policy.ask("one", 1, workers=("b",))) == {"one": ["b"]}
    assert policy.cluster.fenced() == {"a": "one", "b": "one"}
    assert policy.tell(WorkerLeft("a")) == []


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"kind": "default"}, ["idle"]),
        ({"kind": "cpu"}, ["plain"]),
        ({"min_gpu_memory": 17}, ["big"]),
        ({"data_bytes": {"busy": 10, "idle": 5}}, ["busy"]),
        ({"kind": "any", "count": 2, "workers": ("name-of-plain", "busy")}, ["plain", "busy"]),
    ],
)
def test_choice_of_workers(fields, expected):
    workers = gpu("big", memory=80), gpu("busy"), gpu("idle"), cpu("plain")
    policy = Policy(*workers, load={"big": 1, "busy": 2})
    assert granted(policy.ask("r", **{"count": 1, **fields})) == {"r": expected}


def test_the_default_is_a_cpu_worker_when_there_is_no_gpu():
    assert granted(Policy(cpu("a")).ask("r", 1, "default")) == {"r": ["a"]}


def test_a_request_that_waits_for_workers_blocks_nobody_meanwhile():
    policy = Policy(gpu("a"))
    assert policy.ask("large", 2, wait_for_workers=True) == []
    assert granted(policy.ask("small", 1)) == {"small": ["a"]}
    assert policy.release("small") == policy.wait(10 * PATIENCE_SECONDS) == []
    assert granted(policy.tell(WorkerJoined(gpu("b")))) == {"large": ["a", "b"]}


def test_a_timeout_expires_on_time_and_unblocks_the_queue():
    policy = Policy(gpu("a"), gpu("b"))
    policy.ask("holder", 1)
    policy.ask("large", 2, timeout=5)
    policy.ask("small", 1)
    assert policy.allocator.next_deadline() == 5
    assert policy.wait(4.5) == []
    assert [(type(d), d.id) for d in policy.wait(0.5)] == [(Expire, "large"), (Grant, "small")]


def test_a_worker_is_granted_again_only_once_vacated():
    policy = Policy(gpu("a"), gpu("b"))
    policy.ask("old", 2)
    policy.ask("new", 1)
    assert policy.tell(Ended("old")) == []
    assert granted(policy.tell(Vacated("old", "b"))) == {"new": ["b"]}
    assert policy.cluster.fenced() == {"a": "old", "b": "new"}


def test_losing_a_rank_revokes_once_and_a_waiter_outlasts_a_restart():
    policy = Policy(gpu("a"), gpu("b"))
    policy.ask("holder", 2)
    policy.ask("waiter", 2)
    assert policy.tell(WorkerLeft("b")) == [Revoke("holder", "worker b (rank 1) left the cluster")]
    assert policy.release("holder") == policy.wait(PATIENCE_SECONDS - 1) == []
    assert granted(policy.tell(WorkerJoined(gpu("b2", "b")))) == {"waiter": ["a", "b2"]}


def test_a_waiter_is_refused_when_a_worker_stays_away():
    policy = Policy(gpu("a"), gpu("b"))
    policy.ask("holder", 1)
    policy.ask("waiter", 2)
    policy.tell(WorkerLeft("b"))
    assert [type(decision) for decision in policy.wait(PATIENCE_SECONDS)] == [Refuse]


def test_a_nested_request_never_waits_for_its_own_caller():
    policy = Policy(gpu("a"), gpu("b"))
    policy.ask("outer", 1)
    policy.ask("rival", 2)
    (refusal,) = policy.ask("too many", 2, inside=("outer",))
    assert "enclosing reservation" in refusal.reason
    assert granted(policy.ask("inner", 1, inside=("outer",))) == {"inner": ["b"]}


class RandomEvents(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.policy = Policy()
        self.cluster = self.policy.cluster
        self.made = 0
        self.unanswered = {}

    def tell(self, event):
        for decision in self.policy.tell(event):
            if not isinstance(decision, Revoke):
                request = self.unanswered.pop(decision.id)  # Answered at most once.
                if isinstance(decision, Grant):
                    self.assert_overtook_nobody(request, decision)
        assert self.unanswered.keys() == self.cluster.pending.keys()

    def assert_overtook_nobody(self, request, grant):
        for earlier in (r for r in self.unanswered.values() if r.id < request.id):
            units = candidates(earlier, self.cluster)
            if earlier.id in self.cluster.pending and len(units) >= earlier.count:
                assert units.keys().isdisjoint(worker.unit for worker in grant.ranks)

    def fresh_id(self):
        self.made += 1
        return f"{self.made:05}"

    @rule(device=st.sampled_from([None, Gpu(), *map(Gpu, "XYZ")]), labels=st.frozensets(st.just("fast")))
    def join(self, device, labels):
        self.tell(WorkerJoined(Worker(self.fresh_id(), "host", gpu=device, labels=labels)))

    @precondition(lambda self: self.cluster.workers)
    @rule(data=st.data())
    def leave(self, data):
        self.tell(WorkerLeft(data.draw(st.sampled_from(sorted(self.cluster.workers)))))

    @rule(
        request=st.builds(
            Request,
            id=st.just(""),
            kind=st.sampled_from(["gpu", "gpu", "cpu", "default"]),
            count=st.integers(1, 3),
            labels=st.frozensets(st.just("fast")),
            timeout=st.sampled_from([None, None, 0, 20]),
            wait_for_workers=st.booleans(),
        )
    )
    def ask(self, request):
        request = replace(request, id=self.fresh_id())
        self.unanswered[request.id] = request
        self.tell(Requested(request))

    @precondition(lambda self: self.cluster.pending or self.cluster.holdings)
    @rule(data=st.data())
    def end(self, data):
        id = data.draw(st.sampled_from([*self.cluster.pending, *self.cluster.holdings]))
        self.unanswered.pop(id, None)
        self.tell(Ended(id))

    @precondition(lambda self: self.cluster.holdings)
    @rule(data=st.data())
    def vacate(self, data):
        holding = data.draw(st.sampled_from(list(self.cluster.holdings.values())))
        self.tell(Vacated(holding.request.id, data.draw(st.sampled_from(holding.ranks)).address))

    @rule(seconds=st.sampled_from([1, 20, 60]))
    def wait(self, seconds):
        self.policy.now += seconds
        self.tell(Tick())

    def teardown(self):
        """Once every holder has gone, only what cannot fit still waits, and nothing is fenced."""
        while self.cluster.holdings:
            self.policy.release(next(iter(self.cluster.holdings)))
        assert self.cluster.fenced() == {}
        for pending in self.cluster.pending.values():
            assert len(candidates(pending.request, self.cluster)) < pending.request.count


TestRandomEvents = RandomEvents.TestCase
TestRandomEvents.settings = settings(
    max_examples=60, stateful_step_count=60, derandomize=True, deadline=None, database=None
)
