"""Vector, prefetch and bit-counting instructions that numba does not emit by itself."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

COMPARED = 16


def _element_address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


@intrinsic
def add_pair(typing: Any, sums: Any, index: Any, first: Any, second: Any) -> Any:
    """`sums[index] += (first, second)` for a contiguous int64 `[bins, 2]`, as one vector addition."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = ir.VectorType(ir.IntType(64), 2)
        pair = ir.Constant(vector, ir.Undefined)
        for place in (0, 1):
            pair = builder.insert_element(pair, args[2 + place], ir.IntType(32)(place))
        address = _element_address(
            context, builder, signature.args[0], args[0], builder.add(args[1], args[1])
        )
        address = builder.bitcast(address, vector.as_pointer())
        builder.store(builder.add(builder.load(address, align=8), pair), address, align=8)

    return types.void(sums, types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to load element `index` of a contiguous array, counted flat."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        address = builder.bitcast(
            _element_address(context, builder, signature.args[0], *args), cgutils.voidptr_t
        )
        for_reading, keep_in_all_caches, as_data = int32(0), int32(3), int32(1)
        builder.call(function, [address, for_reading, keep_in_all_caches, as_data])

    return types.void(array, types.int64), generate


@intrinsic
def count_bits(typing: Any, bits: Any) -> Any:
    """Return the number of set bits in an int64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), generate


@intrinsic
def count_at_most(typing: Any, array: Any, first: Any, value: Any) -> Any:
    """Count how many of `COMPARED` contiguous float32 elements, from `first` on, are at most `value`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, int32 = ir.VectorType(ir.FloatType(), COMPARED), ir.IntType(32)
        address = _element_address(context, builder, signature.args[0], args[0], args[1])
        elements = builder.load(builder.bitcast(address, vector.as_pointer()), align=4)
        one = builder.insert_element(ir.Constant(vector, None), args[2], int32(0))
        copies = builder.shuffle_vector(one, one, ir.Constant(ir.VectorType(int32, COMPARED), None))
        marks = builder.bitcast(builder.fcmp_ordered("<=", elements, copies), ir.IntType(COMPARED))
        return builder.zext(builder.ctpop(marks), ir.IntType(64))

    return types.int64(array, types.int64, types.float32), generate


@intrinsic(prefer_literal=True)
def on_stack(typing: Any, shape: Any, dtype: Any) -> Any:
    """Like `np.empty` with a constant shape, for a `no_alloc_kernel`. The array lasts until the kernel
    returns.
    """
    sizes = [size.literal_value for size in shape]
    kind = types.Array(dtype.dtype, len(sizes), "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, itemsize = context.make_array(kind)(context, builder), kind.dtype.bitwidth // 8
        data = cgutils.alloca_once(builder, context.get_data_type(kind.dtype), math.prod(sizes))
        strides = [itemsize * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        lengths, steps = ([cgutils.intp_t(size) for size in of_axes] for of_axes in (sizes, strides))
        return context.populate_array(
            array, data=data, shape=lengths, strides=steps, itemsize=itemsize, meminfo=None
        )._getvalue()

    return kind(shape, dtype), generate
