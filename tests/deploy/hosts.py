"""Three hosts and a user's laptop, each with its own network, name and disk. Run inside `SANDBOX`.

laptop 10.1.0.2 --- 10.1.0.1 head 10.2.0.1 --+-- 10.2.0.2 left
                                             +-- 10.2.0.3 right

The laptop, which is this process, has no route to the workers. All run the same installed code
and compiled kernels.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd

import gpuboost as gb
from tests.cluster.loopback import UNSHARE, start_loopback
from tests.clusters import eventually
from tests.deploy.launching import (
    LAUNCH,
    as_user,
    certify,
    client_of,
    environment,
    pretended_gpus,
    running,
)
from tests.samples import numeric_rows
from tests.submission.helpers import has_stored_checkpoint

SANDBOX = [*UNSHARE, "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
WIRING = """
mount -t tmpfs none /run
for host in head left right; do ip netns add $host; ip -n $host link set lo up; done
ip link add eth0 type veth peer name public netns head
ip address add 10.1.0.2/24 dev eth0
ip link set eth0 up
ip -n head address add 10.1.0.1/24 dev public
ip -n head link set public up
ip -n head link add private type bridge
ip -n head address add 10.2.0.1/24 dev private
ip -n head link set private up
join() {
  ip -n $1 link add eth0 type veth peer name to-$1 netns head
  ip -n head link set to-$1 master private up
  ip -n $1 address add $2/24 dev eth0
  ip -n $1 link set eth0 up
}
join left 10.2.0.2
join right 10.2.0.3
"""
# A host starts its role again whenever that ends, as systemd does.
_BOOT = """
hostname "$1"; mount -t tmpfs none "$TMPDIR"; mount -t tmpfs none /dev/shm; cd "$TMPDIR"
while true; do "${@:2}" || sleep 0.2; done
"""
_ADDRESS = "tls://10.1.0.1:8786"
_LONG_TRAINING = {"params": {"device": "cpu", "nthread": 1, "subsample": 0.8}, "num_boost_round": 300}
_SUBMITTER = f"""
import os, time
import dask.config
from distributed import Client
import gpuboost as gb
from tests.samples import numeric_rows

def pace(round, metrics):
    print("round", round)
    time.sleep(0 if os.path.exists(os.path.expanduser("~/hurry")) else 0.5)

dask.config.set({{"gpuboost.checkpoint-interval": "0.1s"}})
client, rows = Client({_ADDRESS!r}), numeric_rows(2000, 4)
gb.submit(client, gb.train, rows, n_gpus=2, name="nightly", callbacks=[pace], **{_LONG_TRAINING})
os.kill(os.getpid(), 9)
"""
_ROLES = {"head": "scheduler", "left": "gpu-workers", "right": "gpu-workers"}


def observe(folder):
    """Each host mounts an empty disk over the laptop's, which is also its home and its temporary folder."""
    certificates, disk = certify(folder / "certificates", "analyst"), folder / "disk"
    disk.mkdir()
    settings = {"GPUBOOST_SCHEDULER": "10.2.0.1", "GPUBOOST_INTERFACE": "eth0", "HOME": disk, "TMPDIR": disk}
    settings |= {"GPUBOOST_TLS": certificates / "hosts", "XDG_STATE_HOME": "", **pretended_gpus(folder, 1)}
    with ExitStack() as stack:
        for host, role in _ROLES.items():
            stack.enter_context(running([*_on(host), LAUNCH, role], **settings))
        stack.enter_context(as_user(certificates, "analyst"))
        with client_of(_ADDRESS, workers=2) as client:
            seen = {
                **_train(client, disk),
                "hosts": sorted(gpu["host"] for gpu in gb.status(client)["gpus"]),
                "listening": [address for host in _ROLES for address in _listening(host)],
                "dask_ports": [
                    address.removeprefix("tls://")
                    for own, worker in client.sync(client.scheduler.identity, n_workers=-1)["workers"].items()
                    for address in (own, worker["nanny"])
                ],
            }
        return seen | {"submitted": _submit_and_kill(certificates / "users/analyst.yaml")}


def _on(host):
    return ["ip", "netns", "exec", host, "unshare", "--uts", "--ipc", "bash", "-ec", _BOOT, "boot", host]


def _listening(host):
    table = subprocess.check_output(
        ["ss", "--net", host, "--no-header", "--listening", "--tcp", "-n"], text=True
    )
    return [line.split()[3] for line in table.splitlines()]


def _train(client, disk):
    values, label = numeric_rows(2000, 4)
    frame = pd.DataFrame(values, columns=list("abcd")).assign(y=label)
    frame.to_parquet(disk / "rows.parquet")
    lazy = dd.from_pandas(frame, npartitions=4)
    options = {"label": "y", "params": {"device": "cpu"}, "num_boost_round": 5}
    models = [gb.train(client, rows, 2, **options) for rows in (frame, lazy)]
    models.append(gb.train(client, frame, 2, checkpoint=disk / "checkpoint", **options))
    alone = gb.train(None, frame, **options)
    predictions = client.compute(models[0].predict(lazy.drop(columns="y"))).result()
    try:
        gb.train(client, disk / "rows.parquet", 2, **options)
        complaint = None
    except Exception as error:
        complaint = f"{type(error).__name__}: {error}"
    return {
        "fingerprints": [model.fingerprint for model in (alone, *models)],
        "rows": [model.report.rows_per_worker for model in models],
        "predicts_alike": np.array_equal(predictions, alone.predict(frame.drop(columns="y"))),
        "file_is_seen": list(client.run(os.path.exists, disk / "rows.parquet").values()),
        "complaint": complaint,
    }


def _submit_and_kill(credentials):
    """Kill a job's client, and then its scheduler in mid-run. Fetch the model with another client."""
    submitter = subprocess.run([sys.executable, "-c", _SUBMITTER], env=environment(DASK_CONFIG=credentials))
    with client_of(_ADDRESS, workers=2) as client:
        job = gb.job(client, "nightly")
        eventually(lambda: "round 3" in job.logs() and has_stored_checkpoint(client, job), seconds=90)
        os.kill(client.run_on_scheduler(os.getpid), signal.SIGKILL)
    with client_of(_ADDRESS, workers=2) as tomorrow:
        tomorrow.run(lambda: Path.home().joinpath("hurry").touch())  # Any sooner, it might beat the kill.
        job = gb.job(tomorrow, "nightly")
        model = job.result(timeout=180)
        return {
            "client's exit": submitter.returncode,
            "fingerprints": [
                model.fingerprint,
                gb.train(None, numeric_rows(2000, 4), **_LONG_TRAINING).fingerprint,
            ],
            "rows": model.report.rows_per_worker,
            "status": job.status(),
            "log": job.logs(),
        }


if __name__ == "__main__":
    start_loopback()
    subprocess.run(["bash", "-ec", WIRING], check=True)
    Path(sys.argv[1], "seen.json").write_text(json.dumps(observe(Path(sys.argv[1]))))
