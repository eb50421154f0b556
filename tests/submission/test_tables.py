"""Jobs that read a Delta table on S3, while it is being written to."""

import json
import pickle
import traceback

import dask.config
import pytest

import gpuboost as gb
from tests.cluster.latch import Latch
from tests.clusters import eventually, http_root, start_cluster
from tests.data.io.reading import fit, sample
from tests.data.io.stores import SECRET, s3_store
from tests.scheduler_plugins.monitoring.fetching import fetch

pytestmark = pytest.mark.slow

ROWS, LATER = sample(), sample(seed=1)
TRAINING = {"label": "y", "params": {"max_depth": 3, "device": "cpu"}, "num_boost_round": 6}


def interrupted(reservation, url, options, latch):
    """Train, and the first time wait in round 2 until the test has preempted the job."""

    def pause(round, metrics):
        if round == 2 and not latch.arrivals():
            latch.hold()

    return gb.train(
        reservation, url, filters=[("id", ">", 4)], storage_options=options, callbacks=[pause], **TRAINING
    )


def stored_files(dask_scheduler, id):
    return set(dask_scheduler.plugins["gpuboost"]._jobs.get(id).record.files)


def test_jobs_keep_their_version_and_show_no_secret(tmp_path):
    deltalake, latch = pytest.importorskip("deltalake"), Latch(tmp_path)
    settings = {"STATE_PATH": str(tmp_path / "state.sqlite"), "LEAST_RUN_TIME": "0"}
    env = {f"DASK_GPUBOOST__{name}": value for name, value in settings.items()}
    with (
        s3_store() as store,
        start_cluster(2, env=env, dashboard="") as cluster,
        cluster.client() as client,
        dask.config.set({"gpuboost.checkpoint-interval": "0.1s"}),
    ):
        url, options = store.folder(), store.options
        deltalake.write_deltalake(url, ROWS, storage_options=store.delta_options)
        resumed = gb.submit(client, interrupted, url, options, latch, n_gpus=2, preemptible=True)
        eventually(lambda: "checkpoint-0" in client.run_on_scheduler(stored_files, id=resumed.id), 120)
        latch.await_arrivals(1)
        table = deltalake.DeltaTable(url, storage_options=store.delta_options)
        queued = gb.submit(client, gb.train, table, n_gpus=2, **TRAINING)
        failing = gb.submit(client, gb.train, f"{url}-absent", storage_options=options, **TRAINING)
        with gb.reserve(client, 2, priority=1):
            deltalake.write_deltalake(url, LATER, mode="overwrite", storage_options=store.delta_options)

        assert resumed.result(180).fingerprint == fit(ROWS[5:], 6).fingerprint
        assert "resumes with its version 0" in resumed.logs()
        assert queued.result(180).fingerprint == fit(ROWS, 6).fingerprint
        with pytest.raises(gb.DataError, match="does not exist") as caught:
            failing.result(180)

        pages = (
            "reservations",
            "reservations/snapshot.json",
            "info/main/logs.html",
            "info/main/workers.html",
        )
        keys = client.run_on_scheduler(lambda dask_scheduler: repr(list(dask_scheduler.transition_log)))
        shown = [fetch(f"{http_root(client)}/{page}") for page in pages]
        shown += [keys, cluster.log(), json.dumps([gb.jobs(client), gb.status(client)], default=repr)]
        shown += [f"{job.logs()} {job.status()}" for job in (resumed, queued, failing)]
        shown += [*traceback.format_exception(caught.value), repr(pickle.dumps(resumed.result()))]
    assert "gpuboost" in keys
    assert not [text for text in shown if SECRET in text]
