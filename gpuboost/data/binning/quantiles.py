"""Exact weighted quantiles of a sample that is spread over the ranks. Only sums are exchanged.

A sampled value is packed with its feature and its row's weight into a word: an int64 that sorts by feature,
and then by value.

On a GPU, the usual steps are kernels of `quantile_words.cu`, since CuPy would compile its own one by one
during a first job.
"""

from pathlib import Path

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.sort_keys import LOWEST_KEY, MISSING_KEY, order_key
from gpuboost.kernels.backend import Backend
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of, to_gpu, to_host
from gpuboost.runtime.cpu.threads import inlined
from gpuboost.runtime.cuda.launch import Kernel, StridedMatrix, blocks_for

WEIGHT_BITS = 20
MAX_BATCH_FEATURES = 1 << (63 - 32 - WEIGHT_BITS)  # The features that a word's top bits can number.
BYTES_PER_WORD = 32  # While it is made or sorted.

_KEY_OFFSET = 2**31
_FEATURE_SHIFT = 32 + WEIGHT_BITS

_SOURCE = Path(__file__).parents[2] / "kernels" / "cuda" / "quantile_words.cu"
_TAKE_CELLS, _PACK_WORDS = Kernel("take_cells", _SOURCE), Kernel("pack_words", _SOURCE)
_COUNT_BELOW, _LOOK_UP = Kernel("count_below", _SOURCE), Kernel("look_up", _SOURCE)
_GPU_THREADS = 256


def take_cells(values: Array, rows: Array, features: np.ndarray) -> Array:
    """Return some rows and features of float32 `values`. Both are int64, and `features` is sorted."""
    if is_on_gpu(values):
        cells = namespace_of(values).empty((len(rows), len(features)), np.float32)
        chosen = rows, to_gpu(features), len(features), cells.size
        return _launch(_TAKE_CELLS, StridedMatrix.of(values), *chosen, results=cells)
    first, end = int(features[0]), int(features[-1]) + 1
    if end - first == len(features):
        return (values if len(features) == values.shape[1] else values[:, first:end])[rows]
    return values[rows[:, None], features]


def pack_words(values: Array, weights: Array | None, device: Backend) -> Array:
    """Pack values into words, so that one plain sort orders all features at once.

    `values` is float32 `[rows, features]`; `weights` is int64 `[rows, 1]`, below `2**WEIGHT_BITS`.
    """
    words = device.xp.empty(values.shape, np.int64)
    if is_on_gpu(values):
        return _launch(_PACK_WORDS, StridedMatrix.of(values), weights, results=words).ravel()
    device.apply(_key_in_word, (values.ravel(),), (words.ravel(),))
    words += np.arange(values.shape[1]) << _FEATURE_SHIFT
    if weights is not None:
        words += weights
    return words.ravel()


@inlined
def pack_word(feature: int, key: np.int32, weight: int) -> np.int64:
    """Pack one value as `pack_words` does, for CPU kernels."""
    return (feature << _FEATURE_SHIFT) + ((np.int64(key) + _KEY_OFFSET) << WEIGHT_BITS) + weight


def _key_in_word(value: Array) -> Array:
    return (order_key(value).astype(np.int64) + _KEY_OFFSET) << WEIGHT_BITS


def without_missing(words: Array) -> Array:
    """Drop the words of missing values."""
    return words[(words >> WEIGHT_BITS) & (2**32 - 1) != MISSING_KEY + _KEY_OFFSET]


def _lowest_words(features: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return (features[:, None] << _FEATURE_SHIFT) + ((keys + _KEY_OFFSET) << WEIGHT_BITS)


def _keys_in(words: np.ndarray) -> np.ndarray:
    return ((words >> WEIGHT_BITS) & (2**32 - 1)) - _KEY_OFFSET


def _count_below(ordered: Array, queries: Array) -> Array:
    """Return how many of the sorted int64s are less than each query."""
    if not is_on_gpu(ordered):
        return np.searchsorted(ordered, queries)
    xp = namespace_of(ordered)
    arguments = ordered, ordered.size, xp.ascontiguousarray(queries), queries.size
    return _launch(_COUNT_BELOW, *arguments, results=xp.empty(queries.shape, np.int64))


def _look_up(table: Array, positions: Array) -> Array:
    """Return `table[positions]`, for int64s."""
    if not is_on_gpu(table):
        return table[positions]
    xp = namespace_of(table)
    arguments = table, xp.ascontiguousarray(positions), positions.size
    return _launch(_LOOK_UP, *arguments, results=xp.empty(positions.shape, np.int64))


def _launch(kernel: Kernel, *arguments: object, results: Array) -> Array:
    kernel(blocks_for(results.size, _GPU_THREADS), _GPU_THREADS, *arguments, results)
    return results


class SortedSample:
    """This rank's sorted words of a batch of features, which answer queries about those of all ranks.

    Queries and answers are int64 `[features, any]` on the host, and the same on every rank.
    """

    def __init__(
        self,
        parts: list[Array],
        features: int,
        is_weighted: bool,
        device: Backend | None,
        comm: Communicator,
    ) -> None:
        """Sort the words in `parts`, which it empties. Without a device it works on the host."""
        self._xp, self._comm = device.xp if device else np, comm
        self._upload = device.upload if device else to_host
        self._download = device.download if device else to_host
        self._words = self._concatenate(parts)
        self._words.sort()
        self._weight_before = None  # Where each word weighs 1, that is its position.
        if is_weighted:
            self._weight_before = self._xp.zeros(self._words.size + 1, np.int64)
            self._xp.cumsum(self._words & (2**WEIGHT_BITS - 1), out=self._weight_before[1:])
        ends = self._positions(
            self._upload(_lowest_words(np.arange(features), np.array([LOWEST_KEY, MISSING_KEY])))
        )
        bounds = self._allreduce(
            self._xp.concatenate([ends, self._weight_up_to(ends)]) if is_weighted else ends
        )
        # On all ranks together: each feature's values, their weight, and that of the features before it.
        self.counts = bounds[:features, 1] - bounds[:features, 0]
        self._earlier = bounds[-features:, :1]
        self.weights = bounds[-features:, 1] - bounds[-features:, 0]

    def weight_below(self, features: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Return the weight of each feature's values that lie below each key."""
        positions = self._positions(self._upload(_lowest_words(features, keys)))
        return self._allreduce(self._weight_up_to(positions)) - self._earlier[features]

    def select(self, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return for each target weight the highest key with no more weight below it.

        A target must be less than its feature's total weight.
        """
        xp, targets = self._xp, self._upload(targets + self._earlier[features])
        if self._comm.size == 1:
            if self._weight_before is not None:
                targets = _count_below(self._weight_before, targets + 1) - 1
            return _keys_in(self._download(_look_up(self._words, targets)))
        words = self._upload(_lowest_words(features, np.full(targets.shape, -_KEY_OFFSET)))
        for bit in reversed(range(WEIGHT_BITS, _FEATURE_SHIFT)):
            trial = words + (1 << bit)
            below = self._weight_up_to(self._positions(trial))
            self._comm.reduce_in_place(below)
            words = xp.where(below <= targets, trial, words)
        return _keys_in(self._download(words))

    def _concatenate(self, parts: list[Array]) -> Array:
        words = [self._upload(parts.pop()) for _ in range(len(parts))]
        return words[0] if len(words) == 1 else self._xp.concatenate([self._xp.empty(0, np.int64), *words])

    def _positions(self, words: Array) -> Array:
        return _count_below(self._words, words)

    def _weight_up_to(self, positions: Array) -> Array:
        return positions if self._weight_before is None else _look_up(self._weight_before, positions)

    def _allreduce(self, array: Array) -> np.ndarray:
        self._comm.reduce_in_place(array)
        return self._download(array)
