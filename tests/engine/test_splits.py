import numpy as np
import pytest

from gpuboost.engine.structures import MISSING_LEFT
from tests.engine import naive


def bench_with_signal(device, rows=600, features=6, categories=6, **params):
    values, lanes = naive.random_features(rows, features, seed=5, categories=categories)
    gradients = naive.random_gradients(rows, 6)
    gradients[:, 0] += (values[:, 2] % 2) - np.isnan(values[:, 1]) + (values[:, 0] > 0.3)
    return naive.Bench(device, values, lanes, gradients, **params)


@pytest.mark.parametrize(
    "params",
    [{"reg_lambda": 0.0, "min_child_weight": 0.0}, {}, {"reg_lambda": 3.0, "reg_alpha": 0.7, "eta": 0.1}],
)
def test_each_node_gets_the_best_of_all_splits(device, params):
    bench = bench_with_signal(device, max_depth=3, **params)
    tree, pairs, params = bench.grow(), bench.pairs * bench.units, bench.params
    assert tree.level_starts[3] == 7

    for node, rows in naive.rows_by_node(bench.bins, tree).items():
        gradient, hessian = pairs[rows].sum(axis=0)
        shrunk = np.sign(gradient) * max(abs(gradient) - params.reg_alpha, 0)
        assert tree.nodes["value"][node] == pytest.approx(
            -params.eta * shrunk / (hessian + params.reg_lambda)
        )
        assert tree.nodes["cover"][node] == pytest.approx(hessian)
        if node < 7:
            right = naive.goes_right(bench.bins[rows], tree.rules[node], tree.masks[node])
            best = naive.best_gain(bench.bins[rows], pairs[rows], bench.lanes, params)
            assert naive.gain(pairs[rows], right, params) == pytest.approx(best)
            assert tree.nodes["gain"][node] == pytest.approx(best)


def test_gamma_and_min_child_weight_bound_every_split(device):
    tree = bench_with_signal(device, max_depth=8, gamma=9.0, min_child_weight=12.0).grow()
    is_split = tree.rules["left"] > 0
    assert is_split.sum() > 2
    assert tree.nodes["gain"][is_split].min() >= 9
    assert tree.nodes["cover"].min() >= 12


def test_no_split_lists_more_categories_than_max_cat_threshold(device):
    bench = bench_with_signal(device, 5000, 3, categories=600, max_depth=3, max_cat_threshold=20)
    tree = bench.grow()
    categorical = (tree.rules["left"] > 0) & (bench.lanes.first_category[tree.rules["lane"]] >= 0)
    listed = np.unpackbits(tree.masks[categorical].view(np.uint8), axis=1, bitorder="little")[:, 1:]
    assert listed.sum(axis=1).max() == 20
    assert not listed[:, 0].any()  # The other lanes' categories stay left.


@pytest.mark.parametrize("cut", [-1.0, 1.0])
def test_unseen_missing_values_follow_the_greater_weight(device, cut):
    values, lanes = naive.random_features(1000, 1, seed=0)
    gradients = np.stack([np.sign(values[:, 0] - cut), np.ones(1000)], axis=1).astype(np.float32)
    rule = naive.Bench(device, values, lanes, gradients, max_depth=1).grow().rules[0]
    assert bool(rule["flags"] & MISSING_LEFT) == (cut > 0)


def test_equal_gradients_are_never_split(device):
    values, lanes = naive.random_features(1000, 4, seed=0)
    gradients = np.full((1000, 2), 0.3, np.float32)
    assert len(naive.Bench(device, values, lanes, gradients, reg_lambda=0.0).grow().nodes) == 1


def test_of_two_equal_features_the_first_wins(device):
    values, lanes = naive.random_features(1000, 11, seed=0)
    values[:, 10], lanes.cuts[10] = values[:, 0], lanes.cuts[0]
    gradients = np.stack([np.sign(values[:, 0]), np.ones(1000)], axis=1).astype(np.float32)
    assert naive.Bench(device, values, lanes, gradients, max_depth=1).grow().rules[0]["lane"] == 0
