"""Loads and launches CUDA kernels."""

import struct
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuboost.runtime.arrays import Array
from gpuboost.runtime.nvrtc import cached_cubin, headers_beside

_DEFAULT_SHARED_BYTES = 48 * 1024


def why_no_gpu() -> str | None:
    """Say what keeps this process from running kernels, if anything does."""
    try:
        import cuda.bindings  # noqa: F401
        import cupy
    except ImportError as error:
        return f"{error.name or error} cannot be imported (install gpuboost's cuda12 or cuda13 extra)"
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "CUDA sees no device"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"CUDA sees no device ({error})"


class Values(NamedTuple):
    """A float32 matrix with any strides, as a kernel's argument."""

    data: Array
    rows: int
    features: int
    row_stride: int
    feature_stride: int

    @classmethod
    def of(cls, matrix: Array) -> "Values":
        return cls(matrix, *matrix.shape, *(stride // matrix.itemsize for stride in matrix.strides))


class Kernel:
    """A kernel whose parameters are all 8 bytes wide, or structs of such.

    An array is passed as its address, `None` as a null pointer, an int as `long long`, a float as `double`,
    and a named tuple of these as a struct with the same fields.
    """

    def __init__(self, name: str, source: Path | str) -> None:
        self._name = name
        self._source = source

    def __call__(
        self, blocks: int | tuple[int, int], threads: int, *args: Any, shared_bytes: int = 0
    ) -> None:
        import cupy

        grid = blocks if isinstance(blocks, tuple) else (blocks,)
        if 0 in grid:
            return
        function = _load(self._name, self._source, cupy.cuda.runtime.getDevice())
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            function.max_dynamic_shared_size_bytes = shared_bytes
        packed = tuple(_as_struct(arg) if isinstance(arg, tuple) else arg for arg in args)
        function(grid, (threads,), packed, shared_mem=shared_bytes)


def blocks_for(items: int, per_block: int) -> int:
    return -(-items // per_block)


def _as_struct(fields: tuple[Any, ...]) -> np.ndarray:
    data = b"".join(_as_bytes(field) for field in fields)
    return np.frombuffer(data, np.dtype([("words", np.int64, len(fields))]))


def _as_bytes(field: Any) -> bytes:
    if isinstance(field, float):
        return struct.pack("d", field)
    if field is None or isinstance(field, int):
        return struct.pack("q", field or 0)
    return struct.pack("Q", field.data.ptr)


@cache
def _load(name: str, source: Path | str, device_id: int) -> Any:
    import cupy

    architecture = int(cupy.cuda.Device(device_id).compute_capability)
    if isinstance(source, Path):
        cubin = cached_cubin(source.name, source.read_text(), headers_beside(source), architecture)
    else:
        cubin = cached_cubin(f"{name}.cu", source, {}, architecture)
    return cupy.RawModule(path=str(cubin)).get_function(name)
