import numpy as np
import pytest

from gpuboost.kernels.structs import RandomStream
from tests.kernels import naive

ROWS = 40_000


def fixture_for(device, features=2, gradients=None, **params):
    values, bin_columns = naive.random_features(ROWS, features, seed=3)
    if gradients is None:
        gradients = np.stack([np.random.default_rng(0).normal(size=ROWS), np.ones(ROWS)], axis=1)
    return naive.TreeFixture(device, values, bin_columns, gradients.astype(np.float32), **params)


def sampled_rows(fixture):
    return fixture.device.download(fixture.builder._partitioners[0].sampled).astype(bool)


@pytest.mark.parametrize("share", [0.01, 0.5, 0.9])
def test_a_tree_holds_just_the_sampled_rows(device, share):
    fixture = fixture_for(device, subsample=share, max_depth=4)
    tree, taken = fixture.grow(), sampled_rows(fixture)
    assert abs(taken.mean() - share) < 4 * np.sqrt(share * (1 - share) / ROWS)
    for node, rows in fixture.rows_by_node(tree).items():
        assert [*tree.nodes[["gradient", "hessian"]][node]] == fixture.pairs[rows[taken[rows]]].sum(
            axis=0
        ).tolist()


def test_each_round_draws_afresh(device):
    fixtures = [fixture_for(device, subsample=0.5, max_depth=1, key=key) for key in (1, 1, 2)]
    for fixture in fixtures:
        fixture.grow()
    first, again, other = map(sampled_rows, fixtures)
    assert (first == again).all()
    assert (first == other).mean() == pytest.approx(0.5, abs=0.01)


def test_sampling_by_gradient_takes_its_fraction_favours_large_gradients_and_is_unbiased(device):
    gradients = np.stack([np.random.default_rng(1).lognormal(0, 2, ROWS), np.full(ROWS, 3)], axis=1)
    fixture = fixture_for(device, gradients=gradients, subsample=0.2, sampling_method="gradient_based", eta=1)
    root, taken = fixture.grow().nodes[0], sampled_rows(fixture)
    assert taken.mean() == pytest.approx(0.2, abs=0.005)
    assert taken[gradients[:, 0] > 20].all()
    assert taken[gradients[:, 0] < 1].mean() < 0.1
    assert root["cover"] == pytest.approx(3 * ROWS, rel=0.05)
    assert -root["value"] * root["cover"] == pytest.approx(gradients[:, 0].sum(), rel=0.02)


@pytest.mark.parametrize("pair", [(0, 0), (1, 1), (1e-44, 1e-44), (1e30, 1)])
def test_sampling_by_gradient_copes_with_equal_rows(device, pair):
    fixture = fixture_for(
        device,
        gradients=np.tile(pair, (ROWS, 1)),
        units=(1e30, 1),
        subsample=0.3,
        sampling_method="gradient_based",
    )
    assert np.isfinite(fixture.grow().nodes["value"]).all()
    assert sampled_rows(fixture).mean() == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize(("features", "count"), [(3, 1), (10, 4), (700, 300), (9, 6)])
def test_just_so_many_of_the_offered_features_are_kept_and_each_as_often(device, features, count):
    offered = (np.arange(features) % 3 > 0).astype(np.uint8)
    kept = device.zeros((2000, features), np.uint8)
    device.sample_features(device.upload(offered), count, RandomStream(device.upload(np.array([5])), 9), kept)
    kept = device.download(kept)
    assert (kept.sum(axis=1) == count).all()
    np.testing.assert_allclose(kept.mean(axis=0), offered * (count / offered.sum()), atol=0.05)


def test_each_next_feature_is_drawn_in_proportion_to_its_weight(device):
    offered, weights = np.uint8([1, 1, 1, 0, 1]), np.array([1, 0.5, 0.1, 1, 1e-30])
    kept, random = device.zeros((20_000, 5), np.uint8), RandomStream(device.upload(np.array([5])), 9)
    device.sample_features(device.upload(offered), 2, random, kept, device.upload(weights))
    first = weights * offered / (weights * offered).sum()
    second = first * ((first / (1 - first)).sum() - first / (1 - first))
    np.testing.assert_allclose(device.download(kept).mean(axis=0), first + second, atol=0.01)


@pytest.mark.parametrize(
    ("params", "by_tree", "by_level"),
    [
        ({"colsample_bytree": 0.25}, (3, 3), (3, 3)),
        ({"colsample_bylevel": 0.25}, (4, 12), (3, 3)),
        ({"colsample_bynode": 0.01}, (12, 12), (10, 12)),
        ({"colsample_bytree": 0.5, "colsample_bylevel": 0.5, "colsample_bynode": 0.5}, (4, 6), (3, 3)),
    ],
)
def test_each_kind_of_column_sampling_holds_for_its_scope(device, params, by_tree, by_level):
    fixture = fixture_for(device, 12, max_depth=8, **params)
    tree = fixture.grow()
    is_split = tree.conditions["left"] > 0
    features, depths = (
        fixture.bin_columns.feature[tree.conditions["column"]][is_split],
        naive.depths(tree)[is_split],
    )
    assert by_tree[0] <= len(set(features)) <= by_tree[1]
    assert by_level[0] <= max(len(set(features[depths == depth])) for depth in set(depths)) <= by_level[1]
    for node, rows in fixture.rows_by_node(tree).items():
        assert tree.nodes["gradient"][node] == fixture.pairs[rows, 0].sum()
