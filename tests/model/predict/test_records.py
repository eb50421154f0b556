"""Dicts and lists of records predict as the frame of the same rows does."""

import numpy as np
import pandas as pd
import pytest

import gpuboost as gb
from tests.samples import FEATURES, mixed_frame, with_label

ROWS = mixed_frame(600)
RECORDS = ROWS[:40].to_dict("records")


@pytest.fixture(scope="module")
def model():
    return gb.train(None, with_label(ROWS, "price"), label="price", num_boost_round=6)


def test_records_and_columns_give_the_frames_predictions(model):
    due = model.predict(ROWS[:40])
    as_json = [{name: None if pd.isna(value) else value for name, value in one.items()} for one in RECORDS]
    for rows in (RECORDS, as_json, ROWS[:40].to_dict("list"), dict(ROWS[:40].items())):
        np.testing.assert_array_equal(model.predict(rows), due)
    np.testing.assert_array_equal(np.concatenate([model.predict(one) for one in as_json]), due)
    assert model.encode(RECORDS).equals(model.encode(ROWS[:40]))


def test_long_ids_stay_exact_beside_a_missing_one():
    ids = 2**60 + np.arange(60) % 2
    model = gb.train(None, (pd.DataFrame({"id": pd.Categorical(ids)}), ids % 2), params={"eta": 1})
    assert model.predict([{"id": 2**60}, {"id": 2**60 + 1}, {"id": None}])[:2].round().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([RECORDS[0], {**dict.fromkeys(FEATURES[1:]), "sise": 1}], "Record 1 has no column 'size'.*'sise'"),
        ([RECORDS[0], [1, 2]], "Record 1 is a list"),
        ({}, "The dict has no column 'size'"),
        ({**RECORDS[0], "size": [1, 2]}, "one value for each feature, or lists of one length"),
        ([RECORDS[0], {**RECORDS[1], "size": "big"}], "Column 'size' cannot be read"),
        (ROWS[:2].to_dict(), "Column 'size'"),
    ],
)
def test_records_that_do_not_fit_are_refused(model, rows, message):
    with pytest.raises(gb.DataError, match=message):
        model.predict(rows)
