import pytest

import gpuboost as gb
from scheduler_plugins.jobs import attempt
from tests.cluster.latch import Latch
from tests.clusters import configure, eventually
from tests.submission.helpers import cancel_all_jobs, durable_cluster


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with durable_cluster(tmp_path_factory.mktemp("state"), 2, least_run_time=0) as cluster:
        with cluster.client() as client:  # A job's paths go unchecked if a worker is slow to answer.
            client.run_on_scheduler(lambda: setattr(attempt, "_ANSWER_SECONDS", 20))
        yield cluster


@pytest.fixture
def client(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with cluster.client() as client:
        yield client
        cancel_all_jobs(client)
        eventually(lambda: not gb.status(client)["running"] and not gb.status(client)["pending"])


@pytest.fixture
def settings(client):
    """A way to change the scheduler's settings for one test."""
    before = client.run_on_scheduler(lambda: __import__("dask").config.get("gpuboost"))
    yield lambda **changes: configure(client, **before, **changes)
    configure(client, **before)


@pytest.fixture
def latch(tmp_path):
    (folder := tmp_path / "latch").mkdir()
    yield (latch := Latch(folder))
    latch.open()
