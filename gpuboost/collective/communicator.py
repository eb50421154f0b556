"""The communicator, `comm`, that every rank is given."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from gpuboost.collective.nccl import NcclCommunicator, can_reduce
from gpuboost.collective.transport import REDUCTIONS, Aborted, Transport
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of

T = TypeVar("T")


class Communicator:
    """Collectives over the ranks of one reservation.

    GPU arrays travel through NCCL, on CuPy's current stream; all else through the host transport.
    Every rank must make the same calls in the same order.

    The public interface is `rank`, `size`, `preempted`, `allreduce`, `broadcast`, `allgather`, `barrier` and
    `raise_if_aborted`. The other methods are for the engine, and check no arguments.
    """

    def __init__(self, transport: Transport, nccl: NcclCommunicator | None = None) -> None:
        """`nccl` may outlive this communicator: it is slow to start, so a reservation keeps one."""
        self.rank = transport.rank
        self.size = transport.size
        self.preempted = False  # True once the reservation has had a preemption notice.
        self._transport = transport
        self._nccl = nccl or NcclCommunicator()
        self._abort_reason: str | None = None

    def allreduce(self, array: Array, op: str = "sum") -> Array:
        """Return the element-wise `"sum"`, `"prod"`, `"min"` or `"max"` of every rank's array."""
        if op not in REDUCTIONS:
            raise ValueError(f"op must be one of {', '.join(REDUCTIONS)}; got {op!r}.")
        result = namespace_of(array).array(array, order="C")
        if result.dtype.kind not in "biufc":
            raise TypeError(f"allreduce takes numbers; got dtype {result.dtype}. For objects, use allgather.")
        if result.dtype.kind == "b" and op == "sum":
            raise TypeError('A sum of bools does not fit in a bool. Convert them to int, or use op="max".')
        if is_on_gpu(result) and not can_reduce(result):
            return reduce(REDUCTIONS[op], self.allgather(result))
        self.reduce_in_place(result, op)
        return result

    def broadcast(self, item: Any, root: int = 0) -> Any:
        """Return the `item` of rank `root`: an array or any picklable object."""
        if root not in range(self.size):
            raise ValueError(f"root must be a rank from 0 to {self.size - 1}; got {root!r}.")
        self.raise_if_aborted()
        if self.size == 1:
            return item
        mine = self.rank == root
        on_gpu = mine and is_on_gpu(item)
        layout, host_item = self._transport.broadcast(
            ((item.shape, item.dtype), None) if on_gpu else (None, item if mine else None), root
        )
        if layout is None:
            return host_item
        import cupy

        array = cupy.array(item, order="C") if mine else cupy.empty(*layout)
        if array.size:
            self._nccl.broadcast(array, root, self._transport)
        return array

    def allgather(self, item: T) -> list[T]:
        """Return every rank's `item`, in rank order. Arrays may differ in shape."""
        self.raise_if_aborted()
        if is_on_gpu(item):
            return [self.broadcast(item, root) for root in range(self.size)]
        return self._transport.allgather(item)

    def barrier(self) -> None:
        """Return once every rank has called this."""
        self.allgather(None)

    def exchange(self, items: Sequence[T]) -> list[T]:
        """Send `items[rank]` to that rank alone, by the host. Return what each rank sent to this one."""
        self.raise_if_aborted()
        return self._transport.exchange(items)

    def reduce_in_place(self, array: Array, op: str = "sum") -> None:
        """Do `allreduce` in a C-contiguous array. On a GPU it only enqueues, so a graph can capture it."""
        self.raise_if_aborted()
        if self.size == 1 or array.size == 0:
            return
        if isinstance(array, np.ndarray):
            self._transport.reduce_in_place(array, op)
        else:
            self._nccl.reduce_in_place(array, op, self._transport)

    def reduce_scatter(self, parts: Array, total: Array) -> None:
        """Set `total` to the sum of every rank's `parts[self.rank]`. Otherwise as `reduce_in_place`."""
        self.raise_if_aborted()
        if isinstance(parts, np.ndarray):
            self._transport.reduce_scatter(parts, total)
        else:
            self._nccl.reduce_scatter(parts, total, self._transport)

    def gather_in_place(self, parts: Array) -> None:
        """Fill in each other rank's `parts[rank]`. Otherwise as `reduce_in_place`."""
        self.raise_if_aborted()
        if isinstance(parts, np.ndarray):
            parts[:] = self._transport.allgather(parts[self.rank])
        else:
            self._nccl.gather_in_place(parts, self._transport)

    def wait_for(self, stream: Any) -> None:
        """Wait for a CUDA stream that holds collectives, and raise if their results are not to be trusted."""
        self._nccl.wait_for(stream)
        self.raise_if_aborted()

    def abort(self, reason: str) -> None:
        """Make this rank's current and later calls raise `Aborted`. Safe from any thread; never blocks."""
        self._abort_reason = self._abort_reason or reason
        self._transport.abort(reason)
        self._nccl.abort(reason)

    def raise_if_aborted(self) -> None:
        """Raise `Aborted` if this rank has been told to stop."""
        if self._abort_reason is not None:
            raise Aborted(self._abort_reason)
