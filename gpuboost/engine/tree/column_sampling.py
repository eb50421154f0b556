"""Chooses the features that a tree, a level and a node may split on."""

from collections.abc import Sequence

import numpy as np

from gpuboost.data.binning.bin_columns import BinColumns
from gpuboost.data.binning.category_codes import Sources
from gpuboost.data.schema import Schema
from gpuboost.engine.boosting.constraints import interaction_table, monotone_table, weight_table
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.random import hashed
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.layouts import BinColumnTables
from gpuboost.kernels.structs import AllowedFeatures, RandomStream, Tree
from gpuboost.runtime.arrays import Array

MAX_LEVELS_AHEAD = 16  # Deeper trees have most of their nodes well above their last level.
_MIN_WEIGHT = 1e-30  # Of the largest. It stands for 0, so that keys stay finite.


class ColumnSampler:
    """Applies `colsample_bytree`, `colsample_bylevel`, `colsample_bynode` and interaction constraints."""

    def __init__(
        self,
        schema: Schema,
        bin_columns: BinColumns,
        pairs: Sequence[Sources],
        params: BoostingParams,
        backend: Backend,
        key: Array,
        draws_ahead: bool = False,
    ) -> None:
        """`pairs` are the pairs of categorical features in use. They count as features after the schema's.

        With `draws_ahead`, all levels are sampled at the root, so that `needed` can tell them apart.
        """
        inputs, self._width = len(schema.features), int(bin_columns.feature[-1]) + 1
        self._backend, self._key, self._count = backend, key, inputs + len(pairs)
        self._by_tree = _fraction_of(self._count, params.colsample_bytree)
        self._by_level = _fraction_of(self._by_tree, params.colsample_bylevel)
        self._by_node = _fraction_of(self._by_level, params.colsample_bynode)
        self._levels_ahead = _levels_ahead(self._count, params) if draws_ahead else 0
        self.samples_by_tree = self._by_tree < self._count
        # Column 0 is built for every tree.
        most_columns = int(np.sort(np.bincount(bin_columns.feature))[-self._by_tree :].sum()) + 1
        self.max_columns_of_a_tree = min(most_columns, len(bin_columns))
        self.varies_by_tree = self.samples_by_tree or self._levels_ahead > 0

        def padded(by_feature: np.ndarray) -> Array:
            table = np.zeros((*by_feature.shape[:-1], self._width), by_feature.dtype)
            table[..., : by_feature.shape[-1]] = by_feature
            return backend.upload(table)

        groups = interaction_table(params.interaction_constraints, schema)
        groups = np.column_stack([groups, *(groups[:, pair].all(axis=1) for pair in pairs)])
        self._groups = padded(groups) if len(groups) else None
        self._weights = None
        if params.feature_weights:
            weights = weight_table(params.feature_weights, schema)
            weights = np.append(weights, [weights[list(pair)].min() for pair in pairs])
            self._weights = padded(np.maximum(weights / weights.max(), _MIN_WEIGHT))
        self._all, in_tree, self._in_level = padded(np.ones((3, 1, self._count), np.uint8))
        self._in_nodes, self.in_tree = self._all[:0], in_tree[0]
        # uint8 [levels, features]: the features that each level may split on, or one row for all levels.
        self.needed = (
            backend.zeros((self._levels_ahead, self._width), np.uint8) if self._levels_ahead else in_tree
        )
        categorical_columns = np.flatnonzero(bin_columns.first_category == 0).astype(np.int32)
        categories = np.zeros(inputs, np.int32)
        for feature in bin_columns.feature[categorical_columns]:
            categories[feature] = len(schema.features[feature].categories)
        self._features = AllowedFeatures(
            directions=padded(monotone_table(params.monotone_constraints, schema)),
            categories=padded(categories),
            categorical_columns=backend.upload(categorical_columns),
            in_tree=self.in_tree,
            in_node=in_tree,
            node_step=0,
        )

    def reserve(self, nodes: int) -> None:
        """Allocate the per-node masks for a level of that many nodes, if nodes can differ."""
        differs_by_node = self._by_node < self._by_level or self._groups is not None
        if differs_by_node and nodes > len(self._in_nodes):
            self._in_nodes = self._backend.zeros((nodes, self._width), np.uint8)

    def choose(
        self, tree: Tree, number: int, depth: int, pairs: int, bin_columns: BinColumnTables
    ) -> AllowedFeatures:
        """Return the allowed features for a level of the round's tree `number`."""
        allowed, nodes = self._features.in_node, self._in_nodes[: 2 * pairs]
        if self.samples_by_tree and not depth:
            self._keep(self._by_tree, self._all, allowed, "tree", number)
        if self._levels_ahead:
            for level in () if depth else range(self._levels_ahead):
                self._keep(self._by_level, allowed, self.needed[level : level + 1], "level", number, level)
            allowed = self.needed[depth : depth + 1]
        elif self._by_level < self._by_tree:
            allowed = self._keep(self._by_level, allowed, self._in_level, "level", number, depth)
        if self._by_node < self._by_level:
            allowed = self._keep(self._by_node, allowed, nodes, "node", number, depth)
        if self._groups is not None and depth:
            if allowed is not nodes:
                nodes[:] = allowed
            self._backend.forbid_interactions(tree, depth, bin_columns, self._groups, nodes)
            allowed = nodes
        return self._features._replace(in_node=allowed, node_step=self._width if allowed is nodes else 0)

    def _keep(self, count: int, offered: Array, kept: Array, *purpose: int | str) -> Array:
        random = RandomStream(self._key, hashed(*purpose))
        self._backend.sample_features(offered[0], count, random, kept, self._weights)
        return kept


def max_needed_features(count: int, params: BoostingParams) -> list[int]:
    """Return, for each row of `ColumnSampler.needed`, the most features that it and the later rows can hold.

    A level must sum the features of the levels below it too, since those subtract from its histograms.
    """
    by_tree = _fraction_of(count, params.colsample_bytree)
    by_level = _fraction_of(by_tree, params.colsample_bylevel)
    return [min(left * by_level, by_tree) for left in range(_levels_ahead(count, params), 0, -1)] or [by_tree]


def _levels_ahead(count: int, params: BoostingParams) -> int:
    by_tree = _fraction_of(count, params.colsample_bytree)
    differ = _fraction_of(by_tree, params.colsample_bylevel) < by_tree
    return params.max_depth if differ and params.max_depth <= MAX_LEVELS_AHEAD else 0


def _fraction_of(count: int, fraction: float) -> int:
    """Return that fraction of the count, in float32 like XGBoost, so that 0.29 of 100 is 29."""
    return max(1, int(np.float32(fraction) * np.float32(count)))
