import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import gpuboost as gb
from gpuboost.errors import DataError
from tests.clusters import bytes_sent

ROWS = pd.DataFrame({"x": np.arange(90.0), "y": np.arange(90) % 2})


def own(comm, partitions):
    return partitions


@pytest.fixture
def held(client):
    with gb.reserve(client, n_gpus=3) as held:
        yield held


def test_each_rank_gets_its_own_persisted_partitions_and_no_row_moves(client, held):
    data = held.persist(dd.from_pandas(ROWS, npartitions=6))
    before = bytes_sent(client)

    def total(comm, partitions, column):
        firsts = [int(part["x"].iloc[0]) for part in partitions]
        return firsts, comm.allreduce(np.array([sum(part[column].sum() for part in partitions)])).item()

    assert held.run(total, "y", data=data) == [([0, 45], 45), ([15, 60], 45), ([30, 75], 45)]
    assert bytes_sent(client) == before


@pytest.mark.parametrize("form", ["parquet", "csv", "pandas", "dask", "shuffled"])
def test_the_ranks_get_every_row_once_and_as_many_as_in_training(held, tmp_path, form):
    ROWS.to_parquet(tmp_path / "rows.parquet", row_group_size=40)
    ROWS.to_csv(tmp_path / "rows.csv", index=False)
    frame = dd.from_pandas(ROWS, npartitions=4)
    forms = {"pandas": ROWS, "dask": frame, "shuffled": frame.shuffle("x", force=True)}
    data = forms.get(form, tmp_path / f"rows.{form}")
    by_rank = [pd.concat(partitions) for partitions in held.run(own, data=data)]
    assert sorted(pd.concat(by_rank)["x"]) == list(ROWS["x"])
    if form == "shuffled":  # Dask decides anew each time where a shuffle's outputs lie.
        return
    model = gb.train(held, data, label="y", params={"device": "cpu"}, num_boost_round=1)
    assert [len(rows) for rows in by_rank] == model.report.rows_per_worker


def test_a_tuple_gives_aligned_tuples_and_a_rank_may_get_none(held):
    features, label = np.arange(20).reshape(10, 2), np.arange(10)
    by_rank = held.run(own, data=(da.from_array(features, chunks=(5, 1)), da.from_array(label, chunks=3)))
    assert sorted(map(len, by_rank)) == [0, 1, 1]
    for pair in (pair for partitions in by_rank for pair in partitions):
        assert type(pair) is tuple
        np.testing.assert_array_equal(pair[0], features[pair[1]])
    by_rank = held.run(own, data=(scipy.sparse.coo_array(features[:2]), label[:2]))
    assert [[(x.toarray().tolist(), y.tolist()) for x, y in pairs] for pairs in by_rank] == [
        [],
        [([[0, 1]], [0])],
        [([[2, 3]], [1])],
    ]


def test_libsvm_files_give_features_and_labels(held, tmp_path):
    (tmp_path / "rows.svm").write_text("".join(f"{row} 1:{2 * row}\n" for row in range(6)))
    by_rank = held.run(own, data=tmp_path / "rows.svm")
    assert [rows.label.tolist() for (rows,) in by_rank] == [[0, 1], [2, 3], [4, 5]]
    assert by_rank[2][0].features.toarray().tolist() == [[0, 8], [0, 10]]


def test_bad_data_is_refused_and_the_reservation_stays_usable(held, tmp_path):
    for data, message in [
        ({"x": 1}, "got a dict"),
        ((), "There is no data"),
        ((np.zeros(3), np.zeros(4)), "same number of rows"),
        ((da.zeros(3), np.zeros(3)), "Expected a Dask"),
        (tmp_path / "absent.parquet", "absent.parquet"),
    ]:
        with pytest.raises(DataError, match=message):
            held.run(own, data=data)
    with pytest.raises(ZeroDivisionError):
        held.run(own, data=da.zeros(2, chunks=1).map_blocks(lambda block: 1 // 0, meta=np.zeros(0)))
    assert held.run(lambda comm, partitions: len(partitions), data=np.zeros(3)) == [1, 1, 1]
