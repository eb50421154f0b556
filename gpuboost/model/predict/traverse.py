"""The packed trees that the prediction kernels read, and their traversal on a GPU by `traverse.cu`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuboost.data.adapters.sparse import CsrMatrix
from gpuboost.model.predict.batches import CsrRows, Encoded, library_of, shape_of
from gpuboost.model.trees import LOWEST_VALUE, MAX_CODES, Trees
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cpu.threads import inlined
from gpuboost.runtime.cuda.launch import Kernel, StridedMatrix, blocks_for

# A node's four int32 words. The first is a leaf's value or a threshold, as bits, or where its set starts.
PAYLOAD, FEATURE, LEFT, RIGHT = range(4)
# The feature's word also holds these.
FEATURE_BITS = 28
MISSING_LEFT, CATEGORICAL = 1 << FEATURE_BITS, 2 << FEATURE_BITS


_SOURCE = Path(__file__).with_name("traverse.cu")
_GPU_THREADS = 128
_MAX_STAGED_BYTES = 48 * 1024
FEW_MARGINS = 8192  # Up to here, a thread for each margin would leave most of a GPU idle.
_WARP = 32


class PackedTrees(NamedTuple):
    """Trees with 16 bytes for each node, as the kernels read them. `packed.cuh` has the same layout."""

    starts: Array  # int64 [trees + 1]
    nodes: Array  # int32 [nodes, 4]
    # Each set of categories: the number of its first word of 32, how many words follow, and those.
    sets: Array  # int32


def pack(trees: Trees) -> PackedTrees:
    """Convert trees to the layout that the kernels read."""
    is_categorical = trees.is_categorical
    set_starts, sets = _bit_sets(trees, is_categorical)
    payload = trees.payloads.view(np.int32)
    payload[is_categorical] = set_starts
    flags = np.where(trees.missing_left, MISSING_LEFT, 0) | np.where(is_categorical, CATEGORICAL, 0)
    feature = trees.feature | flags
    return PackedTrees(
        trees.starts, np.stack([payload, feature, trees.left, trees.right], axis=1).astype(np.int32), sets
    )


def _bit_sets(trees: Trees, is_categorical: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    counts, words = np.diff(trees.category_starts)[is_categorical], trees.categories >> 5
    first_word, word_count = trees.word_spans()
    starts = np.cumulative_sum(word_count + 2, include_initial=True)
    sets = np.zeros(starts[-1], np.int32)
    sets[starts[:-1]], sets[starts[:-1] + 1] = first_word, word_count
    positions = np.repeat(starts[:-1] + 2 - first_word, counts) + words
    np.bitwise_or.at(sets, positions, np.int32(1) << (trees.categories & 31))
    return starts[:-1], sets


def add_margins(
    values: Encoded, packed: PackedTrees, trees: range, parallel_trees: int, margins: Array
) -> None:
    """Add each row's leaf values to `margins`, which is `[outputs, rows]`. `trees` are whole rounds."""
    _launch("add_margins", values, packed, trees.start, trees.stop, parallel_trees, len(margins), margins)


def add_few_margins(
    values: Array, packed: PackedTrees, trees: range, parallel_trees: int, margins: Array
) -> None:
    """Do the same for a few dense rows, with a warp for each margin, whose threads share the trees."""
    arguments = (
        StridedMatrix.of(values),
        packed,
        trees.start,
        trees.stop,
        parallel_trees,
        len(margins),
        margins,
    )
    Kernel("add_few_margins", _SOURCE)(
        blocks_for(margins.size * _WARP, _GPU_THREADS), _GPU_THREADS, *arguments
    )


def add_vector_margins(
    values: Encoded, packed: PackedTrees, trees: range, vectors: Array, margins: Array
) -> None:
    """Do the same for vector leaves, whose values are `vectors`: float32 `[nodes, outputs]`."""
    _launch("add_vector_margins", values, packed, trees.start, trees.stop, vectors, len(margins), margins)


def find_leaves(values: Encoded, packed: PackedTrees, trees: range) -> Array:
    """Return the leaf that each row ends in, as int32 `[rows, trees]`."""
    leaves = library_of(values).empty((shape_of(values)[0], len(trees)), np.int32)
    _launch("find_leaves", values, packed, trees.start, trees.stop, leaves)
    return leaves


def _launch(name: str, values: Encoded, packed: PackedTrees, *arguments: Array | int) -> None:
    rows, features = shape_of(values)
    blocks = blocks_for(rows, _GPU_THREADS)
    if isinstance(values, CsrMatrix):
        Kernel(f"{name}_of_sparse", _SOURCE)(blocks, _GPU_THREADS, CsrRows.of(values), packed, *arguments)
        return
    staged_bytes = features * _GPU_THREADS * values.itemsize
    is_staged = staged_bytes <= _MAX_STAGED_BYTES
    arguments = (StridedMatrix.of(values), int(is_staged), packed, *arguments)
    Kernel(name, _SOURCE)(blocks, _GPU_THREADS, *arguments, shared_bytes=staged_bytes if is_staged else 0)


@inlined
def number_goes_left(payload: int, word: int, value: np.float32) -> bool:
    """Test a numeric split without a branch. Minus infinity counts as `LOWEST_VALUE`."""
    threshold = np.int32(payload).view(np.float32)
    is_below = (value < threshold) & (threshold > LOWEST_VALUE)
    return bool(is_below | (value != value) & (word & MISSING_LEFT != 0))


@inlined
def category_goes_left(payload: int, word: int, value: np.float32, sets: np.ndarray) -> bool:
    """Test a categorical split. The categories in the node's set go right."""
    if not 0 <= value < MAX_CODES:
        return bool(value == value) or word & MISSING_LEFT != 0
    category = int(value)
    word_index = (category >> 5) - sets[payload]
    return not (0 <= word_index < sets[payload + 1] and sets[payload + 2 + word_index] >> (category & 31) & 1)
