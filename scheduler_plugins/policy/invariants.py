"""The invariants that hold between any two events. Tests check them after each."""

from collections import Counter

from scheduler_plugins.policy.cluster_state import ClusterState
from scheduler_plugins.policy.records import WHOLE_GPU, Allocation, Unit, count_gpus


def check_invariants(cluster: ClusterState) -> None:
    """Assert the invariants, recomputing each from the allocations and not from the policy's own counts."""
    assert not cluster.queue.pending.keys() & cluster.allocations.keys(), "a request both waits and holds"
    used: Counter[Unit] = Counter()
    by_team: Counter[str] = Counter()
    by_user: Counter[str] = Counter()
    for allocation in cluster.allocations.values():
        _check_allocation(allocation, cluster)
        used.update(dict.fromkeys(allocation.held, allocation.request.fraction))
        gpus = allocation.request.fraction * count_gpus(allocation.held.values())
        by_team[allocation.request.team] += gpus
        by_user[allocation.request.user] += gpus
    inventory = cluster.inventory
    assert max(used.values(), default=0) <= WHOLE_GPU, "a GPU is held twice"
    assert used.keys() == inventory.allocations_on.keys(), "a unit or an allocation is orphaned"
    assert all(inventory.free.free_on(unit) == WHOLE_GPU - used[unit] for unit in inventory.on), (
        "free capacity is miscounted"
    )
    assert +by_team == +cluster.quotas.held, "a team's GPUs are miscounted"
    if cluster.settings.limits_users_gpus:
        assert +by_user == cluster.quotas.held_by_user, "a user's GPUs are miscounted"
    indexed = {*cluster.terminating, *cluster.preemptible, *cluster.elastic}
    assert indexed <= cluster.allocations.keys(), "an index is stale"
    loans = [each for allocation in cluster.allocations.values() for each in allocation.loans.items()]
    assert len(loans) == len(inventory.loans), "a GPU is lent twice, or a loan is orphaned"
    assert all(inventory.loans[unit] is loan for unit, loan in loans), "a loan is orphaned"
    assert used.keys().isdisjoint(inventory.loans), "a GPU is both held and lent"


def _check_allocation(allocation: Allocation, cluster: ClusterState) -> None:
    request = allocation.request
    units = {worker.unit for worker in allocation.ranks}
    assert len(units) == len(allocation.ranks), "a grant has a GPU twice"
    assert request.count <= len(units) <= request.count + request.extra, "a grant is partial, or too large"
    assert allocation.occupied, "an allocation has outlived its units"
    assert allocation.held.keys() <= units, "a unit is held that was not granted"
    assert request.preemptible or not allocation.preemption_reason, (
        "a job that is not preemptible was preempted"
    )
    if not allocation.ended:
        lent = {unit for unit, loan in allocation.loans.items() if not loan.is_vacating}
        assert allocation.held.keys() | lent == units, "a running reservation has lost a unit"
        assert request.elastic or not lent, "a job that is not elastic has borrowed"
        if request.elastic:
            least = allocation.ranks[: request.count]
            assert tuple(allocation.held.values()) == least, "an elastic job does not hold just its least"
        assert all(worker.address in cluster.inventory.workers for worker in allocation.ranks), (
            "a rank has left"
        )
