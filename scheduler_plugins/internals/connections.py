"""Reaching beneath Dask's connections."""

import socket
from contextlib import suppress
from typing import Any

from distributed import Client
from distributed.comm import Comm


def outwait_slow_reader(comm: Comm) -> None:
    """Dask has Linux drop a peer that reads nothing for 30 s, as one that holds its GIL does."""
    with suppress(AttributeError, OSError):  # It is not TCP, or not Linux.
        stream: Any = vars(comm).get("stream")
        stream.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)


def send_on_stream(client: Client, note: dict[str, Any]) -> None:
    """Unlike a call, this needs no connection from the client's pool, which may all be taken."""
    if client.status == "running":
        client._send_to_scheduler(note)
