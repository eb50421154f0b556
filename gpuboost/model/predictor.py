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
        if self.output == "class" and self.ensemble.objective.task not in (Task.BINARY, Task.MULTICLASS):
            raise DataError(
                f'output="class" needs a classifier, and this model is {self.ensemble.objective_name}.'
            )

    @property
    def columns(self) -> Classes | None:
        """The class or target that each column of the result is for; `None` if it is 1-D."""
        objective, outputs = self.ensemble.objective, self.ensemble.outputs
        if objective.task != Task.MULTICLASS:
            return tuple(range(outputs)) if outputs > 1 else None
        is_flat = self.output == "class" or (self.output == "value" and objective.predicts_class)
        return None if is_flat else self.classes

    def __call__(self, source: Any, threads: int) -> Array:
        return self.from_encoded(self.schema.read(source), threads)

    def from_encoded(self, values: Array, threads: int) -> Array:
        xp, pool = namespace_of(values), Threads(threads)
        results = self.ensemble.margins(values, self.rounds, pool)
        is_multiclass = self.ensemble.objective.task == Task.MULTICLASS
        if self.output == "class":
            results = results.argmax(axis=0)[None] if is_multiclass else (results > 0).astype(np.int64)
            labels = class_array(self.classes or (0, 1))
            # A GPU cannot hold text.
            results = labels[to_host(results)] if labels.dtype == object else xp.asarray(labels)[results]
        elif self.output == "value" and is_multiclass and self.ensemble.objective.predicts_class:
            results = results.argmax(axis=0)[None].astype(np.float32)
        elif self.output == "value":
            results = self.ensemble.predictions(results, pool)
        return namespace_of(results).ascontiguousarray(results.T) if self.columns else results[0]


def class_array(classes: Classes) -> np.ndarray:
    return np.array(classes, dtype=object if isinstance(classes[0], str) else None)
