"""Runs the CPU kernels over threads. `ordered/kernels.py` says what each does."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from gpuboost.engine.ordered.cpu import elementary, pairs
from gpuboost.engine.ordered.kernels import Lambdas, Layout, Pairing, Ranking, Swaps
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.threads import Threads

_SERIES_STEPS = 16  # About what an exp or a log costs.


class CpuKernels:
    def __init__(self, device: Any) -> None:
        self._threads: Threads = device.threads

    def exp(self, values: Array) -> Array:
        return self._each(elementary.exp_each, values)

    def log(self, values: Array) -> Array:
        return self._each(elementary.log_each, values)

    def sort(self, layout: Layout, scores: Array, ranking: Ranking, spare: Array) -> None:
        keys, bits = ranking.keys, scores.view(np.int32)
        numbers = np.arange(layout.rows, dtype=np.int32)
        keys[:] = np.where(bits < 0, bits & 0x7FFFFFFF, -bits)  # Both zeros are equal.
        keys <<= 32
        keys |= numbers
        for begin, end in pairwise(layout.starts.tolist()):
            keys[begin:end].sort()
        ranking.rows[:] = keys & 0x7FFFFFFF
        ranking.slots[ranking.rows] = numbers

    def add_pairs(
        self,
        layout: Layout,
        ranking: Ranking,
        margins: Array,
        swaps: Swaps,
        pairing: Pairing,
        round_key: Array,
        lambdas: Lambdas,
    ) -> None:
        steps = min(pairing.partners, layout.longest) * _SERIES_STEPS
        arguments = (ranking, margins, swaps, pairing, int(round_key[0]), lambdas)
        self._over_lists(steps, pairs.add_pairs, layout, *arguments)

    def write_pairs(
        self, layout: Layout, ranking: Ranking, lambdas: Lambdas, weights: Array, damps: int, out: Array
    ) -> None:
        self._over_lists(1, pairs.write_pairs, layout, ranking, lambdas, weights, damps, out)

    def count_lower(self, layout: Layout, scores: Array, counts: Array) -> None:
        self._threads.over(layout.rows, layout.longest, pairs.count_lower, layout, scores, counts)

    def _each(self, function: Callable[..., None], values: Array) -> Array:
        out = np.empty_like(values)
        self._threads.over(len(values), _SERIES_STEPS, function, values, out)
        return out

    def _over_lists(self, row_steps: int, function: Callable[..., None], layout: Layout, *args: Any) -> None:
        lists = len(layout.starts) - 1
        self._threads.over(lists, row_steps * layout.rows // lists, function, layout, *args)
