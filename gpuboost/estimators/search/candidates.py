"""Scores candidates on folds, with one fit for all that differ only in their number of rounds."""

import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import config_context, get_config
from sklearn.exceptions import FitFailedWarning

from gpuboost.engine.folds import Fold
from gpuboost.engine.learner import Learner
from gpuboost.estimators.base import ModelEstimator
from gpuboost.estimators.placed import CLUSTER_PARAMS
from gpuboost.estimators.search.data import SearchData
from gpuboost.estimators.search.scoring import OnError, Scores, Scoring
from gpuboost.model import Model
from gpuboost.model.report import Report
from gpuboost.search.coordinator import SearchCoordinator
from gpuboost.search.trial import Trial, TrialResult

_MAX_UNSCORED = {False: 32, True: 1}  # Fits that wait in this process, by whether they have trees.
_MAX_ERRORS_SHOWN = 5


@dataclass(frozen=True, eq=False)
class Candidate:
    """One combination of parameters, with its learner or with the error that it gave in place of one."""

    params: dict[str, Any]
    estimator: ModelEstimator  # Of a pipeline, its last step.
    learner: Learner | Exception


@dataclass(frozen=True)
class FoldScore:
    """The scores of one candidate on one fold."""

    scores: dict[str, Scores]  # By "test" and "train", without those that have no score at all.
    error: Exception | None = None  # The first, of the fit or of a scorer.
    fit_time: float = 0.0
    score_time: float = 0.0


@dataclass(frozen=True)
class CandidateEvaluator:
    """Fits candidates through a search coordinator, and scores them in this process."""

    coordinator: SearchCoordinator
    search_data: SearchData
    scoring: Scoring
    parts: tuple[str, ...]  # The masks that are scored.
    error_score: Any

    @property
    def raises(self) -> bool:
        return self.error_score == "raise"

    @property
    def has_eval_set(self) -> bool:
        return bool(self.coordinator.spec.evals)

    def evaluate(
        self, candidates: Sequence[Candidate], folds: Sequence[Fold | None]
    ) -> list[list[FoldScore]]:
        """Return the scores by candidate and fold. A thread scores, so that workers need not wait."""
        fold_scores = [
            [FoldScore({}, one.learner if isinstance(one.learner, Exception) else None)] * len(folds)
            for one in candidates
        ]
        plans, config, scored = self._plan(candidates, folds), get_config(), list[Future[None]]()

        def score(trial: Trial, result: TrialResult | Exception) -> None:
            _, fold, members = plans[trial.id]
            with config_context(**config):
                for index in members:
                    fold_scores[index][fold] = self._score(candidates[index], trial, result)

        def hand_over(trial: Trial, result: TrialResult | Exception) -> None:
            if self.raises and isinstance(result, Exception):
                raise result
            scored.append(scorer.submit(score, trial, result))
            while scored and (scored[0].done() or len(scored) > _MAX_UNSCORED[trial.wants_trees]):
                scored.pop(0).result()
            self.coordinator.count_rounds(trial.stops[-1])

        trials, scorer = [plan[0] for plan in plans.values()], ThreadPoolExecutor(1, "gpuboost-scoring")
        self.coordinator.expect_rounds(sum(trial.stops[-1] for trial in trials))
        try:
            self.coordinator.run(trials, hand_over)
            for one in scored:
                one.result()
        finally:
            scorer.shutdown(cancel_futures=True)
        return fold_scores

    def refit(self, candidate: Candidate) -> ModelEstimator:
        """Return the candidate's estimator, fitted on all rows."""
        if isinstance(candidate.learner, Exception):
            raise candidate.learner
        if getattr(candidate.estimator, "oob_score", False):  # Which takes the rows as they came.
            return self._fit_from_scratch(candidate.estimator)
        learner, results = candidate.learner, list[TrialResult | Exception]()
        trial = Trial(
            id=self.coordinator.new_id(),
            learner=learner,
            fold=None,
            stops=(learner.rounds,),
            wants_trees=True,
        )
        self.coordinator.expect_rounds(learner.rounds)
        self.coordinator.run([trial], lambda _, result: results.append(result))
        if isinstance(result := results[0], Exception):
            raise result
        self.coordinator.count_rounds(learner.rounds)
        return self.search_data.fitted(
            candidate.estimator,
            _model(learner, result, self.coordinator.report(result.snapshots[-1].seconds, trial)),
        )

    def _fit_from_scratch(self, estimator: Any) -> ModelEstimator:
        data, own = (
            self.search_data.datasets.all[0],
            {name: getattr(estimator, name) for name in CLUSTER_PARAMS},
        )
        if self.coordinator.executor.reservation:
            there = {"client": self.coordinator.executor.reservation, "elastic": False}
            estimator.set_params(**dict.fromkeys(own) | there)
        return estimator.fit(data.source, data.label, data.weight).set_params(**own)

    def _plan(
        self, candidates: Sequence[Candidate], folds: Sequence[Fold | None]
    ) -> dict[int, tuple[Trial, int, list[int]]]:
        """Return by id each trial, the number of its fold, and those of the candidates that it serves."""
        learners = {
            index: one.learner for index, one in enumerate(candidates) if isinstance(one.learner, Learner)
        }
        plans, needs_models = {}, self.scoring.needs_models
        for members in _sharing(learners):
            stops = tuple(sorted({learners[index].rounds for index in members}))
            for number, fold in enumerate(folds):
                margins = self.parts if self.scoring.needs_margins else ()
                trial = Trial(
                    id=self.coordinator.new_id(),
                    learner=learners[members[0]],
                    fold=fold,
                    stops=stops,
                    margins=margins,
                    wants_trees=needs_models,
                )
                plans[trial.id] = trial, number, members
        return plans

    def _score(self, candidate: Candidate, trial: Trial, result: TrialResult | Exception) -> FoldScore:
        if isinstance(result, Exception):
            return FoldScore({}, result)
        assert isinstance(candidate.learner, Learner)
        snapshot, start = result.snapshots[trial.stops.index(candidate.learner.rounds)], time.perf_counter()
        scores, errors = {}, []

        def on_error(error: Exception) -> float:
            if self.raises:
                raise error
            errors.append(error)
            return self.error_score

        try:
            fitted = self.search_data.fitted(candidate.estimator, _model(candidate.learner, result))
            for part in self.parts:  # The test rows come first, and keep their scores.
                scores[part] = self._score_part(fitted, trial, part, snapshot.margins.get(part), on_error)
        except Exception as error:
            on_error(error)
        return FoldScore(scores, errors[0] if errors else None, snapshot.seconds, time.perf_counter() - start)

    def _score_part(
        self, fitted: ModelEstimator, trial: Trial, part: str, margins: np.ndarray | None, on_error: OnError
    ) -> Scores:
        rows = getattr(trial.fold, part).positions()
        return self.scoring(fitted, self.search_data, rows, margins, on_error)


def _model(learner: Learner, result: TrialResult, report: Report | None = None) -> Model:
    return Model(learner.build_model(result.rounds.until(learner.rounds)), report)


def _sharing(learners: dict[int, Learner]) -> list[list[int]]:
    """Group the candidates so that one fit serves each group: that of its first, the one with most rounds."""
    alike: defaultdict[str, list[list[int]]] = defaultdict(list)
    for index in sorted(learners, key=lambda index: -learners[index].rounds):
        groups = alike[repr(learners[index].truncated(0))]
        for group in groups:
            if learners[group[0]].truncated(learners[index].rounds) == learners[index]:
                group.append(index)
                break
        else:
            groups.append([index])
    return [group for groups in alike.values() for group in groups]


def report_failures(
    candidates: Sequence[Candidate], fold_scores: Sequence[Sequence[FoldScore]], error_score: Any
) -> None:
    """Warn of the fits that failed, or raise if all did."""
    failed = [
        (candidate.params, one.error)
        for candidate, row in zip(candidates, fold_scores, strict=True)
        for one in row
        if one.error is not None
    ]
    total = sum(map(len, fold_scores))
    if not any(one.scores for row in fold_scores for one in row):
        failed[0][1].add_note(f"All {total:,} fits failed. This is the error of {failed[0][0]}.")
        raise failed[0][1]
    if failed:
        firsts = {f"{type(error).__name__}: {error}": params for params, error in reversed(failed)}
        lines = [f"\n  {params}: {text}" for text, params in reversed(firsts.items())][:_MAX_ERRORS_SHOWN]
        warnings.warn(
            f"{len(failed):,} of {total:,} fits failed or could not be scored, and count as {error_score}. "
            f'With error_score="raise" the first one ends the search.{"".join(lines)}',
            FitFailedWarning,
            stacklevel=4,
        )
