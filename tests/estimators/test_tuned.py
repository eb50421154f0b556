"""The tuned estimators, against `tune` and with scikit-learn's tools."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import gpuboost as gb
from tests.samples import ID_FEATURES, frame_of_ids

ROWS = frame_of_ids(600)
X = ROWS[ID_FEATURES]
PARAMS = {"max_depth": 3, "device": "cpu"}
QUICK = {"params": PARAMS, "folds": 2, "effort": 1, "max_trees": 30}


@pytest.mark.parametrize(
    ("kind", "label", "own"),
    [
        (gb.TunedRegressor, "amount", {"metric": "mae", "maximize": True, "effort": 2}),
        (gb.TunedClassifier, "grade", {"folds": 3}),
    ],
)
def test_an_estimator_has_the_model_of_tune(kind, label, own):
    fitted = kind(**QUICK | own, random_state=5).fit(X, ROWS[label], ROWS.weight, groups=ROWS["query"])
    data = gb.Dataset(X, label=ROWS[label], weight=ROWS.weight)
    due = gb.tune(None, data, groups=ROWS["query"], **QUICK | own | {"params": PARAMS | {"seed": 5}})
    assert fitted.model_.fingerprint == due.fingerprint
    np.testing.assert_array_equal(fitted.oof_predictions_, due.oof_predictions)
    assert fitted.leaderboard_.iloc[:, 0].equals(due.leaderboard.iloc[:, 0])


def test_the_kind_of_estimator_decides_whether_a_label_has_classes():
    classifier = gb.TunedClassifier(**QUICK).fit(X, ROWS.stars * 10)
    assert classifier.classes_.tolist() == [0, 10, 20, 30, 40]
    assert classifier.oof_predictions_.shape == classifier.decision_function(X).shape == (len(X), 5)
    assert gb.TunedRegressor(**QUICK).fit(X, ROWS.is_high).leaderboard_.columns[0] == "rmse"


def test_boosting_starts_from_the_base_margin():
    fitted = gb.TunedRegressor(**QUICK).fit(X, ROWS.amount, base_margin=ROWS.amount)
    np.testing.assert_allclose(fitted.oof_predictions_, ROWS.amount, atol=1e-5)


def test_a_column_of_groups_is_no_feature():
    rows = ROWS[["query", *ID_FEATURES]]
    fitted = gb.TunedRegressor(**QUICK).fit(rows, ROWS.amount, groups="query")
    assert fitted.model_.feature_names == ID_FEATURES
    assert (fitted.feature_importances_ > 0).tolist() == [False, True, True, True, True]
    assert fitted.feature_importances_.sum() == pytest.approx(1)
    assert fitted.score(rows, ROWS.amount) > 0.3


def test_a_pipeline_is_cloned_and_pickled_with_its_leaderboard_which_a_model_file_lacks(tmp_path):
    scaling = make_column_transformer((StandardScaler(), ["x"]), remainder="passthrough")
    pipeline = clone(make_pipeline(scaling.set_output(transform="pandas"), gb.TunedClassifier(**QUICK)))
    pipeline.fit(X, ROWS.is_high, tunedclassifier__groups=ROWS["query"])
    opened = pickle.loads(pickle.dumps(pipeline))
    assert opened.score(X, ROWS.is_high) > 0.7
    np.testing.assert_array_equal(opened.predict_proba(X), pipeline.predict_proba(X))
    assert opened[-1].leaderboard_.equals(pipeline[-1].leaderboard_)

    opened[-1].save_model(tmp_path / "model.json")
    opened[-1].load_model(tmp_path / "model.json")
    np.testing.assert_array_equal(opened.predict(X), pipeline.predict(X))
    assert not hasattr(opened[-1], "leaderboard_")
    assert not hasattr(opened[-1], "oof_predictions_")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"params": [1]}, "params must be a dict"),
        ({"params": {"random_state": 1}, "random_state": 2}, "Keep one"),
        ({"params": {"objective": "reg:gamma"}}, "has no classes"),
        ({"time_budget": "soon"}, "time_budget must be"),
    ],
)
def test_a_mistake_is_refused_and_leaves_the_estimator_unfitted(params, message):
    estimator = gb.TunedClassifier(**params)
    with pytest.raises(gb.DataError, match=message):
        estimator.fit(X, ROWS.grade)
    assert not hasattr(estimator, "n_features_in_")


def test_gpuboosts_searches_refuse_it():
    with pytest.raises(TypeError, match="is a search itself"):
        gb.GridSearchCV(gb.TunedRegressor(), {"effort": [1]}).fit(X, ROWS.amount)


@pytest.mark.parametrize("kind", [gb.TunedClassifier, gb.TunedRegressor])
@pytest.mark.parametrize(
    "name",
    [
        "dataframe_column_names_consistency",
        "dont_overwrite_parameters",
        "estimators_overwrite_params",
        "estimators_unfitted",
        "fit2d_1sample",
        "no_attributes_set_in_init",
        "set_params",
    ],
)
def test_the_quick_ones_of_scikit_learns_checks(kind, name):
    getattr(estimator_checks, f"check_{name}")(kind.__name__, kind(**QUICK))
