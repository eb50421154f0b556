"""What becomes of a client's tasks when its reservation ends."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import fire_and_forget, worker_client
from distributed.client import FutureCancelledError

from gpuboost import ReservationLost, ReservationTimeout, reserve, status
from gpuboost.cluster.client.grant import GrantedWorkers
from tests.cluster.helpers import assert_cancelled, force, is_known, places, where
from tests.clusters import eventually


def assert_stopping(client, address):
    with pytest.raises(ReservationTimeout, match="a job that is stopping holds"):
        reserve(client, workers=[address], timeout=0.2)


def assert_freed(client, address):
    reserve(client, workers=[address], timeout=20).release()


def has_only_cancelled(key, dask_worker):
    """Whether the worker knows that this running task is cancelled, and has none to start after it."""
    return dask_worker.state.tasks[key].state == "cancelled" and not dask_worker.state.ready


def hold_seceded(latch):
    with worker_client():
        latch.hold()


def test_a_lost_reservations_tasks_are_cancelled_and_its_worker_waits_for_their_threads(client, other, latch):
    held = reserve(client, 2)
    busy, idle = held.workers
    finished = client.submit(where, workers=[idle], pure=False)
    finished.result()
    running = client.submit(latch.hold, workers=[busy])
    latch.await_arrivals(1)
    queued = client.submit(latch.hold, 1, workers=[busy], allow_other_workers=True)
    fire_and_forget(client.submit(latch.hold, 2, workers=[busy], allow_other_workers=True))
    dependent = client.submit(latch.hold, running)
    eventually(lambda: is_known(client, dependent.key))
    force(client, held)
    for future in (running, queued, dependent):
        assert_cancelled(future, f"Reservation {held.id} has ended: it was preempted")
    assert finished.result() == idle
    assert_freed(other, idle)
    assert_stopping(other, busy)
    eventually(lambda: client.run(has_only_cancelled, running.key, workers=[busy])[busy])
    latch.open()
    assert_freed(other, busy)
    assert latch.arrivals() == 1


def test_cancelled_work_can_be_submitted_again(client, latch):
    held = reserve(client, 1)
    first = client.submit(latch.hold, key="same")
    latch.await_arrivals(1)
    force(client, held)
    assert_cancelled(first)
    latch.open()
    with reserve(client, 1):
        assert client.submit(latch.hold, key="same").result(timeout=30) is None


def test_what_others_need_survives_the_loss(client, other, latch):
    with reserve(client, 1) as kept:
        with reserve(client, 1) as lost:
            shared = client.submit(latch.hold, key="shared")
            latch.await_arrivals(1)
            needed = client.submit(latch.hold, key="needed")
            with ThreadPoolExecutor(1) as outside:  # Its task belongs to both reservations.
                own = outside.submit(client.submit, where, needed).result()
            theirs = other.submit(latch.hold, key="shared")
            eventually(lambda: is_known(client, own.key) and len(wanting(client, "shared")) == 2)
            force(client, lost)
        assert_cancelled(shared)
        latch.await_arrivals(3)  # Both have started elsewhere.
        latch.open()
        assert own.result(timeout=30) in kept.workers
        assert theirs.result(timeout=30) is None


def wanting(client, key):
    return client.run_on_scheduler(
        lambda dask_scheduler: [each.client_key for each in dask_scheduler.tasks[key].who_wants]
    )


def test_work_from_before_the_grant_is_not_cancelled(cluster, client, latch):
    earlier = client.submit(where, client.submit(latch.hold, workers=cluster.plain))
    latch.await_arrivals(1)
    eventually(lambda: is_known(client, earlier.key))
    held = reserve(client, 1)
    doomed = client.submit(where, earlier)
    eventually(lambda: is_known(client, doomed.key))
    force(client, held)
    assert_cancelled(doomed)
    latch.open()
    assert earlier.result(timeout=30)


def test_anothers_earlier_task_does_not_keep_the_worker(cluster, client, other, latch):
    target = cluster.labelled[:1]
    earlier = other.submit(latch.hold, workers=target)
    latch.await_arrivals(1)
    earlier.cancel()
    held = reserve(client, workers=target)
    queued = client.submit(where, pure=False)
    eventually(lambda: queued.key in client.processing()[target[0]])
    force(client, held)
    assert_freed(other, target[0])


def test_after_a_release_tasks_lose_nothing_and_a_running_one_keeps_its_worker(client, other, latch):
    with reserve(client, 1) as held:
        running = client.submit(latch.hold)
        latch.await_arrivals(1)
        queued = client.map(where, range(5), pure=False)
        eventually(lambda: is_known(client, queued[-1].key))
    assert set(client.gather(queued)).isdisjoint(held.workers)
    assert [each["state"] for each in status(client)["running"]] == ["stopping"]
    assert_stopping(other, held.workers[0])
    latch.open()
    assert running.result() is None
    assert_freed(other, held.workers[0])
    assert latch.arrivals() == 1


def test_a_seceded_task_is_waited_for_only_after_a_loss(client, other, latch):
    with reserve(client, 1) as released:
        spared = client.submit(hold_seceded, latch, pure=False)
        latch.await_arrivals(1)
    assert_freed(other, released.workers[0])
    lost = reserve(client, workers=released.workers)
    doomed = client.submit(hold_seceded, latch, pure=False)
    latch.await_arrivals(2)
    force(client, lost)
    assert_cancelled(doomed)
    assert_stopping(other, lost.workers[0])
    latch.open()
    assert spared.result() is None


def test_a_cancelled_task_cannot_submit_more(client, latch, tmp_path):
    def submit_late():
        with worker_client() as inner:
            latch.hold()
            try:
                outcome = inner.submit(where, pure=False).result()
            except FutureCancelledError as error:
                outcome = str(error)
            (tmp_path / "outcome").write_text(outcome)

    held = reserve(client, 1)
    parent = client.submit(submit_late)
    latch.await_arrivals(1)
    force(client, held)
    assert_cancelled(parent)
    latch.open()
    assert_freed(client, held.workers[0])
    assert "it was preempted" in (tmp_path / "outcome").read_text()


def test_the_block_of_a_lost_reservation_submits_nothing(client, latch, monkeypatch):
    with reserve(client, 1) as held:
        force(client, held)
        for attempt in (lambda: held.run(print), lambda: client.submit(where), lambda: client.scatter(1)):
            with pytest.raises(ReservationLost, match="it was preempted"):
                attempt()
        # As if the scheduler's message were still on its way.
        monkeypatch.setattr(GrantedWorkers, "raise_if_over", lambda grant: None)
        assert_cancelled(client.submit(latch.arrive))
        with pytest.raises(RuntimeError, match="it was preempted"):
            client.scatter(1)
    assert places(client)
    assert latch.arrivals() == 0


def test_a_reservation_that_ran_nothing_asks_its_workers_nothing(client):
    def sent(dask_scheduler):
        streams = dask_scheduler.stream_comms.values()
        return sum(stream.message_count for stream in streams), dask_scheduler.rpc.active

    before = client.run_on_scheduler(sent)
    reserve(client, 4).release()
    assert status(client)["running"] == []
    assert client.run_on_scheduler(sent) == before
