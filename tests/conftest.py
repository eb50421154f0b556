import json
import os
from pathlib import Path

import pytest

from gpuboost.collective import Communicator, SingleRank
from gpuboost.kernels.devices import open_backend
from gpuboost.runtime.cuda.launch import why_no_gpu

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported.


def pytest_collection_modifyitems(items):
    if obstacle := why_no_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"no GPU: {obstacle}"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_name(request):
    return request.param


@pytest.fixture
def comm():
    return Communicator(SingleRank())


@pytest.fixture
def device(device_name, comm):
    with open_backend(device_name, comm, threads=3) as opened:
        yield opened


@pytest.fixture(scope="session")
def real_data():
    """A folder of public data sets as Parquet, with XGBoost's scores on them in reference.json."""
    folder = Path(os.environ.get("GPUBOOST_TEST_DATA", ""))
    if not (folder / "reference.json").exists():
        pytest.skip("GPUBOOST_TEST_DATA names no folder of reference data")
    return folder.resolve()


@pytest.fixture(scope="session")
def reference(real_data):
    return json.loads((real_data / "reference.json").read_text())
