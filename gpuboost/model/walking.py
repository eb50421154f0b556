"""Takes each row to its leaf in each tree, on either device."""

from pathlib import Path

import numpy as np

from gpuboost.model.packing import CATEGORICAL, FEATURE, LEFT, MISSING_LEFT, PAYLOAD, RIGHT, Packed
from gpuboost.model.trees import LEAF, LOWEST_VALUE, MOST_CODES
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of
from gpuboost.runtime.cuda import Kernel, Values, blocks_for
from gpuboost.runtime.threads import Threads, kernel

_ADD_MARGINS = Kernel("add_margins", Path(__file__).with_name("predict.cu"))
_FIND_LEAVES = Kernel("find_leaves", Path(__file__).with_name("predict.cu"))
_GPU_THREADS = 128
_MOST_STAGED_BYTES = 48 * 1024
_CPU_BATCH_ROWS = 256  # A batch's rows stay in cache while every tree visits them.
_CPU_STEPS_PER_TREE = 16


def add_margins(
    values: Array, packed: Packed, trees: range, parallel_trees: int, margins: Array, threads: Threads
) -> None:
    """`trees` are whole rounds, and `margins` is `[outputs, rows]`."""
    arguments = (trees.start, trees.stop, parallel_trees, len(margins), margins)
    if is_on_gpu(values):
        _launch(_ADD_MARGINS, values, packed, *arguments)
    else:
        threads.over(len(values), len(trees) * _CPU_STEPS_PER_TREE, _add_margins, values, packed, *arguments)


def find_leaves(values: Array, packed: Packed, trees: range, threads: Threads) -> Array:
    leaves = namespace_of(values).empty((len(values), len(trees)), np.int32)
    arguments = (trees.start, trees.stop, leaves)
    if is_on_gpu(values):
        _launch(_FIND_LEAVES, values, packed, *arguments)
    else:
        threads.over(len(values), len(trees) * _CPU_STEPS_PER_TREE, _find_leaves, values, packed, *arguments)
    return leaves


def _launch(walk: Kernel, values: Array, packed: Packed, *arguments: Array | int) -> None:
    staged_bytes = values.shape[1] * _GPU_THREADS * values.itemsize
    is_staged = staged_bytes <= _MOST_STAGED_BYTES
    on_gpu = Packed(*map(namespace_of(values).asarray, packed))
    arguments = (Values.of(values), int(is_staged), on_gpu, *arguments)
    walk(
        blocks_for(len(values), _GPU_THREADS), _GPU_THREADS, *arguments, shared_bytes=is_staged * staged_bytes
    )


@kernel
def _add_margins(
    values: np.ndarray,
    trees: Packed,
    first_tree: int,
    end_tree: int,
    parallel_trees: int,
    outputs: int,
    margins: np.ndarray,
    begin: int,
    end: int,
) -> None:
    nodes, sets = trees.nodes, trees.sets
    for batch in range(begin, end, _CPU_BATCH_ROWS):
        for tree in range(first_tree, end_tree):
            root, output = trees.starts[tree], tree // parallel_trees % outputs
            for row in range(batch, min(batch + _CPU_BATCH_ROWS, end)):
                leaf = _leaf_of(values, row, nodes, sets, root)
                margins[output, row] += np.int32(nodes[leaf, PAYLOAD]).view(np.float32)


@kernel
def _find_leaves(
    values: np.ndarray,
    trees: Packed,
    first_tree: int,
    end_tree: int,
    leaves: np.ndarray,
    begin: int,
    end: int,
) -> None:
    nodes, sets = trees.nodes, trees.sets
    for batch in range(begin, end, _CPU_BATCH_ROWS):
        for tree in range(first_tree, end_tree):
            root = trees.starts[tree]
            for row in range(batch, min(batch + _CPU_BATCH_ROWS, end)):
                leaves[row, tree - first_tree] = _leaf_of(values, row, nodes, sets, root) - root


@kernel
def _leaf_of(values: np.ndarray, row: int, nodes: np.ndarray, sets: np.ndarray, root: int) -> int:
    node = root
    while nodes[node, LEFT] != LEAF:
        payload, feature = nodes[node, PAYLOAD], nodes[node, FEATURE]
        is_left = goes_left(payload, feature, values[row, feature & (MISSING_LEFT - 1)], sets)
        node = root + nodes[node, RIGHT - is_left]
    return node


@kernel
def goes_left(payload: int, feature: int, value: np.float32, sets: np.ndarray) -> bool:
    if value != value:
        return feature & MISSING_LEFT != 0
    if not feature & CATEGORICAL:
        return bool(max(value, LOWEST_VALUE) < np.int32(payload).view(np.float32))
    if not 0 <= value < MOST_CODES:
        return True
    category = int(value)
    word = (category >> 5) - sets[payload]
    return not (0 <= word < sets[payload + 1] and sets[payload + 2 + word] >> (category & 31) & 1)
