"""Files and pickles of models with derived features."""

import json
import pickle
import time
from base64 import b64decode, b64encode
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb

import gpuboost as gb
from gpuboost.model import derived, stored_form, trees
from gpuboost.model.io import xgboost_reader
from gpuboost.model.io.xgboost_writer import to_document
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
WITH_UNUSED = with_feature(with_feature(SCHEMA, CITY, unused=("new", "odd")), SHOP, unused=(7,))
UNUSED_ROWS = random_rows(cities=("odd", *CITIES, "new"), shops=(7, *SHOPS))
VERSION_3 = Path(__file__).with_name("format_3.json")
CITY_COLUMNS, SHOP_COLUMNS = ["city: mean", "city: count"], ["shop: mean", "shop: count"]


def saved(model, path, **options):
    model.save(path, **options)
    return xgb.Booster({"nthread": 1}, model_file=path)


def assert_close(theirs, ours):
    np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("suffix", "recodes"), [("json", True), ("ubj", True), ("json", False)])
@pytest.mark.parametrize("schema", [SCHEMA, WITH_UNUSED], ids=["plain", "unused"])
@pytest.mark.parametrize(
    ("limit", "columns"),
    [
        (1 << 24, PAIR_COLUMNS),
        (700, CITY_COLUMNS + PAIR_COLUMNS),
        (0, CITY_COLUMNS + PAIR_COLUMNS + SHOP_COLUMNS),
    ],
)
def test_xgboost_predicts_the_same_and_load_gives_the_model_back(
    limit, columns, schema, suffix, recodes, tmp_path, monkeypatch
):
    monkeypatch.setattr(stored_form, "MAX_SET_COST", limit)
    model, path = derived_model(schema=schema), tmp_path / f"model.{suffix}"
    booster, encoded = saved(model, path, xgboost_recodes=recodes), model.encode(UNUSED_ROWS)
    assert booster.feature_names == list(encoded) == ["x", "city", "shop", *columns]
    assert_close(booster.inplace_predict(encoded), model.predict(UNUSED_ROWS))
    leaves = booster.predict(xgb.DMatrix(encoded, enable_categorical=True), pred_leaf=True)
    np.testing.assert_array_equal(leaves, model.predict(UNUSED_ROWS, "leaf"))
    for loaded in (gb.load(path), gb.load(booster)):
        assert (loaded.fingerprint, loaded.feature_names) == (model.fingerprint, ["x", "city", "shop"])
        assert loaded.encode(UNUSED_ROWS).equals(encoded)


@pytest.mark.parametrize(("schema", "rows"), [(SCHEMA, ROWS), (WITH_UNUSED, UNUSED_ROWS)])
def test_xgboost_takes_the_users_own_frame_if_all_is_restated(schema, rows, tmp_path):
    model = derived_model([(CITY,), (SHOP,), (CITY,)], schema, outputs=2)
    booster = saved(model, tmp_path / "model.json")
    assert_close(booster.inplace_predict(rows), model.predict(rows))
    assert len(booster.get_dump()) == 48


def test_the_models_have_empty_and_full_sets():
    stored = derived_model()._model_data.stored_form.ensemble.trees
    nodes = np.flatnonzero(stored.is_categorical & (stored.feature == CITY))
    is_empty = stored.categories[stored.category_starts[nodes]] == len(CITIES)
    assert set(stored.missing_left[nodes[is_empty]]) == {False, True}
    assert len(CITIES) in np.diff(stored.category_starts)[nodes]


def test_extra_columns_have_legal_names_of_their_own(tmp_path):
    schema = with_feature(with_feature(SCHEMA, CITY, name="a[<]"), 0, name="a(_) & shop: mean")
    model, rows = derived_model([(CITY, SHOP)] * 2, schema), ROWS.set_axis(schema.names, axis=1)
    encoded = model.encode(rows)
    statistics = ["mean (2)", "count", "mean (3)", "count (2)"]
    assert list(encoded)[3:] == [f"a(_) & shop: {statistic}" for statistic in statistics]
    assert_close(saved(model, tmp_path / "model.json").inplace_predict(encoded), model.predict(rows))


def test_a_model_without_names_keeps_its_derived_features(tmp_path):
    features = tuple(replace(feature, name=f"f{at}") for at, feature in enumerate(SCHEMA.features))
    model = derived_model(schema=replace(SCHEMA, features=features, has_names=False))
    assert_close(
        saved(model, tmp_path / "model.json").inplace_predict(model.encode(ROWS)), model.predict(ROWS)
    )
    assert gb.load(tmp_path / "model.json").fingerprint == model.fingerprint


def trained_further(booster, data):
    return xgb.train({"nthread": 1}, data, 3, xgb_model=booster)


def pruned(booster, data):
    params = {"process_type": "update", "updater": "prune", "gamma": 0.6, "nthread": 1}
    return xgb.train(params, data, booster.num_boosted_rounds(), xgb_model=booster)


@pytest.mark.filterwarnings("ignore:.*updater")
@pytest.mark.parametrize("recodes", [True, False])
@pytest.mark.parametrize("schema", [SCHEMA, WITH_UNUSED], ids=["plain", "unused"])
@pytest.mark.parametrize(
    "change",
    [trained_further, pruned, lambda booster, _: booster[:9], lambda booster, _: booster[5:21:2]],
    ids=["further", "pruned", "head", "middle"],
)
def test_a_model_that_xgboost_changed_predicts_as_xgboost_does(change, schema, recodes, tmp_path):
    model = derived_model(schema=schema)
    encoded = model.encode(UNUSED_ROWS)
    if recodes:  # XGBoost may then learn from the unused categories.
        encoded = encoded.assign(**{n: UNUSED_ROWS[n] for n in ("city", "shop") if schema is WITH_UNUSED})
    label = np.random.default_rng(2).normal(size=len(encoded)) + 5 * (UNUSED_ROWS["shop"] == 7)
    data = xgb.DMatrix(encoded, label, enable_categorical=True)
    booster = change(saved(model, tmp_path / "model.ubj", xgboost_recodes=recodes), data)
    if recodes and schema is WITH_UNUSED:  # A slice by XGBoost 3.2 has no names, and reads the file's codes.
        for feature in (schema.features[CITY], schema.features[SHOP]):
            names = feature.categories + feature.unused
            encoded[feature.name] = encoded[feature.name].cat.set_categories(names)
    loaded, expected = gb.load(booster), booster.inplace_predict(encoded)
    assert loaded.feature_names == ["x", "city", "shop"]
    assert loaded.fingerprint != model.fingerprint
    assert_close(loaded.predict(UNUSED_ROWS), expected)
    assert_close(saved(loaded, tmp_path / "again.json").inplace_predict(loaded.encode(UNUSED_ROWS)), expected)
    np.testing.assert_array_equal(
        gb.load(tmp_path / "again.json").predict(UNUSED_ROWS), loaded.predict(UNUSED_ROWS)
    )


def test_categories_keep_their_names_if_xgboost_drops_its_own(tmp_path):
    model, path = derived_model([]), tmp_path / "model.json"
    model.save(path)
    document = json.loads(path.read_text())
    document["learner"]["gradient_booster"]["model"]["cats"]["enc"] = []
    path.write_text(json.dumps(document))
    rows = ROWS.astype({"shop": float})  # Without names, these ids would be taken for codes.
    np.testing.assert_array_equal(gb.load(path).predict(rows), model.predict(ROWS))


def test_only_a_set_that_was_changed_stays_a_set(tmp_path):
    model, path = derived_model(), tmp_path / "model.json"
    model.save(path)
    document = json.loads(path.read_text())
    stored = document["learner"]["gradient_booster"]["model"]["trees"]
    tree = next(one for one in stored if one["split_type"][0] and 4 < one["categories_sizes"][0] < len(SHOPS))
    codes = tree["categories"][: tree["categories_sizes"][0]]
    tree["categories"][: len(codes)] = sorted([min({*range(len(SHOPS))} - {*codes}), *codes[1:]])
    path.write_text(json.dumps(document))
    loaded = gb.load(path)
    assert_close(loaded.predict(ROWS), xgb.Booster(model_file=path).inplace_predict(model.encode(ROWS)))
    before, after = (one.trees_to_dataframe()["Category"].notna().sum() for one in (model, loaded))
    assert after == before + 1


def test_a_pickle_is_made_without_restating(monkeypatch):
    model = derived_model(schema=WITH_UNUSED)
    monkeypatch.setattr(stored_form, "set_costs", None)
    monkeypatch.setattr(stored_form, "as_sets", None)
    copy = pickle.loads(pickle.dumps(model))
    assert (copy.fingerprint, copy.feature_names) == (model.fingerprint, model.feature_names)


def test_a_model_without_trees_keeps_its_tables():
    empty = derived_model(rounds=0)._model_data
    document = json.loads(json.dumps(to_document(empty, xgboost_recodes=False)))
    loaded = xgboost_reader.from_document(document)
    assert (loaded.schema, loaded.ensemble.derived.inputs) == (SCHEMA, 3)
    assert loaded.ensemble.derived.tables == empty.ensemble.derived.tables


def test_sets_are_restated_only_as_far_as_loading_would_allow(monkeypatch):
    monkeypatch.setattr(trees, "_WORDS_PER_CATEGORY", 0)
    monkeypatch.setattr(trees, "_SPARE_SET_WORDS", 900)
    form = derived_model()._model_data.stored_form
    assert form.restated == {2}
    assert form.ensemble.trees.spare_set_words() >= 0


def test_unused_categories_do_not_make_the_sets_too_large_to_load(tmp_path, monkeypatch):
    schema = with_feature(SCHEMA, CITY, categories=tuple(f"c{at:04}" for at in range(4096)), unused=("new",))
    model = derived_model([], schema)
    model.save(tmp_path / "model.ubj")
    needed = (1 << 24) - model._model_data.ensemble.trees.spare_set_words()
    monkeypatch.setattr(trees, "_SPARE_SET_WORDS", needed)
    assert gb.load(tmp_path / "model.ubj").fingerprint == model.fingerprint


def test_a_million_categories_take_seconds(tmp_path, monkeypatch):
    monkeypatch.setattr(xgboost_reader, "MAX_CATEGORIES", 5_000_000)
    cities = tuple(f"user {number}" for number in range(1_000_000))
    model = derived_model([(CITY,)], with_feature(SCHEMA, CITY, categories=cities), rounds=6)
    started = time.process_time()
    model.save(tmp_path / "model.ubj")
    copies = gb.load(tmp_path / "model.ubj"), pickle.loads(pickle.dumps(model))
    assert time.process_time() - started < 30
    assert [copy.fingerprint for copy in copies] == [model.fingerprint] * 2
    rows = random_rows(cities=cities[::5000])
    assert_close(xgb.Booster(model_file=tmp_path / "model.ubj").inplace_predict(rows), model.predict(rows))


def test_a_file_of_format_3_opens_whole():
    model = gb.load(VERSION_3)
    rows = pd.DataFrame({"x": [-1.0, 2.0, None], "city": ["c03", "c40", None], "shop": [2, 22, 8]})
    assert_close(model.predict(rows), [0.006053, -0.093664, 0.335762])
    assert model.fingerprint == "720275831a21af0003a4230d2462c6f5"
    assert_close(xgb.Booster(model_file=VERSION_3).inplace_predict(model.encode(rows)), model.predict(rows))


def put(table, **values):
    return lambda metadata: metadata["tables"][table].update(values)


def put_item(part, key, dtype, index, value):
    def damage(metadata):
        holder = metadata["restated_splits"] if part is None else metadata["tables"][part]
        array = np.frombuffer(b64decode(holder[key]), dtype).copy()
        array[index] = value
        holder[key] = b64encode(array.tobytes()).decode()

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (put(0, sources=[0]), "does not suit its features"),
        (put(0, sources=[3]), "does not suit its features"),
        (put(0, sources=[-2]), "does not suit its features"),
        (put(0, sources=[1.0]), "does not suit its features"),
        (put(1, sources=[1, 1]), "does not suit its features"),
        (put(1, keys=None), "does not suit its features"),
        (put(0, categories=[65]), "does not suit its features"),
        (put(0, categories=[63]), "wrong length"),
        (put(0, statistics=[]), "have no names"),
        (put(0, statistics=[1, 2]), "have no names"),
        (put(0, statistics=["mean"]), "wrong length"),
        (put(0, values="not base64"), "malformed"),
        (put(0, restated=False), "is not a number"),
        (put(1, restated=True), "misplaced"),
        (put(1, keys=""), "out of order"),
        (put_item(0, "values", "<f4", 3, np.nan), "not finite"),
        (put_item(1, "keys", "<i8", 5, 0), "out of order"),
        (put_item(1, "keys", "<i8", 0, -1), "unknown categories"),
        (put_item(1, "keys", "<i8", -1, 65 << 32), "unknown categories"),
        (put_item(1, "keys", "<i8", -1, 64 << 32 | 13), "unknown categories"),
        (put_item(None, "nodes", "<i8", 0, -1), "splits disagree"),
        (put_item(None, "feature", "<i4", 0, 5), "splits disagree"),
        (put_item(None, "missing_left", "u1", 0, 2), "splits disagree"),
        (put_item(None, "threshold", "<f4", 0, np.inf), "not finite"),
        (lambda metadata: metadata["restated_splits"].update(threshold=""), "splits disagree"),
        (lambda metadata: metadata.pop("restated_splits"), "absent or malformed"),
    ],
)
def test_damaged_tables_are_refused(damage, message, tmp_path):
    document = to_document(derived_model(rounds=4)._model_data)
    attributes = document["learner"]["attributes"]
    damage(metadata := json.loads(attributes["gpuboost"]))
    attributes["gpuboost"] = json.dumps(metadata)
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(gb.DataError, match=message):
        gb.load(tmp_path / "model.json")


def test_a_file_cannot_make_its_tables_fill_the_memory(tmp_path, monkeypatch):
    booster = saved(derived_model(schema=WITH_UNUSED), tmp_path / "model.json")
    monkeypatch.setattr(derived, "_MAX_ADDED_VALUES", 50)
    with pytest.raises(gb.DataError, match="too large"):
        gb.load(booster[:3])
