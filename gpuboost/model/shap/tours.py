"""All of TreeSHAP's work that does not depend on the row."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuboost.model.trees import LEAF, Trees
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.threads import kernel

POINTS = 4  # Of the quadrature, in one pass. Paths of more than 8 features take several passes.
# A split is visited on the way to its left child, between its children, and on the way back.
DOWN, ACROSS, UP = range(3)
# A row's state at a split. It has strayed if it left the path at an earlier split on the same feature.
STRAYED, WENT_LEFT, WENT_RIGHT = range(3)
# A step's words. PLACE is level * 4 + DOWN, ACROSS or UP. EARLIER is level * 4 + the state that a row must
# have at the last split on the same feature, not to have strayed. Roots are at level 1, and all rows count
# as having gone left at level 0.
NODE, SPLIT, PLACE, EARLIER = range(4)
FACTOR, CREDIT = range(2)

_NO_EARLIER = WENT_LEFT
_MOST_SPLITS = 1 << 15  # In a tour of several trees. Its tables take 192 bytes a split and pass.


class Tour(NamedTuple):
    """Of some trees that add to one output. `contributions.cu` has the same layout."""

    steps: Array  # int32 [3 * splits, 4]
    tables: Array  # float32 [passes, splits, FACTOR or CREDIT, child, state, POINTS]
    splits: int
    passes: int
    levels: int  # Level 0 included.


def plan_tours(trees: Trees, chosen: np.ndarray, features: int) -> Iterator[tuple[Tour, float]]:
    """Each with the sum of its trees' mean values."""
    sizes = np.diff(trees.starts) // 2  # The splits, unless some were pruned.
    for group in np.split(chosen, np.flatnonzero(np.diff(np.cumsum(sizes[chosen]) // _MOST_SPLITS)) + 1):
        most = int(sizes[group].sum())
        steps, edges = np.empty((3 * most, 4), np.int32), np.empty((most, 2, 3))
        nodes = (trees.left, trees.right, trees.feature, trees.cover, trees.value)
        splits, levels, width, mean = _lay_out(trees.starts[group], *nodes, features, steps, edges)
        passes = -(-width // (2 * POINTS))
        tables = np.empty((passes, splits, 2, 2, 3, POINTS), np.float32)
        if splits:
            _fill_tables(edges, *_quadrature(passes), tables)
        yield Tour(steps[: 3 * splits], tables, splits, passes, levels), mean


@cache
def _quadrature(passes: int) -> tuple[np.ndarray, np.ndarray]:
    points, weights = np.polynomial.legendre.leggauss(passes * POINTS)
    return ((points + 1) / 2).reshape(passes, POINTS), (weights / 2).reshape(passes, POINTS)


@kernel
def _lay_out(
    roots: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    feature: np.ndarray,
    cover: np.ndarray,
    value: np.ndarray,
    features: int,
    steps: np.ndarray,
    edges: np.ndarray,
) -> tuple[int, int, int, float]:
    """Return the splits, the levels, the most features on a path, and the sum of the trees' means.

    `edges[split, child]` gets the child's share of the cover, the z of the split's feature above the split,
    and the child's value if it is a leaf, else 1.
    """
    path = np.zeros((len(edges) + 2, 4), np.int32)  # The next step at each level.
    reach = np.ones(len(path))  # The share of the root's cover.
    last_split = np.full(features, _NO_EARLIER, np.int32)
    count, splits, levels, width, widest, mean = 0, 0, 1, 0, 0, 0.0
    for root in roots:
        level = int(left[root] != LEAF)
        mean += 0.0 if level else value[root]
        path[1, NODE], path[1, PLACE] = root, 4 + DOWN
        while level:
            node, visit = path[level, NODE], path[level, PLACE] & 3
            if visit == DOWN:
                path[level, SPLIT], path[level, EARLIER] = splits, last_split[feature[node]]
                width += path[level, EARLIER] == _NO_EARLIER
                splits, levels, widest = splits + 1, max(levels, level + 1), max(widest, width)
            split, earlier = path[level, SPLIT], path[level, EARLIER]
            for word in range(4):
                steps[count, word] = path[level, word]
            count += 1
            if visit == UP:
                last_split[feature[node]] = earlier
                width -= earlier == _NO_EARLIER
                level -= 1
                continue

            path[level, PLACE] += 1
            last_split[feature[node]] = level * 4 + WENT_LEFT + visit
            child = root + (left[node] if visit == DOWN else right[node])
            share = _share(cover[child], cover[root + left[node]], cover[root + right[node]])
            above = 1.0
            if earlier != _NO_EARLIER:
                edge = path[earlier >> 2, SPLIT], (earlier & 3) - WENT_LEFT
                above = edges[edge[0], edge[1], 0] * edges[edge[0], edge[1], 1]
            edges[split, visit, 0], edges[split, visit, 1] = share, above
            edges[split, visit, 2] = value[child] if left[child] == LEAF else 1.0
            if left[child] == LEAF:
                mean += reach[level] * share * value[child]
            else:
                level += 1
                path[level, NODE], path[level, PLACE] = child, level * 4 + DOWN
                reach[level] = reach[level - 1] * share
    return splits, levels, widest, mean


@kernel
def _share(own: float, left: float, right: float) -> float:
    """Where no row was seen, the children count alike."""
    total = np.float64(left) + right
    return own / total if total > 0 and min(left, right) >= 0 else 0.5


@kernel
def _fill_tables(edges: np.ndarray, points: np.ndarray, weights: np.ndarray, tables: np.ndarray) -> None:
    """FACTOR is the new f over the old. CREDIT is the new (o - z) / f less the old, times the weight."""
    for index in range(len(tables)):
        for split in range(tables.shape[1]):
            table = tables[index, split]
            for child in range(2):
                share, above, scale = edges[split, child, 0], edges[split, child, 1], edges[split, child, 2]
                follows, leaves, z = WENT_LEFT + child, WENT_RIGHT - child, above * share
                for point in range(POINTS):
                    t, weight = points[index, point], weights[index, point]
                    old, new = above + (1 - above) * t, z + (1 - z) * t
                    table[FACTOR, child, STRAYED, point] = scale * share
                    table[FACTOR, child, follows, point] = scale * new / old
                    table[FACTOR, child, leaves, point] = scale * z * (1 - t) / old
                    table[CREDIT, child, STRAYED, point] = 0
                    table[CREDIT, child, follows, point] = weight * ((1 - z) / new - (1 - above) / old)
                    table[CREDIT, child, leaves, point] = weight * (-1 / (1 - t) - (1 - above) / old)
