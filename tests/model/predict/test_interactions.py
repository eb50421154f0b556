"""SHAP interaction values and strict shapes, against XGBoost's."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
import xgboost as xgb

from tests.model.derived_models import derived_model, random_rows
from tests.model.io.test_every_objective import VALUES, trained
from tests.model.predict import test_outputs


@pytest.mark.parametrize("tables", [[], [(1,), (2,)]], ids=["sets", "statistics"])
def test_interactions_are_xgboosts(tables, device_name):
    model, rows = derived_model(tables, outputs=2), random_rows(50)
    matrix = xgb.DMatrix(model.encode(rows), enable_categorical=True)
    due = model.get_booster().predict(matrix, pred_interactions=True, iteration_range=(0, 20))
    np.testing.assert_allclose(
        model.predict(rows, "interactions", (0, 20), device=device_name), due, atol=1e-5
    )


@pytest.mark.parametrize("kind", ["pairs", "long paths", "unused features"])
def test_interactions_are_symmetric_and_add_up_to_the_contributions(kind, device_name):
    if kind == "pairs":
        model, rows = derived_model(), random_rows(30)
    else:
        splits = [0, 45, 7] if kind == "long paths" else [3]
        model, rows = test_outputs.random_model(12, splits, is_chain=True), test_outputs.random_rows(30, 12)
    options = {"base_margin": np.arange(30) / 30, "device": device_name}
    found = model.predict(rows, "interactions", **options)
    assert np.triu(found, 1).any()
    np.testing.assert_allclose(found, found.swapaxes(1, 2), atol=1e-5)
    np.testing.assert_allclose(found.sum(axis=2), model.predict(rows, "contributions", **options), atol=1e-5)
    np.testing.assert_array_equal(found, model.predict(rows, "interactions", **options | {"device": "cpu"}))


def test_a_dask_frame_gets_a_column_for_each_pair():
    model, rows = derived_model(), random_rows(20)
    found = model.predict(dd.from_pandas(rows, npartitions=2), "interactions").compute(scheduler="sync")
    np.testing.assert_array_equal(found["x:city"], model.predict(rows, "interactions")[:, 0, 1])


@pytest.mark.parametrize("objective", ["binary:logistic", "multi:softprob", "multi:softmax"])
@pytest.mark.parametrize(
    ("output", "keyword"),
    [
        ("value", "validate_features"),
        ("margin", "output_margin"),
        ("leaf", "pred_leaf"),
        ("contributions", "pred_contribs"),
        ("interactions", "pred_interactions"),
    ],
)
def test_strict_shapes_are_xgboosts(objective, output, keyword):
    model, rows = trained(objective, 1), VALUES[:10]
    due = model.get_booster().predict(xgb.DMatrix(rows), strict_shape=True, **{keyword: True})
    lazy = model.predict(da.from_array(rows, chunks=(4, -1)), output, strict_shape=True)
    for found in (model.predict(rows, output, strict_shape=True), lazy.compute(scheduler="sync")):
        assert found.shape == lazy.shape == due.shape
        np.testing.assert_allclose(found, due, atol=1e-5)
