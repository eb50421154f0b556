"""Learning what each worker is as it joins, and whether it is fit for work afterwards."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler
from distributed.protocol import Serialize, deserialize
from distributed.protocol.pickle import dumps

from scheduler_plugins import protocol
from scheduler_plugins.config_watch import ConfigWatch
from scheduler_plugins.devices import Reading
from scheduler_plugins.introduction import introduce, worker_from
from scheduler_plugins.policy import Diagnosed, Worker, WorkerJoined, WorkerLeft
from scheduler_plugins.policy.inventory import RETIRING

logger = logging.getLogger(__name__)

# How long after a worker joins requests wait for its answer.
ANSWER_SECONDS = 15.0


@dataclass
class Member:
    worker: Worker
    process: tuple[str, int, float]  # Its machine's name, its id there, and when it started.
    sentence: str | None = None  # Why it is being restarted.
    gpu_fault: str | None = None
    reading: Reading = field(default_factory=Reading)
    is_retiring: bool = False  # An adaptive cluster may be about to close it.
    is_closing: bool = False

    @property
    def diagnosis(self) -> Diagnosed:
        fault = self.sentence or self.gpu_fault or (RETIRING if self.is_retiring or self.is_closing else None)
        return Diagnosed(self.worker.address, fault)

    @property
    def may_return(self) -> bool:
        return self.sentence is not None or not (self.is_retiring or self.is_closing)


class Roster:
    def __init__(
        self,
        scheduler: Scheduler,
        config: ConfigWatch,
        tell: Callable[..., None],
        replace_worker: Callable[[str, str], None],
    ) -> None:
        self.members: dict[str, Member] = {}
        self._left_out: dict[str, str] = {}  # Why each of these workers cannot be reserved.
        self._scheduler, self._config = scheduler, config
        self._tell, self._replace_worker = tell, replace_worker
        self._asking: dict[str, asyncio.Task[None]] = {}
        self._examining: dict[str, asyncio.Task[None]] = {}
        self._on_gpu: dict[str, dict[str, int]] = {}  # The process of each worker, by unit and address.
        self._patient_until = 0.0

    def add(self, address: str) -> None:
        self._left_out[address] = "it has not yet said what it is"
        self._asking[address] = asyncio.create_task(self._ask(address))
        self._patient_until = asyncio.get_running_loop().time() + ANSWER_SECONDS

    def remove(self, address: str) -> None:
        for tasks in (self._asking, self._examining):
            if task := tasks.pop(address, None):
                task.cancel()
        self._left_out.pop(address, None)
        if member := self.members.pop(address, None):
            del self._on_gpu[member.worker.unit][address]
            if not self._on_gpu[member.worker.unit]:
                del self._on_gpu[member.worker.unit]
        self._tell(WorkerLeft(address, may_return=member is not None and member.may_return))

    def condemn(self, address: str, why: str) -> bool:
        """Keep a worker out of grants for good. False if it is gone or condemned already."""
        if (member := self.members.get(address)) is None or member.sentence:
            return False
        member.sentence = why
        self._tell(member.diagnosis)
        return True

    def is_condemned(self, address: str) -> bool:
        return address in self.members and self.members[address].sentence is not None

    def set_retiring(self, address: str, is_retiring: bool) -> None:
        if (member := self.members.get(address)) and member.is_retiring != is_retiring:
            member.is_retiring = is_retiring
            self._tell(member.diagnosis)

    def set_closing(self, address: str, is_closing: bool) -> None:
        if (member := self.members.get(address)) and member.is_closing != is_closing:
            member.is_closing = is_closing
            self._tell(member.diagnosis)

    async def settled(self) -> None:
        """Wait for the workers that have just joined, so that none is missing from a count."""
        patience = self._patient_until - asyncio.get_running_loop().time()
        if self._asking and patience > 0:
            await asyncio.wait(self._asking.values(), timeout=patience)

    def remark(self) -> str:
        """A sentence to follow a refusal, if workers were left out of its counts."""
        for address, reason in self._left_out.items():
            return f" {len(self._left_out)} more cannot be reserved; the first is {address}: {reason}"
        return ""

    def why_left_out(self, address: str) -> str | None:
        return self._left_out.get(address)

    def warning(self) -> str | None:
        """Of the workers that will never be granted, such as those of another release."""
        if not (unfit := [address for address in self._left_out if address not in self._asking]):
            return None
        others = f" and {len(unfit) - 1} more" if len(unfit) > 1 else ""
        return (
            f"Worker {unfit[0]}{others} cannot be reserved: {self._left_out[unfit[0]].rstrip('.')}. "
            "`gpuboost doctor` tells more."
        )

    def close(self) -> None:
        for task in [*self._asking.values(), *self._examining.values()]:
            task.cancel()

    async def _ask(self, address: str) -> None:
        try:
            description = await self._description(address)
            member = Member(worker_from(address, description), tuple(description["process"]))
            member.gpu_fault = await self._examine(member)
        except Exception as error:
            logger.warning("Worker %s cannot be reserved: %s", address, error)
            self._left_out[address] = str(error)
        else:
            del self._left_out[address]
            self._enrol(member)
        del self._asking[address]

    def _enrol(self, member: Member) -> None:
        worker = member.worker
        self.members[worker.address] = member
        self._on_gpu.setdefault(worker.unit, {})[worker.address] = member.process[1]
        self._tell(WorkerJoined(worker), *([member.diagnosis] if member.gpu_fault else []))
        if worker.gpu and worker.gpu.uuid:
            self._examining[worker.address] = asyncio.create_task(self._keep_examining(member))

    async def _description(self, address: str) -> Any:
        while True:
            try:
                return await run_on(self._scheduler, address, introduce, protocol.VERSION)
            except OSError:  # A task holds its GIL. Had it died, this would have been cancelled.
                await asyncio.sleep(1)

    async def _keep_examining(self, member: Member) -> None:
        address = member.worker.address
        while True:
            await asyncio.sleep(self._config.config.health_interval)
            fault = await self._examine(member)
            if fault == protocol.POISONED:
                self._replace_worker(address, fault)
            elif fault != member.gpu_fault:
                logger.warning(
                    "The GPU of worker %s %s", address, f"is left out: {fault}" if fault else "is sound"
                )
                member.gpu_fault = fault
                self._tell(member.diagnosis)

    async def _examine(self, member: Member) -> str | None:
        """Take a reading of its GPU, and return the fault."""
        worker = member.worker
        if not (worker.gpu and worker.gpu.uuid):
            return None
        examine = getattr(self._scheduler.rpc(worker.address), protocol.HEALTH)
        try:
            findings = await examine(
                uuid=worker.gpu.uuid, own_pids=list(self._on_gpu.get(worker.unit, {}).values())
            )
        except Exception:  # It is busy or dying, which says nothing of its GPU.
            return member.gpu_fault
        member.reading = Reading(**findings["reading"])
        return findings["fault"]


async def run_on(scheduler: Scheduler, address: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function on a worker or a nanny."""
    reply = await scheduler.rpc(address).run(function=dumps(function), args=dumps(args))
    if reply["status"] != "OK":
        raise RuntimeError(reply["exception_text"])
    result = reply["result"]  # The scheduler's connections leave payloads wrapped.
    return result.data if isinstance(result, Serialize) else deserialize(result.header, result.frames)
