"""Prediction, explanation and recoding of models with derived features."""

import pickle
import tracemalloc
from dataclasses import replace

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from matplotlib.figure import Figure

import gpuboost as gb
from gpuboost.model import stored_form
from gpuboost.model.predict import batches
from tests.model.derived_models import (
    CITIES,
    CITY,
    PAIR_COLUMNS,
    SCHEMA,
    SHOP,
    SHOPS,
    derived_model,
    random_rows,
    with_feature,
)

ROWS = random_rows()
OUTPUTS = ["margin", "leaf", "contributions"]


def shares(columns):
    """Return, for each of XGBoost's features, the part of it that belongs to each input."""
    sources = [name.partition(":")[0].split(" & ") for name in columns]
    return np.array([[own.count(name) / len(own) for name in SCHEMA.names] for own in sources])


def booster_of(model, folder):
    model.save(folder / "model.ubj")
    return xgb.Booster({"nthread": 1}, model_file=folder / "model.ubj")


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("limit", [1 << 24, 700, 0])
def test_contributions_are_xgboosts_by_input(limit, outputs, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_form, "MAX_SET_COST", limit)
    model = derived_model(rounds=24 // outputs, outputs=outputs)
    encoded, ours = model.encode(ROWS), model.predict(ROWS, "contributions")
    data = xgb.DMatrix(encoded, enable_categorical=True)
    theirs = booster_of(model, tmp_path).predict(data, pred_contribs=True)
    np.testing.assert_allclose(ours[..., :-1], theirs[..., :-1] @ shares(encoded), atol=1e-5)
    np.testing.assert_allclose(ours[..., -1], theirs[..., -1], atol=1e-5)
    np.testing.assert_allclose(ours.sum(axis=-1), model.predict(ROWS, "margin"), atol=1e-5)


def test_importance_is_xgboosts_by_input(tmp_path, monkeypatch):
    booster, model = booster_of(derived_model(), tmp_path), derived_model()
    monkeypatch.setattr(stored_form, "as_sets", None)
    expected = {}
    for kind in ("weight", "total_gain", "total_cover"):
        theirs = booster.get_score(importance_type=kind)
        expected[kind] = np.array([*theirs.values()]) @ shares(theirs)
    expected |= {kind: expected[f"total_{kind}"] / expected["weight"] for kind in ("gain", "cover")}
    for kind, scores in expected.items():
        assert model.importance(kind) == pytest.approx(dict(zip(SCHEMA.names, scores, strict=True)), rel=1e-5)


def test_the_views_name_the_statistics():
    model = derived_model()
    table = model.trees_to_dataframe()
    derived = table[table["Feature"].str.contains(":")]
    assert {"city: mean", "shop: count", *PAIR_COLUMNS} < set(derived["Feature"])
    assert derived["Split"].notna().all()
    assert derived[["Missing", "Category"]].isna().all(axis=None)
    split = derived[derived["Feature"] == "city & shop: count"].iloc[0]
    texts = [text.get_text() for text in model.plot_tree(split["Tree"], ax=Figure().subplots()).texts]
    assert f"city & shop:\ncount < {split['Split']:.6g}" in texts
    assert "city &amp; shop" in model._repr_html_()


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_row_gets_the_same_result_in_any_batch(output, monkeypatch):
    model = derived_model()
    whole = model.predict(ROWS, output)
    monkeypatch.setattr(batches, "HOST_BATCH_BYTES", 20_000)
    for count in (0, 1, len(ROWS)):
        np.testing.assert_array_equal(model.predict(ROWS[:count], output, device="cpu"), whole[:count])


def test_batches_allow_for_the_derived_columns(monkeypatch):
    model, rows = derived_model([(CITY,)] * 100, rounds=2), random_rows(20_000)
    monkeypatch.setattr(batches, "HOST_BATCH_BYTES", 1 << 20)
    model.predict(rows)
    tracemalloc.start()
    try:
        model.predict(rows)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 << 20


def test_a_dask_frame_is_encoded_and_predicted_lazily():
    model, frame = derived_model(), dd.from_pandas(ROWS, npartitions=3)
    encoded = model.encode(frame)
    pd.testing.assert_frame_equal(encoded._meta, model.encode(ROWS)[:0], check_categorical=False)
    pd.testing.assert_frame_equal(encoded.compute(scheduler="sync"), model.encode(ROWS))
    for output in OUTPUTS:
        lazy = model.predict(frame, output).compute(scheduler="sync")
        np.testing.assert_array_equal(lazy, model.predict(ROWS, output))


def test_workers_are_not_sent_the_sets():
    model = derived_model()
    before = pickle.dumps(model._model_data)
    assert model._model_data.stored_form.ensemble.trees.categories.size
    assert pickle.dumps(model._model_data) == before


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 5000])
@pytest.mark.parametrize("output", OUTPUTS)
def test_a_gpu_gives_the_same_bits(output, count):
    model, rows = derived_model(), random_rows(count)
    np.testing.assert_array_equal(model.predict(rows, output, device="cuda"), model.predict(rows, output))


@pytest.mark.parametrize(
    ("cities", "shops"), [(("a", "c10x", "z"), ()), ((), (-1, 7)), (("a", "c10x", "z"), (-1, 7))]
)
def test_after_recoding_a_new_category_acts_as_a_missing_value(cities, shops):
    model, cities, shops = derived_model(), tuple(sorted(CITIES + cities)), tuple(sorted(SHOPS + shops))
    schema = with_feature(with_feature(SCHEMA, CITY, categories=cities), SHOP, categories=shops)
    data, rows = model._model_data, random_rows(5000, cities, shops)
    recoded = gb.Model(replace(data, schema=schema, ensemble=data.recoded(schema)))
    assert recoded.encode(rows)[PAIR_COLUMNS].equals(model.encode(rows)[PAIR_COLUMNS])
    np.testing.assert_array_equal(recoded.predict(rows, "leaf"), model.predict(rows, "leaf"))
    assert pickle.loads(pickle.dumps(recoded)).fingerprint == recoded.fingerprint
    assert data.recoded(SCHEMA) is data.ensemble
