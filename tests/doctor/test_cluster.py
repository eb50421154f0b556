"""The doctor and the checks of versions, on a real cluster."""

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import gpuboost as gb
import scheduler_plugins
from gpuboost.cluster.client.admin import ask_scheduler
from gpuboost.doctor import smoke_tests
from scheduler_plugins import protocol
from scheduler_plugins.reservations.runs import RunManager
from tests.cluster.helpers import frozen
from tests.cluster.latch import Latch
from tests.clusters import configure, eventually, pid_of, start_cluster
from tests.doctor.running import about, doctor, findings_of, outcomes

HOSTILE = "\x1b[2J[red]"
# The processes that are not frozen have to answer within it too, on a busy machine.
TIMEOUT_SECONDS = 6


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(0, plain=2, preload=False) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with cluster.client() as client:
        yield client
        eventually(lambda: not gb.status(client)["running"] and not gb.status(client)["pending"])


def test_a_healthy_cluster_passes_with_a_measured_all_reduce(cluster, client, monkeypatch):
    monkeypatch.setattr(smoke_tests, "_AT_ONCE", 1)  # So that it takes rounds.
    findings = findings_of("--scheduler", cluster.address)
    for address in cluster.plain:
        assert outcomes(findings, address).items() >= {"versions": "ok", "CPU kernel": "ok"}.items()
        assert f"gpuboost {gb.__version__}" in about(findings, address)["versions"]["detail"]
    figures = about(findings, "CPU workers")["all-reduce"]["figures"]
    assert figures["ranks"] == 2
    assert figures["latency_seconds"] > 0 < figures["bytes_per_second"]


def test_workers_that_are_slow_to_clear_after_the_kernels_take_part_in_the_all_reduce(cluster, client):
    def slow_down():
        async def clear_slowly(*arguments, usual=RunManager._clear):
            RunManager._clear = usual
            await asyncio.sleep(4)
            await usual(*arguments)

        RunManager._clear = clear_slowly

    client.run_on_scheduler(slow_down)
    assert outcomes(findings_of("--scheduler", cluster.address), "CPU workers") == {"all-reduce": "ok"}


def test_workers_that_are_reserved_or_busy_are_left_in_peace(cluster, client, tmp_path):
    held, busy = cluster.plain
    latch = Latch(tmp_path)
    with (
        cluster.client() as other,
        gb.reserve(other, workers=[held], user="analyst", preemptible=True) as workers,
    ):
        task = client.submit(latch.hold, workers=[busy])
        eventually(lambda: client.processing()[busy])
        findings = findings_of("--scheduler", cluster.address)
        latch.open()
        task.result()
        assert not workers.preempted
        assert workers.run(lambda comm: comm.size) == [1]
    assert "'analyst' has reserved it" in about(findings, held)["kernels"]["detail"]
    assert "running tasks" in about(findings, busy)["kernels"]["detail"]
    assert outcomes(findings, "CPU workers") == {"all-reduce": "skipped"}


def test_a_frozen_worker_fails_and_the_others_are_still_tried(cluster, client):
    silent, healthy = cluster.plain
    with frozen(pid_of(client, silent)):
        findings = findings_of(
            "--scheduler", cluster.address, "--timeout", f"{TIMEOUT_SECONDS}s", exit_code=1
        )
    assert f"No answer came within {TIMEOUT_SECONDS} s" in about(findings, silent)["answer"]["detail"]
    assert outcomes(findings, healthy)["CPU kernel"] == "ok"


def test_a_frozen_scheduler_is_given_up_on(cluster):
    command = [
        sys.executable,
        "-m",
        "gpuboost",
        "doctor",
        "--scheduler",
        cluster.address,
        "--timeout",
        "0.5s",
    ]
    with frozen(cluster.processes[0].pid):
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.startswith("Error: ")
    assert "answers" in done.stderr


@pytest.mark.slow
def test_a_scheduler_that_freezes_in_the_middle_is_given_up_on(cluster):
    program = (
        "import os, signal, sys; from gpuboost.cli import main, options\n"
        "from gpuboost.doctor import smoke_tests\n"
        "usual, options._CLOSING_SECONDS = smoke_tests._try_reserved, 0.1\n"
        "freeze = lambda: os.kill(int(sys.argv[2]), signal.SIGSTOP)\n"
        "smoke_tests._try_reserved = lambda *args: (freeze(), usual(*args))\n"
        f"main(['doctor', '--scheduler', sys.argv[1], '--timeout', '{TIMEOUT_SECONDS}s'])"
    )
    scheduler = psutil.Process(cluster.processes[0].pid)
    try:
        command = [sys.executable, "-c", program, cluster.address, str(scheduler.pid)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert scheduler.status() == psutil.STATUS_STOPPED
    finally:
        scheduler.resume()
    assert (done.returncode, f"No answer came within {TIMEOUT_SECONDS} s" in done.stdout) == (1, True)
    with cluster.client() as client:
        eventually(lambda: not gb.status(client)["running"])


def test_workers_that_are_drained_or_refused_are_skipped_with_the_reason(cluster, client):
    drained, refused = cluster.plain
    ask_scheduler(client, "drain", targets=[drained], reason=None)
    configure(client, teams={"default": {"members": ["somebody else"]}})
    try:
        findings = findings_of("--scheduler", cluster.address)
    finally:
        configure(client)
        ask_scheduler(client, "resume", targets=[drained])
    assert "it is drained" in about(findings, drained)["kernels"]["detail"]
    assert "not a member" in about(findings, refused)["kernels"]["detail"]


def add_wrongly(comm, on_gpu):
    comm.reduce_in_place = lambda array: None
    return smoke_tests.time_allreduce(comm, on_gpu)


def test_a_wrong_sum_fails(cluster, client, monkeypatch):
    monkeypatch.setattr(smoke_tests, "time_allreduce", add_wrongly)
    findings = findings_of("--scheduler", cluster.address, exit_code=1)
    assert "came out wrong" in about(findings, "CPU workers")["all-reduce"]["detail"]


def test_a_scheduler_of_another_release_is_named_at_first_use(cluster, client, monkeypatch):
    ours = protocol.VERSION
    assert gb.__version__ in ours
    with monkeypatch.context() as patch:
        patch.setattr(protocol, "VERSION", ours.replace(gb.__version__, "9.9.9"))
        for use in (gb.status, gb.reserve):
            with pytest.raises(
                gb.ReservationError, match=rf"client has .*9\.9\.9.*scheduler has .{gb.__version__}"
            ):
                use(client)
        findings = findings_of("--scheduler", cluster.address, exit_code=1)
    assert "9.9.9" in about(findings, "Scheduler")["plugin"]["detail"]
    assert outcomes(findings, cluster.plain[0]) == {"versions": "ok", "kernels": "skipped"}


@pytest.fixture(scope="class")
def unfit(cluster, tmp_path_factory):
    newer, bare = tmp_path_factory.mktemp("newer"), tmp_path_factory.mktemp("bare")
    shutil.copytree(Path(scheduler_plugins.__file__).parent, newer / "scheduler_plugins")
    (newer / "scheduler_plugins" / "version.py").write_text('__version__ = "9.9.9"\n')
    (bare / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(gpuboost=None, scheduler_plugins=None)"
    )
    workers = {}
    for name, folder in (("newer", newer), ("bare", bare)):
        env = {"PYTHONSAFEPATH": "1", "PYTHONPATH": f"{folder}:{cluster.env['PYTHONPATH']}"}
        (workers[name],) = cluster.add_workers([""], env=env)
    (workers["deviceless"],) = cluster.add_workers([f"GPU=1 {HOSTILE}=1"])
    yield workers
    for address in workers.values():
        cluster.kill_worker(address)


class TestWithUnfitWorkers:
    def test_each_fails_with_its_fix(self, cluster, unfit):
        findings = findings_of("--scheduler", cluster.address, exit_code=1)
        newer, bare, deviceless = (about(findings, address) for address in unfit.values())
        assert f"9.9.9, and the client has {gb.__version__}" in newer["versions"]["detail"]
        assert "cannot be imported" in bare["versions"]["detail"]
        assert "CUDA_VISIBLE_DEVICES" in deviceless["GPU"]["cure"]
        assert all(each["cure"] for each in findings if each["outcome"] == "failed")
        assert set(outcomes(findings, "Scheduler").values()) == {"ok"}
        assert about(findings, "CPU workers")["all-reduce"]["figures"]["ranks"] == 2

    def test_names_stay_text(self, cluster, unfit):
        said = doctor("--scheduler", cluster.address, exit_code=1)
        assert HOSTILE not in said
        assert r"\x1b[2J[red]" in said

    def test_a_worker_of_another_release_is_named_at_first_use_and_never_granted(self, cluster, unfit):
        named = rf"{unfit['newer']} and 1 more cannot be reserved: .*worker has .9\.9\.9"
        with cluster.client() as client:
            with pytest.warns(UserWarning, match=named), gb.reserve(client, n_workers=(1, 4)) as held:
                assert sorted(held.workers) == sorted(cluster.plain[:2])
            with pytest.warns(UserWarning, match=named):
                gb.status(client)
            with pytest.raises(gb.ReservationError, match=r"9\.9\.9"):
                gb.reserve(client, n_workers=3)
