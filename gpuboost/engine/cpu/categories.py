"""Finds the best set of a feature's categories. `cuda/categories.cu` explains the choices."""

import numpy as np

from gpuboost.data.lanes import BINS, FIRST_CATEGORY_BIN, PER_LANE, LaneTables
from gpuboost.engine.cpu.loss import NO_SPLIT, Best, Loss, Sum, consider, free_weight, loss_in, propose
from gpuboost.engine.cpu.splits import cells_of, nodes_in
from gpuboost.engine.structures import CATEGORICAL, MASK_WORDS, Features, Level, Search, SplitParams, Tree
from gpuboost.runtime.threads import kernel

_CELL_MASK = 2**32 - 1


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
    """For the categorical features `begin` to `end`."""
    first = tree.level_starts[level.depth]
    for lane in features.categorical_lanes[begin:end]:
        feature = lanes.feature[lane]
        if not (features.in_tree[feature] and level.first_lane <= lane < level.end_lane):
            continue
        is_one_hot = features.categories[feature] < params.max_cat_to_onehot
        end_lane = lane + (features.categories[feature] + PER_LANE - 1) // PER_LANE
        first_cell, end_cell = lanes.first_cell[lane], lanes.first_cell[end_lane]
        spare, keys = (
            np.empty((end_cell - first_cell, 2), np.int64),
            np.empty(end_cell - first_cell, np.int64),
        )
        for in_level in nodes_in(tree, level):
            node = tree.nodes[first + in_level]
            cells = cells_of(node, level, in_level, search, first_cell, end_cell, spare)
            if not features.in_node[in_level if features.node_step else 0, feature]:
                continue
            loss, total = loss_in(node, params, search.units, 0), (node.gradient, node.hessian)
            ordered = _in_order(cells, loss, keys)
            best = _best_set(cells, ordered, total, loss, is_one_hot)
            candidates = search.candidates[
                in_level - 2 * level.first_pair, lane - level.first_lane : end_lane - level.first_lane
            ]
            propose(candidates[0], best, loss, total, cells[0, 1] != 0, CATEGORICAL)
            candidates[0].bin = 0
            _write_masks(candidates, ordered, best[1], is_one_hot)


@kernel
def _in_order(cells: np.ndarray, loss: Loss, keys: np.ndarray) -> np.ndarray:
    """The cells of the categories that occur, by their leaf weight and then by their number."""
    present = 0
    for cell in range(len(cells)):
        if cell % BINS >= FIRST_CATEGORY_BIN and cells[cell, 1]:
            bits = np.float32(free_weight(loss, (cells[cell, 0], cells[cell, 1]))).view(np.int32)
            keys[present] = (-(bits & 0x7FFFFFFF) if bits < 0 else bits) << 32 | cell
            present += 1
    ordered = keys[:present]
    ordered.sort()
    for place in range(present):
        ordered[place] &= _CELL_MASK
    return ordered


@kernel
def _best_set(cells: np.ndarray, ordered: np.ndarray, total: Sum, loss: Loss, is_one_hot: bool) -> Best:
    best, missing = NO_SPLIT, (cells[0, 0], cells[0, 1])
    most = len(ordered) if is_one_hot else min(len(ordered), loss.params.max_cat_threshold)
    for is_far in range(1 if is_one_hot else 2):
        left = total
        for taken in range(1, most + 1):
            cell, before = ordered[-taken if is_far else taken - 1], total if is_one_hot else left
            left = (before[0] - cells[cell, 0], before[1] - cells[cell, 1])
            best = consider(best, loss, left, missing, total, 2 * taken + is_far)
    return best


@kernel
def _write_masks(candidates: np.ndarray, ordered: np.ndarray, order: int, is_one_hot: bool) -> None:
    for lane in range(len(candidates)):
        for word in range(MASK_WORDS):
            candidates[lane].mask[word] = 0
    taken = order // 4
    for place in range(max(taken - 1, 0) if is_one_hot else 0, taken):
        cell = ordered[-1 - place if order & 2 else place]
        candidates[cell // BINS].mask[cell % BINS >> 5] |= 1 << (cell & 31)
