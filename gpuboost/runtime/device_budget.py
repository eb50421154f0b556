"""How much of its GPU's memory a job may take."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gpuboost.runtime.share import current_share


@contextmanager
def device_budget(memory_limit: int | None) -> Iterator[Callable[[], int]]:
    """Yields a function that says how many more bytes this thread may allocate."""
    import cupy

    pool, share = cupy.get_default_memory_pool(), current_share()
    used_before = pool.used_bytes()

    def free_bytes() -> int:
        free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        if share:
            free = min(free, share.limit - share.used_bytes)
        return min(free, memory_limit - pool.used_bytes() + used_before) if memory_limit else free

    yield free_bytes


def release_cached_memory() -> None:
    """Give back the blocks that this thread's pool keeps for reuse."""
    import cupy

    cupy.get_default_memory_pool().free_all_blocks(cupy.cuda.get_current_stream())
