"""The tuner, which has the portfolio's settings fitted over folds, and makes one model of the best."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

import numpy as np

from gpuboost.engine.boosting.learner import BoostingLearner
from gpuboost.engine.folds import Fold, RowMask
from gpuboost.model import Model
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.model_data import ModelData
from gpuboost.model.tuning_result import TuningResult
from gpuboost.search.coordinator import SearchCoordinator
from gpuboost.search.trial import Trial, TrialResult
from gpuboost.search.worker import DataSummary
from gpuboost.tuning.blending import choose_weights, weighted_mean
from gpuboost.tuning.options import TuneOptions
from gpuboost.tuning.portfolio import Portfolio
from gpuboost.tuning.saved_fits import SavedFits
from gpuboost.tuning.scoring import OutOfFoldScorer

_PATIENCE = 32  # Rounds.
_REFIT_WEIGHT = 0.4  # Of a candidate's model on all rows. Its folds' models have the rest.
_TIME_FOR_FOLDS = 0.8  # Of a time budget. The rest is for the models on all rows.


@dataclass(eq=False)
class Candidate:
    """One setting, and what its fits have given."""

    number: int
    setting: dict[str, Any]
    fold_models: list[ModelData] = field(default_factory=list)
    margins: np.ndarray = field(default_factory=lambda: np.empty(0))  # Out of fold.
    cost: float = math.inf
    seconds: float = 0.0  # Of all its folds.
    refit: Ensemble | None = None  # Its model on all rows.

    @property
    def rounds(self) -> int:
        """The mean of its folds' rounds."""
        return math.ceil(sum(model.ensemble.rounds for model in self.fold_models) / len(self.fold_models))


@dataclass(frozen=True, kw_only=True)
class Tuner:
    """One call of `tune`, once the data is binned."""

    coordinator: SearchCoordinator
    options: TuneOptions
    portfolio: Portfolio
    data: DataSummary
    folds: Sequence[Fold]
    scorer: OutOfFoldScorer
    saved_fits: SavedFits
    deadline: float  # By `time.monotonic`.

    def run(self) -> Model:
        start = time.perf_counter()
        candidates = self._try_settings()
        sizes = [self._refit_trees(one) for one in candidates]
        weights = choose_weights(
            [one.margins for one in candidates], self.scorer.cost, sizes, self.options.max_trees
        )
        chosen = [(float(weight), one) for weight, one in zip(weights, candidates, strict=True) if weight]
        chosen.sort(key=lambda item: -item[0])
        self._refit([one for _, one in chosen])
        first = candidates[0].fold_models[0]
        model_data = replace(first, ensemble=self._blend(chosen, first.schema.base_margin is None))
        report = self.coordinator.report(time.perf_counter() - start)
        return Model(model_data, report, self._result(candidates, weights, first.ensemble))

    def _try_settings(self) -> list[Candidate]:
        """Fit the first setting with and without pairs of categories, and the others in the better way."""
        settings, numbers = islice(self.portfolio.settings(), self.options.effort), count()
        end, first = self._in(_TIME_FOR_FOLDS), next(settings)
        variants = [first]
        if self.options.learner.bins_likely_pairs and self.data.binned_pairs:
            variants.append(first | {"category_pairs": self.data.binned_pairs})
        done: list[Candidate] = []
        seconds = 0.0  # That the last batch took. Another starts only if that much time is left.

        def fit_in_batches(waiting: Iterator[dict[str, Any]]) -> None:
            nonlocal seconds
            while (not done or time.monotonic() + seconds < end) and (batch := self._next_batch(waiting)):
                started = time.monotonic()
                done.extend(self._fit_folds([Candidate(next(numbers), one) for one in batch], end))
                seconds = time.monotonic() - started

        fit_in_batches(iter(variants))
        best = min(done, key=lambda one: one.cost).setting
        fit_in_batches(best | setting for setting in settings)
        return done

    def _next_batch(self, settings: Iterator[dict[str, Any]]) -> list[dict[str, Any]]:
        """Against the clock, only as many settings start at once as keep the workers busy."""
        busy = math.ceil(self.coordinator.slots / len(self.folds))
        return list(islice(settings, None if self.deadline == math.inf else busy))

    def _fit_folds(self, candidates: list[Candidate], end: float) -> list[Candidate]:
        """Fit the candidates on each fold, by the time `end`, and score them."""
        turns = math.ceil(len(candidates) * len(self.folds) / self.coordinator.slots)
        trials = [
            Trial(
                id=self.coordinator.new_id(),
                learner=self._learner(one, number, self.portfolio.max_rounds, _PATIENCE),
                fold=fold,
                stops=(self.portfolio.max_rounds,),
                margins=("test",),
                wants_trees=True,
                max_seconds=(end - time.monotonic()) / turns,
            )
            for one in candidates
            for number, fold in enumerate(self.folds)
        ]
        results = iter(self._run(trials))
        for candidate in candidates:
            fits = list(islice(results, len(self.folds)))
            candidate.fold_models = [self._model_of(*fit) for fit in fits]
            candidate.margins = self.scorer.join([one.snapshots[0].margins["test"] for _, one in fits])
            candidate.cost = self.scorer.cost(candidate.margins)
            candidate.seconds = sum(one.snapshots[0].seconds for _, one in fits)
        return candidates

    def _refit(self, chosen: Sequence[Candidate]) -> None:
        """Fit the chosen settings on all rows, as far as the time allows."""
        if (seconds := self.deadline - time.monotonic()) <= 0:
            return
        trials = [
            Trial(
                id=self.coordinator.new_id(),
                learner=self._learner(candidate, "all", self._refit_rounds(candidate), None),
                fold=None,
                stops=(self._refit_rounds(candidate),),
                wants_trees=True,
                max_seconds=seconds / math.ceil(len(chosen) / self.coordinator.slots),
            )
            for candidate in chosen
        ]
        for candidate, (trial, result) in zip(chosen, self._run(trials), strict=True):
            if len(result.rounds.rounds) == trial.learner.rounds:
                candidate.refit = self._model_of(trial, result).ensemble

    def _refit_rounds(self, candidate: Candidate) -> int:
        """More rows bear more rounds, about in proportion."""
        share = sum(fold.train.rows for fold in self.folds) / len(self.folds) / self.data.rows
        return min(math.ceil(candidate.rounds / share), self.portfolio.max_rounds)

    def _refit_trees(self, candidate: Candidate) -> int:
        return self._refit_rounds(candidate) * candidate.fold_models[0].ensemble.trees_per_round

    def _blend(self, chosen: Sequence[tuple[float, Candidate]], uses_base_score: bool) -> Ensemble:
        """Each candidate has room for one model. The heaviest first add their others, as far as those fit."""
        members: list[tuple[float, Ensemble]] = []
        room = self.options.max_trees - sum(self._refit_trees(one) for _, one in chosen)
        for weight, candidate in chosen:
            room += self._refit_trees(candidate)
            taken = []
            for part, model in self._models_of(candidate):
                if len(model.trees) <= room:
                    taken.append((part, model))
                    room -= len(model.trees)
            members += [(weight * part / sum(p for p, _ in taken), model) for part, model in taken]
        return weighted_mean(members, uses_base_score)

    def _models_of(self, candidate: Candidate) -> list[tuple[float, Ensemble]]:
        """Return a candidate's models with their weights. A fold's model counts by its training rows."""
        unit = (1 - _REFIT_WEIGHT) / sum(fold.train.rows for fold in self.folds)
        pairs = zip(self.folds, candidate.fold_models, strict=True)
        of_folds = [(unit * fold.train.rows, model.ensemble) for fold, model in pairs]
        if candidate.refit is None:
            return of_folds
        # Folds in the order of time all lack the latest rows, which matter most if the data drifts.
        learned = RowMask.from_bits(np.bitwise_or.reduce([fold.train.bits for fold in self.folds]))
        return [(_REFIT_WEIGHT, candidate.refit), *(of_folds if learned.rows == self.data.rows else ())]

    def _result(self, candidates: Sequence[Candidate], weights: np.ndarray, member: Ensemble) -> TuningResult:
        scorer, names = self.scorer, self.data.schema.names
        blended = np.zeros_like(candidates[0].margins)
        rows = []
        for weight, one in sorted(
            zip(weights.tolist(), candidates, strict=True), key=lambda item: item[1].cost
        ):
            blended += np.float32(weight) * one.margins
            params = dict(one.setting)
            if pairs := params.get("category_pairs"):
                params["category_pairs"] = [[names[feature] for feature in pair] for pair in pairs]
            rows.append(
                {
                    "name": f"setting {one.number}",
                    scorer.metric: scorer.score(one.margins),
                    "weight": weight,
                    "rounds": one.rounds,
                    "seconds": one.seconds,
                    "params": params,
                }
            )
        rounds, seconds = (sum(row[key] for row in rows if row["weight"]) for key in ("rounds", "seconds"))
        blend = {"name": "blend", scorer.metric: scorer.score(blended), "weight": 1.0}
        return TuningResult(
            [blend | {"rounds": rounds, "seconds": seconds, "params": {}}, *rows],
            scorer.predictions(blended, member),
        )

    def _learner(
        self, candidate: Candidate, fit: int | str, rounds: int, patience: int | None
    ) -> BoostingLearner:
        params = self.portfolio.params(candidate.setting, candidate.number, fit)
        return replace(self.options.learner, params=params, early_stopping_rounds=patience).truncated(rounds)

    def _run(self, trials: Sequence[Trial]) -> list[tuple[Trial, TrialResult]]:
        """Run trials. Any error ends the search, as a blend without that fit would be another model."""
        results = {trial.id: found for trial in trials if (found := self.saved_fits.find(trial))}

        def keep(trial: Trial, result: TrialResult | Exception) -> None:
            if isinstance(result, Exception):
                raise result
            results[trial.id] = result
            self.saved_fits.save(trial, result)
            self.coordinator.count_rounds(1)

        self.coordinator.expect_rounds(len(trials))
        self.coordinator.count_rounds(len(results))
        self.coordinator.run([trial for trial in trials if trial.id not in results], keep)
        return [(trial, results[trial.id]) for trial in trials]

    def _in(self, fraction: float) -> float:
        """Return the time by which that fraction of the remaining budget is spent."""
        now = time.monotonic()
        return now + fraction * (self.deadline - now)

    @staticmethod
    def _model_of(trial: Trial, result: TrialResult) -> ModelData:
        """Return a fit's model with all of its rounds, whose margins the trial has given, and no history."""
        learner = replace(trial.learner, early_stopping_rounds=None)
        return learner.build_model(replace(result.rounds, history={}))
