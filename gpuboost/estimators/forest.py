"""The random forest classifier and regressor, with the interface of scikit-learn's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import dask
import numpy as np
from sklearn.utils import Tags

from gpuboost.engine.forest.learner import ForestLearner
from gpuboost.engine.forest.out_of_bag import OutOfBagPredictions
from gpuboost.engine.forest.params import CLASSIFICATION_CRITERIA, REGRESSION_CRITERIA, parse_forest_params
from gpuboost.errors import DataError
from gpuboost.estimators.base import ModelEstimator, ModelRegressor, as_array, restoring_on_failure
from gpuboost.estimators.classifier import ModelClassifier
from gpuboost.estimators.inputs import plain_seed
from gpuboost.model.inspection import forest_leaves, impurity_importances
from gpuboost.model.io.files import model_data_of
from gpuboost.training.forest import grow_forest, train_forest


@dataclass(kw_only=True, eq=False, repr=False)
class _ForestParams:
    """The constructor's parameters that both forests pass on as the `params` of `train_forest`."""

    max_depth: int | None = None
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 1
    min_weight_fraction_leaf: float = 0.0
    max_leaf_nodes: int | None = None
    min_impurity_decrease: float = 0.0
    bootstrap: bool = True
    oob_score: bool | Callable[[Any, Any], float] = False
    n_jobs: int | None = None
    random_state: Any = None
    verbose: int = 0
    warm_start: bool = False
    ccp_alpha: float = 0.0
    max_samples: int | float | None = None
    monotonic_cst: Any = None
    categorical_features: Any = None
    max_bin: int = 256
    replicate: bool = False
    multi_strategy: str = "one_output_per_tree"
    device: str | None = None
    memory_limit: int | str | None = None


@dataclass(eq=False, repr=False)
class BaseForest(ModelEstimator, _ForestParams):
    """The base of the random forest estimators."""

    n_estimators: int = 100
    _criteria: ClassVar[tuple[str, ...]]

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train the forest.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix or Dask collection
            The training rows. A frame may hold strings, categories and dates. Dask input stays on the
            cluster.
        y : array, series or frame
            The labels. For the regressor, several columns are several targets.
        sample_weight : array or series, optional
            A weight for each row. It multiplies the row's draws, and does not change its chance of being
            drawn.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight)

    def apply(self, X: Any) -> Any:  # type: ignore[override]
        """Return the leaf that each row ends in, in each tree.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix or Dask collection
            The rows.

        Returns
        -------
        array
            A number that identifies the leaf within its tree, of shape `[rows, n_estimators]`.
        """
        leaves, model_data = as_array(super().apply(X)), model_data_of(self.model_)
        if model_data.ensemble.tree_groups == 1:  # No tree is copied.
            return leaves
        if not dask.is_dask_collection(leaves):
            return forest_leaves(leaves, model_data)
        chunks = (leaves.chunks[0], (model_data.ensemble.parallel_trees,))
        return leaves.map_blocks(
            forest_leaves, dask.delayed(model_data), chunks=chunks, meta=leaves._meta.astype(np.int64)
        )

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's fraction of a tree's decrease in impurity, averaged over the trees."""
        return impurity_importances(model_data_of(self._model))

    @restoring_on_failure
    def _fit(self, X: Any, y: Any, weight: Any) -> Self:
        data = self._dataset(X, y, reset=True, weight=weight)
        executor_spec = self._executor_spec(train_forest, data)
        self._require_several_classes(data.label)
        progress = None if self.verbose or executor_spec.client is not None else False
        model, out_of_bag = grow_forest(executor_spec, data, None, self._params(), None, progress)
        self._set_model(model, data.label)
        for name in ("oob_score_", "oob_prediction_", "oob_decision_function_"):
            self.__dict__.pop(name, None)
        if out_of_bag:
            truth, predicted = self._store_out_of_bag(out_of_bag)
            (default,), known = next(iter(model.history["oob"].values())), out_of_bag.is_scored
            self.oob_score_ = (
                self.oob_score(truth[known], predicted[known]) if callable(self.oob_score) else default
            )
        return self

    def _store_out_of_bag(self, found: OutOfBagPredictions) -> tuple[np.ndarray, np.ndarray]:
        """Set the attribute of out-of-bag predictions, and return each row's label and prediction."""
        raise NotImplementedError

    def _learner(self) -> ForestLearner:
        params = replace(parse_forest_params(self._params()), oob_score=False, replicate=False)  # Same trees.
        return ForestLearner(params, params.n_estimators)

    def _params(self) -> dict[str, Any]:
        cluster_params = {one.name for one in fields(ModelEstimator)}
        params = {
            name: value for name, value in self.get_params(deep=False).items() if name not in cluster_params
        }
        params |= {
            "oob_score": callable(self.oob_score) or self.oob_score,
            "random_state": plain_seed(self.random_state),
        }
        if parse_forest_params(params).criterion not in self._criteria:
            raise DataError(
                f"The criterion of a {type(self).__name__} must be {' or '.join(self._criteria)}; "
                f"got {params['criterion']!r}."
            )
        return params


@dataclass(kw_only=True, eq=False, repr=False)
class RandomForestRegressor(ModelRegressor, BaseForest):
    """A random forest for regression, with one target or several.

    Its parameters have the names, meanings and defaults of those of scikit-learn's `RandomForestRegressor`.
    Those that are not listed here, such as `max_depth` and `min_samples_leaf`, work as they do there.
    `ccp_alpha`, `monotonic_cst`, `warm_start` and `categorical_features` are refused unless they change
    nothing.

    Parameters
    ----------
    n_estimators : int, default 100
        The number of trees. It is the only parameter that may be given by position.
    client : distributed.Client or Reservation, optional
        Where to train. Without it, data in memory is trained on in this process, and Dask input with the
        enclosing reservation or else the current client. Clones share it, and a pickle leaves it behind.
    n_gpus, n_workers, elastic : optional
        How many GPUs or workers to reserve, and whether that may change, as in `train`.
    request : dict, optional
        Further keywords of `reserve`, such as `{"team": "vision", "timeout": "5m"}`.
    criterion : {"squared_error", "friedman_mse", "poisson"}, default "squared_error"
        The impurity that splits reduce. The first two are the same.
    max_features : int, float, "sqrt", "log2" or None, default 1.0
        How many features each node chooses among.
    bootstrap, max_samples
        Each row is drawn a Poisson number of times, so a sample has the requested size only on average.
    oob_score : bool or callable, default False
        Whether to score the out-of-bag predictions, or a function `(y_true, y_pred)` that scores them.
    random_state : int or NumPy generator, optional
        The seed. None is the same as 0.
    replicate : bool, default False
        Whether to copy the binned data to every GPU and divide the trees among them. The forest is the same.
    multi_strategy : {"one_output_per_tree", "multi_output_tree"}, default "one_output_per_tree"
        Whether the model holds a copy of each tree for each target or class, or holds it once with vector
        leaves. The predictions are the same.
    max_bin, device, n_jobs, memory_limit
        As in the `params` of `train`.

    Attributes
    ----------
    model_ : Model
        The trained forest.
    oob_prediction_ : numpy.ndarray
        Each training row's out-of-bag prediction, with `oob_score`. It is NaN if every tree drew the row.
    oob_score_ : float
        The out-of-bag score, with `oob_score`.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : numpy.ndarray
        The features' names, if `X` was a frame whose column names are strings.
    """

    criterion: str = "squared_error"
    max_features: int | float | str | None = 1.0
    _criteria = REGRESSION_CRITERIA

    def _store_out_of_bag(self, found: OutOfBagPredictions) -> tuple[np.ndarray, np.ndarray]:
        column = 0 if found.labels.shape[1] == 1 else slice(None)
        self.oob_prediction_ = found.predictions[:, column]
        return found.labels[:, column], self.oob_prediction_


@dataclass(kw_only=True, eq=False, repr=False)
class RandomForestClassifier(ModelClassifier, BaseForest):
    """A random forest for classification. Classes may be strings, booleans or integers.

    Its parameters have the names, meanings and defaults of those of scikit-learn's `RandomForestClassifier`.
    Those that are not listed here are as in gpuboost's `RandomForestRegressor`.

    Parameters
    ----------
    criterion : {"gini", "entropy", "log_loss"}, default "gini"
        The impurity that splits reduce. The last two are the same.
    max_features : int, float, "sqrt", "log2" or None, default "sqrt"
        How many features each node chooses among.
    class_weight : dict, "balanced" or "balanced_subsample", optional
        A weight for each class.

    Attributes
    ----------
    model_ : Model
        The trained forest.
    classes_ : numpy.ndarray
        The class labels, in the order of the probabilities.
    n_classes_ : int
        The number of classes.
    oob_decision_function_ : numpy.ndarray
        Each training row's out-of-bag probabilities, with `oob_score`. They are NaN if every tree drew the
        row.
    oob_score_ : float
        The out-of-bag score, with `oob_score`.
    """

    criterion: str = "gini"
    max_features: int | float | str | None = "sqrt"
    class_weight: Mapping[Any, float] | str | None = None
    _criteria = CLASSIFICATION_CRITERIA

    def predict_proba(self, X: Any) -> Any:  # type: ignore[override]
        """Predict the probability of each class: the mean of its frequencies in the row's leaves.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix or Dask collection
            The rows.

        Returns
        -------
        array
            A float64 column for each of `classes_`. Any Dask collection gives a Dask array.
        """
        probabilities = super().predict_proba(X).astype(np.float64)
        return probabilities / probabilities.sum(axis=1, keepdims=True)  # The trees were added in float32.

    def predict_log_proba(self, X: Any) -> Any:
        """Predict the logarithm of each class's probability.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix or Dask collection
            The rows.

        Returns
        -------
        array
            The logarithm of `predict_proba`.
        """
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = False
        return tags

    def _store_out_of_bag(self, found: OutOfBagPredictions) -> tuple[np.ndarray, np.ndarray]:
        self.oob_decision_function_ = found.class_probabilities()
        return self.classes_[found.labels[:, 0].astype(int)], self.classes_[
            self.oob_decision_function_.argmax(axis=1)
        ]
