"""Derived features: numbers that a model looks up by a row's category, or by a pair of its categories.

Trees split them by thresholds, like any number. They are numbered after the model's input features, table by
table. Training fills the tables with statistics of the categories; see `engine/boosting/category_statistics`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from gpuboost.data.table_entries import PAIR_SHIFT, category_entries, pair_entries, pair_keys, split_keys
from gpuboost.errors import DataError
from gpuboost.model.trees import LEAF, Trees
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of, to_gpu, to_host

_LEGAL_IN_XGBOOST = str.maketrans("[]<", "()_")
_LOOKUP_ROW_BYTES = 40  # A row's keys and entries, for one table.
_BYTES_PER_LOOKUP = 256  # A GPU is sent about this much in the time that the host takes for one lookup.
_MAX_ADDED_VALUES = 1 << 28  # By recoding. A small file could otherwise ask for any amount of memory.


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

    @property
    def table_of_features(self) -> np.ndarray:
        """For each derived feature, its table's position."""
        return np.repeat(np.arange(len(self.tables)), np.diff(self.starts))

    @property
    def sources(self) -> list[tuple[int, ...]]:
        """For each derived feature, the inputs that it is looked up by."""
        return [table.sources for table in self.tables for _ in table.statistics]

    @property
    def row_bytes(self) -> int:
        """Roughly the memory that `appended_to` takes for each row."""
        if not self.tables:
            return 0
        widest = max(len(table.statistics) for table in self.tables)
        return 4 * (self.starts[-1] + widest) + _LOOKUP_ROW_BYTES

    def names(self, input_names: Sequence[str]) -> list[str]:
        """Return a name such as "a & b: count" for each derived feature, unlike any other or an input's."""
        names, taken, copies = [], set(input_names), Counter[str]()
        for table in self.tables:
            sources = " & ".join(input_names[source] for source in table.sources)
            for statistic in table.statistics:
                name = plain = f"{sources}: {statistic}".translate(_LEGAL_IN_XGBOOST)
                while name in taken:
                    copies[plain] += 1
                    name = f"{plain} ({copies[plain] + 1})"
                names.append(name)
                taken.add(name)
        return names

    def appended_to(self, inputs: Array) -> Array:
        """Return encoded rows with the derived features as further columns, or as they are without any."""
        if not self.tables:
            return inputs
        if is_on_gpu(inputs) and len(inputs) < self._rows_to_repay_upload:
            return to_gpu(self.appended_to(to_host(inputs)))
        widened = namespace_of(inputs).empty((len(inputs), self.starts[-1]), np.float32, order="F")
        widened[:, : self.inputs] = inputs
        for table, start in zip(self.tables, self.starts, strict=False):
            widened[:, start : start + len(table.statistics)] = table.look_up(inputs).T
        return widened

    @property
    def _rows_to_repay_upload(self) -> int:
        """Fewer rows than this take less time to bring to the host than the tables to send to a GPU."""
        size = sum(
            table.values.nbytes + (0 if table.keys is None else table.keys.nbytes) for table in self.tables
        )
        return size // (_BYTES_PER_LOOKUP * len(self.tables) + 8 * self.starts[-1])

    def recoded(self, codes: Mapping[int, np.ndarray], counts: np.ndarray) -> "DerivedFeatures":
        """Return the tables for inputs with more categories, of which the new ones act as missing values do.

        `counts` are the inputs' numbers of categories now. `codes` has, for each input that has changed, the
        present code of each earlier one.
        """
        if not codes or not self.tables:
            return self
        added = {source: int(counts[source]) - len(moved) for source, moved in codes.items()}
        if sum(_added_values(table, added) for table in self.tables) > _MAX_ADDED_VALUES:
            raise DataError("The new categories would make the model's tables of statistics too large")
        tables = list(self.tables)
        for source, moved in codes.items():
            entries = np.append(0, moved + 1)
            new = np.setdiff1d(np.arange(counts[source] + 1), entries, assume_unique=True)
            tables = [_recoded(one, source, entries, new) if source in one.sources else one for one in tables]
        return replace(self, tables=tuple(tables))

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


def _added_values(table: CategoryTable, added: Mapping[int, int]) -> float:
    """Return how many values a table gains when its sources gain so many categories."""
    if table.keys is None:
        return len(table.statistics) * added.get(table.sources[0], 0)
    first, second = (
        np.where(entries == 0, 1.0 + added.get(source, 0), 1.0)
        for source, entries in zip(table.sources, split_keys(table.keys), strict=True)
    )
    return (len(table.statistics) + 2) * float((first * second - 1).sum())  # A key takes as much as two.


def _recoded(table: CategoryTable, source: int, entries: np.ndarray, new: np.ndarray) -> CategoryTable:
    """Move one source's entries to `entries`, and copy what its missing value has to the `new` ones."""
    if table.keys is None:
        origins = np.zeros(len(entries) + len(new), np.int64)
        origins[entries] = np.arange(len(entries))
        return replace(table, values=table.values.take(origins, axis=1))
    side, halves = table.sources.index(source), split_keys(table.keys)
    of_missing = np.flatnonzero(halves[side] == 0)
    origins = np.append(np.arange(len(table.keys)), np.repeat(of_missing, len(new)))
    own, other = np.append(entries[halves[side]], np.tile(new, len(of_missing))), halves[1 - side][origins]
    keys = own << PAIR_SHIFT | other if side == 0 else other << PAIR_SHIFT | own
    order = np.argsort(keys)
    return replace(
        table, values=table.values.take(np.append(0, origins[order] + 1), axis=1), keys=keys[order]
    )


def union(parts: Sequence[DerivedFeatures]) -> DerivedFeatures:
    """Return the tables of several models on the same inputs, each once."""
    tables: list[CategoryTable] = []
    for part in parts:
        tables += [table for table in part.tables if table not in tables]
    return DerivedFeatures(max(part.inputs for part in parts), tuple(tables))
