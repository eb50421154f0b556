"""The base classes of the estimators whose `fit` stores a `Model` in `model_`."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar, TypeVar

import dask
import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from gpuboost.data import Dataset
from gpuboost.data.roles import require_aligned
from gpuboost.engine.learner import Learner
from gpuboost.errors import DataError
from gpuboost.estimators.inputs import aligned_with, as_numpy, checked_features, is_dask_or_gpu
from gpuboost.estimators.placed import ClusterEstimator
from gpuboost.model import Model, load
from gpuboost.model.io.files import model_data_of

T = TypeVar("T")
Rounds = tuple[int, int] | None


class ModelEstimator(ClusterEstimator):
    """The base of the boosting, forest and tuned estimators: input checks, prediction and model files."""

    model_: Model
    _dataset_type: ClassVar[type[Dataset]] = Dataset

    def predict(
        self,
        X: Any,
        *,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: Rounds = None,
    ) -> Any:
        """Return the model's value for each row. The arguments are those of a regressor's `predict`."""
        return self._predict(
            X, "margin" if output_margin else "value", iteration_range, base_margin, validate_features
        )

    def apply(self, X: Any, iteration_range: Rounds = None) -> Any:
        """Return the leaf that each row ends in, in each tree.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix or Dask collection
            The rows.
        iteration_range : tuple of (int, int), optional
            The first round to use and the one after the last.

        Returns
        -------
        array or Dask collection
            The leaves' numbers, of shape `[rows, trees]`.
        """
        return self._predict(X, "leaf", iteration_range)

    def save_model(self, fname: str | os.PathLike[str], *, xgboost_recodes: bool = True) -> None:
        """Write the fitted model in XGBoost's format.

        Of the estimator's parameters, the file holds `missing` and the constraints.

        Parameters
        ----------
        fname : str or os.PathLike
            A path or an fsspec URL that ends in `.json` or `.ubj`.
        xgboost_recodes : bool, default True
            As in `Model.save`.
        """
        self._model.save(fname, xgboost_recodes=xgboost_recodes)

    def load_model(self, fname: str | os.PathLike[str]) -> None:
        """Load a model file, as if `fit` had trained its model.

        Parameters
        ----------
        fname : str or os.PathLike
            The path or fsspec URL of a file that gpuboost or XGBoost wrote.
        """
        model = load(fname)
        self._set_model(model, None)
        schema = model_data_of(model).schema
        self.n_features_in_ = len(schema.names)
        self.__dict__.pop("feature_names_in_", None)
        if schema.has_names:
            self.feature_names_in_ = np.array(schema.names, object)

    def get_booster(self) -> Any:
        """Return a copy of the fitted model as XGBoost's `Booster`, as `Model.get_booster` does.

        Returns
        -------
        xgboost.Booster
            The same trees. Changing it does not change the estimator.
        """
        return self._model.get_booster()

    def explainer(self, device: str | None = None) -> Any:
        """Return a `shap.TreeExplainer` for the fitted model, as `Model.explainer` does.

        Parameters
        ----------
        device : {"cpu", "cuda"}, optional
            Where to compute; by default, where the rows are.

        Returns
        -------
        shap.TreeExplainer
            It explains the margin, and takes rows in memory.
        """
        return self._model.explainer(device)

    def to_onnx(self) -> Any:
        """Convert the fitted model to ONNX, as `Model.to_onnx` does.

        Returns
        -------
        onnx.ModelProto
            A graph with the outputs "value", "margin" and, for a classifier, "class".
        """
        return self._model.to_onnx()

    @property
    def intercept_(self) -> np.ndarray:
        """The base score of each output. It is a probability for two classes, and a margin for more."""
        return model_data_of(self._model).ensemble.base_score.copy()

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags

    @property
    def _model(self) -> Model:
        check_is_fitted(self)
        return self.model_

    def _predict(
        self,
        X: Any,
        output: str,
        iteration_range: Rounds,
        base_margin: Any = None,
        validate_features: bool = True,
    ) -> Any:
        model, features = self._model, self._features(X)
        if validate_features:
            self._check_columns(features, reset=False)
        return model.predict(
            features, output, iteration_range, base_margin=aligned_with(features, base_margin)
        )

    def _score(self, metric: Callable[..., float], X: Any, y: Any, weight: Any, base_margin: Any) -> float:
        for role, values in {"label": y, "weight": weight}.items():
            if hasattr(X, "iloc") and hasattr(values, "iloc") and not is_dask_or_gpu(X):
                require_aligned(X, aligned_with(X, values), role)
        # A subclass's `predict` need not know the keyword.
        predictions = self.predict(X) if base_margin is None else self.predict(X, base_margin=base_margin)
        return metric(as_numpy(y), as_numpy(predictions), sample_weight=as_numpy(weight))

    def _dataset(self, X: Any, y: Any, *, reset: bool, **roles: Any) -> Dataset:
        """Check the inputs and join them in a `Dataset`.

        `reset` is for the training data, whose columns all other data must have.
        """
        features = self._features(X)
        self._check_columns(features, reset)
        if y is None:
            raise DataError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        y = y if dask.is_dask_collection(features) else aligned_with(features, y)
        if not is_dask_or_gpu(y):
            self._check_label(as_numpy(y))
        roles["label"] = y
        return self._dataset_type(
            features, **{name: aligned_with(features, one) for name, one in roles.items()}
        )

    def _learner(self) -> Learner:
        """Return the learner that `fit` would train, for a search."""
        raise NotImplementedError

    def _features(self, X: Any) -> Any:
        return checked_features(X, self)

    def _check_columns(self, X: Any, reset: bool) -> None:
        is_lazy_frame = dask.is_dask_collection(X) and hasattr(X, "columns")
        validate_data(self, X._meta if is_lazy_frame else X, reset=reset, skip_check_array=True)

    def _check_label(self, y: np.ndarray) -> None:
        """Add the errors and warnings that scikit-learn expects. `train` finds what is missing."""
        check_array(y, ensure_2d=False, ensure_all_finite=False, estimator=self, input_name="y")

    def _require_several_classes(self, label: Any) -> None:
        """Refuse a label with one class, for a classifier that starts from nothing."""

    def _set_model(self, model: Model, label: Any) -> None:
        """Store a model, and set the fitted attributes that follow from it."""
        self.model_ = model


class ModelRegressor(RegressorMixin, ModelEstimator):
    """The base of the regressors."""

    def predict(
        self,
        X: Any,
        *,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: Rounds = None,
    ) -> Any:
        """Predict the target for each row.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix or Dask collection
            The rows.
        output_margin : bool, default False
            Whether to return the margins, before the link function.
        validate_features : bool, default True
            Whether scikit-learn checks the names and order of the columns. Either way, a frame's columns are
            matched by name and an array's by position.
        base_margin : array, float, str or list of str, optional
            Margins that replace the base score, as in `Model.predict`.
        iteration_range : tuple of (int, int), optional
            The first round to use and the one after the last.

        Returns
        -------
        array or Dask collection
            The values as float64, of shape `[rows]`, or `[rows, outputs]` with several outputs. A Dask
            collection gives a lazy result, and rows on a GPU give a CuPy array.
        """
        output = "margin" if output_margin else "value"
        return self._predict(X, output, iteration_range, base_margin, validate_features).astype(np.float64)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, base_margin: Any = None) -> float:
        """Return the coefficient of determination, R², of the predictions.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix or Dask collection
            The rows.
        y : array, series or frame
            The true labels. They and the predictions are brought to the calling process.
        sample_weight : array or series, optional
            A weight for each row.
        base_margin : array, float, str or list of str, optional
            As in `predict`.

        Returns
        -------
        float
            The score. Higher is better.
        """
        return self._score(r2_score, X, y, sample_weight, base_margin)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def restoring_on_failure(fit: Callable[..., T]) -> Callable[..., T]:
    """Wrap a `fit` so that, if it fails, the estimator is left as it was.

    By then it may already have recorded the new data's columns.
    """

    @wraps(fit)
    def call(estimator: ModelEstimator, *args: Any) -> T:
        before = dict(vars(estimator))
        try:
            return fit(estimator, *args)
        except BaseException:
            estimator.__dict__ = before
            raise

    return call


def as_array(predictions: Any) -> Any:
    """Turn a Dask frame into a Dask array, since scorers pick columns by position."""
    return predictions.to_dask_array() if hasattr(predictions, "to_dask_array") else predictions
