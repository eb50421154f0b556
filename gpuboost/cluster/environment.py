"""Calling a user's function on a rank, with the variables that `torch.distributed` starts from."""

import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from gpuboost.cluster.rank import Rank, host_of

T = TypeVar("T")

# Ranks that share a process share its environment. The newest one's values show, over the process's own.
_layers: dict[object, Mapping[str, str | None]] = {}
_lock = threading.Lock()
_ORIGINAL = object()


def call_with_comm(fn: Callable[..., T], args: Sequence[Any], rank: Rank) -> T:
    comm = rank.comm
    host, port = comm.broadcast(_free_port(host_of(rank.worker)) if comm.rank == 0 else None, 0)
    variables = {
        "RANK": str(comm.rank),
        "LOCAL_RANK": "0",  # Every worker sees its own GPU as device 0.
        "WORLD_SIZE": str(comm.size),
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
    }
    with _showing(variables):
        return fn(comm, *args)


def _free_port(host: str) -> tuple[str, int]:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return host, probe.getsockname()[1]


@contextmanager
def _showing(variables: Mapping[str, str]) -> Iterator[None]:
    layer = object()
    with _lock:
        _layers.setdefault(_ORIGINAL, {name: os.environ.get(name) for name in variables})
        _layers[layer] = variables
        _show_newest()
    try:
        yield
    finally:
        with _lock:
            del _layers[layer]
            _show_newest()
            if len(_layers) == 1:
                _layers.clear()


def _show_newest() -> None:
    for name, value in next(reversed(_layers.values())).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
