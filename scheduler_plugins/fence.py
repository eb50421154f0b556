"""Keeping others' tasks off reserved workers, and the holder's on them."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakKeyDictionary

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from scheduler_plugins import protocol
from scheduler_plugins.internals import Gate, is_shuffle_output
from scheduler_plugins.traffic import Traffic


@dataclass
class Tenant:
    """A running reservation, as far as tasks are concerned."""

    client: str
    workers: tuple[str, ...]
    captures: bool  # Whether its client's ordinary tasks belong to it.
    claimed: set[Key] = field(default_factory=set)  # Keys that belong to it once their graph arrives.
    traffic: Traffic | None = None


class Fence:
    def __init__(self, scheduler: Scheduler) -> None:
        self.tenants: dict[str, Tenant] = {}
        self.fenced: Mapping[str, str] = {}  # Reservation by worker address.
        self.gate = Gate(scheduler, self)
        self._scheduler = scheduler
        self._owners: WeakKeyDictionary[TaskState, tuple[str, ...]] = WeakKeyDictionary()
        self._evictions: dict[int, tuple[str, asyncio.Future[None]]] = {}
        self._tickets = count()

    def move_to(self, fenced: Mapping[str, str]) -> None:
        """Fence exactly these workers. One that passes between holders is never open in between."""
        before, self.fenced = self.fenced, fenced
        changed = [address for address, holder in fenced.items() if before.get(address) != holder]
        for address in changed:
            self.gate.close(address)
        for address in before.keys() - fenced.keys():
            self.gate.open(address)
        if changed:
            self._adopt_stranded_work()
        for address in changed:
            self._evict(address)
        if not self.tenants:
            self._owners.clear()

    def evictions(self, reservation: str) -> list[asyncio.Future[None]]:
        """What to wait for until no more of others' tasks can start on the reservation's workers."""
        return [done for at, done in self._evictions.values() if self.fenced.get(at) == reservation]

    def forget_worker(self, address: str) -> None:
        for ticket in [ticket for ticket, (at, _) in self._evictions.items() if at == address]:
            self.evicted(ticket)
        self._adopt_stranded_work()

    def claim(self, reservation: str, keys: Collection[Key]) -> None:
        """Compute what these keys still need on the reserved workers, and count what that moves."""
        tenant = self.tenants[reservation]
        tenant.claimed.update(keys)
        tenant.traffic = Traffic(len(tenant.workers))
        self._adopt(_unfinished(self._tasks(keys)), (reservation,))

    def settle_claim(self, reservation: str, keys: Collection[Key]) -> int:
        """End a claim, and return the bytes that it moved."""
        tenant = self.tenants[reservation]
        tenant.claimed.difference_update(keys)
        traffic, tenant.traffic = tenant.traffic, None
        return traffic.nbytes if traffic else 0

    def on_graph(self, client: str, wanted: set[Key]) -> None:
        """Give the tasks of the graph that is arriving to their reservations, or to none."""
        if owners := self._owners_of_graph(client, wanted):
            # Ending the walk at adopted tasks keeps a long chain of submissions linear.
            self._adopt(_unfinished(self._tasks(wanted), self._is_unowned), owners)
        else:
            # A holder's spent tasks stay known as lineage, and another's graph may have the same keys.
            for task in _unfinished(self._tasks(wanted), lambda task: task.state == "released"):
                self._owners.pop(task, None)

    def homes(self, task: TaskState) -> Collection[WorkerState]:
        if is_shuffle_output(task):
            # A shuffle that began before the fence went up can finish only where its rows already are.
            return self._workers(at for at in task.worker_restrictions or () if at in self.fenced)
        reserved = self._workers(at for tenant in self._tenants_of(task) for at in tenant.workers)
        allowed = [worker for worker in reserved if self._satisfies(worker, task)]
        return allowed or (reserved if task.loose_restrictions else ())

    def placed(self, task: TaskState, worker: WorkerState) -> None:
        for tenant in self._tenants_of(task):
            if tenant.traffic:
                tenant.traffic.count(task, worker)

    def evicted(self, ticket: int) -> None:
        if eviction := self._evictions.pop(ticket, None):
            eviction[1].set_result(None)

    def _evict(self, address: str) -> None:
        ticket = next(self._tickets)
        if self.gate.evict(address, ticket):
            self._evictions[ticket] = address, asyncio.get_running_loop().create_future()

    def _owners_of_graph(self, client: str, wanted: set[Key]) -> tuple[str, ...]:
        origin, capturing = self.gate.origin, self._capturing(client)
        claimant = [
            id for id, tenant in self.tenants.items() if tenant.client == client and wanted & tenant.claimed
        ]
        innermost = [id for id in origin.annotations.get(protocol.ANNOTATION, ()) if id in capturing][-1:]
        parent = None if origin.task is None else self._scheduler.tasks.get(origin.task)
        inherited = [id for id in self._owners.get(parent, ()) if id in self.tenants] if parent else []
        return tuple(claimant or innermost or inherited or capturing)

    def _adopt(self, tasks: Iterable[TaskState], owners: tuple[str, ...]) -> None:
        adopted = list(filter(self._is_unowned, tasks))
        self._owners.update(dict.fromkeys(adopted, owners))
        self.gate.reconsider(adopted)

    def _adopt_stranded_work(self) -> None:
        """A holder would wait for ever on earlier work of its own that no open worker can take."""
        for id, tenant in self.tenants.items():
            self._adopt(self._stranded(self._tasks(tenant.claimed)), (id,))
        for client in {tenant.client for tenant in self.tenants.values() if tenant.captures}:
            if state := self._scheduler.clients.get(client):
                self._adopt(self._stranded(state.wants_what), self._capturing(client))

    def _stranded(self, wanted: Iterable[TaskState]) -> list[TaskState]:
        def has_open_worker(task: TaskState) -> bool:
            return any(task.loose_restrictions or self._satisfies(at, task) for at in self._scheduler.running)

        return [task for task in _unfinished(wanted) if not has_open_worker(task)]

    def _is_unowned(self, task: TaskState) -> bool:
        return task.state == "released" or not self._tenants_of(task)

    def _satisfies(self, worker: WorkerState, task: TaskState) -> bool:
        needs = task.resource_restrictions or {}
        if any(worker.resources.get(name, 0) < amount for name, amount in needs.items()):
            return False
        addresses = task.worker_restrictions or ()
        hosts = [self._scheduler.coerce_hostname(host) for host in task.host_restrictions or ()]
        return not (addresses or hosts) or worker.address in addresses or worker.host in hosts

    def _capturing(self, client: str) -> tuple[str, ...]:
        return tuple(id for id, tenant in self.tenants.items() if tenant.captures and tenant.client == client)

    def _tenants_of(self, task: TaskState) -> list[Tenant]:
        return [self.tenants[id] for id in self._owners.get(task, ()) if id in self.tenants]

    def _tasks(self, keys: Iterable[Key]) -> list[TaskState]:
        return [task for key in keys if (task := self._scheduler.tasks.get(key))]

    def _workers(self, addresses: Iterable[str]) -> list[WorkerState]:
        return [worker for address in addresses if (worker := self._scheduler.workers.get(address))]


def _unfinished(
    wanted: Iterable[TaskState], follow: Callable[[TaskState], bool] = lambda task: True
) -> set[TaskState]:
    """The tasks and all that they still wait for, as far as `follow` allows."""
    stack, found = list(wanted), set()
    while stack:
        task = stack.pop()
        if task not in found and task.state not in ("memory", "erred") and follow(task):
            found.add(task)
            stack.extend(task.dependencies)
    return found
