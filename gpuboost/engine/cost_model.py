"""Predicts a job's time on any number of workers, and chooses how many to use.

A round is the workers' own work, which shrinks as they share the rows, plus their collectives, which do not.
`benchmarks/scaling.py` checks the model against CPU workers. For several GPUs it is a projection from one.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from gpuboost.collective.link import Link
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.forest.params import ForestParams
from gpuboost.engine.params import CommonParams
from gpuboost.kernels.layouts import BINS

# The choice minimizes time * workers ** this, so twice the workers must be 11% faster.
_PRICE_OF_WORKERS = 0.15
_LIGHTER_SHARE = 0.35  # Of a node's rows, in the child whose histogram is built.
_ROWS_IN_A_NODE = 8  # Deep levels have about one node for this many rows.
_THREAD_SCALING = 0.85  # Sixteen threads are about ten times as fast as one.


@dataclass(frozen=True)
class Workload:
    """The size of a job, as far as it decides the job's time."""

    rows: int
    columns: int  # Bin columns: one for most features.
    bins: int  # Of one node's histogram, over all columns.
    trees: int = 1  # In a round.
    depth: int = 6  # 0 is no limit, here and next.
    leaves: int = 0
    density: float = 1.0  # The share of the values that sparse data stores.
    row_share: float = 1.0  # Of the rows, that a tree learns from.
    tree_share: float = 1.0  # Of the columns, that a tree samples; or a forest's node.
    level_share: float = 1.0  # Of those, that a level samples.
    counts_rows: bool = False  # Whether every hessian is 1, which makes histograms smaller to send.
    forest_statistics: int = 0  # The sums in a bin of a forest's histogram; 0 for boosting.
    is_replicated: bool = False  # Whether each worker has all rows, and grows trees of its own.

    @classmethod
    def of(
        cls,
        params: CommonParams,
        rows: int,
        features: int,
        outputs: int = 1,
        *,
        bins: int | None = None,
        density: float = 1.0,
        is_weighted: bool = False,
        has_classes: bool = False,
    ) -> Self:
        """Describe a job. Without `bins`, every feature is taken to fill `max_bin`."""
        rows, features = max(rows, 1), max(features, 1)
        bins = bins or features * min(params.max_bin, math.ceil(rows * density) + 1)
        size = cls(rows, max(features, bins // BINS), bins, depth=params.max_depth or 0, density=density)
        if isinstance(params, BoostingParams):
            return replace(
                size,
                trees=outputs * params.num_parallel_tree,
                leaves=params.max_leaves,
                row_share=params.subsample,
                tree_share=params.colsample_bytree,
                level_share=params.colsample_bylevel,
                counts_rows=params.objective == "reg:squarederror" and not is_weighted,
            )
        if isinstance(params, ForestParams):
            draws = params.max_samples / rows if isinstance(params.max_samples, int) else params.max_samples
            return replace(
                size,
                leaves=params.max_leaf_nodes or 0,
                row_share=1 - math.exp(-(draws or 1)) if params.bootstrap else 1.0,
                tree_share=params.features_per_split(features, has_classes) / features,
                forest_statistics=outputs + (1 if has_classes else 2),
                is_replicated=params.replicate,
            )
        return replace(size, trees=outputs)

    def nodes_by_level(self) -> list[float]:
        """Estimate the nodes of each level that is searched."""
        widest = max(self.rows * self.row_share / _ROWS_IN_A_NODE, 1)
        if self.leaves:
            widest = min(widest, self.leaves / 2)
        depth = self.depth or 2 * math.ceil(math.log2(2 * widest))  # Unlimited trees are far from balanced.
        return [min(2.0**level, widest) for level in range(min(depth, 64))]


class Work(NamedTuple):
    """The things that a worker does for a tree: how many of each, or the seconds that one takes."""

    levels: float
    nodes: float
    rows: float  # Gradients are computed, and margins updated.
    routed_rows: float
    summed_rows: float
    summed_values: float
    stored_bins: float  # They are cleared, or found by subtraction.
    searched_bins: float


@dataclass(frozen=True)
class Device:
    """The speed of one worker."""

    boosting: Work
    forest: Work
    packed_bin: float  # Seconds to put a bin into a message and take it out.
    loaded_value: float  # Seconds to read a value from Parquet and bin it.
    start: float  # Seconds before any job's first round.
    connect: float  # And more, for several workers.
    is_gpu: bool

    def with_threads(self, threads: int) -> "Device":
        """Return the speed of a CPU worker that has that many threads instead of one."""
        speedup = 1 if self.is_gpu else max(threads, 1) ** _THREAD_SCALING

        def shared(seconds: Work) -> Work:
            return Work(*seconds[:2], *(one / speedup for one in seconds[2:]))

        return replace(
            self,
            boosting=shared(self.boosting),
            forest=shared(self.forest),
            packed_bin=self.packed_bin / speedup,
            loaded_value=self.loaded_value / speedup,
        )


GPU = Device(
    boosting=Work(35e-6, 0.3e-6, 16e-12, 4.3e-12, 13e-12, 0.72e-12, 2e-12, 6e-12),
    forest=Work(500e-6, 0.05e-6, 50e-12, 20e-12, 20e-12, 15e-12, 0, 10e-12),
    packed_bin=20e-12,
    loaded_value=2e-9,
    start=0.04,
    connect=1.0,
    is_gpu=True,
)
CPU = Device(
    boosting=Work(200e-6, 3e-6, 15e-9, 6e-9, 8e-9, 1.2e-9, 1.5e-9, 6e-9),
    forest=Work(1e-3, 1e-6, 30e-9, 10e-9, 10e-9, 6e-9, 0, 10e-9),
    packed_bin=4e-9,
    loaded_value=20e-9,
    start=0.04,
    connect=0.02,
    is_gpu=False,
)

# Assumed, for use until a link has been measured.
NVLINK, NETWORK, HOST_NETWORK = Link(8e-6, 350e9), Link(25e-6, 11e9), Link(300e-6, 0.5e9)


@dataclass(frozen=True)
class CostModel:
    """A job on workers of one kind, which are joined by one kind of link."""

    workload: Workload
    device: Device
    link: Link

    def round_seconds(self, workers: int) -> float:
        """Return the time of a boosting round, or of one tree of a forest."""
        job = self.workload
        if job.is_replicated and workers > 1:
            return self.round_seconds(1) / workers
        seconds = self.device.forest if job.forest_statistics else self.device.boosting
        own = sum(count * each for count, each in zip(work_of(job, workers), seconds, strict=True))
        return job.trees * (own + self.exchange_seconds(workers))

    def exchange_seconds(self, workers: int) -> float:
        """Return the time that one tree spends in collectives."""
        if workers == 1:
            return 0.0
        job = self.workload
        return sum(
            self.link.seconds(max(nodes / 2, 1) * job.bins * job.tree_share * 16, workers)
            for nodes in job.nodes_by_level()
        )

    def load_seconds(self, workers: int) -> float:
        """Return the time from having the workers to the first round, which a resized job spends again."""
        job, device = self.workload, self.device
        values = job.rows * job.columns * job.density
        seconds = device.start + values * device.loaded_value / workers
        if workers > 1:
            seconds += device.connect + (values / self.link.bytes_per_second if job.is_replicated else 0)
        return seconds

    def job_seconds(self, workers: int, rounds: int) -> float:
        """Return the time to load the rows and grow that many rounds."""
        return self.load_seconds(workers) + rounds * self.round_seconds(workers)

    def choose(self, rounds: int, least: int, most: int) -> int:
        """Return how many workers to use, from `least` to `most`: more only where they add real speed."""
        return min(
            range(least, max(least, most) + 1),
            key=lambda workers: self.job_seconds(workers, rounds) * workers**_PRICE_OF_WORKERS,
        )

    def choose_growth(self, rounds: int, workers: int, most: int) -> int:
        """Return the size for a job that runs on `workers` with `rounds` left. Growing must repay loading."""

        def price(size: int) -> float:
            loading = self.load_seconds(size) if size > workers else 0
            return (loading + rounds * self.round_seconds(size)) * size**_PRICE_OF_WORKERS

        return min(range(workers, max(workers, most) + 1), key=price)


def work_of(job: Workload, workers: int) -> Work:
    """Count what one of the workers does for a tree."""
    nodes, rows = job.nodes_by_level(), job.rows / workers
    learned, bins = rows * job.row_share, job.bins * job.tree_share
    values = job.columns * job.tree_share * job.density
    # A node's rows fill only so many bins of each column.
    filled = sum(min(count * bins, job.rows * job.row_share * values) for count in nodes)
    summed = learned * (len(nodes) if job.forest_statistics else 1 + _LIGHTER_SHARE * (len(nodes) - 1))
    return Work(
        levels=len(nodes),
        nodes=sum(nodes),
        rows=rows,
        routed_rows=rows * len(nodes),
        summed_rows=summed,
        summed_values=summed * values,
        stored_bins=sum(nodes) * bins,
        searched_bins=filled * job.level_share,
    )
