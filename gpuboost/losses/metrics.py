"""The table of metrics, under XGBoost's names. Each is a weighted mean of a loss a row; lower is better."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.checks import one_of
from gpuboost.losses.elementary import log
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.formulas import Apply, Formula

SCRATCH_ROWS = 2
_LEAST_PROBABILITY = 1e-16

# (apply, predictions [outputs, rows], label, scratch) -> the one number a row that a loss looks at
Reading = Callable[[Apply, Array, Array, Array], Array]


def _only_output(apply: Apply, predictions: Array, label: Array, scratch: Array) -> Array:
    return predictions[0]


def _probability_of_label(apply: Apply, predictions: Array, label: Array, scratch: Array) -> Array:
    for output, probability in enumerate(predictions):
        apply(_keep_if_label, (scratch[0], probability, label, float(output)), (scratch[0],))
    return scratch[0]


def _keep_if_label(kept: Array, probability: Array, label: Array, output: Array) -> Array:
    return np.where(label == output, probability, kept)


def _likeliest_class(apply: Apply, predictions: Array, label: Array, scratch: Array) -> Array:
    best = (scratch[0], scratch[1])
    for output, probability in enumerate(predictions):
        apply(_keep_if_likelier, (*(best if output else (0.0, -1.0)), probability, float(output)), best)
    return scratch[0]


def _keep_if_likelier(best: Array, highest: Array, probability: Array, output: Array) -> tuple[Array, Array]:
    return np.where(probability > highest, output, best), np.maximum(probability, highest)


@dataclass(frozen=True)
class Metric:
    name: str
    loss: Formula  # (reading, label) -> the row's loss
    reading: Reading = _only_output
    finish: Callable[[float], float] = float

    @property
    def is_multiclass(self) -> bool:
        return self.reading is not _only_output

    def weighted_loss(self, reading: Array, label: Array, weight: Array) -> Array:
        return self.loss(reading, label) * weight


def _squared_error(prediction: Array, label: Array) -> Array:
    return (prediction - label) * (prediction - label)


def _surprise(probability: Array, label: Array = None) -> Array:
    return -log(np.maximum(probability, _LEAST_PROBABILITY))


def _binary_surprise(probability: Array, label: Array) -> Array:
    return label * _surprise(probability) + (1.0 - label) * _surprise(1.0 - probability)


def _binary_mistake(probability: Array, label: Array) -> Array:
    return np.where(probability > 0.5, 1.0 - label, label)


def _wrong_class(likeliest: Array, label: Array) -> Array:
    return (likeliest != label).astype(np.float32)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("rmse", _squared_error, finish=math.sqrt),
        Metric("logloss", _binary_surprise),
        Metric("error", _binary_mistake),
        Metric("mlogloss", _surprise, _probability_of_label),
        Metric("merror", _wrong_class, _likeliest_class),
    )
}


def check_metrics(name: str, value: Any) -> tuple[Any, ...]:
    names = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(one_of(*METRICS)(name, one) for one in names))


def higher_is_better(metric: str) -> bool:
    """By a metric's name in a history."""
    return False
