"""The RESERVE stream by which a submitted function's process uses its job's reservation."""

import asyncio
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from scheduler_plugins.controller import Controller
from scheduler_plugins.multiplexing import MultiplexedStream
from scheduler_plugins.protocol import Op, message
from scheduler_plugins.reservations.lease import LeaseState
from scheduler_plugins.validation import InvalidRequest


async def serve_adoption(stream: MultiplexedStream, controller: Controller, client: str, token: str) -> None:
    """Give the client the job's reservation, and tell it what becomes of that.

    The client cannot end it: the job holds its workers until its process has exited.
    """
    lease = controller.job_leases.get(token)
    if lease is None or lease.ended.done():
        raise InvalidRequest(
            f"The job's reservation has ended: {lease.ended.result() if lease else 'it is over'}."
        )
    lease.owner = replace(lease.owner, client=client)
    controller.isolation.tenants[lease.id].client = client
    controller.unreserved.set_user(client, lease.request.user)
    stream.send(lease.resizer.announce())
    lease.on_stall = lambda stall: stream.send(message(Op.STALLED, stall=stall and asdict(stall)))
    lease.preemption_notice.add_done_callback(lambda _: stream.send(message(Op.NOTICE)))
    release = asyncio.create_task(_until_released(stream, lease))
    outcomes: list[asyncio.Future[Any]] = [lease.ended, release]
    await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
    release.cancel()
    if lease.ended.done():
        stream.send(message(Op.LOST, reason=lease.ended.result(), interruption=None, planned=False))
    else:
        stream.send(message(Op.RELEASED))


async def _until_released(stream: MultiplexedStream, lease: LeaseState) -> None:
    with suppress(OSError):
        await lease.resizer.serve(stream)
