"""Runs every Python example in the manual. The examples of one page share their names."""

import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import Client

import gpuboost as gb
from gpuboost.training.executor import device_on_workers
from tests.clusters import start_cluster
from tests.docs.pages import DOCS, PAGES, README, ROOT, examples_in, name_of

GPUS = 2
STANDALONE = [README, DOCS / "index.md"]
SERVING = DOCS / "guide" / "serving.md"
NOT_ON_THE_SCHEDULER = ("numba", "cupy", "cuda")
ADVICE = f"The cluster has {GPUS} GPU workers. An example may assume only what docs/guide/index.md defines."


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(GPUS) as cluster:
        # Forbidden rather than looked for afterwards: Dask's arrays load what is installed of these.
        with cluster.client() as client:
            client.run_on_scheduler(lambda: sys.modules.update(dict.fromkeys(NOT_ON_THE_SCHEDULER)))
        yield cluster


@pytest.fixture
def client(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    # The workers are labelled, but have no device.
    monkeypatch.setattr(device_on_workers, "__code__", (lambda asked, holds_gpus: "cpu").__code__)
    with cluster.client(default=True) as client:
        yield client


def for_this_cluster(code, address):
    code = re.sub(r"tcp://[\w.-]+:\d+", address, code)
    assert "://" not in code.replace(address, ""), "The example would reach beyond this machine."
    code = re.sub(r"\b(num_boost_round|n_estimators)=\d{2,}", r"\1=10", code)
    return re.sub(r'(device=|"device": )"cuda"', r'\1"cpu"', code)


def run(page, example, names, address):
    source = "\n" * (example.line - 1) + for_this_cluster(example.code, address)
    exec(compile(source, page, "exec"), names)


def guide_setup(client):
    """The names that the user guide's first page defines, which are all that other examples may assume."""
    names = {"__name__": "__main__", "client": client}
    _connecting, making_data = examples_in(DOCS / "guide" / "index.md")
    exec(making_data.code, names)
    return names


def write_libsvm_files(rows):
    text = "".join(f"{row.late:d} 0:{row.distance} 1:{row.hour}\n" for row in rows.itertuples())
    Path("train").mkdir()
    Path("train/0.svm.gz").write_bytes(gzip.compress(text.encode()))
    Path("test.txt").write_text(text)


@pytest.mark.slow
@pytest.mark.parametrize("page", STANDALONE, ids=name_of)
def test_the_first_examples_run_as_they_are_pasted(page, tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    assert examples_in(page)
    for example in examples_in(page):
        (tmp_path / "example.py").write_text(example.code)
        subprocess.run([sys.executable, "example.py"], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples_in(p) and p not in (*STANDALONE, SERVING)], ids=name_of
)
def test_the_examples_run(page, cluster, client):
    for library in ("optuna", "xgboost"):
        pytest.importorskip(library)
    names = guide_setup(client)
    write_libsvm_files(names["rows"])
    try:
        for example in examples_in(page):
            run(page, example, names, cluster.address)
    except Exception as error:
        error.add_note(ADVICE)
        raise
    finally:
        for opened in names.values():
            if isinstance(opened, Client) and opened is not client:
                opened.close()


def test_the_serving_recipes_log_every_round_and_predict_as_the_model_does(cluster, client):
    names, examples = guide_setup(client), examples_in(SERVING)
    for example in examples[:-1]:
        run(SERVING, example, names, cluster.address)
    assert names["probabilities"] == pytest.approx(names["model"].predict(names["record"]), abs=1e-6)

    run(SERVING, examples[-1], names, cluster.address)
    model, rows = names["model"], names["dated"]
    assert {"carrier", "day"} <= model.importance().keys()
    assert names["served"].predict(rows).tolist() == model.predict(rows).tolist()
    logged = names["mlflow"].MlflowClient().get_metric_history(names["run"].info.run_id, "validation-logloss")
    assert [(one.step, one.value) for one in logged] == list(
        enumerate(model.history["validation"]["logloss"])
    )


def test_training_and_predicting_need_neither_numba_nor_cupy_in_the_scheduler(client):
    names = guide_setup(client)
    df = names["df"]
    model = gb.train(None, names["rows"], label="late", params={"device": "cpu"}, num_boost_round=3)
    recut = (names["X"].to_dask_array(), names["y"].repartition(npartitions=3).to_dask_array())
    for data in (gb.Dataset(df.shuffle("hour"), label="late"), recut):
        assert gb.train(client, data, n_gpus=GPUS, num_boost_round=1).num_boosted_rounds == 1
    assert model.predict(df).compute().tolist() == model.predict(names["rows"]).tolist()
    assert not any(client.run_on_scheduler(lambda: [sys.modules[name] for name in NOT_ON_THE_SCHEDULER]))
