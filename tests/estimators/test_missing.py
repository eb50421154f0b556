"""`missing=` in every kind of frame, for `train` and for the estimators."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import gpuboost as gb
from tests.search.samples import AMOUNT, X

# Whole numbers above 0, so that every type holds them, and a sparse matrix stores them all.
GAPPY = np.where(X == 3, np.nan, X + 1)


def frame(values):
    return pd.DataFrame(values).add_prefix("x")


def with_nulls(values, dtype):
    """A frame whose first rows have a true null in place of the marker."""
    return frame(values).astype(dtype).mask(np.isnan(GAPPY) & (np.arange(len(X)) < 300)[:, None])


KINDS = {
    "numpy integers": lambda values: values.astype(np.int16),
    "masked": lambda values: np.ma.masked_array(values, with_nulls(values, float).isna()),
    "pandas": frame,
    "pandas integers": lambda values: frame(values).astype("int64"),
    "pandas nullable integers": lambda values: with_nulls(values, "Int32"),
    "pandas nullable floats": lambda values: with_nulls(values, "Float64"),
    "pandas arrow": lambda values: with_nulls(values, "int64[pyarrow]"),
    "pandas sparse": lambda values: frame(values).astype(pd.SparseDtype(float, values[np.isnan(GAPPY)][0])),
    "polars": lambda values: pl.from_pandas(with_nulls(values, "Int32")),
    "pyarrow": lambda values: pa.table(with_nulls(values, "Float64")),
    "dask frame": lambda values: dd.from_pandas(with_nulls(values, "Int32"), 3),
    "dask array": lambda values: da.from_array(values, (300, -1)),
    "csr": sparse.csr_array,
    "csc": sparse.csc_matrix,
    "coo": sparse.coo_array,
}


@pytest.fixture(scope="module")
def due():
    return gb.train(None, (GAPPY, AMOUNT), num_boost_round=3).predict(GAPPY)


@pytest.mark.parametrize("missing", [-999, 0])
@pytest.mark.parametrize("kind", KINDS)
def test_the_marker_is_read_as_nan_in_training_and_in_prediction(kind, missing, due):
    rows = KINDS[kind](np.nan_to_num(GAPPY, nan=missing))
    label = {"dask frame": dd.from_pandas(pd.Series(AMOUNT), 3), "dask array": da.from_array(AMOUNT, 300)}
    model = gb.train(None, (rows, label.get(kind, AMOUNT)), params={"missing": missing}, num_boost_round=3)
    estimator = gb.BoostingRegressor(n_estimators=3, missing=missing).fit(rows, AMOUNT)
    assert estimator.model_.fingerprint == model.fingerprint
    for one in (model, estimator):
        np.testing.assert_array_equal(np.asarray(one.predict(rows)), due)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("missing", [-0.1, np.inf])
def test_a_marker_need_not_be_a_whole_number(missing, dtype, due):
    rows = frame(np.where(np.isnan(GAPPY), missing, GAPPY).astype(dtype))
    estimator = gb.BoostingRegressor(n_estimators=3, missing=missing).fit(rows, AMOUNT)
    np.testing.assert_array_equal(estimator.predict(rows), due)
