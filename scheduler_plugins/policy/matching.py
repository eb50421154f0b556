"""Which workers could serve a request, and which of those serve it best."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

from scheduler_plugins.policy.state import Cluster, Kind, Request, Unit, Worker


def kind_of(request: Request, cluster: Cluster) -> Kind:
    if request.kind != "default":
        return request.kind
    needs_gpu = request.min_gpu_memory or any(worker.gpu for worker in cluster.workers.values())
    return "gpu" if needs_gpu else "cpu"


def matches(worker: Worker, request: Request, kind: Kind) -> bool:
    memory = (worker.gpu.memory or 0) if worker.gpu else 0
    return (
        kind in ("any", "gpu" if worker.gpu else "cpu")
        and (not request.workers or worker.address in request.workers or worker.name in request.workers)
        and request.labels <= worker.labels
        and memory >= request.min_gpu_memory
    )


def candidates(request: Request, cluster: Cluster) -> dict[Unit, list[Worker]]:
    """The matching workers, free or not, less those that the waiting caller itself holds."""
    kind = kind_of(request, cluster)
    own = {id for id in request.inside if id in cluster.holdings and not cluster.holdings[id].ended}
    units: dict[Unit, list[Worker]] = {}
    for worker in cluster.workers.values():
        if matches(worker, request, kind) and cluster.holder_of.get(worker.unit) not in own:
            units.setdefault(worker.unit, []).append(worker)
    return units


def choose(
    request: Request, free: Mapping[Unit, Collection[Worker]], load: Callable[[str], float]
) -> tuple[Worker, ...]:
    """One worker on each of `request.count` units: the data's holders, then the idle, then few hosts."""
    units_on_host = Counter(next(iter(workers)).host for workers in free.values())

    def cost(worker: Worker) -> tuple[float, float, int, str, str]:
        data = request.data_bytes.get(worker.address, 0)
        return -data, load(worker.address), -units_on_host[worker.host], worker.host, worker.address

    best = sorted((min(workers, key=cost) for workers in free.values()), key=cost)[: request.count]
    return tuple(sorted(best, key=lambda worker: _rank_order(worker, request)))


def _rank_order(worker: Worker, request: Request) -> tuple[int, str, str]:
    named_at = (i for i, name in enumerate(request.workers) if name in (worker.address, worker.name))
    return next(named_at, 0), worker.host, worker.address
