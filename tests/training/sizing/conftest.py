import pytest

import gpuboost as gb
from gpuboost.cluster.client.survey import write_note
from scheduler_plugins.reservations import handler
from tests.clusters import eventually, start_cluster
from tests.submission.helpers import cancel_all_jobs


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    """Three CPU workers, which are lent to an elastic job as soon as they are idle."""
    state = tmp_path_factory.mktemp("state") / "state.sqlite"
    env = {"DASK_GPUBOOST__RESIZE_INTERVAL": "0", "DASK_GPUBOOST__STATE_PATH": str(state)}
    with start_cluster(0, plain=3, env=env) as cluster:
        with cluster.client() as client:  # A range is granted without the workers that are slow to clear.
            client.run_on_scheduler(lambda: setattr(handler, "_VACATE_SECONDS", 10))
        yield cluster


@pytest.fixture
def client(cluster):
    with cluster.client() as client:
        write_note(client, "cpu link within a host", None)
        yield client
        cancel_all_jobs(client)  # A job left by a failed test would hold the workers for good.
        eventually(lambda: not gb.status(client)["running"])


@pytest.fixture
def other(cluster):
    with cluster.client() as client:
        yield client
