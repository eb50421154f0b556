"""A worker's answer when the scheduler asks after its GPU."""

import asyncio
from collections.abc import Collection
from dataclasses import asdict

from gpuboost.runtime.cuda import context_is_poisoned
from scheduler_plugins import protocol
from scheduler_plugins.devices import read_gpu
from scheduler_plugins.gpu_health import gpu_fault
from scheduler_plugins.protocol import Message

_NVML_SECONDS = 30.0


class Examiner:
    def __init__(self) -> None:
        self._under_way: asyncio.Future[Message] | None = None

    async def examine(self, uuid: str, own_pids: Collection[int]) -> Message:
        # NVML can hang on a dying GPU, and must then keep only one thread.
        if self._under_way is None or self._under_way.done():
            self._under_way = asyncio.ensure_future(asyncio.to_thread(_findings, uuid, own_pids))
        await asyncio.wait([self._under_way], timeout=_NVML_SECONDS)
        if self._under_way.done():
            return self._under_way.result()
        return {"fault": "its driver does not answer", "reading": {}}


def _findings(uuid: str, own_pids: Collection[int]) -> Message:
    fault = gpu_fault(uuid, own_pids) or (protocol.POISONED if context_is_poisoned() else None)
    return {"fault": fault, "reading": asdict(read_gpu(uuid))}
