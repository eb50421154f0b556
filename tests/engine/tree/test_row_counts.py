"""`min_child_samples` is an exact bound on the rows of a leaf."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.ensemble import HistGradientBoostingRegressor

import gpuboost as gb
from gpuboost.engine.boosting.quantize import GradientScaling
from gpuboost.engine.tree import row_counts
from gpuboost.kernels.exact_sum import TYPICAL_BITS, WIDE_BITS
from tests.samples import FEATURES, mixed_frame, numeric_rows

ROWS, MINIMUM = 1500, 23
FRAME = mixed_frame(ROWS)
_UNIFORM = np.random.default_rng(1).random(ROWS)
WEIGHTS = {
    "none": None,
    "some zero": FRAME["weight"] * (_UNIFORM < 0.6),
    "counts": np.floor(_UNIFORM * 33),
    "wide": np.where(_UNIFORM < 0.5, 1e-4, 1e3),
}


def train(data, **params):
    defaults = {"min_child_samples": MINIMUM, "min_child_weight": 0, "max_depth": 9}
    return gb.train(None, data, params=defaults | params, num_boost_round=3)


def smallest_leaf(model, rows):
    return min(np.unique(leaves, return_counts=True)[1].min() for leaves in model.predict(rows, "leaf").T)


@pytest.mark.parametrize("weight", WEIGHTS)
@pytest.mark.parametrize("label", ["price", "grade"])
def test_the_smallest_leaf_has_just_so_many_rows_of_any_weight_above_zero(label, weight, device_name):
    weights = WEIGHTS[weight]
    # Statistics would put a training row in another leaf than prediction does.
    params = {"category_statistics": False, "device": device_name}
    model = train(gb.Dataset(FRAME, label=label, weight=weights, features=FEATURES), **params)
    assert smallest_leaf(model, FRAME if weights is None else FRAME[weights > 0]) == MINIMUM


@pytest.mark.parametrize(
    "params",
    [
        {"grow_policy": "lossguide", "max_leaves": 50, "max_depth": 0},
        {"monotone_constraints": [1, 0, -1, 0], "max_bin": 700},
        {"objective": "reg:absoluteerror", "colsample_bytree": 0.5},
    ],
    ids=lambda params: next(iter(params)),
)
def test_it_holds_with_any_way_of_growing(params, device_name):
    values, label = numeric_rows(ROWS, 4)
    assert smallest_leaf(train((values, label), device=device_name, **params), values) == MINIMUM


def test_it_holds_for_sparse_rows(device_name):
    values, label = numeric_rows(ROWS, 4)
    matrix = csr_array(np.c_[np.where(values > 0, values, 0), np.zeros((ROWS, 200), np.float32)])
    assert smallest_leaf(train((matrix, label), device=device_name), matrix) == MINIMUM


def test_only_sampled_rows_count(device_name):
    model = train(numeric_rows(ROWS, 4), subsample=0.5, device=device_name)
    assert model._model_data.ensemble.trees.cover.min() == MINIMUM  # Each row's hessian is 1.


@pytest.mark.parametrize("sampling_method", ["uniform", "gradient_based"])
def test_with_hessians_of_one_it_equals_min_child_weight_unless_rows_are_reweighted(sampling_method):
    data, params = numeric_rows(ROWS, 4), {"subsample": 0.5, "sampling_method": sampling_method}
    by_weight = train(data, min_child_samples=0, min_child_weight=MINIMUM, **params)
    assert (train(data, **params).fingerprint == by_weight.fingerprint) == (sampling_method == "uniform")


@pytest.mark.parametrize("params", [{}, {"monotone_constraints": {"size": 1}}], ids=["free", "monotone"])
def test_the_count_changes_no_weight_or_gain(params, device_name):
    data = gb.Dataset(FRAME, label="price", features=FEATURES)
    params = {"category_statistics": False, "device": device_name, **params}
    by_weight = train(data, min_child_samples=0, min_child_weight=MINIMUM, **params)
    assert train(data, **params).fingerprint == by_weight.fingerprint


def test_weighted_trees_are_those_of_scikit_learn():
    rng = np.random.default_rng(0)
    values, weight = rng.integers(0, 30, (600, 3)).astype(np.float32), rng.exponential(size=600) + 0.01
    label = np.sin(values[:, 0]) + values[:, 1] * values[:, 2] / 300 + rng.normal(size=600)
    theirs = HistGradientBoostingRegressor(
        learning_rate=0.3, max_iter=3, max_depth=9, max_leaf_nodes=None, min_samples_leaf=MINIMUM
    ).fit(values, label, weight)
    ours = train(gb.Dataset(values, label=label, weight=weight), reg_lambda=0)
    np.testing.assert_allclose(ours.predict(values), theirs.predict(values), atol=1e-4)


def test_a_root_with_too_few_rows_is_a_leaf_with_its_value():
    values, label = numeric_rows(10, 2)
    model = train((values, label), base_score=5, eta=1, reg_lambda=0)
    np.testing.assert_allclose(model.predict(values), label.mean(), atol=1e-5)


def test_coarser_hessians_leave_the_count_exact(monkeypatch, device_name):
    monkeypatch.setattr(row_counts, "_SUM_BITS", 30)
    values, label = numeric_rows(ROWS, 4)
    model = train((values, label > 0), device=device_name)
    assert smallest_leaf(model, values) == MINIMUM
    assert (model.predict(values, "class") == (label > 0)).mean() > 0.8


@pytest.mark.parametrize("rows", [1, 1000, 2**21 - 1, 2**21, 10**8, row_counts.MAX_COUNTED_ROWS])
@pytest.mark.parametrize(("copies", "is_wide"), [(1, False), (32, False), (1, True)])
def test_twice_the_largest_sum_fits_64_bits(rows, copies, is_wide):
    dropped = row_counts.dropped_bits(rows, GradientScaling(has_wide_sums=is_wide, copies_per_row=copies))
    largest = 2**WIDE_BITS if is_wide else rows * copies * (2**TYPICAL_BITS + 1)
    assert 2 * ((((largest >> dropped) + rows) << rows.bit_length()) + rows) < 2**63
    assert dropped == 0 or is_wide or rows * copies >= 2**21 - 8


def test_too_many_rows_to_count_are_refused(monkeypatch):
    monkeypatch.setattr(row_counts, "MAX_COUNTED_ROWS", 99)
    with pytest.raises(gb.DataError, match="can count 99 rows, and the data has 100"):
        train(numeric_rows(100, 2))
