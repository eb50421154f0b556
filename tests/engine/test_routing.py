import numpy as np
import pytest

from tests.engine import naive


def bench_for(device, rows, features, **params):
    values, lanes = naive.random_features(rows, features, seed=7, categories=300)
    return naive.Bench(device, values, lanes, naive.random_gradients(rows, 8), **params)


@pytest.mark.parametrize(("rows", "features"), [(40, 3), (120_001, 5), (9000, 70)])
def test_every_nodes_histogram_holds_just_its_rows(device, rows, features):
    bench = bench_for(device, rows, features, max_depth=5)
    for depth in range(5):
        bench.build(depth)
        bench.split(depth)
        tree, histograms = bench.grown(), bench.histograms()
        rows_of = naive.rows_by_node(bench.bins, tree)
        for node in range(*tree.level_starts[depth : depth + 2]):
            expected = naive.histogram(bench.bins[rows_of[node]], bench.pairs[rows_of[node]], bench.lanes)
            np.testing.assert_array_equal(histograms[tree.nodes["slot"][node]], expected)
    assert len(tree.nodes) > 7


def test_a_tree_with_thousands_of_nodes_a_level_keeps_its_sums(device):
    values, lanes = naive.random_features(70_000, 11, seed=7)
    # A slope along every feature keeps the tree balanced.
    gradients = np.stack([np.nansum(values, axis=1), np.ones(len(values))], axis=1).astype(np.float32)
    bench = naive.Bench(device, values, lanes, gradients, max_depth=16, reg_lambda=0.0)
    tree = bench.grow()
    assert np.diff(tree.level_starts)[:-2].max() > 4096
    for node, rows in naive.rows_by_node(bench.bins, tree).items():
        assert [tree.nodes["gradient"][node], tree.nodes["hessian"][node]] == bench.pairs[rows].sum(
            axis=0
        ).tolist()


@pytest.mark.parametrize("from_root", [True, False])
@pytest.mark.parametrize(("features", "depth"), [(4, 2), (70, 6), (4, 17)])
def test_each_row_gets_its_leafs_value(device, features, depth, from_root):
    bench = bench_for(device, 5003, features, max_depth=depth, min_child_weight=20.0)
    tree = bench.grow()
    expected = np.arange(5003, dtype=np.float32)
    margins = device.upload(expected.copy())
    device.add_leaves(bench.page, None if from_root else bench.routes, bench.tree, margins)

    for node, rows in naive.rows_by_node(bench.bins, tree).items():
        if not tree.rules["left"][node]:
            expected[rows] += tree.nodes["value"][node]
    np.testing.assert_array_equal(device.download(margins), expected)
