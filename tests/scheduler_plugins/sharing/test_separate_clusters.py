"""What needs a scheduler or workers that were started in some special way."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import dask.config
import pytest
from cryptography import x509
from distributed import Client, LocalCluster

import gpuboost as gb
from gpuboost.cluster.client.admin import ask_scheduler
from scheduler_plugins.admin.accounting import StateStore
from scheduler_plugins.workers import autoscaling
from tests.clusters import IN_PROCESS, eventually, start_cluster
from tests.deploy.launching import LAUNCH, environment
from tests.samples import numeric_rows
from tests.scheduler_plugins import fake_nvml
from tests.scheduler_plugins.sharing.test_commands import command


def test_settings_are_reloaded_from_their_file_and_bad_ones_are_never_used(tmp_path):
    file = tmp_path / "gpuboost.yaml"
    file.write_text("gpuboost: {teams: {vision: {limt: 1}}}")
    with start_cluster(2, env={"DASK_CONFIG": str(file)}) as cluster, cluster.client() as client:
        with pytest.raises(gb.ReservationError, match=r"vision\.limt is not a setting\. Did you mean limit"):
            gb.reserve(client, 1)
        with pytest.warns(UserWarning, match="settings were not applied"):
            gb.status(client)

        file.write_text("gpuboost: {teams: {vision: {limit: 1}}}")
        assert command(cluster, "reload", "--json")["teams"] == ["vision"]
        assert "Nothing changed" in command(cluster, "reload")
        file.write_text("gpuboost: {teams: {vision: {limit: 2}}}")
        assert command(cluster, "reload", "--check").endswith("these:\n  teams.vision.limit: 1 -> 2\n")
        for bad, complaint in (
            ("gpuboost: {teams: [", "malformed"),
            ("gpuboost: {lease: soon}", "a duration"),
            ("", "lost its gpuboost section"),
        ):
            file.write_text(bad)
            assert complaint in command(cluster, "reload", exit_code=1)
        with pytest.raises(gb.ReservationError, match="limit of 1 GPU"):
            gb.reserve(client, 2, team="vision")
        with pytest.warns(UserWarning, match="settings were not applied"):
            gb.status(client)

        file.write_text("gpuboost: {}")
        assert "teams.vision.limit: 1 -> (not set)" in command(cluster, "reload")
        gb.reserve(client, 2, team="vision").release()


def test_without_valid_settings_nobody_is_an_operator(tmp_path):
    def refusal(command, **fields):
        with pytest.raises(gb.ReservationError) as raised:
            ask_scheduler(client, command, **fields)
        return str(raised.value)

    file = tmp_path / "gpuboost.yaml"
    file.write_text("gpuboost: {operators: [root], half-lief: 2h}")
    with start_cluster(0, tls=True, env={"DASK_CONFIG": str(file)}) as cluster, cluster.client() as client:
        for words in ("drain", "resume", "forget"):
            assert f"Nobody may {words}" in refusal(words, targets=["host"], reason=None)
        assert "Did you mean half-life" in refusal("reload")
        file.write_text("gpuboost: {operators: [root]}")
        assert "is not in gpuboost.operators" in refusal("reload")


def test_the_first_good_settings_open_no_gpu_that_their_state_file_has_drained(tmp_path, monkeypatch):
    store = StateStore(tmp_path / "state.sqlite")
    store.set_drains({"0": "new fan"})
    store.close()
    (file := tmp_path / "gpuboost.yaml").symlink_to("nowhere")
    monkeypatch.setattr(dask.config, "paths", [str(file)])
    monkeypatch.setitem(dask.config.config, "gpuboost", None)
    with (
        LocalCluster(n_workers=1, resources={"GPU": 1}, **IN_PROCESS) as local,
        Client(local, set_as_default=False) as client,
    ):
        assert "cannot be read" in ask_scheduler(client, "status")[1][0]
        task = client.submit(abs, -1)
        eventually(lambda: task.key in local.scheduler.tasks)
        file.write_text(f"gpuboost: {{state-path: {tmp_path}/state.sqlite}}")
        ask_scheduler(client, "reload")
        assert [gpu["state"] for gpu in gb.status(client)["gpus"]] == ["drained"]
        assert local.scheduler.tasks[task.key].state in ("queued", "no-worker")


def test_a_command_reports_bad_yaml_on_its_own_host_without_a_traceback(tmp_path):
    (tmp_path / "gpuboost.yaml").write_text("gpuboost: {teams: [")
    env = environment(DASK_CONFIG=tmp_path)
    for words in ([sys.executable, "-m", "gpuboost", "reload"], [LAUNCH, "scheduler"]):
        done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=60)
        assert (done.returncode > 0, "malformed" in done.stderr, "Traceback" in done.stderr) == (
            True,
            True,
            False,
        )


def test_the_certificate_names_the_user():
    with (
        start_cluster(1, tls=True) as cluster,
        cluster.client() as client,
        gb.reserve(client, 1, user="analyst"),
    ):
        subject = x509.load_pem_x509_certificate((cluster.directory / "cert.pem").read_bytes()).subject
        (common_name,) = subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        assert gb.status(client)["running"][0]["user"] == common_name.value != "analyst"


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_use_and_drains_outlast_the_scheduler_and_its_holders_are_told(tmp_path, stop):
    env = {"DASK_GPUBOOST__STATE_PATH": str(tmp_path / "state" / "gpuboost.db")}
    with start_cluster(1, env=env) as cluster, cluster.client() as client:
        held = gb.reserve(client, 1, user="analyst")
        command(cluster, "drain", held.workers[0], "--reason", "new fan")
        before = gb.status(client)["usage"]["users"][0]
        cluster.processes[0].send_signal(stop)
        cluster.processes[0].wait()
        with pytest.raises(gb.ReservationLost):
            held.run(print)
    with start_cluster(0, env=env) as cluster, cluster.client() as client:
        assert [gpu["state"] for gpu in gb.status(client)["gpus"]] == ["down"]
        cluster.add_workers(["GPU=1"])
        seen = gb.status(client)
    (after,) = seen["usage"]["users"]
    assert (after["user"], after["grants"], after["gpus"], seen["running"]) == ("analyst", 1, 0, [])
    assert after["gpu_hours"] >= before["gpu_hours"] > 0
    assert after["recent_gpu_hours"] == pytest.approx(after["gpu_hours"], rel=0.05)
    assert [(gpu["state"], gpu["reason"]) for gpu in seen["gpus"]] == [("drained", "new fan")]


def test_a_gpu_that_is_faulty_or_filled_by_a_stranger_is_left_out_and_shown(tmp_path):
    def states():
        return {gpu["uuid"]: (gpu["state"], gpu["reason"]) for gpu in gb.status(client)["gpus"]}

    host = fake_nvml.Host(tmp_path)
    host.set("GPU-aaaa", ecc_errors=1)
    env = host.env | {"DASK_GPUBOOST__HEALTH_INTERVAL": "50ms"}
    with start_cluster(0, env=env) as cluster, cluster.client() as client, ThreadPoolExecutor(1) as pool:
        small, large = (
            cluster.add_workers(["GPU=1"], env={"CUDA_VISIBLE_DEVICES": index})[0] for index in "01"
        )
        assert states()["GPU-aaaa"][0] == "faulty"
        assert "ECC" in states()["GPU-aaaa"][1]
        with gb.reserve(client, (1, 2)) as held:
            assert held.workers == [large]

        host.set("GPU-abbb", processes=[(os.getpid(), 79 * fake_nvml.GiB)])
        eventually(lambda: states()["GPU-abbb"][0] == "faulty")
        request = pool.submit(gb.reserve, client, 1)
        assert eventually(lambda: gb.status(client)["pending"])[0]["reason"].endswith("2 are faulty")
        host.set("GPU-aaaa")
        assert request.result(timeout=30).workers == [small]


def test_an_adaptive_cluster_grows_only_as_far_as_a_team_may_go_and_grants_no_worker_that_it_is_closing():
    def ask(method, **options):
        return client.sync(getattr(client.scheduler, method), **options)

    options = {"n_workers": 1, "resources": {"GPU": 1}, **IN_PROCESS}
    with (
        pytest.MonkeyPatch.context() as patch,
        ThreadPoolExecutor(8) as pool,
        LocalCluster(**options) as local,
        Client(local, set_as_default=False) as client,
    ):
        patch.setitem(dask.config.config, "gpuboost", {"teams": {"capped": {"limit": 3}}})
        gb.status(client)
        with patch.context() as slowly:
            slowly.setattr(autoscaling, "_CLOSING_SECONDS", 3600)  # Or it may be free again before we look.
            assert len(ask("workers_to_close", n=1)) == 1
            assert gb.status(client)["gpus"][0]["state"] == "retiring"
        assert len(ask("workers_to_close", n=1)) == 1  # This offer lapses in the usual time.
        with gb.reserve(client, 1, team="capped", timeout=30):
            for size, team in [(2, "capped")] * 3 + [(0.25, None)] * 5:
                pool.submit(gb.reserve, client, size, team=team, wait_for_workers=True)
            eventually(lambda: len(gb.status(client)["pending"]) == 8)
            assert ask("adaptive_target") == 1 + 2 + 2
            assert not ask("workers_to_close", n=1)


TRAINER = """
import sys, time
import gpuboost as gb
from distributed import Client
from tests.samples import numeric_rows

address, count = sys.argv[1], int(sys.argv[2])
with Client(address) as client:
    gb.status(client)
    print("ready", flush=True)
    sys.stdin.readline()
    for _ in range(2):
        with gb.reserve(client, count, user=sys.argv[3]) as held:
            start = time.monotonic()
            model = gb.train(held, numeric_rows(2000, 4), params={"device": "cpu"}, num_boost_round=10)
            print(start, time.monotonic(), model.fingerprint, *model.report.workers, flush=True)
"""


@pytest.mark.slow
def test_eight_client_processes_train_on_six_workers_and_no_two_hold_one():
    sizes = [1, 2, 3, 1, 2, 4, 1, 6]
    expected = gb.train(None, numeric_rows(2000, 4), params={"device": "cpu"}, num_boost_round=10).fingerprint
    with start_cluster(6) as cluster:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": cluster.env}
        users = [
            subprocess.Popen(
                [sys.executable, "-c", TRAINER, cluster.address, str(size), f"user {index}"], **pipes
            )
            for index, size in enumerate(sizes)
        ]
        cluster.processes += users
        assert [user.stdout.readline() for user in users] == ["ready\n"] * 8
        for user in users:
            print(file=user.stdin, flush=True)
        lines = [line.split() for user in users for line in user.communicate()[0].splitlines()]
    jobs = [(float(start), float(end), set(workers)) for start, end, _, *workers in lines]
    assert [(line[2], len(line[3:])) for line in lines] == [
        (expected, size) for size in sizes for _ in range(2)
    ]
    at_once = [(a, b) for a, b in combinations(jobs, 2) if a[0] < b[1] and b[0] < a[1]]
    assert at_once
    assert all(a[2].isdisjoint(b[2]) for a, b in at_once)
