"""Faults at awkward moments. The cluster is in this process, so that a test can reach into the scheduler."""

import asyncio
import threading
import time
from dataclasses import replace
from functools import partial

import dask
import dask.dataframe as dd
import pandas as pd
import pytest
from distributed import Client, LocalCluster, Worker, WorkerPlugin, get_worker
from distributed.core import Status

import gpuboost as gb
from gpuboost.cluster import reserve_for_job
from gpuboost.cluster.client import lease
from gpuboost.cluster.client.admin import ask_scheduler
from gpuboost.cluster.client.reservation import lease_of
from gpuboost.cluster.worker import job as worker_job
from scheduler_plugins import protocol
from scheduler_plugins.reservations import lease as scheduler_lease
from scheduler_plugins.reservations import runs
from tests.cluster.helpers import in_background, plugin_of, remove, resuming, until_aborted
from tests.clusters import IN_PROCESS, eventually

FRAME = pd.DataFrame({"x": range(40), "y": range(40)})


@pytest.fixture
def client():
    with (
        LocalCluster(n_workers=3, memory_limit=0, **IN_PROCESS) as local,
        Client(local, set_as_default=False) as client,
    ):
        gb.status(client)
        yield client


def test_a_job_that_lost_the_only_gpu_waits_for_it_and_takes_no_cpu_worker(client, latch):
    async def add_gpu():
        options = {"resources": {"GPU": 1}, "nthreads": 1, "dashboard_address": "127.0.0.1:0"}
        return await Worker(client.cluster.scheduler_address, **options)

    first = client.sync(add_gpu)
    with gb.reserve(client) as held, in_background(resuming(held, partial(until_aborted, latch))) as result:
        latch.await_arrivals(1)
        client.sync(first.close)
        eventually(lambda: gb.status(client)["pending"] or held.id.endswith(".1"))
        second = client.sync(add_gpu)
        try:
            assert result() == [second.address]
        finally:
            client.sync(second.close)


@pytest.mark.slow
def test_a_range_keeps_the_workers_that_are_slow_to_stop(client, latch, monkeypatch):
    def second_is_slow(rank):
        latch.hold() if rank.comm.rank == 1 else until_aborted(latch, rank)

    def keep_for(seconds):
        monkeypatch.setattr(scheduler_lease, "KEPT_SECONDS", seconds)

    def let_it_stop():
        keep_for(60)
        latch.open()

    def clear_with_short_timeout(self):
        keep_for(1.0)  # Only while the rank is slow, so that it limits no other step.
        asyncio.get_running_loop().call_later(2.5, let_it_stop)
        return usual(self)

    keep_for(60)
    usual = scheduler_lease.LeaseState.clear_for_successor
    monkeypatch.setattr(scheduler_lease.LeaseState, "clear_for_successor", clear_with_short_timeout)
    with (
        gb.reserve(client, n_workers=(1, 3)) as held,
        in_background(resuming(held, second_is_slow)) as result,
    ):
        before = held.workers
        latch.await_arrivals(3)
        remove(client, before[2])
        assert set(result()) == set(before[:2])


def test_a_job_can_be_cancelled_while_its_ranks_are_slow_to_stop(client, latch):
    with (
        gb.reserve(client, n_workers=(1, 3)) as held,
        in_background(resuming(held, latch.hold)) as result,
    ):
        latch.await_arrivals(3)
        remove(client, held.workers[2])
        eventually(lambda: f"{held.id}.1" in plugin_of(client)._controller.leases)
        ask_scheduler(client, "cancel", jobs=[held.id])
        with pytest.raises(gb.ReservationLost, match=r"could not go on.*cancelled"):
            result()
        with pytest.raises(gb.ReservationLost, match=r"^(?!.*scheduler).*Reserve again"):
            resuming(held)()


def test_two_jobs_on_one_reservation_share_its_renewal(client, latch):
    with gb.reserve(client, n_workers=2) as held:
        id, job = held.id, resuming(held, partial(until_aborted, latch))
        with in_background(job) as one, in_background(job) as another:
            eventually(lambda: len(lease_of(held)._survivable) == 2)
            latch.await_arrivals(2)
            remove(client, held.workers[0])
            assert (one(), another(), held.id) == (held.workers, held.workers, f"{id}.1")


def test_an_owner_that_never_asks_again_is_forgotten_once_it_may_not(client):
    controller = plugin_of(client)._controller
    with gb.reserve(client, n_workers=2) as held, lease_of(held).surviving("fault"):
        remove(client, held.workers[0])
        eventually(lambda: lease_of(held).grant.interruption)
        ask_scheduler(client, "cancel", jobs=[held.id])
        eventually(lambda: not controller.leases, seconds=10)
        with pytest.raises(gb.ReservationLost, match="could not go on: it was cancelled"):
            lease_of(held).renew(lease_of(held).grant, None)


@pytest.mark.parametrize("ending", ["release", "close"])
def test_a_wait_for_a_replacement_can_be_ended_and_leaves_nothing(client, latch, caplog, ending):
    controller = plugin_of(client)._controller
    with Client(client.cluster, set_as_default=False) as own:
        held = gb.reserve(own, n_workers=3)
        with in_background(resuming(held, partial(until_aborted, latch))) as result:
            latch.await_arrivals(3)
            remove(client, held.workers[0])
            eventually(lambda: gb.status(client)["pending"])
            {"release": held.release, "close": own.close}[ending]()
            with pytest.raises(gb.ReservationLost, match=rf"could not go on.*{ending}"):
                result()
    eventually(
        lambda: not (controller.leases or controller.isolation.tenants or controller.isolation.cordoned)
    )
    assert not [record for record in caplog.records if record.name.startswith("scheduler_plugins")]


def test_a_job_resumes_if_its_ranks_learn_of_a_death_long_before_the_scheduler(client, latch, monkeypatch):
    def second_is_silent(rank):
        if rank.comm.rank:
            latch.hold()
        else:
            latch.await_arrivals(1)  # A rank that is still joining would answer the abort.
            rank.comm.abort("it lost a peer")

    def record_then_remove(self, rank, ending):
        usual(self, rank, ending)
        if ending["op"] == protocol.Op.ABORTED:
            asyncio.get_running_loop().call_later(0.1, aborted.set)

    usual, aborted = runs.GangRun._record, threading.Event()
    monkeypatch.setattr(runs.GangRun, "_record", record_then_remove)
    monkeypatch.setattr(runs, "_CAUSE_SECONDS", 0)
    with gb.reserve(client, n_workers=2) as held, in_background(resuming(held, second_is_silent)) as result:
        assert aborted.wait(20)
        remove(client, doomed := held.workers[1])
        assert doomed not in result()


def test_an_error_on_a_worker_that_is_closing_counts_as_its_loss(client, latch):
    class SlowToClose(WorkerPlugin):
        async def teardown(self, worker):
            await asyncio.to_thread(latch.hold)

    def fail_on_closing(rank):
        latch.arrive()
        eventually(lambda: get_worker().status == Status.closing)
        raise RuntimeError("ConnectionPool is closed")

    with gb.reserve(client, n_workers=1) as held, in_background(resuming(held, fail_on_closing)) as result:
        (doomed,) = (worker for worker in client.cluster.workers.values() if worker.address in held.workers)
        doomed.plugins["slow"] = SlowToClose()
        latch.await_arrivals(1)
        client.loop.add_callback(doomed.close)
        try:
            assert result() != [doomed.address]
        finally:
            latch.open()


def test_a_job_that_is_about_to_resume_outlasts_a_restart_of_the_cluster(client, latch, monkeypatch):
    def restart_first(self, *args):
        client.restart(wait_for_workers=False)
        client.cluster.scale(4)
        usual(self, *args)

    usual = lease.ClientLease.renew
    monkeypatch.setattr(lease.ClientLease, "renew", restart_first)
    with (
        reserve_for_job(client, None, 1, near=[], resumes=True) as held,
        in_background(resuming(held, partial(until_aborted, latch))) as result,
    ):
        latch.await_arrivals(1)
        remove(client, held.workers[0])
        assert result() == [client.cluster.workers[3].address]


def test_a_fault_does_not_undo_a_preemption_notice(client, latch):
    with (
        dask.config.set({"gpuboost.least-run-time": 0}),
        gb.reserve(client, n_workers=(1, 3), preemptible=True) as held,
        in_background(resuming(held, partial(until_aborted, latch))) as result,
    ):
        latch.await_arrivals(3)
        with in_background(partial(gb.reserve, client, n_workers=1, priority=1)) as urgent:
            eventually(lambda: held.preempted)
            remove(client, held.workers[0])
            with pytest.raises(gb.ReservationLost, match="worker"):
                result()
            urgent().release()


def test_a_lost_partition_of_an_evaluation_set_is_fetched_again(client, monkeypatch):
    async def lose_once(self, worker, key):
        monkeypatch.undo()
        raise worker_job.PartitionLost("Its worker has died.")

    monkeypatch.setattr(worker_job._SourceFetcher, "_from_cluster", lose_once)
    evals = {"test": client.persist(dd.from_pandas(FRAME, 1))}
    model = gb.train(client, FRAME, n_workers=1, label="y", num_boost_round=1, evals=evals)
    assert model.report.restarts == 1


def test_data_that_is_pinned_to_a_dead_worker_is_an_error_and_no_endless_wait(client):
    doomed, kept, _ = client.cluster.scheduler.workers
    lazy = dd.from_pandas(FRAME, 2).map_partitions(pd.DataFrame.copy)
    pinned = client.persist(lazy, workers=[doomed])
    eventually(lambda: all(future.done() for future in client.futures_of(pinned)))
    remove(client, doomed)
    with (
        in_background(partial(gb.train, client, pinned, workers=[kept], label="y")) as result,
        pytest.raises(gb.DataError, match=f"cannot be recomputed.*{doomed}"),
    ):
        result()


def test_a_reserved_worker_that_could_not_be_retired_goes_on_working(client):
    with gb.reserve(client, n_workers=3) as held:
        unique = client.scatter(1, workers=held.workers[:1])
        assert not client.retire_workers(held.workers[:1])
        assert client.submit(abs, unique, workers=held.workers[:1]).result(timeout=10) == 1


def test_a_worker_is_not_blamed_for_the_schedulers_own_stall(client):
    async def stall_while_probing(member):
        probing = asyncio.create_task(plugin_of(client)._liveness._probe(member))
        await asyncio.sleep(0)
        time.sleep(1.1)
        await probing

    suspect, neighbour, _ = plugin_of(client)._controller.registry.members.values()
    with_nanny = replace(suspect, worker=replace(suspect.worker, nanny=neighbour.worker.address))
    with dask.config.set({"gpuboost.worker-timeout": 1}):
        gb.status(client)
        client.sync(stall_while_probing, with_nanny)
    assert suspect.restart_reason is None
