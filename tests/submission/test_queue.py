"""Jobs in the queue: dependencies, holds, changes, deletion, and the commands for them."""

import asyncio
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner
from distributed.comm.tcp import TCP

import gpuboost as gb
from gpuboost.cli import main
from scheduler_plugins.jobs.protocol import HEAD_BYTES
from tests.clusters import eventually
from tests.submission.helpers import ROWS, held_by, shell


@pytest.fixture
def run(cluster, client):
    def run(*words, exit_code=0):
        done = CliRunner().invoke(
            main, [words[0], "--scheduler", cluster.address, *words[1:]], catch_exceptions=False
        )
        assert done.exit_code == exit_code, done.output
        return done.output

    return run


def appends(client, word, **keywords):
    return shell(client, '[ "$RANK" = 1 ] || echo "$1" >> order', word, n_gpus=2, **keywords)


def order():
    return Path("order").read_text().split()


def test_a_job_waits_for_those_that_it_runs_after(client, latch):
    first = held_by(client, latch, name="first")
    second = shell(client, "true", after="first")
    assert (second.status()["state"], second.status()["after"]) == ("queued", [first.id])
    assert "it waits for job" in second.status()["reason"]
    latch.open()
    assert second.wait()["started"] >= first.status()["ended"]
    assert shell(client, "true", after=[first, second.id]).wait()["state"] == "done"


def test_a_failure_passes_down_the_chain_and_each_dependant_names_its_cause(client):
    with gb.reserve(client, 2):
        first = shell(client, "false", name="extract")
        second = shell(client, "touch ran", after=first)
        third = shell(client, "touch ran", after=second)
        withdrawn = shell(client, "true")
        orphan = shell(client, "touch ran", after=withdrawn)
        withdrawn.cancel()
    late = shell(client, "touch ran", after=first)
    causes = {second: f"{first.id} \\('extract'\\), which failed", third: second.id, late: first.id}
    for job, cause in {**causes, orphan: "which was cancelled"}.items():
        with pytest.raises(gb.JobError, match=cause):
            job.result(timeout=30)
    assert not Path("ran").exists()


def test_holds_and_priorities_decide_the_order(client, run):
    with gb.reserve(client, 2):
        held, plain, limited, urgent = (
            appends(client, word) for word in ("held", "plain", "limited", "urgent")
        )
        assert held.id in run("hold", held.id)
        run("update", urgent.id, "--priority", "5")
        plain.update(time_limit="1h")
        assert [job.status()["state"] for job in (held, plain)] == ["held", "queued"]
        assert (urgent.status()["priority"], plain.status()["time_limit"]) == (5, 3600)
    limited.result()
    assert order() == ["urgent", "plain", "limited"]
    with pytest.raises(TimeoutError, match="still held"):
        held.result(timeout=0)
    run("release", held.id)
    held.result()
    assert [each["event"].split()[2] for each in held.status()["history"][:3]] == [
        "submitted",
        "held",
        "released",
    ]


def test_a_running_job_cannot_be_held_or_deleted_and_a_finished_one_can_be_deleted(client, latch, run):
    job = held_by(client, latch)
    latch.await_arrivals(1)
    assert "is running" in run("hold", job.id, exit_code=1)
    assert "Cancel it first" in run("delete", job.id, exit_code=1)
    assert "still running" in run("wait", job.id, "--timeout", "0s", exit_code=124)
    latch.open()
    assert "is done" in run("wait", job.id)
    job.delete()
    with pytest.raises(gb.JobError, match="No submitted job"):
        job.status()


def test_a_long_queue_does_not_hide_the_job_that_ended_last(client):
    (finished := shell(client, "true")).result()
    with gb.reserve(client, 2):
        waiting = [shell(client, "true").id for _ in range(5)]
        assert [job["id"] for job in gb.jobs(client, limit=4)] == [*waiting[:3], finished.id]


def test_a_job_that_times_out_in_the_queue_says_so(client):
    with gb.reserve(client, 2), pytest.raises(gb.ReservationTimeout):
        shell(client, "true", timeout=0.1).result()


def test_cancel_takes_all_of_one_user_whatever_their_state(client, latch, run):
    running = held_by(client, latch, user="intern")
    with gb.reserve(client, 1, user="intern") as reservation:
        waiting, held, others = (
            held_by(client, latch, user=user) for user in ("intern", "intern", "analyst")
        )
        held.hold()
        cancelled = json.loads(run("cancel", "--user", "intern", "--json"))["cancelled"]
        assert set(cancelled) == {running.id, reservation.id, waiting.id, held.id}
    latch.open()
    assert [job.wait()["state"] for job in (running, waiting, held, others)] == ["cancelled"] * 3 + ["done"]


def test_a_name_that_only_another_user_has_is_refused_with_an_id_that_works(client, run, monkeypatch):
    theirs = shell(client, "echo hello", name="theirs", user="analyst")
    refusal = f"job {theirs.id} belongs to 'analyst'. If you submitted one under that user name"
    with pytest.raises(gb.JobError, match=f"{refusal}.*give its id"):
        gb.job(client, "theirs")
    for command in ("logs", "wait", "result", "delete"):
        assert refusal in run(command, "theirs", exit_code=1)
    with pytest.raises(gb.ReservationError, match=refusal):
        shell(client, "true", after="theirs")
    assert (gb.job(client, theirs.id).result(), run("logs", theirs.id)) == (None, "hello\n")
    monkeypatch.setenv("LOGNAME", "analyst")
    assert run("logs", "theirs") == "hello\n"  # Each command has a new client.


def test_a_name_means_the_newest_of_ones_own_and_never_a_guess_among_others(client):
    jobs = [shell(client, "true", name="shared", user=user) for user in ("analyst", "intern")]
    with pytest.raises(
        gb.JobError, match=f"{jobs[0].id} belongs to 'analyst', {jobs[1].id} belongs to 'intern'"
    ):
        gb.job(client, "shared")
    jobs += [shell(client, "true", name="shared") for _ in range(2)]
    assert gb.job(client, "shared").id == jobs[-1].id
    assert [each["id"] for each in gb.jobs(client, user="analyst") if each["name"] == "shared"] == [
        jobs[0].id
    ]


def test_limits_refuse_new_jobs_and_retention_deletes_old_ones(client, settings):
    finished = shell(client, "true")
    finished.result()
    with gb.reserve(client, 2):
        settings(user_limits={"queued": 1})
        (held := shell(client, "true")).hold()
        with pytest.raises(gb.ReservationError, match="may have 1 waiting request"):
            shell(client, "true")
        settings(job_storage="1kB", job_retention=1)
        with pytest.raises(gb.ReservationError, match="job-storage"):
            shell(client, "true")
        eventually(lambda: [job["id"] for job in gb.jobs(client)] == [held.id])
    held.release()
    assert held.wait()["state"] == "done"


def test_submissions_that_arrive_together_stay_within_the_limit(client, settings):
    with gb.reserve(client, 2), ThreadPoolExecutor(8) as pool:
        settings(user_limits={"queued": 2})
        attempts = [pool.submit(gb.submit, client, print, bytes(3 << 20)) for _ in range(8)]
        assert sum(attempt.exception() is None for attempt in attempts) == 2


def test_a_job_that_new_settings_forbid_waits_for_others_or_for_its_timeout(client, settings):
    with gb.reserve(client, 2):
        patient, hasty = (shell(client, "true", user="intern", timeout=timeout) for timeout in (None, 3))
        settings(teams={"default": {"members": ["analyst"]}})
        eventually(lambda: "waits for a change of the scheduler's settings" in str(patient.status()))
    with pytest.raises(gb.ReservationTimeout):
        hasty.result()
    assert patient.status()["state"] == "queued"
    settings()
    assert patient.wait()["state"] == "done"


def test_a_job_is_refused_if_one_that_it_runs_after_is_deleted_as_it_arrives(client, monkeypatch):
    async def delete_and_read(comm):
        message = await read(comm)
        if isinstance(message, dict) and message.get("offset") == HEAD_BYTES:
            await asyncio.to_thread(failed.delete)
        return message

    (failed := shell(client, "false")).wait()
    read = TCP.read
    monkeypatch.setattr(TCP, "read", lambda comm, deserializers=None: delete_and_read(comm))
    with pytest.raises(gb.ReservationError, match="has just been deleted"):
        gb.submit(client, print, bytes(2 * HEAD_BYTES), after=failed)


def test_detached_training_gives_the_model_of_attached_training(run):
    pd.DataFrame(ROWS[0], columns=list("abcd")).assign(y=ROWS[1]).to_csv("rows.csv", index=False)
    words = ["train", "rows.csv", "--label", "y", "--rounds", "3", "--eval", "rows.csv", "-p", "device=cpu"]
    assert "gpuboost result" in run(*words, "--detach", "--out", "lost.json", exit_code=2)
    id = run(*words, "--detach", "--name", "detached").strip()
    assert "3 rounds on 600 rows" in run("result", "detached", "--out", "detached.json")
    run("result", id, "--out", "model.pickle")
    run(*words, "--out", "attached.json")
    models = [
        gb.load("detached.json"),
        pickle.loads(Path("model.pickle").read_bytes()),
        gb.load("attached.json"),
    ]
    assert len({model.fingerprint for model in models}) == 1


def test_a_command_is_submitted_followed_and_listed_with_its_text_kept_as_text(run):
    Path("project").mkdir()
    script = r"printf '\033[2Jone\rtwo\tthree\n'; sleep 1; echo last; touch written; exit 3"
    id = run("submit", "--working-dir", "project", "--name", "[red]x", "--", "sh", "-c", script).strip()
    assert run("logs", "-f", id) == "\\x1b[2Jone\ntwo\tthree\nlast\n"
    assert "exited with status 3" in run("result", id, "--out", "files", exit_code=1)
    assert Path("files/written").exists()
    assert any(id in line and "[red]x" in line and "failed" in line for line in run("jobs").splitlines())
