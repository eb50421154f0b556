"""Evaluates the metrics of an evaluation set after each round.

Metrics that are a mean of the rows' losses are here. Those that sort rows are in `gpuboost.engine.ranking`,
and a user's own are run by `custom`.
"""

import math

import numpy as np

from gpuboost.engine import ranking
from gpuboost.engine.boosting.custom import CustomMetricEvaluator
from gpuboost.engine.boosting.gradients import row_inputs
from gpuboost.engine.boosting.interfaces import DatasetContext, MetricEvaluator
from gpuboost.engine.boosting.margins import CachedPage, label_range, total_weight
from gpuboost.engine.round_buffers import STRETCH_ROUNDS, RoundLog
from gpuboost.engine.task import require_labels_within
from gpuboost.errors import DataError
from gpuboost.kernels import exact_sum
from gpuboost.objectives import Metric, ranges
from gpuboost.objectives.metrics import REDUCER_SCRATCH_ROWS, metric_base_name
from gpuboost.objectives.objectives import Task
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.elementwise import apply_each

_SQUARABLE = ranges.ValidRange("be from 1e-16 to 1e18", 1e-16, 1e18)


def make_evaluators(context: DatasetContext) -> dict[str, MetricEvaluator]:
    """Return an evaluator for each of the task's metrics, by its name in the history."""
    means = [one for one in context.task.metrics if isinstance(one, Metric) and one.loss]
    sums = _LossSums(context, means) if means else None  # It refuses weights that are all 0.
    _require_valid_labels(context, means)
    evaluators: dict[str, MetricEvaluator] = {}
    for metric in context.task.metrics:
        if not isinstance(metric, Metric):
            evaluators[metric.name] = CustomMetricEvaluator(context, metric)
        elif sums and metric.loss:
            evaluators[metric.name] = _MeanLoss(context, sums, means.index(metric))
        else:
            evaluators[metric.name] = ranking.METRICS[metric_base_name(metric.name)](context, metric.name)
    return evaluators


def _require_valid_labels(context: DatasetContext, metrics: list[Metric]) -> None:
    if all(metric.labels == ranges.ANY and not metric.squares_errors for metric in metrics):
        return
    lowest, highest = label_range(context.cache.data, context.comm)
    for metric in metrics:
        label, user = "label of an evaluation set", f"eval_metric {metric.name}"
        require_labels_within(metric.labels, lowest, highest, label, user)
        if metric.squares_errors and (size := max(-lowest, highest)) and not _SQUARABLE.holds(size):
            raise DataError(
                f"The {label} reaches {size:g}, and {user} cannot square that in float32. Its size must "
                f"{_SQUARABLE.requirement}. Scale it, or use mae."
            )


class _LossSums:
    """The exact sums of several metrics' losses over a rank's rows, from one pass of predictions."""

    def __init__(self, context: DatasetContext, metrics: list[Metric]) -> None:
        self._context, self.metrics = context, metrics
        backend, task = context.backend, context.task
        self.weight = total_weight(context.cache.data, backend, context.comm) * task.targets
        self.limbs = backend.zeros((len(metrics), 1, exact_sum.LIMBS), np.int64)
        # As in XGBoost, the metrics of intervals read the margin, which is the logarithm of the time.
        objective = task.objective
        self._reads_margins = objective.link.is_identity or objective.task == Task.INTERVAL
        rows = max((cached.page.rows for cached in context.cache.pages), default=0)
        self._predictions = backend.xp.empty((0 if self._reads_margins else task.outputs, rows), np.float32)
        self._reduced = backend.xp.empty(
            (REDUCER_SCRATCH_ROWS if metrics[0].reducer else 0, rows), np.float32
        )
        self._losses = backend.xp.empty(task.targets * rows, np.float32)

    def measure(self) -> None:
        self.limbs.fill(0)
        for cached in self._context.cache.pages:
            predictions = self._predict(cached)
            for index, metric in enumerate(self.metrics):
                losses = self._weighted_losses(metric, cached, predictions)
                self._context.backend.add_exactly(losses.reshape(1, -1, 1), self.limbs[index : index + 1])

    def _predict(self, cached: CachedPage) -> Array:
        if self._reads_margins:
            return cached.margins
        predictions, link = self._predictions[:, : cached.page.rows], self._context.task.objective.link
        link.predict(self._context.backend.apply, cached.margins, cached.scratch, predictions)
        return predictions

    def _weighted_losses(self, metric: Metric, cached: CachedPage, predictions: Array) -> Array:
        apply, page = self._context.backend.apply, cached.page
        if metric.reducer:
            predictions = metric.reducer(apply, predictions, page.label, self._reduced[:, : page.rows])[None]
        losses = self._losses[: math.prod(predictions.shape)].reshape(predictions.shape)
        rows = row_inputs(cached, predictions, self._context.task.objective.task)
        inputs = [(*row, *metric.constants(output)) for output, row in enumerate(rows)]
        apply_each(apply, metric.weighted_loss, inputs, [(one,) for one in losses])
        return losses


class _MeanLoss:
    """Evaluates one of the metrics of a `_LossSums`. The first of them measures for all."""

    is_capturable = True

    def __init__(self, context: DatasetContext, sums: _LossSums, index: int) -> None:
        self._context, self._sums, self._index = context, sums, index
        self._kept = RoundLog(sums.limbs[index, 0], STRETCH_ROUNDS, context.backend)

    def measure(self) -> None:
        if self._index == 0:
            self._sums.measure()

    def keep(self) -> None:
        self._kept.append()

    def collect(self, rounds: int) -> list[float]:
        backend, finish = self._context.backend, self._sums.metrics[self._index].finish
        sums = backend.download(self._kept.take(rounds))
        self._context.comm.reduce_in_place(sums)
        return [finish(exact_sum.to_float(limbs) / self._sums.weight) for limbs in sums]
