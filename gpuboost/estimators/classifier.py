"""The base classes of the classifiers."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from gpuboost.errors import DataError
from gpuboost.estimators.base import ModelEstimator, Rounds, as_array
from gpuboost.estimators.inputs import as_numpy, is_dask_or_gpu
from gpuboost.model import Model
from gpuboost.model.io.files import model_data_of
from gpuboost.objectives.objectives import Task
from gpuboost.training.train import DatasetOfClasses


class ModelClassifier(ClassifierMixin, ModelEstimator):
    """The base of the classifiers."""

    _dataset_type = DatasetOfClasses

    def predict(
        self,
        X: Any,
        *,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: Rounds = None,
    ) -> Any:
        """Predict the likeliest class for each row. The arguments are those of a regressor's `predict`.

        Returns
        -------
        array or Dask collection
            The classes. With several labels, it has a column of 0 or 1 for each. A Dask collection gives a
            lazy result, and rows on a GPU give a CuPy array.
        """
        predictions = self._predict(
            X, "margin" if output_margin else "class", iteration_range, base_margin, validate_features
        )
        is_plain = isinstance(predictions, np.ndarray) and not output_margin
        return predictions.astype(self._label_type, copy=False) if is_plain else predictions

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, base_margin: Any = None) -> float:
        """Return the accuracy of the predictions.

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
        return self._score(accuracy_score, X, y, sample_weight, base_margin)

    def predict_proba(
        self,
        X: Any,
        *,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: Rounds = None,
    ) -> Any:
        """Predict the probability of each class.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix or Dask collection
            The rows.
        validate_features : bool, default True
            Whether scikit-learn checks the names and order of the columns. Either way, a frame's columns are
            matched by name and an array's by position.
        base_margin : array, float, str or list of str, optional
            Margins that replace the base score, as in `Model.predict`.
        iteration_range : tuple of (int, int), optional
            The first round to use and the one after the last.

        Returns
        -------
        array
            A column for each of `classes_`. Any Dask collection gives a Dask array.
        """
        objective = model_data_of(self._model).ensemble.objective_name
        from_margins = _PROBABILITIES_BY_MARGINS.get(objective)
        predictions = as_array(
            self._predict(
                X, "margin" if from_margins else "value", iteration_range, base_margin, validate_features
            )
        )
        predictions = from_margins(predictions) if from_margins else predictions
        # 1 - p beside p, in a way that suits a Dask array of unknown length too.
        return (
            predictions
            if predictions.ndim == 2
            else np.abs(predictions[:, None] - np.array([1, 0], np.float32, like=predictions))
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _require_several_classes(self, label: Any) -> None:
        if not is_dask_or_gpu(label) and len(classes := pd.unique(as_numpy(label).ravel())) == 1:
            raise DataError(f"y has one class, {classes.item(0)!r}, so there is nothing to learn.")

    def _check_label(self, y: np.ndarray) -> None:
        y = check_array(
            y, ensure_2d=False, dtype=None, ensure_all_finite=False, estimator=self, input_name="y"
        )
        if not (pd.isna(y) | (y.dtype.kind == "f" and np.isinf(y))).any():
            check_classification_targets(column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y)

    def _set_model(self, model: Model, label: Any) -> None:
        classes, ensemble = model.classes, model_data_of(model).ensemble
        if classes is None:
            raise DataError(f"A classifier cannot use {ensemble.objective_name}, which has no classes.")
        # The label's type might cut the classes of an initial model, which is also why strings stay objects.
        label = None if is_dask_or_gpu(label) else as_numpy(label)
        is_numeric = isinstance(label, np.ndarray) and label.dtype.kind in "biuf"
        holds_all = is_numeric and (classes.astype(label.dtype) == classes).all()
        self._label_type = label.dtype if holds_all else classes.dtype
        is_multilabel = ensemble.outputs > 1 and not model_data_of(model).has_output_by_class
        self.classes_ = np.arange(ensemble.outputs) if is_multilabel else classes.astype(self._label_type)
        self.n_classes_ = len(self.classes_)
        super()._set_model(model, label)


class MarginClassifier(ModelClassifier):
    """The base of the classifiers whose trees add up to margins."""

    def decision_function(self, X: Any, *, base_margin: Any = None, iteration_range: Rounds = None) -> Any:
        """Return the margins, before the link function.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix or Dask collection
            The rows.
        base_margin : array, float, str or list of str, optional
            Margins that replace the base score, as in `Model.predict`.
        iteration_range : tuple of (int, int), optional
            The first round to use and the one after the last.

        Returns
        -------
        array
            One margin for each row with two classes, and otherwise one for each row and class.
        """
        margins = as_array(self._predict(X, "margin", iteration_range, base_margin))
        is_pair = (
            self.n_classes_ == 2 and model_data_of(self.model_).ensemble.objective.task == Task.MULTICLASS
        )
        return margins[:, 1] - margins[:, 0] if is_pair else margins


def _softmax(margins: Any) -> Any:
    powers = np.exp(margins - margins.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


# The values of these objectives are no probabilities.
_PROBABILITIES_BY_MARGINS = {
    "multi:softmax": _softmax,
    "binary:logitraw": lambda margins: np.exp(-np.logaddexp(0, -margins)),
}
