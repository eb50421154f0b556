"""Moves large arrays between ordinary host memory and the GPU.

A direct copy is as slow as one core, and slower still into pages that were never touched. So several threads
fill or empty a small pinned buffer, which the GPU copies at the bus's speed.
"""

from collections.abc import Iterator

import numpy as np

from gpuboost.runtime.arrays import Array
from gpuboost.runtime.threads import Threads, available_cores

_LEAST_BYTES, _BUFFER_BYTES = 1 << 23, 1 << 25
_MOST_THREADS = 8  # More only wait for the memory.


def is_worth_staging(array: Array) -> bool:
    return array.nbytes >= _LEAST_BYTES and array.flags.c_contiguous and array.dtype.isnative


def staged_upload(source: np.ndarray) -> Array:
    import cupy

    target, stream = cupy.empty(source.shape, source.dtype), cupy.cuda.get_current_stream()
    for on_host, buffer, on_gpu in _parts(source, target):
        _copy(on_host, buffer)
        on_gpu.set(buffer, stream)
        stream.synchronize()
    return target


def staged_download(source: Array) -> np.ndarray:
    target = np.empty(source.shape, source.dtype)
    for on_host, buffer, on_gpu in _parts(target, source):
        on_gpu.get(out=buffer, blocking=True)
        _copy(buffer, on_host)
    return target


def _parts(on_host: np.ndarray, on_gpu: Array) -> Iterator[tuple[np.ndarray, np.ndarray, Array]]:
    import cupyx

    on_host, on_gpu = on_host.reshape(-1), on_gpu.reshape(-1)
    buffer = cupyx.empty_pinned((_BUFFER_BYTES // on_host.itemsize,), on_host.dtype)
    for begin in range(0, len(on_host), len(buffer)):
        part = on_host[begin : begin + len(buffer)]
        yield part, buffer[: len(part)], on_gpu[begin : begin + len(part)]


def _copy(source: np.ndarray, target: np.ndarray) -> None:
    def copy_range(begin: int, end: int) -> None:
        target[begin:end] = source[begin:end]

    threads = Threads(min(available_cores(), _MOST_THREADS))
    threads.over(len(source), 1, copy_range)
