"""Moves arrays between ordinary host memory and the GPU.

A direct copy is as slow as one core, and slower still into pages that were never touched. So the job's
threads fill or empty a small pinned buffer, which the GPU copies at the bus's speed.
"""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np

from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cpu.threads import Threads

_MIN_BYTES, _BUFFER_BYTES = 1 << 23, 1 << 25
_MIN_COLUMN_BYTES = 1 << 14  # Of columns that lie apart, since each takes a call.
_MAX_THREADS = 8  # More only wait for the memory.

# The buffers of unfinished downloads, by their events. CuPy would reuse one that the GPU has yet to write.
_downloading: dict[Any, np.ndarray] = {}


def is_worth_staging(array: Array) -> bool:
    """Return whether the array is large and contiguous, or a host array whose columns are contiguous."""
    if array.nbytes < _MIN_BYTES or not array.dtype.isnative:
        return False
    return array.flags.c_contiguous or (isinstance(array, np.ndarray) and _lies_by_columns(array))


def staged_upload(source: np.ndarray, threads: int) -> Array:
    """Copy a host array to the GPU, keeping its row-major or column-major order."""
    import cupy

    by_rows = source.flags.c_contiguous
    target = cupy.empty(source.shape, source.dtype, order="C" if by_rows else "F")
    lines, on_gpu = (source, target.reshape(-1)) if by_rows else (source.T, target.T.reshape(-1))
    lines = lines.reshape(1, -1) if lines.flags.c_contiguous else lines
    size, stream = _BUFFER_BYTES // source.itemsize, cupy.cuda.get_current_stream()
    starts = range(0, source.size, size)
    # One is filled while the other is on the bus.
    buffers = [_pinned_from_pool(size, source.dtype) for _ in starts[:2]]
    try:
        for begin, buffer in zip(starts, cycle(buffers)):
            part = buffer[: source.size - begin]
            _copy(lines, begin, part, threads)
            stream.synchronize()
            on_gpu[begin : begin + len(part)].set(part, stream)
    finally:
        stream.synchronize()
    return target


def staged_download(source: Array, threads: int) -> np.ndarray:
    """Copy a contiguous GPU array to the host."""
    target, on_gpu = np.empty(source.shape, source.dtype), source.reshape(-1)
    buffer = _pinned_from_pool(_BUFFER_BYTES // target.itemsize, target.dtype)
    for begin in range(0, target.size, len(buffer)):
        part = buffer[: target.size - begin]
        on_gpu[begin : begin + len(part)].get(out=part, blocking=True)
        _copy(part[None], 0, target.reshape(-1)[begin : begin + len(part)], threads)
    return target


def start_download(source: Array) -> Callable[[], np.ndarray]:
    """Queue a copy to the host, and return a function that waits for the copy and returns it."""
    import cupy

    for event in list(_downloading):  # After an error, nobody calls `finish` to remove them.
        if event.done:
            _downloading.pop(event, None)
    buffer = _pinned_from_pool(source.size, source.dtype).reshape(source.shape)
    copied = cupy.cuda.Event(disable_timing=True)
    source.get(out=buffer, blocking=False)
    copied.record()
    _downloading[copied] = buffer
    target = np.full_like(buffer, 0)  # This takes the page faults while the GPU is still busy.

    def finish() -> np.ndarray:
        copied.synchronize()
        _downloading.pop(copied, None)
        target[...] = buffer
        return target

    return finish


def _pinned_from_pool(size: int, dtype: np.dtype) -> np.ndarray:
    import cupy

    # Not `cupyx.empty_pinned`: `cupyx` imports Optuna, whose import keeps every caller's variables for good.
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(max(size * dtype.itemsize, 1)), dtype, size)


def _lies_by_columns(array: np.ndarray) -> bool:
    if array.ndim != 2 or array.strides[0] != array.itemsize:
        return False
    return array.flags.f_contiguous or len(array) * array.itemsize >= _MIN_COLUMN_BYTES


def _copy(lines: np.ndarray, first: int, target: np.ndarray, threads: int) -> None:
    """Fill `target` from the 2-D `lines` laid end to end, from their item `first` on."""

    def copy_range(begin: int, end: int) -> None:
        while begin < end:
            line, start = divmod(first + begin, lines.shape[1])
            run = lines[line, start : start + end - begin]
            target[begin : begin + len(run)] = run
            begin += len(run)

    Threads(min(threads, _MAX_THREADS)).parallel_for(len(target), 1, copy_range)
