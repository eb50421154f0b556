"""Leaf weights and split gains from integer sums. It does the operations of `cuda/gain.cuh` in the same
order.

The sums of histograms and nodes may hold a count of rows. Weights and scores take sums `without_count`, so
that the loop over a column's thresholds pays nothing for it unless rows are counted.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpuboost.kernels.structs import (
    BUILDS_RIGHT,
    BUILT,
    COLUMN_BITS,
    GAIN_NOISE,
    MISSING_LEFT,
    Level,
    SplitParams,
)
from gpuboost.runtime.cpu.threads import subroutine

GradientSum: TypeAlias = tuple[int, int]
BestSplit: TypeAlias = tuple[float, int, GradientSum]  # Score, order, and the left child's sums.

NO_SPLIT: BestSplit = (-math.inf, 0, (0, 0))
COLUMN_MASK = 2**COLUMN_BITS - 1


class SplitEvaluator(NamedTuple):
    """The regularized loss within one node's bounds, for splits on one feature."""

    params: SplitParams
    gradient_unit: float
    hessian_unit: float
    lower_bound: float
    upper_bound: float
    direction: np.int64


@subroutine
def evaluator_for(node: Any, params: SplitParams, units: Any, direction: int) -> SplitEvaluator:
    """Return the evaluator for a node and a feature's monotone constraint."""
    return SplitEvaluator(
        params=params,
        gradient_unit=units[0],
        hessian_unit=units[1],
        lower_bound=node.lower_bound,
        upper_bound=node.upper_bound,
        direction=np.int64(direction),
    )


@subroutine
def column_of(split_key: int) -> int:
    """Return the column that a split key names."""
    return COLUMN_MASK - (split_key & COLUMN_MASK)


@subroutine
def slot_of(node: Any, level: Level, in_level: int) -> int:
    """Return the slot of a node's histogram."""
    if level.builds_both:
        return in_level - 2 * level.first_pair
    return in_level // 2 + (0 if node.parent_slot == BUILT else level.pairs)


@subroutine
def without_count(evaluator: SplitEvaluator, sums: GradientSum) -> GradientSum:
    """Return the sums without the count of rows in the hessian's low bits."""
    return sums[0], sums[1] >> evaluator.params.count_bits


@subroutine
def free_weight(evaluator: SplitEvaluator, sums: GradientSum) -> float:
    """Return the leaf weight that minimizes the loss, ignoring the bounds."""
    return -_shrunk(evaluator, sums) / _damped(evaluator, sums)


@subroutine
def weight(evaluator: SplitEvaluator, sums: GradientSum) -> float:
    """Return the leaf weight within the node's bounds."""
    return min(max(free_weight(evaluator, sums), evaluator.lower_bound), evaluator.upper_bound)


@subroutine
def leaf_score(evaluator: SplitEvaluator, sums: GradientSum) -> float:
    """Return by how much a leaf's weight lowers the regularized loss, times 2."""
    if evaluator.params.is_bounded:
        return _score_at(evaluator, sums, weight(evaluator, sums))
    return -free_weight(evaluator, sums) * _shrunk(evaluator, sums)


@subroutine
def make_leaf(node: Any, sums: GradientSum, params: SplitParams, units: Any, eta: float) -> None:
    """Set the sums, value and cover of a node whose bounds are set."""
    evaluator = evaluator_for(node, params, units, 0)
    node.gradient, node.hessian = sums
    node.gain, sums = 0, without_count(evaluator, sums)
    value = weight(evaluator, sums) * eta if _is_heavy_enough(evaluator, sums) else 0.0
    node.value = min(max(value, -params.max_leaf_value), params.max_leaf_value)
    node.cover = sums[1] * evaluator.hessian_unit


@subroutine
def consider(
    best: BestSplit,
    evaluator: SplitEvaluator,
    left_with_missing: GradientSum,
    missing: GradientSum,
    total: GradientSum,
    choice: Any,
) -> BestSplit:
    """Return the better of `best` and a split, which is tried with the missing values on either side."""
    left = left_with_missing
    for order in range(2 * choice, 2 * choice + (2 if missing[1] else 1)):
        score = _counted_split_score(
            evaluator, left, (total[0] - left[0], total[1] - left[1]), evaluator.direction if choice else 0
        )
        if score > best[0] or (score == best[0] and order < best[1]):
            best = (score, order, left)
        left = (left[0] - missing[0], left[1] - missing[1])
    return best


@subroutine
def chance_gain(taken: int, present: int) -> float:
    """Return a bound on what the best set of so many categories gains by chance, in units of the noise."""
    root = math.sqrt(4.0 * taken * (present - taken)) / present
    return present * root * math.sqrt(root)


@subroutine
def write_candidate(
    candidate: Any,
    best: BestSplit,
    evaluator: SplitEvaluator,
    total: GradientSum,
    has_missing: bool,
    flags: int,
) -> None:
    """Write the best split to its candidate, with a gain of 0 if it is not worth making."""
    score, order, left = best
    unsplit = leaf_score(evaluator, without_count(evaluator, total))
    gain = score - unsplit
    candidate.gain = gain if gain > abs(unsplit) * GAIN_NOISE and gain >= evaluator.params.gamma else 0.0
    candidate.gradient, candidate.hessian = left
    left_is_heavier = 2 * left[1] >= total[1]
    missing_left = order % 2 == 0 if has_missing else left_is_heavier
    candidate.flags = flags + missing_left * MISSING_LEFT + left_is_heavier * BUILDS_RIGHT


@subroutine
def _is_heavy_enough(evaluator: SplitEvaluator, sums: GradientSum) -> bool:
    return sums[1] > 0 and sums[1] * evaluator.hessian_unit >= evaluator.params.min_child_weight


@subroutine
def _shrunk(evaluator: SplitEvaluator, sums: GradientSum) -> float:
    value = sums[0] * evaluator.gradient_unit
    return math.copysign(max(abs(value) - evaluator.params.reg_alpha, 0.0), value)


@subroutine
def _damped(evaluator: SplitEvaluator, sums: GradientSum) -> float:
    return sums[1] * evaluator.hessian_unit + evaluator.params.reg_lambda


@subroutine
def _score_at(evaluator: SplitEvaluator, sums: GradientSum, at: float) -> float:
    slope = sums[0] * evaluator.gradient_unit * at + evaluator.params.reg_alpha * abs(at)
    return -(2 * slope + _damped(evaluator, sums) * at * at)


@subroutine
def _counted_split_score(
    evaluator: SplitEvaluator, left: GradientSum, right: GradientSum, direction: int | np.int64
) -> float:
    """Return `split_score` for sums with their counts, or minus infinity if a child has too few rows."""
    mask = (1 << evaluator.params.count_bits) - 1
    if min(left[1] & mask, right[1] & mask) < evaluator.params.min_child_samples:
        return -math.inf
    return split_score(evaluator, without_count(evaluator, left), without_count(evaluator, right), direction)


@subroutine
def split_score(
    evaluator: SplitEvaluator, left: GradientSum, right: GradientSum, direction: int | np.int64
) -> float:
    """Return the sum of both children's scores, or minus infinity if the split is not allowed."""
    if not (_is_heavy_enough(evaluator, left) and _is_heavy_enough(evaluator, right)):
        return -math.inf
    if evaluator.params.is_bounded:
        wl, wr = weight(evaluator, left), weight(evaluator, right)
        if wl == wr or (wr - wl) * direction < 0:
            return -math.inf
        return _score_at(evaluator, left, wl) + _score_at(evaluator, right, wr)
    gl, hl, gr, hr = (
        _shrunk(evaluator, left),
        _damped(evaluator, left),
        _shrunk(evaluator, right),
        _damped(evaluator, right),
    )
    return (gl * gl * hr + gr * gr * hl) / (hl * hr)
