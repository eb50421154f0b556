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


def interrupted_objective(margins, data):
    importing_objective(margins, data)
    raise KeyboardInterrupt


def train_until_interrupted():
    with pytest.raises(KeyboardInterrupt):
        train(None, interrupted_objective)


def train(client=None, objective=importing_objective):
    params = {"objective": objective, "device": "cpu", "base_score": 0}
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


@pytest.mark.parametrize("job", ["train", "train_until_interrupted"])
def test_a_job_in_this_process_frees_its_dataset(folder, job):
    program = f"from {__name__} import *; add_to_path({folder!r}); {job}(); print(live_datasets())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["0"]


def test_a_job_on_a_worker_frees_its_dataset(folder):
    with start_cluster(1) as cluster, cluster.client() as client:
        client.run(add_to_path, folder)
        train(client)
        assert eventually(lambda: list(client.run(live_datasets).values()) == [0])


def test_a_paused_call_and_an_error_of_another_job_keep_their_variables(monkeypatch):
    job = {"__name__": "gpuboost.another_job", "sys": sys}
    exec("def paused(value):\n yield eval('sys._getframe()')\n yield value", job)
    exec("def failing(value):\n raise ValueError", job)
    paused = job["paused"](1)
    imported = next(paused)
    assert (imported.f_code.co_name, imported.f_back) == ("<module>", paused.gi_frame)
    with pytest.raises(ValueError) as caught:  # noqa: PT011
        job["failing"](2)
    with clearing_frames_kept_by_imports():
        monkeypatch.setitem(sys.modules, "a_new_module", ModuleType("a_new_module"))
    assert (next(paused), caught.traceback[-1].locals) == (1, {"value": 2})
