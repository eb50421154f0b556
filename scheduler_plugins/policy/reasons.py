"""Why a request is not granted, in plain words."""

from collections import Counter
from itertools import takewhile

from scheduler_plugins.policy.matching import candidates, kind_of
from scheduler_plugins.policy.state import Cluster, Request

_NOUNS = {"gpu": "GPU", "cpu": "CPU worker", "any": "worker"}


def why_waiting(request: Request, cluster: Cluster) -> str:
    units = candidates(request, cluster)
    if len(units) < request.count:
        return f"{_shortfall(request, cluster)}; waiting for workers to join"
    holders = Counter(_holder(cluster, cluster.holder_of[u]) for u in units if u in cluster.holder_of)
    free = len(units) - holders.total()
    parts = [f"{free} of {len(units)} {'is' if free == 1 else 'are'} free"]
    parts += [f"{holder} holds {count}" for holder, count in holders.most_common(3)]
    earlier = takewhile(lambda pending: pending.request.id != request.id, cluster.pending.values())
    if ahead := sum(not units.keys().isdisjoint(candidates(p.request, cluster)) for p in earlier):
        parts.append(f"{_count(ahead, 'request')} came earlier")
    return f"{_asked(request, cluster)}; {', '.join(parts)}"


def why_impossible(request: Request, cluster: Cluster) -> str:
    if any(id in cluster.holdings for id in request.inside):
        advice = "Use the enclosing reservation, or leave its `with` block first."
    elif request.kind == "gpu" and not any(worker.gpu for worker in cluster.workers.values()):
        advice = "Start GPU workers with dask-cuda or `--resources GPU=1`, or ask for n_workers."
    else:
        advice = "Ask for less, add workers, or pass wait_for_workers=True."
    return f"{_shortfall(request, cluster)}. {advice}"


def _shortfall(request: Request, cluster: Cluster) -> str:
    workers = cluster.workers.values()
    gpus = len({worker.unit for worker in workers if worker.gpu})
    cpus = sum(worker.gpu is None for worker in workers)
    text = f"{_asked(request, cluster)}; the cluster has {_count(gpus, 'GPU')}"
    text += f" and {_count(cpus, 'CPU worker')}"
    if request.workers or request.labels or request.min_gpu_memory or request.inside:
        text += f", of which {len(candidates(request, cluster))} can serve"
    known = {name for worker in workers for name in (worker.address, worker.name)}
    if unknown := [name for name in request.workers if name not in known]:
        text += f" (no worker is called {', '.join(unknown[:3])})"
    return text


def _asked(request: Request, cluster: Cluster) -> str:
    text = f"asked for {_count(request.count, _NOUNS[kind_of(request, cluster)])}"
    if request.workers:
        text += " by name"
    if request.labels:
        text += f" labelled {', '.join(sorted(request.labels))}"
    if request.min_gpu_memory:
        text += f" with at least {request.min_gpu_memory / 2**30:.3g} GiB"
    return text


def _holder(cluster: Cluster, id: str) -> str:
    holding = cluster.holdings[id]
    return "a job that is stopping" if holding.ended else f"user {holding.request.user!r}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
