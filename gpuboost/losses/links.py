"""Links: how the trees' summed output, the margin, becomes a prediction."""

import numpy as np

from gpuboost.losses.elementary import exp, log
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.formulas import Apply

# Keeps the starting margin finite when a class is absent.
_LEAST_PROBABILITY = 1e-6


class Link:
    """The identity. Margins are `[outputs, rows]`."""

    scratch_rows = 0

    def row_context(self, apply: Apply, margins: Array, scratch: Array) -> tuple[Array, ...]:
        """What `value` must know of a row's other outputs, computed into `scratch`."""
        return ()

    def value(self, margin: Array, *context: Array) -> Array:
        return margin

    def target(self, label: Array, output: Array) -> Array:
        """The value that an output should take for a label."""
        return label

    def base_score(self, mean_targets: np.ndarray) -> np.ndarray:
        """XGBoost's `base_score` for the best constant prediction."""
        return mean_targets

    def base_margin(self, base_score: np.ndarray) -> np.ndarray:
        return base_score

    def predict(self, apply: Apply, margins: Array, scratch: Array, values: Array) -> None:
        context = self.row_context(apply, margins, scratch)
        for margin, value in zip(margins, values, strict=True):
            apply(self.value, (margin, *context), (value,))


class Logistic(Link):
    def value(self, margin: Array, *context: Array) -> Array:
        return 1.0 / (1.0 + exp(-margin))

    def base_score(self, mean_targets: np.ndarray) -> np.ndarray:
        return np.clip(mean_targets, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)

    def base_margin(self, base_score: np.ndarray) -> np.ndarray:
        return -log(1.0 / base_score - 1.0)


class Softmax(Link):
    """One output a class. Its `base_score` is a margin, as in XGBoost."""

    scratch_rows = 2

    def row_context(self, apply: Apply, margins: Array, scratch: Array) -> tuple[Array, ...]:
        largest, total = scratch[0], scratch[1]
        for output, margin in enumerate(margins):
            apply(np.maximum, (margin, largest if output else margin), (largest,))
        for output, margin in enumerate(margins):
            apply(_add_exponential, (total if output else 0.0, margin, largest), (total,))
        return largest, total

    def value(self, margin: Array, *context: Array) -> Array:
        largest, total = context
        return exp(margin - largest) / total

    def target(self, label: Array, output: Array) -> Array:
        return (label == output).astype(np.float32)

    def base_score(self, mean_targets: np.ndarray) -> np.ndarray:
        return log(np.maximum(mean_targets, _LEAST_PROBABILITY) * len(mean_targets))


def _add_exponential(total: Array, margin: Array, largest: Array) -> Array:
    return total + exp(margin - largest)


IDENTITY, LOGISTIC, SOFTMAX = Link(), Logistic(), Softmax()
