"""The format in which kernels sum float32 values without rounding, so that their order cannot matter.

A sum is `LIMBS` int64 counters. A value's exponent picks the limb, four exponents to each, and its mantissa
is added there: 27 bits at most, so 2**36 values fit.
"""

import math

import numpy as np

from gpuboost.runtime.arrays import Array

LIMBS = 64
LOWEST_UNIT_EXPONENT = -150  # Limb `i` counts in units of 2**(4 * i + this).
LIMB_BITS = 27

# The fixed point of gradients. The largest must fit 32-bit shared memory; a typical one is kept
# well below that, so that histogram bins there rarely overflow.
MAX_GRADIENT_BITS, TYPICAL_BITS = 30, 19
# In the wide fixed point, for rows of very unequal weight, all rows together take this many bits.
WIDE_BITS = 60
MAX_SHIFT = 120  # Keeps the scale a normal float32.


def to_float(limbs: np.ndarray) -> float:
    """Return the float64 nearest to a sum.

    The top limb holds infinities and NaNs, so anything there is an overflow.
    """
    if limbs[-1]:
        return math.inf
    units = sum([count << 4 * limb for limb, count in enumerate(limbs.tolist()) if count])
    return units / (1 << -LOWEST_UNIT_EXPONENT)  # Python rounds a quotient of integers correctly.


def rounded(*limbs: Array) -> Array:
    """Return a sum as float64, within a few roundings. This is an elementwise function of its limbs."""
    units = (2.0 ** (4 * index + LOWEST_UNIT_EXPONENT) for index in range(LIMBS))
    return sum(limb.astype(np.float64) * unit for limb, unit in zip(limbs, units, strict=True))
