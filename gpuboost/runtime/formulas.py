"""Runs a formula: a NumPy function of one row's values, on either device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda import Kernel, blocks_for
from gpuboost.runtime.threads import Threads
from gpuboost.runtime.tracing import KERNEL_NAME, Operand, as_tuple, cuda_source

Formula: TypeAlias = Callable[..., Any]
# apply(formula, inputs, outputs). All arrays are 1-D and of one length; an input may be a float,
# which becomes a float32, and may also be an output.
Inputs: TypeAlias = Sequence[Array | float]
Apply: TypeAlias = Callable[[Formula, Inputs, Sequence[Array]], None]

_CPU_CHUNK_ROWS = 1 << 15  # The temporaries of a chunk stay in cache.
_CPU_STEPS_PER_ROW = 4
_GPU_THREADS = 256
_FUSED_CALLS = 8  # More would spill a GPU's registers.


def apply_on_cpu(threads: Threads, formula: Formula, inputs: Inputs, outputs: Sequence[Array]) -> None:
    def apply_to_range(begin: int, end: int) -> None:
        for start in range(begin, end, _CPU_CHUNK_ROWS):
            chunk = slice(start, min(start + _CPU_CHUNK_ROWS, end))
            with np.errstate(all="ignore"):  # Callers find what overflowed in the results, as on a GPU.
                results = formula(*(np.float32(x) if isinstance(x, float) else x[chunk] for x in inputs))
            for output, result in zip(outputs, as_tuple(results), strict=True):
                output[chunk] = result

    threads.over(len(outputs[0]), _CPU_STEPS_PER_ROW, apply_to_range)


def apply_on_gpu(formula: Formula, inputs: Inputs, outputs: Sequence[Array]) -> None:
    rows = len(outputs[0])
    if rows:
        launch = _kernel_for(formula, describe(inputs), describe(outputs))
        launch(blocks_for(rows, _GPU_THREADS), _GPU_THREADS, rows, *inputs, *outputs)


def apply_each(
    apply: Apply, formula: Formula, inputs: Sequence[Inputs], outputs: Sequence[Sequence[Array]]
) -> None:
    """Apply a formula to several sets of inputs and outputs, in few launches. No set may feed another."""
    for first in range(0, len(inputs), _FUSED_CALLS):
        apply(_SideBySide(formula, len(inputs[0])), _fused(inputs, first), _fused(outputs, first))


def fold(
    apply: Apply, step: Formula, start: Inputs, inputs: Sequence[Inputs], state: Sequence[Array]
) -> None:
    """`state = step(*state, *one)` for each set of inputs in turn, from `start`, in few launches."""
    for first in range(0, len(inputs), _FUSED_CALLS):
        apply(
            _InTurn(step, len(state), len(inputs[0])),
            (*(state if first else start), *_fused(inputs, first)),
            state,
        )


def _fused(sets: Sequence[Inputs], first: int) -> list[Array]:
    return [operand for one in sets[first : first + _FUSED_CALLS] for operand in one]


# Formulas that wrap others are dataclasses, so that equal ones share a kernel.
@dataclass(frozen=True)
class _SideBySide:
    formula: Formula
    width: int

    def __call__(self, *inputs: Array) -> tuple[Array, ...]:
        sets = (inputs[first : first + self.width] for first in range(0, len(inputs), self.width))
        return tuple(result for one in sets for result in as_tuple(self.formula(*one)))


@dataclass(frozen=True)
class _InTurn:
    step: Formula
    state_width: int
    width: int

    def __call__(self, *inputs: Array) -> tuple[Array, ...]:
        state = inputs[: self.state_width]
        for first in range(self.state_width, len(inputs), self.width):
            state = as_tuple(self.step(*state, *inputs[first : first + self.width]))
        return state


def describe(operands: Inputs) -> tuple[Operand, ...]:
    return tuple(
        Operand("float32", None)
        if isinstance(x, float)
        else Operand(x.dtype.name, x.strides[0] // x.itemsize)
        for x in operands
    )


@cache
def _kernel_for(formula: Formula, inputs: tuple[Operand, ...], outputs: tuple[Operand, ...]) -> Kernel:
    return Kernel(KERNEL_NAME, cuda_source(formula, inputs, outputs))
