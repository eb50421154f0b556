from dataclasses import replace
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gpuboost as gb
from gpuboost.data.blocks import Block, Rows
from gpuboost.data.lanes import lay_out
from gpuboost.data.layouts import DenseLayout, Extent
from gpuboost.data.schema import Feature, Schema
from gpuboost.data.sparse import read_sparse
from gpuboost.engine import layout_choice
from gpuboost.engine.cuda.tiles import dense_layouts
from gpuboost.engine.layout_choice import Glance, LayoutChooser, with_affordable_columns
from tests.engine.test_paging import ROWS, sparse_rows, train
from tests.samples import numeric_rows

BLOCK_ROWS = 100_000


def percent_for(rows, lanes, tile_width, present=1.0, held_as=np.asarray):
    values = np.ones((BLOCK_ROWS, lanes), np.float32)
    values[np.random.default_rng(0).random(values.shape) >= present] = np.nan
    blocks = [Block(0, held_as(values), None, None)] * (rows // BLOCK_ROWS)
    return with_affordable_columns(
        DenseLayout(lanes, tile_width, 100), Glance(Rows(blocks, rows, False), lanes)
    ).column_percent


@pytest.mark.parametrize(
    ("rows", "lanes", "tile_width", "present"),
    [(10**8, 13, 16, 1), (10**7, 28, 32, 1), (10**5, 28, 32, 0.01)],
)
def test_narrow_or_modest_data_gets_a_whole_copy(rows, lanes, tile_width, present):
    assert percent_for(rows, lanes, tile_width, present) == 100


def test_the_copy_shrinks_with_more_rows_and_with_fewer_values():
    assert 100 > percent_for(13 * 10**6, 28, 32) > percent_for(10**8, 28, 32) > 50
    assert 100 > percent_for(10**7, 28, 32, 0.2) > percent_for(10**7, 28, 32, 0.1) > 0
    assert percent_for(10**7, 28, 32, 0.01) == 0


def test_absent_entries_count_as_missing():
    def as_sparse(values):
        return read_sparse(sparse.csr_array(np.nan_to_num(values)))

    assert percent_for(10**7, 28, 32, 0.15, as_sparse) == pytest.approx(
        percent_for(10**7, 28, 32, 0.15), abs=3
    )


@pytest.mark.gpu
@pytest.mark.parametrize("percent", [0, 1, 41, 99])
@pytest.mark.parametrize("params", [{}, {"max_depth": 17}, {"subsample": 0.5, "one_drop": 1}])
def test_a_copy_of_some_rows_gives_the_same_model(monkeypatch, percent, params):
    def train():
        return gb.train(None, numeric_rows(10_000, 20), 1, params=params, num_boost_round=3)

    whole = train()
    monkeypatch.setattr(
        layout_choice, "with_affordable_columns", lambda layout, _: replace(layout, column_percent=percent)
    )
    partial = train()
    assert partial.fingerprint == whole.fingerprint
    assert partial.report.pages["device"] == 10_000 * 32 + 100 * percent * 20


@pytest.mark.parametrize(
    ("lanes", "fastest", "smallest"),
    [(3, 4, 4), (17, 32, 32), (33, 48, 48), (49, 64, 64), (65, 96, 80), (100, 128, 112), (520, 576, 576)],
)
def test_the_padding_of_a_row_on_a_gpu(lanes, fastest, smallest):
    sizes = [replace(layout, column_percent=0).size(Extent(1, 0)) for layout in dense_layouts(lanes)]
    assert sizes == [fastest, smallest]


@pytest.mark.gpu
@pytest.mark.parametrize("features", [66, 100, 144])
@pytest.mark.parametrize("params", [{}, {"subsample": 0.05}])
def test_pages_of_one_narrow_tile_give_the_same_model(features, params):
    data, params = [numeric_rows(2 * ROWS, features)], {"max_bin": 32, **params}
    paged = train({**params, "memory_limit": 6e6}, device="cuda", data=data)
    assert paged.model == train(params, data=data).model
    assert paged.pages["host"]
    assert paged.pages.total() == 2 * ROWS * (features + -features % 16)


@pytest.fixture
def from_now_on_large(monkeypatch):
    monkeypatch.setattr(layout_choice, "_FEW_CELLS", np.inf)

    def lower_the_thresholds():
        monkeypatch.setattr(layout_choice, "_FEW_CELLS", 0)
        monkeypatch.setattr(layout_choice, "_MODEST_BYTES", 0)

    return lower_the_thresholds


@pytest.mark.parametrize("order", ["C", "F"])
def test_dense_rows_that_are_nearly_all_missing_take_sparse_pages(device_name, from_now_on_large, order):
    data = [sparse_rows(ROWS, 0)[1], sparse_rows(999, 1)[1]]
    data = [(np.array(values, order=order), label) for values, label in data]
    values = data[0][0]
    values[:50], values[50:60, :30], values[-9:, -30:] = np.nan, 1e-40, np.inf
    params = {"subsample": 0.3, "max_bin": 300}
    expected = train(params, data=data)
    from_now_on_large()
    resident, paged = (train({**params, "memory_limit": m}, 1, device_name, data=data) for m in (None, 5e6))
    assert resident.model == paged.model == train(params, 3, data=data).model == expected.model
    assert resident.pages == {"device": sum(4 * (v == v).sum() + 8 * (len(v) + 1) for v, _ in data)}
    assert paged.pages["device"] < resident.pages["device"] < expected.pages["device"] / 3


@pytest.mark.parametrize(
    ("lanes", "usual", "longest", "row_bytes"),
    [
        (100, 50, 50, 128),
        (100, 10, 40, 128),
        (100, 10, 30, 112),
        (100, 10, 20, 8 + 4 * 10),
        (520, 80, 80, 8 + 4 * 80),
        (13, 1, 1, 16 + 13),
    ],
)
def test_a_gpu_gets_the_fastest_layout_that_the_longest_row_affords(
    from_now_on_large, lanes, usual, longest, row_bytes
):
    from_now_on_large()
    values = np.full((1000, lanes), np.nan, np.float32)
    values[:, :usual] = values[1, :longest] = 1
    rows = Rows([Block(0, values, None, None)], len(values), False)
    schema = Schema(tuple(Feature(f"x{number}") for number in range(lanes)), has_names=True)
    laid_out = lay_out(schema, [np.arange(254)] * lanes)
    gpu = SimpleNamespace(name="cuda", upload=np.asarray, dense_layouts=dense_layouts)
    chooser = LayoutChooser(laid_out, laid_out.tables(np.asarray), gpu, 10**9, keeps_dense_rows=False)
    (fastest, _), cutter = chooser.choose(rows, is_trained=True)
    assert fastest.size(cutter.whole) // rows.own_rows == row_bytes


@pytest.mark.gpu
def test_rows_on_the_gpu_are_thinned_within_the_budget(from_now_on_large):
    import cupy

    values, label = sparse_rows(ROWS, 0)[1]
    values[:2000, :40] = 1
    params, data = {"max_depth": 3, "max_bin": 16}, (cupy.asarray(values), label)
    expected = gb.train(None, data, 1, params=params, num_boost_round=2)
    from_now_on_large()
    thinned = gb.train(None, data, 1, params={**params, "memory_limit": 12e6}, num_boost_round=2)
    assert thinned.fingerprint == expected.fingerprint
    assert thinned.report.pages["device"] == 4 * (values == values).sum() + 8 * (ROWS + 1)


def with_a_full_half(values):
    """The block that is looked at is not like the other."""
    return [np.ones_like(values), values]


def with_a_category(values):
    return [pd.DataFrame(values).add_prefix("x").assign(shop=pd.Categorical(np.arange(len(values)) % 3))]


@pytest.mark.parametrize(
    ("fit", "parts_of"),
    [(gb.train, with_a_full_half), (gb.train, with_a_category), (gb.train_forest, lambda values: [values])],
    ids=["misleading glance", "categories", "forest"],
)
def test_other_rows_with_missing_values_stay_dense(from_now_on_large, fit, parts_of):
    values, label = sparse_rows(500, 0)[1]
    parts = parts_of(values)
    data = (parts[0], label) if len(parts) == 1 else tuple(map(dask_array_of, (parts, [label] * 2)))
    from_now_on_large()
    options = {"num_boost_round": 1} if fit is gb.train else {}
    params = {"device": "cpu", "max_depth": 2} | ({} if options else {"n_estimators": 1})
    assert fit(None, data, params=params, **options).report.pages["device"] >= len(parts) * values.size


def dask_array_of(parts):
    return da.from_array(np.concatenate(parts), chunks=(len(parts[0]), *parts[0].shape[1:]))
