"""Our searches over a Pipeline, against scikit-learn's."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import randint
from sklearn import config_context, model_selection
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.exceptions import FitFailedWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import Ridge
from sklearn.metrics import make_scorer, mean_absolute_error, r2_score
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder

import gpuboost as gb
from tests.search.samples import AMOUNT, GRADE, QUERY, ROWS, WEIGHT, X, logged, scores_of

SMALL = {"n_estimators": 4, "max_depth": 3, "device": "cpu"}


def pipeline_of(transformer, model=None):
    return Pipeline([("first", transformer), ("model", model or gb.BoostingRegressor(**SMALL))])


def assert_like_scikit_learns(pipeline, grid, X, y, fit=None, kind="GridSearchCV", **options):
    ours, theirs = (
        getattr(home, kind)(pipeline, grid, **{"cv": 2, **options}).fit(X, y, **fit or {})
        for home in (gb, model_selection)
    )
    assert list(ours.cv_results_) == list(theirs.cv_results_)
    assert scores_of(ours) == scores_of(theirs)
    assert ours.best_index_ == theirs.best_index_
    np.testing.assert_array_equal(ours.predict(X), theirs.predict(X))
    return ours


class Recorder(TransformerMixin, BaseEstimator):
    """It drops the last column, which numbers the rows, and notes which of them it was fitted on."""

    fitted_on = None

    def __init__(self, scale=1):
        self.scale = scale

    def fit(self, X, y=None):
        self.fitted_on.append((self.scale, X[:, -1].astype(int).tolist()))
        self.factor_ = 1 / self.scale
        return self

    def transform(self, X):
        return X[:, :-1] * self.factor_


@pytest.fixture
def fitted_on(monkeypatch):
    monkeypatch.setattr(Recorder, "fitted_on", [])
    return Recorder.fitted_on


NUMBERED = np.column_stack([X, np.arange(ROWS)])


def test_text_classes_a_target_encoder_and_shuffled_folds(device_name):
    """The encoder's inner folds and the sample of rows both depend on the order of the rows."""
    frame, label = pd.DataFrame(X).add_prefix("x").astype({"x0": str}), pd.Series(list("abc")).take(GRADE)
    encoder = make_column_transformer((TargetEncoder(cv=KFold(2)), ["x0"]), remainder="passthrough")
    model = gb.BoostingClassifier(**SMALL | {"device": device_name}, subsample=0.7)
    search = assert_like_scikit_learns(
        pipeline_of(encoder, model),
        {"first__targetencoder__smooth": [1, 500], "model__n_estimators": [2, 5]},
        frame,
        label.reset_index(drop=True),
        cv=ShuffleSplit(2, train_size=0.6, test_size=0.2, random_state=0),
        scoring=["accuracy", "neg_log_loss"],
        refit="neg_log_loss",
        return_train_score=True,
    )
    restored = pickle.loads(pickle.dumps(search))
    np.testing.assert_array_equal(restored.predict_proba(frame), search.best_estimator_.predict_proba(frame))
    assert (list(restored.feature_names_in_), list(restored.classes_)) == (list(frame), list("abc"))


def test_transformers_see_only_training_rows_and_share_their_bins_only_when_equal(fitted_on, log):
    grid, folds = {"first__scale": [1, 2], "model__max_depth": [1, 2, 3]}, list(KFold(3).split(X))
    pipeline = pipeline_of(Recorder())
    search = gb.GridSearchCV(pipeline, grid, cv=folds).fit(NUMBERED, AMOUNT)
    due = [(scale, train.tolist()) for scale in (1, 2) for train, _ in folds]
    assert fitted_on == [*due, (search.best_params_["first__scale"], list(range(ROWS)))]
    assert len(logged(log, "Binned")) == len(fitted_on)
    assert not hasattr(pipeline[0], "factor_")


def test_fit_parameters_reach_their_steps_for_each_folds_rows():
    model = gb.BoostingRegressor(n_estimators=30, learning_rate=0.9, early_stopping_rounds=2, device="cpu")
    fit = {
        "groups": QUERY[:700],
        "first__sample_weight": WEIGHT[200:],
        "model__sample_weight": WEIGHT[:700],
        "model__eval_set": [(StandardScaler().fit_transform(X[700:]), AMOUNT[700:])],
        "model__verbose": False,
    }
    search = assert_like_scikit_learns(
        pipeline_of(StandardScaler(), model), {}, X[:700], AMOUNT[:700], fit, cv=GroupKFold(2)
    )
    assert search.best_estimator_[-1].best_iteration < 25


def test_candidates_that_share_rounds_stop_early_each_by_itself(tmp_path):
    model = gb.BoostingRegressor(learning_rate=0.9, early_stopping_rounds=2, validation_fraction=0.3)
    pipeline = pipeline_of(PCA(), model).set_params(memory=str(tmp_path))
    assert_like_scikit_learns(pipeline, {"model__n_estimators": [1, 3, 40]}, X, AMOUNT)


def test_metadata_routing_gives_weights_to_those_that_request_them():
    with config_context(enable_metadata_routing=True):
        pipeline = pipeline_of(
            StandardScaler().set_fit_request(sample_weight=False),
            gb.BoostingRegressor(**SMALL).set_fit_request(sample_weight="for_trees"),
        )
        scoring = {
            "r2": make_scorer(r2_score).set_score_request(sample_weight="for_scores"),
            "mae": make_scorer(mean_absolute_error).set_score_request(sample_weight=False),
        }
        fit = {"for_trees": WEIGHT, "for_scores": WEIGHT[::-1], "groups": QUERY}
        for one in (scoring, scoring["r2"]):
            assert_like_scikit_learns(pipeline, {}, X, AMOUNT, fit, scoring=one, refit="r2", cv=GroupKFold(2))


def test_steps_can_be_replaced_and_pipelines_nested():
    inner = pipeline_of("passthrough")
    forest = gb.RandomForestRegressor(3, max_depth=3, device="cpu")
    grid = [
        {"pipeline__first": ["passthrough", PCA(2)], "pipeline__model__max_depth": [1, 3]},
        {"pipeline__model": [forest], "pipeline__model__n_estimators": [2, 4]},
    ]
    assert_like_scikit_learns(make_pipeline(StandardScaler(), inner), grid, X, AMOUNT)


def test_a_random_search_over_documents():
    documents = [" ".join(f"w{column}{value:.0f}" for column, value in enumerate(row)) for row in X]
    grid = {"first__max_features": randint(5, 40), "model__num_leaves": [3, 8]}
    pipeline = pipeline_of(TfidfVectorizer(), gb.BoostingClassifier(**SMALL))
    options = {"kind": "RandomizedSearchCV", "n_iter": 3, "random_state": 0}
    assert_like_scikit_learns(pipeline, grid, documents, GRADE.tolist(), **options)


@pytest.mark.parametrize("resource", ["rounds", "rows"])
def test_halving_ends_with_the_full_fit(resource, fitted_on):
    pipeline = pipeline_of(Recorder(), gb.BoostingRegressor(n_estimators=10, device="cpu"))
    split = [(np.arange(800), np.arange(800, ROWS))]
    search = gb.GridSearchCV(pipeline, {"model__max_depth": [1, 2, 3]}, cv=split, halving=resource, factor=2)
    search.fit(NUMBERED, AMOUNT)
    assert [len(rows) for _, rows in fitted_on] == [400 if resource == "rows" else 800, 800, ROWS]
    alone = pipeline.set_params(**search.best_params_).fit(NUMBERED[:800], AMOUNT[:800])
    assert search.best_score_ == alone.score(NUMBERED[800:], AMOUNT[800:])


def test_a_transformer_that_fails_costs_only_its_own_candidates():
    search = gb.GridSearchCV(
        pipeline_of(SelectKBest(f_regression)), {"first__k": [-1, 2]}, cv=2, error_score=-7
    )
    with pytest.warns(FitFailedWarning, match="(?s)2 of 4 fits.*'k' parameter"):
        search.fit(X, AMOUNT)
    assert search.cv_results_["mean_test_score"][0] == -7 < search.best_score_
    with pytest.raises(ValueError, match="'k' parameter"):
        search.set_params(error_score="raise").fit(X, AMOUNT)


@pytest.mark.parametrize(
    ("grid", "fit", "error", "message"),
    [
        ({"model": [Ridge()]}, {}, TypeError, "got a Ridge"),
        ({"model": [gb.BoostingRegressor()]}, {}, gb.DataError, "device holds for the whole search"),
        ({"model__n_gpus": [1]}, {}, gb.DataError, "n_gpus holds for the whole search"),
        ({"max_depth": [1]}, {}, ValueError, "Invalid parameter 'max_depth'"),
        ({}, {"sample_weight": WEIGHT}, ValueError, "stepname__parameter"),
        ({}, {"model__init_model": "a.json"}, gb.DataError, "cannot pass on `init_model=`"),
        ({"model__early_stopping_rounds": [1]}, {}, gb.DataError, "needs rows to watch"),
        ({"model__early_stopping_rounds": [1]}, {"model__eval_set": [(X, AMOUNT)]}, gb.DataError, "held-out"),
    ],
)
def test_bad_arguments_are_explained(grid, fit, error, message):
    with pytest.raises(error, match=message):
        gb.GridSearchCV(pipeline_of(StandardScaler()), grid, cv=2).fit(X, AMOUNT, **fit)
