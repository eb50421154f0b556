"""LightGBM's parameters mean here what they mean there."""

import re
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pytest

import gpuboost as gb
from gpuboost.engine.boosting import lightgbm_names
from gpuboost.engine.boosting.params import given_names, parse_params

GUIDE = (Path(__file__).parents[3] / "docs" / "guide" / "from-lightgbm.md").read_text()
RANDOM = np.random.default_rng(0)
X = RANDOM.integers(12, size=(1500, 4)).astype(np.float32)  # So few values that both have the same bins.
AMOUNT = np.sin(X[:, 0]) * X[:, 1] + X[:, 2] / 3 + RANDOM.normal(size=len(X))
DEFAULTS = {
    "num_leaves": 31,
    "learning_rate": 0.1,
    "min_data_in_leaf": 20,
    "lambda_l2": 0,
    "min_sum_hessian_in_leaf": 0.001,
    "num_threads": 1,
    "verbose": -1,
}


@pytest.mark.parametrize(
    "given",
    [
        {"objective": "regression", "metric": "l1", "max_depth": -1},
        # Stumps, since below the root LightGBM skips the features that gained nothing in the parent.
        {"objective": "l2", "metric": "l2_root", "lambda_l1": 30, "lambda_l2": 50, "max_depth": 1},
        {"objective": "mse", "metric": "rmse", "max_tree_output": 1, "max_depth": 1},
        {"metric": "l1", "objective": "l2", "min_gain_to_split": 4000, "max_depth": 1},
        {"objective": "binary", "metric": "binary_logloss", "num_leaves": 6, "min_sum_hessian_in_leaf": 20},
    ],
    ids=["defaults", "penalties", "bounded leaves", "least gain", "binary"],
)
def test_the_same_parameters_give_lightgbms_predictions_and_scores(given):
    params, label = DEFAULTS | given, AMOUNT > 2 if given["objective"] == "binary" else AMOUNT
    data, scores = lgb.Dataset(X, label), {}
    theirs = lgb.train(params, data, 4, valid_sets=[data], callbacks=[lgb.record_evaluation(scores)])
    ours = gb.train(None, (X, label), params=params, num_boost_round=4, evals={"train": (X, label)})
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-3)
    np.testing.assert_allclose(*ours.history["train"].values(), *scores["training"].values(), rtol=1e-4)


def test_each_name_is_a_name_of_the_same_parameter_in_lightgbm():
    theirs = {
        alias: main
        for main, aliases in lgb.basic._ConfigAliases._get_all_param_aliases().items()
        for alias in aliases
    }
    assert set(lightgbm_names.KNOWN) <= theirs.keys()
    for name, ours in lightgbm_names.NAMES.items():
        assert theirs.get(ours, theirs[name]) == theirs[name]


@pytest.mark.parametrize(
    ("given", "meaning"),
    [
        ({"num_leaves": 7}, {"max_leaves": 7, "grow_policy": "lossguide", "max_depth": 0}),
        ({"num_leaves": 7, "max_depth": 2}, {"max_leaves": 7, "grow_policy": "lossguide", "max_depth": 2}),
        ({"bagging_fraction": 0.5, "bagging_freq": 1}, {"subsample": 0.5}),
        ({"objective": "quantile", "alpha": 0.2}, {"objective": "reg:quantileerror", "quantile_alpha": 0.2}),
        ({"application": "quantile"}, {"objective": "reg:quantileerror", "quantile_alpha": 0.9}),
        ({"objective": "binary", "alpha": 0.2}, {"objective": "binary:logistic", "reg_alpha": 0.2}),
        ({"metric": "auc, binary_error"}, {"eval_metric": ["auc", "error"]}),
        ({"objective": "poisson", "max_delta_step": 0}, {"objective": "count:poisson"}),
        ({"metric": "None"}, {"disable_default_eval_metric": True}),
        ({"bagging_freq": 5, "num_leaves": None, "force_col_wise": True}, {}),
    ],
)
def test_settings_that_depend_on_others_are_translated_together(given, meaning):
    assert (parse_params(given), given_names(given)) == (parse_params(meaning), set(meaning))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"bagging_fraction": 0.5}, "LightGBM draws no rows"),
        ({"subsample": 0.5, "subsample_freq": 0}, "LightGBM draws no rows"),
        ({"bagging_fraction": 0.5, "bagging_freq": 5}, "once in 5 rounds.*Set bagging_freq=1"),
        ({"objective": "poisson", "max_tree_output": 5}, "lacks LightGBM's max_tree_output"),
        ({"objective": "huber"}, "nearest is reg:pseudohubererror"),
        ({"metric": ["auc", "l2"]}, "nearest is rmse"),
        ({"boosting_type": "rf"}, "nearest is train_forest"),
        ({"num_leaves": 1}, "num_leaves must be at least 2"),
        ({"num_leaves": 2.5}, "num_leaves must be an integer"),
        ({"num_leaves": 7, "grow_policy": "depthwise"}, "two names"),
        ({"lambda_l1": 1, "reg_alpha": 2}, "two names"),
        ({"feature_fraction": 2}, "feature_fraction must be a number"),
    ],
)
def test_what_is_only_similar_is_refused_with_its_counterpart(given, message):
    with pytest.raises(gb.DataError, match=message):
        parse_params(given)


def test_the_guide_gives_the_translations_that_are_made():
    rows = re.findall(r"^\| `(\w+)` \| `([\w:]+)` \|$", GUIDE, re.MULTILINE)
    tables = (lightgbm_names.NAMES, lightgbm_names.OBJECTIVE_NAMES, lightgbm_names.METRIC_NAMES)
    assert len(rows) > 20
    assert not set(rows) - {row for table in tables for row in table.items()}
    assert set(lightgbm_names.OBJECTIVE_NAMES.values()) <= {ours for _, ours in rows}
