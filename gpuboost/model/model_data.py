"""The record behind a `Model`: what its file holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from gpuboost.data.ingest.labels import Classes
from gpuboost.data.schema import Schema
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.stored_form import StoredForm, category_counts, choose_stored_form
from gpuboost.model.trees import Trees
from gpuboost.objectives.objectives import Task

History: TypeAlias = dict[str, dict[str, list[float]]]


@dataclass(frozen=True, eq=False)
class ModelData:
    """Everything that a model file holds: the ensemble, its input schema, its classes and its history."""

    ensemble: Ensemble
    schema: Schema
    classes: Classes | None
    history: History
    best_iteration: int | None
    best_score: float | None = None  # Of an imported model, which has no history to find it in.
    # Whether it predicts from the rounds up to `best_iteration` alone, although it holds later ones.
    stops_at_best: bool = False
    # What further training must keep to: lists by position, under the names of their parameters.
    constraints: Mapping[str, list[Any]] = field(default_factory=dict)
    custom_objective: str | None = None  # The name of the user's function, if one made the trees.

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached properties, which a worker can derive."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def default_rounds(self) -> int:
        """How many rounds a prediction uses by default."""
        if self.stops_at_best and self.best_iteration is not None:
            return self.best_iteration + 1
        return self.ensemble.rounds

    @property
    def sums_probabilities(self) -> bool:
        """Whether it is a forest of classes, whose margins are probabilities already."""
        return bool(self.classes) and self.ensemble.objective.task == Task.REGRESSION

    @property
    def has_output_by_class(self) -> bool:
        is_softmax = self.ensemble.objective.task == Task.MULTICLASS
        return is_softmax or (self.sums_probabilities and self.ensemble.outputs > 1)

    @property
    def output_labels(self) -> Classes:
        """For each output, its class, or else its number."""
        if self.classes and self.has_output_by_class:
            return self.classes
        return tuple(range(self.ensemble.outputs))

    @cached_property
    def coded_features(self) -> list[str]:
        """The features that XGBoost split as categories without storing names. They take codes."""
        trees, features = self.ensemble.trees, self.schema.features
        split = sorted(set(trees.feature[trees.is_categorical].tolist()))
        return [features[position].name for position in split if not features[position].categories]

    @cached_property
    def stored_form(self) -> StoredForm:
        """The model as XGBoost sees it, for the file, `encode` and the contributions."""
        return choose_stored_form(self.ensemble, self.schema)

    @cached_property
    def split_names(self) -> list[str]:
        """The names of all that the trees can split: the inputs, and then the derived features."""
        return self.schema.names + self.ensemble.derived.names(self.schema.names)

    def recoded(self, schema: Schema) -> Ensemble:
        """Return the ensemble with the codes of a schema that has more categories, in its sets and tables.

        The model treated an unknown category as missing, so a new one acts as a missing value does.
        """
        if not (codes := self._codes_in(schema)):
            return self.ensemble
        counts = category_counts(schema)
        trees = _recoded_sets(self.ensemble.trees, codes, counts)
        return replace(self.ensemble, trees=trees, derived=self.ensemble.derived.recoded(codes, counts))

    def recoded_trees(self, schema: Schema) -> Trees:
        """Return the trees of `recoded`, without the work on its tables."""
        return _recoded_sets(self.ensemble.trees, self._codes_in(schema), category_counts(schema))

    def _codes_in(self, schema: Schema) -> dict[int, np.ndarray]:
        """Return, for each feature whose categories differ in `schema`, their codes there."""
        codes = {}
        for index, (before, now) in enumerate(zip(self.schema.features, schema.features, strict=True)):
            if before.categories != now.categories:
                code_of = {str(category): code for code, category in enumerate(now.categories)}
                codes[index] = np.array([code_of[str(category)] for category in before.categories], np.int32)
        return codes


def _recoded_sets(trees: Trees, codes: Mapping[int, np.ndarray], counts: np.ndarray) -> Trees:
    if not codes:
        return trees
    sizes = np.diff(trees.category_starts)
    features_of_codes, categories = np.repeat(trees.feature, sizes), trees.categories.copy()
    more_nodes, more_codes = [], []
    for index, moved in codes.items():
        is_of_feature = features_of_codes == index
        categories[is_of_feature] = moved[categories[is_of_feature]]
        new = np.setdiff1d(np.arange(counts[index], dtype=np.int32), moved, assume_unique=True)
        missing_right = np.flatnonzero((trees.feature == index) & (sizes > 0) & ~trees.missing_left)
        more_nodes.append(np.repeat(missing_right, len(new)))
        more_codes.append(np.tile(new, len(missing_right)))
    trees = replace(trees, categories=categories)
    return trees.with_more_categories(np.concatenate(more_nodes), np.concatenate(more_codes))
