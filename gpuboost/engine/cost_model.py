"""Predicts a job's time on any number of workers, and chooses how many to use.

A round is the workers' own work, which shrinks as they share the rows, plus their collectives, which do not.
At each collective, the workers also wait for the slowest of them.
`benchmarks/scaling.py` checks the model against CPU workers. For several GPUs it is a projection from one.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from gpuboost.collective.link import Link
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.boosting.quantize import GradientScaling
from gpuboost.engine.forest.params import ForestParams
from gpuboost.engine.params import CommonParams
from gpuboost.engine.tree.bin_format import choose_bin_format
from gpuboost.engine.tree.column_sampling import MAX_LEVELS_AHEAD
from gpuboost.engine.tree.histogram_pool import MAX_STATIC_DEPTH
from gpuboost.engine.tree.message_plan import HistogramSizes, MessagePlan, plan_messages
from gpuboost.kernels.exact_sum import LIMBS
from gpuboost.kernels.forest_structs import BIN_WORDS
from gpuboost.kernels.layouts import BINS
from gpuboost.kernels.structs import CANDIDATE, HISTOGRAM_BIN_BYTES

# The choice minimizes time * workers ** this, so twice the workers must be 11% faster.
_PRICE_OF_WORKERS = 0.15
LIGHTER_SHARE = 0.35  # Of a node's rows, in the child whose histogram is built.
_ROWS_IN_A_NODE = 8  # Deep levels have about one node for this many rows.
_CACHED_BINS = 8192  # In a larger histogram, adding a value takes a CPU longer with each doubling.
_ROUND_COLLECTIVES = 3  # Small ones: for the fixed point, a checksum, and whether to stop.
_THREAD_SCALING = 0.85  # Sixteen threads are about ten times as fast as one.
# The short kernels of a tree's levels leave most of a GPU idle, so the trees of different outputs grow at
# the same time, each in a lane of its own.
_MAX_LANES, _MAX_VALUES_TO_OVERLAP = 8, 1 << 28


@dataclass(frozen=True)
class Workload:
    """The size of a job, as far as it decides the job's time."""

    rows: int
    columns: int  # Bin columns: one for most features.
    bins: int  # Of one node's histogram, over all columns.
    trees: int = 1  # In a round.
    separate_outputs: int = 1  # Those that have trees of their own, which can grow at the same time.
    depth: int = 6  # 0 is no limit, here and next.
    leaves: int = 0
    density: float = 1.0  # The share of the values that sparse data stores.
    row_share: float = 1.0  # Of the rows, that a tree learns from.
    tree_share: float = 1.0  # Of the columns, that a tree samples; or a forest's node.
    level_share: float = 1.0  # Of those, that a level samples.
    has_unit_hessians: bool = False  # Whether every hessian is 1, which makes histograms smaller to send.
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
            objective = str(params.objective or ("multi:softprob" if has_classes else "reg:squarederror"))
            return replace(
                size,
                # Each output of a sketch costs about as much as a tree.
                trees=params.trees_per_round(outputs) * params.sketch_size_for(outputs, objective),
                separate_outputs=params.separate_outputs(outputs),
                leaves=params.max_leaves,
                row_share=params.subsample,
                tree_share=params.colsample_bytree,
                level_share=params.colsample_bylevel,
                has_unit_hessians=params.objective == "reg:squarederror" and not is_weighted,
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

    def filled_bins(self, nodes: float) -> float:
        """Estimate the bins of a level that hold any rows, over all its nodes and columns."""
        values = self.rows * self.row_share * self.columns * self.density
        return -nodes * self.bins * math.expm1(-values / (nodes * self.bins))


class Work(NamedTuple):
    """The things that a worker does for a tree: how many of each, or the seconds that one takes."""

    levels: float = 0
    waits: float = 0  # For the device, at each level of a tree whose size is not known ahead.
    nodes: float = 0
    rows: float = 0  # Gradients are computed, and margins updated.
    routed_rows: float = 0
    summed_rows: float = 0
    summed_values: float = 0
    uncached_values: float = 0  # `summed_values` times the doublings by which a histogram exceeds the cache.
    cleared_bins: float = 0
    scanned_bins: float = 0
    searched_bins: float = 0  # Those that hold any rows.
    packed_bins: float = 0  # Or unpacked.


@dataclass(frozen=True)
class Device:
    """The speed of one worker."""

    boosting: Work
    forest: Work
    unsampled_value: float  # What a boosted tree pays for a column that it leaves out, as a share.
    loaded_value: float  # Seconds to read a value from Parquet and bin it.
    start: float  # Seconds before any job's first round.
    connect: float  # And more, for several workers.
    # The time spent waiting for the slowest worker, as a share of a worker's own time. Each doubling of the
    # workers adds this much.
    skew: float
    is_gpu: bool

    def with_threads(self, threads: int) -> "Device":
        """Return the speed of a CPU worker that has that many threads instead of one."""
        speedup = 1 if self.is_gpu else max(threads, 1) ** _THREAD_SCALING

        def shared(seconds: Work) -> Work:
            return Work(*seconds[:3], *(one / speedup for one in seconds[3:]))

        return replace(
            self,
            boosting=shared(self.boosting),
            forest=shared(self.forest),
            loaded_value=self.loaded_value / speedup,
        )


# Fitted to one H100's times in docs/performance.md. Packing is taken to run at the speed of its memory.
GPU = Device(
    boosting=Work(
        levels=21e-6,
        waits=185e-6,
        nodes=0.25e-6,
        rows=14e-12,
        routed_rows=3.3e-12,
        summed_rows=10e-12,
        summed_values=0.65e-12,
        cleared_bins=1e-12,
        scanned_bins=9e-12,
        packed_bins=10e-12,
    ),
    forest=Work(levels=600e-6, nodes=20e-9, routed_rows=40e-12, summed_values=5e-12, searched_bins=10e-12),
    unsampled_value=0.85,
    loaded_value=2e-9,
    start=0.04,
    connect=1.0,  # Assumed, for starting NCCL.
    skew=0,  # Assumed.
    is_gpu=True,
)
# Fitted to one thread of an EPYC (Zen 3), on one worker. The costs of histograms and of split search are
# fitted to the times of those kernels alone.
CPU = Device(
    boosting=Work(
        levels=300e-6,
        nodes=2e-6,
        rows=5e-9,
        routed_rows=7e-9,
        summed_rows=5.5e-9,
        summed_values=0.85e-9,
        uncached_values=0.21e-9,
        cleared_bins=1.4e-9,
        scanned_bins=0.86e-9,
        searched_bins=6.2e-9,
        packed_bins=2.4e-9,
    ),
    forest=Work(levels=50e-6, nodes=0.4e-6, routed_rows=13e-9, summed_values=24e-9, searched_bins=1.3e-9),
    unsampled_value=0.6,
    loaded_value=20e-9,
    start=0.04,
    connect=0.02,
    skew=0.07,  # From the time that two workers idle in collectives.
    is_gpu=False,
)

# Assumed, for use until a link has been measured.
NVLINK, NETWORK, HOST_NETWORK = Link(8e-6, 350e9), Link(25e-6, 11e9), Link(300e-6, 1e9)


@dataclass(frozen=True)
class CostModel:
    """A job on workers of one kind, which are joined by one kind of link."""

    workload: Workload
    device: Device
    link: Link

    def round_seconds(self, workers: int) -> float:
        """Return the time of a boosting round, or of one tree of a forest."""
        job, device = self.workload, self.device
        if job.is_replicated and workers > 1:
            return self.round_seconds(1) / workers
        seconds = device.forest if job.forest_statistics else device.boosting
        own = sum(count * each for count, each in zip(self.work(workers), seconds, strict=True))
        waiting = own * device.skew * math.log2(workers)
        return job.trees * (own + waiting + self.exchange_seconds(workers))

    def work(self, workers: int) -> Work:
        """Count what one of the workers does for a tree."""
        job, nodes, rows = self.workload, self.workload.nodes_by_level(), self.workload.rows / workers
        if job.forest_statistics:  # No histogram is found by subtraction, and every worker searches all.
            passes, columns, shards, packed = float(len(nodes)), job.tree_share, 1, 0.0
        else:
            passes, plan = 1 + LIGHTER_SHARE * (len(nodes) - 1), self._message_plan(workers)
            columns = job.tree_share + (1 - job.tree_share) * self.device.unsampled_value
            if self.device.is_gpu:  # It may copy the sampled columns, which costs about a pass over them.
                columns = min(columns, job.tree_share * (1 + 1 / passes))
            lengths = sum(_built(count) * plan.length(depth) for depth, count in enumerate(nodes))
            shards, packed = plan.shards, lengths * (plan.shards + 1) if workers > 1 else 0
        values = rows * job.row_share * passes * job.columns * job.density * columns
        is_static = not job.leaves and 0 < job.depth <= MAX_STATIC_DEPTH
        has_lanes = self.device.is_gpu and is_static and workers == 1
        lanes = useful_lanes(job.separate_outputs, job.rows * job.columns) if has_lanes else 1
        return Work(
            levels=len(nodes) / lanes,
            waits=0 if is_static else len(nodes),
            nodes=sum(nodes),
            rows=rows,
            routed_rows=rows * len(nodes),
            summed_rows=rows * job.row_share * passes,
            summed_values=values,
            uncached_values=values * max(math.log2(job.bins * job.tree_share / _CACHED_BINS), 0),
            cleared_bins=sum(map(_built, nodes)) * job.bins,
            scanned_bins=sum(nodes) * job.bins * job.tree_share / shards,
            searched_bins=sum(map(job.filled_bins, nodes)) * job.tree_share * job.level_share / shards,
            packed_bins=packed,
        )

    def exchange_seconds(self, workers: int) -> float:
        """Return the time that one tree spends in collectives."""
        if workers == 1 or self.workload.is_replicated:
            return 0.0
        if self.workload.forest_statistics:
            return self._forest_exchange(workers)
        job, plan, link = self.workload, self._message_plan(workers), self.link
        seconds = _ROUND_COLLECTIVES * self._all_reduce(2 * LIMBS * 8, workers) / job.trees
        if not plan.holds_first_column:
            seconds += self._all_reduce(BINS * HISTOGRAM_BIN_BYTES, workers)
        nodes_per_message = plan.nodes_per_message("cuda" if self.device.is_gpu else "cpu")
        for depth, nodes in enumerate(map(_built, job.nodes_by_level())):
            messages = math.ceil(nodes / nodes_per_message)
            size = nodes * plan.node_bytes(depth) / messages
            if plan.shards == 1:
                seconds += messages * self._all_reduce(size, workers)
            else:
                seconds += messages * link.reduce_scatter(size, workers, not self.device.is_gpu)
                seconds += link.all_gather(nodes * plan.gathered_bytes, workers)
        return seconds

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

    def _all_reduce(self, size: float, workers: int) -> float:
        return self.link.all_reduce(size, workers, on_host=not self.device.is_gpu)

    def _forest_exchange(self, workers: int) -> float:
        """A level agrees on the bins that hold any rows, in a few all-reduces of bits, and sums those."""
        job, seconds = self.workload, 0.0
        for nodes in job.nodes_by_level():
            occupied = nodes * job.columns * job.tree_share * BIN_WORDS * 8
            sums = job.filled_bins(nodes) * job.tree_share * job.forest_statistics * 8
            seconds += workers.bit_length() * self._all_reduce(occupied, workers) + self._all_reduce(
                sums, workers
            )
        return seconds

    def _message_plan(self, workers: int) -> MessagePlan:
        """Plan a boosted tree's messages as the engine does, for columns of equal size."""
        job = self.workload
        levels_left = range(job.depth, 0, -1) if job.level_share < 1 and job.depth <= MAX_LEVELS_AHEAD else ()
        # A GPU sends the most that those levels could sample, and a CPU what they do.
        shares = [
            min(left * job.level_share, 1) if self.device.is_gpu else 1 - (1 - job.level_share) ** left
            for left in levels_left
        ]
        sizes = HistogramSizes(
            total_bins=job.bins,
            largest_feature=math.ceil(job.bins / job.columns),
            needed_bins=tuple(math.ceil(job.bins * job.tree_share * share) for share in shares or [1]),
            max_pairs=math.ceil(_built(job.nodes_by_level()[-1])),
            candidate_bytes=8 + CANDIDATE.itemsize,
        )
        bin_format = choose_bin_format(
            job.rows, GradientScaling(), workers, has_unit_hessians=job.has_unit_hessians
        )
        return plan_messages(sizes, bin_format, workers)


def useful_lanes(outputs: int, values: int) -> int:
    """Return how many trees one GPU should grow at once. `values` is the rows times the bin columns."""
    return min(outputs, _MAX_LANES) if values <= _MAX_VALUES_TO_OVERLAP else 1


def _built(nodes: float) -> float:
    """Return how many of a boosted level's histograms are summed from rows, and sent."""
    return max(nodes / 2, 1)
