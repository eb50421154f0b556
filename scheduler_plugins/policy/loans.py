"""Loans: the workers that elastic holders have beyond their least, and recalling them for a request.

To every other rule a lent unit is free, and counts against no quota. So requests are ordered, promised
workers and checked for deadlock as if nothing were lent, and one that can start waits only for the return.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Set
from itertools import accumulate
from math import inf

from scheduler_plugins.policy.cluster_state import ClusterState
from scheduler_plugins.policy.queue import PendingRequest
from scheduler_plugins.policy.quotas import QuotaUsage
from scheduler_plugins.policy.records import WHOLE_GPU, Allocation, Loan, Request, Unit

Cap = tuple[str, str]  # "team" or "user", and its name.

# Whether its team is over its quota, its priority negated, and the workers of its team, its user and itself.
Standing = tuple[bool, int, float, float, int]

_IDLE, _RETURNING, _IN_USE, _STUCK = range(4)  # The last is with an ended job whose code has not left.
_LOSS_IN_RESIZES = 3  # Losing a third of its workers is taken to harm a job as much as the resize itself.


class Shares:
    """The elastic holders' claims to more workers, once the recalled loans and some moves are through.

    Claims follow the queue's order: quota, priority, team, user. But teams and users are compared by what
    their elastic jobs have now for their weight, and by their past usage only among equals. By usage alone,
    one job would get all that it wishes for and the next nothing, though a job's first workers add the most
    speed. For the same reason a job's least counts as much as its loans.
    """

    def __init__(self, cluster: ClusterState, now: float, quotas: QuotaUsage | None = None) -> None:
        """`quotas` says how much of each team's quota is in use, if not just what is held now."""
        self.borrowed: Counter[Allocation] = Counter()
        self._cluster, self._now, self._quotas = cluster, now, quotas or cluster.quotas
        self._gpus: Counter[Cap] = Counter()  # In millionths.
        self._cpu_workers: Counter[Cap] = Counter()
        self._held: Counter[tuple[Cap, bool]] = Counter()  # Likewise, and by whether they are GPUs.
        self._usage: dict[Allocation, float] = {}
        for holder in cluster.elastic.values():
            self.add(holder)

    def add(self, holder: Allocation) -> None:
        """Count the holder's least, and the loans that it keeps."""
        for cap in caps_of(holder.request):
            self._held[cap, bool(holder.gpus)] += len(holder.held) * WHOLE_GPU
        self.move(holder, sum(not loan.is_recalled for loan in holder.loans.values()))

    def move(self, holder: Allocation, by: int) -> None:
        """Count that many more workers for the holder."""
        self.borrowed[holder] += by
        lent = self._gpus if holder.gpus else self._cpu_workers
        for cap in caps_of(holder.request):
            lent[cap] += by * WHOLE_GPU

    def transfer(self, source: Allocation, target: Allocation) -> None:
        """Count one of the source's workers for the target."""
        self.move(source, -1)
        self.move(target, 1)

    def standing(self, holder: Allocation, more: int = 0, donor: Request | None = None) -> Standing:
        """Return a key that is lowest for the best claim, as it is with `more` workers, perhaps a donor's."""
        request, lent = holder.request, self._gpus if holder.gpus else self._cpu_workers
        team, (team_cap, user_cap) = self._cluster.settings.team(request.team), caps_of(request)
        of_team = lent[team_cap] + (0 if donor and donor.team == request.team else more * WHOLE_GPU)
        of_user = lent[user_cap] + (0 if donor and donor.user == request.user else more * WHOLE_GPU)
        return (
            not holder.gpus or of_team > self._quotas.unused_quota(request.team),
            -request.priority,
            (of_team + self._held[team_cap, bool(holder.gpus)]) / team.weight,
            (of_user + self._held[user_cap, bool(holder.gpus)]) / team.weight_of(request.user),
            len(holder.held) + self.borrowed[holder] + more,
        )

    def is_owed(self, holder: Allocation, donor: Allocation) -> bool:
        """Whether a quota or a priority, not just the balance, gives it a claim to a loan of the donor."""
        return self.standing(holder, 1, donor.request)[:2] < self.standing(donor)[:2]

    def pass_on(self, donor: Allocation, holder: Allocation, quotas: QuotaUsage) -> bool:
        """Count one of the donor's workers for the holder, if that has the better claim and the room."""
        if self.standing(holder, 1, donor.request) >= self.standing(donor):
            return False
        self.move(donor, -1)
        has_room = not holder.gpus or self.room(holder.request, quotas) >= WHOLE_GPU
        self.move(holder if has_room else donor, 1)
        return has_room

    def turn(self, holder: Allocation, more: int = 0) -> tuple[Standing, float]:
        """Return its standing, and its user's recent usage to break a tie."""
        if holder not in self._usage:
            account = holder.request.team, holder.request.user
            self._usage[holder] = self._cluster.ledger.recent(account, self._now)
        return self.standing(holder, more), self._usage[holder]

    def turn_to_give(self, holder: Allocation) -> tuple[tuple[bool, int], bool, tuple[Standing, float]]:
        """Return a key that is highest for the holder that should lose a worker next.

        Within a quota and a priority, one that steps down anyway goes first, which spares another a resize.
        """
        steps_down = len(holder.held) + self.borrowed[holder] < len(holder.ranks)
        return self.standing(holder)[:2], steps_down, self.turn(holder)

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


def recall_share(
    newcomer: Allocation,
    needed: list[Loan],
    offered: Set[Unit],
    quotas: QuotaUsage,
    cluster: ClusterState,
    now: float,
) -> None:
    """Have the holders that step down for an elastic job's least give up its share in the same step.

    Otherwise both would be resized again at once. `newcomer` stands for the job as it will start. It has not
    yet said whether other hosts pay for it, so only loans on its own are recalled. `quotas` counts its least.
    """
    request, hosts = newcomer.request, {worker.host for worker in newcomer.ranks}
    idle = offered - cluster.inventory.loans.keys() - newcomer.held.keys()
    shares = Shares(cluster, now, quotas)
    shares.add(newcomer)
    shares.move(newcomer, min(len(idle), request.extra))
    loans = [
        loan
        for donor in dict.fromkeys(loan.holder for loan in needed)
        for loan in reversed(donor.loans.values())
        if not loan.is_recalled and loan.worker.unit in offered and loan.worker.host in hosts
    ]
    while loans and shares.borrowed[newcomer] < request.extra:
        donor = max(dict.fromkeys(loan.holder for loan in loans), key=shares.standing)
        if not shares.pass_on(donor, newcomer, quotas):
            return
        loan = next(loan for loan in loans if loan.holder is donor)
        loans.remove(loan)
        loan.is_recalled = True


class _Picker:
    """Picks loans to end: those that are ending anyway, and then those of the holder whose turn it is."""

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
        holder = max(dict.fromkeys(loan.holder for loan in loans), key=self._shares.turn_to_give)
        self._shares.move(holder, -1)
        return next(loan for loan in reversed(holder.loans.values()) if loan in loans)


def _rooms(request: Request, quotas: QuotaUsage) -> Iterable[tuple[Cap, float]]:
    rooms = quotas.under_limit(request.team), quotas.under_user_limit(request.user)
    return zip(caps_of(request), rooms, strict=True)


def _cost(loan: Loan | None) -> int:
    """Rank the ways to get a unit."""
    if loan is None:
        return _IDLE
    return _STUCK if loan.holder.is_lingering else _RETURNING if loan.is_recalled else _IN_USE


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
    compact = _fewest_hosts(by_name, request.count, loans)
    return {unit for host in compact for unit in host}


def _count_hosts(sizes: Iterable[int], count: int) -> int:
    """Return how many hosts of these sizes it takes to have `count` units."""
    return bisect_left(list(accumulate(sorted(sizes, reverse=True))), count) + 1


def _fewest_hosts(hosts: Iterable[list[Unit]], count: int, loans: Mapping[Unit, Loan]) -> list[list[Unit]]:
    """Choose the fewest hosts that have `count` units in all, and among such hosts the cheapest."""

    def price(host: list[Unit], count: int) -> tuple[bool, float, int]:
        return _price([loans.get(unit) for unit in host], count)

    rest = sorted(hosts, key=lambda host: (-len(host), price(host, len(host))))
    chosen = []
    while len(rest[0]) < count:
        chosen.append(rest.pop(0))
        count -= len(chosen[-1])
    return [*chosen, min((host for host in rest if len(host) >= count), key=lambda host: price(host, count))]


def _price(loans: list[Loan | None], count: int) -> tuple[bool, float, int]:
    """Rank taking `count` of a host's units, mostly by the jobs that it resizes and what they lose."""
    costs = sorted(map(_cost, loans))[:count]
    lacking, harm = costs.count(_IN_USE), 0.0
    in_use = Counter(loan.holder for loan in loans if loan and _cost(loan) == _IN_USE)
    for holder, lent in in_use.most_common():
        if lacking > 0:
            harm += 1 + _LOSS_IN_RESIZES * min(lent, lacking) / len(holder.ranks)
            lacking -= lent
    return _STUCK in costs, harm, sum(costs)
