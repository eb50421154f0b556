"""The shell deployment with the real `dask-cuda-worker`."""

import os
import shutil
import subprocess
import sys

import pytest

import gpuboost as gb
from tests.deploy.launching import (
    LAUNCH,
    as_user,
    certify,
    client_of,
    environment,
    listening_addresses,
    on_free_ports,
    running,
)
from tests.samples import numeric_rows

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("dask-cuda-worker"), reason="needs dask-cuda"),
]


def test_it_passes_doctor_and_trains_over_tls(tmp_path):
    certificates = certify(tmp_path / "certificates", "analyst")
    settings = {
        **on_free_ports(),
        "GPUBOOST_TLS": certificates / "hosts",
        "GPUBOOST_LABELS": "fast",
        "GPUBOOST_CPU_WORKERS": 2,
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        "DASK_TEMPORARY_DIRECTORY": tmp_path,
    }
    address, data = f"tls://{settings['GPUBOOST_SCHEDULER']}", numeric_rows(20_000, 5)
    with running(["bash", LAUNCH, "scheduler", "gpu-workers", "cpu-workers"], **settings) as launcher:
        expected = gb.train(None, data, num_boost_round=10)  # While the cluster starts.
        with as_user(certificates, "analyst"), client_of(address, workers=3) as client:
            doctor = [sys.executable, "-m", "gpuboost", "doctor", "--scheduler", address]
            subprocess.run(
                doctor, env=environment(DASK_CONFIG=certificates / "users/analyst.yaml"), check=True
            )
            model = gb.train(client, data, n_gpus=1, worker_labels=["fast"], num_boost_round=10)
            status = gb.status(client)
        listening = {each.ip for each in listening_addresses(launcher)}

    (gpu,) = status["gpus"]
    assert gpu["uuid"].startswith(("GPU-", "MIG-"))
    assert (model.report.device, list(model.report.workers)) == ("cuda", gpu["workers"])
    assert model.fingerprint == expected.fingerprint
    assert [each["user"] for each in status["usage"]["users"]] == ["analyst"]
    assert listening - {"::1"} == {"127.0.0.1"}
