"""What the policy is told, and what it answers."""

from dataclasses import dataclass
from typing import TypeAlias

from scheduler_plugins.policy.state import Request, Worker


@dataclass(frozen=True)
class WorkerJoined:
    worker: Worker


@dataclass(frozen=True)
class WorkerLeft:
    address: str


@dataclass(frozen=True)
class Requested:
    request: Request


@dataclass(frozen=True)
class Ended:
    """The request was withdrawn, or the reservation is over."""

    id: str


@dataclass(frozen=True)
class Vacated:
    """No code of the ended reservation runs on this worker any more."""

    id: str
    address: str


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


@dataclass(frozen=True)
class Grant:
    id: str
    ranks: tuple[Worker, ...]


@dataclass(frozen=True)
class Refuse:
    """The cluster cannot meet the request."""

    id: str
    reason: str


@dataclass(frozen=True)
class Expire:
    """The request's timeout has run out."""

    id: str
    reason: str


@dataclass(frozen=True)
class Revoke:
    """The reservation has ended against its holder's will. Each rank's worker must be vacated."""

    id: str
    reason: str


Event: TypeAlias = WorkerJoined | WorkerLeft | Requested | Ended | Vacated | Tick
Decision: TypeAlias = Grant | Refuse | Expire | Revoke
