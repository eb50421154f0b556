"""The cost model applied to a cluster: its measured links, its hosts, and the times that a job has seen."""

import math
import time
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import Any

import numpy as np
from distributed import Client

from gpuboost.cluster import Reservation, WorkerContext, hosts_of, run_job
from gpuboost.cluster.client.survey import read_note, write_note
from gpuboost.collective.link import Link, measure_link
from gpuboost.engine.cost_model import CPU, GPU, HOST_NETWORK, NETWORK, NVLINK, CostModel, Device
from gpuboost.engine.learner import Learner
from gpuboost.kernels.devices import require_device

_LINK_LIFETIME_SECONDS = 3600  # So that one measurement on a busy network does not decide for long.
_AT_BEST, _AT_WORST = 4, 1 / 16  # The speed of an unmeasured link, over that of the assumed one.
_LIKELY_ROUNDS = 500  # Of a job with early stopping, whose limit on rounds says little.


class Links:
    """A cluster's links for one device: that within a host, and that between hosts.

    The scheduler keeps each measurement for the jobs of all clients.
    """

    def __init__(self, client: Client, device: str) -> None:
        self._client, self._device = client, device
        self._measured: dict[bool, Link | None] = {}

    def measured(self, across_hosts: bool) -> Link | None:
        if across_hosts not in self._measured:
            self._measured[across_hosts] = _fresh_link(read_note(self._client, self._name(across_hosts)))
        return self._measured[across_hosts]

    def assumed(self, across_hosts: bool, speedup: float = 1) -> Link:
        link = HOST_NETWORK if self._device == "cpu" else NETWORK if across_hosts else NVLINK
        return Link(link.latency / speedup, link.bytes_per_second * speedup)

    def likely(self, across_hosts: bool) -> Link:
        return self.measured(across_hosts) or self.assumed(across_hosts)

    def at_best(self, across_hosts: bool) -> Link:
        """A link gets measured only by a job that tries it, so one that is unknown is taken to be good."""
        return self.measured(across_hosts) or self.assumed(across_hosts, _AT_BEST)

    def at_worst(self) -> Link:
        """Return a slow network. A job that would not mind even this one need measure nothing."""
        return self.assumed(across_hosts=True, speedup=_AT_WORST)

    def measure(self, reservation: Reservation) -> None:
        """Measure the link between the reserved workers, unless its kind has been measured lately."""
        across_hosts = spans_hosts(reservation)
        if len(reservation.workers) > 1 and not self.measured(across_hosts):
            self.record(across_hosts, run_job(reservation, partial(_measure, self._device), []).results[0])

    def record(self, across_hosts: bool, link: Link) -> None:
        self._measured[across_hosts] = link
        write_note(self._client, self._name(across_hosts), [*astuple(link), time.time()])

    def _name(self, across_hosts: bool) -> str:
        return f"{self._device} link {'between hosts' if across_hosts else 'within a host'}"


def _measure(device: str, context: WorkerContext) -> Link:
    if device == "cpu":
        return measure_link(context.comm, np)
    require_device(device)
    import cupy

    try:
        return measure_link(context.comm, cupy)
    finally:
        cupy.get_default_memory_pool().free_all_blocks()


def _fresh_link(note: Any) -> Link | None:
    """Return the link that a note describes, unless it is old. Any client may have written it."""
    match note:
        case [float(latency), float(bandwidth), float(measured_at)]:
            is_fresh = abs(time.time() - measured_at) < _LINK_LIFETIME_SECONDS
            if is_fresh and 0 <= latency < math.inf and 0 < bandwidth < math.inf:
                return Link(latency, bandwidth)
    return None


def spans_hosts(reservation: Reservation) -> bool:
    return len(set(hosts_of(reservation))) > 1


def device_speed(device: str, threads: int) -> Device:
    return GPU if device == "cuda" else CPU.with_threads(threads)


def likely_rounds_left(learner: Learner, done: int = 0) -> int:
    """With early stopping, a job that has come far is taken to go as far again."""
    left = learner.rounds - done
    return min(left, max(done, _LIKELY_ROUNDS - done)) if learner.early_stopping_rounds else left


@dataclass(frozen=True, kw_only=True)
class JobCost(CostModel):
    """A job on a cluster. `link` joins up to `per_host` workers, and `network` joins more."""

    network: Link
    per_host: int
    # What a running job has measured: a round's seconds by the number of workers, the latest last, and how
    # much longer than predicted a start takes.
    round_times: Mapping[int, float] = field(default_factory=dict)
    further_load_seconds: float = 0.0

    def round_seconds(self, workers: int) -> float:
        if workers in self.round_times:
            return self.round_times[workers]
        seconds = self._on(workers).round_seconds(workers)
        if not self.round_times:
            return seconds
        *_, latest = self.round_times
        return seconds * self.round_times[latest] / self._on(latest).round_seconds(latest)

    def load_seconds(self, workers: int) -> float:
        return self._on(workers).load_seconds(workers) + self.further_load_seconds

    def _on(self, workers: int) -> CostModel:
        return CostModel(self.workload, self.device, self.network if workers > self.per_host else self.link)


@dataclass(frozen=True, kw_only=True)
class SearchCost(JobCost):
    """A search, whose fits run side by side on groups of workers that each load all rows."""

    fits: int
    workers_per_fit: int

    def job_seconds(self, workers: int, rounds: int) -> float:
        turns = math.ceil(self.fits / max(workers // self.workers_per_fit, 1))
        return super().job_seconds(min(workers, self.workers_per_fit), turns * rounds)
