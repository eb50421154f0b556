"""Showing the scheduler that a client has not frozen, for as long as it holds or waits.

The beats also carry jobs' progress, which so costs no message of its own, however fast a job goes.
"""

import asyncio
from typing import Protocol
from weakref import WeakKeyDictionary

from distributed import Client

from scheduler_plugins import protocol
from scheduler_plugins.internals import send_on_stream
from scheduler_plugins.protocol import Message


class Beating(Protocol):
    @property
    def is_over(self) -> bool: ...

    def take_news(self) -> dict[str, Message | None]:
        """The progress that has changed since the last call, by reservation."""


_leases: WeakKeyDictionary[Client, list[Beating]] = WeakKeyDictionary()


def beat_for(client: Client, lease: Beating) -> None:
    """Until the lease is over. Call it on the client's event loop."""
    if client not in _leases:
        asyncio.get_running_loop().call_later(protocol.BEAT_SECONDS, _beat, client)
    _leases.setdefault(client, []).append(lease)


def _beat(client: Client) -> None:
    leases = [lease for lease in _leases.pop(client) if not lease.is_over]
    if leases and client.status == "running":
        _leases[client] = leases
        asyncio.get_running_loop().call_later(protocol.BEAT_SECONDS, _beat, client)
        progress: dict[str, Message | None] = {}
        try:
            for lease in leases:
                progress |= lease.take_news()
        finally:
            send_on_stream(client, {"op": protocol.BEAT, "progress": progress})
