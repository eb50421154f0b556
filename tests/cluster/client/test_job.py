"""Jobs: how partitions reach their ranks, what that moves, and the ranks' messages to the client."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from uuid import uuid4

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from dask.system import CPU_COUNT
from distributed import get_worker

from gpuboost import DataError, ReservationError, reserve
from gpuboost.cluster import (
    RankGroup,
    partitions_from_calls,
    partitions_from_values,
    partitions_of,
    reserve_for_job,
    run_job,
    run_rank_groups,
)
from tests.clusters import bytes_sent, eventually

TABLE = pd.DataFrame({"a": np.arange(8000), "b": np.arange(8000) % 7, "y": np.arange(8000) * 0.5})


def collect(rank):
    return [list(partitions) for partitions in rank.inputs]


def indexes(job):
    return [[index for index, _ in result[0]] for result in job.results]


def rows(job, column=0):
    partitions = dict(pair for result in job.results for pair in result[0])
    return pd.concat([partitions[index][column] for index in range(len(partitions))])


def run(client, partitions, n_gpus=2, **request):
    with reserve_for_job(client, n_gpus, None, near=[partitions], **request) as held:
        return run_job(held, collect, [partitions])


def persisted_on(client, workers):
    """TABLE, with partition i on `workers[i]`."""
    length = len(TABLE) // len(workers)
    partitions = [TABLE[i * length : (i + 1) * length] for i in range(len(workers))]
    futures = [client.scatter(p, workers=[at], hash=False) for p, at in zip(partitions, workers, strict=True)]
    return dd.from_delayed(futures, meta=TABLE[:0])


def logged(directory):
    """TABLE, lazily; each load of a partition leaves a file."""

    def load(start):
        (directory / f"load-{start}-{uuid4().hex}").write_text(get_worker().address)
        return TABLE[start : start + 1000]

    return dd.from_map(load, range(0, 8000, 1000), meta=TABLE[:0])


def test_two_users_read_one_parquet_file_and_nothing_moves(client, other, tmp_path):
    dd.from_pandas(TABLE, npartitions=8).to_parquet(tmp_path, compute_kwargs={"scheduler": "sync"})
    frame = dd.read_parquet(tmp_path)
    partitions = partitions_of(frame.drop(columns="y"), frame["y"])
    before = bytes_sent(client)
    with ThreadPoolExecutor(2) as pool:
        jobs = list(pool.map(run, [client, other], [partitions] * 2))
    assert bytes_sent(client) == before
    for job in jobs:
        assert job.bytes_moved == 0
        assert indexes(job) == [[0, 2, 4, 6], [1, 3, 5, 7]]
        np.testing.assert_array_equal(rows(job), TABLE[["a", "b"]])
        np.testing.assert_array_equal(rows(job, 1), TABLE.y)


def test_partitions_are_made_on_demand_and_nobody_else_keeps_them(client, tmp_path):
    def consume(rank):
        assert not list(tmp_path.iterdir())
        survivors = 0
        for partitions in rank.inputs:
            for _, value in partitions:
                reference = weakref.ref(value[0] if isinstance(value, tuple) else value)
                del value
                gc.collect()
                survivors += reference() is not None
        return survivors

    inputs = [
        partitions_of(logged(tmp_path).partitions[:2]),
        partitions_of(da.from_array(np.ones((4, 20_000)), chunks=(2, -1))),
        partitions_from_values([np.ones(20_000)] * 2),
        partitions_from_calls([partial(np.ones, 5)]),
    ]
    with reserve(client, 1) as held:
        assert run_job(held, consume, inputs).results == [0]
    assert len(list(tmp_path.iterdir())) == 2


def test_values_reach_their_ranks_and_a_rank_may_get_none(client):
    job = run(client, partitions_from_values([np.arange(50_000), "text"]), n_gpus=3)
    assert indexes(job) == [[0], [1], []]
    np.testing.assert_array_equal(job.results[0][0][0][1], np.arange(50_000))
    assert job.bytes_moved == 0


def test_persisted_data_draws_the_job_and_stays_put_under_row_wise_steps(cluster, client):
    holders = sorted(cluster.labelled)[2:]
    frame = persisted_on(client, [holders[1], holders[0], holders[0], holders[1]])
    partitions = partitions_of(frame.assign(y=frame.y + 1))
    before = bytes_sent(client)
    job = run(client, partitions)
    assert (job.workers, indexes(job), job.bytes_moved) == (holders, [[1, 2], [0, 3]], 0)
    assert bytes_sent(client) == before
    np.testing.assert_array_equal(rows(job).y, TABLE.y + 1)
    assert sum(len(frame) for _, (frame,) in partitions.local()) == len(TABLE)


@pytest.mark.parametrize(("holder", "partitions_moved"), [("plain", 4), ("labelled", 2)])
def test_what_must_move_moves_once_and_is_counted(cluster, client, holder, partitions_moved):
    frame = persisted_on(client, getattr(cluster, holder)[:1] * 4)
    before = bytes_sent(client)
    job = run(client, partitions_of(frame[["a"]], frame.y))
    assert [len(shard) for shard in indexes(job)] == [2, 2]
    assert job.bytes_moved == bytes_sent(client) - before
    assert job.bytes_moved // TABLE[:2000].memory_usage(index=False).sum() == partitions_moved
    np.testing.assert_array_equal(rows(job, 1), TABLE.y)


def test_data_still_being_computed_arrives_though_every_worker_is_reserved(cluster, client, latch):
    gate = client.submit(latch.hold)
    futures = client.map(lambda start, _: TABLE[start : start + 400], range(0, 8000, 400), _=gate)
    partitions = partitions_of(dd.from_delayed(futures, meta=TABLE[:0]))
    latch.await_arrivals(1)
    with reserve_for_job(client, None, None, near=[], workers=cluster.labelled + cluster.plain) as held:
        latch.open()
        pd.testing.assert_frame_equal(rows(run_job(held, collect, [partitions])), TABLE)


@pytest.mark.parametrize(
    ("entangle", "expected"),
    [
        (lambda frame: frame - frame.mean(), TABLE - TABLE.mean()),
        (lambda frame: frame.shuffle("b", shuffle_method="p2p"), TABLE),
        (lambda frame: frame.shuffle("b", shuffle_method="tasks"), TABLE),
        (lambda frame: frame.merge(frame, on=["a", "b", "y"], shuffle_method="p2p"), TABLE),
        (lambda frame: frame.set_index("y", divisions=[0, 99, 4000]).reset_index()[list(TABLE)], TABLE),
    ],
)
def test_partitions_that_share_work_are_computed_once_on_the_reserved_workers(
    client, tmp_path, entangle, expected
):
    job = run(client, partitions_of(entangle(logged(tmp_path))))
    np.testing.assert_allclose(rows(job).sort_values("a"), expected)
    loads = [path.read_text() for path in tmp_path.iterdir()]
    assert len(loads) == 8
    assert set(loads) == set(job.workers)
    assert job.bytes_moved > 0
    eventually(lambda: not any(client.has_what().values()))


@pytest.mark.parametrize("entangle", [lambda frame: frame, lambda frame: frame - frame.mean()])
def test_an_error_in_a_partition_reaches_the_caller(client, entangle):
    frame = dd.from_map(lambda n: TABLE[: 1 // n], [1, 0, 1], meta=TABLE[:0])
    with pytest.raises(ZeroDivisionError):
        run(client, partitions_of(entangle(frame)))


def test_cancelled_data_is_an_error(cluster, client):
    partitions = partitions_of(persisted_on(client, cluster.plain))
    client.cancel(list(partitions.futures.values()))
    eventually(lambda: not any(client.has_what().values()))
    with pytest.raises(DataError, match="not in the cluster's memory"):
        run(client, partitions)


def test_releasing_ends_the_wait_for_data(client, latch):
    frame = dd.from_delayed([client.submit(latch.hold)], meta=TABLE[:0])
    held = reserve_for_job(client, 1, None, near=[])
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run_job, held, collect, [partitions_of(frame)])
        latch.await_arrivals(1)
        held.release()
        assert isinstance(job.exception(timeout=30), ReservationError)


@pytest.mark.parametrize(("cores", "on_gpu"), [(1, 1), (13, 3), (400, 16)])
def test_a_job_on_a_gpu_gets_its_part_of_the_hosts_idle_cores(client, cores, on_gpu):
    def count_cores(count):
        from gpuboost.cluster.worker import rank

        rank.CPU_COUNT = count

    def threads(rank):
        return rank.threads_for("cpu"), rank.threads_for("cuda")

    client.run(count_cores, cores * len(client.nthreads()) // 4)
    try:
        with reserve(client, 2) as held:
            assert run_job(held, threads, []).results == [(1, on_gpu)] * 2
    finally:
        client.run(count_cores, CPU_COUNT)


def test_messages_arrive_in_order_before_the_job_returns(client):
    def chatter(rank):
        for round in range(200):
            rank.send({"rank": rank.comm.rank, "round": round})
        return rank.threads

    heard = []
    with reserve(client, 2) as held:
        assert run_job(held, chatter, [], on_message=heard.append).results == [1, 1]
    for rank in range(2):
        assert [message["round"] for message in heard if message["rank"] == rank] == list(range(200))


def test_an_error_in_on_message_aborts_the_job(client):
    def endless(rank):
        rank.send(0)
        while True:
            rank.comm.barrier()

    with reserve(client, 2) as held:
        with pytest.raises(ZeroDivisionError):
            run_job(held, endless, [], on_message=lambda number: 1 / number)
        assert held.run(lambda comm: comm.rank) == [0, 1]


def note(step):
    get_worker().__dict__.setdefault("steps", []).append(step)


def take_steps(context):
    return get_worker().__dict__.pop("steps")


def unpickle_function():
    note("unpickled")
    return take_steps


class NotesItsUnpickling:
    def __reduce__(self):
        return unpickle_function, ()


def test_a_rank_prepares_before_it_unpickles_its_function(client):
    group = RankGroup(NotesItsUnpickling(), [], [1, 1], prepare=partial(note, "prepared"))
    with reserve(client, n_gpus=2) as held:
        assert run_rank_groups(held, [group]).results == [["prepared", "unpickled"]] * 2
