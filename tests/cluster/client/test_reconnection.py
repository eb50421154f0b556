"""Restarts of the workers, and clients that lose their connections.

The cluster is in this process, so that a test can reach into the scheduler.
"""

import time
from functools import partial

import dask
import pytest
from distributed import Client, LocalCluster

import gpuboost as gb
from gpuboost.cluster import RetryStats, partitions_of, run_job, run_with_retries
from gpuboost.cluster.client import session
from gpuboost.cluster.client.admin import ask_scheduler
from gpuboost.cluster.client.connection import keep_reconnecting, wait_for_reconnection
from gpuboost.cluster.client.grant import GrantedWorkers
from gpuboost.cluster.client.lease import ClientLease
from gpuboost.cluster.client.request import build_request
from gpuboost.cluster.client.reservation import ReservationOptions, acquire_reservation, lease_of
from scheduler_plugins.dask_internals import reconnection
from scheduler_plugins.multiplexing import Multiplexer
from scheduler_plugins.reservations import handler, tickets
from tests.cluster.helpers import (
    in_background,
    pending_names,
    plugin_of,
    remove,
    resuming,
    shuffled,
    until_aborted,
)
from tests.clusters import IN_PROCESS, eventually


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(tickets, "MIN_WAIT_SECONDS", 0)
    with (
        dask.config.set({"gpuboost.max-restarts": 0}),
        LocalCluster(n_workers=2, memory_limit=0, protocol="tcp", host="127.0.0.1", **IN_PROCESS) as local,
        Client(local, set_as_default=False) as client,
    ):
        gb.status(client)
        yield client


@pytest.fixture
def laptop(client):
    with Client(client.cluster.scheduler_address, set_as_default=False) as laptop:
        yield laptop


def drop_connection(client, laptop):
    """Break the client's stream, and wait until the scheduler has noticed."""
    scheduler = client.cluster.scheduler
    before = scheduler.clients[laptop.id]
    client.loop.add_callback(scheduler.client_comms[laptop.id].comm.abort)
    eventually(lambda: scheduler.clients.get(laptop.id) is not before)


def lose_messages_to(laptop):
    """Drop what the scheduler says about the client's reservations, until the connection closes."""

    def deliver_only_errors(stream, msg):
        if isinstance(msg, Exception):
            type(stream).deliver(stream, msg)

    for stream in session.session_of(laptop)._multiplexer.streams.values():
        stream.deliver = partial(deliver_only_errors, stream)


def test_a_restart_of_the_cluster_keeps_the_queue_and_grants_no_worker_that_is_to_go(client, laptop, latch):
    old = set(client.cluster.scheduler.workers)
    with (
        gb.reserve(laptop, n_workers=1) as held,
        in_background(resuming(held, partial(until_aborted, latch))) as job,
        in_background(partial(gb.reserve, laptop, n_workers=2, name="waiting")) as waiting,
    ):
        latch.await_arrivals(1)
        eventually(lambda: pending_names(client) == ["waiting"])
        client.restart(wait_for_workers=False)
        eventually(lambda: pending_names(client) == [None, "waiting"])
        client.cluster.scale(4)
        assert old.isdisjoint(job())
        assert held.id.endswith(".1")
        held.release()
        assert old.isdisjoint(waiting().workers)


def test_a_restart_of_one_worker_is_no_fault_of_its_job(client, latch):
    stats = RetryStats()  # A search gives up on a fit after a few faults.
    with (
        gb.reserve(client, n_workers=1) as held,
        in_background(partial(resuming(held, partial(until_aborted, latch)), stats)) as job,
    ):
        latch.await_arrivals(1)
        restarted = held.workers
        client.sync(
            client.scheduler.restart_workers, workers=restarted, wait_for_workers=False, stimulus_id="a"
        )
        assert job() != restarted
    assert (stats.restarts, stats.faults) == (1, 0)


@pytest.mark.parametrize("job_is_late", [False, True])
def test_a_job_and_a_request_outlast_their_connection(client, laptop, latch, monkeypatch, job_is_late):
    def listed(table):
        return [row["id"] for row in gb.status(client)[table]]

    def renew_after_the_request(*args):
        eventually(lambda: f"{ids[1]}.1" in listed("pending") + listed("running"))
        usual(*args)

    usual = ClientLease.renew
    if job_is_late:
        monkeypatch.setattr(ClientLease, "renew", renew_after_the_request)
    with (
        gb.reserve(laptop, n_workers=2) as held,
        in_background(resuming(held, partial(until_aborted, latch))) as job,
        in_background(partial(gb.reserve, laptop, n_workers=1, name="waiting")) as waiting,
    ):
        latch.await_arrivals(2)
        eventually(lambda: pending_names(client))
        ids = [held.id, gb.status(client)["pending"][0]["id"]]
        drop_connection(client, laptop)
        assert len(job()) == 2
        eventually(lambda: listed("pending") == [f"{ids[1]}.1"])
        held.release()
        assert [held.id, waiting().id] == [f"{id}.1" for id in ids]


def test_a_job_that_ends_instead_of_resuming_gives_up_the_place_that_was_taken_for_it(client, laptop):
    with (
        gb.reserve(laptop, n_workers=2) as held,
        in_background(partial(gb.reserve, laptop, n_workers=1, name="waiting")) as waiting,
    ):
        with lease_of(held).surviving("fault"):
            eventually(lambda: pending_names(client))
            drop_connection(client, laptop)
            eventually(lambda: [row["id"] for row in gb.status(client)["running"]] == [f"{held.id}.1"])
        assert len(waiting().workers) == 1


def test_a_job_and_a_request_are_repeated_with_their_updates(client, laptop):
    def only_row(table, id):
        return eventually(lambda: [row for row in gb.status(client)[table] if row["id"] == id])[0]

    with (
        gb.reserve(laptop, n_workers=2, time_limit=100) as held,
        in_background(partial(gb.reserve, laptop, n_workers=1, time_limit=100)) as waiting,
    ):
        lease = lease_of(held)
        with lease.surviving("fault"):
            ids = [held.id, eventually(lambda: gb.status(client)["pending"])[0]["id"]]
            for id in ids:
                ask_scheduler(client, "update", job=id, priority=3)
                ask_scheduler(client, "update", job=id, time_limit=5000)
            leases = session.session_of(laptop)._leases
            eventually(lambda: all(each._fields["request"]["time_limit"] == 5000 for each in leases))
            drop_connection(client, laptop)
            eventually(lambda: lease.grant.interruption)
            lease.renew(lease.grant, None)
        rows = [only_row("running", f"{ids[0]}.1")]
        held.release()
        rows.append(only_row("running", waiting().id))
    assert [(row["id"], row["priority"]) for row in rows] == [(f"{id}.1", 3) for id in ids]
    assert [row["deadline"] - time.time() for row in rows] == pytest.approx([5000, 5000], abs=100)


def test_a_client_reconnects_after_a_connection_that_was_reset_before_its_tls_began(
    client, laptop, monkeypatch
):
    async def probe(client):
        if errors:
            raise errors.pop()

    errors = [ValueError("IOStream is not idle; cannot convert to SSL")]
    monkeypatch.setattr(reconnection, "_probe", probe)
    gb.status(laptop)
    drop_connection(client, laptop)
    eventually(lambda: not errors and laptop.status == "running", seconds=10)
    assert gb.status(laptop)["pending"] == []


def test_a_job_outlasts_the_late_end_of_a_connection_that_its_client_has_replaced(client, laptop, latch):
    def work(stats):
        return run_job(held, partial(until_aborted, latch) if stats.restarts < 2 else bool, []).workers

    with (
        gb.reserve(laptop, n_workers=1) as held,
        in_background(partial(run_with_retries, held, work, lambda: 0, None)) as job,
    ):
        latch.await_arrivals(1)
        comm = laptop.scheduler_comm.comm
        with comm.stream.socket.dup():  # The scheduler's end stays open, as when a laptop changes networks.
            laptop.loop.add_callback(comm.stream.close)
            latch.await_arrivals(2)
        assert job() == held.workers


def test_data_that_a_restart_cancels_is_computed_again_however_late_the_job_hears_why(
    client, laptop, latch, monkeypatch
):
    def stage_slowly(frame):
        latch.hold()
        return frame

    def ended(grant):
        grant._stream.close()  # Only now that the job asks does it learn of its reservation's end.
        return usual(grant)

    usual = GrantedWorkers.ended
    monkeypatch.setattr(GrantedWorkers, "ended", ended)
    with (
        gb.reserve(laptop, n_workers=1) as held,
        in_background(resuming(held, inputs=[partitions_of(shuffled(stage_slowly))])) as job,
    ):
        lose_messages_to(laptop)
        latch.await_arrivals(1)
        with in_background(partial(client.restart, wait_for_workers=False)) as restarted:
            eventually(lambda: laptop.generation)
            latch.open()
            restarted()
        client.cluster.scale(4)
        assert job() == held.workers


@pytest.mark.parametrize("ending", ["cancelled", "time limit"])
def test_an_ending_that_the_client_did_not_hear_of_is_final(client, laptop, latch, ending):
    with (
        gb.reserve(laptop, n_workers=1) as held,
        in_background(resuming(held, partial(until_aborted, latch))) as job,
    ):
        lose_messages_to(laptop)
        latch.await_arrivals(1)
        if ending == "cancelled":
            ask_scheduler(client, "cancel", jobs=[held.id])
        else:  # Only now, so that it cannot run out before the job has started.
            ask_scheduler(client, "update", job=held.id, time_limit=1)
        eventually(lambda: not gb.status(client)["running"])
        drop_connection(client, laptop)
        with pytest.raises(gb.ReservationLost, match=f"could not go on.*{ending}"):
            job()


def test_a_job_whose_client_sleeps_does_not_keep_the_cluster_from_being_idle(client, laptop, monkeypatch):
    monkeypatch.setattr(session, "send_on_stream", lambda client, heartbeat: None)
    with gb.reserve(laptop, n_workers=1) as held, lease_of(held).surviving("fault"):
        with dask.config.set({"gpuboost.lease": 3}):
            eventually(lambda: client.sync(client.scheduler.check_idle))
        lease_of(held).renew(lease_of(held).grant, None)
        assert (held.id[-2:], client.sync(client.scheduler.check_idle)) == (".1", None)


def test_an_adopted_reservation_is_not_asked_for_again(client, laptop, latch, monkeypatch):
    def begin(self, opening):
        tokens.append(opening.pop("adopts"))  # Without it, the scheduler takes it for a new request.
        return usual(self, opening)

    tokens, usual = [], Multiplexer.begin
    monkeypatch.setattr(Multiplexer, "begin", begin)
    options = ReservationOptions(adopts="token", requeues_on_preemption=True)
    held = acquire_reservation(laptop, build_request(None, 1, {}), options)
    with in_background(resuming(held, partial(until_aborted, latch))) as job:
        latch.await_arrivals(1)
        with keep_reconnecting(laptop):
            drop_connection(client, laptop)
            wait_for_reconnection(laptop)
        with pytest.raises(gb.ReservationLost, match=r"connection to the scheduler closed\. Reserve again"):
            job()
    assert (tokens, gb.status(laptop)["pending"]) == (["token"], [])


def test_a_repeated_request_does_not_wait_for_ever_for_unknown_workers(client, laptop, monkeypatch):
    monkeypatch.setattr(handler, "REJOIN_SECONDS", 0.1)
    with gb.reserve(client, n_workers=1), in_background(partial(gb.reserve, laptop, n_workers=2)) as waiting:
        eventually(lambda: pending_names(client))
        client.retire_workers([worker.address for worker in client.cluster.scheduler.running])
        drop_connection(client, laptop)
        with pytest.raises(gb.ReservationError, match=r"not rejoined.*asked for 2"):
            waiting()


def test_a_job_that_asks_again_late_hears_the_first_reason_why_it_cannot_go_on(client, laptop):
    async def end(*reasons, interruption=None):
        for reason in reasons:
            controller.end(controller.attached_leases(), reason, interruption)

    controller = plugin_of(client)._controller
    with gb.reserve(laptop, n_workers=1) as held, lease_of(held).surviving("fault"):
        lease = lease_of(held)
        client.sync(end, "a worker left", interruption="fault")
        eventually(lambda: lease.grant.interruption)
        client.sync(end, "the cluster was shut down", "the scheduler is closing")
        with pytest.raises(gb.ReservationLost, match="could not go on: the cluster was shut down"):
            lease.renew(lease.grant, None)


def test_a_job_that_has_yet_to_ask_again_does_not_wait_for_a_scheduler_that_was_shut_down(client, laptop):
    with gb.reserve(laptop, n_workers=1) as held, lease_of(held).surviving("fault"):
        lease = lease_of(held)
        remove(client, held.workers[0])
        eventually(lambda: lease.grant.interruption)
        client.cluster.close()
        with (
            in_background(partial(lease.renew, lease.grant, None)) as renewal,
            pytest.raises(gb.ReservationLost, match="could not go on: the cluster was shut down"),
        ):
            renewal()


def test_a_reservation_says_why_it_ended_also_once_its_client_has_closed(client, laptop):
    held = gb.reserve(laptop, n_workers=1)
    ask_scheduler(client, "cancel", jobs=[held.id])
    eventually(lambda: not lease_of(held).grant.is_held)
    laptop.close()
    with pytest.raises(gb.ReservationLost, match="cancelled"):
        held.run(print)


@pytest.mark.parametrize("closer", ["cluster", "another client", "own client"])
def test_a_shutdown_ends_a_job_and_a_request_for_good(client, laptop, latch, monkeypatch, closer):
    held = gb.reserve(laptop, n_workers=2)
    with (
        in_background(resuming(held, partial(until_aborted, latch))) as job,
        in_background(partial(gb.reserve, laptop, n_workers=1)) as waiting,
    ):
        latch.await_arrivals(2)
        eventually(lambda: pending_names(client))
        another = Client(client.cluster.scheduler_address, set_as_default=False)
        {"cluster": client.cluster.close, "another client": another.shutdown, "own client": laptop.shutdown}[
            closer
        ]()
        another.close()
        for call in (job, waiting):
            with pytest.raises(gb.ReservationError, match="shut down"):
                call()
    # The cluster object would call its dead scheduler for 30 s when it closes.
    monkeypatch.setitem(dask.config.get("distributed.comm.timeouts"), "connect", "10ms")
