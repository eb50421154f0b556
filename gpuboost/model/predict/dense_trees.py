"""Fast GPU prediction for trees with only numeric splits.

The trees' top levels are padded to complete binary trees of one depth, which a GPU traverses in shared memory
without a branch. Rows that go deeper follow a list of splits in global memory.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuboost.model.trees import LEAF, LOWEST_VALUE, Trees
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda.launch import Kernel, StridedMatrix, attribute, blocks_for

_SOURCE = Path(__file__).with_name("dense_trees.cu")
_ADD_MARGINS = {True: Kernel("add_margins", _SOURCE), False: Kernel("add_margins_of_wide", _SOURCE)}

MAX_OUTPUTS = 65_535  # The rows of a grid.
_MIN_DEPTH = 2  # For whole 16-byte words.
_MAX_DEPTH = 8  # A block's rows visit too little of a deeper level to repay loading all of it.
_MAX_FILLING = 8  # Leaves for each real node.
# Flags beside a split's place in `features`. The last two say which children are splits too.
_NEGATED, _FIRST_CONTINUES, _SECOND_CONTINUES = np.array([-(2**31), 2**30, 2**29], np.int32)
_TREES_AT_ONCE = 4  # As in the kernel.
_BATCH_BYTES, _MAX_SHARED_BYTES = 24 << 10, 112 << 10  # Two blocks share an H100's processor.


class DenseTrees(NamedTuple):
    """Complete binary trees in heap order. `dense_trees.cu` has the same layout.

    Node `i`, counted from 1, has the children `2 * i` and `2 * i + 1`. A row takes the second if its value is
    at least the threshold, so a missing value takes the first. Where that should be the right child, the two
    are swapped and the value is negated.
    """

    # int32 [trees, 3 * 2**depth]: each node's threshold and its place in `features`, with flags; and then the
    # last level's children. A child is a leaf's value, or a row of `deep_splits`.
    words: Array
    # int32 [splits, 4]: a split's threshold, its place and its two children. None if no tree goes deeper.
    deep_splits: Array
    features: Array  # int32: those that are split, the most visited first
    depth: int


def as_dense_trees(trees: Trees) -> DenseTrees | None:
    """Pad the trees' top levels to one depth. Return None if there are no trees, or they have categories."""
    if len(trees.categories) or not len(trees):
        return None
    filled_depth = (_MAX_FILLING * len(trees.left) // len(trees)).bit_length() - 1
    depth = _depth_of(trees, min(filled_depth, _MAX_DEPTH))
    is_split, roots = trees.left != LEAF, trees.roots
    visits = np.bincount(trees.feature[is_split], np.abs(trees.cover[is_split]) + 1e-30, minlength=1)
    features = np.argsort(-visits, kind="stable")
    negates = is_split & ~trees.missing_left
    positions = np.argsort(features).astype(np.int32)[np.where(is_split, trees.feature, 0)]
    places = np.where(is_split, positions, 0) | np.where(negates, _NEGATED, 0)
    children = np.stack([trees.left, trees.right], axis=1) + roots[:, None]
    children = np.where(negates[:, None], children[:, ::-1], children)
    children = np.where(is_split[:, None], children, np.arange(len(roots))[:, None])  # A leaf is repeated.
    places |= np.where(is_split[children], [_FIRST_CONTINUES, _SECOND_CONTINUES], 0).sum(
        axis=1, dtype=np.int32
    )
    splits = np.stack([_thresholds(trees, negates).view(np.int32), places], axis=1)
    as_child = np.where(is_split, is_split.cumsum(dtype=np.int32) - 1, trees.value.view(np.int32))
    levels = [trees.starts[:-1, None]] * 2  # Node 0 is never read.
    for _ in range(depth):
        levels.append(children.take(levels[-1], axis=0).reshape(len(trees), -1))
    inner = splits.take(np.hstack(levels[:-1]), axis=0).reshape(len(trees), -1)
    goes_deeper = is_split[levels[-1]].any()
    return DenseTrees(
        words=np.hstack([inner, as_child[levels[-1]]]),
        deep_splits=np.hstack([splits[is_split], as_child[children[is_split]]]) if goes_deeper else None,
        features=features[: max(np.count_nonzero(visits), 1)].astype(np.int32),
        depth=depth,
    )


def add_margins(values: Array, dense: DenseTrees, trees: range, parallel_trees: int, margins: Array) -> None:
    """Do what `traverse.add_margins` does, for dense rows. They and the trees are on a GPU."""
    tree_bytes, features = 4 * dense.words.shape[1], len(dense.features)
    batch = max(_BATCH_BYTES // tree_bytes // _TREES_AT_ONCE, 1) * _TREES_AT_ONCE
    capacity = (min(attribute("MaxSharedMemoryPerBlockOptin"), _MAX_SHARED_BYTES) - batch * tree_bytes) // 4
    threads = 512 if 512 * features <= capacity else 256  # More rows share the work of fetching each tree.
    staged = min(features, capacity // threads)
    arguments = (
        StridedMatrix.of(values),
        dense._replace(words=dense.words[trees.start : trees.stop]),
        staged,
        batch,
        len(trees) // len(margins),
        parallel_trees,
        margins,
    )
    grid, shared_bytes = (
        (blocks_for(len(values), threads), len(margins)),
        batch * tree_bytes + 4 * staged * threads,
    )
    _ADD_MARGINS[staged == features](grid, threads, *arguments, shared_bytes=shared_bytes)


def _depth_of(trees: Trees, max_depth: int) -> int:
    """Return the depth of the deepest tree, within `_MIN_DEPTH` and `max_depth`."""
    roots = nodes = trees.starts[:-1]
    for depth in range(max_depth):
        is_split = trees.left[nodes] != LEAF
        if not is_split.any():
            return max(depth, _MIN_DEPTH)
        nodes, roots = nodes[is_split], np.tile(roots[is_split], 2)
        nodes = np.concatenate([trees.left[nodes], trees.right[nodes]]) + roots
    return max_depth


def _thresholds(trees: Trees, negates: np.ndarray) -> np.ndarray:
    """Return the thresholds for the test `value >= threshold`, where some values are negated.

    No value is below `LOWEST_VALUE`, not even minus infinity, and no value is at least NaN.
    """
    is_lowest = trees.threshold <= LOWEST_VALUE
    plain = np.where(is_lowest, -np.inf, trees.threshold)
    return np.where(negates, np.nextafter(np.where(is_lowest, np.nan, -plain), np.inf), plain)
