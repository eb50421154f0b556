"""Objectives and metrics, each written once as formulas that run on both devices."""

from gpuboost.losses.metrics import METRICS, Metric, check_metrics, higher_is_better, metric_for
from gpuboost.losses.objectives import OBJECTIVES, Objective, check_objective, objective_for
from gpuboost.losses.settings import LossSettings

__all__ = [
    "METRICS",
    "OBJECTIVES",
    "LossSettings",
    "Metric",
    "Objective",
    "check_metrics",
    "check_objective",
    "higher_is_better",
    "metric_for",
    "objective_for",
]
