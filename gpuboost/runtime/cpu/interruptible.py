"""Cuts long CPU kernels into chunks, since neither an abort nor Ctrl-C can reach into a running one."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Protocol

from gpuboost.runtime.cpu.threads import Threads

if TYPE_CHECKING:
    from gpuboost.runtime.cpu.spin_pool import SpinPool

_STEPS_PER_CHUNK = 1 << 25  # For each thread: about a tenth of a second.
_SPIN_POOL_ADVANTAGE = 20  # A spinning thread pays off on this many times less work than a sleeping one.


class Abortable(Protocol):
    """The part of a communicator that reports an abort."""

    def raise_if_aborted(self) -> None: ...


class InterruptibleThreads(Threads):
    """Threads that run kernels in chunks, and raise between two chunks if the rank was aborted."""

    def __init__(self, count: int, comm: Abortable) -> None:
        super().__init__(count)
        self._comm = comm

    @cached_property
    def _spin_pool(self) -> "SpinPool":
        from gpuboost.runtime.cpu.spin_pool import SpinPool  # It imports numba, which a GPU job does without.

        return SpinPool(self.count)

    def parts(self, items: int, steps_per_item: int) -> int:
        """Return into how many parts `spin_for` divides a range."""
        return self.useful_threads(items, steps_per_item * _SPIN_POOL_ADVANTAGE)

    def spin_for(self, items: int, steps_per_item: int, kernel: Callable[..., None], *args: Any) -> None:
        """Like `parallel_for`, but on the spin pool. The same sizes give each part the same items."""
        parts = self.parts(items, steps_per_item)
        for begin, end in _cut(0, items, _chunk_count(items // parts, steps_per_item)):
            self.run_chunk(parts, kernel, *args, begin=begin, end=end)

    def run_chunk(self, parts: int, kernel: Callable[..., None], *args: Any, begin: int, end: int) -> None:
        """Run a kernel over one chunk on the spin pool, unless the rank was aborted."""
        self._comm.raise_if_aborted()
        self._spin_pool.call(parts, kernel, *args, begin=begin, end=end)

    def chunks(self, items: int, steps_per_item: int) -> list[tuple[int, int]]:
        """Cut `range(items)` into chunks, each a range for all threads to share."""
        return _cut(0, items, _chunk_count(items // self.count, steps_per_item))

    def run(self, function: Callable[..., None], calls: list[tuple[Any, ...]]) -> None:
        self._comm.raise_if_aborted()
        super().run(function, calls)

    def parallel_for(
        self, items: int, steps_per_item: int, function: Callable[..., None], *args: Any
    ) -> None:
        ranges = self.divide(items, steps_per_item)
        count = _chunk_count(ranges[0][1], steps_per_item)
        for chunk in zip(*(_cut(begin, end, count) for begin, end in ranges), strict=True):
            self.run(function, [(*args, begin, end) for begin, end in chunk])


def _chunk_count(items: int, steps_per_item: int) -> int:
    return max(1, min(items, 1 + items * steps_per_item // _STEPS_PER_CHUNK))


def _cut(begin: int, end: int, parts: int) -> list[tuple[int, int]]:
    if parts == 1:
        return [(begin, end)]
    return list(pairwise(begin + (end - begin) * part // parts for part in range(parts + 1)))
