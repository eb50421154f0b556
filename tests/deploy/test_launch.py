import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

import gpuboost as gb
from tests.clusters import eventually
from tests.deploy.launching import (
    DEPLOY,
    LAUNCH,
    certify,
    client_of,
    documented_recipe,
    environment,
    family_of,
    listening_addresses,
    on_free_ports,
    pretended_gpus,
    running,
    with_programs,
)
from tests.samples import numeric_rows

_SHOW_CALL = '#!/bin/sh\necho "NCCL_SOCKET_IFNAME=$NCCL_SOCKET_IFNAME"; printf "%s\\n" "$@"\n'


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    return certify(tmp_path_factory.mktemp("certificates")) / "hosts"


@pytest.fixture
def dry_run(tmp_path):
    """Dask's programs only print how they were called, so nothing listens or connects."""
    path = with_programs(tmp_path, {"python3": _SHOW_CALL, "dask-cuda-worker": _SHOW_CALL})

    def run(*roles, **settings):
        variables = {"PATH": path, "CUDA_VISIBLE_DEVICES": "0,1,2,3", "NCCL_SOCKET_IFNAME": "", **settings}
        return subprocess.run([LAUNCH, *roles], capture_output=True, text=True, env=environment(**variables))

    return run


def test_the_workstation_recipe_trains_listens_on_loopback_alone_and_stops_at_ctrl_c(tmp_path):
    settings = {**on_free_ports(), **pretended_gpus(tmp_path, 1), "DASK_TEMPORARY_DIRECTORY": tmp_path}
    with running(["bash", "-c", documented_recipe("A workstation")], **settings) as launcher:
        with client_of(settings["GPUBOOST_SCHEDULER"], workers=4) as client:
            (gpu,) = gb.status(client)["gpus"]
            with gb.reserve(client, 1) as held, client_of(client.scheduler.address, workers=4) as other:
                model = gb.train(held, numeric_rows(500, 4), params={"device": "cpu"}, num_boost_round=2)
                assert other.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() == ""
            assert list(model.report.workers) == gpu["workers"]
        assert {address.ip for address in listening_addresses(launcher)} == {"127.0.0.1"}

        family = family_of(launcher)
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(60) == 0
        eventually(lambda: not any(map(is_alive, family)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_role_that_fails_stops_the_others_and_gives_its_status(dry_run, tmp_path):
    with_programs(
        tmp_path,
        {"python3": '#!/bin/sh\n[ "$2" = -c ] || exec sleep 600', "dask-cuda-worker": "#!/bin/sh\nexit 7"},
    )
    assert dry_run("scheduler", "gpu-workers").returncode == 7  # A survivor would hold the pipes open.


def test_the_scheduler_always_has_a_state_path_and_the_operators_own_comes_first(dry_run, tmp_path):
    def state_path(**settings):
        return dry_run("scheduler", HOME=tmp_path, XDG_STATE_HOME="", **settings).stdout.strip()

    show = "import dask; print(dask.config.get('gpuboost.state-path'))"
    script = f'#!/bin/sh\n[ "$2" = -c ] && exec {sys.executable} "$@"\nexec {sys.executable} -c "{show}"'
    with_programs(tmp_path, {"python3": script})
    (tmp_path / "own.yaml").write_text("gpuboost: {state-path: /own/state}")
    folder = tmp_path / ".local/state/gpuboost"
    assert state_path() == f"{folder}/{socket.gethostname()}-8786/state.sqlite"
    assert state_path(GPUBOOST_NAME="research") == f"{folder}/research/state.sqlite"
    assert state_path(DASK_CONFIG=tmp_path / "own.yaml") == "/own/state"


def test_one_import_of_dask_checks_its_files_and_looks_for_a_state_path(dry_run, tmp_path):
    script = f'#!/bin/sh\n[ "$2" = -c ] || exit 0\necho >>{tmp_path}/calls\nexec {sys.executable} "$@"'
    with_programs(tmp_path, {"python3": script})
    assert dry_run("scheduler").returncode == 0
    assert (tmp_path / "calls").read_text() == "\n"
    (tmp_path / "broken.yaml").write_text("gpuboost: {")
    done = dry_run("scheduler", DASK_CONFIG=tmp_path / "broken.yaml")
    assert (done.returncode, "broken.yaml" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def option(done, name):
    """Its last value, which is the one that counts."""
    words = done.stdout.splitlines()[::-1]
    return words[words.index(name) - 1]


def test_nccl_keeps_to_loopback_until_an_interface_is_named(dry_run, hosts):
    assert "NCCL_SOCKET_IFNAME==lo\n" in dry_run("gpu-workers").stdout
    done = dry_run("gpu-workers", GPUBOOST_SCHEDULER="head", GPUBOOST_TLS=hosts, GPUBOOST_INTERFACE="ib0")
    assert {"NCCL_SOCKET_IFNAME==ib0", "tls://head:8786"} <= set(done.stdout.splitlines())
    assert (option(done, "--interface"), option(done, "--dashboard-address")) == ("ib0", "127.0.0.1:0")


def test_the_workers_divide_the_memory_and_options_override(dry_run):
    settings = {"GPUBOOST_CPU_PERCENT": 20, "GPUBOOST_CPU_WORKERS": 5, "GPUBOOST_LABELS": "h100 nvlink"}
    gpu, cpu = (dry_run(role, **settings) for role in ("gpu-workers", "cpu-workers"))
    assert [float(option(done, "--memory-limit")) for done in (gpu, cpu)] == [0.8 / 4, 0.2 / 5]
    assert (option(gpu, "--resources"), "--resources" in cpu.stdout) == ("GPU=1 h100=1 nvlink=1", False)
    assert option(dry_run("cpu-workers", GPUBOOST_CPU_OPTIONS="--name *"), "--name") == "*"


@pytest.mark.parametrize(
    ("role", "settings", "complaint"),
    [
        ("scheduler", {"GPUBOOST_SCHEDULER": "0.0.0.0"}, "Set GPUBOOST_TLS"),
        ("scheduler", {"GPUBOOST_SCHEDULER": "127.0.0.1.example"}, "Set GPUBOOST_TLS"),
        ("cpu-workers", {"GPUBOOST_INTERFACE": "eth0"}, "Set GPUBOOST_TLS"),
        ("gpu-workers", {"GPUBOOST_SCHEDULER": "head", "GPUBOOST_TLS": "{hosts}"}, "Set GPUBOOST_INTERFACE"),
        ("scheduler", {"GPUBOOST_TLS": "{hosts}/.."}, "Cannot read"),
        ("scheduler", {"GPUBOOST_SCHEDULER": "tcp://localhost:1"}, "HOST or HOST:PORT"),
        ("scheduler", {"GPUBOOST_SCHEDULER": "localhost:65536"}, "from 1 to 65535"),
        ("gpu-workers", {"CUDA_VISIBLE_DEVICES": ""}, "No GPU is visible"),
        ("gpu-workers", {"GPUBOOST_LABELS": "a=b"}, "must be words"),
        ("gpu-workers", {"GPUBOOST_CPU_PERCENT": "100"}, "no memory"),
        ("cpu-workers", {"GPUBOOST_CPU_WORKERS": "1+1"}, "an integer"),
        ("workers", {}, "There is no role"),
    ],
)
def test_open_and_plain_or_bad_settings_start_nothing(dry_run, hosts, role, settings, complaint):
    done = dry_run("scheduler", role, **{name: text.format(hosts=hosts) for name, text in settings.items()})
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


def test_cluster_env_explains_every_setting_and_its_examples_are_taken(dry_run, hosts):
    text = (DEPLOY / "cluster.env").read_text()
    examples = {name: value.strip('"') for name, value in re.findall(r"^#(\w+)=(.*)", text, re.MULTILINE)}
    assert examples.keys() == set(re.findall(r"\bGPUBOOST_\w+", LAUNCH.read_text()))
    for role in ("scheduler", "gpu-workers", "cpu-workers"):
        assert dry_run(role, **examples | {"GPUBOOST_TLS": hosts}).returncode == 0
