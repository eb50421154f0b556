from dataclasses import replace

import pytest

from scheduler_plugins.policy import Expire, Refuse, WorkerJoined, WorkerLeft
from scheduler_plugins.policy.cluster import PATIENCE_SECONDS
from tests.scheduler_plugins.policy.driver import Policy, cpu, gpu, granted


def nannied(address):
    return replace(gpu(address, "B"), name="second", nanny="nanny")


def kinds(decisions):
    return [type(decision) for decision in decisions]


@pytest.fixture
def policy():
    """One of its two workers is being restarted."""
    policy = Policy(gpu("a"), nannied("b"))
    policy.tell(WorkerLeft("b", may_return=True))
    return policy


@pytest.mark.parametrize("workers", [(), ("a", "second")])
def test_a_new_request_waits_for_a_worker_that_is_being_restarted(policy, workers):
    assert policy.ask("both", 2, workers=workers) == []
    assert granted(policy.ask("small", 1)) == {"small": ["a"]}
    policy.release("small")
    assert granted(policy.tell(WorkerJoined(nannied("b2")))) == {"both": ["a", "b2"]}


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (3, {}),
        (2, {"workers": ("a", "b")}),  # A restart changes the address.
        (2, {"workers": ("a", "second", "misspelt")}),
        (1, {"labels": frozenset({"h100"})}),
    ],
)
def test_a_request_that_the_restart_would_not_help_is_refused_at_once(policy, count, options):
    assert kinds(policy.ask("r", count, **options)) == [Refuse]


def test_the_wait_ends_with_the_timeout_or_after_a_minute(policy):
    assert policy.ask("hurried", 2, timeout=5) == policy.ask("patient", 2) == []
    assert kinds(policy.wait(5)) == [Expire]
    assert kinds(policy.wait(PATIENCE_SECONDS - 5)) == kinds(policy.ask("late", 2)) == [Refuse]


def test_a_worker_that_is_back_counts_once_and_not_at_all_when_it_then_retires():
    policy = Policy(cpu("a"), replace(cpu("b"), nanny="nanny"))
    policy.tell(WorkerLeft("b", may_return=True))
    policy.tell(WorkerJoined(replace(cpu("b2"), nanny="nanny")))
    assert kinds(policy.ask("three", 3, "cpu")) == [Refuse]
    policy.tell(WorkerLeft("b2"))
    assert kinds(policy.ask("two", 2, "cpu")) == [Refuse]


def test_a_nested_request_does_not_wait_since_it_might_for_ever(policy):
    policy.ask("outer", 1)
    assert kinds(policy.ask("inner", 2, inside=("outer",))) == [Refuse]
