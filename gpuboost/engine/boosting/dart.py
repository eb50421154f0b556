"""DART: each round drops some earlier trees from its gradients, and then shrinks them.

Which trees are dropped depends on the parameters alone. So finished rounds never change on their way to the
driver, which replays the drops and folds the shrinking into the leaves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from gpuboost.engine.boosting.margins import PredictionCache
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.random import hashed
from gpuboost.engine.tree.vector_leaves import VectorTree, add_tree, upload_tree
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.structs import Tree
from gpuboost.model.trees import Trees
from gpuboost.runtime.arrays import Array


@dataclass(frozen=True)
class Drop:
    """The trees that one round drops, and the weights that follow from that."""

    scales: dict[int, float]  # By dropped tree: how far it had shrunk before this round.
    factor: float  # By which each shrinks now.
    new_weight: float  # Of the round's new trees, which are grown with it in their leaves.


class DropSchedule:
    """Draws the drops of round after round, among the trees that this job grows."""

    def __init__(self, params: BoostingParams, trees_per_round: int, first_round: int) -> None:
        self.scales = np.empty(0)
        self._weights = np.empty(0)  # A tree's first weight times its scale.
        self._params, self._trees_per_round, self._first_round = params, trees_per_round, first_round

    def next(self) -> Drop:
        """Return the next round's drop, and apply it to `scales`."""
        params, number = self._params, len(self.scales) // self._trees_per_round
        dropped, eta = self._draw(self._first_round + number), params.eta_at(number)
        factor = weight = 1.0
        if len(dropped) and params.normalize_type == "forest":
            factor = weight = 1 / (1 + eta)
        elif len(dropped):
            factor, weight = len(dropped) / (len(dropped) + eta), 1 / (len(dropped) + eta)
        drop = Drop(dict(zip(dropped.tolist(), self.scales[dropped].tolist(), strict=True)), factor, weight)
        self.scales[dropped] *= factor
        self._weights[dropped] *= factor
        self.scales = np.append(self.scales, np.ones(self._trees_per_round))
        self._weights = np.append(self._weights, np.full(self._trees_per_round, weight))
        return drop

    def _draw(self, round_number: int) -> np.ndarray:
        params, count = self._params, len(self.scales)
        # Unlike a Generator's methods, the raw bits are the same in every NumPy.
        bits = np.random.PCG64(hashed("drop", params.seed, round_number) % 2**64).random_raw(count + 2)
        uniform = (np.asarray(bits) >> 11) * 2.0**-53
        if not count or uniform[0] < params.skip_drop:
            return np.empty(0, np.int64)
        weights = self._weights if params.sample_type == "weighted" else np.ones(count)
        dropped = np.flatnonzero(
            uniform[2:] < params.rate_drop * count / math.fsum(weights.tolist()) * weights
        )
        if params.one_drop and not len(dropped):
            ends = np.cumsum(weights)
            return np.searchsorted(ends[:-1], uniform[1:2] * ends[-1], side="right")
        return dropped


def apply_dart_weights(trees: Trees, params: BoostingParams, trees_per_round: int, first_round: int) -> Trees:
    """Return a job's trees with their leaves shrunk as they are after the last of their rounds."""
    if not params.uses_dart:
        return trees
    drops = DropSchedule(params, trees_per_round, first_round)
    for _ in range(len(trees) // trees_per_round):
        drops.next()
    scaled = trees.value.T * np.repeat(drops.scales, np.diff(trees.starts))  # A vector leaf is a row.
    return replace(trees, value=scaled.T.astype(np.float32, order="C"))


class Dart:
    """Takes the dropped trees out of the cached margins and puts them back, traversing no others."""

    def __init__(
        self,
        caches: Sequence[PredictionCache],
        params: BoostingParams,
        outputs: int,
        first_round: int,
        backend: Backend,
    ) -> None:
        self._pages = [page for one in caches for page in one.pages]
        self._outputs, self._params, self._backend = outputs, params, backend
        self._caches = caches
        self._drops = DropSchedule(params, params.trees_per_round(outputs), first_round)
        self._dropped_margins = [
            backend.row_array(cached.margins.shape, np.float32) for cached in self._pages
        ]
        self._trees: list[Tree | VectorTree] = []

    def begin_round(self) -> float:
        """Subtract this round's dropped trees from the margins, and return the weight of its new trees."""
        self._drop = self._drops.next()
        if self._drop.scales:
            for dropped in self._dropped_margins:
                dropped.fill(0)
            for number, scale in self._drop.scales.items():
                self._add_tree(number, scale, self._dropped_margins)
            self._add_dropped(-1.0)
        return self._drop.new_weight

    def restore(self) -> None:
        """Add the dropped trees back, shrunk, once the gradients are known."""
        if self._drop.scales:
            self._add_dropped(self._drop.factor)

    def keep(self, trees: Sequence[Tree]) -> None:
        """Keep finished trees on the device, where later rounds can drop them."""
        self._trees += [upload_tree(tree, self._backend) for tree in trees]

    def replay(self, trees: Sequence[Tree]) -> None:
        """Move the margins past rounds that were grown before.

        Margins are rounded at every drop, so only the same steps lead to the same bits.
        """
        per_round = self._params.trees_per_round(self._outputs)
        for first in range(0, len(trees), per_round):
            self.begin_round()
            self.restore()
            self.keep(trees[first : first + per_round])
            for number in range(len(self._trees) - per_round, len(self._trees)):
                self._add_tree(number, 1.0, [cached.margins for cached in self._pages])
            self._backend.wait()

    def _add_tree(self, number: int, scale: float, sums: Sequence[Array]) -> None:
        output = self._params.outputs_of_tree(number, self._outputs)
        for bins, page_sums in zip(
            chain.from_iterable(one.data.bins for one in self._caches), sums, strict=True
        ):
            add_tree(self._trees[number], bins, page_sums[output], self._backend, scale)

    def _add_dropped(self, factor: float) -> None:
        for cached, dropped in zip(self._pages, self._dropped_margins, strict=True):
            margins = cached.margins.reshape(-1)
            self._backend.apply(_add_scaled, (margins, dropped.reshape(-1), factor), (margins,))


def _add_scaled(margin: Array, dropped: Array, factor: Array) -> Array:
    return margin + dropped * factor
