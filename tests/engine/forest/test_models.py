"""A forest as users see it: its samples, its file, its checkpoint and its parameters."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import xgboost as xgb

import gpuboost as gb
from gpuboost.engine.forest import memory
from gpuboost.engine.forest.trainer import ForestTrainer
from tests.engine.forest.growing import everything_in
from tests.samples import FEATURES, mixed_frame, numeric_rows

FRAME = mixed_frame(800)
FRAME["city"] = FRAME["city"].str.encode("ascii", "replace").str.decode("ascii")
VECTORS = {"multi_strategy": "multi_output_tree"}


def train(label, checkpoint=None, **params):
    data = gb.Dataset(FRAME, label=label, features=FEATURES)
    return gb.train_forest(
        None, data, params={"n_estimators": 6, "device": "cpu", **params}, checkpoint=checkpoint
    )


@pytest.mark.parametrize("label", ["price", "sold", "grade", ["price", "weight"]], ids=str)
def test_the_file_opens_in_xgboost_and_here_with_the_same_numbers(label, tmp_path):
    model, rows = train(label), mixed_frame(200, seed=1)[FEATURES]
    model.save(tmp_path / "forest.json")
    theirs = xgb.Booster(model_file=tmp_path / "forest.json").inplace_predict(model.encode(rows))
    np.testing.assert_allclose(model.predict(rows), theirs, atol=1e-5)
    for again in (gb.load(tmp_path / "forest.json"), pickle.loads(pickle.dumps(model))):
        assert everything_in(again) == everything_in(model)
        np.testing.assert_array_equal(again.classes, model.classes)


@pytest.mark.parametrize("label", ["sold", "grade"])
def test_values_are_probabilities_that_name_the_class_and_that_contributions_add_up_to(label):
    model = train(label, max_depth=6)
    values = model.predict(FRAME)
    probabilities = values if values.ndim == 2 else np.stack([1 - values, values], axis=1)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-6)
    assert (model.predict(FRAME, "class") == model.classes[probabilities.argmax(axis=1)]).all()
    assert (model.predict(FRAME, "class") == FRAME[label]).mean() > 0.85
    np.testing.assert_allclose(model.predict(FRAME, "contributions").sum(axis=-1), values, atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"max_leaf_nodes": 9}], ids=["whole", "pruned"])
@pytest.mark.parametrize(("label", "outputs"), [("grade", 3), (["price", "weight"], 2)], ids=str)
def test_vector_leaves_hold_each_tree_once_and_predict_the_same(label, outputs, options, tmp_path):
    copies, vectors = train(label, **options), train(label, **options, **VECTORS)
    trees, rows = vectors._model_data.ensemble.trees, mixed_frame(100, seed=1)[FEATURES]
    assert (len(trees), trees.value.shape[1], vectors.num_boosted_rounds) == (6, outputs, 1)
    copied = copies._model_data.ensemble.trees
    assert trees.cover[0] == outputs * copied.cover[0]
    assert vectors.importance("total_gain") == pytest.approx(copies.importance("total_gain"), rel=1e-5)
    np.testing.assert_array_equal(vectors.predict(rows), copies.predict(rows))
    np.testing.assert_allclose(*(one.predict(rows, "contributions") for one in (vectors, copies)), atol=1e-5)
    vectors.save(path := tmp_path / "forest.ubj")
    theirs = xgb.Booster(model_file=path).inplace_predict(vectors.encode(rows))
    np.testing.assert_allclose(theirs, vectors.predict(rows), atol=1e-5)
    assert everything_in(gb.load(path)) == everything_in(vectors)


def test_one_output_has_scalar_leaves_with_either_strategy():
    assert everything_in(train("sold", **VECTORS)) == everything_in(train("sold"))


def test_a_forest_with_vector_leaves_resumes_from_its_checkpoint(tmp_path):
    train("grade", path := tmp_path / "forest", n_estimators=2, **VECTORS)
    with pytest.raises(gb.DataError, match="multi_strategy was 'multi_output_tree'"):
        train("grade", path)
    assert everything_in(train("grade", path, **VECTORS)) == everything_in(train("grade", **VECTORS))


def test_a_stored_forest_of_format_1_still_opens():
    model = gb.load(Path(__file__).with_name("format_1.json"))
    rows = np.array([[0.0], [1.0], [2.0]])
    assert model.predict(rows, "class").tolist() == ["a", "b", "c"]
    assert model.predict(rows).tolist() == np.eye(3).tolist()


@pytest.mark.parametrize(("max_samples", "mean"), [(None, 1), (0.3, 0.3), (80, 0.1)])
def test_a_tree_draws_about_as_many_rows_as_asked(max_samples, mean):
    trees = train("price", n_estimators=200, max_depth=1, max_samples=max_samples)._model_data.ensemble.trees
    drawn = trees.cover[trees.starts[:-1]]
    assert drawn.mean() == pytest.approx(mean * len(FRAME), rel=0.03)
    assert drawn.var() == pytest.approx(mean * len(FRAME), rel=0.35)


def test_a_tree_that_draws_no_row_predicts_the_mean():
    trees = train("price", n_estimators=30, max_samples=1)._model_data.ensemble.trees
    is_empty = trees.cover == len(FRAME)
    assert is_empty.any()
    np.testing.assert_allclose(trees.value[is_empty] * 30, FRAME["price"].mean(), rtol=1e-5)


def test_each_tree_balances_its_own_sample():
    trees = train("grade", class_weight="balanced_subsample", max_depth=2)._model_data.ensemble.trees
    np.testing.assert_allclose(trees.value[trees.starts[:-1]] * 6, 1 / 3, rtol=1e-6)


def test_rows_without_weight_are_ignored():
    values, label = numeric_rows(400, 4)
    weight, params = np.arange(400) % 3 * 1.0, {"n_estimators": 3}
    first, second = (
        gb.train_forest(None, gb.Dataset(values, label=one, weight=weight), params=params)
        for one in (label, np.where(weight, label, 1e30))
    )
    assert first.fingerprint == second.fingerprint


def test_an_interrupted_forest_resumes_and_a_finished_one_grows_more(tmp_path, monkeypatch):
    path, usual, grown = tmp_path / "forest.ckpt", ForestTrainer._grow, []

    def grow(trainer, numbers):
        grown.extend(numbers)
        if grown == [0, 1, 2, 3]:
            raise gb.TrainingError("interrupted")
        return usual(trainer, numbers)

    expected = [everything_in(train("grade", n_estimators=count, oob_score=True)) for count in (40, 50, 30)]
    monkeypatch.setattr(memory, "_MAX_BATCH_TREES", 2)
    monkeypatch.setattr(ForestTrainer, "_grow", grow)
    with pytest.raises(gb.TrainingError) as caught:
        train("grade", path, n_estimators=40)
    assert caught.value.model.fingerprint == train("grade", n_estimators=2).fingerprint
    grown.clear()
    assert [
        everything_in(train("grade", path, n_estimators=n, oob_score=True)) for n in (40, 50, 30)
    ] == expected
    assert grown == list(range(2, 50))


def test_a_checkpoint_of_other_trees_is_refused(tmp_path):
    train("sold", tmp_path / "forest", class_weight={True: 2})
    with pytest.raises(gb.DataError, match="max_depth was None and is 3"):
        train("sold", tmp_path / "forest", class_weight={True: 2}, max_depth=3)
    with pytest.raises(gb.DataError, match="it holds a forest"):
        gb.train(None, FRAME, label="sold", checkpoint=tmp_path / "forest")


@pytest.mark.parametrize(
    ("label", "params", "message"),
    [
        ("price", {"max_dept": 3}, "Did you mean 'max_depth'"),
        ("price", {"criterion": "absolute_error"}, "criterion must be one of gini"),
        ("price", {"ccp_alpha": 0.1}, "ccp_alpha=0.1 is not supported"),
        ("price", {"max_features": 0}, "max_features must be an integer"),
        ("price", {"min_samples_split": 1}, "min_samples_split must be an integer"),
        ("price", {"max_samples": 801}, "max_samples is 801, but there are 800 rows"),
        ("price", {"bootstrap": False, "oob_score": True}, "oob_score needs bootstrap"),
        ("price", {"criterion": "poisson"}, "label is negative"),
        ("price", {"class_weight": "balanced"}, "class_weight needs classes"),
        ("price", {"criterion": "gini"}, "label"),
        ("grade", {"criterion": "squared_error"}, "label"),
        ("grade", {"class_weight": {"lo": 2}}, "class_weight names 'lo'"),
        ("sold", {"class_weight": {False: 0, True: 0}}, "zero for every class"),
        (["sold", "sold2"], {}, "one column of classes"),
    ],
)
def test_invalid_parameters_and_labels_are_refused(label, params, message):
    data = gb.Dataset(FRAME.assign(sold2=~FRAME["sold"]), label=label, features=FEATURES)
    with pytest.raises(gb.DataError, match=message):
        gb.train_forest(None, data, params={"n_estimators": 1, **params})


def test_boosting_cannot_continue_from_probabilities():
    with pytest.raises(gb.DataError, match="forest of classes"):
        gb.train(None, FRAME[[*FEATURES, "sold"]], label="sold", init_model=train("sold"))
