"""What must be true between any two events."""

from scheduler_plugins.policy.matching import candidates, matches
from scheduler_plugins.policy.state import Cluster, Holding, Unit


def check_invariants(cluster: Cluster) -> None:
    assert not cluster.pending.keys() & cluster.holdings.keys(), "a request both waits and holds"
    assert set(cluster.holder_of.values()) == cluster.holdings.keys(), "a holder or a holding is orphaned"
    for holding in cluster.holdings.values():
        _check_holding(holding, cluster)
    _check_nothing_waits_in_vain(cluster)


def _check_holding(holding: Holding, cluster: Cluster) -> None:
    request = holding.request
    units = {worker.unit for worker in holding.ranks}
    held = {unit for unit, holder in cluster.holder_of.items() if holder == request.id}
    assert len(units) == len(holding.ranks) == request.count, "a grant is partial, or has a GPU twice"
    assert held <= units, "a unit is held that was not granted"
    kind = "any" if request.kind == "default" else request.kind
    assert all(matches(worker, request, kind) for worker in holding.ranks), "a rank does not match"
    if not holding.ended:
        assert held == units, "a running reservation shares a unit"
        assert all(worker.address in cluster.workers for worker in holding.ranks), "a rank has left"


def _check_nothing_waits_in_vain(cluster: Cluster) -> None:
    taken: set[Unit] = set(cluster.holder_of)
    for pending in cluster.pending.values():
        units = candidates(pending.request, cluster).keys()
        assert len(units - taken) < pending.request.count, "a request waits although it could start"
        if len(units) >= pending.request.count:
            taken |= units
