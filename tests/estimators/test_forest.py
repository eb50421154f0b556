"""The forests' own methods and attributes."""

import dask.array as da
import numpy as np
import pytest
from sklearn import ensemble, metrics

import gpuboost as gb
from tests.engine.forest.growing import coarse_rows

VALUES, SIGNAL, _ = coarse_rows(600)
GRADES = np.array(["low", "mid", "top"])[np.digitize(SIGNAL, [0, 1])]


@pytest.mark.parametrize("name", ["RandomForestClassifier", "RandomForestRegressor"])
def test_the_parameters_and_their_defaults_are_scikit_learns(name):
    ours, theirs = (getattr(module, name)().get_params() for module in (gb, ensemble))
    placement = {"client", "n_gpus", "n_workers", "elastic", "request"}
    only_ours = placement | {"max_bin", "replicate", "multi_strategy", "device", "memory_limit"}
    assert {key for key, _ in ours.items() - theirs.items()} - {"categorical_features"} == only_ours
    assert getattr(gb, name)(7).n_estimators == 7


def test_out_of_bag_predictions_are_the_mean_of_just_the_trees_that_lack_the_row():
    # A full tree gives a row that it drew that row's own label, and any other row another's.
    forest = gb.RandomForestRegressor(30, oob_score=True).fit(VALUES, SIGNAL)
    trees = forest.model_._model_data.ensemble.trees
    by_tree = 30 * trees.value[forest.apply(VALUES) + trees.starts[:-1]]
    expected = np.ma.masked_array(by_tree, np.isclose(by_tree, SIGNAL[:, None], 3e-7, 1e-9)).mean(axis=1)
    np.testing.assert_allclose(forest.oob_prediction_, expected, atol=1e-5)
    assert forest.oob_score_ == pytest.approx(metrics.r2_score(SIGNAL, expected), abs=1e-5)


@pytest.mark.parametrize("label", [GRADES, SIGNAL > 0.5])
def test_a_classifiers_out_of_bag_score_is_near_scikit_learns_and_may_be_a_custom_function(label):
    forest = gb.RandomForestClassifier(60, oob_score=True).fit(VALUES, label)
    predicted = forest.classes_[forest.oob_decision_function_.argmax(axis=1)]
    theirs = ensemble.RandomForestClassifier(60, oob_score=True, random_state=0).fit(VALUES, label)
    assert forest.oob_score_ == (predicted == label).mean() == pytest.approx(theirs.oob_score_, abs=0.04)
    np.testing.assert_allclose(forest.feature_importances_, theirs.feature_importances_, atol=0.04)
    forest.set_params(oob_score=metrics.balanced_accuracy_score).fit(VALUES, label)
    assert forest.oob_score_ == metrics.balanced_accuracy_score(label, predicted)
    assert not hasattr(forest.set_params(oob_score=False, n_estimators=1).fit(VALUES, label), "oob_score_")


def test_rows_that_every_tree_drew_have_no_out_of_bag_prediction():
    with pytest.warns(UserWarning, match="Every tree drew"):
        forest = gb.RandomForestRegressor(2, oob_score=True).fit(VALUES, SIGNAL)
    assert np.isnan(forest.oob_prediction_).mean() == pytest.approx(0.632**2, abs=0.06)
    assert np.isfinite(forest.oob_score_)


def test_apply_groups_rows_as_the_whole_trees_do():
    options, weight = {"bootstrap": False, "max_features": None, "max_depth": 3}, coarse_rows(600)[2]
    ours, theirs = (
        module.RandomForestClassifier(2, **options).fit(VALUES, GRADES, weight) for module in (gb, ensemble)
    )
    leaves, expected = ours.apply(VALUES), theirs.apply(VALUES)
    assert ((leaves[:, None] == leaves) == (expected[:, None] == expected)).all()
    lazy = da.from_array(VALUES, chunks=(250, -1))
    assert (ours.apply(lazy).compute(scheduler="sync") == leaves).all()
    np.testing.assert_allclose(
        ours.predict_proba(lazy).compute(scheduler="sync"), theirs.predict_proba(VALUES), atol=1e-6
    )


@pytest.mark.parametrize(
    ("kind", "label", "out_of_bag"),
    [
        (gb.RandomForestClassifier, GRADES, "oob_decision_function_"),
        (gb.RandomForestRegressor, np.stack([SIGNAL, SIGNAL**2], axis=1), "oob_prediction_"),
    ],
    ids=["classes", "targets"],
)
def test_vector_leaves_change_no_result(kind, label, out_of_bag):
    copies, vectors = (
        kind(30, max_depth=4, oob_score=True, multi_strategy=strategy).fit(VALUES, label)
        for strategy in ("one_output_per_tree", "multi_output_tree")
    )
    np.testing.assert_array_equal(vectors.predict(VALUES), copies.predict(VALUES))
    np.testing.assert_array_equal(getattr(vectors, out_of_bag), getattr(copies, out_of_bag))
    np.testing.assert_allclose(vectors.feature_importances_, copies.feature_importances_, rtol=1e-5)
    leaves, expected = vectors.apply(VALUES[:100]), copies.apply(VALUES[:100])
    assert ((leaves[:, None] == leaves) == (expected[:, None] == expected)).all()


def test_a_criterion_of_the_other_kind_is_refused():
    with pytest.raises(gb.DataError, match="must be squared_error or poisson; got 'gini'"):
        gb.RandomForestRegressor(criterion="gini").fit(VALUES, SIGNAL)
