"""Translates an elementwise function to a vectorized LLVM loop, as `runtime/elementwise.py` does to CUDA.

This uses numba's internals, and is kept because it was measured to be worth over 20%. With 2 threads, on
1,000,000 x 30 rows, logistic boosting took 30 to 54% longer with NumPy in its place. With a plain numba loop
it took 21% longer, and compiled for 1.4 s and not 0.2 s. On 10,000 rows there is no difference (best of
repeated runs on a shared machine).
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import float64
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.lib.mixins import NDArrayOperatorsMixin

from gpuboost.runtime.cpu.calls import PART_FUNCTION
from gpuboost.runtime.elementwise import ElementwiseFunction, Operand, as_tuple

_WIDTH = 16
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
# By ufunc: the builder's method for floats, and that for integers.
_ARITHMETIC: dict[Any, tuple[str | None, str | None]] = {
    np.add: ("fadd", "add"),
    np.subtract: ("fsub", "sub"),
    np.multiply: ("fmul", "mul"),
    np.divide: ("fdiv", None),
    np.negative: ("fneg", "neg"),
    np.bitwise_and: (None, "and_"),
    np.left_shift: (None, "shl"),
    np.right_shift: (None, "ashr"),
}
_OF_FLOATS: dict[Any, str] = {np.rint: "rint", np.absolute: "fabs", np.sqrt: "sqrt"}
_COMPARISONS: dict[Any, str] = {
    np.less_equal: "<=",
    np.greater_equal: ">=",
    np.less: "<",
    np.greater: ">",
    np.equal: "==",
    np.not_equal: "!=",
}
_EXTREMES: dict[Any, Any] = {np.maximum: np.greater, np.minimum: np.less}

_library_numbers = count()  # All of numba's libraries share one space of names.


class Specialization(NamedTuple):
    """An elementwise function with the types and strides of its operands."""

    function: ElementwiseFunction
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]


class MachineCode(NamedTuple):
    """A compiled function."""

    address: int  # 0 if the function uses an operation or a type that cannot be translated.
    library: Any  # Owns the code.


def compile_loop(specialization: Specialization) -> MachineCode:
    """Compile a loop that applies the function to a range of rows, for `spin_pool.call_at`."""
    return compile_function(partial(_write_loop, specialization))


def compile_function(write_body: Callable[[Any], None]) -> MachineCode:
    """Compile a function of four int64 for `calls.call_part`. `write_body` is given an LLVM builder."""
    with global_compiler_lock:
        name = f"gpuboost_generated_{next(_library_numbers)}"
        library = cpu_target.target_context.codegen().create_library(name)
        module = library.create_ir_module(name)
        builder = ir.IRBuilder(ir.Function(module, PART_FUNCTION, name).append_basic_block())
        try:
            write_body(builder)
        except TypeError:
            return MachineCode(0, None)
        builder.ret(PART_FUNCTION.return_type(0))
        library.add_ir_module(module)
        library.finalize()
        return MachineCode(library.get_pointer_to_function(name), library)


def scalar_function_type(function: ElementwiseFunction) -> Any:
    """Return the numba type by which kernels can call a function of one array on a float64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        writer, dtype = _VectorWriter(builder, row=None, width=1), np.dtype(np.float64)
        argument = builder.insert_element(ir.Constant(writer.type_of(dtype), None), args[0], _INT32(0))
        return builder.extract_element(function(_Vector(writer, dtype, argument)).value, _INT32(0))

    scalar_function = intrinsic(lambda typing, x: (float64(float64), generate))
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(scalar_function)


def _write_loop(specialization: Specialization, builder: Any) -> None:
    """Write the loop. Its arguments are int64: each array's address, or a scalar's float32 bits.

    Raises TypeError for an operation or a type that it lacks.
    """
    (function, inputs, outputs), (arguments, _, begin, end) = specialization, builder.function.args
    first_word = builder.inttoptr(arguments, _INT64.as_pointer())
    words = [builder.load(builder.gep(first_word, [_INT64(i)])) for i in range(len(inputs) + len(outputs))]
    rest = builder.sub(end, builder.srem(builder.sub(end, begin), _INT64(_WIDTH)))
    for first, last, width in ((begin, rest, _WIDTH), (rest, end, 1)):
        with cgutils.for_range_slice(builder, first, last, _INT64(width)) as (row, _):
            writer = _VectorWriter(builder, row, width)
            results = as_tuple(function(*map(writer.load, inputs, words)))
            for output, word, result in zip(outputs, words[len(inputs) :], results, strict=True):
                writer.store(output, word, result)


class _VectorWriter:
    """Writes the instructions for `width` rows from `row` on."""

    def __init__(self, builder: Any, row: Any, width: int) -> None:
        self.builder, self._row, self._width = builder, row, width

    def type_of(self, dtype: np.dtype) -> Any:
        return ir.VectorType(ir.IntType(1) if dtype.kind == "b" else _stored_type(dtype), self._width)

    def load(self, operand: Operand, word: Any) -> "_Vector":
        builder, dtype = self.builder, np.dtype(operand.dtype)
        vector = ir.Constant(ir.VectorType(_stored_type(dtype), self._width), None)
        if operand.stride is None:
            elements = [builder.bitcast(builder.trunc(word, _INT32), ir.FloatType())] * self._width
        elif operand.stride == 1:
            whole = builder.bitcast(self._addresses(operand, word)[0], vector.type.as_pointer())
            vector, elements = builder.load(whole, align=1), []
        else:
            elements = [builder.load(address, align=1) for address in self._addresses(operand, word)]
        for place, element in enumerate(elements):
            vector = builder.insert_element(vector, element, _INT32(place))
        return _Vector(
            self, dtype, builder.trunc(vector, self.type_of(dtype)) if dtype.kind == "b" else vector
        )

    def store(self, operand: Operand, word: Any, result: Any) -> None:
        builder, dtype = self.builder, np.dtype(operand.dtype)
        vector, addresses = self.convert(result, dtype), self._addresses(operand, word)
        if dtype.kind == "b":
            vector = builder.zext(vector, ir.VectorType(_stored_type(dtype), self._width))
        if operand.stride == 1:
            builder.store(vector, builder.bitcast(addresses[0], vector.type.as_pointer()), align=1)
            return
        for place, address in enumerate(addresses):
            builder.store(builder.extract_element(vector, _INT32(place)), address, align=1)

    def convert(self, operand: Any, dtype: np.dtype) -> Any:
        builder, target = self.builder, self.type_of(dtype)
        if not isinstance(operand, _Vector):
            return ir.Constant(target, [target.element(dtype.type(operand).item())] * self._width)
        if operand.dtype == dtype:
            return operand.value
        if dtype.kind == "b":
            return (operand != 0).value
        is_wider = dtype.itemsize > operand.dtype.itemsize
        method = {
            "bi": "zext",
            "bf": "uitofp",
            "if": "sitofp",
            "fi": "fptosi",
            "ii": "sext" if is_wider else "trunc",
            "ff": "fpext" if is_wider else "fptrunc",
        }[operand.dtype.kind + dtype.kind]
        return getattr(builder, method)(operand.value, target)

    def instruction(self, ufunc: np.ufunc, dtype: np.dtype) -> Callable[..., Any] | None:
        """Return the builder's function for a ufunc on operands of that type, if there is one."""
        builder, is_float, vector = self.builder, dtype.kind == "f", self.type_of(dtype)
        if dtype.kind == "b":
            if ufunc in _COMPARISONS:
                return partial(builder.icmp_unsigned, _COMPARISONS[ufunc])
            return builder.and_ if ufunc is np.bitwise_and else None
        if ufunc in _COMPARISONS:
            of_floats = builder.fcmp_unordered if ufunc is np.not_equal else builder.fcmp_ordered
            return partial(of_floats if is_float else builder.icmp_signed, _COMPARISONS[ufunc])
        if ufunc in _OF_FLOATS and is_float:
            name = f"llvm.{_OF_FLOATS[ufunc]}.v{self._width}f{8 * dtype.itemsize}"
            callee = cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector, [vector]), name)
            return lambda value: builder.call(callee, [value])
        for_floats, for_integers = _ARITHMETIC.get(ufunc, (None, None))
        method = for_floats if is_float else for_integers
        return getattr(builder, method) if method else None

    def _addresses(self, operand: Operand, word: Any) -> list[Any]:
        builder, stride = self.builder, operand.stride or 0
        start = builder.inttoptr(word, _stored_type(np.dtype(operand.dtype)).as_pointer())
        first = builder.gep(start, [builder.mul(self._row, _INT64(stride))])
        return [builder.gep(first, [_INT64(place * stride)]) for place in range(self._width)]


class _Vector(NDArrayOperatorsMixin):
    """A stand-in for an array, whose NumPy operations write LLVM instructions."""

    def __init__(self, writer: _VectorWriter, dtype: np.dtype, value: Any) -> None:
        self._writer, self.dtype, self.value = writer, dtype, value

    def astype(self, dtype: type) -> "_Vector":
        return _Vector(self._writer, np.dtype(dtype), self._writer.convert(self, np.dtype(dtype)))

    def view(self, dtype: type) -> "_Vector":
        value = self._writer.builder.bitcast(self.value, self._writer.type_of(np.dtype(dtype)))
        return _Vector(self._writer, np.dtype(dtype), value)

    def __bool__(self) -> bool:
        raise TypeError("An elementwise function cannot branch on a row's value; use np.where.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        if ufunc in _EXTREMES:  # As in NumPy, a NaN wins.
            first, second = (self._as_vector(x, _common_type(operands)) for x in operands)
            return np.where(first != first, first, np.where(_EXTREMES[ufunc](first, second), first, second))
        taken, *_, given = ufunc.resolve_dtypes((*[_common_type(operands)] * ufunc.nin, None))
        if not (instruction := self._writer.instruction(ufunc, taken)):
            return NotImplemented
        return _Vector(self._writer, given, instruction(*(self._writer.convert(x, taken) for x in operands)))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is not np.where:
            return NotImplemented
        writer, dtype = self._writer, _common_type(args[1:])
        values = map(writer.convert, args, (np.dtype(bool), dtype, dtype))
        return _Vector(writer, dtype, writer.builder.select(*values))

    def _as_vector(self, operand: Any, dtype: np.dtype) -> Any:
        return _Vector(self._writer, dtype, self._writer.convert(operand, dtype))


def _common_type(operands: Sequence[Any]) -> np.dtype:
    return np.result_type(*(x.dtype if isinstance(x, _Vector) else x for x in operands))


def _stored_type(dtype: np.dtype) -> Any:
    if dtype.kind in "bi":
        return ir.IntType(8 * dtype.itemsize)
    if dtype in (np.float32, np.float64):
        return ir.FloatType() if dtype == np.float32 else ir.DoubleType()
    raise TypeError(f"An elementwise function cannot work on {dtype}.")
