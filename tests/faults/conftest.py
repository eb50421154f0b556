import pytest

from tests.cluster.conftest import latch, other  # noqa: F401
from tests.clusters import configure, start_cluster
from tests.faults.traps import await_gpus


@pytest.fixture(scope="package")
def cluster():
    """Three labelled workers that their nannies restart."""
    env = {
        "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s",  # The least that Dask allows.
        "DASK_DISTRIBUTED__ADMIN__LOW_LEVEL_LOG_LENGTH": "0",  # Its last messages would pass for a leak.
    }
    with start_cluster(0, env=env) as cluster:
        cluster.add_workers(["GPU=1"] * 3, nanny=True)
        yield cluster


@pytest.fixture
def client(cluster):
    with cluster.client() as client:
        configure(client)
        await_gpus(client, 3)
        yield client
