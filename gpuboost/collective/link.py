"""The speed of the link between ranks, and how to measure it."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from gpuboost.collective.communicator import Communicator
from gpuboost.collective.transport import SMALL_BYTES

# Large enough to hide the latency of a fast link of each kind.
_HOST_PROBE_BYTES, _GPU_PROBE_BYTES = 1 << 23, 1 << 25
_SAMPLES = 5
# A wait for a GPU polls, and so ends up to 0.1 ms late. A sample must last far longer than that.
_MIN_SAMPLE_SECONDS, _MAX_CALLS = 0.005, 256


@dataclass(frozen=True)
class Link:
    """The latency and the bandwidth of an all-reduce."""

    latency: float  # Seconds, for each doubling of the ranks.
    bytes_per_second: float  # Out of each rank.

    def all_reduce(self, size: float, ranks: int, on_host: bool) -> float:
        """Return the seconds to all-reduce `size` bytes. The host sends a small array whole to all ranks."""
        if on_host and size * (ranks - 1) <= SMALL_BYTES:
            return self.all_gather(size * ranks, ranks)
        return self._in_slices(size, ranks, on_host, passes=2)

    def reduce_scatter(self, size: float, ranks: int, on_host: bool) -> float:
        """Return the seconds to scatter the sums of `size` bytes."""
        return self._in_slices(size, ranks, on_host, passes=1)

    def all_gather(self, size: float, ranks: int) -> float:
        """Return the seconds to gather `size` bytes in all."""
        return self.latency * math.log2(ranks) + size * (ranks - 1) / ranks / self.bytes_per_second

    def _in_slices(self, size: float, ranks: int, on_host: bool, passes: int) -> float:
        """In each pass, the host pays for a message to and from each peer."""
        turns = passes * (ranks - 1) if on_host else 0
        return self.latency * turns + self.all_gather(passes * size, ranks)


def measure_link(comm: Communicator, xp: ModuleType = np) -> Link:
    """Time all-reduces of NumPy or CuPy arrays. Two or more ranks call this, and get the same result."""
    if comm.size < 2:
        raise ValueError("Measuring a link takes at least two ranks.")
    on_host = xp is np

    def wait() -> None:
        if not on_host:
            comm.wait_for(xp.cuda.get_current_stream())

    size = _HOST_PROBE_BYTES if on_host else _GPU_PROBE_BYTES
    small, large = (_time_allreduce(comm, xp.zeros(count, np.int64), wait) for count in (1, size // 8))
    latency = small / math.log2(comm.size)
    waiting = Link(latency, math.inf).all_reduce(size, comm.size, on_host)
    sent = Link(0, 1).all_reduce(size, comm.size, on_host)
    return Link(latency, sent / max(large - waiting, large / 4))  # Noise may make `waiting` the larger.


def _time_allreduce(comm: Communicator, array: np.ndarray, wait: Callable[[], None]) -> float:
    """Return the seconds of one call on the slowest rank."""

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            comm.reduce_in_place(array)
        wait()
        return float(comm.allreduce(np.array([time.perf_counter() - start]), "max")[0])

    seconds(1)  # It may connect.
    calls = 1
    while calls < _MAX_CALLS and seconds(calls) < _MIN_SAMPLE_SECONDS:
        calls *= 4
    return statistics.median(seconds(calls) for _ in range(_SAMPLES)) / calls
