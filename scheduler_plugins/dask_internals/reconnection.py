"""Making a client go on reconnecting to its scheduler after Dask would have given up."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from distributed import Client
from distributed.comm.addressing import parse_address
from distributed.comm.registry import get_backend

_RETRY_SECONDS = 0.25
# A host that is down may not even refuse a connection.
_PROBE_SECONDS = 5.0


def prolong_reconnection(client: Client, is_wanted: Callable[[Client], bool]) -> None:
    """Patch a client to outlast its timeout for reconnecting, for as long as that `is_wanted`."""
    vars(client)["_ensure_connected"] = partial(_reconnect, client, is_wanted)


def is_connected(client: Client) -> bool:
    """Whether the client's stream to the scheduler is open. Its `status` is slower to change."""
    stream = client.scheduler_comm
    return client.status == "running" and stream is not None and not stream.closed()


async def _reconnect(client: Client, is_wanted: Callable[[Client], bool], /, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            return await _connect(client, timeout)
        except OSError:
            if client.status != "connecting" or not (time.monotonic() < deadline or is_wanted(client)):
                raise
        await asyncio.sleep(_RETRY_SECONDS)


async def _connect(client: Client, timeout: float) -> None:
    try:
        await _probe(client)
        await type(client)._ensure_connected(client, timeout)
    except ValueError as error:
        # Tornado's error if a dying scheduler resets a connection before TLS begins. Dask would not retry.
        if "IOStream is not idle" in str(error):
            raise ConnectionResetError(str(error)) from error
        raise


async def _probe(client: Client) -> None:
    """Raise `OSError` unless the scheduler listens.

    Dask's own attempts back off by up to the whole timeout, in which others would take a job's workers.
    """
    if client.scheduler:
        scheme, location = parse_address(client.scheduler.address)
        async with asyncio.timeout(_PROBE_SECONDS):
            comm = await get_backend(scheme).get_connector().connect(location, **client.connection_args)
        comm.abort()
