"""`validation_fraction` holds rows out by a hash."""

import numpy as np
import pytest

import gpuboost as gb
from gpuboost.data.ingest.blocks import BlockShape, EncodedBlock, EncodedRows
from gpuboost.engine import folds
from gpuboost.engine.random import hashed
from tests.samples import numeric_rows

X, Y = numeric_rows(2000, 4)
X = X.round(1)  # So that the cuts do not depend on which rows are there.


def held_out(comm, fraction, seed=0, group_starts=None):
    block = EncodedBlock(0, None, None, None, None, group_starts, BlockShape(len(X), np, None))
    return folds.hold_out(
        None, EncodedRows([block], len(X), False), fraction, hashed(seed, "validation"), comm
    )


def test_it_stops_where_an_evaluation_set_of_the_same_rows_does(comm, device_name):
    fold, options = held_out(comm, 0.25), {"params": {"device": device_name}, "early_stopping_rounds": 3}
    train, test = fold.train.positions(), fold.test.positions()
    found = gb.train(None, (X, Y), validation_fraction=0.25, **options)
    due = gb.train(None, (X[train], Y[train]), evals={"validation": (X[test], Y[test])}, **options)
    assert len(test) == pytest.approx(500, abs=60)
    assert 0 < found.best_iteration < 90
    np.testing.assert_array_equal(
        found.predict(X[train]), due.predict(X[train], iteration_range=(0, found.best_iteration + 1))
    )
    assert found.history["validation"]["rmse"][found.best_iteration] == pytest.approx(
        np.sqrt(np.mean((found.predict(X[test]) - Y[test]) ** 2)), rel=1e-5
    )


def test_the_seed_chooses_the_rows_and_query_groups_stay_whole(comm, monkeypatch):
    first, second = (
        held_out(comm, 0.3, seed, np.arange(0, 2000, 10)).test.between(0, 2000) for seed in (0, 1)
    )
    assert (first != second).any()
    assert set(first.reshape(-1, 10).sum(axis=1)) == {0, 10}
    monkeypatch.setattr(folds, "_HASHED_ROWS", 64)
    assert (held_out(comm, 0.3, 0, np.arange(0, 2000, 10)).test.between(0, 2000) == first).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"validation_fraction": 1}, "above 0 and below 1"),
        ({"validation_fraction": 1e-9}, "holds out 0 of 2,000 rows"),
        ({"validation_fraction": 0.1, "evals": {"validation": (X, Y)}}, "Rename that one"),
    ],
)
def test_a_fraction_that_cannot_work_is_refused(options, message):
    with pytest.raises(gb.DataError, match=message):
        gb.train(None, (X, Y), **options)
