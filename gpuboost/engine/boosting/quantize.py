"""Chooses the fixed point in which gradients become integers, so that the order of a sum cannot matter.

XGBoost's default regularization, and sums in 32 bits, both assume that a row's hessian is about 1.
`choose_scaling` adapts both to the job's weights and labels, once. A `GradientQuantizer` then picks a scale
for each round.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.ingest.weights import WeightSummary, require_resolvable, summarize_weights
from gpuboost.engine.boosting.interfaces import DatasetContext
from gpuboost.engine.boosting.margins import label_range
from gpuboost.errors import DataError
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.exact_sum import LIMBS, TYPICAL_BITS
from gpuboost.objectives.objectives import Task
from gpuboost.runtime.arrays import Array

# Hessians down to this size keep XGBoost's defaults, so that ordinary data gets XGBoost's trees.
_MIN_ORDINARY_HESSIAN = 1 / 16
# Beyond these multiples of a light row, the usual fixed point leaves that row under 7 bits.
_MAX_NARROW_MEAN, _MAX_NARROW_HEAVIEST = 2.0**12, 2.0**23
# Beyond this multiple of a typical row, so does the wide one.
_MAX_TOTAL_WEIGHT = 2.0**52
_MIN_HESSIAN = 1e-32  # Its fixed point is still a normal float32.
# Times a typical gradient in fixed point, it still fits the 24 bits of a float32.
MAX_COUNT_WEIGHT = 2.0 ** (24 - TYPICAL_BITS)


@dataclass(frozen=True)
class GradientScaling:
    """The settings of the tree grower that depend on the size of a job's gradients."""

    regularization: float = 1.0  # The default of `reg_lambda` and of `min_child_weight`.
    has_wide_sums: bool = False  # Whether a row may add more than 32 bits to a histogram.
    copies_per_row: float = 1.0  # If the weights are counts, their mean is no more than this.


def choose_scaling(context: DatasetContext) -> GradientScaling:
    """Derive the scaling from the weights and labels. It is the same on every rank."""
    data, task = context.cache.data, context.task
    weights = summarize_weights((page.weight for page in data.pages), context.comm)
    require_resolvable(weights, _MAX_TOTAL_WEIGHT / data.total_rows)
    # Ranking divides the weights by their mean.
    hessian = weights.typical / weights.mean if task.objective.task == Task.RANKING else weights.typical
    if task.objective.hessian_scale and not task.custom_objective:
        extremes = label_range(data, context.comm)
        hessian *= task.objective.hessian_scale(*extremes, task.objective.settings) or 1.0
    if hessian < _MIN_HESSIAN:
        raise DataError(
            f"With these labels and weights, the hessians of {task.objective.name} are about "
            f"{hessian:.0e}, too small for float32. Scale the labels or the weights to be nearer to 1."
        )
    is_ordinary = hessian >= _MIN_ORDINARY_HESSIAN
    may_be_counts = weights.light >= 1 and weights.heaviest <= MAX_COUNT_WEIGHT
    return GradientScaling(
        regularization=1.0 if is_ordinary else 2.0 ** round(math.log2(hessian)),
        has_wide_sums=_needs_wide_sums(weights, context),
        copies_per_row=max(weights.mean, 1.0) if may_be_counts else 1.0,
    )


def _needs_wide_sums(weights: WeightSummary, context: DatasetContext) -> bool:
    objective = context.task.objective
    positive_weight = (
        objective.settings.scale_pos_weight if "scale_pos_weight" in objective.param_names else 1.0
    )
    light = weights.light / max(positive_weight, 1 / positive_weight) if positive_weight else weights.light
    return (
        weights.mean > light * _MAX_NARROW_MEAN
        or weights.heaviest > light * _MAX_NARROW_HEAVIEST
        or objective.name == "reg:squaredlogerror"  # Its hessians fall with the square of the label.
    )


class GradientQuantizer:
    """Chooses the same scale on all ranks, from the exact sums of the gradients' magnitudes.

    `units` is float64 `[outputs, 2]`: the gradient and the hessian that the integer 1 stands for.
    """

    def __init__(
        self, outputs: int, total_rows: int, backend: Backend, comm: Communicator, is_wide: bool = False
    ) -> None:
        self.units = backend.zeros((outputs, 2), np.float64)
        self._magnitudes = backend.zeros((outputs, 2, LIMBS), np.int64)
        self._total_rows, self._backend, self._comm = total_rows, backend, comm
        self._is_wide = is_wide

    def choose(self, gradients: Sequence[Array]) -> None:
        """Set `units` from each page's float32 `[outputs, rows, 2]`."""
        for pairs in gradients:
            self._backend.add_exactly(pairs, self._magnitudes, absolute=True)
        self._choose_from_magnitudes()

    def _choose_from_magnitudes(self) -> None:
        """Set `units` from all ranks' sums, which leaves the sums at zero for the next round."""
        self._comm.reduce_in_place(self._magnitudes)
        self._backend.choose_units(self._magnitudes, self._total_rows, self.units, self._is_wide)


class ObjectiveQuantizer(GradientQuantizer):
    """The quantizer of an objective that sums the magnitudes itself, while it computes its gradients."""

    def choose_from(self, add_magnitudes: Callable[[Array], None]) -> None:
        """Set `units` from the magnitudes that the callback adds to the limbs that it is given."""
        add_magnitudes(self._magnitudes)
        self._choose_from_magnitudes()

    def choose(self, gradients: Sequence[Array]) -> None:
        """Do nothing: the objective has set `units` already."""
