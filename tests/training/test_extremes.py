"""Gradients are rounded to fixed point, which lopsided labels strain most."""

import numpy as np
import xgboost as xgb
from sklearn.metrics import log_loss, roc_auc_score

import gpuboost as gb
from tests.samples import numeric_rows


def both_predict(train, test, rounds, **params):
    params["nthread"] = 1
    ours = gb.train(None, train, params={"device": "cpu", **params}, num_boost_round=rounds)
    return ours.predict(test), xgb.train(params, xgb.DMatrix(*train), rounds).inplace_predict(test)


def rare_positives(rows, seed):
    values, label = np.random.default_rng(seed).normal(size=(rows, 3)), np.arange(rows) % 10_000 == 0
    values[label] += 1.8
    return values.astype(np.float32), label.astype(np.float32)


def test_one_positive_in_ten_thousand_is_found_as_well_as_by_xgboost():
    test, label = rare_positives(500_000, seed=1)
    params = {"objective": "binary:logistic", "eta": 0.1, "max_depth": 4}
    ours, theirs = both_predict(rare_positives(400_000, seed=0), test, 30, **params)
    assert roc_auc_score(label, ours) > max(roc_auc_score(label, theirs) - 0.01, 0.9)
    assert log_loss(label, ours) < 1.03 * log_loss(label, theirs)


def test_an_ordinary_row_with_a_label_a_million_times_the_rest_costs_no_more_than_in_xgboost():
    (values, label), (test, truth) = numeric_rows(20_000, 3), numeric_rows(20_000, 3, seed=1)
    label[0] = 1e6
    ours, theirs = (np.median(abs(each - truth)) for each in both_predict((values, label), test, 100))
    assert ours < min(1.1 * theirs, 0.2)
