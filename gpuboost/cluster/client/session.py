"""A client's session: the one connection that carries all its reservation requests, and its heartbeat.

Heartbeats show the scheduler that the client has not frozen, and the answers show the client the same of the
scheduler. They also carry jobs' progress, which therefore costs no message of its own, however fast a job
goes. Everything here runs on the client's event loop.
"""

import asyncio
import logging
import time
from typing import Protocol
from weakref import WeakKeyDictionary

from distributed import Client
from distributed.comm import Comm, CommClosedError

from gpuboost.cluster.client import connection
from gpuboost.cluster.client.connection import has_closed, reconnected, register_plugin, while_connected
from gpuboost.cluster.client.queue_status import LOST_SCHEDULER, SILENT_SCHEDULER
from gpuboost.errors import ReservationError
from scheduler_plugins import protocol
from scheduler_plugins.background import spawn
from scheduler_plugins.dask_internals import borrow_connection, return_connection, send_on_stream
from scheduler_plugins.multiplexing import Multiplexer
from scheduler_plugins.protocol import Message, Op

logger = logging.getLogger("gpuboost")

# Counted in heartbeats, not seconds, so that a client which was itself held up does not blame the scheduler.
_MAX_UNANSWERED_HEARTBEATS = 20


class HeartbeatSource(Protocol):
    """What a session needs of a lease."""

    @property
    def is_over(self) -> bool: ...

    def on_connected(self, multiplexer: Multiplexer) -> None:
        """Send what must be first on a new connection."""

    def on_heartbeat(self) -> dict[str, Message | None]:
        """Return the progress that has changed since the last heartbeat, by reservation id."""


class ClientSession:
    """One client's multiplexed connection to the scheduler plugin, and the leases that use it."""

    def __init__(self) -> None:
        self._unanswered_heartbeats = 0
        self._leases: dict[HeartbeatSource, None] = {}
        self._multiplexer: Multiplexer | None = None
        self._client_stream: object = None  # Dask's own connection, when the multiplexer was opened.
        self._connecting = asyncio.Lock()
        self._lost_at: float | None = None  # Set while leases wait for the scheduler to come back.

    @property
    def outage(self) -> str | None:
        """Why the scheduler does not answer, if it does not."""
        if self._lost_at is not None:
            return LOST_SCHEDULER
        return SILENT_SCHEDULER if self._unanswered_heartbeats > _MAX_UNANSWERED_HEARTBEATS else None

    async def join(self, client: Client, lease: HeartbeatSource, *, reconnects: bool) -> Multiplexer:
        """Return the open connection, and send heartbeats until the lease is over.

        If the scheduler is out of reach, a lease that `reconnects` waits for it.
        """
        if not self._leases:
            asyncio.get_running_loop().call_later(protocol.BEAT_SECONDS, self._heartbeat, client)
        self._leases[lease] = None
        async with self._connecting:  # Only one lease polls, and all go on in the order that they came.
            while self._multiplexer is None or self._multiplexer.is_over:
                try:
                    self._multiplexer = await while_connected(client, self._connect(client))
                    self._client_stream, self._lost_at = client.scheduler_comm, None
                    for each in self._leases:
                        each.on_connected(self._multiplexer)
                except OSError:
                    if not reconnects or has_closed(client):
                        raise
                    await self._wait_for_scheduler(client)
        return self._multiplexer

    async def _wait_for_scheduler(self, client: Client) -> None:
        if self._lost_at is None:
            self._lost_at = time.monotonic()
            minutes = connection.RECONNECT_SECONDS / 60
            logger.warning("The scheduler is out of reach. Waiting up to %g minutes for it.", minutes)
        await reconnected(client, self._lost_at)

    async def _connect(self, client: Client) -> Multiplexer:
        await register_plugin(client)
        if client.status != "running":
            raise CommClosedError("the client is closed")
        client.subscribe_topic(protocol.WARNINGS, _log_warning)
        address = client.scheduler.address
        comm = await borrow_connection(client.rpc, address)
        try:
            opening = {"version": protocol.VERSION, "client": client.id}
            await comm.write({"op": protocol.RESERVE, "reply": False, **opening})
            if (answer := await comm.read())["op"] != Op.OPENED:
                raise ReservationError(answer["reason"])
        except BaseException:
            comm.abort()
            return_connection(client.rpc, address, comm)
            raise
        multiplexer = Multiplexer(comm)
        multiplexer.on_received = self._reset_unanswered
        self._reset_unanswered()
        spawn(_serve(multiplexer, client, address, comm))
        return multiplexer

    def _reset_unanswered(self) -> None:
        self._unanswered_heartbeats = 0

    def _heartbeat(self, client: Client) -> None:
        self._leases = {lease: None for lease in self._leases if not (lease.is_over or has_closed(client))}
        if not self._leases:
            self._unanswered_heartbeats, self._lost_at = 0, None
            return
        asyncio.get_running_loop().call_later(protocol.BEAT_SECONDS, self._heartbeat, client)
        self._unanswered_heartbeats += 1
        progress: dict[str, Message | None] = {}
        try:
            for lease in self._leases:
                progress |= lease.on_heartbeat()
        finally:
            self._send_heartbeat(client, progress)

    def _send_heartbeat(self, client: Client, progress: dict[str, Message | None]) -> None:
        if self._multiplexer is None or self._multiplexer.is_over:
            return  # Without the plugin, a heartbeat would break the client's stream.
        if client.scheduler_comm is self._client_stream:
            send_on_stream(client, {"op": protocol.BEAT, "progress": progress})
        else:  # A host that loses power closes no connection, and an idle one is slow to notice.
            self._multiplexer.abort()


_sessions: WeakKeyDictionary[Client, ClientSession] = WeakKeyDictionary()


def session_of(client: Client) -> ClientSession:
    """Return the client's session, which is created on first use."""
    return _sessions.setdefault(client, ClientSession())


def _log_warning(event: tuple[float, str]) -> None:
    # Not `warnings.warn`: many notebooks begin by ignoring all of those.
    logger.warning("%s", event[1])


async def _serve(multiplexer: Multiplexer, client: Client, address: str, comm: Comm) -> None:
    await multiplexer.serve()
    if not has_closed(client):
        return_connection(client.rpc, address, comm)
