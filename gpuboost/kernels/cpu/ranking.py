"""Runs the ranking numba kernels on a rank's threads."""

from itertools import pairwise

import numpy as np

from gpuboost.kernels.cpu import ranking_pairs
from gpuboost.kernels.ranking_structs import (
    GroupLayout,
    LambdaSums,
    PairSampling,
    PositionBias,
    RocSums,
    SortOrder,
    SwapDeltas,
)
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cpu.interruptible import InterruptibleThreads

_SERIES_STEPS = 16  # About what an exp or a log costs.


class CpuRankingKernels:
    """The ranking methods of `CpuBackend`."""

    threads: InterruptibleThreads

    def sort_groups(self, layout: GroupLayout, scores: Array, ranking: SortOrder, spare: Array) -> None:
        keys, bits = ranking.keys, scores.view(np.int32)
        numbers = np.arange(layout.rows, dtype=np.int32)
        keys[:] = np.where(bits < 0, bits & 0x7FFFFFFF, -bits)  # Both zeros are equal.
        keys <<= 32
        keys |= numbers
        for begin, end in pairwise(layout.starts.tolist()):
            keys[begin:end].sort()
        ranking.rows[:] = keys & 0x7FFFFFFF
        ranking.slots[ranking.rows] = numbers

    def add_pair_gradients(
        self,
        layout: GroupLayout,
        ranking: SortOrder,
        margins: Array,
        swaps: SwapDeltas,
        pairing: PairSampling,
        round_key: Array,
        bias: PositionBias,
        lambdas: LambdaSums,
    ) -> None:
        steps = min(pairing.partners, layout.max_size) * _SERIES_STEPS
        spans = self._divide_groups(layout, steps)
        costs = np.zeros((len(spans), *bias.costs.shape), np.int64)  # No two threads may add to one.
        shared = (layout, ranking, margins, swaps, pairing, int(round_key[0]))
        calls = [
            (*shared, bias._replace(costs=own), lambdas, *span)
            for own, span in zip(costs, spans, strict=True)
        ]
        self.threads.run(ranking_pairs.add_pair_gradients, calls)
        bias.costs[:] += costs.sum(axis=0)

    def write_pair_gradients(
        self,
        layout: GroupLayout,
        ranking: SortOrder,
        lambdas: LambdaSums,
        weights: Array,
        normalize: int,
        out: Array,
    ) -> None:
        shared = (layout, ranking, lambdas, weights, normalize, out)
        self.threads.run(
            ranking_pairs.write_pair_gradients, [(*shared, *span) for span in self._divide_groups(layout, 1)]
        )

    def count_lower_scores(self, layout: GroupLayout, scores: Array, counts: Array) -> None:
        self.threads.parallel_for(
            layout.rows, layout.max_size, ranking_pairs.count_lower_scores, layout, scores, counts
        )

    def roc_area(
        self, ranking: SortOrder, sums: RocSums, all_pairs: float, scale: float, area: Array
    ) -> None:
        scores, before = ranking.keys >> 32, sums.before_slots
        np.cumulative_sum(sums.positive[ranking.rows], include_initial=True, out=before)
        ties = np.flatnonzero(np.concatenate([[True], scores[1:] != scores[:-1], [True]]))
        outranking = np.repeat(0.5 * np.diff(before[ties]) + before[ties[:-1]], np.diff(ties))
        area[0] = np.rint(outranking * sums.negative[ranking.rows] / all_pairs * scale).astype(np.int64).sum()

    def _divide_groups(self, layout: GroupLayout, row_steps: int) -> list[tuple[int, int]]:
        groups = len(layout.starts) - 1
        return self.threads.divide(groups, row_steps * layout.rows // groups)
