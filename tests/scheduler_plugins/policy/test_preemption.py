import pytest

from scheduler_plugins.policy import Ended, Revoke, Vacated
from tests.scheduler_plugins.policy.driver import Policy, cpu, gpu, gpus, granted, noticed, team

TEAMS = {"a": team(quota=2), "b": team(quota=2), "c": team()}


def holding(policy, **holders):
    """Each starts a second after the last; then all have had their least run time."""
    for id, fields in holders.items():
        assert list(granted(policy.ask(id, **{"preemptible": True, **fields}))) == [id]
        policy.wait(1)
    policy.wait(policy.cluster.settings.least_run_time)
    return policy


def test_notice_then_grace_then_the_worker_once_it_is_vacated():
    policy = Policy(gpu("a"), least_run_time=60, preemption_grace=30)
    policy.ask("low", preemptible=True)
    assert policy.ask("high", priority=1) == policy.wait(59) == []
    assert noticed(policy.wait(1)) == ["low"]
    assert (policy.expected_start("high"), policy.wait(29)) == (90, [])
    assert policy.wait(1) == [Revoke("low", "it was preempted by user 'high', at priority 1", "preemption")]
    assert policy.wait(1000) == []
    assert granted(policy.tell(Vacated("low", ["a"]))) == {"high": ["a"]}


@pytest.mark.parametrize(
    ("holder", "asker"),
    [
        ({"preemptible": False}, {"priority": 9}),
        ({}, {}),
        ({}, {"priority": 9, "timeout": 0}),
        ({"team": "a"}, {"team": "c", "priority": 9, "preemptible": True}),
        ({"team": "a"}, {"team": "b"}),
    ],
    ids=["not preemptible", "equal priority", "no time to wait", "within its quota", "both within quota"],
)
def test_who_is_left_alone(holder, asker):
    policy = holding(Policy(*gpus(1), teams=TEAMS, strict_quotas=False), holder=holder)
    policy.ask("asker", **asker)
    assert not policy.cluster.holdings["holder"].notice


def test_borrowers_go_first_then_the_lowest_priority_then_the_newest():
    policy = holding(
        Policy(*gpus(4), teams={"a": team(quota=1), "c": team()}),
        own={"team": "a", "priority": -9},
        old={"team": "c"},
        new={"team": "c"},
        dear={"team": "c", "priority": 1},
    )
    victims = [noticed(policy.ask(id, team="a", priority=5, preemptible=True)) for id in "wxyz"]
    assert victims == [["new"], ["old"], ["dear"], ["own"]]


def test_a_quota_is_reclaimed_from_any_priority_but_only_down_to_the_borrowers_own():
    policy = holding(Policy(*gpus(4), teams=TEAMS), **{id: {"team": "b", "priority": 9} for id in "wxyz"})
    (first, second) = policy.ask("owed", 2, team="a")
    assert (first.id, second.id, first.reason) == (
        "z",
        "y",
        "it was preempted, as team 'a' needs its quota back",
    )
    assert policy.ask("more", 1, team="a", priority=99, preemptible=True) == []


def test_no_more_victims_than_needed():
    policy = holding(Policy(*gpus(6)), large={"count": 4}, one={}, two={})
    assert noticed(policy.ask("high", 4, priority=1)) == ["large"]
    assert policy.ask("low") == policy.wait(1) == []


def test_nobody_yields_if_that_would_not_be_enough():
    policy = holding(Policy(*gpus(2)), firm={"preemptible": False}, soft={})
    assert policy.ask("high", 2, priority=1) == []


def test_only_holders_of_workers_that_will_do_yield():
    policy = holding(Policy(gpu("a", labels=["h100"]), gpu("b"), cpu("c")), x={}, y={}, z={"kind": "cpu"})
    assert noticed(policy.ask("high", labels=["h100"], priority=1)) == ["x"]
    assert noticed(policy.ask("cpu", kind="cpu", priority=1)) == ["z"]


def test_one_victim_serves_all_the_requests_that_it_makes_room_for():
    policy = holding(Policy(*gpus(2)), old={}, new={})
    assert [noticed(policy.ask(id, 0.25, priority=1)) for id in "vwxyz"] == [["new"], [], [], [], ["old"]]


def test_what_was_cleared_for_a_request_goes_to_nobody_behind_it():
    policy = holding(Policy(*gpus(2)), x={}, y={})
    policy.ask("high", 2, priority=1), policy.ask("quick", 1, time_limit=1)
    assert policy.release("x") == []
    assert list(granted(policy.release("y"))) == ["high"]


def test_a_team_at_its_limit_makes_room_among_its_own():
    policy = holding(Policy(*gpus(4), teams={"a": team(limit=1)}), own={"team": "a"}, other={})
    assert noticed(policy.ask("high", team="a", priority=1)) == ["own"]


def test_a_holder_that_is_slow_to_stop_is_not_counted_on_for_ever():
    policy = holding(Policy(*gpus(2), stop_grace=30), slow={"preemptible": False}, soft={})
    policy.tell(Ended("slow"))
    assert policy.ask("high", priority=1) == policy.wait(29) == []
    assert noticed(policy.wait(1)) == ["soft"]
