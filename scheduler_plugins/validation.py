"""Turning what a client sent into a request that the policy can trust."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from scheduler_plugins.policy import Kind, Request

MAX_COUNT = 100_000
MAX_TEXT = 256


class InvalidRequest(ValueError):
    pass


@dataclass(frozen=True)
class Application:
    """A request as it travels. Nothing in it has been checked."""

    n_gpus: Any = None
    n_workers: Any = None
    workers: Any = None
    worker_labels: Any = ()
    min_gpu_memory: Any = None
    user: Any = "unknown"
    timeout: Any = None
    wait_for_workers: Any = None
    name: Any = None
    inside: Any = ()


def parse_request(id: str, raw: object, *, adaptive: bool = False) -> Request:
    known = {field.name for field in fields(Application)}
    if not isinstance(raw, Mapping) or not raw.keys() <= known:
        raise InvalidRequest(f"A request is a mapping with keys among {', '.join(sorted(known))}.")
    asked = Application(**raw)
    workers = () if asked.workers is None else texts("workers", asked.workers)
    kind, count = _size(asked, workers)
    memory = _amount("min_gpu_memory", asked.min_gpu_memory)
    if memory and kind == "cpu":
        raise InvalidRequest("min_gpu_memory applies to n_gpus, not to n_workers.")
    return Request(
        id=id,
        kind=kind,
        count=count,
        user=_text("user", asked.user),
        name=None if asked.name is None else _text("name", asked.name),
        workers=workers,
        labels=frozenset(texts("worker_labels", asked.worker_labels)),
        min_gpu_memory=math.ceil(memory or 0),
        timeout=_amount("timeout", asked.timeout),
        wait_for_workers=_flag("wait_for_workers", asked.wait_for_workers, adaptive),
        inside=texts("inside", asked.inside),
    )


def texts(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or len(value) > MAX_COUNT:
        raise InvalidRequest(f"{name} must be a list of at most {MAX_COUNT} strings; got {value!r:.80}.")
    return tuple(dict.fromkeys(_text(f"Each of {name}", item) for item in value))


def _size(asked: Application, workers: tuple[str, ...]) -> tuple[Kind, int]:
    if asked.workers is not None and not workers:
        raise InvalidRequest("workers is empty. Name at least one, or leave it out.")
    if asked.n_gpus is not None and asked.n_workers is not None:
        raise InvalidRequest("Pass n_gpus for GPU workers or n_workers for CPU workers, not both.")
    if asked.n_gpus is not None:
        return "gpu", _count("n_gpus", asked.n_gpus)
    if asked.n_workers is not None:
        return "cpu", _count("n_workers", asked.n_workers)
    return ("any", len(workers)) if workers else ("default", 1)


def _count(name: str, value: object) -> int:
    if isinstance(value, list | tuple | range):
        raise InvalidRequest(f"{name}={value!r:.80}: ranges are not supported. Pass a whole number.")
    if isinstance(value, float) and 0 < value < 1:
        raise InvalidRequest(f"{name}={value}: fractions are not supported. Pass a whole number.")
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= MAX_COUNT:
        raise InvalidRequest(f"{name} must be a whole number from 1 to {MAX_COUNT}; got {value!r:.80}.")
    return value


def _amount(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**63:
        raise InvalidRequest(f"{name} must be a finite number, 0 or more; got {value!r:.80}.")
    return value


def _text(name: str, value: object) -> str:
    if not isinstance(value, str) or not 1 <= len(value) <= MAX_TEXT or not value.isprintable():
        raise InvalidRequest(f"{name} must be 1 to {MAX_TEXT} printable characters; got {value!r:.80}.")
    return value


def _flag(name: str, value: object, default: bool) -> bool:
    if value is None:
        return default
    if not isinstance(value, bool):
        raise InvalidRequest(f"{name} must be True, False or None; got {value!r:.80}.")
    return value
