"""However the rows are spread, paged or copied, and on either device, the forest is the same."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import gpuboost as gb
from gpuboost.collective import Communicator
from gpuboost.engine.forest import memory, out_of_bag
from gpuboost.engine.forest.splitter import allreduce_or
from gpuboost.engine.forest.trainer import ForestTrainer
from tests.data.ranks import on_ranks
from tests.engine.forest.growing import everything_in, grow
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
    "vector leaves": ("grade", {"multi_strategy": "multi_output_tree", "max_depth": 5, "oob_score": True}),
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
    grown = grow(data, params | {"replicate": True}, ranks=3, ranks_with_rows=2)
    assert everything_in(grown.model) == expected
    assert 2 * len(FRAME) * len(FEATURES) < grown.bytes_moved < 2 * len(FRAME) * 30


def test_batch_sizes_and_the_device_change_nothing(case, device_name, monkeypatch):
    data, params, expected = case
    assert everything_in(grow(data, params, device=device_name).model) == expected
    monkeypatch.setattr(memory, "WORKSPACE_BYTES", 1)
    monkeypatch.setattr(memory, "_MAX_BATCH_TREES", 3)
    assert everything_in(grow(data, params, device=device_name).model) == expected


def test_external_memory_gives_the_same_forest(device_name):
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
    assert (
        everything_in(grow((stored, label), params | {"replicate": True}, 3, ranks_with_rows=2).model)
        == expected
    )


def test_the_seed_decides_and_more_trees_only_add():
    data = numeric_rows(300, 4)
    leaves = [
        grow(data, {"n_estimators": count, "random_state": seed}).model.predict(data[0], "leaf")
        for count, seed in ((2, 1), (5, 1), (2, 2))
    ]
    assert (leaves[0] == leaves[1][:, :2]).all()
    assert (leaves[0] != leaves[2]).mean() > 0.5


@pytest.mark.parametrize("ranks", [2, 3, 4, 5])
def test_allreduce_or_sets_each_bit_that_any_rank_has(ranks):
    bits = np.random.default_rng(0).integers(-(2**63), 2**63, (ranks, 50))
    bits[:, 0], expected = -1, np.bitwise_or.reduce(bits)
    expected[0] = -1
    on_ranks(ranks, lambda comm: allreduce_or(bits[comm.rank], comm))
    assert (bits == expected).all()


def test_what_cannot_fit_is_refused_with_a_fix():
    data = numeric_rows(40_000, 200)
    with pytest.raises(gb.TrainingError, match=r"One of these trees may need .* Lower max_depth"):
        grow(data, {"memory_limit": 6e6})
    with pytest.raises(gb.TrainingError, match=r"With replicate, each worker needs .* Leave it out"):
        grow(data, {"memory_limit": 6e6, "max_depth": 3, "max_features": 2, "replicate": True}, ranks=2)


@pytest.mark.parametrize(
    ("label", "params"),
    [
        ([f"noise{number}" for number in range(8)], {}),
        ("kind", {"criterion": "gini"}),
        ("kind", {"criterion": "gini", "min_samples_leaf": 20}),
        ("noise0", {}),
    ],
    ids=["targets", "classes", "mixed leaves", "one target"],
)
def test_a_tree_takes_no_more_memory_than_was_planned_for_it(label, params, monkeypatch):
    rng, frame = np.random.default_rng(0), mixed_frame(8000)
    frame = frame.assign(**{f"noise{number}": rng.random(len(frame)) for number in range(8)})
    data = gb.Dataset(frame.assign(kind=rng.integers(0, 40, len(frame))), label=label, features=FEATURES)
    params = {"n_estimators": 1, "bootstrap": False, **params}
    start, usual, planned, peaks = ForestTrainer.__init__, ForestTrainer._grow, [], []

    def note_plan(trainer, context, forest):
        planned.append(
            context.budget.histogram_bytes + memory.bytes_per_tree(len(frame), context.task, forest)
        )
        start(trainer, context, forest)

    def measure(trainer, numbers):
        tracemalloc.start()
        try:
            return usual(trainer, numbers)
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    monkeypatch.setattr(memory, "WORKSPACE_BYTES", 1)
    grow(data, params)  # Loads the kernels.
    monkeypatch.setattr(ForestTrainer, "__init__", note_plan)
    monkeypatch.setattr(ForestTrainer, "_grow", measure)
    grow(data, params)
    assert planned[0] / 6 < peaks[0] < planned[0]


def test_a_copy_of_the_rows_travels_in_chunks_that_fit_the_workspace(monkeypatch):
    data, params = numeric_rows(5000, 40), {"n_estimators": 2, "max_depth": 2, "max_features": 2}
    usual, sizes = Communicator.broadcast, []

    def broadcast(comm, item, root=0):
        sizes.append(getattr(item, "nbytes", 0))
        return usual(comm, item, root)

    monkeypatch.setattr(memory, "WORKSPACE_BYTES", 20_000)
    monkeypatch.setattr(Communicator, "broadcast", broadcast)
    copied = grow(data, params | {"replicate": True}, ranks=2)
    assert max(sizes) <= 5000 < copied.bytes_moved / 40
    assert everything_in(copied.model) == everything_in(grow(data, params).model)


@pytest.mark.gpu
def test_rows_in_one_narrow_feature_group_give_the_same_forest():
    data, params = numeric_rows(3000, 35), {"n_estimators": 2, "max_depth": 4}
    expected = everything_in(grow(data, params).model)
    assert everything_in(grow(data, params, device="cuda").model) == expected


def test_out_of_bag_scores_do_not_depend_on_how_many_trees_are_traversed_at_once(device_name, monkeypatch):
    data, params = gb.Dataset(FRAME, label="grade", features=FEATURES), {"n_estimators": 5, "oob_score": True}
    expected, usual, traversed = grow(data, params).model.history, out_of_bag._add_leaves, set()

    def added(sums, ensemble, *rest):
        traversed.add(ensemble.rounds)
        return usual(sums, ensemble, *rest)

    monkeypatch.setattr(out_of_bag, "_TRAVERSED_NODE_BYTES", 1 << 40)
    monkeypatch.setattr(out_of_bag, "_add_leaves", added)
    assert grow(data, params, device=device_name).model.history == expected
    assert traversed == {1}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "params", [{"criterion": "squared_error"}, {"criterion": "gini", "max_features": 0.5}]
)
def test_nodes_too_large_for_a_warp_give_the_cpus_forest(params):
    values, signal = numeric_rows(60_000, 9)
    data = values, np.digitize(signal, [-1, 0, 1]) if params["criterion"] == "gini" else signal
    on_cpu, on_gpu = (
        grow(data, {"n_estimators": 3, "max_depth": 7, **params}, device=name) for name in ("cpu", "cuda")
    )
    assert everything_in(on_gpu.model) == everything_in(on_cpu.model)
