"""The speed of the link between ranks, and how to measure it."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from gpuboost.collective.communicator import Communicator

# Large enough to hide the latency of a fast link of each kind.
_HOST_PROBE_BYTES, _GPU_PROBE_BYTES = 1 << 22, 1 << 25
_SAMPLES = 5


@dataclass(frozen=True)
class Link:
    """The latency and the bandwidth of an all-reduce."""

    latency: float  # Seconds, for each doubling of the ranks.
    bytes_per_second: float  # Out of each rank.

    def seconds(self, size: float, ranks: int) -> float:
        """Return the time to all-reduce `size` bytes."""
        return self.latency * math.log2(ranks) + _sent_bytes(size, ranks) / self.bytes_per_second


def measure_link(comm: Communicator, xp: ModuleType = np) -> Link:
    """Time all-reduces of NumPy or CuPy arrays. Two or more ranks call this, and get the same result."""
    if comm.size < 2:
        raise ValueError("Measuring a link takes at least two ranks.")
    on_host = xp is np

    def wait() -> None:
        if not on_host:
            comm.wait_for(xp.cuda.get_current_stream())

    size = _HOST_PROBE_BYTES if on_host else _GPU_PROBE_BYTES
    small = _time_allreduce(comm, xp.zeros(1, np.int64), wait, calls=4 if on_host else 32)
    large = _time_allreduce(comm, xp.zeros(size // 8, np.int64), wait, calls=1)
    small, large = comm.allreduce(np.array([small, large]), "max").tolist()
    return Link(small / math.log2(comm.size), _sent_bytes(size, comm.size) / max(large - small, large / 2))


def _time_allreduce(comm: Communicator, array: np.ndarray, wait: Callable[[], None], calls: int) -> float:
    times = []
    for _ in range(1 + _SAMPLES):  # The first may connect.
        start = time.perf_counter()
        for _ in range(calls):
            comm.reduce_in_place(array)
        wait()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def _sent_bytes(size: float, ranks: int) -> float:
    return 2 * size * (ranks - 1) / ranks
