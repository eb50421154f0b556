"""The rows that cuts are taken from. They depend on positions alone, and stay on their rank."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.blocks import Block, Rows
from gpuboost.data.kernels import BinningDevice
from gpuboost.data.quantiles import WEIGHT_BITS
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of, to_host


@dataclass(frozen=True)
class Stretches:
    """Each gives one of its rows, picked by a hash so that periodic data is not sampled in step."""

    total_rows: int
    count: int  # At most `total_rows`.

    def picks_between(self, first_row: int, end_row: int, xp: ModuleType) -> Array:
        """The sampled rows of a span, counted from its start."""
        return self._picks(self._picks_before(first_row), self._picks_before(end_row), xp) - first_row

    def _picks_before(self, row: int) -> int:
        if row in (0, self.total_rows):
            return self.count if row else 0
        stretch = ((row + 1) * self.count - 1) // self.total_rows
        return stretch + int(self._picks(stretch, stretch + 1, np)[0] < row)

    def _picks(self, begin: int, end: int, xp: ModuleType) -> Array:
        numbers = xp.arange(begin, end + 1)
        bounds = numbers * self.total_rows // self.count
        mixed = numbers[1:].view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
        return bounds[:-1] + (mixed >> np.uint64(24)).view(np.int64) % (bounds[1:] - bounds[:-1])


class Sample:
    def __init__(self, rows: Rows, size: int, device: BinningDevice, comm: Communicator) -> None:
        stretches = Stretches(rows.total_rows, size)
        self._device = device
        self._picks: list[tuple[Block, Array]] = [
            (b, stretches.picks_between(b.first_row, b.first_row + b.rows, namespace_of(b.values)))
            for b in rows.blocks
        ]
        self.rows = sum(len(picked) for _, picked in self._picks)
        self.weights = (
            device.upload(self._whole_weights(comm))
            if rows.is_weighted
            else device.xp.ones(self.rows, np.int64)
        )

    def values(self, features: np.ndarray) -> Array:
        """float32 `[rows, features]` on the device."""
        values = self._device.xp.empty((self.rows, len(features)), np.float32)
        begin = 0
        for block, picked in self._picks:
            gathered = block.values[picked[:, None], namespace_of(picked).asarray(features)]
            values[begin : begin + len(picked)] = self._device.upload(gathered)
            begin += len(picked)
        return values

    def _whole_weights(self, comm: Communicator) -> np.ndarray:
        pieces = [
            to_host(block.weight[picked if is_on_gpu(block.weight) else to_host(picked)])
            for block, picked in self._picks
            if block.weight is not None
        ]
        weights = np.concatenate([np.empty(0), *pieces])
        heaviest = max(comm.allgather(float(weights.max(initial=0)))) or 1.0
        return np.ceil(weights / heaviest * (2**WEIGHT_BITS - 1)).astype(np.int64)
