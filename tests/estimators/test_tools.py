"""The estimators with XGBoost, shap and ONNX Runtime, and XGBoost's rarer parameters."""

import sys

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.exceptions import NotFittedError

import gpuboost as gb
from tests.search.samples import AMOUNT, GRADE, IS_HIGH, QUERY, X

TABLE = pd.DataFrame(X).add_prefix("x").astype({"x2": str})
REFRESH = {"process_type": "update", "updater": "refresh"}


@pytest.fixture(
    scope="module",
    params=[
        gb.BoostingClassifier(n_estimators=3, missing=7),
        gb.RandomForestClassifier(3, max_depth=4),
        gb.TunedClassifier(folds=2, effort=1, max_trees=12),
    ],
    ids=lambda one: type(one).__name__,
)
def fitted(request):
    return request.param.fit(TABLE, GRADE)


def test_the_booster_has_the_same_margins(fitted):
    xgboost = pytest.importorskip("xgboost")
    rows = xgboost.DMatrix(fitted.model_.encode(TABLE), enable_categorical=True)
    found = fitted.get_booster().predict(rows, output_margin=True)
    np.testing.assert_allclose(found, fitted.predict(TABLE, output_margin=True), atol=1e-5)


def test_the_explainer_adds_up_to_the_margins(fitted):
    pytest.importorskip("shap")
    found = fitted.explainer()(TABLE)
    total = found.values.sum(axis=1) + found.base_values
    np.testing.assert_allclose(total, fitted.predict(TABLE, output_margin=True), atol=1e-5)


def test_onnx_gives_the_classes_and_probabilities(fitted):
    session = pytest.importorskip("onnxruntime").InferenceSession(fitted.to_onnx().SerializeToString())
    values, classes = session.run(["value", "class"], {name: TABLE[name].to_numpy() for name in TABLE})
    np.testing.assert_allclose(values, fitted.predict_proba(TABLE), atol=1e-5)
    np.testing.assert_array_equal(classes, fitted.predict(TABLE))


def test_loading_and_continuing_an_estimator_need_no_xgboost(fitted, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    assert gb.load(fitted).fingerprint == fitted.model_.fingerprint
    if isinstance(fitted, gb.BoostingClassifier):
        later = gb.train(None, (TABLE, GRADE), init_model=fitted, num_boost_round=1)
        assert later.num_boosted_rounds == 4
        with pytest.raises(gb.DataError, match="has no model yet"):
            gb.load(gb.BoostingClassifier())


def test_an_unfitted_estimator_says_so():
    estimator = gb.BoostingRegressor()
    assert not hasattr(estimator, "intercept_")
    for method in (estimator.get_booster, estimator.explainer, estimator.to_onnx):
        with pytest.raises(NotFittedError):
            method()


def test_the_exports_follow_a_later_change_of_missing():
    pytest.importorskip("shap")
    estimator = gb.BoostingRegressor(n_estimators=3).fit(X, AMOUNT)
    due = estimator.predict(np.where(X == 0, np.nan, X))
    assert (due != estimator.predict(X)).any()
    explained = estimator.set_params(missing=0).explainer()(X)
    np.testing.assert_allclose(explained.values.sum(axis=1) + explained.base_values, due, atol=1e-5)
    session = pytest.importorskip("onnxruntime").InferenceSession(estimator.to_onnx().SerializeToString())
    np.testing.assert_allclose(session.run(["value"], {"X": X})[0], due, atol=1e-5)


def test_shaps_own_explainer_takes_the_booster_but_not_the_estimator():
    shap, _ = pytest.importorskip("shap"), pytest.importorskip("xgboost")
    estimator = gb.BoostingRegressor(n_estimators=3).fit(X, AMOUNT)
    found = shap.Explainer(estimator.get_booster())(X[:20])
    np.testing.assert_allclose(found.values, estimator.explainer()(X[:20]).values, atol=1e-5)
    with pytest.raises(TypeError, match="not callable"):
        shap.Explainer(estimator)


def test_a_rankers_explainer_takes_rows_with_their_qid():
    pytest.importorskip("shap")
    rows = TABLE.assign(qid=QUERY)
    ranker = gb.BoostingRanker(n_estimators=2).fit(rows, GRADE, feature_weights=[1, 2, 3, 4, 5])
    assert ranker.explainer()(rows).feature_names == list(TABLE)


@pytest.mark.parametrize(
    ("kind", "y", "params"),
    [
        ("Regressor", AMOUNT, {}),
        ("Regressor", np.column_stack([AMOUNT, GRADE]), {}),
        ("Regressor", GRADE, {"objective": "count:poisson"}),
        ("Classifier", IS_HIGH, {}),
        ("Classifier", IS_HIGH, {"base_score": 0.25}),
    ],
)
def test_the_intercept_is_xgboosts(kind, y, params):
    theirs = getattr(pytest.importorskip("xgboost"), f"XGB{kind}")(n_estimators=1, n_jobs=1, **params)
    found = getattr(gb, f"Boosting{kind}")(n_estimators=1, **params).fit(X, y).intercept_
    np.testing.assert_allclose(found, theirs.fit(X, y).intercept_, atol=1e-4, strict=True)


def test_the_intercepts_of_classes_are_margins_that_differ_from_xgboosts_by_a_constant():
    theirs = pytest.importorskip("xgboost").XGBClassifier(n_estimators=1, n_jobs=1).fit(X, GRADE)
    ours = gb.BoostingClassifier(n_estimators=1, learning_rate=0).fit(X, GRADE)
    np.testing.assert_array_equal(ours.intercept_, ours.decision_function(X)[0])
    np.testing.assert_allclose(softmax(ours.intercept_), softmax(theirs.intercept_), atol=1e-5)


def test_feature_weights_come_from_the_constructor_or_from_fit():
    params, weights = {"n_estimators": 4, "colsample_bynode": 0.4}, np.array([1, 1, 1, 1, 30])
    due = gb.BoostingRegressor(**params, feature_weights=weights).fit(TABLE, AMOUNT)
    plain = gb.BoostingRegressor(**params)
    for given in (weights.tolist(), dict(zip(TABLE, weights, strict=True))):
        assert plain.fit(TABLE, AMOUNT, feature_weights=given).model_.fingerprint == due.model_.fingerprint
    assert plain.fit(TABLE, AMOUNT).model_.importance("weight")["x4"] < due.model_.importance("weight")["x4"]
    search = gb.GridSearchCV(plain, {"feature_weights": [weights]}, cv=2).fit(TABLE, AMOUNT)
    assert search.best_estimator_.model_.fingerprint == due.model_.fingerprint
    with pytest.raises(gb.DataError, match="both given"):
        due.fit(TABLE, AMOUNT, feature_weights=weights)


@pytest.mark.parametrize("refresh_leaf", [None, False, 1])
def test_an_estimator_refreshes_the_leaves_of_another(refresh_leaf):
    first = gb.BoostingClassifier(n_estimators=3).fit(X[:500], GRADE[:500])
    refresher = gb.BoostingClassifier(**REFRESH, refresh_leaf=refresh_leaf)
    found = refresher.fit(X[500:], GRADE[500:], xgb_model=first)
    params = REFRESH | {"refresh_leaf": refresh_leaf}
    due = gb.train(None, (X[500:], GRADE[500:]), params=params, init_model=first.model_)
    assert found.model_.fingerprint == due.fingerprint
    assert (due.fingerprint == first.model_.fingerprint) == (refresh_leaf is False)
    np.testing.assert_array_equal(found.apply(X), first.apply(X))


def test_a_search_cannot_refresh():
    with pytest.raises(gb.DataError, match="Only `train` and an estimator's `fit`"):
        gb.GridSearchCV(gb.BoostingRegressor(**REFRESH), {}, cv=2).fit(X, AMOUNT)
