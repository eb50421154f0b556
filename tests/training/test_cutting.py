import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from gpuboost.data.files import open_table
from gpuboost.training.cutting import cut_parts


def write(folder, sizes, suffix):
    for number, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        frame, path = pd.DataFrame({"row": rows, "file": number}), folder / f"{number}.{suffix}"
        frame.to_csv(path, index=False) if suffix == "csv" else frame.to_parquet(path, row_group_size=7)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("capacities", [[1, 1], [16, 80, 40], [1, 1000, 1, 3]])
@pytest.mark.parametrize("sizes", [[100], [50, 1, 0, 85], [2], [0]])
def test_files_of_any_sizes_are_shared_to_the_row(tmp_path, suffix, capacities, sizes):
    write(tmp_path, sizes, suffix)
    parts, ranks = cut_parts(open_table(tmp_path, min_parts=2).parts, capacities)
    tables = [part() for part in parts]
    assert pa.concat_tables(tables)["row"].to_pylist() == list(range(sum(sizes)))
    shares = np.bincount(ranks, [len(table) for table in tables], len(capacities))
    assert np.abs(shares - np.divide(capacities, sum(capacities)) * sum(sizes)).max() < 1
    for part, table in zip(parts, tables, strict=True):
        for first in table.slice(0, 1).to_pylist():
            assert part.place.first_row == first["row"] - sum(sizes[: first["file"]])


def test_only_a_row_group_with_two_ranks_rows_is_read_twice(tmp_path):
    write(tmp_path, [70], "parquet")
    parts, _ = cut_parts(open_table(tmp_path).parts, [14, 10, 46])
    assert [len(part.span.pieces) for part in parts] == [2, 2, 7]
