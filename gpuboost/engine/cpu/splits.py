"""Finds thresholds and applies splits. `cuda/splits.cu` explains the choices."""

from typing import Any

import numpy as np

from gpuboost.data.lanes import BINS, LaneTables
from gpuboost.engine.cpu.loss import NO_SPLIT, consider, loss_in, make_leaf, own_slot, propose, weight
from gpuboost.engine.structures import (
    BUILDS_RIGHT,
    BUILT,
    CATEGORICAL,
    LANE_BITS,
    MASK_WORDS,
    MISSING_LEFT,
    Features,
    Level,
    Search,
    SplitParams,
    Tree,
)
from gpuboost.runtime.threads import inlined, kernel

_LANE_MASK = 2**LANE_BITS - 1


@kernel
def make_root(tree: Tree, lanes: LaneTables, search: Search, params: SplitParams) -> None:
    gradient = hessian = 0
    for cell in range(lanes.first_cell[1]):
        gradient += search.histograms[0, cell, 0]
        hessian += search.histograms[0, cell, 1]
    root = tree.nodes[0]
    root.lowest, root.highest, root.parent, root.parent_slot = (
        -params.largest_step,
        params.largest_step,
        0,
        BUILT,
    )
    make_leaf(root, (gradient, hessian), params, search.units, search.eta[0])
    if np.isnan(search.units[0] + search.units[1]):
        root.value = np.nan
    tree.level_starts[1] = 1


@inlined
def cells_of(node: Any, level: Level, in_level: int, search: Search, first: int, end: int, spare: Any) -> Any:
    """A node's histogram from cell `first` to `end`. On the last level a subtraction is left in `spare`."""
    built = search.histograms[in_level // 2, first:end]
    if node.parent_slot == BUILT:
        return built
    parent = search.parents[node.parent_slot, first:end]
    cells = (
        spare[: end - first]
        if level.is_last
        else search.histograms[own_slot(node, level, in_level), first:end]
    )
    for cell in range(end - first):
        cells[cell, 0] = parent[cell, 0] - built[cell, 0]
        cells[cell, 1] = parent[cell, 1] - built[cell, 1]
    return cells


@kernel
def find_splits(
    tree: Tree,
    level: Level,
    lanes: LaneTables,
    features: Features,
    search: Search,
    params: SplitParams,
    begin: int,
    end: int,
) -> None:
    """For the numeric ones of lanes `begin` to `end`. Every other gets a candidate of gain 0."""
    first, spare = tree.level_starts[level.depth], np.empty((BINS, 2), np.int64)
    for in_level in range(tree.level_starts[level.depth + 1] - first):
        node = tree.nodes[first + in_level]
        total, allowed = (
            (node.gradient, node.hessian),
            features.in_node[in_level if features.node_step else 0],
        )
        for lane in range(begin, end):
            candidate, feature = search.candidates[in_level, lane], lanes.feature[lane]
            candidate.gain = 0
            if lanes.first_category[lane] >= 0 or not features.in_tree[feature]:
                continue
            cells = cells_of(
                node, level, in_level, search, lanes.first_cell[lane], lanes.first_cell[lane + 1], spare
            )
            if not allowed[feature]:
                continue
            loss = loss_in(node, params, search.units, features.directions[feature])
            best, through, missing = NO_SPLIT, (0, 0), (cells[0, 0], cells[0, 1])
            for last_left in range(len(cells)):
                through = (through[0] + cells[last_left, 0], through[1] + cells[last_left, 1])
                if cells[last_left, 1]:
                    best = consider(best, loss, through, missing, total, last_left)
            propose(candidate, best, loss, total, missing[1] != 0, 0)
            candidate.bin = best[1] // 2 + 1


@kernel
def rank_candidates(search: Search, nodes: int) -> None:
    for in_level in range(nodes):
        best = 0
        for lane in range(search.candidates.shape[1]):
            bits = np.float64(search.candidates[in_level, lane].gain).view(np.int64)
            best = max(best, int(bits | _LANE_MASK) - lane if bits else 0)
        search.best_ranks[in_level] = best


@kernel
def apply_splits(
    tree: Tree, level: Level, lanes: LaneTables, features: Features, search: Search, params: SplitParams
) -> None:
    first, left = tree.level_starts[level.depth], tree.level_starts[level.depth + 1]
    for index in range(first, left):
        node, rule, rank = tree.nodes[index], tree.rules[index], search.best_ranks[index - first]
        rule.left = 0
        if not rank:
            continue
        lane = _LANE_MASK - (rank & _LANE_MASK)
        split = search.candidates[index - first, lane]
        node.gain = split.gain
        rule.left, rule.lane, rule.bin, rule.flags = left, lane, split.bin, split.flags
        _write_mask(tree.masks[index], search.candidates[index - first], lane, lanes)

        sums = (
            (split.gradient, split.hessian),
            (node.gradient - split.gradient, node.hessian - split.hessian),
        )
        loss = loss_in(node, params, search.units, features.directions[lanes.feature[lane]] * (split.bin > 1))
        middle = (weight(loss, sums[0]) + weight(loss, sums[1])) / 2
        for side in range(2):
            child, rise = tree.nodes[left + side], loss.direction * (2 * side - 1)
            child.lowest = middle if rise > 0 else node.lowest
            child.highest = middle if rise < 0 else node.highest
            is_built = side == (split.flags & BUILDS_RIGHT > 0)
            child.parent, child.parent_slot = (
                index,
                BUILT if is_built else own_slot(node, level, index - first),
            )
            make_leaf(child, sums[side], params, search.units, search.eta[0])
            tree.rules[left + side].left = 0
        left += 2
    tree.level_starts[level.depth + 2] = left


@kernel
def _write_mask(mask: np.ndarray, candidates: np.ndarray, first_lane: int, lanes: LaneTables) -> None:
    """Here a threshold gets a mask too, and missing values a bit, so that routing needs no branches."""
    split, lane = candidates[first_lane], first_lane
    if split.flags & CATEGORICAL:
        while lane < lanes.count_ and lanes.feature[lane] == lanes.feature[first_lane]:
            for word in range(MASK_WORDS):
                mask[(lane - first_lane) * MASK_WORDS + word] = candidates[lane].mask[word]
            lane += 1
    else:
        for word in range(MASK_WORDS):
            mask[word] = -1 << min(max(split.bin - 32 * word, 0), 32)
    mask[0] |= not split.flags & MISSING_LEFT
