"""One request for predictions, applied to one frame or array at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.data.labels import Classes
from gpuboost.data.schema import Schema
from gpuboost.errors import DataError
from gpuboost.losses.objectives import Task
from gpuboost.model.ensemble import Ensemble
from gpuboost.runtime.arrays import Array, namespace_of, to_host
from gpuboost.runtime.threads import Threads

OUTPUTS = ("value", "class", "margin")


@dataclass(frozen=True, eq=False)
class Predictor:
    ensemble: Ensemble
    schema: Schema
    classes: Classes | None
    output: str
    rounds: range

    def __post_init__(self) -> None:
        if self.output not in OUTPUTS:
            raise DataError(f"output must be one of {', '.join(OUTPUTS)}; got {self.output!r}.")
        if self.output == "class" and self.classes is None:
            raise DataError(
                f'output="class" needs a classifier, and this model is {self.ensemble.objective_name}.'
            )

    @property
    def columns(self) -> Classes | None:
        """The class that each column of the result is for; `None` if it is 1-D."""
        objective = self.ensemble.objective
        is_flat = self.output == "class" or (self.output == "value" and objective.predicts_class)
        return self.classes if objective.task == Task.MULTICLASS and not is_flat else None

    def __call__(self, source: Any, threads: int) -> Array:
        return self.from_encoded(self.schema.read(source), threads)

    def from_encoded(self, values: Array, threads: int) -> Array:
        xp, pool = namespace_of(values), Threads(threads)
        results = self.ensemble.margins(values, self.rounds, pool)
        if self.output == "class" and self.classes:
            labels, numbers = class_array(self.classes), _likeliest(results)
            # A GPU cannot hold text.
            return labels[to_host(numbers)] if labels.dtype == object else xp.asarray(labels)[numbers]
        if self.output == "value":
            if self.ensemble.objective.predicts_class:
                return _likeliest(results).astype(np.float32)
            results = self.ensemble.predictions(results, pool)
        return xp.ascontiguousarray(results.T) if self.columns else results[0]


def class_array(classes: Classes) -> np.ndarray:
    return np.array(classes, dtype=object if isinstance(classes[0], str) else None)


def _likeliest(margins: Array) -> Array:
    return margins.argmax(axis=0) if len(margins) > 1 else (margins[0] > 0).astype(np.int64)
