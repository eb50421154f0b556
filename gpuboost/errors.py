"""The errors that gpuboost raises."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuboost.model import Model


class GPUBoostError(Exception):
    """The base of every gpuboost error."""

    model: "Model | None" = None  # From `train`: the rounds that had finished, if any.


class ReservationError(GPUBoostError):
    """Workers could not be reserved, or a reservation could not be used."""


class ReservationTimeout(ReservationError):
    """The workers were not granted within `timeout`."""


class ReservationLost(ReservationError):
    """The reservation ended while its holder still needed it."""


class DataError(GPUBoostError, ValueError):
    """The data, a parameter or a model file cannot be used as it is."""


class TrainingError(GPUBoostError):
    """Training could not start or finish."""
