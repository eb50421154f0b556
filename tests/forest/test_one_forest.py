"""However the rows are spread, paged or copied, and on either device, the forest is the same."""

import numpy as np
import pytest
from scipy import sparse

import gpuboost as gb
from gpuboost.engine.forest import needs
from gpuboost.engine.forest.searching import unite
from tests.data.ranks import on_ranks
from tests.forest.growing import everything_in, grow
from tests.samples import FEATURES, mixed_frame, numeric_rows

FRAME = mixed_frame(2500).assign(
    count=lambda rows: rows["price"].clip(0).round(),
    kind=lambda rows: (rows["price"] * 3).round().astype(int),
)
CASES = {
    "numbers": ("price", {"max_features": 3, "oob_score": True}),
    "counts": ("count", {"criterion": "poisson", "max_samples": 0.5, "max_bin": 600, "max_depth": 9}),
    "targets": (["price", "count"], {"max_features": 0.5, "max_leaf_nodes": 40, "oob_score": True}),
    "two classes": ("sold", {"max_features": 1, "class_weight": "balanced_subsample"}),
    "three classes": ("grade", {"criterion": "entropy", "min_samples_leaf": 3, "oob_score": True}),
    "many classes": ("kind", {"criterion": "gini", "max_depth": 8}),
}


@pytest.fixture(params=CASES, scope="module")
def case(request):
    label, params = CASES[request.param]
    data = gb.Dataset(
        FRAME, label=label, features=FEATURES, weight="weight" if "oob_score" in params else None
    )
    params = {"n_estimators": 4, **params}
    return data, params, everything_in(grow(data, params).model)


def test_three_ranks_grow_the_same_forest_and_move_no_rows(case):
    data, params, expected = case
    grown = grow(data, params, ranks=3)
    assert everything_in(grown.model) == expected
    assert grown.bytes_moved == 0


def test_ranks_that_divide_the_trees_grow_the_same_forest_and_count_the_copy(case):
    data, params, expected = case
    grown = grow(data, params | {"replicate": True}, ranks=3, holders=2)
    assert everything_in(grown.model) == expected
    assert 2 * len(FRAME) * len(FEATURES) < grown.bytes_moved < 2 * len(FRAME) * 30


def test_batches_windows_and_the_device_change_nothing(case, device_name, monkeypatch):
    data, params, expected = case
    assert everything_in(grow(data, params, device=device_name).model) == expected
    monkeypatch.setattr(needs, "WORKSPACE_BYTES", 1)
    monkeypatch.setattr(needs, "_MOST_TREES", 3)
    assert everything_in(grow(data, params, device=device_name).model) == expected


def test_pages_that_are_away_give_the_same_forest(device_name):
    data, params = numeric_rows(40_000, 200), {"n_estimators": 2, "max_depth": 7, "max_features": 5}
    paged = grow(data, params | {"memory_limit": 6e6}, device=device_name)
    assert paged.pages["host"] + paged.pages["disk"] > 2e6
    assert everything_in(paged.model) == everything_in(grow(data, params).model)


def test_sparse_rows_give_the_forest_of_dense_ones_with_nan(device_name):
    stored = sparse.random_array((900, 60), density=0.05, rng=0, dtype=np.float32).tocsr()
    label, params = (
        stored[:, :20].sum(axis=1),
        {"n_estimators": 3, "max_features": 8, "max_depth": 12, "oob_score": True},
    )
    dense = np.where(stored.toarray() == 0, np.nan, stored.toarray())
    expected = everything_in(grow((dense, label), params).model)
    assert everything_in(grow((stored, label), params, device=device_name).model) == expected
    assert everything_in(grow((stored, label), params | {"replicate": True}, 3, holders=2).model) == expected


def test_the_seed_decides_and_more_trees_only_add():
    data = numeric_rows(300, 4)
    leaves = [
        grow(data, {"n_estimators": count, "random_state": seed}).model.predict(data[0], "leaf")
        for count, seed in ((2, 1), (5, 1), (2, 2))
    ]
    assert (leaves[0] == leaves[1][:, :2]).all()
    assert (leaves[0] != leaves[2]).mean() > 0.5


@pytest.mark.parametrize("ranks", [2, 3, 4, 5])
def test_ranks_unite_their_bits(ranks):
    bits = np.random.default_rng(0).integers(-(2**63), 2**63, (ranks, 50))
    bits[:, 0], expected = -1, np.bitwise_or.reduce(bits)
    expected[0] = -1
    on_ranks(ranks, lambda comm: unite(bits[comm.rank], comm))
    assert (bits == expected).all()


def test_what_cannot_fit_is_refused_with_its_cure():
    data = numeric_rows(40_000, 200)
    with pytest.raises(gb.TrainingError, match=r"One of these trees may need .* Lower max_depth"):
        grow(data, {"memory_limit": 6e6})
    with pytest.raises(gb.TrainingError, match=r"With replicate, each worker needs .* Leave it out"):
        grow(data, {"memory_limit": 6e6, "max_depth": 3, "max_features": 2, "replicate": True}, ranks=2)
