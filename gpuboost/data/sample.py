"""The rows that cuts are taken from. They depend on positions alone, and stay on their rank."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.blocks import Block, Rows
from gpuboost.data.kernels import BinningDevice
from gpuboost.data.quantiles import WEIGHT_BITS, WORDS_PER_SORT, pack_words, without_missing
from gpuboost.runtime.arrays import Array, is_on_gpu, to_host


@dataclass(frozen=True)
class Stretches:
    """Each gives one of its rows, picked by a hash so that periodic data is not sampled in step."""

    total_rows: int
    count: int  # At most `total_rows`.

    def picks_between(self, first_row: int, end_row: int, xp: ModuleType) -> Array:
        return self._picks(self._picks_before(first_row), self._picks_before(end_row), xp)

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
        self._rows, self._device = rows, device
        self._stretches = Stretches(rows.total_rows, size)
        self._heaviest = _heaviest_weight(rows, comm) if rows.is_weighted else 1.0

    def words(self, features: np.ndarray, drop_missing: bool) -> Array:
        """This rank's sampled values as `pack_words` gives them."""
        stretches = self._stretches
        step = max(WORDS_PER_SORT // len(features), 1) * stretches.total_rows // stretches.count
        pieces = []
        for block in self._rows.blocks:
            for begin in range(0, block.rows, step):
                picked = stretches.picks_between(
                    block.first_row + begin,
                    block.first_row + min(begin + step, block.rows),
                    block.xp,
                )
                words = self._gather(block, picked - block.first_row, features)
                pieces.append(without_missing(words) if drop_missing else words)
        xp = self._device.xp
        return pieces[0] if len(pieces) == 1 else xp.concatenate([xp.empty(0, np.int64), *pieces])

    def _gather(self, block: Block, picked: Array, features: np.ndarray) -> Array:
        device = self._device
        values = device.upload(block.cells(picked, features))
        if block.weight is None:
            return pack_words(values, 1, device)
        weights = to_host(block.weight[picked if is_on_gpu(block.weight) else to_host(picked)])
        whole = np.ceil(weights.astype(np.float64) / self._heaviest * (2**WEIGHT_BITS - 1))
        whole = device.upload(whole.astype(np.int64)[:, None])
        return pack_words(device.xp.where(whole > 0, values, np.float32(np.nan)), whole, device)


def _heaviest_weight(rows: Rows, comm: Communicator) -> float:
    mine = max((float(block.weight.max()) for block in rows.blocks if block.weight is not None), default=0)
    return max(comm.allgather(mine)) or 1.0
