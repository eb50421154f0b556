"""Runs of a function on every rank of a reservation, and the removal of their code from the workers."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from distributed.comm import Comm, get_address_host
from distributed.core import ConnectionPool

from scheduler_plugins import protocol
from scheduler_plugins.background import spawn
from scheduler_plugins.dask_internals import borrow_connection, disable_tcp_user_timeout, return_connection
from scheduler_plugins.policy import WHOLE_GPU
from scheduler_plugins.protocol import Message, Op, RankSpec, message
from scheduler_plugins.reservations.isolation import TaskTeardown

if TYPE_CHECKING:
    from scheduler_plugins.controller import Controller
    from scheduler_plugins.reservations.lease import LeaseState


logger = logging.getLogger(__name__)

# An aborted rank is only a symptom, so the run waits this long for the error that caused it.
_CAUSE_SECONDS = 2.0

# The caller should get a rank's own error before it learns that the worker is restarted for it.
_ERROR_DELIVERY_SECONDS = 1.0


@dataclass(frozen=True)
class RunOptions:
    """What a client says about a run when it starts it."""

    generation: int  # Of the reservation's workers, as the client knows them.
    resumes: bool  # Whether it restarts after a fault.
    stops_for_resize: bool  # Whether its ranks return early when they are asked to.


class GangRun:
    """One run on all ranks.

    It relays messages between the client and the ranks, and stops all if one fails.
    """

    def __init__(
        self,
        reservation: str,
        workers: Sequence[str],
        fraction: float,
        pool: ConnectionPool,
        options: RunOptions,
    ) -> None:
        self.options = options
        self.has_reported = False  # Whether a rank has sent its client a message.
        self.is_decided = False
        self.stopped = asyncio.Event()
        self.ranks: dict[str, asyncio.Task[None]] = {}  # Each ends once its rank has left that worker.
        self.with_sticky_error: set[str] = set()  # The workers whose CUDA context their rank broke.
        self._stopped_for_resize = False
        self._reservation = reservation
        self._workers = workers
        self._fraction = fraction
        self._on_sticky_error: Callable[[str], None] | None = None
        # Unbounded, since ranks must not stall behind a client that holds its GIL.
        self._for_client: asyncio.Queue[Message] = asyncio.Queue()
        self._pool = pool
        self._outboxes: list[asyncio.Queue[Message]] = [asyncio.Queue() for _ in workers]
        self._addresses: dict[int, str] = {}
        self._endings: dict[int, Message] = {}

    def start(
        self,
        jobs: Sequence[Any],
        preempted: bool,
        host_threads: Callable[[str], list[int]],
        on_unreachable: Callable[[str], None],
        on_sticky_error: Callable[[str], None] | None,
    ) -> None:
        """Start a rank on each worker.

        `on_sticky_error` is called with a worker whose CUDA context a rank's error broke, before that error
        becomes the outcome.
        """
        secret, self._on_sticky_error = secrets.token_hex(16), on_sticky_error
        for rank, (address, job) in enumerate(zip(self._workers, jobs, strict=True)):
            spec = RankSpec(
                reservation=self._reservation,
                secret=secret,
                rank=rank,
                size=len(self._workers),
                gpu_fraction=self._fraction,
                preempted=preempted,
                host_threads=host_threads(address),
                generation=self.options.generation,
            )
            self._post(
                rank, {"op": protocol.RANK, "reply": False, "spec": asdict(spec), "job": {"payload": job}}
            )
            self.ranks[address] = asyncio.create_task(self._run_rank(rank, on_unreachable))

    async def listen_to(self, client: Comm) -> None:
        """Forward the client's messages to the ranks, and stop the run when the client does."""
        try:
            while (msg := await client.read())["op"] in (Op.GIVE, Op.FINISH_EARLY):
                if msg["op"] == Op.FINISH_EARLY:
                    self._post_to_all(message(Op.FINISH_EARLY))
                else:
                    self._post(msg["rank"], message(Op.GIVE, payload=msg.pop("payload")))
        except Exception:
            client.abort()
        self.fail(Op.FAILED, "the caller stopped the run")

    async def report_to(self, client: Comm) -> None:
        """Forward the ranks' messages to the client, until it has been sent the outcome or has gone."""
        with suppress(OSError):
            while (msg := await self._for_client.get())["op"] in (Op.MESSAGE, Op.WANT):
                await client.write(msg)
            await client.write(msg)

    def notify_preemption(self) -> None:
        self._post_to_all(message(Op.NOTICE))

    def stop_for_resize(self) -> None:
        if self.options.stops_for_resize and not self._stopped_for_resize:
            self._stopped_for_resize = True
            self._post_to_all(message(Op.FINISH_EARLY))

    def fail(self, op: Op, reason: str) -> None:
        self._finish(message(op, reason=reason), reason)

    def _finish(self, outcome: Message, reason: str | None) -> None:
        self._stop(reason)
        if not self.is_decided:
            self.is_decided = True
            self._for_client.put_nowait(outcome)

    def _stop(self, reason: str | None) -> None:
        # All ranks get the same reason, so all keep their NCCL communicator or none does.
        self._post_to_all(message(Op.STOP, reason=reason))
        self.stopped.set()

    def _post(self, rank: int, msg: Message) -> None:
        if not self.stopped.is_set():
            self._outboxes[rank].put_nowait(msg)

    def _post_to_all(self, msg: Message) -> None:
        for rank in range(len(self._workers)):
            self._post(rank, msg)

    async def _run_rank(self, rank: int, on_unreachable: Callable[[str], None]) -> None:
        address = self._workers[rank]
        try:
            comm = await borrow_connection(self._pool, address)
            try:
                disable_tcp_user_timeout(comm)
                await self._relay(rank, comm)
            finally:
                return_connection(self._pool, address, comm)
        except Exception as error:
            logger.info("Lost rank %d on %s: %r", rank, address, error)
            on_unreachable(f"worker {address} (rank {rank}) died or cannot be reached")

    async def _relay(self, rank: int, comm: Comm) -> None:
        writer = asyncio.create_task(_drain(self._outboxes[rank], comm))
        try:
            while (msg := await comm.read())["op"] != Op.LEFT:
                self._on_rank_message(rank, msg)
            if msg["sticky_error"]:
                self.with_sticky_error.add(self._workers[rank])
        except BaseException:
            comm.abort()
            raise
        finally:
            writer.cancel()

    def _on_rank_message(self, rank: int, msg: Message) -> None:
        if self.is_decided:
            return
        match msg["op"]:
            case Op.MESSAGE | Op.WANT:
                self.has_reported |= msg["op"] == Op.MESSAGE
                self._for_client.put_nowait({**msg, "rank": rank})
            case Op.LISTENING:
                self._exchange_addresses(rank, msg["address"])
            case Op.RAISED:
                if msg["sticky_error"] and self._on_sticky_error:
                    self._on_sticky_error(self._workers[rank])
                self._finish({**msg, "rank": rank}, f"rank {rank} failed: {msg['text']}")
            case Op.RETURNED:
                self._post_to_all(message(Op.PEER_RETURNED, rank=rank, calls=msg["calls"]))
                self._record(rank, msg)
            case Op.ABORTED:
                self._stop(msg["reason"])
                if (
                    not self.options.resumes
                ):  # Else a silent rank is waited for, as its worker may prove dead.
                    loop = asyncio.get_running_loop()
                    loop.call_later(_CAUSE_SECONDS, self.fail, Op.FAILED, msg["reason"])
                self._record(rank, msg)

    def _exchange_addresses(self, rank: int, address: str) -> None:
        self._addresses[rank] = address
        if len(self._addresses) == len(self._workers):
            self._post_to_all(message(Op.PEERS, addresses=[at for _, at in sorted(self._addresses.items())]))

    def _record(self, rank: int, ending: Message) -> None:
        self._endings[rank] = ending
        if len(self._endings) < len(self._workers):
            return
        endings = [self._endings[rank] for rank in range(len(self._workers))]
        if aborted := [ending for ending in self._endings.values() if ending["op"] == Op.ABORTED]:
            self.fail(Op.FAILED, aborted[0]["reason"])
        elif any(ending["calls"] != endings[0]["calls"] for ending in endings):
            self.fail(Op.FAILED, "the ranks made different numbers of collective calls")
        else:
            results = [ending["payload"] for ending in endings]
            self._finish(message(Op.DONE, results=results, stopped_for_resize=self._stopped_for_resize), None)
        self._endings.clear()


async def _drain(outbox: asyncio.Queue[Message], comm: Comm) -> None:
    try:
        while True:
            await comm.write(await outbox.get())
    except Exception:
        comm.abort()  # The reader reports it.


class RunManager:
    """Executes one reservation's runs, one after another, and clears its workers when it ends."""

    def __init__(self, lease: "LeaseState", controller: "Controller") -> None:
        self.started = 0  # How many runs.
        self._lease, self._controller = lease, controller
        self._run_lock = asyncio.Lock()  # Held from a run's start until its last rank has left.
        self._gang: GangRun | None = None
        self._rank_exits: dict[str, asyncio.Task[None]] = {}  # Of the last run's ranks, by worker.
        self._processes: dict[str, asyncio.Task[None]] = {}  # Of a submitted job, by worker.
        self._gone: dict[str, asyncio.Event] = {}
        self._workers: Sequence[str] = ()
        self._unsettled: set[GangRun] = set()  # Started, and their clients have yet to confirm the outcome.

    @property
    def is_running(self) -> bool:
        return self._run_lock.locked()

    @property
    def resumes(self) -> bool:
        """Whether a run is under way that restarts after a fault."""
        return self._gang is not None and self._gang.options.resumes

    @property
    def has_work_to_lose(self) -> bool:
        """Whether aborting would cost results. A run that can stop for a resize has none while it loads."""
        return any(
            gang.has_reported or gang.is_decided or not gang.options.stops_for_resize
            for gang in self._unsettled
        )

    def set_workers(self, workers: Sequence[str]) -> None:
        """Start all later runs on these workers."""
        self._gone |= {address: asyncio.Event() for address in workers if address not in self._workers}
        self._workers = workers

    def worker_left(self, address: str) -> None:
        if address in self._gone:
            self._gone[address].set()
        if address in self._processes:
            self._processes[address].cancel()

    def add_process(self, address: str, process: asyncio.Task[None]) -> None:
        """Keep a worker until this task has seen a job's process exit, and cancel it if the worker leaves."""
        self._processes[address] = process

    def notify_preemption(self) -> None:
        if self._gang:
            self._gang.notify_preemption()

    def stop_for_resize(self) -> None:
        if self._gang:
            self._gang.stop_for_resize()

    def stop(self, reason: str) -> None:
        if self._gang:
            self._gang.fail(Op.LOST, reason)

    def clear(self, teardown: TaskTeardown | None) -> dict[str, asyncio.Task[None]]:
        """Return a task for each worker that ran anything, which ends once none of that code is left."""
        used = {*self._rank_exits, *self._processes, *(teardown.workers if teardown else ())}
        return {at: spawn(self._clear(at, teardown)) for at in used.intersection(self._workers)}

    def clear_former(self, address: str) -> asyncio.Task[None]:
        """Return a task that ends once no rank and no cache is left on a worker that a resize takes away."""
        return spawn(self._clear_ranks(address, self._rank_exits.get(address)))

    async def ranks_left(self, workers: Iterable[str]) -> None:
        if exits := [self._rank_exits[address] for address in workers if address in self._rank_exits]:
            await asyncio.wait(exits)

    async def run(self, client: Comm, jobs: list[Any], options: RunOptions) -> None:
        """Serve one RUN exchange."""
        lease = self._lease
        # A submitted job's client does not know.
        resumes = options.resumes or lease.owner.requeues_on_preemption
        disable_tcp_user_timeout(client)
        fraction = lease.request.fraction / WHOLE_GPU
        pool = self._controller.scheduler.rpc
        gang = GangRun(lease.id, self._workers, fraction, pool, replace(options, resumes=resumes))
        listening = asyncio.create_task(gang.listen_to(client))
        await self._run_lock.acquire()
        if lease.ended.done():
            gang.fail(Op.LOST, lease.ended.result())
        elif options.generation != lease.resizer.generation:
            gang.fail(Op.LOST, "it was resized")
        if not gang.is_decided:
            self._gang = gang
            self.started += 1
            # Any neighbour may have broken a shared context, so a job that can resume is not blamed.
            on_sticky_error = self._restart_after_sticky_error if resumes and fraction < 1 else None
            gang.start(
                jobs,
                lease.preemption_notice.done(),
                self._host_threads,
                lambda reason: lease.end(reason, "fault"),
                on_sticky_error,
            )
            self._rank_exits = {at: spawn(self._await_rank_exit(gang, at, listening)) for at in self._workers}
            self._unsettled.add(gang)
        jobs.clear()  # They may hold rows.
        spawn(self._unlock_after_exits())
        try:
            lease.resizer.check()
            await gang.report_to(client)
            await listening
        finally:
            self._unsettled.discard(gang)
        lease.resizer.check()

    def _host_threads(self, address: str) -> list[int]:
        scheduler = self._controller.scheduler
        on_host = scheduler.host_info.get(get_address_host(address), {}).get("addresses", ())
        return [scheduler.workers[at].nthreads for at in on_host]

    async def _unlock_after_exits(self) -> None:
        try:
            await asyncio.gather(*self._rank_exits.values())
        finally:
            self._gang = None
            self._run_lock.release()

    async def _await_rank_exit(self, gang: GangRun, address: str, listening: asyncio.Task[None]) -> None:
        await gang.stopped.wait()
        await self._wait_or_restart(gang.ranks[address], address)
        if address in gang.with_sticky_error:
            await asyncio.wait([listening], timeout=_ERROR_DELIVERY_SECONDS)
            if self._lease.request.fraction == WHOLE_GPU:
                self._lease.end(f"worker {address} was restarted, as {protocol.STICKY_CUDA_ERROR}")
            self._restart_after_sticky_error(address)

    def _restart_after_sticky_error(self, address: str) -> None:
        self._controller.replace_worker(address, protocol.STICKY_CUDA_ERROR)

    async def _clear(self, address: str, teardown: TaskTeardown | None) -> None:
        steps: list[Coroutine[Any, Any, Any]] = []
        if address in self._processes:
            steps.append(asyncio.wait([self._processes[address]]))
        if address in self._rank_exits:
            steps.append(self._clear_ranks(address, self._rank_exits[address]))
        if teardown and address in teardown.workers:
            steps.append(self._clear_tasks(teardown, address))
        await asyncio.gather(*steps)

    async def _clear_ranks(self, address: str, exit: asyncio.Task[None] | None) -> None:
        if exit:
            await exit
            await self._wait_or_restart(asyncio.create_task(self._forget_on(address)), address)

    async def _clear_tasks(self, teardown: TaskTeardown, address: str) -> None:
        await teardown.finished(address)
        await self._wait_or_restart(asyncio.create_task(teardown.stopped(address)), address)

    async def _forget_on(self, address: str) -> None:
        """Have the worker drop the reservation's state, and wait until it says that no rank is left."""
        while True:
            try:
                forget = getattr(self._controller.scheduler.rpc(address), protocol.FORGET)
                may_resume = self._lease.interruption == "fault" and address in self._workers
                await forget(reservation=self._lease.id, may_resume=may_resume)
                return
            except Exception:  # If it is dead, Dask is about to say so.
                await asyncio.sleep(1)

    async def _wait_or_restart(self, leaving: asyncio.Task[None], address: str) -> None:
        """Wait for the reservation's code to leave a worker, and restart the worker on a timeout."""
        grace = self._controller.cluster.settings.stop_grace
        gone = asyncio.create_task(self._gone[address].wait())
        done, _ = await asyncio.wait([leaving, gone], timeout=grace, return_when=asyncio.FIRST_COMPLETED)
        if not done:
            self._controller.replace_worker(address, f"a reservation's code did not stop within {grace:g} s")
            await gone
        leaving.cancel()
        gone.cancel()
