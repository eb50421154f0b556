"""Running the scripts in deploy/, as an operator would."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import dask.config
import psutil
import yaml
from distributed import Client

from tests.clusters import eventually

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
LAUNCH, CERTIFICATES = DEPLOY / "launch.sh", DEPLOY / "certificates.sh"

# dask-cuda cannot start without a GPU. Dask's own worker takes the same options, and so stands in for it.
_WORKER_FOR_EACH_GPU = """#!/usr/bin/env bash
IFS=, read -ra gpus <<<"$CUDA_VISIBLE_DEVICES"
CUDA_VISIBLE_DEVICES= exec python3 -m distributed.cli.dask_worker --nworkers ${#gpus[@]} --nthreads 1 "$@"
"""


def environment(**variables):
    """For this interpreter and this checkout, without any launcher's settings from outside."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GPUBOOST_")}
    return {
        **inherited,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        # Or a process with a new home would compile every kernel again.
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        **{name: str(value) for name, value in variables.items()},
    }


def with_programs(folder, programs):
    """A PATH that begins with these scripts."""
    (folder / "bin").mkdir(exist_ok=True)
    for name, text in programs.items():
        (folder / "bin" / name).write_text(text)
        (folder / "bin" / name).chmod(0o755)
    return os.pathsep.join([str(folder / "bin"), environment()["PATH"]])


def pretended_gpus(folder, count):
    """Variables under which `gpu-workers` starts workers that have no device, and train on the CPU."""
    path = with_programs(folder, {"dask-cuda-worker": _WORKER_FOR_EACH_GPU})
    return {"PATH": path, "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}


def on_free_ports():
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        port = probe.getsockname()[1]
        # In TIME_WAIT, the port goes to nobody who asks for any port, and the scheduler can still bind it.
        probe.accept()[0].close()
    return {"GPUBOOST_SCHEDULER": f"127.0.0.1:{port}", "GPUBOOST_DASHBOARD": "127.0.0.1:0"}


def certify(folder, *users):
    subprocess.run(["bash", CERTIFICATES, folder, *users], check=True, capture_output=True, env=environment())
    return folder


def as_user(certificates, name):
    """Dask's config, with that user's file in it."""
    settings = yaml.safe_load((certificates / "users" / f"{name}.yaml").read_text())
    tls = dask.config.merge(dask.config.get("distributed.comm.tls"), settings["distributed"]["comm"]["tls"])
    return dask.config.set({"distributed.comm.tls": tls})


@contextmanager
def running(command, **variables):
    """Its output is the test's. Afterwards it and all its descendants are killed, and its state is gone."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as state:
        process = subprocess.Popen(
            command, env=environment(**{"XDG_STATE_HOME": state} | variables), cwd=ROOT
        )
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in family_of(process):
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()


def family_of(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def listening_addresses(process):
    sockets = [each for member in family_of(process) for each in member.net_connections("tcp")]
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


@contextmanager
def client_of(address, workers):
    """Once the cluster is up, with that many workers."""
    with Client(address, set_as_default=False, timeout=90) as client:
        eventually(lambda: len(client.nthreads()) == workers, seconds=90)
        yield client


def documented_recipe(heading):
    """The first block of shell under that heading of the manual."""
    section = (ROOT / "docs/operating/deploying.md").read_text().split(f"\n## {heading}\n")[1]
    return re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
