"""Applies scikit-learn's scorers to a fold, if possible from the margins that training has left."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from sklearn.metrics import check_scoring
from sklearn.utils.metadata_routing import get_routing_for_object, process_routing

from gpuboost.errors import DataError
from gpuboost.estimators.base import ModelEstimator
from gpuboost.estimators.boosting import BaseBoosting
from gpuboost.estimators.search.data import SearchData
from gpuboost.model import Model
from gpuboost.model.model import predictor_of

Scores = float | dict[str, float]
OnError = Callable[[Exception], float]  # Gives what a failed scorer counts as, or raises.

_ONLY_PREDICTING = ("_Scorer", "_PassthroughScorer")
_PREDICTING = ("predict", "predict_proba", "decision_function", "score")


class Scoring:
    """A search's scorers, and whether they need a fit's margins or its whole model."""

    def __init__(self, estimator: ModelEstimator, scoring: Any) -> None:
        self._combined = combined = check_scoring(estimator, scoring)
        is_several = isinstance(scoring, list | tuple | set | Mapping)
        self.scorers: Any = dict(combined._scorers) if is_several else combined
        each = self.scorers.values() if is_several else [combined]
        # A forest leaves no margins, and any other code may look at the trees or at the features.
        is_plain = isinstance(estimator, BaseBoosting) and not is_overridden(estimator, *_PREDICTING)
        by_margins = [is_plain and _only_predicts(scorer) for scorer in each]
        self.needs_margins, self.needs_models = any(by_margins), not all(by_margins)

    def require_no_other_routing(self, estimator: ModelEstimator) -> None:
        """Refuse any metadata routing but ours, which passes weights to all that take them."""
        each = self.scorers.values() if isinstance(self.scorers, dict) else [self.scorers]
        takers = [(scorer, "score") for scorer in each if _takes(scorer, estimator, "sample_weight")]
        for taker, method in [(estimator, "fit"), *takers]:
            if not get_routing_for_object(taker).consumes(method, ["sample_weight"]):
                raise DataError(
                    "This search gives sample_weight to the fit and to all scorers that take it, but "
                    f"{taker!r} has not requested it. Call `set_{method}_request(sample_weight=True)`, "
                    "or use scikit-learn's own search."
                )

    def __call__(
        self,
        fitted: ModelEstimator,
        search_data: SearchData,
        rows: np.ndarray,
        margins: np.ndarray | None,
        on_error: OnError,
    ) -> Scores:
        """Score `fitted` on those rows. Without `needs_models`, it needs no trees."""
        X = search_data.features_of(rows) if self.needs_models else None

        def score(scorer: Any) -> Any:
            if margins is None or not _only_predicts(scorer):
                return _score(fitted, X, search_data, rows, scorer)
            stand_in = copy.copy(fitted)
            stand_in.__dict__["_predict"] = partial(_from_margins, fitted.model_, margins)
            return _score(stand_in, None, search_data, rows, scorer)

        return _apply(self.scorers, score, on_error)

    def of_pipeline(
        self, fitted: Any, X: Any, y: Any, params: Mapping[str, Any], on_error: OnError
    ) -> Scores:
        """Score a pipeline. `params` are what scikit-learn's metadata routing has for the scorers."""
        if not isinstance(self.scorers, dict):
            return _apply(self.scorers, lambda scorer: scorer(fitted, X, y, **params), on_error)
        routed = process_routing(self._combined, "score", **params)
        scorers = {name: partial(one, **routed[name].score) for name, one in self.scorers.items()}
        return _apply(scorers, lambda scorer: scorer(fitted, X, y), on_error)


def _apply(scorers: Any, score: Callable[[Any], Any], on_error: OnError) -> Scores:
    """Apply one scorer, or a dict of them."""
    if isinstance(scorers, dict):
        return _each(scorers, score, on_error)
    found = score(scorers)
    if isinstance(found, Mapping):
        return {name: _number(value, name) for name, value in found.items()}
    return _number(found, "scoring")


def _each(scorers: Mapping[str, Any], score: Callable[[Any], Any], on_error: OnError) -> dict[str, float]:
    """Apply each scorer, and raise if all fail."""
    found, errors = {}, []
    for name, scorer in scorers.items():
        try:
            found[name] = _number(score(scorer), name)
        except Exception as error:
            found[name] = on_error(error)
            errors.append(error)
    if len(errors) == len(scorers):
        raise errors[0]
    return found


def is_overridden(estimator: ModelEstimator, *methods: str) -> bool:
    """Whether a user's subclass has one of these of its own."""
    found = (getattr(type(estimator), name, None) for name in methods)
    return any(method and not method.__module__.startswith("gpuboost.") for method in found)


def _only_predicts(scorer: Callable[..., Any]) -> bool:
    return type(scorer).__module__.startswith("sklearn.") and type(scorer).__name__ in _ONLY_PREDICTING


def _from_margins(model: Model, margins: np.ndarray, X: None, output: str, *_: Any, **__: Any) -> np.ndarray:
    return predictor_of(model, output).from_margins(margins.copy())


def _score(fitted: ModelEstimator, X: Any, search_data: SearchData, rows: np.ndarray, scorer: Any) -> Any:
    extras = {}
    if search_data.sample_weight is not None and _takes(scorer, fitted, "sample_weight"):
        extras["sample_weight"] = search_data.sample_weight[rows]
    if (
        search_data.queries is not None
        and _takes(scorer, fitted, "qid")
        and "qid" not in getattr(X, "columns", ())
    ):
        extras["qid"] = search_data.queries[rows]
    return scorer(fitted, X, search_data.truth_of(rows), **extras)


def _takes(scorer: Any, fitted: ModelEstimator, keyword: str) -> bool:
    if type(scorer).__name__ == "_PassthroughScorer":
        return keyword in inspect.signature(fitted.score).parameters
    if hasattr(scorer, "_score_func"):
        return keyword == "sample_weight" and keyword in inspect.signature(scorer._score_func).parameters
    return keyword in inspect.signature(scorer).parameters


def _number(value: Any, name: str) -> float:
    value = value.item() if getattr(value, "size", 0) == 1 else value
    if not isinstance(value, Real):
        raise DataError(f"{name} must return a number; got a {type(value).__name__}.")
    return float(value)
