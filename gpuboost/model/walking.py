"""Sums the trees' leaves for each row, on either device."""

from pathlib import Path

import numpy as np

from gpuboost.model.packing import CATEGORICAL, FEATURE, LEFT, MISSING_LEFT, PAYLOAD, RIGHT, Packed
from gpuboost.model.trees import LEAF, LOWEST_VALUE
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda import Kernel, Values, blocks_for
from gpuboost.runtime.threads import Threads, kernel

_ADD_MARGINS = Kernel("add_margins", Path(__file__).with_name("predict.cu"))
_GPU_THREADS = 128
_MOST_STAGED_BYTES = 48 * 1024
_CPU_BATCH_ROWS = 256  # A batch's rows stay in cache while every tree visits them.
_CPU_STEPS_PER_TREE = 16


def add_margins_on_gpu(values: Array, trees: Packed, rounds: range, margins: Array) -> None:
    import cupy

    staged_bytes = values.shape[1] * _GPU_THREADS * values.itemsize
    is_staged = staged_bytes <= _MOST_STAGED_BYTES
    on_gpu = Packed(*(cupy.asarray(array) for array in trees))
    arguments = (Values.of(values), int(is_staged), on_gpu, rounds.start, rounds.stop, len(margins), margins)
    _ADD_MARGINS(
        blocks_for(len(values), _GPU_THREADS), _GPU_THREADS, *arguments, shared_bytes=is_staged * staged_bytes
    )


def add_margins_on_cpu(values: Array, trees: Packed, rounds: range, margins: Array, threads: Threads) -> None:
    first, end = rounds.start * len(margins), rounds.stop * len(margins)
    threads.over(
        len(values), (end - first) * _CPU_STEPS_PER_TREE, _add_margins, values, trees, first, end, margins
    )


@kernel
def _add_margins(
    values: np.ndarray,
    trees: Packed,
    first_tree: int,
    end_tree: int,
    margins: np.ndarray,
    begin: int,
    end: int,
) -> None:
    nodes, sets = trees.nodes, trees.sets
    for batch in range(begin, end, _CPU_BATCH_ROWS):
        for tree in range(first_tree, end_tree):
            root, output = trees.starts[tree], tree % len(margins)
            for row in range(batch, min(batch + _CPU_BATCH_ROWS, end)):
                node = root
                while nodes[node, LEFT] != LEAF:
                    payload, feature = nodes[node, PAYLOAD], nodes[node, FEATURE]
                    goes_left = _goes_left(payload, feature, values[row, feature & (MISSING_LEFT - 1)], sets)
                    node = root + nodes[node, RIGHT - goes_left]
                margins[output, row] += np.int32(nodes[node, PAYLOAD]).view(np.float32)


@kernel
def _goes_left(payload: int, feature: int, value: np.float32, sets: np.ndarray) -> bool:
    if value != value:
        return feature & MISSING_LEFT != 0
    if not feature & CATEGORICAL:
        return bool(max(value, LOWEST_VALUE) < np.int32(payload).view(np.float32))
    category = int(value)
    word = (category >> 5) - sets[payload]
    return not (0 <= word < sets[payload + 1] and sets[payload + 2 + word] >> (category & 31) & 1)
