"""A fold against `train` on a copy of its rows."""

from functools import partial

import numpy as np
import pytest
from scipy.sparse import csr_array

import gpuboost as gb
from gpuboost.engine.folds import RowMask
from tests.objectives.cases import CASES, VALUES
from tests.objectives.cases import WEIGHT as CASE_WEIGHT
from tests.search.samples import AMOUNT, GRADE, QUERY, ROWS, WEIGHT, X, fingerprint


def centred(label, margin):
    """Each row's gradient depends on all rows' labels."""
    return margin - (label - label.max()), np.ones_like(margin)


def split_of(units):
    """A fifth of the units is in neither part."""
    part = np.random.default_rng(1).integers(0, 5, units.max() + 1)[units]
    return np.flatnonzero(part < 3), np.flatnonzero(part == 3)


def assert_same_as_on_copies(source, params, units=None, **columns):
    def rows(chosen):
        return gb.Dataset(source[chosen], **{name: values[chosen] for name, values in columns.items()})

    train, test = split_of(np.arange(source.shape[0]) if units is None else units)
    options = {"params": {"max_depth": 3, **params}, "num_boost_round": 4, "progress": False}
    found = gb.cv(None, rows(slice(None)), folds=[(train, test)], **options)
    learned = rows(train)
    due = gb.train(None, learned, evals={"train": learned, "test": rows(test)}, **options).history
    assert {name: list(found[name]) for name in found if name.endswith("mean")} == {
        f"{part}-{metric}-mean": values for part, of in due.items() for metric, values in of.items()
    }


@pytest.mark.parametrize(
    "name",
    ["squared, 2 targets", "absolute", "quantiles", "expectiles", "favoured", "softmax", "normal time"],
)
def test_a_fold_has_the_metrics_of_a_copy_for_any_objective(name, device_name):
    case = CASES[name]
    params = {**case.params, "device": device_name}
    assert_same_as_on_copies(VALUES, params, label=case.label, weight=CASE_WEIGHT)


@pytest.mark.parametrize(
    "params",
    [
        {"subsample": 0.5, "colsample_bynode": 0.6},
        {"subsample": 0.4, "sampling_method": "gradient_based"},
        {"rate_drop": 0.5, "num_parallel_tree": 2},
        {"max_depth": 0, "max_leaves": 9, "grow_policy": "lossguide"},
        {"min_child_samples": 25, "subsample": 0.8},
        {"objective": "survival:cox"},
        {"objective": centred},
    ],
    ids=lambda params: next(iter(params)),
)
def test_a_fold_has_the_metrics_of_a_copy_with_any_way_of_growing(params, device_name):
    assert_same_as_on_copies(X, {**params, "device": device_name}, label=AMOUNT)


def test_a_fold_has_the_metrics_of_a_copy_with_counts_margins_and_sparse_rows(device_name):
    wide = csr_array(np.c_[X, np.zeros((ROWS, 60), np.float32)])
    params = {"objective": "binary:logistic", "eval_metric": ["auc", "logloss"], "device": device_name}
    assert_same_as_on_copies(wide, params, label=GRADE > 0, weight=GRADE + 1, base_margin=WEIGHT)


@pytest.mark.parametrize("units", [QUERY, None], ids=["whole queries", "cut queries"])
def test_a_fold_has_the_ranking_pairs_of_a_copy(units, device_name):
    params = {"objective": "rank:ndcg", "lambdarank_pair_method": "mean", "device": device_name}
    assert_same_as_on_copies(X, params, units, label=GRADE, group=QUERY)


def test_pages_that_are_away_or_hold_no_training_rows_change_nothing(device_name):
    rng = np.random.default_rng(0)
    features = rng.integers(0, 9, (30_000, 120)).astype(np.float32)
    data, params = (features, features[:, 0] * features[:, 1]), {"max_depth": 2, "device": device_name}
    tight = params | {"memory_limit": "4MB" if device_name == "cpu" else "5MB"}
    pages = gb.train(None, data, params=tight, num_boost_round=1).report.pages
    assert pages["host"] + pages["disk"] > 0
    folds = [(np.arange(9000, 20_000), np.arange(20_000, 23_000))]
    paged, whole = (gb.cv(None, data, params=one, num_boost_round=2, folds=folds) for one in (tight, params))
    assert paged.equals(whole)


@pytest.mark.parametrize(
    "make",
    [
        gb.BoostingRegressor,
        partial(gb.BoostingRegressor, objective="reg:absoluteerror"),
        partial(gb.BoostingRegressor, subsample=0.5, sampling_method="gradient_based"),
        gb.RandomForestRegressor,
    ],
    ids=["squared", "absolute", "sampled", "forest"],
)
def test_held_out_labels_cannot_change_the_fingerprint(make, device_name):
    features = np.random.default_rng(2).normal(X).astype(np.float32)
    train, test = split_of(np.arange(ROWS))

    def found(changed):
        label = AMOUNT.copy()
        label[changed] = 1e30
        estimator = make(n_estimators=4, device=device_name)
        search = gb.GridSearchCV(estimator, {}, cv=[(train, test)], scoring=fingerprint, refit=False)
        return search.fit(features, label).best_score_

    assert found(np.setdiff1d(np.arange(ROWS), train)) == found([]) != found(train[:1])


def test_a_mask_finds_and_counts_its_rows_between_any_two_positions():
    is_chosen = np.random.default_rng(0).random(29) < 0.5
    mask = RowMask.of(is_chosen)
    assert list(mask.rows_before(np.arange(29))) == [is_chosen[:end].sum() for end in range(29)]
    for begin in range(29):
        for end in range(begin, 30):
            assert np.array_equal(mask.between(begin, end), is_chosen[begin:end])


@pytest.mark.parametrize("rows", [1, 700])
def test_the_kernels_copy_and_admit_the_chosen_rows(device, rows):
    rng = np.random.default_rng(rows)
    values, chosen = rng.random((2, 1000), np.float32), np.sort(rng.choice(1000, rows, replace=False))
    on_device, taken = device.upload(chosen.astype(np.int32)), device.zeros((2, rows), np.float32)
    device.take_rows(device.upload(values), on_device, taken)
    assert np.array_equal(device.download(taken), values[:, chosen])

    routes, spread = device.new_partitioner(1000, True), device.zeros((1000, 2), np.float32)
    sample, pairs = device.new_partitioner(rows, True), values[:, chosen].T.copy()
    sample.sampled[::2] = 1
    for among, due in ((None, chosen), (sample, chosen[::2])):
        device.select_fold_rows(routes, on_device, among, device.upload(pairs), spread)
        assert sorted(device.download(device.sampled_rows(routes))) == list(due)
        assert list(np.flatnonzero(device.download(routes.sampled))) == list(due)
        assert np.array_equal(device.download(spread)[chosen], pairs)
