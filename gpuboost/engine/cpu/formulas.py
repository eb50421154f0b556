"""Compiles the formulas that training applies again and again.

NumPy makes a pass over the rows for each operation, and threads queue for the GIL between any two.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from gpuboost.engine.cpu import crew, vectors
from gpuboost.engine.cpu.waves import Waves
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.formulas import Apply, Formula, Inputs, describe
from gpuboost.runtime.tracing import Operand

_ROWS_BEFORE_COMPILING = 1 << 21  # By then NumPy has taken about as long as compiling does.
_STEPS_PER_ROW = 2


class _Use(NamedTuple):
    formula: Formula
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]


class _Loop(NamedTuple):
    address: int
    library: Any  # Owns the code.


_loops: dict[_Use, _Loop | None] = {}
_numbers = count()  # All of numba's libraries share one space of names.


class Formulas:
    def __init__(self, threads: Waves, with_numpy: Apply) -> None:
        self._threads, self._with_numpy = threads, with_numpy
        self._rows_so_far = Counter[_Use]()

    def apply(self, formula: Formula, inputs: Inputs, outputs: Sequence[Array]) -> None:
        use, rows = _Use(formula, describe(inputs), describe(outputs)), len(outputs[0])
        if use not in _loops:
            self._rows_so_far[use] += rows
            if self._rows_so_far[use] > _ROWS_BEFORE_COMPILING:
                _loops[use] = _compile(use)
        if loop := _loops.get(use):
            words = np.array([_word(operand) for operand in (*inputs, *outputs)], np.int64)
            self._threads.share(rows, _STEPS_PER_ROW, crew.call_at, loop.address, words)
        else:
            self._with_numpy(formula, inputs, outputs)


def _word(operand: Array | float) -> int:
    if not isinstance(operand, float):
        return int(operand.ctypes.data)
    with np.errstate(over="ignore"):
        return int(np.float32(operand).view(np.int32))


def _compile(use: _Use) -> _Loop | None:
    """None for one that only NumPy can run."""
    with global_compiler_lock:
        name = f"gpuboost_formula_{next(_numbers)}"
        library = cpu_target.target_context.codegen().create_library(name)
        module = library.create_ir_module(name)
        try:
            vectors.add_loop(module, name, *use)
        except TypeError:
            return None
        library.add_ir_module(module)
        library.finalize()
        return _Loop(library.get_pointer_to_function(name), library)
