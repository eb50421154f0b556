"""Repeats a fixed sequence of kernels and collectives as one CUDA graph."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cupy


class Replay:
    """The first call just runs `step`: compiling kernels and connecting NCCL cannot be captured."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step: Callable[[], None] | None = step
        self._has_run = False
        self._graph: Any = None

    def __call__(self) -> None:
        assert self._step is not None
        if not self._has_run:
            self._has_run = True
            self._step()
            return
        if self._graph is None:
            self._graph = _capture(self._step)
        self._graph.launch()

    def close(self) -> None:
        self._step = self._graph = None


def _capture(step: Callable[[], None]) -> Any:
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    try:
        step()
    except BaseException:
        with suppress(cupy.cuda.runtime.CUDARuntimeError):  # The first error says more.
            stream.end_capture()
        raise
    return stream.end_capture()
