from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import gpuboost as gb
from gpuboost.data.blocks import Block, Rows
from gpuboost.data.layouts import DenseLayout
from gpuboost.data.sparse import read_sparse
from gpuboost.engine import memory_plan
from gpuboost.engine.column_copy import with_affordable_columns
from tests.samples import numeric_rows

BLOCK_ROWS = 100_000


def percent_for(rows, lanes, tile_width, present=1.0, held_as=np.asarray):
    values = np.ones((BLOCK_ROWS, lanes), np.float32)
    values[np.random.default_rng(0).random(values.shape) >= present] = np.nan
    blocks = [Block(0, held_as(values), None, None)] * (rows // BLOCK_ROWS)
    return with_affordable_columns(
        DenseLayout(lanes, tile_width, 100), Rows(blocks, rows, False)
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
        memory_plan, "with_affordable_columns", lambda layout, rows: replace(layout, column_percent=percent)
    )
    partial = train()
    assert partial.fingerprint == whole.fingerprint
    assert partial.report.pages["device"] == 10_000 * 32 + 100 * percent * 20
