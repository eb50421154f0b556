"""Searches and kept data on real workers. The tests that kill some come last."""

import gc
import os
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import dask.array as da
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from sklearn import model_selection
from sklearn.decomposition import PCA
from sklearn.exceptions import FitFailedWarning
from sklearn.pipeline import make_pipeline

import gpuboost as gb
from gpuboost.engine.binned_dataset import BinnedDataset
from gpuboost.search import trial_queue
from tests.clusters import eventually, start_cluster
from tests.search.samples import AMOUNT, GRADE, QUERY, X, fingerprint, logged, scores_of

pytestmark = pytest.mark.filterwarnings("ignore:One or more of the test scores")
GRID = {"max_depth": [2, 4], "subsample": [0.6, 1]}


@pytest.fixture(scope="module")
def client():
    with start_cluster(0, plain=4) as cluster, cluster.client() as client:
        yield client


def search(client, workers, data=(X, AMOUNT), grid=GRID, params=None, **options):
    params = {"n_estimators": 4, **(params or {})}
    estimator = gb.BoostingRegressor(client=client, n_workers=workers, **params)
    return gb.GridSearchCV(estimator, grid, cv=2, **options).fit(*data)


def squared(label, margin):
    return margin - label, np.ones_like(margin)


def count_kept():
    return sum(isinstance(one, BinnedDataset) and bool(one.binned) for one in gc.get_objects())


def kept_on(client, workers):
    return sum(client.run(count_kept, workers=workers).values())


@pytest.mark.parametrize(("workers", "per_fit", "copies"), [(3, None, 3), (4, 2, 2), (3, 3, 1)])
def test_scores_do_not_depend_on_the_workers_or_the_gangs(client, log, workers, per_fit, copies):
    due = search(None, 1, return_train_score=True)
    log.clear()
    found = search(client, workers, workers_per_fit=per_fit, return_train_score=True)
    assert scores_of(found) == scores_of(due)
    assert found.best_estimator_.model_.fingerprint == due.best_estimator_.model_.fingerprint
    assert len(found.best_estimator_.model_.report.workers) == workers // copies
    assert len(logged(log, "Binned")) == copies


def test_dask_collections_give_the_trees_of_the_same_rows_in_memory(client):
    lazy = da.from_array(X, (130, -1)), da.from_array(AMOUNT, 130)
    found = search(client, 4, lazy, scoring=fingerprint, workers_per_fit=2)
    assert scores_of(found) == scores_of(search(None, 1, scoring=fingerprint))


def test_cv_keeps_queries_whole_across_ranks_and_stops_early_alike(client):
    frame = pd.DataFrame(X).add_prefix("x").assign(grade=GRADE, query=QUERY)
    params = {"objective": "rank:ndcg", "subsample": 0.7, "max_depth": 2}
    cv = partial(gb.cv, params=params, early_stopping_rounds=2, num_boost_round=30)
    lazy, local = (gb.Dataset(one, label="grade", group="query") for one in (dd.from_pandas(frame, 7), frame))
    assert cv(client, lazy, n_workers=4, workers_per_fit=2).equals(cv(None, local, n_workers=1))


def test_cvs_predictions_are_in_the_rows_order_on_any_workers(client):
    cv = partial(gb.cv, early_stopping_rounds=2, num_boost_round=30, return_predictions=True)
    lazy = da.from_array(X, (130, -1)), da.from_array(AMOUNT, 130)
    found = cv(client, lazy, n_workers=4, workers_per_fit=2)[1]
    np.testing.assert_array_equal(found, cv(None, (X, AMOUNT), n_workers=1)[1])


def test_a_pipelines_folds_share_one_reservation(client):
    held = set()

    def scored(pipeline, X, y):
        held.add(tuple(one["id"] for one in gb.status(client)["running"]))
        return pipeline.score(X, y)

    def fitted(client, workers, data, **options):
        pipeline = make_pipeline(
            PCA(), gb.BoostingRegressor(n_estimators=3, client=client, n_workers=workers)
        )
        grid = {"pca__n_components": [2, 4], "boostingregressor__max_depth": [2, 4]}
        return gb.GridSearchCV(pipeline, grid, cv=2, **options).fit(*data)

    lazy = da.from_array(X, (130, -1)), da.from_array(AMOUNT, 130)
    found = fitted(client, 4, lazy, workers_per_fit=2, scoring=scored)
    assert scores_of(found) == scores_of(fitted(None, 1, (X, AMOUNT)))
    assert len(found.best_estimator_[-1].model_.report.workers) == 2
    assert [len(ids) for ids in held] == [1]


def test_data_that_one_worker_would_page_runs_on_gangs(client, log):
    features = np.random.default_rng(0).integers(0, 9, (30_000, 100)).astype(np.float32)
    data, params = (features, features[:, 0] * features[:, 1]), {"max_depth": 2, "n_estimators": 2}
    found = search(client, 4, data, {}, params | {"memory_limit": "5MB"})
    report = found.best_estimator_.model_.report
    assert (len(report.workers), report.pages["disk"], len(logged(log, "Binned"))) == (2, 0, 2)
    assert scores_of(found) == scores_of(search(None, 1, data, {}, params))


def test_a_candidate_that_fails_on_one_rank_of_a_gang_does_not_end_the_search(client, log):
    def breaks_on_one_rank(label, margin):
        if (label == AMOUNT[-1]).any() or (label == AMOUNT[0]).any():
            raise ZeroDivisionError
        return squared(label, margin)

    with pytest.warns(FitFailedWarning, match="(?s)2 of 4 fits.*ZeroDivisionError"):
        found = search(client, 4, grid={"objective": [breaks_on_one_rank, squared]}, workers_per_fit=2)
    assert len(logged(log, "Binned")) <= 2
    assert found.best_score_ == search(None, 1, grid={"objective": [squared]}).best_score_


def test_forests_on_gangs_and_their_out_of_bag_refit_stay_in_one_reservation(client):
    def fitted(client, workers, **options):
        forest = gb.RandomForestRegressor(20, max_depth=3, oob_score=True, client=client, n_workers=workers)
        return gb.GridSearchCV(forest, {"max_features": [2, 5]}, cv=2, **options).fit(X, AMOUNT)

    found, due = fitted(client, 4, workers_per_fit=2), fitted(None, 1)
    assert scores_of(found) == scores_of(due)
    assert found.best_estimator_.oob_score_ == due.best_estimator_.oob_score_
    assert (found.best_estimator_.client, found.best_estimator_.n_workers) == (client, 4)


def test_data_that_differs_between_loadings_is_refused(client):
    noisy = da.from_array(X, -1).map_blocks(lambda block: np.float32(np.random.default_rng().normal(block)))
    with pytest.raises(gb.DataError, match="differed from one loading to the next"):
        search(client, 2, (noisy, da.from_array(AMOUNT, -1)))


def test_an_optuna_study_bins_once_and_release_frees_the_data(client):
    optuna = pytest.importorskip("optuna")
    data, test, binned = (X[:600], AMOUNT[:600]), (X[600:], AMOUNT[600:]), []
    with gb.reserve(client, n_workers=2) as held:

        def objective(trial):
            params = {
                "max_depth": trial.suggest_int("max_depth", 1, 8),
                "eta": trial.suggest_float("eta", 0, 1),
            }
            train = partial(gb.train, data=data, params=params, evals={"test": test}, num_boost_round=4)
            model = train(held, keep_data=True)
            binned.append(model.report.seconds["binning"] > 0)
            assert model.history == train(None, n_workers=1).history
            return model.history["test"]["rmse"][-1]

        optuna.create_study(sampler=optuna.samplers.RandomSampler(0)).optimize(objective, n_trials=4)
        assert binned == [True, False, False, False]
        assert kept_on(client, held.workers) == 2
    eventually(lambda: kept_on(client, held.workers) == 0)


def test_kept_data_is_never_stale(client, tmp_path, log):
    features, label, path = X.copy(), AMOUNT.copy(), tmp_path / "rows.parquet"

    def is_binned_anew(data, label=None, **params):
        train = partial(gb.train, data=data, label=label, params=params, num_boost_round=2)
        model = train(held, keep_data=True)
        assert model.fingerprint == train(None, n_workers=1).fingerprint
        return model.report.seconds["binning"] > 0

    with gb.reserve(client, n_workers=1) as held:
        assert is_binned_anew((features, label))
        assert not is_binned_anew((features.copy(), label), objective=None, subsample=0.5)
        features[7, 0] += 1
        assert is_binned_anew((features, label))
        label[:] = GRADE
        assert is_binned_anew((features, label))
        assert is_binned_anew((features, label), max_bin=4)
        assert is_binned_anew((features, label), max_bin=4, objective="multi:softprob")
        for sign in (1, -1):
            pd.DataFrame(X).add_prefix("x").assign(y=sign * AMOUNT).to_parquet(path)
            assert [is_binned_anew(path, "y") for _ in range(2)] == [True, False]
        for keeps in (True, True, False):
            gb.cv(held, (X, AMOUNT), num_boost_round=2, keep_data=keeps)
        assert (len(logged(log, "Binned")), kept_on(client, held.workers)) == (2, 0)


def test_kept_pages_on_disk_serve_later_jobs_also_after_a_failed_one(client):
    def broken(label, margin):
        raise ZeroDivisionError

    features = np.random.default_rng(0).integers(0, 9, (30_000, 120)).astype(np.float32)
    train = partial(gb.train, data=(features, features[:, 0] * features[:, 1]), num_boost_round=2)
    with gb.reserve(client, n_workers=1) as held:
        kept = partial(train, held, keep_data=True)
        models = [kept(params={"max_depth": depth, "memory_limit": "4MB"}) for depth in (2, 3)]
        assert [one.report.seconds["binning"] > 0 for one in models] == [True, False]
        with pytest.raises(ZeroDivisionError):
            kept(params={"objective": broken, "memory_limit": "4MB"})
        models.append(kept(params={"max_depth": 3, "memory_limit": "4MB"}))
    assert models[1].report.pages["disk"] > 0
    assert {one.fingerprint for one in models[1:]} == {
        train(None, n_workers=1, params={"max_depth": 3}).fingerprint
    }


def test_scikit_learns_search_reserves_for_each_fit(client):
    estimator = gb.BoostingRegressor(client=client, n_workers=1, n_estimators=4)
    with joblib.parallel_config(backend="threading"):
        found = model_selection.GridSearchCV(estimator, GRID, cv=2, n_jobs=2).fit(X, AMOUNT)
    assert scores_of(found) == scores_of(search(None, 1))


def test_dask_mls_search_fits_in_its_own_tasks(client):
    dask_ml = pytest.importorskip("dask_ml.model_selection")
    estimator = gb.BoostingRegressor(n_estimators=4, n_jobs=1)
    with Client(client.scheduler.address) as default, gb.reserve(default, n_workers=2):
        found = dask_ml.GridSearchCV(estimator, GRID, cv=2).fit(X, AMOUNT)
    due = search(None, 1)
    assert found.cv_results_["mean_test_score"] == pytest.approx(due.cv_results_["mean_test_score"])
    assert found.best_estimator_.model_.fingerprint == due.best_estimator_.model_.fingerprint


class Witness:
    """An objective that notes each round. Once three workers are in their sixth, one of them dies."""

    def __init__(self, folder, name):
        self.folder, self.__name__ = folder, name

    def __call__(self, label, margin):
        with open(self.folder / "rounds", "a") as notes:
            notes.write(f"{os.getpid()} {self.__name__}-{label[0]}\n")
        victim = self.folder / "victim"
        if self.rounds_by_worker()[str(os.getpid())] == 6 and not victim.is_symlink():
            eventually(lambda: victim.is_symlink() or [*self.rounds_by_worker().values()] == [6] * 3, 120)
            with suppress(FileExistsError):
                victim.symlink_to(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(1)  # So that the news finds this fit unfinished.
        return squared(label, margin)

    def notes(self):
        return [line.split() for line in (self.folder / "rounds").read_text().splitlines()]

    def rounds_by_worker(self):
        return Counter(worker for worker, _ in self.notes())


def test_a_killed_worker_costs_only_the_fit_that_it_was_running(client, log, tmp_path):
    witnesses = [Witness(tmp_path, name) for name in "abc"]
    found = search(client, 3, grid={"objective": witnesses}, params={"n_estimators": 10}, refit=False)
    assert len(logged(log, "Binned")) == 4  # The survivors have kept theirs.
    victim, notes = os.readlink(tmp_path / "victim"), witnesses[0].notes()
    (lost,) = {fit for worker, fit in notes if worker == victim}
    rounds = Counter(fit for _, fit in notes)
    assert rounds.pop(lost) == 6 + 10
    assert len(rounds) == 5
    assert max(rounds.values()) <= 1 + 10  # The round in hand is done again.
    plain = {"n_estimators": 10, "objective": squared}
    assert set(found.cv_results_["mean_test_score"]) == {search(None, 1, grid={}, params=plain).best_score_}


def test_a_candidate_that_kills_its_workers_is_given_up(client, monkeypatch):
    def deadly(label, margin):
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(trial_queue, "_MAX_WORKER_DEATHS", 2)
    estimator = gb.BoostingRegressor(client=client, n_workers=1, n_estimators=2)
    split = [(np.arange(600), np.arange(600, 900))]
    with pytest.warns(FitFailedWarning, match="Worker after worker died"):
        found = gb.GridSearchCV(estimator, {"objective": [deadly, None]}, cv=split).fit(X, AMOUNT)
    assert found.best_params_ == {"objective": None}
