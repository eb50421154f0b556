"""CPU kernels that find the best threshold of each numeric column, and each node's best candidate."""

import math
from typing import Any

import numpy as np

from gpuboost.kernels.cpu.gain import (
    COLUMN_MASK,
    NO_SPLIT,
    BestSplit,
    GradientSum,
    SplitEvaluator,
    column_of,
    consider,
    evaluator_for,
    slot_of,
    split_score,
    write_candidate,
)
from gpuboost.kernels.layouts import BINS, BinColumnTables
from gpuboost.kernels.structs import BUILT, AllowedFeatures, Level, SplitBuffers, SplitParams, Tree
from gpuboost.runtime.cpu.intrinsics import on_stack
from gpuboost.runtime.cpu.spin_pool import ThreadSlot, run_in_parts
from gpuboost.runtime.cpu.threads import inlined, no_alloc_kernel, subroutine

_MAX_COLUMN_BINS = BINS + 1  # See `BinColumns.staggered`.


@inlined
def node_histogram(
    node: Any, level: Level, in_level: int, buffers: SplitBuffers, first: int, end: int, spare: Any
) -> Any:
    """Return bins `first` to `end` of a node's histogram. A subtraction that is not kept goes to `spare`."""
    first, end = first - level.first_bin, end - level.first_bin
    slot = slot_of(node, level, in_level)
    if level.builds_both or node.parent_slot == BUILT:
        return buffers.histograms[slot, first:end]
    built, parent = buffers.histograms[in_level // 2, first:end], buffers.parents[node.parent_slot, first:end]
    hist = buffers.histograms[slot, first:end] if level.keep_histograms else spare[: end - first]
    for hist_bin in range(end - first):
        hist[hist_bin, 0] = parent[hist_bin, 0] - built[hist_bin, 0]
        hist[hist_bin, 1] = parent[hist_bin, 1] - built[hist_bin, 1]
    return hist


@no_alloc_kernel
def evaluate_splits(
    tree: Tree,
    level: Level,
    bin_columns: BinColumnTables,
    features: AllowedFeatures,
    buffers: SplitBuffers,
    params: SplitParams,
    thread: ThreadSlot,
    begin: int,
    end: int,
) -> None:
    """Write a candidate for each item, which is one column of one node. A categorical one gets gain 0."""
    if run_in_parts(thread, begin, end):
        return
    first, spare = tree.level_starts[level.depth], on_stack((_MAX_COLUMN_BINS, 2), np.int64)
    for item in range(begin, end):
        in_batch, local = divmod(item, level.end_column - level.first_column)
        in_level, column = 2 * level.first_pair + in_batch, level.first_column + local
        node, feature = tree.nodes[first + in_level], bin_columns.feature[column]
        candidate = buffers.candidates[in_batch, local]
        candidate.gain = 0
        if bin_columns.first_category[column] >= 0 or not features.in_tree[feature]:
            continue
        hist = node_histogram(
            node,
            level,
            in_level,
            buffers,
            bin_columns.first_bin[column],
            bin_columns.first_bin[column + 1],
            spare,
        )
        if not features.in_node[in_level if features.node_step else 0, feature]:
            continue
        total = (node.gradient, node.hessian)
        evaluator = evaluator_for(node, params, buffers.units, features.directions[feature])
        if params.count_bits:
            best = _best_counted_threshold(hist, total, evaluator)
        else:
            best = _best_threshold(hist, total, evaluator)
        write_candidate(candidate, best, evaluator, total, hist[0, 1] != 0, 0)
        candidate.bin = best[1] // 2 + 1


@subroutine
def _best_threshold(hist: np.ndarray, total: GradientSum, evaluator: SplitEvaluator) -> BestSplit:
    """Summing, scoring and choosing are loops of their own, so that scoring can use vectors."""
    gradients, hessians = on_stack((BINS,), np.int64), on_stack((BINS,), np.int64)
    last_bins, scores = on_stack((BINS,), np.int64), on_stack((BINS,), np.float64)
    best, missing, count = NO_SPLIT, (hist[0, 0], hist[0, 1]), np.uint64(0)
    if missing[1]:
        best = consider(best, evaluator, missing, missing, total, np.int64(0))
    gradient, hessian = missing
    for last_left in range(1, len(hist)):
        bin_hessian = hist[last_left, 1]
        gradient, hessian = gradient + hist[last_left, 0], hessian + bin_hessian
        gradients[count], hessians[count], last_bins[count] = gradient, hessian, last_left
        count += np.uint64(bin_hessian != 0)
    for missing_goes_right in range(2 if missing[1] else 1):
        for index in range(count):
            left = (
                gradients[index] - missing_goes_right * missing[0],
                hessians[index] - missing_goes_right * missing[1],
            )
            scores[index] = split_score(
                evaluator, left, (total[0] - left[0], total[1] - left[1]), evaluator.direction
            )
        top, at = -math.inf, np.uint64(0)
        for index in range(count):
            if scores[index] > top:
                top, at = scores[index], np.uint64(index)
        if top > -math.inf:
            best = consider(best, evaluator, (gradients[at], hessians[at]), missing, total, last_bins[at])
    return best


@subroutine
def _best_counted_threshold(hist: np.ndarray, total: GradientSum, evaluator: SplitEvaluator) -> BestSplit:
    """For sums that count their rows. In `_best_threshold`, the counts would slow every other job down."""
    best, missing, left = NO_SPLIT, (hist[0, 0], hist[0, 1]), (0, 0)
    for last_left in range(len(hist)):
        left = (left[0] + hist[last_left, 0], left[1] + hist[last_left, 1])
        if hist[last_left, 1]:
            best = consider(best, evaluator, left, missing, total, last_left)
    return best


@no_alloc_kernel
def pick_best_candidates(
    level: Level, buffers: SplitBuffers, thread: ThreadSlot, begin: int, end: int
) -> None:
    """Update the best split of the batch's nodes `begin` to `end` from their candidates."""
    if run_in_parts(thread, begin, end):
        return
    for in_level in range(2 * level.first_pair + begin, 2 * level.first_pair + end):
        candidates, best = buffers.candidates[in_level - 2 * level.first_pair], 0
        for local in range(len(candidates)):
            bits = np.float64(candidates[local].gain).view(np.int64)
            best = max(best, int(bits | COLUMN_MASK) - level.first_column - local if bits else 0)
        if best <= buffers.best_split_keys[in_level]:
            continue
        buffers.best_split_keys[in_level], local = best, column_of(best) - level.first_column
        for part in range(min(buffers.best_splits.shape[1], len(candidates) - local)):
            buffers.best_splits[in_level, part] = candidates[local + part]
