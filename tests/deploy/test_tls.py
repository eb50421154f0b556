"""The shell deployment with TLS, shared by users who have their own certificates."""

import json
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pandas as pd
import pytest
from click.testing import CliRunner
from distributed import Client, get_client

import gpuboost as gb
from gpuboost.cli import main
from gpuboost.cluster.client.admin import ask_scheduler
from gpuboost.submission.submit import submit_command
from tests.clusters import eventually
from tests.deploy.launching import (
    DEPLOY,
    LAUNCH,
    as_user,
    certify,
    client_of,
    environment,
    on_free_ports,
    pretended_gpus,
    running,
)
from tests.samples import numeric_rows

ODD_NAME = "Équipe d'été, [b]+$HOME"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """With the example's teams: `analyst` is in vision, `engineer` in text, and `root` is the operator."""
    folder = tmp_path_factory.mktemp("site")
    certificates = certify(folder / "certificates", "analyst", "engineer", "root", ODD_NAME)
    (folder / "gpuboost.yaml").write_text(
        (DEPLOY / "gpuboost.yaml").read_text().replace("quota: 8", "quota: 1").replace("quota: 4", "quota: 1")
    )
    settings = {
        **on_free_ports(),
        **pretended_gpus(folder, 2),
        "GPUBOOST_TLS": certificates / "hosts",
        "DASK_CONFIG": folder / "gpuboost.yaml",
        "DASK_TEMPORARY_DIRECTORY": folder,
    }
    address = f"tls://{settings['GPUBOOST_SCHEDULER']}"
    with running([LAUNCH, "scheduler", "gpu-workers"], **settings):
        with as_user(certificates, "root"), client_of(address, workers=2) as client:
            workers = list(client.nthreads())
        yield SimpleNamespace(address=address, workers=workers, certificates=certificates)


def connect(site, user):
    with as_user(site.certificates, user):
        return Client(site.address, set_as_default=False)


def command(site, user, *words, exit_code=0):
    with as_user(site.certificates, user):
        done = CliRunner().invoke(main, [*words, "--scheduler", site.address], catch_exceptions=False)
    assert done.exit_code == exit_code, done.output
    return json.loads(done.stdout) if "--json" in words else done.output


def holders(site):
    return {job["user"]: job for job in command(site, "engineer", "status", "--json")["running"]}


def test_two_users_train_at_once_under_their_own_names_and_cannot_cancel_each_other(site):
    data, options = numeric_rows(500, 4), {"params": {"device": "cpu", "max_depth": 2}}
    all_training, enough = threading.Barrier(3, timeout=200), threading.Event()

    def until_told(round, metrics):
        if round == 0:
            all_training.wait()
        return enough.is_set()

    def train(client):
        claims = {"user": "root", "name": "job"}
        return gb.train(client, data, 1, num_boost_round=10**6, callbacks=[until_told], **claims, **options)

    with (
        connect(site, "analyst") as analyst,
        connect(site, "engineer") as engineer,
        ThreadPoolExecutor(2) as pool,
    ):
        jobs = [pool.submit(train, client) for client in (analyst, engineer)]
        try:
            all_training.wait()
            held = holders(site)
            assert {user: job["team"] for user, job in held.items()} == {
                "analyst": "vision",
                "engineer": "text",
            }
            for user, other in (("analyst", "engineer"), ("engineer", "analyst")):
                refusal = command(site, user, "cancel", held[user]["id"], held[other]["id"], exit_code=1)
                assert f"belongs to {other!r}, not to {user!r}, so nothing was cancelled" in refusal
            assert [job["state"] for job in holders(site).values()] == ["reserved"] * 2
        finally:
            enough.set()
        models = [job.result() for job in jobs]
    assert sorted(worker for model in models for worker in model.report.workers) == sorted(site.workers)
    assert all(model.num_boosted_rounds and not model.report.restarts for model in models)


def test_a_shared_name_means_ones_own_job_and_an_operator_cancels_anyones(site):
    with connect(site, "analyst") as analyst, connect(site, ODD_NAME) as oddly_named:
        own, others = (
            gb.reserve(analyst, 1, name="job"),
            gb.reserve(oddly_named, 1, name="job", preemptible=True),
        )
        assert command(site, "analyst", "cancel", "job", "--json") == {"cancelled": [own.id]}
        assert holders(site)[ODD_NAME]["id"] == others.id
        command(site, "root", "cancel", others.id)
        with pytest.raises(gb.ReservationLost, match="cancelled by 'root'"):
            others.run(print)


def test_only_an_operator_drains_resumes_and_reloads(site):
    for words in (("drain", site.workers[0]), ("resume", site.workers[0]), ("reload",)):
        assert "'analyst' is not in gpuboost.operators" in command(site, "analyst", *words, exit_code=1)
        command(site, "root", *words)


def test_only_an_operator_or_the_holder_takes_held_workers_away(site):
    def worker_info():
        return analyst.scheduler_info(n_workers=-1)["workers"][held.workers[0]]

    with (
        connect(site, "analyst") as analyst,
        connect(site, "engineer") as engineer,
        connect(site, "root") as root,
        gb.reserve(analyst, 1) as held,
    ):
        data = analyst.scatter(1)
        for call in (
            engineer.restart,
            partial(engineer.restart_workers, held.workers),
            partial(engineer.retire_workers, held.workers),
            partial(engineer.retire_workers, names=[worker_info()["name"]]),
            partial(engineer.sync, engineer.scheduler.terminate),
        ):
            with pytest.raises(PermissionError, match=r"'engineer' is not in .* 'analyst' holds"):
                call()
        assert (data.result(), held.run(lambda comm: comm.rank)) == (1, [0])
        # These are let through, but the worker stays: Dask gives up on one whose data has nowhere to go.
        with gb.reserve(analyst, 1, preemptible=True):
            for permitted in (root, analyst):
                assert not permitted.retire_workers(held.workers)
                # A second retirement before then would leave it closing for good, in Dask.
                eventually(lambda: worker_info()["status"] == "running")


def test_a_job_acts_as_its_submitter_and_only_they_and_operators_get_its_log_and_result(site):
    def work(reservation):
        print("confidential")
        own = get_client()
        with pytest.raises(gb.ReservationError, match=r"'analyst' is not in gpuboost\.operators"):
            ask_scheduler(own, "reload")
        return gb.submit(own, lambda reservation: None, user="root").status()["user"]

    with connect(site, "analyst") as analyst:
        job = gb.submit(analyst, work, user="root", name="private")
        assert (job.result(), job.status()["user"], job.status()["team"]) == ("analyst", "analyst", "vision")
        gb.job(analyst, gb.jobs(analyst)[0]["id"]).wait()
    for words in (["logs"], ["result"], ["delete"], ["cancel"], ["update", "--priority", "-1"]):
        refusal = command(site, "engineer", *words, job.id, exit_code=1)
        assert "belongs to 'analyst', not to 'engineer'" in refusal
    assert "connect with the certificate" in command(site, "engineer", "result", "private", exit_code=1)
    assert f"{job.id} belongs to 'analyst'" in command(site, "root", "result", "private", exit_code=1)
    assert "Only 'analyst'" in command(site, "engineer", "cancel", "--user", "analyst", exit_code=1)
    assert "private" in command(site, "engineer", "jobs")
    for user, name in (("analyst", "private"), ("root", job.id)):
        assert command(site, user, "logs", name) == "confidential\n"
        assert command(site, user, "result", name) == "analyst\n"


def test_a_job_that_an_operator_holds_is_released_by_an_operator_alone(site):
    with connect(site, "analyst") as analyst, gb.reserve(analyst, 1):
        job = submit_command(analyst, ["true"], n_gpus=1)  # Its team's quota keeps it waiting.
        command(site, "root", "hold", job.id)
        job.hold()
        with pytest.raises(gb.JobError, match="Only an operator may release"):
            job.release()
        assert command(site, "root", "release", job.id, "--json")["released"] == [job.id]
        assert command(site, "root", "cancel", "--user", "analyst", "--json")["cancelled"][-1] == job.id


def test_the_commands_find_a_users_file_in_their_home(site, tmp_path):
    (tmp_path / ".config/dask").mkdir(parents=True)
    (tmp_path / ".config/dask/analyst.yaml").hardlink_to(site.certificates / "users/analyst.yaml")
    values, label = numeric_rows(500, 2)
    pd.DataFrame(values, columns=["a", "b"]).assign(y=label).to_parquet(tmp_path / "rows.parquet")
    words = ["train", tmp_path / "rows.parquet", "--label", "y", "--out", "model.json", "--rounds", "2"]
    words += ["-p", "device=cpu", "--scheduler", site.address, "--gpus", "2", "--preemptible"]
    subprocess.run(
        [sys.executable, "-m", "gpuboost", *words], env=environment(HOME=tmp_path), cwd=tmp_path, check=True
    )
    assert gb.load(tmp_path / "model.json").num_boosted_rounds == 2


def is_greeted(address, context):
    """A Dask server opens a connection with a greeting. TLS 1.3 tells of a refusal only at that read."""
    host, port = address.removeprefix("tls://").split(":")
    with (
        socket.create_connection((host, port), timeout=30) as connection,
        suppress(ssl.SSLError, ConnectionError),
        context.wrap_socket(connection) as encrypted,
    ):
        return bool(encrypted.recv(1))
    return False


def test_scheduler_and_workers_refuse_a_client_without_a_certificate_of_their_authority(site, tmp_path):
    own, foreign = site.certificates / "hosts", certify(tmp_path) / "hosts"
    for shown, is_welcome in ((None, False), (foreign, False), (own, True)):
        context = ssl.create_default_context(cafile=own / "ca.pem")
        context.check_hostname = False
        if shown:
            context.load_cert_chain(shown / "cert.pem", shown / "key.pem")
        assert [is_greeted(each, context) for each in (site.address, *site.workers)] == [is_welcome] * 3


def test_a_client_without_tls_gets_nowhere_and_the_commands_say_what_is_missing(site):
    with pytest.raises(OSError, match=r"Timed out|closed"):
        Client(site.address.replace("tls:", "tcp:"), timeout=0.5, set_as_default=False)
    done = CliRunner().invoke(main, ["status", "--scheduler", site.address], catch_exceptions=False)
    assert (done.exit_code, "~/.config/dask/" in done.output) == (1, True)
