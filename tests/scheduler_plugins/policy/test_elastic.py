import random
from itertools import permutations

import pytest

from scheduler_plugins.policy import (
    Allocate,
    Drained,
    Expire,
    Paused,
    Preempt,
    Resize,
    ResizeNotice,
    Revoke,
    SizeWish,
    Trimmed,
    Vacated,
    Wished,
    WorkerLeft,
)
from tests.scheduler_plugins.policy.driver import Policy, gpu, gpus, granted, limits, team


class Elastic(Policy):
    """Its elastic holders step as soon as they are told to, unless they are `stubborn`."""

    stubborn = False

    def tell(self, event):
        decisions = super().tell(event)
        for decision in list(decisions):
            if isinstance(decision, ResizeNotice) and not self.stubborn:
                decisions += self.tell(Paused(decision.id))
            elif isinstance(decision, Resize):
                decisions += self.tell(Vacated(decision.id, list(self.cluster.inventory.workers)))
        return decisions

    def start(self, id, least, most, cost=0, **fields):
        decisions = self.ask(id, least, extra=most - least, elastic=True, **fields)
        return decisions + self.tell(Wished(id, SizeWish(most, resize_seconds=cost)))

    def workers(self, id):
        return [worker.address for worker in self.cluster.allocations[id].ranks]

    def sizes(self):
        return {id: len(allocation.ranks) for id, allocation in self.cluster.allocations.items()}


def of_type(kind, decisions):
    return [decision for decision in decisions if isinstance(decision, kind)]


def test_it_starts_on_what_is_free_and_grows_once_workers_have_been_idle_a_while():
    policy = Elastic(*gpus(4))
    policy.ask("rigid", 3)
    assert granted(policy.start("job", 1, 3)) == {"job": ["h3"]}
    policy.wait(100)
    policy.release("rigid")
    assert not policy.wait(1.9)
    policy.wait(0.2)
    assert policy.workers("job") == ["h3", "h0", "h1"]
    assert policy.cordoned == dict.fromkeys(["h0", "h1", "h3"], "job")


def test_it_follows_its_wish_within_its_range_and_waits_as_long_as_a_resize_costs():
    policy = Elastic(*gpus(6))
    policy.start("job", 2, 4)
    policy.tell(Wished("job", SizeWish(0)))
    policy.wait(1)
    assert policy.sizes() == {"job": 2}
    policy.tell(Wished("job", SizeWish(9, resize_seconds=50)))
    assert not policy.wait(48)
    policy.wait(2)
    assert policy.sizes() == {"job": 4}


def test_it_gives_back_only_what_a_request_needs_and_only_once_that_can_start():
    policy = Elastic(*gpus(6))
    policy.ask("rigid", 2, time_limit=100)
    policy.start("job", 1, 4)
    assert not policy.ask("large", 4)
    assert policy.expected_start("large") == 100
    assert "0 of 6 are free, elastic jobs give back up to 3 as soon as it can start" in policy.reason("large")
    policy.release("rigid")
    assert policy.sizes() == {"job": 2, "large": 4}


def test_what_it_starts_on_beyond_its_least_is_what_the_rest_of_the_queue_leaves():
    policy = Elastic(*gpus(4))
    policy.ask("all", 4)
    policy.start("job", 1, 4)
    policy.ask("later", 2)
    assert {id: len(workers) for id, workers in granted(policy.release("all")).items()} == {
        "job": 2,
        "later": 2,
    }


def test_a_holder_that_does_not_step_down_loses_its_surplus_after_the_grace_period():
    policy = Elastic(*gpus(3), preemption_grace=30)
    policy.stubborn = True
    policy.start("job", 1, 3)
    assert policy.ask("rigid", 2) == [ResizeNotice("job", 0, ("h1", "h2"))]
    assert policy.reason("rigid") == "asked for 2 GPUs; elastic jobs are stepping down for it"
    assert not policy.wait(29.9)
    resize, allocate = policy.wait(0.2)
    assert (resize.is_forced, allocate.id, policy.sizes()) == (True, "rigid", {"job": 1, "rigid": 2})


def test_a_request_without_time_to_wait_still_gets_lent_workers_unless_they_are_slow_to_return():
    policy = Elastic(*gpus(3))
    policy.start("job", 1, 3)
    assert of_type(Allocate, policy.ask("prompt", timeout=0))
    policy.stubborn = True
    assert not of_type(Expire, policy.ask("late", timeout=0) + policy.wait(2.9))
    assert of_type(Expire, policy.wait(0.2))


def test_shrinking_comes_before_preempting():
    policy = Elastic(*gpus(5), least_run_time=0)
    policy.ask("victim", 2, preemptible=True)
    policy.start("job", 1, 3, priority=5)
    assert not of_type(Preempt, policy.ask("urgent", 2, priority=1))
    assert policy.sizes() == {"victim": 2, "job": 1, "urgent": 2}


def test_it_borrows_unused_quotas_without_being_preemptible_and_returns_them():
    policy = Elastic(*gpus(4), teams={"a": team(quota=1), "b": team(quota=3)})
    policy.start("job", 1, 4, team="a")
    assert policy.sizes() == {"job": 4}
    policy.ask("owed", 3, team="b")
    assert policy.sizes() == {"job": 1, "owed": 3}


@pytest.mark.parametrize("settings", [{"teams": {"a": team(limit=3)}}, {"user_limits": limits(3)}])
def test_loans_stay_under_the_limits_and_make_room_there_for_their_owners_requests(settings):
    policy = Elastic(*gpus(8), **settings)
    policy.start("job", 1, 8, team="a", user="u")
    policy.wait(100)
    assert policy.sizes() == {"job": 3}
    policy.ask("range", 1, extra=4, team="a", user="u")
    policy.wait(100)
    assert policy.sizes() == {"job": 2, "range": 1}


def test_elastic_holders_share_the_surplus_by_weight_and_then_stay_as_they_are():
    policy = Elastic(*gpus(11), teams={"a": team(weight=1), "b": team(weight=2)})
    policy.start("a", 1, 11, team="a")
    policy.start("b", 1, 11, team="b")
    policy.wait(20)
    assert policy.sizes() == {"a": 4, "b": 7}
    assert not policy.wait(1e6)
    assert policy.allocator.next_deadline() is None


def test_spare_workers_go_first_to_the_job_that_has_the_fewest():
    policy = Elastic(*gpus(10))
    policy.ask("rigid", 3)
    policy.start("large", 6, 10)
    policy.start("small", 1, 10)
    policy.release("rigid")
    policy.wait(10)
    assert policy.sizes() == {"large": 6, "small": 4}


@pytest.mark.parametrize(("size", "more", "seconds"), [(1, 7, 5), (2, 2, 20), (4, 2, 80), (16, 1, 400)])
def test_the_smaller_a_step_is_the_longer_it_waits(size, more, seconds):
    policy = Elastic(*gpus(size + more))
    policy.ask("rigid", more)
    policy.start("job", size, size + more, cost=20)
    policy.wait(1000)
    assert not policy.release("rigid") + policy.wait(seconds - 0.5)
    policy.wait(1)
    assert policy.sizes() == {"job": size + more}


def test_workers_that_come_free_one_after_another_join_in_one_resize():
    policy, decisions = Elastic(*gpus(8)), []
    for id in "abcd":
        policy.ask(id)
    policy.start("job", 4, 8, cost=20)
    for id in "abcd":
        decisions += policy.release(id) + policy.wait(15)
    decisions += policy.wait(1000)
    assert [len(resize.ranks) for resize in of_type(Resize, decisions)] == [8]


@pytest.mark.parametrize(("priority", "count", "sizes"), [(0, 3, [2, 5]), (1, 5, [4, 1])])
def test_one_job_steps_down_rather_than_two_and_the_lower_priority_first(priority, count, sizes):
    policy = Elastic(*gpus(10))
    policy.start("a", 1, 5, cost=20, priority=priority)
    policy.wait(1)
    policy.start("b", 1, 5, cost=20)
    policy.ask("rigid", count)
    assert [policy.sizes()[id] for id in "ab"] == sizes


def test_a_request_takes_the_host_on_which_it_resizes_the_fewest_jobs():
    policy = Elastic(*gpus(4, "a"), *gpus(4, "b"))
    policy.start("first", 1, 2, cost=20, workers=("a0", "a1"))
    policy.start("second", 1, 2, cost=20, workers=("a2", "a3"))
    policy.start("third", 1, 4, cost=20, workers=("b0", "b1", "b2", "b3"))
    assert [resize.id for resize in of_type(Resize, policy.ask("pair", 2))] == ["third"]


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [({}, {"old": 4, "new": 4}), ({"users": {"new": limits(2)}}, {"old": 6, "new": 2})],
)
def test_a_job_that_steps_down_for_an_elastic_one_gives_up_that_ones_share_at_once(settings, sizes):
    policy = Elastic(*gpus(8), **settings)
    policy.start("old", 1, 8, cost=20)
    decisions = policy.start("new", 1, 8, cost=20)
    assert policy.sizes() == sizes
    assert len(of_type(Resize, decisions + policy.wait(1e4))) == 1


def test_a_new_job_that_fills_its_teams_quota_takes_no_share_from_within_another_teams():
    policy = Elastic(*gpus(8), teams={"a": team(quota=6), "b": team(quota=2)})
    policy.start("old", 1, 8, cost=20, team="a")
    decisions = policy.start("new", 2, 8, cost=20, team="b")
    assert policy.sizes() == {"old": 6, "new": 2}
    assert len(of_type(Resize, decisions + policy.wait(1e4))) == 1


def test_no_share_is_recalled_on_a_host_that_the_new_job_may_not_want():
    policy = Elastic(*gpus(6, "a"), *gpus(2, "b"))
    policy.start("old", 1, 8, cost=20)
    policy.ask("new", extra=7, elastic=True)
    assert (policy.workers("new"), policy.sizes()["old"]) == (["b1"], 7)


@pytest.mark.parametrize(
    ("least", "priority", "seconds", "size"), [(1, 0, 5, 5), (4, 0, 800, 5), (4, 1, 20, 8)]
)
def test_loans_move_soon_for_a_clear_gain_or_a_priority_and_otherwise_late(least, priority, seconds, size):
    policy = Elastic(*gpus(10))
    policy.ask("rigid", least)
    policy.start("old", 1, 10, cost=20)
    policy.release("rigid")
    policy.start("new", least, 8, cost=20, priority=priority)
    assert not policy.wait(seconds - 0.5)
    policy.wait(1)
    assert policy.sizes() == {"old": 10 - size, "new": size}


@pytest.mark.parametrize("quota", [3, 4])
def test_loans_move_soon_for_a_quota_even_if_that_leaves_the_donor_within_its_own(quota):
    policy = Elastic(*gpus(10), teams={"a": team(quota=quota), "b": team(quota=6)})
    policy.ask("rigid", 4, team="b")
    policy.start("old", 1, 10, cost=20, team="a")
    policy.release("rigid")
    policy.start("new", 4, 6, cost=20, team="b")
    assert not policy.wait(79.5)
    policy.wait(1)
    assert policy.sizes() == {"old": 4, "new": 6}


@pytest.mark.parametrize("seed", range(30))
def test_whatever_resizes_cost_the_shares_settle_with_no_wanted_worker_idle(seed):
    rng, weights = random.Random(seed), {"a": 1, "b": 2, "c": 3}
    teams = {name: team(weight=weight) for name, weight in weights.items()}
    policy = Elastic(*gpus(8, "x"), *gpus(8, "y"), *gpus(8, "z"), teams=teams)
    leasts = {name: rng.randint(1, 5) for name in weights}
    for name, least in leasts.items():
        policy.start(name, least, 24, cost=rng.choice([0, 3, 60]), team=name)
        policy.ask("rigid", rng.randint(1, 8))
        policy.wait(rng.choice([1, 100]))
        policy.release("rigid")
    assert len(of_type(Resize, policy.wait(1e6))) <= 12
    assert policy.allocator.next_deadline() is None
    sizes = policy.sizes()
    assert sum(sizes.values()) == 24
    for donor, other in permutations(weights, 2):
        assert (
            sizes[donor] == leasts[donor]
            or sizes[donor] / weights[donor] <= (sizes[other] + 1) / weights[other]
        )


@pytest.mark.parametrize("seed", range(40))
def test_holders_of_unlike_costs_reaches_and_priorities_come_to_rest_within_their_ranges(seed):
    rng = random.Random(seed)
    teams = {name: team(weight=weight, quota=rng.choice([0, 0, 3])) for weight, name in enumerate("abc", 1)}
    policy = Elastic(*(worker for host in "wxyz" for worker in gpus(8, host)), teams=teams)
    for id in "12345":
        owner = {"team": rng.choice("abc"), "user": rng.choice("uv"), "priority": rng.choice([0, 0, 0, 1])}
        policy.ask(id, rng.randint(1, 3), extra=rng.choice([3, 8, 20]), elastic=True, **owner)
        policy.tell(Wished(id, SizeWish(30, rng.random() < 0.8, rng.choice([0, 0, 3, 60, 300]))))
        policy.wait(rng.choice([1, 100]))
    assert len(of_type(Resize, policy.wait(1e5))) <= 25
    assert policy.allocator.next_deadline() is None


def test_a_stream_of_short_jobs_does_not_make_it_flap():
    policy, resizes = Elastic(*gpus(2)), 0
    policy.start("job", 1, 2)
    for number in range(100):
        decisions = policy.ask(str(number)) + policy.wait(10)
        resizes += len(of_type(Resize, decisions + policy.release(str(number)) + policy.wait(20)))
    assert resizes == 7
    policy.wait(60)
    assert policy.sizes() == {"job": 2}


def test_it_grows_on_its_own_host_first_and_elsewhere_only_if_it_wishes_to():
    policy = Elastic(*gpus(2, "a"), *gpus(2, "b"))
    policy.ask("rigid", 3, workers=("a0", "a1", "b0"))
    policy.start("job", 1, 4)
    policy.tell(Wished("job", SizeWish(4, across_hosts=False)))
    policy.release("rigid")
    policy.wait(10)
    assert policy.workers("job") == ["b1", "b0"]
    policy.tell(Wished("job", SizeWish(3)))
    policy.wait(10)
    assert policy.workers("job") == ["b1", "b0", "a0"]


def test_loans_do_not_scatter_another_job_over_hosts():
    policy = Elastic(*gpus(4, "a"), *gpus(2, "b"))
    policy.ask("rigid", workers=("b1",))
    policy.start("job", 1, 3, workers=("a0", "a1", "a2"))
    policy.ask("pair", 2)
    assert policy.workers("pair") == ["a2", "a3"]


def test_it_grows_onto_no_busy_worker_and_no_mig_instance():
    busy = {"h1": 60}
    policy = Elastic(*gpus(2), gpu("mig", "MIG-1"), busy=busy)
    policy.start("job", 1, 3)
    policy.wait(100)
    assert policy.workers("job") == ["h0"]
    busy["h1"] = 0
    policy.wait(10)
    assert policy.workers("job") == ["h0", "h1"]


def test_a_drain_takes_a_lent_worker_back_and_the_death_of_one_is_a_fault():
    policy = Elastic(*gpus(3))
    policy.start("job", 1, 3)
    policy.tell(Drained({"h1": ""}))
    policy.wait(1)
    assert policy.workers("job") == ["h0", "h2"]
    assert policy.tell(WorkerLeft("h2")) == [Revoke("job", "worker h2 (rank 1) left the cluster", "fault")]


def test_a_nested_request_can_have_its_callers_surplus():
    policy = Elastic(*gpus(3))
    policy.start("job", 1, 3)
    policy.ask("nested", 2, inside=("job",))
    assert policy.sizes() == {"job": 1, "nested": 2}


def test_lent_workers_are_charged_for_as_long_as_they_are_lent():
    policy = Elastic(*gpus(3))
    policy.start("job", 1, 3)
    policy.wait(100)
    policy.ask("rigid", 2)
    policy.wait(50)
    usages, _ = policy.cluster.ledger.collect(policy.now)
    assert {user: usage.gpu_seconds for (_, user), usage in usages.items()} == {"job": 350, "rigid": 100}


def test_a_trim_frees_workers_of_a_rigid_range_but_never_its_first_or_its_least():
    policy = Elastic(*gpus(4))
    policy.ask("job", 2, extra=2)
    policy.ask("waiting", 2)
    assert not policy.tell(Trimmed("job", ["h1", "h2"])) + policy.tell(Trimmed("job", ["h0"]))
    policy.tell(Trimmed("job", ["h0", "h2"]))
    assert (policy.workers("job"), policy.workers("waiting")) == (["h0", "h2"], ["h1", "h3"])
