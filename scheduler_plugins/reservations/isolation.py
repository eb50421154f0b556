"""Isolation: keeping others' tasks off reserved workers, and a reservation's own tasks on them."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, islice
from weakref import WeakKeyDictionary, WeakSet

from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from scheduler_plugins import protocol
from scheduler_plugins.dask_internals import (
    Cordon,
    SchedulerTasks,
    admit_scattered_data,
    is_shuffle_barrier,
    is_shuffle_output,
    next_run_id,
)

# Graphs may still arrive from a lost reservation: those on their way, and those of tasks yet to stop.
_REFUSAL_SECONDS = 600.0
_UNFINISHED = ("waiting", "queued", "no-worker", "processing")


class TransferCounter:
    """Counts the bytes that one job's tasks move between workers."""

    def __init__(self, n_workers: int) -> None:
        self.nbytes = 0
        self._n_workers = n_workers
        self._fetched: set[tuple[Key, str]] = set()
        self._watched: set[Key] = set()

    def watch(self, tasks: Iterable[TaskState]) -> None:
        self._watched.update(task.key for task in tasks)

    def count(self, task: TaskState, worker: WorkerState) -> None:
        if task.key not in self._watched:
            return
        if is_shuffle_barrier(task.run_spec):
            self._count_shuffle(task)
            return
        for source in task.dependencies:
            if worker not in (source.who_has or ()) and (source.key, worker.address) not in self._fetched:
                self._fetched.add((source.key, worker.address))
                self.nbytes += source.get_nbytes()

    def _count_shuffle(self, barrier: TaskState) -> None:
        # An estimate: a P2P shuffle bypasses Dask's transfers, and one row in n stays where it is.
        sources = {source for sender in barrier.dependencies for source in sender.dependencies}
        shuffled = sum(source.get_nbytes() for source in sources)
        self.nbytes += shuffled * (self._n_workers - 1) // self._n_workers


class TaskTeardown:
    """Waits for an ended reservation's tasks to leave its workers, or cancels them."""

    def __init__(
        self,
        workers: Collection[str],
        runs: range,
        tasks: SchedulerTasks,
        expel: Callable[[list[TaskState], str], None],
    ) -> None:
        self.workers = workers  # Those that were sent a task.
        self.forced = False
        self._runs = runs
        self._tasks = tasks
        self._expel = expel

    def force(self, reason: str, *, seceded: bool) -> None:
        """Cancel what is still on the workers."""
        if not self.forced:
            self.forced = True
            assigned = (self._tasks.assigned(at, self._runs, seceded=seceded) for at in self.workers)
            self._expel([task for tasks in assigned for task in tasks], reason)

    async def finished(self, address: str) -> None:
        """Wait until nobody wants the result of a task that the reservation left on this worker."""
        pauses = _pauses()
        while not self.forced and self._tasks.assigned(address, self._runs, seceded=False):
            await asyncio.sleep(next(pauses))

    async def stopped(self, address: str) -> None:
        """Wait until the worker itself says that the reservation's cancelled tasks have stopped."""
        pauses = _pauses()
        while await self._tasks.abandoned(address, self._runs, seceded=self.forced):
            await asyncio.sleep(next(pauses))


def _pauses() -> Iterator[float]:
    # Polled, since a hook on transitions would cost every task of the cluster.
    seconds = 0.002
    while True:
        yield seconds
        seconds = min(2 * seconds, 0.1)


@dataclass
class Tenant:
    """A running reservation, as far as Dask tasks are concerned."""

    client: str
    workers: tuple[str, ...]
    captures: bool  # Whether it takes those of its client's graphs that name no reservation.
    first_run: int = field(default_factory=next_run_id)
    used: set[str] = field(default_factory=set)  # The workers that were sent one of its tasks.
    placed: int = 0  # How many tasks they were sent.
    outputs: WeakSet[TaskState] = field(default_factory=WeakSet)  # The outputs of its graphs.
    clients: set[str] = field(default_factory=set)  # Its client, and those through which its tasks submit.
    # For each job, the keys that belong to the tenant once their graph arrives.
    claims: dict[frozenset[Key], TransferCounter] = field(default_factory=dict)


class Isolation:
    """Tracks which reservation each task belongs to, and gives the `Cordon` its rules."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.tenants: dict[str, Tenant] = {}
        self.cordoned: dict[str, str] = {}  # Reservation by worker address; "" where nobody holds it.
        self.cordon = Cordon(scheduler, self)
        self._scheduler = scheduler
        self._owners: WeakKeyDictionary[TaskState, tuple[str, ...]] = WeakKeyDictionary()
        self._evictions: dict[int, tuple[str, asyncio.Future[None]]] = {}
        self._tickets = count()
        self.tasks = SchedulerTasks(scheduler)
        self._refusals: dict[Key, str] = {}  # Why, by the id of a lost reservation or the key of its task.
        admit_scattered_data(scheduler, self._workers_of)

    def dismiss(self, reservation: str, loss: str | None) -> TaskTeardown | None:
        """Remove a tenant.

        Its tasks become ordinary ones or, given the reason for a `loss`, are cancelled.
        """
        tenant = self.tenants.get(reservation)
        if tenant is None:
            return None
        runs = range(tenant.first_run, next_run_id())
        teardown = TaskTeardown(tenant.used, runs, self.tasks, partial(self._expel, reservation, tenant))
        if loss is None:
            del self.tenants[reservation]
            for address in tenant.used:
                self.cordon.evict(address)
            if not all(address in self._scheduler.workers for address in tenant.workers):
                self.cordon.reschedule_ready(self._unplaced_of(reservation))
        else:
            teardown.force(loss, seceded=True)
        return teardown

    def resize(self, reservation: str, workers: tuple[str, ...]) -> None:
        """Give a tenant other workers. The former ones hand back those of its tasks that have not started."""
        tenant = self.tenants[reservation]
        former, tenant.workers = tenant.used.difference(workers), workers
        tenant.used -= former
        for address in former:
            self.cordon.evict(address)

    def move(self, owners: Mapping[str, str | None]) -> None:
        """Cordon these workers for these reservations, or open those that map to None.

        A worker that passes from one reservation to another is never open in between.
        """
        changed = [at for at, owner in owners.items() if owner not in (None, self.cordoned.get(at))]
        opened = [
            at for at, owner in owners.items() if owner is None and self.cordoned.pop(at, None) is not None
        ]
        self.cordoned.update((at, owner) for at, owner in owners.items() if owner is not None)
        for address in changed:
            self.cordon.close(address)
        for address in opened:
            self.cordon.open(address)
        if changed:
            self._adopt_stranded_work()
        for address in changed:
            self._evict(address)
        if not self.tenants:
            self._owners.clear()

    def cordon_unregistered(self, addresses: Iterable[str]) -> None:
        """Close workers that have not registered. They cannot yet be asked to hand tasks back."""
        for address in addresses:
            self.cordoned.setdefault(address, "")
            self.cordon.close(address)

    def evictions(self, reservation: str, workers: Collection[str]) -> list[asyncio.Future[None]]:
        """Return futures that are done once no more of others' tasks can start on the reservation's GPUs."""
        return [
            done
            for at, done in self._evictions.values()
            if at in workers or self.cordoned.get(at) == reservation
        ]

    def forget_worker(self, address: str) -> None:
        for ticket in [ticket for ticket, (at, _) in self._evictions.items() if at == address]:
            self.evicted(ticket)
        self._adopt_stranded_work()

    def claim(self, reservation: str, keys: Collection[Key]) -> TaskState | None:
        """Compute what these keys still need on the reserved workers, and count what that moves.

        Returns a task among that which can never run, if there is one.
        """
        tenant = self.tenants[reservation]
        tasks = _unfinished(self._tasks(keys))
        tenant.claims.setdefault(frozenset(keys), TransferCounter(len(tenant.workers))).watch(tasks)
        self._adopt(tasks, (reservation,))
        return next(filter(self.tasks.is_pinned_to_dead_workers, tasks), None)

    def settle_claim(self, reservation: str, keys: Collection[Key]) -> int:
        """End a claim, and return the bytes that it moved."""
        transfers = self.tenants[reservation].claims.pop(frozenset(keys), None)
        return transfers.nbytes if transfers else 0

    def awaited_by(self, reservation: str, limit: int) -> list[TaskState]:
        """Return the reservation's unfinished tasks that wait for no other, looking at about `limit`."""
        if (tenant := self.tenants.get(reservation)) is None:
            return []
        claimed = (self._scheduler.tasks.get(key) for keys in tenant.claims for key in keys)
        unfinished = (
            task
            for task in islice(chain(claimed, tenant.outputs), 10 * limit)
            if task and task.state in _UNFINISHED
        )
        stack, seen = list(islice(unfinished, limit)), set[TaskState]()
        while stack and len(seen) < limit:
            if (task := stack.pop()) not in seen:
                seen.add(task)
                stack.extend(islice(task.waiting_on or (), limit))
        return [task for task in seen if task.state != "waiting"]

    def stranded_by_gpu_cordon(self, limit: int) -> list[TaskState]:
        """Return some of the ordinary tasks that no open worker can run, but a cordoned GPU worker could."""
        scheduler = self._scheduler
        waiting = scheduler.unrunnable if scheduler.running else chain(scheduler.unrunnable, scheduler.queued)
        if not (tasks := [task for task in islice(waiting, limit) if not self._tenants_of(task)]):
            return []
        closed = self._workers(address for address, owner in self.cordoned.items() if not owner)
        return [task for task in tasks if any(self._satisfies(worker, task) for worker in closed)]

    def reservations_of(self, key: Key | None) -> list[str]:
        """Return the ids of the running reservations that the task belongs to."""
        task = None if key is None else self._scheduler.tasks.get(key)
        return [id for id in self._owners.get(task, ()) if id in self.tenants] if task else []

    def rejects_graph(self, client: str, wanted: set[Key]) -> bool:
        if not self._refusals:
            return False
        origin = self.cordon.origin
        sources: Sequence[Key] = origin.annotations.get(protocol.ANNOTATION, ())
        if not sources and origin.task is not None:
            is_wanted = any(task.processing_on for task in self._tasks([origin.task]))
            sources = () if is_wanted else [origin.task]
        if not sources or any(source not in self._refusals for source in sources):
            return False
        self.tasks.refuse(wanted, client, self._refusals[sources[0]])
        return True

    def on_graph(self, client: str, wanted: set[Key]) -> None:
        """Assign the tasks of the arriving graph to their reservations, or to none."""
        if owners := self._owners_of_graph(client, wanted):
            for id in owners:
                self._record(self.tenants[id], client, wanted)
            # Ending the walk at adopted tasks keeps a long chain of submissions linear.
            self._adopt(_unfinished(self._tasks(wanted), self._is_unowned), owners)
        else:
            # A reservation's finished tasks stay known, and another client's graph may have the same keys.
            for task in _unfinished(self._tasks(wanted), lambda task: task.state == "released"):
                self._owners.pop(task, None)

    def allowed_workers(self, task: TaskState) -> Collection[WorkerState] | None:
        tenants = self._tenants_of(task)
        intact = [each for each in tenants if all(at in self._scheduler.workers for at in each.workers)]
        if tenants and not intact:
            return ()  # Dask places a dead worker's tasks again before it tells plugins of the death.
        if is_shuffle_output(task):
            # A shuffle that began before the cordon can finish only where its rows already are.
            return self._workers(at for at in task.worker_restrictions or () if at in self.cordoned) or None
        reserved = self._workers(at for tenant in intact for at in tenant.workers)
        allowed = [worker for worker in reserved if self._satisfies(worker, task)]
        if allowed and (index := _index_to_spread_by(task)) is not None:
            return [allowed[index % len(allowed)]]
        return allowed or (reserved if reserved and task.loose_restrictions else None)

    def placed(self, task: TaskState, worker: WorkerState) -> None:
        for tenant in self._tenants_of(task):
            if worker.address in tenant.workers:
                tenant.used.add(worker.address)
                tenant.placed += 1
            for transfers in tenant.claims.values():
                transfers.count(task, worker)

    def evicted(self, ticket: int | None) -> None:
        if ticket in self._evictions:
            self._evictions.pop(ticket)[1].set_result(None)

    def _expel(self, id: str, tenant: Tenant, assigned: list[TaskState], reason: str) -> None:
        """Cancel a tenant's work. What another reservation or another client needs goes on elsewhere."""
        why = f"Reservation {id} has ended: {reason}."
        for source in [id, *(task.key for task in assigned)]:
            self._refusals[source] = why
            asyncio.get_running_loop().call_later(_REFUSAL_SECONDS, self._refusals.pop, source, None)
        # After a release, only what still occupies the workers is the tenant's.
        to_cancel = _with_dependents(tenant.outputs if id in self.tenants else assigned)
        others = {other: each for other, each in self.tenants.items() if other != id}
        needs = {other: _unfinished(filter(_is_wanted, each.outputs)) for other, each in others.items()}
        self.tasks.cancel(to_cancel.difference(*needs.values()), tenant.clients, why)
        waiting = self._unplaced_of(id)
        self.tenants.pop(id, None)
        for other, needed in needs.items():
            self._adopt(needed, (other,))
        self.cordon.reschedule_ready(waiting)
        self.cordon.reschedule_misplaced(assigned)

    def _unplaced_of(self, id: str) -> list[TaskState]:
        return [task for task in self.tasks.unplaced() if id in self._owners.get(task, ())]

    def _record(self, tenant: Tenant, client: str, wanted: set[Key]) -> None:
        outputs = self._tasks(wanted)
        tenant.outputs.update(outputs)
        tenant.clients.add(client)
        for keys, transfers in tenant.claims.items():
            if not keys.isdisjoint(wanted):
                transfers.watch(_unfinished(outputs))

    def _workers_of(self, reservations: Sequence[str]) -> list[str]:
        if all(id in self._refusals for id in reservations):
            raise RuntimeError(self._refusals[reservations[0]])
        return [at for id in reservations if id in self.tenants for at in self.tenants[id].workers]

    def _evict(self, address: str) -> None:
        ticket = next(self._tickets)
        if self.cordon.evict(address, ticket):
            self._evictions[ticket] = address, asyncio.get_running_loop().create_future()

    def _owners_of_graph(self, client: str, wanted: set[Key]) -> tuple[str, ...]:
        origin = self.cordon.origin
        own = {id: tenant for id, tenant in self.tenants.items() if tenant.client == client}
        claimant = [id for id, tenant in own.items() if any(wanted & keys for keys in tenant.claims)]
        named = [id for id in origin.annotations.get(protocol.ANNOTATION, ()) if id in own]
        return tuple(claimant or named or self.reservations_of(origin.task) or self._capturing(client))

    def _adopt(self, tasks: Iterable[TaskState], owners: tuple[str, ...]) -> None:
        adopted = list(filter(self._is_unowned, tasks))
        self._owners.update(dict.fromkeys(adopted, owners))
        self.cordon.reschedule_ready(adopted)

    def _adopt_stranded_work(self) -> None:
        """Adopt a client's earlier tasks that no open worker can take, which it would wait for for ever."""
        for id, tenant in self.tenants.items():
            if tenant.claims:
                self._adopt(self._stranded(self._tasks(set().union(*tenant.claims))), (id,))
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


def _index_to_spread_by(task: TaskState) -> int | None:
    if protocol.SPREAD in (task.annotations or ()) and isinstance(task.key, tuple) and len(task.key) > 1:
        return index if isinstance(index := task.key[1], int) else None
    return None


def _is_wanted(task: TaskState) -> bool:
    return bool(task.who_wants)


def _with_dependents(tasks: Iterable[TaskState]) -> set[TaskState]:
    """Return those of the tasks that are unfinished, and all that depends on them."""
    stack, found = list(tasks), set()
    while stack:
        task = stack.pop()
        if task not in found and task.state not in ("memory", "erred", "released", "forgotten"):
            found.add(task)
            stack.extend(task.dependents)
    return found


def _unfinished(
    wanted: Iterable[TaskState], follow: Callable[[TaskState], bool] = lambda task: True
) -> set[TaskState]:
    """Return the tasks and all that they still wait for, as far as `follow` allows."""
    stack, found = list(wanted), set()
    while stack:
        task = stack.pop()
        if task not in found and task.state not in ("memory", "erred") and follow(task):
            found.add(task)
            stack.extend(task.dependencies)
    return found
