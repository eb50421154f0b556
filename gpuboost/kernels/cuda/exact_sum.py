"""Launches the kernels that sum floats exactly."""

from functools import cache
from pathlib import Path

from gpuboost.kernels.exact_sum import LIMBS
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda.launch import Kernel, blocks_for, filling_grid
from gpuboost.runtime.elementwise import KERNEL_NAME, ElementwiseFunction, Inputs, Operand, describe, trace

_HERE = Path(__file__).parent
_ADD_EXACTLY = Kernel("add_exactly", _HERE / "exact_sum.cu")
_CHOOSE_UNITS = Kernel("choose_units", _HERE / "exact_sum.cu")

# These follow the kernels' own constants.
_THREADS, _MAX_VALUES_PER_BLOCK = 256, 1 << 20


class CudaExactSumKernels:
    """The part of `CudaBackend` that quantizes gradients."""

    def add_exactly(self, values: Array, limbs: Array, absolute: bool = False) -> None:
        batch, rows, columns = values.shape
        blocks = _blocks_to_sum(rows * columns, batch, min_values_per_block=4096, blocks_per_processor=8)
        _ADD_EXACTLY((blocks, batch), _THREADS, values, rows * columns, columns, int(absolute), limbs)

    def apply_and_add_magnitudes(
        self, function: ElementwiseFunction, inputs: Inputs, pairs: Array, magnitudes: Array
    ) -> None:
        # The function's registers decide how many blocks run at once. Far more are launched, so that the last
        # of them leave processors idle only briefly.
        blocks = _blocks_to_sum(pairs.size, batch=1, min_values_per_block=2048, blocks_per_processor=48)
        _pairs_kernel(function, describe(inputs))(blocks, _THREADS, len(pairs), pairs, magnitudes, *inputs)

    def choose_units(self, magnitudes: Array, total_rows: int, units: Array, is_wide: bool = False) -> None:
        _CHOOSE_UNITS(units.size, LIMBS, magnitudes, total_rows, units, int(is_wide))


def pairs_source(function: ElementwiseFunction, inputs: tuple[Operand, ...]) -> str:
    """Return the source of a kernel that writes a function's two results and sums their magnitudes."""
    parameters, lines, (gradient, hessian) = trace(function, inputs, ["float32"] * 2)
    return "\n".join(
        [
            f'#include "{_HERE}/exact_sum.cuh"',
            'extern "C" __global__ void __launch_bounds__(kThreads)',
            f"{KERNEL_NAME}(i64 rows, float2* pairs, u64* magnitudes, {', '.join(parameters)}) {{",
            "write_and_sum_pairs(rows, pairs, magnitudes, [&](i64 row) {",
            *lines,
            f"return float2{{{gradient}, {hessian}}};",
            "});}",
        ]
    )


@cache
def _pairs_kernel(function: ElementwiseFunction, inputs: tuple[Operand, ...]) -> Kernel:
    return Kernel(KERNEL_NAME, pairs_source(function, inputs))


def _blocks_to_sum(values: int, batch: int, min_values_per_block: int, blocks_per_processor: int) -> int:
    blocks, _ = filling_grid(blocks_for(values, min_values_per_block), batch, blocks_per_processor)
    return max(blocks, blocks_for(values, _MAX_VALUES_PER_BLOCK))
