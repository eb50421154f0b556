"""`status`, and the other questions and orders that the scheduler's plugin takes."""

import time
import warnings
from typing import Any

from distributed import Client

from gpuboost.cluster.awaiting import awaitable
from gpuboost.cluster.channel import ensure_plugin, wait_on
from gpuboost.cluster.request import login_name
from gpuboost.errors import ReservationError
from scheduler_plugins import protocol
from scheduler_plugins.protocol import Op


@awaitable
def status(client: Client) -> dict[str, Any]:
    """The cluster's `"gpus"`, `"running"` reservations, `"pending"` requests and `"usage"`, as plain data."""
    answer, problems = ask_scheduler(client, "status")
    for problem in problems:
        warnings.warn(problem, stacklevel=3)
    return answer


def ask_scheduler(client: Client, command: str, **fields: Any) -> tuple[dict[str, Any], list[str]]:
    """Returns the answer, and what is amiss on the scheduler."""
    ensure_plugin(client)
    handler = getattr(client.scheduler, protocol.OPERATE)
    try:
        reply = wait_on(
            client, handler(version=protocol.VERSION, user=login_name(), command=command, fields=fields)
        )
    except OSError as error:
        raise ReservationError("There is no answer: the connection to the scheduler closed.") from error
    if reply["op"] == Op.REFUSED:
        raise ReservationError(reply["reason"])
    return _with_lists(reply["answer"]), list(reply["problems"])


def clock_time(when: float) -> str:
    """An expected start or end, with its date only where the time of day could mislead."""
    form = "%H:%M:%S" if when < time.time() + 20 * 3600 else "%Y-%m-%d %H:%M"
    return time.strftime(form, time.localtime(when))


def _with_lists(value: Any) -> Any:
    """Dask's comms deliver lists as tuples."""
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return [_with_lists(item) for item in value] if isinstance(value, list | tuple) else value
