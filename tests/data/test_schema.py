"""A schema encodes the same rows alike, however many come at once."""

import numpy as np
import pandas as pd
import pytest

from gpuboost.data.adapters.columns import FeatureKind
from gpuboost.data.schema import Feature, Schema


@pytest.mark.parametrize("has_names", [True, False])
def test_a_few_rows_of_pandas_are_encoded_as_many_are(has_names, monkeypatch):
    long = 2**60 + 2**36 + 1  # Rounding it once and twice gives different float32 values.
    frame = pd.DataFrame(
        {
            "long": [long, -long, 0],
            "kind": pd.Categorical(["b", None, "c"]),
            "unsigned": np.uint64([2**64 - 1, long, 1]),
            "flag": [True, False, True],
            "nullable": pd.array([long, None, 2], "Int64"),
            "half": np.float16([0.1, np.nan, np.inf]),
            "double": [1e300, 1e-42, -999.0],
            "code": [7, 8, 9],
            "span": pd.to_timedelta([1, None, 3], unit="h"),
            "empty": [1.0, 2.0, 3.0],
        }
    )
    special = {
        "kind": Feature("kind", FeatureKind.CATEGORY, ("a", "b")),
        "code": Feature("code", FeatureKind.CATEGORY, (9, 7)),
        "empty": Feature("empty", FeatureKind.EMPTY),
    }
    read = Schema(tuple(special.get(name, Feature(name)) for name in frame), has_names, missing=-999).read
    given = frame.iloc[:, ::-1].rename(columns=str.upper).assign(spare="x")
    given = given if has_names else frame.set_axis(range(frame.shape[1]), axis=1)
    found = read(given)
    monkeypatch.setattr("gpuboost.data.schema._FEW_ROWS", 0)
    np.testing.assert_array_equal(found, read(given))
    np.testing.assert_array_equal(found[:, 7], [1, np.nan, 0])


def test_a_subclass_that_insists_on_its_columns_is_read():
    class WithIds(pd.DataFrame):
        @property
        def _constructor(self):
            return WithIds

        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            assert "id" in self

    assert Schema((Feature("x"),), True).read(WithIds({"id": ["a"], "x": [2.0]})).tolist() == [[2]]
