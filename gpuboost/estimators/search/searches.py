"""`GridSearchCV` and `RandomizedSearchCV`. scikit-learn's classes give them all but `fit`."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, Self

import dask
import numpy as np
from sklearn import get_config, model_selection
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GroupKFold, ParameterGrid, ParameterSampler, check_cv
from sklearn.utils import Tags, get_tags

from gpuboost.engine.boosting.learner import BoostingLearner
from gpuboost.engine.boosting.params import parse_params
from gpuboost.engine.folds import Fold
from gpuboost.engine.learner import Learner
from gpuboost.errors import DataError
from gpuboost.estimators.base import ModelEstimator
from gpuboost.estimators.boosting import require_validation_rows
from gpuboost.estimators.inputs import as_numpy, is_dask_or_gpu
from gpuboost.estimators.placed import CLUSTER_PARAMS
from gpuboost.estimators.search.candidates import Candidate, CandidateEvaluator, FoldScore, report_failures
from gpuboost.estimators.search.data import SearchData, read_search_data
from gpuboost.estimators.search.halving import fractions_by_step, subsample_fold, survivors
from gpuboost.estimators.search.scoring import Scoring, is_overridden
from gpuboost.estimators.tuned import BaseTuned
from gpuboost.search.coordinator import SearchCoordinator, SearchOptions, open_search
from gpuboost.search.splits import folds_from
from gpuboost.validation import number, one_of

_OF_THE_WHOLE_SEARCH = (*CLUSTER_PARAMS, "device", "missing")


@dataclass
class _SearchResults:
    """A search's results, with a row for each candidate in each step of halving."""

    candidates: list[Candidate] = field(default_factory=list)
    fold_scores: list[list[FoldScore]] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    resources: list[int] = field(default_factory=list)


class _Search(model_selection._search.BaseSearchCV):
    """The `fit` that both searches share."""

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Run the search. `params` are `groups`, for the splitter, and those of the estimator's `fit`."""
        self._check_settings()
        scoring, groups = Scoring(self.estimator, self.scoring), as_numpy(params.pop("groups", None))
        if isinstance(scoring.scorers, dict):
            self._check_refit_for_multimetric(scoring.scorers)
        if get_config()["enable_metadata_routing"] and params.get("sample_weight") is not None:
            scoring.require_no_other_routing(self.estimator)
        settings = self._checked(list(self._settings()))
        own = self.estimator.get_params()
        watches_eval_set = any(_watches_eval_set(own | one) for one in settings)
        search_data = read_search_data(self.estimator, X, y, params, scoring.needs_models, watches_eval_set)
        folds = self._folds(search_data, groups)
        with self._open_search(search_data, settings, len(folds)) as coordinator:
            parts = ("test", "train") if self.return_train_score else ("test",)
            evaluator = CandidateEvaluator(
                coordinator=coordinator,
                search_data=search_data,
                scoring=scoring,
                parts=parts,
                error_score=self.error_score,
            )
            table = self._evaluate(evaluator, settings, folds)
            found = self._result_attributes(table, len(folds), parts) | {"scorer_": scoring.scorers}
            if self.refit:
                found |= self._refitted(evaluator, found["best_params_"])
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)
        self.__dict__.update(found)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.input_tags.allow_nan, tags.target_tags = inner.input_tags.allow_nan, inner.target_tags
        return tags

    def _settings(self) -> Iterable[dict[str, Any]]:
        raise NotImplementedError

    def _check_settings(self) -> None:
        if not isinstance(self.estimator, ModelEstimator) or is_overridden(self.estimator, "fit"):
            raise TypeError(
                f"gpuboost's {type(self).__name__} takes one of gpuboost's estimators, with its usual `fit`; "
                f"got a {type(self.estimator).__name__}. For that, use scikit-learn's own search."
            )
        if isinstance(self.estimator, BaseTuned):
            raise TypeError(
                f"A {type(self.estimator).__name__} is a search itself. Fit it directly, or use "
                "scikit-learn's own search."
            )
        self._validate_params()
        if self.halving is not None:
            one_of("rounds", "rows")("halving", self.halving)
            if number(1)("factor", self.factor) == 1:
                raise DataError("factor must be above 1.")
            if isinstance(self.scoring, list | tuple | set | dict) and not isinstance(self.refit, str):
                raise DataError("With several scorers, halving goes by the one that `refit` names. Name one.")

    def _checked(self, settings: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not settings:
            raise DataError("There are no candidates.")
        names = dict.fromkeys(name for one in settings for name in one)
        for name in (name for name in names if name in _OF_THE_WHOLE_SEARCH):
            raise DataError(f"{name} holds for the whole search. Set it on the estimator.")
        clone(self.estimator).set_params(**names)  # Which refuses unknown ones.
        return settings

    def _folds(self, search_data: SearchData, groups: np.ndarray | None) -> list[Fold]:
        splitter, rows = self.cv, len(search_data.y)
        if (
            search_data.queries is not None
            and not hasattr(splitter, "split")
            and not isinstance(splitter, Iterable)
        ):
            splitter = GroupKFold(5 if splitter is None else splitter)
        splitter = check_cv(splitter, search_data.y, classifier=is_classifier(self.estimator))
        X = (
            np.empty((rows, 0))
            if is_dask_or_gpu(search_data.X) or dask.is_dask_collection(search_data.X)
            else search_data.X
        )
        if groups is None and _takes_groups(splitter):
            groups = search_data.queries
        return folds_from(splitter.split(X, search_data.truth, groups=groups), rows)

    def _open_search(
        self, search_data: SearchData, settings: list[dict[str, Any]], folds: int
    ) -> AbstractContextManager[SearchCoordinator]:
        executor_spec = self.estimator._executor_spec(type(self), search_data.datasets.all[0])
        default_progress = False if executor_spec.client is None else None
        options = SearchOptions(
            fits=len(settings) * folds,
            learner=self._typical_learner(settings if executor_spec.is_auto else []),
            fits_at_once=self.fits_at_once,
            workers_per_fit=self.workers_per_fit,
            wants_training_margins=bool(self.return_train_score),
            progress=bool(self.verbose) or default_progress,
            device=parse_params({"device": self.estimator.device}).device,
        )
        return open_search(executor_spec, search_data.datasets, options)

    def _typical_learner(self, settings: list[dict[str, Any]]) -> Learner:
        """Return the first valid candidate's, from the middle on. An invalid one will fail in its turn."""
        for params in settings[len(settings) // 2 :] + settings:
            with suppress(Exception):
                return clone(self.estimator).set_params(**clone(params, safe=False))._learner()
        return BoostingLearner(parse_params(None), 1)

    def _candidate(
        self, params: dict[str, Any], coordinator: SearchCoordinator, fraction: float = 1.0
    ) -> Candidate:
        estimator = clone(self.estimator).set_params(**clone(params, safe=False))
        try:
            learner = estimator._learner()
            if fraction < 1:
                learner = estimator.set_params(
                    n_estimators=math.ceil(learner.rounds * fraction - 1e-9)
                )._learner()
            if learner.early_stopping_rounds and not coordinator.spec.evals:
                require_validation_rows(estimator.validation_fraction)
        except Exception as error:
            if self.error_score == "raise":
                raise
            return Candidate(params, estimator, error)
        return Candidate(params, estimator, learner)

    def _evaluate(
        self, evaluator: CandidateEvaluator, settings: list[dict[str, Any]], folds: list[Fold]
    ) -> _SearchResults:
        table, coordinator = _SearchResults(), evaluator.coordinator
        for step, fraction in enumerate(fractions := self._fractions(settings, folds, coordinator)):
            by_rounds = self.halving == "rounds"
            candidates = [
                self._candidate(one, coordinator, fraction if by_rounds else 1.0) for one in settings
            ]
            own_folds = folds if by_rounds else self._subsampled(folds, fraction, evaluator.search_data)
            fold_scores = evaluator.evaluate(candidates, own_folds)
            report_failures(candidates, fold_scores, self.error_score)
            table.candidates += candidates
            table.fold_scores += fold_scores
            table.steps += [step] * len(candidates)
            table.resources += [_rounds(one) if by_rounds else own_folds[0].train.rows for one in candidates]
            if step + 1 < len(fractions):
                best = np.argsort([-self._mean_score(row) for row in fold_scores], kind="stable")
                settings = [
                    settings[index] for index in sorted(best[: survivors(len(fold_scores), self.factor)])
                ]
        return table

    def _fractions(
        self, settings: list[dict[str, Any]], folds: list[Fold], coordinator: SearchCoordinator
    ) -> list[float]:
        if self.halving is None:
            return [1.0]
        if self.halving == "rows":
            available = min(fold.train.rows for fold in folds)
        else:
            available = max(_rounds(self._candidate(one, coordinator)) for one in settings)
        return fractions_by_step(len(settings), self.factor, available, self.halving)

    def _subsampled(self, folds: list[Fold], fraction: float, search_data: SearchData) -> list[Fold]:
        has_classes = fraction < 1 and is_classifier(self.estimator) and search_data.y.ndim == 1
        classes = np.unique(search_data.y, return_inverse=True)[1] if has_classes else None
        return [
            subsample_fold(fold, fraction, classes, search_data.queries, seed)
            for seed, fold in enumerate(folds)
        ]

    def _mean_score(self, row: Sequence[FoldScore]) -> float:
        scores = [one.scores.get("test", self.error_score) for one in row]
        for several in (one for one in scores if isinstance(one, dict)):
            if self.refit not in several:
                raise DataError("With several scores, halving goes by the one that `refit` names. Name one.")
        return float(np.mean([one[self.refit] if isinstance(one, dict) else one for one in scores]))

    def _result_attributes(self, table: _SearchResults, folds: int, parts: Sequence[str]) -> dict[str, Any]:
        fold_scores = [one for row in table.fold_scores for one in row]
        scored = next(one.scores for one in fold_scores if one.scores)
        is_several = isinstance(scored["test"], dict)
        failed = dict.fromkeys(scored["test"], self.error_score) if is_several else self.error_score  # type: ignore[arg-type]
        outs = [
            {"fit_time": one.fit_time, "score_time": one.score_time}
            | {f"{part}_scores": one.scores.get(part, failed) for part in parts}
            for one in fold_scores
        ]
        more = {"iter": table.steps, "n_resources": table.resources} if self.halving else {}
        results = self._format_results([one.params for one in table.candidates], folds, outs, more)
        found = {"cv_results_": results, "n_splits_": folds, "multimetric_": is_several}
        if is_several:
            self._check_refit_for_multimetric(scored["test"])
        if self.refit or not is_several:
            found |= self._best(
                results, self.refit if is_several else "score", table.steps.index(table.steps[-1])
            )
        return found

    def _best(self, results: dict[str, Any], metric: Any, first_finalist: int) -> dict[str, Any]:
        if callable(self.refit):
            index = self._select_best_index(self.refit, metric, results)
            return {"best_index_": index, "best_params_": results["params"][index]}
        index = first_finalist + int(results[f"rank_test_{metric}"][first_finalist:].argmin())
        score = results[f"mean_test_{metric}"][index]
        return {"best_index_": index, "best_params_": results["params"][index], "best_score_": score}

    def _refitted(self, evaluator: CandidateEvaluator, params: dict[str, Any]) -> dict[str, Any]:
        start = time.perf_counter()
        best = evaluator.refit(self._candidate(params, evaluator.coordinator))
        names = {"feature_names_in_": best.feature_names_in_} if hasattr(best, "feature_names_in_") else {}
        return {"best_estimator_": best, "refit_time_": time.perf_counter() - start, **names}


def _watches_eval_set(params: dict[str, Any]) -> bool:
    return bool(params.get("early_stopping_rounds")) and params.get("validation_fraction") is None


def _takes_groups(splitter: Any) -> bool:
    """Say whether to pass `groups`. scikit-learn's splitters warn of groups that they ignore."""
    if not hasattr(splitter, "get_metadata_routing"):
        return True
    return "groups" in splitter.get_metadata_routing().split.requests


def _rounds(candidate: Candidate) -> int:
    return candidate.learner.rounds if isinstance(candidate.learner, Learner) else 0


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
class GridSearchCV(_Search, model_selection.GridSearchCV, _SearchParams):
    """scikit-learn's `GridSearchCV` for gpuboost's estimators. It runs where the estimator would train.

    Parameters
    ----------
    estimator
        One of gpuboost's estimators. Its `client`, `n_gpus` and `request` say where the search runs.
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
class RandomizedSearchCV(_Search, model_selection.RandomizedSearchCV, _SearchParams):
    """scikit-learn's `RandomizedSearchCV`, with what gpuboost's `GridSearchCV` adds.

    It draws `n_iter` candidates from `param_distributions`, seeded by `random_state`.
    """

    param_distributions: Any
    n_iter: int = field(default=10, kw_only=True)
    random_state: Any = field(default=None, kw_only=True)

    def _settings(self) -> Iterable[dict[str, Any]]:
        return ParameterSampler(self.param_distributions, self.n_iter, random_state=self.random_state)
