"""The classes that users' pickles name stay where those pickles look for them, and open them."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone

import gpuboost as gb


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("gpuboost.model.model", "Model"),
        ("gpuboost.model.report", "Report"),
        ("gpuboost.data.dataset", "Dataset"),
        ("gpuboost.estimators.boosting", "BoostingClassifier"),
        ("gpuboost.estimators.boosting", "BoostingRegressor"),
        ("gpuboost.estimators.ranking", "BoostingRanker"),
        ("gpuboost.estimators.forest", "RandomForestClassifier"),
        ("gpuboost.estimators.forest", "RandomForestRegressor"),
        ("gpuboost.estimators.search.searches", "GridSearchCV"),
        ("gpuboost.estimators.search.searches", "RandomizedSearchCV"),
        ("gpuboost.estimators.tuned", "TunedClassifier"),
        ("gpuboost.estimators.tuned", "TunedRegressor"),
        ("gpuboost.estimators.placed", "LeftBehind"),
    ],
)
def test_a_class_that_released_pickles_name_is_still_in_its_module(module, name):
    assert pickle.loads(f"c{module}\n{name}\n.".encode()).__module__ == module


@pytest.mark.parametrize("kind", [gb.BoostingClassifier, gb.BoostingRegressor, gb.BoostingRanker])
def test_an_estimator_pickled_before_a_parameter_existed_has_its_default(kind):
    older, X = kind(n_estimators=2), np.arange(40.0).reshape(20, 2)
    for name in (
        "min_child_samples",
        "class_weight",
        "category_statistics",
        "category_smoothing",
        "category_pairs",
        "validation_fraction",
    ):
        vars(older).pop(name, None)
    opened = pickle.loads(pickle.dumps(older))
    assert repr(opened) == f"{kind.__name__}(n_estimators=2)"
    assert clone(opened).get_params()["min_child_samples"] is None
    queries = {"qid": np.zeros(20)} if kind is gb.BoostingRanker else {}
    assert opened.fit(X, X[:, 0] > 9, **queries).model_.num_boosted_rounds == 2
