"""Submitted commands: their environment, their output, their files, and the end of their processes."""

import os
import re
import sys
from pathlib import Path

import psutil
import pytest

import gpuboost as gb
from gpuboost.submission.submit import submit_command
from tests.clusters import eventually
from tests.submission.helpers import await_log, is_gone, shell

RENDEZVOUS = """
import os, socket, time
rank, address = int(os.environ["RANK"]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if rank == 0:
    print("got", socket.create_server(address).accept()[0].recv(9).decode(), end="")
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    peer.send(f"{rank} of {os.environ['WORLD_SIZE']}".encode())
    print("local", os.environ["LOCAL_RANK"], os.environ["GPUBOOST_JOB_ID"])
"""
# A daemon that has left its session and its parent, beside a main process that ignores SIGTERM.
STUBBORN = """
trap '' TERM
(setsid sleep 300 & echo "pid $!")
echo "pid $$"
while :; do sleep 1; done
"""


def pids_in(log):
    return [int(pid) for pid in re.findall(r"pid (\d+)", log)]


def test_a_command_runs_once_for_each_gpu_with_torchruns_variables(client):
    job = submit_command(client, ["python", "-c", RENDEZVOUS], n_gpus=2)
    assert job.result() is None
    assert sorted(job.logs().splitlines()) == ["[rank 0] got 1 of 2", f"[rank 1] local 0 {job.id}"]


def test_a_process_sees_only_its_workers_own_gpu(cluster, client):
    def show(devices):
        os.environ["CUDA_VISIBLE_DEVICES"] = devices

    for worker, devices in zip(cluster.labelled, ["5,6", "6,5"], strict=True):  # As dask-cuda sets it.
        client.run(show, devices, workers=[worker])
    try:
        job = shell(client, 'echo "$CUDA_VISIBLE_DEVICES"', n_gpus=2)
        job.result()
    finally:
        client.run(show, "")
    assert sorted(line.split()[-1] for line in job.logs().splitlines()) == ["5", "6"]


def test_one_failing_process_stops_the_others_and_names_itself(client):
    job = shell(client, '[ "$RANK" = 1 ] && exit 7; sleep 300', n_gpus=2)
    with pytest.raises(gb.JobError, match="its process 1 exited with status 7"):
        job.result(timeout=60)
    assert job.status()["exit_code"] == 7


def test_a_program_that_does_not_exist_is_named(client):
    job = submit_command(client, ["no-such-program"])
    assert job.wait()["exit_code"] == 127
    assert "cannot run 'no-such-program'" in job.logs()


def test_a_command_that_cannot_work_is_refused_or_fails_without_blaming_its_worker(client):
    refused = {"`env TOKEN=...`": ["TOKEN=secret", "true"], "empty": [""], "NUL": ["echo", "\0"]}
    for cause, command in (refused | {"UTF-8": ["echo", os.fsdecode(b"\xff")]}).items():
        with pytest.raises(gb.JobError, match=cause):
            submit_command(client, command)
    job = submit_command(client, ["echo", "x" * (4 << 20)])
    assert "could not start it" in job.wait()["reason"]
    assert "too long" in job.logs()


def test_a_download_waits_for_what_a_cancelled_job_saves_and_keeps_links_inside_its_folder(client):
    Path("project").mkdir()
    saving = "sleep 1; touch saved; ln -s saved latest; ln -s /etc outward; exit"
    job = shell(client, f"trap '{saving}' TERM; echo started; sleep 300 & wait", working_dir="project")
    await_log(job, "started")
    job.cancel()
    with pytest.warns(UserWarning, match="'outward' is not copied"):
        assert [path.name for path in job.download("out")] == ["latest", "saved"]
    assert Path("out/latest").readlink() == Path("saved")
    Path("project/lib").symlink_to("../out")
    with pytest.raises(gb.DataError, match="the link lib leads out of it"):
        shell(client, "true", working_dir="project")


def test_cancelling_ends_the_whole_process_tree_and_restarts_no_worker(client, settings):
    settings(stop_grace=2)
    workers, job = client.run(os.getpid), shell(client, STUBBORN)
    pids = eventually(lambda: len(found := pids_in(job.logs())) == 2 and found)
    assert job.cancel()
    with gb.reserve(client, 2):
        assert all(map(is_gone, pids))
    assert (client.run(os.getpid), job.status()["state"], job.cancel()) == (workers, "cancelled", False)
    with pytest.raises(gb.JobError, match="cancelled by"):
        job.result()


def test_what_a_finished_command_leaves_running_is_ended(client):
    job = shell(client, 'setsid sleep 300 & echo "pid $!"')
    job.result(timeout=60)
    assert [is_gone(pid) for pid in pids_in(job.logs())] == [True]


def test_a_killed_supervisor_takes_its_job_along(client):
    job = shell(client, 'echo "pid $$"; sleep 300')
    (pid,) = pids_in(await_log(job, "pid"))
    psutil.Process(pid).parent().kill()
    with pytest.raises(gb.ReservationLost, match="supervisor was killed"):
        job.result(timeout=60)
    eventually(lambda: is_gone(pid))


def test_a_folder_is_sent_without_its_clutter_and_only_new_files_come_back(client):
    for name in ("data/é.txt", "unchanged", ".git/HEAD", "env/pyvenv.cfg"):
        (path := Path("project", name)).parent.mkdir(exist_ok=True, parents=True)
        path.write_text("sent ")
    Path("project/run").write_text(
        '#!/bin/sh\nls -A\necho "$RANK" >> data/é.txt\ntouch "shard-$RANK"\nexit 0\n'
    )
    Path("project/run").chmod(0o755)
    job = submit_command(client, ["./run"], working_dir="project", n_gpus=2)
    job.result()
    assert {line.split()[-1] for line in job.logs().splitlines()} == {"data", "run", "unchanged"}
    assert list(map(str, job.download("out"))) == ["out/data/é.txt", "out/shard-0", "out/shard-1"]
    assert (Path("out/data/é.txt").read_text(), Path("project/data/é.txt").read_text()) == (
        "sent 0\n",
        "sent ",
    )
    with pytest.raises(gb.DataError, match="left alone"):
        job.download("project")


def test_a_folder_too_large_is_refused_and_files_too_large_stay_on_the_worker(client):
    Path("project").mkdir()
    job = shell(client, "truncate -s 2G weights", working_dir="project")
    assert job.download("out") == []
    assert Path(re.search(r"They stay in (\S+) on", job.logs())[1], "weights").exists()
    with open("project/data", "wb") as sparse:
        sparse.truncate(2 << 30)
    with pytest.raises(gb.DataError, match=r"more than 1\.00 GiB"):
        shell(client, "true", working_dir="project")


def test_long_output_arrives_whole_whatever_its_bytes(client):
    program = "import sys; sys.stdout.buffer.write('€'.encode() * 900_000 + b'\\xff')"
    job = submit_command(client, [sys.executable, "-c", program])
    job.result()
    assert job.logs() == "€" * 900_000 + "\N{REPLACEMENT CHARACTER}"


@pytest.mark.parametrize("requeue", [False, True])
def test_a_preempted_command_runs_again_only_if_asked_and_then_finds_its_files(client, requeue):
    script = "rm saved && exit 0; trap 'touch saved; exit 0' TERM; echo started; sleep 300 & wait"
    Path("project").mkdir()
    job = shell(
        client, script, workers=["worker-1"], preemptible=True, working_dir="project", requeue=requeue
    )
    await_log(job, "started")
    gb.reserve(client, 2, priority=1).release()
    status = job.wait(60)
    assert (status["state"], status["restarts"]) == (("done", 1) if requeue else ("failed", 0))
    assert requeue or "--requeue" in status["reason"]
    assert job.download("out") == ([] if requeue else [Path("out/saved")])
