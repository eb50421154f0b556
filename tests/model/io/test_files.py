"""Model files and pickles, of this and of earlier formats."""

import json
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb

import gpuboost as gb
from tests.samples import FEATURES, mixed_frame, numeric_rows

FRAME = mixed_frame(3000)
NEW_ROWS = mixed_frame(800, seed=1)
NEW_ROWS.loc[:9, "city"] = "Atlantis"
NEW_ROWS.loc[10:19, ["size", "gappy"]] = -np.inf
NEW_ROWS.loc[20:29, ["size", "floor", "day"]] = None
VERSION_1 = Path(__file__).with_name("format_1.json")
# XGBoost 3.2 cuts short the names of a frame's categories that are not ASCII.
IS_3_2 = xgb.__version__.startswith("3.2.")
ASCII_FRAME = FRAME.assign(city=FRAME["city"].str.encode("ascii", "replace").str.decode("ascii"))
MATCHABLE_FRAME = ASCII_FRAME if IS_3_2 else FRAME


def trained(label, objective=None, frame=FRAME):
    data = gb.Dataset(frame, label=label, features=FEATURES)
    params = {"device": "cpu", "objective": objective}
    return gb.train(
        None, data, params=params, num_boost_round=12, evals={"tést": data}, early_stopping_rounds=3
    )


@pytest.mark.parametrize(
    ("label", "objective"),
    [("price", None), ("sold", None), ("sold", "reg:logistic"), ("grade", None), ("grade", "multi:softmax")],
)
def test_xgboost_and_load_both_predict_what_the_model_does(label, objective, tmp_path):
    model, path = trained(label, objective), tmp_path / "model.json"
    model.save(path)
    if IS_3_2:
        with pytest.raises(xgb.core.XGBoostError, match="category not in the training set"):
            xgb.Booster(model_file=path).inplace_predict(model.encode(NEW_ROWS))
        model.save(path, xgboost_recodes=False)
    booster, loaded = xgb.Booster(model_file=path), gb.load(path)

    assert {"city", "shop", "gappy", "day"} <= booster.get_score().keys()
    for output in ("value", "margin"):
        theirs = booster.inplace_predict(model.encode(NEW_ROWS), predict_type=output)
        np.testing.assert_allclose(theirs, model.predict(NEW_ROWS, output), rtol=0, atol=1e-5)
        np.testing.assert_array_equal(loaded.predict(NEW_ROWS, output), model.predict(NEW_ROWS, output))
    for name in ("fingerprint", "history", "best_iteration", "num_boosted_rounds"):
        assert getattr(loaded, name) == getattr(model, name)
    np.testing.assert_array_equal(loaded.classes, model.classes)


def with_other_codes(encoded):
    # As lists, since XGBoost 3.2 misreads a reversed view of integers.
    reverse = {name: list(encoded[name].cat.categories)[::-1] for name in ("city", "shop")}
    return encoded.assign(**{name: encoded[name].cat.reorder_categories(to) for name, to in reverse.items()})


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_xgboost_matches_categories_by_name(suffix, tmp_path):
    frame = MATCHABLE_FRAME
    model, path = trained("price", frame=frame), tmp_path / f"model.{suffix}"
    model.save(path)
    theirs = xgb.Booster(model_file=path).inplace_predict(with_other_codes(model.encode(frame)))
    np.testing.assert_allclose(theirs, model.predict(frame), rtol=0, atol=1e-5)
    np.testing.assert_array_equal(gb.load(path).predict(frame), model.predict(frame))


def test_a_model_that_xgboost_trained_further_loads_only_if_the_codes_were_its_own(tmp_path):
    model = trained("price")
    model.save(tmp_path / "model.ubj", xgboost_recodes=False)

    def further(rows):
        data = xgb.DMatrix(rows, FRAME["price"], enable_categorical=True)
        return xgb.train({"nthread": 1}, data, 2, xgb_model=tmp_path / "model.ubj")

    encoded = model.encode(FRAME)
    booster = further(encoded)
    np.testing.assert_allclose(gb.load(booster).predict(FRAME), booster.inplace_predict(encoded), atol=1e-5)
    with pytest.raises(gb.DataError, match="other codes for the categories"):
        gb.load(further(with_other_codes(encoded)))

    frame = MATCHABLE_FRAME
    model = trained("price", frame=frame)
    model.save(tmp_path / "model.ubj")
    encoded = model.encode(frame)
    booster = further(with_other_codes(encoded))
    recoded, earlier = gb.load(booster), (0, model.num_boosted_rounds)
    np.testing.assert_allclose(recoded.predict(frame), booster.inplace_predict(encoded), atol=1e-5)
    np.testing.assert_array_equal(recoded.predict(frame, iteration_range=earlier), model.predict(frame))


@pytest.mark.parametrize("names", [None, ["a[0]", "größe <1", 7]])
def test_xgboost_takes_any_column_names_and_any_magnitude(names, tmp_path):
    values, label = numeric_rows(2000, 3)
    values *= np.float32([1e-30, 1, 1e30])
    rows = values if names is None else pd.DataFrame(values, columns=names)
    model = gb.train(None, (rows, label), n_workers=1, num_boost_round=20)
    model.save(tmp_path / "model.json")
    theirs = xgb.Booster(model_file=tmp_path / "model.json").inplace_predict(model.encode(rows))
    np.testing.assert_allclose(theirs, model.predict(rows), rtol=0, atol=1e-5)


def test_a_model_that_xgboost_saved_again_still_loads(tmp_path):
    model = trained("grade")
    model.save(tmp_path / "ours.json")
    xgb.Booster(model_file=tmp_path / "ours.json").save_model(tmp_path / "theirs.json")
    assert gb.load(tmp_path / "theirs.json").fingerprint == model.fingerprint


def test_xgboost_sees_the_best_round_and_training_on_there_voids_it(tmp_path):
    values, label = numeric_rows(500, 3)
    model = gb.train(
        None, (values, label), n_workers=1, evals={"test": (values, -label)}, early_stopping_rounds=2
    )
    model.save(tmp_path / "ours.json")
    booster = xgb.Booster(model_file=tmp_path / "ours.json")
    assert booster.best_iteration == model.best_iteration == 0
    xgb.train({}, xgb.DMatrix(values, label), 3, xgb_model=booster).save_model(tmp_path / "theirs.json")
    longer = gb.load(tmp_path / "theirs.json")
    assert (longer.num_boosted_rounds, longer.best_iteration) == (4, None)


@pytest.mark.parametrize("suffix", [".json", ".ubj"])
def test_a_file_of_format_1_opens_whole(suffix):
    model = gb.load(VERSION_1.with_suffix(suffix))
    rows = pd.DataFrame(
        {
            "size": [-1.0, 2.0, None],
            "city": ["Århus", "Bonn", None],
            "shop": [-50, 13, 6],
            "day": pd.to_datetime(["2024-04-10", "2024-06-01", None]),
        }
    )
    expected = [
        [0.3033981, 0.4259714, 0.2706305],
        [0.2385444, 0.3707868, 0.3906687],
        [0.271591, 0.4356639, 0.2927451],
    ]
    np.testing.assert_allclose(model.predict(rows), expected, atol=1e-6)
    assert model.fingerprint == "7e6339c50e7fc969824426cda56b9424"
    assert (model.classes.tolist(), model.best_iteration) == (["low", "mid", "top"], 1)
    assert len(model.history["train"]["mlogloss"]) == 2


def test_a_file_of_format_2_opens_whole(tmp_path):
    path = VERSION_1.with_stem("format_2")
    model, at = gb.load(path), pd.date_range("2024-01-01", periods=3, tz="UTC")
    rows = pd.DataFrame({"x": [-9, 1, 2], "size": [30, 10, 20], "at": at, "start": [0, 0.1, 0.2]})
    np.testing.assert_allclose(model.predict(rows), [1.3491037, 1.1348596, 2.1245916], atol=1e-6)
    assert model.fingerprint == "bc46ef57162e9bb54bb1e10bc05870a1"
    model.save(tmp_path / "again.json")
    stored, again = (
        json.loads(json.loads(one.read_text())["learner"]["attributes"]["gpuboost"])
        for one in (path, tmp_path / "again.json")
    )
    assert all(again[key] == stored[key] for key in stored.keys() - {"format_version"})


def test_a_pickle_holds_the_whole_model_in_plain_values():
    model = trained("grade")
    before = pickle.dumps(model, protocol=2)
    expected = model.predict(NEW_ROWS)
    assert pickle.dumps(model, protocol=2) == before
    named = {name for opcode, name, _ in pickletools.genops(before) if opcode.name == "GLOBAL"}
    assert named == {"gpuboost.model.model Model", "_codecs encode"}
    copy = pickle.loads(before)
    np.testing.assert_array_equal(copy.predict(NEW_ROWS), expected)
    assert (copy.report, copy.history, copy.fingerprint) == (model.report, model.history, model.fingerprint)


def test_a_model_passes_on_the_same_settings_as_its_pickle():
    data = numeric_rows(300, 3)
    params = {"objective": "reg:pseudohubererror", "huber_slope": 0.3, "max_delta_step": 0.1}
    model = gb.train(None, data, n_workers=1, params=params, num_boost_round=2)
    starts = (model, pickle.loads(pickle.dumps(model)))
    longer = [gb.train(None, data, n_workers=1, init_model=start, num_boost_round=2) for start in starts]
    assert longer[0].fingerprint == longer[1].fingerprint


def test_a_pickle_of_format_1_opens_whatever_its_report_has_gained():
    report = {
        "workers": [],
        "rows_per_worker": [9],
        "bytes_moved": 0,
        "device": "cpu",
        "seconds": {},
        "new": 1,
    }
    state = {"ubj": VERSION_1.with_suffix(".ubj").read_bytes(), "report": report}
    stored = b"cgpuboost.model.model\nModel\n)\x81" + pickle.dumps(state, protocol=3)[2:-1] + b"b."
    model = pickle.loads(stored)
    assert (model.fingerprint, model.report.rows_per_worker) == (gb.load(VERSION_1).fingerprint, [9])


def test_a_checkpoint_is_named_as_one():
    with pytest.raises(gb.DataError, match="is a checkpoint, not a model"):
        gb.load(VERSION_1.parents[2] / "training" / "format_1.checkpoint")


def first_tree(learner):
    return learner["gradient_booster"]["model"]["trees"][0]


def with_categories(categories):
    def damage(learner):
        ours = json.loads(learner["attributes"]["gpuboost"])
        learner["attributes"]["gpuboost"] = json.dumps(ours | {"categories": categories})

    return damage


def put(key, index, value):
    return lambda learner: first_tree(learner)[key].__setitem__(index, value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (put("left_children", 0, 999), "out of range"),
        (put("right_children", 1, 0), "before its parent"),
        (put("right_children", 0, 1), "no parent, or two"),
        (put("split_indices", 0, 4), "names no feature"),
        (put("split_conditions", -1, 1e99), "not finite"),
        (put("categories", 0, 10**6), "category is unknown"),
        (put("categories_sizes", 0, 10**6), "categories disagree"),
        (put("default_left", 0, "yes"), "malformed"),
        (with_categories({"town": ["a"]}), "a feature that it lacks"),
        (with_categories({"city": ["a", 1]}), "not of one type"),
        (with_categories({"city": ["a", "a"]}), "a category twice"),
        (lambda learner: first_tree(learner)["sum_hessian"].pop(), "wrong length"),
        (lambda learner: learner["gradient_booster"]["model"]["trees"].pop(), "rounds are incomplete"),
        (lambda learner: learner["feature_names"].pop(), "features disagree"),
        (lambda learner: learner["objective"].update(name="reg:new"), "unknown to this release"),
        (lambda learner: learner["attributes"].update(gpuboost='{"format_version": 4}'), "Upgrade gpuboost"),
    ],
)
def test_a_damaged_file_is_refused(damage, message, tmp_path):
    document = json.loads(VERSION_1.read_bytes())
    damage(document["learner"])
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(gb.DataError, match=message):
        gb.load(tmp_path / "model.json")


def test_a_url_is_written_and_read():
    gb.load(VERSION_1).save("memory://test_storage/model.json")
    assert gb.load("memory://test_storage/model.json").fingerprint == gb.load(VERSION_1).fingerprint


def test_a_truncated_file_is_refused(tmp_path):
    (tmp_path / "model.json").write_bytes(VERSION_1.read_bytes()[:-40])
    with pytest.raises(gb.DataError, match="cut short"):
        gb.load(tmp_path / "model.json")


@pytest.mark.parametrize(
    ("name", "message"), [("model.bin", r"end in \.json"), ("no/model.json", "does not exist")]
)
def test_a_bad_path_is_refused(name, message, tmp_path):
    with pytest.raises(gb.DataError, match=message):
        gb.load(VERSION_1).save(tmp_path / name)
    assert not list(tmp_path.iterdir())
