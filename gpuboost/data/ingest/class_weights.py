"""Sums the rows' weights by class, and multiplies them by the weight of their class.

Both work on the host, so that the device cannot change a rounding.
"""

from collections.abc import Iterable

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.adapters import columns, vectors
from gpuboost.data.adapters.frames import Vector
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import Array, to_host

_EXPONENTS, _MANTISSA_BITS = 256, 23
_LOWEST_UNIT = 2.0**-150  # Of a float32's mantissa, if its exponent were 0.


def sum_by_class(
    batches: Iterable[tuple[Array, Vector | None]], classes: int, comm: Communicator
) -> np.ndarray:
    """Return each class's total weight over all ranks, from batches of encoded labels and their weights.

    Mantissas are summed as integers for each exponent, so the partitioning cannot matter.
    """
    sums = np.zeros(classes * _EXPONENTS, np.int64)
    for label, weight in batches:
        codes = _class_codes(label)
        weights = np.ones(1, np.float32) if weight is None else to_host(vectors.float32_of(weight))
        bits = weights.view(np.int32).astype(np.int64) & 0x7FFFFFFF  # A zero may be negative.
        exponents = np.maximum(bits >> _MANTISSA_BITS, 1)
        np.add.at(sums, codes * _EXPONENTS + exponents, bits - ((exponents - 1) << _MANTISSA_BITS))
    used, total = np.flatnonzero(sums), np.zeros_like(sums)
    for places, of_rank in comm.allgather((used, sums[used])):
        total[places] += of_rank
    return (total.reshape(classes, _EXPONENTS) * np.ldexp(_LOWEST_UNIT, np.arange(_EXPONENTS))).sum(axis=1)


def times_class_weights(label: Array, weight: Vector | None, by_class: np.ndarray) -> np.ndarray:
    """Return float32 weights. The product is rounded once, as it would be if the user had given it."""
    weights = by_class[_class_codes(label)]
    if weight is not None:
        weights *= to_host(vectors.numbers_of(weight))
    if weights.max() > vectors.FLOAT32_MAX:
        raise DataError("A row's weight times its class_weight is beyond 3.4e38. Scale the weights down.")
    return columns.as_float32(weights)


def _class_codes(label: Array) -> np.ndarray:
    positions = to_host(label).ravel()
    codes = positions.astype(np.intp)
    if (is_fraction := codes != positions).any():
        raise DataError(
            f"class_weight needs classes, but the label holds {positions[is_fraction.argmax()]:g}. "
            "Give each row a weight instead."
        )
    return codes
