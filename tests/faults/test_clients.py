"""Clients that freeze, and what many jobs leave behind."""

import asyncio
import gc
import sys

import dask.dataframe as dd
import psutil
import pytest
from distributed import Client

import gpuboost as gb
from gpuboost.cluster.client.admin import ask_scheduler
from scheduler_plugins.monitoring import events
from tests.cluster.helpers import frozen
from tests.clusters import configure, eventually, patched_on_scheduler
from tests.faults.test_workers import FRAME, OPTIONS
from tests.faults.traps import set_trap

LEASE_SECONDS = 6  # It also binds the clients that are not frozen, which a busy machine may hold up.

USER = """
import ctypes, sys, time
import numpy as np
import gpuboost as gb
from distributed import Client
from gpuboost.cluster import run_job

def chatter(rank, seconds=int(sys.argv[2])):
    for _ in range(40):  # More than a connection's buffers hold.
        rank.send(np.ones(2**17))
    time.sleep(seconds if rank.comm.rank == 1 else 0)
    rank.comm.broadcast(np.ones(40 * 2**17))

def hold_the_gil_once(message, seconds=[int(sys.argv[2])]):
    ctypes.PyDLL(None).sleep(seconds.pop() if seconds else 0)

with gb.reserve(Client(sys.argv[1]), 3) as held:
    print("holding", flush=True)
    sys.stdin.readline()
    try:
        print(len(run_job(held, chatter, [], on_message=hold_the_gil_once).results))
    except gb.ReservationLost as error:
        print(error)
"""


SLEEPER = """
import sys
from concurrent.futures import ThreadPoolExecutor
import dask
from distributed import Client
import gpuboost as gb
from tests.faults.test_workers import FRAME, OPTIONS

def ask(name):
    try:
        with gb.reserve(client, 1, name=name) as held:
            return held.run(lambda comm: comm.size)
    except gb.ReservationError as error:
        return error

dask.config.set({"gpuboost.max-restarts": 0})
client, pool = Client(sys.argv[1]), ThreadPoolExecutor(4)
job = pool.submit(gb.train, client, FRAME, 1, name="running", **OPTIONS)
while not any(each["name"] == "running" for each in gb.status(client)["running"]):
    pass
requests = []
for name in ("granted asleep", "waiting", "cancelled"):
    requests.append(pool.submit(ask, name))
    while len(gb.status(client)["pending"]) < len(requests):
        pass
print("waiting", flush=True)
model = job.result()
print(model.fingerprint, model.report.restarts, *(each.result() for each in requests), sep="\\n")
"""


def user(cluster, gil_seconds=0):
    command = [sys.executable, "-c", USER, cluster.address, str(gil_seconds)]
    return cluster.user_process(command, "holding")


@pytest.mark.slow
def test_a_frozen_client_loses_its_workers_and_is_told_when_it_wakes(cluster, client):
    with user(cluster) as frozen:
        configure(client, lease=LEASE_SECONDS)
        with pytest.raises(gb.ReservationTimeout):
            gb.reserve(client, 3, timeout=LEASE_SECONDS + 1)
        psutil.Process(frozen.pid).suspend()
        gb.reserve(client, 3, timeout=30).release()
        psutil.Process(frozen.pid).resume()
        assert f"gave no sign of life for {LEASE_SECONDS} s (gpuboost.lease)" in frozen.communicate("\n")[0]


@pytest.mark.slow
def test_a_client_that_wakes_resumes_its_job_and_its_requests_unless_they_were_cancelled(
    cluster, client, latch
):
    first, second = gb.reserve(client, 1), gb.reserve(client, 1)
    (third,) = set(client.nthreads()) - {*first.workers, *second.workers}
    set_trap(client, third, "mid-tree", latch.hold)
    with cluster.user_process([sys.executable, "-c", SLEEPER, cluster.address], "waiting") as sleeper:
        latch.await_arrivals(1)
        with frozen(sleeper.pid):
            first.release()
            configure(client, lease=LEASE_SECONDS)
            eventually(lambda: not gb.status(client)["pending"])
            latch.open()
            eventually(lambda: [each["id"] for each in gb.status(client)["running"]] == [second.id])
            ask_scheduler(client, "cancel", jobs=["cancelled"])
            configure(client)
        *outcomes, refusal = sleeper.communicate(timeout=120)[0].splitlines()
    assert outcomes == [gb.train(None, FRAME, **OPTIONS).fingerprint, "1", "[1]", "[1]"]
    assert refusal.startswith("No workers were granted: it was cancelled")


@pytest.mark.slow
def test_a_client_that_holds_its_gil_and_a_slow_rank_outlast_the_connections_timeout(cluster, client):
    with user(cluster, gil_seconds=15) as busy:
        assert busy.communicate("\n")[0] == "3\n"


def test_an_asynchronous_client_trains(cluster, client):
    async def train():
        async with Client(cluster.address, asynchronous=True, set_as_default=False) as own:
            return await gb.train(own, FRAME, 2, **OPTIONS)

    assert asyncio.run(train()).fingerprint == gb.train(None, FRAME, **OPTIONS).fingerprint


def leftovers():
    gc.collect()
    process = psutil.Process()
    ours = [
        each
        for each in gc.get_objects()
        if str(type(each).__module__).startswith(("gpuboost", "scheduler_plugins"))
    ]
    return len(ours), process.num_threads(), process.num_fds()


def holds_tasks(client):
    """Whether Dask still holds a task, which would keep its model alive."""

    def on_scheduler(dask_scheduler):
        # A forgotten task stays in `executing` until that worker's next heartbeat.
        return bool(dask_scheduler.tasks) or any(each.executing for each in dask_scheduler.workers.values())

    on_workers = client.run(lambda dask_worker: len(dask_worker.state.tasks))
    return any(on_workers.values()) or client.run_on_scheduler(on_scheduler)


@pytest.fixture
def short_timeline(client):
    """The scheduler remembers a number of ended reservations, which would pass for a leak."""
    with patched_on_scheduler(client, events, "_MAX_TIMELINE_ENTRIES", 2):
        yield


@pytest.mark.slow
def test_jobs_leave_no_objects_threads_or_sockets_behind(client, short_timeline):
    def after(jobs):
        for _ in range(jobs):
            client.compute(
                gb.train(client, lazy, 3, **OPTIONS | {"num_boost_round": 2}).predict(lazy)
            ).result()
        eventually(lambda: not gb.status(client)["running"] and not holds_tasks(client))
        return [leftovers(), client.run_on_scheduler(leftovers), *client.run(leftovers).values()]

    lazy = dd.from_pandas(FRAME, 3)
    before = after(4)
    for now, then in zip(after(12), before, strict=True):
        assert max(a - b for a, b in zip(now, then, strict=True)) < 12, "something is left by every job"
