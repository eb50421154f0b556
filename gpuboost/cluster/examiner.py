"""A worker's answer when the scheduler asks after its GPU."""

import asyncio
from collections.abc import Collection

from gpuboost.runtime.cuda import context_is_poisoned
from scheduler_plugins import protocol
from scheduler_plugins.gpu_health import gpu_fault

_NVML_SECONDS = 30.0


class Examiner:
    def __init__(self) -> None:
        self._under_way: asyncio.Future[str | None] | None = None

    async def examine(self, uuid: str, own_pids: Collection[int]) -> str | None:
        # NVML can hang on a dying GPU, and must then keep only one thread.
        if self._under_way is None or self._under_way.done():
            self._under_way = asyncio.ensure_future(asyncio.to_thread(_fault, uuid, own_pids))
        await asyncio.wait([self._under_way], timeout=_NVML_SECONDS)
        return self._under_way.result() if self._under_way.done() else "its driver does not answer"


def _fault(uuid: str, own_pids: Collection[int]) -> str | None:
    return gpu_fault(uuid, own_pids) or (protocol.POISONED if context_is_poisoned() else None)
