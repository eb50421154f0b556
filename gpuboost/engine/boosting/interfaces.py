"""The interfaces through which a boosting round calls an objective and its metrics.

A step that `is_capturable` makes the same calls on the same arrays every round, allocates nothing and never
waits for the device. So a GPU can replay it as part of one CUDA graph.
"""

from dataclasses import dataclass
from typing import Protocol

from gpuboost.collective import Communicator
from gpuboost.engine.boosting.margins import PredictionCache
from gpuboost.engine.task import LearningTask
from gpuboost.kernels.backend import Backend
from gpuboost.runtime.arrays import Array


@dataclass(frozen=True)
class DatasetContext:
    """What an objective or a metric works with: one dataset's margins on one rank, and the task."""

    cache: PredictionCache
    task: LearningTask
    backend: Backend
    comm: Communicator


class GradientComputer(Protocol):
    """Computes an objective's gradient pairs for the training rows of one rank."""

    @property
    def is_capturable(self) -> bool: ...

    def compute(self, pairs: list[Array], round_key: Array) -> None:
        """Fill each page's float32 `[outputs, rows, 2]` from its margins. Hessians must not be negative.

        `round_key` is int64 `[1]` on the device: a hash of the seed and the round, for random draws.
        """


class MetricEvaluator(Protocol):
    """Evaluates one metric on one evaluation set, over the rows of all ranks."""

    @property
    def is_capturable(self) -> bool: ...

    def measure(self) -> None:
        """Evaluate the metric on the current margins. It is called after every round."""

    def keep(self) -> None:
        """Set the result aside, if possible without waiting. It is captured whenever `measure` is."""

    def collect(self, rounds: int) -> list[float]:
        """Return the values of the `rounds` kept since the last call. They are the same on every rank."""
