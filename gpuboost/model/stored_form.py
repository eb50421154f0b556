"""The stored form of a model with derived features, which is how XGBoost sees it.

Splits on some tables are restated as sets of categories. The other tables' statistics are further columns.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpuboost.data.schema import Feature, Schema
from gpuboost.model.derived import DerivedFeatures
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.restating import DerivedSplits, as_sets, set_costs

# For all restated sets together. It decides the columns that `encode` gives for a saved file, so another
# number needs another format version.
MAX_SET_COST = 1 << 24


@dataclass(frozen=True, eq=False)
class ExtraColumns:
    """The derived features that a file lists after the inputs, and that `encode` appends."""

    derived: DerivedFeatures
    names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class StoredForm:
    """A model, and the choice of its tables to restate. The sets are built only for `ensemble`."""

    compact: Ensemble
    inputs: Schema
    restated: frozenset[int] = frozenset()  # The tables' positions.

    @cached_property
    def extra_columns(self) -> ExtraColumns:
        derived = self.compact.derived
        tables = tuple(table for at, table in enumerate(derived.tables) if at not in self.restated)
        names = derived.names(self.inputs.names)
        kept = np.flatnonzero(~self._is_restated).tolist()
        return ExtraColumns(replace(derived, tables=tables), tuple(names[at] for at in kept))

    @property
    def schema(self) -> Schema:
        """The inputs, and then the extra columns."""
        return replace(self.inputs, features=(*self.inputs.features, *map(Feature, self.extra_columns.names)))

    @property
    def restated_splits(self) -> DerivedSplits:
        features = self.compact.derived.inputs + np.flatnonzero(self._is_restated)
        return DerivedSplits.of(self.compact.trees, features)

    @cached_property
    def ensemble(self) -> Ensemble:
        """The same model with the sets, and with only the extra columns for derived features."""
        if not self.restated:
            return self.compact
        derived = self.compact.derived
        trees = as_sets(self.compact.trees, self.restated_splits, derived, category_counts(self.inputs))
        is_kept = np.append(np.ones(derived.inputs, bool), ~self._is_restated)
        numbers = np.where(is_kept, np.cumsum(is_kept) - 1, 0).astype(np.int32)
        trees = replace(trees, feature=numbers[trees.feature])
        return replace(self.compact, trees=trees, derived=self.extra_columns.derived)

    @property
    def _is_restated(self) -> np.ndarray:
        """For each derived feature, whether its table is restated."""
        return np.isin(self.compact.derived.table_of_features, list(self.restated))


def choose_stored_form(ensemble: Ensemble, schema: Schema) -> StoredForm:
    """Restate the tables of one feature, the cheapest first, for as long as their sets fit `MAX_SET_COST`."""
    derived = ensemble.derived
    singles = [at for at, table in enumerate(derived.tables) if table.keys is None]
    if not singles:
        return StoredForm(ensemble, schema)
    splits = StoredForm(ensemble, schema, frozenset(singles)).restated_splits
    counts = np.array([len(feature.categories) + len(feature.unused) for feature in schema.features])
    tables = derived.table_of_features[splits.feature - derived.inputs]
    costs = np.bincount(tables, set_costs(splits, derived, counts), minlength=len(derived.tables))
    order = sorted(singles, key=costs.__getitem__)
    # A model that XGBoost has changed may keep the sets, and must then pass `Trees.check` with them.
    limit = min(MAX_SET_COST, max(ensemble.trees.spare_set_words(), 0))
    return StoredForm(
        ensemble, schema, frozenset(order[: np.cumsum(costs[order]).searchsorted(limit, "right")])
    )


def category_counts(schema: Schema) -> np.ndarray:
    """Return each feature's number of categories."""
    return np.array([len(feature.categories) for feature in schema.features])
