"""The table of objectives, under XGBoost's names."""

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import numpy as np

from gpuboost.checks import one_of
from gpuboost.losses.links import IDENTITY, LOGISTIC, SOFTMAX, Link
from gpuboost.losses.settings import LossSettings
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.formulas import Formula

_LEAST_HESSIAN = 1e-16


class Task(Enum):
    """What the labels are."""

    REGRESSION = "numbers"
    PROBABILITY = "numbers from 0 to 1"
    BINARY = "two classes, or numbers from 0 to 1"
    MULTICLASS = "classes"
    RANKING = "grades of relevance"
    INTERVAL = "a lower and an upper bound"


@dataclass(frozen=True)
class Objective:
    name: str
    task: Task
    link: Link
    derivatives: Formula  # (prediction, target) -> the loss's gradient and hessian by the margin
    default_metric: str
    predicts_class: bool = False  # Its value is the likeliest class's number, not the probabilities.
    settings: LossSettings = field(default_factory=LossSettings)

    @property
    def largest_step(self) -> float:
        """The bound on a leaf before `eta`; 0 for none."""
        return self.settings.max_delta_step or 0.0

    def gradient_pair(
        self, margin: Array, label: Array, weight: Array, output: Array, *context: Array
    ) -> tuple[Array, Array]:
        gradient, hessian = self.derivatives(
            self.link.value(margin, *context), self.link.target(label, output)
        )
        return gradient * weight, hessian * weight

    def weighted_target(self, label: Array, weight: Array, output: Array) -> Array:
        return self.link.target(label, output) * weight


def _squared_error(prediction: Array, target: Array) -> tuple[Array, float]:
    return prediction - target, 1.0


def _binary_entropy(probability: Array, target: Array) -> tuple[Array, Array]:
    return probability - target, np.maximum(probability * (1.0 - probability), _LEAST_HESSIAN)


def _cross_entropy(probability: Array, target: Array) -> tuple[Array, Array]:
    # Twice the diagonal bounds the whole hessian, so all classes can step at once.
    return probability - target, np.maximum(2.0 * probability * (1.0 - probability), _LEAST_HESSIAN)


OBJECTIVES = {
    objective.name: objective
    for objective in (
        Objective("reg:squarederror", Task.REGRESSION, IDENTITY, _squared_error, "rmse"),
        Objective("reg:logistic", Task.PROBABILITY, LOGISTIC, _binary_entropy, "rmse"),
        Objective("binary:logistic", Task.BINARY, LOGISTIC, _binary_entropy, "logloss"),
        Objective("multi:softprob", Task.MULTICLASS, SOFTMAX, _cross_entropy, "mlogloss"),
        Objective("multi:softmax", Task.MULTICLASS, SOFTMAX, _cross_entropy, "mlogloss", predicts_class=True),
    )
}


def objective_for(name: str, settings: LossSettings) -> Objective:
    return replace(OBJECTIVES[name], settings=settings)


def check_objective(name: str, value: Any) -> Any:
    return one_of(*OBJECTIVES)(name, value)
