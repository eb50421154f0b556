"""The `exp` and `log` of `runtime/math.py` for one float64, as numba kernels need them."""

from functools import cached_property
from typing import Any

from gpuboost.runtime import math
from gpuboost.runtime.cpu.threads import kernel
from gpuboost.runtime.elementwise import ElementwiseFunction

LN2 = 0.6931471805599453


class _OnScalars:
    """An elementwise function that kernels can call. numba is not imported until it asks for the type."""

    def __init__(self, function: ElementwiseFunction) -> None:
        self._function = function

    @cached_property
    def _numba_type_(self) -> Any:
        from gpuboost.runtime.cpu.codegen import scalar_function_type

        return scalar_function_type(self._function)


_exp: Any = _OnScalars(math.exp)
_log: Any = _OnScalars(math.log)


@kernel
def exp(x: float) -> float:
    """Return e to the power `x`, which is clipped to where the result is a normal number."""
    return _exp(x)


@kernel
def log(x: float) -> float:
    """Return the natural logarithm of a positive, normal number."""
    return _log(x)
