"""A CuPy allocator that holds a job to a fraction of the GPU's memory."""

import threading
from typing import Any

from gpuboost.errors import GPUBoostError

_CUDA_OUT_OF_MEMORY = 2  # cudaError_t
_POOL_UNIT_BYTES = 512

# Pools with arrays that outlived their job. CuPy leaks a pool's split blocks if the pool is dropped.
_unfinished: list[Any] = []
_sweeping = threading.Lock()


class OutOfShare(MemoryError, GPUBoostError):  # In the other order, tblib cannot rebuild it.
    """Not CuPy's own error, which a client without CuPy could not unpickle."""


class Allowance:
    """A pool of the job's own, so that the blocks it has cached count against it too."""

    def __init__(self, fraction: float) -> None:
        import cupy

        self.fraction = fraction
        self.limit = max(1, int(fraction * cupy.cuda.runtime.memGetInfo()[1]))  # To CuPy, 0 is no limit.
        self.refusal: str | None = None  # Of the latest allocation.
        self._pool = cupy.cuda.MemoryPool(_Source(cupy.cuda.get_allocator()))
        self._pool.set_limit(size=self.limit)

    def __str__(self) -> str:
        return f"this job's share of the GPU (n_gpus={self.fraction:g}, {_in_words(self.limit)})"

    @property
    def used_bytes(self) -> int:
        return int(self._pool.used_bytes())

    def allocate(self, size: int) -> Any:
        self.refusal = None
        try:
            return self._pool.malloc(size)
        except MemoryError:
            self.refusal = self._why_refused(size)
        raise OutOfShare(self.refusal)  # Out here, CuPy's error is not its context.

    def close(self) -> None:
        with _sweeping:
            _unfinished.append(self._pool)
        return_unused_memory()

    def _why_refused(self, size: int) -> str:
        held = self._pool.total_bytes()
        wanted = f"Out of GPU memory: {_in_words(size)} more, with {_in_words(held)} held,"
        if held + size + -size % _POOL_UNIT_BYTES > self.limit:
            return f"{wanted} would exceed {self}. Ask for a larger `n_gpus`, or use less data at once."
        return (
            f"{wanted} is within {self}, but the GPU or the worker's RMM pool is full: something that "
            "shares do not limit holds the memory, such as Dask's data, PyTorch or another process. "
            "Free that, or ask for a whole GPU."
        )


def return_unused_memory() -> None:
    """Give back what the arrays of finished jobs no longer hold."""
    if _unfinished:
        with _sweeping:
            for pool in _unfinished:
                pool.free_all_blocks()
            _unfinished[:] = [pool for pool in _unfinished if pool.total_bytes()]


class _Source:
    """Where a pool gets its blocks: the worker's own allocator, such as RMM, or else the device."""

    def __init__(self, allocator: Any) -> None:
        import cupy

        # CuPy's default pool would keep what a share gives back.
        is_default = allocator == cupy.get_default_memory_pool().malloc
        self._allocate = _from_device if is_default else allocator

    def __call__(self, size: int) -> Any:
        import cupy

        try:
            return self._allocate(size)
        except (MemoryError, cupy.cuda.runtime.CUDARuntimeError) as error:
            if not isinstance(error, MemoryError) and error.status != _CUDA_OUT_OF_MEMORY:
                raise
        cupy.get_default_memory_pool().free_all_blocks()
        return_unused_memory()
        # On this error alone, a pool frees its own cached blocks and tries again.
        raise cupy.cuda.runtime.CUDARuntimeError(_CUDA_OUT_OF_MEMORY)


def _from_device(size: int) -> Any:
    import cupy

    return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)


def _in_words(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
