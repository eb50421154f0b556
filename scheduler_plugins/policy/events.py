"""The events that go into the policy, and the decisions that come out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from scheduler_plugins.policy.records import Interruption, Request, Settings, SizeWish, Worker


@dataclass(frozen=True)
class WorkerJoined:
    """A worker has registered, and can be reserved."""

    worker: Worker


@dataclass(frozen=True)
class WorkerLeft:
    """A worker has left the cluster."""

    address: str
    may_return: bool = False  # It was not retired, and so counts as down.
    reason: str = "its worker has left"


@dataclass(frozen=True)
class Remembered:
    """The workers that an earlier scheduler knew have been restored. Each counts as down until it joins."""

    workers: Collection[Worker]


@dataclass(frozen=True)
class Forgotten:
    """These workers, which are down, are not coming back."""

    workers: Collection[Worker]


@dataclass(frozen=True)
class Diagnosed:
    """A worker's health has changed. The fault is None once it is healthy again."""

    address: str
    fault: str | None


@dataclass(frozen=True)
class Drained:
    """The drains have changed. `targets` has the reason for each, by host, GPU UUID or worker."""

    targets: Mapping[str, str]


@dataclass(frozen=True)
class Configured:
    """New settings are in force."""

    settings: Settings


@dataclass(frozen=True)
class Requested:
    """A request has arrived."""

    request: Request
    waited: float = 0.0  # How much of its timeout has already passed.


@dataclass(frozen=True)
class Amended:
    """A waiting or running request has a new priority and time limit, which the sender has authorised."""

    id: str
    priority: int
    time_limit: float  # Counted from the grant. Infinity asks for the cluster's default, as in a request.


@dataclass(frozen=True)
class Obstructed:
    """The set of a reservation's workers on which others' tasks still execute has changed."""

    id: str
    addresses: Collection[str]


@dataclass(frozen=True)
class Wished:
    """An elastic holder would now like another size."""

    id: str
    wish: SizeWish


@dataclass(frozen=True)
class Paused:
    """An elastic holder has stopped its ranks, and can be resized now."""

    id: str


@dataclass(frozen=True)
class Trimmed:
    """The holder of a range gives back all its workers but these."""

    id: str
    keep: Collection[str]  # Their addresses.


@dataclass(frozen=True)
class Ended:
    """The request was withdrawn, or the reservation is over."""

    id: str


@dataclass(frozen=True)
class Vacated:
    """No code of the reservation runs any more on these workers, which it has lost by its end or a resize."""

    id: str
    addresses: Collection[str]


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


@dataclass(frozen=True)
class Allocate:
    """Grant the request these workers, in rank order."""

    id: str
    ranks: tuple[Worker, ...]


@dataclass(frozen=True)
class Refuse:
    """Refuse the request, which the cluster cannot meet."""

    id: str
    reason: str


@dataclass(frozen=True)
class Expire:
    """Drop the request, whose timeout has run out."""

    id: str
    reason: str


@dataclass(frozen=True)
class Preempt:
    """Send the reservation a preemption notice. It is revoked unless it ends within the grace period."""

    id: str
    reason: str


@dataclass(frozen=True)
class Revoke:
    """End the reservation against its owner's will. Each rank's worker must then be vacated."""

    id: str
    reason: str
    interruption: Interruption | None = None  # None if the job may not renew it.


@dataclass(frozen=True)
class ResizeNotice:
    """Ask an elastic holder to pause for a resize. If no worker joins or leaves, the last notice is void."""

    id: str
    joining: int
    leaving: tuple[str, ...]  # Their addresses.


@dataclass(frozen=True)
class Resize:
    """Give a holder these workers from now on. Those that it loses must then be vacated."""

    id: str
    ranks: tuple[Worker, ...]
    is_forced: bool = False  # It did not pause in time.
    is_trim: bool = False  # It asked for this by `Trimmed`.


ClusterChange: TypeAlias = (
    WorkerJoined | WorkerLeft | Remembered | Forgotten | Diagnosed | Drained | Configured
)
Event: TypeAlias = (
    ClusterChange | Requested | Amended | Obstructed | Wished | Paused | Trimmed | Ended | Vacated | Tick
)
Decision: TypeAlias = Allocate | Refuse | Expire | Preempt | Revoke | ResizeNotice | Resize
