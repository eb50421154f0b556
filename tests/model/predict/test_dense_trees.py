"""Trees padded to one depth lead each row to the same leaf as the trees themselves."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import gpuboost as gb
from gpuboost.model.io.files import model_data_of
from gpuboost.model.predict import traverse
from gpuboost.model.predict.dense_trees import as_dense_trees
from gpuboost.model.trees import LOWEST_VALUE
from gpuboost.runtime.arrays import to_gpu
from gpuboost.runtime.cuda import uploads
from tests.samples import FEATURES, mixed_frame

EDGES = np.array(
    [np.nan, -np.inf, LOWEST_VALUE, -1, -1e-45, -0.0, 0, 1e-45, 1, -LOWEST_VALUE, np.inf], np.float32
)


def model_and_rows(features, classes=0, **params):
    """Thresholds and values are often the same number, and often an extreme one."""
    rng = np.random.default_rng(features)
    values = rng.normal(size=(1500, features)).astype(np.float32)
    label = rng.integers(0, classes, len(values)) if classes else rng.normal(size=len(values))
    params = {
        "device": "cpu",
        "max_bin": 16,
        **({"objective": "multi:softprob", "num_class": classes} if classes else {}),
        **params,
    }
    model_data = model_data_of(gb.train(None, (values, label), params=params, num_boost_round=11))
    trees = model_data.ensemble.trees
    trees = replace(
        trees,
        threshold=np.where(
            rng.random(len(trees.left)) < 0.5, trees.threshold, rng.choice(EDGES[2:-1], len(trees.left))
        ),
        missing_left=rng.random(len(trees.left)) < 0.5,
    )
    values = np.where(rng.random(values.shape) < 0.5, values, rng.choice(EDGES, values.shape))
    return gb.Model(replace(model_data, ensemble=replace(model_data.ensemble, trees=trees))), values


def leaf_values(dense, words, values):
    def goes_second(threshold, place):
        value = values[np.arange(len(values)), dense.features[place & 2**29 - 1]]
        return np.where(place < 0, -value, value) >= threshold.view(np.float32)

    nodes = np.ones(len(values), int)
    for _ in range(dense.depth):
        place = words[2 * nodes + 1]
        is_second = goes_second(words[2 * nodes], place)
        nodes = 2 * nodes + is_second
    children = words[2**dense.depth + nodes]
    continues = place & 2**30 >> is_second > 0
    while continues.any():
        threshold, place, first, second = dense.deep_splits[children * continues].T
        is_second = goes_second(threshold, place)
        children = np.where(continues, np.where(is_second, second, first), children)
        continues &= place & 2**30 >> is_second > 0
    return children.view(np.float32)


@pytest.mark.parametrize(
    ("params", "goes_deeper"),
    [
        ({"max_depth": 1}, False),
        ({"max_depth": 3}, False),
        ({"max_depth": 7}, False),
        ({"max_depth": 14}, True),
        ({"max_depth": 0, "max_leaves": 9, "grow_policy": "lossguide"}, False),
        ({"max_depth": 0}, True),
    ],
)
def test_a_dense_tree_leads_each_row_to_its_leaf(params, goes_deeper):
    model, values = model_and_rows(5, **params)
    trees = model_data_of(model).ensemble.trees
    dense, leaves = as_dense_trees(trees), model.predict(values, "leaf")
    assert (dense.deep_splits is not None) == goes_deeper
    for words, start, expected in zip(dense.words, trees.starts, leaves.T, strict=False):
        np.testing.assert_array_equal(leaf_values(dense, words, values), trees.value[start + expected])


def test_a_pruned_leaf_may_name_a_feature_that_no_split_has():
    xgboost = pytest.importorskip("xgboost")
    values = np.random.default_rng(0).normal(size=(500, 7))
    rows = xgboost.DMatrix(values[:, :6], 5 * (values[:, 0] > 0) + values[:, 6] / 2)
    booster = xgboost.train({"tree_method": "exact", "gamma": 20, "max_depth": 3}, rows, 3)
    trees = model_data_of(booster).ensemble.trees
    assert trees.feature.max() > 0
    assert as_dense_trees(trees).features.tolist() == [0]


def test_categories_get_no_dense_trees():
    data = gb.Dataset(mixed_frame(), label="price", features=FEATURES)
    model = gb.train(None, data, params={"device": "cpu"}, num_boost_round=3)
    assert as_dense_trees(model_data_of(model).ensemble.trees) is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("features", "params"),
    [
        (1, {"max_depth": 1}),
        (3, {"gamma": 1e9}),
        (30, {"max_depth": 10, "min_child_weight": 0, "lambda": 30}),
        (60, {"classes": 3, "num_parallel_tree": 2, "subsample": 0.8}),
        (300, {"max_depth": 7}),
        (5, {"max_depth": 0}),
        (300, {"classes": 3, "max_depth": 15, "min_child_weight": 0}),
        (4, {"num_parallel_tree": 7, "subsample": 0.8}),
    ],
)
@pytest.mark.parametrize("few_margins", [0, traverse.FEW_MARGINS], ids=["dense trees", "a warp a margin"])
def test_the_gpu_gives_the_cpus_bits(monkeypatch, features, params, few_margins):
    import cupy

    monkeypatch.setattr(traverse, "FEW_MARGINS", few_margins)
    model, values = model_and_rows(features, **params)
    assert as_dense_trees(model_data_of(model).ensemble.trees)
    for rows in (values, np.asfortranarray(values), values[:1], values[:0]):
        for rounds in ((0, 11), (2, 5)):
            found = model.predict(cupy.asarray(rows), "margin", iteration_range=rounds)
            np.testing.assert_array_equal(found.get(), model.predict(rows, "margin", iteration_range=rounds))


@pytest.mark.gpu
def test_trees_are_uploaded_once_for_a_stream_and_leave_the_gpu_with_their_model(monkeypatch):
    import cupy

    model, values = model_and_rows(5, max_depth=12)
    rows, expected, uploaded = cupy.asarray(values), model.predict(values), []
    monkeypatch.setattr(uploads, "to_gpu", lambda array: uploaded.append(array) or to_gpu(array))
    gc.collect()
    before = cupy.get_default_memory_pool().used_bytes()
    for streams, stream in enumerate([cupy.cuda.Stream(), cupy.cuda.Stream()], 1):
        with stream:
            for _ in range(3):
                np.testing.assert_array_equal(model.predict(rows).get(), expected)
        assert len(uploaded) == streams * len(traverse.PackedTrees._fields)
    assert cupy.get_default_memory_pool().used_bytes() > before
    del model
    gc.collect()
    assert cupy.get_default_memory_pool().used_bytes() == before
