"""Refreshing a model's leaves on new rows, and weighted column sampling."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost as xgb
from sklearn.metrics import root_mean_squared_error

import gpuboost as gb
from gpuboost.data.binning import external_memory
from gpuboost.data.roles import resolve_roles
from gpuboost.engine.boosting.init_model import initial_model
from gpuboost.engine.boosting.refresh import RefreshLearner
from tests.fitting import boosting_job, fit_on_ranks
from tests.objectives.cases import CASES, VALUES, WEIGHT
from tests.samples import ID_FEATURES, frame_of_ids

REFRESH = {"process_type": "update", "updater": "refresh"}
OLD, NEW = frame_of_ids(2000), frame_of_ids(2000, 1)
NEW = NEW.assign(amount=2 * NEW.amount, shop=NEW.shop.mask(NEW.index < 100, "new"))


def dataset(rows):
    return gb.Dataset(rows, label="amount", features=ID_FEATURES)


@pytest.fixture(scope="module")
def model():
    return gb.train(None, dataset(OLD), params={"max_depth": 3, "device": "cpu"}, num_boost_round=6)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("squared", {"alpha": 3, "lambda": 9, "eta": 0.5}),
        ("squared", {"max_delta_step": 0.2, "num_parallel_tree": 2}),
        ("binary", {}),
        ("binary", {"refresh_leaf": False}),
        ("softmax", {}),
    ],
)
def test_leaves_covers_and_gains_are_xgboosts(name, more, device_name):
    case = CASES[name]
    params = {key: case.params[key] for key in case.params.keys() & {"objective", "num_class"}} | more
    first = gb.train(None, case.rows(slice(600)), params=params | {"max_depth": 3}, num_boost_round=4)
    rows = xgb.DMatrix(VALUES[600:], case.label[600:], weight=WEIGHT[600:])
    theirs = gb.load(xgb.train(params | REFRESH | {"nthread": 1}, rows, 4, xgb_model=first.get_booster()))
    params |= REFRESH | {"device": device_name}
    ours = gb.train(None, case.rows(slice(600, None)), params=params, init_model=first)
    np.testing.assert_allclose(ours.predict(VALUES, "margin"), theirs.predict(VALUES, "margin"), atol=1e-5)
    columns = ["Gain", "Cover"]
    np.testing.assert_allclose(*(one.trees_to_dataframe()[columns] for one in (ours, theirs)), 1e-4, 1e-4)
    assert (ours.fingerprint == first.fingerprint) == ("refresh_leaf" in more)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_the_rows_of_training_give_the_same_leaves_again(kind):
    data = (kind(VALUES), CASES["squared"].label)
    first = gb.train(None, data, num_boost_round=5)
    again = gb.train(None, data, params=REFRESH, init_model=first)
    np.testing.assert_allclose(again.predict(data[0]), first.predict(data[0]), atol=1e-5)


def test_the_splits_stay_and_evaluation_sets_are_scored_as_the_model_predicts(model, device_name, tmp_path):
    evals = {"old": dataset(OLD), "new": (data := dataset(NEW))}
    found = gb.train(None, data, params=REFRESH | {"device": device_name}, init_model=model, evals=evals)
    np.testing.assert_array_equal(found.predict(NEW, "leaf"), model.predict(NEW, "leaf"))
    for name, rows in {"old": OLD, "new": NEW}.items():
        error = root_mean_squared_error(rows.amount, found.predict(rows))
        assert found.history[name]["rmse"][5] == pytest.approx(error, rel=1e-5)
    assert error < 0.9 * root_mean_squared_error(NEW.amount, model.predict(NEW))
    found.save(tmp_path / "refreshed.json")
    assert gb.load(tmp_path / "refreshed.json").fingerprint == found.fingerprint


def test_any_ranks_pages_and_interruptions_give_one_model(model, monkeypatch, tmp_path):
    options = {"params": REFRESH | {"device": "cpu"}, "init_model": model}
    due = gb.train(None, dataset(NEW), **options)
    options["checkpoint"] = tmp_path / "saved"
    with pytest.raises(ZeroDivisionError):
        gb.train(None, dataset(NEW), callbacks=[lambda number, _: 1 / (number - 2) is None], **options)
    assert gb.train(None, dataset(NEW), **options).fingerprint == due.fingerprint

    monkeypatch.setattr(external_memory, "PAGE_ROWS", 300)
    job, cuts = boosting_job(REFRESH, 6, [resolve_roles(dataset(NEW))[0]]), [0, 410, 1500, 2000]
    job = replace(job, learner=RefreshLearner.of(replace(job.learner, init_model=initial_model(model))))

    def inputs_of(rank):  # The last rank has no rows.
        return [[(at, (NEW[cuts[at] : cuts[at + 1]],)) for at in range(3) if at % 2 == rank]]

    assert fit_on_ranks(job, 3, inputs_of).fingerprint_and_history[0] == due.fingerprint


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init_model": None}, "Pass one as `init_model=`"),
        ({"num_boost_round": 5}, "would drop the rest of init_model's 6"),
        ({"validation_fraction": 0.1}, "does not work with validation_fraction"),
        ({"params": REFRESH | {"monotone_constraints": {"x": 1}}}, "new leaves could break"),
        ({"params": {"process_type": "update"}}, "go together"),
        ({"params": {"updater": "refresh"}}, "go together"),
    ],
)
def test_what_refreshing_cannot_do_is_refused(model, options, message):
    with pytest.raises(gb.DataError, match=message):
        gb.train(None, dataset(NEW), **{"params": REFRESH, "init_model": model, **options})


def test_a_model_of_another_eta_is_not_refreshed_at_the_default():
    data = (VALUES, CASES["squared"].label)
    slow = gb.train(None, data, params={"eta": 0.05}, num_boost_round=5)
    forest = gb.train_forest(None, data, params={"n_estimators": 3, "max_depth": 3})
    for model, eta in ((slow, "0.05"), (forest, "1")):
        with pytest.raises(gb.DataError, match=f"look like those of eta={eta},"):
            gb.train(None, data, params=REFRESH, init_model=model)
    again = gb.train(None, data, params=REFRESH | {"learning_rate": 0.05}, init_model=slow)
    np.testing.assert_allclose(again.predict(VALUES), slow.predict(VALUES), atol=1e-5)


def test_cross_validation_does_not_refresh():
    with pytest.raises(gb.DataError, match="Only `train`"):
        gb.cv(None, dataset(NEW), params=REFRESH)


@pytest.mark.parametrize("scope", ["bytree", "bylevel", "bynode"])
def test_feature_weights_decide_which_features_are_drawn(scope, device_name):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 4)), columns=list("abcd"))

    def train(weights, device):
        params = {f"colsample_{scope}": 0.25, "feature_weights": weights, "max_depth": 2, "device": device}
        return gb.train(None, (rows, rows.sum(axis=1)), params=params, num_boost_round=60)

    found = train({"a": 0, "b": 8}, device_name)
    splits = found.importance("weight")
    assert "a" not in splits
    assert splits["b"] > 2 * (splits["c"] + splits["d"])
    for same in (np.array([0, 8, 1, 1]), pd.Series({"b": 8, "a": 0})):
        assert train(same, "cpu").fingerprint == found.fingerprint


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], "2 weights for 3 features"),
        ([1, -1, 1], "at least 0"),
        ([0, 0, 0], "all 0"),
        ({"f3": 1}, "not a feature"),
        ({0: 1}, "must be the features' names"),
        (2, "must be a list"),
    ],
)
def test_feature_weights_that_do_not_fit_are_refused(weights, message):
    with pytest.raises(gb.DataError, match=message):
        gb.train(None, (VALUES, VALUES[:, 0]), params={"feature_weights": weights})
