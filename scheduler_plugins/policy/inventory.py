"""The workers that the policy knows: their free capacity, their outages, and which match a request."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from math import inf

from scheduler_plugins.policy.records import (
    WHOLE_GPU,
    Allocation,
    Kind,
    Loan,
    Selector,
    Unit,
    Worker,
    count_gpus,
)

# Where hosts come and go under ever new names, the oldest outages are dropped.
_MAX_OUTAGES = 10_000

_MAX_CACHED_POOLS = 4096
_MORE_THAN_ANY = 2**80
# These are not faults, but they keep a worker out of grants in the same way.
RETIRING = "it is being retired"
PAUSED = "Dask has paused its worker for lack of memory"
_UNAVAILABLE_STATES = {RETIRING: "retiring", PAUSED: "paused"}


@dataclass
class FreeCapacity:
    """How much of each unit is not allocated, in millionths."""

    whole: set[Unit] = field(default_factory=set)
    parts: dict[Unit, int] = field(default_factory=dict)  # A unit that is in neither is full.

    def copy(self) -> "FreeCapacity":
        return FreeCapacity(set(self.whole), dict(self.parts))

    def free_on(self, unit: Unit) -> int:
        return WHOLE_GPU if unit in self.whole else self.parts.get(unit, 0)

    def fitting(self, fraction: int, among: Set[Unit]) -> set[Unit]:
        """Return those of the units that have at least this fraction free."""
        units = self.whole & among
        if fraction < WHOLE_GPU:
            units.update(unit for unit, left in self.parts.items() if left >= fraction and unit in among)
        return units

    def change(self, units: Iterable[Unit], by: int) -> None:
        for unit in units:
            self.set(unit, self.free_on(unit) + by)

    def set(self, unit: Unit, left: int) -> None:
        self.whole.discard(unit)
        self.parts.pop(unit, None)
        if left == WHOLE_GPU:
            self.whole.add(unit)
        elif left:
            self.parts[unit] = left


@dataclass(frozen=True)
class Outage:
    """A worker that is down: it has left the cluster, but has not been retired or forgotten."""

    worker: Worker  # As it was when it left.
    reason: str


class Outages:
    """The workers that are down, and the matching of returning workers to them."""

    def __init__(self) -> None:
        self._outages: dict[Worker, Outage] = {}

    def __iter__(self) -> Iterator[Outage]:
        return iter(self._outages.values())

    def workers(self) -> Collection[Worker]:
        return self._outages.keys()

    def begin(self, worker: Worker, reason: str) -> None:
        self._outages[worker] = Outage(worker, reason)
        if len(self._outages) > _MAX_OUTAGES:
            del self._outages[next(iter(self._outages))]

    def forget(self, worker: Worker) -> None:
        self._outages.pop(worker, None)

    def end_with(self, joining: Worker) -> Worker | None:
        """End the outages that a joining worker makes good, and return the worker whose place it takes."""
        predecessor = next(
            (down for is_same in _IDENTITY_TESTS for down in self._outages if is_same(down, joining)), None
        )
        for down in list(self._outages):
            if down == predecessor or (_has_same_gpu(down, joining) and not _is_twin(down, predecessor)):
                del self._outages[down]
        return predecessor


def _has_same_name(down: Worker, joining: Worker) -> bool:
    return down.is_named and down.name == joining.name


def _has_same_nanny(down: Worker, joining: Worker) -> bool:
    # After a reboot, another worker's nanny may have been given that port.
    is_alike = (down.gpu and down.gpu.uuid) == (joining.gpu and joining.gpu.uuid)
    return down.nanny is not None and down.nanny == joining.nanny and is_alike and not down.is_named


def _has_same_gpu(down: Worker, joining: Worker) -> bool:
    return _has_same_uuid(down, joining) and down.host == joining.host


def _has_same_uuid(down: Worker, joining: Worker) -> bool:
    """Whether the GPU is the same. A new container has a new host name, but the same GPU."""
    return bool(down.gpu and joining.gpu and down.gpu.uuid and down.gpu.uuid == joining.gpu.uuid)


def _is_interchangeable(down: Worker, joining: Worker) -> bool:
    """Whether host and labels are the same, which is all that identifies a worker with no name or device."""
    is_alike = (down.host, down.gpu, down.labels) == (joining.host, joining.gpu, joining.labels)
    return is_alike and not down.is_named


def _is_twin(down: Worker, predecessor: Worker | None) -> bool:
    """Whether it shared that worker's GPU under a name of its own, and so may yet come back as well."""
    return predecessor is not None and down.is_named and down.unit == predecessor.unit


# How a worker is recognised when it returns, the most reliable test first.
_IDENTITY_TESTS: tuple[Callable[[Worker, Worker], bool], ...] = (
    _has_same_name,
    _has_same_nanny,
    _has_same_gpu,
    _has_same_uuid,
    _is_interchangeable,
)


@dataclass(frozen=True, eq=False)
class WorkerPool:
    """The units that a selector matches, free or not."""

    kind: Kind  # Never "default".
    workers: Mapping[Unit, Sequence[Worker]]  # In order of unit.
    usable: frozenset[Unit]  # Neither drained, faulty, paused nor retiring.
    down: Mapping[Unit, Worker]  # The further units that it will match once their workers are back.

    @cached_property
    def known(self) -> Set[Unit]:
        return self.workers.keys() | self.down.keys()

    @cached_property
    def units_on_host(self) -> Counter[str]:
        return Counter(workers[0].host for workers in self.workers.values())

    def gpus_among(self, count: int) -> int:
        if self.kind == "any":  # It takes every one.
            everyone = [*(workers[0] for workers in self.workers.values()), *self.down.values()]
            return count_gpus(everyone)
        return count if self.kind == "gpu" else 0


class Inventory:
    """The workers, their health and drains, and the allocations on each unit."""

    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        self.on: dict[Unit, list[Worker]] = {}
        self.allocations_on: dict[Unit, list[Allocation]] = {}
        self.loans: dict[Unit, Loan] = {}
        self.free = FreeCapacity()  # Lent units count as free.
        self.free_at: dict[Unit, float] = {}  # When each unit's last allocation is expected to end.
        self.faults: dict[str, str] = {}  # By worker address.
        self.drains: Mapping[str, str] = {}
        self.drained: dict[Unit, str] = {}
        self.outages = Outages()
        self._cordons_gpus = False
        self._lineages = count(1)
        self._pools: dict[Selector, WorkerPool] = {}
        self._recounted: set[Unit] = set()
        self._memories: set[int] = set()  # Of every GPU that has been here.

    def add(self, worker: Worker) -> None:
        predecessor = self.outages.end_with(worker)
        lineage = predecessor and predecessor.lineage
        worker = replace(worker, lineage=lineage or f"{worker.address} (#{next(self._lineages)})")
        self.workers[worker.address] = worker
        self.on.setdefault(worker.unit, []).append(worker)
        self._memories.add((worker.gpu and worker.gpu.memory) or 0)
        self._workers_changed([worker.unit])

    def remove(self, worker: Worker, outage: str | None) -> None:
        """Remove a worker.

        Given the reason for an `outage` it counts as down, and otherwise as gone for good.
        """
        if outage:
            self.outages.begin(worker, outage)
        del self.workers[worker.address]
        self.faults.pop(worker.address, None)
        self.on[worker.unit].remove(worker)
        if not self.on[worker.unit]:
            del self.on[worker.unit]
        self._workers_changed([worker.unit])

    def remember(self, workers: Iterable[Worker]) -> None:
        for worker in workers:
            self.outages.begin(worker, "it has not joined since the scheduler started")
            self._memories.add((worker.gpu and worker.gpu.memory) or 0)
        for worker in self.workers.values():
            self.outages.end_with(worker)
        self._pools.clear()

    def forget(self, workers: Iterable[Worker]) -> None:
        for worker in workers:
            self.outages.forget(worker)
        self._pools.clear()

    def known_workers(self) -> list[Worker]:
        """Return the workers that are present, and then those that are down."""
        return [*self.workers.values(), *self.outages.workers()]

    def stable_names(self, names: Sequence[str]) -> tuple[str, ...]:
        """Replace each address among the names by a name that follows its worker through restarts."""
        if not names:
            return ()
        workers = reversed(self.known_workers())  # A port may since have gone to another worker.
        lineages = {address: w.lineage for w in workers for address in (w.address, w.nanny)}
        return tuple(lineages.get(name) or name for name in names)

    def cordon_gpus(self, always: bool) -> None:
        """Set whether ordinary tasks are kept off GPU workers even while nobody has reserved them."""
        if always != self._cordons_gpus:
            self._cordons_gpus = always
            self._recounted.update(self.on)

    def diagnose(self, address: str, fault: str | None) -> None:
        self.faults.pop(address, None)
        if fault:
            self.faults[address] = fault
        self._pools.clear()

    def drain(self, targets: Mapping[str, str]) -> None:
        self.drains = dict(targets)
        self._workers_changed(self.on)

    def fault_of(self, unit: Unit) -> str | None:
        return next((self.faults[w.address] for w in self.on[unit] if w.address in self.faults), None)

    def unavailability_of(self, unit: Unit) -> str | None:
        """Say in one word why the unit cannot be granted, or return None if it can."""
        if fault := self.fault_of(unit):
            return _UNAVAILABLE_STATES.get(fault, "faulty")
        return "drained" if unit in self.drained else None

    def drain_of(self, worker: Worker) -> str | None:
        """Return the reason, possibly empty, for which the worker is drained, or None if it is not."""
        return next((self.drains[name] for name in _drain_names(worker) if name in self.drains), None)

    def workers_named(self, target: str) -> list[Worker]:
        """Return the workers that a host, a GPU's UUID, or a worker's name or address stands for."""
        return [worker for worker in self.known_workers() if target in _drain_names(worker)]

    def pool(self, selector: Selector) -> WorkerPool:
        """Return the units that the selector matches. The result is cached until the workers change."""
        if selector not in self._pools:
            if len(self._pools) >= _MAX_CACHED_POOLS:
                self._pools.clear()
            alike = replace(selector, min_gpu_memory=self._next_memory(selector.min_gpu_memory))
            self._pools[selector] = self._match(selector) if alike == selector else self.pool(alike)
        return self._pools[selector]

    def occupy(self, allocation: Allocation) -> None:
        for unit in allocation.held:
            self.allocations_on.setdefault(unit, []).append(allocation)
        self.recount(allocation.held)

    def vacate(self, allocation: Allocation, unit: Unit) -> None:
        self.allocations_on[unit].remove(allocation)
        if not self.allocations_on[unit]:
            del self.allocations_on[unit]
        self.recount([unit])

    def occupants_of(self, unit: Unit) -> list[Allocation]:
        """Return the allocations that hold the unit, or the one that has borrowed it."""
        return [self.loans[unit].holder] if unit in self.loans else self.allocations_on.get(unit, [])

    def recount(self, units: Iterable[Unit]) -> None:
        """Recompute the free capacity of these units, and when they are expected to be free."""
        for unit in units:
            self._recounted.add(unit)
            allocations_on = self.allocations_on.get(unit, ())
            if allocations_on or unit in self.on:
                self.free.set(
                    unit, WHOLE_GPU - sum(allocation.request.fraction for allocation in allocations_on)
                )
                self.free_at[unit] = max((allocation.ends for allocation in allocations_on), default=-inf)
            else:
                self.free.set(unit, 0)
                self.free_at.pop(unit, None)

    def take_cordon_changes(self) -> dict[str, str | None]:
        """Return the cordon state of the workers whose units have changed since the last call.

        It is the id of the unit's first allocation, "" for a drain or `cordon_gpus`, or None if the worker is
        open.
        """
        changes: dict[str, str | None] = {}
        for unit in self._recounted:
            occupants = self.occupants_of(unit)
            for worker in self.on.get(unit, ()):
                is_closed = unit in self.drained or (self._cordons_gpus and worker.gpu)
                changes[worker.address] = occupants[0].request.id if occupants else "" if is_closed else None
        self._recounted.clear()
        return changes

    def _workers_changed(self, units: Iterable[Unit]) -> None:
        self._pools.clear()
        for unit in units:
            self.recount([unit])
            self.drained.pop(unit, None)
            for reason in map(self.drain_of, self.on.get(unit, ())):
                if reason is not None:
                    self.drained[unit] = reason

    def _next_memory(self, minimum: int) -> int:
        """Round up to a size that some GPU has, so that requests with similar minimums share a pool."""
        if not minimum:
            return 0
        return min((size for size in self._memories if size >= minimum), default=_MORE_THAN_ANY)

    def _match(self, selector: Selector) -> WorkerPool:
        kind = selector.kind
        if kind == "default":
            needs_gpu = selector.min_gpu_memory or any(worker.gpu for worker in self.known_workers())
            kind = "gpu" if needs_gpu else "cpu"
        named, workers = set(selector.workers), {}
        for unit in sorted(self.on):
            if matching := [worker for worker in self.on[unit] if _matches(worker, selector, kind, named)]:
                workers[unit] = matching
        faulty = {self.workers[address].unit for address in self.faults}
        down = {
            worker.unit: worker
            for worker in self.outages.workers()
            if worker.unit not in workers and _matches(worker, selector, kind, named)
        }
        usable = frozenset(workers.keys() - self.drained.keys() - faulty)
        return WorkerPool(kind=kind, workers=workers, usable=usable, down=down)


def _matches(worker: Worker, selector: Selector, kind: Kind, named: set[str]) -> bool:
    return (
        kind in ("any", "gpu" if worker.gpu else "cpu")
        and not (named and named.isdisjoint(worker.names))
        and selector.labels <= worker.labels
        and (selector.allows_mig or not (worker.gpu and worker.gpu.is_mig))
        and ((worker.gpu and worker.gpu.memory) or 0) >= selector.min_gpu_memory
    )


def _drain_names(worker: Worker) -> list[str]:
    return [name for name in (worker.host, worker.gpu and worker.gpu.uuid, *worker.names) if name]
