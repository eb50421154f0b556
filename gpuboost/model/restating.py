"""Conversion of splits on one feature's statistics into splits on its categories, and back.

A threshold on such a statistic sends a set of categories right, which XGBoost can store. A feature may have
more categories than its table: those go where missing values go. XGBoost refuses an empty set, so in its
place stands the first code that no category has.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuboost.model.derived import DerivedFeatures
from gpuboost.model.trees import LEAF, Trees

_MAX_COMPARISONS = 1 << 22  # At once.


@dataclass(frozen=True, eq=False)
class DerivedSplits:
    """Some splits on derived features, with all that restating them overwrites."""

    nodes: np.ndarray  # int64: positions among the nodes of all trees
    feature: np.ndarray  # int32
    threshold: np.ndarray  # float32
    missing_left: np.ndarray  # bool

    @classmethod
    def of(cls, trees: Trees, features: np.ndarray) -> "DerivedSplits":
        """Return the splits on these features."""
        nodes = np.flatnonzero(np.isin(trees.feature, features) & (trees.left != LEAF))
        return cls(nodes, trees.feature[nodes], trees.threshold[nodes], trees.missing_left[nodes])

    def __getitem__(self, chosen: np.ndarray) -> "DerivedSplits":
        return DerivedSplits(
            self.nodes[chosen], self.feature[chosen], self.threshold[chosen], self.missing_left[chosen]
        )


@dataclass(frozen=True, eq=False)
class _Statistic:
    """One derived feature's values, and the splits on it."""

    source: int
    of_missing: np.float32
    of_codes: np.ndarray  # float32 [the source's categories]
    splits: np.ndarray  # Their positions in a `DerivedSplits`.

    def set_sizes(self, thresholds: np.ndarray) -> np.ndarray:
        return len(self.of_codes) - np.sort(self.of_codes).searchsorted(thresholds)


def _statistics(splits: DerivedSplits, derived: DerivedFeatures, counts: np.ndarray) -> Iterator[_Statistic]:
    """Yield each statistic that is split. `counts` are the inputs' numbers of categories."""
    order = np.argsort(splits.feature, kind="stable")
    bounds = splits.feature[order].searchsorted(np.arange(derived.starts[-1] + 1))
    for table, start in zip(derived.tables, derived.starts, strict=False):
        for feature, values in enumerate(table.values, start):
            if len(chosen := order[bounds[feature] : bounds[feature + 1]]):
                (source,) = table.sources
                of_codes = np.pad(
                    values[1:], (0, counts[source] + 1 - len(values)), constant_values=values[0]
                )
                yield _Statistic(source, values[0], of_codes, chosen)


def set_costs(splits: DerivedSplits, derived: DerivedFeatures, counts: np.ndarray) -> np.ndarray:
    """Return, without building it, each set's number of categories plus the most words of its bitset."""
    costs = np.zeros(len(splits.nodes), np.int64)
    for statistic in _statistics(splits, derived, counts):
        words = len(statistic.of_codes) // 32 + 3
        costs[statistic.splits] = statistic.set_sizes(splits.threshold[statistic.splits]) + words
    return costs


def as_sets(trees: Trees, splits: DerivedSplits, derived: DerivedFeatures, counts: np.ndarray) -> Trees:
    """Return the trees with `splits` restated as splits on the categories of their sources."""
    if not len(splits.nodes):
        return trees
    feature, threshold, missing_left = trees.feature.copy(), trees.threshold.copy(), trees.missing_left.copy()
    owners, codes = [], []
    for statistic in _statistics(splits, derived, counts):
        nodes, thresholds = splits.nodes[statistic.splits], splits.threshold[statistic.splits]
        feature[nodes], threshold[nodes] = statistic.source, 0
        missing_left[nodes] = statistic.of_missing < thresholds
        count = len(statistic.of_codes)
        step = max(_MAX_COMPARISONS // count, 1)
        for first in range(0, len(nodes), step):
            goes_right = np.flatnonzero(statistic.of_codes >= thresholds[first : first + step, None])
            owners.append(nodes[first + goes_right // count])
            codes.append((goes_right % count).astype(np.int32))
        owners.append(nodes[thresholds > statistic.of_codes.max()])
        codes.append(np.full(len(owners[-1]), count, np.int32))
    trees = replace(trees, feature=feature, threshold=threshold, missing_left=missing_left)
    return trees.with_more_categories(np.concatenate(owners), np.concatenate(codes))


def as_thresholds(trees: Trees, splits: DerivedSplits, derived: DerivedFeatures, counts: np.ndarray) -> Trees:
    """Undo `as_sets` at each node that still has its set. XGBoost may have dropped or moved the others."""
    if not len(splits.nodes):
        return trees
    trees = _undone(trees, splits[splits.nodes < len(trees.left)], derived, counts)
    return _undone(trees, _moved_empty_splits(trees, splits, derived), derived, counts)


def _moved_empty_splits(trees: Trees, splits: DerivedSplits, derived: DerivedFeatures) -> DerivedSplits:
    """Pair each remaining set that has no category of a table with one of `splits` that has the same effect.

    Only a file can hold such a set, so it cannot be kept.
    """
    nodes = np.flatnonzero(trees.is_categorical)
    if not len(nodes):
        return splits[nodes]
    lowest_codes, chosen = trees.categories[trees.category_starts[nodes]], np.full(len(nodes), -1)
    for table, start in zip(derived.tables, derived.starts, strict=False):
        is_empty = (trees.feature[nodes] == table.sources[0]) & (lowest_codes >= table.values.shape[1] - 1)
        if table.keys is None and is_empty.any():
            for feature, values in enumerate(table.values, start):
                empty = np.flatnonzero((splits.feature == feature) & (splits.threshold > values[1:].max()))
                sides, firsts = np.unique(values[0] < splits.threshold[empty], return_index=True)
                for missing_left, split in zip(sides, empty[firsts], strict=True):
                    chosen[is_empty & (trees.missing_left[nodes] == missing_left)] = split
    return replace(splits[chosen[chosen >= 0]], nodes=nodes[chosen >= 0])


def _undone(trees: Trees, splits: DerivedSplits, derived: DerivedFeatures, counts: np.ndarray) -> Trees:
    """Put back those of `splits` whose nodes hold just what restating them gives."""
    is_same = np.zeros(len(splits.nodes), bool)
    for statistic in _statistics(splits, derived, counts):
        is_same[statistic.splits] = _is_restated(trees, splits[statistic.splits], statistic)
    if not is_same.any():
        return trees
    splits, sizes = splits[is_same], np.diff(trees.category_starts)
    is_kept = np.ones(len(sizes), bool)
    is_kept[splits.nodes] = False
    feature, threshold, missing_left = trees.feature.copy(), trees.threshold.copy(), trees.missing_left.copy()
    feature[splits.nodes], threshold[splits.nodes] = splits.feature, splits.threshold
    missing_left[splits.nodes] = splits.missing_left
    return replace(
        trees,
        feature=feature,
        threshold=threshold,
        missing_left=missing_left,
        category_starts=np.cumulative_sum(sizes * is_kept, include_initial=True),
        categories=trees.categories[np.repeat(is_kept, sizes)],
    )


def _is_restated(trees: Trees, splits: DerivedSplits, statistic: _Statistic) -> np.ndarray:
    """Compare without building the sets, which a small file could make fill the memory.

    A set is the right one if it has the right size, and its codes ascend and all reach the threshold.
    """
    nodes, count, wanted = splits.nodes, len(statistic.of_codes), statistic.set_sizes(splits.threshold)
    firsts = trees.category_starts[nodes]
    sizes = trees.category_starts[nodes + 1] - firsts
    owners = np.repeat(np.arange(len(nodes)), sizes)
    codes = trees.categories[np.arange(len(owners)) + (firsts - (np.cumsum(sizes) - sizes))[owners]]
    reaches = statistic.of_codes.take(codes, mode="clip") >= splits.threshold[owners]
    belongs = np.where((wanted == 0)[owners], codes == count, reaches & (codes >= 0) & (codes < count))
    belongs[1:] &= (codes[1:] > codes[:-1]) | (owners[1:] != owners[:-1])
    is_same = (
        (trees.feature[nodes] == statistic.source)
        & (trees.missing_left[nodes] == (statistic.of_missing < splits.threshold))
        & (sizes == np.maximum(wanted, 1))
    )
    is_same[owners[~belongs]] = False
    return is_same
