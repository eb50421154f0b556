"""The handlers that gpuboost adds to a Dask worker, to run ranks and jobs' processes and to check the GPU."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from distributed import Worker
from distributed.comm import Comm
from distributed.core import Status

from gpuboost.cluster.worker.cache import WorkerCaches
from gpuboost.cluster.worker.process import JobProcess, job_runs, missing_paths
from gpuboost.cluster.worker.rank import Rank, error_message
from gpuboost.collective.nccl import CountingNcclCommunicator
from gpuboost.runtime.cuda.sticky_errors import has_sticky_cuda_error
from scheduler_plugins import protocol
from scheduler_plugins.jobs.protocol import JOB_RUNS, MISSING_PATHS, PROCESS, ProcessSpec
from scheduler_plugins.protocol import Message, Op, RankSpec, message
from scheduler_plugins.workers.nvml import gpu_fault, read_gpu

_NVML_SECONDS = 30.0


def install(worker: Worker) -> None:
    """Add gpuboost's handlers to a worker, unless it has them. The scheduler plugin has this called."""
    if protocol.RANK not in worker.handlers:
        agent = WorkerAgent(worker)
        worker.handlers.update({protocol.RANK: agent.serve_rank, protocol.FORGET: agent.forget})
        worker.handlers[protocol.WHERE] = agent.locate_rank
        worker.handlers[protocol.HEALTH] = HealthHandler().check
        worker.handlers[PROCESS] = agent.serve_process
        worker.handlers.update({JOB_RUNS: job_runs, MISSING_PATHS: missing_paths})


class WorkerAgent:
    """Runs this worker's ranks outside Dask's thread pool, and keeps reservations' state between runs."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._nccl: dict[str, CountingNcclCommunicator] = {}  # By reservation, since NCCL is slow to start.
        self._generations: dict[str, int] = {}  # Of the workers that each of those joins.
        self._ranks: dict[str, Rank] = {}
        self._caches = WorkerCaches()

    async def serve_rank(self, comm: Comm, spec: dict[str, Any], job: Message) -> None:
        """Run one rank, and relay its messages: the worker's side of the RANK exchange."""
        id = spec["reservation"]
        cache = await self._caches.open(id)
        nccl = self._nccl_for(id, spec["generation"])
        try:
            rank = Rank(self._worker, RankSpec(**spec), nccl, cache)
            rank.start(job)
        except Exception as error:  # The worker is out of files or threads.
            self._nccl.pop(id).abort("the rank could not start")
            await _decline(comm, error)
            return
        self._ranks[id] = rank
        sending = asyncio.create_task(_send_outbox(rank, comm))
        reason: str | None = "the connection to the scheduler closed"
        try:
            with suppress(OSError):
                while (received := await comm.read())["op"] != Op.STOP:
                    rank.handle(received)
                reason = received["reason"]
        finally:
            rank.stop(reason)
            if reason is not None:
                self._nccl.pop(id, None)
        await rank.exited.wait()
        del self._ranks[id]
        rank.outbox.put_nowait(message(Op.LEFT, sticky_error=rank.has_sticky_error))
        await sending

    async def serve_process(self, comm: Comm, spec: dict[str, Any]) -> None:
        """Run one process of a submitted job: the worker's side of the PROCESS exchange."""
        await JobProcess(self._worker, ProcessSpec(**spec)).serve(comm)

    def locate_rank(self, reservation: str) -> Message | None:
        """Return where in its code the reservation's rank is, if it has one here."""
        rank = self._ranks.get(reservation)
        return rank.locate() if rank else None

    async def forget(self, reservation: str, may_resume: bool = False) -> None:
        """Stop the reservation's rank, and free its NCCL communicator and its cache."""
        reason = "the reservation has ended"
        self._generations.pop(reservation, None)
        if nccl := self._nccl.pop(reservation, None):
            nccl.abort(reason)
        if rank := self._ranks.get(reservation):
            rank.stop(reason)
            await rank.exited.wait()
        await self._caches.forget(reservation, may_resume)

    def _nccl_for(self, reservation: str, generation: int) -> CountingNcclCommunicator:
        """Return the reservation's NCCL communicator, which is a new one after a resize."""
        if self._generations.get(reservation) != generation and (stale := self._nccl.pop(reservation, None)):
            stale.abort("the reservation was resized")
        self._generations[reservation] = generation
        return self._nccl.setdefault(reservation, CountingNcclCommunicator())


class HealthHandler:
    """Answers the scheduler's health checks of this worker's GPU."""

    def __init__(self) -> None:
        self._reading: asyncio.Future[Message] | None = None

    async def check(self, uuid: str, own_pids: Collection[int]) -> Message:
        """Return the GPU's fault, if it has one, and its current load."""
        # NVML can hang on a dying GPU, and must then keep only one thread.
        if self._reading is None or self._reading.done():
            self._reading = asyncio.ensure_future(asyncio.to_thread(_read_health, uuid, own_pids))
        await asyncio.wait([self._reading], timeout=_NVML_SECONDS)
        if self._reading.done():
            return self._reading.result()
        return {"fault": "its driver does not answer", "reading": {}}


def _read_health(uuid: str, own_pids: Collection[int]) -> Message:
    fault = gpu_fault(uuid, own_pids) or (protocol.STICKY_CUDA_ERROR if has_sticky_cuda_error() else None)
    return {"fault": fault, "reading": asdict(read_gpu(uuid))}


async def _decline(comm: Comm, error: Exception) -> None:
    """Report that the rank could not start, and finish the exchange."""
    with suppress(OSError):
        await comm.write(error_message(error))
        while (await comm.read())["op"] != Op.STOP:
            pass
        await comm.write(message(Op.LEFT, sticky_error=False))


async def _send_outbox(rank: Rank, comm: Comm) -> None:
    try:
        while True:
            outgoing = await rank.outbox.get()
            if outgoing["op"] == Op.RAISED and rank.worker.status in (Status.closing, Status.closed):
                comm.abort()  # The shutdown likely caused the error, so it counts as a lost worker.
                return
            await comm.write(outgoing, on_error="raise")
            if outgoing["op"] == Op.LEFT:
                return
    except Exception:
        comm.abort()  # The reader stops the rank.
