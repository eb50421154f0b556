"""Exports a forest's grown trees in the model's format, and averages them into an ensemble.

The export runs on the device, since a deep tree has too many nodes for the host. With scalar leaves, a tree
is written once for each output. A class's copy ends wherever the class has no rows, which keeps most copies
small. With vector leaves there is a single copy.
"""

from dataclasses import replace

import numpy as np

from gpuboost.data.binning.bin_columns import NUMERIC, BinColumns
from gpuboost.engine.forest.grower import GrownTrees
from gpuboost.engine.forest.splitter import SampledBatch
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.forest_structs import ANY_SPLIT, BIN, COLUMN, LEFT_SUMS, MASK, SPLIT_KEY
from gpuboost.kernels.layouts import BINS, FIRST_CATEGORY_BIN
from gpuboost.model.ensemble import FOREST_OBJECTIVE, Ensemble
from gpuboost.model.trees import LEAF, LOWEST_VALUE, NODE_FIELDS, Trees
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cpu.threads import Threads, available_cores

_FLOAT32 = np.finfo(np.float32)
_SETS_AT_ONCE = 1024  # Of categories. Each is unpacked to a byte a bin.


class ForestExporter:
    """Converts the nodes of a grown batch to `Trees`, and their bins to thresholds and categories."""

    def __init__(self, columns: BinColumns, backend: Backend, has_vector_leaves: bool) -> None:
        self._columns, self._backend, self._xp = columns, backend, backend.xp
        self._has_vector_leaves = has_vector_leaves
        thresholds = np.zeros((len(columns), BINS), np.float32)
        thresholds[:, 1], thresholds[:, 2:] = LOWEST_VALUE, columns.cuts[:, :-2]
        self._threshold_bits = backend.upload(thresholds.view(np.int32).ravel())
        self._features = backend.upload(columns.feature)
        self._has_categories = bool((columns.first_category != NUMERIC).any())

    def export(self, grown: GrownTrees, batch: SampledBatch) -> Trees:
        """Return the batch tree by tree, and within a tree copy by copy. It empties `grown`."""
        xp, roots = self._xp, len(grown.trees[0])
        tree = self._concatenate(grown.trees)
        parents = self._concatenate([xp.empty(0, np.int64), *grown.parents])
        candidates = self._concatenate(grown.splits or [xp.empty((0, LEFT_SUMS), np.int64)])
        means, cover = self._means(self._concatenate(grown.sums) * batch.criterion.factors[tree], batch)
        is_split = self._is_split(parents, means, grown, batch)
        copies, starts = self._copies(tree, parents, is_split, roots)
        inner, splits, left = self._links(copies, starts, parents, is_split, roots)

        def by_copy(of_inner: Array, in_leaves: int) -> np.ndarray:
            values = xp.full(len(copies), in_leaves, of_inner.dtype)
            values[inner] = of_inner
            return self._backend.download(values)

        conditions = self._conditions(candidates, is_split.sum(axis=1)[parents])
        arrays = {name: by_copy(values[splits], 0) for name, values in conditions.items()}
        arrays["threshold"] = arrays["threshold"].view(np.float32)
        if self._has_vector_leaves:  # Their cover is a sum over the outputs.
            value, cover = self._float32(means)[copies], cover * means.shape[1]
        else:
            value = self._float32(means.ravel()[copies])
        return Trees(
            starts=self._backend.download(starts),
            left=by_copy(left, LEAF),
            right=by_copy(left + 1, LEAF),
            value=self._backend.download(value),
            cover=self._backend.download(self._float32(cover)[copies // is_split.shape[1]]),
            **arrays,
            **self._categories(candidates, splits, inner, len(copies)),
        )

    def _concatenate(self, parts: list[Array]) -> Array:
        """Concatenate the parts, and empty the list to free them."""
        whole = self._xp.concatenate(parts)
        parts.clear()
        return whole

    def _means(self, sums: Array, batch: SampledBatch) -> tuple[Array, Array]:
        """Return each node's mean for each output, and its weight."""
        weight, amounts = sums[:, 1].copy(), sums[:, 2:]
        if batch.statistics.has_classes:
            for statistic in range(2, sums.shape[1]):  # A reduction would add in each device's own order.
                weight += sums[:, statistic]
            amounts = amounts if sums.shape[1] == 3 else sums[:, 1:]  # Of two classes, just the second.
        return amounts / weight[:, None], weight

    def _is_split(self, parents: Array, means: Array, grown: GrownTrees, batch: SampledBatch) -> Array:
        """Return which nodes are split in each copy of their tree, as bool `[nodes, copies]`."""
        is_split = self._xp.zeros((len(means), 1) if self._has_vector_leaves else means.shape, bool)
        is_split[parents] = True
        if grown.is_chosen is not None:
            is_split &= self._backend.upload(grown.is_chosen)[:, None]
        if batch.statistics.has_classes and is_split.shape[1] > 1:
            is_split &= means > 0
        return is_split

    def _copies(self, tree: Array, parents: Array, is_split: Array, roots: int) -> tuple[Array, Array]:
        """Return the model's nodes in order, each as `node * outputs + output`, and where trees start."""
        xp, outputs = self._xp, is_split.shape[1]
        is_kept = xp.ones(is_split.shape, bool)
        is_kept[roots::2] = is_kept[roots + 1 :: 2] = is_split[parents]
        copies = xp.flatnonzero(is_kept)
        copy_tree = (tree[copies // outputs] * outputs + copies % outputs).astype(np.int32)
        order = xp.argsort(copy_tree, kind="stable")
        return copies[order], xp.searchsorted(
            copy_tree[order], xp.arange(roots * outputs + 1, dtype=np.int32)
        )

    def _links(
        self, copies: Array, starts: Array, parents: Array, is_split: Array, roots: int
    ) -> tuple[Array, Array, Array]:
        """Return, for the copies that are split, their places, their splits and their left children."""
        xp, (nodes, outputs) = self._xp, is_split.shape
        split_of, places = xp.empty(nodes, np.int64), xp.empty(is_split.size, np.int64)
        split_of[parents], places[copies] = xp.arange(len(parents)), xp.arange(len(copies))
        inner = xp.flatnonzero(is_split.ravel()[copies])
        splits = split_of[copies[inner] // outputs]
        left = places[(roots + 2 * splits) * outputs + copies[inner] % outputs]
        left -= starts[xp.searchsorted(starts, inner, side="right") - 1]
        return inner, splits, left.astype(np.int32)

    def _conditions(self, candidates: Array, copies: Array) -> dict[str, Array]:
        """Return each split's condition and gain. Its copies share the gain; a pruned split has none."""
        gains = (candidates[:, SPLIT_KEY] - ANY_SPLIT).view(np.float64) / self._xp.maximum(copies, 1)
        return {
            "feature": self._features[candidates[:, COLUMN]],
            "threshold": self._threshold_bits[candidates[:, COLUMN] * BINS + candidates[:, BIN]],
            "missing_left": candidates[:, MASK] & 1 == 0,
            "gain": self._float32(gains),
        }

    def _float32(self, values: Array) -> Array:
        """Tiny values become zero on both devices, as CuPy would make them."""
        within = values.clip(float(_FLOAT32.min), float(_FLOAT32.max))
        return self._xp.where(abs(values) < float(_FLOAT32.tiny), 0.0, within).astype(np.float32)

    def _categories(
        self, candidates: Array, splits: Array, inner: Array, copies: int
    ) -> dict[str, np.ndarray]:
        starts, sets = np.zeros(copies + 1, np.int64), [np.empty(0, np.int32)]
        if self._has_categories:
            chosen = self._xp.flatnonzero(candidates[:, BIN][splits] == 0)
            for first in range(0, len(chosen), _SETS_AT_ONCE):
                some = chosen[first : first + _SETS_AT_ONCE]
                on_host = self._backend.download(candidates[splits[some]])
                places = self._backend.download(inner[some])
                bits = np.unpackbits(on_host[:, MASK:].copy().view(np.uint8), axis=1, bitorder="little")
                split, category = np.nonzero(bits[:, FIRST_CATEGORY_BIN:])
                sets.append(
                    (self._columns.first_category[on_host[split, COLUMN]] + category).astype(np.int32)
                )
                starts[places + 1] = np.bincount(split, minlength=len(on_host))
            np.cumsum(starts, out=starts)
        return {"category_starts": starts, "categories": np.concatenate(sets)}


def average_trees(trees: Trees, outputs: int) -> Ensemble:
    """Return an ensemble whose sum is the mean of the trees.

    It is one round of parallel trees, which is how XGBoost stores its own forests.
    """
    copies = 1 if trees.has_vector_leaves else outputs
    count = len(trees) // copies
    if copies > 1:
        trees = _reordered(trees, np.arange(len(trees)).reshape(count, copies).T.ravel())
    trees = replace(trees, value=_divided(trees.value, count))
    return Ensemble(trees, FOREST_OBJECTIVE, np.zeros(outputs, np.float32), parallel_trees=count)


def _divided(values: np.ndarray, count: int) -> np.ndarray:
    def divide(begin: int, end: int) -> None:
        np.divide(values[begin:end], np.float32(count), out=quotients[begin:end])

    quotients = np.empty_like(values)
    Threads(available_cores()).parallel_for(len(values), 1, divide)
    return quotients


def _reordered(trees: Trees, order: np.ndarray) -> Trees:
    def joined(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return np.concatenate([values[starts[tree] : starts[tree + 1]] for tree in order])

    return Trees(
        starts=np.cumulative_sum(np.diff(trees.starts)[order], include_initial=True),
        category_starts=np.cumulative_sum(
            joined(np.diff(trees.category_starts), trees.starts), include_initial=True
        ),
        categories=joined(trees.categories, trees.category_starts[trees.starts]),
        **{name: joined(getattr(trees, name), trees.starts) for name in NODE_FIELDS},
    )
