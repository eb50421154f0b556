import pytest

from gpuboost import status
from tests.cluster.conftest import latch, other  # noqa: F401
from tests.clusters import configure, eventually, start_cluster


@pytest.fixture(scope="package")
def cluster():
    with start_cluster(4, 1) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with cluster.client() as client:
        configure(client, least_run_time=0)
        yield client
        eventually(lambda: not status(client)["running"] and not status(client)["pending"])
