"""Runs a formula: a NumPy function of one row's float32 or int32 values, on either device."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda import Kernel, blocks_for
from gpuboost.runtime.threads import Threads
from gpuboost.runtime.tracing import KERNEL_NAME, Operand, as_tuple, cuda_source

Formula: TypeAlias = Callable[..., Any]
# apply(formula, inputs, outputs). All arrays are 1-D and of one length; an input may be a float,
# and may also be an output.
Apply: TypeAlias = Callable[[Formula, Sequence[Array | float], Sequence[Array]], None]

_CPU_CHUNK_ROWS = 1 << 15  # The temporaries of a chunk stay in cache.
_CPU_STEPS_PER_ROW = 4
_GPU_THREADS = 256


def apply_on_cpu(
    threads: Threads, formula: Formula, inputs: Sequence[Array | float], outputs: Sequence[Array]
) -> None:
    def apply_to_range(begin: int, end: int) -> None:
        for start in range(begin, end, _CPU_CHUNK_ROWS):
            chunk = slice(start, min(start + _CPU_CHUNK_ROWS, end))
            with np.errstate(all="ignore"):  # Callers find what overflowed in the results, as on a GPU.
                results = formula(*(np.float32(x) if isinstance(x, float) else x[chunk] for x in inputs))
            for output, result in zip(outputs, as_tuple(results), strict=True):
                output[chunk] = result

    threads.over(len(outputs[0]), _CPU_STEPS_PER_ROW, apply_to_range)


def apply_on_gpu(formula: Formula, inputs: Sequence[Array | float], outputs: Sequence[Array]) -> None:
    rows = len(outputs[0])
    if rows:
        launch = _kernel_for(formula, describe(inputs), describe(outputs))
        launch(blocks_for(rows, _GPU_THREADS), _GPU_THREADS, rows, *inputs, *outputs)


def describe(operands: Sequence[Array | float]) -> tuple[Operand, ...]:
    return tuple(
        Operand("float32", None)
        if isinstance(x, float)
        else Operand(x.dtype.name, x.strides[0] // x.itemsize)
        for x in operands
    )


@cache
def _kernel_for(formula: Formula, inputs: tuple[Operand, ...], outputs: tuple[Operand, ...]) -> Kernel:
    return Kernel(KERNEL_NAME, cuda_source(formula, inputs, outputs))
