"""Delta tables, written by deltalake. What only Spark writes is added to the log as the protocol says."""

import base64
import datetime as dt
import json
import struct
import sys

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
import pytest
from click.testing import CliRunner
from pyarrow.compute import field

import gpuboost as gb
from gpuboost.cli import main
from gpuboost.data.io import file_source
from gpuboost.training.cache_key import cache_key
from tests.data.io.reading import fit, opened_files, read, sample

deltalake = pytest.importorskip("deltalake")

ROWS, LATER = sample(), sample(seed=1)
Z85 = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
B85 = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a table"


def write(path, rows, mode="overwrite", **options):
    deltalake.write_deltalake(path, rows, mode=mode, **options)


def logged(path, kind):
    lines = (path / "_delta_log" / f"{0:020}.json").read_text().splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


def commit(path, *actions):
    version = deltalake.DeltaTable(path).version() + 1
    (path / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_an_overwritten_table_gives_the_model_of_its_live_rows(path, tmp_path):
    write(path, ROWS)
    write(path, LATER[:30])
    write(path, LATER[30:], "append")
    model = fit(LATER)
    for data in (path, path.as_uri().replace("%20", " "), deltalake.DeltaTable(path)):
        assert fit(data).fingerprint == model.fingerprint
    assert np.array_equal(model.predict(path), model.predict(LATER))
    assert (
        fit(deltalake.DeltaTable(path, version=0)).fingerprint == fit(ROWS).fingerprint != model.fingerprint
    )
    assert read(deltalake.DeltaTable(path).to_pyarrow_dataset()).sort_by("id") == LATER
    out = str(tmp_path / "model.json")
    words = ["train", str(path), "--label", "y", "--out", out, "-p", "max_depth=3", "--rounds", "3"]
    assert CliRunner().invoke(main, words, catch_exceptions=False).exit_code == 0
    assert gb.load(out).fingerprint == model.fingerprint


@pytest.mark.parametrize("mapping", ["none", "name", "id"])
def test_partition_values_come_from_the_log_and_spare_other_files(path, mapping, monkeypatch):
    cities = [{"Oslo": None, "Rome": "a/b 5%"}.get(city, city) for city in ROWS["city"].to_pylist()]
    rows = ROWS.set_column(2, "city", pa.array(cities))
    write(path, rows, partition_by=["city", "year"], configuration={"delta.columnMapping.mode": mapping})
    assert read(path).sort_by("id") == rows
    opened, chosen = opened_files(monkeypatch), (field("city") == "007") & (field("id") > 45)
    assert read(file_source(path, chosen)) == rows.filter(chosen)
    assert len(set(opened)) == 1  # Of nine. The bounds of `id` rule out the other years.


def test_a_renamed_column_keeps_its_values_and_one_that_takes_its_name_has_none(path):
    write(path, ROWS, configuration={"delta.columnMapping.mode": "name"})
    metadata = logged(path, "metaData")
    schema = json.loads(metadata["schemaString"])
    new = {"delta.columnMapping.id": 6, "delta.columnMapping.physicalName": "col-new"}
    schema["fields"].append(schema["fields"][1] | {"metadata": new})
    schema["fields"][1]["name"] = "renamed"
    metadata["configuration"]["delta.columnMapping.maxColumnId"] = "6"
    commit(path, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    rows = read(file_source(path, (field("renamed") > 0) & field("x").is_null()))
    assert rows["renamed"] == ROWS.filter(field("x") > 0)["x"]
    assert rows["x"].null_count == len(rows)


def test_an_added_column_is_missing_in_older_files(path):
    write(path, ROWS[:30].drop_columns("year"))
    write(path, ROWS[30:], "append", schema_mode="merge")
    assert read(path)["year"].to_pylist() == [None] * 30 + ROWS["year"].to_pylist()[30:]


def test_rows_in_a_deletion_vector_are_left_out(path):
    pyroaring, deleted = pytest.importorskip("pyroaring"), [0, 7, 8, 41]
    write(path, ROWS, configuration={"delta.enableDeletionVectors": "true"})
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + pyroaring.BitMap(deleted).serialize()
    inline = base64.b85encode(bitmap, pad=True).translate(bytes.maketrans(B85, Z85)).decode()
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": len(bitmap), "cardinality": 4}
    add = logged(path, "add")
    remove = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    commit(path, {"remove": remove}, {"add": add | {"deletionVector": vector}})
    live = ROWS.filter(~field("id").isin(deleted))
    assert read(path, min_splits=7) == live
    assert read(file_source(path, [("id", ">", 7)])) == live.filter(field("id") > 7)


def test_a_time_beyond_the_logs_milliseconds_is_found(path):
    time = dt.datetime(2024, 1, 1, 0, 0, 0, 900)
    write(path, pa.table({"time": [time]}))
    assert len(read(file_source(path, [("time", ">=", time)]))) == 1


def test_an_unknown_feature_or_a_missing_library_is_named(path, monkeypatch):
    write(path, ROWS)
    features = {"readerFeatures": ["futureFeature"], "writerFeatures": ["futureFeature"]}
    commit(path, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(gb.DataError, match="futureFeature"):
        fit(path)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ImportError, match=r"\.\[delta\]"):
        fit(path)


def test_a_table_without_rows_cannot_be_trained_on(path):
    write(path, ROWS)
    deltalake.DeltaTable(path).delete()
    with pytest.raises(gb.DataError, match="no rows"):
        fit(path)


def test_a_pyarrow_dataset_of_the_tables_folder_is_refused(path):
    write(path, ROWS)
    deltalake.DeltaTable(path).delete()
    below = pyarrow.fs.SubTreeFileSystem(str(path), pyarrow.fs.LocalFileSystem())
    for dataset in (ds.dataset(path), ds.dataset("", filesystem=below)):
        with pytest.raises(gb.DataError, match="is a Delta table"):
            fit(dataset)


def test_a_checkpoint_resumes_at_its_version_unless_another_is_named(path, tmp_path, caplog):
    write(path, ROWS)
    key, checkpoint = cache_key([gb.Dataset(path)]), tmp_path / "checkpoint"
    fit(path, 2, checkpoint=checkpoint, evals={"test": gb.Dataset(path, filters=[("id", "<", 9)])})
    forest = {"label": "y", "checkpoint": tmp_path / "forest"}
    trees = gb.train_forest(None, path, params={"n_estimators": 1}, **forest).fingerprint
    write(path, LATER)
    write(path, LATER.drop_columns("y"), schema_mode="overwrite")
    assert cache_key([gb.Dataset(path)]) != key
    for rounds in (3, 4):
        evals = {"test": gb.Dataset(path, filters=[("id", "<", 9)])}
        resumed, expected = (
            fit(path, rounds, checkpoint=checkpoint, evals=evals),
            fit(ROWS, rounds, evals={"test": ROWS[:9]}),
        )
        assert (resumed.fingerprint, resumed.history) == (expected.fingerprint, expected.history)
    assert "resumes with its version 0" in caplog.text
    assert gb.train_forest(None, path, params={"n_estimators": 1}, **forest).fingerprint == trees
    with pytest.raises(gb.DataError, match="made from other data"):
        fit(deltalake.DeltaTable(path, version=1), 5, checkpoint=checkpoint, evals=evals)
    write(path, LATER, schema_mode="overwrite")
    with pytest.raises(gb.DataError, match="made from other data"):  # An object names even the latest.
        fit(deltalake.DeltaTable(path), 5, checkpoint=checkpoint, evals=evals)
