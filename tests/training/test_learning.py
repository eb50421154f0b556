"""What training learns, in this process."""

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from sklearn import metrics

import gpuboost as gb
from tests.samples import FEATURES, mixed_frame, numeric_rows


def fit(data, rounds=10, evals=None, early_stopping_rounds=None, **params):
    options = {"evals": evals, "early_stopping_rounds": early_stopping_rounds}
    return gb.train(None, data, params={"device": "cpu", **params}, num_boost_round=rounds, **options)


def ndcg_at_10(rows, scores):
    groups = rows.assign(score=scores).groupby("qid")
    return np.mean([metrics.ndcg_score([2 ** g["target"] - 1], [g["score"]], k=10) for _, g in groups])


SCORES = {
    "auc": metrics.roc_auc_score,
    "rmse": metrics.root_mean_squared_error,
    "mlogloss": metrics.log_loss,
    "poisson-deviance": metrics.mean_poisson_deviance,
}


@pytest.mark.parametrize("name", ["flights", "higgs", "diamonds", "letter", "bikeshare", "mvp"])
def test_real_data_scores_as_well_as_with_xgboost(name, real_data, reference):
    rows, theirs = pd.read_parquet(real_data / f"{name}.parquet"), reference[name]
    is_test = rows.pop("is_test")
    data = gb.Dataset(rows[~is_test], label="target", group="qid" if "qid" in rows else None)
    model = fit(data, theirs["num_boost_round"], objective=theirs["objective"], **theirs["params"])
    test, predictions = rows[is_test], model.predict(rows[is_test])
    score = (
        ndcg_at_10(test, predictions)
        if name == "mvp"
        else SCORES[theirs["metric"]](test["target"], predictions)
    )
    print(f"{name}: {theirs['metric']} {score:.4f}, XGBoost {theirs['xgboost']:.4f}")
    shortfall = (theirs["xgboost"] - score) * (1 if theirs["higher_is_better"] else -1)
    assert shortfall <= max(0.01 * theirs["xgboost"], 2 * theirs["xgboost_spread"])


@pytest.mark.parametrize("name", ["flights", "higgs", "diamonds", "letter"])
def test_real_data_gives_a_forest_as_good_as_scikit_learns(name, real_data, reference):
    rows, about = pd.read_parquet(real_data / f"{name}.parquet"), reference[name]
    is_test, theirs = rows.pop("is_test"), about["random_forest"]
    params = {**theirs["params"], "criterion": "squared_error" if about["metric"] == "rmse" else "gini"}
    model = gb.train_forest(None, rows[~is_test], label="target", params=params)
    score = SCORES[about["metric"]](rows[is_test]["target"], model.predict(rows[is_test]))
    print(f"{name}: {about['metric']} {score:.4f}, scikit-learn {theirs['sklearn']:.4f}")
    assert (theirs["sklearn"] - score) * (1 if about["higher_is_better"] else -1) <= 0.02 * theirs["sklearn"]


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "reg:squarederror", "lambda": 5, "alpha": 2, "gamma": 1.5},
        {"objective": "reg:logistic", "base_score": 0.3},
        {"objective": "binary:logistic", "min_child_weight": 6, "eta": 0.6},
        {"objective": "multi:softprob", "num_class": 3, "base_score": 0.5},
        {"objective": "reg:squarederror", "monotone_constraints": "(0,1,-1,0)", "alpha": 1},
        {"objective": "reg:squarederror", "interaction_constraints": "[[0,1],[1,2]]"},
        {"objective": "reg:squarederror", "grow_policy": "lossguide", "max_leaves": 12, "max_depth": 0},
        {"objective": "reg:squarederror", "max_leaves": 6},
        {"objective": "binary:logistic", "max_delta_step": 0.7, "scale_pos_weight": 3, "base_score": 0.5},
        {"objective": "multi:softprob", "num_class": 3, "base_score": 0.5, "num_parallel_tree": 2},
    ],
    ids=lambda params: "-".join([params["objective"], *list(params)[1:]]),
)
def test_where_bins_are_exact_the_trees_are_xgboosts(params):
    rng = np.random.default_rng(0)
    values, weight = np.float32(rng.integers(0, 12, (4000, 4))), rng.exponential(size=4000)
    signal = np.sin(values[:, 0]) + values[:, 1] * values[:, 2] / 60 + rng.normal(size=4000)
    label = np.digitize(signal, [0, 1]) if "num_class" in params else signal > 0.5
    label = signal if params["objective"] == "reg:squarederror" else label
    values[rng.random(values.shape) < 0.1] = np.nan
    params = {"max_depth": 3, **params}

    ours = fit(gb.Dataset(values, label=label, weight=weight), 5, **params)
    theirs = xgb.train(params, xgb.DMatrix(values, label, weight=weight), 5)
    np.testing.assert_allclose(ours.predict(values), theirs.inplace_predict(values), atol=1e-4)


def rmse(truth, predicted, **weights):
    return metrics.root_mean_squared_error(truth, predicted, **weights)


@pytest.mark.parametrize(
    ("label", "metric", "output", "expected"),
    [
        ("price", "rmse", "value", rmse),
        ("sold", "logloss", "value", metrics.log_loss),
        ("sold", "error", "class", metrics.zero_one_loss),
        ("grade", "mlogloss", "value", metrics.log_loss),
        ("grade", "merror", "class", metrics.zero_one_loss),
    ],
)
def test_each_rounds_metrics_are_scikit_learns(label, metric, output, expected):
    frames = {"train": mixed_frame(2000), "test": mixed_frame(700, seed=1)}
    sets = {
        name: gb.Dataset(f, label=label, weight="weight", features=FEATURES) for name, f in frames.items()
    }
    model = fit(sets["train"], 4, sets, eval_metric=metric)
    for name, frame in frames.items():
        by_round = [model.predict(frame, output, (0, rounds)) for rounds in range(1, 5)]
        scores = [expected(frame[label], predicted, sample_weight=frame["weight"]) for predicted in by_round]
        assert model.history[name][metric] == pytest.approx(scores, rel=1e-5)


def test_early_stopping_ends_the_model_at_its_best_round():
    data, test = numeric_rows(300, 4), numeric_rows(300, 4, seed=1)
    model = fit(data, 200, {"train": data, "test": test}, early_stopping_rounds=7)
    history = model.history["test"]["rmse"]
    assert model.best_iteration == np.argmin(history) == len(history) - 8
    assert model.fingerprint == fit(data, model.best_iteration + 1).fingerprint


def test_a_row_of_weight_zero_is_as_good_as_absent_and_one_of_two_as_a_repeat():
    values, label = numeric_rows(900, 3)
    values, weight = values.round(1), np.arange(900) % 3
    weighted = fit(gb.Dataset(values, label=label, weight=weight), max_depth=3)
    repeated = fit((values.repeat(weight, axis=0), label.repeat(weight)), max_depth=3)
    np.testing.assert_allclose(
        weighted.predict(values[weight > 0]), repeated.predict(values[weight > 0]), atol=1e-4
    )


def test_being_missing_can_be_the_whole_signal():
    values = np.float32([[np.nan], [-np.inf], [0], [np.inf]] * 50)
    label = np.isnan(values[:, 0])
    assert (fit((values, label), max_depth=1).predict(values, "class") == label).all()


def test_hundreds_of_categories_are_learned():
    shop = np.random.default_rng(0).integers(0, 700, 20_000)
    frame = pd.DataFrame({"shop": shop.astype(str), "good": shop * shop % 7 < 2})
    assert (fit(gb.Dataset(frame, label="good"), 30).predict(frame, "class") == frame["good"]).all()


def test_more_bins_than_a_byte_holds_find_finer_steps():
    values = np.float32(np.arange(3000) % 1000)[:, None]
    label = np.isin(values[:, 0], [253, 254, 255, 509, 998])
    model = fit((values, label), 30, max_bin=1024, min_child_weight=0)
    assert (model.predict(values, "class") == label).all()


def test_one_huge_label_does_not_drown_the_rest():
    values, label = numeric_rows(20_000, 3)
    values[0], label[0] = 100, 1e6
    values[:, 1] = np.where(np.arange(20_000) == 0, 1, 0)
    ours = fit((values, label), 60, reg_lambda=0).predict(values)
    theirs = xgb.train({"lambda": 0}, xgb.DMatrix(values, label), 60).inplace_predict(values)
    assert rmse(label[1:], ours[1:]) < 1.05 * rmse(label[1:], theirs[1:])


def test_with_no_rounds_the_model_predicts_the_mean():
    values, label = numeric_rows(100, 2)
    assert fit((values, label), 0).predict(values) == pytest.approx(np.full(100, label.mean()), rel=1e-5)


def test_overflowing_gradients_are_an_error():
    with pytest.raises(gb.TrainingError, match="overflowed float32 in round"):
        fit(numeric_rows(200, 2), 100, eta=1e6)


VALUES = numeric_rows(60, 2)[0]
THREE = np.arange(60) % 3


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        (THREE, {"objective": "binary:logistic"}, "has 3 classes"),
        (THREE, {"objective": "reg:logistic"}, "runs from 0 to 2"),
        (THREE, {"objective": "multi:softprob", "num_class": 2}, "num_class is 2"),
        (THREE / 2, {"objective": "multi:softprob"}, "0.5, which is no class"),
        (THREE.astype(str), {"objective": "reg:squarederror"}, "is text"),
        (THREE.astype(str), {"eval_metric": "error"}, "Use one of mlogloss, merror"),
        (THREE > 0, {"base_score": 1}, "between 0 and 1"),
        (["a"] * 60, {}, "nothing to learn"),
        (THREE.astype(str), {"evals": {"new": (VALUES, ["9"] * 60)}}, "set 'new'.*'9', which is not a class"),
        (THREE, {"evals": {"thin": (VALUES[:, :1], THREE)}}, "set 'thin'.*1 columns, but training had 2"),
        (THREE, {"evals": [(VALUES, "test")]}, "evals must be a dict"),
        (THREE, {"early_stopping_rounds": 3}, "needs rows to watch"),
    ],
)
def test_labels_and_settings_that_do_not_fit_are_refused(label, options, message):
    with pytest.raises(gb.DataError, match=message):
        fit((VALUES, label), **options)


def test_the_progress_bar_ends_at_the_last_round_and_shows_names_as_text(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    data = numeric_rows(100, 2)
    gb.train(None, data, n_workers=1, num_boost_round=3)
    assert capsys.readouterr().err == ""
    gb.train(None, data, n_workers=1, num_boost_round=7, evals={"[/bold]": data}, progress=True)
    shown = capsys.readouterr().err
    assert "7/7" in shown
    assert "[/bold]-rmse" in shown
