"""The trained model, as users hold it."""

import os
from numbers import Integral
from typing import Any

import numpy as np

from gpuboost.errors import DataError
from gpuboost.model.contents import Contents, History
from gpuboost.model.encoding import encode
from gpuboost.model.predictor import Predictor, class_array
from gpuboost.model.report import Report
from gpuboost.model.storage import contents_of, write_model
from gpuboost.runtime.threads import available_cores


class Model:
    """Boosted trees. `train` and `load` make one."""

    def __init__(self, contents: Contents, report: Report | None = None) -> None:
        self._contents = contents
        self._report = report

    @property
    def classes(self) -> np.ndarray | None:
        """A classifier's labels in order. Probabilities follow it; a binary model gives the second's."""
        return None if self._contents.classes is None else class_array(self._contents.classes)

    @property
    def history(self) -> History:
        """`history[eval_name][metric]` lists a value for every round that was run."""
        return self._contents.history

    @property
    def best_iteration(self) -> int | None:
        """With early stopping, the round that the model ends at, counted from 0."""
        return self._contents.best_iteration

    @property
    def num_boosted_rounds(self) -> int:
        return self._contents.ensemble.rounds

    @property
    def fingerprint(self) -> str:
        """A hash of the trees."""
        return self._contents.ensemble.fingerprint

    @property
    def report(self) -> Report | None:
        """Where and how it was trained; `None` for a model that was loaded."""
        return self._report

    def predict(self, X: Any, output: str = "value", iteration_range: tuple[int, int] | None = None) -> Any:
        """Predict for a frame or an array; a frame's columns are matched by name.

        `output` is `"value"` (a classifier's probabilities), `"class"` or `"margin"`. `iteration_range` is
        the first round to use and the one after the last. A GPU array is predicted on the current GPU, and
        a Dask collection lazily; each gives its own kind back. All else gives a NumPy array.
        """
        predictor = predictor_of(self, output, iteration_range)
        if _is_lazy(X):
            from gpuboost.model.lazy import predict_lazily

            return predict_lazily(X, predictor)
        return predictor(X, available_cores())

    def encode(self, X: Any) -> Any:
        """`X` as the trees see it: text as categories, dates as numbers. XGBoost can predict from it."""
        if _is_lazy(X):
            from gpuboost.model.lazy import encode_lazily

            return encode_lazily(X, self._contents.schema)
        return encode(X, self._contents.schema)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write XGBoost's format: JSON if `path` ends in `.json`, and binary if in `.ubj`."""
        write_model(self._contents, path)

    def __repr__(self) -> str:
        ensemble, features = self._contents.ensemble, len(self._contents.schema.features)
        return f"<gpuboost.Model: {ensemble.objective_name}, {ensemble.rounds} rounds, {features} features>"


def load(path: Any) -> Model:
    """Read a `.json` or `.ubj` file of gpuboost's or XGBoost's, or take XGBoost's booster or estimator."""
    return Model(contents_of(path))


def predictor_of(model: Model, output: str, iteration_range: tuple[int, int] | None = None) -> Predictor:
    contents = model._contents
    rounds = _rounds(iteration_range, contents.ensemble.rounds)
    return Predictor(contents.ensemble, contents.schema, contents.classes, output, rounds)


def _rounds(iteration_range: Any, available: int) -> range:
    match iteration_range:
        case None:
            return range(available)
        # As in XGBoost, an end of 0 stands for the last round.
        case (Integral() as first, Integral() as end) if (
            0 <= int(first) <= (int(end) or available) <= available
        ):
            return range(int(first), int(end) or available)
    raise DataError(
        f"iteration_range must be a pair of rounds from 0 to {available}; got {iteration_range!r}."
    )


def _is_lazy(source: object) -> bool:
    return hasattr(type(source), "__dask_graph__")
