"""The memory and the disk that one rank's job may use."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import psutil

from gpuboost.runtime.device_budget import device_budget
from gpuboost.runtime.scratch import Scratch

_USABLE_OF_AVAILABLE = 0.8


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


@contextmanager
def open_room(device: str, memory_limit: int | None, site: Site) -> Iterator[Room]:
    """For the CPU engine the host is the device, so `memory_limit` caps that."""
    host = int(psutil.virtual_memory().available * _USABLE_OF_AVAILABLE)
    if site.most_resident:
        host = min(host, max(site.most_resident - psutil.Process().memory_info().rss, 0))
    host = int(host * site.share)
    with ExitStack() as stack:
        scratch = stack.enter_context(closing(Scratch(site.folder)))
        if device == "cpu":
            host = min(host, memory_limit or host)
            yield Room(host, lambda: host, scratch)
        else:
            yield Room(host, stack.enter_context(device_budget(memory_limit)), scratch)
