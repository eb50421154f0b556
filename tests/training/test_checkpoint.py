import hashlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import dask.config
import fsspec
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from fsspec.implementations.memory import MemoryFileSystem

import gpuboost as gb
from gpuboost.cli import main
from gpuboost.data.binning import external_memory
from gpuboost.data.ingest import encode
from gpuboost.engine import tree_batches
from gpuboost.engine.boosting import margins
from gpuboost.engine.boosting.trainer import BoostingTrainer
from gpuboost.engine.forest.trainer import ForestTrainer
from gpuboost.training.checkpoint.format import from_bytes, to_bytes
from tests.cluster.latch import Latch
from tests.clusters import eventually
from tests.samples import FEATURES, LABELS, mixed_frame, numeric_rows, with_label
from tests.training.interruptions import at_round, everything_in, raising

FRAME, HELD_OUT = mixed_frame(1500), mixed_frame(300, seed=1)
PRICES, TEST = with_label(FRAME, "price"), with_label(HELD_OUT, "price")
SAMPLE = Path(__file__).with_name("format_1.checkpoint")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "job.checkpoint"


def train(checkpoint, rounds=6, data=PRICES, device="cpu", params=None, **options):
    options = {"label": "price", "evals": {"test": TEST}, **options}
    params = {"device": device, "max_depth": 4, **(params or {})}
    return gb.train(None, data, params=params, num_boost_round=rounds, checkpoint=checkpoint, **options)


def rounds_in(path):
    return len(from_bytes(path.read_bytes()).batch.rounds) if path.exists() else 0


def assert_refused(path, message, **options):
    before = path.read_bytes()
    with pytest.raises(gb.DataError, match=message) as caught:
        train(path, **options)
    assert caught.value.model is None
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


@pytest.mark.parametrize("label", LABELS)
def test_more_rounds_go_on_to_the_undisturbed_model_on_either_device(path, device_name, label, monkeypatch):
    data, test = (gb.Dataset(f, label=label, weight="weight", features=FEATURES) for f in (FRAME, HELD_OUT))
    options = {
        "data": data,
        "label": None,
        "evals": {"train": data, "test": test},
        "params": {"max_bin": 600},
    }
    expected = train(None, 45, **options)
    monkeypatch.setattr(encode, "_HOST_BLOCK_CELLS", 3000)
    monkeypatch.setattr(external_memory, "PAGE_ROWS", 700)
    monkeypatch.setattr(margins, "_MAX_TRAVERSALS", 1000)
    monkeypatch.setattr(tree_batches, "_SECONDS_BETWEEN_BATCHES", 0)
    train(path, 2, device=device_name, **options)
    train(path, 4, **options)
    monkeypatch.setattr(BoostingTrainer, "_checked", at_round(3, raising(AssertionError("grown again"))))
    model = train(path, 45, device=device_name, **options)
    assert (model.fingerprint, model.history) == (expected.fingerprint, expected.history)
    assert rounds_in(path) == 45


def test_extreme_values_take_the_same_way_when_margins_are_rebuilt(path, device_name):
    rng = np.random.default_rng(0)
    extremes = np.float32(
        [-np.inf, -3.4028235e38, -1, -1e-40, -0.0, 0, 1e-40, 1, 3.4028235e38, np.inf, np.nan]
    )
    picks = rng.integers(0, len(extremes), (900, 3))
    data = (extremes[picks], rng.normal(size=len(extremes))[picks].sum(axis=1))
    options = {"data": data, "label": None, "evals": {"own": data}, "device": device_name}
    train(path, 5, **options)
    assert everything_in(train(path, 8, **options)) == everything_in(train(None, 8, **options))


def test_odd_columns_mean_the_same_once_stored(path):
    odd = {"none": None, "nan": np.nan, "one": 1, "a[<é": FRAME["sold"], "wait": FRAME["day"].diff()}
    options = {"data": PRICES.assign(**odd).rename(columns={"size": 3}), "evals": None}
    train(path, 2, **options)
    assert everything_in(train(path, **options)) == everything_in(train(None, **options))


@pytest.mark.gpu
def test_rows_on_the_gpu_resume_what_rows_on_the_host_began(path):
    import cupy

    values, label = numeric_rows(5000, 9)
    options = {"label": None, "evals": None}
    train(path, 3, (values, label), **options)
    model = train(path, 7, (cupy.asarray(values), cupy.asarray(label)), "cuda", **options)
    assert model.fingerprint == train(None, 7, (values, label), **options).fingerprint


def test_early_stopping_ends_alike_wherever_the_job_was_interrupted(tmp_path, device_name, monkeypatch):
    options = {"rounds": 99, "early_stopping_rounds": 3, "params": {"eta": 0.9}, "device": device_name}
    expected = train(None, **options)
    best = expected.best_iteration
    assert 1 < best < 90
    for number in (1, best, best + 1, best + 3):
        path = tmp_path / f"{number}.checkpoint"
        with monkeypatch.context() as patch:
            patch.setattr(BoostingTrainer, "_checked", at_round(number, raising(gb.TrainingError("lost"))))
            with pytest.raises(gb.TrainingError, match="lost") as caught:
                train(path, **options)
        so_far = pickle.loads(pickle.dumps(caught.value)).model
        assert everything_in(so_far) == everything_in(train(None, **options | {"rounds": number}))
        assert rounds_in(path) == number
        assert everything_in(train(path, **options)) == everything_in(expected)
    monkeypatch.setattr(BoostingTrainer, "grow", None)
    assert everything_in(train(path, **options | {"rounds": 200})) == everything_in(expected)


@pytest.mark.parametrize("rounds", [0, 4, 6])
def test_a_finished_job_grows_nothing_and_loses_no_round(path, rounds, monkeypatch):
    expected = train(None, rounds)
    train(path)
    before = path.read_bytes()
    if rounds:
        monkeypatch.setattr(BoostingTrainer, "grow", None)
    model = train(path, rounds, params={"nthread": 1, "memory_limit": "1GB"})
    assert everything_in(model) == everything_in(expected)
    assert (model.report.rows_per_worker, model.report.restarts) == ([len(PRICES)], 0)
    assert path.read_bytes() == before


def test_an_error_before_the_first_round_has_no_model_and_leaves_no_file(path, monkeypatch):
    monkeypatch.setattr(BoostingTrainer, "_checked", at_round(0, raising(gb.TrainingError("lost"))))
    with pytest.raises(gb.TrainingError, match="lost") as caught:
        train(path)
    assert (caught.value.model, os.listdir(path.parent)) == (None, [])


def held_at_round_four(folder, interval):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    tree_batches._SECONDS_BETWEEN_BATCHES = 0
    BoostingTrainer._checked = at_round(4, Latch(Path(folder)).hold)
    with dask.config.set({"gpuboost.checkpoint-interval": interval}):
        train(Path(folder, "job.checkpoint"))


@pytest.mark.parametrize(("ending", "interval"), [(signal.SIGKILL, "10ms"), (signal.SIGINT, "1h")])
def test_a_killed_or_interrupted_process_loses_no_saved_round(path, ending, interval):
    expected = train(None)  # Also compiles the kernels for the other process.
    code = f"import sys, {__name__} as tests; tests.held_at_round_four(*sys.argv[1:])"
    command = [sys.executable, "-c", code, path.parent, interval]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stderr=subprocess.DEVNULL) as process:
        try:
            Latch(path.parent).await_arrivals(1)
            eventually(lambda: rounds_in(path) == (4 if ending == signal.SIGKILL else 0))
            process.send_signal(ending)
            assert process.wait(60) == -ending
        finally:
            process.kill()
    assert rounds_in(path) == 4
    assert everything_in(train(path)) == everything_in(expected)


def changed(frame, column):
    return frame.assign(**{column: frame[column].mask(frame.index == 77, 0.125)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"learning_rate": 0.1}}, "other parameters: eta was 0.3 and is 0.1"),
        ({"early_stopping_rounds": 2}, "early_stopping_rounds was None and is 2"),
        ({"evals": None}, r"evals was \['test'\] and is \[\]"),
        ({"data": changed(PRICES, "size")}, "other data: the features of the training data differ"),
        (
            {"data": changed(PRICES, "price"), "rounds": 3},
            "the labels .or query groups or base margins. of the training data differ",
        ),
        (
            {"data": PRICES[::-1]},
            "the features and labels .or query groups or base margins. of the training data differ",
        ),
        ({"data": PRICES[:-1]}, "had 1,500 rows and has 1,499"),
        ({"data": gb.Dataset(FRAME, weight="weight", features=FEATURES)}, "the weights of the training data"),
        ({"data": PRICES.replace("zz", "zzz")}, "categories or the dates of 'city' differ"),
        ({"data": PRICES.drop(columns="size")}, "'size' have come or gone"),
        ({"data": PRICES.iloc[:, ::-1]}, "another order"),
        ({"evals": {"test": changed(TEST, "gappy")}}, "the features of the evaluation set 'test' differ"),
        ({"evals": {"test": PRICES}}, "'test' was not the training data"),
    ],
)
def test_other_data_or_parameters_are_refused_with_the_difference(path, options, message):
    train(path, 3)
    assert_refused(path, message, **options)


def test_other_classes_with_the_same_numbers_are_refused(path):
    grades = with_label(FRAME, "grade")
    train(path, 1, grades, label="grade", evals=None)
    assert_refused(path, "the classes were", data=grades.replace("top", "up"), label="grade", evals=None)


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", b"gpuboost", pickle.dumps(print)])
def test_a_file_that_is_no_checkpoint_is_left_alone(path, content):
    path.write_bytes(content)
    assert_refused(path, "not a gpuboost checkpoint")


def test_a_file_that_appears_during_the_job_is_left_alone(path, monkeypatch):
    monkeypatch.setattr(BoostingTrainer, "_checked", at_round(2, lambda: path.write_text("notes")))
    with pytest.warns(UserWarning, match="not saved. Something else has written"):
        assert train(path).num_boosted_rounds == 6
    assert path.read_text() == "notes"


def test_a_truncated_damaged_or_newer_checkpoint_is_refused(path):
    train(path, 2)
    whole = path.read_bytes()
    for place in range(20, len(whole), len(whole) // 15):
        flipped = whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :]
        for content in (whole[:place], flipped):
            path.write_bytes(content)
            assert_refused(path, "cut short or damaged")
    path.write_bytes(whole.replace(b"checkpoint 3", b"checkpoint 4", 1))
    assert_refused(path, "format version 4.*newer gpuboost")


@pytest.mark.parametrize(
    ("array", "place", "value", "message"),
    [
        ("left", 0, 10**6, "child is out of range"),
        ("right", 1, 0, "before its parent"),
        ("feature", 0, 9, "names no feature"),
        ("value", -1, np.nan, "not finite"),
        ("starts", 1, 2**40, "sizes disagree"),
        ("category_starts", 1, -5, "sizes disagree"),
        ("categories", 0, 10**6, "category is unknown"),
    ],
)
def test_unsound_trees_are_refused_despite_a_right_checksum(path, array, place, value, message):
    train(path, 2)
    saved = from_bytes(path.read_bytes())
    getattr(saved.batch.trees, array)[place] = value
    path.write_bytes(to_bytes(saved))
    assert_refused(path, message)


@pytest.mark.parametrize("key", ["settings", "digests", "model", "history", "sizes"])
@pytest.mark.parametrize("value", [None, {}, {"test": {"rmse": [1.0]}}])
def test_a_malformed_header_is_refused_despite_a_right_checksum(key, value):
    _, header, arrays = SAMPLE.read_bytes().split(b"\n", 2)
    body = json.dumps(json.loads(header) | {key: value}).encode() + b"\n" + arrays
    with pytest.raises(gb.DataError, match=r"malformed|disagree"):
        from_bytes(b"gpuboost checkpoint 1 %b\n%b" % (hashlib.sha256(body).hexdigest().encode(), body))


def test_a_parameter_that_only_one_release_knows_is_compared_with_its_default(path):
    train(path, 2)
    saved = from_bytes(path.read_bytes())
    path.write_bytes(to_bytes(replace(saved, settings=saved.settings | {"later": 1})))
    assert_refused(path, "later was 1")
    del saved.settings["gamma"]
    path.write_bytes(to_bytes(saved))
    assert_refused(path, "gamma was 0.0 and is 1.0", params={"gamma": 1})
    assert train(path).num_boosted_rounds == 6


def test_a_longer_schedule_resumes_if_it_begins_alike(path):
    train(path, 3, params={"eta": [0.5, 0.4, 0.3]})
    assert_refused(path, "eta was 0.4 and is 0.5 in round 1", params={"eta": 0.5})
    longer = {"params": {"eta": lambda number: [0.5, 0.4, 0.3][number % 3]}}
    assert everything_in(train(path, **longer)) == everything_in(train(None, **longer))


def test_spelling_out_a_default_is_no_difference(path):
    train(path, 2, early_stopping_rounds=9)
    spelled = {"objective": "reg:squarederror", "eval_metric": "rmse"}
    train(path, 3, params=spelled, early_stopping_rounds=9, maximize=False)
    assert_refused(path, "maximize was False and is True", early_stopping_rounds=9, maximize=True)
    train(path, 4, early_stopping_rounds=9)
    assert rounds_in(path) == 4


def squared_error(y_true, y_pred):
    return y_pred - y_true, np.ones_like(y_true)


def mean_miss(y_true, y_pred):
    return np.abs(y_true - y_pred).mean()


@pytest.mark.parametrize(
    ("params", "other", "message"),
    [
        ({"objective": squared_error}, {}, r"objective was 'tests\..*\.squared_error' and is None"),
        (
            {"eval_metric": mean_miss},
            {"eval_metric": lambda y_true, y_pred: 0},
            "mean_miss.* and is .*lambda",
        ),
        ({"objective": "reg:pseudohubererror", "huber_slope": 0.1}, {}, "huber_slope was 0.1 and is 1.0"),
        ({"max_delta_step": 0.1, "disable_default_eval_metric": True}, {}, "max_delta_step was 0.1"),
    ],
)
def test_functions_and_an_objectives_settings_resume_and_are_compared(path, params, other, message):
    train(path, 2, params=params)
    assert_refused(path, message, params=other)
    resumed, expected = (train(where, params=params) for where in (path, None))
    assert everything_in(resumed) == everything_in(expected)
    assert resumed._model_data.ensemble.settings == expected._model_data.ensemble.settings


def test_a_checkpoint_resumes_only_with_its_own_init_model(path):
    first = train(None, 2)
    train(path, 2, init_model=first)
    assert_refused(path, f"init_model was '{first.fingerprint}' and is None")
    assert_refused(path, "init_model was", init_model=train(None, 1))
    assert everything_in(train(path, 4, init_model=first)) == everything_in(train(None, 6))


def test_callbacks_hear_a_checkpoints_rounds_too_and_may_stop_among_them(path):
    heard = []
    train(path, 3)
    train(path, 5, callbacks=[lambda number, _: heard.append(number)])
    assert heard == [0, 1, 2, 3, 4]
    assert everything_in(train(path, callbacks=[lambda number, _: number == 1])) == everything_in(
        train(None, 2)
    )
    with pytest.raises(ZeroDivisionError):
        train(path, callbacks=[lambda number, _: 1 / number])
    assert rounds_in(path) == 5


def train_sample(checkpoint, rounds):
    row = np.arange(60)
    frame = pd.DataFrame(
        {"x": row * 7 % 11 / 4, "kind": np.array(["a", "b", "é"])[row % 3], "w": 1 + row % 2}
    )
    data = gb.Dataset(frame.assign(y=frame["x"] + row % 3 > 2), label="y", weight="w")
    return train(checkpoint, rounds, data, params={"max_depth": 2}, label=None, evals={"test": data})


@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE.with_stem("format_2")], ids=["1", "2"])
def test_a_checkpoint_of_each_format_still_resumes(path, sample):
    shutil.copy(sample, path)
    assert rounds_in(path) == 2
    stored = from_bytes(sample.read_bytes()).batch
    resumed, afresh = train_sample(path, 4)._model_data, train_sample(None, 4)._model_data
    # Bits are promised only within a release. So the stored rounds must stay, and the rest be as good as new.
    assert resumed.ensemble.trees.value[: len(stored.trees.value)].tolist() == stored.trees.value.tolist()
    for name, grown in vars(resumed.ensemble.trees).items():
        np.testing.assert_allclose(grown, getattr(afresh.ensemble.trees, name), rtol=1e-4, atol=1e-6)
    for metric, values in resumed.history["test"].items():
        assert values[:2] == stored.history["test"][metric]
        assert values == pytest.approx(afresh.history["test"][metric], rel=1e-5)


def train_sample_of_ids(checkpoint, rounds, **params):
    row = np.arange(200)
    frame = pd.DataFrame({"x": row * 7 % 11 / 4, "id": [f"n{number}" for number in row * row % 41]})
    data = gb.Dataset(frame.assign(y=frame["x"] + row * row % 41 % 3), label="y")
    return train(checkpoint, rounds, data, params={"max_depth": 2, **params}, label=None, evals=None)


@pytest.mark.parametrize(("name", "has_statistics"), [("format_1_ids", False), ("format_3_ids", True)])
def test_a_checkpoint_resumes_with_the_categorical_splits_that_it_began_with(path, name, has_statistics):
    shutil.copy(SAMPLE.with_stem(name), path)
    with pytest.raises(gb.DataError, match="category_statistics was"):
        train_sample_of_ids(path, 4, category_statistics=not has_statistics)
    assert rounds_in(path) == 2
    for rounds in (3, 4):  # The second time, the file is in the present format.
        resumed = train_sample_of_ids(path, rounds)._model_data.ensemble
    afresh = train_sample_of_ids(None, 4, category_statistics=has_statistics)._model_data.ensemble
    assert bool(resumed.derived.tables) == has_statistics
    for field, grown in vars(resumed.trees).items():
        np.testing.assert_allclose(grown, getattr(afresh.trees, field), rtol=1e-4, atol=1e-6)


def train_sample_forest(checkpoint, trees, **params):
    row = np.arange(60)
    frame = pd.DataFrame(
        {"x": row * 7 % 11 / 4, "kind": np.array(["a", "b", "é"])[row % 3], "y": row % 5 / 2}
    )
    params |= {"n_estimators": trees, "max_depth": 2, "device": "cpu"}
    return gb.train_forest(None, frame, label="y", params=params, checkpoint=checkpoint)


def test_a_forests_checkpoint_of_format_1_still_resumes(path):
    shutil.copy(SAMPLE.with_stem("format_1_forest"), path)
    assert rounds_in(path) == 2
    with pytest.raises(gb.DataError, match="seed was 0 and is 1"):
        train_sample_forest(path, 4, random_state=1)
    assert train_sample_forest(path, 4).fingerprint == train_sample_forest(None, 4).fingerprint
    assert rounds_in(path) == 4


def test_a_forest_that_is_interrupted_in_its_out_of_bag_pass_has_saved_all_trees(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ForestTrainer, "finish", lambda trainer: raising(KeyboardInterrupt())())
        with pytest.raises(KeyboardInterrupt):
            train_sample_forest(path, 30, oob_score=True)
    assert rounds_in(path) == 30
    resumed, afresh = (train_sample_forest(one, 30, oob_score=True) for one in (path, None))
    assert everything_in(resumed) == everything_in(afresh)


def test_a_url_works_and_a_failed_upload_keeps_the_old_checkpoint_and_the_model(monkeypatch):
    folder, store = f"memory://{uuid4().hex}[1]", fsspec.filesystem("memory")
    url = f"{folder}/job"
    train(url, 2)
    before, upload = store.cat_file(url), MemoryFileSystem.pipe_file

    def break_off(fs, name, data):
        upload(fs, name, data[:100])
        if len(data) > 100:
            raise ConnectionResetError

    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "pipe_file", break_off)
        with pytest.warns(UserWarning, match="not saved.*ConnectionResetError"):
            assert train(url).num_boosted_rounds == 6
    assert list(map(store.cat_file, store.find(folder))) == [before]
    assert everything_in(train(url)) == everything_in(train(None))
    assert len(from_bytes(store.cat_file(url)).batch.rounds) == 6


def test_a_store_that_ignores_a_rename_does_not_lose_rounds_in_silence(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "mv", lambda fs, temporary, target: None)
    with pytest.warns(UserWarning, match="not saved.*does not rename"):
        train(f"memory://{uuid4().hex}/job", 1)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("absent/job", "does not exist"),
        (".", "not a gpuboost checkpoint"),
        ("x" * 300, "Cannot read"),
        ("nowhere://job", "nowhere"),
        ("zip://job::absent.zip", "Cannot reach"),
        (True, "a path or a URL"),
        ("", "a path or a URL"),
    ],
)
def test_an_unusable_place_is_refused(tmp_path, monkeypatch, place, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gb.DataError, match=message):
        train(place)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("interval", ["soon", 0, "-1s", None, ""])
def test_a_wrong_interval_is_refused(path, interval):
    setting = dask.config.set({"gpuboost.checkpoint-interval": interval})
    with setting, pytest.raises(gb.DataError, match="checkpoint-interval must be"):
        train(path)


def test_the_command_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PRICES.to_parquet("rows.parquet")

    def run(options):
        return CliRunner().invoke(main, f"train rows.parquet --label price --out m.json {options}")

    assert run("--rounds 2 --checkpoint job").exit_code == 0
    assert "eta was 0.3" in run("--checkpoint job -p eta=1").output
    assert "name one file" in run("--checkpoint ./m.json").output
    assert "4 rounds" in run("--rounds 4 --checkpoint job").output
    assert rounds_in(tmp_path / "job") == 4
