"""Lists of paths and PyArrow's datasets, and predicting from whatever can be trained on."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from pyarrow.compute import field

import gpuboost as gb
from gpuboost.data.io import file_source
from tests.data.io.reading import fit, opened_files, read, sample

ROWS = sample()


@pytest.fixture
def parts(tmp_path):
    """Three files, whose names are not in the order of the rows."""
    paths = [tmp_path / f"{name}.parquet" for name in "cab"]
    for at, path in enumerate(paths):
        pq.write_table(ROWS[20 * at : 20 * at + 20], path, row_group_size=5)
    return paths


def test_a_list_is_read_in_its_own_order(parts, tmp_path):
    assert read([parts[0], f"{tmp_path}/[ab].parquet"]) == ROWS
    assert fit(parts, evals={"first": parts[:1]}).history == fit(ROWS, evals={"first": ROWS[:20]}).history
    with pytest.raises(gb.DataError, match="more than once"):
        read([parts[0], tmp_path])


def test_a_list_of_libsvm_files_is_one_table(tmp_path, parts):
    paths = [tmp_path / "b.svm", tmp_path / "a.svm", tmp_path / "both.svm"]
    for path, text in zip(paths, ["1 0:1\n2 1:2\n", "5 0:3\n", "1 0:1\n2 1:2\n5 0:3\n"], strict=True):
        path.write_text(text)
    model, expected = (gb.train(None, data, num_boost_round=2) for data in (paths[:2], paths[2]))
    assert model.fingerprint == expected.fingerprint
    assert np.array_equal(model.predict(paths[:2]), model.predict(model.encode(paths[2])))
    with pytest.raises(gb.DataError, match="one format"):
        gb.train(None, [paths[0], parts[0]])


def test_a_dataset_keeps_its_partitions_and_its_filter(tmp_path, monkeypatch):
    by_year = ds.partitioning(pa.schema([("year", pa.int16())]))  # Folders such as 2024/.
    ds.write_dataset(ROWS, tmp_path, format="parquet", partitioning=by_year, preserve_order=True)
    dataset = ds.dataset(tmp_path, partitioning=by_year)
    assert read(dataset) == dataset.to_table()
    opened, recent = opened_files(monkeypatch), dataset.filter(field("year") > 2022).filter(field("x") > 0)
    assert fit(recent).fingerprint == fit(recent.to_table()).fingerprint != fit(ROWS).fingerprint
    assert read(file_source(recent, [("id", "<", 50)])) == recent.to_table(filter=field("id") < 50)
    assert {path.split("/")[-2] for path in opened} == {"2023", "2024"}


def test_a_dataset_keeps_its_schema_its_file_system_and_its_row_groups(parts, tmp_path):
    schema = pa.schema([("x", pa.float32()), ("absent", pa.string()), ("id", pa.float64())])
    below = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    dataset = ds.dataset([path.name for path in parts], schema, filesystem=below)
    assert read(dataset) == dataset.to_table()
    some = [one.subset(row_group_ids=[1, 3]) for one in dataset.get_fragments()]
    dataset = ds.FileSystemDataset(some, schema, dataset.format, below)
    assert read(dataset, min_splits=4) == dataset.to_table()
    assert len(dataset.to_table()) == 30


def test_what_a_dataset_cannot_give_exactly_is_refused(parts, tmp_path):
    pyarrow.csv.write_csv(ROWS, tmp_path / "a.csv")
    for data in (ds.dataset(ROWS), ds.dataset(tmp_path / "a.csv", format="csv"), ds.dataset(parts).scanner()):
        with pytest.raises(gb.DataError, match="only those of Parquet files"):
            fit(data)
    with pytest.raises(gb.DataError, match="'x' is declared as int64, but is double"):
        read(ds.dataset(parts, pa.schema([("x", pa.int64())])))
    for data in (ds.dataset(parts), ROWS):
        with pytest.raises(gb.DataError, match="storage_options is for paths"):
            fit(data, storage_options={"anon": True})


def test_predict_and_encode_take_what_train_takes(parts, tmp_path):
    model = fit(ROWS)
    (tmp_path / "a.csv").write_bytes(ROWS.to_pandas().to_csv(index=False).encode("utf-16"))
    for data in (
        parts,
        ds.dataset(parts),
        gb.Dataset(ROWS, label="y"),
        gb.Dataset(parts),
        tmp_path / "a.csv",
    ):
        assert np.array_equal(model.predict(data), model.predict(ROWS))
        assert model.encode(data).equals(model.encode(ROWS))
    leaves = model.predict(parts, "leaf", strict_shape=True)
    assert np.array_equal(leaves, model.predict(ROWS, "leaf", strict_shape=True))
    assert model.predict(gb.Dataset(parts, filters=[("id", "<", 0)])).shape == (0,)


def test_predicting_from_files_takes_a_base_margin_in_every_form(parts):
    model, ids = fit(ROWS), np.arange(60.0)
    expected = model.predict(ROWS, base_margin=ids)
    assert np.array_equal(model.predict(parts, base_margin=ids), expected)
    assert np.array_equal(model.predict(parts, base_margin="id"), expected)
    assert np.array_equal(model.predict(gb.Dataset(parts, base_margin="id")), expected)
    assert np.array_equal(model.predict(parts, base_margin=0), model.predict(ROWS, base_margin=0))
    with pytest.raises(gb.DataError, match="needs 60 rows"):
        model.predict(parts, base_margin=ids[:20])


def test_a_datasets_features_order_the_columns_for_a_model_without_names(parts):
    values = np.column_stack([ROWS["x"], ROWS["id"]])
    model = gb.train(None, (values, ROWS["y"].to_numpy()), num_boost_round=2)
    for source in (parts, ROWS.to_pandas()):
        assert np.array_equal(model.predict(gb.Dataset(source, features=["x", "id"])), model.predict(values))


def test_new_categories_in_many_files_give_one_warning(tmp_path):
    model, new = fit(ROWS), ROWS.set_column(2, "city", pa.array(["Lima"] * 60))
    for name in "ab":
        pq.write_table(new, tmp_path / f"{name}.parquet")
    with pytest.warns(UserWarning, match="city") as caught:
        model.predict(tmp_path)
    assert len(caught) == 1


def test_an_arrow_tables_column_can_be_the_groups_of_folds():
    rows = pa.table({"x": np.arange(60.0), "y": np.arange(60.0) % 7, "shop": np.arange(60) // 10})
    found, due = (
        gb.cv(None, one, label="y", groups="shop", nfold=3, num_boost_round=2)
        for one in (rows, rows.to_pandas())
    )
    assert found.equals(due)


def test_a_datasets_text_shows_no_secret():
    data = gb.Dataset("https://me:hush@127.0.0.1/a.csv?sig=hush", label="y", storage_options={"key": "hush"})
    assert "hush" not in repr(data)
    assert "label='y'" in repr(data)
