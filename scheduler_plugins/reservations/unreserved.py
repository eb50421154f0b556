"""Ordinary Dask tasks on workers that can be reserved."""

import asyncio
from collections.abc import Collection, Iterable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from dask.typing import Key
from distributed.scheduler import TaskState

from scheduler_plugins.dask_internals import clients_behind, count_abandoned, next_run_id, warn_client
from scheduler_plugins.policy import Obstructed, Request, Worker
from scheduler_plugins.protocol import certified_user
from scheduler_plugins.validation import printable

if TYPE_CHECKING:
    from scheduler_plugins.controller import Controller
    from scheduler_plugins.reservations.lease import LeaseState

# Two tasks on one GPU may run it out of memory, so a reservation's wait this long for others to end.
_SIDE_BY_SIDE_SECONDS = 5.0
_POLL_SECONDS = 0.25
_HEARTBEAT_SECONDS = 1.0
_JUST_BEGUN = 1e-3
_SAMPLE = 16  # Of a worker's tasks, which may be thousands.


class UnreservedTasks:
    """Finds whose ordinary tasks run on a worker, and lets a new reservation start beside slow ones."""

    def __init__(self, controller: "Controller") -> None:
        self._controller, self._scheduler = controller, controller.scheduler
        self._users: dict[str, str] = {}  # The name in each client's latest request.
        self._warned: set[str] = set()
        self._watching: dict[tuple[str, str], asyncio.Task[None]] = {}  # By reservation and worker.

    def set_user(self, client: str, user: str) -> None:
        self._users[client] = user

    def forget_client(self, client: str) -> None:
        self._users.pop(client, None)
        self._warned.discard(client)

    def forget_worker(self, address: str) -> None:
        for (_, watched), watching in list(self._watching.items()):
            if watched == address:
                watching.cancel()

    def busy_seconds(self, address: str, request: Request) -> float:
        """Return how long the worker's oldest task of another client has run, or 0 if there is none."""
        state, lease = self._scheduler.workers.get(address), self._controller.leases.get(request.id)
        if state is None:
            return 0
        client = lease.owner.client if lease else ""
        others = [task for task in self._sample(address) if self._is_foreign(task, client)]
        seconds = [max(state.executing.get(task, 0), _JUST_BEGUN) for task in others]
        # Dask does not see an actor's calls, which may be running at any time.
        has_actors = any(self._is_foreign(actor, client) for actor in islice(state.actors, _SAMPLE))
        return max(seconds, default=_JUST_BEGUN if has_actors or count_abandoned(state) else 0)

    def has_tasks_of(self, address: str, client: str) -> bool:
        """Whether the worker has an unfinished task of this client or of a reservation."""
        return not all(self._is_foreign(task, client) for task in self._sample(address))

    def has_actors_of(self, address: str, client: str) -> bool:
        """Whether the worker has an actor of this client or of a reservation."""
        actors = state.actors if (state := self._scheduler.workers.get(address)) else ()
        return not all(self._is_foreign(actor, client) for actor in islice(actors, _SAMPLE))

    def describe(self, addresses: Collection[str]) -> str | None:
        """Describe what runs on these workers outside any reservation, and for whom."""
        states = list(filter(None, map(self._scheduler.workers.get, addresses)))
        running = {
            "tasks": [task for address in addresses for task in self._sample(address)],
            "actors": [actor for state in states for actor in islice(state.actors, _SAMPLE)],
        }
        for noun, found in running.items():
            if tasks := [task for task in found if not self._controller.isolation.reservations_of(task.key)]:
                owners = sorted({self._name_of(client) for task in tasks for client in clients_behind(task)})
                kinds = sorted({task.prefix.name for task in tasks if task.prefix})
                of_whom = f" of {' and '.join(owners[:3])}" if owners else ""
                return printable(f"unreserved {noun}{of_whom} ({', '.join(kinds[:3]):.100})")
        return "a cancelled task that has not stopped" if any(map(count_abandoned, states)) else None

    def watch(self, lease: "LeaseState", ranks: Iterable[Worker]) -> None:
        """Follow the tasks that others had already started on the GPUs of these new ranks."""
        first_run = next_run_id()
        for worker in self._on_units_of(ranks):
            key = lease.id, worker.address
            watching = self._watching[key] = asyncio.create_task(
                self._watch(lease, worker.address, first_run)
            )
            watching.add_done_callback(partial(self._on_watched, key))
            lease.ended.add_done_callback(partial(_cancel, watching))

    def stop_watching(self, lease: "LeaseState", ranks: Iterable[Worker]) -> None:
        for worker in self._on_units_of(ranks):
            if watching := self._watching.get((lease.id, worker.address)):
                watching.cancel()

    def warn_of_stranded_tasks(self) -> None:
        """Warn clients whose tasks need a GPU worker under `require-reservation`, and would wait silently."""
        if not self._controller.cluster.settings.require_reservation:
            return
        isolation = self._controller.isolation
        for task in isolation.stranded_by_gpu_cordon(_SAMPLE):
            for client in clients_behind(task) - self._warned:
                self._warned.add(client)
                cause = (
                    self._controller.config.problem if not self._controller.config.was_ever_valid else None
                )
                warn_client(
                    self._scheduler,
                    client,
                    f"Task {task.key!r:.100} waits, as GPU workers run only the tasks of reservations "
                    f"(gpuboost.require-reservation). {cause or 'Submit it inside `gpuboost.reserve`.'}",
                )

    async def _watch(self, lease: "LeaseState", address: str, first_run: int) -> None:
        controller, client = self._controller, lease.owner.client
        if not any(self._is_foreign(task, client) for task in self._sample(address)):
            # Only a heartbeat tells of a task that was just cancelled.
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            if (state := self._scheduler.workers.get(address)) is None or not count_abandoned(state):
                return
        # Until the worker answers, which it cannot while a task holds its GIL, the scheduler's view stands.
        self._set_obstructed(lease, address, self.busy_seconds(address, lease.request) > _JUST_BEGUN)
        displace_at, displaced = controller.now() + _SIDE_BY_SIDE_SECONDS, list[Key]()
        try:
            while True:
                running = await controller.isolation.tasks.executing(
                    address, before=first_run, displace=displaced
                )
                others = [key for key in running if self._is_foreign(self._scheduler.tasks.get(key), client)]
                if not others:
                    return
                self._set_obstructed(lease, address, True)
                await asyncio.sleep(_POLL_SECONDS)
                displaced = others if controller.now() >= displace_at else []
        finally:
            self._set_obstructed(lease, address, False)

    def _on_watched(self, key: tuple[str, str], watching: asyncio.Task[None]) -> None:
        if self._watching.get(key) is watching:
            del self._watching[key]

    def _on_units_of(self, ranks: Iterable[Worker]) -> list[Worker]:
        on_unit = self._controller.cluster.inventory.on
        return [worker for rank in ranks for worker in on_unit.get(rank.unit, ())]

    def _set_obstructed(self, lease: "LeaseState", address: str, is_obstructed: bool) -> None:
        if is_obstructed != (address in lease.obstructed):
            lease.obstructed ^= {address}
            self._controller.dispatch(Obstructed(lease.id, tuple(lease.obstructed)))

    def _sample(self, address: str) -> list[TaskState]:
        """Return some of the worker's tasks, with those that have started first."""
        if (state := self._scheduler.workers.get(address)) is None or not state.processing:
            return []
        started = [task for task in state.executing if task in state.processing]
        return list(dict.fromkeys([*started[:_SAMPLE], *islice(state.processing, _SAMPLE)]))

    def _is_foreign(self, task: TaskState | None, client: str) -> bool:
        """Whether it is another client's ordinary task.

        None is one that is forgotten, but whose thread runs on.
        """
        if task is None:
            return True
        return not self._controller.isolation.reservations_of(task.key) and client not in clients_behind(task)

    def _name_of(self, client: str) -> str:
        stream = self._scheduler.client_comms.get(client)
        comm = stream and stream.comm
        if user := (comm and certified_user(comm)) or self._users.get(client):
            return f"user {user!r}"
        return f"client {client:.100} at {comm.peer_address}" if comm else f"client {client:.100}"


def _cancel(watching: asyncio.Task[None], ended: object) -> None:
    watching.cancel()
