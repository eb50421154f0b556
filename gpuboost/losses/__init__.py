"""Objectives and metrics, each written once as formulas that run on both devices."""

from gpuboost.losses.metrics import METRICS, Metric
from gpuboost.losses.objectives import OBJECTIVES, Objective

__all__ = ["METRICS", "OBJECTIVES", "Metric", "Objective"]
