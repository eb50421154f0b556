"""The errors that gpuboost raises."""


class GPUBoostError(Exception):
    """The base of every gpuboost error."""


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
