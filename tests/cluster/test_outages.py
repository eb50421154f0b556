"""Hosts that reboot and workers that restart. The cluster is in this process, so workers start at once."""

import asyncio
from functools import partial

import dask
import pytest
from distributed import Client, LocalCluster, Worker

import gpuboost as gb
from gpuboost.cluster.client import retry
from gpuboost.cluster.client.admin import ask_scheduler
from scheduler_plugins.workers import registry
from tests.cluster.helpers import in_background, plugin_of, remove, resuming, until_aborted
from tests.clusters import IN_PROCESS, eventually


@pytest.fixture
def client():
    with LocalCluster(n_workers=0, **IN_PROCESS) as local, Client(local, set_as_default=False) as client:
        gb.status(client)
        yield client


@pytest.fixture
def start(client):
    async def start(name, **options):
        options |= {"resources": {"GPU": 1}, "nthreads": 1, "dashboard_address": "127.0.0.1:0"}
        workers.append(await Worker(client.cluster.scheduler_address, name=name, **options))
        return workers[-1]

    workers = []
    yield partial(client.sync, start)
    for worker in workers:
        client.sync(worker.close)


def states(client):
    return sorted(gpu["state"] for gpu in gb.status(client)["gpus"])


@pytest.mark.parametrize("how", ["was shut down", "died"])
def test_a_running_job_and_a_queued_request_wait_for_a_host_that_is_down(client, start, latch, how):
    start("kept")
    doomed = start("doomed")
    with gb.reserve(client, 2) as held, in_background(resuming(held, partial(until_aborted, latch))) as job:
        latch.await_arrivals(2)
        with in_background(partial(gb.reserve, client, workers=[doomed.address])) as queued:
            eventually(lambda: gb.status(client)["pending"])
            client.sync(doomed.close) if how == "was shut down" else remove(client, doomed.address)
            eventually(lambda: states(client) == ["down", "kept"])
            reasons = {gpu["state"]: gpu["reason"] for gpu in gb.status(client)["gpus"]}
            assert (how in reasons["down"], held.id in reasons["kept"]) == (True, True)
            back = start("doomed")
            assert back.address in job()
            held.release()
            with queued() as second:
                assert second.workers == [back.address]


def test_an_operator_forgets_what_is_down_and_nothing_else(client, start):
    start("kept")
    doomed = start("doomed")
    host = gb.status(client)["gpus"][0]["host"]
    client.sync(doomed.close)
    eventually(lambda: states(client) == ["down", "free"])
    with pytest.raises(gb.ReservationError, match="Nothing called 'kept' is down"):
        ask_scheduler(client, "forget", targets=["doomed", "kept"])
    with in_background(partial(gb.reserve, client, 2)) as request:
        eventually(lambda: gb.status(client)["pending"])
        assert ask_scheduler(client, "forget", targets=[host])[0] == {"forgotten": ["doomed"]}
        with pytest.raises(gb.ReservationError, match="the cluster has 1 GPU"):
            request()
    assert states(client) == ["free"]


def test_a_worker_that_is_retired_or_scaled_away_is_not_down(client, start):
    retired, ended = start("retired", lifetime_restart=True), start("ended")
    client.cluster.scale(1)
    eventually(lambda: len(client.nthreads()) == 3)
    gb.reserve(client, n_workers=1).release()
    client.retire_workers([retired.address])
    client.sync(ended.close_gracefully)
    client.cluster.scale(0)
    eventually(lambda: not client.nthreads())
    assert states(client) == []
    with pytest.raises(gb.ReservationError, match="0 GPUs and 0 CPU workers"):
        gb.reserve(client, n_workers=1)


@pytest.mark.parametrize("name", ["mortal", None])
def test_the_end_of_a_lifetime_refuses_no_request_and_is_no_fault(client, start, latch, name):
    worker = start(name, lifetime_restart=True)
    with (
        dask.config.set({"gpuboost.max-restarts": 0}),
        gb.reserve(client, 1) as held,
        in_background(resuming(held, partial(until_aborted, latch))) as job,
    ):
        latch.await_arrivals(1)
        client.sync(worker.close_gracefully)
        with pytest.raises(gb.ReservationTimeout, match="1 is down"):
            gb.reserve(client, 1, timeout=0)
        assert [start(name).address] == job()


def test_a_restart_waits_for_an_owner_that_cannot_resume_but_not_for_the_next(client, start):
    worker = start("mortal", lifetime_restart=True)
    held = gb.reserve(client, 1)
    with in_background(partial(client.sync, worker.close_gracefully)) as closing:
        eventually(lambda: plugin_of(client)._controller.registry.members[worker.address].is_overdue)
        assert (held.run(lambda comm: comm.size), states(client)) == ([1], ["reserved"])
        with in_background(partial(gb.reserve, client, 1)) as queued:
            eventually(lambda: gb.status(client)["pending"])
            held.release()
            closing()
            assert states(client) == ["down"]
            back = start("mortal")
            with queued() as second:
                assert second.workers == [back.address]


def test_a_job_that_never_gets_anywhere_between_restarts_is_given_up(client, start, latch, monkeypatch):
    monkeypatch.setattr(retry, "_MAX_PLANNED_RESTARTS_WITHOUT_PROGRESS", 0)
    worker = start("mortal", lifetime_restart=True)
    with gb.reserve(client, 1) as held, in_background(resuming(held, partial(until_aborted, latch))) as job:
        latch.await_arrivals(1)
        client.sync(worker.close_gracefully)
        with pytest.raises(gb.ReservationLost, match="`--lifetime` may be too short"):
            job()


def test_a_drained_worker_that_returns_runs_no_task_before_it_is_recognised(client, start, monkeypatch):
    async def when_told(self, address):
        await told.wait()
        return await usual(self, address)

    worker = start("drained")
    ask_scheduler(client, "drain", targets=["drained"], reason="new fan")
    client.sync(worker.close)
    assert "drained: new fan" in eventually(lambda: gb.status(client)["gpus"][0]["reason"].partition(";")[2])
    usual, told = registry.WorkerRegistry._description, asyncio.Event()
    monkeypatch.setattr(registry.WorkerRegistry, "_description", when_told)
    task = client.submit(abs, -1)
    eventually(lambda: task.key in client.cluster.scheduler.tasks)
    worker = start("drained")
    eventually(
        lambda: client.sync(client.scheduler.identity)["workers"][worker.address]["status"] == "running"
    )
    assert client.cluster.scheduler.tasks[task.key].state in ("queued", "no-worker")
    client.loop.add_callback(told.set)
    ask_scheduler(client, "resume", targets=["drained"])
    assert task.result(timeout=30) == 1
