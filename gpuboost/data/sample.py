"""The rows from which quantiles are taken. They depend on positions alone, and stay on their rank."""

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.blocks import Rows
from gpuboost.data.kernels import BinningDevice
from gpuboost.data.quantiles import WEIGHT_BITS
from gpuboost.runtime.arrays import Array, namespace_of, to_host


def sample_positions(total_rows: int, size: int) -> np.ndarray:
    """One row from each of `size` equal stretches; hashed, so that periodic data is not sampled in step."""
    if total_rows <= size:
        return np.arange(total_rows)
    bounds = np.arange(size + 1) * total_rows // size
    mixed = np.arange(1, size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return bounds[:-1] + (mixed >> np.uint64(24)).astype(np.int64) % np.diff(bounds)


class Sample:
    def __init__(self, rows: Rows, size: int, device: BinningDevice, comm: Communicator) -> None:
        positions = sample_positions(rows.total_rows, size)
        self._device = device
        self._picks = []
        for block in rows.blocks:
            begin, end = np.searchsorted(positions, [block.first_row, block.first_row + block.rows])
            self._picks.append((block, positions[begin:end] - block.first_row))
        self.rows = sum(len(picked) for _, picked in self._picks)
        self.weights = device.upload(
            self._whole_weights(comm) if rows.is_weighted else np.ones(self.rows, int)
        )

    def values(self, features: np.ndarray) -> Array:
        """float32 `[rows, features]` on the device."""
        values = self._device.xp.empty((self.rows, len(features)), np.float32)
        begin = 0
        for block, picked in self._picks:
            xp = namespace_of(block.values)
            gathered = block.values[xp.asarray(picked)[:, None], xp.asarray(features)]
            values[begin : begin + len(picked)] = self._device.upload(gathered)
            begin += len(picked)
        return values

    def _whole_weights(self, comm: Communicator) -> np.ndarray:
        pieces = [
            to_host(b.weight[namespace_of(b.weight).asarray(p)])
            for b, p in self._picks
            if b.weight is not None
        ]
        weights = np.concatenate([np.empty(0), *pieces])
        heaviest = max(comm.allgather(float(weights.max(initial=0)))) or 1.0
        return np.ceil(weights / heaviest * (2**WEIGHT_BITS - 1)).astype(np.int64)
