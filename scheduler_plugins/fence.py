"""Keeping others' tasks off reserved workers, and the holder's on them."""

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakKeyDictionary

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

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
        if changed and not self._scheduler.running:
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

    def claim(self, reservation: str, keys: Collection[Key]) -> None:
        """Compute what these keys still need on the reserved workers, and count what that moves."""
        tenant = self.tenants[reservation]
        tenant.claimed.update(keys)
        tenant.traffic = Traffic(len(tenant.workers))
        self._adopt(self._tasks(keys), (reservation,))

    def settle_claim(self, reservation: str, keys: Collection[Key]) -> int:
        """End a claim, and return the bytes that it moved."""
        tenant = self.tenants[reservation]
        tenant.claimed.difference_update(keys)
        traffic, tenant.traffic = tenant.traffic, None
        return traffic.nbytes if traffic else 0

    def on_graph(self, client: str, wanted: set[Key], blocks: Sequence[str]) -> None:
        """Adopt a new graph, submitted inside the `with` blocks of these reservations, outermost first."""
        capturing = self._capturing(client)
        claimant = [
            id for id, tenant in self.tenants.items() if tenant.client == client and wanted & tenant.claimed
        ]
        innermost = [id for id in blocks if id in capturing][-1:]
        if owners := claimant or innermost or capturing:
            self._adopt(self._tasks(wanted), tuple(owners))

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

    def _adopt(self, tasks: Iterable[TaskState], owners: tuple[str, ...]) -> None:
        """Confine the tasks and all that they still wait for, which might else find no open worker."""
        stack, seen = list(tasks), set()
        while stack:
            task = stack.pop()
            if task in seen or task.state in ("memory", "erred"):
                continue
            seen.add(task)
            stack.extend(task.dependencies)
            if task.state == "released" or not self._tenants_of(task):
                self._owners[task] = owners
        self.gate.reconsider(seen)

    def _adopt_stranded_work(self) -> None:
        """With every worker reserved, a holder would wait for ever on what it submitted beforehand."""
        for client in {tenant.client for tenant in self.tenants.values() if tenant.captures}:
            if state := self._scheduler.clients.get(client):
                self._adopt(state.wants_what, self._capturing(client))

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
