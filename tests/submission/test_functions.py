"""Submitted functions: what goes in, where it runs, and what comes back."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster, get_client

import gpuboost as gb
from scheduler_plugins.jobs.protocol import MAX_FILE_BYTES
from tests.clusters import IN_PROCESS, own_address, pid_of
from tests.submission.helpers import ROWS, TRAINING, await_log, undisturbed

FRAME = pd.DataFrame(ROWS[0], columns=list("abcd")).assign(y=ROWS[1])


def test_another_client_fetches_the_model_of_a_relative_path_by_name(cluster, client):
    FRAME.to_parquet("rows.parquet")
    with cluster.client() as laptop:
        id = gb.submit(laptop, gb.train, "rows.parquet", 2, label="y", name="nightly", **TRAINING).id
    job = gb.job(client, "nightly")
    model, status = job.result(), job.status()
    assert model.fingerprint == gb.train(None, FRAME, label="y", **TRAINING).fingerprint
    assert sorted(model.report.workers) == sorted(cluster.labelled)
    assert (status["id"], status["state"], status["what"], status["n_gpus"]) == (id, "done", "train", 2)
    assert status in gb.jobs(client)
    assert "Trained 30 of 30 rounds" in job.logs()


def test_a_function_has_its_own_process_its_reservation_and_its_users_name(cluster, client):
    def work(reservation, frame, *, factor):
        print("to stdout, é")
        print("to stderr", file=sys.stderr)
        own = get_client()
        with gb.reserve(own, 1, timeout=30):
            users = [each["user"] for each in gb.status(own)["running"]]
        return {
            "pid": os.getpid(),
            "users": users,
            "tasks": set(own.gather(own.map(own_address, range(8)))) == set(reservation.workers),
            "ranks": reservation.run(lambda comm: comm.rank),
            "sum": factor * frame.shuffle("a")["a"].sum().compute(),
            "large": np.arange(400_000),
            "forest": gb.train_forest(
                reservation, frame, label="a", params={"device": "cpu", "n_estimators": 2}
            ),
            "folds": gb.cv(reservation, frame, label="a", params={"device": "cpu"}, num_boost_round=2),
        }

    lazy = dd.from_pandas(pd.DataFrame({"a": range(100), "b": range(100)}), npartitions=3)
    job = gb.submit(client, work, lazy, factor=2, n_gpus=1, user="analyst")
    got = job.result()
    assert got["pid"] not in [os.getpid(), cluster.processes[0].pid, *client.run(os.getpid).values()]
    assert (got["users"], got["tasks"], got["ranks"], got["sum"]) == (["analyst"] * 2, True, [0], 9900)
    assert (got["forest"].report.rows_per_worker, len(got["folds"])) == ([100], 2)
    assert np.array_equal(got["large"], np.arange(400_000))
    assert job.logs().startswith("to stdout, é\nto stderr\n")


def test_an_error_comes_back_with_its_traceback_but_stays_out_of_the_status(client):
    def the_failing_function(reservation):
        raise KeyError("confidential")

    job = gb.submit(client, the_failing_function)
    with pytest.raises(KeyError, match="confidential") as raised:
        job.result()
    assert traceback.extract_tb(raised.tb)[-1].name == "the_failing_function"
    assert job.status()["state"] == "failed"
    assert "KeyError: 'confidential'" in job.logs()
    assert "confidential" not in str([gb.jobs(client), gb.status(client)])


def test_a_function_that_exits_crashes_or_returns_a_future_fails_with_the_cause(client):
    functions = {
        r"raised SystemExit\(3\)": lambda reservation: sys.exit(3),
        "left no result": lambda reservation: os._exit(0),
        "signal 9": lambda reservation: os.kill(os.getpid(), 9),
        "result cannot be stored with a Future": lambda reservation: get_client().submit(abs, 1),
    }
    for cause, job in {cause: gb.submit(client, function) for cause, function in functions.items()}.items():
        with pytest.raises(gb.GPUBoostError, match=cause):
            job.result()
        assert job.status()["restarts"] == 0


def test_a_working_directory_brings_modules_even_to_ranks_and_keeps_what_is_written(client, monkeypatch):
    Path("project").mkdir()
    Path("project/late.py").write_text("def size_of(comm):\n    return comm.size\n")
    Path("project/own_module.py").write_text(
        "class Result(list):\n    pass\n"
        "def rank_of(comm):\n    return comm.rank\n"
        "def work(reservation):\n    open('note.txt', 'w').write('kept')\n    import late\n"
        "    return Result(reservation.run(rank_of) + reservation.run(late.size_of))\n"
    )
    monkeypatch.syspath_prepend("project")
    from own_module import Result, work

    sent, forgotten = gb.submit(client, work, working_dir="project"), gb.submit(client, work)
    assert (sent.result(), type(sent.result())) == ([0, 1], Result)
    assert [(path.name, path.read_text()) for path in sent.download("out")] == [("note.txt", "kept")]
    with pytest.raises(ModuleNotFoundError, match="working_dir="):
        forgotten.result()
    monkeypatch.setitem(sys.modules, "own_module", None)
    with pytest.raises(gb.JobError, match=r"result is kept.*own_module"):
        sent.result()


def test_an_estimator_fits_on_the_jobs_reservation_and_many_fits_leave_no_files_open(client):
    def fit_often(reservation, estimator):
        def open_files():
            return sum(reservation.run(lambda comm: psutil.Process().num_fds()))

        counts = [estimator.fit(*ROWS) and open_files() for _ in range(25)]
        return estimator, counts[-1] - counts[0]

    estimator = gb.BoostingRegressor(client=client, n_estimators=2, device="cpu")
    fitted, opened = gb.submit(client, fit_often, estimator, n_gpus=2).result()
    assert len(fitted.model_.report.workers) == 2
    assert opened < 15


@pytest.mark.slow
def test_a_function_is_over_when_it_returns_whatever_it_leaves_running(client):
    def work(reservation):
        forking = multiprocessing.get_context("fork")
        has_started = forking.Event()
        child = forking.Process(target=lambda: has_started.set() or time.sleep(300))
        child.start()
        has_started.wait()  # Python drops a signal that comes just after the fork.
        child.terminate()
        child.join()
        threading.Thread(target=time.sleep, args=[300]).start()
        return child.exitcode

    assert gb.submit(client, work).result(timeout=90) == -signal.SIGTERM


def test_a_job_that_reaches_its_time_limit_gives_its_finished_rounds(client):
    callbacks = [lambda round, metrics: print("round", round) if round == 2 else None]
    job = gb.submit(client, gb.train, ROWS, **TRAINING | {"num_boost_round": 10**6}, callbacks=callbacks)
    await_log(job, "round 2")
    job.update(time_limit=0.1)
    with pytest.raises(gb.ReservationLost, match="time limit") as raised:
        job.result()
    rounds = raised.value.model.num_boosted_rounds
    assert raised.value.model.fingerprint == undisturbed(num_boost_round=rounds)


def test_the_finished_rounds_outlast_a_sigterm_that_comes_after_training_has_ended(client):
    def work(reservation, rows=ROWS, options=TRAINING | {"num_boost_round": 10**6}):
        try:
            gb.train(reservation, rows, **options, callbacks=[lambda round, _: print("round", round)])
        finally:
            signal.raise_signal(signal.SIGTERM)

    job = gb.submit(client, work)
    await_log(job, "round")
    job.update(time_limit=0.1)
    with pytest.raises(gb.ReservationLost, match="time limit") as raised:
        job.result()
    assert raised.value.model.num_boosted_rounds > 0


def test_what_cannot_work_later_is_refused_now(client):
    def anything(reservation, *args):
        pass

    before = len(gb.jobs(client))
    lazy = dd.from_pandas(FRAME, npartitions=2)
    cases = [
        (gb.DataError, "without `persist`", gb.train, [client.persist(lazy)], {"label": "y"}),
        (gb.DataError, "Future", anything, [{"nested": [client.scatter(1)]}], {}),
        (gb.DataError, "get_client", lambda reservation: client, [], {}),
        (gb.DataError, "inside the function", anything, [threading.Lock()], {}),
        (gb.DataError, "1.00 GiB", anything, [np.empty(MAX_FILE_BYTES, np.uint8)], {}),
        (gb.DataError, "max_depth", gb.train, [ROWS], {"params": {"max_dept": 3}}),
        (gb.DataError, "working directory", anything, [], {"working_dir": "nowhere"}),
        (gb.ReservationError, "cannot see .*absent.parquet", gb.train, ["absent.parquet"], {"label": "y"}),
        (gb.ReservationError, "3 GPUs", anything, [], {"n_gpus": 3}),
        (gb.ReservationError, "No submitted job is called 'never'", anything, [], {"after": "never"}),
        (TypeError, "num_boost_round", gb.train, [ROWS], {"num_boost_rounds": 3}),
        (TypeError, "go to the queue", lambda reservation, name: name, [], {"name": "taken"}),
        (TypeError, "must be a function", "train", [], {}),
        (TypeError, "async def", asyncio.sleep, [], {}),
    ]
    for error, cause, fn, args, kwargs in cases:
        with pytest.raises(error, match=cause):
            gb.submit(client, fn, *args, **kwargs)
    assert len(gb.jobs(client)) == before
    with pytest.raises(gb.JobError, match="limit must be an integer"):
        gb.jobs(client, limit=-1)


def test_the_scheduler_unpickles_nothing_of_a_job(cluster, client):
    class Witness:
        def __reduce__(self):
            return eval, ("open(str(__import__('os').getpid()) + '.pid', 'w').close()",)

    gb.submit(client, lambda reservation, value: None, Witness()).result()
    (witness,) = Path().glob("*.pid")
    others = [cluster.processes[0].pid, *(pid_of(client, worker) for worker in cluster.labelled)]
    assert int(witness.stem) not in others


def test_an_asynchronous_client_awaits_everything(cluster, client):
    async def main():
        async with Client(cluster.address, asynchronous=True, set_as_default=False) as own:
            job = await gb.submit(own, lambda reservation: 7, name="awaited")
            found = await gb.job(own, "awaited")
            return await found.result(), (await job.status())["state"]

    assert asyncio.run(main()) == (7, "done")


def test_a_cluster_inside_this_process_is_refused():
    with (
        LocalCluster(n_workers=1, **IN_PROCESS) as local,
        Client(local, set_as_default=False) as client,
        pytest.raises(gb.JobError, match="processes=True"),
    ):
        gb.submit(client, print)
