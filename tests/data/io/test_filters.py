"""Filters choose exactly the rows that Arrow chooses in memory, and spare the files that cannot match."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.compute import field

import gpuboost as gb
from gpuboost.data.io import file_source, open_table
from gpuboost.training.cache_key import cache_key
from gpuboost.training.inputs import as_dataset
from tests.data.io.reading import fit, opened_files, read, sample

ROWS = sample()
START = dt.datetime(2024, 1, 1)


@pytest.fixture
def folder(tmp_path):
    for year in (2022, 2023, 2024):
        (place := tmp_path / "rows" / f"year={year}").mkdir(parents=True)
        rows = ROWS.filter(field("year") == year).drop_columns("year")
        pq.write_table(rows, place / "a.parquet", row_group_size=5)
    return tmp_path / "rows"


def test_random_filters_choose_the_same_rows_as_in_memory(tmp_path):
    rng, steps = np.random.default_rng(0), np.arange(48) // 4
    columns = {
        "f": pa.array(np.where(rng.random(48) < 0.2, np.nan, steps - 3), mask=rng.random(48) < 0.2),
        "i": pa.array(steps, pa.int16(), mask=(rng.random(48) < 0.2) | (steps < 2)),
        "s": pa.array([f"é{step:02}" for step in steps], mask=rng.random(48) < 0.1),
        "t": pa.array([START + dt.timedelta(int(step)) for step in steps], pa.timestamp("ns")),
        "d": pa.array([Decimal(int(step)) / 4 for step in steps], pa.decimal128(5, 2)),
    }
    rows = pa.table(columns | {"id": np.arange(48)})
    pq.write_table(rows, tmp_path / "a.parquet", row_group_size=5)

    def condition():
        name = rng.choice(list(columns))
        one, values = field(name), columns[name].drop_null()
        value = values[rng.integers(len(values))]
        choices = [one == value, one != value, one < value, one >= value, one.is_null(), one.is_valid()]
        choices += [one.isin(values.take([0, 9, 20])), one.is_null(nan_is_null=True)]
        chosen = choices[rng.integers(len(choices))]
        return ~chosen if rng.random() < 0.4 else chosen

    counts = set()
    for _ in range(60):
        a, b, c = condition(), condition(), condition()
        expression = [a, a & b, a | b, ~(a & b) & c][rng.integers(4)]
        found = read(file_source(tmp_path, expression), columns=["id"], min_splits=3)["id"].to_pylist()
        assert found == rows.filter(expression)["id"].to_pylist(), expression
        counts.add(len(found))
    assert len(counts) > 20


def test_nan_is_not_ruled_out_by_bounds_that_ignore_it(tmp_path):
    pq.write_table(pa.table({"x": [4, np.nan]}), tmp_path / "a.parquet")
    for expression in (field("x") != 4, ~(field("x") < 5), field("x") < 5):
        assert len(read(file_source(tmp_path, expression))) == 1


@pytest.mark.parametrize(("comparison", "ids"), [("in", [0, 1]), ("not in", [2])])
def test_a_row_group_of_zeros_is_found_in_a_list(comparison, ids, tmp_path):
    rows = pa.table({"id": [0, 1, 2], "flag": [0.0, 0.0, 5.0]})
    pq.write_table(rows, tmp_path / "rows.parquet", row_group_size=2)
    source = file_source(tmp_path / "rows.parquet", [("flag", comparison, [0, 1])])
    assert read(source)["id"].to_pylist() == ids


def test_only_the_files_and_row_groups_that_can_match_are_read(folder, monkeypatch):
    opened, groups, real = opened_files(monkeypatch), [], pq.ParquetFile.iter_batches

    def recording(file, size, row_groups, columns, **options):
        groups.append((row_groups, columns))
        return real(file, size, row_groups, columns, **options)

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", recording)
    table = open_table(file_source(folder, [("year", "==", 2024), ("id", ">=", 52)]), columns=["x"])
    assert groups == [([2], ["id"])]  # The statistics settle the three others.
    assert pa.concat_tables(split() for split in table.splits) == ROWS.select(["x"])[52:]
    assert groups[1:] == [([2, 3], ["x"])]
    # The first file's footer gives the columns' types.
    assert [path for path in opened if "2024" not in path] == [f"{folder}/year=2022/a.parquet"]


def test_a_filter_gives_the_model_of_its_rows_in_every_function(folder):
    filters = [[("year", "in", [2022]), ("x", ">", -1.0)], [("city", "!=", "Rome"), ("year", "=", 2024)]]
    rows, data = ROWS.filter(pq.filters_to_expression(filters)), gb.Dataset(folder, filters=filters)
    model = fit(folder, filters=filters)
    assert model.fingerprint == fit(data).fingerprint == fit(rows).fingerprint != fit(folder).fingerprint
    assert np.array_equal(model.predict(data), model.predict(rows))
    forests = [gb.train_forest(None, one, label="y", params={"n_estimators": 2}) for one in (data, rows)]
    assert forests[0].fingerprint == forests[1].fingerprint
    scores = [
        gb.cv(None, one, label="y", nfold=2, groups="id", num_boost_round=2)
        for one in (data, rows.to_pandas())
    ]
    assert scores[0].equals(scores[1])


def test_a_folders_type_does_not_depend_on_the_filter(tmp_path):
    pq.write_to_dataset(ROWS, tmp_path, partition_cols=["city"])
    assert set(read(file_source(tmp_path, [("city", "==", "007")]))["city"].to_pylist()) == {"007"}


def test_a_column_may_be_empty_in_the_first_file(tmp_path):
    pq.write_table(pa.table({"s": [None], "id": [0]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"s": ["a", "b"], "id": [1, 2]}), tmp_path / "1.parquet")
    assert read(file_source(tmp_path, [("s", "in", ["b"])]))["id"].to_pylist() == [2]


def test_an_evaluation_set_in_files_must_say_which_rows_it_has(folder):
    early, late = [("year", "<", 2024)], [("year", "==", 2024)]
    for unclear in (str(folder), gb.Dataset(folder, weight="id")):
        with pytest.raises(gb.DataError, match="must say which rows"):
            fit(folder, filters=early, evals={"test": unclear})
    evals = {"own": folder, "late": gb.Dataset(folder, filters=late), "all": gb.Dataset(folder, filters=[])}
    in_memory = {"own": ROWS[:40], "late": ROWS[40:], "all": ROWS}
    expected = fit(ROWS[:40], evals=in_memory).history
    assert fit(folder, filters=early, evals=evals).history == expected
    assert fit(folder, filters=early, evals=in_memory).history == expected


def test_kept_data_is_not_reused_for_another_filter(folder):
    keys = [cache_key([as_dataset(gb.Dataset(folder, filters=[("id", "<", n)]), "y")]) for n in (5, 6, 5)]
    assert keys[0] == keys[2] != keys[1]


def test_an_error_says_how_it_counts_rows(tmp_path):
    pq.write_table(pa.table({"x": [1, 2, 3], "y": [1, 2, None]}), tmp_path / "a.parquet")
    with pytest.raises(gb.DataError, match=r"counting only live and chosen rows.*first: row 1"):
        fit(tmp_path, filters=[("x", ">", 1)])


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ("year > 2022", "must be a list of conditions"),
        (("year", ">", 2022), "must be a list of conditions"),
        ([("year", "~", 2022)], "must be a list of conditions"),
        ([("year", ">")], "must be a list of conditions"),
        ([("city", "in", "Rome")], "cannot be compared"),
        ([("city", "!=", None)], "cannot be compared"),
        ([("yaer", ">", 2022)], r"No match for .*yaer.*The columns are 'id'"),
        ([("x", ">", "a")], "values of its own type"),
        (field("x") + 1, "true or false"),
        (field(0) > 1, "by its position"),
        ([("year", ">", 2030)], "No row of .* passes the filter"),
        ([("x", ">", 99)], "No row of .* passes the filter"),
    ],
)
def test_a_bad_filter_is_refused(folder, filters, message):
    with pytest.raises(gb.DataError, match=message):
        fit(folder, filters=filters)


def test_a_filter_is_refused_where_it_would_not_be_applied(folder, tmp_path):
    ROWS.to_pandas().to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "a.svm").write_text("1 0:1\n")
    filters, model = [("x", ">", 0)], fit(ROWS)
    for data in (ROWS, tmp_path / "a.csv", tmp_path / "a.svm"):
        with pytest.raises(gb.DataError, match="filters needs Parquet files or a table"):
            fit(data, filters=filters)
        with pytest.raises(gb.DataError, match="filters needs Parquet files or a table"):
            model.predict(gb.Dataset(data, filters=filters))
    with pytest.raises(gb.DataError, match="filters is given twice"):
        fit(gb.Dataset(folder, filters=filters), filters=filters)
