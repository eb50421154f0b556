"""Real clients train on real workers, which are killed, frozen, rebooted and paused for memory at random.

Clients are killed and frozen too, bad settings are reloaded, and the scheduler is killed, also as it writes.
Some of the jobs are attached calls, and the others are submitted. Some are elastic, and so are resized.

    python -m tests.faults.chaos --jobs 200 --submitted 0.5 --seed 1

The seed fixes the jobs and the harms. Where a harm finds its victim depends on the machine.
"""

import argparse
import fcntl
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from pathlib import Path

import dask.config
import dask.dataframe as dd
import psutil
from distributed import Client

import gpuboost as gb
from gpuboost.cluster.client.admin import ask_scheduler
from tests.clusters import eventually, start_cluster
from tests.samples import mixed_frame, with_label
from tests.training.sizing.resizing import make_rows_costly

FRAME = with_label(mixed_frame(4000), "price").drop(columns="shop")  # Parquet would make it a number.
OPTIONS = {"label": "price", "params": {"device": "cpu", "max_depth": 5}, "num_boost_round": 60}
SETTINGS = {"LEASE": "12s", "WORKER_TIMEOUT": "3s", "LEAST_RUN_TIME": "1s", "RESIZE_INTERVAL": "0s"}
# A client frozen briefly must lose nothing. One frozen for good stands for a closed laptop.
HARMS = {
    "kill worker": 5,
    "freeze worker": 2,
    "pause worker": 2,
    "kill client": 1,
    "freeze client": 1,
    "pause client": 1,
    "reboot host": 1,
    "exhaust memory": 2,
    "reload settings": 1,
    "kill scheduler": 1,
    "crash scheduler": 2,
}
ELASTIC_SHARE = 0.4
PAUSE_SECONDS = 1.0
MEMORY_LIMIT = 2**33
RULES = "gpuboost: {teams: {barred: {limit: 0}}}"
BAD_RULES = ("gpuboost: {teams: [", "gpuboost: {teams: {barred: {limt: 0}}}", "gpubost: {}", "", None)


def be_a_client(address, folder, seed, submitted):
    """Run one job after another, and log each outcome. A submitted job's id is logged once it is stored."""
    rng, path = random.Random(seed), f"{folder}/rows.parquet"
    sources = {"frame": lambda: FRAME, "lazy": lambda: dd.from_pandas(FRAME, 5), "path": lambda: path}
    lasting = list(sources)
    sources["persisted"] = lambda: client.persist(dd.read_parquet(path).repartition(npartitions=3))
    dask.config.set({"gpuboost.checkpoint-interval": "0.2s"})
    make_rows_costly(setattr)  # Or no job this small would ask to grow.
    with Client(address) as client, open(f"{folder}/client-{seed}.jsonl", "w", buffering=1) as log:
        while not Path(folder, "enough").exists():
            request = {
                "n_gpus": rng.choice([0.5, 1, 2, 2, 3, (1, 3)]),
                "user": f"user {seed}",
                "priority": rng.choice([0, 0, 1]),
                "preemptible": rng.random() < 0.5,
            }
            if rng.random() < ELASTIC_SHARE:
                request |= {"n_gpus": rng.choice([(1, 2), (1, 3), (2, 3), "auto"]), "elastic": True}
            is_submitted = rng.random() < submitted
            source, began = rng.choice(lasting if is_submitted else list(sources)), time.time()
            try:
                if is_submitted:
                    request["callbacks"] = [partial(_run_alone, folder)]
                    job = gb.submit(client, gb.train, sources[source](), **request, **OPTIONS)
                    print(json.dumps({"stored": job.id}), file=log)
                    model = job.result()
                else:
                    model = gb.train(client, sources[source](), **request, **OPTIONS)
                counts = {"restarts": model.report.restarts, "resizes": model.report.resizes}
                outcome = {"fingerprint": model.fingerprint, **counts}
            except Exception as error:
                outcome = {"error": repr(error), "persisted": source == "persisted" and (began, time.time())}
                time.sleep(PAUSE_SECONDS)
            print(json.dumps(outcome), file=log)


def _run_alone(folder, round, metrics):
    """A callback that raises if another process of its job is still alive."""
    if round == 0:
        lock = os.open(f"{folder}/lock-{os.environ['GPUBOOST_JOB_ID']}", os.O_CREAT | os.O_WRONLY)
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _die_in_a_commit(dask_scheduler, commits, delay):
    """Have the scheduler killed `delay` seconds into one of the next commits of its job store."""
    store, is_due = dask_scheduler.plugins["gpuboost"]._jobs.store, threading.Event()
    countdown = iter(range(commits))

    def trace(statement):
        if statement == "COMMIT" and next(countdown, None) is None:
            is_due.set()

    def kill():
        is_due.wait()
        time.sleep(delay)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=kill, daemon=True).start()
    store._thread.submit(store._db.set_trace_callback, trace)


class Chaos:
    """A cluster with training clients, and the faults that can be injected into it."""

    def __init__(self, cluster, seed, settings, reboot_seconds, submitted):
        self.cluster, self.rng, self.seed = cluster, random.Random(seed), seed
        self.settings, self.reboot_seconds, self.submitted = settings, reboot_seconds, submitted
        self.clients, self.hosts, self.harms, self.wrong = [], {}, Counter(), []
        self.sleepers = []  # The clients that are frozen for good.
        self.outages = []  # When the scheduler ended, and when the cluster was whole again.

    def start_host(self, host, count):
        """One command starts all of a host's workers, as in a deployment."""
        options = ["--name", host, "--nworkers", str(count), "--nthreads", "1", "--resources", "GPU=1"]
        options += ["--memory-limit", str(MEMORY_LIMIT), "--local-directory", str(self.cluster.directory)]
        self.cluster.spawn("dask_worker", [self.cluster.address, *options], {"NCCL_HOSTID": host})
        self.hosts[host] = self.cluster.processes[-1], count

    def add_client(self):
        own_seed = 1000 * self.seed + len(self.cluster.processes)
        arguments = ["--client", self.cluster.address, str(self.cluster.directory), "--seed", str(own_seed)]
        arguments += ["--submitted", str(self.submitted)]
        self.clients.append(
            subprocess.Popen([sys.executable, "-m", "tests.faults.chaos", *arguments], env=self.cluster.env)
        )
        self.cluster.processes.append(self.clients[-1])

    def outcomes(self):
        """Those that the clients saw, other than of jobs whose persisted data was lost in an outage."""

        def is_excused(outcome):
            began, ended = outcome.get("persisted") or (0, 0)
            return any(began <= back and down <= ended for down, back in self.outages)

        return [entry for entry in self._logged() if "stored" not in entry and not is_excused(entry)]

    def check_stored_jobs(self, observer, expected):
        """Every job that was confirmed must be there, also if its client died, and have the right model."""
        listed = {job["id"]: job for job in gb.jobs(observer)}
        confirmed = {entry["stored"] for entry in self._logged() if "stored" in entry}
        self.wrong += [f"job {id} was lost" for id in confirmed - listed.keys()]
        for id, job in listed.items():
            endings = [entry for entry in job["history"] if entry["event"] == "it succeeded"]
            if len(endings) != 1 or gb.job(observer, id).result().fingerprint != expected:
                self.wrong.append(f"{job}\n{gb.job(observer, id).logs()}")
        return {"submitted": len(listed), "their restarts": sum(job["restarts"] for job in listed.values())}

    def _logged(self):
        logs = self.cluster.directory.glob("client-*")
        lines = [line for log in logs for line in log.read_text().splitlines(True)]
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def missed(self, harms):
        """Those of the harms that have not struck, and a kill if no job has had to restart."""
        has_restarts = any(outcome.get("restarts") for outcome in self.outcomes())
        return [harm for harm in harms if not self.harms[harm]] + ([] if has_restarts else ["kill worker"])

    def strike(self, observer, harm):
        act, target = harm.split()
        if target not in ("client", "worker"):
            self.harms[harm] += getattr(self, f"_{act}")(observer)
            return
        victim = self._client(act) if target == "client" else self._worker(observer)
        if victim is None:
            return
        with suppress(psutil.NoSuchProcess):
            victim.kill() if act == "kill" else victim.suspend()
            self.harms[harm] += 1
            if act == "pause":
                time.sleep(PAUSE_SECONDS)
                victim.resume()

    def _kill(self, observer):
        """Kill the scheduler, and start it and the hosts' workers again, as systemd would."""
        families = [_family_of(process) for process, _ in self.hosts.values() if process.poll() is None]
        self.outages.append(outage := [time.time() - PAUSE_SECONDS, math.inf])
        self.cluster.stop_scheduler()
        for member in chain(*families):
            with suppress(psutil.NoSuchProcess):
                # Jobs' processes are left to find out for themselves.
                if not any("supervisor.py" in word or "runner" in word for word in member.cmdline()):
                    member.kill()
        self.cluster.start_scheduler({"DASK_CONFIG": str(self.settings)})
        for host, (_, count) in list(self.hosts.items()):
            self.start_host(host, count)
        workers = sum(count for _, count in self.hosts.values())
        self.cluster.wait_until(lambda: observer.status == "running" and len(observer.nthreads()) == workers)
        outage[1] = time.time()
        return 1

    def _crash(self, observer):
        """Kill the scheduler in the middle of a write."""
        with suppress(OSError):
            observer.run_on_scheduler(
                _die_in_a_commit, commits=self.rng.randrange(4), delay=self.rng.uniform(0, 0.0005)
            )
        with suppress(subprocess.TimeoutExpired):
            self.cluster.processes[0].wait(30)
        has_crashed = self.cluster.processes[0].poll() is not None
        return self._kill(observer) * has_crashed

    def _reboot(self, observer):
        """In good order or by a loss of power, in turn."""
        process, count = self.hosts[host := self.rng.choice(sorted(self.hosts))]
        family = _family_of(process)
        if self.harms["reboot host"] % 2:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(15)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        eventually(
            lambda: {gpu["state"] for gpu in gb.status(observer)["gpus"] if gpu["host"] == host} == {"down"}
        )
        time.sleep(self.reboot_seconds)
        self.start_host(host, count)
        return 1

    def _exhaust(self, observer):
        """Dask's own monitor pauses a worker, as it is told for a while that the memory is nearly full."""

        def overstate(dask_worker, seconds=3 * PAUSE_SECONDS, nbytes=int(0.9 * MEMORY_LIMIT)):
            monitor = dask_worker.monitor
            monitor.get_process_memory = lambda: nbytes
            dask_worker.loop.call_later(seconds, vars(monitor).pop, "get_process_memory", None)

        gpus = [gpu for gpu in gb.status(observer)["gpus"] if gpu["state"] in ("free", "reserved")]
        pick = self.rng.random()
        with suppress(OSError, KeyError, IndexError, TimeoutError):  # It has just been killed or frozen.
            workers = gpus[int(pick * len(gpus))]["workers"]
            observer.sync(observer._run, overstate, workers=workers, callback_timeout=5)
            with suppress(AssertionError):
                eventually(
                    lambda: "paused" in [gpu["state"] for gpu in gb.status(observer)["gpus"]], seconds=3
                )
                return 1
        return 0

    def _reload(self, observer):
        bad = BAD_RULES[self.harms["reload settings"] % len(BAD_RULES)]
        self.settings.unlink() if bad is None else self.settings.write_text(bad)
        with suppress(gb.ReservationError):
            ask_scheduler(observer, "reload")
            self.wrong.append(f"these settings were reloaded: {bad!r}")
        try:
            gb.reserve(observer, 1, team="barred", timeout=0).release()
        except gb.ReservationError as error:
            if "has a limit of 0 GPUs" in str(error):
                self.settings.write_text(RULES)
                return 1
        self.wrong.append(f"the limit was lost after {bad!r}")
        return 1

    def _client(self, act):
        victim = self.rng.choice(self.clients)
        if act != "pause":
            self.clients.remove(victim)
            self.add_client()
        if act == "freeze":
            self.sleepers.append(victim)
        return psutil.Process(victim.pid)

    def _worker(self, observer):
        """One that is reserved just now."""

        def pids(dask_scheduler):
            controller = dask_scheduler.plugins["gpuboost"]._controller
            return [
                controller.registry.members[address].process[1] for address in controller.isolation.cordoned
            ]

        pick, reserved = self.rng.random(), observer.run_on_scheduler(pids)
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(reserved[int(pick * len(reserved))]) if reserved else None


def _family_of(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def run(
    jobs,
    seed,
    *,
    submitted=0.5,
    workers=4,
    clients=4,
    jobs_between_harms=3,
    reboot_seconds=65,
    first_harms=(),
):
    """Returns what went wrong, and a summary."""
    expected = gb.train(None, FRAME, **OPTIONS).fingerprint
    env = {f"DASK_GPUBOOST__{name}": value for name, value in SETTINGS.items()}
    with ExitStack() as stack:
        settings = Path(stack.enter_context(tempfile.TemporaryDirectory()), "gpuboost.yaml")
        settings.write_text(RULES)
        env["DASK_GPUBOOST__STATE_PATH"] = str(settings.with_name("state.sqlite"))
        cluster = stack.enter_context(start_cluster(0, env=env | {"DASK_CONFIG": str(settings)}))
        del cluster.env["DASK_CONFIG"]  # Only the scheduler reads them.
        observer = stack.enter_context(cluster.client())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The scheduler's settings were not applied")
        chaos = Chaos(cluster, seed, settings, reboot_seconds, submitted)
        chaos.start_host("left", workers // 2)
        chaos.start_host("right", workers - workers // 2)
        cluster.wait_until(lambda: len(gb.status(observer)["gpus"]) == workers)
        FRAME.to_parquet(cluster.directory / "rows.parquet", row_group_size=1000)
        for _ in range(clients):
            chaos.add_client()
        deck = list(reversed(first_harms))
        for due in range(1, jobs, jobs_between_harms):
            eventually(lambda due=due: len(chaos.outcomes()) >= due, seconds=180)
            deck = deck or chaos.rng.sample(list(HARMS), sum(HARMS.values()), counts=HARMS.values())
            time.sleep(chaos.rng.random())
            chaos.strike(observer, deck.pop())
        eventually(lambda: len(chaos.outcomes()) >= jobs, seconds=180)
        # A harm may miss every job, and only jobs that overlap resize each other. So a short run goes on.
        while missed := chaos.missed(first_harms):
            done = len(chaos.outcomes())
            chaos.strike(observer, missed[0])
            eventually(lambda done=done: len(chaos.outcomes()) > done + 1, seconds=180)
        eventually(lambda: any(outcome.get("resizes") for outcome in chaos.outcomes()), seconds=120)
        (cluster.directory / "enough").touch()
        wrong = [f"a client exited with {code}" for each in chaos.clients if (code := each.wait(timeout=180))]
        eventually(lambda: not (seen := gb.status(observer))["running"] and not seen["pending"], seconds=60)
        with gb.reserve(observer, workers, timeout=120, wait_for_workers=True) as everything:
            everything.run(lambda comm: comm.barrier())
        for sleeper in chaos.sleepers:  # It holds nothing, but is remembered for as long as it may wake.
            sleeper.kill()
        with suppress(AssertionError):
            eventually(lambda: not observer.run_on_scheduler(_leftovers))
        stored = chaos.check_stored_jobs(observer, expected)
        wrong += [*chaos.wrong, *observer.run_on_scheduler(_leftovers)]
        outcomes = chaos.outcomes()
        wrong += [str(outcome) for outcome in outcomes if outcome.get("fingerprint") != expected]
        wrong += [line for line in cluster.log().splitlines() if "/scheduler_plugins/" in line][:20]
        if wrong and (keep := os.environ.get("GPUBOOST_CHAOS_LOG")):
            Path(keep).write_text(cluster.log())
    counts = {name: sum(outcome.get(name, 0) for outcome in outcomes) for name in ("restarts", "resizes")}
    return wrong, {"jobs": len(outcomes), **counts, **stored, **chaos.harms}


def _leftovers(dask_scheduler):
    controller = dask_scheduler.plugins["gpuboost"]._controller
    closed = set(dask_scheduler.workers.values()) - dask_scheduler.running
    leases = [
        (id, lease.ended, lease.interruption, lease.renewal_refusal)
        for id, lease in controller.leases.items()
    ]
    down = controller.cluster.inventory.outages.workers()
    return [
        f"left over: {each}"
        for each in (*leases, *controller.isolation.tenants, *controller.isolation.cordoned, *closed, *down)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--submitted", type=float, default=0.5, help="the share of jobs that are submitted")
    parser.add_argument("--reboot-seconds", type=float, default=65, help="how long a host stays away")
    parser.add_argument("--client", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.client:
        return be_a_client(*args.client, args.seed, args.submitted)
    wrong, summary = run(args.jobs, args.seed, submitted=args.submitted, reboot_seconds=args.reboot_seconds)
    print(summary, *wrong, sep="\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
