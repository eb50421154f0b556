"""Categories: found in any spelling, counted when they are new, and ordered when they say so."""

import warnings
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xgboost as xgb

import gpuboost as gb
from gpuboost.data.adapters.columns import FeatureKind
from gpuboost.data.schema import Feature


def found(categories, value):
    (code,) = Feature("x", FeatureKind.CATEGORY, categories).encode(pa.chunked_array([[value]]))
    return None if np.isnan(code) else categories[int(code)]


@pytest.mark.parametrize(
    ("category", "spellings"),
    [
        ("1", ["1.0", "01", "+1", " 1.00 ", "1e0", 1, 1.0]),
        (1, ["1.0", "001", "True", True]),
        ("1.0", ["1", 1]),
        ("0.1", ["0.10", ".1", "0.10000000149011612", float(np.float32(0.1))]),
        ("True", ["true", "TRUE", True]),
        ("2024-01-31", ["2024-01-31 00:00:00", "2024-01-31T00:00"]),
        ("Caf\u00e9 d'Or", ["Cafe\u0301 d'Or", "CAF\u00c9 D'OR", " Caf\u00e9\u00a0 d\u2019Or"]),
    ],
)
def test_a_category_is_found_however_it_is_spelled(category, spellings):
    categories = (category, 7 if isinstance(category, int) else "7")
    assert [found(categories, one) for one in spellings] == [category] * len(spellings)


@pytest.mark.parametrize(
    ("categories", "value", "expected"),
    [
        (("1.1", "1.10"), "1.10", "1.10"),
        (("1.1", "1.10"), "1.100", None),
        (("01", "1", "2"), 1, "1"),
        (("01", "1", "2"), "2.0", "2"),
        (("ab", "AB"), "Ab", None),
        (("ab", "AB"), "AB ", "AB"),
        (("12345678901234567890",), "12345678901234567891", None),
        (("16777216",), "16777217.0", None),
        (("1000",), "1_000", None),
        (("1e999999999",), "2e999999999", None),
    ],
)
def test_what_differs_or_what_training_told_apart_stays_apart(categories, value, expected):
    assert found(categories, value) == expected


SHOPS = pd.DataFrame({"shop": list("abcd") * 50, "y": np.arange(200.0) % 4})


def test_a_large_batch_of_mostly_new_categories_gets_a_warning():
    model, renamed = (
        gb.train(None, SHOPS, label="y", num_boost_round=2),
        SHOPS.replace({"a": "x", "b": "y", "c": "z"}),
    )
    for use in (
        lambda: model.predict(renamed),
        lambda: model.predict(dd.from_pandas(renamed, npartitions=1)).compute(scheduler="sync"),
        lambda: gb.train(None, SHOPS, label="y", evals={"test": renamed}, num_boost_round=1),
    ):
        with pytest.warns(UserWarning, match=r"200 values in column 'shop', 150 .* never saw, such as 'x'"):
            use()
    with warnings.catch_warnings(action="error"):
        model.predict(renamed[:20])
        model.predict(SHOPS.replace({"a": "x"}))
        model.predict(SHOPS.replace({"a": None, "b": "nan", "c": ""}))


SIZES = ["tiny", "small", "medium", "large", "huge"]
RANDOM = np.random.default_rng(0)
STEP = RANDOM.choice([0, 1, 3, 4, -1], 1000)  # No row is medium.
ORDERED = pd.DataFrame({"size": pd.Categorical.from_codes(STEP, SIZES, ordered=True)})
BUMPY = np.array([0, 3, 0, 2, 5, 9])[STEP] + RANDOM.normal(size=1000)
RISING = {"monotone_constraints": {"size": 1}}


@pytest.mark.parametrize(
    "rows",
    [
        ORDERED,
        pl.from_pandas(ORDERED.astype("str")).cast(pl.Enum(SIZES)),
        dd.from_pandas(ORDERED, npartitions=3),
    ],
    ids=["pandas", "Polars", "Dask"],
)
def test_an_ordered_categorical_takes_a_monotone_constraint_as_its_positions_would(
    rows, device_name, tmp_path
):
    label = dd.from_pandas(pd.Series(BUMPY), npartitions=3) if hasattr(rows, "npartitions") else BUMPY
    model = gb.train(None, (rows, label), params={"device": device_name, **RISING}, num_boost_round=10)
    positions = pd.DataFrame({"size": np.where(STEP < 0, np.nan, STEP)})
    expected = gb.train(None, (positions, BUMPY), params=RISING, num_boost_round=10).predict(positions)
    np.testing.assert_array_equal(model.predict(ORDERED), expected)
    steps = np.diff(model.predict(pd.DataFrame({"size": SIZES})))
    assert steps.min() >= 0 < steps.max()
    model.save(tmp_path / "model.json")
    np.testing.assert_allclose(
        xgb.Booster(model_file=tmp_path / "model.json").inplace_predict(ORDERED), expected, atol=1e-5
    )


@pytest.mark.parametrize("more", [{}, {"one_drop": True}], ids=["plain", "DART"])
def test_such_a_job_resumes_from_a_checkpoint(more, tmp_path):
    def train(rounds, **options):
        return gb.train(None, (ORDERED, BUMPY), params=RISING | more, num_boost_round=rounds, **options)

    train(3, checkpoint=tmp_path / "job")
    assert train(6, checkpoint=tmp_path / "job").fingerprint == train(6).fingerprint


def test_further_training_keeps_to_the_order_and_a_search_finds_it(tmp_path):
    whole = gb.train(None, (ORDERED, BUMPY), params=RISING, num_boost_round=6)
    gb.train(None, (ORDERED, BUMPY), params=RISING, num_boost_round=3).save(tmp_path / "model.json")
    further = gb.train(
        None, (ORDERED.astype("str"), BUMPY), init_model=tmp_path / "model.json", num_boost_round=3
    )
    assert further.fingerprint == whole.fingerprint
    with pytest.raises(gb.DataError, match="keep to their order"):
        gb.train(None, (pd.DataFrame({"size": ["vast"]}), [1.0]), init_model=whole)
    grid = {"monotone_constraints": [None, {"size": 1}]}
    search = gb.GridSearchCV(gb.BoostingRegressor(n_estimators=6), grid, cv=2, error_score="raise")
    free, constrained = search.fit(ORDERED, BUMPY).cv_results_["mean_test_score"]
    assert free > constrained > 0.8


def test_a_column_that_was_empty_and_text_among_integers_are_learned_in_further_training():
    first = gb.train(None, pd.DataFrame({"a": None, "b": pd.Categorical([1, 2] * 50), "y": 0.0}), label="y")
    rows = pd.DataFrame({"a": [0.0, 0, 1, 1] * 25, "b": ["1", "x"] * 50, "y": [0.0, 1, 2, 3] * 25})
    np.testing.assert_allclose(
        gb.train(None, rows, label="y", init_model=first).predict(rows), rows.y, atol=0.01
    )


AMOUNTS = pd.DataFrame(
    {
        "price": [Decimal(int(cents)) / 100 for cents in RANDOM.integers(100, 9999, 300)],
        "day": pd.date_range("2024-01-01", periods=300).date,
        "y": RANDOM.normal(size=300),
    }
)


def test_text_that_dask_made_of_decimals_and_dates_gives_their_model(tmp_path):
    lazy, expected = (
        dd.from_pandas(AMOUNTS, npartitions=2),
        gb.train(None, AMOUNTS, label="y", num_boost_round=4),
    )
    assert lazy.price.dtype == lazy.day.dtype == "string"
    gb.train(None, lazy, label="y", num_boost_round=2, checkpoint=tmp_path / "job")
    gb.train(None, lazy, label="y", num_boost_round=4, checkpoint=tmp_path / "job").save(
        tmp_path / "model.json"
    )
    model = gb.load(tmp_path / "model.json")
    assert model.fingerprint == expected.fingerprint
    for rows in (lazy, AMOUNTS):
        np.testing.assert_array_equal(np.asarray(model.predict(rows)), expected.predict(AMOUNTS))
    with pytest.warns(UserWarning, match="never saw, such as 'free'"):
        free = model.predict(AMOUNTS.assign(price="free"))
    np.testing.assert_array_equal(free, model.predict(AMOUNTS.assign(price=None)))
    with pytest.raises(gb.DataError, match="look like numbers or dates"):
        gb.train(None, lazy, label="price")


@pytest.mark.parametrize(
    "codes",
    [
        [f"1.{minor}" for minor in range(30)],
        pd.Categorical([f"{code}.5" for code in range(30)]),
        [f"{code}.5" for code in range(30)] * 20,
    ],
)
def test_versions_categoricals_and_recurring_codes_stay_categories(codes):
    rows = pd.DataFrame({"code": codes})
    with pytest.warns(UserWarning, match="read as categories"):
        model = gb.train(None, (rows, np.arange(len(rows))), num_boost_round=1)
    assert len(model.encode(rows).code.cat.categories) == 30


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("categories", [(3, 7), ("3", "7")])
@pytest.mark.parametrize("values", [[7, None, 3, 5], ["7", None, " 3", "5"], [7.0, np.nan, 3.0, 5.0]])
def test_codes_are_written_into_their_column_and_no_other(categories, values, order):
    matrix = np.full((4, 2), -1, np.float32, order=order)
    Feature("x", FeatureKind.CATEGORY, categories).encode_into(matrix[:, 1], pa.chunked_array([values]))
    np.testing.assert_array_equal(matrix.T, [[-1] * 4, [1, np.nan, 0, np.nan]])
