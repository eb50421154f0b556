"""Searches and kept data on two `dask-cuda-worker`s, against the CPU engine."""

import shutil
from functools import partial

import numpy as np
import pytest

import gpuboost as gb
from tests.clusters import eventually, start_cluster
from tests.search.samples import AMOUNT, X, scores_of

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("dask-cuda-worker"), reason="needs dask-cuda"),
]


@pytest.fixture(scope="module")
def client():
    with start_cluster(0) as cluster, cluster.client() as client:
        cluster.add_dask_cuda_workers(2)
        yield client


def search(params, **options):
    estimator, grid = (
        gb.BoostingRegressor(n_estimators=4, **params),
        {"max_depth": [2, 4], "subsample": [0.6, 1]},
    )
    found = gb.GridSearchCV(estimator, grid, cv=2, error_score="raise", **options).fit(X, AMOUNT)
    return scores_of(found), found.best_estimator_.model_.fingerprint


def used_bytes():
    import cupy

    return cupy.get_default_memory_pool().used_bytes()


@pytest.mark.parametrize(
    ("n_gpus", "per_fit"), [(2, 1), (2, 2), (0.25, 1)], ids=["apart", "gang", "fraction"]
)
def test_a_search_on_gpus_has_the_scores_of_the_cpu(client, n_gpus, per_fit):
    assert search({"client": client, "n_gpus": n_gpus}, workers_per_fit=per_fit) == search({"device": "cpu"})


@pytest.mark.parametrize("memory_limit", [None, "5MB"], ids=["resident", "paged"])
def test_kept_data_serves_later_jobs_and_is_freed_on_release(client, memory_limit):
    features = np.random.default_rng(0).integers(0, 9, (30_000, 120)).astype(np.float32)
    train = partial(gb.train, data=(features, features[:, 0] * features[:, 1]), num_boost_round=3)
    with gb.reserve(client, 1) as held:
        before = client.run(used_bytes, workers=held.workers)
        for depth in (2, 3):
            model = train(held, params={"max_depth": depth, "memory_limit": memory_limit}, keep_data=True)
            assert (model.report.seconds["binning"] > 0) == (depth == 2)
            assert (model.report.pages["host"] > 0) == bool(memory_limit)
            assert model.fingerprint == train(None, params={"max_depth": depth, "device": "cpu"}).fingerprint
        assert memory_limit or client.run(used_bytes, workers=held.workers) != before
    (worker,) = held.workers
    eventually(lambda: client.run(used_bytes, workers=[worker])[worker] < before[worker] + 100_000, 10)
