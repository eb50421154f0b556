"""`n_workers="auto"`, which chooses as `n_gpus="auto"` does, and the warning about too many workers."""

import pickle
import warnings
from uuid import uuid4

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import gpuboost as gb
from gpuboost.cli import main
from gpuboost.cluster.client.survey import read_note, write_note
from gpuboost.engine.job_size import JobSize
from gpuboost.model.report import Report
from gpuboost.training import auto_size, costs, size_watch
from tests.samples import numeric_rows
from tests.training.sizing.resizing import ENDLESS, FAST, SLOW, make_rows_costly, set_link

X, Y = numeric_rows(2400, 6)
FRAME = pd.DataFrame(X).add_prefix("x").assign(y=Y)
LARGE = numeric_rows(50_000, 100)
OPTIONS = {"params": {"max_depth": 3, "device": "cpu"}, "num_boost_round": 4}


@pytest.fixture
def costly(monkeypatch):
    make_rows_costly(monkeypatch.setattr)


@pytest.fixture
def grants(monkeypatch):
    """The number of workers in each reservation that "auto" is granted."""
    sizes, settle = [], auto_size.AutoSize.settle
    monkeypatch.setattr(
        auto_size.AutoSize, "settle", lambda self, held: sizes.append(len(held.workers)) or settle(self, held)
    )
    return sizes


def test_a_small_job_takes_one_worker_and_measures_nothing(client, grants):
    model = gb.train(client, (X, Y), n_workers="auto", **OPTIONS)
    assert (grants, len(model.report.workers), costs.Links(client, "cpu").measured(False)) == ([1], 1, None)
    assert model.report.sizing.startswith("Chose 1 CPU worker. About 2,400 rows of 6 features")
    assert model.fingerprint == gb.train(None, (X, Y), **OPTIONS).fingerprint
    assert pickle.loads(pickle.dumps(model)).report == model.report
    forest = gb.train_forest(client, (X, Y), n_workers="auto", params={"n_estimators": 1, "max_depth": 2})
    assert forest.report.sizing.startswith("Chose 1 CPU worker.")


@pytest.mark.parametrize(("link", "workers"), [(FAST, 3), (SLOW, 1)])
def test_the_clusters_link_decides(client, grants, link, workers):
    set_link(client, link)
    options = {"num_boost_round": ENDLESS, "callbacks": [lambda *_: True], "params": {"max_depth": 3}}
    report = gb.train(client, LARGE, n_workers="auto", **options).report
    assert (grants, len(report.workers)) == ([workers], workers)
    assert "measured at" in report.sizing


def test_the_first_job_measures_the_link_for_all_clients(client, other, costly):
    assert len(gb.train(client, (X, Y), n_workers="auto", **OPTIONS).report.workers) == 3
    note = read_note(other, "cpu link within a host")
    assert 1e5 < costs.Links(other, "cpu").measured(across_hosts=False).bytes_per_second < 1e12
    assert "measured at" in gb.train(other, (X, Y), n_workers="auto", **OPTIONS).report.sizing
    assert read_note(other, "cpu link within a host") == note


@pytest.mark.parametrize("note", ["fast", [0.0, 0.0, 1e18], [1e-6, 1e9, 0.0], [1e-6, float("nan"), 1e9]])
def test_a_measurement_that_is_old_or_senseless_is_not_used(client, note):
    write_note(client, "cpu link within a host", note)
    assert costs.Links(client, "cpu").measured(across_hosts=False) is None


def test_workers_are_given_back_if_their_link_turns_out_slow(client, costly, grants, monkeypatch):
    record = costs.Links.record
    slower = type(SLOW)(10.0, 1e3)
    monkeypatch.setattr(costs.Links, "record", lambda self, across, link: record(self, across, slower))
    held = []
    watch = [lambda *_: held.append(len(gb.status(client)["running"][0]["workers"]))]
    report = gb.train(client, (X, Y), n_workers="auto", callbacks=watch, **OPTIONS).report
    assert (grants, set(held), report.resizes, report.restarts) == ([3], {1}, 0, 0)


def test_it_starts_on_what_is_free_rather_than_wait_for_speed(client, other, costly):
    with gb.reserve(other, n_workers=1):
        report = gb.train(client, (X, Y), n_workers="auto", timeout=10, **OPTIONS).report
    assert (len(report.workers), report.sizing[:19]) == (2, "Chose 3 CPU workers")
    assert "started on 2" in report.sizing


def train_within(client, memory_limit, workers="auto", **request):
    params = {"max_depth": 1, "memory_limit": memory_limit}
    return gb.train(client, LARGE, n_workers=workers, params=params, num_boost_round=1, **request).report


def test_it_takes_the_fewest_workers_that_do_not_page(client, grants):
    report = train_within(client, "6MB")
    assert (grants, report.pages["disk"]) == ([2], 0)
    assert train_within(client, "6MB", workers=1).pages["disk"] > 0


def test_it_takes_more_if_loading_shows_that_the_estimate_was_too_low(client, grants, monkeypatch):
    monkeypatch.setattr(JobSize, "fewest_ranks", lambda *_: 1)
    report = train_within(client, "6MB")
    assert (grants, report.pages["disk"], report.restarts) == ([1, 2], 0, 0)
    params = {"max_depth": 1, "memory_limit": "8MB"}
    assert len(gb.cv(client, LARGE, n_workers="auto", params=params, num_boost_round=1, nfold=2)) == 1
    assert grants[2] == 1 < grants[-1]


def test_data_that_needs_more_workers_than_the_job_may_have_is_paged(client):
    report = train_within(client, "3MB")
    assert (len(report.workers), report.pages["disk"] > 0) == (3, True)
    assert "may not have that many" in report.sizing


def note_call(partition, folder):
    (folder / uuid4().hex).touch()
    return partition


@pytest.mark.parametrize(("is_shuffled", "further_calls"), [(False, 1), (True, 0)])
def test_a_dask_graph_is_not_computed_twice(client, costly, tmp_path, is_shuffled, further_calls):
    set_link(client, FAST)
    frame = dd.from_pandas(FRAME, 12)
    frame = frame.map_partitions(note_call, tmp_path, meta=frame._meta)
    frame = frame.shuffle("x0", shuffle_method="tasks") if is_shuffled else frame
    report = gb.train(client, frame, label="y", n_workers="auto", **OPTIONS).report
    assert len(list(tmp_path.iterdir())) == 12 + further_calls
    assert (len(report.workers), sum(report.rows_per_worker)) == (3, 2400)
    assert is_shuffled or "About 2,400 rows" in report.sizing


def test_a_filter_that_empties_the_sampled_partition_does_not_hide_the_rows(client):
    rows = dd.from_pandas(pd.DataFrame({"i": range(4000), "y": 1.0}), npartitions=4).query("i >= 3000")
    model = gb.train(client, rows, n_workers="auto", label="y", num_boost_round=1)
    assert "About 1,000 rows" in model.report.sizing


def test_no_more_workers_are_taken_than_there_are_partitions(client, costly, tmp_path):
    set_link(client, FAST)
    dd.from_pandas(FRAME, 2).to_parquet(tmp_path)
    report = gb.train(client, dd.read_parquet(tmp_path), label="y", n_workers="auto", **OPTIONS).report
    assert report.rows_per_worker == [1200, 1200]
    assert report.sizing.endswith("It has no more partitions.")


def test_a_search_runs_its_fits_side_by_side_whatever_the_link(client, costly, grants):
    set_link(client, SLOW)
    table = gb.cv(client, (X, Y), n_workers="auto", nfold=2, **OPTIONS)
    assert table.equals(gb.cv(None, (X, Y), nfold=2, **OPTIONS))
    estimator = gb.BoostingRegressor(client=client, n_workers="auto", n_estimators=2)
    search = gb.GridSearchCV(estimator, {"max_depth": [1, 2, 3]}, cv=2).fit(X, Y)
    assert "Side by side, 6 fits" in search.best_estimator_.model_.report.sizing
    tuned = gb.tune(client, (X[:200], Y[:200]), n_workers="auto", effort=1, folds=2, max_trees=10)
    assert (grants, len(tuned.report.workers)) == ([2, 3, 2], 2)


def test_a_submitted_job_keeps_what_pays_of_its_range(client):
    job = gb.submit(client, gb.train, dd.from_pandas(FRAME, 3), n_workers="auto", label="y", **OPTIONS)
    report = job.result().report
    assert (len(report.workers), report.sizing[:19]) == (1, "Chose 1 CPU worker.")
    with pytest.raises(gb.ReservationError, match="Only train"):
        gb.submit(client, print, n_workers="auto")


def test_too_many_workers_are_mentioned_once_and_only_if_the_loss_matters(client, monkeypatch):
    set_link(client, SLOW)
    monkeypatch.setattr(size_watch, "_TIMED_SECONDS", 0)
    monkeypatch.setattr(size_watch, "_SECONDS_BETWEEN_DECISIONS", 0)

    def warnings_of(rounds):
        options = {"num_boost_round": rounds, "callbacks": [lambda number, _: number == 59]}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            gb.train(client, (X, Y), n_workers=2, params={"max_depth": 2}, **options)
        return [str(one.message) for one in caught if "slower" in str(one.message)]

    (message,) = warnings_of(ENDLESS)
    assert "slower on 2 CPU workers than on 1" in message
    assert 'Pass n_workers=1, or "auto"' in message
    assert warnings_of(60) == []
    set_link(client, FAST)
    make_rows_costly(monkeypatch.setattr)
    assert warnings_of(ENDLESS) == []


def test_bad_sizes_are_refused(client):
    with pytest.raises(gb.ReservationError, match=r"n_gpus must be .* got 'all'"):
        gb.train(client, (X, Y), "all")
    with pytest.raises(gb.ReservationError, match="not both"):
        gb.train(client, (X, Y), "auto", n_workers=2)
    with pytest.raises(gb.ReservationError, match="GPU"):
        gb.train(client, (X, Y), "auto", timeout=5)
    with gb.reserve(client) as held, pytest.raises(gb.ReservationError, match="only through a Client"):
        gb.train(held, (X, Y), n_workers="auto")


def test_the_command_takes_auto_and_ranges(tmp_path):
    FRAME.to_parquet(path := tmp_path / "rows.parquet")

    def run(*words):
        common = ["train", str(path), "--label", "y", "--rounds", "1", "--out", str(tmp_path / "model.json")]
        return CliRunner().invoke(main, [*common, *words]).output

    assert "Chose this process" in run("--gpus", "auto")
    assert "--gpus 1-4 needs --scheduler" in run("--gpus", "1-4")
    assert "--elastic needs --scheduler" in run("--gpus", "auto", "--elastic")
    assert "--elastic needs a range" in run("--gpus", "2", "--elastic")
    assert "'4-1' is not a number" in run("--gpus", "4-1")


def test_a_report_that_was_pickled_before_it_had_these_fields_opens_whole():
    report = Report(["a"], [1], 0, "cpu", {"training": np.float64(1)})
    older = pickle.loads(pickle.dumps(report))
    del vars(older)["resizes"], vars(older)["sizing"]
    assert pickle.loads(pickle.dumps(older)) == report
