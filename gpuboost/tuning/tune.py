"""`tune`, which returns the best model that it can make from one call."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from distributed import Client

from gpuboost.cluster import Reservation, WorkerCount, awaitable
from gpuboost.engine.boosting.learner import BoostingLearner
from gpuboost.engine.boosting.params import BoostingParams, given_names, parse_params
from gpuboost.errors import DataError
from gpuboost.model import Model
from gpuboost.search.coordinator import SearchOptions, open_search
from gpuboost.search.groups import read_groups
from gpuboost.search.splits import even_folds, given_folds
from gpuboost.search.worker import DataSummary
from gpuboost.training.executor import ExecutorSpec
from gpuboost.training.inputs import resolve_datasets
from gpuboost.tuning.portfolio import MAX_ROUNDS, Portfolio
from gpuboost.tuning.scoring import open_scorer
from gpuboost.tuning.tuner import Tuner
from gpuboost.validation import boolean, duration, integer

_DEFAULT_FOLDS, _DEFAULT_EFFORT, _MAX_EFFORT = 5, 4, 100


@awaitable
def tune(
    client: Client | Reservation | None,
    data: Any,
    n_gpus: WorkerCount | float | None = None,
    *,
    n_workers: WorkerCount | None = None,
    label: Any = None,
    params: Mapping[str, Any] | None = None,
    metric: Any = None,
    maximize: bool | None = None,
    folds: Any = None,
    groups: Any = None,
    effort: int | None = None,
    time_budget: float | str | None = None,
    max_trees: int | None = None,
    fits_at_once: int | None = None,
    workers_per_fit: int | None = None,
    progress: bool | None = None,
    **request: Any,
) -> Model:
    """Try several settings of boosting over folds, and return one model that blends the best.

    It takes one reservation and bins the data once. What is not listed here is as in `train` and `cv`.

    Parameters
    ----------
    params
        Parameters that every setting keeps, such as the objective or constraints.
    metric
        What early stopping and the blend go by, in place of `eval_metric` in `params`. By default, the
        objective's own metric.
    folds
        How many folds, which keep the proportions of any classes; by default 5. Or a scikit-learn splitter,
        such as `TimeSeriesSplit`, or pairs of the numbers of training rows and test rows.
    groups
        Rows with the same group are in the same fold. A value for each row, or the name of a column, which is
        then no feature.
    effort
        How many settings to try, from 1 to 100; by default 4. The model is then the same on any workers.
    time_budget
        In seconds, or such as "10m", from when the workers are granted. It tries settings until about then,
        or until `effort` is reached, and blends those that it has.
    max_trees
        The most trees that the model may have.

    Returns
    -------
    Model
        The blend, with a `leaderboard` and `oof_predictions`.
    """
    executor_spec = ExecutorSpec.for_call(tune, client, n_gpus, n_workers, request)
    parsed = _with_metric(parse_params(params, MAX_ROUNDS), metric)
    seconds = math.inf if time_budget is None else duration("time_budget", time_budget)
    default_effort = _DEFAULT_EFFORT if time_budget is None else _MAX_EFFORT
    effort = default_effort if effort is None else integer(1, _MAX_EFFORT)("effort", effort)
    tree_limit = math.inf if max_trees is None else integer(1)("max_trees", max_trees)
    folds = _DEFAULT_FOLDS if folds is None else folds
    folds = integer(2)("folds", folds) if isinstance(folds, Integral) else folds
    options = SearchOptions(
        fits_at_once=fits_at_once,
        workers_per_fit=workers_per_fit,
        fold_evals=("test",),
        progress=progress,
        progress_unit="fits",
        device=parsed.device,
    )
    names = given_names(params)
    learner = BoostingLearner(
        parsed,
        MAX_ROUNDS,
        maximize=None if maximize is None else boolean("maximize", maximize),
        bins_likely_pairs=parsed.uses_category_statistics
        and not (parsed.interaction_constraints or "category_pairs" in names),
    )
    datasets, group_numbers = read_groups(resolve_datasets(data, label, None), groups)

    with open_search(executor_spec, datasets, options) as coordinator:
        deadline = time.monotonic() + seconds
        summary = coordinator.summarize(replace(learner, early_stopping_rounds=1))
        if isinstance(folds, int):
            is_stratified = summary.has_classes and summary.query_starts is None and groups is None
            made = even_folds(summary, folds, is_stratified, True, parsed.seed % 2**32, group_numbers)
        else:
            made = given_folds(folds, summary, group_numbers)
        with open_scorer(summary, made, learner.maximize) as scorer:
            return Tuner(
                coordinator=coordinator,
                learner=learner,
                portfolio=Portfolio(
                    fixed=parsed,
                    fixed_names=names,
                    rows=summary.rows,
                    outputs=summary.task.outputs,
                    mean_weight=summary.mean_weight,
                    max_rounds=_max_rounds(tree_limit, summary, parsed),
                ),
                data=summary,
                folds=made,
                scorer=scorer,
                effort=effort,
                deadline=deadline,
                max_trees=tree_limit,
            ).run()


def _with_metric(params: BoostingParams, metric: Any) -> BoostingParams:
    if metric is not None:
        params = replace(params, eval_metric=parse_params({"eval_metric": metric}).eval_metric)
    if params.disable_default_eval_metric and not params.eval_metric:
        raise DataError("tune needs a metric to go by. Pass `metric=`.")
    return replace(params, eval_metric=params.eval_metric[-1:])


def _max_rounds(max_trees: float, data: DataSummary, params: BoostingParams) -> int:
    if max_trees < (per_round := data.task.outputs * params.num_parallel_tree):
        raise DataError(f"max_trees is {max_trees:,}, but one round has {per_round:,} trees. Raise it.")
    return int(min(max_trees / per_round, MAX_ROUNDS))
