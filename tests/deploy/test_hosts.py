"""The shell deployment on several hosts that share neither a network stack nor a disk."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from tests.deploy.hosts import SANDBOX, WIRING
from tests.deploy.launching import environment, running

pytestmark = pytest.mark.slow  # They all read one long run.


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs unshare and iproute2")
    if subprocess.run([*SANDBOX, "bash", "-ec", WIRING], env=environment()).returncode:
        pytest.skip("needs the right to make namespaces")
    folder = tmp_path_factory.mktemp("hosts")
    with running([*SANDBOX, sys.executable, "-m", "tests.deploy.hosts", folder]) as laptop:
        assert laptop.wait() == 0
    return json.loads((folder / "seen.json").read_text())


def test_two_hosts_train_the_model_of_one_process(seen):
    assert seen["hosts"] == ["left", "right"]
    assert seen["rows"] == [[1000, 1000]] * 3
    assert len(set(seen["fingerprints"])) == 1
    assert seen["predicts_alike"]


def test_a_file_that_only_the_client_has_is_refused_with_the_fix(seen):
    assert seen["file_is_seen"] == [False, False]
    assert seen["complaint"].startswith("DataError")
    assert "rows.parquet" in seen["complaint"]
    assert "same path" in seen["complaint"]


def test_a_job_outlives_a_kill_of_its_client_and_of_the_scheduler_with_the_same_model(seen):
    job = seen["submitted"]
    status, (model, undisturbed) = job["status"], job["fingerprints"]
    assert (job["client's exit"], model, job["rows"]) == (-signal.SIGKILL, undisturbed, [1000, 1000])
    assert (status["state"], status["user"], status["restarts"]) == ("done", "analyst", 1)
    assert "Resuming after round" in job["log"]


def test_only_dasks_tls_ports_are_open_beyond_loopback(seen):
    assert "127.0.0.1:8787" in seen["listening"]
    beyond = [address for address in seen["listening"] if not address.startswith("127.0.0.1:")]
    assert sorted(beyond) == sorted(["0.0.0.0:8786", *seen["dask_ports"]])
