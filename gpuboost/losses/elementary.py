"""float32 `exp` and `log` from basic operations alone: libraries' own differ in the last bit."""

import math

import numpy as np

from gpuboost.runtime.arrays import Array

# ln 2 in two parts, the first so short that its product with any exponent is exact.
_LN2_HIGH = 0.693145751953125
_LN2_LOW = math.log(2) - _LN2_HIGH
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_SQRT_HALF_BITS = int(np.float32(math.sqrt(0.5)).view(np.int32))


def exp(x: Array) -> Array:
    """`x` is clipped to where the result is a normal float32."""
    x = np.minimum(np.maximum(x, -87.0), 88.0)
    doublings = np.rint(x * (1 / math.log(2)))
    rest = x - doublings * _LN2_HIGH - doublings * _LN2_LOW
    series = rest * (1 / math.factorial(7))
    for power in range(6, 0, -1):
        series = (series + 1 / math.factorial(power)) * rest
    return (series + 1.0) * ((doublings.astype(np.int32) + _EXPONENT_BIAS) << _MANTISSA_BITS).view(np.float32)


def log(x: Array) -> Array:
    """`x` must be a positive, normal float32."""
    bits = x.view(np.int32)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    near_one = (bits - (exponent << _MANTISSA_BITS)).view(np.float32)
    # log m = 2 atanh((m - 1) / (m + 1))
    ratio = (near_one - 1.0) / (near_one + 1.0)
    square = ratio * ratio
    series = square * (2 / 9)
    for power in (7, 5, 3):
        series = (series + 2 / power) * square
    doublings = exponent.astype(np.float32)
    return doublings * _LN2_HIGH + (doublings * _LN2_LOW + (series + 2.0) * ratio)
