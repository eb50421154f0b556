"""Validating what a client sent, and turning it into a request that the policy can trust."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from scheduler_plugins.policy import WHOLE_GPU, Kind, Request, Selector

MAX_COUNT = 100_000
MAX_PRIORITY = 1_000_000
MAX_TEXT = 256
MIN_FRACTION = 0.01
# So that the end of a whole queue of them is still a date that can be shown.
MAX_YEARS = 10


class InvalidRequest(ValueError):
    """A request or a command is malformed or not allowed. The message goes to its user."""


@dataclass(frozen=True)
class RawRequest:
    """A request as it arrives from a client. Nothing in it has been checked."""

    n_gpus: Any = None
    n_workers: Any = None
    workers: Any = None
    worker_labels: Any = ()
    min_gpu_memory: Any = None
    user: Any = "unknown"
    team: Any = None
    priority: Any = 0
    preemptible: Any = False
    elastic: Any = False
    time_limit: Any = None
    timeout: Any = None
    wait_for_workers: Any = None
    name: Any = None
    inside: Any = ()


_REQUEST_KEYS = frozenset(field.name for field in fields(RawRequest))


def parse_request(id: str, raw: object, *, adaptive: bool = False) -> Request:
    """Validate a client's request. On an `adaptive` cluster it waits for workers by default."""
    if not isinstance(raw, Mapping) or not raw.keys() <= _REQUEST_KEYS:
        raise InvalidRequest(f"A request is a mapping with keys among {', '.join(sorted(_REQUEST_KEYS))}.")
    raw_request = RawRequest(**raw)
    workers = () if raw_request.workers is None else texts("workers", raw_request.workers)
    kind, minimum, maximum = _size(raw_request, workers)
    fraction = min(WHOLE_GPU, int(minimum * WHOLE_GPU + 1e-6))
    memory = amount("min_gpu_memory", raw_request.min_gpu_memory, 0)
    if memory and kind == "cpu":
        raise InvalidRequest("min_gpu_memory applies to n_gpus, not to n_workers.")
    time_limit = amount("time_limit", raw_request.time_limit, math.inf)
    if time_limit == 0 or MAX_YEARS * 365.25 * 86400 < time_limit < math.inf:
        raise InvalidRequest(
            f"time_limit must be above 0, and at most {MAX_YEARS} years. For no limit, leave it out."
        )
    labels = frozenset(texts("worker_labels", raw_request.worker_labels))
    return Request(
        id=id,
        selector=Selector(
            kind=kind, workers=workers, labels=labels, min_gpu_memory=math.ceil(memory * WHOLE_GPU / fraction)
        ),
        count=math.ceil(minimum),
        extra=int(maximum - minimum),
        elastic=_elastic(raw_request),
        fraction=fraction,
        user=text("user", raw_request.user),
        team="" if raw_request.team is None else text("team", raw_request.team),
        name=None if raw_request.name is None else text("name", raw_request.name),
        priority=_integer("priority", raw_request.priority, -MAX_PRIORITY, MAX_PRIORITY),
        preemptible=_flag("preemptible", raw_request.preemptible, False),
        time_limit=time_limit,
        timeout=amount("timeout", raw_request.timeout, math.inf),
        wait_for_workers=_flag("wait_for_workers", raw_request.wait_for_workers, adaptive),
        inside=texts("inside", raw_request.inside),
    )


def is_fraction(n_gpus: object) -> bool:
    """Whether `n_gpus` asks for part of one GPU."""
    return isinstance(n_gpus, float) and 0 < n_gpus < 1


def texts(name: str, value: object) -> tuple[str, ...]:
    """Validate a list of strings, and drop its duplicates."""
    if not isinstance(value, list | tuple) or len(value) > MAX_COUNT:
        raise InvalidRequest(f"{name} must be a list of at most {MAX_COUNT} strings; got {value!r:.80}.")
    return tuple(dict.fromkeys(text(f"Each of {name}", item) for item in value))


def _size(raw_request: RawRequest, workers: tuple[str, ...]) -> tuple[Kind, float, float]:
    if raw_request.workers is not None and not workers:
        raise InvalidRequest("workers is empty. Name at least one, or leave it out.")
    if raw_request.n_gpus is not None and raw_request.n_workers is not None:
        raise InvalidRequest("Pass n_gpus for GPU workers or n_workers for CPU workers, not both.")
    if is_fraction(fraction := raw_request.n_gpus):
        if fraction < MIN_FRACTION:
            raise InvalidRequest(f"A fraction of a GPU must be at least {MIN_FRACTION}; got {fraction}.")
        return "gpu", fraction, fraction
    if raw_request.n_gpus is not None:
        return "gpu", *_range("n_gpus", raw_request.n_gpus)
    if raw_request.n_workers is not None:
        return "cpu", *_range("n_workers", raw_request.n_workers)
    return ("any", len(workers), len(workers)) if workers else ("default", 1, 1)


def _elastic(raw_request: RawRequest) -> bool:
    elastic = _flag("elastic", raw_request.elastic, False)
    if elastic and not any(isinstance(n, list | tuple) for n in (raw_request.n_gpus, raw_request.n_workers)):
        raise InvalidRequest("elastic=True needs a range of workers, such as n_gpus=(1, 4).")
    return elastic


def _range(name: str, value: object) -> tuple[int, int]:
    if not isinstance(value, list | tuple):
        return (_count(name, value),) * 2
    if len(value) != 2 or _count(f"Each end of {name}", value[0]) > _count(f"Each end of {name}", value[1]):
        raise InvalidRequest(f"A range of {name} is (min, max); got {value!r:.80}.")
    return int(value[0]), int(value[1])


def _count(name: str, value: object) -> int:
    return _integer(
        name, int(value) if isinstance(value, float) and value.is_integer() else value, 1, MAX_COUNT
    )


def _integer(name: str, value: object, minimum: int, maximum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value <= maximum:
        raise InvalidRequest(f"{name} must be an integer from {minimum:,} to {maximum:,}; got {value!r:.80}.")
    return value


def amount(name: str, value: object, default: float) -> float:
    """Validate a finite number that is not negative. None gives the default."""
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**63:
        raise InvalidRequest(f"{name} must be a finite number, 0 or more; got {value!r:.80}.")
    return value


def text(name: str, value: object) -> str:
    """Validate a short, printable string."""
    if not isinstance(value, str) or not 1 <= len(value) <= MAX_TEXT or not value.isprintable():
        raise InvalidRequest(f"{name} must be 1 to {MAX_TEXT} printable characters; got {value!r:.80}.")
    return value


def printable(value: str) -> str:
    """Return the string with Python's escapes for whatever a terminal would obey rather than show."""
    if value.isprintable():
        return value
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in value)


def _flag(name: str, value: object, default: bool) -> bool:
    if value is None:
        return default
    if not isinstance(value, bool):
        raise InvalidRequest(f"{name} must be True, False or None; got {value!r:.80}.")
    return value
