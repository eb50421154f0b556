"""Boosted trees on reserved GPUs of a shared Dask cluster."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from gpuboost.errors import (
    DataError,
    GPUBoostError,
    JobError,
    ReservationError,
    ReservationLost,
    ReservationTimeout,
    TrainingError,
)
from gpuboost.lazy import lazy_names
from scheduler_plugins.version import __version__

if TYPE_CHECKING:
    from gpuboost.cluster import Reservation, reserve, status
    from gpuboost.data import Dataset
    from gpuboost.estimators import (
        BoostingClassifier,
        BoostingRanker,
        BoostingRegressor,
        GridSearchCV,
        RandomForestClassifier,
        RandomForestRegressor,
        RandomizedSearchCV,
        TunedClassifier,
        TunedRegressor,
    )
    from gpuboost.model import Model, load
    from gpuboost.search.cv import cv
    from gpuboost.submission.job import Job, job, jobs
    from gpuboost.submission.submit import submit
    from gpuboost.training.forest import train_forest
    from gpuboost.training.train import train
    from gpuboost.tuning.tune import tune

# Imported on first use: a process that only predicts loads no Dask, and one that only reserves no engine.
_MODULES = {
    "BoostingClassifier": "estimators",
    "BoostingRanker": "estimators",
    "BoostingRegressor": "estimators",
    "Dataset": "data",
    "GridSearchCV": "estimators",
    "Job": "submission.job",
    "Model": "model",
    "RandomForestClassifier": "estimators",
    "RandomForestRegressor": "estimators",
    "RandomizedSearchCV": "estimators",
    "Reservation": "cluster",
    "TunedClassifier": "estimators",
    "TunedRegressor": "estimators",
    "cv": "search.cv",
    "job": "submission.job",
    "jobs": "submission.job",
    "load": "model",
    "reserve": "cluster",
    "status": "cluster",
    "submit": "submission.submit",
    "train": "training.train",
    "train_forest": "training.forest",
    "tune": "tuning.tune",
}

__all__ = [
    "BoostingClassifier",
    "BoostingRanker",
    "BoostingRegressor",
    "DataError",
    "Dataset",
    "GPUBoostError",
    "GridSearchCV",
    "Job",
    "JobError",
    "Model",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "RandomizedSearchCV",
    "Reservation",
    "ReservationError",
    "ReservationLost",
    "ReservationTimeout",
    "TrainingError",
    "TunedClassifier",
    "TunedRegressor",
    "__version__",
    "cv",
    "job",
    "jobs",
    "load",
    "reserve",
    "status",
    "submit",
    "train",
    "train_forest",
    "tune",
]
if find_spec("sklearn") is None:  # So that `import *` and `help` still work.
    __all__ = [name for name in __all__ if _MODULES.get(name) != "estimators"]

__getattr__ = lazy_names(__name__, _MODULES)


def __dir__() -> list[str]:
    return __all__
