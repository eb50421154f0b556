import pytest

from tests.cluster.conftest import latch, other  # noqa: F401
from tests.clusters import configure, start_cluster
from tests.faults.traps import await_gpus


@pytest.fixture(scope="package")
def cluster():
    """Three labelled workers that their nannies restart. Connections give up on a peer as soon as can be."""
    with start_cluster(0, env={"DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s"}) as cluster:
        cluster.add_workers(["GPU=1"] * 3, nanny=True)
        yield cluster


@pytest.fixture
def client(cluster):
    with cluster.client() as client:
        configure(client)
        await_gpus(client, 3)
        yield client
