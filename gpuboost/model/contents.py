"""All that a model file holds."""

from dataclasses import dataclass
from typing import TypeAlias

from gpuboost.data.labels import Classes
from gpuboost.data.schema import Schema
from gpuboost.model.ensemble import Ensemble

History: TypeAlias = dict[str, dict[str, list[float]]]


@dataclass(frozen=True, eq=False)
class Contents:
    ensemble: Ensemble
    schema: Schema
    classes: Classes | None
    history: History
    best_iteration: int | None
