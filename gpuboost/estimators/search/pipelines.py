"""Searches over a scikit-learn `Pipeline` that ends in one of our estimators.

A fold's transformers see only its training rows, so each fold has features of its own. Those are binned once
for all candidates that differ only in the last step's parameters.
"""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import _check_method_params

from gpuboost.engine.folds import Fold
from gpuboost.errors import DataError
from gpuboost.estimators.base import ModelEstimator
from gpuboost.estimators.search.candidates import Candidate, CandidateEvaluator, FoldScore
from gpuboost.estimators.search.data import SearchData, SearchRows, read_search_data
from gpuboost.estimators.search.scoring import OnError, Scores, Scoring
from gpuboost.search.coordinator import SearchCoordinator
from gpuboost.search.splits import folds_from
from gpuboost.search.trial import Trial
from gpuboost.training.inputs import Datasets


def configured(estimator: Any, params: Mapping[str, Any]) -> Any:
    """Return an unfitted copy of an estimator or a pipeline, with a candidate's parameters."""
    return clone(estimator).set_params(**clone(params, safe=False))


def last_step(estimator: Any) -> Any:
    """Return what a pipeline ends in, also through nested ones. Anything else is its own last step."""
    has_steps = isinstance(estimator, Pipeline) and estimator.steps
    return last_step(estimator.steps[-1][1]) if has_steps else estimator


def last_step_prefix(estimator: Any) -> str:
    """Return what the names of the last step's parameters start with, such as "model__"."""
    if not isinstance(estimator, Pipeline):
        return ""
    name, step = estimator.steps[-1]
    return f"{name}__{last_step_prefix(step)}"


def _with_last_step(pipeline: Any, last: ModelEstimator) -> Any:
    """Return a copy that shares the transformers, and ends in `last`."""
    if not isinstance(pipeline, Pipeline):
        return last
    made, (name, step) = copy.copy(pipeline), pipeline.steps[-1]
    made.steps = [*pipeline.steps[:-1], (name, _with_last_step(step, last))]
    return made


def eval_set_in(fit_params: Mapping[str, Any], pipeline: Pipeline) -> Any:
    """Return the last step's `eval_set`, which has no prefix under metadata routing."""
    return fit_params.get(f"{last_step_prefix(pipeline)}eval_set", fit_params.get("eval_set"))


def require_other_rows_watched(eval_set: Any, X: Any) -> None:
    """Refuse early stopping on all rows of `X`."""
    last = eval_set[-1] if isinstance(eval_set, Sequence) and eval_set else None
    if isinstance(last, tuple | list) and last and last[0] is X:
        raise DataError(
            "Early stopping would watch held-out rows: the last pair of eval_set has X itself. Set "
            "`validation_fraction` on the last step instead."
        )


@dataclass(frozen=True, eq=False)
class OrderedFold(Fold):
    """A fold that keeps the splitter's order of its rows, on which a transformer's result may depend."""

    orders: dict[str, np.ndarray]  # By the name of the mask. Halving may since have narrowed that.

    def rows(self, part: str) -> np.ndarray:
        return self.orders[part][np.isin(self.orders[part], getattr(self, part).positions())]


def ordered_folds(splits: Iterable[Any], rows: int) -> list[Fold]:
    """Return the folds for pairs of training and test row numbers."""
    splits, numbers = list(splits), np.arange(rows)
    return [
        OrderedFold(fold.train, fold.test, {"train": numbers[train], "test": numbers[test]})
        for fold, (train, test) in zip(folds_from(splits, rows), splits, strict=True)
    ]


@dataclass(kw_only=True)
class PipelineEvaluator:
    """Fits the transformers in this process, and has a `CandidateEvaluator` fit the last step."""

    pipeline: Pipeline
    search_data: SearchRows  # Before any transformer.
    fit_params: dict[str, Any]
    score_params: dict[str, Any]
    scoring: Scoring
    parts: tuple[str, ...]
    error_score: Any
    open_search: Callable[[Datasets], SearchCoordinator]  # It is called once, and reserves the workers.
    _coordinator: SearchCoordinator | None = field(default=None, init=False)

    @property
    def has_eval_set(self) -> bool:
        return bool(eval_set_in(self.fit_params, self.pipeline))

    def evaluate(self, candidates: Sequence[Candidate], folds: Sequence[Fold]) -> list[list[FoldScore]]:
        """Return the scores by candidate and fold."""
        fold_scores: list[list[FoldScore]] = [[] for _ in candidates]
        for members in self._with_same_transformers(candidates):
            for fold in folds:
                assert isinstance(fold, OrderedFold)
                found = self._evaluate_on(fold, [candidates[index] for index in members])
                for index, score in zip(members, found, strict=True):
                    fold_scores[index].append(score)
        return fold_scores

    def refit(self, candidate: Candidate) -> Pipeline:
        """Return the candidate's pipeline, fitted on all rows."""
        pipeline, transformed = _fit_transformers(
            configured(self.pipeline, candidate.params),
            self.search_data.X,
            self.search_data.truth,
            self.fit_params,
        )
        evaluator = CandidateEvaluator(**self._evaluator_fields(transformed))
        return _with_last_step(pipeline, evaluator.refit(candidate))

    def _evaluate_on(self, fold: OrderedFold, candidates: Sequence[Candidate]) -> list[FoldScore]:
        """Score candidates that have the same transformers."""
        start = time.perf_counter()
        try:
            pipeline, transformed = _fit_transformers(
                configured(self.pipeline, candidates[0].params),
                *self._rows_of(fold, "train", self.fit_params),
            )
        except Exception as error:
            if self.error_score == "raise":
                raise
            return [FoldScore({}, error)] * len(candidates)
        seconds = time.perf_counter() - start

        def score(fitted: ModelEstimator, part: str, on_error: OnError) -> Scores:
            rows = self._rows_of(fold, part, self.score_params)
            return self.scoring.of_pipeline(_with_last_step(pipeline, fitted), *rows, on_error)

        evaluator = _LastStepEvaluator(**self._evaluator_fields(transformed), score=score)
        return [
            replace(one, fit_time=one.fit_time + seconds) for (one,) in evaluator.evaluate(candidates, [None])
        ]

    def _rows_of(self, fold: OrderedFold, part: str, params: dict[str, Any]) -> tuple[Any, Any, Any]:
        """Return those rows of `X`, of `y`, and of the `params` that have a value for each row."""
        data, rows = self.search_data, fold.rows(part)
        return data.features_of(rows), data.truth_of(rows), _check_method_params(data.X, params, rows)

    def _evaluator_fields(self, transformed: SearchData) -> dict[str, Any]:
        """Give the workers those rows, and return the fields of an evaluator for them."""
        if self._coordinator is None:
            self._coordinator = self.open_search(transformed.datasets)
        else:
            self._coordinator.switch_to(transformed.datasets)
        shared = {"scoring": self.scoring, "parts": self.parts, "error_score": self.error_score}
        return {"coordinator": self._coordinator, "search_data": transformed, **shared}

    def _with_same_transformers(self, candidates: Sequence[Candidate]) -> list[list[int]]:
        """Group the candidates that differ only in the last step's parameters."""
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for index, candidate in enumerate(candidates):
            prefix = last_step_prefix(configured(self.pipeline, candidate.params))
            others = {name: one for name, one in candidate.params.items() if not name.startswith(prefix)}
            groups[frozenset((name, _identity(one)) for name, one in others.items())].append(index)
        return list(groups.values())


@dataclass(frozen=True)
class _LastStepEvaluator(CandidateEvaluator):
    """Fits on all of its rows, which are one fold's training rows, and scores the whole pipeline."""

    score: Callable[[ModelEstimator, str, OnError], Scores]

    def _score_part(
        self, fitted: ModelEstimator, trial: Trial, part: str, margins: np.ndarray | None, on_error: OnError
    ) -> Scores:
        return self.score(fitted, part, on_error)


def _fit_transformers(
    pipeline: Pipeline, X: Any, y: Any, fit_params: Mapping[str, Any]
) -> tuple[Pipeline, SearchData]:
    """Fit all but the last step. Return the pipeline, and the data that its last step was to be fitted on.

    The pipeline's own `fit` runs, with a stand-in at its end, so that routing and caching work as usual.
    """
    last, calls = last_step(pipeline), []
    stand_in = copy.copy(last)
    stand_in.__dict__["fit"] = lambda X, y, **params: calls.append((X, y, params))
    fitted = _with_last_step(pipeline, stand_in).fit(X, y, **fit_params)
    return fitted, read_search_data(last, *calls.pop(), needs_features=False, watches_eval_set=False)


def _identity(value: Any) -> object:
    """Return a key that is equal only for the same value. 1 and 1.0 may mean a count and a fraction."""
    return (type(value), value) if isinstance(value, str | Real) else id(value)
