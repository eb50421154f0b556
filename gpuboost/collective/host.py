"""Collectives over host memory, on connections that Dask's own comms have opened."""

import asyncio
import pickle
import secrets
import threading
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
from distributed.comm import connect, listen
from distributed.comm.core import Listener
from distributed.protocol.pickle import dumps
from distributed.security import Security

from gpuboost.collective.mesh import Bytes, Mesh, bytes_of
from gpuboost.collective.transport import REDUCTIONS, SMALL_BYTES, Aborted, CallCounter
from gpuboost.errors import GPUBoostError
from scheduler_plugins.dask_internals import disable_tcp_user_timeout, take_over_socket

T = TypeVar("T")

# Large arrays are reduced a chunk at a time, which bounds the buffers and keeps them in cache.
_CHUNK_BYTES = 1024 * 1024


class _CallsDiffer(Exception):
    """All ranks find this at the same point, so that their connections stay in step."""


class HostTransport:
    """A transport over a full mesh of connections between the ranks of one run.

    Call `listen`, swap addresses, `connect`, and finally `close`.

    It works in the caller's thread, and only during a call. So a call costs no switch of threads, and does
    not queue behind the Dask worker's own traffic. Its event loop serves only to connect.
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
        self._mesh = Mesh()
        self._scratch = np.empty(0, np.uint8)  # For the other ranks' slices of a chunk.
        self._ungreeted: set[Any] = set()
        self._complete = asyncio.Event()
        self._abort_reason: str | None = None

    def listen(self, address: str) -> str:
        """Listen on `tcp://host` or `tls://host`, and return the address with its port."""
        return self._run(self._listen(address))

    def connect(self, addresses: Sequence[str]) -> None:
        """Connect to every rank's listener, given in rank order, and stop listening."""
        self._run(self._connect(addresses))
        # Until a listener has admitted a rank, Dask would swallow whatever follows that rank's greeting.
        with self._using_mesh():
            self._mesh.transfer(
                {rank: [b"!"] for rank in range(self.rank + 1, self.size)},
                {rank: [memoryview(bytearray(1))] for rank in range(self.rank)},
            )

    def reduce_in_place(self, array: np.ndarray, op: str) -> None:
        call = f"allreduce({array.dtype}{list(array.shape)}, {op!r})"
        flat = array.reshape(-1)
        with self._collective():
            if array.nbytes * (self.size - 1) <= SMALL_BYTES:
                parts = self._gather(call, flat.tobytes())
                _reduce_in_rank_order([np.frombuffer(part, flat.dtype) for part in parts], op, out=flat)
                return
            self._gather(call, b"")
            step = self.size * _CHUNK_BYTES // flat.itemsize
            for start in range(0, flat.size, step):
                self._reduce_slices(np.array_split(flat[start : start + step], self.size), op)

    def reduce_scatter(self, parts: np.ndarray, total: np.ndarray) -> None:
        with self._collective():
            self._gather(f"reduce_scatter({parts.dtype}{list(parts.shape)})", b"")
            parts, total = parts.reshape(self.size, -1), total.reshape(-1)
            step = _CHUNK_BYTES // total.itemsize
            for start in range(0, total.size, step):
                by_rank = self._swap_slices(list(parts[:, start : start + step]))
                _reduce_in_rank_order(by_rank, "sum", out=total[start : start + step])

    def allgather(self, item: T) -> list[T]:
        payload = dumps(item)
        with self._collective():
            parts = self._gather("allgather", payload)
        return [pickle.loads(part) for part in parts]

    def broadcast(self, item: T, root: int) -> T:
        payload = dumps(item) if self.rank == root else b""
        with self._collective():
            parts = self._gather(f"broadcast(root={root})", payload)
        return item if self.rank == root else pickle.loads(parts[root])

    def exchange(self, items: Sequence[T]) -> list[T]:
        received = list(items)
        with self._collective():
            self._gather("exchange", b"")
            for distance in range(1, self.size):
                (incoming,) = self._send_receive(distance, [dumps(items[self.rank - distance])])
                received[(self.rank + distance) % self.size] = pickle.loads(incoming)
        return received

    def peer_returned(self, rank: int, calls: int) -> None:
        """Abort rather than wait for a rank that ended after `calls` collectives. Safe from any thread."""
        self.call_counter.peer_returned(rank, calls)
        self._abort_if_peer_exited()

    def abort(self, reason: str) -> None:
        self._abort_reason = self._abort_reason or reason
        self._mesh.interrupt()
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(lambda: self._call and self._call.cancel())

    def close(self) -> None:
        self.abort("the run has ended")
        with self._lock:
            if not self._loop.is_closed():
                self._loop.run_until_complete(self._close())
                self._loop.close()
                self._mesh.close()

    def _abort_if_peer_exited(self) -> None:
        if (exited_peer := self.call_counter.exited_peer) is not None:
            self.abort(f"rank {exited_peer} returned while rank {self.rank} waited in a collective")

    def _collective(self) -> AbstractContextManager[None]:
        self.call_counter.calls += 1
        self._abort_if_peer_exited()
        return self._using_mesh()

    @contextmanager
    def _using_mesh(self) -> Iterator[None]:
        with self._lock:
            if self._abort_reason is None:
                try:
                    yield
                    return
                except OSError as error:  # An interruption comes here too, and keeps its own reason.
                    self._abort_for_loss(error)
                except _CallsDiffer as error:
                    raise GPUBoostError(str(error)) from None
                except BaseException as error:
                    # The next call would take what is left of this one for its own data.
                    self.abort(f"rank {self.rank} left a collective unfinished ({error!r})")
                    self.call_counter.calls -= 1  # If the rank returns now, its peers must not wait for it.
                    raise
        raise Aborted(self._abort_reason)

    def _abort_for_loss(self, error: OSError) -> None:
        self.abort(f"rank {self.rank} lost its connection to a peer ({error})")

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if self._abort_reason is None:
                self._call = self._loop.create_task(coroutine)
                try:
                    return self._loop.run_until_complete(self._call)
                except asyncio.CancelledError:
                    pass
                except OSError as error:
                    self._abort_for_loss(error)
                finally:
                    self._call = None
        coroutine.close()
        raise Aborted(self._abort_reason)

    async def _listen(self, address: str) -> str:
        arguments = self._security.get_listen_args("worker")
        self._listener = await listen(f"{address}:0", self._admit, deserialize=False, **arguments)
        return self._listener.contact_address

    async def _admit(self, comm: Any) -> None:
        self._ungreeted.add(comm)
        with suppress(OSError, TypeError, ValueError):
            secret, rank = await comm.read()
            expected = rank in range(self.rank + 1, self.size) and rank not in self._peers
            if secrets.compare_digest(secret, self._secret) and expected:
                self._add_peer(rank, comm)
                return
        comm.abort()

    async def _connect(self, addresses: Sequence[str]) -> None:
        await asyncio.gather(*(self._dial(rank, addresses[rank]) for rank in range(self.rank)))
        await self._complete.wait()
        self._stop_listening()

    async def _dial(self, rank: int, address: str) -> None:
        comm = await connect(address, **self._security.get_connection_args("worker"))
        self._ungreeted.add(comm)
        await comm.write((self._secret, self.rank))
        await comm.stream.write(b"")  # A comm's `write` only queues.
        self._add_peer(rank, comm)

    def _add_peer(self, rank: int, comm: Any) -> None:
        self._ungreeted.remove(comm)
        disable_tcp_user_timeout(comm)  # A rank reads only while it is in a collective.
        self._peers[rank], self._mesh.sockets[rank] = comm, take_over_socket(comm)
        if len(self._peers) == self.size - 1:
            self._complete.set()

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.stop()
            self._listener = None
        while self._ungreeted:
            self._ungreeted.pop().abort()

    async def _close(self) -> None:
        self._stop_listening()
        for comm in self._peers.values():
            comm.abort()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _send_receive(self, distance: int, parts: Sequence[Bytes]) -> list[memoryview]:
        """Send to the rank `distance` before this one, and receive from the one as far after it."""
        receiver, sender = (self.rank - distance) % self.size, (self.rank + distance) % self.size
        return self._mesh.send_receive(receiver, parts, sender)

    def _gather(self, call: str, payload: bytes) -> list[Bytes]:
        """Bruck's all-gather, in log2(size) rounds.

        Every collective begins with it, so ranks that disagree about the call still meet and find out.
        """
        calls: list[Bytes] = [call.encode()]
        payloads: list[Bytes] = [payload]
        while (known := len(calls)) < self.size:
            count = min(known, self.size - known)
            # The payloads go first, which leaves arrays aligned.
            received = self._send_receive(known, [*payloads[:count], *calls[:count]])
            payloads += received[:count]
            calls += received[count:]
        names = [str(calls[rank - self.rank], "utf-8") for rank in range(self.size)]
        for rank, name in enumerate(names):
            if name != names[0]:
                raise _CallsDiffer(
                    f"Rank 0 called {names[0]} while rank {rank} called {name}. "
                    "Every rank must make the same collective calls in the same order."
                )
        return [payloads[rank - self.rank] for rank in range(self.size)]

    def _swap_slices(self, slices: list[np.ndarray]) -> list[np.ndarray]:
        """Send each rank its slice, and return every rank's slice for this one, valid until the next call."""
        mine = slices[self.rank]
        received = list(self._scratch_for(mine))
        received[self.rank] = mine
        self._swap(slices, received)
        return received

    def _scratch_for(self, one: np.ndarray) -> np.ndarray:
        """Return room for a slice like this from each rank, as `[ranks, length]`."""
        if len(self._scratch) < (size := self.size * one.nbytes):
            self._scratch = np.empty(size, np.uint8)
        return self._scratch[:size].view(one.dtype).reshape(self.size, len(one))

    def _swap(self, outgoing: Sequence[np.ndarray], incoming: Sequence[np.ndarray]) -> None:
        """Send `outgoing[rank]` to each other rank, and fill `incoming[rank]` from it."""
        # Each rank begins with another peer, so that not all send to the same one at once.
        peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        self._mesh.transfer(
            {rank: [bytes_of(outgoing[rank])] for rank in reversed(peers)},
            {rank: [bytes_of(incoming[rank])] for rank in peers},
        )

    def _reduce_slices(self, slices: list[np.ndarray], op: str) -> None:
        """Reduce-scatter, then all-gather: each rank reduces one slice and hands the result round."""
        mine, parts = slices[self.rank], self._swap_slices(slices)
        if self.rank > 1:  # It would be overwritten before its turn.
            parts[self.rank] = self._scratch_for(mine)[self.rank]
            parts[self.rank][:] = mine
        _reduce_in_rank_order(parts, op, out=mine)
        self._swap([mine] * self.size, slices)


def _reduce_in_rank_order(parts: Sequence[np.ndarray], op: str, out: np.ndarray) -> None:
    """Reduce in rank order, so that even floats come out the same on every rank and by either route."""
    REDUCTIONS[op](parts[0], parts[1], out=out)
    for part in parts[2:]:
        REDUCTIONS[op](out, part, out=out)
