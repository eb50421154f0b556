"""The host memory, GPU memory and scratch disk that a job may use on one rank."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial

import psutil

from gpuboost.runtime.cuda.allocator import LimitingAllocator, MemoryLimit, RmmPool
from gpuboost.runtime.cuda.fraction import fraction_allocator, using_allocator
from gpuboost.runtime.cuda.uploads import clear_upload_caches
from gpuboost.runtime.scratch import Scratch

_USABLE_OF_AVAILABLE = 0.8  # Of the host's available memory.
_MIN_FRACTION = 0.05  # Of the process's limit, so that a worker full of Dask's data can run a small job.
# Left for NCCL, CUDA graphs and loaded kernels. A GPU that is nearly full should still run a small job.
_RESERVE_BYTES, _MAX_RESERVED_FRACTION = 768 << 20, 0.5


@dataclass(frozen=True)
class ProcessLimits:
    """The limits that a process, such as a Dask worker, sets for a job that runs in it."""

    max_resident_bytes: int | None = None  # The bytes that the whole process should stay under.
    folder: str | None = None  # For scratch files; by default the system's.
    fraction: float = 1.0  # This job's part, where several jobs run in the process.


@dataclass(frozen=True)
class MemoryBudget:
    """The memory and scratch disk that are available to one job on one rank."""

    host_bytes: int  # What the job may add to the process's memory, as of its start.
    device_bytes: Callable[[], int]  # What it may still allocate on a GPU. On the CPU, `host_bytes`.
    scratch: Scratch
    limited_by: str = "memory_limit"  # What an error message tells the user to raise.


@contextmanager
def open_budget(device: str, memory_limit: int | None, limits: ProcessLimits) -> Iterator[MemoryBudget]:
    """Yield a job's budget, and enforce its GPU part until the block ends.

    For the CPU engine the host is the device, so there `memory_limit` caps the host's memory.
    """
    host = int(psutil.virtual_memory().available * _USABLE_OF_AVAILABLE)
    if max_resident := limits.max_resident_bytes:
        host = min(host, max(max_resident - _resident_bytes(), int(max_resident * _MIN_FRACTION)))
    host = int(host * limits.fraction)
    with ExitStack() as stack:
        scratch = stack.enter_context(closing(Scratch(limits.folder)))
        if device == "cpu":
            limited_by = "memory_limit" if memory_limit and memory_limit < host else "the worker's memory"
            host = min(host, memory_limit or host)
            yield MemoryBudget(
                host_bytes=host, device_bytes=lambda: host, scratch=scratch, limited_by=limited_by
            )
        else:
            clear_upload_caches()
            without_limit = "n_gpus" if limits.fraction < 1 else "the GPU's free memory"
            limited_by = "memory_limit" if memory_limit else without_limit
            free_bytes = stack.enter_context(device_budget(memory_limit))
            yield MemoryBudget(
                host_bytes=host, device_bytes=free_bytes, scratch=scratch, limited_by=limited_by
            )


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


class _BudgetState(threading.local):
    """The allocator that `device_budget` has installed in the current thread, if any."""

    allocator: LimitingAllocator | None = None


_state = _BudgetState()


@contextmanager
def device_budget(memory_limit: int | None) -> Iterator[Callable[[], int]]:
    """Limit this thread's new CuPy arrays to `memory_limit`, and take them from RMM's pool if any.

    Yields a function that returns how many more bytes this thread may allocate.
    """
    allocator, rmm, before = fraction_allocator() or _state.allocator, RmmPool.current(), _state.allocator
    with ExitStack() as stack:
        if allocator is None and (memory_limit or rmm):
            allocator = _state.allocator = stack.enter_context(closing(LimitingAllocator()))
            stack.callback(setattr, _state, "allocator", before)
            stack.enter_context(using_allocator(allocator))
        if allocator and memory_limit:
            stack.enter_context(allocator.capped(MemoryLimit.of_memory_limit(memory_limit)))
        yield partial(_free_bytes, allocator, rmm)


def release_cached_memory() -> None:
    """Give back the blocks that this thread's pool keeps for reuse."""
    import cupy

    (fraction_allocator() or _state.allocator or cupy.get_default_memory_pool()).free_all_blocks()


def _free_bytes(allocator: LimitingAllocator | None, rmm: RmmPool | None) -> int:
    import cupy

    allowed = allocator.free_bytes() if allocator else None  # First, since it may give blocks back.
    default, (free, total) = cupy.get_default_memory_pool(), cupy.cuda.runtime.memGetInfo()
    free += default.free_bytes()
    free -= min(_RESERVE_BYTES, int(free * _MAX_RESERVED_FRACTION))
    if allocator and rmm:
        free = rmm.free_bytes(free, total - _RESERVE_BYTES, allocator.held_bytes)
    if allocator is None and (limit := default.get_limit()):  # As by CUPY_GPU_MEMORY_LIMIT.
        allowed = limit - default.used_bytes()
    return max(0, free if allowed is None else min(free, allowed))
