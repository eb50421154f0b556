"""Talking to the scheduler plugin from the caller's thread."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from distributed import Client
from distributed.comm import Comm, CommClosedError

from gpuboost.cluster.awaiting import wait_interruptibly
from gpuboost.errors import ReservationError
from scheduler_plugins.plugin import ReservationPlugin
from scheduler_plugins.protocol import Message

T = TypeVar("T")

# The stream over which each client registered the plugin. It is new once the scheduler has restarted.
_registered: WeakKeyDictionary[Client, object] = WeakKeyDictionary()


def ensure_plugin(client: Client) -> None:
    if not isinstance(client, Client):
        raise TypeError(f"Expected a distributed.Client; got {type(client).__name__}.")
    if client.status != "running":
        raise ReservationError(f"The client is {client.status}. Connect a new one.")
    if _registered.get(client) is client.scheduler_comm:
        return
    try:
        client.register_plugin(ReservationPlugin())
    except Exception as error:
        raise ReservationError(
            f"Could not start gpuboost's plugin on the scheduler, which needs dask-gpuboost too: {error}"
        ) from error
    _registered[client] = client.scheduler_comm


def wait_on(client: Client, steps: Coroutine[Any, Any, T]) -> T:
    """Run on the client's event loop. Unlike `client.sync`, this ends if the client closes meanwhile."""
    if client.status == "closed":
        steps.close()
        raise CommClosedError("the client is closed")
    future = asyncio.run_coroutine_threadsafe(steps, _loop_of(client))
    try:
        while not wait_interruptibly(future, seconds=1) and client.status != "closed":
            pass
        if not future.done() or future.cancelled():
            raise CommClosedError("the client is closed")
        return future.result()
    finally:
        future.cancel()


class Channel:
    """One conversation. Hanging up tells the scheduler to undo whatever the conversation began."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._address = client.scheduler.address if client.scheduler else ""
        self._comm: Comm | None = None
        self.is_over = False

    async def open(self, handler: str, **fields: Any) -> None:
        self._comm = await self.client.rpc.connect(self._address)
        if self.is_over:
            self._give_back(clean=True)
        await self.write({"op": handler, "reply": False, **fields})

    async def write(self, note: Message) -> None:
        await self._connected().write(note, on_error="raise")

    async def read(self) -> Message:
        return await self._connected().read()

    def close(self, *, clean: bool = False) -> None:
        """Hang up; or, if neither side has more to say, keep the connection for the next conversation."""
        with suppress(RuntimeError):  # The loop has closed, and the connection with it.
            _loop_of(self.client).call_soon_threadsafe(lambda: self._give_back(clean))

    def hang_up(self) -> None:
        """`close`, for the client's event loop."""
        self._give_back(clean=False)

    def _give_back(self, clean: bool) -> None:
        comm, self._comm, self.is_over = self._comm, None, True
        if comm is not None:
            if not clean:
                comm.abort()
            if self.client.status == "running":
                self.client.rpc.reuse(self._address, comm)

    def _connected(self) -> Comm:
        if self._comm is None:
            raise CommClosedError("the conversation is over")
        return self._comm


def _loop_of(client: Client) -> asyncio.AbstractEventLoop:
    loop: Any = client.loop
    if loop is None:
        raise RuntimeError("The client has no event loop.")
    return loop.asyncio_loop
