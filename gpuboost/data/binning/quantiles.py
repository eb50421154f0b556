"""Exact weighted quantiles of a sample that is spread over the ranks. Only sums are exchanged.

A sampled value is packed with its feature and its row's weight into a word: an int64 that sorts by feature,
and then by value.
"""

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.sort_keys import LOWEST_KEY, MISSING_KEY, order_key
from gpuboost.kernels.backend import Backend
from gpuboost.runtime.arrays import Array, to_host
from gpuboost.runtime.cpu.threads import inlined

WEIGHT_BITS = 20
MAX_BATCH_FEATURES = 1 << (63 - 32 - WEIGHT_BITS)  # The features that a word's top bits can number.
BYTES_PER_WORD = 32  # While it is made or sorted.

_KEY_OFFSET = 2**31
_FEATURE_SHIFT = 32 + WEIGHT_BITS


def pack_words(values: Array, weights: Array | None, device: Backend) -> Array:
    """Pack values into words, so that one plain sort orders all features at once.

    `values` is float32 `[rows, features]`; `weights` is int64 `[rows, 1]`, below `2**WEIGHT_BITS`.
    """
    words, step = device.xp.empty(values.shape, np.int64), 1 << _FEATURE_SHIFT
    device.apply(_key_in_word, (values.ravel(),), (words.ravel(),))
    words += device.upload(np.arange(values.shape[1]) * step)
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
                targets = xp.searchsorted(self._weight_before, targets, side="right") - 1
            return _keys_in(self._download(self._words[targets]))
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
        return self._xp.searchsorted(self._words, words)

    def _weight_up_to(self, positions: Array) -> Array:
        return positions if self._weight_before is None else self._weight_before[positions]

    def _allreduce(self, array: Array) -> np.ndarray:
        self._comm.reduce_in_place(array)
        return self._download(array)
