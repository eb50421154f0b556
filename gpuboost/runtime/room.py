"""The memory and the disk that one rank's job may use."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import psutil

from gpuboost.runtime.device_budget import device_budget
from gpuboost.runtime.scratch import Scratch

_USABLE_OF_AVAILABLE = 0.8
_LEAST_SHARE = 0.05  # A worker that Dask keeps full of data can still run a small job.


@dataclass(frozen=True)
class Site:
    """What the process allows."""

    most_resident: int | None = None  # The bytes that the whole process should stay under.
    folder: str | None = None  # For scratch files; by default the system's.
    share: float = 1.0  # This job's, where several run in the process.


@dataclass(frozen=True)
class Room:
    host_bytes: int  # What the job may add to the process's memory, as of its start.
    device_bytes: Callable[[], int]  # What it may still allocate on a GPU. On the CPU, `host_bytes`.
    scratch: Scratch
    bound: str = "memory_limit"  # What to raise for more, in a message.


@contextmanager
def open_room(device: str, memory_limit: int | None, site: Site) -> Iterator[Room]:
    """For the CPU engine the host is the device, so `memory_limit` caps that."""
    host = int(psutil.virtual_memory().available * _USABLE_OF_AVAILABLE)
    if site.most_resident:
        host = min(host, max(site.most_resident - _resident_bytes(), int(site.most_resident * _LEAST_SHARE)))
    host = int(host * site.share)
    with ExitStack() as stack:
        scratch = stack.enter_context(closing(Scratch(site.folder)))
        if device == "cpu":
            bound = "memory_limit" if memory_limit and memory_limit < host else "the worker's memory"
            host = min(host, memory_limit or host)
            yield Room(host, lambda: host, scratch, bound)
        else:
            bound = (
                "memory_limit" if memory_limit else "n_gpus" if site.share < 1 else "the GPU's free memory"
            )
            yield Room(host, stack.enter_context(device_budget(memory_limit)), scratch, bound)


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
