"""The classifier and the regressor that choose their own settings, by way of `tune`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import dask
import numpy as np
import pandas as pd
from sklearn.utils import Tags

from gpuboost.data import Dataset
from gpuboost.engine.boosting import lightgbm_names
from gpuboost.engine.boosting.params import given_names
from gpuboost.errors import DataError
from gpuboost.estimators.base import ModelEstimator, ModelRegressor, restoring_on_failure
from gpuboost.estimators.boosting import (
    classifier_objective,
    for_regression,
    importance_shares,
    resolve_aliases,
)
from gpuboost.estimators.classifier import MarginClassifier
from gpuboost.estimators.inputs import aligned_with, is_dask_or_gpu, plain_seed
from gpuboost.tuning.tune import tune

_NOT_IN_FILES = "A model that was loaded from a file has no {}. A pickle of the estimator keeps that."


@dataclass(kw_only=True, eq=False, repr=False)
class BaseTuned(ModelEstimator):
    """The base of the tuned estimators."""

    params: Mapping[str, Any] | None = None
    metric: Any = None
    maximize: bool | None = None
    folds: Any = None
    effort: int | None = None
    time_budget: float | str | None = None
    max_trees: int | None = None
    random_state: int | np.random.RandomState | np.random.Generator | None = None

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, base_margin: Any = None
    ) -> Self:
        """Try several settings of boosting over folds, and blend the best into one model.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix or Dask collection
            The training rows. A frame may hold strings, categories and dates. Dask input stays on the
            cluster.
        y : array, series or frame
            The labels. Several columns are several targets, or for the classifier several labels of 0 and 1.
        sample_weight : array or series, optional
            A weight for each row.
        groups : array, series or str, optional
            Rows with the same group are in the same fold. A value for each row, or the name of a column of
            `X`. That column is no feature, though `predict` expects it like the others.
        base_margin : array, series or frame, optional
            The margins that boosting starts from, for each row and output.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, y, groups, {"weight": sample_weight, "base_margin": base_margin})

    @property
    def leaderboard_(self) -> pd.DataFrame:
        """The blend and the settings that were tried, as in `Model.leaderboard`."""
        if (leaderboard := self._model.leaderboard) is None:
            raise AttributeError(_NOT_IN_FILES.format("leaderboard_"))
        return leaderboard

    @property
    def oof_predictions_(self) -> np.ndarray:
        """Each training row's value from the folds that did not learn from it, as in `Model.oof_predictions`.

        With two classes, that is the probability of the second.
        """
        if (predictions := self._model.oof_predictions) is None:
            raise AttributeError(_NOT_IN_FILES.format("oof_predictions_"))
        return predictions

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's importance by gain. The values add up to 1, unless no tree has a split."""
        model = self._model
        # A column of groups is one of X's, but none of the model's.
        return importance_shares(model, "gain", getattr(self, "feature_names_in_", model.feature_names))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = self.time_budget is not None
        return tags

    @restoring_on_failure
    def _fit(self, X: Any, y: Any, groups: Any, roles: Mapping[str, Any]) -> Self:
        params = self._params()
        data = self._dataset(X, y, reset=True, **roles)
        self._require_several_classes(data.label)
        if not is_dask_or_gpu(data.label) and len(data.label) == 1:
            raise DataError("X has 1 sample, which cannot be divided into folds.")
        placement = self._placement(data)
        model = tune(
            data=data,
            params=params,
            metric=self.metric,
            maximize=self.maximize,
            folds=self.folds,
            groups=groups if dask.is_dask_collection(data.source) else aligned_with(data.source, groups),
            effort=self.effort,
            time_budget=self.time_budget,
            max_trees=self.max_trees,
            progress=False if placement["client"] is None else None,
            **placement,
        )
        self._set_model(model, data.label)
        return self

    def _given_params(self) -> dict[str, Any]:
        """Return `params`, with the objective under that name."""
        if not isinstance(self.params, Mapping | None):
            raise DataError(f"params must be a dict; got a {type(self.params).__name__}.")
        params = dict(self.params or {})
        for name in [name for name in params if lightgbm_names.NAMES.get(name) == "objective"]:
            params["objective"] = resolve_aliases(
                objective=params.get("objective"), **{name: params.pop(name)}
            )
        return params

    def _params(self) -> dict[str, Any]:
        params = self._given_params()
        if self.random_state is None:
            return params
        if "seed" in given_names(self.params):
            raise DataError("random_state is set, and params has a seed too. Keep one.")
        return {**params, "seed": plain_seed(self.random_state)}


@dataclass(kw_only=True, eq=False, repr=False)
class TunedRegressor(ModelRegressor, BaseTuned):
    """Gradient-boosted trees for regression, whose settings `tune` chooses and blends.

    Parameters
    ----------
    params : dict, optional
        Parameters of `train` that every setting keeps, such as constraints. The default `objective` is
        "reg:squarederror".
    metric, maximize, folds, effort, time_budget, max_trees : optional
        As in `tune`.
    random_state : int or a NumPy generator, optional
        The seed of the folds, the settings and the fits. Without it, they have the seed in `params`.
    client, n_gpus, n_workers, elastic, request : optional
        Where to train, as for `BoostingRegressor`.

    Attributes
    ----------
    model_ : Model
        The blend, for contributions and plots.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : numpy.ndarray
        The features' names, if `X` was a frame whose column names are strings.
    """

    def _dataset(self, X: Any, y: Any, *, reset: bool, **roles: Any) -> Dataset:
        data = super()._dataset(X, y, reset=reset, **roles)
        return for_regression(data, self._given_params().get("objective"))

    def _params(self) -> dict[str, Any]:
        params = super()._params()
        return params | {"objective": "reg:squarederror"} if params.get("objective") is None else params


@dataclass(kw_only=True, eq=False, repr=False)
class TunedClassifier(MarginClassifier, BaseTuned):
    """Gradient-boosted trees for classification, whose settings `tune` chooses and blends.

    It takes the parameters of `TunedRegressor`. Classes may be strings, booleans or integers. The default
    `objective` is "binary:logistic", or "multi:softprob" for more than two classes.

    Attributes
    ----------
    model_ : Model
        The blend, for contributions and plots.
    classes_ : numpy.ndarray
        The class labels, in the order of the probabilities.
    n_classes_ : int
        The number of classes.
    """

    def _params(self) -> dict[str, Any]:
        params = super()._params()
        return params | {"objective": classifier_objective(params.get("objective"))}
