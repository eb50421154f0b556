"""GPU fractions: several jobs, each a thread of one process, use one GPU at the same time."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuboost.runtime.cuda.allocator import (
    LimitingAllocator,
    MemoryLimit,
    OutOfDeviceMemory,
    return_unused_memory,
)
from gpuboost.runtime.cuda.launch import borrowed_stream, why_no_device
from gpuboost.runtime.tracebacks import clear_traceback_locals


class _FractionState(threading.local):
    """The allocator of the GPU fraction that the current thread holds, if any."""

    allocator: LimitingAllocator | None = None


_state = _FractionState()
# The threads that hold a GPU fraction and are outside the engine, so may be running any code.
_unknown_code: set[int] = set()
_capture_lock = threading.Lock()


@contextmanager
def gpu_fraction(fraction: float) -> Iterator[None]:
    """Give this thread a CuPy stream of its own, and hold its CuPy arrays to `fraction` of the GPU's memory.

    An error that leaves the block loses the local variables of its traceback. With a whole GPU (1),
    or without a GPU, the thread is left as it is.
    """
    if not 0 < fraction <= 1:
        raise ValueError(f"A GPU fraction must be above 0 and at most 1; got {fraction!r}.")
    return_unused_memory()
    if fraction == 1 or why_no_device():
        yield
        return
    allocator = LimitingAllocator(MemoryLimit.of_fraction(fraction))
    # A blocking stream waits for the default one, on which Dask's tasks may still be making the job's inputs.
    with borrowed_stream(non_blocking=False), _holding_fraction(allocator), using_allocator(allocator):
        yield


@contextmanager
def using_allocator(allocator: LimitingAllocator) -> Iterator[None]:
    """Take this thread's CuPy arrays from `allocator` within the block.

    An error that leaves the block loses the local variables of its traceback, which may hold arrays.
    """
    import cupy

    with cupy.cuda.using_allocator(allocator.allocate), _synchronizing_at_exit():
        try:
            yield
        except BaseException as error:
            clear_traceback_locals(error)
            if type(error) is MemoryError and allocator.refusal:  # CuPy's sort says only "std::bad_alloc".
                raise OutOfDeviceMemory(allocator.refusal) from error
            raise


def fraction_allocator() -> LimitingAllocator | None:
    """Return the allocator of this thread's GPU fraction, or None if it holds none."""
    return _state.allocator


@contextmanager
def allowing_graph_capture() -> Iterator[None]:
    """Let other jobs on this GPU capture CUDA graphs while this thread is in the block.

    In return, this thread must not synchronise the whole device there.
    """
    was_unknown = threading.get_ident() in _unknown_code
    _set_unknown(False)
    try:
        if fraction_allocator() is None:
            yield
        else:
            with _synchronizing_at_exit():
                yield
    finally:
        _set_unknown(was_unknown)


@contextmanager
def graph_capture_lock() -> Iterator[bool]:
    """Yield whether a CUDA graph may be captured now. If so, that stays true throughout the block.

    In any capture mode, another job that synchronised the device would break the capture and fail itself.
    """
    with _capture_lock:
        yield not _unknown_code


def _set_unknown(is_unknown: bool) -> None:
    with _capture_lock:
        (_unknown_code.add if is_unknown else _unknown_code.discard)(threading.get_ident())


@contextmanager
def _holding_fraction(allocator: LimitingAllocator) -> Iterator[None]:
    if _state.allocator is not None:
        raise RuntimeError("This thread already holds a fraction of the GPU.")
    _state.allocator = allocator
    _set_unknown(True)
    try:
        yield
    finally:
        _state.allocator = None
        _set_unknown(False)
        if allocator.used_bytes:
            gc.collect()
        allocator.close()


@contextmanager
def _synchronizing_at_exit() -> Iterator[None]:
    """Wait for the current stream at the end, so that none of its kernels outlives the job."""
    import cupy

    stream = cupy.cuda.get_current_stream()
    try:
        yield
    except BaseException:
        with suppress(cupy.cuda.runtime.CUDARuntimeError):  # The first error says more.
            stream.synchronize()
        raise
    stream.synchronize()
