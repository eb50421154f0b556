"""Adjustments to Dask's connections and connection pools."""

import socket
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Client, Scheduler
from distributed.comm import Comm
from distributed.core import ConnectionPool
from distributed.metrics import time

# How many of the places that `borrow_connection` has added to each pool are unused.
_spare_places: WeakKeyDictionary[ConnectionPool, int] = WeakKeyDictionary()


async def borrow_connection(pool: ConnectionPool, address: str) -> Comm:
    """Take a long-lived connection. The pool grows by one, so that its own slots stay free for short calls.

    If connections that wait for each other took them all, as the ranks of a large run could, none would end.
    """
    if _spare_places.get(pool):
        _spare_places[pool] -= 1
    else:
        pool.limit += 1
        pool.semaphore.release()
    try:
        return await pool.connect(address)
    except BaseException:
        _spare_places[pool] = _spare_places.get(pool, 0) + 1
        raise


def return_connection(pool: ConnectionPool, address: str, comm: Comm) -> None:
    """Give back a connection from `borrow_connection`."""
    _spare_places[pool] = _spare_places.get(pool, 0) + 1
    pool.reuse(address, comm)


def disable_tcp_user_timeout(comm: Comm) -> None:
    """Keep the connection to a peer that holds its GIL.

    Dask has Linux drop one that reads nothing for 30 s.
    """
    with suppress(AttributeError, OSError):  # It is not TCP, or not Linux.
        stream: Any = vars(comm).get("stream")
        stream.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)


def take_over_socket(comm: Comm) -> socket.socket:
    """Return the non-blocking socket of a TCP or TLS comm, which from now on serves only to close it.

    The comm must have sent all that was written to it, and the peer nothing that is still unread.
    """
    stream: Any = vars(comm)["stream"]
    stream.io_loop.remove_handler(stream.socket)  # Or it would read ahead.
    taken: socket.socket = stream.socket
    return taken


def send_on_stream(client: Client, msg: dict[str, Any]) -> None:
    """Send a message on the client's stream. Unlike a call, this needs no free connection from its pool."""
    if client.status == "running":
        client._send_to_scheduler(msg)


def warn_client(scheduler: Scheduler, client: str, text: str, topic: str = "warn") -> None:
    """Send a warning to one client's handler of a topic. `distributed.warn` would reach every client."""
    scheduler.client_send(client, {"op": "event", "topic": topic, "event": (time(), text)})
