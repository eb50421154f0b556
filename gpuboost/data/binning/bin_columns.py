"""Bin columns: the one-byte columns that trees are grown on.

Most features take one column. One with more cuts or categories than a byte holds takes several, each with
some of them, so that a bin is always a byte.

Bin 0 of a column is for missing values. In a numeric column a value's bin is 1 plus the number of cuts at or
below it. In a categorical column bin 1 is for the categories of the feature's other columns, and its own
start at bin 2.

A feature with category statistics has a numeric column for each, after any categorical ones. So has a pair of
features, which counts as a further feature after the data's own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpuboost.data.binning.category_codes import NO_STATISTICS, StatisticsLayout
from gpuboost.data.schema import MAX_FEATURES, Feature, Schema
from gpuboost.errors import DataError
from gpuboost.kernels.layouts import BINS, COLUMNS_PER_CODE, FEW_BINS, VALUES_PER_COLUMN, BinColumnTables
from gpuboost.runtime.arrays import Array

MAX_BIN_COLUMNS = MAX_FEATURES
MAX_CATEGORIES_IN_SETS = 100_000
# A mean cannot show that a category matters together with another feature, and sets can. More are too slow.
_MAX_CATEGORIES_FOR_BOTH = 1000
STATISTIC_CUTS = VALUES_PER_COLUMN
NUMERIC = -1  # In place of a first category.


@dataclass(frozen=True)
class BinColumns:
    """Which feature, and which of its cuts or categories, each bin column holds. It is on the host."""

    feature: np.ndarray  # int32 [columns], sorted
    first_category: np.ndarray  # int32 [columns], or `NUMERIC`
    cuts: np.ndarray  # float32 [columns, BINS], sorted, then NaN
    first_bin: np.ndarray  # int32 [columns + 1]: a histogram lists each column's bins in turn
    # int32 [columns]: the feature's number in a model, where each statistic is a derived feature.
    model_feature: np.ndarray
    inputs: int  # The number of the data's own features.

    def __len__(self) -> int:
        return len(self.feature)

    @property
    def total_bins(self) -> int:
        """The number of bins in one node's histogram."""
        return int(self.first_bin[-1])

    @property
    def first_bin_columns(self) -> np.ndarray:
        """Each feature's first column, and then the end: int32 `[features + 1]`."""
        return np.searchsorted(self.feature, np.arange(self.feature[-1] + 2)).astype(np.int32)

    @property
    def statistic_columns(self) -> np.ndarray:
        """The column of each derived feature."""
        return np.flatnonzero(self.model_feature >= self.inputs)

    @property
    def features_in_sets(self) -> np.ndarray:
        """The features that have categorical columns."""
        return self.feature[self.first_category == 0]

    @property
    def has_sets_beside_statistics(self) -> bool:
        """Whether any feature has both categorical columns and statistics."""
        return bool(np.isin(self.features_in_sets, self.feature[self.statistic_columns]).any())

    @property
    def max_per_categorical(self) -> int:
        """The most columns that a categorical feature takes; at least 1."""
        return max(int(self.first_category.max()), 0) // VALUES_PER_COLUMN + 1

    @property
    def merged(self) -> np.ndarray:
        """The columns that can share each 16-bit code, padded with -1: int32 `[codes, COLUMNS_PER_CODE]`."""
        columns = np.arange(len(self))
        is_first = (np.diff(self.model_feature, prepend=-1) != 0) | (self.first_category != NUMERIC)
        member = (columns - np.maximum.accumulate(columns * is_first)) % COLUMNS_PER_CODE
        code = np.cumsum(member == 0) - 1
        merged = np.full((code[-1] + 1, COLUMNS_PER_CODE), -1, np.int32)
        merged[code, member] = columns
        return merged

    def staggered(self) -> "BinColumns":
        """Return the same columns for the CPU, with an empty histogram bin after each full numeric one.

        Otherwise their bins for missing values, or for a common zero, lie 4 KiB apart, and evict each other
        from the cache. That makes a tree several times slower.
        """
        bins = np.diff(self.first_bin)
        bins[(bins == BINS) & (self.first_category == NUMERIC)] += 1
        return replace(self, first_bin=np.cumulative_sum(bins, dtype=np.int32, include_initial=True))

    def tables(self, upload: Callable[[Array], Array]) -> BinColumnTables:
        """Upload the arrays for kernels."""
        is_numeric = self.first_category == NUMERIC
        many_bin_columns = np.flatnonzero(is_numeric & (np.diff(self.first_bin) > FEW_BINS)).astype(np.int32)
        return BinColumnTables(
            count_=len(self),
            feature=upload(self.feature),
            first_category=upload(self.first_category),
            cuts=upload(self.cuts),
            first_bin=upload(self.first_bin),
            many_bin_columns=upload(many_bin_columns),
            many_bin_count=len(many_bin_columns),
            few_bin_count=int(is_numeric.sum()) - len(many_bin_columns),
        )


def max_cuts(max_bin: int) -> int:
    """Return the cuts of `max_bin` bins, less one bin for missing values in each full column."""
    full_columns, rest = divmod(max_bin, BINS)
    return full_columns * VALUES_PER_COLUMN + max(rest - 1, 0)


class _Column(NamedTuple):
    """One bin column, while they are laid out."""

    feature: int
    values: int  # How many cuts or categories it holds.
    first_category: int = NUMERIC
    cuts: np.ndarray | None = None  # None if it is categorical, or a statistic.


def build_bin_columns(
    schema: Schema, cuts: Sequence[np.ndarray], layout: StatisticsLayout = NO_STATISTICS
) -> BinColumns:
    """Lay the features out as bin columns. `cuts` is by feature; those of a categorical one are not read."""
    inputs, singles = len(schema.features), {sources[0] for sources in layout.sources if len(sources) == 1}
    columns: list[_Column] = []
    for index in range(inputs + len(layout.sources) - len(singles)):
        if index in singles and len(schema.features[index].categories) <= _MAX_CATEGORIES_FOR_BOTH:
            columns += _categorical_columns(index, schema.features[index])
        if index >= inputs or index in singles:
            columns += [_Column(index, STATISTIC_CUTS)] * layout.statistics
        elif schema.features[index].is_split_by_sets:
            columns += _categorical_columns(index, schema.features[index])
        else:
            starts = range(0, max(len(cuts[index]), 1), VALUES_PER_COLUMN)
            parts = (cuts[index][start : start + VALUES_PER_COLUMN] for start in starts)
            columns += [_Column(index, len(part), cuts=part) for part in parts]
    if len(columns) > MAX_BIN_COLUMNS:
        raise DataError(
            f"The features need {len(columns):,} one-byte columns, and the limit is {MAX_BIN_COLUMNS:,}. "
            "Use fewer features or a smaller max_bin."
        )
    column_cuts = np.full((len(columns), BINS), np.nan, np.float32)
    for row, column in zip(column_cuts, columns, strict=True):
        if column.cuts is not None:
            row[: column.values] = column.cuts
    features, counts, first_categories = np.array([column[:3] for column in columns], np.int32).T
    is_statistic = (features >= inputs) | (np.isin(features, list(singles)) & (first_categories == NUMERIC))
    return BinColumns(
        feature=features.copy(),
        first_category=first_categories.copy(),
        cuts=column_cuts,
        first_bin=np.cumulative_sum(counts + 2, dtype=np.int32, include_initial=True),
        model_feature=np.where(is_statistic, inputs - 1 + is_statistic.cumsum(dtype=np.int32), features),
        inputs=inputs,
    )


def _categorical_columns(index: int, feature: Feature) -> list[_Column]:
    if (total := len(feature.categories)) > MAX_CATEGORIES_IN_SETS:
        raise DataError(
            f"Column {feature.name!r} has {total:,} categories, and splitting by sets takes at most "
            f"{MAX_CATEGORIES_IN_SETS:,}. Leave it out, or train boosted trees with category_statistics."
        )
    starts = range(0, max(total, 1), VALUES_PER_COLUMN)
    return [_Column(index, min(VALUES_PER_COLUMN, total - start), start) for start in starts]
