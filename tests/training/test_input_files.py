import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from gpuboost.cluster.partitions.shards import shard_splits
from gpuboost.data.io import open_table


def write(folder, sizes, suffix):
    for number, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        frame, path = pd.DataFrame({"row": rows, "file": number}), folder / f"{number}.{suffix}"
        frame.to_csv(path, index=False) if suffix == "csv" else frame.to_parquet(path, row_group_size=7)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("capacities", [[1, 1], [16, 80, 40], [1, 1000, 1, 3]])
@pytest.mark.parametrize("sizes", [[100], [50, 1, 0, 85], [2], [0]])
def test_files_of_any_sizes_are_sharded_to_the_row(tmp_path, suffix, capacities, sizes):
    write(tmp_path, sizes, suffix)
    splits, ranks = shard_splits(open_table(tmp_path, min_splits=2).splits, capacities)
    tables = [split() for split in splits]
    assert pa.concat_tables(tables)["row"].to_pylist() == list(range(sum(sizes)))
    shard_rows = np.bincount(ranks, [len(table) for table in tables], len(capacities))
    assert np.abs(shard_rows - np.divide(capacities, sum(capacities)) * sum(sizes)).max() < 1
    for split, table in zip(splits, tables, strict=True):
        for first in table.slice(0, 1).to_pylist():
            assert split.location.first_row == first["row"] - sum(sizes[: first["file"]])


def test_only_a_row_group_with_two_ranks_rows_is_read_twice(tmp_path):
    write(tmp_path, [70], "parquet")
    splits, _ = shard_splits(open_table(tmp_path).splits, [14, 10, 46])
    assert [len(split.row_range.row_groups) for split in splits] == [2, 2, 7]
