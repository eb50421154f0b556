"""Times the CPU engine on several workers of one host, beside the cost model's predictions.

    python -m benchmarks.scaling [--workers 1 2 4 8] [--scale 1] [--shipped]

Each worker is a process with one thread, and needs an idle core. The model gets this host's speed from other
runs, on one worker and fewer rows, and the link of each size from `measure_link`. It chooses a size by one
link alone, as the product does. Nothing is fitted to the times that it is judged on. Rounds are timed while
their job runs, since the model counts a job's start apart from them. It exits with 1 if a prediction is off
by over 25%, or the chosen size is over 15% slower than the best.
"""

import argparse
import statistics
import sys
import time
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster
from scipy.optimize import nnls

import gpuboost as gb
from benchmarks.shapes import HELD_OUT_ROWS, Shape, make_normal_rows
from benchmarks.speed.reporting import failed, print_header, print_row
from gpuboost.collective.link import Link, measure_link
from gpuboost.engine.boosting.params import parse_params
from gpuboost.engine.cost_model import CPU, HOST_NETWORK, CostModel, Device, Work, Workload
from gpuboost.runtime.cpu.threads import available_cores

SHAPES = {
    "tall": Shape(2_000_000, 28, "binary:logistic", {"device": "cpu", "nthread": 1}),
    "wide": Shape(40_000, 600, "binary:logistic", {"device": "cpu", "nthread": 1}),
}
ROUNDS, MIN_BATCHES = 16, 4  # The least of each that a job is timed for.
_MAX_ROUNDS = 100_000
_BATCH_GAP_SECONDS = 0.02  # A batch's rounds reach a callback at once, and batches 0.1 s or more apart.
CHOICE_ROUNDS = 1000  # The job for which a size is chosen is so long that loading hardly counts.
MAX_ERROR, MAX_REGRET = 0.25, 0.15

_CALIBRATION_PARTS = (2, 6)  # The rows are divided by these.
# The costs of a group get one factor, since a few runs cannot tell them apart.
_GROUPS = (
    {"rows", "routed_rows", "summed_rows", "summed_values"},
    {"uncached_values"},
    {"levels", "waits", "nodes", "cleared_bins", "scanned_bins", "searched_bins", "packed_bins"},
)


class RoundTimer:
    """A callback that times rounds from one batch to the next, and stops the job once it has enough."""

    def __init__(self) -> None:
        self._batches: list[tuple[float, int]] = []  # When each arrived, and its last round.

    def __call__(self, number: int, metrics: object) -> bool:
        now = time.perf_counter()
        if self._batches and now - self._batches[-1][0] < _BATCH_GAP_SECONDS:
            self._batches.pop()
        self._batches.append((now, number))
        return number >= ROUNDS and len(self._batches) > MIN_BATCHES

    def median_seconds(self) -> float:
        whole = self._batches[:-1]  # The stop may have cut the last one short.
        return statistics.median(
            (end - start) / (last - first) for (start, first), (end, last) in pairwise(whole)
        )


class Job(NamedTuple):
    """Rows to train on."""

    shape: Shape
    values: np.ndarray
    label: np.ndarray

    @classmethod
    def of(cls, shape: Shape, scale: float) -> "Job":
        rows = max(round(shape.rows * scale), 1000)
        return cls(shape, *make_normal_rows(replace(shape, rows=rows - HELD_OUT_ROWS), np))

    @property
    def workload(self) -> Workload:
        return Workload.of(parse_params(self.shape.all_params), *self.values.shape)

    def part(self, divisor: int) -> "Job":
        rows = len(self.label) // divisor
        return Job(self.shape, self.values[:rows], self.label[:rows])

    def round_seconds(self, client: Client, workers: int) -> float:
        """Return the median time of a round."""
        timer = RoundTimer()
        self.train(client, workers, num_boost_round=_MAX_ROUNDS, callbacks=[timer])
        return timer.median_seconds()

    def train(self, client: Client, workers: int, **options: Any) -> None:
        """Train with the rows divided equally among the workers."""
        with gb.reserve(client, n_workers=workers) as reservation:
            data = tuple(_spread(client, array, reservation.workers) for array in (self.values, self.label))
            gb.train(reservation, data, params=self.shape.all_params, progress=False, **options)


def _spread(client: Client, array: np.ndarray, workers: Any) -> da.Array:
    parts = zip(np.array_split(array, len(workers)), workers, strict=True)
    return da.concatenate(
        [
            da.from_delayed(client.scatter(part, workers=worker, hash=False), part.shape, part.dtype)
            for part, worker in parts
        ]
    )


def calibrate(client: Client, jobs: list[Job]) -> Device:
    """Scale the shipped constants to this host, by the times of one worker on parts of the rows."""
    shares = []  # Of each run's time, that the shipped constants give to each group.
    for job in (job.part(divisor) for job in jobs for divisor in _CALIBRATION_PARTS):
        work, seconds = CostModel(job.workload, CPU, HOST_NETWORK).work(1), job.round_seconds(client, 1)
        costs = dict(zip(Work._fields, np.multiply(work, CPU.boosting) / seconds, strict=True))
        shares.append([sum(costs[name] for name in group) for group in _GROUPS])
    factors = nnls(np.array(shares), np.ones(len(shares)))[0]
    print(
        "Times the shipped constants: {:.2f} for rows, {:.2f} for cache misses, {:.2f} for bins".format(
            *factors
        )
    )
    scaled = {
        name: getattr(CPU.boosting, name) * factor
        for group, factor in zip(_GROUPS, factors, strict=True)
        for name in group
    }
    return replace(CPU, boosting=Work(**scaled))


@cache
def find_link(client: Client, workers: int) -> Link:
    """Workers of one host share its memory and its kernel, so each of many has a slower link."""
    if workers == 1:
        return HOST_NETWORK  # It goes unused.
    with gb.reserve(client, n_workers=workers) as reservation:
        link = reservation.run(measure_link)[0]
    print(f"Link of {workers} workers: {link.latency * 1e6:.0f} µs, {link.bytes_per_second / 1e9:.2f} GB/s")
    return link


def judge(client: Client, name: str, job: Job, model: CostModel, counts: list[int]) -> list[str]:
    """Print a shape's table, and return the targets that it missed. The chosen size is timed too."""
    chosen = model.choose(CHOICE_ROUNDS, min(counts), max(counts))
    times = {workers: job.round_seconds(client, workers) for workers in sorted({*counts, chosen})}
    predictions = {
        workers: replace(model, link=find_link(client, workers)).round_seconds(workers) for workers in times
    }
    errors = {workers: predictions[workers] / seconds - 1 for workers, seconds in times.items()}
    rows, features = job.values.shape
    print_header(f"{name}, {rows:,} x {features}: workers", "Measured, ms a round", "Predicted", "Error")
    for workers, seconds in times.items():
        predicted = predictions[workers]
        print_row(str(workers), f"{seconds * 1e3:.1f}", f"{predicted * 1e3:.1f}", f"{errors[workers]:+.0%}")
    best = min(times, key=times.__getitem__)
    regret = times[chosen] / times[best] - 1
    print(f"\nThe model chooses {chosen}, which is {regret:.0%} slower than the best, {best}.")
    checks = {f"the time of {workers}": abs(error) <= MAX_ERROR for workers, error in errors.items()}
    return failed(name, checks | {"the choice": regret <= MAX_REGRET})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workers", nargs="+", type=int, default=[1, 2, 4, 8])
    parser.add_argument("--scale", type=float, default=1, help="the part of their rows that the shapes take")
    parser.add_argument("--shipped", action="store_true", help="use the product's constants as they are")
    options = parser.parse_args()
    most = max(options.workers)
    if min(options.workers) < 1 or not 2 <= most <= available_cores():
        parser.error(
            f"The most workers must be from 2 to the {available_cores()} cores, and the fewest 1 or more."
        )
    jobs = {name: Job.of(shape, options.scale) for name, shape in SHAPES.items()}
    size = {"n_workers": most, "threads_per_worker": 1, "memory_limit": 0}
    with LocalCluster(host="127.0.0.1", dashboard_address=None, **size) as cluster, Client(cluster) as client:
        for job in jobs.values():  # Every worker loads its kernels.
            job.train(client, most, num_boost_round=2)
        device = CPU if options.shipped else calibrate(client, list(jobs.values()))
        link, missed = find_link(client, most), []
        for name, job in jobs.items():
            missed += judge(client, name, job, CostModel(job.workload, device, link), options.workers)
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
