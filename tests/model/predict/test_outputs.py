"""Leaves, margins and contributions on both devices, against their definitions."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from itertools import combinations
from math import comb

import numpy as np
import pandas as pd
import pytest

import gpuboost as gb
from gpuboost.data.adapters.sparse import CsrMatrix
from gpuboost.data.schema import Feature, Schema
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.model import predictor_of
from gpuboost.model.model_data import ModelData
from gpuboost.model.predict import batches, cpu_traverse, shap
from gpuboost.model.predict.predictor import OUTPUTS
from gpuboost.model.predict.shap import contributions
from gpuboost.model.trees import LEAF, LOWEST_VALUE, Trees
from gpuboost.runtime.arrays import to_host
from gpuboost.runtime.cpu.threads import Threads
from gpuboost.runtime.cuda.fraction import gpu_fraction
from tests.samples import FEATURES, mixed_frame, with_label

CODES = 40  # Feature 0 holds categories' codes.


def random_tree(rng, features, splits, is_chain):
    """Some nodes have no cover, and some splits part missing from present."""
    nodes = [{"cover": 100.0}]
    for _ in range(splits):
        leaves = [node for node in nodes if "left" not in node]
        node = leaves[-1 - rng.integers(min(2, len(leaves)))] if is_chain else rng.choice(leaves)
        fraction = rng.choice([0, rng.uniform(0.2, 0.8)], p=[0.02, 0.98] if is_chain else [0.15, 0.85])
        node |= {"left": len(nodes), "right": len(nodes) + 1, "missing_left": rng.random() < 0.5}
        node["feature"] = rng.integers(features)
        if node["feature"]:
            node["threshold"] = rng.choice([LOWEST_VALUE, rng.normal()], p=[0.1, 0.9])
        else:
            node["categories"] = sorted(rng.choice(CODES, CODES // 2, replace=False))
        nodes += [{"cover": node["cover"] * fraction}, {"cover": node["cover"] * (1 - fraction)}]
    return nodes


def random_model(features, splits, is_chain=False, outputs=1, parallel=1):
    rng = np.random.default_rng(features)
    grown = [random_tree(rng, features, count, is_chain) for count in splits]
    nodes = [node for tree in grown for node in tree]

    def column(key, default, dtype):
        return np.array([node.get(key, default) for node in nodes], dtype)

    sets = [node.get("categories", []) for node in nodes]
    trees = Trees(
        starts=np.cumsum([0, *map(len, grown)]),
        left=column("left", LEAF, np.int32),
        right=column("right", LEAF, np.int32),
        feature=column("feature", 0, np.int32),
        threshold=column("threshold", 0, np.float32),
        missing_left=column("missing_left", False, bool),
        value=rng.normal(size=len(nodes)).astype(np.float32),
        gain=column("gain", 1, np.float32),
        cover=column("cover", 0, np.float32),
        category_starts=np.cumsum([0, *map(len, sets)]),
        categories=np.array([code for codes in sets for code in codes], np.int32),
    )
    ensemble = Ensemble(
        trees, "reg:squarederror", np.arange(outputs, dtype=np.float32), parallel_trees=parallel
    )
    schema = Schema(tuple(Feature(f"f{position}") for position in range(features)), has_names=False)
    return gb.Model(ModelData(ensemble, schema, None, {}, None))


def random_rows(rows, features):
    rng = np.random.default_rng(1)
    values = rng.normal(size=(rows, features)).astype(np.float32)
    values[:, 0] = rng.integers(-2, CODES + 30, rows)
    return np.where(
        rng.random(values.shape) < 0.2,
        rng.choice(np.float32([np.nan, np.inf, -np.inf]), values.shape),
        values,
    )


def children(trees, root, node, row):
    """The one that the row goes to, and the other."""
    value = row[trees.feature[node]]
    categories = trees.categories[trees.category_starts[node] : trees.category_starts[node + 1]]
    if np.isnan(value):
        left = trees.missing_left[node]
    else:
        left = (
            value not in categories if len(categories) else max(value, LOWEST_VALUE) < trees.threshold[node]
        )
    both = (root + trees.left[node], root + trees.right[node])
    return both if left else both[::-1]


def naive_leaf(trees, tree, row):
    root = node = trees.starts[tree]
    while trees.left[node] != LEAF:
        node = children(trees, root, node, row)[0]
    return node - root


def shapley_values(trees, tree, row):
    """By the definition, over every subset of the features. The last is the mean."""
    root, count = trees.starts[tree], len(row)
    ways = cache(lambda node: children(trees, root, node, row))

    def expected(node, known):
        if trees.left[node] == LEAF:
            return float(trees.value[node])
        if trees.feature[node] in known:
            return expected(ways(node)[0], known)
        covers = [float(trees.cover[child]) for child in ways(node)]
        fractions = [cover / sum(covers) if any(covers) else 0.5 for cover in covers]
        return sum(
            fraction * expected(child, known) for fraction, child in zip(fractions, ways(node), strict=True)
        )

    subsets = [frozenset(some) for size in range(count + 1) for some in combinations(range(count), size)]
    worth = {known: expected(root, known) for known in subsets}
    return [
        sum(
            (worth[s | {feature_index}] - worth[s]) / comb(count - 1, len(s))
            for s in subsets
            if feature_index not in s
        )
        / count
        for feature_index in range(count)
    ] + [worth[frozenset()]]


@pytest.mark.parametrize("features", [5, 120])  # The wider rows do not fit a GPU's shared memory.
def test_leaves_and_margins_match_a_naive_traversal(features, device_name):
    model = random_model(features, [0, 9, 30] * 8, outputs=3, parallel=2)
    rows, trees = random_rows(150, features), model._model_data.ensemble.trees
    leaves = np.array([[naive_leaf(trees, tree, row) for tree in range(6, 18)] for row in rows])
    np.testing.assert_array_equal(model.predict(rows, "leaf", (1, 3), device=device_name), leaves)
    margins = np.tile(np.float32([0, 1, 2]), (150, 1))
    for tree in range(6, 18):
        margins[:, tree // 2 % 3] += trees.value[trees.starts[tree] + leaves[:, tree - 6]]
    np.testing.assert_array_equal(model.predict(rows, "margin", (1, 3), device=device_name), margins)


@pytest.mark.parametrize("block_rows", [1, 16, 37, 1024])
@pytest.mark.parametrize(
    ("splits", "is_chain"), [([0, 1, 2, 5, 31, 200], False), ([7, 40], True)], ids=["bushy", "chains"]
)
def test_the_cpu_finds_the_same_leaves_in_blocks_of_any_size(splits, is_chain, block_rows, monkeypatch):
    monkeypatch.setattr(cpu_traverse, "_MAX_BLOCK_ROWS", block_rows)
    model, rows = random_model(12, splits * 3, is_chain), random_rows(120, 12)
    trees = model._model_data.ensemble.trees
    for row, node in enumerate(np.flatnonzero(trees.feature)[:60]):
        rows[row, trees.feature[node]] = trees.threshold[node]
    due = [[naive_leaf(trees, tree, row) for tree in range(len(trees))] for row in rows]
    for laid_out in (rows, np.asfortranarray(rows)):
        np.testing.assert_array_equal(model.predict(laid_out, "leaf"), due)
    for tree in range(4):  # These read only some of the columns.
        np.testing.assert_array_equal(
            model.predict(rows, "leaf", (tree, tree + 1)).T, [np.transpose(due)[tree]]
        )


@pytest.mark.parametrize(
    ("features", "splits", "is_chain", "rows"),
    [(4, [0, 1, 25, 25], False, 20), (3, [50], True, 20), (10, [45], True, 3)],
    ids=["bushy", "deep", "two passes"],
)
def test_contributions_are_shapley_values(features, splits, is_chain, rows, device_name):
    model, values = random_model(features, splits, is_chain), random_rows(rows, features)
    trees = model._model_data.ensemble.trees
    [(traversal, _)] = shap.plan_traversals(trees, np.arange(len(trees)), features)
    assert (traversal.levels > 40, traversal.passes) == (is_chain, 2 if features > 8 else 1)
    expected = [[shapley_values(trees, tree, row) for tree in range(len(trees))] for row in values]
    found = model.predict(values, "contributions", device=device_name)
    np.testing.assert_allclose(found, np.sum(expected, axis=1), atol=2e-6)


def test_contributions_add_up_to_the_margin_on_paths_of_many_features(device_name, monkeypatch):
    model = random_model(60, [0, 100, 7] * 4, is_chain=True, outputs=2, parallel=2)
    rows = random_rows(700, 60)
    options = {"iteration_range": (1, 3), "base_margin": np.ones((700, 2))}
    whole = model.predict(rows, "contributions", **options)
    assert whole.shape == (700, 2, 61)
    np.testing.assert_allclose(whole.sum(axis=2), model.predict(rows, "margin", **options), atol=1e-5)
    monkeypatch.setattr(shap, "_MAX_SPLITS", 60)
    in_pieces = model.predict(rows, "contributions", device=device_name, **options)
    np.testing.assert_allclose(in_pieces, whole, atol=1e-6)


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_sparse_rows_give_the_bits_of_dense_ones(index_type, device_name, monkeypatch):
    monkeypatch.setattr(cpu_traverse, "_MAX_BLOCK_ROWS", 23)
    xp, rng = import_module("cupy" if device_name == "cuda" else "numpy"), np.random.default_rng(0)
    ensemble = random_model(40, [0, 9, 30] * 24, outputs=3, parallel=2)._model_data.ensemble
    dense = random_rows(900, 40).round(1)  # Zeros and NaN are stored too.
    is_stored = rng.random(dense.shape) < rng.choice([0, 0.03, 0.3, 1], (900, 1))
    bounds = np.cumulative_sum(is_stored.sum(axis=1), include_initial=True)
    indices = (xp.asarray(each, index_type) for each in (bounds, is_stored.nonzero()[1]))
    sparse = CsrMatrix(*indices, xp.asarray(dense[is_stored]), 40).slice(50, 850)
    dense, options = np.where(is_stored, dense, np.nan)[50:850], (range(1, 12), Threads(3))
    for find in (ensemble.margins, ensemble.leaves, lambda *given: contributions(ensemble, *given, None)):
        np.testing.assert_array_equal(to_host(find(sparse, *options)), find(dense, *options))
        assert not find(sparse.slice(5, 5), *options).size


def test_a_model_without_trees_gives_its_base_score(device_name):
    model, rows = random_model(2, [], outputs=2), random_rows(3, 2)
    assert model.predict(rows, "leaf", device=device_name).shape == (3, 0)
    assert model.predict(rows, "contributions", device=device_name).tolist() == [[[0, 0, 0], [0, 0, 1]]] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("is_chain", [False, True])
def test_the_gpu_gives_the_cpus_contributions_bit_for_bit(is_chain, monkeypatch):
    import cupy

    monkeypatch.setattr(batches, "gpu_batch_bytes", lambda: 300_000)  # Each block then takes several turns.
    model, rows = random_model(30, [80] * 6, is_chain, outputs=2), random_rows(5000, 30)
    start = np.random.default_rng(0).normal(size=(5000, 2)).astype(np.float32)
    on_gpu = predictor_of(model, "contributions").from_encoded(cupy.asarray(rows), 1, cupy.asarray(start).T)
    np.testing.assert_array_equal(on_gpu.get(), model.predict(rows, "contributions", base_margin=start))


@pytest.mark.gpu
@pytest.mark.parametrize("output", OUTPUTS)
def test_results_come_back_where_the_rows_were(output):
    import cupy
    import dask.array as da

    frame = mixed_frame(900)
    model = gb.train(
        None, with_label(frame, "grade"), label="grade", params={"device": "cpu"}, num_boost_round=3
    )
    found = model.predict(frame[FEATURES], output, device="cuda")
    assert isinstance(found, np.ndarray)
    np.testing.assert_array_equal(found, model.predict(frame, output))

    numeric, rows = random_model(4, [9, 9]), random_rows(300, 4)
    model_data = numeric._model_data
    binary = replace(model_data.ensemble, objective_name="binary:logitraw")
    model = gb.Model(replace(model_data, ensemble=binary, classes=(3, 7)))
    lazy = model.predict(da.from_array(cupy.asarray(rows), chunks=(100, 4), asarray=False), output)
    assert isinstance(lazy._meta, cupy.ndarray)
    for found in (lazy.compute(scheduler="sync"), model.predict(cupy.asarray(rows), output, device="cpu")):
        np.testing.assert_array_equal(found.get(), model.predict(rows, output))


@pytest.mark.gpu
@pytest.mark.parametrize("output", ["value", "leaf", "contributions"])
def test_batches_on_the_gpu_give_the_cpus_bits(output, monkeypatch):
    import cupy
    import cupyx.scipy.sparse
    import scipy.sparse

    model, dense = random_model(12, [20] * 6, outputs=2), random_rows(3000, 12)
    sparse = scipy.sparse.csr_matrix(np.where(np.random.default_rng(0).random(dense.shape) < 0.4, dense, 0))
    start = np.random.default_rng(0).normal(size=(3000, 2))
    monkeypatch.setattr(batches, "gpu_batch_bytes", lambda: 50_000)
    for rows, uploaded in ((dense, cupy.asarray(dense)), (sparse, cupyx.scipy.sparse.csr_matrix(sparse))):
        expected = model.predict(rows, output, base_margin=start)
        np.testing.assert_array_equal(model.predict(rows, output, base_margin=start, device="cuda"), expected)
        for device in (None, "cpu"):
            found = model.predict(uploaded, output, base_margin=cupy.asarray(start), device=device)
            np.testing.assert_array_equal(found.get(), expected)


@pytest.mark.gpu
def test_host_rows_larger_than_a_fraction_of_the_gpu_pass_through_it():
    import cupy

    model, rows = random_model(40, [9, 9]), np.tile(random_rows(1000, 40), (800, 1))
    with gpu_fraction(rows.nbytes / 2 / cupy.cuda.runtime.memGetInfo()[1]):
        found = [model.predict(rows, output, device="cuda") for output in ("value", "contributions")]
    np.testing.assert_array_equal(found[0], model.predict(rows))
    np.testing.assert_array_equal(found[1][-1000:], model.predict(rows[:1000], "contributions"))


@pytest.mark.gpu
@pytest.mark.parametrize("output", ["margin", "contributions"])
def test_a_dask_cudf_frame_gives_cudf_partitions(output):
    cudf, dask_cudf = pytest.importorskip("cudf"), pytest.importorskip("dask_cudf")
    model, rows = random_model(4, [9, 9]), pd.DataFrame(random_rows(300, 4)).add_prefix("f")
    lazy = model.predict(dask_cudf.from_cudf(cudf.from_pandas(rows), npartitions=2), output)
    found = lazy.compute(scheduler="sync")
    assert isinstance(found, cudf.Series | cudf.DataFrame)
    np.testing.assert_array_equal(found.to_numpy(), model.predict(rows, output))
