"""Exact weighted order statistics of a sample that is spread over the ranks. Only sums are exchanged."""

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.kernels import BinningDevice
from gpuboost.runtime.arrays import Array

WEIGHT_BITS = 20
MOST_FEATURES = 1 << (63 - 32 - WEIGHT_BITS)
WORDS_PER_SORT = 1 << 24  # Bounds the working memory on wide data.
MISSING_KEY = 2**31 - 1
LOWEST_KEY = -0x7F7FFFFF  # The lowest finite float32.

_SMALLEST_NORMAL_BITS = 0x00800000
_KEY_OFFSET = 2**31


def order_key(value: Array) -> Array:
    """An int32 that sorts as the float32 does, with NaN last.

    Infinities become the largest finite values, since a threshold must be finite. Subnormals become zero,
    since CuPy may already have made them so.
    """
    bits = value.view(np.int32)
    magnitude = np.minimum(bits & MISSING_KEY, -LOWEST_KEY)
    magnitude = np.where(magnitude < _SMALLEST_NORMAL_BITS, 0, magnitude)
    return np.where(value != value, MISSING_KEY, np.where(bits < 0, -magnitude, magnitude))


def value_of(keys: np.ndarray) -> np.ndarray:
    magnitudes = np.abs(keys).astype(np.int32).view(np.float32)
    return np.where(keys < 0, -magnitudes, magnitudes)


def pack_words(values: Array, weights: Array | int, device: BinningDevice) -> Array:
    """Feature, key and weight share one int64, so that one plain sort orders all features at once.

    `values` is float32 `[rows, features]`; `weights` is int64 `[rows, 1]`, below `2**WEIGHT_BITS`.
    """
    keys = device.xp.empty(values.shape, np.int32)
    device.apply(order_key, (values.ravel(),), (keys.ravel(),))
    return (((keys + _prefixes(values.shape[1], device)) << WEIGHT_BITS) | weights).ravel()


def without_missing(words: Array) -> Array:
    return words[(words >> WEIGHT_BITS) & (2**32 - 1) != MISSING_KEY + _KEY_OFFSET]


def _prefixes(features: int, device: BinningDevice) -> Array:
    return device.xp.arange(_KEY_OFFSET, features << 32, 1 << 32, dtype=np.int64)


class SortedSample:
    """Queries and answers are int64 `[features, any]` on the host, the same on every rank."""

    def __init__(self, words: Array, features: int, device: BinningDevice, comm: Communicator) -> None:
        xp = device.xp
        self._device, self._comm, self._words = device, comm, words
        self._words.sort()
        self._prefixes = _prefixes(features, device)[:, None]
        self._weight_before = xp.zeros(words.size + 1, np.int64)
        xp.cumsum(words & (2**WEIGHT_BITS - 1), out=self._weight_before[1:])
        # Where each feature's values start and end.
        self._spans = self._places(device.upload(np.array([[LOWEST_KEY, MISSING_KEY]])))
        self._weight_before_spans = self._weight_before[self._spans]
        self._weight_before_feature = self._weight_before_spans[:, :1]

    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """How many values each feature has, and their weight."""
        ends = self._device.xp.concatenate([self._spans, self._weight_before_spans])
        self._comm.reduce_in_place(ends)
        counts, weights = np.split(np.diff(self._device.download(ends)), 2)
        return counts, weights

    def weight_below(self, keys: np.ndarray) -> np.ndarray:
        return self._device.download(self._weight_below(self._device.upload(keys)))

    def select(self, targets: np.ndarray) -> np.ndarray:
        """For each target under its feature's total weight, the highest key with no more weight below it."""
        xp, targets = self._device.xp, self._device.upload(targets)
        if self._comm.size == 1 and self._words.size:
            places = xp.searchsorted(self._weight_before, targets + self._weight_before_feature, side="right")
            words = self._words[xp.minimum(places - 1, self._words.size - 1)]
            return self._device.download((words >> WEIGHT_BITS) - self._prefixes)
        keys = xp.full(targets.shape, -_KEY_OFFSET, np.int64)
        for bit in reversed(range(32)):
            trial = keys + (1 << bit)
            keys = xp.where(self._weight_below(trial) <= targets, trial, keys)
        return self._device.download(keys)

    def _places(self, keys: Array) -> Array:
        return self._device.xp.searchsorted(self._words, (keys + self._prefixes) << WEIGHT_BITS)

    def _weight_below(self, keys: Array) -> Array:
        before = self._weight_before[self._places(keys)]
        below = self._device.xp.ascontiguousarray(before - self._weight_before_feature)
        self._comm.reduce_in_place(below)
        return below
