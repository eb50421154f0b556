"""Collectives over GPU arrays, through nccl4py.

nccl4py is NVIDIA's own binding, and its non-blocking start can be aborted. pynccl was last released in 2020,
does not find the NCCL wheel, and fails in its all-reduce with current numba.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from gpuboost.collective.transport import Aborted, CallCounter, Transport
from gpuboost.errors import GPUBoostError
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda.compiler import INSTALL_CUDA

_SUCCESS, _IN_PROGRESS = 0, 7  # ncclResult_t
_POLL_SECONDS = 1e-4
# A start that a firewall or a wrong interface blocks would otherwise wait for ever.
_CONNECT_SECONDS = 300
# The types that NCCL can reduce. It moves all others as bytes.
_REDUCIBLE = frozenset(
    ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "bfloat16", "float32", "float64"]
)


def can_reduce(array: Array) -> bool:
    """Whether NCCL can reduce arrays of this dtype."""
    return array.dtype.name in _REDUCIBLE


class NcclCommunicator:
    """One rank's NCCL communicator, started at its first use.

    It is non-blocking, since only then can a start whose peer never comes be aborted.
    """

    def __init__(self) -> None:
        self._comm: Any = None
        self._device_id = 0
        self._abort_reason: str | None = None
        # Held for every NCCL call, so that `abort` never frees the communicator under one.
        self._lock = threading.Lock()

    def reduce_in_place(self, array: Array, op: str, transport: Transport) -> None:
        reduction = getattr(_import_nccl(), op.upper())
        self._enqueue(lambda stream: self._comm.allreduce(array, array, reduction, stream=stream), transport)

    def reduce_scatter(self, parts: Array, total: Array, transport: Transport) -> None:
        reduction = _import_nccl().SUM
        self._enqueue(
            lambda stream: self._comm.reduce_scatter(parts, total, reduction, stream=stream), transport
        )

    def gather_in_place(self, parts: Array, transport: Transport) -> None:
        own = parts[transport.rank]
        self._enqueue(lambda stream: self._comm.allgather(own, parts, stream=stream), transport)

    def broadcast(self, array: Array, root: int, transport: Transport) -> None:
        raw = array.reshape(-1).view("uint8")
        self._enqueue(lambda stream: self._comm.broadcast(raw, raw, root, stream=stream), transport)

    def wait_for(self, stream: Any) -> None:
        """Wait for a CUDA stream, and raise `Aborted` if NCCL fails meanwhile."""
        # A broken link shows only in NCCL's status: its kernel spins on.
        while self._comm is not None and not stream.done:
            self._status()
            time.sleep(_POLL_SECONDS)
        stream.synchronize()

    def abort(self, reason: str) -> None:
        """End all operations and free the communicator. Safe from any thread; never blocks."""
        self._abort_reason = self._abort_reason or reason
        if self._comm is not None:
            # NCCL's abort returns only once every graph that captured the communicator is freed.
            threading.Thread(target=self.close, name="gpuboost-nccl-abort", daemon=True).start()

    def close(self) -> None:
        """Free the communicator, and wait for that."""
        import cupy

        with self._lock:
            comm, self._comm = self._comm, None
        if comm is not None:
            cupy.cuda.Device(self._device_id).use()
            comm.abort()

    def _enqueue(self, operation: Callable[[int], None], transport: Transport) -> None:
        import cupy

        # The ranks have just met in `_start`, so the first operation can be slow only for a bad link. Later
        # ones may connect too, to use another algorithm, and then wait for however late a peer is.
        is_first = self._comm is None
        if is_first:
            self._start(transport)
        with self._lock:
            self._raise_if_aborted()
            try:
                operation(cupy.cuda.get_current_stream().ptr)
            except _nccl_error() as error:
                self._fail(str(error))
        self._settle(_CONNECT_SECONDS if is_first else math.inf)

    def _start(self, transport: Transport) -> None:
        import cupy

        self._raise_if_aborted()
        nccl = _import_nccl()
        self._device_id = cupy.cuda.Device().id
        cupy.cuda.Device().use()
        unique_id = transport.broadcast(bytes(nccl.get_unique_id()) if transport.rank == 0 else b"", 0)
        with self._lock:
            self._comm = nccl.Communicator.init(
                nranks=transport.size,
                rank=transport.rank,
                unique_id=nccl.UniqueId.from_bytes(unique_id),
                config=nccl.NCCLConfig(blocking=False),
            )
        if self._abort_reason is not None:  # It came too early to find the communicator.
            self.abort(self._abort_reason)
        self._settle(_CONNECT_SECONDS)

    def _settle(self, seconds: float) -> None:
        """Wait until the last non-blocking call has taken effect."""
        deadline = time.monotonic() + seconds
        while self._status() == _IN_PROGRESS:
            if time.monotonic() > deadline:
                self._fail(f"its peers did not answer within {seconds:g} s")
            time.sleep(_POLL_SECONDS)

    def _status(self) -> int:
        with self._lock:
            self._raise_if_aborted()
            status = int(self._comm.get_async_error())
            if status in (_SUCCESS, _IN_PROGRESS):
                return status
            cause = self._comm.get_last_error()
        return self._fail(cause or f"status {status}")

    def _fail(self, cause: str) -> int:
        message = f"NCCL failed: {cause}. Start the workers with NCCL_DEBUG=WARN for details."
        self.abort(message)
        raise Aborted(message)  # Most often a peer has died, which is the cause to report and recover from.

    def _raise_if_aborted(self) -> None:
        if self._abort_reason is not None:
            raise Aborted(self._abort_reason)


def _nccl_error() -> type[Exception]:
    from nccl.bindings.nccl import NCCLError

    return NCCLError


def _import_nccl() -> Any:
    try:
        import nccl.core
    except ImportError as error:
        raise GPUBoostError(f"Joining several GPUs needs nccl4py on the workers: {INSTALL_CUDA}.") from error
    return nccl.core


class CountingNcclCommunicator(NcclCommunicator):
    """An NCCL communicator that aborts rather than wait for a rank that has returned.

    It counts its calls, since NCCL cannot tell a peer that is late from one that will never come.
    """

    def __init__(self) -> None:
        super().__init__()
        self.call_counter = CallCounter()

    def begin_run(self) -> None:
        """Reset the counts for the reservation's next run."""
        self.call_counter = CallCounter()

    def peer_returned(self, rank: int, calls: int) -> str | None:
        """Record that a peer returned. Return the reason to abort, if this rank already waits for it."""
        self.call_counter.peer_returned(rank, calls)
        return self._abort_reason_for_exited_peer()

    def reduce_in_place(self, array: Array, op: str, transport: Transport) -> None:
        self._count()
        super().reduce_in_place(array, op, transport)

    def broadcast(self, array: Array, root: int, transport: Transport) -> None:
        self._count()
        super().broadcast(array, root, transport)

    def _count(self) -> None:
        self.call_counter.calls += 1
        if reason := self._abort_reason_for_exited_peer():
            self.abort(reason)

    def _abort_reason_for_exited_peer(self) -> str | None:
        if (exited_peer := self.call_counter.exited_peer) is not None:
            return f"rank {exited_peer} returned while another waited in a GPU collective"
        return None
