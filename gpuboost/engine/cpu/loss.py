"""The regularised loss of a leaf, from integer sums. Mirrors `Loss` in `cuda/splits.cu` step by step."""

import math
from typing import Any, NamedTuple

from gpuboost.engine.structures import SplitParams
from gpuboost.runtime.threads import kernel


class Loss(NamedTuple):
    params: SplitParams
    gradient_unit: float
    hessian_unit: float


@kernel
def is_heavy_enough(loss: Loss, hessian: int) -> bool:
    return hessian > 0 and hessian * loss.hessian_unit >= loss.params.min_child_weight


@kernel
def _shrunk(loss: Loss, gradient: int) -> float:
    value = gradient * loss.gradient_unit
    return math.copysign(max(abs(value) - loss.params.reg_alpha, 0.0), value)


@kernel
def weight(loss: Loss, gradient: int, hessian: int) -> float:
    return -_shrunk(loss, gradient) / (hessian * loss.hessian_unit + loss.params.reg_lambda)


@kernel
def leaf_score(loss: Loss, gradient: int, hessian: int) -> float:
    return -weight(loss, gradient, hessian) * _shrunk(loss, gradient)


@kernel
def split_score(loss: Loss, left: tuple[int, int], total: tuple[int, int]) -> float:
    """The sum of both children's scores, or 0 if one is too light."""
    if not (is_heavy_enough(loss, left[1]) and is_heavy_enough(loss, total[1] - left[1])):
        return 0.0
    gl, hl = _shrunk(loss, left[0]), left[1] * loss.hessian_unit + loss.params.reg_lambda
    gr, hr = (
        _shrunk(loss, total[0] - left[0]),
        (total[1] - left[1]) * loss.hessian_unit + loss.params.reg_lambda,
    )
    return (gl * gl * hr + gr * gr * hl) / (hl * hr)


@kernel
def make_leaf(node: Any, loss: Loss, gradient: int, hessian: int, slot: int) -> None:
    node.gradient, node.hessian, node.slot = gradient, hessian, slot
    node.gain = 0
    node.value = weight(loss, gradient, hessian) * loss.params.eta if is_heavy_enough(loss, hessian) else 0.0
    node.cover = hessian * loss.hessian_unit
