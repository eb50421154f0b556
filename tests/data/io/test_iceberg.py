"""Iceberg tables in a SQLite catalog, written by PyIceberg."""

import pickle
import shutil
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.compute import field

import gpuboost as gb
from gpuboost.data.io import file_source
from tests.data.io.reading import fit, opened_files, read, sample

sql = pytest.importorskip("pyiceberg.catalog.sql")
manifest = pytest.importorskip("pyiceberg.manifest")
types = pytest.importorskip("pyiceberg.types")

ROWS, LATER = sample(), sample(seed=1)


@pytest.fixture
def table(tmp_path):
    catalog = sql.SqlCatalog("lake", uri=f"sqlite:///{tmp_path}/catalog.db", warehouse=tmp_path.as_uri())
    catalog.create_namespace("sales")
    yield catalog.create_table("sales.rows", ROWS.schema)
    catalog.close()


def commit_file(table, path, rows, **fields):
    """Commit a file that PyIceberg can read but not write, such as a delete file."""
    pq.write_table(rows, path)
    described = {
        "file_format": manifest.FileFormat.PARQUET,
        "content": manifest.DataFileContent.DATA,
        **fields,
    }
    file = manifest.DataFile.from_args(
        file_path=str(path),
        partition=manifest.Record(),
        record_count=len(rows),
        file_size_in_bytes=path.stat().st_size,
        **described,
    )
    with table.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(file)


def test_an_overwritten_table_gives_the_model_of_its_live_rows(table):
    table.append(ROWS)
    first = table.current_snapshot().snapshot_id
    table.overwrite(LATER)
    model = fit(LATER)
    for data in (
        table,
        table.scan(),
        table.metadata_location,
        pickle.loads(pickle.dumps(file_source(table))),
    ):
        assert fit(data).fingerprint == model.fingerprint
    assert np.array_equal(model.predict(table), model.predict(LATER))
    assert fit(table.scan(snapshot_id=first)).fingerprint == fit(ROWS).fingerprint != model.fingerprint


def test_a_folder_is_read_only_if_it_says_which_version_is_current(table, tmp_path):
    table.append(ROWS)
    folder = tmp_path / "sales/rows"
    with pytest.raises(gb.DataError, match=r"Only its catalog knows.*load_table"):
        read(folder)
    shutil.copy(table.metadata_location.removeprefix("file://"), folder / "metadata/v9.metadata.json")
    (folder / "metadata/version-hint.text").write_text("9")
    table.overwrite(LATER)
    assert read(folder)["y"] == ROWS["y"]
    shutil.copy(table.metadata_location.removeprefix("file://"), folder / "metadata/v10.metadata.json")
    assert read(folder)["y"] == LATER["y"]


def test_a_scans_filter_and_fields_hold_and_spare_other_files(table, monkeypatch):
    with table.update_spec() as spec:
        spec.add_identity("city")
    for begin in (0, 20, 40):
        table.append(ROWS[begin : begin + 20])
    assert read(table).to_pydict() == table.scan().to_arrow().to_pydict()
    opened, scan = opened_files(monkeypatch), table.scan("city = 'Rome'", ("x", "y"))
    expected = ROWS.filter((field("city") == "Rome") & (field("id") > 45)).select(["x", "y"])
    assert read(file_source(scan, [("id", ">", 45)])) == expected
    assert len(set(opened)) == 1  # Of nine.
    with pytest.raises(gb.DataError, match="with a limit"):
        read(table.scan(limit=5))


def test_columns_are_found_by_their_ids(table):
    table.append(ROWS)
    first = table.current_snapshot().snapshot_id
    table.update_schema().rename_column("x", "renamed").delete_column("year").commit()
    with table.update_schema() as schema:
        schema.add_column("x", types.DoubleType())
        schema.add_column("year", types.LongType())
    rows = read(file_source(table, [("renamed", ">", 0.0)]))
    assert rows["renamed"] == ROWS.filter(field("x") > 0)["x"]
    assert rows["x"].null_count == rows["year"].null_count == len(rows)
    assert read(table.scan(snapshot_id=first)).to_pydict() == ROWS.to_pydict()


def test_files_without_ids_need_a_name_mapping(table, tmp_path):
    commit_file(table, tmp_path / "a.parquet", ROWS[:30])
    with pytest.raises(gb.DataError, match="has no field ids"):
        read(table)
    pq.write_table(ROWS[30:], tmp_path / "b.parquet")
    table.add_files([str(tmp_path / "b.parquet")])
    table.update_schema().rename_column("x", "renamed").commit()
    assert read(table).sort_by("id")["renamed"] == ROWS["x"]


def test_position_deletes_are_honoured_and_equality_deletes_refused(table, tmp_path):
    table.append(ROWS)
    (task,), kinds = table.scan().plan_files(), manifest.DataFileContent
    deletes = pa.table({"file_path": [task.file.file_path] * 3 + ["other"], "pos": [0, 7, 59, 8]})
    commit_file(table, tmp_path / f"{uuid4()}.parquet", deletes, content=kinds.POSITION_DELETES)
    assert read(table, min_splits=7)["id"].to_pylist() == [at for at in range(60) if at not in (0, 7, 59)]
    commit_file(table, tmp_path / "b.parquet", ROWS[:1], content=kinds.EQUALITY_DELETES, equality_ids=[1])
    with pytest.raises(gb.DataError, match="equality deletes"):
        read(table)


def test_files_of_another_format_are_refused(table, tmp_path):
    commit_file(table, tmp_path / "a.orc", ROWS, file_format=manifest.FileFormat.ORC)
    with pytest.raises(gb.DataError, match="is ORC"):
        read(table)


def test_a_checkpoint_resumes_at_its_snapshot_and_schema(table, tmp_path):
    table.append(ROWS)
    first = table.current_snapshot().snapshot_id
    table.update_schema().rename_column("x", "renamed").commit()
    expected = fit(table, 4)
    fit(table, 2, checkpoint=tmp_path / "checkpoint")
    table.update_schema().rename_column("renamed", "x").commit()
    table.overwrite(LATER)
    resumed = fit(table, 4, checkpoint=tmp_path / "checkpoint")
    assert (resumed.fingerprint, resumed.feature_names) == (expected.fingerprint, expected.feature_names)
    table.maintenance.expire_snapshots().by_id(first).commit()
    with pytest.raises(gb.DataError, match="no longer has the snapshot"):
        fit(table, 5, checkpoint=tmp_path / "checkpoint")
