"""A job frees its arrays even if it imports a library that keeps a traceback."""

import gc
import subprocess
import sys
from types import ModuleType

import pytest

import gpuboost as gb
from gpuboost.engine.binned_dataset import BinnedDataset
from gpuboost.runtime.tracebacks import clearing_frames_kept_by_imports
from tests.clusters import eventually, start_cluster
from tests.samples import numeric_rows

# As Optuna does for each optional library that is missing.
LIBRARY = """
try:
    import a_library_that_is_not_installed
except ImportError as error:
    kept = error
"""


def importing_objective(margins, data):
    import keeps_an_error  # noqa: F401

    return margins - 1, margins * 0 + 1


def train(client):
    params = {"objective": importing_objective, "device": "cpu", "base_score": 0}
    gb.train(client, numeric_rows(100, 3), params=params, num_boost_round=1, progress=False)


def live_datasets():
    gc.collect()
    assert sys.modules["keeps_an_error"].kept.__traceback__
    return sum(type(one) is BinnedDataset for one in gc.get_objects())


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "keeps_an_error.py").write_text(LIBRARY)
    return str(tmp_path)


def add_to_path(folder):
    sys.path.append(folder)


def test_a_job_in_this_process_frees_its_dataset(folder):
    program = f"from {__name__} import *; add_to_path({folder!r}); train(None); print(live_datasets())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["0"]


def test_a_job_on_a_worker_frees_its_dataset(folder):
    with start_cluster(1) as cluster, cluster.client() as client:
        client.run(add_to_path, folder)
        train(client)
        assert eventually(lambda: list(client.run(live_datasets).values()) == [0])


def test_calls_that_are_under_way_or_not_within_gpuboost_keep_their_variables(monkeypatch):
    def own_frame(value):
        return sys._getframe()

    names = {"__name__": "gpuboost.another_job"}
    exec("def paused(value):\n yield\n yield value", names)
    paused, finished = names["paused"](1), own_frame(2)
    next(paused)
    frame = paused.gi_frame
    with clearing_frames_kept_by_imports():
        monkeypatch.setitem(sys.modules, "a_new_module", ModuleType("a_new_module"))
    assert (frame.f_locals["value"], next(paused), finished.f_locals["value"]) == (1, 1, 2)
