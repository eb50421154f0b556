"""Queues that could make one event slow, judged by counting calls."""

from unittest.mock import patch

import pytest

from scheduler_plugins.policy import Requested, Tick, WorkerJoined, backfill, cycle, explain, fair_share
from scheduler_plugins.policy.backfill import Timeline
from scheduler_plugins.policy.inventory import Inventory
from scheduler_plugins.policy.quotas import QuotaUsage
from tests.scheduler_plugins.policy.driver import Policy, cpu, gpus, granted, limits, request, team


def full(size, requests):
    """A full cluster that runs its cycles all the same, so that their cost can be counted."""
    policy = Policy(*gpus(size))
    policy.cluster.is_saturated = lambda: False
    policy.ask("holder", size, time_limit=1000)
    policy.allocator.handle(*map(Requested, requests))
    return policy


def spy(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_no_cycle_runs_while_all_that_the_queue_could_use_is_held():
    policy = Policy(*gpus(2), cpu("c"))
    policy.ask("holder", 2)
    with spy(cycle.Cycle, "in_fair_share_order") as cycles:
        assert policy.ask("first") + policy.ask("second") == []
    assert cycles.call_count == 0
    assert list(granted(policy.ask("plain", kind="cpu"))) == ["plain"]
    assert list(granted(policy.release("holder"))) == ["first", "second"]


def test_lower_priorities_are_not_visited_once_nothing_can_start():
    policy = full(2, [request("large", 2, priority=1), *(request(str(i), priority=-i) for i in range(100))])
    with spy(fair_share._Pass, "_of_team") as visits:
        policy.tell(Tick())
    assert visits.call_count <= 3


def test_the_other_users_are_not_visited_once_nothing_can_start():
    policy = full(2, [request(str(i), user=f"user {i % 50}") for i in range(100)])
    with spy(fair_share._Pass, "_of_fifo") as visits, spy(fair_share._Pass, "_is_open") as looks:
        policy.tell(Tick())
    assert (visits.call_count, looks.call_count < 10) == (1, True)
    assert list(granted(policy.release("holder"))) == ["0", "1"]


def test_memory_sizes_that_the_same_gpus_meet_are_matched_and_considered_once():
    policy = full(2, [request(str(size), user="analyst", min_gpu_memory=size) for size in range(1, 17)])
    with spy(Inventory, "_match") as matches, spy(cycle.Cycle, "skip_if_unservable") as looks:
        policy.tell(WorkerJoined(cpu("c")))
    assert (matches.call_count, looks.call_count) == (2, 1)


def test_requests_for_many_different_workers_keep_them_without_a_forecast_each():
    policy = full(60, [request(str(i), 2, workers=(f"h{i}", f"h{i + 30}")) for i in range(30)])
    with spy(Timeline, "earliest") as forecasts:
        policy.tell(Tick())
    assert forecasts.call_count == cycle._MAX_BACKFILL_RESERVATIONS
    assert len(granted(policy.release("holder"))) == 30


def test_a_request_without_a_backfill_reservation_is_not_overtaken(monkeypatch):
    monkeypatch.setattr(cycle, "_MAX_BACKFILL_RESERVATIONS", 0)
    policy = Policy(*gpus(2))
    policy.ask("holder", time_limit=100), policy.ask("large", 2)
    assert policy.ask("small") == []


def test_timeouts_in_a_long_queue_share_a_forecast():
    policy = full(2, [request(str(i), user="analyst", timeout=5 + i / 100) for i in range(600)])
    with spy(explain, "forecast") as forecasts:
        assert len(policy.wait(5.5)) == 51
    assert forecasts.call_count == 1


@pytest.mark.parametrize(("size", "teams"), [(0.25, {}), (1, {"a": team(limit=2)})])
def test_a_forecast_does_not_visit_all_earlier_requests_for_each_of_a_long_queue(size, teams):
    policy = Policy(*gpus(4), teams=teams)
    queue = [request(str(i), size, user="analyst", team="a" * len(teams), time_limit=100) for i in range(500)]
    policy.allocator.handle(*map(Requested, queue))
    with spy(backfill, "_fits_at") as fits, spy(QuotaUsage, "change") as changes:
        positions = list(explain.forecast(policy.cluster, 0).values())
    assert sum(len(call.args[0]) for call in fits.call_args_list) + changes.call_count < 12_000
    assert [position.ahead for position in positions] == list(range(len(policy.cluster.queue.pending)))
    assert positions[0].start == 100


def test_restored_jobs_of_one_class_keep_their_place_in_one_turn():
    policy = Policy(*gpus(2))
    restored = [request(str(i), 3 + i % 2, user="analyst", keeps_place_until=60) for i in range(1000)]
    policy.allocator.handle(*map(Requested, restored))
    with spy(cycle.Cycle, "skip_if_unservable") as looks:
        assert policy.ask("small") == []
    assert looks.call_count == 3


def test_the_requests_of_a_user_at_the_limit_take_one_turn_in_all():
    policy = Policy(*gpus(4), user_limits=limits(3))
    policy.allocator.handle(*(Requested(request(str(i), 1 + i % 3, user="analyst")) for i in range(1000)))
    with spy(cycle.Cycle, "skip_if_unservable") as looks:
        policy.tell(Tick())
    assert looks.call_count == 1
