"""What the policy knows: workers, requests, and who holds what."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

# "default" is a GPU if the cluster has any, else a CPU worker; "any" is for workers named outright.
Kind: TypeAlias = Literal["gpu", "cpu", "any", "default"]
# What is reserved as a whole: a GPU with every worker on it, or a worker that has no device.
Unit: TypeAlias = str


@dataclass(frozen=True)
class Gpu:
    """A worker's GPU. The fields are None where the worker is labelled but NVML finds no device."""

    uuid: str | None = None
    model: str | None = None
    memory: int | None = None


@dataclass(frozen=True)
class Worker:
    address: str
    host: str
    name: str = ""
    gpu: Gpu | None = None
    labels: frozenset[str] = frozenset()
    host_has_gpu: bool = False

    @property
    def unit(self) -> Unit:
        return f"{self.host}/{self.gpu.uuid}" if self.gpu and self.gpu.uuid else self.address


@dataclass(frozen=True)
class Request:
    id: str
    kind: Kind
    count: int
    user: str = ""
    name: str | None = None
    workers: tuple[str, ...] = ()  # Addresses or names; empty admits all.
    labels: frozenset[str] = frozenset()
    min_gpu_memory: int = 0
    timeout: float | None = None
    wait_for_workers: bool = False
    inside: tuple[str, ...] = ()  # Reservations that cannot end while this request waits.
    data_bytes: Mapping[str, int] = field(default_factory=dict)  # The job's data, by worker address.


@dataclass
class Pending:
    request: Request
    since: float
    # When the cluster became too small for a request that it could once meet.
    short_since: float | None = None


@dataclass
class Holding:
    request: Request
    ranks: tuple[Worker, ...]
    since: float
    # An ended holding keeps each unit until the holder's code has left it.
    ended: bool = False


@dataclass
class Cluster:
    workers: dict[str, Worker] = field(default_factory=dict)
    pending: dict[str, Pending] = field(default_factory=dict)  # In arrival order.
    holdings: dict[str, Holding] = field(default_factory=dict)
    holder_of: dict[Unit, str] = field(default_factory=dict)

    def fenced(self) -> dict[str, str]:
        """The reservation that keeps others off each worker, by address."""
        return {a: self.holder_of[w.unit] for a, w in self.workers.items() if w.unit in self.holder_of}
