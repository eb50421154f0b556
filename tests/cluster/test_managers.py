"""What scales and shuts down clusters: Dask's adaptive clusters, its HTTP API, and Dask Gateway."""

import asyncio
import json
import urllib.request
from functools import partial
from types import SimpleNamespace
from unittest.mock import AsyncMock

import cloudpickle
import dask
import pytest
from distributed import Client, LocalCluster, Scheduler, SpecCluster, Worker
from distributed.deploy.spec import ProcessInterface

import gpuboost as gb
from scheduler_plugins import plugin, policy
from scheduler_plugins.admin.accounting import StateStore
from scheduler_plugins.workers.registration import description_of
from tests.cluster.helpers import in_background, plugin_of
from tests.clusters import IN_PROCESS, eventually, http_root

pytestmark = pytest.mark.filterwarnings("ignore:Reserved a CPU worker")
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


class BatchJob(ProcessInterface):
    """Two workers that end together. The second takes longer to start than an adaptive cluster waits."""

    def __init__(self, scheduler, name):
        self.workers = [Worker(scheduler, name=f"{name}-{index}", nthreads=1, **LOOPBACK) for index in (0, 1)]
        super().__init__()

    async def start(self):
        await self.workers[0]
        self.late = asyncio.get_running_loop().call_later(0.3, asyncio.ensure_future, self.workers[1].start())
        await super().start()

    async def close(self):
        self.late.cancel()
        await asyncio.gather(*(worker.close() for worker in self.workers))
        await super().close()


class JobCluster(SpecCluster):
    def scale(self, n):
        """It counts workers, as dask-jobqueue does."""
        return super().scale(-(-n // 2))


def checks(adaptive, count):
    """Returns once the cluster has asked for its target that many more times."""
    usual, asked = adaptive.target, []
    adaptive.target = lambda: asked.append(None) or usual()
    eventually(lambda: len(asked) >= count)


def test_an_adaptive_cluster_keeps_the_whole_batch_job_of_a_reserved_worker():
    worker = {"cls": BatchJob, "options": {}, "group": ["-0", "-1"]}
    with (
        JobCluster(scheduler={"cls": Scheduler, "options": LOOPBACK}, worker=worker) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        adaptive = cluster.adapt(minimum=0, maximum=4, interval="20ms", wait_count=2)
        eventually(lambda: adaptive.state == "running")
        with gb.reserve(client, n_workers=1, timeout=60) as held:
            eventually(lambda: len(client.nthreads()) == 2)
            checks(adaptive, 10)
            assert held.run(lambda comm: comm.size) == [1]
            assert [entry for _, entry in adaptive.log] == [{"status": "up", "n": 2}]
        eventually(lambda: not client.nthreads())


def test_an_adaptive_cluster_forgets_the_workers_that_an_earlier_scheduler_knew(tmp_path, monkeypatch):
    monkeypatch.setattr(plugin, "CHECK_SECONDS", 0.02)
    monkeypatch.setattr("scheduler_plugins.workers.autoscaling._OUTAGE_SECONDS", 0)
    store = StateStore(tmp_path / "state.sqlite")
    store.set_workers([description_of(policy.Worker("tcp://127.0.0.1:1", "earlier", gpu=policy.Gpu()))])
    store.close()
    with (
        dask.config.set({"gpuboost.state-path": str(tmp_path / "state.sqlite")}),
        LocalCluster(n_workers=0, **IN_PROCESS) as local,
        Client(local, set_as_default=False) as client,
    ):
        with pytest.raises(gb.ReservationTimeout, match="1 is down"):
            gb.reserve(client, 1, timeout=0.2)
        local.adapt(maximum=1, interval="20ms")
        eventually(lambda: not gb.status(client)["gpus"])


def test_dask_jobqueues_names_are_grouped_by_job():
    jobqueue = pytest.importorskip("dask_jobqueue")
    with LocalCluster(n_workers=0, **IN_PROCESS) as local, Client(local, set_as_default=False) as client:
        gb.status(client)
        for processes in (1, 2):
            options = {"cores": 2, "memory": "1GB", "processes": processes, "scheduler_options": LOOPBACK}
            with jobqueue.SLURMCluster(**options) as slurm:  # It submits nothing until it is scaled.
                jobs = [slurm._new_worker_name(number) for number in (0, 1)]
                names = [job + suffix for job in jobs for suffix in slurm.new_spec.get("group", [""])]
            states = [SimpleNamespace(name=name, address=name) for name in names]
            groups = [plugin_of(client)._autoscaler._job_of(state) for state in states]
            assert [groups.count(group) for group in groups] == [processes] * len(names)


def test_a_worker_key_keeps_a_reserved_workers_group():
    by_parity = cloudpickle.dumps(lambda state: state.name % 2)
    with LocalCluster(n_workers=3, **IN_PROCESS) as local, Client(local, set_as_default=False) as client:
        with gb.reserve(client, workers=[0]):
            offered = client.sync(client.scheduler.workers_to_close, n=3, attribute="name", key=by_parity)
        assert list(offered) == [1]


def test_the_http_api_sees_a_reservation_and_a_request():
    def get(route):
        with urllib.request.urlopen(f"{http_root(client)}/api/v1/{route}") as answer:
            return json.load(answer)

    with (
        dask.config.set({"distributed.scheduler.http.routes": ["distributed.http.scheduler.api"]}),
        LocalCluster(n_workers=1, **IN_PROCESS) as local,
        Client(local, set_as_default=False) as client,
    ):
        with gb.reserve(client, n_workers=1):
            assert get("adaptive_target") == {"workers": 1}
            assert [get("check_idle") for _ in range(2)] == [{"idle_since": None}] * 2
        with in_background(partial(gb.reserve, client, n_workers=3, name="large")):
            eventually(lambda: gb.status(client)["pending"])
            assert get("adaptive_target") == {"workers": 3}
            assert [get("check_idle") for _ in range(2)] == [{"idle_since": None}] * 2


@pytest.mark.slow
def test_dask_gateway_grows_for_a_request_and_shuts_down_only_an_idle_cluster():
    preload = pytest.importorskip("dask_gateway.scheduler_preload")
    gateway = SimpleNamespace(token="dummy", heartbeat=AsyncMock(), shutdown=AsyncMock())

    async def serve(scheduler):
        service = preload.GatewaySchedulerService(
            scheduler, gateway=gateway, adaptive_period=0.02, idle_timeout=4
        )
        scheduler.services["gateway"] = service
        await service.adapt(maximum=8)
        return service

    async def watch_idleness():
        service.check_idle_task = asyncio.create_task(service.check_idle())
        await asyncio.sleep(1.5 * service.idle_timeout)

    with LocalCluster(n_workers=0, **IN_PROCESS) as local, Client(local, set_as_default=False) as client:
        service = client.sync(serve, local.scheduler)
        with in_background(partial(gb.reserve, client, n_workers=2)) as request:
            eventually(lambda: service.count == 2)
            local.scale(2)
            with request():
                client.sync(watch_idleness)
                assert (gateway.shutdown.await_count, service.count) == (0, 2)
        eventually(lambda: gateway.shutdown.await_count)
