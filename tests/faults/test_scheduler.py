"""Schedulers that are killed, stopped or restarted under attached calls."""

import asyncio
import threading
from concurrent.futures import Future
from functools import partial
from signal import SIGKILL, SIGTERM

import dask
import dask.dataframe as dd
import pytest
from distributed import Client

import gpuboost as gb
from gpuboost.cluster import reserve_for_job
from gpuboost.cluster.client import connection, lease
from gpuboost.cluster.client.queue_status import LOST_SCHEDULER
from scheduler_plugins import protocol
from tests.cluster.helpers import pending_names
from tests.clusters import eventually, start_cluster
from tests.faults.test_workers import FRAME, OPTIONS
from tests.faults.traps import set_trap
from tests.training.interruptions import everything_in

GPU, CPU = "worker-1", "worker-2"
CV = {name: OPTIONS[name] for name in ("label", "params")} | {"num_boost_round": 3, "nfold": 2}


@pytest.fixture(scope="module")
def cluster():
    """Encrypted, and with neither the preload nor a state file, so that a new scheduler knows nothing."""
    with start_cluster(1, 1, preload=False, tls=True) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with impatient_client(cluster) as client, dask.config.set({"gpuboost.max-restarts": 0}):
        yield client


def impatient_client(cluster, **options):
    """Dask alone would close it long before a new scheduler has started."""
    client = Client(cluster.address, security=cluster.security, set_as_default=False, **options)
    client._timeout = 10 if options else 1
    client.close = partial(client.close, timeout=30)  # By default it gets twice the timeout.
    return client


def started(call, *args, **kwargs):
    """Unlike a pool's, the thread cannot keep a failed test from ending."""

    def run():
        try:
            outcome.set_result(call(*args, **kwargs))
        except BaseException as error:
            outcome.set_exception(error)

    outcome = Future()
    threading.Thread(target=run, daemon=True).start()
    return outcome


def queued(client, name, call):
    outcome = started(call, name=name)
    eventually(lambda: name in pending_names(client) or outcome.done())
    return outcome


def briefly(client, *args, **request):
    with gb.reserve(client, *args, **request) as held:
        return held.workers


@pytest.mark.slow
@pytest.mark.parametrize("signal", [SIGKILL, SIGTERM], ids=lambda signal: signal.name)
def test_a_job_and_the_queue_behind_it_outlast_the_scheduler(cluster, client, latch, signal):
    async def cross_validate(name):
        async with impatient_client(cluster, asynchronous=True) as own:
            return await gb.cv(own, FRAME, name=name, **CV)

    persisted = client.persist(dd.from_pandas(FRAME, 2))
    idle = gb.reserve(client, n_workers=1)
    set_trap(client, cluster.labelled[0], "mid-tree", latch.hold)
    job = started(gb.train, client, dd.from_pandas(FRAME, 3), name="running", **OPTIONS)
    latch.await_arrivals(1)
    with impatient_client(cluster) as other:
        calls = {
            "default": partial(briefly, other),
            "by address": partial(briefly, client, workers=list(cluster.labelled)),
            "asynchronous": lambda name: asyncio.run(cross_validate(name)),
            "persisted": partial(gb.train, client, persisted, **OPTIONS),
        }
        waiting = {name: queued(client, name, call) for name, call in calls.items()}
        cluster.stop_scheduler(signal)
        with pytest.raises(gb.ReservationLost, match="connection to the scheduler closed"):
            idle.run(print)
        cluster.start_scheduler()
        cluster.start_workers([CPU])
        eventually(lambda: client.status == "running")  # Until then, `status` raises.
        eventually(lambda: pending_names(client) == ["running", *calls])
        cluster.start_workers([GPU])
        model = job.result(timeout=120)
        assert (everything_in(model), model.report.restarts) == (
            everything_in(gb.train(None, FRAME, **OPTIONS)),
            1,
        )
        assert waiting["default"].result(60) == waiting["by address"].result(60) == cluster.labelled
        assert waiting["asynchronous"].result(60).equals(gb.cv(None, FRAME, **CV))
        with pytest.raises(gb.DataError, match="lost with a restart"):
            waiting["persisted"].result(60)


def test_a_wait_for_the_scheduler_says_so_and_can_end_in_every_way(cluster, client, monkeypatch):
    async def cancel_while_waiting():
        async with impatient_client(cluster, asynchronous=True) as own:
            task = asyncio.create_task(gb.reserve(own, name="cancelled"))
            await asyncio.to_thread(is_down.wait)
            task.cancel()
            await asyncio.wait([task])
            return task.cancelled()

    monkeypatch.setattr(protocol, "MIN_WAIT_SECONDS", 0)
    monkeypatch.setattr(lease, "_ANSWER_SECONDS", 0)
    heard, is_down = [], threading.Event()
    gb.reserve(client, 1)
    with impatient_client(cluster) as closing:
        ask = partial(reserve_for_job, client, 1, None, near=[], on_wait=lambda why, _: heard.append(why))
        patient = queued(client, "patient", ask)
        closed = queued(client, "closed", partial(gb.reserve, closing))
        cancelled = queued(client, "cancelled", lambda name: asyncio.run(cancel_while_waiting()))
        cluster.stop_scheduler()
        eventually(lambda: LOST_SCHEDULER in heard)
        is_down.set()
        with pytest.raises(gb.ReservationTimeout, match=LOST_SCHEDULER):
            gb.reserve(client, 1, timeout=2)  # Longer than the client's own timeout.
        with pytest.raises(connection.SchedulerTimeout):
            connection.wait_for_reconnection(client, deadline=0)
        assert (client.status, closing.status) == ("connecting", "connecting")
    with pytest.raises(gb.ReservationError, match="connection to the scheduler closed"):
        closed.result(30)
    with pytest.raises(gb.ReservationError, match="client closed"):
        connection.wait_for_reconnection(closing)
    assert cancelled.result(30)
    monkeypatch.setattr(connection, "RECONNECT_SECONDS", 0)
    with pytest.raises(gb.ReservationError, match="did not come back"):
        patient.result(30)
    eventually(lambda: client.status == "closed")
