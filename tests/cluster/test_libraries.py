"""Unmodified `xgboost.dask` and `lightgbm.dask`. The checks run in a process with a network of its own."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from distributed import SchedulerPlugin

from gpuboost import reserve
from tests.cluster.loopback import UNSHARE, can_unshare, start_loopback
from tests.clusters import start_cluster


@pytest.mark.slow
def test_xgboost_and_lightgbm_keep_to_the_reserved_workers():
    if not (find_spec("xgboost") and find_spec("lightgbm")):
        pytest.skip("needs xgboost and lightgbm")
    if not can_unshare():
        pytest.skip("they listen on every interface, and `unshare` cannot make a network namespace here")
    # In a namespace of processes too, so that the cluster cannot outlive a timeout.
    command = [*UNSHARE, "--pid", "--kill-child", "--mount-proc", sys.executable, "-m", __name__]
    outcome = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=220
    )
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


class Witness(SchedulerPlugin):
    """Notes where each task finished, and which reservations had asked for it."""

    name = "witness"

    def __init__(self):
        self.askers, self.seen = {}, []

    def update_graph(self, scheduler, *, tasks, annotations, **kwargs):
        """Two jobs may need the same task, which keeps the annotation of the first."""
        named = set(annotations.get("gpuboost_reservation", {}).values())
        for key in tasks:
            self.askers.setdefault(key, set()).update(named)

    def transition(self, key, start, finish, *args, worker=None, **kwargs):
        if (start, finish) == ("processing", "memory"):
            self.seen.append((str(key), set(self.askers[key]), worker))


def witnessed(client):
    def take(dask_scheduler):
        witness = dask_scheduler.plugins["witness"]
        seen, witness.seen = witness.seen, []
        return seen

    return client.run_on_scheduler(take)


def with_xgboost(client, X, y):
    from xgboost import dask as dxgb

    model = dxgb.train(client, {"max_depth": 3}, dxgb.DaskDMatrix(client, X, y), num_boost_round=20)
    return dxgb.predict(client, model, X).compute()


def with_lightgbm(client, X, y):
    from lightgbm.dask import DaskLGBMRegressor

    return DaskLGBMRegressor(client=client, n_estimators=40, verbose=-1).fit(X, y).predict(X).compute()


def check(client, learn, training_task, seeds):
    together = threading.Barrier(len(seeds), timeout=100)

    def job(seed):
        rows = np.random.default_rng(seed).random((2000, 3))
        X, y = da.from_array(rows, chunks=(250, 3)), da.from_array(rows[:, 0], chunks=250)
        with reserve(client, 2) as held:
            together.wait()
            assert np.abs(learn(client, X, y) - rows[:, 0]).mean() < 0.03
            together.wait()
        return held

    with ThreadPoolExecutor(len(seeds)) as pool:
        workers = {(held.id,): held.workers for held in pool.map(job, seeds)}
    seen = witnessed(client)
    strays = [(key, ids, at) for key, ids, at in seen if not any(at in workers.get(id, ()) for id in ids)]
    assert not strays, (strays, workers)
    for own, reserved in workers.items():
        trainers = [at for key, ids, at in seen if ids == {own} and key.startswith(training_task)]
        assert sorted(trainers) == sorted(reserved), (trainers, reserved)


if __name__ == "__main__":
    start_loopback()
    with start_cluster(4, 1) as cluster, cluster.client(default=True) as client:
        client.register_plugin(Witness())
        for seeds in ([0], [1, 2]):
            check(client, with_xgboost, "fn-", seeds)
            check(client, with_lightgbm, "_train_part-", [10 + seed for seed in seeds])
