"""All that a model file holds."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from gpuboost.data.labels import Classes
from gpuboost.data.schema import Schema
from gpuboost.losses.objectives import Task
from gpuboost.model.ensemble import Ensemble

History: TypeAlias = dict[str, dict[str, list[float]]]


@dataclass(frozen=True, eq=False)
class Contents:
    ensemble: Ensemble
    schema: Schema
    classes: Classes | None
    history: History
    best_iteration: int | None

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
        """The class that each output is for, or else its number."""
        if self.classes and self.has_output_by_class:
            return self.classes
        return tuple(range(self.ensemble.outputs))

    @cached_property
    def coded_features(self) -> list[str]:
        """Those that XGBoost split as categories without storing their names. Their values are codes."""
        trees, features = self.ensemble.trees, self.schema.features
        split = sorted(set(trees.feature[trees.is_categorical].tolist()))
        return [features[position].name for position in split if not features[position].categories]
