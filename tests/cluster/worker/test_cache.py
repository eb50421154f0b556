"""How long a worker keeps a reservation's cached data."""

import asyncio
import io

import pytest

from gpuboost.cluster.worker import cache
from tests.clusters import eventually


@pytest.mark.parametrize(
    ("may_resume", "next_run", "is_kept"),
    [(False, "job.1", False), (True, "job.1", True), (True, "other", False), (True, None, False)],
    ids=["released", "resumed", "another job comes", "nobody comes"],
)
def test_cached_data_outlasts_its_reservation_only_for_the_job_that_resumes(
    may_resume, next_run, is_kept, monkeypatch
):
    monkeypatch.setattr(cache, "_LINGER_SECONDS", 0.02 if next_run != "other" else 600)
    item = io.StringIO()

    async def live():
        worker = cache.WorkerCaches()
        (await worker.open("job")).put(item)
        await worker.forget("job", may_resume)
        if next_run:
            assert ((await worker.open(next_run)).item is item) == is_kept
        if is_kept:
            await asyncio.sleep(0.1)
        else:  # The end of the loop would cancel a clearing that is late.
            await asyncio.to_thread(eventually, lambda: item.closed, seconds=10)

    asyncio.run(live())
    assert item.closed != is_kept
