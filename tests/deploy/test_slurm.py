"""The batch script under a real Slurm of one node. That listens everywhere, so it has its own network."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpuboost as gb
from tests.cluster.loopback import start_loopback
from tests.clusters import eventually
from tests.deploy.launching import as_user, certify, client_of, pretended_gpus, running

_SANDBOX = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=1000 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""
_DAEMONS = """
hostname localhost
ip address add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, Slurm's look-ups find no IPv4.
mount -t tmpfs none /run
mkdir /run/munge /run/state /run/spool
mungekey --keyfile /run/munge/key
munged --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
slurmctld -D &
slurmd -D &
"""


def test_a_job_is_a_cluster_with_the_gpus_that_slurm_gave_it(tmp_path):
    if not all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "munged", "unshare", "ip"])):
        pytest.skip("needs Slurm, MUNGE and iproute2")
    if os.geteuid() or subprocess.run([*_SANDBOX, "true"]).returncode:
        pytest.skip("needs root, and the right to make namespaces")
    (tmp_path / "slurm.conf").write_text(_CONFIGURATION)
    (tmp_path / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    settings = {
        "SLURM_CONF": tmp_path / "slurm.conf",
        "PATH": pretended_gpus(tmp_path, 0)["PATH"],
        "GPUBOOST_TLS": certify(tmp_path / "certificates", "analyst") / "hosts",
        "GPUBOOST_CPU_WORKERS": 1,
        "DASK_TEMPORARY_DIRECTORY": tmp_path,
    }
    with running([*_SANDBOX, sys.executable, "-m", __name__, tmp_path], **settings) as node:
        assert node.wait() == 0, (tmp_path / "job.out").read_text()


def _submit_and_use(folder):
    start_loopback()
    subprocess.run(["bash", "-ec", _DAEMONS], check=True)
    output = folder / "job.out"
    output.touch()
    options = ["--nodes=1", "--gpus-per-node=2", f"--output={output}"]
    subprocess.run(["sbatch", *options, "deploy/slurm/cluster.sbatch"], check=True)
    address = eventually(output.read_text, seconds=60).splitlines()[0].removeprefix("The scheduler is at ")
    with as_user(folder / "certificates", "analyst"), client_of(address, workers=3) as client:
        with gb.reserve(client, n_gpus=2) as gpus:
            assert (
                gpus.run(lambda comm: comm.allgather(os.environ["SLURM_JOB_NAME"])) == [["gpuboost"] * 2] * 2
            )
            assert gb.status(client)["running"][0]["user"] == "analyst"
        client.shutdown()
    eventually(lambda: not subprocess.check_output(["squeue", "--noheader"]), seconds=60)


if __name__ == "__main__":
    _submit_and_use(Path(sys.argv[1]))
