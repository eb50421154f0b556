"""The sizes of the messages in which ranks sum a tree's histograms. Only sizes count, so all ranks agree.

Narrow data takes an all-reduce a level. On wide data, a reduce-scatter gives each rank the sums of one shard
of the features, and an all-gather shares the best splits: two collectives, but about half the bytes.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpuboost.data.binning.bin_columns import BinColumns
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.tree.bin_format import WIDEST_FORMAT
from gpuboost.engine.tree.column_sampling import max_needed_features
from gpuboost.kernels.message_structs import BinFormat
from gpuboost.kernels.structs import CANDIDATE, HISTOGRAM_BIN_BYTES

# For each built node. With less, the second collective's latency costs more than a fast link saves.
_MIN_SAVED_BYTES = 1 << 19
_MAX_SHARDED_PAIRS = 1 << 12  # Every rank keeps room for all ranks' splits of the widest level.
# A larger level is sent in several messages, each long enough to fill any link. On a CPU they are smaller,
# so that a message can stay in the cache between being packed and being sent.
_MAX_MESSAGE_BYTES = {"cuda": 1 << 27, "cpu": 1 << 23}


@dataclass(frozen=True)
class HistogramSizes:
    """What the messages' sizes depend on, other than the number of ranks."""

    total_bins: int
    largest_feature: int  # Its bins.
    needed_bins: tuple[int, ...]  # At most, for each level. The last also stands for all deeper ones.
    max_pairs: int  # In any level.
    candidate_bytes: int  # Of one node's best split and its key.

    @classmethod
    def of(cls, bin_columns: BinColumns, params: BoostingParams, rows: int, features: int = 0) -> Self:
        """`features` is how many are sampled from, unless all."""
        bins = np.diff(bin_columns.first_bin[bin_columns.first_bin_columns])
        of_largest = np.sort(bins)[::-1].cumsum()
        counts = max_needed_features(features or len(bins), params)
        widest = min(2 ** min(params.max_depth or 64, 64) // 4, rows // 2, params.max_leaves or rows)
        return cls(
            total_bins=bin_columns.total_bins,
            largest_feature=int(of_largest[0]),
            needed_bins=tuple(int(of_largest[count - 1]) for count in counts),
            max_pairs=max(widest, 1),
            candidate_bytes=8 + CANDIDATE.itemsize * bin_columns.max_per_categorical,
        )


@dataclass(frozen=True)
class MessagePlan:
    """The largest messages that a tree can need. A CUDA graph always sends those."""

    sizes: HistogramSizes
    bin_format: BinFormat
    shards: int  # The number of ranks for a reduce-scatter, and 1 for an all-reduce.

    @property
    def levels(self) -> int:
        """The number of levels that may differ in their features."""
        return len(self.sizes.needed_bins)

    @property
    def padding(self) -> int:
        return self.sizes.largest_feature - 1 if self.shards > 1 else 0

    @property
    def holds_first_column(self) -> bool:
        """Whether every rank is sure to get the first column's sums, from which it makes the root."""
        return self.shards == 1 and self.sizes.needed_bins[-1] == self.sizes.total_bins

    def length(self, depth: int) -> int:
        """Return the most places that a level sends of a shard's list."""
        level = min(depth, self.levels - 1)
        bins = self.sizes.needed_bins[level]
        if self.shards == 1:
            return bins
        return bins // self.shards + (self.levels - level) * (self.padding + 1)  # Each run is rounded up.

    def node_bytes(self, depth: int) -> int:
        """Return the most bytes that a built node adds to a level's message."""
        return 8 * self.shards * self.bin_format.words(self.length(depth))

    @property
    def gathered_bytes(self) -> int:
        """The size of all ranks' best splits of one sibling pair."""
        return 2 * self.shards * self.sizes.candidate_bytes if self.shards > 1 else 0

    def buffer_bytes(self, nodes: int) -> int:
        """Return a rank's memory for the lists, and for messages of that many nodes."""
        received = self.node_bytes(0) // self.shards if self.shards > 1 else 0
        lists, gathered = 4 * self.shards * self.length(0), self.sizes.max_pairs * self.gathered_bytes
        return lists + gathered + nodes * (self.node_bytes(0) + received)

    def nodes_per_message(self, device: str, spare_bytes: int = 1 << 62) -> int:
        """Return how many nodes to send at once, which is at least one."""
        fixed = self.buffer_bytes(0)
        fitting = (spare_bytes - fixed) // (self.buffer_bytes(1) - fixed)
        return max(1, min(fitting, _MAX_MESSAGE_BYTES[device] // self.node_bytes(0), self.sizes.max_pairs))


def plan_messages(sizes: HistogramSizes, bin_format: BinFormat, ranks: int) -> MessagePlan:
    """Choose between an all-reduce and a reduce-scatter."""
    whole = MessagePlan(sizes, bin_format, 1)
    sharded, last = replace(whole, shards=ranks), whole.levels - 1
    saved = (ranks - 1) * (sizes.total_bins / ranks - sharded.padding) * HISTOGRAM_BIN_BYTES
    is_wide = saved >= _MIN_SAVED_BYTES and sizes.max_pairs <= _MAX_SHARDED_PAIRS
    is_smaller = sharded.node_bytes(last) + sharded.gathered_bytes < 2 * whole.node_bytes(last)
    return sharded if is_wide and is_smaller else whole


def estimate_message_memory(
    bin_columns: BinColumns, params: BoostingParams, rows: int, device: str, ranks: int
) -> int:
    """Return the bytes that a rank's messages take beside its histograms, whatever the gradients are."""
    if ranks == 1:
        return 0
    plan = plan_messages(HistogramSizes.of(bin_columns, params, rows), WIDEST_FORMAT, ranks)
    return plan.buffer_bytes(plan.nodes_per_message(device))
