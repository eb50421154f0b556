"""Derived features: numbers that a model looks up by a row's category, or by a pair of its categories.

Trees split them by thresholds, like any number. They are numbered after the model's input features, table by
table. Training fills the tables with statistics of the categories; see `engine/boosting/category_statistics`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from gpuboost.data.table_entries import category_entries, pair_entries, pair_keys
from gpuboost.model.trees import LEAF, Trees
from gpuboost.runtime.arrays import Array, namespace_of


@dataclass(frozen=True, eq=False)
class CategoryTable:
    """Some statistics for each category of one feature, or for each pair of two features' categories."""

    sources: tuple[int, ...]  # The one or two input features.
    statistics: tuple[str, ...]  # Their names.
    values: np.ndarray  # float32 [statistics, entries], all finite
    keys: np.ndarray | None = None  # int64 [entries - 1], sorted and not empty: the pairs that training saw

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, CategoryTable)
            and (self.sources, self.statistics) == (other.sources, other.statistics)
            and np.array_equal(self.values, other.values)
            and (self.keys is None or other.keys is None or np.array_equal(self.keys, other.keys))
        )

    __hash__ = None  # type: ignore[assignment]

    def look_up(self, inputs: Array) -> Array:
        """Return float32 `[statistics, rows]` for encoded `[rows, features]`, on the rows' device."""
        xp, codes = namespace_of(inputs), [inputs[:, source] for source in self.sources]
        if self.keys is None:
            entries = category_entries(codes[0])
        else:
            entries = pair_entries(pair_keys(*codes), xp.asarray(self.keys))
        return xp.asarray(self.values).take(entries, axis=1)


@dataclass(frozen=True, eq=False)
class DerivedFeatures:
    """All derived features of a model. Most models have none, and then `inputs` has no meaning."""

    inputs: int = 0  # The number of input features, and so the first derived feature's own.
    tables: tuple[CategoryTable, ...] = ()

    def __len__(self) -> int:
        return sum(len(table.statistics) for table in self.tables)

    @property
    def starts(self) -> list[int]:
        """The number of each table's first feature, and then the total of all features."""
        return list(accumulate((len(table.statistics) for table in self.tables), initial=self.inputs))

    def appended_to(self, inputs: Array) -> Array:
        """Return encoded rows with the derived features as further columns, or as they are without any."""
        if not self.tables:
            return inputs
        widened = namespace_of(inputs).empty((len(inputs), self.starts[-1]), np.float32, order="F")
        widened[:, : self.inputs] = inputs
        for table, start in zip(self.tables, self.starts, strict=False):
            widened[:, start : start + len(table.statistics)] = table.look_up(inputs).T
        return widened

    def renumber(self, trees: Trees, target: "DerivedFeatures") -> Trees:
        """Return trees on these features as trees on `target`, which must have each table that they use."""
        if not self.tables:
            return trees
        numbers, starts = np.arange(self.starts[-1], dtype=np.int32), target.starts
        for table, start in zip(self.tables, self.starts, strict=False):
            if table in target.tables:
                numbers[start : start + len(table.statistics)] += starts[target.tables.index(table)] - start
        return replace(trees, feature=numbers[trees.feature])

    def used_by(self, trees: Trees) -> "DerivedFeatures":
        """Return only the tables that the trees split on."""
        if not self.tables:
            return self
        used = set((np.searchsorted(self.starts, trees.feature[trees.left != LEAF], "right") - 1).tolist())
        return replace(self, tables=tuple(table for at, table in enumerate(self.tables) if at in used))


def union(parts: Sequence[DerivedFeatures]) -> DerivedFeatures:
    """Return the tables of several models on the same inputs, each once."""
    tables: list[CategoryTable] = []
    for part in parts:
        tables += [table for table in part.tables if table not in tables]
    return DerivedFeatures(max(part.inputs for part in parts), tuple(tables))
