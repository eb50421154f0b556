"""Memory on a real cluster: two workers whose GPUs, as NVML tells it, have 16 and 80 GiB."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import dask.config
import dask.dataframe as dd
import psutil
import pytest
from distributed import get_worker
from distributed.system import MEMORY_LIMIT

import gpuboost as gb
from gpuboost.training.process_limits import open_process_limits
from tests.clusters import eventually, pid_of, start_cluster
from tests.faults.traps import set_trap
from tests.samples import mixed_frame, with_label
from tests.scheduler_plugins import fake_nvml
from tests.training.interruptions import raising

PRICES = with_label(mixed_frame(6000), "price").drop(columns="shop")
PAGED = {"memory_limit": 100_000}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with start_cluster(0, env=fake_nvml.Host(tmp_path_factory.mktemp("nvml")).env) as started:
        for index in "01":
            started.add_workers(["GPU=1"], env={"CUDA_VISIBLE_DEVICES": index})
        yield started


@pytest.fixture
def client(cluster):
    with cluster.client() as connected:
        yield connected
        # A job's workers may still be stopping, and a range takes only those that are free.
        eventually(lambda: not gb.status(connected)["running"])


@pytest.fixture(scope="module")
def expected():
    return train(None, PRICES).fingerprint


def train(client, data, n_gpus=None, params=None, **options):
    params = {"device": "cpu", "max_depth": 3, **(params or {})}
    return gb.train(client, data, n_gpus, label="price", params=params, num_boost_round=5, **options)


def rows_of(model, workers):
    by_worker = dict(zip(model.report.workers, model.report.rows_per_worker, strict=True))
    return [by_worker[address] for address in workers]


@pytest.mark.parametrize("kind", ["frame", "path", "lazy"])
def test_unequal_gpus_get_rows_in_proportion_to_their_memory(cluster, client, expected, kind, tmp_path):
    PRICES.to_parquet(tmp_path / "prices.parquet", row_group_size=700)
    data = {"frame": PRICES, "path": tmp_path, "lazy": dd.from_pandas(PRICES, 12)}[kind]
    model = train(client, data, 2, evals={"copy": PRICES[:600]})
    assert rows_of(model, cluster.labelled) == [1000, 5000]
    assert (model.fingerprint, model.report.bytes_moved) == (expected, 0)


@pytest.mark.parametrize(("limit", "rows"), [("32GiB", [2000, 4000]), ("1GiB", [3000, 3000])])
def test_memory_limit_caps_what_a_gpu_counts_for(cluster, client, limit, rows):
    assert rows_of(train(client, PRICES, 2, {"memory_limit": limit}), cluster.labelled) == rows


def test_persisted_rows_move_only_off_a_gpu_that_is_badly_overloaded(cluster, client, expected):
    with gb.reserve(client, 2) as held:
        even = held.persist(dd.from_pandas(PRICES, 12))
        moved, kept = train(held, even), train(held, even, params={"memory_limit": "24GiB"})
    assert (rows_of(moved, cluster.labelled), moved.fingerprint) == ([1000, 5000], expected)
    assert moved.report.bytes_moved > 0
    assert (kept.report.rows_per_worker, kept.report.bytes_moved) == ([3000, 3000], 0)


def limits_on_worker_with(comm, limit, spill):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(get_worker().memory_manager, "memory_limit", limit)
        patch.setattr(get_worker().memory_manager, "memory_spill_fraction", spill)
        with open_process_limits() as limits:
            return limits


def test_a_job_stays_under_where_dask_would_spill_or_pause(cluster, client):
    with gb.reserve(client, 1) as held:
        spilling, pausing, unlimited = (
            held.run(limits_on_worker_with, *settings)[0]
            for settings in [(1000, 0.7), (1000, False), (None, 0.7)]
        )
    assert 650 < spilling.max_resident_bytes < 700 < pausing.max_resident_bytes < 800
    assert unlimited.max_resident_bytes is None
    assert Path(unlimited.folder).is_relative_to(cluster.directory)


def test_without_a_worker_the_systems_limit_and_dasks_temporary_directory_hold(tmp_path):
    with dask.config.set({"temporary-directory": str(tmp_path)}), open_process_limits() as limits:
        assert limits.folder == str(tmp_path)
        assert 0.9 * MEMORY_LIMIT < limits.max_resident_bytes < MEMORY_LIMIT


def scratch_files(pid, folder):
    """The nameless files there that the process has open."""
    targets = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(os.readlink(descriptor))
    return [one for one in targets if one.startswith(str(folder)) and one.endswith("(deleted)")]


def named_files(folder):
    return {path for path in folder.rglob("*") if path.is_file() and not path.name.endswith("lock")}


def note_scratch_files(folder, note, then):
    note.write_text(str(len(scratch_files(os.getpid(), folder))))
    then()


def die():
    psutil.Process().kill()


def test_scratch_files_are_gone_after_success_and_failure(cluster, client, expected, tmp_path):
    def paged_job(then):
        note, before = tmp_path / then.__name__, named_files(cluster.directory)
        set_trap(client, workers[0], "mid-tree", partial(note_scratch_files, cluster.directory, note, then))
        try:
            return train(client, PRICES, 2, PAGED)
        finally:
            assert int(note.read_text()) > 0
            eventually(lambda: not any(scratch_files(pid_of(client, w), cluster.directory) for w in workers))
            assert named_files(cluster.directory) == before

    workers = cluster.labelled
    model = paged_job(int)
    assert model.fingerprint == expected
    assert model.report.pages["disk"] > 0
    assert sum(model.report.pages.values()) >= len(PRICES) * (PRICES.shape[1] - 1)  # A byte a cell.
    with pytest.raises(ZeroDivisionError):
        paged_job(raising(ZeroDivisionError()))


def test_after_a_restart_the_rows_are_shared_among_the_new_gpus(cluster, client, expected):
    small, large = cluster.labelled
    set_trap(client, small, "mid-tree", die)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(train, client, PRICES, 2)
        eventually(lambda: job.done() or small not in client.nthreads())
        cluster.labelled.remove(small)
        (new,) = cluster.add_workers(["GPU=1"], env={"CUDA_VISIBLE_DEVICES": "GPU-cccc"})
    model = job.result()
    assert (rows_of(model, [new, large]), model.report.restarts) == ([2000, 4000], 1)
    assert model.fingerprint == expected


def test_a_killed_worker_leaves_no_scratch_files(cluster, client, expected, tmp_path):
    """It is last, since it leaves one worker."""
    survivor, victim = cluster.labelled
    note, before = tmp_path / "note", named_files(cluster.directory)
    set_trap(client, victim, "mid-tree", partial(note_scratch_files, cluster.directory, note, die))
    model = train(client, PRICES, (1, 2), PAGED)
    assert int(note.read_text()) > 0
    assert (model.report.workers, model.report.restarts, model.fingerprint) == ([survivor], 1, expected)
    assert not scratch_files(pid_of(client, survivor), cluster.directory)
    assert named_files(cluster.directory) == before
