"""The RMM pool that dask-cuda, or the user, has set up in this process."""

import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PoolHints:
    """What RMM's own pool does not tell."""

    held_by_others: Callable[[], int] = lambda: 0
    most_bytes: int | None = None  # How large it may grow.


class _Thread(threading.local):
    hints = PoolHints()


_thread = _Thread()


@contextmanager
def hinting(hints: PoolHints) -> Iterator[None]:
    before, _thread.hints = _thread.hints, hints
    try:
        yield
    finally:
        _thread.hints = before


class RmmPool:
    """RMM's current resource, and those that it draws on."""

    def __init__(self, resources: Any) -> None:
        self._resources, self._stack = resources, [resources.get_current_device_resource()]
        while hasattr(self._stack[-1], "get_upstream"):
            self._stack.append(self._stack[-1].get_upstream())

    @classmethod
    def current(cls) -> "RmmPool | None":
        """Only a process that has imported RMM can have one."""
        if (resources := sys.modules.get("rmm.mr")) is None:
            return None
        pool = cls(resources)
        kinds = ("PoolMemoryResource", "CudaAsyncMemoryResource", "ManagedMemoryResource")
        return pool if any(map(pool._find, kinds)) else None

    @property
    def allocator(self) -> Any:
        """For CuPy. It allocates on the current stream, and frees on that same one."""
        return importlib.import_module("rmm.allocators.cupy").rmm_cupy_allocator

    def free_bytes(self, outside: int, on_device: int, own: int) -> int:
        """`outside` is free beyond the pool, of `on_device` in all. This job holds `own` of the pool."""
        if self._find("ManagedMemoryResource"):  # Its pages come and go, so CUDA's count says little.
            free = min(on_device, _thread.hints.most_bytes or on_device) - self._used_bytes(own)
        elif pool := self._find("PoolMemoryResource"):
            reach = pool.pool_size() + outside
            free = min(reach, _thread.hints.most_bytes or reach) - self._used_bytes(own)
        else:
            free = outside + _unused_in_cudas_pool(self.allocator(1))
        if limit := self._find("LimitingResourceAdaptor"):
            free = min(free, limit.get_allocation_limit() - limit.get_allocated_bytes())
        return int(free)

    def _used_bytes(self, own: int) -> int:
        if tracking := self._find("TrackingResourceAdaptor"):
            return int(tracking.get_allocated_bytes())
        statistics = self._find("StatisticsResourceAdaptor")  # It may have been added at any time.
        counted = statistics.allocation_counts.current_bytes if statistics else 0
        return max(counted, own + _thread.hints.held_by_others())

    def _find(self, kind: str) -> Any:
        return next((one for one in self._stack if isinstance(one, getattr(self._resources, kind))), None)


def _unused_in_cudas_pool(block: Any) -> int:
    """RMM keeps the handle of its asynchronous pool to itself, but CUDA knows which pool a block is from."""
    from cuda.bindings import driver

    asked = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
    failed, pool = driver.cuPointerGetAttribute(asked, block.ptr)
    if failed or not int(pool):
        return 0
    counts = driver.CUmemPool_attribute
    _, reserved = driver.cuMemPoolGetAttribute(pool, counts.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
    _, used = driver.cuMemPoolGetAttribute(pool, counts.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
    return int(reserved) - int(used)
