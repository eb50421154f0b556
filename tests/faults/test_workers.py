"""Workers that die, freeze, retire or are taken away under a job."""

import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask
import dask.dataframe as dd
import psutil
import pytest
from distributed import get_worker

import gpuboost as gb
from gpuboost.cluster.client import retry
from scheduler_plugins.reservations import lease, runs
from tests.cluster.helpers import frozen
from tests.clusters import configure, eventually, patched_on_scheduler, pid_of
from tests.faults.traps import await_gpus, set_trap
from tests.samples import mixed_frame, with_label
from tests.training.interruptions import everything_in

FRAME = with_label(mixed_frame(1500), "price")
OPTIONS = {
    "label": "price",
    "params": {"device": "cpu", "max_depth": 3},
    "num_boost_round": 12,
    "evals": {"test": with_label(mixed_frame(300, seed=1), "price")},
}


@pytest.fixture(scope="module")
def expected():
    return everything_in(gb.train(None, FRAME, **OPTIONS))


@pytest.fixture
def patient_scheduler(client):
    """After a fault it waits for a late client or rank, which it would otherwise give a second or two."""
    with (
        patched_on_scheduler(client, lease, "KEPT_SECONDS", 60),
        patched_on_scheduler(client, runs, "_ERROR_DELIVERY_SECONDS", 60),
    ):
        yield


def kill(client, worker):
    psutil.Process(pid_of(client, worker)).kill()


def disturbed(client, latch, victim, moment, harm, job):
    """Calls `job`, and does the harm when the victim's rank has come to that moment."""
    set_trap(client, victim, moment, latch.hold)
    with ThreadPoolExecutor(1) as pool:
        model = pool.submit(job)
        eventually(lambda: latch.arrivals() or model.done(), seconds=120)
        harm(client, victim)
        latch.open()
        return model.result(timeout=180)


@pytest.mark.parametrize(
    ("moment", "rank"), [("joining", 0), ("loading", 1), ("mid-tree", 0), ("after the last round", 1)]
)
@pytest.mark.usefixtures("patient_scheduler")
def test_a_killed_worker_is_replaced_and_the_model_is_the_same(client, latch, expected, moment, rank):
    workers = await_gpus(client, 3)
    job = partial(gb.train, client, dd.from_pandas(FRAME, 4), 2, **OPTIONS)
    model = disturbed(client, latch, workers[rank], moment, kill, job)
    assert (everything_in(model), model.report.restarts) == (expected, 1)
    assert workers[1 - rank] in model.report.workers
    assert len(set(model.report.workers) - {workers[rank]}) == 2


def test_a_forest_outlives_a_killed_worker_with_its_out_of_bag_score(client, latch):
    options = {
        "label": "price",
        "params": {"device": "cpu", "n_estimators": 70, "max_depth": 3, "oob_score": True},
    }
    expected, workers = gb.train_forest(None, FRAME, **options), await_gpus(client, 3)
    job = partial(gb.train_forest, client, dd.from_pandas(FRAME, 4), 2, **options)
    model = disturbed(client, latch, workers[1], "second batch of a forest", kill, job)
    assert (everything_in(model), model.report.restarts) == (everything_in(expected), 1)


def test_callbacks_hear_each_round_once_when_a_job_that_continues_a_model_restarts(client, latch, expected):
    first, heard = gb.train(None, FRAME, **OPTIONS | {"num_boost_round": 2}), []
    options = {
        "num_boost_round": 10,
        "init_model": first,
        "callbacks": [lambda number, _: heard.append(number)],
    }
    job = partial(gb.train, client, FRAME, 2, **OPTIONS | options)
    model = disturbed(client, latch, await_gpus(client, 3)[1], "mid-tree", kill, job)
    assert (everything_in(model), model.report.restarts, heard) == (expected, 1, list(range(2, 12)))


@pytest.mark.usefixtures("patient_scheduler")
def test_a_job_keeps_its_other_workers_until_a_named_one_is_back_and_remakes_its_data(
    client, other, latch, expected
):
    def kill_with_a_rival_waiting(client, victim):
        rivals.append(pool.submit(gb.reserve, other, 1, priority=9))
        eventually(lambda: gb.status(client)["pending"])
        kill(client, victim)

    workers, rivals = await_gpus(client, 3), []
    persisted = client.persist(dd.from_pandas(FRAME, 6).map_partitions(lambda part: part.copy()))
    job = partial(gb.train, client, persisted, workers=workers, **OPTIONS)
    with ThreadPoolExecutor(1) as pool:
        model = disturbed(client, latch, workers[2], "mid-tree", kill_with_a_rival_waiting, job)
        rivals[0].result(timeout=30).release()
    assert (everything_in(model), model.report.restarts) == (expected, 1)
    assert model.report.workers[:2] == workers[:2]


def test_a_reservation_goes_on_with_fewer_where_its_range_allows(client, latch, expected):
    with gb.reserve(client, (2, 3)) as held:
        first, before = held.id, held.workers
        job = partial(gb.train, held, held.persist(dd.from_pandas(FRAME, 6)), **OPTIONS)
        nanny = psutil.Process(pid_of(client, before[0])).parent()
        with frozen(nanny.pid):  # Or the worker may be back before the job asks again.
            model = disturbed(client, latch, before[0], "mid-tree", kill, job)
        assert (held.id, held.workers) == (f"{first}.1", before[1:])
        assert client.submit(lambda: get_worker().address).result() in before[1:]
    assert (everything_in(model), model.report.workers) == (expected, before[1:])


@pytest.mark.slow
def test_a_frozen_worker_is_restarted_but_one_that_holds_its_gil_is_waited_for(client, latch, expected):
    def freeze(client, victim):
        psutil.Process(pid_of(client, victim)).suspend()

    configure(client, worker_timeout=8)  # A nanny gets half of it to answer, on cores that others crowd.
    workers = await_gpus(client, 3)
    job = partial(gb.train, client, FRAME, 2, **OPTIONS)
    set_trap(client, workers[0], "loading", lambda: ctypes.PyDLL(None).sleep(12))
    model = disturbed(client, latch, workers[1], "mid-tree", freeze, job)
    assert (everything_in(model), model.report.restarts) == (expected, 1)
    assert set(workers) - set(await_gpus(client, 3)) == {workers[1]}


def test_a_retired_worker_is_replaced(cluster, client, latch, expected):
    (extra,) = cluster.add_workers(["GPU=1"])
    job = partial(gb.train, client, FRAME, (3, 4), **OPTIONS)
    model = disturbed(client, latch, extra, "mid-tree", lambda client, at: client.retire_workers([at]), job)
    assert (everything_in(model), model.report.restarts, len(model.report.workers)) == (expected, 1, 3)


def test_a_request_that_comes_while_a_worker_restarts_waits_for_it(client, other):
    worker = psutil.Process(pid_of(client, doomed := await_gpus(client, 3)[0]))
    nanny = worker.parent()
    with ThreadPoolExecutor(1) as pool:
        nanny.suspend()  # So that the restart lasts until the request has come.
        try:
            worker.kill()
            eventually(lambda: doomed not in client.nthreads())
            request = pool.submit(gb.reserve, other, 3)
            eventually(lambda: gb.status(client)["pending"] or request.done())
        finally:
            nanny.resume()
        with request.result(timeout=90) as held:
            assert held.run(lambda comm: comm.rank) == [0, 1, 2]


def test_a_request_does_not_wait_for_a_worker_that_was_retired(cluster, client):
    (extra,) = cluster.add_workers(["GPU=1"], nanny=True)
    await_gpus(client, 4)
    client.retire_workers([extra])
    await_gpus(client, 3)
    with pytest.raises(gb.ReservationError, match="Ask for less"):
        gb.reserve(client, 4, timeout=5)


def test_a_preempted_job_queues_again(client, other, latch, expected):
    def preempt(client, victim):
        with ThreadPoolExecutor(1) as pool:
            urgent = pool.submit(gb.reserve, other, 3, priority=1)
            eventually(lambda: len(gb.status(client)["pending"]) == 2)
            latch.open()
            with urgent.result(timeout=30):
                assert [request["name"] for request in gb.status(client)["pending"]] == ["patient"]

    configure(client, least_run_time=0, preemption_grace="1h")
    job = partial(gb.train, client, FRAME, 2, preemptible=True, name="patient", **OPTIONS)
    with dask.config.set({"gpuboost.max-restarts": 0}):
        model = disturbed(client, latch, await_gpus(client, 3)[0], "mid-tree", preempt, job)
    assert (everything_in(model), model.report.restarts) == (expected, 1)


def test_data_that_cannot_be_recomputed_is_named_and_the_error_has_the_model_so_far(client, latch):
    victim = await_gpus(client, 3)[0]
    frame = dd.from_delayed(client.scatter([FRAME], workers=[victim]), meta=FRAME[:0])
    with pytest.raises(gb.DataError, match="cannot be recomputed") as raised:
        disturbed(client, latch, victim, "mid-tree", kill, partial(gb.train, client, frame, 1, **OPTIONS))
    so_far = raised.value.model
    shorter = gb.train(None, FRAME, **OPTIONS | {"num_boost_round": so_far.num_boosted_rounds})
    assert 0 < so_far.num_boosted_rounds < 12
    assert so_far.fingerprint == shorter.fingerprint


@pytest.mark.parametrize("complaint", ["2 faults in a row", r"1 restarts \(gpuboost.max-restarts\)"])
def test_a_job_that_kills_its_workers_is_given_up(client, monkeypatch, complaint):
    fatal = dd.from_pandas(FRAME, 1).map_partitions(
        lambda part: os.kill(os.getpid(), signal.SIGKILL), meta=FRAME[:0]
    )
    if "in a row" in complaint:
        monkeypatch.setattr(retry, "MAX_FAULTS_WITHOUT_PROGRESS", 1)
    with dask.config.set({"gpuboost.max-restarts": 1}), pytest.raises(gb.ReservationLost, match=complaint):
        gb.train(client, fatal, 1, **OPTIONS)


def cause_sticky_error(*ignored):
    """Stands in for a GPU's illegal address."""
    from gpuboost.cluster.worker import rank

    rank.has_sticky_cuda_error = lambda: True
    raise RuntimeError("an illegal memory access")


@pytest.mark.usefixtures("patient_scheduler")
def test_a_worker_with_a_sticky_error_is_restarted_its_caller_sees_the_error_and_its_neighbour_resumes(
    client, other, latch, expected
):
    def fail_from_next_door(client, victim):
        with pytest.raises(RuntimeError, match="illegal memory access"), gb.reserve(other, 0.5) as half:
            half.run(cause_sticky_error)
        eventually(lambda: victim not in client.nthreads(), seconds=60)

    victim = await_gpus(client, 3)[0]
    job = partial(gb.train, client, FRAME, 0.5, **OPTIONS)
    model = disturbed(client, latch, victim, "mid-tree", fail_from_next_door, job)
    assert (everything_in(model), model.report.restarts) == (expected, 1)
    assert victim not in await_gpus(client, 3)
