"""Link functions, which turn a margin (the sum of the trees) into a prediction."""

from collections.abc import Iterator

import numpy as np

from gpuboost.objectives import ranges
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.elementwise import Apply, apply_each, fold
from gpuboost.runtime.math import exp, expm1, log, sigmoid, softplus

MIN_MEAN = 1e-6  # Keeps the starting margin finite when a class is absent, or every count is 0.
MIN_GAP = 1e-6  # Between two expectiles.


class Link:
    """The identity link, and the base class of the others. Margins are `[outputs, rows]`."""

    scratch_rows = 0
    base_scores = ranges.ANY  # The base scores whose margin is finite.

    @property
    def is_identity(self) -> bool:
        """Whether a prediction is the margin itself."""
        return self in (IDENTITY, LOG_ODDS)

    def row_context(self, apply: Apply, margins: Array, scratch: Array) -> tuple[Array, ...]:
        """Compute into `scratch`, and return, what `value` must know of a row's other outputs."""
        return ()

    def value(self, margin: Array, *context: Array) -> Array:
        """Return the prediction for one output's margin. This is an elementwise function."""
        return margin

    def base_score(self, best_constant: np.ndarray) -> np.ndarray:
        """Return XGBoost's `base_score` for a model that predicts `best_constant`."""
        return best_constant

    def base_margin(self, base_score: np.ndarray) -> np.ndarray:
        """Return the margin that a model with this `base_score` starts from."""
        return base_score

    def predict(self, apply: Apply, margins: Array, scratch: Array, values: Array) -> None:
        """Write the predictions for `margins` into `values`, which may be `margins` itself."""
        context = self.row_context(apply, margins, scratch)
        apply_each(apply, self.value, [(one, *context) for one in margins], [(one,) for one in values])


class Logistic(Link):
    """The sigmoid, which turns log odds into a probability."""

    base_scores = ranges.INSIDE_UNIT

    def value(self, margin: Array, *context: Array) -> Array:
        return sigmoid(margin)

    def base_score(self, best_constant: np.ndarray) -> np.ndarray:
        return np.clip(best_constant, MIN_MEAN, 1 - MIN_MEAN)

    def base_margin(self, base_score: np.ndarray) -> np.ndarray:
        return -log(1.0 / base_score - 1.0)


class LogOdds(Link):
    """The identity, for margins that are the log odds of a class. Its `base_score` is a margin."""

    def base_score(self, best_constant: np.ndarray) -> np.ndarray:
        return LOGISTIC.base_margin(LOGISTIC.base_score(best_constant))


class Exponential(Link):
    """The exponential, for predictions that are positive."""

    base_scores = ranges.POSITIVE

    def value(self, margin: Array, *context: Array) -> Array:
        return exp(margin)

    def base_score(self, best_constant: np.ndarray) -> np.ndarray:
        return np.where(best_constant < ranges.POSITIVE.min, MIN_MEAN, best_constant)

    def base_margin(self, base_score: np.ndarray) -> np.ndarray:
        return log(base_score)


class Step(Link):
    """The step function: 1 for a positive margin, else 0. Its `base_score` is a margin, as in XGBoost."""

    def value(self, margin: Array, *context: Array) -> Array:
        return (margin > 0.0).astype(np.float32)


class Softmax(Link):
    """The softmax, with one output for each class. Its `base_score` is a margin, as in XGBoost."""

    scratch_rows = 2

    def row_context(self, apply: Apply, margins: Array, scratch: Array) -> tuple[Array, ...]:
        largest, total = scratch[0], scratch[1]
        fold(apply, np.maximum, (margins[0],), [(margin,) for margin in margins], (largest,))
        fold(apply, _add_exponential, (0.0,), [(margin, largest) for margin in margins], (total,))
        return largest, total

    def value(self, margin: Array, *context: Array) -> Array:
        largest, total = context
        return exp(margin - largest) / total

    def base_score(self, best_constant: np.ndarray) -> np.ndarray:
        return log(np.maximum(best_constant, MIN_MEAN) * len(best_constant))


def _add_exponential(total: Array, margin: Array, largest: Array) -> Array:
    return total + exp(margin - largest)


class Sorted(Link):
    """The link that sorts a row's margins in ascending order, so that quantiles never cross."""

    def predict(self, apply: Apply, margins: Array, scratch: Array, values: Array) -> None:
        super().predict(apply, margins, scratch, values)
        for stage in _merge_exchanges(len(values)):
            pairs = [(values[low], values[high]) for low, high in stage]
            apply_each(apply, _in_order, pairs, pairs)


def _in_order(first: Array, second: Array) -> tuple[Array, Array]:
    is_swapped = second < first
    return np.where(is_swapped, second, first), np.where(is_swapped, first, second)


def _merge_exchanges(count: int) -> Iterator[list[tuple[int, int]]]:
    """Yield the stages of Batcher's sorting network. The pairs of a stage share no position."""
    run = 1
    while run < count:
        distance = run
        while distance:
            lows = (low for low in range(count - distance) if bool(low & distance) == (distance < run))
            yield [(low, low + distance) for low in lows if low // (2 * run) == (low + distance) // (2 * run)]
            distance //= 2
        run *= 2


class Stacked(Link):
    """The link that keeps expectiles from crossing: each later margin is a step up from the value before."""

    def base_margin(self, base_score: np.ndarray) -> np.ndarray:
        steps = np.maximum(np.diff(base_score) - MIN_GAP, MIN_GAP)
        with np.errstate(over="ignore"):  # In the branch that `expm1` does not take.
            return np.concatenate([base_score[:1], steps + log(-expm1(-steps))])

    def predict(self, apply: Apply, margins: Array, scratch: Array, values: Array) -> None:
        apply(self.value, (margins[0],), (values[0],))
        for output in range(1, len(margins)):
            apply(_step_up, (values[output - 1], margins[output]), (values[output],))


def _step_up(below: Array, margin: Array) -> Array:
    return below + (MIN_GAP + softplus(margin))


IDENTITY, LOGISTIC, LOG_ODDS, EXPONENTIAL, STEP = Link(), Logistic(), LogOdds(), Exponential(), Step()
SOFTMAX, SORTED, STACKED = Softmax(), Sorted(), Stacked()
