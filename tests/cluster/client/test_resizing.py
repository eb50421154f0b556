import os
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest

import gpuboost as gb
from gpuboost.cluster import (
    ResizePending,
    RetryStats,
    SizeWish,
    elastic_range_of,
    pending_resize,
    reserve_for_job,
    run_job,
    run_with_retries,
    trim,
    wishing,
)
from gpuboost.cluster.client.reservation import grant_of
from gpuboost.errors import ReservationError
from tests.cluster.helpers import force, in_background, places
from tests.clusters import configure, eventually, start_cluster


@pytest.fixture(autouse=True)
def at_once(client):
    client.run(import_this_module)
    client.run_on_scheduler(import_this_module)
    configure(client, **{"resize-interval": 0})
    eventually(lambda: settings_of(client).resize_interval == 0)
    yield
    configure(client)
    eventually(lambda: settings_of(client).resize_interval)


def import_this_module():
    """Unpickling this imports it, which on a busy machine would take longer than the tests wait."""


def settings_of(client):
    def read(dask_scheduler):
        controller = dask_scheduler.plugins["gpuboost"]._controller
        controller.config.check()
        return controller.cluster.settings

    return client.run_on_scheduler(read)


@dataclass
class Marker:
    pid: int

    def close(self):
        pass


def count_rounds(first, heeds_stop, rank):
    """Rounds of one all-reduce each, until a stop. Returns whether the cache was left by an earlier run."""
    was_cached = rank.cache.item is not None
    rank.cache.put(Marker(os.getpid()))
    number, pause = first, threading.Event()
    while not rank.comm.allreduce(np.array([heeds_stop and rank.stop_requested()], int)).item():
        if rank.comm.rank == 0:
            rank.send((number, rank.comm.size))
        number += 1
        pause.wait(0.01)
    return was_cached


@dataclass
class CountingJob:
    """An elastic job that counts rounds until it is told to finish."""

    held: gb.Reservation
    wish: SizeWish | None = None
    heeds_stop: bool = True
    awaits_notice: bool = False  # Otherwise it starts and stops again until it hears of the resize.
    is_finished: bool = False
    rounds: list = field(default_factory=list)  # Each one's number and size.
    runs: list = field(default_factory=list)  # For each that returned, by worker, whether it found its cache.
    stats: RetryStats = field(default_factory=RetryStats)

    def __call__(self):
        with wishing(self.held, lambda: self.wish):
            run_with_retries(self.held, self._attempt, lambda: len(self.rounds), None, self.stats)

    def await_size(self, size):
        eventually(lambda: self.rounds and self.rounds[-1][1] == size)

    def _attempt(self, stats):
        count = partial(count_rounds, len(self.rounds), self.heeds_stop)
        done = run_job(self.held, count, [], on_message=self._receive, stops_for_resize=True)
        self.runs.append(dict(zip(done.workers, done.results, strict=True)))
        if done.stopped_for_resize and not self.is_finished:
            if self.awaits_notice:
                eventually(lambda: pending_resize(self.held) or not grant_of(self.held).is_held)
            raise ResizePending

    def _receive(self, message):
        self.rounds.append(message)
        return self.is_finished


def elastic(client, sizes):
    return reserve_for_job(client, sizes, None, near=[], resumes=True, elastic=True)


@contextmanager
def running(job):
    with job.held, in_background(job) as result:
        try:
            yield job
        finally:
            job.is_finished = True
        result()


def test_a_job_grows_into_idle_workers_and_steps_down_for_a_request_without_losing_a_round(client, other):
    blocker = gb.reserve(other, n_gpus=3)
    with running(CountingJob(elastic(client, (1, 3)), SizeWish(3), awaits_notice=True)) as job:
        job.await_size(1)
        id, (first,) = job.held.id, job.held.workers
        blocker.release()
        job.await_size(3)
        (row,) = gb.status(other)["running"]
        assert (row["id"], row["n_gpus"], row["elastic"], row["resizes"]) == (id, 3, [1, 3], 1)
        assert places(other).isdisjoint(row["workers"])
        with gb.reserve(other, n_gpus=3, timeout=20) as rigid:
            assert first not in rigid.workers
            assert run_job(rigid, lambda rank: rank.cache.item, []).results == [None] * 3
            job.await_size(1)
            job.wish = SizeWish(1)
            job.is_finished = True
            eventually(lambda: len(job.runs) == 3)
    assert [number for number, _ in job.rounds] == list(range(len(job.rounds)))
    assert [list(run.values()) for run in job.runs] == [[False], [True, False, False], [True]]
    assert all(next(iter(run)) == first for run in job.runs)
    assert job.stats == RetryStats(resizes=2)
    events = [event for _, event in client.get_events("gpuboost") if event["id"] == id]
    assert [event["n_gpus"] for event in events if event["action"] == "resized"] == [3, 1]


def test_a_lower_wish_gives_workers_back_to_ordinary_tasks(client, other):
    with running(CountingJob(elastic(client, (1, 4)))) as job:
        job.await_size(4)
        assert elastic_range_of(job.held) == (1, 4)
        given_back = set(job.held.workers[2:])
        job.wish = SizeWish(2)
        job.await_size(2)
        eventually(lambda: places(other, resources={"GPU": 1}) == given_back)


def test_a_job_that_does_not_step_down_loses_only_its_surplus_and_goes_on(client, other):
    configure(client, **{"preemption-grace": 0.3})
    eventually(lambda: settings_of(client).preemption_grace == 0.3)
    with running(CountingJob(elastic(client, (2, 4)), heeds_stop=False)) as job:
        job.await_size(4)
        job.heeds_stop, least = True, job.held.workers[:2]
        with gb.reserve(other, n_gpus=2, timeout=20):
            job.await_size(2)
            assert job.held.workers == least
    assert job.stats == RetryStats(resizes=1)
    reasons = [
        event.get("reason") for _, event in client.get_events("gpuboost") if event["id"] == job.held.id
    ]
    assert "it went from 4 to 2 workers, by force" in reasons


def test_a_run_that_is_still_loading_is_aborted_at_once(client, other, latch):
    def load(rank):
        if rank.comm.size == 4:
            latch.arrive()
            eventually(rank.comm.raise_if_aborted)

    with elastic(client, (1, 4)) as held:
        work = partial(
            run_with_retries, held, lambda _: run_job(held, load, [], stops_for_resize=True), int, None
        )
        with in_background(work) as result:
            latch.await_arrivals(4)
            with gb.reserve(other, n_gpus=3, timeout=10):  # Well within the grace period.
                assert len(result().workers) == 1


def test_a_run_that_cannot_stop_is_left_to_finish_and_shows_the_pending_resize(client, other, latch):
    with elastic(client, (1, 4)) as held, in_background(partial(held.run, latch.hold)) as result:
        latch.await_arrivals(4)
        workers = held.workers
        with in_background(partial(gb.reserve, other, n_gpus=1)) as granted:
            assert eventually(lambda: pending_resize(held)).leaving == (workers[-1],)
            status = gb.status(client)
            assert status["running"][0]["resizing_to"] == 3
            assert status["pending"][0]["reason"].endswith("elastic jobs are stepping down for it")
            latch.open()
            assert len(result()) == 4
            with granted() as rigid:
                assert rigid.workers == workers[-1:]
                assert eventually(lambda: held.workers == workers[:3])
                assert held.run(lambda comm: comm.size) == [3] * 3


def test_a_trimmed_range_frees_its_other_workers_and_renews_no_larger(client, other):
    with reserve_for_job(client, (1, 4), None, near=[], resumes=True) as held:
        keep = held.workers[::2]
        with pytest.raises(ReservationError, match="among them"):
            trim(held, keep[1:])

        def work(stats):
            if not stats.restarts:
                held.run(lambda comm: None)
                trim(held, keep)
                assert held.workers == keep
                gb.reserve(other, n_gpus=2, timeout=10).release()
                client.run_on_scheduler(interrupt, held.id)
            return held.run(lambda comm: comm.size), stats.resizes

        assert run_with_retries(held, work, int, None) == ([2, 2], 0)


def interrupt(id, dask_scheduler):
    dask_scheduler.plugins["gpuboost"]._controller.leases[id].end("a test says so", "fault")


def test_cancelling_a_job_that_is_stepping_down_frees_every_worker(client, other, latch):
    held = elastic(client, (1, 4))
    with in_background(partial(held.run, latch.hold)) as result:
        latch.await_arrivals(4)
        with in_background(partial(gb.reserve, other, n_gpus=2)) as granted:
            eventually(lambda: pending_resize(held))
            force(client, held, "it was cancelled")
            with pytest.raises(gb.ReservationLost, match="cancelled"):
                result()
            latch.open()
            granted().release()
    gb.reserve(other, n_gpus=4, timeout=10).release()


def test_elastic_needs_a_range(client):
    with pytest.raises(ReservationError, match="needs a range"):
        elastic(client, 2)


@pytest.mark.slow
def test_an_elastic_job_outlasts_a_dead_worker_and_a_restart_of_the_scheduler():
    with start_cluster(3) as cluster, cluster.client() as client:
        with running(CountingJob(elastic(client, (1, 3)), SizeWish(3))) as job:
            job.await_size(3)
            cluster.kill_worker(job.held.workers[-1])
            job.await_size(2)
            cluster.stop_scheduler()
            cluster.start_scheduler()
            cluster.start_workers(list(cluster._workers)[:1])
            job.await_size(1)
            cluster.start_workers()
            cluster.add_workers(["GPU=1"])
            job.await_size(3)
            with cluster.client() as other, gb.reserve(other, n_gpus=2):
                job.await_size(1)
        assert job.stats.restarts == 2
