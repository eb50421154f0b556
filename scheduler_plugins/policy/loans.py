"""Loans: the workers that elastic holders have beyond their least, and recalling them for a request.

To every other rule a lent unit is free, and counts against no quota. So requests are ordered, promised
workers and checked for deadlock as if nothing were lent, and one that can start waits only for the return.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Set
from math import inf

from scheduler_plugins.policy.cluster_state import ClusterState
from scheduler_plugins.policy.queue import PendingRequest
from scheduler_plugins.policy.quotas import QuotaUsage
from scheduler_plugins.policy.records import WHOLE_GPU, Allocation, Loan, Request, Unit
from scheduler_plugins.policy.usage import GPUS_PER_CPU_WORKER, Account

# Over its quota, its priority negated, its team's and its user's score, and its size.
Standing = tuple[bool, int, float, float, int]


class Shares:
    """The elastic holders' standing in fair share, once the recalled loans and some moves are through."""

    def __init__(self, cluster: ClusterState, now: float) -> None:
        self.sizes = {holder: len(holder.held) + len(holder.loans) for holder in cluster.elastic.values()}
        self._cluster, self._now = cluster, now
        self._lent = lent_gpus(cluster.inventory.loans.values())
        self._moved: Counter[Account] = Counter()  # Compared with what the ledger charges for.
        for loan in cluster.inventory.loans.values():
            if loan.is_recalled:
                self.move(loan.holder, -1)

    def move(self, holder: Allocation, by: int) -> None:
        """Count that many more workers for the holder."""
        request, has_gpus = holder.request, holder.ranks[0].gpu is not None
        self.sizes[holder] = self.sizes.get(holder, 0) + by
        for user in (None, request.user):
            self._moved[request.team, user] += by * int(WHOLE_GPU * (1 if has_gpus else GPUS_PER_CPU_WORKER))
        if has_gpus:
            self._lent.update(dict.fromkeys(caps_of(request), by * WHOLE_GPU))

    def standing(self, holder: Allocation, after: int = 0) -> Standing:
        """Return a key that is lowest for the holder with the best claim. It follows the queue's order."""
        self.move(holder, after)
        request, cluster = holder.request, self._cluster
        team = cluster.settings.team(request.team)
        scores = [
            cluster.ledger.usage_score(account, self._now, self._moved[account])
            for account in ((request.team, None), (request.team, request.user))
        ]
        standing = (
            not holder.gpus or self._lent["team", request.team] > cluster.quotas.unused_quota(request.team),
            -request.priority,
            scores[0] / team.weight,
            scores[1] / team.weight_of(request.user),
            self.sizes[holder],
        )
        self.move(holder, -after)
        return standing

    def room(self, request: Request, quotas: QuotaUsage) -> float:
        """Return what the limits of its team and its user leave beside the loans, in millionths of a GPU."""
        return room_beside(self._lent, request, quotas)


def caps_of(request: Request) -> tuple[tuple[str, str], ...]:
    """Name the two limits that the request's GPUs count against."""
    return ("team", request.team), ("user", request.user)


def lent_gpus(loans: Iterable[Loan]) -> Counter[tuple[str, str]]:
    """Count the lent GPUs under each limit, in millionths."""
    lent: Counter[tuple[str, str]] = Counter()
    for holder, count in Counter(loan.holder for loan in loans if loan.worker.gpu).items():
        lent.update(dict.fromkeys(caps_of(holder.request), count * WHOLE_GPU))
    return lent


def room_beside(lent: Counter[tuple[str, str]], request: Request, quotas: QuotaUsage) -> float:
    """Return what the limits of the request's team and user leave beside these lent GPUs."""
    return min(room - lent[cap] for cap, room in _rooms(request, quotas))


def loans_in_the_way(
    pending: PendingRequest, units: Set[Unit], quotas: QuotaUsage, cluster: ClusterState, now: float
) -> list[Loan]:
    """Return the loans that must end before the request can start on some of these units.

    They are those that fill a limit of its own team or user, and those whose workers it needs.
    """
    request, loans = pending.request, cluster.inventory.loans
    units = _worth_having(pending, units, cluster)
    picker = _Picker(cluster, units, now)
    for cap, room in _rooms(request, quotas) if pending.request_class.gpus else ():
        if room < inf:
            under = [
                loan for loan in loans.values() if loan.worker.gpu and cap in caps_of(loan.holder.request)
            ]
            picker.pick(under, len(under) - int(room - pending.request_class.gpus) // WHOLE_GPU)
    lent = sorted(units & loans.keys())
    picker.pick([loans[unit] for unit in lent], request.count - (len(units) - len(lent)))
    return list(picker.picked)


class _Picker:
    """Picks loans to end: those that are ending anyway, and then those of the holder with the worst claim."""

    def __init__(self, cluster: ClusterState, wanted: Set[Unit], now: float) -> None:
        self.picked: dict[Loan, None] = {}
        self._cluster, self._wanted, self._now = cluster, wanted, now
        self._shares: Shares | None = None

    def pick(self, loans: Collection[Loan], count: int) -> None:
        """Pick until `count` of these loans are picked."""
        rest = [loan for loan in loans if loan not in self.picked]
        for _ in range(count - (len(loans) - len(rest))):
            cheapest = min(map(_cost, rest))
            loan = self._best_of([loan for loan in rest if _cost(loan) == cheapest])
            rest.remove(loan)
            self.picked[loan] = None

    def _best_of(self, loans: list[Loan]) -> Loan:
        loans = [loan for loan in loans if loan.worker.unit in self._wanted] or loans
        if loans[0].is_recalled:
            return loans[0]
        self._shares = self._shares or Shares(self._cluster, self._now)
        holder = max(dict.fromkeys(loan.holder for loan in loans), key=self._shares.standing)
        self._shares.move(holder, -1)
        return next(loan for loan in reversed(holder.loans.values()) if loan in loans)


def _rooms(request: Request, quotas: QuotaUsage) -> Iterable[tuple[tuple[str, str], float]]:
    rooms = quotas.under_limit(request.team), quotas.under_user_limit(request.user)
    return zip(caps_of(request), rooms, strict=True)


def _cost(loan: Loan | None) -> int:
    """Rank the ways to get a unit: it is idle, on its way back, in use, or stuck with an ended job."""
    if loan is None:
        return 0
    return 3 if loan.holder.is_lingering else 1 if loan.is_recalled else 2


def _worth_having(pending: PendingRequest, units: Set[Unit], cluster: ClusterState) -> Set[Unit]:
    """Narrow the units to the fewest hosts, so that loans do not scatter a job for its whole life."""
    request, workers, loans = pending.request, pending.request_class.pool.workers, cluster.inventory.loans
    if request.count == 1 or units.isdisjoint(loans):
        return units

    def on_fewest_hosts(among: Iterable[Unit]) -> list[list[Unit]]:
        hosts = defaultdict(list)
        for unit in sorted(among):
            hosts[workers[unit][0].host].append(unit)
        return _fewest_hosts(hosts.values(), request.count, lambda unit: _cost(loans.get(unit)))

    idle, compact = units - loans.keys(), on_fewest_hosts(units)
    if len(idle) >= request.count:
        has_data = any(worker.address in request.data_bytes for unit in idle for worker in workers[unit])
        if has_data or len(on_fewest_hosts(idle)) <= len(compact):
            return idle
    return {unit for host in compact for unit in host}


def _fewest_hosts(hosts: Iterable[list[Unit]], count: int, cost: Callable[[Unit], int]) -> list[list[Unit]]:
    """Choose the fewest hosts that have `count` units in all, and among such hosts the cheapest."""
    rest = sorted(hosts, key=lambda host: (-len(host), sum(map(cost, host))))
    chosen = []
    while len(rest[0]) < count:
        chosen.append(rest.pop(0))
        count -= len(chosen[-1])
    large_enough = (host for host in rest if len(host) >= count)
    return [*chosen, min(large_enough, key=lambda host: sum(sorted(map(cost, host))[:count]))]
