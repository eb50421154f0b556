"""Objectives and metrics that depend on the order of rows by score or by time, and so are no formulas."""

from collections.abc import Callable

from gpuboost.engine.steps import Gradients, Meter, Setting

GRADIENTS: dict[str, Callable[[Setting], Gradients]] = {}
# By a metric's name without its `@` and `-` parts. The factory is given the whole name.
METERS: dict[str, Callable[[Setting, str], Meter]] = {}
