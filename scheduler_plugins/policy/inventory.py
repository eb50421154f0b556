"""The workers, which of them can serve a request, and who is on them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

from scheduler_plugins.policy.room import Room
from scheduler_plugins.policy.state import WHOLE, Holding, Kind, Selector, Unit, Worker

_MOST_KEPT_POOLS = 4096
_MORE_THAN_ANY = 2**80
# Not a fault, though it keeps a worker out of grants as one does.
RETIRING = "it is being retired"


@dataclass(frozen=True, eq=False)
class Pool:
    """The units that a selector matches, free or not."""

    kind: Kind  # Never "default".
    workers: Mapping[Unit, Sequence[Worker]]  # In order of unit.
    usable: frozenset[Unit]  # Neither drained nor faulty.

    @cached_property
    def units_on_host(self) -> Counter[str]:
        return Counter(workers[0].host for workers in self.workers.values())

    def gpus_among(self, count: int) -> int:
        if self.kind == "any":  # It takes every one.
            return sum(workers[0].gpu is not None for workers in self.workers.values())
        return count if self.kind == "gpu" else 0


class Inventory:
    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        self.on: dict[Unit, list[Worker]] = {}
        self.holders: dict[Unit, list[Holding]] = {}
        self.room = Room()
        self.free_at: dict[Unit, float] = {}  # When each unit's last holder is expected to leave.
        self.faults: dict[str, str] = {}  # By worker address.
        self.drains: Mapping[str, str] = {}
        self.drained: dict[Unit, str] = {}
        self._pools: dict[Selector, Pool] = {}
        self._recounted: set[Unit] = set()
        self._memories: set[int] = set()  # Of every GPU that has been here.

    def add(self, worker: Worker) -> None:
        self.workers[worker.address] = worker
        self.on.setdefault(worker.unit, []).append(worker)
        self._memories.add((worker.gpu and worker.gpu.memory) or 0)
        self._workers_changed([worker.unit])

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.address]
        self.faults.pop(worker.address, None)
        self.on[worker.unit].remove(worker)
        if not self.on[worker.unit]:
            del self.on[worker.unit]
        self._workers_changed([worker.unit])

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

    def absence_of(self, unit: Unit) -> str | None:
        """Why the unit is not granted, in a word."""
        if fault := self.fault_of(unit):
            return "retiring" if fault == RETIRING else "faulty"
        return "drained" if unit in self.drained else None

    def called(self, target: str) -> list[Worker]:
        """The workers that a host, a GPU's UUID, or a worker's name or address stands for."""
        return [worker for worker in self.workers.values() if target in _drain_names(worker)]

    def pool(self, selector: Selector) -> Pool:
        if selector not in self._pools:
            if len(self._pools) >= _MOST_KEPT_POOLS:
                self._pools.clear()
            alike = replace(selector, min_gpu_memory=self._next_memory(selector.min_gpu_memory))
            self._pools[selector] = self._match(selector) if alike == selector else self.pool(alike)
        return self._pools[selector]

    def occupy(self, holding: Holding) -> None:
        for unit in holding.held:
            self.holders.setdefault(unit, []).append(holding)
        self.recount(holding.held)

    def vacate(self, holding: Holding, unit: Unit) -> None:
        self.holders[unit].remove(holding)
        if not self.holders[unit]:
            del self.holders[unit]
        self.recount([unit])

    def recount(self, units: Iterable[Unit]) -> None:
        for unit in units:
            self._recounted.add(unit)
            holders = self.holders.get(unit, ())
            if holders or unit in self.on:
                self.room.set(unit, WHOLE - sum(holder.request.share for holder in holders))
                self.free_at[unit] = max((holder.ends for holder in holders), default=-inf)
            else:
                self.room.set(unit, 0)
                self.free_at.pop(unit, None)

    def take_fence_changes(self) -> dict[str, str | None]:
        """For the workers whose units have changed since the last call, what now keeps ordinary tasks off:
        the first holder's id, "" for a drain, or None.
        """
        changes: dict[str, str | None] = {}
        for unit in self._recounted:
            holders = self.holders.get(unit)
            why = holders[0].request.id if holders else "" if unit in self.drained else None
            changes.update((worker.address, why) for worker in self.on.get(unit, ()))
        self._recounted.clear()
        return changes

    def _workers_changed(self, units: Iterable[Unit]) -> None:
        self._pools.clear()
        for unit in units:
            self.recount([unit])
            self.drained.pop(unit, None)
            for name in (name for worker in self.on.get(unit, ()) for name in _drain_names(worker)):
                if name in self.drains:
                    self.drained[unit] = self.drains[name]

    def _next_memory(self, least: int) -> int:
        """Rounded up to a size that there is, so that requests which each work out their own share a pool."""
        return least and min((size for size in self._memories if size >= least), default=_MORE_THAN_ANY)

    def _match(self, selector: Selector) -> Pool:
        kind = selector.kind
        if kind == "default":
            needs_gpu = selector.min_gpu_memory or any(worker.gpu for worker in self.workers.values())
            kind = "gpu" if needs_gpu else "cpu"
        named, workers = set(selector.workers), {}
        for unit in sorted(self.on):
            if matching := [worker for worker in self.on[unit] if _matches(worker, selector, kind, named)]:
                workers[unit] = matching
        faulty = {self.workers[address].unit for address in self.faults}
        return Pool(kind, workers, frozenset(workers.keys() - self.drained.keys() - faulty))


def _matches(worker: Worker, selector: Selector, kind: Kind, named: set[str]) -> bool:
    return (
        kind in ("any", "gpu" if worker.gpu else "cpu")
        and not (named and named.isdisjoint(worker.names))
        and selector.labels <= worker.labels
        and ((worker.gpu and worker.gpu.memory) or 0) >= selector.min_gpu_memory
    )


def _drain_names(worker: Worker) -> list[str]:
    return [name for name in (worker.host, worker.gpu and worker.gpu.uuid, *worker.names) if name]
