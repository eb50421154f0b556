"""Sums a level's histograms over the ranks, and sends only what the tree can use.

Features that no level from here down samples are left out, and the bins of the others are packed into fewer
bits. Ranks add the packed words, and get the very sums that whole histograms would give.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.binning.bin_columns import BinColumns
from gpuboost.engine.tree.message_plan import MessagePlan
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.message_structs import SentBins
from gpuboost.kernels.structs import AllowedFeatures, Level, SplitBuffers
from gpuboost.runtime.arrays import Array

# A large level's nodes are built in stages, and each stage travels while the next is built. Both must take
# far longer than the latency of the further collectives.
_STAGES, _MIN_OVERLAPPED_BYTES, _MIN_OVERLAPPED_ADDITIONS = 4, 1 << 24, 1 << 28


class HistogramExchange:
    """One rank's buffers and collectives. No step allocates, or waits for a GPU.

    A feature stays in one shard for a whole tree, so its rank has the parents' sums to subtract from.
    """

    def __init__(
        self, plan: MessagePlan, nodes: int, bin_columns: BinColumns, backend: Backend, comm: Communicator
    ) -> None:
        """`nodes` is how many a message may hold."""
        self._plan, self._nodes, self._backend, self._comm = plan, nodes, backend, comm
        self.is_sharded = plan.shards > 1
        self.bytes = plan.buffer_bytes(nodes)
        self._first_column_bins = int(bin_columns.first_bin[1])
        first_bins, xp = bin_columns.first_bin[bin_columns.first_bin_columns], backend.xp
        self._sent = SentBins(
            shards=plan.shards,
            own_shard=comm.rank if self.is_sharded else 0,
            capacity=plan.length(0),
            padding=plan.padding,
            first_bins=backend.upload(first_bins.astype(np.int32)),
            bins=xp.empty((plan.shards, plan.length(0)), np.int32),
            places=xp.empty(len(first_bins) - 1, np.int32),
            lengths=xp.empty(plan.levels, np.int32),
            is_owned=xp.empty(len(first_bins) - 1, np.uint8),
        )
        self._message = xp.empty(nodes * plan.node_bytes(0) // 8, np.int64)
        self._received = xp.empty(len(self._message) // plan.shards if self.is_sharded else 0, np.int64)
        self._gathered = xp.empty(plan.sizes.max_pairs * plan.gathered_bytes // 8, np.int64)

    def choose_features(self, needed: Array) -> None:
        """Say which features each level of the next trees needs, as uint8 `[levels, features]`."""
        self._backend.list_sent_bins(needed, self._sent)

    def stages(self, level: Level, additions: float) -> int:
        """Return in how many stages to build and send a level, which takes a rank that many `additions`."""
        is_long = level.built * self._plan.node_bytes(level.depth) >= _MIN_OVERLAPPED_BYTES
        overlaps = self._backend.is_async and is_long and additions >= _MIN_OVERLAPPED_ADDITIONS
        return min(level.pairs, _STAGES) if overlaps else 1

    def sum_histograms(
        self, histograms: Array, depth: int, meanwhile: Callable[[], None] | None = None
    ) -> None:
        """Sum int64 `[slots, bins, 2]` over the ranks, for the features that this rank evaluates.

        At the root, every rank also gets the sums of the first column. `meanwhile` runs while the first
        message travels.
        """
        plan, backend, length = self._plan, self._backend, self._length(depth)
        for first in range(0, len(histograms), self._nodes):
            part = histograms[first : first + self._nodes]
            shape = len(part), plan.bin_format.words(length)
            message = self._message[: plan.shards * shape[0] * shape[1]].reshape(plan.shards, *shape)
            backend.pack_histograms(part, self._sent, length, plan.bin_format, message)
            if not depth and not plan.holds_first_column:  # After packing, or it would be summed twice.
                self._comm.reduce_in_place(part[0, : self._first_column_bins])
            shard = self._received[: message[0].size].reshape(shape) if self.is_sharded else message[0]
            send = partial(self._sum, message, shard)
            backend.run_concurrently([send, meanwhile] if meanwhile and not first else [send])
            backend.unpack_histograms(shard, self._sent, length, plan.bin_format, part)

    def owned(self, features: AllowedFeatures) -> AllowedFeatures:
        """Return the features that this rank evaluates."""
        return features._replace(in_tree=self._sent.is_owned)

    def share_best_splits(self, nodes: int, buffers: SplitBuffers) -> None:
        """Give each of a level's nodes the best of all shards' splits."""
        comm, keys = self._comm, buffers.best_split_keys[:nodes]
        best_splits = buffers.best_splits[:nodes].view(np.int64).reshape(nodes, -1)
        gathered = self._gathered[: comm.size * (nodes + best_splits.size)].reshape(comm.size, -1)
        gathered[comm.rank, :nodes], gathered[comm.rank, nodes:] = keys, best_splits.ravel()
        comm.gather_in_place(gathered)
        self._backend.pick_best_splits(gathered, keys, best_splits)

    def _length(self, depth: int) -> int:
        """A GPU has yet to draw the features, so it sends as much as any draw could need."""
        if self._backend.is_async:
            return self._plan.length(depth)
        return int(self._sent.lengths[min(depth, self._plan.levels - 1)])

    def _sum(self, message: Array, shard: Array) -> None:
        """Leave this rank's part of the sum of all ranks' messages in `shard`."""
        if self.is_sharded:
            self._comm.reduce_scatter(message, shard)
        else:
            self._comm.reduce_in_place(message)
