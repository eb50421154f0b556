"""Collectives over host memory, carried by Dask's own comms."""

import asyncio
import pickle
import secrets
import threading
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from distributed.comm import connect, listen
from distributed.comm.core import Listener
from distributed.protocol import to_serialize
from distributed.protocol.pickle import dumps
from distributed.security import Security

from gpuboost.collective.transport import REDUCTIONS, SMALL_BYTES, Aborted, CallCounter
from gpuboost.errors import GPUBoostError
from scheduler_plugins.dask_internals import disable_tcp_user_timeout

T = TypeVar("T")

# Large arrays are reduced a chunk at a time, which bounds the buffers and keeps them in cache.
_CHUNK_BYTES = 4 * 1024 * 1024
# Above this a payload travels as a frame of its own, which is slower to set up but is not copied.
_INLINE_BYTES = 64 * 1024


class HostTransport:
    """A transport over a full mesh of connections between the ranks of one run.

    Call `listen`, swap addresses, `connect`, and finally `close`.

    Its event loop runs in the caller's thread, and only during a call. So a call costs no switch of threads,
    and does not queue behind the Dask worker's own traffic.
    """

    def __init__(self, rank: int, size: int, secret: str, security: Security | None = None) -> None:
        self.rank = rank
        self.size = size
        self.call_counter = CallCounter()
        self._secret = secret
        self._security = security or Security()
        self._loop = asyncio.new_event_loop()
        self._lock = threading.Lock()
        self._call: asyncio.Task[Any] | None = None
        self._listener: Listener | None = None
        self._peers: dict[int, Any] = {}
        self._unauthenticated: set[Any] = set()
        self._complete = asyncio.Event()
        self._abort_reason: str | None = None

    def listen(self, address: str) -> str:
        """Listen on `tcp://host` or `tls://host`, and return the address with its port."""
        return self._run(self._listen(address))

    def connect(self, addresses: Sequence[str]) -> None:
        """Connect to every rank's listener, given in rank order, and stop listening."""
        self._run(self._connect(addresses))

    def reduce_in_place(self, array: np.ndarray, op: str) -> None:
        call = f"allreduce({array.dtype}{list(array.shape)}, {op!r})"
        flat = array.reshape(-1)
        if array.nbytes * (self.size - 1) <= SMALL_BYTES:
            parts = self._collective(self._gather(call, flat.tobytes()))
            _reduce_in_rank_order([np.frombuffer(part, flat.dtype) for part in parts], op, out=flat)
        else:
            self._collective(self._reduce_large(call, flat, op))

    def reduce_scatter(self, parts: np.ndarray, total: np.ndarray) -> None:
        call = f"reduce_scatter({parts.dtype}{list(parts.shape)})"
        self._collective(self._scatter_sums(call, parts.reshape(self.size, -1), total.reshape(-1)))

    def allgather(self, item: T) -> list[T]:
        return [pickle.loads(part) for part in self._collective(self._gather("allgather", dumps(item)))]

    def broadcast(self, item: T, root: int) -> T:
        payload = dumps(item) if self.rank == root else b""
        parts = self._collective(self._gather(f"broadcast(root={root})", payload))
        return item if self.rank == root else pickle.loads(parts[root])

    def exchange(self, items: Sequence[T]) -> list[T]:
        return self._collective(self._exchange(items))

    def peer_returned(self, rank: int, calls: int) -> None:
        """Abort rather than wait for a rank that ended after `calls` collectives. Safe from any thread."""
        self.call_counter.peer_returned(rank, calls)
        self._abort_if_peer_exited()

    def abort(self, reason: str) -> None:
        self._abort_reason = self._abort_reason or reason
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(lambda: self._call and self._call.cancel())

    def close(self) -> None:
        self.abort("the run has ended")
        with self._lock:
            if not self._loop.is_closed():
                self._loop.run_until_complete(self._close())
                self._loop.close()

    def _abort_if_peer_exited(self) -> None:
        if (exited_peer := self.call_counter.exited_peer) is not None:
            self.abort(f"rank {exited_peer} returned while rank {self.rank} waited in a collective")

    def _collective(self, coroutine: Coroutine[Any, Any, T]) -> T:
        self.call_counter.calls += 1
        self._abort_if_peer_exited()
        return self._run(coroutine)

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if self._abort_reason is None:
                self._call = self._loop.create_task(coroutine)
                try:
                    return self._loop.run_until_complete(self._call)
                except asyncio.CancelledError:
                    pass
                except OSError as error:
                    self.abort(f"rank {self.rank} lost its connection to a peer ({error})")
                finally:
                    self._call = None
        coroutine.close()
        raise Aborted(self._abort_reason)

    async def _listen(self, address: str) -> str:
        arguments = self._security.get_listen_args("worker")
        self._listener = await listen(f"{address}:0", self._admit, deserialize=False, **arguments)
        return self._listener.contact_address

    async def _admit(self, comm: Any) -> None:
        self._unauthenticated.add(comm)
        with suppress(OSError, TypeError, ValueError):
            secret, rank = await comm.read()
            expected = rank in range(self.rank + 1, self.size) and rank not in self._peers
            if secrets.compare_digest(secret, self._secret) and expected:
                self._unauthenticated.remove(comm)
                self._add_peer(rank, comm)
                return
        comm.abort()

    async def _connect(self, addresses: Sequence[str]) -> None:
        await asyncio.gather(*(self._dial(rank, addresses[rank]) for rank in range(self.rank)))
        await self._complete.wait()
        self._stop_listening()

    async def _dial(self, rank: int, address: str) -> None:
        comm = await connect(address, **self._security.get_connection_args("worker"))
        self._add_peer(rank, comm)
        await comm.write((self._secret, self.rank))
        await _flush(comm)

    def _add_peer(self, rank: int, comm: Any) -> None:
        comm.deserialize, comm.allow_offload = True, False
        disable_tcp_user_timeout(comm)  # A rank reads only while it is in a collective.
        self._peers[rank] = comm
        if len(self._peers) == self.size - 1:
            self._complete.set()

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.stop()
            self._listener = None
        while self._unauthenticated:
            self._unauthenticated.pop().abort()

    async def _close(self) -> None:
        self._stop_listening()
        for comm in self._peers.values():
            comm.abort()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _send_receive(self, distance: int, outgoing: Any) -> Any:
        """Send to the rank `distance` before this one, and receive from the one as far after it."""
        receiver = self._peers[(self.rank - distance) % self.size]
        await receiver.write(outgoing, on_error="raise")
        incoming = await self._peers[(self.rank + distance) % self.size].read()
        await _flush(receiver)
        return incoming

    async def _gather(self, call: str, payload: bytes) -> list[bytes]:
        """Bruck's all-gather, in log2(size) rounds.

        Every collective begins with it, so ranks that disagree about the call still meet and find out.
        """
        entries = [(call, payload)]
        while (known := len(entries)) < self.size:
            batch = entries[: self.size - known]
            entries += await self._send_receive(known, [(name, _framed(data)) for name, data in batch])
        entries = entries[-self.rank :] + entries[: -self.rank]
        for rank, (name, _) in enumerate(entries):
            if name != entries[0][0]:
                raise GPUBoostError(
                    f"Rank 0 called {entries[0][0]} while rank {rank} called {name}. "
                    "Every rank must make the same collective calls in the same order."
                )
        return [data for _, data in entries]

    async def _exchange(self, items: Sequence[T]) -> list[T]:
        await self._gather("exchange", b"")
        received = list(items)
        for distance in range(1, self.size):
            incoming = await self._send_receive(distance, _framed(dumps(items[self.rank - distance])))
            received[(self.rank + distance) % self.size] = pickle.loads(incoming)
        return received

    async def _reduce_large(self, call: str, flat: np.ndarray, op: str) -> None:
        await self._gather(call, b"")
        step = self.size * _CHUNK_BYTES // flat.itemsize
        for start in range(0, flat.size, step):
            await self._reduce_slices(np.array_split(flat[start : start + step], self.size), op)

    async def _scatter_sums(self, call: str, parts: np.ndarray, total: np.ndarray) -> None:
        await self._gather(call, b"")
        step = _CHUNK_BYTES // total.itemsize
        for start in range(0, total.size, step):
            by_rank = await self._swap_slices(list(parts[:, start : start + step]))
            _reduce_in_rank_order(by_rank, "sum", out=total[start : start + step])

    async def _swap_slices(self, slices: list[np.ndarray]) -> list[np.ndarray]:
        """Send each rank its slice, and return every rank's slice for this one."""
        received = list(slices)
        for distance in range(1, self.size):
            incoming = await self._send_receive(distance, _raw(slices[self.rank - distance]))
            received[(self.rank + distance) % self.size] = np.frombuffer(incoming, slices[0].dtype)
        return received

    async def _reduce_slices(self, slices: list[np.ndarray], op: str) -> None:
        """Reduce-scatter, then all-gather: each rank reduces one slice and hands the result round."""
        mine, parts = slices[self.rank], await self._swap_slices(slices)
        if self.rank > 1:  # It would be overwritten before its turn.
            parts[self.rank] = mine.copy()
        _reduce_in_rank_order(parts, op, out=mine)
        for distance in range(1, self.size):
            incoming = await self._send_receive(distance, _raw(mine))
            slices[(self.rank + distance) % self.size][:] = np.frombuffer(incoming, mine.dtype)


def _reduce_in_rank_order(parts: Sequence[np.ndarray], op: str, out: np.ndarray) -> None:
    """Reduce in rank order, so that even floats come out the same on every rank and by either route."""
    REDUCTIONS[op](parts[0], parts[1], out=out)
    for part in parts[2:]:
        REDUCTIONS[op](out, part, out=out)


def _raw(array: np.ndarray) -> Any:
    return _framed(array.view(np.uint8).data)


def _framed(data: bytes | memoryview) -> Any:
    return to_serialize(data) if len(data) > _INLINE_BYTES else data


async def _flush(comm: Any) -> None:
    # A comm's `write` only queues, and this loop stops when the call returns.
    if comm.stream is not None and comm.stream.writing():
        await comm.stream.write(b"")
