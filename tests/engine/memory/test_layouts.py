"""A dataset gets the fastest layout that fits, and every layout gives the same model."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

import gpuboost as gb
from gpuboost.data.adapters.columns import FeatureKind
from gpuboost.data.adapters.sparse import read_sparse
from gpuboost.data.binning.bin_columns import build_bin_columns
from gpuboost.data.binning.external_memory import EntryCounter, StorageTier
from gpuboost.data.ingest.blocks import EncodedBlock, EncodedRows
from gpuboost.data.schema import Feature, Schema
from gpuboost.engine.memory import layouts
from gpuboost.engine.memory.estimates import RowMemory, TreeMemory
from gpuboost.engine.memory.layouts import LayoutChooser, LayoutOptions
from gpuboost.engine.memory.plan import DatasetFootprint, MemoryPlanner
from gpuboost.kernels.cuda.feature_groups import dense_layouts
from gpuboost.kernels.layouts import PageShape, SparseLayout
from gpuboost.runtime.budget import MemoryBudget
from tests.engine.memory.test_plan import ROWS, sparse_rows, train
from tests.samples import numeric_rows

EMPTY_H100 = 80e9
BLOCK_ROWS = 2000


def make_block(features, missing, held_as=np.asarray):
    values = np.ones((BLOCK_ROWS, features), np.float32)
    values[np.random.default_rng(0).random(values.shape) < missing] = np.nan
    return EncodedBlock(0, held_as(values), None, None)


def as_csr(values):
    return read_sparse(sparse.csr_array(np.nan_to_num(values)))


@pytest.fixture
def plan_on_a_gpu(comm):
    """Plans for the rows of some blocks as a GPU would, and returns the placement of their pages."""

    def plan(blocks, budget=EMPTY_H100, *, categories=(), is_trained=True, keeps_dense_rows=False):
        count, values = BLOCK_ROWS * len(blocks), blocks[0].values
        width = values.shape[1] if isinstance(values, np.ndarray) else values.width
        features = [Feature(f"x{number}") for number in range(width)]
        if categories:
            features[0] = Feature("shop", FeatureKind.CATEGORY, categories)
        columns = build_bin_columns(Schema(tuple(features), has_names=True), [np.arange(254)] * width)
        gpu = SimpleNamespace(name="cuda", upload=np.asarray, dense_layouts=dense_layouts)
        chooser = LayoutChooser(columns, columns.tables(np.asarray), gpu, 10**8, keeps_dense_rows)
        rows, row_memory = EncodedRows(blocks, count, False), RowMemory(26 * count, 0, 8)
        dataset = DatasetFootprint.of(rows, row_memory, chooser, is_trained)
        trees = TreeMemory(10**4, 10**5, 10**5, 5000)
        planner = MemoryPlanner([dataset], trees, gpu, MemoryBudget(10**12, lambda: int(budget), None))
        return planner.plan(1.0, comm).placements[0]

    return plan


@pytest.fixture
def nothing_is_small(monkeypatch):
    monkeypatch.setattr(layouts, "_MAX_SMALL_VALUES", 0)


def is_sparse(placement):
    return isinstance(placement.layout, SparseLayout)


def is_resident(placement):
    return set(placement.tiers) == {StorageTier.DEVICE}


@pytest.mark.parametrize(
    ("rows", "features", "missing"),
    [(5_000_000, 520, 0.87), (20_000_000, 100, 0.9), (40_000_000, 33, 0), (11_000_000, 28, 0.99)],
)
def test_an_empty_gpu_gets_the_fastest_dense_layout_without_counting_entries(
    plan_on_a_gpu, monkeypatch, rows, features, missing
):
    monkeypatch.delattr(EntryCounter, "indptr")
    placement = plan_on_a_gpu([make_block(features, missing)] * (rows // BLOCK_ROWS))
    assert placement.layout == dense_layouts(features)[0]
    assert is_resident(placement)


def test_a_forest_on_a_gpu_keeps_no_copy_by_columns(plan_on_a_gpu):
    trees, forest = (plan_on_a_gpu([make_block(90, 0)], keeps_dense_rows=one).layout for one in (False, True))
    assert trees.has_columns
    assert forest == replace(trees, has_columns=False)


@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.parametrize(
    ("features", "missing", "row_budget", "row_bytes", "stays_resident"),
    [
        (28, 0, 100, 32 + 28, True),
        (28, 0, 80, 32, True),
        (100, 0.9, 300, 128 + 100, True),
        (100, 0.9, 180, 128, True),
        (100, 0.9, 160, 112, True),
        (100, 0.9, 100, 8 + 4 * 10, True),
        (100, 0.9, 70, 8 + 4 * 10, False),
        (100, 0.5, 100, 112, False),
        (520, 0.87, 400, 8 + 4 * 67.6, True),
    ],
)
def test_a_smaller_budget_gets_a_smaller_layout_before_any_page_leaves_the_gpu(
    plan_on_a_gpu, features, missing, row_budget, row_bytes, stays_resident
):
    rows = 50 * BLOCK_ROWS
    placement = plan_on_a_gpu([make_block(features, missing)] * 50, row_budget * rows)
    size = sum(map(placement.layout.size, placement.page_shapes))
    assert size / rows == pytest.approx(row_bytes, rel=0.02)
    assert is_resident(placement) == stays_resident


@pytest.mark.parametrize(
    ("features", "missing", "held_as", "expected"),
    [
        (100, 0.99, np.asarray, True),
        (520, 0.99, np.asarray, True),
        (520, 0.95, np.asarray, False),
        (520, 0.9, as_csr, True),
        (520, 0.8, as_csr, False),
    ],
)
def test_data_that_is_faster_sparse_is_stored_sparse_in_any_budget(
    plan_on_a_gpu, features, missing, held_as, expected
):
    assert is_sparse(plan_on_a_gpu([make_block(features, missing, held_as)] * 100)) == expected


def test_a_sample_that_misleads_does_not_make_dense_rows_sparse(plan_on_a_gpu):
    blocks = [make_block(100, 0)] * 100
    blocks[50] = make_block(100, 1)
    assert not is_sparse(plan_on_a_gpu(blocks))
    assert not is_sparse(plan_on_a_gpu(blocks, 100 * BLOCK_ROWS * 100))


def test_categories_a_forests_rows_and_small_data_stay_dense(plan_on_a_gpu):
    blocks = [make_block(100, 0.99)] * 100
    for budget in (EMPTY_H100, 100 * BLOCK_ROWS * 100):
        assert is_sparse(plan_on_a_gpu(blocks, budget))
        assert not is_sparse(plan_on_a_gpu(blocks, budget, categories=("a", "b")))
        assert not is_sparse(plan_on_a_gpu(blocks, budget, keeps_dense_rows=True))
        assert not is_sparse(plan_on_a_gpu(blocks[:50], budget / 2))


def test_an_evaluation_set_is_stored_sparse_only_if_it_must_be(plan_on_a_gpu):
    blocks = [make_block(100, 0.99)] * 100
    assert not is_sparse(plan_on_a_gpu(blocks, is_trained=False))
    assert is_sparse(plan_on_a_gpu(blocks, 100 * BLOCK_ROWS * 100, is_trained=False))


@pytest.mark.gpu
@pytest.mark.parametrize("params", [{}, {"max_depth": 17}, {"subsample": 0.5, "one_drop": 1}])
def test_the_column_major_copy_does_not_change_the_model(monkeypatch, params):
    def train():
        return gb.train(None, numeric_rows(10_000, 20), 1, params=params, num_boost_round=3)

    with_copy = train()
    monkeypatch.setattr(LayoutChooser, "_dense_layouts", lambda *_: (dense_layouts(20)[1],) * 2)
    without = train()
    assert without.fingerprint == with_copy.fingerprint
    assert [one.report.pages["device"] for one in (without, with_copy)] == [10_000 * 32, 10_000 * (32 + 20)]


@pytest.mark.parametrize(
    ("bin_columns", "fastest", "smallest"),
    [(3, 4, 4), (17, 32, 32), (33, 48, 48), (49, 64, 64), (65, 96, 80), (100, 128, 112), (520, 576, 576)],
)
def test_the_padding_of_a_row_on_a_gpu(bin_columns, fastest, smallest):
    sizes = [
        replace(layout, has_columns=False).size(PageShape(1, 0)) for layout in dense_layouts(bin_columns)
    ]
    assert sizes == [fastest, smallest]


@pytest.mark.gpu
@pytest.mark.parametrize("features", [66, 100, 144])
@pytest.mark.parametrize("params", [{}, {"subsample": 0.05}])
def test_pages_of_one_narrow_feature_group_give_the_same_model(features, params):
    data, params = [numeric_rows(2 * ROWS, features)], {"max_bin": 32, **params}
    paged = train({**params, "memory_limit": 6e6}, device="cuda", data=data)
    assert paged.model == train(params, data=data).model
    assert paged.pages["host"]
    assert paged.pages.total() == 2 * ROWS * (features + -features % 16)


@pytest.mark.usefixtures("nothing_is_small")
@pytest.mark.parametrize("order", ["C", "F"])
def test_dense_rows_that_fit_only_sparse_give_the_same_model(device_name, order):
    data = [sparse_rows(ROWS, 0)[1], sparse_rows(999, 1)[1]]
    data = [(np.array(values, order=order), label) for values, label in data]
    values = data[0][0]
    values[:50], values[50:60, :30], values[-9:, -30:] = np.nan, 1e-40, np.inf
    params = {"subsample": 0.3, "max_bin": 300}
    expected = train(params, data=data)
    resident, paged = (train({**params, "memory_limit": m}, 1, device_name, data=data) for m in (16e6, 5e6))
    on_three = train({**params, "memory_limit": 6e6}, 3, data=data)
    assert resident.model == paged.model == on_three.model == expected.model
    assert resident.pages == {"device": sum(4 * (v == v).sum() + 8 * (len(v) + 1) for v, _ in data)}
    assert paged.pages["device"] < resident.pages["device"] < expected.pages["device"] / 3
    assert on_three.pages.total() < expected.pages["device"] / 3


@pytest.mark.usefixtures("nothing_is_small")
def test_ranks_may_differ_in_whether_they_store_their_rows_sparse(monkeypatch):
    data, params, usual = [sparse_rows(3000, 0)[1]], {"max_bin": 16}, LayoutChooser.options

    def sparse_on_the_first_rank(chooser, rows, is_trained):
        options = usual(chooser, rows, is_trained)
        return options if rows.blocks[0].first_row else LayoutOptions.only(options.smallest)

    expected = train(params, 3, data=data)
    monkeypatch.setattr(LayoutChooser, "options", sparse_on_the_first_rank)
    mixed = train(params, 3, data=data)
    assert mixed.model == expected.model
    assert expected.pages["device"] / 2 < mixed.pages["device"] < expected.pages["device"]


@pytest.mark.gpu
@pytest.mark.usefixtures("nothing_is_small")
def test_rows_on_the_gpu_are_stored_sparse_within_the_budget():
    import cupy

    values, label = sparse_rows(ROWS, 0)[1]
    values[:2000, :40] = 1
    params, options = {"max_depth": 3, "max_bin": 16}, {"num_boost_round": 2}
    expected = gb.train(None, (values, label), params={**params, "device": "cpu"}, **options)
    fitted = gb.train(
        None, (cupy.asarray(values), label), 1, params={**params, "memory_limit": 12e6}, **options
    )
    assert fitted.fingerprint == expected.fingerprint
    assert fitted.report.pages["device"] == 4 * (values == values).sum() + 8 * (ROWS + 1)
