"""scikit-learn estimators: thin layers over `train`, `train_forest` and `tune`, in the caller's process.

Users' pickles name the modules `boosting`, `forest`, `ranking`, `tuned`, `placed` and `search.searches`, so
their classes, and the attributes that `fit` stores, must keep their names.
"""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "gpuboost's estimators need scikit-learn. Run `pip install scikit-learn`.", name="sklearn"
    )

from gpuboost.estimators.boosting import BoostingClassifier, BoostingRegressor
from gpuboost.estimators.forest import RandomForestClassifier, RandomForestRegressor
from gpuboost.estimators.ranking import BoostingRanker
from gpuboost.estimators.search import GridSearchCV, RandomizedSearchCV
from gpuboost.estimators.tuned import TunedClassifier, TunedRegressor

__all__ = [
    "BoostingClassifier",
    "BoostingRanker",
    "BoostingRegressor",
    "GridSearchCV",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "RandomizedSearchCV",
    "TunedClassifier",
    "TunedRegressor",
]
