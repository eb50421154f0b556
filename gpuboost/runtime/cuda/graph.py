"""Repeats a fixed sequence of kernels and collectives as one CUDA graph."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cupy

from gpuboost.runtime.cuda.fraction import fraction_allocator, graph_capture_lock
from gpuboost.runtime.cuda.launch import KernelNotLoaded

_CAPTURE_INVALIDATED = 901  # The same in CUDA's runtime and driver.


class CapturedStep:
    """A callable that captures `step` as a CUDA graph as soon as it can, and then launches the graph.

    A call just runs `step` if it has kernels to compile, or if the other jobs on a shared GPU do not yet
    allow a capture. With `warms_up` so does the first, since connecting NCCL cannot be captured.
    """

    def __init__(self, step: Callable[[], None], warms_up: bool) -> None:
        self._step: Callable[[], None] | None = step
        self._is_warm = not warms_up
        self._graph: Any = None

    def __call__(self) -> None:
        assert self._step is not None
        if self._graph is None and self._is_warm:
            capture = _capture if fraction_allocator() is None else _capture_among_neighbours
            with suppress(KernelNotLoaded):  # None of its kernels has run.
                self._graph = capture(self._step)
        self._is_warm = True
        if self._graph is None:
            self._step()
        else:
            self._graph.launch()

    def close(self) -> None:
        """Free the graph."""
        self._step = self._graph = None


def _capture_among_neighbours(step: Callable[[], None]) -> Any:
    with graph_capture_lock() as is_allowed:
        try:
            return _capture(step) if is_allowed else None
        except (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
            if error.status != _CAPTURE_INVALIDATED:
                raise
            return None  # A thread without a share synchronised the device. Nothing of the step has run.


def _capture(step: Callable[[], None]) -> Any:
    stream = cupy.cuda.get_current_stream()
    # In the global mode, no other thread could allocate or free meanwhile.
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeRelaxed)
    try:
        step()
    except BaseException:
        with suppress(cupy.cuda.runtime.CUDARuntimeError):  # The first error says more.
            stream.end_capture()
        raise
    return stream.end_capture()
