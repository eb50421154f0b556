import numpy as np
import pytest

from gpuboost.kernels.structs import MISSING_LEFT
from tests.kernels import naive


def fixture_with_signal(device, rows=600, features=6, categories=6, **params):
    values, bin_columns = naive.random_features(rows, features, seed=5, categories=categories)
    gradients = naive.random_gradients(rows, 6)
    gradients[:, 0] += (values[:, 2] % 2) - np.isnan(values[:, 1]) + (values[:, 0] > 0.3)
    return naive.TreeFixture(device, values, bin_columns, gradients, **params)


@pytest.mark.parametrize(
    "params",
    [{"reg_lambda": 0.0, "min_child_weight": 0.0}, {}, {"reg_lambda": 3.0, "reg_alpha": 0.7, "eta": 0.1}],
)
def test_each_node_gets_the_best_of_all_splits(device, params):
    fixture = fixture_with_signal(device, max_depth=3, **params)
    tree, pairs, params = fixture.grow(), fixture.pairs * fixture.units, fixture.params
    assert (naive.depths(tree) < 3).sum() == 7

    for node, rows in fixture.rows_by_node(tree).items():
        gradient, hessian = pairs[rows].sum(axis=0)
        shrunk = np.sign(gradient) * max(abs(gradient) - params.reg_alpha, 0)
        assert tree.nodes["value"][node] == pytest.approx(
            -params.eta * shrunk / (hessian + params.reg_lambda)
        )
        assert tree.nodes["cover"][node] == pytest.approx(hessian)
        if node < 7:
            right = naive.goes_right(
                fixture.bins[rows], fixture.bin_columns, tree.conditions[node], tree.masks[node]
            )
            best = naive.best_gain(fixture.bins[rows], pairs[rows], fixture.bin_columns, params)
            assert naive.gain(pairs[rows], right, params) == pytest.approx(best)
            assert tree.nodes["gain"][node] == pytest.approx(best)


def test_gamma_and_min_child_weight_bound_every_split(device):
    tree = fixture_with_signal(device, max_depth=8, gamma=9.0, min_child_weight=12.0).grow()
    is_split = tree.conditions["left"] > 0
    assert is_split.sum() > 2
    assert tree.nodes["gain"][is_split].min() >= 9
    assert tree.nodes["cover"].min() >= 12


@pytest.mark.parametrize(
    ("categories", "params", "most"),
    [
        (600, {"max_cat_threshold": 20}, 20),
        (3000, {}, 64),
        (3000, {"max_cat_threshold": 700}, 700),
        (600, {"max_cat_to_onehot": 601}, 1),
        (6, {"max_cat_to_onehot": 7}, 1),
        (6, {"max_cat_to_onehot": 6}, 3),
    ],
)
def test_the_best_few_categories_are_found_across_all_columns(device, categories, params, most):
    values, bin_columns = naive.random_features(20_000, 3, seed=5, categories=categories)
    values[:, :2], codes = 0, values[:, 2].astype(int)
    gradients = naive.random_gradients(len(values), 6)
    gradients[:, 0] += 3 * (codes % 2) - 1
    fixture = naive.TreeFixture(device, values, bin_columns, gradients, max_depth=2, **params)
    tree, pairs = fixture.grow(), fixture.pairs * fixture.units

    listed = []
    for node, rows in fixture.rows_by_node(tree).items():
        if tree.conditions["left"][node]:
            right = naive.goes_right(fixture.bins[rows], bin_columns, tree.conditions[node], tree.masks[node])
            listed.append(len(set(codes[rows][right])))
            best = naive.best_gain_of_few_categories(codes[rows], pairs[rows], most, fixture.params)
            assert naive.gain(pairs[rows], right, fixture.params) == pytest.approx(best)
    assert max(listed) == most
    assert len(listed) > 1


@pytest.mark.parametrize("alpha", [0.0, 0.7])
def test_max_delta_step_clips_the_leaves_and_their_gains(device, alpha):
    fixture = fixture_with_signal(device, max_depth=3, max_delta_step=0.5, eta=1, alpha=alpha)
    tree, pairs = fixture.grow(), fixture.pairs * fixture.units
    assert np.abs(tree.nodes["value"]).max() == 0.5
    for node, rows in fixture.rows_by_node(tree).items():
        if naive.depths(tree)[node] < 3:
            best = naive.best_gain(fixture.bins[rows], pairs[rows], fixture.bin_columns, fixture.params)
            assert tree.nodes["gain"][node] == pytest.approx(best, rel=1e-6, abs=1e-9)


@pytest.mark.parametrize("cut", [-1.0, 1.0])
def test_unseen_missing_values_follow_the_greater_weight(device, cut):
    values, bin_columns = naive.random_features(1000, 1, seed=0)
    gradients = np.stack([np.sign(values[:, 0] - cut), np.ones(1000)], axis=1).astype(np.float32)
    condition = naive.TreeFixture(device, values, bin_columns, gradients, max_depth=1).grow().conditions[0]
    assert bool(condition["flags"] & MISSING_LEFT) == (cut > 0)


def test_equal_gradients_are_never_split(device):
    values, bin_columns = naive.random_features(1000, 4, seed=0)
    gradients = np.full((1000, 2), 0.3, np.float32)
    assert len(naive.TreeFixture(device, values, bin_columns, gradients, reg_lambda=0.0).grow().nodes) == 1


def test_of_two_equal_features_the_first_wins(device):
    values, bin_columns = naive.random_features(1000, 11, seed=0)
    values[:, 10], bin_columns.cuts[10] = values[:, 0], bin_columns.cuts[0]
    gradients = np.stack([np.sign(values[:, 0]), np.ones(1000)], axis=1).astype(np.float32)
    assert (
        naive.TreeFixture(device, values, bin_columns, gradients, max_depth=1).grow().conditions[0]["column"]
        == 0
    )


@pytest.mark.gpu
@pytest.mark.parametrize("params", [{}, {"reg_lambda": 0.0, "min_child_weight": 0.0}, {"reg_lambda": 1e30}])
@pytest.mark.parametrize("spread", [1, 1e-2, 1e-4])
def test_the_gpu_tells_apart_splits_that_float32_cannot(comm, spread, params):
    values, bin_columns = naive.random_features(30_000, 7, seed=2, categories=0)
    gradients, conditions = naive.random_gradients(30_000, 3), []
    gradients[:, 0] = gradients[:, 1] * (1 + spread * gradients[:, 0])
    for fixture in naive.fixtures_on_both_devices(comm, values, bin_columns, gradients, **params):
        conditions.append(fixture.grow().conditions.tolist())
    assert conditions[0] == conditions[1]


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [1, 1e-4])
def test_columns_that_the_gpu_searches_late_still_win_ties_and_near_ties(comm, spread):
    """There are more columns than the GPU searches at once, and each differs from the others in a row."""
    values, bin_columns = naive.random_features(2000, 1500, seed=2, categories=0)
    values[:, ::5], bin_columns.cuts[bin_columns.feature % 5 == 0] = values[:, :1], bin_columns.cuts[0]
    values[np.arange(300), np.arange(0, 1500, 5)] += 0.3
    gradients, conditions = naive.random_gradients(2000, 3), []
    gradients[:, 0] = gradients[:, 1] * (1 + spread * (gradients[:, 0] + np.sin(9 * values[:, 0])))
    for fixture in naive.fixtures_on_both_devices(comm, values, bin_columns, gradients, reg_lambda=0.0):
        conditions.append(fixture.grow().conditions.tolist())
    assert conditions[0] == conditions[1]
    assert len(conditions[0]) > 30
