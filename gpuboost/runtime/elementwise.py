"""Elementwise functions: NumPy functions of one row's values that run on the CPU or on a GPU.

On the CPU such a function is called with chunks of the arrays. For a GPU it is traced: it is called once with
symbolic values that record each step as a line of CUDA. So a function is written once, and both devices do
the same IEEE operations in the same order. Only operations that are exact or correctly rounded can be traced.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cpu.threads import Threads
from gpuboost.runtime.cuda.launch import Kernel, blocks_for

ElementwiseFunction: TypeAlias = Callable[..., Any]
# apply(function, inputs, outputs). All arrays are 1-D and of one length; an input may be a float,
# which becomes a float32, and may also be an output.
Inputs: TypeAlias = Sequence[Array | float]
Apply: TypeAlias = Callable[[ElementwiseFunction, Inputs, Sequence[Array]], None]

_CPU_CHUNK_ROWS = 1 << 15  # The temporaries of a chunk stay in cache.
_CPU_STEPS_PER_ROW = 4
_GPU_THREADS = 256
_FUSED_CALLS = 8  # More would spill a GPU's registers.


class Operand(NamedTuple):
    """The type and stride of a kernel's input or output."""

    dtype: str
    stride: int | None  # In elements; None for a scalar.


def apply_on_cpu(
    threads: Threads, function: ElementwiseFunction, inputs: Inputs, outputs: Sequence[Array]
) -> None:
    """Compute `outputs = function(*inputs)` for host arrays, in chunks on several threads."""

    def apply_to_range(begin: int, end: int) -> None:
        for start in range(begin, end, _CPU_CHUNK_ROWS):
            chunk = slice(start, min(start + _CPU_CHUNK_ROWS, end))
            with np.errstate(all="ignore"):  # Callers find what overflowed in the results, as on a GPU.
                results = function(*(np.float32(x) if isinstance(x, float) else x[chunk] for x in inputs))
            for output, result in zip(outputs, as_tuple(results), strict=True):
                output[chunk] = result

    threads.parallel_for(len(outputs[0]), _CPU_STEPS_PER_ROW, apply_to_range)


def apply_on_gpu(function: ElementwiseFunction, inputs: Inputs, outputs: Sequence[Array]) -> None:
    """Compute `outputs = function(*inputs)` for CuPy arrays, in one launch on the current stream."""
    rows = len(outputs[0])
    if rows:
        launch = _kernel_for(function, describe(inputs), describe(outputs))
        launch(blocks_for(rows, _GPU_THREADS), _GPU_THREADS, rows, *inputs, *outputs)


def apply_each(
    apply: Apply, function: ElementwiseFunction, inputs: Sequence[Inputs], outputs: Sequence[Sequence[Array]]
) -> None:
    """Apply a function to several sets of inputs and outputs, in few launches.

    No set's outputs may be another set's inputs.
    """
    for first in range(0, len(inputs), _FUSED_CALLS):
        apply(_FusedCalls(function, len(inputs[0])), _fused(inputs, first), _fused(outputs, first))


def fold(
    apply: Apply, step: ElementwiseFunction, start: Inputs, inputs: Sequence[Inputs], state: Sequence[Array]
) -> None:
    """Compute `state = step(*state, *one)` for each set of inputs in turn, from `start`, in few launches."""
    for first in range(0, len(inputs), _FUSED_CALLS):
        apply(
            _FusedFold(step, len(state), len(inputs[0])),
            (*(state if first else start), *_fused(inputs, first)),
            state,
        )


def _fused(sets: Sequence[Inputs], first: int) -> list[Array]:
    return [operand for one in sets[first : first + _FUSED_CALLS] for operand in one]


# Functions that wrap others are dataclasses, so that equal ones share a kernel.
@dataclass(frozen=True)
class _FusedCalls:
    """Independent calls of one function, each with `width` inputs, as a single function."""

    function: ElementwiseFunction
    width: int

    def __call__(self, *inputs: Array) -> tuple[Array, ...]:
        sets = (inputs[first : first + self.width] for first in range(0, len(inputs), self.width))
        return tuple(result for one in sets for result in as_tuple(self.function(*one)))


@dataclass(frozen=True)
class _FusedFold:
    """Successive steps of `fold`, each with `width` inputs, as a single function."""

    step: ElementwiseFunction
    state_width: int
    width: int

    def __call__(self, *inputs: Array) -> tuple[Array, ...]:
        state = inputs[: self.state_width]
        for first in range(self.state_width, len(inputs), self.width):
            state = as_tuple(self.step(*state, *inputs[first : first + self.width]))
        return state


def describe(operands: Inputs) -> tuple[Operand, ...]:
    """Return the operands' types and strides, which together with the function identify a kernel."""
    return tuple(
        Operand("float32", None)
        if isinstance(x, float)
        else Operand(_name_of(x.dtype), x.strides[0] // x.itemsize)
        for x in operands
    )


@cache
def _name_of(dtype: np.dtype) -> str:
    """Return a dtype's name, which NumPy is slow to work out for every operand of every launch."""
    return dtype.name


@cache
def _kernel_for(
    function: ElementwiseFunction, inputs: tuple[Operand, ...], outputs: tuple[Operand, ...]
) -> Kernel:
    return Kernel(KERNEL_NAME, cuda_source(function, inputs, outputs))


# The translation to CUDA.

KERNEL_NAME = "elementwise"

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


class TracedFunction(NamedTuple):
    """An elementwise function as CUDA source, for the row that the variable `row` names."""

    parameters: list[str]  # A declaration for each input.
    lines: list[str]
    results: list[str]  # Expressions, valid after the lines.


def trace(function: ElementwiseFunction, inputs: Sequence[Operand], dtypes: Sequence[str]) -> TracedFunction:
    """Translate a function to CUDA, with its results converted to `dtypes`."""
    lines: list[str] = []
    parameters, values = [], []
    for index, (dtype, stride) in enumerate(inputs):
        name = f"in{index}"
        parameters.append(f"double {name}" if stride is None else f"const {_C_TYPES[dtype]}* {name}")
        values.append(
            _TracedValue(lines, np.dtype(dtype), name if stride is None else f"{name}[row * {stride}]")
        )
    results = zip(as_tuple(function(*values)), dtypes, strict=True)
    return TracedFunction(parameters, lines, [_c_expression(one, np.dtype(dtype)) for one, dtype in results])


def cuda_source(function: Callable[..., Any], inputs: Sequence[Operand], outputs: Sequence[Operand]) -> str:
    """Trace a function, and return the source of a kernel with one thread for each row.

    The kernel's parameters are the number of rows, the inputs and the outputs.
    """
    of_inputs, lines, results = trace(function, inputs, [output.dtype for output in outputs])
    parameters = ["long long rows", *of_inputs]
    for index, (output, result) in enumerate(zip(outputs, results, strict=True)):
        parameters.append(f"{_C_TYPES[output.dtype]}* out{index}")
        lines.append(f"out{index}[row * {output.stride}] = {result};")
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
    """Return an elementwise function's results as a tuple, also if there is only one."""
    return results if isinstance(results, tuple) else (results,)


class _TracedValue(NDArrayOperatorsMixin):
    """A symbolic value: a variable of the kernel. Each operation on it appends a line to `lines`."""

    def __init__(self, lines: list[str], dtype: np.dtype, expression: str) -> None:
        self.lines, self.dtype, self.name = lines, dtype, f"v{len(lines)}"
        lines.append(f"const {_C_TYPES[dtype.name]} {self.name} = {expression};")

    def astype(self, dtype: type) -> "_TracedValue":
        return _TracedValue(self.lines, np.dtype(dtype), _c_expression(self, np.dtype(dtype)))

    def view(self, dtype: type) -> "_TracedValue":
        return _TracedValue(self.lines, np.dtype(dtype), _REINTERPRET[np.dtype(dtype).name].format(self.name))

    def __bool__(self) -> bool:
        raise TypeError("An elementwise function cannot branch on a row's value; use np.where.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if ufunc not in _OPERATIONS or method != "__call__" or options:
            return NotImplemented
        common = _common_type(operands)
        dtype = ufunc.resolve_dtypes((*[common] * ufunc.nin, None))[-1]
        return _TracedValue(
            self.lines, dtype, _OPERATIONS[ufunc].format(*(_c_expression(x, common) for x in operands))
        )

    def __array_function__(self, called: Any, types: Any, args: Any, options: Any) -> Any:
        if called is not np.where:
            return NotImplemented
        condition, *choices = args
        dtype = _common_type(choices)
        return _TracedValue(
            self.lines, dtype, f"{condition.name} ? " + " : ".join(_c_expression(x, dtype) for x in choices)
        )


def _common_type(operands: Sequence[Any]) -> np.dtype:
    return np.result_type(*(x.dtype if isinstance(x, _TracedValue) else x for x in operands))


def _c_expression(operand: Any, dtype: np.dtype) -> str:
    if isinstance(operand, _TracedValue):
        return f"({_C_TYPES[dtype.name]}){operand.name}"
    literal = float(dtype.type(operand)).hex() if dtype.kind == "f" else int(operand)
    return f"({_C_TYPES[dtype.name]})({literal})"
