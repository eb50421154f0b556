"""`tune` on real workers, attached and as a job. The test that kills one comes last."""

import json
import threading

import dask.dataframe as dd
import numpy as np
import pytest
from click.testing import CliRunner

import gpuboost as gb
from gpuboost.cli import main
from gpuboost.search.coordinator import SearchCoordinator
from tests.clusters import eventually
from tests.samples import ID_FEATURES, frame_of_ids
from tests.submission.helpers import durable_cluster

ROWS = frame_of_ids(1500)[[*ID_FEATURES, "amount"]]
PARAMS = {"eta": 0.3, "max_depth": 3, "device": "cpu", "nthread": 1}
QUICK = {"label": "amount", "params": PARAMS, "folds": 2, "effort": 2, "max_trees": 200}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with durable_cluster(tmp_path_factory.mktemp("state"), 3) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def client(cluster):
    with cluster.client() as client:
        yield client


@pytest.fixture(scope="module")
def due():
    return gb.tune(None, ROWS, **QUICK)


def assert_same(found, due):
    assert found.fingerprint == due.fingerprint
    np.testing.assert_array_equal(found.oof_predictions, due.oof_predictions)
    assert found.leaderboard.drop(columns="seconds").equals(due.leaderboard.drop(columns="seconds"))


def grants(client):
    return gb.status(client)["usage"]["grants"]


def test_three_workers_give_the_model_of_one_process_in_one_reservation(client, due):
    before = grants(client)
    assert_same(gb.tune(client, ROWS, 3, **QUICK), due)
    assert grants(client) == before + 1


def test_workers_that_share_each_fit_give_the_same_model(client, due):
    found = gb.tune(client, ROWS, 2, workers_per_fit=2, **QUICK)
    assert_same(found, due)
    assert len(found.report.workers) == 2


def test_dask_partitions_give_the_same_model_to_an_estimator(client, due):
    lazy = dd.from_pandas(ROWS, npartitions=5)
    options = {name: value for name, value in QUICK.items() if name != "label"}
    fitted = gb.TunedRegressor(client=client, n_gpus=2, **options).fit(lazy[ID_FEATURES], lazy.amount)
    assert_same(fitted.model_, due)


def test_a_detached_command_gives_the_same_model_and_its_result_has_the_leaderboard(
    cluster, client, due, tmp_path, monkeypatch
):
    def run(command):
        done = CliRunner().invoke(main, f"{command} --scheduler {cluster.address}", catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.output

    monkeypatch.chdir(tmp_path)
    ROWS.to_parquet("rows.parquet")
    params = " ".join(f"-p {name}={value}" for name, value in PARAMS.items())
    id = run(
        f"tune rows.parquet --label amount {params} --folds 2 --effort 2 --max-trees 200 --detach"
    ).strip()
    assert_same(gb.job(client, id).result(), due)
    for out in ("", "--out m.json", "--out m.pickle"):
        assert f"{due.leaderboard.rmse['blend']:.5g}" in run(f"result {id} {out}")
    assert gb.load("m.json").fingerprint == due.fingerprint


@pytest.mark.parametrize(
    "bad",
    [
        {"effort": 101},
        {"time_budget": "soon"},
        {"max_trees": 0},
        {"folds": 1},
        {"maximize": "yes"},
        {"metric": 3},
        {"params": {"depth": 3}},
        {"params": {"eta": [0.3, 0.2]}},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_at_submission_with_the_error_of_tune(client, bad):
    with pytest.raises(gb.DataError) as attached:
        gb.tune(None, ROWS, **QUICK | bad)
    with pytest.raises(gb.DataError) as submitted:
        gb.submit(client, gb.tune, ROWS, **QUICK | bad)
    assert str(submitted.value) == str(attached.value)


def test_a_submitted_call_keeps_its_fits_through_a_kill_of_the_scheduler(tmp_path, due):
    marker = tmp_path / "has run"

    def tune_and_wait(reservation, rows=ROWS, options=QUICK):
        from gpuboost.cluster.client.submitted import current_job  # As a global it would be a copy.

        model = gb.tune(reservation, rows, **options)
        if not marker.exists():
            fits = [path.name for path in current_job.files.glob("checkpoint-*")]
            marker.write_text(json.dumps([fits, model.leaderboard.seconds.tolist()]))
            threading.Event().wait()
        return model

    def stored_files(dask_scheduler, id):
        return set(dask_scheduler.plugins["gpuboost"]._jobs.get(id).record.files)

    with durable_cluster(tmp_path, 1) as cluster:
        with cluster.client() as client:
            id = gb.submit(client, tune_and_wait).id
            fits, seconds = json.loads(eventually(lambda: marker.exists() and marker.read_text(), seconds=90))
            assert len(fits) >= 6
            eventually(lambda: client.run_on_scheduler(stored_files, id=id) >= set(fits))
        cluster.restart_scheduler()
        with cluster.client() as client:
            found = gb.job(client, id).result()
    assert_same(found, due)
    assert found.leaderboard.seconds.tolist() == seconds


def test_a_worker_that_is_killed_after_the_first_fit_changes_nothing(cluster, client, due, monkeypatch):
    def kill_once(coordinator, *arguments):
        if len(cluster.labelled) == 3:
            cluster.kill_worker(coordinator.executor.workers[0])
        count_rounds(coordinator, *arguments)

    count_rounds = SearchCoordinator.count_rounds
    monkeypatch.setattr(SearchCoordinator, "count_rounds", kill_once)
    found = gb.tune(client, ROWS, 2, **QUICK)
    assert_same(found, due)
    assert found.report.restarts == 1
