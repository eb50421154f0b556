"""LightGBM's names on the estimators, and in `cv` and `tune`."""

import pickle
from dataclasses import fields

import numpy as np
import pytest
from sklearn.base import clone

import gpuboost as gb
from gpuboost.engine.boosting import lightgbm_names
from gpuboost.engine.boosting.params import given_names
from gpuboost.estimators.keywords import BoostingKeywords
from tests.search.samples import AMOUNT, GRADE, IS_HIGH, QUERY, X, scores_of

THEIRS = {
    "num_leaves": 7,
    "colsample_bytree": 0.8,
    "subsample": 0.7,
    "subsample_freq": 1,
    "boosting_type": "gbdt",
    "min_split_gain": 0.5,
    "max_depth": -1,
    "objective": "binary",
    "verbose": -1,
}
OURS = {
    "max_leaves": 7,
    "grow_policy": "lossguide",
    "max_depth": 0,
    "colsample_bytree": 0.8,
    "subsample": 0.7,
    "gamma": 0.5,
}


@pytest.mark.parametrize("y", [IS_HIGH, GRADE], ids=["two", "three"])
def test_lightgbms_keywords_survive_cloning_and_give_the_model_of_ours(y):
    estimator = pickle.loads(pickle.dumps(clone(gb.BoostingClassifier(n_estimators=4, **THEIRS))))
    assert estimator.get_params().items() >= THEIRS.items()
    due = gb.BoostingClassifier(n_estimators=4, **OURS).fit(X, y)
    assert estimator.fit(X, y).model_.fingerprint == due.model_.fingerprint
    assert estimator.set_params(num_leaves=3).fit(X, y).model_.fingerprint != due.model_.fingerprint


def test_regression_predicts_as_lightgbm_does_from_its_own_get_params():
    theirs = pytest.importorskip("lightgbm").LGBMRegressor(n_estimators=5, num_leaves=6, n_jobs=1, verbose=-1)
    ours = gb.BoostingRegressor(**theirs.get_params()).fit(X, AMOUNT)
    np.testing.assert_allclose(ours.predict(X), theirs.fit(X, AMOUNT).predict(X), atol=1e-4)
    splits = theirs.feature_importances_
    np.testing.assert_allclose(ours.feature_importances_, splits / splits.sum(), atol=1e-6)


def test_a_search_takes_lightgbms_names():
    found, due = (
        gb.GridSearchCV(gb.BoostingClassifier(n_estimators=3, **params), grid, cv=2).fit(X, IS_HIGH)
        for params, grid in (
            (THEIRS | {"device_type": "cpu"}, {"lambda_l2": [0, 300], "num_leaves": [2, 9]}),
            (OURS, [{"reg_lambda": [one], "max_leaves": [2, 9]} for one in (0, 300)]),
        )
    )
    assert scores_of(found) == scores_of(due)
    assert len(set(found.cv_results_["mean_test_score"])) > 2


def test_objectives_and_metrics_are_translated():
    found = gb.BoostingRegressor(n_estimators=2, objective="quantile", alpha=0.2).fit(X, AMOUNT)
    due = gb.BoostingRegressor(n_estimators=2, objective="reg:quantileerror", quantile_alpha=0.2).fit(
        X, AMOUNT
    )
    assert found.model_.fingerprint == due.model_.fingerprint
    several = gb.BoostingClassifier(n_estimators=2, objective="multiclass", metric="multi_error")
    assert list(several.fit(X, GRADE, eval_set=[(X, GRADE)]).evals_result()["validation_0"]) == ["merror"]
    ranker = gb.BoostingRanker(n_estimators=2, objective="lambdarank", metric="ndcg@3")
    ranker.fit(X, GRADE, qid=QUERY, eval_set=[(X, GRADE)], eval_qid=[QUERY])
    assert ranker.score(X, GRADE, QUERY) == ranker.evals_result()["validation_0"]["ndcg@3"][-1]


def test_every_setting_that_lightgbm_names_has_a_keyword():
    keywords = {one.name for one in fields(BoostingKeywords)}
    assert set(lightgbm_names.NAMES.values()) <= keywords
    for name in keywords & set(lightgbm_names.NAMES):
        assert given_names({name: 1}) <= keywords


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"objective": "regression"}, "cannot use reg:squarederror"),
        ({"objective": "multiclassova"}, "The nearest is multi:softprob"),
        ({"boosting_type": "goss"}, "The nearest is sampling_method"),
        ({"subsample": 0.5, "subsample_freq": 5}, "draws rows for every tree"),
        ({"subsample_for_bin": 100}, "subsample_for_bin cannot be changed"),
        ({"min_split_gain": 1, "gamma": 2}, "two names"),
    ],
)
def test_what_differs_is_refused(params, message):
    with pytest.raises(gb.DataError, match=message):
        gb.BoostingClassifier(**params).fit(X, IS_HIGH)


def test_a_regressor_refuses_class_weights():
    with pytest.raises(gb.DataError, match="class_weight"):
        gb.BoostingRegressor(class_weight="balanced").fit(X, GRADE)


def test_cv_takes_lightgbms_names():
    found = gb.cv(None, (X, IS_HIGH), params=THEIRS, metrics="binary_error", num_boost_round=3)
    params = OURS | {"objective": "binary:logistic"}
    assert found.equals(gb.cv(None, (X, IS_HIGH), params=params, metrics="error", num_boost_round=3))


def test_tune_varies_nothing_that_lightgbms_names_have_fixed():
    params = {
        "application": "regression_l1",
        "num_leaves": 4,
        "bagging_fraction": 0.9,
        "bagging_freq": 1,
        "feature_fraction": 0.8,
        "lambda_l2": 2,
        "min_sum_hessian_in_leaf": 3,
        "shrinkage_rate": 0.3,
    }
    tuned = gb.TunedRegressor(params=params, folds=2, effort=2, max_trees=20).fit(X, AMOUNT)
    assert {name for one in tuned.leaderboard_["params"] for name in one} == {"colsample_bynode"}
    assert "mae" in tuned.leaderboard_
    assert tuned.model_.trees_to_dataframe().groupby("Tree").size().max() == 2 * 4 - 1
    with pytest.raises(gb.DataError, match="eta must be a number"):
        gb.tune(None, (X, AMOUNT), params={"shrinkage_rate": [0.1] * 5000})
