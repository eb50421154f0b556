import pickle
import subprocess
import sys

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest

import gpuboost as gb
from gpuboost.model.model import predictor_of
from gpuboost.model.trees import LEAF, LOWEST_VALUE
from gpuboost.runtime.arrays import to_host
from tests.samples import FEATURES, LABELS, mixed_frame, numeric_rows, with_label

FRAME = mixed_frame(1200).set_index(np.arange(1200) * 3)


@pytest.fixture(scope="module")
def models():
    options = {"params": {"device": "cpu"}, "num_boost_round": 4}
    return {label: gb.train(None, with_label(FRAME, label), label=label, **options) for label in LABELS}


def naive_leaf_value(trees, tree, row):
    root = node = trees.starts[tree]
    while trees.left[node] != LEAF:
        value = row[trees.feature[node]]
        categories = trees.categories[trees.category_starts[node] : trees.category_starts[node + 1]]
        if np.isnan(value):
            left = trees.missing_left[node]
        else:
            left = (
                value not in categories
                if len(categories)
                else max(value, LOWEST_VALUE) < trees.threshold[node]
            )
        node = root + (trees.left[node] if left else trees.right[node])
    return trees.value[node]


def test_margins_match_a_plain_walk_of_the_trees(models, device):
    predictor = predictor_of(models["grade"], "margin", (1, 3))
    values = predictor.schema.read(mixed_frame(300, seed=1))
    values[:2, :3] = [[np.inf], [-np.inf]]
    expected = np.tile(predictor.ensemble.base_score, (300, 1))
    for tree in range(3, 9):
        expected[:, tree % 3] += [naive_leaf_value(predictor.ensemble.trees, tree, row) for row in values]
    np.testing.assert_array_equal(to_host(predictor.from_encoded(device.upload(values), 2)), expected)


def test_columns_are_matched_by_name_and_others_are_ignored(models):
    expected = models["price"].predict(FRAME[FEATURES])
    shuffled = FRAME[FRAME.columns[::-1]].assign(notes=[[1]] * len(FRAME))
    np.testing.assert_array_equal(models["price"].predict(shuffled), expected)
    np.testing.assert_array_equal(
        models["price"].predict(pl.from_pandas(FRAME.astype({"shop": float}))), expected
    )


def test_a_new_category_counts_as_missing(models):
    new, missing = (models["price"].predict(FRAME.assign(city=city)) for city in ("Atlantis", None))
    np.testing.assert_array_equal(new, missing)
    assert (new != models["price"].predict(FRAME)).any()


@pytest.mark.parametrize(
    ("label", "output"), [("price", "value"), ("sold", "class"), ("grade", "value"), ("grade", "class")]
)
def test_a_dask_frame_gives_a_lazy_result_with_its_index(models, label, output):
    lazy = models[label].predict(dd.from_pandas(FRAME, npartitions=3), output)
    result = lazy.compute(scheduler="sync")
    np.testing.assert_array_equal(result.to_numpy(), models[label].predict(FRAME, output))
    pd.testing.assert_index_equal(result.index, FRAME.index)
    if result.ndim == 2:
        assert list(lazy.columns) == ["low", "mid", "top"]


@pytest.mark.parametrize(("objective", "shape"), [("multi:softprob", (500, 3)), ("multi:softmax", (500,))])
def test_a_dask_array_gives_a_lazy_array(objective, shape):
    values, label = numeric_rows(500, 4)
    model = gb.train(
        None,
        (values, np.digitize(label, [-1, 1])),
        n_workers=1,
        params={"objective": objective},
        num_boost_round=3,
    )
    lazy = model.predict(da.from_array(values, chunks=(200, 3)))
    assert lazy.shape == shape
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), model.predict(values))


def test_dask_collections_are_encoded_lazily(models):
    lazy = models["price"].encode(dd.from_pandas(FRAME, npartitions=2))
    pd.testing.assert_frame_equal(lazy.compute(scheduler="sync"), models["price"].encode(FRAME))


def test_no_rows_give_no_predictions(models):
    assert models["grade"].predict(FRAME[:0]).shape == (0, 3)


def test_a_model_survives_pickling(models):
    copy = pickle.loads(pickle.dumps(models["grade"]))
    np.testing.assert_array_equal(copy.predict(FRAME), models["grade"].predict(FRAME))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (FRAME.rename(columns={"city": "City"}), {}, "no column 'city'. Did you mean 'City'"),
        (dd.from_pandas(FRAME.drop(columns="day")), {}, "no column 'day'"),
        (FRAME.assign(size="big"), {}, "'size' holds .*string, but in training it was a number"),
        (FRAME.assign(day=5), {}, "in training it was a date"),
        (np.zeros((2, 7)), {}, "An array cannot stand for .*'city'"),
        (FRAME, {"output": "class"}, "needs a classifier"),
        (FRAME, {"output": "proba"}, "output must be one of"),
        (FRAME, {"iteration_range": (0, 5)}, "from 0 to 4"),
    ],
)
def test_a_request_that_does_not_fit_the_model_is_refused(models, rows, options, message):
    with pytest.raises(gb.DataError, match=message):
        models["price"].predict(rows, **options)


def test_loading_and_predicting_import_neither_dask_nor_cupy(models, tmp_path):
    models["price"].save(tmp_path / "model.json")
    FRAME.to_parquet(tmp_path / "rows.parquet")
    program = (
        "import sys, gpuboost, pandas;"
        "gpuboost.load('model.json').predict(pandas.read_parquet('rows.parquet'));"
        "print(sorted({'dask', 'distributed', 'cupy'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True).strip() == "[]"
