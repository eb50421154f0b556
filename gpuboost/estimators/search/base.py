"""The `fit` that both searches share."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from sklearn import get_config, model_selection
from sklearn.base import is_classifier
from sklearn.model_selection import GroupKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, get_tags

from gpuboost.data import Dataset
from gpuboost.engine.boosting.learner import BoostingLearner
from gpuboost.engine.boosting.params import parse_params
from gpuboost.engine.folds import Fold
from gpuboost.engine.learner import Learner
from gpuboost.errors import DataError
from gpuboost.estimators.base import ModelEstimator
from gpuboost.estimators.boosting import require_validation_rows
from gpuboost.estimators.inputs import as_numpy, computed, is_dask_or_gpu
from gpuboost.estimators.placed import CLUSTER_PARAMS
from gpuboost.estimators.search.candidates import Candidate, CandidateEvaluator, FoldScore, report_failures
from gpuboost.estimators.search.data import SearchRows, read_rows, read_search_data
from gpuboost.estimators.search.halving import fractions_by_step, subsample_fold, survivors
from gpuboost.estimators.search.pipelines import (
    PipelineEvaluator,
    configured,
    eval_set_in,
    last_step,
    last_step_prefix,
    ordered_folds,
    require_other_rows_watched,
)
from gpuboost.estimators.search.scoring import Scoring, is_overridden
from gpuboost.estimators.tuned import BaseTuned
from gpuboost.search.coordinator import SearchCoordinator, SearchOptions, open_search
from gpuboost.search.splits import folds_from
from gpuboost.training.executor_spec import ExecutorSpec
from gpuboost.training.inputs import Datasets
from gpuboost.validation import number, one_of

Settings = list[dict[str, Any]]  # The candidates' parameters.
Evaluator = CandidateEvaluator | PipelineEvaluator

_DEVICE_PARAMS = ("device", "device_type")
_PLACEMENT_PARAMS = (*CLUSTER_PARAMS, *_DEVICE_PARAMS)


@dataclass
class _SearchResults:
    """A search's results, with a row for each candidate in each step of halving."""

    candidates: list[Candidate] = field(default_factory=list)
    fold_scores: list[list[FoldScore]] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    resources: list[int] = field(default_factory=list)


class BaseSearch(model_selection._search.BaseSearchCV):
    """The base of both searches."""

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Run the search. `params` are `groups`, for the splitter, and those of the estimator's `fit`."""
        self._check_settings()
        scoring = Scoring(self.estimator, self.scoring)
        if isinstance(scoring.scorers, dict):
            self._check_refit_for_multimetric(scoring.scorers)
        settings = self._checked(list(self._settings()))
        start = self._start_on_pipeline if isinstance(self.estimator, Pipeline) else self._start
        with ExitStack() as held:
            evaluator, folds = start(X, y, params, scoring, settings, held)
            table = self._evaluate(evaluator, settings, folds)
            found = self._result_attributes(table, len(folds), self._parts) | {"scorer_": scoring.scorers}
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
        self._require_searchable(last_step(self.estimator))
        self._validate_params()
        if self.halving is not None:
            one_of("rounds", "rows")("halving", self.halving)
            if number(1)("factor", self.factor) == 1:
                raise DataError("factor must be above 1.")
            if isinstance(self.scoring, list | tuple | set | dict) and not isinstance(self.refit, str):
                raise DataError("With several scorers, halving goes by the one that `refit` names. Name one.")

    def _require_searchable(self, estimator: Any) -> None:
        if not isinstance(estimator, ModelEstimator) or is_overridden(estimator, "fit"):
            raise TypeError(
                f"gpuboost's {type(self).__name__} takes one of gpuboost's estimators, with its usual `fit`, "
                f"or a Pipeline that ends in one; got a {type(estimator).__name__}. For that, use "
                "scikit-learn's own search."
            )
        if isinstance(estimator, BaseTuned):
            raise TypeError(
                f"A {type(estimator).__name__} is a search itself. Fit it directly, or use "
                "scikit-learn's own search."
            )

    def _checked(self, settings: Settings) -> Settings:
        if not settings:
            raise DataError("There are no candidates.")
        for params in settings:
            whole = configured(self.estimator, params)  # Which refuses unknown names.
            for name in (*_PLACEMENT_PARAMS, "missing"):
                if last_step_prefix(whole) + name in params:
                    raise DataError(f"{name} holds for the whole search. Set it on the estimator.")
            self._require_searchable(last_step(whole))
            _require_placed_alike(last_step(whole), last_step(self.estimator))
        return settings

    @property
    def _parts(self) -> tuple[str, ...]:
        return ("test", "train") if self.return_train_score else ("test",)

    def _start(
        self, X: Any, y: Any, params: dict[str, Any], scoring: Scoring, settings: Settings, held: ExitStack
    ) -> tuple[Evaluator, list[Fold]]:
        """Read the data, make the folds, and reserve the workers for as long as `held` is open."""
        groups = as_numpy(params.pop("groups", None))
        if get_config()["enable_metadata_routing"] and params.get("sample_weight") is not None:
            scoring.require_no_other_routing(self.estimator)
        watches = self._watches_eval_set(settings)
        data = read_search_data(self.estimator, X, y, params, scoring.needs_models, watches)
        folds = folds_from(self._splits(data, groups), len(data.y))
        executor_spec = self.estimator._executor_spec(type(self), data.datasets.all[0])
        coordinator = held.enter_context(
            self._open_search(executor_spec, data.datasets, settings, len(folds))
        )
        return CandidateEvaluator(coordinator, data, scoring, self._parts, self.error_score), folds

    def _start_on_pipeline(
        self, X: Any, y: Any, params: dict[str, Any], scoring: Scoring, settings: Settings, held: ExitStack
    ) -> tuple[Evaluator, list[Fold]]:
        """Like `_start`, but the workers are reserved when the first fold has been transformed."""
        if self._watches_eval_set(settings):
            require_other_rows_watched(eval_set_in(params, self.estimator), X)
        executor_spec = last_step(self.estimator)._executor_spec(type(self), Dataset(X))
        rows = read_rows(X, y)
        routed = self._get_routed_params_for_fit({name: computed(one) for name, one in params.items()})
        folds = ordered_folds(self._splits(rows, as_numpy(routed.splitter.split.get("groups"))), len(rows.y))
        evaluator = PipelineEvaluator(
            pipeline=self.estimator,
            search_data=rows,
            fit_params=routed.estimator.fit,
            score_params=routed.scorer.score,
            scoring=scoring,
            parts=self._parts,
            error_score=self.error_score,
            open_search=lambda first: held.enter_context(
                self._open_search(executor_spec, first, settings, 1)
            ),
        )
        return evaluator, folds

    def _watches_eval_set(self, settings: Settings) -> bool:
        estimators = (last_step(configured(self.estimator, params)) for params in settings)
        return any(
            getattr(one, "early_stopping_rounds", None) and one.validation_fraction is None
            for one in estimators
        )

    def _splits(self, search_data: SearchRows, groups: np.ndarray | None) -> Iterable[Any]:
        splitter, rows = self.cv, len(search_data.y)
        if (
            search_data.queries is not None
            and not hasattr(splitter, "split")
            and not isinstance(splitter, Iterable)
        ):
            splitter = GroupKFold(5 if splitter is None else splitter)
        splitter = check_cv(splitter, search_data.y, classifier=is_classifier(self.estimator))
        X = np.empty((rows, 0)) if is_dask_or_gpu(search_data.X) else search_data.X
        if groups is None and _takes_groups(splitter):
            groups = search_data.queries
        return splitter.split(X, search_data.truth, groups=groups)

    def _open_search(
        self, executor_spec: ExecutorSpec, datasets: Datasets, settings: Settings, folds: int
    ) -> AbstractContextManager[SearchCoordinator]:
        estimator = last_step(self.estimator)
        default_progress = False if executor_spec.client is None else None
        options = SearchOptions(
            fits=len(settings) * folds,
            learner=self._typical_learner(settings if executor_spec.is_auto else []),
            fits_at_once=self.fits_at_once,
            workers_per_fit=self.workers_per_fit,
            wants_training_margins=bool(self.return_train_score) and estimator is self.estimator,
            progress=bool(self.verbose) or default_progress,
            device=parse_params({name: getattr(estimator, name, None) for name in _DEVICE_PARAMS}).device,
        )
        return open_search(executor_spec, datasets, options)

    def _typical_learner(self, settings: Settings) -> Learner:
        """Return the first valid candidate's, from the middle on. An invalid one will fail in its turn."""
        for params in settings[len(settings) // 2 :] + settings:
            with suppress(Exception):
                return last_step(configured(self.estimator, params))._learner()
        return BoostingLearner(parse_params(None), 1)

    def _candidate(self, params: dict[str, Any], evaluator: Evaluator, fraction: float = 1.0) -> Candidate:
        estimator = last_step(configured(self.estimator, params))
        try:
            learner = estimator._learner()
            if fraction < 1:
                learner = estimator.set_params(
                    n_estimators=math.ceil(learner.rounds * fraction - 1e-9)
                )._learner()
            if learner.early_stopping_rounds and not evaluator.has_eval_set:
                require_validation_rows(estimator.validation_fraction)
        except Exception as error:
            if self.error_score == "raise":
                raise
            return Candidate(params, estimator, error)
        return Candidate(params, estimator, learner)

    def _evaluate(self, evaluator: Evaluator, settings: Settings, folds: list[Fold]) -> _SearchResults:
        table = _SearchResults()
        for step, fraction in enumerate(fractions := self._fractions(settings, folds, evaluator)):
            by_rounds = self.halving == "rounds"
            candidates = [self._candidate(one, evaluator, fraction if by_rounds else 1.0) for one in settings]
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

    def _fractions(self, settings: Settings, folds: list[Fold], evaluator: Evaluator) -> list[float]:
        if self.halving is None:
            return [1.0]
        if self.halving == "rows":
            available = min(fold.train.rows for fold in folds)
        else:
            available = max(_rounds(self._candidate(one, evaluator)) for one in settings)
        return fractions_by_step(len(settings), self.factor, available, self.halving)

    def _subsampled(self, folds: list[Fold], fraction: float, search_data: SearchRows) -> list[Fold]:
        has_classes = fraction < 1 and is_classifier(self.estimator) and search_data.y.ndim == 1
        classes = np.unique(search_data.y, return_inverse=True)[1] if has_classes else None
        return [
            subsample_fold(fold, fraction, classes, search_data.queries, seed)
            for seed, fold in enumerate(folds)
        ]

    def _mean_score(self, row: Sequence[FoldScore]) -> float:
        scores: list[Any] = [one.scores.get("test", self.error_score) for one in row]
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

    def _refitted(self, evaluator: Evaluator, params: dict[str, Any]) -> dict[str, Any]:
        start = time.perf_counter()
        best = evaluator.refit(self._candidate(params, evaluator))
        names = {"feature_names_in_": best.feature_names_in_} if hasattr(best, "feature_names_in_") else {}
        return {"best_estimator_": best, "refit_time_": time.perf_counter() - start, **names}


def _require_placed_alike(estimator: ModelEstimator, own: ModelEstimator) -> None:
    """Refuse a candidate's last step that would train elsewhere than the pipeline's `own`."""
    for name in _PLACEMENT_PARAMS:
        if getattr(estimator, name, None) != getattr(own, name, None):
            raise DataError(
                f"{name} holds for the whole search. Give the {type(estimator).__name__} among the "
                "candidates that of the pipeline's last step."
            )


def _takes_groups(splitter: Any) -> bool:
    """Say whether to pass `groups`. scikit-learn's splitters warn of groups that they ignore."""
    if not hasattr(splitter, "get_metadata_routing"):
        return True
    return "groups" in splitter.get_metadata_routing().split.requests


def _rounds(candidate: Candidate) -> int:
    return candidate.learner.rounds if isinstance(candidate.learner, Learner) else 0
