"""`GridSearchCV` and `RandomizedSearchCV`. scikit-learn's classes give them all but `fit`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn import model_selection
from sklearn.model_selection import ParameterGrid, ParameterSampler

from gpuboost.estimators.search.base import BaseSearch


@dataclass(eq=False, repr=False)
class _SearchEstimatorParam:
    """The first positional parameter of both searches."""

    estimator: Any


@dataclass(kw_only=True, eq=False, repr=False)
class _SearchParams(_SearchEstimatorParam):
    """The keyword parameters of both searches."""

    scoring: Any = None
    n_jobs: int | None = None
    refit: Any = True
    cv: Any = None
    verbose: int = 0
    pre_dispatch: int | str = "2*n_jobs"
    error_score: Any = np.nan
    return_train_score: bool = False
    halving: str | None = None
    factor: float = 3
    fits_at_once: int | None = None
    workers_per_fit: int | None = None


@dataclass(eq=False, repr=False)
class GridSearchCV(BaseSearch, model_selection.GridSearchCV, _SearchParams):
    """scikit-learn's `GridSearchCV` for gpuboost's estimators. It runs where the estimator would train.

    Parameters
    ----------
    estimator
        One of gpuboost's estimators, or a `Pipeline` that ends in one. That estimator's `client`, `n_gpus`
        and `request` say where the search runs.
    param_grid
        The candidates, as in scikit-learn. So are `scoring`, `refit`, `cv` and the other usual keywords,
        except that `n_jobs` and `pre_dispatch` have no effect.
    halving
        With `"rounds"` or `"rows"`, all candidates start with few of those, and only the best get more.
    factor
        At each step of halving, the best one in `factor` go on, with `factor` times as many.
    fits_at_once
        How many fits a worker runs at a time. By default the data's size decides.
    workers_per_fit
        How many workers share one copy of the data. By default, as few as can hold it.
    """

    param_grid: Any

    def _settings(self) -> Iterable[dict[str, Any]]:
        return ParameterGrid(self.param_grid)


@dataclass(eq=False, repr=False)
class RandomizedSearchCV(BaseSearch, model_selection.RandomizedSearchCV, _SearchParams):
    """scikit-learn's `RandomizedSearchCV`, with what gpuboost's `GridSearchCV` adds.

    It draws `n_iter` candidates from `param_distributions`, seeded by `random_state`.
    """

    param_distributions: Any
    n_iter: int = field(default=10, kw_only=True)
    random_state: Any = field(default=None, kw_only=True)

    def _settings(self) -> Iterable[dict[str, Any]]:
        return ParameterSampler(self.param_distributions, self.n_iter, random_state=self.random_state)
