"""CPU kernels that pass over the rows for a tree with vector leaves: the sketch, the sums and the margins."""

import numpy as np

from gpuboost.runtime.cpu.spin_pool import ThreadSlot, run_in_parts
from gpuboost.runtime.cpu.threads import no_alloc_kernel

_BLOCK_ROWS = 2048  # Their sketch, or their leaves, stay in the cache while the outputs pass by.


@no_alloc_kernel
def sketch_gradients(
    gradients: np.ndarray,
    members: np.ndarray,
    chosen: np.ndarray,
    sketch: np.ndarray,
    thread: ThreadSlot,
    begin: int,
    end: int,
) -> None:
    """Write the sketch of a range of rows. `chosen` is empty if the rows keep their numbers."""
    if run_in_parts(thread, begin, end):
        return
    for first in range(begin, end, _BLOCK_ROWS):
        for place in range(len(members)):
            pairs, sums = gradients[members[place] >> 1], sketch[place % len(sketch)]
            sign = np.float32(-1 if members[place] & 1 else 1)
            for row in range(np.uint64(first), np.uint64(min(first + _BLOCK_ROWS, end))):
                target = np.uint64(chosen[row]) if len(chosen) else row
                if place < len(sketch):
                    sums[target, 0] = sums[target, 1] = 0
                sums[target, 0] += sign * pairs[row, 0]
                sums[target, 1] += pairs[row, 1]


@no_alloc_kernel
def sum_by_leaf(
    gradients: np.ndarray,
    units: np.ndarray,
    leaves: np.ndarray,
    sums: np.ndarray,
    thread: ThreadSlot,
    begin: int,
    end: int,
) -> None:
    """Add all rows to the sums of a range of outputs, quantized as for a histogram."""
    if run_in_parts(thread, begin, end):
        return
    for output in range(begin, end):
        pairs, own = gradients[output], sums[output]
        gradient_scale, hessian_scale = np.float32(1 / units[output, 0]), np.float32(1 / units[output, 1])
        for row in range(len(leaves)):
            leaf = np.uint32(leaves[row])
            own[leaf, 0] += np.int64(np.rint(pairs[row, 0] * gradient_scale))
            own[leaf, 1] += np.int64(np.ceil(pairs[row, 1] * hessian_scale))


@no_alloc_kernel
def add_leaf_vectors(
    leaves: np.ndarray,
    values: np.ndarray,
    scale: np.float32,
    margins: np.ndarray,
    thread: ThreadSlot,
    begin: int,
    end: int,
) -> None:
    """Add the leaf values of a range of rows to their margins."""
    if run_in_parts(thread, begin, end):
        return
    for first in range(begin, end, _BLOCK_ROWS):
        for output in range(len(margins)):
            for row in range(np.uint64(first), np.uint64(min(first + _BLOCK_ROWS, end))):
                margins[output, row] += values[output, np.uint32(leaves[row])] * scale
