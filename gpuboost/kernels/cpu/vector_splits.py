"""The CPU kernel that finds the splits of a tree with vector leaves, by the sum of its outputs' gains.

It does the operations of `cuda/vector_splits.cu`, which explains the choices, in the same order.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpuboost.kernels.cpu.gain import (
    GradientSum,
    SplitEvaluator,
    chance_gain,
    evaluator_for,
    free_weight,
    leaf_score,
    slot_of,
)
from gpuboost.kernels.layouts import BINS, FIRST_CATEGORY_BIN, VALUES_PER_COLUMN, BinColumnTables
from gpuboost.kernels.structs import (
    BUILDS_RIGHT,
    BUILT,
    CATEGORICAL,
    GAIN_NOISE,
    MASK_WORDS,
    MISSING_LEFT,
    AllowedFeatures,
    Level,
    SplitBuffers,
    SplitParams,
    Tree,
)
from gpuboost.kernels.vector_structs import SketchHistograms
from gpuboost.runtime.cpu.intrinsics import on_stack
from gpuboost.runtime.cpu.spin_pool import ThreadSlot, run_in_parts
from gpuboost.runtime.cpu.threads import no_alloc_kernel, subroutine

_SCORE, _LEFT, _RIGHT = range(3)  # A split's sums over the outputs: both children's scores, and their covers.


class _Choice(NamedTuple):
    """The best split among one order of a column's bins."""

    gain: float
    position: int  # The last that goes left in a numeric column, and right in a categorical one.
    flags: int


@no_alloc_kernel
def evaluate_vector_splits(
    tree: Tree,
    level: Level,
    bin_columns: BinColumnTables,
    features: AllowedFeatures,
    buffers: SplitBuffers,
    params: SplitParams,
    sketch: SketchHistograms,
    scratch: np.ndarray,
    thread: ThreadSlot,
    begin: int,
    end: int,
) -> None:
    """Write a candidate for each item, which is one column of one node.

    `scratch` is int64 `[parts, outputs, BINS, 2]`.
    """
    if run_in_parts(thread, begin, end):
        return
    hists, order, has_rows = scratch[thread.part], on_stack((BINS,), np.int64), on_stack((BINS,), np.int64)
    for item in range(begin, end):
        in_batch, local = divmod(item, level.end_column - level.first_column)
        in_level, column = 2 * level.first_pair + in_batch, level.first_column + local
        node, feature = tree.nodes[tree.level_starts[level.depth] + in_level], bin_columns.feature[column]
        candidates, categories = buffers.candidates[in_batch, local:], 0
        candidates[0].gain = 0
        if bin_columns.first_category[column] >= 0:
            categories = features.categories[feature]
        if bin_columns.first_category[column] > 0 or not features.in_tree[feature]:
            continue
        is_allowed = features.in_node[in_level if features.node_step else 0, feature]
        is_one_hot = 0 < categories < params.max_cat_to_onehot
        parts = max((categories + VALUES_PER_COLUMN - 1) // VALUES_PER_COLUMN, 1)
        for part in range(parts):
            first = bin_columns.first_bin[column + part]
            bins = min(bin_columns.first_bin[column + part + 1] - first, BINS)
            _load(node, level, in_level, sketch, first - level.first_bin, hists, has_rows[:bins])
            if not is_allowed:
                continue
            has_sets = categories > 0 and not is_one_hot
            leading = _leading_output(hists, bins, node, params, sketch.units) if has_sets else 0
            noise = buffers.noise[leading] if categories > params.max_plain_categories else 0.0
            evaluator, bits = (
                evaluator_for(node, params, sketch.units[leading], 0),
                _count_bits(leading, params),
            )
            for sign in range(1, -2 if has_sets else 0, -2):
                count = _put_in_order(
                    hists[leading], has_rows[:bins], sign if categories else 0, evaluator, bits, order
                )
                best = _best_in_order(
                    hists, bins, order[:count], categories > 0, is_one_hot, noise, node, params, sketch.units
                )
                if best.gain <= candidates[0].gain:
                    continue
                split = candidates[0]
                split.gradient, split.hessian, split.gain = 0, 0, best.gain
                split.bin, split.flags = 0 if categories else order[best.position] + 1, best.flags
                if categories:
                    taken = order[best.position if is_one_hot else 0 : best.position + 1]
                    _write_masks(candidates[:parts], part, taken)


@subroutine
def _load(
    node: Any,
    level: Level,
    in_level: int,
    sketch: SketchHistograms,
    first: int,
    hists: np.ndarray,
    has_rows: np.ndarray,
) -> None:
    """Copy a column of the node's histograms to `hists`, and keep a subtraction for the next level."""
    own = sketch.first + slot_of(node, level, in_level) * level.total_bins + first
    sibling = sketch.first + in_level // 2 * level.total_bins + first
    parent = sketch.first_parent + node.parent_slot * level.total_bins + first
    bins = range(np.uint64(len(has_rows)))
    for hist_bin in bins:
        has_rows[hist_bin] = 0
    for output in range(sketch.outputs):
        sums, hist = sketch.sums[output], hists[output]
        if level.builds_both or node.parent_slot == BUILT:
            _copy(sums[own:], hist, len(has_rows))
        else:
            of_parent, of_sibling = sums[parent:], sums[sibling:]
            for hist_bin in bins:
                hist[hist_bin, 0] = of_parent[hist_bin, 0] - of_sibling[hist_bin, 0]
                hist[hist_bin, 1] = of_parent[hist_bin, 1] - of_sibling[hist_bin, 1]
            if level.keep_histograms:
                _copy(hist, sums[own:], len(has_rows))
        for hist_bin in bins:
            has_rows[hist_bin] |= hist[hist_bin, 1]


@subroutine
def _copy(source: np.ndarray, target: np.ndarray, bins: int) -> None:
    for hist_bin in range(np.uint64(bins)):
        target[hist_bin, 0], target[hist_bin, 1] = source[hist_bin, 0], source[hist_bin, 1]


@subroutine
def _count_bits(output: int, params: SplitParams) -> int:
    return 0 if output else params.count_bits


@subroutine
def _leading_output(hists: np.ndarray, bins: int, node: Any, params: SplitParams, units: np.ndarray) -> int:
    """Return the output, among the first `BINS`, that would gain most if each category had its own leaf."""
    top, leading = 0.0, 0
    for output in range(min(len(hists), BINS)):
        evaluator, bits = evaluator_for(node, params, units[output], 0), _count_bits(output, params)
        spread, total = 0.0, (0, 0)
        for hist_bin in range(FIRST_CATEGORY_BIN, bins):
            gradient, hessian = hists[output, hist_bin, 0], hists[output, hist_bin, 1]
            spread += _score(evaluator, (gradient, hessian >> bits))
            total = (total[0] + gradient, total[1] + hessian)
        spread -= _score(evaluator, (total[0], total[1] >> bits))
        if spread > top:
            top, leading = spread, output
    return leading


@subroutine
def _put_in_order(
    hist: np.ndarray,
    has_rows: np.ndarray,
    sign: int,
    evaluator: SplitEvaluator,
    count_bits: int,
    order: np.ndarray,
) -> int:
    """List the bins that hold rows, and return how many. With a `sign`, sort them by `sign * weight`."""
    keys, count = on_stack((BINS,), np.float64), 0
    for hist_bin in range(FIRST_CATEGORY_BIN if sign else 0, len(has_rows)):
        if not has_rows[hist_bin]:
            continue
        sums, at = (hist[hist_bin, 0], hist[hist_bin, 1] >> count_bits), count
        key = free_weight(evaluator, sums) * sign if sign and sums[1] else 0.0
        while at and keys[at - 1] > key:
            keys[at], order[at] = keys[at - 1], order[at - 1]
            at -= 1
        keys[at], order[at] = key, hist_bin
        count += 1
    return count


@subroutine
def _best_in_order(
    hists: np.ndarray,
    bins: int,
    order: np.ndarray,
    is_categorical: bool,
    is_one_hot: bool,
    noise: float,
    node: Any,
    params: SplitParams,
    units: np.ndarray,
) -> _Choice:
    """Score a split at each position of `order`, with missing values on the left and on the right."""
    count = min(len(order), params.max_cat_threshold) if is_categorical and not is_one_hot else len(order)
    lefts, scores = on_stack((2, BINS), np.int64), on_stack((2, 3, BINS), np.float64)
    has_enough_rows = on_stack((2, BINS), np.uint8)
    sides, unsplit, mask = 1, 0.0, (1 << params.count_bits) - 1
    for output in range(len(hists)):
        sides = 2 if hists[output, 0, 1] else sides
    for side in range(sides):  # That missing values take: the left, and then the right.
        for position in range(count):
            scores[side, _SCORE, position] = 0.0
            scores[side, _LEFT, position] = scores[side, _RIGHT, position] = 0.0
    for output in range(len(hists)):
        hist, evaluator = hists[output], evaluator_for(node, params, units[output], 0)
        total = _sum_lefts(hist[:bins], order[:count], is_categorical, is_one_hot, lefts)
        bits = _count_bits(output, params)
        unsplit += _score(evaluator, (total[0], total[1] >> bits))
        for side in range(sides):
            moved = (side * hist[0, 0], side * hist[0, 1])
            _add_scores(lefts, moved, total, bits, evaluator, count, scores[side])
            for position in range(0 if output else count):
                left = lefts[1, position] - moved[1]
                rows = min(left & mask, (total[1] - left) & mask)
                has_enough_rows[side, position] = rows >= params.min_child_samples

    top, at, flags = -math.inf, 0, 0
    for position in range(count):
        penalty = noise * chance_gain(position + 1, len(order)) if noise else 0.0
        for side in range(sides):
            score = scores[side, _SCORE, position] - penalty
            of_left, of_right = scores[side, _LEFT, position], scores[side, _RIGHT, position]
            lighter = min(of_left, of_right)
            is_valid = has_enough_rows[side, position] and lighter > 0 and lighter >= params.min_child_weight
            if is_valid and score > top:
                missing_left = side == 0 if sides == 2 else of_left >= of_right
                flags = is_categorical * CATEGORICAL + missing_left * MISSING_LEFT
                top, at, flags = score, position, flags + (of_left >= of_right) * BUILDS_RIGHT
    gain = top - unsplit
    return _Choice(gain if gain > abs(unsplit) * GAIN_NOISE and gain >= params.gamma else 0.0, at, flags)


@subroutine
def _sum_lefts(
    hist: np.ndarray, order: np.ndarray, is_categorical: bool, is_one_hot: bool, lefts: np.ndarray
) -> GradientSum:
    """Fill `lefts` with the sums of each position's left child and the missing values. Return the total."""
    gradient = hessian = 0
    for hist_bin in range(np.uint64(len(hist))):
        gradient, hessian = gradient + hist[hist_bin, 0], hessian + hist[hist_bin, 1]
    through = (0, 0)
    for position in range(np.uint64(len(order))):
        listed, before = np.uint64(order[position]), (0, 0) if is_one_hot else through
        through = (before[0] + hist[listed, 0], before[1] + hist[listed, 1])
        lefts[0, position] = gradient - through[0] if is_categorical else through[0]
        lefts[1, position] = hessian - through[1] if is_categorical else through[1]
    return gradient, hessian


@subroutine
def _add_scores(
    lefts: np.ndarray,
    moved: GradientSum,
    total: GradientSum,
    count_bits: int,
    evaluator: SplitEvaluator,
    count: int,
    scores: np.ndarray,
) -> None:
    """Add one output's scores and covers, with `moved` taken from the left child to the right."""
    for position in range(np.uint64(count)):
        gradient, hessian = lefts[0, position] - moved[0], lefts[1, position] - moved[1]
        left = (gradient, hessian >> count_bits)
        right = (total[0] - gradient, (total[1] - hessian) >> count_bits)
        scores[_SCORE, position] += _score(evaluator, left) + _score(evaluator, right)
        scores[_LEFT, position] += left[1] * evaluator.hessian_unit
        scores[_RIGHT, position] += right[1] * evaluator.hessian_unit


@subroutine
def _score(evaluator: SplitEvaluator, sums: GradientSum) -> float:
    score = leaf_score(evaluator, sums)
    return score if sums[1] > 0 else 0.0


@subroutine
def _write_masks(candidates: np.ndarray, part: int, taken: np.ndarray) -> None:
    for column in range(len(candidates)):
        for word in range(MASK_WORDS):
            candidates[column].mask[word] = 0
    for hist_bin in taken:
        candidates[part].mask[hist_bin >> 5] |= 1 << (hist_bin & 31)
