"""Showing the scheduler that a client has not frozen, for as long as it holds or waits."""

import asyncio
from collections.abc import Callable
from weakref import WeakKeyDictionary

from distributed import Client

from scheduler_plugins import protocol
from scheduler_plugins.internals import send_on_stream

_reasons: WeakKeyDictionary[Client, list[Callable[[], bool]]] = WeakKeyDictionary()


def beat_while(client: Client, is_needed: Callable[[], bool]) -> None:
    """Call it on the client's event loop."""
    if client not in _reasons:
        asyncio.get_running_loop().call_later(protocol.BEAT_SECONDS, _beat, client)
    _reasons.setdefault(client, []).append(is_needed)


def _beat(client: Client) -> None:
    reasons = [is_needed for is_needed in _reasons.pop(client) if is_needed()]
    if reasons and client.status == "running":
        send_on_stream(client, {"op": protocol.BEAT})
        _reasons[client] = reasons
        asyncio.get_running_loop().call_later(protocol.BEAT_SECONDS, _beat, client)
