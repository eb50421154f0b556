"""Translates a row-by-row NumPy function to CUDA, by running it on stand-ins that record each step.

So a formula is written once, and both devices do the same IEEE operations in the same order.
Only operations that are exact or correctly rounded are offered.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

KERNEL_NAME = "formula"

_C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long", "bool": "bool"}
_REINTERPRET = {
    "float32": "__int_as_float({0})",
    "int32": "__float_as_int({0})",
    "float64": "__longlong_as_double({0})",
    "int64": "__double_as_longlong({0})",
}
_OPERATIONS: dict[Any, str] = {
    np.add: "{0} + {1}",
    np.subtract: "{0} - {1}",
    np.multiply: "{0} * {1}",
    np.divide: "{0} / {1}",
    np.negative: "-{0}",
    np.rint: "rint({0})",
    np.absolute: "fabs({0})",
    np.sqrt: "sqrt({0})",
    np.less_equal: "{0} <= {1}",
    np.greater_equal: "{0} >= {1}",
    np.less: "{0} < {1}",
    np.greater: "{0} > {1}",
    np.equal: "{0} == {1}",
    np.not_equal: "{0} != {1}",
    np.bitwise_and: "{0} & {1}",
    np.left_shift: "{0} << {1}",
    np.right_shift: "{0} >> {1}",
    # As in NumPy, and unlike fmaxf, a NaN wins.
    np.maximum: "{0} > {1} || {0} != {0} ? {0} : {1}",
    np.minimum: "{0} < {1} || {0} != {0} ? {0} : {1}",
}


class Operand(NamedTuple):
    dtype: str
    stride: int | None  # In elements; None for a scalar.


def cuda_source(formula: Callable[..., Any], inputs: Sequence[Operand], outputs: Sequence[Operand]) -> str:
    """A kernel that takes the row count, the inputs and the outputs, and gives each row a thread."""
    lines: list[str] = []
    parameters, values = ["long long rows"], []
    for index, (dtype, stride) in enumerate(inputs):
        name = f"in{index}"
        parameters.append(f"double {name}" if stride is None else f"const {_C_TYPES[dtype]}* {name}")
        values.append(_Value(lines, np.dtype(dtype), name if stride is None else f"{name}[row * {stride}]"))
    results = formula(*values)
    for index, (output, result) in enumerate(zip(outputs, as_tuple(results), strict=True)):
        parameters.append(f"{_C_TYPES[output.dtype]}* out{index}")
        lines.append(f"out{index}[row * {output.stride}] = {_spell(result, np.dtype(output.dtype))};")
    return "\n  ".join(
        [
            f'extern "C" __global__ void {KERNEL_NAME}({", ".join(parameters)}) {{',
            "const long long row = blockIdx.x * (long long)blockDim.x + threadIdx.x;",
            "if (row >= rows) return;",
            *lines,
            "}",
        ]
    )


def as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)


class _Value(NDArrayOperatorsMixin):
    """A variable of the kernel."""

    def __init__(self, lines: list[str], dtype: np.dtype, expression: str) -> None:
        self.lines, self.dtype, self.name = lines, dtype, f"v{len(lines)}"
        lines.append(f"const {_C_TYPES[dtype.name]} {self.name} = {expression};")

    def astype(self, dtype: type) -> "_Value":
        return _Value(self.lines, np.dtype(dtype), _spell(self, np.dtype(dtype)))

    def view(self, dtype: type) -> "_Value":
        return _Value(self.lines, np.dtype(dtype), _REINTERPRET[np.dtype(dtype).name].format(self.name))

    def __bool__(self) -> bool:
        raise TypeError("A formula cannot branch on a row's value; use np.where.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc not in _OPERATIONS or method != "__call__" or options:
            return NotImplemented
        common = _common_type(operands)
        dtype = ufunc.resolve_dtypes((*[common] * ufunc.nin, None))[-1]
        return _Value(self.lines, dtype, _OPERATIONS[ufunc].format(*(_spell(x, common) for x in operands)))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is not np.where:
            return NotImplemented
        condition, *choices = args
        dtype = _common_type(choices)
        return _Value(
            self.lines, dtype, f"{condition.name} ? " + " : ".join(_spell(x, dtype) for x in choices)
        )


def _common_type(operands: Sequence[Any]) -> np.dtype:
    return np.result_type(*(x.dtype if isinstance(x, _Value) else x for x in operands))


def _spell(operand: Any, dtype: np.dtype) -> str:
    if isinstance(operand, _Value):
        return f"({_C_TYPES[dtype.name]}){operand.name}"
    literal = float(dtype.type(operand)).hex() if dtype.kind == "f" else int(operand)
    return f"({_C_TYPES[dtype.name]})({literal})"
