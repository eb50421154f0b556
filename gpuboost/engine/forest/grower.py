"""Grows a batch of a forest's trees together: each step evaluates and splits all their open nodes."""

from dataclasses import dataclass, field

import numpy as np

from gpuboost.engine.forest.splitter import SampledBatch, Splitter
from gpuboost.engine.tree.max_leaves import best_first
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.forest_structs import (
    ANY_SPLIT,
    CONSTANT,
    DEPTH,
    KEY,
    LEFT_SUMS,
    MASK,
    NODE,
    NOWHERE,
    SPLIT_KEY,
    SUMS,
    TREE,
    TRIED,
)
from gpuboost.runtime.arrays import Array

_KEY_FACTOR = 0x5851F42D4C957F2D


@dataclass(frozen=True)
class GrowthLimits:
    """The conditions under which a forest's nodes stop being split."""

    features: int  # The number that the data has.
    depth: int | None
    leaves: int | None
    min_split_rows: int
    has_categories: bool


@dataclass
class GrownTrees:
    """The nodes of a grown batch, on the device, as one array for each step.

    Nodes are numbered over the whole batch: the roots, and then two for each split.
    """

    trees: list[Array]  # int64 [nodes]
    sums: list[Array]  # int64 [nodes, statistics]
    parents: list[Array] = field(default_factory=list)  # int64 [splits]
    splits: list[Array] = field(default_factory=list)  # The first fields of their candidates.
    is_chosen: np.ndarray | None = None  # By node, if there is a leaf limit: whether its split stays.


class _LeafLimit:
    """Enforces `max_leaf_nodes`: a split is made if best-first growth reaches it among those known."""

    def __init__(self, leaves: int, trees: int) -> None:
        self._max_splits, self._roots = leaves - 1, np.arange(trees).reshape(-1, 1)
        self._split_keys, self._lefts = np.zeros((2, trees), np.int64)
        self.is_chosen = np.zeros(trees, bool)

    def admit(self, nodes: np.ndarray, split_keys: np.ndarray) -> np.ndarray:
        """Record the nodes' split keys, and return which of the nodes are to be split."""
        self._split_keys[nodes] = np.where(split_keys >= ANY_SPLIT, split_keys, 0)
        is_chosen = best_first(self._split_keys, self._lefts, self._max_splits, self._roots)
        admitted = nodes[is_chosen[nodes]]
        self._lefts[admitted] = len(self._lefts) + 2 * np.arange(len(admitted))
        self._split_keys, self._lefts, self.is_chosen = (
            np.pad(array, (0, 2 * len(admitted))) for array in (self._split_keys, self._lefts, is_chosen)
        )
        return is_chosen[nodes]


class ForestGrower:
    """Grows the trees of a batch level by level, until no node is open."""

    def __init__(self, splitter: Splitter, limits: GrowthLimits, backend: Backend) -> None:
        self._splitter, self._limits, self._backend = splitter, limits, backend
        self._sides = backend.upload(np.array([1, 2], np.int64))

    def grow(
        self, batch: SampledBatch, keys: np.ndarray, sums: np.ndarray, has_weight: np.ndarray
    ) -> GrownTrees:
        """Grow one tree for each root. `keys`, `sums` and `has_weight` are by root."""
        backend, numbers = self._backend, np.arange(len(keys))
        roots = np.zeros((len(keys), SUMS + sums.shape[1]), np.int64)
        roots[:, NODE], roots[:, TREE], roots[:, KEY], roots[:, SUMS:] = numbers, numbers, keys, sums
        grown = GrownTrees([backend.upload(numbers)], [backend.upload(sums)])
        is_open = self._is_open(roots, batch) & has_weight
        successors = np.where(is_open, np.cumsum(is_open) - 1, NOWHERE).repeat(2).reshape(-1, 2)
        splits = backend.zeros((len(roots), LEFT_SUMS), np.int64)
        frontier, successors = backend.upload(roots[is_open]), backend.upload(successors)
        limit = _LeafLimit(self._limits.leaves, len(roots)) if self._limits.leaves else None
        while len(frontier):
            for bins, sample in batch.pages():
                self._backend.partition_forest_rows(bins, sample, splits, successors)
            splits = self._splitter.best_splits(frontier, batch)
            is_split = splits[:, SPLIT_KEY] >= ANY_SPLIT
            if limit:
                fields = (backend.download(one.copy()) for one in (frontier[:, NODE], splits[:, SPLIT_KEY]))
                is_split = backend.upload(limit.admit(*fields))
            frontier, successors = self._advance(frontier, splits, is_split, batch, grown)
        grown.is_chosen = limit.is_chosen if limit else None
        return grown

    def _advance(
        self, frontier: Array, splits: Array, is_split: Array, batch: SampledBatch, grown: GrownTrees
    ) -> tuple[Array, Array]:
        """Return the next frontier, and the places in it of each node's two sides."""
        xp, split_nodes = self._backend.xp, self._backend.xp.flatnonzero(is_split)
        sides = xp.empty((len(frontier), 2, frontier.shape[1]), np.int64)
        sides[:] = frontier[:, None]
        # As in scikit-learn, a node whose features were all constant is not given up: it draws others.
        sides[:, 0, TRIED] += self._splitter.shape.features
        is_open = xp.zeros((len(frontier), 2), bool)
        is_open[:, 0] = (splits[:, SPLIT_KEY] == CONSTANT) & (sides[:, 0, TRIED] < self._limits.features)
        if len(split_nodes):
            sides[split_nodes] = children = self._split(sides[split_nodes], splits[split_nodes], grown)
            is_open[split_nodes] = self._is_open(children, batch)
        successors, open_sides = xp.full(is_open.size, NOWHERE, np.int64), xp.flatnonzero(is_open)
        successors[open_sides] = xp.arange(len(open_sides))
        return sides.reshape(is_open.size, -1)[open_sides], successors.reshape(-1, 2)

    def _split(self, children: Array, splits: Array, grown: GrownTrees) -> Array:
        """Turn two copies of each parent into its children, and record the splits."""
        first = sum(map(len, grown.trees))
        grown.parents.append(children[:, 0, NODE].copy())
        grown.splits.append(splits[:, : LEFT_SUMS if self._limits.has_categories else MASK + 1].copy())
        children[:, :, NODE] = self._backend.xp.arange(first, first + 2 * len(splits)).reshape(-1, 2)
        children[:, :, KEY] = children[:, :, KEY] * _KEY_FACTOR + self._sides
        children[:, :, DEPTH] += 1
        children[:, :, TRIED] = 0
        children[:, 0, SUMS:] = splits[:, LEFT_SUMS:]
        children[:, 1, SUMS:] -= splits[:, LEFT_SUMS:]
        grown.trees.append(children[:, :, TREE].flatten())
        grown.sums.append(children[:, :, SUMS:].copy().reshape(2 * len(splits), -1))
        return children

    def _is_open(self, nodes: Array, batch: SampledBatch) -> Array:
        is_open = nodes[..., SUMS] >= self._limits.min_split_rows
        if self._limits.depth:
            is_open &= nodes[..., DEPTH] < self._limits.depth
        if batch.statistics.has_classes:
            is_open &= (nodes[..., SUMS + 1 :] > 0).sum(axis=-1) > 1
        return is_open
