"""`tune` in one process."""

import logging
import pickle
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import TimeSeriesSplit

import gpuboost as gb
from gpuboost.cluster.client.submitted import CurrentJob
from gpuboost.model.io.files import model_data_of
from gpuboost.search import trial
from gpuboost.tuning import tuner
from gpuboost.tuning.blending import choose_weights, weighted_mean
from tests.samples import ID_FEATURES, frame_of_ids

ROWS, TEST = frame_of_ids(1500), frame_of_ids(3000, 1)
QUICK = {"eta": 0.3, "max_depth": 3, "device": "cpu"}


def dataset(label="amount", rows=ROWS, **roles):
    return gb.Dataset(rows, label=label, features=ID_FEATURES, **roles)


def tune(data=None, params=None, **options):
    options = {"folds": 2, "effort": 2, **options}
    return gb.tune(None, data or dataset(), params=QUICK | (params or {}), **options)


@pytest.fixture(scope="module")
def tuned():
    return gb.tune(None, dataset(), params={"device": "cpu", "eta": 0.1}, folds=3, effort=2)


def test_it_beats_train_by_taking_pairs_where_they_help(tuned):
    stopped = gb.train(
        None, dataset(), params={"eta": 0.1}, validation_fraction=0.2, early_stopping_rounds=20
    )
    errors = [root_mean_squared_error(TEST.amount, model.predict(TEST)) for model in (tuned, stopped)]
    assert errors[0] < 0.97 * errors[1]
    assert ["item", "colour"] in tuned.leaderboard.params.iloc[1]["category_pairs"]
    assert "category_pairs" in tuned.leaderboard.params["setting 2"]


def test_the_leaderboard_scores_the_out_of_fold_predictions(tuned):
    board = tuned.leaderboard
    assert board.index[0] == "blend"
    assert board.rmse.is_monotonic_increasing
    assert board.weight[1:].sum() == pytest.approx(1)
    assert board.rmse["blend"] == pytest.approx(root_mean_squared_error(ROWS.amount, tuned.oof_predictions))
    assert board.rmse["blend"] > root_mean_squared_error(TEST.amount, tuned.predict(TEST))
    assert not any("eta" in params for params in board.params)


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_xgboost_predicts_the_same_from_its_one_file(tuned, suffix, tmp_path):
    xgb = pytest.importorskip("xgboost")
    tuned.save(path := tmp_path / f"model.{suffix}")
    rows = TEST[:500].assign(shop=TEST.shop.mask(TEST.index < 50, "new"))
    found = xgb.Booster(model_file=path).predict(xgb.DMatrix(tuned.encode(rows), enable_categorical=True))
    np.testing.assert_allclose(found, tuned.predict(rows), atol=1e-5)
    assert gb.load(path).fingerprint == tuned.fingerprint


def test_it_explains_and_pickles_like_any_model(tuned):
    contributions = tuned.predict(TEST[:20], "contributions")
    assert contributions.shape == (20, len(ID_FEATURES) + 1)
    np.testing.assert_allclose(contributions.sum(axis=1), tuned.predict(TEST[:20]), atol=1e-4)
    assert set(tuned.importance()) == set(ID_FEATURES)
    copy = pickle.loads(pickle.dumps(tuned))
    assert copy.fingerprint == tuned.fingerprint
    assert copy.leaderboard.equals(tuned.leaderboard)
    np.testing.assert_array_equal(copy.oof_predictions, tuned.oof_predictions)


def test_it_bins_once_and_gives_one_model_on_any_device_and_threads(device_name, caplog):
    due = tune(dataset("grade", weight="weight"), fits_at_once=1)
    caplog.set_level(logging.DEBUG, "gpuboost")
    found = tune(dataset("grade", weight="weight"), {"device": device_name}, fits_at_once=2)
    assert caplog.text.count("Binned the data") == 1
    assert found.fingerprint == due.fingerprint
    np.testing.assert_array_equal(found.oof_predictions, due.oof_predictions)
    loss = log_loss(ROWS.grade, found.oof_predictions, sample_weight=ROWS.weight)
    assert found.leaderboard.mlogloss["blend"] == pytest.approx(loss, rel=1e-5)


def test_a_metric_that_rises_is_maximized():
    model = tune(dataset("is_high"), metric="auc")
    assert model.leaderboard.auc.is_monotonic_decreasing
    assert model.leaderboard.auc["blend"] == pytest.approx(roc_auc_score(ROWS.is_high, model.oof_predictions))


def test_constraints_hold_in_the_blend():
    model = tune(
        params={"monotone_constraints": {"x": 1}, "interaction_constraints": [["x"], ID_FEATURES[1:]]}
    )
    rises = np.diff([model.predict(TEST[:50].assign(x=x)) for x in np.linspace(-3, 3, 30)], axis=0)
    assert rises.min() >= 0
    assert rises.sum(axis=0).min() > 2
    np.testing.assert_allclose(rises, rises[:, :1].repeat(50, axis=1), atol=1e-4)


def test_with_folds_in_time_the_first_rows_have_no_prediction_and_later_labels_reach_no_earlier_fold():
    changed = ROWS.assign(amount=ROWS.amount.mask(ROWS.index >= 1000, -ROWS.amount))
    options = {"params": {"category_pairs": []}, "folds": TimeSeriesSplit(2), "effort": 1}
    due, found = (tune(dataset(rows=rows), **options).oof_predictions for rows in (ROWS, changed))
    assert np.isnan(due).tolist() == [True] * 500 + [False] * 1000
    np.testing.assert_array_equal(found[500:1000], due[500:1000])


def test_with_folds_in_time_the_model_follows_a_drift_to_its_end():
    time = np.arange(1500.0)
    label = time / 300 + np.random.default_rng(0).normal(0, 0.1, 1500)
    model = tune((time[:, None], label), folds=TimeSeriesSplit(3), effort=1)
    assert model.predict([[1500.0]]).item() == pytest.approx(5, abs=0.2)


def test_groups_are_judged_as_unseen():
    rows = ROWS.dropna()[[*ID_FEATURES, "amount"]]
    by_row, by_shop = (tune(dataset(rows=rows), groups=groups, effort=1) for groups in (None, rows.shop))
    assert by_shop.leaderboard.rmse["blend"] > by_row.leaderboard.rmse["blend"]
    raised = rows.assign(amount=rows.amount + 50 * (rows.shop == "s1"))
    model = tune(dataset(rows=raised), groups=rows.shop, effort=1)
    assert model.oof_predictions[rows.shop == "s1"].max() < 10


def test_it_ranks_with_whole_queries():
    model = tune(dataset("stars", group="query"), {"objective": "rank:ndcg"}, effort=1)
    assert np.corrcoef(model.predict(TEST), TEST.amount)[0, 1] > 0.6
    assert 0.8 < model.leaderboard.iloc[0, 0] < 1


@pytest.mark.parametrize("max_trees", [3, 100, 400])
def test_max_trees_bounds_the_model(max_trees):
    model = tune(dataset("grade"), max_trees=max_trees)
    assert max_trees / 4 < len(model_data_of(model).ensemble.trees) <= max_trees
    assert log_loss(TEST.grade, model.predict(TEST)) < log_loss(TEST.grade, np.full((len(TEST), 3), 1 / 3))


def test_a_time_budget_ends_the_search_and_its_fits_with_the_best_so_far(monkeypatch):
    ticks = count()  # Each look at this clock takes a second.
    clock = SimpleNamespace(monotonic=lambda: next(ticks), perf_counter=lambda: next(ticks))
    for module in ("gpuboost.tuning.tune", trial.__name__, tuner.__name__):
        monkeypatch.setattr(f"{module}.time", clock)
    short, long = (tune(effort=None, time_budget=budget, fits_at_once=1) for budget in (1, "2m"))
    assert short.leaderboard.rounds.tolist() == [32, 32]
    assert root_mean_squared_error(TEST.amount, short.predict(TEST)) < 0.8 * TEST.amount.std()
    assert 3 < len(long.leaderboard) < 12


def test_a_job_that_starts_again_keeps_the_fits_that_it_made_from_the_same_rows(tmp_path, monkeypatch):
    def as_job(rows, interrupted_after=None):
        job, fits = CurrentJob(), []
        job.files = tmp_path

        def counted(*arguments):
            if len(fits) == interrupted_after:
                raise KeyboardInterrupt
            fits.append(trial.run_trial(*arguments))
            return fits[-1]

        monkeypatch.setattr("gpuboost.tuning.tune.current_job", job)
        monkeypatch.setattr("gpuboost.search.worker.run_trial", counted)
        return tune(dataset("grade", rows), effort=1, fits_at_once=1), len(fits)

    due = tune(dataset("grade"), effort=1)
    with pytest.raises(KeyboardInterrupt):
        as_job(ROWS, interrupted_after=3)
    total = 4 + int((due.leaderboard.weight[1:] > 0).sum())
    for fits_left in (total - 3, 0):
        found, fits = as_job(ROWS)
        assert (found.fingerprint, fits) == (due.fingerprint, fits_left)
        np.testing.assert_array_equal(found.oof_predictions, due.oof_predictions)
    assert as_job(ROWS.assign(x=-ROWS.x))[1] > 4


@pytest.mark.parametrize("base_margin", [None, "x"])
def test_a_weighted_mean_of_models_predicts_the_mean_of_their_margins(base_margin):
    data = dataset("is_high", base_margin=base_margin)
    models = [gb.train(None, data, params=params, num_boost_round=4) for params in ({}, {"base_score": 0.1})]
    first, second = map(model_data_of, models)
    mean = weighted_mean([(0.25, first.ensemble), (0.75, second.ensemble)], base_margin is None)
    due = 0.25 * models[0].predict(TEST, "margin") + 0.75 * models[1].predict(TEST, "margin")
    np.testing.assert_allclose(
        gb.Model(replace(first, ensemble=mean)).predict(TEST, "margin"), due, atol=1e-5
    )


def test_weights_cancel_opposite_errors_as_far_as_the_size_allows():
    margins = [np.float32([[error]]) for error in (1, -3, 9)]
    assert choose_weights(margins, lambda one: abs(one.item()), [5, 5, 5], 10).tolist() == [0.75, 0.25, 0]
    assert choose_weights(margins, lambda one: abs(one.item()), [5, 5, 5], 9).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effort": 0}, "effort must be an integer from 1 to 100"),
        ({"time_budget": "soon"}, "time_budget must be a positive number of seconds"),
        ({"params": {"eta": [0.3] * 100}}, "eta must be a number, or a function"),
        ({"folds": 1}, "folds must be an integer of at least 2"),
        ({"max_trees": 2}, "one round has 3 trees"),
        ({"metric": "rmse"}, "does not fit multi:softprob"),
        ({"groups": "user"}, "user"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(gb.DataError, match=message):
        tune(dataset("grade"), **options)
