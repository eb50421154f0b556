import subprocess
import sys
import tracemalloc

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse

import gpuboost as gb
from gpuboost.model import predictor
from gpuboost.runtime.cuda import why_no_gpu
from tests.samples import FEATURES, LABELS, mixed_frame, numeric_rows, with_label

FRAME = mixed_frame(1200).set_index(np.arange(1200) * 3)


@pytest.fixture(scope="module")
def models():
    options = {"params": {"device": "cpu"}, "num_boost_round": 4}
    return {label: gb.train(None, with_label(FRAME, label), label=label, **options) for label in LABELS}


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


def test_a_sparse_matrix_is_made_dense_a_slab_at_a_time():
    rng = np.random.default_rng(0)
    rows = scipy.sparse.random_array((1500, 300), density=0.05, format="csr", rng=rng)
    label = rows[:, :20].sum(axis=1)
    model = gb.train(None, (rows, label), n_workers=1, num_boost_round=2)
    expected = model.predict(np.where(rows.toarray() == 0, np.nan, rows.toarray()), base_margin=label)
    lazy = model.predict(
        da.from_array(scipy.sparse.csr_matrix(rows), (700, -1), asarray=False), base_margin=label
    )
    np.testing.assert_array_equal(lazy.compute(scheduler="sync"), expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(predictor, "_DENSE_CELLS", 20_000)
        tracemalloc.start()
        found = model.predict(rows, base_margin=label)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    np.testing.assert_array_equal(found, expected)
    assert peak < 1500 * 300


def test_no_rows_give_no_predictions(models):
    shapes = {"value": (0, 3), "class": (0,), "leaf": (0, 12), "contributions": (0, 3, 8)}
    assert {output: models["grade"].predict(FRAME[:0], output).shape for output in shapes} == shapes


@pytest.mark.skipif(not why_no_gpu(), reason="needs a machine without a GPU")
def test_a_gpu_that_is_asked_for_and_absent_is_an_error(models):
    with pytest.raises(gb.GPUBoostError, match="Cannot predict on a GPU here"):
        models["price"].predict(FRAME, device="cuda")


@pytest.mark.parametrize("label", ["price", "grade"])
def test_a_base_margin_may_be_columns_or_values(models, label):
    model = models[label]
    first = model.predict(FRAME, "margin", (0, 2))
    margins = pd.DataFrame(first, index=FRAME.index).add_prefix("start")
    names = list(margins) if label == "grade" else "start0"
    rows = pd.concat([FRAME, margins], axis=1)
    for given in (first, first.tolist(), names, rows[names], pl.from_pandas(rows[names])):
        rest = model.predict(rows, iteration_range=(2, 4), base_margin=given)
        np.testing.assert_array_equal(rest, model.predict(FRAME))


def test_a_column_of_margins_is_no_feature_where_columns_go_by_position():
    values, label = numeric_rows(100, 3)
    model = gb.train(None, (values, label), n_workers=1, num_boost_round=2)
    rows = pd.DataFrame(values).assign(start=label)
    np.testing.assert_array_equal(
        model.predict(rows, base_margin="start"), model.predict(values, base_margin=label)
    )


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
        (FRAME, {"device": "tpu"}, "device must be one of cpu, cuda"),
        (FRAME, {"base_margin": "sise"}, "no column 'sise'. Did you mean 'size'"),
        (FRAME, {"base_margin": "city"}, "base_margin cannot be read as numbers"),
        (FRAME, {"base_margin": 0.5}, "base_margin cannot be read as numbers"),
        (FRAME, {"base_margin": "gappy"}, "missing or infinite in 3.. rows"),
        (FRAME, {"base_margin": np.zeros((1200, 2))}, "1,200 rows of 2, and needs 1,200 rows of 1"),
        (FRAME, {"base_margin": FRAME["size"][::-1]}, "another index"),
        (FRAME, {"base_margin": da.zeros(1200)}, "Compute it first"),
        (dd.from_pandas(FRAME), {"base_margin": np.zeros(1200)}, "must name its columns"),
        (dd.from_pandas(FRAME), {"base_margin": dd.from_pandas(FRAME["size"][5:])}, "not partitioned as"),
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
