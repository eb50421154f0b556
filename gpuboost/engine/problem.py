"""Settles what is to be learned, from the parameters and the labels of all ranks."""

from dataclasses import dataclass

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.blocks import RawRows
from gpuboost.data.labels import Classes, distinct_labels
from gpuboost.data.tables import listed
from gpuboost.engine.params import Params
from gpuboost.errors import DataError
from gpuboost.losses import METRICS, OBJECTIVES, Metric, Objective, objective_for
from gpuboost.losses.objectives import Task
from gpuboost.model.ensemble import is_probability


@dataclass(frozen=True)
class Problem:
    objective: Objective
    classes: Classes | None
    metrics: tuple[Metric, ...]

    @property
    def outputs(self) -> int:
        """How many trees a round grows."""
        return len(self.classes or ()) if self.objective.task == Task.MULTICLASS else 1


def define_problem(raw: RawRows, params: Params, comm: Communicator) -> Problem:
    objective, classes = _objective_and_classes(raw, params, comm)
    is_multiclass = objective.task == Task.MULTICLASS
    if params.num_class is not None and not is_multiclass:
        raise DataError(
            f"num_class has no meaning for {objective.name}. Leave it out, or use multi:softprob."
        )
    if objective.task in (Task.BINARY, Task.PROBABILITY) and not (
        params.base_score is None or is_probability(np.array(params.base_score, np.float32))
    ):
        raise DataError(
            f"base_score must lie between 0 and 1, also in float32, for {objective.name}; "
            f"got {params.base_score}."
        )
    metrics = tuple(METRICS[name] for name in params.eval_metric or [objective.default_metric])
    for metric in metrics:
        if metric.is_multiclass != is_multiclass:
            fitting = ", ".join(
                name for name, other in METRICS.items() if other.is_multiclass == is_multiclass
            )
            raise DataError(f"eval_metric {metric.name} does not fit {objective.name}. Use one of {fitting}.")
    return Problem(objective_for(objective.name, params.loss), classes, metrics)


def _objective_and_classes(
    raw: RawRows, params: Params, comm: Communicator
) -> tuple[Objective, Classes | None]:
    labels = raw.labels
    objective = OBJECTIVES[params.objective] if params.objective else None
    if objective is None and not labels.names_classes and params.num_class is None:
        objective = OBJECTIVES["reg:squarederror"]
    if objective is not None and objective.task in (Task.REGRESSION, Task.PROBABILITY):
        return objective, None
    if objective is not None and objective.task == Task.BINARY and labels.within_unit_range:
        return objective, (False, True) if labels.kinds == {"bool"} else (0, 1)

    classes = _with_absent_classes(distinct_labels(raw.partitions, labels, raw.label_name, comm), raw, params)
    if len(classes) < 2:
        raise DataError(f"The {raw.label_name} is {classes[0]!r} in every row, so there is nothing to learn.")
    if objective is None:
        is_binary = len(classes) == 2 and params.num_class is None
        objective = OBJECTIVES["binary:logistic" if is_binary else "multi:softprob"]
    if objective.task == Task.BINARY and len(classes) > 2:
        raise DataError(
            f"The {raw.label_name} has {len(classes)} classes ({listed(classes)}), but {objective.name} "
            "tells two apart. Use multi:softprob."
        )
    if objective.predicts_class and isinstance(classes[0], int) and classes != tuple(range(len(classes))):
        raise DataError(
            f"{objective.name} predicts classes' positions, which would pass for the {raw.label_name} "
            f'({listed(classes)}). Number them from 0, or use multi:softprob and predict with output="class".'
        )
    return objective, classes


def _with_absent_classes(found: Classes, raw: RawRows, params: Params) -> Classes:
    """As in XGBoost, `num_class` may count class numbers that no row has."""
    if params.num_class is None or params.num_class == len(found):
        return found
    if "text" not in raw.labels.kinds and raw.labels.least >= 0 and raw.labels.most < params.num_class:
        return tuple(range(params.num_class))
    raise DataError(
        f"num_class is {params.num_class}, but the {raw.label_name} has {len(found)} classes "
        f"({listed(found)}). Leave num_class out."
    )
