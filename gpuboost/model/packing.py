"""Trees in the form that the prediction kernels walk."""

from typing import NamedTuple

import numpy as np

from gpuboost.model.trees import LEAF, Trees
from gpuboost.runtime.arrays import Array

# A node's four int32 words. The first is a leaf's value or a threshold, as bits, or where its set starts.
PAYLOAD, FEATURE, LEFT, RIGHT = range(4)
# The feature's word also holds these.
FEATURE_BITS = 28
MISSING_LEFT, CATEGORICAL = 1 << FEATURE_BITS, 2 << FEATURE_BITS


class Packed(NamedTuple):
    """`predict.cu` has the same layout."""

    starts: Array  # int64 [trees + 1]
    nodes: Array  # int32 [nodes, 4]
    # Each set of categories: the number of its first word of 32, how many words follow, and those.
    sets: Array  # int32


def pack(trees: Trees) -> Packed:
    is_categorical = trees.is_categorical
    set_starts, sets = _bit_sets(trees, is_categorical)
    payload = np.where(trees.left == LEAF, trees.value, trees.threshold).view(np.int32)
    payload[is_categorical] = set_starts
    feature = trees.feature + trees.missing_left * MISSING_LEFT + is_categorical * CATEGORICAL
    return Packed(
        trees.starts, np.stack([payload, feature, trees.left, trees.right], axis=1).astype(np.int32), sets
    )


def _bit_sets(trees: Trees, is_categorical: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counts, words = np.diff(trees.category_starts)[is_categorical], trees.categories >> 5
    first_word, word_count = trees.word_spans()
    starts = np.cumulative_sum(word_count + 2, include_initial=True)
    sets = np.zeros(starts[-1], np.int32)
    sets[starts[:-1]], sets[starts[:-1] + 1] = first_word, word_count
    places = np.repeat(starts[:-1] + 2 - first_word, counts) + words
    np.bitwise_or.at(sets, places, np.int32(1) << (trees.categories & 31))
    return starts[:-1], sets
