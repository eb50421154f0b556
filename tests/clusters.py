"""Real Dask clusters for tests: a scheduler and workers in processes of their own, on 127.0.0.1."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from signal import SIGKILL
from types import ModuleType
from typing import TypeVar

import dask.config
import psutil
from distributed import Client, get_worker
from distributed.security import Security

T = TypeVar("T")

_ROOT = Path(__file__).parent.parent
# The options of a `LocalCluster` in the test's process, whose scheduler and workers it can reach into.
IN_PROCESS = {
    "processes": False,
    "worker_dashboard_address": "127.0.0.1:0",
    "dashboard_address": "127.0.0.1:0",
    "threads_per_worker": 1,
}
_QUIET = {
    # Its sampling thread costs more than the tests' own work.
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    # It drops a broadcast's copies at a time of its own choosing.
    "DASK_DISTRIBUTED__SCHEDULER__ACTIVE_MEMORY_MANAGER__START": "False",
    "DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES": "[]",
    "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
}


@dataclass
class Cluster:
    """The processes of a running test cluster.

    `labelled` workers have the resource GPU=1, and `plain` ones do not. Each has one thread.
    """

    directory: Path
    env: dict[str, str]
    security: Security | None = None
    address: str = ""
    labelled: list[str] = field(default_factory=list)
    plain: list[str] = field(default_factory=list)
    processes: list[subprocess.Popen] = field(default_factory=list)  # The scheduler's is first.
    scheduler_options: list[str] = field(default_factory=list)
    # By name, each worker's process, options and environment.
    _workers: dict[str, tuple[subprocess.Popen, list[str], Mapping[str, str] | None]] = field(
        default_factory=dict
    )

    def client(self, *, default: bool = False) -> Client:
        return Client(self.address, set_as_default=default, security=self.security)

    def add_workers(
        self, resources: Sequence[str], *, env: Mapping[str, str] | None = None, nanny: bool = False
    ) -> list[str]:
        """Start a worker for each string of resources, such as "GPU=1 h100=1", and return the addresses."""
        names = [f"worker-{len(self.processes) + i}" for i in range(len(resources))]
        for name, offered in zip(names, resources, strict=True):
            options = ["--name", name, "--nthreads", "1", "--memory-limit", "0", "--resources", offered]
            options += ["--nanny" if nanny else "--no-nanny", "--local-directory", str(self.directory)]
            self._spawn_worker(name, options, env)
        return self._await_workers(names)

    def restart_scheduler(self, signal: int = SIGKILL) -> None:
        """End the scheduler, start it on the same port, and start its workers again under their names."""
        self.stop_scheduler(signal)
        self.start_scheduler()
        self.start_workers()

    def stop_scheduler(self, signal: int = SIGKILL) -> None:
        """End the scheduler, and then the workers of `add_workers`, which cannot outlive it."""
        # If a test has ended the scheduler itself, workers that exited with it must start again too.
        kept = (None,) if self.processes[0].poll() is None else (None, 0)
        self._workers = {name: each for name, each in self._workers.items() if each[0].poll() in kept}
        self.processes[0].send_signal(signal)
        self.processes[0].wait()
        for process, _, _ in self._workers.values():
            _kill_tree(process)
        self.labelled.clear()
        self.plain.clear()

    def start_scheduler(self, env: Mapping[str, str] | None = None) -> None:
        """Start the scheduler, on the port that it had before if it has had one."""
        contact = self.directory / "scheduler.json"
        contact.unlink(missing_ok=True)
        port = self.address.rpartition(":")[2] or "0"
        options = ["--port", port, "--scheduler-file", str(contact), *self.scheduler_options]
        self.spawn("dask_scheduler", options, env)
        self.processes[:1] = [self.processes.pop()]
        self.address = self.wait_until(lambda: _address_in(contact))

    def start_workers(self, names: Sequence[str] | None = None) -> list[str]:
        """Start these workers again, or all that ended with the scheduler. Return their new addresses."""
        names = names or [name for name, each in self._workers.items() if each[0].poll() is not None]
        for name in names:
            self._spawn_worker(name, *self._workers[name][1:])
        return self._await_workers(names) if names else []

    def add_dask_cuda_workers(
        self, count: int, options: Sequence[str] = (), *, as_one_host: bool = False
    ) -> list[str]:
        """They share the GPUs if there are too few: with host ids of their own, NCCL takes them for hosts."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[: _count_gpus()]
        names = [f"cuda-{len(self.processes) + i}" for i in range(count)]
        for index, name in enumerate(names):
            env = {"CUDA_VISIBLE_DEVICES": visible[index % len(visible)], "NCCL_HOSTID": name}
            env |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
            if as_one_host:
                # NCCL then sees one host, while gpuboost, which goes by Python's host name, still sees two.
                del env["NCCL_HOSTID"]
                preload = self.directory / f"host_{index}.py"
                preload.write_text(f"import socket\nsocket.gethostname = lambda: {name!r}\n")
            command = [
                "dask-cuda-worker",
                self.address,
                "--host",
                "127.0.0.1",
                "--no-dashboard",
                "--name",
                name,
            ]
            command += ["--dashboard-address", "127.0.0.1:0", "--local-directory", str(self.directory)]
            command += ["--preload", str(preload)] if as_one_host else []
            self.processes.append(subprocess.Popen([*command, *options], env=self.env | env))
        with self.client() as client:
            return self.wait_until(lambda: _addresses_if_running(client, names))

    def kill_worker(self, address: str) -> None:
        with self.client() as client:
            psutil.Process(pid_of(client, address)).kill()
        (self.labelled if address in self.labelled else self.plain).remove(address)

    def spawn(self, program: str, options: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", f"distributed.cli.{program}", *local, *options, *self._tls_options()]
        with open(self.directory / "cluster.log", "ab") as log:
            environment = {**self.env, **(env or {})}
            self.processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))

    @contextmanager
    def user_process(self, command: Sequence[str], greeting: str) -> Iterator[subprocess.Popen]:
        """A client's process, from when it has printed the greeting. It is killed afterwards."""
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=self.env
        ) as process:
            try:
                assert process.stdout.readline() == f"{greeting}\n"
                yield process
            finally:
                process.kill()

    def log(self) -> str:
        return (self.directory / "cluster.log").read_text()

    def wait_until(self, condition: Callable[[], T | None]) -> T:
        try:
            return eventually(condition, seconds=90)
        except AssertionError:
            raise AssertionError(f"The cluster did not start:\n{self.log()}") from None

    def stop(self) -> None:
        for process in reversed(self.processes):
            _kill_tree(process)

    def _spawn_worker(self, name: str, options: list[str], env: Mapping[str, str] | None) -> None:
        self.spawn("dask_worker", [self.address, *options], env)
        self._workers[name] = self.processes[-1], options, env

    def _await_workers(self, names: Sequence[str]) -> list[str]:
        with self.client() as client:
            running = self.wait_until(lambda: _addresses_if_running(client, names))
        for name, address in zip(names, running, strict=True):
            is_labelled = any("GPU=" in option for option in self._workers[name][1])
            (self.labelled if is_labelled else self.plain).append(address)
        return running

    def _tls_options(self) -> list[str]:
        if self.security is None:
            return []
        files = self.security.get_tls_config_for_role("worker")
        paths = ["--tls-ca-file", files["ca_file"], "--tls-cert", files["cert"], "--tls-key", files["key"]]
        return ["--protocol", "tls", *paths]


@contextmanager
def start_cluster(
    labelled: int,
    plain: int = 0,
    *,
    preload: bool = True,
    tls: bool = False,
    env: Mapping[str, str] | None = None,
    dashboard: str | None = None,
) -> Iterator[Cluster]:
    """A cluster whose workers can import `tests`. They see no GPU unless `env` sets CUDA_VISIBLE_DEVICES.

    It serves HTTP only with `dashboard`, which is the prefix.
    """
    path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **_QUIET, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", **(env or {})}
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        cluster = Cluster(directory, environment, make_certificates(directory) if tls else None)
        stack.callback(cluster.stop)
        cluster.scheduler_options = ["--preload", "scheduler_plugins"] if preload else []
        if dashboard is not None:
            del environment["DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES"]
            cluster.scheduler_options += ["--dashboard", "--dashboard-prefix", dashboard]
        cluster.start_scheduler()
        if labelled or plain:
            cluster.add_workers(["GPU=1"] * labelled + [""] * plain)
        yield cluster


def make_certificates(directory: Path) -> Security:
    """A self-signed certificate in files, for every role."""
    generated = Security.temporary()
    cert, key = directory / "cert.pem", directory / "key.pem"
    cert.write_text(generated.tls_worker_cert)
    key.write_text(generated.tls_worker_key)
    roles = ("client", "scheduler", "worker")
    files = {
        f"tls_{role}_{kind}": str(path) for role in roles for kind, path in (("cert", cert), ("key", key))
    }
    return Security(require_encryption=True, tls_ca_file=str(cert), **files)


def bytes_sent(client: Client) -> int:
    """What the workers have sent each other, by Dask's own counters."""
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


def eventually(condition: Callable[[], T | None], seconds: float = 30) -> T:
    """Poll until `condition` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Still false after {seconds} s."
        time.sleep(0.02)
    return result


def _kill_tree(process: subprocess.Popen) -> None:
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
    process.wait()


def _count_gpus() -> int:
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetCount()


def _address_in(contact: Path) -> str | None:
    try:
        return json.loads(contact.read_text())["address"]
    except (OSError, ValueError):
        return None


def _addresses_if_running(client: Client, names: Sequence[str]) -> list[str] | None:
    workers = client.sync(client.scheduler.identity, n_workers=-1)["workers"]
    started = {info["name"]: address for address, info in workers.items() if info["status"] != "init"}
    return [started[name] for name in names] if started.keys() >= set(names) else None


def configure(client: Client, **settings: object) -> None:
    """Replace the scheduler's gpuboost settings."""
    client.run_on_scheduler(lambda: dask.config.set(gpuboost=settings) and None)


@contextmanager
def patched_on_scheduler(client: Client, module: ModuleType, name: str, value: object) -> Iterator[None]:
    """Replace a module's constant in the scheduler's process during this block."""
    usual = client.run_on_scheduler(lambda: getattr(module, name))
    client.run_on_scheduler(lambda: setattr(module, name, value))
    try:
        yield
    finally:
        client.run_on_scheduler(lambda: setattr(module, name, usual))


def http_root(client: Client) -> str:
    return f"http://127.0.0.1:{client.sync(client.scheduler.identity)['services']['dashboard']}"


def own_address(*ignored: object) -> str:
    return get_worker().address


def pid_of(client: Client, address: str) -> int:
    return client.run(os.getpid, workers=[address])[address]
