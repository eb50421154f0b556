"""The policy's records: workers, requests, allocations, teams and settings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from math import inf
from typing import Literal, TypeAlias

# "default" is a GPU if the cluster has any, else a CPU worker; "any" is for workers named outright.
Kind: TypeAlias = Literal["gpu", "cpu", "any", "default"]
# What is reserved as a whole: a GPU with every worker on it, or a worker that has no device.
Unit: TypeAlias = str
# What can take a running job's workers from it, after which it may ask again.
Interruption: TypeAlias = Literal["fault", "preemption"]

# GPUs are counted in millionths, so that fractions add up exactly.
WHOLE_GPU = 1_000_000

DEFAULT_TEAM = "default"

# A loan has repaid its two resizes once it has lasted this long, and this many times as long as a resize.
_REPAID_SECONDS, _REPAID_RESIZES = 60.0, 10
_MAX_BACKOFF = 64
# A resize that gains little waits this many times as long as it costs, so that at most 5% is spent on such.
MAX_WAIT_IN_RESIZES = 20
_MIN_WAIT_IN_RESIZES = 0.25


@dataclass(frozen=True)
class Gpu:
    """A worker's GPU. The fields are None where the worker is labelled but NVML finds no device."""

    uuid: str | None = None
    model: str | None = None
    memory: int | None = None
    peers: frozenset[str] = frozenset()  # The UUIDs that it reaches over NVLink.

    @property
    def is_mig(self) -> bool:
        return (self.uuid or "").startswith("MIG-")


@dataclass(frozen=True)
class Worker:
    """A Dask worker, as the policy sees it. Its fields are stored in the state file."""

    address: str
    host: str
    name: str = ""
    gpu: Gpu | None = None
    labels: frozenset[str] = frozenset()
    host_has_gpu: bool = False
    nanny: str | None = None  # Its address outlasts a restart of the worker.
    # A name from the inventory, which passes to whichever worker takes its place after an outage.
    lineage: str | None = None

    @cached_property
    def unit(self) -> Unit:
        return f"{self.host}/{self.gpu.uuid}" if self.gpu and self.gpu.uuid else self.address

    @property
    def names(self) -> tuple[str | None, ...]:
        return self.address, self.name, self.nanny, self.lineage

    @property
    def is_named(self) -> bool:
        """Whether it was given a name. Dask names an unnamed worker by its address."""
        return self.name not in ("", self.address)

    @property
    def stable_name(self) -> str:
        """A name that it will also have after a restart."""
        return self.name if self.is_named else self.nanny or self.address


def count_gpus(workers: Iterable[Worker]) -> int:
    """Count the GPU workers among these."""
    return len([worker for worker in workers if worker.gpu])


@dataclass(frozen=True)
class Selector:
    """The conditions that a worker must meet to serve a request."""

    kind: Kind = "gpu"
    workers: tuple[str, ...] = ()  # Addresses or names; empty admits all.
    labels: frozenset[str] = frozenset()
    min_gpu_memory: int = 0
    allows_mig: bool = True


@dataclass(frozen=True)
class Request:
    """A validated request for workers."""

    id: str
    selector: Selector = Selector()
    count: int = 1  # The minimum number of units.
    extra: int = 0  # How many more it takes if they are there when it starts.
    elastic: bool = False  # Whether those are only lent to it, and so come and go while it runs.
    fraction: int = WHOLE_GPU  # Of each unit, in millionths.
    user: str = ""
    team: str = ""  # Empty until the policy has settled it.
    name: str | None = None
    priority: int = 0
    preemptible: bool = False
    time_limit: float = inf
    timeout: float = inf
    wait_for_workers: bool = False
    inside: tuple[str, ...] = ()  # Reservations that cannot end while this request waits.
    interrupted_by: Interruption | None = None  # Set on the renewal of a reservation that was lost.
    data_bytes: Mapping[str, int] = field(default_factory=dict)  # The job's data, by worker address.
    was_accepted: bool = False  # A stored job that was acknowledged earlier, and enters the queue only now.
    # Until then, nothing overtakes it merely because its workers have not all joined the restarted scheduler.
    keeps_place_until: float = -inf

    @property
    def is_new(self) -> bool:
        """Whether it has yet to be accepted, and so must meet the limits that apply only at submission."""
        return not (self.was_accepted or self.interrupted_by)


@dataclass(frozen=True)
class SizeWish:
    """The size that an elastic job would like to have now."""

    workers: int
    across_hosts: bool = True  # Otherwise it borrows only on the host of its rank 0.
    resize_seconds: float = 0.0  # What a resize costs it.


@dataclass(eq=False)
class Loan:
    """A worker that an elastic holder has beyond its least, until the holder's code has left it."""

    holder: "Allocation"
    worker: Worker
    since: float
    is_recalled: bool = False
    is_needed: bool = False  # It was recalled for a request.
    deadline: float = inf  # When it is taken by force.
    is_vacating: bool = False  # Its worker is no longer a rank.

    def begin_vacating(self) -> None:
        self.is_recalled, self.is_vacating, self.deadline = True, True, inf


@dataclass
class Elasticity:
    """What an elastic holder wishes for, what it has been told, and how long it must wait to grow."""

    wish: SizeWish = SizeWish(0)
    resized_at: float = -inf  # Or granted.
    resizes: int = 0
    backoff: int = 1
    offered: tuple[Worker, ...] = ()  # They stay free until it has paused.
    notice: tuple[int, tuple[str, ...]] = (0, ())  # How many it was told will join, and which will leave.
    has_paused: bool = False

    def patience(self, settings: "Settings", growth: float) -> float:
        """Return how long it and the workers must be left alone before it grows by that part of its size.

        A small step costs as much as a large one, so it waits for more workers to come free.
        """
        resizes = min(max(growth**-2, _MIN_WAIT_IN_RESIZES), MAX_WAIT_IN_RESIZES)
        return max(settings.resize_interval, resizes * self.wish.resize_seconds) * self.backoff

    def back_off(self, seconds_lent: float) -> None:
        """Double its patience if requests needed a loan back too soon to repay it, or else reset it."""
        is_repaid = seconds_lent >= max(_REPAID_SECONDS, _REPAID_RESIZES * self.wish.resize_seconds)
        self.backoff = 1 if is_repaid else min(2 * self.backoff, _MAX_BACKOFF)


@dataclass(eq=False)
class Allocation:
    """The workers that a request was granted, from the grant until the last of them is vacated.

    An elastic one holds only its first ranks. The others are its `loans`, which `held` and `gpus` leave out.
    """

    request: Request
    ranks: tuple[Worker, ...]
    since: float
    # An allocation that has ended keeps each unit until its code has left it.
    held: dict[Unit, Worker] = field(init=False)
    gpus: int = field(init=False)  # Among those, in millionths.
    # Others' tasks still run on these, so they cost nothing.
    unbilled: set[Unit] = field(default_factory=set)
    ended_at: float | None = None
    preemption_reason: str = ""  # Why it is being preempted, if it is.
    grace_ends_at: float = inf  # When it is revoked, if it is being preempted.
    revoked: bool = False
    is_lingering: bool = False  # It has ended, but its code is taking long to leave.
    loans: dict[Unit, Loan] = field(default_factory=dict)
    elasticity: Elasticity = field(default_factory=Elasticity)

    def __post_init__(self) -> None:
        self.held = {worker.unit: worker for worker in self.ranks}
        self.gpus = self.request.fraction * count_gpus(self.ranks)

    def give_up(self, worker: Worker) -> None:
        del self.held[worker.unit]
        if worker.gpu:
            self.gpus -= self.request.fraction

    def recalled(self) -> list[Loan]:
        """Return the loans that it has yet to step down from."""
        return [loan for loan in self.loans.values() if loan.is_recalled and not loan.is_vacating]

    def is_within_reach(self, worker: Worker) -> bool:
        """Whether its wish lets it borrow on that worker's host."""
        return self.elasticity.wish.across_hosts or worker.host == self.ranks[0].host

    @property
    def occupied(self) -> dict[Unit, Worker]:
        """The units that it holds or has borrowed."""
        return self.held | {unit: loan.worker for unit, loan in self.loans.items()}

    @property
    def occupied_gpus(self) -> int:
        """The GPUs among those, in millionths."""
        return self.gpus + WHOLE_GPU * count_gpus(loan.worker for loan in self.loans.values())

    @property
    def ended(self) -> bool:
        return self.ended_at is not None

    @property
    def deadline(self) -> float:
        """The time at which it will be revoked."""
        return min(self.since + self.request.time_limit, self.grace_ends_at)

    @property
    def ends(self) -> float:
        """The time at which its units are expected back; infinite if that cannot be known."""
        if self.ended_at is None:
            return self.deadline
        return self.ended_at if self.revoked or not self.is_lingering else self.deadline


@dataclass(frozen=True)
class Team:
    """One team's weight in fair share, its quota and limit, and its members."""

    weight: float = 1.0
    quota: int = 0  # Like `limit`, in millionths of a GPU.
    limit: float = inf
    members: Mapping[str, float] | None = None  # Each one's weight. None admits anyone.
    max_priority: float = inf

    def weight_of(self, user: str) -> float:
        return self.members.get(user, 1.0) if self.members else 1.0


_UNLISTED = Team()


@dataclass(frozen=True)
class UserLimits:
    """The limits on one user, across all teams."""

    gpus: float = inf  # Held at once, in millionths.
    queued: int = 10_000  # Waiting requests.


@dataclass(frozen=True)
class Settings:
    """The policy's settings. `scheduler_plugins.config` fills each field from the key of the same name."""

    teams: Mapping[str, Team] = field(default_factory=dict)
    user_limits: UserLimits = UserLimits()  # For those who are not in `users`.
    users: Mapping[str, UserLimits] = field(default_factory=dict)
    default_time_limit: float = inf
    max_time_limit: float = inf
    half_life: float = 24 * 3600.0
    least_run_time: float = 60.0
    preemption_grace: float = 30.0
    stop_grace: float = 30.0
    resize_interval: float = 2.0
    # Whether an unused quota is lent only to jobs that can be preempted.
    strict_quotas: bool = True
    require_reservation: bool = False  # Whether GPU workers run only the tasks of reservations.

    def team(self, name: str) -> Team:
        return self.teams.get(name, _UNLISTED)

    @cached_property
    def guaranteed(self) -> int:
        """The GPUs that must always be available to their teams, in millionths."""
        return sum(team.quota for team in self.teams.values()) if self.strict_quotas else 0

    def teams_of(self, user: str) -> list[str]:
        return [name for name, team in self.teams.items() if user in (team.members or ())]

    def team_for(self, request: Request) -> str:
        return request.team or next(iter(self.teams_of(request.user)), DEFAULT_TEAM)

    def limits_of(self, user: str) -> UserLimits:
        return self.users.get(user, self.user_limits)

    @cached_property
    def limits_users_gpus(self) -> bool:
        return any(limits.gpus < inf for limits in (self.user_limits, *self.users.values()))

    def max_queued_for(self, user: str) -> int:
        return self.limits_of(user).queued

    def time_limit_for(self, request: Request) -> float:
        """Return the request's own time limit, or else the default, or else the maximum."""
        if request.time_limit < inf:
            return request.time_limit
        return min(self.default_time_limit, self.max_time_limit)

    def with_defaults(self, request: Request) -> Request:
        """Return the request with the team and the time limit under which it is queued."""
        return replace(request, team=self.team_for(request), time_limit=self.time_limit_for(request))

    def refusal_reason(self, name: str, user: str, priority: float) -> str | None:
        """Say why the user may not ask at this priority for the team `name`, or return None if they may.

        It takes only the fields of a request that it reads, since its answers are cached by its arguments.
        """
        team = self.team(name)
        if self.teams and name not in (*self.teams, DEFAULT_TEAM):
            known = get_close_matches(name, self.teams, 1) or list(self.teams)[:10]
            return f"There is no team {name!r}. Did you mean {' or '.join(map(repr, known))}?"
        if team.members is not None and user not in team.members:
            own = " or ".join(f"team={other!r}" for other in self.teams_of(user))
            advice = f"Pass {own}." if own else f"Ask to be added to gpuboost.teams.{name}.members."
            return f"User {user!r} is not a member of team {name!r}. {advice}"
        return self._priority_refusal(name, priority)

    def time_limit_refusal(self, time_limit: float) -> str | None:
        """Say why a user may not set this time limit, or return None if they may."""
        if time_limit <= self.max_time_limit:
            return None
        return (
            f"time_limit may be at most {self.max_time_limit:.10g} s on this cluster; "
            f"got {time_limit:.10g} s. Ask for less, or have gpuboost.max-time-limit raised."
        )

    def amendment_refusal(self, request: Request, priority: int, time_limit: float) -> str | None:
        """Say why only an operator may give the request these values, or return None if its user may.

        A user may always keep or lower a value, even one that an operator has set above the maximum.
        """
        if priority > request.priority and (
            reason := self._priority_refusal(self.team_for(request), priority)
        ):
            return reason
        if time_limit == inf or time_limit <= self.time_limit_for(request):  # Infinity asks for the default.
            return None
        return self.time_limit_refusal(time_limit)

    def _priority_refusal(self, name: str, priority: float) -> str | None:
        if priority > (highest := self.team(name).max_priority):
            return f"Team {name!r} may use priorities up to {highest}; got {priority}."
        return None
