"""Jobs through the loss of a worker or of the scheduler."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.config
import numpy as np
import psutil
import pytest

import gpuboost as gb
from gpuboost.cluster.client.reservation import grant_of
from gpuboost.submission.submit import submit_command
from tests.cluster.helpers import frozen
from tests.clusters import eventually, pid_of, start_cluster
from tests.submission.helpers import (
    ROWS,
    TRAINING,
    await_log,
    durable_cluster,
    has_stored_checkpoint,
    held_by,
    is_gone,
    shell,
    undisturbed,
)

ROUNDS = 300
# It fails if another run still has the lock. The first run holds it for good.
EXCLUSIVE = """
import fcntl, os, time
fcntl.flock(lock := open("lock", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
print(f"pid {os.getpid()}")  # In one write, so that the log never has half of it.
time.sleep(0 if int(os.environ["TORCHELASTIC_RESTART_COUNT"]) else 300)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with durable_cluster(tmp_path_factory.mktemp("state"), 2, lease=4, worker_timeout=1) as cluster:
        yield cluster


@pytest.fixture
def client(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cluster.start_workers()
    with cluster.client() as client:
        yield client


def slowed_training(reservation, marker, data=ROWS):
    """Train, but slowly from round 10 on until the marker exists."""

    def pace(round, metrics):
        if round == 10 and not marker.exists():
            print("halfway")
        # Once it must stop, a long batch of rounds would use up the time for saving its checkpoint.
        if round >= 10 and not marker.exists() and grant_of(reservation).is_held:
            time.sleep(0.2)

    return gb.train(reservation, data, **TRAINING | {"num_boost_round": ROUNDS}, callbacks=[pace])


def kill_worker_process(cluster, pid):
    (process,) = (each for each in cluster.processes if each.pid == pid)
    process.kill()
    process.wait()


def submit_slowly(client, function, tmp_path, **keywords):
    with dask.config.set({"gpuboost.checkpoint-interval": "0.1s"}):
        job = gb.submit(client, function, tmp_path / "hurry", **keywords)
    eventually(lambda: has_stored_checkpoint(client, job), seconds=90)
    return job


def test_after_a_kill_of_the_scheduler_every_job_is_where_it_was(cluster, client, tmp_path):
    done = shell(client, "echo kept", name="done")
    done.result()
    with gb.reserve(client, workers=["worker-2"]):
        training = submit_slowly(client, slowed_training, tmp_path)
    command = shell(client, 'echo "pid $$"; sleep 300')
    pid = int(await_log(command, "pid").split()[-1])
    appends = '[ "$RANK" = 1 ] || echo "$1" >> order'
    queued = [shell(client, appends, number, n_gpus=2) for number in range(4)]
    small = shell(client, appends, "small")
    dependant = shell(client, appends, "dependant", after=small, n_gpus=2)
    queued[1].hold()
    queued[3].update(priority=1)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(training.result)  # This client rides the restart out.
        cluster.processes[0].kill()
        eventually(lambda: is_gone(pid))
        (tmp_path / "hurry").touch()
        cluster.stop_scheduler()
        cluster.start_scheduler()
        cluster.start_workers(["worker-1"])
        assert waiting.result(120).fingerprint == undisturbed(num_boost_round=ROUNDS)
    cluster.start_workers()
    with cluster.client() as tomorrow:
        gb.job(tomorrow, dependant.id).result()
        assert gb.job(tomorrow, "done").logs() == "kept\n"
    assert Path("order").read_text().split() == ["3", "0", "2", "small", "dependant"]
    assert training.logs().count("Resuming after round") == 1
    assert (training.status()["restarts"], queued[1].status()["state"]) == (1, "held")
    with pytest.raises(gb.ReservationLost, match=r"scheduler was restarted.*--requeue"):
        command.result()
    assert command.logs().count("pid") == 1


@pytest.mark.slow
def test_an_orderly_shutdown_saves_the_checkpoint_and_other_data_starts_afresh(cluster, client, tmp_path):
    def on_changing_data(reservation, marker):
        labels = ROWS[1] + np.float32(marker.exists())
        return slowed_training(reservation, marker, (ROWS[0], labels))

    job = gb.submit(client, on_changing_data, tmp_path / "hurry")
    await_log(job, "halfway")
    cluster.processes[0].send_signal(signal.SIGTERM)
    assert cluster.processes[0].wait() == 0, cluster.log()
    (tmp_path / "hurry").touch()
    cluster.restart_scheduler()
    expected = gb.train(None, (ROWS[0], ROWS[1] + np.float32(1)), **TRAINING | {"num_boost_round": ROUNDS})
    assert job.result().fingerprint == expected.fingerprint
    assert "Resuming after round" in job.logs()
    assert "starts afresh" in job.logs()


def test_training_resumes_on_what_is_left_when_the_worker_of_its_process_dies(cluster, client, tmp_path):
    job = submit_slowly(client, slowed_training, tmp_path, n_gpus=(1, 2))
    (running,) = gb.status(client)["running"]
    cluster.kill_worker(running["workers"][0])
    eventually(lambda: job.status()["restarts"])
    (tmp_path / "hurry").touch()
    model = job.result()
    assert (model.fingerprint, model.report.workers) == (
        undisturbed(num_boost_round=ROUNDS),
        cluster.labelled,
    )
    assert "Resuming after round" in job.logs()


@pytest.mark.slow
def test_a_job_whose_worker_freezes_starts_again_only_once_its_first_run_is_gone(cluster, client):
    job = submit_command(client, ["python", "-c", EXCLUSIVE], requeue=True)
    await_log(job, "pid")
    ((worker,),) = (each["workers"] for each in gb.status(client)["running"])
    with frozen(pid := pid_of(client, worker)):
        status = job.wait(90)
    kill_worker_process(cluster, pid)
    assert (status["state"], status["restarts"]) == ("done", 1), job.logs()


def test_what_survives_a_kill_of_the_worker_and_the_supervisor_is_ended_before_the_next_run(cluster, client):
    job = shell(client, 'python -c "$1"; exit $?', EXCLUSIVE, requeue=True)
    orphan = psutil.Process(int(await_log(job, "pid").split()[-1]))
    _, supervisor, worker = orphan.parents()[:3]
    supervisor.suspend()
    kill_worker_process(cluster, worker.pid)
    supervisor.kill()
    assert (job.wait(90)["state"], is_gone(orphan.pid)) == ("done", True), job.logs()


def test_jobs_outlast_a_restart_with_wrong_settings_and_the_retirement_of_all_workers(cluster, client, latch):
    running = shell(client, '[ "$TORCHELASTIC_RESTART_COUNT" = 1 ] || sleep 300', n_gpus=2, requeue=True)
    queued = shell(client, "true", n_gpus=2)
    eventually(lambda: running.status()["state"] == "running")
    cluster.stop_scheduler()
    cluster.start_scheduler({"DASK_GPUBOOST__USER_LIMITS": "{'gpus': 1}"})
    cluster.start_workers()
    for job in (running, queued):
        eventually(lambda job=job: "change of the scheduler's settings" in str(job.status()))
    cluster.restart_scheduler()
    assert [job.wait(90)["state"] for job in (running, queued)] == ["done", "done"]

    (held := shell(client, "true", after=(first := held_by(client, latch)))).hold()
    latch.open()
    first.wait()
    client.retire_workers(cluster.labelled, close_workers=True)
    for process in cluster.processes[-2:]:
        process.wait()
    held.release()
    assert len(gb.status(client)["pending"]) == 1
    cluster.start_workers()
    assert held.wait(90)["state"] == "done"


def test_a_submission_whose_answer_is_lost_with_the_scheduler_is_stored_once(cluster, client):
    def die_once_a_job_is_stored(dask_scheduler):
        dask_scheduler.plugins["gpuboost"]._jobs._register = lambda record: os.kill(os.getpid(), 9)

    client.run_on_scheduler(die_once_a_job_is_stored)
    with ThreadPoolExecutor() as pool:
        submitting = pool.submit(shell, client, "echo once", name="resent")
        cluster.processes[0].wait()
        cluster.restart_scheduler()
        job = submitting.result(60)
    assert (job.result(), job.logs()) == (None, "once\n")
    assert [each["id"] for each in gb.jobs(client) if each["name"] == "resent"] == [job.id]


def test_without_a_state_path_submit_warns_and_the_job_runs():
    with start_cluster(0, 1, preload=False) as cluster, cluster.client() as client:
        with pytest.warns(UserWarning, match="end with it"):
            job = shell(client, "echo ran")
        assert (job.result(), job.logs(), job.status()["n_workers"]) == (None, "ran\n", 1)
