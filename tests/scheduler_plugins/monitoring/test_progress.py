import math
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpuboost as gb
from gpuboost.cluster import ProgressUpdate, reporting_progress
from scheduler_plugins import protocol
from scheduler_plugins.dask_internals import send_on_stream
from scheduler_plugins.progress import ProgressEstimator
from scheduler_plugins.workers.nvml import GpuReading, read_gpu
from tests.clusters import eventually
from tests.samples import numeric_rows
from tests.scheduler_plugins import fake_nvml
from tests.scheduler_plugins.monitoring.names import EVALS
from tests.scheduler_plugins.sharing.test_commands import command
from tests.scheduler_plugins.workers.test_gpu_health import host  # noqa: F401


def progress_of(client):
    return next((job["progress"] for job in gb.status(client)["running"]), None)


def test_status_shows_the_rounds_and_metrics_of_a_job_until_it_ends(cluster, client):
    data, scores, enough = numeric_rows(100, 2), {}, []

    def note(round, metrics):
        scores[round + 1] = metrics["<u>\n\x1b[31m"]["rmse"]
        return bool(enough)

    options = {"params": {"device": "cpu", "eta": 0.001}, "num_boost_round": 10**8, "progress": False}
    with ThreadPoolExecutor(1) as pool, gb.reserve(client, 1) as held:
        job = pool.submit(gb.train, held, data, evals={"<u>\n\x1b[31m": data}, callbacks=[note], **options)
        seen = eventually(lambda: (now := progress_of(client)) and now["seconds_left"] and now, seconds=200)
        shown = command(cluster, "status")
        enough.append(True)
        job.result()
        eventually(lambda: progress_of(client) is None)
    assert (seen["phase"], seen["total"], seen["unit"]) == ("training", 10**8, "rounds")
    assert seen["metrics"] == {r"<u>\n\x1b[31m-rmse": scores[seen["done"]]}
    assert r"/100000000 rounds  <u>\n\x1b[31m-rmse " in shown
    assert "\x1b" not in shown


def test_the_outermost_job_speaks_and_is_asked_only_once_a_beat(client):
    calls, start = [], time.monotonic()

    def search():
        calls.append(time.monotonic())
        return ProgressUpdate("searching", len(calls), 40, "fits", {EVALS: math.nan})

    with (
        gb.reserve(client, 1) as held,
        reporting_progress(held, search),
        reporting_progress(held, lambda: ProgressUpdate("training", 1, 2, "rounds")),
    ):
        seen = eventually(lambda: (now := progress_of(client)) and now["done"] >= 3 and now)
    assert (seen["unit"], seen["metrics"]) == ("fits", {r"<u>\n\x1b[31m\ud800": None})
    # Not from the first call, which may come late in its beat.
    assert all(at - start >= 0.995 * beats * protocol.BEAT_SECONDS for beats, at in enumerate(calls, 1))


def test_a_client_cannot_report_for_another(cluster, client):
    note = ProgressUpdate("training", 1, 2, "rounds").as_message()
    with gb.reserve(client, 1) as held, cluster.client() as other:
        send_on_stream(other, {"op": protocol.BEAT, "progress": {held.id: note, "gone": note}})
        assert other.submit(abs, -1).result() == 1  # It follows on the same stream.
        assert progress_of(client) is None


@pytest.mark.parametrize("wrong", [{"done": -1}, {"total": "9"}, {"unit": "a\nb"}, {"metrics": [1]}])
def test_a_note_that_makes_no_sense_counts_as_none(wrong):
    progress, note = ProgressEstimator(), ProgressUpdate("training", 1, 2, "rounds").as_message()
    progress.update(note, 0)
    progress.update(note | wrong, 1)
    assert progress.latest is None


def test_the_time_left_follows_the_pace_since_the_first_step_of_this_phase():
    def left(now, phase, done):
        progress.update(ProgressUpdate(phase, done, 100, "trees").as_message(), now)
        return progress.latest["seconds_left"]

    progress = ProgressEstimator()
    assert [left(0, "training", 0), left(50, "training", 10), left(60, "training", 30)] == [None, None, 35]
    assert [left(70, "loading", 30), left(500, "training", 40), left(501, "training", 50)] == [None, None, 5]


def test_of_many_long_names_the_last_few_are_sent():
    sent = ProgressUpdate("training", 1, 2, "rounds", {f"{'x' * 999}{i}": i for i in range(99)}).as_message()
    assert list(sent["metrics"].values()) == list(range(91, 99))
    assert {len(name) for name in sent["metrics"]} == {256}


def test_a_reading_has_what_nvml_says_and_no_more(host):  # noqa: F811
    host.set("GPU-abbb", utilisation=37, hidden_bytes=5)
    host.set("MIG-dddd", hidden_bytes=7)
    host.set("GPU-aaaa", error=fake_nvml.NVML_ERROR_GPU_IS_LOST)
    assert read_gpu("GPU-abbb") == GpuReading(index=1, utilisation=0.37, memory_used=5)
    assert read_gpu("MIG-dddd") == GpuReading(memory_used=7)
    assert read_gpu("GPU-aaaa") == GpuReading()


@pytest.mark.gpu
def test_a_reading_of_a_real_gpu_sees_its_work_and_its_memory():
    import cupy

    from scheduler_plugins.workers.nvml import visible_gpu

    def is_busy():
        for _ in range(200):
            cupy.add(held, 1, out=held)
        cupy.cuda.Device().synchronize()
        return 0.3 < read_gpu(uuid).utilisation <= 1

    uuid, held = visible_gpu().uuid, cupy.zeros(2**28, "float32")
    eventually(is_busy)
    assert held.nbytes <= read_gpu(uuid).memory_used <= visible_gpu().memory
    assert read_gpu(uuid).index >= 0
