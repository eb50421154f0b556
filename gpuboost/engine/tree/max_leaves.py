"""Implements `max_leaves`: finds the tree that best-first growth would give, but a level at a time.

Splitting one leaf at a time would keep a GPU waiting. Instead, after each level is evaluated, best-first
growth is simulated over the splits known so far. A split that it does not reach can never be reached, since
later splits only push it back. One that it reaches is made, and is pruned if later splits displace it.

A node's floor is the lowest priority on its path from the root. Best-first growth splits nodes in descending
order of their floors, so a heap is needed only where the limit falls among equal floors.
"""

import heapq

import numpy as np

from gpuboost.kernels.structs import COLUMN_BITS, Tree
from gpuboost.runtime.cpu.threads import kernel


class LeafLimit:
    """The simulation of best-first growth for one tree."""

    def __init__(self, leaves: int, by_gain: bool) -> None:
        self._splits, self._by_gain = leaves - 1, by_gain
        # By node; 0 if it has no split, or no children.
        self._priorities = self._lefts = np.empty(0, np.int64)
        self._parent_floors = np.array([np.iinfo(np.int64).max])  # Also for the next level's nodes.
        self._chosen = np.empty(0, bool)

    def admit(self, split_keys: np.ndarray) -> int:
        """Clear the keys of the level's splits that are not to be made, and return how many were cleared."""
        first, end = len(self._lefts), len(self._lefts) + len(split_keys)
        # Equal merits are taken in the order of their nodes, which is depthwise.
        priorities = split_keys >> COLUMN_BITS if self._by_gain else split_keys > 0
        self._priorities = np.concatenate([self._priorities, priorities])
        self._lefts = np.concatenate([self._lefts, np.zeros(len(split_keys), np.int64)])
        floors = np.minimum(self._priorities, self._parent_floors)
        self._chosen = self._choose(floors)
        admitted = first + self._chosen[first:].nonzero()[0]
        self._lefts[admitted] = np.arange(end, end + 2 * len(admitted), 2)
        self._parent_floors = np.concatenate([self._parent_floors, floors[admitted].repeat(2)])
        refused = int(np.count_nonzero(split_keys)) - len(admitted)
        split_keys *= self._chosen[first:]
        return refused

    def leaf_ancestors(self, size: int) -> np.ndarray:
        """Return for each node itself or, if it will be pruned, the leaf above it that takes its rows."""
        return _leaf_ancestors(self._lefts, self._chosen, size)

    def _choose(self, floors: np.ndarray) -> np.ndarray:
        """Return a mask of the nodes that best-first growth splits."""
        left_out = len(floors) - self._splits
        cutoff = np.partition(floors, left_out - 1)[left_out - 1] if left_out > 0 else 0
        chosen = floors > cutoff
        if cutoff and (remaining := self._splits - int(np.count_nonzero(chosen))):
            tied_roots = np.flatnonzero((floors == cutoff) & (self._parent_floors > cutoff))
            chosen |= best_first(self._priorities, self._lefts, remaining, tied_roots[None])
        return chosen


def prune(tree: Tree, leaf_ancestors: np.ndarray) -> Tree:
    """Return the tree without the nodes that lie below a leaf."""
    kept = np.flatnonzero(leaf_ancestors == np.arange(len(leaf_ancestors)))
    numbers = np.zeros(len(leaf_ancestors), np.int32)  # 0 if pruned, which makes the parent a leaf.
    numbers[kept] = np.arange(len(kept))
    # Indexing would copy records field by field.
    nodes, conditions, masks = (one.take(kept, axis=0) for one in (tree.nodes, tree.conditions, tree.masks))
    conditions["left"] = numbers.take(conditions["left"])
    leaves = np.flatnonzero(conditions["left"] == 0)
    conditions.view(np.int64)[leaves] = nodes["gain"][leaves] = 0
    return tree._replace(nodes=nodes, conditions=conditions, masks=masks)


@kernel
def best_first(priorities: np.ndarray, lefts: np.ndarray, splits: int, starts: np.ndarray) -> np.ndarray:
    """Return a mask of the nodes that best-first growth splits, `splits` in each tree.

    `starts` is `[trees, leaves]`: the leaves that each tree grows from, best first.
    """
    chosen = np.zeros(len(priorities), np.bool_)
    for leaves in starts:
        heap, remaining = [(-priorities[leaf], leaf) for leaf in leaves], splits
        while remaining and heap and heap[0][0]:
            node = heapq.heappop(heap)[1]
            chosen[node] = True
            remaining -= 1
            if lefts[node]:
                for child in range(lefts[node], lefts[node] + 2):
                    heapq.heappush(heap, (-priorities[child], child))
    return chosen


@kernel
def _leaf_ancestors(lefts: np.ndarray, chosen: np.ndarray, size: int) -> np.ndarray:
    leaf_ancestors = np.arange(size)
    for node in range(len(lefts)):
        if lefts[node] and not chosen[node]:
            leaf_ancestors[lefts[node]] = leaf_ancestors[lefts[node] + 1] = leaf_ancestors[node]
    return leaf_ancestors
