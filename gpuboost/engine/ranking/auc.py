"""The areas under the ROC and the precision-recall curve, and the approximate median significance."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuboost.engine.boosting.interfaces import DatasetContext, MetricEvaluator
from gpuboost.engine.boosting.margins import total_weight
from gpuboost.engine.ranking.evaluators import (
    DeviceEvaluator,
    GatheredRows,
    PageGroups,
    SummingEvaluator,
    always_nan,
    page_groups_of,
    require_one_output,
)
from gpuboost.engine.ranking.groups import (
    ONE,
    QueryGroups,
    has_groups,
    log,
    require_labels,
    to_fixed_point,
    to_float64,
)
from gpuboost.engine.round_buffers import STRETCH_ROUNDS, RoundLog
from gpuboost.errors import DataError
from gpuboost.kernels.ranking_structs import ROC_TILE, RocSums
from gpuboost.objectives.objectives import Task
from gpuboost.runtime.arrays import Array

_UNITS_FOR_ALL_ROWS = 2.0**61
_UNITS_FOR_A_GROUPED_ROW = 2.0**31
_MIN_GROUP_ROWS = 3
_BACKGROUND_REGULARISER = 10.0


class _ClassWeights:
    """The weight of the positive or of the negative rows, in float64.

    Each part is worked out when it is asked for, since it is as long as the evaluation set.
    """

    def __init__(self, groups: QueryGroups, by_slot: Array, ties: tuple[Array, Array]) -> None:
        self._groups, self._sums, (self._begins, self._ends) = groups, groups.prefix(by_slot), ties
        self._edges = self._sums[groups.starts]
        self.total = (self._edges[1:] - self._edges[:-1]).astype(np.float64)  # By group.

    def own(self) -> Array:
        """Return the weight in each slot."""
        return (self._sums[1:] - self._sums[:-1]).astype(np.float64)

    def above(self) -> Array:
        """Return, for each slot, the weight of the rows with a higher score."""
        return (self._sums[self._begins] - self._groups.spread(self._edges[:-1])).astype(np.float64)

    def tied(self) -> Array:
        """Return, for each slot, the weight of the rows with the same score."""
        return (self._sums[self._ends] - self._sums[self._begins]).astype(np.float64)


def make_auc(context: DatasetContext, name: str) -> MetricEvaluator:
    """Return the evaluator of `auc`, over all rows or as a mean over query groups."""
    if _is_ranking(context):
        return _mean_over_valid(context, [_ordered_pairs(queries) for queries in page_groups_of(context)])
    return _RocArea(context, name)


def make_aucpr(context: DatasetContext, name: str) -> MetricEvaluator:
    """Return the evaluator of `aucpr`, over all rows or as a mean over query groups."""
    if _is_ranking(context):
        _require_unit_labels(context, name)
        return _mean_over_valid(context, [_grouped_pr_area(queries) for queries in page_groups_of(context)])
    return _gathered_pr_area(context, name)


def make_ams(context: DatasetContext, name: str) -> MetricEvaluator:
    """Return the evaluator of `ams@ratio`, the approximate median significance."""
    require_one_output(context, name)
    gathered = GatheredRows(context, name)
    groups, xp, rows = gathered.groups, gathered.groups.xp, gathered.groups.layout.rows
    weight, scale = _scaled_weight(gathered, context)
    signal, background = (
        to_fixed_point(gathered.labels[0] > 0.5, weight),
        to_fixed_point(~(gathered.labels[0] > 0.5), weight),
    )
    is_counted = xp.broadcast_to(xp.asarray(weight > 0), (rows,))
    counted = int(is_counted.sum())
    top = int(np.float32(name.partition("@")[2]) * np.float32(counted)) or counted
    # As in XGBoost, a ratio of 0 or 1 asks for the best cut, and no cut takes the last row.
    cuts = slice(0, counted) if top >= counted else slice(top, top + 1)

    def measure() -> Array:
        order = groups.sort(xp.where(is_counted, gathered.scores()(0), np.float32(-np.inf)))
        s = groups.prefix(signal[order])[cuts] / scale
        b = groups.prefix(background[order])[cuts] / scale + _BACKGROUND_REGULARISER
        squares = 2.0 * ((s + b) * log(1.0 + s / b, groups.backend) - s)
        if top >= counted:
            squares *= (groups.ties()[0] == xp.arange(rows))[cuts]
        return squares.max(keepdims=True)

    return DeviceEvaluator(context, measure, lambda square: math.sqrt(max(square[0], 0.0)))


def _is_ranking(context: DatasetContext) -> bool:
    return has_groups(context) and context.task.outputs == 1


def _require_unit_labels(context: DatasetContext, name: str) -> None:
    need = f"{name} takes labels from 0 to 1. Use another eval_metric"
    require_labels(context, lambda labels: (labels >= 0) & (labels <= 1), need)


def _scaled_weight(gathered: GatheredRows, context: DatasetContext) -> tuple[Array | float, float]:
    """Return each row's weight in units that fit int64 all together, and the units in 1."""
    backend, weight = context.backend, gathered.weight()
    scale = _UNITS_FOR_ALL_ROWS / total_weight(context.cache.data, backend, context.comm)
    return scale if weight is None else to_float64(weight, backend) * scale, scale


def _class_weights(
    groups: QueryGroups, scores: Array, target: Array, weight: Array | float
) -> tuple[_ClassWeights, _ClassWeights]:
    rows, target = groups.sort(scores), target.astype(np.float64)
    ties = groups.ties()
    positive = _ClassWeights(groups, to_fixed_point(target, weight)[rows], ties)
    return positive, _ClassWeights(groups, to_fixed_point(1.0 - target, weight)[rows], ties)


def _pr_area(groups: QueryGroups, positive: _ClassWeights, negative: _ClassWeights) -> Array:
    group_weights = _precision(groups, positive, negative).clip(0.0, 1.0) * positive.own()
    return groups.sums(group_weights / groups.spread(groups.xp.maximum(positive.total, 1.0)))


def _precision(groups: QueryGroups, positive: _ClassWeights, negative: _ClassWeights) -> Array:
    """Within a tie, true and false positives grow in proportion; this is the mean of that precision."""
    xp = groups.xp
    tied = xp.maximum(positive.tied() + negative.tied(), 1.0)
    lag = (negative.above() * positive.tied() - positive.above() * negative.tied()) / tied
    lag *= log(1.0 + tied / xp.maximum(positive.above() + negative.above(), 1.0), groups.backend)
    return (positive.tied() - lag) / tied


def _gathered_classes(context: DatasetContext, name: str) -> GatheredRows:
    """Gather rows whose labels are either classes, or a number from 0 to 1 for each output."""
    gathered, outputs = GatheredRows(context, name), context.task.outputs
    if not _has_classes(context):
        _require_unit_labels(context, name)
        if len(gathered.labels) != outputs:
            raise DataError(f"{name} needs a label for each of {outputs} outputs. Use another eval_metric.")
    return gathered


def _has_classes(context: DatasetContext) -> bool:
    return context.task.objective.task == Task.MULTICLASS


def _mean_area(areas: np.ndarray, positives: np.ndarray, negatives: np.ndarray, by_prevalence: bool) -> float:
    if not (positives.all() and negatives.all()):
        return math.nan
    weights = positives if by_prevalence else np.ones(len(areas))
    return min(math.fsum(areas * weights) / math.fsum(weights), 1.0)


def _gathered_pr_area(context: DatasetContext, name: str) -> MetricEvaluator:
    """Return the evaluator of `aucpr` over all rows, which is an unweighted mean over the outputs."""
    gathered, outputs = _gathered_classes(context, name), context.task.outputs
    weight, _ = _scaled_weight(gathered, context)

    def measure() -> Array:
        scores, results = gathered.scores(), []
        for output in range(outputs):
            target = gathered.labels[0] == output if _has_classes(context) else gathered.labels[output]
            positive, negative = _class_weights(gathered.groups, scores(output), target, weight)
            results += [_pr_area(gathered.groups, positive, negative), positive.total, negative.total]
        return gathered.groups.xp.concatenate(results)

    def finish(results: np.ndarray) -> float:
        areas, positives, negatives = results.reshape(outputs, 3).T
        return _mean_area(areas, positives, negatives, by_prevalence=False)

    return DeviceEvaluator(context, measure, finish)


class _RocArea:
    """The evaluator of `auc` over all rows, which is a mean over the outputs.

    Classes count by their prevalence, and the columns of a label count equally.
    """

    is_capturable = True

    def __init__(self, context: DatasetContext, name: str) -> None:
        self._context, self._gathered = context, _gathered_classes(context, name)
        backend, outputs, rows = context.backend, context.task.outputs, context.cache.data.total_rows
        weight, _ = _scaled_weight(self._gathered, context)
        self._weight = backend.xp.broadcast_to(backend.xp.asarray(weight), (rows,))
        sizes = (rows, rows, rows + 1, rows // ROC_TILE + 1)
        self._sums = RocSums(*(backend.xp.empty(size, np.int64) for size in sizes))
        self._totals = np.empty((outputs, 2))
        for output in range(outputs):
            self._weigh_classes(output)
            self._totals[output] = int(self._sums.positive.sum()), int(self._sums.negative.sum())
        self._areas = backend.zeros((outputs, 1), np.int64)
        self._kept = RoundLog(self._areas, STRETCH_ROUNDS, backend)

    def measure(self) -> None:
        groups, scores = self._gathered.groups, self._gathered.scores()
        for output, (area, totals) in enumerate(zip(self._areas, self._totals.tolist(), strict=True)):
            if len(self._areas) > 1:
                self._weigh_classes(output)
            groups.sort(scores(output))
            groups.backend.roc_area(groups.ranking, self._sums, max(math.prod(totals), 1.0), ONE, area)

    def keep(self) -> None:
        self._kept.append()

    def collect(self, rounds: int) -> list[float]:
        by_round = self._context.backend.download(self._kept.take(rounds))[:, :, 0] / ONE
        positives, negatives = self._totals.T
        return [_mean_area(areas, positives, negatives, _has_classes(self._context)) for areas in by_round]

    def _weigh_classes(self, output: int) -> None:
        apply, labels = self._context.backend.apply, self._gathered.labels
        weights = self._sums.positive, self._sums.negative
        if _has_classes(self._context):
            apply(_weights_of_class, (labels[0], self._weight, float(output)), weights)
        else:
            apply(_weights_of_target, (labels[output], self._weight), weights)


def _weights_of_class(label: Array, weight: Array, number: Array) -> tuple[Array, Array]:
    return _weights_of_target(label == number, weight)


def _weights_of_target(target: Array, weight: Array) -> tuple[Array, Array]:
    """Divide a row's weight between the positive and the negative class, in fixed point."""
    target = target.astype(np.float64)
    return to_fixed_point(target, weight), to_fixed_point(1.0 - target, weight)


class _GroupValues(NamedTuple):
    """One page's groups for a metric: their weights, and a function that computes their values."""

    group_weights: Array  # By group: its part of all groups' weight, or 0 if it has no value.
    values: Callable[[], Array]


def _mean_over_valid(context: DatasetContext, pages: list[_GroupValues]) -> MetricEvaluator:
    """Return an evaluator of the weighted mean over the groups that have a value."""
    valid = (
        sum(context.comm.allgather(sum(int(to_fixed_point(page.group_weights).sum()) for page in pages)))
        / ONE
    )
    if not valid:
        return always_nan(context)
    return SummingEvaluator(
        context, lambda: [to_fixed_point(page.values() * page.group_weights / valid) for page in pages]
    )


def _ordered_pairs(queries: PageGroups) -> _GroupValues:
    """As in XGBoost, of two rows with one label the earlier should have the higher score."""
    groups = queries.groups
    by_label = groups.sort(queries.label).copy()

    def values() -> Array:
        counts = groups.xp.empty(groups.layout.rows, np.int64)
        groups.backend.count_lower_scores(groups.layout, queries.scores()[by_label], counts)
        return groups.totals(counts) / groups.xp.maximum(groups.sizes * (groups.sizes - 1), 1)

    return _GroupValues(queries.group_weights * (groups.sizes >= _MIN_GROUP_ROWS), values)


def _grouped_pr_area(queries: PageGroups) -> _GroupValues:
    def class_weights(scores: Array) -> tuple[_ClassWeights, _ClassWeights]:
        return _class_weights(queries.groups, scores, queries.label, _UNITS_FOR_A_GROUPED_ROW)

    positive, negative = class_weights(queries.label)
    is_valid = (positive.total > 0) & (negative.total > 0)
    return _GroupValues(
        queries.group_weights * is_valid, lambda: _pr_area(queries.groups, *class_weights(queries.scores()))
    )
