"""How much of its GPU's memory a job may take."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from gpuboost.runtime.allowance import Allowance, Cap
from gpuboost.runtime.rmm_pool import RmmPool
from gpuboost.runtime.share import current_share, drawing_on

# For NCCL, CUDA graphs and loaded kernels. A GPU that is nearly full should still run a small job.
_RESERVE_BYTES, _MOST_RESERVED_SHARE = 768 << 20, 0.5


class _Thread(threading.local):
    allowance: Allowance | None = None


_thread = _Thread()


@contextmanager
def device_budget(memory_limit: int | None) -> Iterator[Callable[[], int]]:
    """Hold this thread's new CuPy arrays to `memory_limit`, and take them from RMM's pool if there is one.

    Yields a function that says how many more bytes this thread may allocate.
    """
    allowance, rmm, before = current_share() or _thread.allowance, RmmPool.current(), _thread.allowance
    with ExitStack() as stack:
        if allowance is None and (memory_limit or rmm):
            allowance = _thread.allowance = stack.enter_context(closing(Allowance()))
            stack.callback(setattr, _thread, "allowance", before)
            stack.enter_context(drawing_on(allowance))
        if allowance and memory_limit:
            stack.enter_context(allowance.capped(Cap.of_memory_limit(memory_limit)))
        yield partial(_free_bytes, allowance, rmm)


def release_cached_memory() -> None:
    """Give back the blocks that this thread's pool keeps for reuse."""
    import cupy

    (current_share() or _thread.allowance or cupy.get_default_memory_pool()).free_all_blocks()


def _free_bytes(allowance: Allowance | None, rmm: RmmPool | None) -> int:
    import cupy

    allowed = allowance.free_bytes() if allowance else None  # First, since it may give blocks back.
    default, (free, total) = cupy.get_default_memory_pool(), cupy.cuda.runtime.memGetInfo()
    free += default.free_bytes()
    free -= min(_RESERVE_BYTES, int(free * _MOST_RESERVED_SHARE))
    if allowance and rmm:
        free = rmm.free_bytes(free, total - _RESERVE_BYTES, allowance.held_bytes)
    if allowance is None and (limit := default.get_limit()):  # As by CUPY_GPU_MEMORY_LIMIT.
        allowed = limit - default.used_bytes()
    return max(0, free if allowed is None else min(free, allowed))
