"""Placement: choosing which of the free units serve a request best."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from heapq import nsmallest
from typing import Any

from scheduler_plugins.policy.inventory import FreeCapacity, Inventory, WorkerPool
from scheduler_plugins.policy.records import WHOLE_GPU, Request, Unit, Worker

# A job is scattered over more hosts only to keep this much more of its data in place.
_DATA_WORTH_SCATTERING = 0.1
# Searching a host's NVLinks is slow, so only the likeliest hosts are compared.
_HOSTS_COMPARED = 16

# A task that has run for less than this may well be about to end.
LONG_TASK_SECONDS = 1.0

Load = Callable[[str], float]
BusySeconds = Callable[[str, Request], float]


def shortlist(
    request: Request, max_count: int, units: Set[Unit], inventory: Inventory, busy_seconds: BusySeconds
) -> tuple[int, Set[Unit]]:
    """Return how many of these free GPUs the request takes, up to `max_count`, and which `place` may choose.

    Idle GPUs come before those that run others' tasks. A range grows neither onto a GPU whose task has run
    for long, nor onto a MIG instance, which NCCL cannot join to others.
    """
    if max_count > 1 and request.count == 1:
        whole = {unit for unit in units if not any(w.gpu and w.gpu.is_mig for w in inventory.on[unit])}
        max_count, units = (min(max_count, len(whole)), whole) if whole else (1, units)
    if len(units) == request.count:
        return max_count, units
    busy: dict[Unit, float] = {}
    for unit in units:
        for worker in inventory.on[unit]:
            seconds = busy_seconds(worker.address, request)
            # A short task is no reason to move the job's data.
            if seconds >= LONG_TASK_SECONDS or (seconds and worker.address not in request.data_bytes):
                busy[unit] = max(seconds, busy.get(unit, 0))
    long_busy = [unit for unit, seconds in busy.items() if seconds >= LONG_TASK_SECONDS]
    count = max(request.count, min(max_count, len(units) - len(long_busy)))
    idle = units - busy.keys() if busy else units
    return count, idle | set(nsmallest(count - len(idle), sorted(busy), key=busy.__getitem__))


def place(
    request: Request, count: int, units: Set[Unit], pool: WorkerPool, free: FreeCapacity, load: Load
) -> tuple[Worker, ...]:
    """Choose one worker on each of `count` of the units, and return them in rank order."""
    if request.fraction < WHOLE_GPU and not any(
        w.address in request.data_bytes for u in units for w in pool.workers[u]
    ):
        tightest = min(map(free.free_on, units))
        units = {unit for unit in units if free.free_on(unit) == tightest}
    placer = _Placer(request, pool, load)
    workers = sorted((placer.best_of(pool.workers[unit]) for unit in units), key=placer.preference)
    return tuple(sorted(placer.choose(workers, count), key=_rank_order(request)))


@dataclass(frozen=True)
class _Placer:
    """Chooses workers for one request by data locality, few hosts, like GPU models and NVLinks."""

    request: Request
    pool: WorkerPool
    load: Load

    def preference(self, worker: Worker) -> tuple[float, float, str]:
        return -self.request.data_bytes.get(worker.address, 0), self.load(worker.address), worker.address

    def best_of(self, workers: Sequence[Worker]) -> Worker:
        return workers[0] if len(workers) == 1 else min(workers, key=self.preference)

    def choose(self, workers: list[Worker], count: int) -> list[Worker]:
        """Choose `count` of the workers, which come in order of preference."""
        if len(workers) == count:
            return workers
        models = _grouped(workers, _model)
        alike = [group for group in models if len(group) >= count] if count > 1 and len(models) > 1 else []
        options = [self._on_few_hosts(group, count) for group in [workers, *alike]]
        compact = min(options, key=self._spread) if alike else options[0]
        with_data = [worker for worker in workers[:count] if self._data([worker])]
        near = (
            [*with_data, *(worker for worker in compact if worker not in with_data)][:count]
            if with_data
            else compact
        )
        gain = self._data(near) - self._data(compact)
        return near if gain > _DATA_WORTH_SCATTERING * sum(self.request.data_bytes.values()) else compact

    def _on_few_hosts(self, workers: list[Worker], count: int) -> list[Worker]:
        hosts = sorted(_grouped(workers, lambda worker: worker.host), key=len, reverse=True)
        chosen: list[Worker] = []
        while len(hosts[0]) < count - len(chosen):
            chosen += hosts.pop(0)
        rest = count - len(chosen)
        large_enough = [host for host in hosts if len(host) >= rest]
        # One GPU has no links to compare.
        likely = nsmallest(
            _HOSTS_COMPARED if rest > 1 else 1, large_enough, key=lambda host: self._waste(host, rest)
        )
        return chosen + min((_best_linked(host, rest) for host in likely), key=lambda group: -_links(group))

    def _waste(self, host: list[Worker], count: int) -> tuple[Any, ...]:
        breaks_a_free_host = count < len(host) == self.pool.units_on_host[host[0].host]
        busy = sum(self.load(worker.address) for worker in host[:count])
        return -self._data(host[:count]), breaks_a_free_host, len(host), busy, host[0].host

    def _spread(self, workers: list[Worker]) -> tuple[int, int, int]:
        return len({worker.host for worker in workers}), len(set(map(_model, workers))), -_links(workers)

    def _data(self, workers: Iterable[Worker]) -> int:
        return sum(self.request.data_bytes.get(worker.address, 0) for worker in workers)


def _best_linked(host: list[Worker], count: int) -> list[Worker]:
    """Choose the GPUs with the most NVLinks among them, and then the fewest to those that stay free."""
    if count == len(host) or _links(host) in (0, len(host) * (len(host) - 1)):
        return host[:count]

    def grown_from(first: Worker) -> list[Worker]:
        group, rest = [first], [worker for worker in host if worker is not first]
        while len(group) < count:
            group.append(max(rest, key=lambda worker: _links([worker], group)))
            rest.remove(group[-1])
        return group

    return min(map(grown_from, host), key=lambda group: (-_links(group), _links(group, host)))


def _links(workers: Sequence[Worker], others: Sequence[Worker] | None = None) -> int:
    uuids = {worker.gpu.uuid for worker in others or workers if worker.gpu}
    return sum(len(worker.gpu.peers & uuids) for worker in workers if worker.gpu)


def _model(worker: Worker) -> str | None:
    return worker.gpu.model if worker.gpu else None


def _grouped(workers: Iterable[Worker], key: Callable[[Worker], str | None]) -> list[list[Worker]]:
    groups = defaultdict(list)
    for worker in workers:
        groups[key(worker)].append(worker)
    return list(groups.values())


def _rank_order(request: Request) -> Callable[[Worker], tuple[int, str, str]]:
    named_at: dict[str | None, int] = {name: index for index, name in enumerate(request.selector.workers)}
    return lambda w: (min((named_at[n] for n in w.names if n in named_at), default=0), w.host, w.address)
