"""Cuts rows into slabs, so that predicting needs little memory beyond its result."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

from gpuboost.runtime.arrays import Array, namespace_of, to_host
from gpuboost.runtime.device_budget import device_budget

Slab: TypeAlias = tuple[int, int]  # Its first row, and the one after its last.

HOST_BYTES = 1 << 26
# A GPU needs more rows at once to be kept busy. Several slabs may be alive together.
_MOST_GPU_BYTES, _LEAST_GPU_BYTES, _PART_OF_FREE = 1 << 29, 1 << 20, 8
_ENTRY_BYTES = 24  # A stored entry as it came, and as the kernels take it.


def gpu_bytes() -> int:
    """What one slab may take of the current GPU, or of this thread's share of it."""
    with device_budget(None) as free_bytes:
        return max(min(free_bytes() // _PART_OF_FREE, _MOST_GPU_BYTES), _LEAST_GPU_BYTES)


def cut(rows: int, most_bytes: int, row_bytes: int, bounds: Array | None = None) -> Iterator[Slab]:
    """There is always a slab, if only an empty one. `bounds` are those of sparse rows' entries."""
    step, begin = max(most_bytes // max(row_bytes, 1), 1), 0
    while True:
        end = min(begin + step, rows)
        if bounds is not None:
            last = int(bounds[begin]) + most_bytes // _ENTRY_BYTES
            if int(bounds[end]) > last:
                end = begin + max(int(to_host(bounds[begin:end]).searchsorted(last, "right")) - 1, 1)
        yield begin, end
        if end == rows:
            return
        begin = end


def joined(parts: Iterable[Array], rows: int) -> Array:
    """Like `concatenate`, but it holds one part at a time, and does not copy an only one."""
    whole, filled = None, 0
    for part in parts:
        if len(part) == rows:
            return part
        if whole is None:
            whole = namespace_of(part).empty((rows, *part.shape[1:]), part.dtype)
        whole[filled : filled + len(part)] = part
        filled += len(part)
        del part
    return whole
