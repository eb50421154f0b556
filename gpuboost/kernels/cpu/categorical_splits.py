"""The CPU kernel that finds the best set of categories. `cuda/categorical_splits.cu` explains the choices."""

import numpy as np

from gpuboost.kernels.cpu.evaluate_splits import node_histogram
from gpuboost.kernels.cpu.gain import (
    NO_SPLIT,
    BestSplit,
    GradientSum,
    SplitEvaluator,
    chance_gain,
    consider,
    evaluator_for,
    free_weight,
    without_count,
    write_candidate,
)
from gpuboost.kernels.layouts import BINS, FIRST_CATEGORY_BIN, VALUES_PER_COLUMN, BinColumnTables
from gpuboost.kernels.structs import (
    CATEGORICAL,
    MASK_WORDS,
    AllowedFeatures,
    Level,
    SplitBuffers,
    SplitParams,
    Tree,
)
from gpuboost.runtime.cpu.spin_pool import ThreadSlot, run_in_parts
from gpuboost.runtime.cpu.threads import no_alloc_kernel, subroutine

_BIN_MASK = 2**32 - 1


@no_alloc_kernel
def evaluate_splits(
    tree: Tree,
    level: Level,
    bin_columns: BinColumnTables,
    features: AllowedFeatures,
    buffers: SplitBuffers,
    params: SplitParams,
    scratch: np.ndarray,
    thread: ThreadSlot,
    begin: int,
    end: int,
) -> None:
    """Write a candidate for each item, which is one categorical feature of one node.

    `scratch` is int64 `[parts, 2, bins, 2]`.
    """
    if run_in_parts(thread, begin, end):
        return
    first, spare, keys = tree.level_starts[level.depth], scratch[thread.part, 0], scratch[thread.part, 1]
    for item in range(begin, end):
        in_batch, which = divmod(item, len(features.categorical_columns))
        in_level, column = 2 * level.first_pair + in_batch, features.categorical_columns[which]
        node, feature = tree.nodes[first + in_level], bin_columns.feature[column]
        if not (features.in_tree[feature] and level.first_column <= column < level.end_column):
            continue
        is_one_hot = features.categories[feature] < params.max_cat_to_onehot
        end_column = column + (features.categories[feature] + VALUES_PER_COLUMN - 1) // VALUES_PER_COLUMN
        hist = node_histogram(
            node,
            level,
            in_level,
            buffers,
            bin_columns.first_bin[column],
            bin_columns.first_bin[end_column],
            spare,
        )
        if not features.in_node[in_level if features.node_step else 0, feature]:
            continue
        evaluator, total = evaluator_for(node, params, buffers.units, 0), (node.gradient, node.hessian)
        ordered = keys[: _put_in_order(hist, evaluator, keys), 0]
        noise = buffers.noise[0] if features.categories[feature] > params.max_plain_categories else 0.0
        best = _best_set(hist, ordered, total, evaluator, is_one_hot, noise)
        candidates = buffers.candidates[
            in_batch, column - level.first_column : end_column - level.first_column
        ]
        write_candidate(candidates[0], best, evaluator, total, hist[0, 1] != 0, CATEGORICAL)
        candidates[0].bin = 0
        _write_masks(candidates, ordered, best[1], is_one_hot)


@subroutine
def _put_in_order(hist: np.ndarray, evaluator: SplitEvaluator, keys: np.ndarray) -> int:
    """List in `keys[:, 0]` the bins of the categories that occur, by leaf weight and then by number."""
    present = 0
    for hist_bin in range(len(hist)):
        if hist_bin % BINS >= FIRST_CATEGORY_BIN and hist[hist_bin, 1]:
            sums = without_count(evaluator, (hist[hist_bin, 0], hist[hist_bin, 1]))
            bits = np.float32(free_weight(evaluator, sums)).view(np.int32)
            keys[present, 0] = (-(bits & 0x7FFFFFFF) if bits < 0 else bits) << 32 | hist_bin
            present += 1
    side = _sort(keys, present)
    for index in range(present):
        keys[index, 0] = keys[index, side] & _BIN_MASK
    return present


@subroutine
def _sort(keys: np.ndarray, count: int) -> int:
    """Merges runs from one column into the other, from the first on, and returns the one that is sorted.

    No branch depends on a key, since it could not be predicted.
    """
    side, run = 0, 1
    while run < count:
        for begin in range(0, count, 2 * run):
            middle, end = min(begin + run, count), min(begin + 2 * run, count)
            low, high = begin, middle
            for index in range(begin, end):
                lower, higher = keys[np.uint64(low), side], keys[np.uint64(min(high, end - 1)), side]
                takes_lower = (low < middle) & ((high == end) | (lower < higher))
                keys[np.uint64(index), 1 - side] = lower if takes_lower else higher
                low, high = low + takes_lower, high + (not takes_lower)
        side, run = 1 - side, 2 * run
    return side


@subroutine
def _best_set(
    hist: np.ndarray,
    ordered: np.ndarray,
    total: GradientSum,
    evaluator: SplitEvaluator,
    is_one_hot: bool,
    noise: float,
) -> BestSplit:
    best, missing = NO_SPLIT, (hist[0, 0], hist[0, 1])
    max_categories = len(ordered) if is_one_hot else min(len(ordered), evaluator.params.max_cat_threshold)
    for is_far in range(1 if is_one_hot else 2):
        left = total
        for taken in range(1, max_categories + 1):
            hist_bin, before = ordered[-taken if is_far else taken - 1], total if is_one_hot else left
            left = (before[0] - hist[hist_bin, 0], before[1] - hist[hist_bin, 1])
            score, order, sums = consider(NO_SPLIT, evaluator, left, missing, total, 2 * taken + is_far)
            if noise:
                score -= noise * chance_gain(taken, len(ordered))
            if score > best[0] or (score == best[0] and order < best[1]):
                best = (score, order, sums)
    return best


@subroutine
def _write_masks(candidates: np.ndarray, ordered: np.ndarray, order: int, is_one_hot: bool) -> None:
    for column in range(len(candidates)):
        for word in range(MASK_WORDS):
            candidates[column].mask[word] = 0
    taken = order // 4
    for index in range(max(taken - 1, 0) if is_one_hot else 0, taken):
        hist_bin = ordered[-1 - index if order & 2 else index]
        candidates[hist_bin // BINS].mask[hist_bin % BINS >> 5] |= 1 << (hist_bin & 31)
