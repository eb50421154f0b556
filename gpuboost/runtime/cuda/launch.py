"""Loading and launching of CUDA kernels, and the streams that they run on."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda.compiler import (
    INSTALL_CUDA,
    cached_cubin,
    cached_cubin_of,
    headers_in,
    why_not_compilable,
)
from gpuboost.runtime.cuda.parameters import ParameterBuffer

_DEFAULT_SHARED_BYTES = 48 * 1024

# Memory pools keep their blocks by stream, so streams are kept too. By device and kind.
_idle_streams: defaultdict[tuple[int, bool], list[Any]] = defaultdict(list)
# Two threads must not load one kernel: the copy that lost would be unloaded while a graph still names it.
_loading = threading.Lock()
_of_thread = threading.local()


class KernelNotLoaded(Exception):
    """A kernel's first launch came while a graph was being captured."""


def why_no_gpu() -> str | None:
    """Return the reason why this process cannot run gpuboost's kernels, or None if it can."""
    if reason := why_no_device():
        return reason
    import cupy

    return why_not_compilable(int(cupy.cuda.Device().compute_capability))


def why_no_device() -> str | None:
    """Return the reason why this process cannot use CuPy, or None if it can."""
    try:
        import cuda.bindings  # noqa: F401
        import cupy
    except ImportError as error:
        return f"{error.name or error} cannot be imported ({INSTALL_CUDA})"
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "CUDA sees no device"
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return f"CUDA sees no device ({error})"


@contextmanager
def borrowed_stream(non_blocking: bool) -> Iterator[Any]:
    """Make a stream that no other thread is using the current one, until the block ends."""
    import cupy

    idle = _idle_streams[cupy.cuda.runtime.getDevice(), non_blocking]
    try:
        stream = idle.pop()
    except IndexError:
        stream = cupy.cuda.Stream(non_blocking=non_blocking)
    try:
        with stream:
            yield stream
    finally:
        idle.append(stream)


class StridedMatrix(NamedTuple):
    """A float32 matrix with any strides, as a kernel's argument."""

    data: Array
    rows: int
    features: int
    row_stride: int
    feature_stride: int

    @classmethod
    def of(cls, matrix: Array) -> "StridedMatrix":
        rows, features = matrix.shape
        row_stride, feature_stride = (stride // matrix.itemsize for stride in matrix.strides)
        return cls(
            data=matrix, rows=rows, features=features, row_stride=row_stride, feature_stride=feature_stride
        )


class Kernel:
    """A CUDA kernel, compiled at its first launch, whose parameters are all 8 bytes wide or structs of such.

    `ParameterBuffer` says how arguments are passed.
    """

    def __init__(self, name: str, source: Path | str) -> None:
        self._name = name
        self._source = source

    def __call__(
        self, blocks: int | tuple[int, ...], threads: int, *args: Any, shared_bytes: int = 0
    ) -> None:
        import cupy
        from cuda.bindings.driver import cuLaunchKernel

        grid = (*blocks, 1, 1)[:3] if isinstance(blocks, tuple) else (blocks, 1, 1)
        if 0 in grid:
            return
        function = _function_for((self._name, self._source, cupy.cuda.runtime.getDevice()), shared_bytes)
        # CuPy's own launch converts each argument apart, which takes longer than most of these kernels run.
        stream, extra = cupy.cuda.get_current_stream().ptr, _parameters_of_thread().pack(args)
        (status,) = cuLaunchKernel(function.kernel.ptr, *grid, threads, 1, 1, shared_bytes, stream, 0, extra)
        if status:
            raise cupy.cuda.driver.CUDADriverError(int(status))


def blocks_for(items: int, per_block: int) -> int:
    """Return how many blocks of `per_block` cover `items`."""
    return -(-items // per_block)


def filling_grid(max_blocks: int, groups: int, blocks_per_processor: int) -> tuple[int, int]:
    """Return a grid of `groups` rows that fills the current GPU, with at most `max_blocks` in each."""
    return min(max_blocks, max(1, attribute("MultiProcessorCount") * blocks_per_processor // groups)), groups


def attribute(name: str) -> int:
    """Return a CUDA device attribute of the current GPU."""
    import cupy

    return _attributes_of(cupy.cuda.runtime.getDevice())[name]


@cache
def _attributes_of(device_id: int) -> dict[str, int]:
    import cupy

    return dict(cupy.cuda.Device(device_id).attributes)


def _parameters_of_thread() -> ParameterBuffer:
    if not hasattr(_of_thread, "parameters"):
        import cupy

        cupy.cuda.Device().use()  # Unlike CUDA's runtime, its driver does not give a new thread a context.
        _of_thread.parameters = ParameterBuffer()
    parameters: ParameterBuffer = _of_thread.parameters
    return parameters


class _LoadedKernel(NamedTuple):
    """A kernel that is loaded on one device, with its current limit of dynamic shared memory."""

    function: Any
    max_shared_bytes: int


_loaded: dict[tuple[str, Path | str, int], _LoadedKernel] = {}


def _function_for(key: tuple[str, Path | str, int], shared_bytes: int) -> Any:
    """Return the loaded kernel, with a limit of at least `shared_bytes`.

    The limit only rises, since another thread may be about to launch the kernel.
    """
    loaded = _loaded.get(key)
    if loaded is None or shared_bytes > loaded.max_shared_bytes:
        with _loading:
            loaded = _loaded.get(key) or _LoadedKernel(_load(*key), _DEFAULT_SHARED_BYTES)
            if shared_bytes > loaded.max_shared_bytes:
                loaded.function.max_dynamic_shared_size_bytes = shared_bytes
                loaded = _LoadedKernel(loaded.function, shared_bytes)
            _loaded[key] = loaded
    return loaded.function


def _load(name: str, source: Path | str, device_id: int) -> Any:
    import cupy

    # Compiling may take seconds, and no other thread may synchronize the device during a capture.
    if cupy.cuda.get_current_stream().is_capturing():
        raise KernelNotLoaded(name)
    architecture = int(cupy.cuda.Device(device_id).compute_capability)
    if isinstance(source, Path):
        cubin = cached_cubin_of(source, architecture)
    else:
        cubin = cached_cubin(f"{name}.cu", source, headers_in(source), architecture)
    return cupy.RawModule(path=str(cubin)).get_function(name)
