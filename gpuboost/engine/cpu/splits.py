"""Finds and applies splits. `cuda/splits.cu` explains the choices, and breaks ties in the same way."""

from typing import TypeAlias

import numpy as np

from gpuboost.data.lanes import BINS, FIRST_CATEGORY_BIN, LaneTables
from gpuboost.engine.cpu.loss import Loss, leaf_score, make_leaf, split_score, weight
from gpuboost.engine.structures import (
    BUILDS_RIGHT,
    CATEGORICAL,
    GAIN_NOISE,
    LANE_BITS,
    MASK_WORDS,
    MISSING_LEFT,
    Level,
    Search,
    SplitParams,
    Tree,
)
from gpuboost.runtime.threads import kernel

Sum: TypeAlias = tuple[int, int]
Best: TypeAlias = tuple[float, int, Sum]  # Score, order, and the left child's sums.

_LANE_MASK = 2**LANE_BITS - 1


@kernel
def find_splits(
    tree: Tree, level: Level, lanes: LaneTables, search: Search, params: SplitParams, begin: int, end: int
) -> None:
    """For lanes `begin` to `end`. A lane with no split gets a candidate of gain 0."""
    loss = Loss(params, search.units[0], search.units[1])
    keys, sorted_bins = np.empty(BINS, np.float32), np.empty(BINS, np.int64)
    first = tree.level_starts[level.depth]
    for in_level in range(tree.level_starts[level.depth + 1] - first):
        node, built = tree.nodes[first + in_level], level.first_slot + in_level // 2
        for lane in range(begin, end):
            cells = search.histograms[node.slot, lanes.first_cell[lane] : lanes.first_cell[lane + 1]]
            if node.slot != built:
                _subtract(cells, search.histograms[built, lanes.first_cell[lane] :])
            total = (node.gradient, node.hessian) if level.depth else _total(cells)
            if level.depth == 0 and lane == 0:
                make_leaf(node, loss, total[0], total[1], 0)

            candidate = search.candidates[in_level, lane]
            if lanes.first_category[lane] >= 0:
                present = _sort_categories(cells, loss, keys, sorted_bins)
                score, order, left = _best_categories(cells, sorted_bins[:present], total, loss)
                _write_mask(candidate.mask, sorted_bins[:present], order)
                candidate.bin, candidate.flags = 0, CATEGORICAL
            else:
                score, order, left = _best_threshold(cells, total, loss)
                candidate.bin, candidate.flags = order // 2 + 1, 0
            unsplit = leaf_score(loss, total[0], total[1])
            gain = score - unsplit
            candidate.gain = (
                gain if score > 0 and gain > unsplit * GAIN_NOISE and gain >= params.gamma else 0.0
            )
            candidate.gradient, candidate.hessian = left
            left_is_heavier = 2 * left[1] >= total[1]
            missing_left = order % 2 == 0 if cells[0, 1] else left_is_heavier
            candidate.flags += missing_left * MISSING_LEFT + left_is_heavier * BUILDS_RIGHT


@kernel
def apply_splits(tree: Tree, level: Level, search: Search, params: SplitParams) -> None:
    loss = Loss(params, search.units[0], search.units[1])
    first, first_child = tree.level_starts[level.depth], tree.level_starts[level.depth + 1]
    left = first_child
    for index in range(first, first_child):
        node, rule = tree.nodes[index], tree.rules[index]
        lane = _best_lane(search.candidates[index - first])
        split = search.candidates[index - first, lane]
        rule.left = 0
        if split.gain == 0:
            continue
        node.gain = split.gain
        rule.left, rule.lane, rule.bin, rule.flags = left, lane, split.bin, split.flags
        # Here every split gets a whole mask, so that routing needs no branches.
        for word in range(MASK_WORDS):
            from_threshold = -1 << min(max(split.bin - 32 * word, 0), 32)
            tree.masks[index, word] = split.mask[word] if split.flags & CATEGORICAL else from_threshold
        tree.masks[index, 0] |= not split.flags & MISSING_LEFT
        new_slot = level.next_first_slot + (left - first_child) // 2
        builds_right = split.flags & BUILDS_RIGHT
        right_sum = (node.gradient - split.gradient, node.hessian - split.hessian)
        make_leaf(
            tree.nodes[left], loss, split.gradient, split.hessian, node.slot if builds_right else new_slot
        )
        make_leaf(
            tree.nodes[left + 1], loss, right_sum[0], right_sum[1], new_slot if builds_right else node.slot
        )
        tree.rules[left].left = tree.rules[left + 1].left = 0
        left += 2
    tree.level_starts[level.depth + 2] = left


@kernel
def _best_lane(candidates: np.ndarray) -> int:
    best_rank = 0
    for lane in range(len(candidates)):
        rank = (np.float64(candidates[lane].gain).view(np.int64) | _LANE_MASK) - lane
        best_rank = max(best_rank, int(rank))
    return _LANE_MASK - (best_rank & _LANE_MASK)


@kernel
def _subtract(cells: np.ndarray, sibling: np.ndarray) -> None:
    for cell in range(len(cells)):
        cells[cell, 0] -= sibling[cell, 0]
        cells[cell, 1] -= sibling[cell, 1]


@kernel
def _total(cells: np.ndarray) -> Sum:
    gradient = hessian = 0
    for cell in range(len(cells)):
        gradient += cells[cell, 0]
        hessian += cells[cell, 1]
    return gradient, hessian


@kernel
def _consider(best: Best, loss: Loss, left_with_missing: Sum, missing: Sum, total: Sum, choice: int) -> Best:
    left = left_with_missing
    for order in range(2 * choice, 2 * choice + (2 if missing[1] else 1)):
        score = split_score(loss, left, total)
        if score > best[0] or (score == best[0] and order < best[1]):
            best = (score, order, left)
        left = (left[0] - missing[0], left[1] - missing[1])
    return best


@kernel
def _best_threshold(cells: np.ndarray, total: Sum, loss: Loss) -> Best:
    best, through, missing = (0.0, 0, (0, 0)), (0, 0), (cells[0, 0], cells[0, 1])
    for last_left in range(len(cells)):
        through = (through[0] + cells[last_left, 0], through[1] + cells[last_left, 1])
        if cells[last_left, 1]:
            best = _consider(best, loss, through, missing, total, last_left)
    return best


@kernel
def _sort_categories(cells: np.ndarray, loss: Loss, keys: np.ndarray, sorted_bins: np.ndarray) -> int:
    present = 0
    for category in range(FIRST_CATEGORY_BIN, len(cells)):
        if not cells[category, 1]:
            continue
        key, place = np.float32(weight(loss, cells[category, 0], cells[category, 1])), present
        while place and keys[place - 1] > key:
            keys[place], sorted_bins[place] = keys[place - 1], sorted_bins[place - 1]
            place -= 1
        keys[place], sorted_bins[place] = key, category
        present += 1
    return present


@kernel
def _best_categories(cells: np.ndarray, sorted_bins: np.ndarray, total: Sum, loss: Loss) -> Best:
    best, before, missing = (0.0, 0, (0, 0)), (0, 0), (cells[0, 0], cells[0, 1])
    not_categories = (missing[0] + cells[1, 0], missing[1] + cells[1, 1])
    for place in range(len(sorted_bins)):
        through = (before[0] + cells[sorted_bins[place], 0], before[1] + cells[sorted_bins[place], 1])
        near, far = place + 1, len(sorted_bins) - place
        if near <= loss.params.max_cat_threshold:
            best = _consider(
                best, loss, (total[0] - through[0], total[1] - through[1]), missing, total, 2 * near
            )
        if far <= loss.params.max_cat_threshold:
            left = (not_categories[0] + before[0], not_categories[1] + before[1])
            best = _consider(best, loss, left, missing, total, 2 * far + 1)
        before = through
    return best


@kernel
def _write_mask(mask: np.ndarray, sorted_bins: np.ndarray, order: int) -> None:
    chosen = order // 4
    begin = len(sorted_bins) - chosen if order & 2 else 0
    for word in range(MASK_WORDS):
        mask[word] = 0
    for place in range(begin, begin + chosen):
        mask[sorted_bins[place] >> 5] |= 1 << (sorted_bins[place] & 31)
