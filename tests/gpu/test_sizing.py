"""Choosing and changing the number of GPUs, on three `dask-cuda-worker`s joined by NCCL."""

import shutil
from itertools import groupby

import pytest

import gpuboost as gb
from gpuboost.cluster.client.survey import write_note
from gpuboost.training import costs, size_watch
from tests.clusters import start_cluster
from tests.samples import numeric_rows
from tests.training.sizing.resizing import FAST, make_rows_costly, set_link, train_on_1_then_3_then_1

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("dask-cuda-worker"), reason="needs dask-cuda"),
]
DATA = numeric_rows(200_000, 8)


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(0, env={"DASK_GPUBOOST__RESIZE_INTERVAL": "0"}) as cluster:
        cluster.add_dask_cuda_workers(3)
        yield cluster


def test_a_job_goes_from_1_to_3_to_1_gpus_and_ends_with_the_undisturbed_model(cluster, tmp_path, monkeypatch):
    # Ranks that share one GPU are slower than one rank, and the job must neither expect nor notice that.
    make_rows_costly(monkeypatch.setattr)
    monkeypatch.setattr(size_watch, "_TIMED_SECONDS", float("inf"))
    # Replaying such costly rounds would seem to take hours, and the job would wait as long to grow.
    monkeypatch.setattr(size_watch, "_REPLAY_SHARE", 0)
    options = {"params": {"max_depth": 4, "subsample": 0.9, "eta": 0.01}}
    with cluster.client() as client, cluster.client() as other:
        set_link(client, FAST, "cuda")
        model, rounds = train_on_1_then_3_then_1(client, other, "n_gpus", tmp_path / "log", DATA, **options)

    assert [size for size, _ in groupby(size for size, _ in rounds)] == [1, 3, 1]
    assert [number for _, number in rounds] == list(range(len(rounds)))
    assert (model.report.device, model.report.resizes, model.report.restarts) == ("cuda", 2, 0)
    undisturbed = gb.train(None, DATA, 1, num_boost_round=model.num_boosted_rounds, **options)
    assert model.fingerprint == undisturbed.fingerprint


def test_auto_takes_one_gpu_for_a_small_job_and_times_nccl_for_a_large_one(cluster, monkeypatch):
    with cluster.client() as client:
        for where in ("within a host", "between hosts"):
            write_note(client, f"cuda link {where}", None)
        small = gb.train(client, DATA, "auto", num_boost_round=5)
        make_rows_costly(monkeypatch.setattr)
        large = gb.train(client, DATA, "auto", num_boost_round=5)
        links = [costs.Links(client, "cuda").measured(across_hosts) for across_hosts in (False, True)]
    assert (len(small.report.workers), len(large.report.workers)) == (1, 3)
    assert small.fingerprint == large.fingerprint
    assert [1e6 < link.bytes_per_second < 1e13 for link in links if link] == [True]
