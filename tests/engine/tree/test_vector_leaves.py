"""Training with vector leaves: against XGBoost, against sums in NumPy, and however the rows are divided."""

from collections import Counter
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from scipy.sparse import csr_array
from sklearn.metrics import log_loss

import gpuboost as gb
from gpuboost.engine.boosting.statistics_layout import MAX_MEANS
from gpuboost.engine.tree import level
from gpuboost.engine.tree.exchange import HistogramExchange
from gpuboost.engine.tree.histogram_pool import HistogramPool, min_pool_bytes
from gpuboost.engine.tree.message_plan import MessagePlan
from tests.engine.memory.test_plan import train as train_on_ranks
from tests.model.io.test_xgboost_reader import IS_3_2
from tests.samples import FEATURES, mixed_frame

VECTORS = {"multi_strategy": "multi_output_tree"}
needs_3_4 = pytest.mark.skipif(IS_3_2, reason="XGBoost 3.2 regularizes vector leaves in another way")


def rows_with_targets(rows, targets, seed=0, features=8):
    """Features of 20 values, so that every library finds the same cuts, and targets with common causes."""
    fixed, random = np.random.default_rng(7), np.random.default_rng(seed)
    values = random.integers(-10, 10, (rows, features)).astype(np.float32)
    causes = np.tanh(values @ fixed.normal(size=(features, 5)) / 9)
    label = causes @ fixed.normal(size=(5, targets)) + random.normal(0, 0.3, (rows, targets))
    values[random.random(values.shape) < 0.05] = np.nan
    return values, label.astype(np.float32)


def frame_with_targets(rows, seed):
    frame = mixed_frame(rows, seed)
    targets = {f"t{power}": np.sin(frame["price"] * power / 2) + frame["size"] * power for power in range(5)}
    return gb.Dataset(frame.assign(**targets), label=list(targets), weight="weight", features=FEATURES)


def train(data, rounds=3, options=None, **params):
    return gb.train(None, data, params=VECTORS | params, num_boost_round=rounds, **options or {})


def trees_of(model):
    return model._model_data.ensemble.trees


VALUES, TARGETS = rows_with_targets(1500, 5)
FRAMES = frame_with_targets(3000, 0), frame_with_targets(500, 1)


@needs_3_4
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"reg_alpha": 2, "reg_lambda": 9, "min_child_weight": 40, "gamma": 15},
        {"max_delta_step": 0.4},
        {"grow_policy": "lossguide", "max_leaves": 9, "max_depth": 0},
        {"interaction_constraints": "[[0, 1, 2], [3, 4, 5, 6, 7]]"},
        {"objective": "multi:softprob", "num_class": 5, "min_child_weight": 3},
    ],
    ids=lambda params: next(iter(params), "default"),
)
def test_the_exact_search_gives_the_trees_of_xgboost(params, device_name):
    params = {"max_depth": 4} | params
    label = TARGETS.argmax(axis=1) if "num_class" in params else TARGETS
    model = train((VALUES, label), device=device_name, **params)
    booster = xgb.train(VECTORS | params | {"nthread": 1}, xgb.DMatrix(VALUES, label), 3)
    np.testing.assert_allclose(model.predict(VALUES), booster.inplace_predict(VALUES), atol=1e-4)
    ours, theirs = trees_of(model), trees_of(gb.load(booster))
    assert len(ours) == 3
    np.testing.assert_allclose(np.sort(ours.cover), np.sort(theirs.cover), rtol=1e-4)
    np.testing.assert_allclose(np.sort(ours.gain), np.sort(theirs.gain), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(
    "params",
    [{"sketch_size": 2}, {"subsample": 0.3}, {"max_leaves": 7, "grow_policy": "lossguide"}, {"max_depth": 0}],
    ids=lambda params: next(iter(params)),
)
def test_a_leaf_is_fitted_to_all_its_rows_and_outputs(params, device_name):
    values, label = rows_with_targets(4000, 5)
    model = train((values, label), 1, device=device_name, base_score=0, eta=0.5, reg_lambda=0.01, **params)
    by_leaf = pd.DataFrame(label).groupby(model.predict(values, "leaf").ravel())
    expected = 0.5 * by_leaf.transform("sum") / (by_leaf.transform("size").to_numpy()[:, None] + 0.01)
    assert by_leaf.ngroups >= 7
    np.testing.assert_allclose(model.predict(values), expected, atol=1e-5)


@pytest.mark.parametrize(("max_cat_to_onehot", "sizes"), [(4, range(1, 6)), (7, [1])])
def test_the_root_takes_the_best_set_of_categories(max_cat_to_onehot, sizes, device_name):
    codes = np.random.default_rng(0).integers(-1, 6, 900)
    effects = np.array([[0, 0], [0, 3], [1, 0], [0, 3], [1, 0], [0, 2], [0, 3]], np.float32)
    label, frame = effects[codes], pd.DataFrame({"kind": pd.Categorical.from_codes(codes, list("abcdef"))})
    params = {"max_depth": 1, "reg_lambda": 0, "max_cat_to_onehot": max_cat_to_onehot, "device": device_name}
    residuals = label - label.mean(axis=0, dtype=float)
    sides = [
        np.isin(codes, [*chosen, *missing])
        for size in sizes
        for chosen in combinations(range(6), size)
        for missing in ([], [-1])
    ]
    gains = [sum((residuals[one].sum(axis=0) ** 2).sum() / one.sum() for one in (s, ~s)) for s in sides]
    assert trees_of(train((frame, label), 1, **params)).gain[0] == pytest.approx(max(gains), rel=1e-4)


def test_a_set_is_found_in_any_column_of_a_feature(device_name):
    codes = np.arange(6000) % 600
    frame = pd.DataFrame({"shop": pd.Categorical(codes)})
    label = np.isin(codes, [300, 333, 480])[:, None] * np.float32([1, -2])
    params = {"max_depth": 1, "eta": 1, "reg_lambda": 0, "category_statistics": False, "device": device_name}
    np.testing.assert_allclose(train((frame, label), 1, **params).predict(frame), label, atol=1e-5)


def test_a_category_is_learned_by_more_classes_than_it_has_means(device_name):
    codes = np.random.default_rng(0).integers(0, MAX_MEANS + 16, 3000)
    frame = pd.DataFrame({"kind": pd.Categorical(codes)})
    model = train((frame, codes), 20, objective="multi:softprob", device=device_name)
    np.testing.assert_array_equal(model.predict(frame, "class"), codes)


def test_a_column_of_random_ids_costs_under_two_percent(device_name):
    (values, label), ids = rows_with_targets(6000, 5), np.random.default_rng(1).integers(0, 400, 6000)
    plain = pd.DataFrame(values).add_prefix("f")
    without, with_ids = (
        np.std(train((one[:4000], label[:4000]), 20, device=device_name).predict(one[4000:]) - label[4000:])
        for one in (plain, plain.assign(id=pd.Categorical(ids)))
    )
    assert with_ids < 1.02 * without


@pytest.mark.parametrize("sketch_size", [2, 5])
def test_min_child_samples_is_exact(sketch_size, device_name):
    params = {"min_child_samples": 23, "max_depth": 9, "sketch_size": sketch_size, "device": device_name}
    leaves = train((VALUES, TARGETS), **params).predict(VALUES, "leaf")
    assert min(min(Counter(of_tree).values()) for of_tree in leaves.T) == 23


WAYS = [
    {},
    {"sketch_size": 2, "subsample": 0.6, "colsample_bytree": 0.8, "colsample_bynode": 0.7},
    {"sketch_size": 3, "min_child_samples": 30, "category_statistics": False, "max_bin": 400},
    {"sketch_size": 3, "one_drop": True, "num_parallel_tree": 2, "max_leaves": 6},
]


@pytest.mark.parametrize("params", WAYS, ids=["plain", "sampled", "counted", "dart"])
def test_one_model_on_any_ranks_and_device_and_with_little_room(params, device_name, monkeypatch):
    def outcome(ranks, device):
        return train_on_ranks(VECTORS | params, ranks, device, data=FRAMES, rounds=3).model

    def smallest_pool(columns, _, backend, outputs):
        return HistogramPool(columns, outputs * min_pool_bytes(columns), backend, outputs)

    expected = outcome(1, "cpu")
    assert outcome(3, "cpu") == outcome(1, device_name) == expected
    monkeypatch.setattr("gpuboost.engine.tree.inputs.plan_messages", MessagePlan)  # A shard for each rank.
    assert outcome(2, "cpu") == expected
    monkeypatch.setattr(HistogramExchange, "stages", lambda _, level, __: min(level.pairs, 3))
    assert outcome(2, "cpu") == expected
    monkeypatch.setattr(level, "HistogramPool", smallest_pool)
    assert outcome(1, device_name) == expected


def test_sparse_and_paged_rows_give_the_same_model(device_name):
    values, label = rows_with_targets(30_000, 4, features=60)
    values[np.random.default_rng(1).random(values.shape) < 0.9] = np.nan
    stored = ~np.isnan(values)
    matrix = csr_array((values[stored], stored.nonzero()), values.shape)
    params = VECTORS | {"sketch_size": 2, "subsample": 0.05}
    expected = train_on_ranks(params, data=[(values, label)])
    assert train_on_ranks(params, 1, device_name, data=[(matrix, label)]).model == expected.model
    limit = 3.5e6 if device_name == "cpu" else 4.1e6  # A GPU cannot keep its rows' arrays on disk.
    paged = train_on_ranks(params | {"memory_limit": limit}, 1, device_name, data=[(values, label)])
    assert paged.model == expected.model
    assert set(paged.pages) - {"device"}


@pytest.mark.parametrize("params", [{"sketch_size": 2}, {"rate_drop": 0.5}], ids=["sketch", "dart"])
def test_a_job_resumes_to_the_same_model_and_scores_as_it_predicts(params, device_name, tmp_path):
    params, test = params | {"device": device_name}, rows_with_targets(300, 5, seed=1)
    options = {"evals": {"test": test}, "checkpoint": tmp_path / "kept"}
    train((VALUES, TARGETS), 3, options, **params)
    resumed = train((VALUES, TARGETS), 6, options, **params)
    whole = train((VALUES, TARGETS), 6, {"evals": {"test": test}}, **params)
    assert (resumed.fingerprint, resumed.history) == (whole.fingerprint, whole.history)
    rmse = np.sqrt(np.mean((whole.predict(test[0]) - test[1]) ** 2))
    assert whole.history["test"]["rmse"][-1] == pytest.approx(rmse, rel=1e-5)


def test_continued_training_inherits_the_kind_of_leaves():
    data = (VALUES, TARGETS)
    first, whole = (train(data, rounds, sketch_size=2) for rounds in (2, 4))
    continued = gb.train(None, data, params={"sketch_size": 2}, num_boost_round=2, init_model=first)
    assert continued.fingerprint == whole.fingerprint
    with pytest.raises(gb.DataError, match="multi_strategy is 'multi_output_tree', but init_model"):
        train(data, 1, {"init_model": gb.train(None, data, num_boost_round=1)})


def test_a_fold_gives_the_model_of_its_rows_alone(device_name):
    params = VECTORS | {"sketch_size": 2, "subsample": 0.7, "device": device_name}
    learned, held_out = np.arange(1500)[np.arange(1500) % 3 > 0], np.arange(0, 1500, 3)
    scores = gb.cv(None, (VALUES, TARGETS), params=params, num_boost_round=3, folds=[(learned, held_out)])
    evals = {"test": (VALUES[held_out], TARGETS[held_out])}
    alone = train((VALUES[learned], TARGETS[learned]), 3, {"evals": evals}, **params)
    assert scores["test-rmse-mean"].tolist() == alone.history["test"]["rmse"]


def test_tune_blends_vector_leaves():
    model = gb.tune(None, (VALUES[:400], TARGETS[:400]), params=VECTORS, effort=1, max_trees=60)
    assert trees_of(model).has_vector_leaves
    assert len(trees_of(model)) <= 60
    assert np.mean((model.predict(VALUES[400:]) - TARGETS[400:]) ** 2) < 0.8 * TARGETS.var(axis=0).mean()


def test_with_one_output_the_leaves_are_plain():
    data = (VALUES, TARGETS[:, 0])
    assert train(data).fingerprint == gb.train(None, data, num_boost_round=3).fingerprint


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"monotone_constraints": [1] + [0] * 7}, "monotone_constraints"),
        ({"sampling_method": "gradient_based", "subsample": 0.5}, "gradient_based"),
        ({"sketch_size": 0}, "sketch_size"),
    ],
)
def test_what_does_not_suit_vector_leaves_is_refused(params, named):
    with pytest.raises(gb.DataError, match=named):
        train((VALUES, TARGETS), **params)


def test_refreshing_is_refused():
    options = {"init_model": train((VALUES, TARGETS))}
    with pytest.raises(gb.DataError, match="does not work with vector leaves"):
        train((VALUES, TARGETS), 3, options, process_type="update", updater="refresh")


@pytest.mark.parametrize("sketch_size", [1, 5])
def test_gradients_that_overflow_are_an_error(sketch_size, device_name):
    with pytest.raises(gb.TrainingError, match="overflowed"):
        train((VALUES, TARGETS * 1e30), 9, eta=1e5, sketch_size=sketch_size, device=device_name)


@needs_3_4
def test_a_sketch_of_many_targets_has_the_held_out_loss_of_xgboost(device_name):
    (values, label), (test, truth) = (rows_with_targets(3000, 40, seed) for seed in (0, 1))
    booster = xgb.train(VECTORS | {"nthread": 1}, xgb.DMatrix(values, label), 40)
    model = train((values, label), 40, device=device_name)
    ours, theirs = (
        np.mean((one - truth) ** 2) ** 0.5 for one in (model.predict(test), booster.inplace_predict(test))
    )
    assert ours < 1.01 * theirs


@needs_3_4
@pytest.mark.parametrize("name", ["letter", "satellite"])
def test_real_classes_have_the_held_out_loss_of_xgboost(name, real_data, device_name):
    frame = pd.read_parquet(real_data / f"{name}.parquet")
    is_test, label = frame.pop("is_test"), frame.pop("target")
    params = {"objective": "multi:softprob", "num_class": label.max() + 1}
    booster = xgb.train(VECTORS | params | {"nthread": 1}, xgb.DMatrix(frame[~is_test], label[~is_test]), 30)
    model = train((frame[~is_test], label[~is_test]), 30, device=device_name, **params)
    ours, theirs = (
        log_loss(label[is_test], of(frame[is_test])) for of in (model.predict, booster.inplace_predict)
    )
    assert ours == pytest.approx(theirs, rel=0.01)
