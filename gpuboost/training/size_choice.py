"""`n_gpus="auto"`: how many workers hold a job's data, and how many more add speed."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distributed import Client

from gpuboost.cluster.client.request import build_request
from gpuboost.cluster.client.survey import ClusterSurvey, survey_cluster
from gpuboost.collective.link import Link
from gpuboost.engine.job import Job
from gpuboost.engine.job_size import DataShape, JobSize
from gpuboost.runtime.arrays import format_bytes
from gpuboost.training.costs import JobCost, Links, SearchCost, device_speed, likely_rounds_left

_MIN_SAVED_SECONDS = 1.0  # Less is no reason to take a further worker.
_GPU_OVERHEAD_BYTES = 1 << 30  # For CUDA, NCCL and kernels.
_USABLE_OF_MEMORY_LIMIT = 0.65  # Beyond about this, Dask spills.
_MAX_WORKERS = 4096


@dataclass(frozen=True)
class Demand:
    """The work that workers are chosen for: one job, or a search of that many fits like it."""

    job: Job
    fits: int | None = None
    workers_per_fit: int | None = None


@dataclass(frozen=True)
class SizeChoice:
    """A job needs `least` workers to hold its data, and up to `most` add speed."""

    least: int
    most: int
    reason: str
    is_paged: bool = False  # Whether no number would hold the data.

    def describe(self, wants_gpus: bool, granted: int) -> str:
        """Return the text of `Report.sizing`."""
        noun = ("GPU" if wants_gpus else "CPU worker") + ("s" if self.most > 1 else "")
        fewer = f" It started on {granted}, as no more were to be had." if granted < self.most else ""
        return f"Chose {self.most} {noun}. {self.reason}{fewer}"


class SizeChooser:
    """Applies the memory estimates and the cost model to one job on one cluster."""

    def __init__(self, client: Client, request: Mapping[str, Any], wants_gpus: bool, device: str) -> None:
        self.links, self.wants_gpus = Links(client, device), wants_gpus
        self._client, self._request, self._device = client, build_request(None, None, dict(request)), device
        self.proven_least = 1  # Loading has shown that fewer cannot hold the data.
        self.max_per_host = _MAX_WORKERS  # Lower once a grant has had no more on its first host.
        self.survey = self.look()

    def look(self) -> ClusterSurvey:
        self.survey = survey_cluster(self._client, self._request, self.wants_gpus)
        return self.survey

    def choose(self, demand: Demand, shapes: Sequence[DataShape], max_ranks: int | None) -> SizeChoice:
        """Choose for data of those shapes, whose rows at most `max_ranks` can share."""
        size = JobSize.guess(demand.job, shapes)
        limit, workers = min(max_ranks or _MAX_WORKERS, _MAX_WORKERS), len(self.survey.workers)
        fewest = max(size.fewest_ranks(self._device, self._memory(demand), limit), self.proven_least)
        data = _describe_data(shapes[0])
        if fewest > limit and not demand.workers_per_fit:
            most = max(min(limit, workers), 1)
            return SizeChoice(1, most, f"{data} must be paged on any number.", is_paged=True)
        least, available = demand.workers_per_fit or fewest, workers if demand.fits else min(workers, limit)
        cost, rounds = self._cost(demand, size, least), likely_rounds_left(demand.job.learner)
        most = cost.choose(rounds, least, available)
        if cost.job_seconds(least, rounds) - cost.job_seconds(most, rounds) < _MIN_SAVED_SECONDS:
            most = least
        reasons = [f"{data} can be held by {_workers(fewest)} without paging."]
        compared = sorted({least, most, max(most, min(2 * most, available))})
        times = ", ".join(f"{_seconds(cost.job_seconds(one, rounds))} on {_workers(one)}" for one in compared)
        if demand.fits:
            reasons.append(f"Side by side, {demand.fits:,} fits should take {times}.")
        elif compared[-1] > 1:
            reasons.append(f"Over {self._describe_link(cost, compared[-1])}, it should take {times}.")
        if most >= available:
            reasons.append(
                "It has no more partitions." if available < workers else "The cluster has no more."
            )
        return SizeChoice(least, most, " ".join(reasons))

    def _cost(self, demand: Demand, size: JobSize, least: int) -> JobCost:
        workers = self.survey.workers
        link_of = self.links.likely if demand.fits else self.links.at_best
        per_host = min(self.survey.per_host, self.max_per_host)
        threads = demand.job.learner.params.nthread
        if threads <= 0:
            threads = statistics.median_low(one.threads for one in workers) if workers else 1
        job = size.workload, device_speed(self._device, threads), link_of(False)
        if demand.fits:
            return SearchCost(
                *job, network=link_of(True), per_host=per_host, fits=demand.fits, workers_per_fit=least
            )
        return JobCost(*job, network=link_of(True), per_host=per_host)

    def _memory(self, demand: Demand) -> float:
        """Return about what a typical worker lets the job use. Loading shows whether that was too much."""
        workers = self.survey.workers
        if self._device == "cuda":
            known = [one.gpu_memory - _GPU_OVERHEAD_BYTES for one in workers if one.gpu_memory]
        else:
            known = [int(one.memory_limit * _USABLE_OF_MEMORY_LIMIT) for one in workers if one.memory_limit]
        typical = statistics.median_low(known) if known else math.inf
        return min(typical, demand.job.learner.params.memory_limit or math.inf)

    def _describe_link(self, cost: JobCost, workers: int) -> str:
        across_hosts = workers > cost.per_host
        link: Link = cost.network if across_hosts else cost.link
        known = "measured at" if self.links.measured(across_hosts) else "not measured; at best"
        where = "between hosts" if across_hosts else "within a host"
        speed = format_bytes(int(link.bytes_per_second))
        return f"the link {where} ({known} {speed}/s and {link.latency * 1e6:,.0f} \N{MICRO SIGN}s)"


def _workers(count: int) -> str:
    return "1 worker" if count == 1 else f"{count} workers"


def _seconds(seconds: float) -> str:
    return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:,.0f} s"


def _describe_data(shape: DataShape) -> str:
    rows = "One partition" if shape.rows is None else f"About {shape.rows:,} rows"
    return f"{rows} of {shape.features:,} features"
