"""The policy on a real cluster: teams, preemption, time limits and fractions."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask.dataframe as dd
import pytest
from distributed import get_worker
from distributed.client import FutureCancelledError

import gpuboost as gb
from tests.clusters import configure, eventually
from tests.samples import mixed_frame, numeric_rows, with_label

CPU = {"device": "cpu"}


def waiting(client, count):
    return eventually(lambda: len(pending := gb.status(client)["pending"]) == count and pending)


def test_the_user_who_has_had_less_goes_first(client):
    with ThreadPoolExecutor(2) as pool:
        with gb.reserve(client, 4, user="busy"):
            again = pool.submit(gb.reserve, client, 4, user="busy")
            waiting(client, 1)
            newcomer = pool.submit(gb.reserve, client, 4, user="newcomer")
            assert [request["user"] for request in waiting(client, 2)] == ["newcomer", "busy"]
        newcomer.result(timeout=30).release()
        again.result(timeout=30).release()


def test_a_team_takes_back_its_quota_from_a_holder_that_sees_the_notice(client, other, latch):
    def until_notice(comm):
        latch.arrive()
        return eventually(lambda: comm.preempted)

    configure(client, least_run_time=0, teams={"vision": {"quota": 2, "members": ["analyst"]}, "text": {}})
    with ThreadPoolExecutor(2) as pool:
        with gb.reserve(other, 4, team="text", preemptible=True) as borrowed:
            run = pool.submit(borrowed.run, until_notice)
            latch.await_arrivals(4)
            assert not borrowed.preempted
            owed = pool.submit(gb.reserve, client, 2, user="analyst")
            assert run.result(timeout=30) == [True] * 4
            assert eventually(lambda: borrowed.preempted)
            assert borrowed.run(lambda comm: comm.preempted) == [True] * 4
            seen = gb.status(client)  # Times from two answers could differ by the delay between them.
            (request,), (holder,) = seen["pending"], seen["running"]
            assert (request["team"], holder["state"]) == ("vision", "preempted")
            assert request["expected_start"] == pytest.approx(holder["deadline"], abs=0.1)
        owed.result(timeout=30).release()


def test_a_holder_that_stays_is_revoked_and_its_worker_waits_for_its_code(client, other, latch):
    configure(client, least_run_time=0, preemption_grace=0)
    with gb.reserve(other, 4, preemptible=True) as low, ThreadPoolExecutor(1) as pool:
        task = other.submit(latch.hold)
        latch.await_arrivals(1)
        high = pool.submit(gb.reserve, client, 4, priority=1, user="analyst")
        with pytest.raises(FutureCancelledError, match="preempted by user 'analyst', at priority 1"):
            task.result(timeout=30)
        with pytest.raises(gb.ReservationLost, match="preempted"):
            low.run(print)
        eventually(
            lambda: "3 of 4 are free, a job that is stopping holds 1" in waiting(client, 1)[0]["reason"]
        )
        latch.open()
        high.result(timeout=30).release()


def test_a_time_limit_ends_a_run_and_is_not_retried_by_train(client):
    def spin(comm):
        while True:
            comm.barrier()

    with pytest.raises(gb.ReservationLost, match=r"time limit of 0\.2 s ran out"):
        gb.reserve(client, 2, time_limit="200ms").run(spin)
    with pytest.raises(gb.ReservationLost, match="time limit"):
        gb.train(client, numeric_rows(100, 2), params=CPU, num_boost_round=10**8, time_limit=0.3)


def test_a_short_job_is_backfilled_and_a_waiting_train_says_why_and_until_when(client, other, caplog):
    with ThreadPoolExecutor(1) as pool:
        with gb.reserve(other, 3, user="analyst", time_limit="2h"):
            job = pool.submit(gb.train, client, numeric_rows(100, 2), 4, params=CPU, num_boost_round=1)
            (request,) = waiting(client, 1)
            assert request["expected_start"] == pytest.approx(time.time() + 7200, abs=120)
            # Before the short job changes the reason, since the log gets only one in a minute.
            news = "asked for 4 GPUs; 1 of 4 is free, user 'analyst' holds 3. Expected to start by"
            eventually(lambda: news in caplog.text)
            gb.reserve(client, 1, time_limit="1h", timeout=0).release()
            with pytest.raises(gb.ReservationTimeout, match="1 request is ahead"):
                gb.reserve(client, 1, time_limit="3h", timeout=0)
        assert len(job.result(timeout=120).report.workers) == 4


def test_the_progress_bar_shows_the_wait_as_text(client, other, capsys):
    with gb.reserve(other, 4, user="[red]analyst", time_limit="2h"), pytest.raises(gb.ReservationTimeout):
        # A scheduler that is held up until the timeout never says why the request waits.
        gb.train(client, numeric_rows(100, 2), params=CPU, progress=True, timeout=5)
    shown = capsys.readouterr().err
    assert all(word in shown for word in ("'[red]analyst'", "Expected"))


def test_a_range_takes_what_is_free(client, other):
    with gb.reserve(other, 1):
        model = gb.train(client, numeric_rows(900, 2), (2, 8), params=CPU, num_boost_round=1)
    assert len(model.report.workers) == 3
    assert min(model.report.rows_per_worker) > 0


def test_four_quarters_run_at_once_on_one_thread_and_one_fails_alone(client, other, latch):
    def work(comm, fails):
        latch.hold()
        if fails:
            raise KeyError("alone")
        return get_worker().address, threading.get_ident()

    quarters = [gb.reserve(each, 0.25) for each in (client, other) * 2]
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(held.run, work, held is quarters[0]) for held in quarters]
        latch.await_arrivals(4)
        (shared,) = [gpu for gpu in gb.status(client)["gpus"] if gpu["state"] != "free"]
        assert shared["shares"] == {held.id: 0.25 for held in quarters}
        latch.open()
        assert isinstance(runs[0].exception(), KeyError)
        addresses, threads = zip(*(run.result()[0] for run in runs[1:]), strict=True)
    assert (set(addresses), len(set(threads))) == (set(shared["workers"]), 3)
    for held in quarters:
        held.release()


def test_a_fraction_serves_train_but_no_tasks(client):
    frame = with_label(mixed_frame(600), "price")
    lazy, options = dd.from_pandas(frame, 3), {"label": "price", "params": CPU, "num_boost_round": 2}
    with gb.reserve(client, 0.5) as half, gb.reserve(client, 0.5) as neighbour:
        assert half.workers == neighbour.workers
        places = client.gather(client.map(lambda _: get_worker().address, range(20)))
        assert half.workers[0] not in places
        with pytest.raises(gb.ReservationError, match="serves `train` and `run` only"):
            half.persist(lazy)
        model = gb.train(half, lazy.shuffle("floor").sort_values("size"), **options)
    assert model.fingerprint == gb.train(None, frame.sort_values("size"), **options).fingerprint
