"""Rows cut into lists, which can be sorted by a score and summed without regard to order."""

import numpy as np

from gpuboost.engine.device import Device
from gpuboost.engine.ordered.kernels import Layout, Ranking, kernels_for
from gpuboost.runtime.arrays import Array, namespace_of

ONE = 2.0**56  # In fixed point, so a sum must stay below 128.


def fixed(values: Array, scale: Array | float = ONE) -> Array:
    return namespace_of(values).rint(values * scale).astype(np.int64)


class Lists:
    """An array "by slot" is in the order of the last `sort`. No list is empty, and nothing here waits."""

    def __init__(self, starts: np.ndarray, device: Device) -> None:
        """`starts` is int64 `[lists + 1]`, on the host."""
        xp, rows, sizes = device.xp, int(starts[-1]), np.diff(starts)
        self.xp, self.kernels, self.count = xp, kernels_for(device), len(sizes)
        self.starts, self.sizes = device.upload(np.ascontiguousarray(starts)), device.upload(sizes)
        list_of = xp.searchsorted(self.starts[1:], xp.arange(rows), side="right").astype(np.int32)
        self.layout = Layout(rows, int(sizes.max()), self.starts, list_of)
        self.ranking = Ranking(xp.empty(rows, np.int64), xp.empty(rows, np.int32), xp.empty(rows, np.int32))
        self._spare = xp.empty(rows, np.int64)

    def sort(self, scores: Array) -> Array:
        """The row in each slot, until the next sort. Allocates nothing on a GPU."""
        self.kernels.sort(self.layout, scores, self.ranking, self._spare)
        return self.ranking.rows

    def places(self) -> Array:
        """Each slot's place in its list, from 0."""
        return self.xp.arange(self.layout.rows) - self.spread(self.starts[:-1])

    def ties(self) -> tuple[Array, Array]:
        """By slot, where the slots with its score begin and end."""
        rising = (self.layout.list_of.astype(np.int64) << 32) + (self.ranking.keys >> 32)
        return self.xp.searchsorted(rising, rising), self.xp.searchsorted(rising, rising, side="right")

    def spread(self, by_list: Array) -> Array:
        """Something that broadcasts to each slot its list's value."""
        return by_list if self.count == 1 else by_list[self.layout.list_of]

    def prefix(self, whole: Array) -> Array:
        """The int64 sums before each slot and after the last. They may wrap, which differences undo."""
        sums = self.xp.zeros(len(whole) + 1, np.int64)
        self.xp.cumsum(whole.view(np.uint64), out=sums[1:].view(np.uint64))
        return sums

    def running(self, whole: Array) -> Array:
        """The sums of int64 values within each list, down to each slot."""
        sums = self.prefix(whole)
        return sums[1:] - self.spread(sums[self.starts[:-1]])

    def totals(self, whole: Array) -> Array:
        """Each list's sum of int64 values."""
        if self.count == 1:
            return whole.sum(keepdims=True)
        ends = self.prefix(whole)[self.starts]
        return ends[1:] - ends[:-1]

    def sums(self, fractions: Array) -> Array:
        """Each list's sum of float64 values, taken in fixed point."""
        return self.totals(fixed(fractions)) / ONE
