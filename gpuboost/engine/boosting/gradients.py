"""Computes each round's gradient pairs from the margins.

Most objectives are one elementwise function, from `gpuboost.objectives`. Those that need sums over all rows
are here, and those that sort rows are in `gpuboost.engine.ranking`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gpuboost.data.ingest.weights import summarize_weights
from gpuboost.engine import ranking
from gpuboost.engine.boosting.custom import CustomGradients
from gpuboost.engine.boosting.interfaces import DatasetContext, GradientComputer
from gpuboost.engine.boosting.margins import CachedPage, total_weight
from gpuboost.engine.boosting.quantize import MAX_COUNT_WEIGHT, GradientQuantizer, ObjectiveQuantizer
from gpuboost.kernels import exact_sum
from gpuboost.kernels.backend import Backend
from gpuboost.objectives import objectives
from gpuboost.objectives.objectives import Task
from gpuboost.objectives.weighting import (
    CountWeighted,
    rounded_product,
    rounding_error,
    rounding_error_of_abs,
    times_weight,
)
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.elementwise import ElementwiseFunction, Inputs, apply_each
from gpuboost.runtime.math import sigmoid
from gpuboost.validation import MAX_NUMBER

_MAX_WEIGHT_IN_SCALE = 32  # Times a typical one.


def make_gradient_computer(context: DatasetContext, has_wide_sums: bool = False) -> GradientComputer:
    """Return the gradient computer for the task's objective."""
    if context.task.custom_objective:
        return CustomGradients(context, context.task.custom_objective)
    if factory := _non_elementwise_factory(context):
        return factory(context)
    if not has_wide_sums and _has_counts(context):
        return _CountGradients(context)
    if not has_wide_sums and context.task.outputs == 1:
        return _OnePassGradients(context)
    return _ElementwiseGradients(context)


def make_quantizer(
    gradients: GradientComputer, context: DatasetContext, has_wide_sums: bool
) -> GradientQuantizer:
    """Return the quantizer for the gradients that `gradients` computes."""
    if isinstance(gradients, _CountGradients | _OnePassGradients):
        return gradients.quantizer
    rows = context.cache.data.total_rows
    return GradientQuantizer(context.task.outputs, rows, context.backend, context.comm, has_wide_sums)


def add_derivatives(context: DatasetContext, pairs: list[Array], limbs: Array) -> None:
    """Add this rank's weighted gradient pairs to int64 `[outputs, 2, LIMBS]`. `pairs` is scratch space."""
    if factory := _non_elementwise_factory(context):
        factory(context).compute(pairs, None)
        for page_pairs in pairs:
            context.backend.add_exactly(page_pairs, limbs)
    else:
        _ElementwiseGradients(context).add_sums(pairs, limbs)


def _non_elementwise_factory(context: DatasetContext) -> Callable[[DatasetContext], GradientComputer] | None:
    name = context.task.objective.name
    return ranking.GRADIENTS.get(name) or _NON_ELEMENTWISE.get(name)


def _has_counts(context: DatasetContext) -> bool:
    """Whether the weights on all ranks are small integers."""
    weights = (page.weight for page in context.cache.data.pages)
    are_counts = all(weight is not None and _are_counts(weight, context.backend) for weight in weights)
    return all(context.comm.allgather(are_counts))


def _are_counts(weights: Array, backend: Backend) -> bool:
    found = backend.xp.empty(len(weights), bool)
    backend.apply(_is_count, (weights,), (found,))
    return bool(found.all())


def _is_count(weight: Array) -> Array:
    return np.minimum(np.rint(weight), MAX_COUNT_WEIGHT) == weight


def row_inputs(cached: CachedPage, scores: Array, task: Task) -> list[Inputs]:
    """Return, for each output, the weight, its row of `scores`, and its label or both bounds."""
    page = cached.page
    if task == Task.INTERVAL:
        return [(page.weight_or_one, scores[0], *page.labels)]
    return [(page.weight_or_one, one, page.labels[i % len(page.labels)]) for i, one in enumerate(scores)]


class _ElementwiseGradients:
    """An objective whose gradient pair is an elementwise function of each row."""

    is_capturable = True

    def __init__(self, context: DatasetContext) -> None:
        self._context, self._objective = context, context.task.objective

    def compute(self, pairs: list[Array], round_key: Array) -> None:
        for cached, page_pairs in zip(self._context.cache.pages, pairs, strict=True):
            self._fill(page_pairs, self._objective.weighted_derivatives, self._inputs(cached))

    def add_sums(self, pairs: list[Array], limbs: Array, absolute: bool = False) -> None:
        """Sum the pairs without rounding a product, so a weight adds what copies of its row would."""
        backend, weighted = self._context.backend, self._objective.weighted_derivatives
        rest = rounding_error_of_abs if absolute else rounding_error
        for cached, page_pairs in zip(self._context.cache.pages, pairs, strict=True):
            inputs = self._inputs(cached)
            self._fill(page_pairs, replace(weighted, weigh=rounded_product), inputs)
            backend.add_exactly(page_pairs, limbs, absolute)
            if cached.page.weight is not None:
                self._fill(page_pairs, replace(weighted, weigh=rest), inputs)
                backend.add_exactly(page_pairs, limbs)

    def _fill(self, pairs: Array, function: ElementwiseFunction, inputs: Sequence[Inputs]) -> None:
        apply_each(self._context.backend.apply, function, inputs, [(p[:, 0], p[:, 1]) for p in pairs])

    def _inputs(self, cached: CachedPage) -> Sequence[Inputs]:
        objective = self._objective
        rows = zip(
            row_inputs(cached, cached.margins, objective.task), self._extra_inputs(cached), strict=True
        )
        return [(*row, *objective.constants(i), *extra) for i, (row, extra) in enumerate(rows)]

    def _extra_inputs(self, cached: CachedPage) -> Sequence[Inputs]:
        """Return the function's last inputs, for each output."""
        extra = self._objective.link.row_context(self._context.backend.apply, cached.margins, cached.scratch)
        return [extra] * len(cached.margins)


class _OnePassGradients(_ElementwiseGradients):
    """For one output: the pass that computes the gradients also sums their magnitudes for the quantizer."""

    def __init__(self, context: DatasetContext) -> None:
        super().__init__(context)
        self.quantizer = ObjectiveQuantizer(1, context.cache.data.total_rows, context.backend, context.comm)

    def compute(self, pairs: list[Array], round_key: Array) -> None:
        self.quantizer.choose_from(partial(self._fill_and_sum, pairs))

    def _fill_and_sum(self, pairs: list[Array], magnitudes: Array) -> None:
        backend, function = self._context.backend, self._objective.weighted_derivatives
        for cached, page_pairs in zip(self._context.cache.pages, pairs, strict=True):
            backend.apply_and_add_magnitudes(function, self._inputs(cached)[0], page_pairs[0], magnitudes)


class _CountGradients(_ElementwiseGradients):
    """For weights that are counts: a row adds to a histogram the very integers that its copies would.

    For that, the quantizer chooses the scale that the copies would have.
    """

    def __init__(self, context: DatasetContext) -> None:
        super().__init__(context)
        total_count = int(total_weight(context.cache.data, context.backend, context.comm))
        self.quantizer = ObjectiveQuantizer(context.task.outputs, total_count, context.backend, context.comm)
        weighted = self._objective.weighted_derivatives
        self._count_weighted = CountWeighted(weighted.function, weighted.choices)

    def compute(self, pairs: list[Array], round_key: Array) -> None:
        self.quantizer.choose_from(partial(self.add_sums, pairs, absolute=True))
        xp, units = self._context.backend.xp, self.quantizer.units
        for cached, page_pairs in zip(self._context.cache.pages, pairs, strict=True):
            by_row = xp.broadcast_to(units[:, :, None], (*units.shape, cached.page.rows))
            inputs = [(*row, *pair) for row, pair in zip(self._inputs(cached), by_row, strict=True)]
            self._fill(page_pairs, self._count_weighted, inputs)


class _SmoothedGradients(_ElementwiseGradients):
    """An objective whose derivatives depend on the scale of each output's residuals over all rows."""

    def __init__(self, context: DatasetContext) -> None:
        super().__init__(context)
        backend, outputs = context.backend, context.task.outputs
        data = context.cache.data
        # A few huge weights would set the scale alone, and shrink it to nothing once their rows are fitted.
        typical = summarize_weights((page.weight for page in data.pages), context.comm).typical
        self._max_weight = min(typical * _MAX_WEIGHT_IN_SCALE, MAX_NUMBER)
        self._weight = total_weight(data, backend, context.comm, self._max_weight)
        self._limbs = backend.zeros((outputs, 2, exact_sum.LIMBS), np.int64)
        self._scales = backend.zeros((outputs,), np.float32)

    def compute(self, pairs: list[Array], round_key: Array) -> None:
        backend = self._context.backend
        self._limbs.fill(0)
        for cached, page_pairs in zip(self._context.cache.pages, pairs, strict=True):
            # The pairs serve as scratch space. The sum of their second halves is not used.
            rows = row_inputs(cached, cached.margins, self._objective.task)
            inputs = [(self._max_weight, *row) for row in rows]
            apply_each(backend.apply, _weighted_root_residual, inputs, [(p[:, 0],) for p in page_pairs])
            backend.add_exactly(page_pairs, self._limbs)
        self._context.comm.reduce_in_place(self._limbs)
        backend.apply(_squared_mean, (self._weight, *self._limbs[:, 0].T), (self._scales,))
        super().compute(pairs, round_key)

    def _extra_inputs(self, cached: CachedPage) -> Sequence[Inputs]:
        by_row = self._context.backend.xp.broadcast_to(self._scales[:, None], cached.margins.shape)
        return [(scale,) for scale in by_row]


def _weighted_root_residual(max_weight: Array, weight: Array, margin: Array, label: Array) -> Array:
    return times_weight(objectives.root_residual(margin, label), np.minimum(weight, max_weight))


def _squared_mean(weight: Array, *limbs: Array) -> Array:
    mean = exact_sum.rounded(*limbs) / weight
    return mean * mean


class _ExpectileGradients:
    """Expectile regression.

    A margin moves its own expectile and all above it, so their derivatives add up from the top down.
    """

    is_capturable = True

    def __init__(self, context: DatasetContext) -> None:
        self._context = context
        self._sums = [
            context.backend.row_array((2, one.page.rows), np.float32) for one in context.cache.pages
        ]

    def compute(self, pairs: list[Array], round_key: Array) -> None:
        apply, objective = self._context.backend.apply, self._context.task.objective
        for cached, page_pairs, sums in zip(self._context.cache.pages, pairs, self._sums, strict=True):
            predictions = page_pairs[:, :, 0]
            objective.link.predict(apply, cached.margins, cached.scratch, predictions)
            above: Inputs = (0.0, 0.0)
            for output, row in reversed(list(enumerate(row_inputs(cached, predictions, objective.task)))):
                inputs = (*row, *objective.constants(output), cached.margins[output], float(output), *above)
                above = tuple(sums)
                apply(_add_expectile, inputs, (*page_pairs[output].T, *above))


def _add_expectile(
    weight: Array, prediction: Array, label: Array, level: Array, margin: Array, output: Array, *above: Array
) -> tuple[Array, ...]:
    pair = objectives.expectile(prediction, label, level)
    gradient, hessian = above[0] + times_weight(pair[0], weight), above[1] + times_weight(pair[1], weight)
    slope = np.where(output == 0.0, 1.0, sigmoid(margin))
    return slope * gradient, slope * slope * hessian, gradient, hessian


_NON_ELEMENTWISE: dict[str, Callable[[DatasetContext], GradientComputer]] = {
    "reg:pseudohubererror": _SmoothedGradients,
    "reg:absoluteerror": _SmoothedGradients,
    "reg:quantileerror": _SmoothedGradients,
    "reg:expectileerror": _ExpectileGradients,
}
