"""The scheduler plugin, which connects Dask's hooks and handlers to the components that serve them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from distributed.comm import Comm
from distributed.scheduler import WorkerState

from scheduler_plugins import protocol
from scheduler_plugins.admin.accounting import Accounting
from scheduler_plugins.admin.commands import AdminCommands, list_problems
from scheduler_plugins.controller import Controller
from scheduler_plugins.jobs.commands import JobCommands
from scheduler_plugins.jobs.manager import JobManager
from scheduler_plugins.jobs.protocol import SUBMIT
from scheduler_plugins.jobs.submission import SubmitHandler
from scheduler_plugins.monitoring import start_monitoring
from scheduler_plugins.protocol import Message, Op, message
from scheduler_plugins.reservations.handler import ReserveHandler
from scheduler_plugins.reservations.idle import IdleMonitor
from scheduler_plugins.reservations.runs import RunOptions
from scheduler_plugins.reservations.stalls import CHECK_SECONDS, StallDetector
from scheduler_plugins.workers.autoscaling import Autoscaler
from scheduler_plugins.workers.liveness import LIVENESS_CHECK_SECONDS, LivenessMonitor
from scheduler_plugins.workers.restarts import RestartGuard

logger = logging.getLogger(__name__)

# A scheduler that is killed loses this many seconds of recorded usage.
_FLUSH_SECONDS = 5.0


class ReservationPlugin(SchedulerPlugin):
    """The Dask plugin that lets clients reserve workers.

    It builds the components and routes calls to them.
    """

    name = protocol.PLUGIN_NAME
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        # A preload registers the plugin before the scheduler starts its plugins.
        if protocol.RESERVE in scheduler.handlers:
            return
        # Nothing may be awaited here: Dask would let a second client's registration in meanwhile.
        self._controller = controller = Controller(scheduler)
        self._autoscaler = Autoscaler(controller)
        self._restarts = RestartGuard(controller)
        self._liveness = LivenessMonitor(controller)
        self._reserve_handler = ReserveHandler(controller, self._autoscaler, self._liveness)
        self._stalls = StallDetector(controller, self._liveness)
        self._idle = IdleMonitor(controller, self._liveness)
        self._accounting = Accounting(controller.cluster, controller.now)
        self._jobs = JobManager(controller)
        job_commands = JobCommands(controller, self._jobs)
        self._submit_handler = SubmitHandler(controller, self._jobs, job_commands, self._autoscaler)
        snapshots = start_monitoring(
            controller,
            self._accounting,
            job_commands,
            partial(list_problems, controller, self._accounting, self._jobs),
        )
        self._admin = AdminCommands(controller, self._accounting, self._jobs, job_commands, snapshots.latest)
        controller.config.check()
        self._opening = asyncio.create_task(self._admin.restore_state(controller.config.config))
        self._routines = [
            asyncio.create_task(self._every(LIVENESS_CHECK_SECONDS, self._check_periodically)),
            asyncio.create_task(self._every(CHECK_SECONDS, self._stalls.check)),
            asyncio.create_task(self._every(CHECK_SECONDS, self._idle.check)),
            asyncio.create_task(self._every(CHECK_SECONDS, self._autoscaler.forget_lost_workers)),
            asyncio.create_task(self._every(CHECK_SECONDS, self._jobs.tidy)),
            asyncio.create_task(self._every(_FLUSH_SECONDS, self._accounting.flush)),
        ]
        scheduler.stream_handlers[protocol.BEAT] = self._on_heartbeat
        scheduler.handlers.update(
            {
                protocol.RESERVE: self._reserve,
                SUBMIT: self._submit,
                protocol.RUN: self._run,
                protocol.CLAIM: self._claim,
                protocol.LOCATE: self._locate,
                protocol.OPERATE: self._operate,
            }
        )
        for address in scheduler.workers:
            controller.registry.add(address)

    async def before_close(self) -> None:
        await self._opening
        await self._jobs.stop()
        self._controller.close()
        if not self._restarts.is_shutting_down:
            self._reserve_handler.hang_up_on_all()
        for routine in self._routines:
            routine.cancel()
        await self._accounting.flush()

    async def close(self) -> None:
        await self._accounting.close()
        await self._jobs.store.close()

    def restart(self, scheduler: Scheduler) -> None:
        self._restarts.expect_restart(scheduler.workers, "the cluster was restarted")

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._controller.registry.add(worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        for lease in self._controller.leases_occupying(worker):
            lease.runs.worker_left(worker)
        self._controller.isolation.forget_worker(worker)
        self._controller.unreserved.forget_worker(worker)
        self._controller.registry.remove(worker)
        self._controller.isolation.move({worker: None})

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self._controller.end(self._controller.attached_leases(client), "its client closed")
        self._reserve_handler.hang_up(client)  # It may only have lost its connection, and then asks again.
        self._controller.unreserved.forget_client(client)

    def update_graph(self, scheduler: Scheduler, *, client: str, keys: set[Key], **kwargs: Any) -> None:
        if self._controller.isolation.tenants:
            self._controller.isolation.on_graph(client, keys)

    def valid_workers_downscaling(
        self, scheduler: Scheduler, workers: list[WorkerState]
    ) -> list[WorkerState]:
        return self._autoscaler.filter_removable(workers)

    async def _every(self, seconds: float, routine: Callable[[], Awaitable[None]]) -> None:
        await asyncio.shield(self._opening)
        while True:
            await asyncio.sleep(seconds)
            try:
                await routine()
            except Exception:
                logger.exception("gpuboost's plugin failed, and goes on")

    async def _check_periodically(self) -> None:
        self._controller.config.check()
        self._liveness.check()
        self._controller.idle_guard.set_active(self._controller.is_in_use)
        self._controller.unreserved.warn_of_stranded_tasks()

    def _on_heartbeat(self, client: str, progress: Message | None = None) -> None:
        self._liveness.record_heartbeat(client)
        self._reserve_handler.answer_heartbeat(client)
        for id, update in (progress or {}).items():
            if (lease := self._controller.leases.get(id)) and lease.owner.client == client:
                lease.progress.update(update, self._controller.now())

    async def _reserve(self, comm: Comm, **fields: Any) -> None:
        await asyncio.shield(self._opening)
        await self._reserve_handler.serve(comm, fields.get("version"), fields.get("client"))

    async def _submit(self, comm: Comm, **fields: Any) -> None:
        await asyncio.shield(self._opening)
        await self._submit_handler.serve(comm, fields)

    async def _operate(self, comm: Comm, **fields: Any) -> Message:
        await asyncio.shield(self._opening)
        return await self._admin.answer(comm, fields)

    async def _run(self, comm: Comm, reservation: str, jobs: Message, **options: Any) -> None:
        lease = self._controller.leases.get(reservation)
        payloads = list(jobs.pop("payloads"))  # Taken out, since Dask keeps a handler's arguments alive.
        run = RunOptions(**options)
        if lease is None or (run.generation, len(payloads)) != (lease.resizer.generation, len(lease.ranks)):
            await comm.write(message(Op.LOST, reason="it is no longer held"))
        else:
            await lease.runs.run(comm, payloads, run)

    def _claim(self, reservation: str, keys: Collection[Key]) -> Message | None:
        """Claim the keys for the reservation. Return a task that they need and that can never run, if any."""
        if reservation in self._controller.isolation.tenants and (
            stuck := self._controller.isolation.claim(reservation, keys)
        ):
            return {"key": stuck.key, "workers": sorted(stuck.worker_restrictions or ())}
        return None

    def _locate(self, reservation: str, keys: Collection[Key], may_wait: bool) -> Message | None:
        """Say where the keys are, or return None if the reservation is over.

        A caller that `may_wait` gets an empty answer while one of the keys is still being computed.
        """
        scheduler, tenant = self._controller.scheduler, self._controller.isolation.tenants.get(reservation)
        if tenant is None:
            return None
        tasks = [scheduler.tasks.get(key) for key in keys]
        wanted = scheduler.clients[tenant.client].wants_what
        if may_wait and any(
            task and task in wanted and task.state not in ("memory", "erred") for task in tasks
        ):
            self._controller.isolation.claim(reservation, keys)
            return {}
        return {
            "holders": [[at.address for at in task.who_has or ()] if task else [] for task in tasks],
            "nbytes": [task.get_nbytes() if task else 0 for task in tasks],
            "moved": self._controller.isolation.settle_claim(reservation, keys),
        }
