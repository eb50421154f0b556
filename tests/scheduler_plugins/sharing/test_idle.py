"""Idle reservations on a real cluster: the flag, the warning, and reclaiming."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuboost as gb
from gpuboost.cluster import ProgressUpdate, reporting_progress
from gpuboost.cluster.client.reservation import grant_of
from tests.cluster.latch import Latch
from tests.clusters import configure, eventually
from tests.scheduler_plugins.idling import HOUR, MINUTE, let_pass, make_overdue
from tests.scheduler_plugins.sharing.test_commands import command
from tests.scheduler_plugins.sharing.test_queueing import waiting

_NOTEBOOK = """
import sys, warnings
import gpuboost as gb
from distributed import Client

warnings.simplefilter("ignore")
sys.stderr = sys.stdout
held = gb.reserve(Client(sys.argv[1]), 4, name="notebook")
print("reserved", flush=True)
input()
try:
    held.run(print)
except gb.ReservationLost as error:
    print("Raised:", error, flush=True)
"""


def row_of(client, held):
    (row,) = [row for row in gb.status(client)["running"] if row["id"] == held.id]
    return row


def states(client):
    return {row["id"]: row["state"] for row in gb.status(client)["running"]}


def test_a_forgotten_notebook_sees_a_warning_then_yields_and_its_next_use_names_the_setting(cluster, client):
    with cluster.user_process([sys.executable, "-uc", _NOTEBOOK, cluster.address], "reserved") as notebook:
        configure(client, idle_timeout="1s")
        warning = notebook.stdout.readline()
        assert "('notebook') has been idle for" in warning
        assert "Unless you use it within 0.25 s" in warning
        gb.reserve(client, 1, timeout=60).release()
        cause = "has ended: it was idle for over 1 s, and another request waited (gpuboost.idle-timeout)."
        assert cause in notebook.stdout.readline()
        print(file=notebook.stdin, flush=True)
        error = notebook.stdout.readline()
    assert error.startswith("Raised:")
    assert cause in error


def test_it_is_flagged_then_warned_once_and_kept_while_nobody_waits(cluster, client, other, caplog):
    with gb.reserve(client, 1) as held:
        let_pass(client, 0)
        assert row_of(client, held)["idle_seconds"] is None
        let_pass(client, HOUR)
        row = row_of(client, held)
        assert (row["idle_seconds"], row["reclaimable_from"]) == (pytest.approx(HOUR, abs=50), None)
        assert "idle for 1:00:" in command(cluster, "status")
        let_pass(client, 45 * MINUTE)
        assert row_of(client, held)["reclaimable_from"] == pytest.approx(time.time() + 15 * MINUTE, abs=50)
        assert ", reclaimable from " in command(cluster, "status")
        let_pass(client, 100 * HOUR)
        assert held.run(lambda comm: comm.rank) == [0]
        eventually(lambda: "has been idle for 105 min. Unless you use it within 15 min" in caplog.text)
        assert caplog.text.count("has been idle") == 1  # So the other client has not heard of it.


@pytest.mark.parametrize("use", ["run", "task"])
def test_a_use_between_two_checks_resets_the_clock(client, other, use):
    with ThreadPoolExecutor(1) as pool:
        with gb.reserve(client, 4) as held:
            make_overdue(client)
            assert row_of(client, held)["reclaimable_from"] < time.time() + 1
            held.run(id) if use == "run" else client.submit(abs, -1).result()
            later = pool.submit(gb.reserve, other, 1)
            waiting(client, 1)
            let_pass(client, HOUR)
            eventually(lambda: let_pass(client, MINUTE) or row_of(client, held)["idle_seconds"])
            row = row_of(client, held)
            assert (row["state"], row["reclaimable_from"]) == ("reserved", None)
        later.result().release()


def test_nothing_is_idle_while_a_run_a_task_a_training_or_an_actor_lasts(client, latch):
    advance = ProgressUpdate("loading", 0, 10, "rounds")
    running, computing, training, acting = all_held = [gb.reserve(client, 1) for _ in range(4)]
    with ThreadPoolExecutor(1) as pool, running, training, reporting_progress(training, lambda: advance):
        run = pool.submit(running.run, latch.hold)
        with computing:
            task = client.submit(latch.hold)
            with acting:
                actor = client.submit(Latch, latch.directory, actor=True)
                actor.result()
                latch.await_arrivals(2)
                eventually(lambda: row_of(client, training)["progress"])
                make_overdue(client)
                assert [row_of(client, held)["idle_seconds"] for held in all_held] == [None] * 4
            latch.open()
            assert (run.result(), task.result()) == ([None], None)
            eventually(lambda: let_pass(client, MINUTE) or row_of(client, computing)["idle_seconds"])


def test_a_task_that_only_another_worker_can_run_is_use_and_one_that_none_can_run_is_not(
    cluster, client, latch
):
    with gb.reserve(client, 1) as held:
        stuck = client.submit(abs, -1, resources={"TPU": 1})
        elsewhere = client.submit(latch.hold, workers=cluster.plain)
        latch.await_arrivals(1)
        let_pass(client, HOUR)
        assert row_of(client, held)["idle_seconds"] is None
        latch.open()
        elsewhere.result()
        let_pass(client, HOUR)
        assert row_of(client, held)["idle_seconds"] >= HOUR
        stuck.cancel()


def test_only_the_longest_idle_of_those_in_the_way_ends_and_its_results_stay(client, other):
    with gb.reserve(client, n_workers=1) as cpu, gb.reserve(client, 2) as newer:
        with gb.reserve(client, 2) as older:
            (result := client.submit(abs, -7)).result()
            let_pass(client, 9 * HOUR, only=cpu.id)
            let_pass(client, HOUR, only=older.id)
            make_overdue(client)
            with gb.reserve(other, 2, timeout=60) as granted:
                assert set(granted.workers) == set(older.workers)
            eventually(lambda: not grant_of(older).is_held)  # Its client may hear of it later than the other.
            with pytest.raises(gb.ReservationLost, match=r"idle for over 2 h.*gpuboost\.idle-timeout"):
                client.submit(abs, -1)
        assert [states(client)[held.id] for held in (cpu, newer)] == ["reserved"] * 2
        assert result.result() == 7


def test_a_holders_own_request_takes_nothing_from_it(client):
    held = gb.reserve(client, 4)
    with ThreadPoolExecutor(1) as pool, held:
        more = pool.submit(gb.reserve, client, 1)
        waiting(client, 1)
        make_overdue(client)
        assert states(client) == {held.id: "reserved"}
    more.result().release()


@pytest.mark.parametrize("limit", ["user", "team"])
def test_a_request_that_waits_for_a_limit_ends_only_what_counts_against_it(client, other, limit):
    settings = {"user": {"users": {"a": {"gpus": 1}}}, "team": {"teams": {"a": {"limit": 1}, "b": {}}}}
    configure(client, **settings[limit])
    with gb.reserve(client, 1, **{limit: "b"}) as unrelated, gb.reserve(client, 1, **{limit: "a"}) as own:
        let_pass(client, HOUR, only=unrelated.id)
        make_overdue(client)
        gb.reserve(other, 1, timeout=60, **{limit: "a"}).release()
        assert (states(client)[unrelated.id], own.id in states(client)) == ("reserved", False)


def test_a_team_keeps_its_quota_from_a_request_that_could_not_borrow_it(client, other):
    configure(client, teams={"owner": {"quota": 3}})
    with gb.reserve(client, 3, team="owner") as guaranteed, gb.reserve(client, 1) as spare:
        let_pass(client, HOUR, only=guaranteed.id)
        make_overdue(client)
        with gb.reserve(other, 1, timeout=60) as granted:
            assert (granted.workers, states(client)[guaranteed.id]) == (spare.workers, "reserved")


def test_never_only_flags_and_a_new_timeout_still_gives_the_full_notice(client, other):
    with ThreadPoolExecutor(1) as pool, gb.reserve(client, 0.5) as held:
        make_overdue(client)
        configure(client, idle_timeout="never")
        later = pool.submit(gb.reserve, other, 4)
        waiting(client, 1)
        let_pass(client, 100 * HOUR)
        row = row_of(client, held)
        assert (row["idle_seconds"] > 100 * HOUR, row["reclaimable_from"]) == (True, None)
        configure(client, idle_timeout="20m")
        gb.status(client)  # It applies the settings.
        let_pass(client, 0)
        assert row_of(client, held)["reclaimable_from"] == pytest.approx(time.time() + 5 * MINUTE, abs=50)
        let_pass(client, 5 * MINUTE)
        later.result(timeout=60).release()
