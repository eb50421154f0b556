"""Loans: the workers that elastic holders have beyond their least, and recalling them for a request.

To every other rule a lent unit is free, and counts against no quota. So requests are ordered, promised
workers and checked for deadlock as if nothing were lent, and one that can start waits only for the return.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Set
from itertools import accumulate
from math import inf

from scheduler_plugins.policy.cluster_state import ClusterState
from scheduler_plugins.policy.queue import PendingRequest
from scheduler_plugins.policy.quotas import QuotaUsage
from scheduler_plugins.policy.records import WHOLE_GPU, Allocation, Loan, Request, Unit

Cap = tuple[str, str]  # "team" or "user", and its name.

# Whether its team is over its quota, its priority negated, and what its team, its user and it have borrowed.
Standing = tuple[bool, int, float, float, int]


class Shares:
    """The elastic holders' claims to more workers, once the recalled loans and some moves are through.

    Claims follow the queue's order: quota, priority, team, user. But teams and users are compared by what
    they borrow now for their weight, and by their past usage only among equals. By usage alone, one job would
    get all that it wishes for and the next nothing, though a job's first workers add the most speed.
    """

    def __init__(self, cluster: ClusterState, now: float) -> None:
        self.borrowed: Counter[Allocation] = Counter()
        self._cluster, self._now = cluster, now
        self._gpus: Counter[Cap] = Counter()  # In millionths.
        self._cpu_workers: Counter[Cap] = Counter()
        self._usage: dict[Allocation, float] = {}
        for holder in cluster.elastic.values():
            self.move(holder, sum(not loan.is_recalled for loan in holder.loans.values()))

    def move(self, holder: Allocation, by: int) -> None:
        """Count that many more workers for the holder."""
        self.borrowed[holder] += by
        lent = self._gpus if holder.gpus else self._cpu_workers
        for cap in caps_of(holder.request):
            lent[cap] += by * WHOLE_GPU

    def standing(self, holder: Allocation, more: int = 0, donor: Request | None = None) -> Standing:
        """Return a key that is lowest for the best claim, as it is with `more` workers, perhaps a donor's."""
        request, lent = holder.request, self._gpus if holder.gpus else self._cpu_workers
        team, (team_cap, user_cap) = self._cluster.settings.team(request.team), caps_of(request)
        of_team = lent[team_cap] + (0 if donor and donor.team == request.team else more * WHOLE_GPU)
        of_user = lent[user_cap] + (0 if donor and donor.user == request.user else more * WHOLE_GPU)
        return (
            not holder.gpus or of_team > self._cluster.quotas.unused_quota(request.team),
            -request.priority,
            of_team / team.weight,
            of_user / team.weight_of(request.user),
            self.borrowed[holder] + more,
        )

    def turn(self, holder: Allocation, more: int = 0) -> tuple[Standing, float]:
        """Return its standing, and its user's recent usage to break a tie."""
        if holder not in self._usage:
            account = holder.request.team, holder.request.user
            self._usage[holder] = self._cluster.ledger.recent(account, self._now)
        return self.standing(holder, more), self._usage[holder]

    def room(self, request: Request, quotas: QuotaUsage) -> float:
        """Return what the limits of its team and its user leave beside the loans, in millionths of a GPU."""
        return room_beside(self._gpus, request, quotas)


def caps_of(request: Request) -> tuple[Cap, ...]:
    """Name the two limits that the request's GPUs count against."""
    return ("team", request.team), ("user", request.user)


def lent_gpus(loans: Iterable[Loan]) -> Counter[Cap]:
    """Count the lent GPUs under each limit, in millionths."""
    lent: Counter[Cap] = Counter()
    for holder, count in Counter(loan.holder for loan in loans if loan.worker.gpu).items():
        lent.update(dict.fromkeys(caps_of(holder.request), count * WHOLE_GPU))
    return lent


def room_beside(lent: Counter[Cap], request: Request, quotas: QuotaUsage) -> float:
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
        holder = max(dict.fromkeys(loan.holder for loan in loans), key=self._shares.turn)
        self._shares.move(holder, -1)
        return next(loan for loan in reversed(holder.loans.values()) if loan in loans)


def _rooms(request: Request, quotas: QuotaUsage) -> Iterable[tuple[Cap, float]]:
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
    hosts, idle = defaultdict(list), set(units).difference(loans)
    for unit in units:
        hosts[workers[unit][0].host].append(unit)
    if len(idle) >= request.count:
        fewest = _count_hosts(map(len, hosts.values()), request.count)
        if _count_hosts((len(idle.intersection(host)) for host in hosts.values()), request.count) == fewest:
            return idle
        if any(worker.address in request.data_bytes for unit in idle for worker in workers[unit]):
            return idle
    by_name = (hosts[name] for name in sorted(hosts))
    compact = _fewest_hosts(by_name, request.count, lambda unit: _cost(loans.get(unit)))
    return {unit for host in compact for unit in host}


def _count_hosts(sizes: Iterable[int], count: int) -> int:
    """Return how many hosts of these sizes it takes to have `count` units."""
    return bisect_left(list(accumulate(sorted(sizes, reverse=True))), count) + 1


def _fewest_hosts(hosts: Iterable[list[Unit]], count: int, cost: Callable[[Unit], int]) -> list[list[Unit]]:
    """Choose the fewest hosts that have `count` units in all, and among such hosts the cheapest."""
    rest = sorted(hosts, key=lambda host: (-len(host), sum(map(cost, host))))
    chosen = []
    while len(rest[0]) < count:
        chosen.append(rest.pop(0))
        count -= len(chosen[-1])
    large_enough = (host for host in rest if len(host) >= count)
    return [*chosen, min(large_enough, key=lambda host: sum(sorted(map(cost, host))[:count]))]
