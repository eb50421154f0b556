"""Learning what each worker is as it joins."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from distributed import Scheduler
from distributed.protocol import Serialize, deserialize
from distributed.protocol.pickle import dumps

from scheduler_plugins import protocol
from scheduler_plugins.introduction import introduce, worker_from
from scheduler_plugins.policy import Event, WorkerJoined, WorkerLeft

logger = logging.getLogger(__name__)

# How long after a worker joins requests wait for its answer.
_ANSWER_SECONDS = 15.0


class Roster:
    def __init__(self, scheduler: Scheduler, tell: Callable[[Event], None]) -> None:
        self.left_out: dict[str, str] = {}  # Why each of these workers cannot be reserved.
        self._scheduler = scheduler
        self._tell = tell
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._patient_until = 0.0

    def add(self, address: str) -> None:
        self.left_out[address] = "it has not yet said what it is"
        self._asking[address] = asyncio.create_task(self._ask(address))
        self._patient_until = asyncio.get_running_loop().time() + _ANSWER_SECONDS

    def remove(self, address: str) -> None:
        if asking := self._asking.pop(address, None):
            asking.cancel()
        self.left_out.pop(address, None)
        self._tell(WorkerLeft(address))

    async def settled(self) -> None:
        """Wait for the workers that have just joined, so that none is missing from a count."""
        patience = self._patient_until - asyncio.get_running_loop().time()
        if self._asking and patience > 0:
            await asyncio.wait(self._asking.values(), timeout=patience)

    def remark(self) -> str:
        """A sentence to follow a refusal, if workers were left out of its counts."""
        for address, reason in self.left_out.items():
            return f" {len(self.left_out)} more cannot be reserved; the first is {address}: {reason}"
        return ""

    def close(self) -> None:
        for asking in self._asking.values():
            asking.cancel()

    async def _ask(self, address: str) -> None:
        try:
            worker = worker_from(address, await self._description(address))
        except Exception as error:
            logger.warning("Worker %s cannot be reserved: %s", address, error)
            self.left_out[address] = str(error)
        else:
            del self.left_out[address]
            self._tell(WorkerJoined(worker))
        del self._asking[address]

    async def _description(self, address: str) -> Any:
        while True:
            try:
                reply = await self._scheduler.rpc(address).run(
                    function=dumps(introduce), args=dumps((protocol.VERSION,))
                )
            except OSError:  # A task holds its GIL. Had it died, this would have been cancelled.
                await asyncio.sleep(1)
                continue
            if reply["status"] != "OK":
                raise RuntimeError(reply["exception_text"])
            result = reply["result"]  # The scheduler's connections leave payloads wrapped.
            return result.data if isinstance(result, Serialize) else deserialize(result.header, result.frames)
