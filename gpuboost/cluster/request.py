"""From `reserve`'s keywords, as people write them, to a request."""

import getpass
from collections.abc import Callable, Iterable
from datetime import timedelta
from numbers import Integral, Real
from typing import Any

from dask.utils import parse_bytes, parse_timedelta

from gpuboost.errors import ReservationError
from scheduler_plugins.protocol import Message
from scheduler_plugins.validation import InvalidRequest, parse_request

_KEYWORDS = ("workers", "worker_labels", "min_gpu_memory", "user", "timeout", "wait_for_workers", "name")


def build_request(n_gpus: object, n_workers: object, keywords: dict[str, Any]) -> Message:
    """Checked here as the scheduler will check it, since a bad value may not even survive the journey."""
    if unknown := [name for name in keywords if name not in _KEYWORDS]:
        raise TypeError(f"Unexpected keyword {unknown[0]!r}. A reservation takes {', '.join(_KEYWORDS)}.")
    request = {
        **keywords,
        "n_gpus": _number(n_gpus),
        "n_workers": _number(n_workers),
        "workers": _names(keywords.get("workers")),
        "worker_labels": _names(keywords.get("worker_labels")) or (),
        "min_gpu_memory": _quantity("min_gpu_memory", keywords.get("min_gpu_memory"), parse_bytes),
        "timeout": _quantity("timeout", keywords.get("timeout"), parse_timedelta),
        "user": keywords.get("user") or _login_name(),
    }
    try:
        parse_request("", request)
    except InvalidRequest as error:
        raise ReservationError(str(error)) from None
    return request


def _number(value: object) -> object:
    """NumPy's scalars as Python's."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def _quantity(name: str, value: object, parse: Callable[[Any], float]) -> object:
    if not isinstance(value, str | timedelta):
        return _number(value)
    try:
        return parse(value)
    except (ValueError, KeyError, IndexError, AttributeError):
        raise ReservationError(f"Cannot read {name}={value!r}. Write it like '16GiB' or '90s'.") from None


def _names(value: object) -> object:
    if isinstance(value, str):
        return [value]
    if not isinstance(value, Iterable):
        return value
    return [str(name) if isinstance(name, int) else name for name in value]  # LocalCluster numbers workers.


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (OSError, KeyError):  # A container's user may have no name.
        return "unknown"
