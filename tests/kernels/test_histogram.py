import math

import numpy as np
import pytest

import gpuboost as gb
from gpuboost.data.binning.bin_columns import build_bin_columns
from gpuboost.kernels.cpu import histogram_codegen
from gpuboost.kernels.cpu.backend import CpuBackend
from gpuboost.kernels.layouts import BINS, VALUES_PER_COLUMN
from tests.kernels import naive
from tests.samples import numeric_rows


@pytest.fixture
def root_histogram(monkeypatch):
    return lambda fixture: fixture.grow_noting_histograms(monkeypatch)[1][0][1][0]


@pytest.mark.parametrize(
    ("rows", "features"),
    [(1, 1), (700, 3), (5000, 8), (9001, 13), (30_000, 37), (2000, 300)],
)
def test_the_roots_histogram_matches_plain_sums(device, root_histogram, rows, features):
    values, bin_columns = naive.random_features(rows, features, seed=1)
    fixture = naive.TreeFixture(device, values, bin_columns, naive.random_gradients(rows, 2), max_depth=1)
    np.testing.assert_array_equal(
        root_histogram(fixture), naive.histogram(fixture.bins, fixture.pairs, bin_columns)
    )


@pytest.mark.parametrize("features", [65, 100, 144])
def test_the_smallest_layout_gives_the_same_sums(device, root_histogram, features):
    values, bin_columns = naive.random_features(2000, features, seed=1)
    layout = device.dense_layouts(len(bin_columns))[1]
    fixture = naive.TreeFixture(
        device, values, bin_columns, naive.random_gradients(2000, 2), layout=layout, max_depth=1
    )
    np.testing.assert_array_equal(
        root_histogram(fixture), naive.histogram(fixture.bins, fixture.pairs, bin_columns)
    )


def test_the_cpu_engine_staggers_its_columns(monkeypatch):
    usual, seen = CpuBackend.make_root, []

    def make_root(device, tree, bin_columns, *others):
        seen.append(np.diff(bin_columns.first_bin).tolist())
        usual(device, tree, bin_columns, *others)

    monkeypatch.setattr(CpuBackend, "make_root", make_root)
    values = np.random.default_rng(0).normal(size=(3000, 2))
    gb.train(None, (values, values[:, 0]), params={"device": "cpu"}, num_boost_round=1)
    assert seen == [[BINS + 1] * 2]


def test_staggered_columns_have_their_missing_bins_apart_in_the_cache_and_give_the_same_tree(comm):
    values, bin_columns = naive.random_features(3000, 100, seed=1, categories=600)
    trees = []
    for own in (bin_columns, bin_columns.staggered()):
        fixture = naive.TreeFixture(
            CpuBackend(comm, 3), values, own, naive.random_gradients(3000, 2), max_depth=4
        )
        trees.append(fixture.grow().conditions.tobytes())
    assert trees[0] == trees[1]
    numeric = naive.random_features(1, 100, seed=1, categories=0)[1].schema
    full = build_bin_columns(numeric, [np.arange(VALUES_PER_COLUMN)] * 100)
    assert [len(set(one.first_bin[:-1] % BINS)) for one in (full, full.staggered())] == [1, 100]


@pytest.mark.parametrize("sign", [1, -1, 0])
def test_sums_far_past_32_bits_stay_exact(device, root_histogram, sign):
    values, bin_columns = naive.random_features(20_000, 7, seed=3)
    gradients = np.random.default_rng(4).random((20_000, 2), np.float32)
    gradients[:, 0] = sign * gradients[:, 0] if sign else np.sign(gradients[:, 0] - 0.5)
    fixture = naive.TreeFixture(
        device, values, bin_columns, gradients, units=(2.0**-30, 2.0**-30), max_depth=1
    )
    expected = naive.histogram(fixture.bins, fixture.pairs, bin_columns)
    assert np.abs(expected).max(axis=0).min() > 2**33
    np.testing.assert_array_equal(root_histogram(fixture), expected)


@pytest.mark.parametrize(("features", "sparse"), [(3, False), (40, False), (5, True)])
def test_wide_sums_hold_rows_of_any_size_exactly(device, root_histogram, features, sparse):
    values, bin_columns = naive.random_features(30_000, features, seed=1, categories=0)
    gradients = naive.random_gradients(30_000, 2)
    gradients *= np.float32(2.0 ** np.random.default_rng(3).integers(-18, 28, (30_000, 1)))
    fixture = naive.TreeFixture(
        device, values, bin_columns, gradients, sparse=sparse, is_wide=True, max_depth=1
    )
    assert np.abs(fixture.pairs).max(axis=0).min() > 2**44
    np.testing.assert_array_equal(
        root_histogram(fixture), naive.histogram(fixture.bins, fixture.pairs, bin_columns)
    )


@pytest.mark.parametrize("units", [2.0**-18, 2.0**-28], ids=["without carries", "with carries"])
@pytest.mark.parametrize(("rows", "features"), [(60_000, 10), (20_000, 120)], ids=["few bins", "many bins"])
def test_sparse_pages_give_the_tree_of_dense_ones(device, rows, features, units):
    """Some features take several columns, and the many bins are more than a GPU's block can hold."""
    values, bin_columns = naive.random_features(rows, features, seed=1, categories=0)
    gradients, trees = naive.random_gradients(rows, 2).clip(-3, 3), []
    options = {"units": (units, units), "max_depth": 6, "colsample_bytree": 0.9, "subsample": 0.9}
    for sparse in (False, True):
        tree = naive.TreeFixture(device, values, bin_columns, gradients, sparse=sparse, **options).grow()
        trees.append(
            [tree.nodes["gradient"].tolist(), tree.nodes["hessian"].tolist(), tree.conditions.tolist()]
        )
    assert trees[0] == trees[1]
    assert len(trees[0][0]) > 20


def test_a_tiny_hessian_still_counts(device, root_histogram):
    values, bin_columns = naive.random_features(10, 1, seed=0)
    fixture = naive.TreeFixture(device, values, bin_columns, np.full((10, 2), 1e-16, np.float32), max_depth=1)
    assert root_histogram(fixture).sum(axis=0).tolist() == [0, 10]


def assert_devices_grow_one_tree(comm, rows, features, units):
    values, bin_columns = naive.random_features(rows, features, seed=1)
    gradients, trees = naive.random_gradients(rows, 2).clip(-3, 3), []
    options = {"units": (units, units), "max_depth": 7}
    for fixture in naive.fixtures_on_both_devices(comm, values, bin_columns, gradients, **options):
        fixture.builder.pool._words.fill(12345)
        tree = fixture.grow()
        trees.append(
            [tree.nodes[field].tolist() for field in ("gradient", "hessian")] + [tree.conditions.tolist()]
        )
    assert trees[0] == trees[1]
    assert len(trees[0][0]) > 50


@pytest.mark.gpu
@pytest.mark.parametrize("units", [2.0**-18, 2.0**-28], ids=["without carries", "with carries"])
@pytest.mark.parametrize(("rows", "features"), [(60_000, 3), (3000, 13), (40_000, 40), (20_000, 300)])
def test_histograms_that_are_written_without_being_cleared_give_the_same_tree(
    comm, monkeypatch, rows, features, units
):
    from gpuboost.kernels.cuda import histogram

    monkeypatch.setattr(histogram, "MIN_BYTES_TO_REPLACE", 0)
    assert_devices_grow_one_tree(comm, rows, features, units)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [8, 16, 32])
@pytest.mark.parametrize("min_bytes_to_replace", [0, math.inf], ids=["written", "added"])
@pytest.mark.parametrize("units", [2.0**-18, 2.0**-28], ids=["without carries", "with carries"])
@pytest.mark.parametrize("features", [13, 40, 130])
def test_blocks_of_any_width_give_the_same_tree(
    comm, monkeypatch, width, min_bytes_to_replace, units, features
):
    from gpuboost.kernels.cuda import histogram

    monkeypatch.setattr(histogram, "_narrowed", lambda widest, *_: min(widest, width))
    monkeypatch.setattr(histogram, "MIN_BYTES_TO_REPLACE", min_bytes_to_replace)
    assert_devices_grow_one_tree(comm, 20_000, features, units)


@pytest.mark.parametrize("features", [1, 13, 100])
def test_code_generated_for_the_columns_matches_plain_sums(comm, monkeypatch, root_histogram, features):
    monkeypatch.setattr(histogram_codegen, "_ADDITIONS_BEFORE_COMPILING", 0)
    monkeypatch.setattr(histogram_codegen, "_compiled", {})
    values, bin_columns = naive.random_features(9001, features, seed=1)
    gradients = naive.random_gradients(9001, 2)
    fixture = naive.TreeFixture(CpuBackend(comm, 3), values, bin_columns, gradients, max_depth=1)
    expected = naive.histogram(fixture.bins, fixture.pairs, bin_columns)
    np.testing.assert_array_equal(root_histogram(fixture), expected)
    assert [code.address > 0 for code in histogram_codegen._compiled.values()] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "features"), [(3_000_001, 3), (2_500_003, 20), (700_001, 130)])
@pytest.mark.parametrize("subsample", [1, 0.7])
def test_blocks_that_take_turns_at_a_nodes_rows_add_each_row_once(comm, rows, features, subsample):
    data, params = numeric_rows(rows, features), {"max_depth": 8, "subsample": subsample}
    cpu, gpu = (
        gb.train(None, data, params=params | {"device": name}, num_boost_round=2) for name in ("cpu", "cuda")
    )
    assert cpu.fingerprint == gpu.fingerprint
