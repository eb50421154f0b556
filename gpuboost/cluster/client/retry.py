"""Going on with a job after it has lost workers, data or the scheduler, or has been resized."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import dask.config

from gpuboost.cluster.client.grant import ResizePending
from gpuboost.cluster.client.lease import ClientLease
from gpuboost.cluster.client.queue_status import WaitCallback
from gpuboost.cluster.client.reservation import Reservation, lease_of
from gpuboost.cluster.worker.job import PartitionLost
from gpuboost.errors import GPUBoostError, ReservationLost
from gpuboost.validation import integer
from scheduler_plugins.protocol import MAX_FAULTS_WITHOUT_PROGRESS

logger = logging.getLogger("gpuboost")

T = TypeVar("T")

# Enough for a rolling restart to catch a job on one host after another.
_MAX_PLANNED_RESTARTS_WITHOUT_PROGRESS = 20


@dataclass
class RetryStats:
    """The restarts of one job so far."""

    restarts: int = 0
    faults: int = 0  # The restarts that the job may itself have caused, by killing a worker.
    seconds_waited: float = 0.0  # In the queue, for the restarts.
    resizes: int = 0  # Of its elastic reservation. They are no restarts.


def run_with_retries(
    reservation: Reservation,
    work: Callable[[RetryStats], T],
    progress: Callable[[], int],
    on_wait: WaitCallback | None,
    stats: RetryStats | None = None,
) -> T:
    """Call `work` until it returns, again after each loss of workers, a partition or the scheduler, and after
    each preemption that requeues the job, and each resize.

    `progress` returns how far the job has come, so that repeated faults without progress can end it. If
    `stats` is given, the counts are added to it.
    """
    lease, stats, faults = lease_of(reservation), stats or RetryStats(), _FaultCounter(progress)
    with lease.surviving("fault"), lease.pinned():
        while True:
            try:
                return _through_resizes(lease, work, stats)
            except ReservationLost as error:
                grant = lease.visible_grant
                if grant.interruption is None or lease.is_abandoned or grant.released:
                    raise
                if grant.interruption == "fault" and grant.interruption_was_planned:
                    faults.count_planned(error)
                elif grant.interruption == "fault":
                    faults.count(error)
                    stats.faults += 1
                logger.warning("Reservation %s has ended: %s. The job will resume.", grant.id, grant.reason)
            except PartitionLost as error:
                faults.count(error)
            stats.restarts += 1
            if (grant := lease.visible_grant).interruption:
                start = time.perf_counter()
                lease.renew(grant, on_wait)
                stats.seconds_waited += time.perf_counter() - start


def _through_resizes(lease: ClientLease, work: Callable[[RetryStats], T], stats: RetryStats) -> T:
    """Call `work` on the newest workers, and again whenever it has stopped or was stopped for a resize."""
    while True:
        lease.repin(grant := lease.grant)
        stats.resizes = lease.resizes
        try:
            if grant.pending_resize:
                grant.pause()
            return work(stats)
        except ResizePending:
            pass
        except ReservationLost:
            if lease.visible_grant.successor is None:
                raise


def max_restarts() -> int:
    """Return the setting for how often a job may restart after faults."""
    setting = "gpuboost.max-restarts"
    return integer(0)(setting, dask.config.get(setting, 20))


class _FaultCounter:
    """Counts a job's faults, and gives up when there are too many in all, or too many without progress."""

    def __init__(self, progress: Callable[[], int]) -> None:
        self._max_restarts = max_restarts()
        self._progress = progress
        self._progress_at_faults: list[int] = []
        self._planned_by_progress: Counter[int] = Counter()

    def count_planned(self, error: GPUBoostError) -> None:
        """Count an interruption that is no fault of the job, and raise if it never gets any further."""
        self._planned_by_progress[at := self._progress()] += 1
        if self._planned_by_progress[at] > _MAX_PLANNED_RESTARTS_WITHOUT_PROGRESS:
            raise type(error)(
                f"Gave up after {self._planned_by_progress[at]} interruptions in a row. The workers' "
                f"`--lifetime` may be too short for the job to load its data. {error}"
            )

    def count(self, error: GPUBoostError) -> None:
        """Count a fault, and raise the error once there have been too many."""
        self._progress_at_faults.append(self._progress())
        in_a_row = self._progress_at_faults.count(self._progress_at_faults[-1])
        if in_a_row > MAX_FAULTS_WITHOUT_PROGRESS:
            advice = "The job may itself be the cause, by using too much memory: see the workers' logs."
            raise type(error)(f"Gave up after {in_a_row} faults in a row. {advice} {error}")
        if len(self._progress_at_faults) > self._max_restarts:
            raise type(error)(f"Gave up after {self._max_restarts} restarts (gpuboost.max-restarts). {error}")
