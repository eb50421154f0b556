"""A real `dask-cuda-worker` with each of its RMM options."""

import os
import shutil
from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import pytest

import gpuboost as gb
from tests.clusters import eventually, start_cluster
from tests.samples import FEATURES, mixed_frame, numeric_rows

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("dask-cuda-worker"), reason="needs dask-cuda"),
    pytest.mark.skipif(not find_spec("rmm"), reason="needs RMM"),
]

MB, POOL = 10**6, 1 << 30
ROWS, WIDTH = 400_000, 200
BINS = ROWS * WIDTH
OPTIONS = {"params": {"max_depth": 3}, "num_boost_round": 3}
CAPPED = ["--rmm-pool-size", str(POOL), "--rmm-maximum-pool-size", str(POOL)]


@pytest.fixture(scope="module")
def data():
    return numeric_rows(ROWS, WIDTH)


@pytest.fixture(scope="module")
def expected(data):
    return gb.train(None, data, params={**OPTIONS["params"], "device": "cpu"}, num_boost_round=3).fingerprint


@contextmanager
def client_with(options, env=None):
    with start_cluster(0, env=env) as cluster, cluster.client() as client:
        cluster.add_dask_cuda_workers(1, options)
        yield client


def start_counting():
    import rmm.statistics

    rmm.statistics.enable_statistics()


def counts():
    import cupy
    import rmm.statistics

    counted = rmm.statistics.get_statistics()
    return counted.peak_bytes, counted.current_bytes, cupy.get_default_memory_pool().total_bytes()


def from_rmm(size):
    import cupy
    from rmm.allocators.cupy import rmm_cupy_allocator

    with cupy.cuda.using_allocator(rmm_cupy_allocator):
        return cupy.zeros(size, "u1")


def hold_unseen_by_dask(size, dask_worker):
    dask_worker.held_by_a_library = from_rmm(size)


@pytest.mark.parametrize(
    "options",
    [
        ["--rmm-pool-size", "0.95"],
        ["--rmm-pool-size", "2GB", "--set-rmm-allocator-for-libs", "cupy"],
        ["--rmm-pool-size", "2GB", "--rmm-async"],
        ["--rmm-managed-memory"],
    ],
    ids=" ".join,
)
def test_jobs_draw_on_the_pool_and_give_it_back(options, data, expected):
    with client_with(options) as client:
        client.run(start_counting)
        for n_gpus in (1, 0.25):
            model = gb.train(client, data, n_gpus, **OPTIONS)
            assert (model.fingerprint, model.report.pages["host"]) == (expected, 0)
        assert eventually(lambda: all(held < MB for _, held, _ in client.run(counts).values()))
        ((peak, _, outside),) = client.run(counts).values()
    assert peak > BINS
    assert outside < MB


@pytest.mark.parametrize(
    ("options", "holder"),
    [([], "dask"), (["--rmm-track-allocations"], "a library"), (["--rmm-async"], "a library")],
    ids=str,
)
def test_a_job_pages_when_others_leave_little_of_a_capped_pool(options, holder, data, expected):
    with client_with([*CAPPED, *options]) as client:
        roomy = gb.train(client, data, 1, **OPTIONS)
        if holder == "dask":
            held = client.submit(from_rmm, POOL - BINS)
            assert held.exception() is None
        else:
            client.run(hold_unseen_by_dask, POOL - BINS)
        cramped = gb.train(client, data, 1, **OPTIONS)
    assert roomy.fingerprint == cramped.fingerprint == expected
    assert roomy.report.pages["host"] == 0 < cramped.report.pages["host"]


@pytest.fixture(scope="module")
def frame():
    return mixed_frame(5000)[[*FEATURES, "price"]]


def model_of(client, frame):
    params = {"device": "cuda" if client else "cpu"}
    return gb.train(client, frame, 1 if client else None, label="price", params=params, num_boost_round=3)


@pytest.mark.skipif(not find_spec("dask_cudf"), reason="needs dask-cudf")
def test_a_dask_cudf_frame_gives_the_model_and_the_predictions_of_pandas(frame):
    import cudf
    import dask_cudf

    # Dask's scheduler unpickles the graph, and so the frames in it.
    seeing_a_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
    with client_with(["--rmm-pool-size", "2GB"], seeing_a_gpu) as client:
        lazy = client.persist(dask_cudf.from_cudf(cudf.from_pandas(frame), npartitions=3))
        model = model_of(client, lazy)
        predicted = client.compute(model.predict(lazy)).result()
    assert model.fingerprint == model_of(None, frame).fingerprint
    np.testing.assert_array_equal(predicted.to_numpy(), model.predict(frame))


@pytest.mark.skipif(not find_spec("cudf"), reason="needs cuDF")
def test_a_cudf_frame_of_the_client_needs_no_gpu_on_the_scheduler(frame):
    import cudf

    with client_with(["--rmm-pool-size", "2GB"]) as client:
        assert model_of(client, cudf.from_pandas(frame)).fingerprint == model_of(None, frame).fingerprint
