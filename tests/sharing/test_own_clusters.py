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
from tests.cluster.test_faults import IN_PROCESS
from tests.clusters import eventually, start_cluster
from tests.samples import numeric_rows
from tests.scheduler_plugins import fake_nvml
from tests.sharing.test_commands import command


def test_settings_are_reloaded_from_their_file_and_bad_ones_are_never_used(tmp_path):
    file = tmp_path / "gpuboost.yaml"
    file.write_text("gpuboost: {teams: {vision: {limt: 1}}}")
    with start_cluster(2, env={"DASK_CONFIG": str(file)}) as cluster, cluster.client() as client:
        with pytest.raises(gb.ReservationError, match=r"vision\.limt is not a setting\. Did you mean limit"):
            gb.reserve(client, 1)
        with pytest.warns(UserWarning, match="settings were not applied"):
            gb.status(client)

        file.write_text("gpuboost: {teams: {vision: {limit: 1}}}")
        assert command(cluster, "reload", "--json") == {"teams": ["vision"]}
        for bad, complaint in (
            ("gpuboost: {teams: [", "malformed"),
            ("gpuboost: {lease: soon}", "a duration"),
        ):
            file.write_text(bad)
            assert complaint in command(cluster, "reload", exit_code=1)
        with pytest.raises(gb.ReservationError, match="limit of 1 GPU"):
            gb.reserve(client, 2, team="vision")

        file.write_text("")
        command(cluster, "reload")
        gb.reserve(client, 2, team="vision").release()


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
        client.close(timeout=1)
    with start_cluster(1, env=env) as cluster, cluster.client() as client:
        seen = gb.status(client)
    (after,) = seen["usage"]["users"]
    assert (after["user"], after["grants"], after["gpus"], seen["running"]) == ("analyst", 1, 0, [])
    assert after["gpu_hours"] >= before["gpu_hours"] > 0
    assert after["recent_gpu_hours"] == pytest.approx(after["gpu_hours"], rel=0.05)
    assert (seen["gpus"][0]["state"], seen["gpus"][0]["reason"]) == ("drained", "new fan")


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
        assert len(ask("workers_to_close", n=1)) == 1
        assert gb.status(client)["gpus"][0]["state"] == "retiring"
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
