"""The GPU gives the CPU's model and the CPU's predictions, bit for bit."""

import numpy as np
import pandas as pd
import pytest

import gpuboost as gb
from gpuboost.data.binning import external_memory
from gpuboost.model.model import predictor_of
from tests.samples import FEATURES, LABELS, mixed_frame, numeric_rows

pytestmark = pytest.mark.gpu


def on_both(data, params, **options):
    cpu, gpu = (
        gb.train(None, data, params={**params, "device": name}, **options) for name in ("cpu", "cuda")
    )
    assert gpu.report.device == "cuda"
    assert gpu.fingerprint == cpu.fingerprint
    assert gpu.history == cpu.history
    return gpu


@pytest.mark.parametrize("max_depth", [9, 12, 18])
def test_deep_and_shallow_trees_in_turn(max_depth):
    """A tree is deep only if it samples the first feature."""
    values, label = numeric_rows(30_000, 5)
    values[:, 1:] = values[:, 1:] > 0
    params = {"max_depth": max_depth, "colsample_bytree": 0.6, "lambda": 0}
    sizes = on_both((values, label), params, num_boost_round=12).trees_to_dataframe().groupby("Tree").size()
    assert sizes.min() <= 15
    assert sizes.max() > 256


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(
    "params", [{}, {"max_depth": 1, "max_bin": 16}, {"max_depth": 11, "max_bin": 700, "alpha": 0.5}]
)
def test_mixed_weighted_rows(label, params):
    import cupy

    frame = mixed_frame(20_000)
    data, test = (
        gb.Dataset(f, label=label, weight="weight", features=FEATURES) for f in (frame, mixed_frame(999, 1))
    )
    metrics = {
        "grade": ["merror", "mlogloss"],
        "sold": ["rmse", "error", "logloss"],
        "price": ["rmse", "mae"],
    }[label]
    model = on_both(
        data, {**params, "eval_metric": metrics}, num_boost_round=40, evals={"train": data, "test": test}
    )

    for output in ("value", "margin"):
        predictor = predictor_of(model, output)
        on_gpu = predictor.from_encoded(cupy.asarray(predictor.schema.read(frame)), threads=1)
        np.testing.assert_array_equal(on_gpu.get(), model.predict(frame, output))


@pytest.mark.parametrize(
    "params",
    [
        {"subsample": 0.4, "colsample_bytree": 0.7, "colsample_bylevel": 0.8, "colsample_bynode": 0.8},
        {"subsample": 0.2, "sampling_method": "gradient_based", "num_parallel_tree": 2},
        {"grow_policy": "lossguide", "max_leaves": 300, "max_depth": 0, "subsample": 0.9},
        {"max_depth": 0, "lambda": 0, "min_child_weight": 0},
        {"monotone_constraints": {"size": 1, "gappy": -1}, "max_delta_step": 0.5, "alpha": 0.2},
        {"interaction_constraints": [["size", "shop"], ["shop", "city", "day"]], "max_cat_threshold": 280},
        {"min_child_samples": 30, "max_depth": 11, "max_bin": 700, "colsample_bytree": 0.7},
        {"min_data_in_leaf": 9, "max_depth": 0, "subsample": 0.2, "sampling_method": "gradient_based"},
        {"rate_drop": 0.4, "max_cat_to_onehot": 400, "eta": [0.5, 0.4, 0.3, 0.2, 0.1]},
    ],
    ids=lambda params: next(iter(params)),
)
def test_tree_parameters_on_many_blocks_of_rows(params):
    data, test = (gb.Dataset(mixed_frame(rows), label="price", features=FEATURES) for rows in (100_000, 999))
    on_both(data, params, num_boost_round=5, evals={"test": test})


@pytest.mark.parametrize(("rows", "features"), [(1, 1), (400_000, 5), (30_000, 150), (3000, 2100)])
def test_arrays_on_the_gpu(rows, features):
    import cupy

    values, label = numeric_rows(rows, features)
    expected = gb.train(None, (values, label), params={"device": "cpu"}, num_boost_round=5)
    model = gb.train(
        None, (cupy.asarray(values, np.float64), cupy.asarray(label)), n_gpus=1, num_boost_round=5
    )
    assert model.fingerprint == expected.fingerprint
    predictions = model.predict(cupy.asarray(values))
    assert isinstance(predictions, cupy.ndarray)
    np.testing.assert_array_equal(predictions.get(), expected.predict(values))


def test_labels_on_the_gpu_are_classes_and_are_checked():
    import cupy

    values, label = (cupy.asarray(array) for array in numeric_rows(2000, 3))
    classes = cupy.where(label > 0.5, 7, cupy.where(label > -0.5, 3, -1))
    model = gb.train(None, (values, classes), params={"objective": "multi:softprob"}, num_boost_round=20)
    assert model.classes.tolist() == [-1, 3, 7]
    assert (model.predict(values, "class") == classes).mean() > 0.8
    label[1234] = np.nan
    with pytest.raises(gb.DataError, match="row 1,234"):
        gb.train(None, (values, label))


def test_class_weights_and_row_counts_with_labels_and_weights_on_the_gpu():
    import cupy

    values, label = numeric_rows(2_200_000, 3)  # So many that the count takes bits from the hessians.
    params = {"class_weight": "balanced", "min_child_samples": 5000}
    cpu, gpu = (
        gb.train(
            None,
            gb.Dataset(xp.asarray(values), label=xp.asarray(label > 1), weight=xp.asarray(abs(label))),
            params=params | {"device": name},
            num_boost_round=4,
        )
        for xp, name in ((np, "cpu"), (cupy, "cuda"))
    )
    assert gpu.fingerprint == cpu.fingerprint


def test_several_pages_and_early_stopping(monkeypatch):
    monkeypatch.setattr(external_memory, "PAGE_ROWS", 777)
    data, test = (gb.Dataset(mixed_frame(3000, seed), label="sold", features=FEATURES) for seed in (0, 1))
    model = on_both(data, {}, num_boost_round=300, evals={"test": test}, early_stopping_rounds=5)
    assert model.num_boosted_rounds < 200


@pytest.mark.parametrize("name", ["flights", "higgs", "diamonds", "letter", "bikeshare"])
def test_real_data(name, real_data, reference):
    rows = pd.read_parquet(real_data / f"{name}.parquet").drop(columns="is_test")
    on_both(
        rows,
        {**reference[name]["params"], "objective": reference[name]["objective"]},
        label="target",
        num_boost_round=50,
    )


def test_small_jobs_reuse_their_memory_and_a_large_one_gives_its_back():
    import cupy

    small, pool = numeric_rows(20_000, 20), cupy.get_default_memory_pool()
    pool.free_all_blocks()
    used, held = pool.used_bytes(), pool.total_bytes()
    totals = []
    for _ in range(6):
        gb.train(None, small, n_gpus=1, num_boost_round=3)
        totals.append(pool.total_bytes())
    assert totals[-1] == totals[2]
    gb.train(None, numeric_rows(20_000, 1000), n_gpus=1, params={"max_depth": 9}, num_boost_round=3)
    assert pool.used_bytes() <= used
    assert pool.total_bytes() <= held


def test_histograms_too_large_for_the_budget_are_built_in_batches():
    rows, params = numeric_rows(30_000, 300), {"max_depth": 0, "min_child_weight": 20}
    whole, tight = (
        gb.train(None, rows, 1, params=params | limit, num_boost_round=2)
        for limit in ({}, {"memory_limit": "100MB"})
    )
    assert tight.fingerprint == whole.fingerprint
