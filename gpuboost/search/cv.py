"""Cross-validation: a boosting job's metrics after each round, over folds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from distributed import Client

from gpuboost.cluster import Reservation, awaitable
from gpuboost.engine.boosting.learner import BoostingLearner
from gpuboost.engine.boosting.params import parse_params
from gpuboost.engine.early_stopping import EarlyStopping, metrics_at
from gpuboost.errors import DataError
from gpuboost.model.model_data import History
from gpuboost.search.coordinator import SearchCoordinator, SearchOptions, open_search
from gpuboost.search.groups import read_groups
from gpuboost.search.out_of_fold import OutOfFoldRows
from gpuboost.search.splits import count_folds, even_folds, given_folds
from gpuboost.search.trial import Trial, TrialResult
from gpuboost.training.executor_spec import ExecutorSpec, JobWorkers
from gpuboost.training.inputs import resolve_datasets
from gpuboost.validation import boolean, integer

if TYPE_CHECKING:
    import pandas as pd


# The folds are compared whenever they have grown by this factor, or could have run out of patience.
_GROWTH = 1.25


@awaitable
def cv(
    client: Client | Reservation | None,
    data: Any,
    n_gpus: JobWorkers | float | None = None,
    *,
    n_workers: JobWorkers | None = None,
    elastic: bool = False,
    label: Any = None,
    params: Mapping[str, Any] | None = None,
    num_boost_round: int = 100,
    nfold: int = 3,
    stratified: bool = False,
    shuffle: bool = True,
    seed: int = 0,
    folds: Any = None,
    groups: Any = None,
    metrics: Any = None,
    early_stopping_rounds: int | None = None,
    maximize: bool | None = None,
    return_predictions: bool = False,
    fits_at_once: int | None = None,
    workers_per_fit: int | None = None,
    keep_data: bool = False,
    progress: bool | None = None,
    **request: Any,
) -> "pd.DataFrame | tuple[pd.DataFrame, np.ndarray]":
    """Cross-validate, like `xgboost.cv`. What is not listed here is as in `train`.

    Returns a row for each round, with the columns `train-METRIC-mean`, `train-METRIC-std`,
    `test-METRIC-mean` and `test-METRIC-std` for each metric.

    Parameters
    ----------
    nfold
        The number of folds. Query groups stay whole.
    stratified
        Whether each fold keeps the proportions of the classes.
    shuffle
        Whether the rows are shuffled before they are divided.
    seed
        The seed of that shuffle.
    folds
        In place of those: a scikit-learn splitter, or pairs of the numbers of training rows and test rows.
    groups
        Rows with the same group are in the same fold. A value for each row, or the name of a column, which is
        then no feature.
    metrics
        In place of `eval_metric` in `params`.
    early_stopping_rounds
        Stop when the folds' mean of the last test metric has not improved for this many rounds. The result
        then ends at the best round.
    return_predictions
        Whether to return a pair: that table, and each row's prediction from the fold that held it out, after
        the table's last round. They have the form of `Model.oof_predictions`.
    fits_at_once
        How many folds a worker runs at a time. By default the data's size decides.
    workers_per_fit
        How many workers share one copy of the data. By default, as few as can hold it.
    """
    executor_spec = ExecutorSpec.for_call(cv, client, n_gpus, n_workers, elastic, request)
    rounds = integer(1)("num_boost_round", num_boost_round)
    parsed = parse_params(params, rounds)
    if metrics:
        parsed = replace(parsed, eval_metric=parse_params({"eval_metric": metrics}).eval_metric)
    if parsed.disable_default_eval_metric and not parsed.eval_metric:
        raise DataError("cv needs a metric to report. Pass `metrics=`.")
    even = (
        integer(2)("nfold", nfold),
        boolean("stratified", stratified),
        boolean("shuffle", shuffle),
        integer(0, 2**32 - 1)("seed", seed),
    )
    patience = early_stopping_rounds and integer(1)("early_stopping_rounds", early_stopping_rounds)
    maximize = None if maximize is None else boolean("maximize", maximize)
    return_predictions = boolean("return_predictions", return_predictions)
    learner, early_stopping = BoostingLearner(parsed, rounds), EarlyStopping(patience or None, maximize, {})
    options = SearchOptions(
        fits=count_folds(folds, even[0]),
        learner=replace(learner, early_stopping_rounds=patience or None),
        fits_at_once=fits_at_once,
        workers_per_fit=workers_per_fit,
        keep_data=executor_spec.check_keep_data(keep_data),
        fold_evals=("train", "test"),
        progress=progress,
        device=parsed.device,
    )
    datasets, numbers = read_groups(resolve_datasets(data, label, None), groups)
    with open_search(executor_spec, datasets, options) as coordinator:
        summary = coordinator.summarize(learner)
        made = even_folds(summary, *even, numbers) if folds is None else given_folds(folds, summary, numbers)
        may_continue = bool(patience) or return_predictions
        trials = [
            Trial(id=coordinator.new_id(), learner=learner, fold=fold, stops=(0,), may_continue=may_continue)
            for fold in made
        ]
        table = _as_frame(_histories(coordinator, trials, early_stopping))
        if not return_predictions:
            return table
        return table, _predictions(coordinator, trials, len(table), OutOfFoldRows(made, summary.rows))


def _histories(
    coordinator: SearchCoordinator, trials: Sequence[Trial], early_stopping: EarlyStopping
) -> list[History]:
    """Return each fold's metrics up to the best round.

    The folds need not run at the same time, so they grow in stretches, and are compared after each.
    """
    learner, patience, done = trials[0].learner, early_stopping.patience, 0
    found: dict[int, History] = {trial.id: {} for trial in trials}

    def keep(trial: Trial, result: TrialResult | Exception) -> None:
        if isinstance(result, Exception):
            raise result
        if not result.rounds.history:
            raise DataError("cv needs a metric to report. Pass `metrics=`.")
        found[trial.id] = result.rounds.history
        coordinator.count_rounds(trial.stops[-1] - done, metrics_at(result.rounds.history, -1))

    coordinator.expect_rounds(learner.rounds * len(trials))
    while done < learner.rounds and not early_stopping.should_stop:
        soonest = (early_stopping.best_round or 0) + (patience or learner.rounds) + 1
        end = min(max(soonest, math.ceil(done * _GROWTH), done + 1), learner.rounds)
        coordinator.run([replace(trial, stops=(end,)) for trial in trials], keep)
        means = _over_folds(np.mean, list(found.values()))["test"]
        for number in range(done, end):
            if not early_stopping.should_stop:
                early_stopping.add(metrics_at({"test": means}, number))
        done = end
    end = done if early_stopping.best_round is None else early_stopping.best_round + 1
    return [
        {part: {metric: values[:end] for metric, values in of.items()} for part, of in history.items()}
        for history in found.values()
    ]


def _predictions(
    coordinator: SearchCoordinator, trials: Sequence[Trial], rounds: int, rows: OutOfFoldRows
) -> np.ndarray:
    """Return the out-of-fold predictions after that many rounds, which the workers replay."""
    found: dict[int, TrialResult] = {}

    def keep(trial: Trial, result: TrialResult | Exception) -> None:
        if isinstance(result, Exception):
            raise result
        found[trial.id] = result

    coordinator.run(
        [replace(trial, stops=(rounds,), margins=("test",), may_continue=False) for trial in trials], keep
    )
    header = found[trials[0].id].rounds.header
    assert header is not None
    joined = rows.join([found[trial.id].snapshots[0].margins["test"] for trial in trials])
    return rows.predictions(joined, header.empty_model.ensemble)


def _over_folds(reduce: Any, histories: Sequence[History]) -> History:
    with np.errstate(invalid="ignore"):
        return {
            part: {name: reduce([one[part][name] for one in histories], axis=0).tolist() for name in metrics}
            for part, metrics in histories[0].items()
        }


def _as_frame(histories: Sequence[History]) -> "pd.DataFrame":
    import pandas as pd

    summaries = {"mean": _over_folds(np.mean, histories), "std": _over_folds(np.std, histories)}
    return pd.DataFrame(
        {
            f"{part}-{metric}-{kind}": summary[part][metric]
            for part, metrics in histories[0].items()
            for metric in metrics
            for kind, summary in summaries.items()
        }
    )
