"""Models with vector leaves, against the same trees with scalar leaves and against XGBoost."""

import json
import pickle
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import treelite
import xgboost as xgb

import gpuboost as gb
from gpuboost.data.adapters.sparse import CsrMatrix
from gpuboost.engine.tree_batches import join_trees, slice_trees
from gpuboost.model.inspection import IMPORTANCES
from gpuboost.model.predict import cpu_traverse
from gpuboost.model.trees import LEAF
from gpuboost.runtime.arrays import to_host
from gpuboost.runtime.cpu.threads import Threads
from tests.model import derived_models
from tests.model.io import test_onnx
from tests.model.io.test_xgboost_reader import CLASSES, IS_3_2, TARGETS, VALUES, boosted, with_categories
from tests.model.predict.test_outputs import random_model, random_rows
from tests.model.test_plotting import drawn

pytestmark = pytest.mark.filterwarnings("ignore:.*booster=dart.* is deprecated")
needs_3_4 = pytest.mark.skipif(IS_3_2, reason="XGBoost 3.2 lacks this for vector leaves")

VECTORS = {"multi_strategy": "multi_output_tree"}
STORED = Path(__file__).with_name("io") / "format_3_vectors.json"


def with_ensemble(model, **changes):
    model_data = model._model_data
    return gb.Model(replace(model_data, ensemble=replace(model_data.ensemble, **changes)))


def with_vectors(model, outputs=3):
    """Give the trees of a model with one output random vector leaves."""
    trees = model._model_data.ensemble.trees
    value = np.random.default_rng(0).normal(size=(len(trees.left), outputs)).astype(np.float32)
    return with_ensemble(model, trees=replace(trees, value=value), base_score=np.float32(range(outputs)))


def with_scalars(model):
    """Return the same model with a copy of each tree for each output."""
    ensemble = model._model_data.ensemble
    size, outputs = ensemble.parallel_trees, range(ensemble.outputs)
    rounds = [slice_trees(ensemble.trees, at, at + size) for at in range(0, len(ensemble.trees), size)]
    copies = [replace(trees, value=trees.value[:, output]) for trees in rounds for output in outputs]
    return with_ensemble(model, trees=join_trees(copies))


@pytest.mark.parametrize(("features", "outputs"), [(5, 2), (120, 19)])
@pytest.mark.parametrize("block_rows", [7, 64])
def test_margins_have_the_bits_of_scalar_leaves(features, outputs, block_rows, device_name, monkeypatch):
    monkeypatch.setattr(cpu_traverse, "_MAX_BLOCK_ROWS", block_rows)
    one_output, rows = random_model(features, [0, 9, 30] * 4, parallel=2), random_rows(150, features)
    model, start = with_vectors(one_output, outputs), np.random.default_rng(2).normal(size=(150, outputs))
    for options in ({}, {"iteration_range": (1, 4), "base_margin": start}):
        np.testing.assert_array_equal(
            model.predict(rows, "margin", device=device_name, **options),
            with_scalars(model).predict(rows, "margin", **options),
        )
    leaves = model.predict(rows, "leaf", (1, 4), device=device_name, strict_shape=True)
    np.testing.assert_array_equal(leaves, one_output.predict(rows, "leaf", (1, 4)).reshape(150, 3, 1, 2))


def test_sparse_rows_give_the_bits_of_dense_ones(device_name):
    xp = import_module("cupy" if device_name == "cuda" else "numpy")
    ensemble, dense = with_vectors(random_model(8, [0, 9, 30] * 4))._model_data.ensemble, random_rows(200, 8)
    is_stored = ~np.isnan(dense)
    bounds = np.cumulative_sum(is_stored.sum(axis=1), include_initial=True)
    sparse = CsrMatrix(*map(xp.asarray, (bounds, is_stored.nonzero()[1], dense[is_stored])), 8)
    options = range(1, 12), Threads(3)
    np.testing.assert_array_equal(
        to_host(ensemble.margins(sparse, *options)), ensemble.margins(dense, *options)
    )


@pytest.mark.parametrize(("output", "axes"), [("contributions", 2), ("interactions", (2, 3))])
def test_shap_values_are_those_of_scalar_leaves_and_add_up_to_the_margin(output, axes, device_name):
    model, rows = with_vectors(derived_models.derived_model(rounds=6)), derived_models.random_rows(40)
    found = model.predict(rows, output, (1, 5), device=device_name)
    np.testing.assert_array_equal(found, with_scalars(model).predict(rows, output, (1, 5)))
    np.testing.assert_allclose(found.sum(axis=axes), model.predict(rows, "margin", (1, 5)), atol=1e-5)


def test_the_explainer_has_the_outputs_last():
    model, rows = with_vectors(random_model(4, [3, 9])), random_rows(20, 4)
    explanation = model.explainer()(rows)
    assert explanation.shape == (20, 4, 3)
    margins = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(margins, model.predict(rows, "margin"), atol=1e-5)


def test_the_fingerprint_covers_each_output_of_the_leaves_and_no_inner_value():
    model = with_vectors(random_model(4, [3, 9]))
    trees = model._model_data.ensemble.trees
    for node in (0, len(trees.left) - 1):
        for output in range(3):
            value = trees.value.copy()
            value[node, output] += 1
            changed = with_ensemble(model, trees=replace(trees, value=value))
            assert (changed.fingerprint != model.fingerprint) == (trees.left[node] == LEAF)


def assert_same(model, booster, rows):
    data = xgb.DMatrix(rows, enable_categorical=True)
    np.testing.assert_allclose(model.predict(rows), booster.predict(data), atol=1e-5)
    some = booster.predict(data, output_margin=True, iteration_range=(1, 3))
    np.testing.assert_allclose(model.predict(rows, "margin", (1, 3)), some, atol=1e-5)
    np.testing.assert_array_equal(model.predict(rows, "leaf"), booster.predict(data, pred_leaf=True))
    for kind in IMPORTANCES:
        assert model.importance(kind) == pytest.approx(booster.get_score(importance_type=kind), rel=1e-5)
    if not IS_3_2:
        for output, flag in (("contributions", "pred_contribs"), ("interactions", "pred_interactions")):
            theirs = booster.predict(data, **{flag: True})
            np.testing.assert_allclose(model.predict(rows, output), theirs, atol=2e-5)


def categories_and_targets():
    frame, label = with_categories()
    return frame, np.stack([label, TARGETS[:, 1]], axis=1)


@pytest.mark.parametrize(
    ("params", "rows", "label"),
    [
        pytest.param({}, VALUES, TARGETS, id="targets"),
        pytest.param({"gamma": 1e9}, VALUES, TARGETS, id="single leaves"),
        pytest.param({"grow_policy": "lossguide", "max_leaves": 7}, VALUES, TARGETS, id="best first"),
        pytest.param({"num_parallel_tree": 2, "subsample": 0.5}, VALUES, TARGETS, id="forests"),
        pytest.param({"objective": "multi:softprob", "num_class": 3}, VALUES, CLASSES, id="classes"),
        pytest.param({"rate_drop": 0.5, "booster": "dart"}, VALUES, TARGETS, id="dart", marks=needs_3_4),
        pytest.param({}, *categories_and_targets(), id="categories", marks=needs_3_4),
    ],
)
def test_a_model_of_xgboosts_predicts_the_same_here_and_when_saved_again(params, rows, label, tmp_path):
    booster, rows = boosted(VECTORS | params, rows, label), rows[:60]
    for suffix in ("json", "ubj"):
        booster.save_model(tmp_path / f"theirs.{suffix}")
        model = gb.load(tmp_path / f"theirs.{suffix}")
        assert_same(model, booster, rows)
        model.save(tmp_path / f"ours.{suffix}")
        again = xgb.Booster(model_file=tmp_path / f"ours.{suffix}")
        assert_same(model, again, model.encode(rows))
        assert gb.load(again).fingerprint == model.fingerprint


def test_statistics_of_categories_survive_files_and_pickles_and_open_elsewhere(tmp_path):
    model, rows = with_vectors(derived_models.derived_model()), derived_models.random_rows(100)
    model.save(path := tmp_path / "model.json", xgboost_recodes=False)
    for again in (gb.load(path), pickle.loads(pickle.dumps(model))):
        for name, array in vars(model._model_data.ensemble.trees).items():
            np.testing.assert_array_equal(getattr(again._model_data.ensemble.trees, name), array)
    encoded = model.encode(rows)
    theirs = xgb.Booster(model_file=path).inplace_predict(encoded)
    np.testing.assert_allclose(theirs, model.predict(rows), atol=1e-5)
    codes = encoded.assign(**{name: encoded[name].cat.codes.replace(-1, np.nan) for name in ("city", "shop")})
    theirs = treelite.gtil.predict(treelite.frontend.load_xgboost_model(path), codes.to_numpy(np.float32))
    np.testing.assert_allclose(theirs.reshape(100, 3), model.predict(rows), atol=1e-5)


def test_an_xgboost_that_loses_categorical_splits_gets_no_booster_and_its_copy_is_refused():
    model, copied = gb.load(STORED), xgb.Booster(model_file=STORED).copy()
    if IS_3_2:
        with pytest.raises(gb.GPUBoostError, match=r"Upgrade to XGBoost 3\.3"):
            model.get_booster()
        with pytest.raises(gb.DataError, match="categorical splits have no categories"):
            gb.load(copied)
    else:
        assert gb.load(copied).fingerprint == gb.load(model.get_booster()).fingerprint == model.fingerprint


def test_a_model_without_trees_keeps_its_kind_of_leaves():
    model = pickle.loads(pickle.dumps(with_vectors(random_model(2, []))))
    assert model._model_data.ensemble.trees.value.shape == (0, 3)
    assert model.predict(random_rows(2, 2)).tolist() == [[0, 1, 2]] * 2
    assert model.trees_to_dataframe().empty


def test_a_stored_file_still_opens():
    model, rows = gb.load(STORED), pd.DataFrame({"size": [0.0, 1.0, np.nan], "town": ["Ely", "York", None]})
    assert model.fingerprint == "3743ec20cac85a5ea200ed7b5a02291a"
    expected = [[0.3733, 1.8753], [1.3804, 0.19], [1.3804, 0.19]]
    np.testing.assert_allclose(model.predict(rows), expected, atol=1e-4)
    theirs = xgb.Booster(model_file=STORED).inplace_predict(rows.astype({"town": "category"}))  # Other codes.
    np.testing.assert_allclose(theirs, expected, atol=1e-4)


def without(tree, *keys):
    return {key: part for key, part in tree.items() if key not in keys}


def sized(tree, size):
    return tree | {"tree_param": tree["tree_param"] | {"size_leaf_vector": str(size)}}


def with_last(tree, key, item):
    return tree | {key: [*tree[key][:-1], item]}


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        (lambda tree: sized(tree, 1), "only some of its trees have vector leaves"),
        (lambda tree: sized(tree, 2**40), "a value for each output"),
        (lambda tree: without(tree, "leaf_weights", "loss_changes", "sum_hessian"), "3.1 and earlier"),
        (lambda tree: tree | {"leaf_weights": tree["leaf_weights"][2:]}, "leaf_weights has the wrong length"),
        (lambda tree: tree | {"base_weights": tree["base_weights"][2:]}, "base_weights has the wrong length"),
        (lambda tree: with_last(tree, "leaf_weights", 1e39), "not finite"),
        (lambda tree: with_last(tree, "leaf_weights", "1"), "malformed"),
        (lambda tree: with_last(tree, "right_children", -1), "leaves and leaf_weights disagree"),
        (lambda tree: with_last(tree, "right_children", 0), "leaves and leaf_weights disagree"),
        (lambda tree: with_last(tree, "right_children", 4), "leaves and leaf_weights disagree"),
    ],
)
def test_a_damaged_or_unsupported_file_is_refused_with_the_cause(damaged, message, tmp_path):
    document = json.loads(STORED.read_text())
    trees = document["learner"]["gradient_booster"]["model"]["trees"]
    trees[0] = damaged(trees[0])
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(gb.DataError, match=message):
        gb.load(tmp_path / "model.json")


def test_onnx_runtime_predicts_the_same():
    model, rows = with_vectors(derived_models.derived_model(rounds=6)), derived_models.random_rows(100)
    model = gb.Model(replace(model._model_data, best_iteration=3, stops_at_best=True))
    test_onnx.assert_same(model, rows, test_onnx.columns_of(rows))


@needs_3_4
def test_the_table_of_nodes_is_xgboosts():
    booster = boosted(VECTORS, label=TARGETS)
    ours, theirs = gb.load(booster).trees_to_dataframe(), booster.trees_to_dataframe()
    pd.testing.assert_frame_equal(ours, theirs.astype(ours.dtypes))


def test_a_plot_names_the_outputs_that_a_leaf_changes_most():
    model = with_vectors(random_model(2, [1]))
    trees = replace(model._model_data.ensemble.trees, value=np.float32([[0, 0, 0], [1, -3, 2], [5, 4, 0]]))
    ax = drawn(with_ensemble(model, trees=trees).plot_tree)
    assert {"1: -3\n2: +2 …", "0: +5\n1: +4 …"} <= {text.get_text() for text in ax.texts}
    assert ax.get_title() == "Tree 0: round 0"
    assert "1 trees and 2 vector leaves" in model._repr_html_()
