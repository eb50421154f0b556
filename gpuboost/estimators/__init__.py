"""Estimators for scikit-learn: thin layers over `train`."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "gpuboost's estimators need scikit-learn. Run `pip install scikit-learn`.", name="sklearn"
    )

from gpuboost.estimators.boosting import BoostingClassifier, BoostingRegressor
from gpuboost.estimators.forest import RandomForestClassifier, RandomForestRegressor
from gpuboost.estimators.ranking import BoostingRanker
from gpuboost.estimators.search import GridSearchCV, RandomizedSearchCV

__all__ = [
    "BoostingClassifier",
    "BoostingRanker",
    "BoostingRegressor",
    "GridSearchCV",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "RandomizedSearchCV",
]
