"""CPU kernels that create a tree's nodes from its splits. `cuda/apply_splits.cu` explains the choices."""

import numpy as np

from gpuboost.kernels.cpu.gain import column_of, evaluator_for, make_leaf, slot_of, weight, without_count
from gpuboost.kernels.layouts import BinColumnTables
from gpuboost.kernels.structs import (
    BUILDS_RIGHT,
    BUILT,
    CATEGORICAL,
    MASK_WORDS,
    MISSING_LEFT,
    AllowedFeatures,
    Level,
    SplitBuffers,
    SplitParams,
    Tree,
)
from gpuboost.runtime.cpu.threads import no_alloc_kernel, subroutine


@no_alloc_kernel
def make_root(tree: Tree, bin_columns: BinColumnTables, buffers: SplitBuffers, params: SplitParams) -> None:
    """Create the root from the sum of the first column's histogram."""
    gradient = hessian = 0
    for hist_bin in range(bin_columns.first_bin[1]):
        gradient += buffers.histograms[0, hist_bin, 0]
        hessian += buffers.histograms[0, hist_bin, 1]
    root = tree.nodes[0]
    root.lower_bound, root.upper_bound, root.parent, root.parent_slot = (
        -params.max_delta_step,
        params.max_delta_step,
        0,
        BUILT,
    )
    make_leaf(root, (gradient, hessian), params, buffers.units, buffers.eta[0])
    if np.isnan(buffers.units[0] + buffers.units[1]):
        root.value = np.nan
    tree.level_starts[1] = 1


@no_alloc_kernel
def apply_splits(
    tree: Tree,
    level: Level,
    bin_columns: BinColumnTables,
    features: AllowedFeatures,
    buffers: SplitBuffers,
    params: SplitParams,
) -> None:
    """Split each node of the level that has a split key, and create its children."""
    first, left = tree.level_starts[level.depth], tree.level_starts[level.depth + 1]
    for index in range(first, left):
        node, condition, split_key = (
            tree.nodes[index],
            tree.conditions[index],
            buffers.best_split_keys[index - first],
        )
        condition.left = 0
        if not split_key:
            continue
        column, buffers.best_split_keys[index - first] = column_of(split_key), 0
        parts = (
            buffers.best_splits[index - first]
            if len(buffers.best_splits)
            else buffers.candidates[index - first, column:]
        )
        split = parts[0]
        node.gain = split.gain
        condition.left, condition.column, condition.bin, condition.flags = (
            left,
            column,
            split.bin,
            split.flags,
        )
        _write_mask(tree.masks[index], parts, column, bin_columns)

        sums = (
            (split.gradient, split.hessian),
            (node.gradient - split.gradient, node.hessian - split.hessian),
        )
        # Bin 1 parts the missing values from all others, which no monotone constraint orders.
        direction = features.directions[bin_columns.feature[column]] if split.bin > 1 else 0
        evaluator = evaluator_for(node, params, buffers.units, direction)
        left_weight = weight(evaluator, without_count(evaluator, sums[0]))
        middle = (left_weight + weight(evaluator, without_count(evaluator, sums[1]))) / 2
        for side in range(2):
            child, rise = tree.nodes[left + side], evaluator.direction * (2 * side - 1)
            child.lower_bound = middle if rise > 0 else node.lower_bound
            child.upper_bound = middle if rise < 0 else node.upper_bound
            is_built = side == (split.flags & BUILDS_RIGHT > 0)
            slot = slot_of(node, level, index - first) if level.keep_histograms else 0
            child.parent, child.parent_slot = index, BUILT if is_built else slot
            make_leaf(child, sums[side], params, buffers.units, buffers.eta[0])
            tree.conditions[left + side].left = 0
        left += 2
    tree.level_starts[level.depth + 2] = left


@subroutine
def _write_mask(mask: np.ndarray, parts: np.ndarray, first_column: int, bin_columns: BinColumnTables) -> None:
    """Mark the bins that go right. Thresholds and missing values are in it too, so partitioning needs no
    branches.
    """
    split, column = parts[0], first_column
    if split.flags & CATEGORICAL:
        while (
            column < bin_columns.count_
            and bin_columns.feature[column] == bin_columns.feature[first_column]
            and bin_columns.first_category[column] >= 0
        ):
            for word in range(MASK_WORDS):
                mask[(column - first_column) * MASK_WORDS + word] = parts[column - first_column].mask[word]
            column += 1
    else:
        for word in range(MASK_WORDS):
            mask[word] = -1 << min(max(split.bin - 32 * word, 0), 32)
    mask[0] |= not split.flags & MISSING_LEFT
