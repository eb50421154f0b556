"""The commands `train`, `tune`, `predict` and `demo`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import gpuboost as gb
from gpuboost.cli import main
from gpuboost.cli.tables import print_leaderboard
from gpuboost.data.io.files import InputFile
from gpuboost.runtime.cuda.launch import why_no_gpu
from tests.samples import mixed_frame

FRAME = mixed_frame(900)[["size", "gappy", "city", "day", "grade"]]


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("rows.csv", index=False)
    FRAME.to_parquet("rows.parquet")


def run(command, exit_code=0):
    done = CliRunner().invoke(main, command, catch_exceptions=False)
    assert done.exit_code == exit_code, done.output
    return done.output


@pytest.mark.parametrize(("source", "read"), [("csv", pd.read_csv), ("parquet", pd.read_parquet)])
def test_train_then_predict_gives_the_librarys_answers(source, read):
    said = run(
        f"train rows.{source} --label grade --out m.json --rounds 4 -p eta=0.5 -p max_depth=3 --eval rows.csv"
    )
    model = gb.train(None, FRAME, label="grade", params={"eta": 0.5, "max_depth": 3}, num_boost_round=4)
    assert gb.load("m.json").fingerprint == model.fingerprint
    assert "4 rounds on 900 rows" in said
    assert "eval mlogloss: 0." in said

    run(f"predict m.json rows.{source} --out out.{source} --keep grade")
    written = read(f"out.{source}")
    assert list(written.columns) == ["grade", "prediction_low", "prediction_mid", "prediction_top"]
    assert written.pop("grade").tolist() == FRAME["grade"].tolist()
    np.testing.assert_array_equal(written.to_numpy(np.float32), model.predict(FRAME))


def test_train_continues_a_model_and_takes_lists_and_flags():
    train = "train rows.csv --label grade --eval rows.csv -p boost_from_average=true"
    run(f"{train} --out a.json --rounds 2 -p eta=0.5,0.4")
    said = run(f"{train} --out b.json --rounds 1 -p eta=[0.3] --init-model a.json")
    whole = gb.train(None, FRAME, label="grade", params={"eta": [0.5, 0.4, 0.3]}, num_boost_round=3)
    assert gb.load("b.json").fingerprint == whole.fingerprint
    assert "eval mlogloss: 0." in said


def test_train_stops_early_on_rows_that_it_holds_out():
    said = run("train rows.csv --label grade --out m.json --validation-fraction 0.3 --early-stopping 2")
    model = gb.train(None, FRAME, label="grade", validation_fraction=0.3, early_stopping_rounds=2)
    assert gb.load("m.json").fingerprint == model.fingerprint
    assert f"validation mlogloss: {min(model.history['validation']['mlogloss']):.5g}" in said


def test_tune_saves_the_librarys_model_and_prints_its_leaderboard():
    options = "--metric merror --folds 2 --groups day --effort 2 --max-trees 30 -p max_depth=2"
    lines = run(f"tune rows.parquet --label grade --out m.json {options}").splitlines()
    keywords = {"metric": "merror", "folds": 2, "groups": "day", "effort": 2, "max_trees": 30}
    model = gb.tune(None, FRAME, label="grade", params={"max_depth": 2}, **keywords)
    assert gb.load("m.json").fingerprint == model.fingerprint
    assert lines[1].split() == ["Name", "merror", "Weight", "Rounds", "Seconds", "Parameters"]
    for line, (name, row) in zip(lines[2:-2], model.leaderboard.iterrows(), strict=True):
        assert line.split()[: len(name.split()) + 2] == f"{name} {row.merror:.5g} {row.weight:.0%}".split()
    assert "subsample=" in lines[3]
    assert lines[-1] == "Saved m.json."


def test_names_in_a_leaderboard_stay_text(capsys):
    params = {"category_pairs": [["[red]a", "\x1b[2J"]], "booster": "\x1b[2J"}
    row = {"name": "blend", "[b]loss": 0.5, "weight": 1.0, "rounds": 1, "seconds": 1.0, "params": params}
    print_leaderboard([row], "[b]loss")
    said = capsys.readouterr().out
    assert "[b]loss" in said
    assert "[red]a" in said
    assert "\x1b" not in said


@pytest.mark.gpu
def test_predicting_on_a_gpu_writes_the_same_file(tmp_path):
    run("train rows.csv --label grade --out m.json --rounds 4 --gpus 1")
    run("predict m.json rows.csv --out gpu.csv --gpus 1 --output class")
    run("predict m.json rows.csv --out cpu.csv --output class")
    assert (tmp_path / "gpu.csv").read_text() == (tmp_path / "cpu.csv").read_text()


def test_strings_that_look_like_numbers_keep_their_meaning_and_formulas_stay_text(tmp_path):
    (tmp_path / "a.csv").write_text("code,kind\n" + "007,=A1\nx,b\ny,b\nz,b\n7,b\n" * 20)
    (tmp_path / "b.csv").write_text("code,kind\n007,=A1\n7,b\n")
    assert "eval error: 0\n" in run("train a.csv --label kind --out m.json --eval b.csv -p eval_metric=error")
    run("predict m.json b.csv --out out.csv --output class")
    assert pd.read_csv("out.csv")["prediction"].tolist() == ["'=A1", "b"]


def test_every_row_is_predicted_and_kept_columns_are_copied_as_written(tmp_path):
    frame = pd.DataFrame({"country": ["NA", "DE", None] * 30, "price": [0.0, 10, 20] * 30})
    gb.train(None, frame, label="price").save("m.json")
    (tmp_path / "new.csv").write_text("id,country\n-71.50,NA\n,\n007,DE\n-1+1,NULL\n")
    run("predict m.json new.csv --out out.csv --keep id --keep country")
    written = pd.read_csv("out.csv", dtype={"id": str}, keep_default_na=False)
    assert written["id"].tolist() == ["-71.50", "", "007", "'-1+1"]
    assert written["country"].tolist() == ["NA", "", "DE", "NULL"]
    np.testing.assert_allclose(written["prediction"], [0, 20, 10, 20], atol=0.01)


def test_keeping_a_column_costs_no_second_reading(monkeypatch):
    run("train rows.csv --label grade --out m.json --rounds 1")
    opened, open_file = [], InputFile.open
    monkeypatch.setattr(InputFile, "open", lambda *arguments: opened.append(1) or open_file(*arguments))
    run("predict m.json rows.csv --out out.csv")
    without = len(opened)
    run("predict m.json rows.csv --out out.csv --keep grade --keep size")
    assert len(opened) == 2 * without > 0


def test_a_model_without_names_takes_the_columns_that_are_not_kept(tmp_path):
    model = gb.train(None, ([[0.0], [1.0]] * 9, [0, 5] * 9))
    model.save("m.json")
    (tmp_path / "new.csv").write_text("id,x\n07,1\n08,0\n")
    run("predict m.json new.csv --out out.parquet --keep id")
    expected = {"id": ["07", "08"], "prediction": model.predict([[1], [0]]).tolist()}
    assert pd.read_parquet("out.parquet").to_dict("list") == expected


def test_a_file_without_rows_gives_one_without_predictions(tmp_path):
    run("train rows.csv --label grade --out m.json --rounds 1")
    FRAME[:0].to_csv("new.csv", index=False)
    run("predict m.json new.csv --out out.csv --output class --keep city")
    assert (tmp_path / "out.csv").read_text() == '"city","prediction"\n'


@pytest.mark.parametrize(
    ("command", "exit_code", "message"),
    [
        ("train absent.csv --label grade --out m.json", 1, "absent.csv"),
        ("train rows.csv --label grad --out m.json", 1, "Did you mean 'grade'"),
        ("train rows.csv --label grade --out m.txt", 1, "must end in .json"),
        ("train rows.csv --label grade --out m.json -p depth=3", 1, "For depth, use max_depth"),
        ("train rows.csv --label grade --out m.json -p eta", 2, "not NAME=VALUE"),
        ("train rows.csv --label grade --out m.json --gpus 2", 2, "needs --scheduler"),
        ("train rows.csv --label grade --out m.json --early-stopping 2", 2, "or --validation-fraction"),
        ("train rows.csv --label grade --out m.json --validation-fraction 1", 2, "not in the range"),
        ("tune rows.csv --label grade", 2, "Missing option '--out'"),
        ("tune rows.csv --label grade --out m.json --time-budget soon", 1, "time_budget must be"),
        ("tune rows.csv --label grade --out m.json --groups citty", 1, "Did you mean 'city'"),
        ("tune rows.csv --label grade --out m.json --team a", 2, "--team needs --scheduler"),
        ("tune rows.csv --label grade --out m.json --after a", 2, "--after needs --detach"),
        ("predict absent.json rows.csv --out out.csv", 1, "absent.json"),
        ("predict rows.csv rows.csv --out out.csv", 1, "is not JSON"),
        ("predict m.json rows.csv --out ./rows.csv", 2, "also an input"),
        ("predict m.json *.csv --out rows.csv", 2, "also an input"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(command, exit_code, message, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in run(command, exit_code)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_demo_says_where_it_trains_beats_guessing_and_saves_its_model():
    command = [sys.executable, "-m", "gpuboost", "demo", "--rounds", "20"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ("2 CPU workers" if why_no_gpu() else "dask-cuda worker") in done.stdout
    assert "20/20" in done.stderr
    assert "Traceback" not in done.stderr
    assert (
        gb.load("flights-model.json").history["test"]["error"][-1] < 0.235
    )  # A quarter of flights are late.


@pytest.mark.parametrize("path", ["new.svm", "new.txt?format=libsvm"])
def test_libsvm_rows_are_predicted_whatever_their_width(path):
    values = np.random.default_rng(0).integers(1, 9, (200, 3)).astype(np.float32)
    model = gb.train(None, (values, values.sum(axis=1)), num_boost_round=5)
    model.save("m.json")
    Path(path.partition("?")[0]).write_text("0 0:7 2:1\n0\n0 1:8 5:3\n")
    run(f"predict m.json {path} --out p.parquet")
    expected = model.predict(np.array([[7, np.nan, 1], [np.nan] * 3, [np.nan, 8, np.nan]]))
    assert pd.read_parquet("p.parquet")["prediction"].tolist() == expected.tolist()
    assert "no named columns" in run(f"predict m.json {path} --out q.parquet --keep id", exit_code=1)
