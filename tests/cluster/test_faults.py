"""Tests that damage their cluster, or need one of another kind."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import AsyncMock

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster

from gpuboost import ReservationError, ReservationLost, ReservationTimeout, reserve, status
from gpuboost.cluster import partitions_from_values, run_job
from scheduler_plugins import protocol
from scheduler_plugins.reservations import handler
from tests.cluster.helpers import assert_cancelled, force, places
from tests.clusters import IN_PROCESS, eventually, start_cluster


@pytest.fixture(scope="module")
def cluster():
    """Encrypted, and without the preload."""
    with start_cluster(2, preload=False, tls=True, env={"DASK_GPUBOOST__STOP_GRACE": "5s"}) as cluster:
        yield cluster


def test_first_use_registers_the_plugin_and_ranks_speak_tls(client, other):
    def plugins(dask_scheduler):
        return list(dask_scheduler.plugins)

    def talk(comm):
        peers = [peer.peer_address for peer in comm._transport._peers.values()]
        return peers, comm.allreduce(np.ones(100_000)).sum()

    with ThreadPoolExecutor(2) as pool:
        assert [len(seen["gpus"]) for seen in pool.map(status, [client, other])] == [2, 2]
    assert protocol.PLUGIN_NAME in client.run_on_scheduler(plugins)
    with reserve(client, 2) as held:
        for (peer,), total in held.run(talk):
            assert peer.startswith("tls://127.0.0.1:")
            assert total == 200_000


def test_a_killed_worker_fails_the_run_by_name(cluster, client, latch):
    def wait_for_the_doomed(comm):
        latch.hold() if comm.rank == 2 else comm.barrier()

    survivors = list(cluster.labelled)
    (doomed,) = cluster.add_workers(["GPU=1"])
    with reserve(client, workers=[*survivors, doomed]) as held, ThreadPoolExecutor(1) as pool:
        run = pool.submit(held.run, wait_for_the_doomed)
        latch.await_arrivals(1)
        cluster.kill_worker(doomed)
        for attempt in (lambda: run.result(timeout=30), lambda: held.run(print)):
            with pytest.raises(ReservationLost, match=f"worker {doomed} "):
                attempt()
        with reserve(client, 2, timeout=20) as again:
            assert again.run(lambda comm: comm.allgather(comm.rank)) == [[0, 1]] * 2


@pytest.mark.slow
def test_a_rank_that_will_not_stop_costs_its_worker_a_restart(cluster, client, latch):
    cluster.add_workers(["stubborn=1"], nanny=True)
    held = reserve(client, n_workers=1, worker_labels=["stubborn"])
    (pid,) = held.run(lambda comm: os.getpid())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(held.run, latch.hold)
        latch.await_arrivals(1)
        held.release()
    with reserve(client, n_workers=1, worker_labels=["stubborn"], timeout=60) as again:
        assert again.run(lambda comm: os.getpid()) != [pid]


def test_a_dead_workers_task_does_not_run_again(cluster, client, latch):
    (doomed,) = cluster.add_workers(["GPU=1"])
    with reserve(client, workers=[doomed, cluster.labelled[0]]):
        task = client.submit(latch.hold, workers=[doomed], allow_other_workers=True)
        latch.await_arrivals(1)
        cluster.kill_worker(doomed)
        assert_cancelled(task, f"worker {doomed} ")
    assert places(client, workers=cluster.labelled) == set(cluster.labelled)
    assert latch.arrivals() == 1


@pytest.mark.slow
def test_a_task_costs_its_worker_a_restart_only_once_it_is_cancelled(cluster, client, latch):
    cluster.add_workers(["slow=1"], nanny=True)
    slow = {"n_workers": 1, "worker_labels": ["slow"]}
    with reserve(client, **slow) as held:
        pid = client.submit(os.getpid, pure=False).result()
        task = client.submit(latch.hold)
        latch.await_arrivals(1)
    with pytest.raises(ReservationTimeout, match="stopping"):
        reserve(client, **slow, timeout=5)  # Longer than the grace.
    assert client.run(os.getpid, workers=held.workers) == {held.workers[0]: pid}
    force(client, held)
    assert_cancelled(task)
    with reserve(client, **slow, wait_for_workers=True, timeout=60):
        assert client.submit(os.getpid, pure=False).result() != pid


def test_a_worker_that_cannot_run_the_agent_is_left_out_with_the_reason(cluster, client):
    cluster.add_workers(["closed=1"], env={"DASK_DISTRIBUTED__WORKER__BLOCKED_HANDLERS": "['run']"})
    with pytest.raises(ReservationError, match=r"1 more cannot be reserved.*disallowed"):
        reserve(client, n_workers=1, worker_labels=["closed"])


@pytest.mark.filterwarnings("ignore:Reserved a CPU worker")
def test_an_adaptive_cluster_grows_for_a_request_and_keeps_the_reserved_workers():
    with LocalCluster(n_workers=0, **IN_PROCESS) as local, Client(local, set_as_default=False) as client:
        adaptive = local.adapt(minimum=0, maximum=2, interval="20ms", wait_count=1)
        eventually(lambda: adaptive.state == "running")
        with reserve(client, n_workers=2, timeout=60) as held:
            assert client.sync(client.scheduler.workers_to_close, n=2) in ([], ())
            values = partitions_from_values([np.ones(100_000), np.ones(3)])
            job = run_job(
                held, lambda rank: rank.comm.allgather([v.sum() for _, v in rank.inputs[0]]), [values]
            )
            assert job.results == [[[100_000], [3]]] * 2
        eventually(lambda: not local.scheduler.workers)


def test_dasks_timeouts_wait_while_workers_are_reserved_and_a_restart_ends_the_reservation():
    with (
        dask.config.set({"distributed.scheduler.no-workers-timeout": "1h"}),
        LocalCluster(n_workers=1, **IN_PROCESS) as local,
        Client(local, set_as_default=False) as client,
    ):
        with reserve(client, n_workers=1) as held:
            assert [client.sync(client.scheduler.check_idle) for _ in range(3)] == [None] * 3
            assert local.scheduler.no_workers_timeout is None
            client.restart(wait_for_workers=False)
            with pytest.raises(ReservationLost, match="restarted"):
                held.run(print)
        assert local.scheduler.no_workers_timeout == 3600
        eventually(lambda: client.sync(client.scheduler.check_idle))


def test_ranks_in_the_callers_process_get_arguments_of_their_own():
    def increment(comm, array):
        array += 1
        comm.barrier()
        return array.max()

    zeros = np.zeros(100_000)
    with (
        LocalCluster(n_workers=2, **IN_PROCESS) as local,
        Client(local, set_as_default=False) as client,
        reserve(client, n_workers=2) as held,
    ):
        assert held.run(increment, zeros) == [1, 1]
    assert not zeros.any()


def test_an_owner_recomputes_what_the_last_open_worker_took_with_it():
    with LocalCluster(n_workers=2, **IN_PROCESS) as local, Client(local, set_as_default=False) as client:
        kept, doomed = local.scheduler.workers
        result = client.submit(abs, -1, workers=[doomed], allow_other_workers=True)
        result.result()
        with reserve(client, workers=[kept]):
            client.sync(local.scheduler.remove_worker, doomed, stimulus_id="test")
            eventually(lambda: client.who_has(result)[result.key])


def test_a_failure_on_the_scheduler_reaches_the_caller(monkeypatch):
    with LocalCluster(n_workers=1, **IN_PROCESS) as local, Client(local, set_as_default=False) as client:
        status(client)
        with monkeypatch.context() as patch:
            patch.setattr(handler._ReserveExchange, "_bytes_held", lambda *args: 1 / 0)
            with pytest.raises(ReservationError, match="plugin failed with ZeroDivisionError"):
                reserve(client, n_workers=1)
        reserve(client, n_workers=1).release()
        monkeypatch.setattr(client.scheduler, protocol.OPERATE, AsyncMock(side_effect=OSError))
        with pytest.raises(ReservationError, match="connection to the scheduler closed"):
            status(client)
