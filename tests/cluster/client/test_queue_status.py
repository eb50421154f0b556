"""Nothing waits for ever in silence: many requests, a frozen scheduler, and stalled jobs."""

import asyncio
import logging
import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask
import dask.dataframe as dd
import pytest
from distributed import Client, LocalCluster, get_worker
from distributed.core import Status

import gpuboost as gb
from gpuboost.cluster import reserve_for_job
from gpuboost.cluster.client import admin, lease, queue_status, session
from gpuboost.training import progress
from scheduler_plugins import plugin, protocol
from scheduler_plugins.policy import explain
from scheduler_plugins.reservations import stalls
from scheduler_plugins.workers import registry
from tests.cluster.client.test_retry import FRAME
from tests.cluster.helpers import frozen, in_background, plugin_of
from tests.clusters import IN_PROCESS, eventually


def test_hundreds_of_requests_share_one_connection_and_all_are_served(cluster, other):
    def job(number):
        with gb.reserve(client, 0.25) as held:
            return held.run(lambda comm: number)

    def wakings():
        statuses = [Path(f"/proc/self/task/{each.native_id}/status").read_text() for each in pool._threads]
        return [re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", status)[1] for status in statuses]

    with (
        Client(cluster.address, set_as_default=False, connection_limit=2) as client,
        ThreadPoolExecutor(200) as pool,
    ):
        with gb.reserve(other, 4):
            jobs = [pool.submit(job, number) for number in range(200)]
            eventually(lambda: len(gb.status(client)["pending"]) == 200)
            assert client.rpc.open <= 3
            asleep = eventually(
                lambda: (first := wakings()) and gb.status(client) and first == wakings() and first
            )
            with pytest.raises(gb.ReservationTimeout, match="200 requests are ahead"):
                gb.reserve(client, 1, timeout=1.5)
            assert wakings() == asleep  # Thousands that woke now and then would starve the event loop.
        assert [job.result(timeout=60) for job in jobs] == [[number] for number in range(200)]


def test_waiting_requests_share_a_forecast_however_long_it_takes(monkeypatch):
    def forecast(*args):
        nonlocal elapsed
        elapsed += 60
        return usual(*args)

    async def explain_to_all():
        with monkeypatch.context() as patched:
            patched.setattr(controller, "now", lambda: start + elapsed)
            patched.setattr(explain, "forecast", forecast)
            return [controller.explainer(since=controller.now() - 1).positions for _ in range(5)]

    usual, elapsed = explain.forecast, 0
    with LocalCluster(n_workers=0, **IN_PROCESS) as local, Client(local, set_as_default=False) as client:
        gb.status(client)
        controller = plugin_of(client)._controller
        start = controller.now()
        assert (client.sync(explain_to_all), elapsed) == ([{}] * 5, 60)


def test_a_timeout_holds_on_a_frozen_scheduler_and_a_wait_without_one_says_why(cluster, client, monkeypatch):
    monkeypatch.setattr(protocol, "MIN_WAIT_SECONDS", 0)
    monkeypatch.setattr(lease, "_ANSWER_SECONDS", 0.1)
    monkeypatch.setattr(session, "_MAX_UNANSWERED_HEARTBEATS", 1)
    monkeypatch.setattr(admin, "REGISTRATION_SECONDS", 0)
    heard = []
    ask = partial(reserve_for_job, client, 4, None, near=[], on_wait=lambda why, _: heard.append(why))
    with cluster.client() as newcomer, ThreadPoolExecutor(1) as pool:
        gb.reserve(client, 1).release()
        with frozen(cluster.processes[0].pid):
            patient = pool.submit(ask)
            for each in (client, newcomer):
                with pytest.raises(gb.ReservationTimeout, match="scheduler does not answer"):
                    gb.reserve(each, 1, timeout=0.1)
            with (
                dask.config.set({"distributed.comm.timeouts.connect": "100ms"}),
                pytest.raises(gb.ReservationError, match="no answer to `status`"),
            ):
                gb.status(client)
            eventually(lambda: queue_status.SILENT_SCHEDULER in heard)
        patient.result(timeout=30).release()  # So what had timed out holds nothing.


@pytest.fixture
def local(monkeypatch):
    """A client whose scheduler, in this process, is quick to see what blocks a job, and ignores slowness."""
    monkeypatch.setattr(plugin, "CHECK_SECONDS", 0.05)
    monkeypatch.setattr(stalls, "_NO_PROGRESS_SECONDS", math.inf)
    with (
        LocalCluster(n_workers=2, memory_limit=0, **IN_PROCESS) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def set_status(client, address, status):
    async def change():
        worker.status = status

    (worker,) = (each for each in client.cluster.workers.values() if each.address == address)
    client.sync(change)


def stall_with(client, words):
    return eventually(lambda: [job for job in gb.status(client)["running"] if words in (job["reason"] or "")])


def test_a_job_whose_worker_is_paused_says_so_in_status_its_bar_and_its_log(local, caplog, monkeypatch):
    def shown(self):
        usual(self)
        details.append(self._bar.tasks[0].fields["detail"])

    usual, details = progress._TerminalBar._show, []
    monkeypatch.setattr(progress._TerminalBar, "_show", shown)
    shuffled = dd.from_pandas(FRAME, 2).shuffle("x", shuffle_method="tasks")
    with gb.reserve(local, n_workers=1) as held:
        (address,) = held.workers
        words = f"worker {address}, which Dask has paused for lack of memory"
        for bar, told in ((True, lambda: " ".join(details)), (None, lambda: caplog.text)):
            set_status(local, address, Status.paused)
            with in_background(
                partial(gb.train, held, shuffled, label="y", num_boost_round=1, progress=bar)
            ) as job:
                stall_with(local, words)
                eventually(lambda told=told: f"No progress: it waits for {words}." in told())
                set_status(local, address, Status.running)
                job()
        eventually(lambda: gb.status(local)["running"][0]["reason"] is None)
    assert "No progress" not in details[-1]
    assert [record.levelno for record in caplog.records if "No progress" in record.message] == [
        logging.WARNING
    ]


def test_a_paused_worker_is_granted_only_once_it_runs_again(local):
    paused, _ = local.nthreads()
    gb.status(local)
    set_status(local, paused, Status.paused)
    eventually(lambda: local.cluster.scheduler.workers[paused].status == Status.paused)
    with in_background(partial(gb.reserve, local, n_workers=2)) as request:
        assert "1 is paused" in eventually(lambda: gb.status(local)["pending"])[0]["reason"]
        set_status(local, paused, Status.running)
        request().release()


def test_a_job_names_the_rank_that_keeps_the_others_waiting(local, latch, monkeypatch):
    def read_slowly(part):
        if get_worker().address == held_workers[1]:
            latch.hold()
        return part

    monkeypatch.setattr(stalls, "_NO_PROGRESS_SECONDS", 0.6)
    with gb.reserve(local, n_workers=2) as held:
        held_workers = held.workers
        lazy = dd.from_pandas(FRAME, 2).map_partitions(read_slowly, meta=FRAME[:0])
        with in_background(partial(gb.train, held, lazy, label="y", num_boost_round=1)) as job:
            stall_with(local, f"rank 1, on worker {held_workers[1]}, which is in eventually (clusters.py:")
            latch.open()
            job()


def test_an_owners_task_that_no_worker_can_run_is_named(local):
    with gb.reserve(local, n_workers=1):
        task = local.submit(abs, -1, resources={"TPU": 1})
        stall_with(local, f"a worker that may run task {task.key!r}, which needs {{'TPU': 1}}")


def test_a_timeout_does_not_wait_for_a_worker_that_never_describes_itself(local, monkeypatch):
    async def never(self, address):
        await asyncio.Event().wait()

    monkeypatch.setattr(registry.WorkerRegistry, "_description", never)
    monkeypatch.setattr(protocol, "MIN_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(lease, "_ANSWER_SECONDS", 10)  # It must also cover the start of the plugin.
    with pytest.raises(gb.ReservationTimeout, match="waiting for workers to join"):
        gb.reserve(local, n_workers=1, timeout=0.1)
