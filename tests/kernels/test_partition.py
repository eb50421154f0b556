import numpy as np
import pytest

from gpuboost.kernels.structs import BUILT
from tests.kernels import naive


def fixture_for(device, rows, features, **params):
    values, bin_columns = naive.random_features(rows, features, seed=7, categories=300)
    return naive.TreeFixture(device, values, bin_columns, naive.random_gradients(rows, 8), **params)


@pytest.mark.parametrize(
    ("rows", "features", "depth"), [(40, 3, 5), (120_001, 5, 5), (9000, 130, 5), (20_001, 5, 11)]
)
def test_every_nodes_histogram_holds_just_its_rows(device, monkeypatch, rows, features, depth):
    fixture = fixture_for(device, rows, features, max_depth=depth)
    tree, noted = fixture.grow_noting_histograms(monkeypatch)
    rows_of, depths = fixture.rows_by_node(tree), naive.depths(tree)
    for level, histograms in noted:
        for in_level, node in enumerate(np.flatnonzero(depths == level.depth)):
            is_built = tree.nodes["parent_slot"][node] == BUILT
            if is_built or level.keep_histograms:
                expected = naive.histogram(
                    fixture.bins[rows_of[node]], fixture.pairs[rows_of[node]], fixture.bin_columns
                )
                np.testing.assert_array_equal(
                    histograms[in_level // 2 + (0 if is_built else level.pairs)], expected
                )
    assert len(tree.nodes) > 7


def test_a_tree_with_thousands_of_nodes_a_level_keeps_its_sums(device):
    values, bin_columns = naive.random_features(70_000, 11, seed=7)
    # A slope along every feature keeps the tree balanced.
    gradients = np.stack([np.nansum(values, axis=1), np.ones(len(values))], axis=1).astype(np.float32)
    fixture = naive.TreeFixture(device, values, bin_columns, gradients, max_depth=0, reg_lambda=0.0)
    tree = fixture.grow()
    assert np.bincount(naive.depths(tree))[:-2].max() > 4096
    assert len(tree.nodes) > 2**16
    for node, rows in fixture.rows_by_node(tree).items():
        assert [tree.nodes["gradient"][node], tree.nodes["hessian"][node]] == fixture.pairs[rows].sum(
            axis=0
        ).tolist()


@pytest.mark.parametrize(
    ("features", "params"),
    [
        (2, {"max_depth": 1}),
        (4, {"max_depth": 2}),
        (130, {}),
        (4, {"max_depth": 17}),
        (5, {"subsample": 0.3}),
        (5, {"max_depth": 0, "max_leaves": 20, "grow_policy": "lossguide"}),
    ],
)
def test_each_row_gets_its_leafs_value(device, features, params):
    fixture = fixture_for(device, 5003, features, min_child_weight=20.0, **params)
    tree, expected = fixture.grow(), np.zeros(5003, np.float32)
    for node, rows in fixture.rows_by_node(tree).items():
        if not tree.conditions["left"][node]:
            expected[rows] = tree.nodes["value"][node]
    np.testing.assert_array_equal(device.download(fixture.margins), expected)

    from_root = device.upload(np.arange(5003, dtype=np.float32))
    device.add_leaves(fixture.page, None, fixture.on_device, from_root, scale=0.3)
    np.testing.assert_array_equal(
        device.download(from_root), np.arange(5003, dtype=np.float32) + expected * 0.3
    )


def test_a_shallow_tree_after_a_deep_one_adds_its_own_leaves(device):
    values, bin_columns = naive.random_features(20_000, 11, seed=7)
    gradients = np.stack([np.nansum(values, axis=1), np.ones(len(values))], axis=1).astype(np.float32)
    fixture = naive.TreeFixture(device, values, bin_columns, gradients, max_depth=10)
    assert len(fixture.grow().nodes) > 1000
    gradients[:, 0] = np.isnan(values[:, 1]) + 1
    fixture.gradients = device.upload(gradients)
    fixture.margins.fill(0)
    tree, expected = fixture.grow(), np.zeros(len(values), np.float32)
    assert len(tree.nodes) == 3
    for leaf in (1, 2):
        expected[fixture.rows_by_node(tree)[leaf]] = tree.nodes["value"][leaf]
    np.testing.assert_array_equal(device.download(fixture.margins), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "has_copy"),
    [
        ({}, True),
        ({"max_depth": 0, "reg_lambda": 0.0}, True),
        ({"subsample": 0.5, "sampling_method": "gradient_based"}, True),
        ({"sparse": True}, True),
        ({"is_wide": True, "units": (2.0**-35, 2.0**-35)}, True),
        ({"pool_bytes": 1 << 20}, True),
        ({"min_child_samples": 5}, False),
        ({"spare_bytes": 1 << 20}, False),
    ],
    ids=str,
)
def test_gradients_that_are_copied_into_the_list_give_the_same_tree(comm, monkeypatch, options, has_copy):
    from gpuboost.kernels.cuda import partition

    monkeypatch.setattr(partition, "_MIN_ROWS_TO_LIST_GRADIENTS", 0)
    values, bin_columns = naive.random_features(70_001, 11, seed=7, categories=0)
    gradients = naive.random_gradients(70_001, 8)
    gradients[:, 0] += np.nansum(values, axis=1) * gradients[:, 1]
    options, trees = {"max_depth": 11, "spare_bytes": 1 << 30, **options}, []
    for fixture in naive.fixtures_on_both_devices(comm, values, bin_columns, gradients, **options):
        tree = fixture.grow()
        trees.append((tree.nodes[["gradient", "hessian"]].tolist(), tree.conditions.tolist()))
    assert trees[0] == trees[1]
    assert naive.depths(tree).max() >= 11
    assert (fixture.builder._partitioners[0].listed_gradients is not None) == has_copy
