"""Folders that hold dead files beside the live ones are refused, however the path leads into them."""

import json

import dask.dataframe as dd
import pandas as pd
import pyarrow.dataset
import pyarrow.fs
import pytest

import gpuboost as gb
from tests.data.io.reading import read

ROWS = pd.DataFrame({"x": [0.0, 1, 2, 3], "y": 1.0, "year": [2023, 2023, 2024, 2024]})
UUID = "0198c3e2-7b1a-7c55-9d0e-3f6a1b2c4d5e"
# Each format's name, a data file and a file of its log.
LAYOUTS = [
    ("Delta", "year=2024/a.parquet", "_delta_log/00000000000000000000.json"),
    ("Hudi", "2024/01/a.parquet", ".hoodie/hoodie.properties"),
    ("Spark stream", "year=2024/a.parquet", "_spark_metadata/0"),
    ("Iceberg", "data/year=2024/a.parquet", f"metadata/00001-{UUID}.metadata.json"),
    ("Iceberg", "data/a.parquet", "metadata/v2.gz.metadata.json"),
    ("Paimon", "bucket-0/a.parquet", "snapshot/snapshot-1"),
    ("Lance", "data/a.lance", "_versions/1.manifest"),
    ("Hive", "delta_0000002_0000002_0000/000000_0", "_orc_acid_version"),
    ("DuckLake", f"main/t/ducklake-{UUID}.parquet", "_none"),
]


def write(path, text=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if text is None:
        ROWS[["x", "y"]].to_parquet(path)
    else:
        path.write_text(text)


@pytest.mark.parametrize(("name", "data", "log"), LAYOUTS)
def test_a_table_is_refused_from_above_from_within_and_by_a_glob(tmp_path, name, data, log):
    table = tmp_path / "lake" / "table"
    write(table / data)
    write(table / log, "{}")
    inner = (table / data).parent
    whole = [] if name == "Delta" else [table]  # It is read by its log.
    for source in (*whole, table.parent, inner, inner / "*", tmp_path / "*" / "*" / "**" / "*"):
        with pytest.raises(gb.DataError, match=f"lake/table.* is .*{name}.* live rows"):
            read(source)
    assert len(read(table / data)) == 4  # One file is just what the user asked for.


def test_a_link_into_a_table_is_refused(tmp_path):
    write(tmp_path / "table/data/a.parquet")
    write(tmp_path / "table/metadata/v1.metadata.json", "{}")
    (tmp_path / "link").symlink_to(tmp_path / "table/data")
    with pytest.raises(gb.DataError, match="Iceberg"):
        read(tmp_path / "link")


def test_folders_that_only_share_a_name_with_a_log_are_harmless(tmp_path):
    write(tmp_path / "data/a.parquet")
    for name in ("metadata/survey.metadata.json", "snapshot/notes", "_versions/1", "other/_delta_log/0.json"):
        write(tmp_path / name, "{}")
    assert len(read(tmp_path / "data")) == len(read(tmp_path / "*" / "*.parquet")) == 4


def test_databricks_output_is_refused_only_if_it_holds_dead_files(tmp_path):
    first, second = (f"part-00000-tid-{write}-{UUID}-c000.parquet" for write in (11, 12))
    write(tmp_path / first)
    write(tmp_path / "_started_11", "")
    write(tmp_path / "_committed_11", json.dumps({"added": [first], "removed": []}))
    assert len(read(tmp_path)) == 4
    write(tmp_path / second)
    write(tmp_path / "_started_12", "")
    with pytest.raises(gb.DataError, match="Databricks"):
        read(tmp_path)
    write(tmp_path / "_committed_12", json.dumps({"added": [second], "removed": [first]}))
    with pytest.raises(gb.DataError, match="Databricks"):
        read(tmp_path)
    (tmp_path / first).unlink()
    assert len(read(tmp_path)) == 4


def test_an_overwritten_delta_table_trains_only_by_its_live_rows(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(tmp_path, ROWS, partition_by=["year"])
    deltalake.write_deltalake(tmp_path, ROWS.assign(y=5.0), mode="overwrite", partition_by=["year"])
    by_dask = dd.read_parquet(tmp_path)
    for data in (
        [tmp_path / "year=2023", tmp_path / "year=2024"],
        pyarrow.dataset.dataset(tmp_path),
        by_dask,
        by_dask.assign(z=by_dask.x * 2),
        dd.read_parquet(f"{tmp_path}/*/*.parquet"),
        dd.read_parquet(f"{tmp_path}/year=2024", filesystem=pyarrow.fs.LocalFileSystem()),
    ):
        with pytest.raises(gb.DataError, match="is a Delta table"):
            gb.train(None, data, label="y")
    live = dd.read_parquet(deltalake.DeltaTable(tmp_path).file_uris())
    assert gb.train(None, live, label="y", num_boost_round=1).predict(ROWS).tolist() == [5] * 4
