"""`tune`, which returns the best model that it can make from one call."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from distributed import Client

from gpuboost.cluster import Reservation, awaitable
from gpuboost.cluster.client.submitted import current_job
from gpuboost.engine.folds import Fold
from gpuboost.model import Model
from gpuboost.search.coordinator import SearchOptions, open_search
from gpuboost.search.groups import read_groups
from gpuboost.search.splits import even_folds, given_folds
from gpuboost.search.worker import DataSummary
from gpuboost.training.executor_spec import ExecutorSpec, JobWorkers
from gpuboost.training.inputs import resolve_datasets
from gpuboost.tuning.options import TuneOptions, parse_options
from gpuboost.tuning.portfolio import Portfolio
from gpuboost.tuning.saved_fits import SavedFits
from gpuboost.tuning.scoring import open_scorer
from gpuboost.tuning.tuner import Tuner


@awaitable
def tune(
    client: Client | Reservation | None,
    data: Any,
    n_gpus: JobWorkers | float | None = None,
    *,
    n_workers: JobWorkers | None = None,
    elastic: bool = False,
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

    It takes one reservation and bins the data once. What is not listed here is as in `train`.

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
    fits_at_once, workers_per_fit
        As in `cv`.

    Returns
    -------
    Model
        The blend, with a `leaderboard` and `oof_predictions`.
    """
    executor_spec = ExecutorSpec.for_call(tune, client, n_gpus, n_workers, elastic, request)
    options = parse_options(
        params=params,
        metric=metric,
        maximize=maximize,
        folds=folds,
        effort=effort,
        time_budget=time_budget,
        max_trees=max_trees,
    )
    search_options = SearchOptions(
        fits=options.fits,
        learner=options.stopping_learner,
        fits_at_once=fits_at_once,
        workers_per_fit=workers_per_fit,
        fold_evals=("test",),
        wants_checksums=current_job.files is not None,
        progress=progress,
        progress_unit="fits",
        device=options.learner.params.device,
    )
    datasets, group_numbers = read_groups(resolve_datasets(data, label, None), groups)
    with (
        current_job.training() as checkpoint,
        open_search(executor_spec, datasets, search_options) as coordinator,
    ):
        deadline = time.monotonic() + options.seconds
        # With early stopping, a metric that it cannot watch is refused now.
        summary = coordinator.summarize(options.stopping_learner)
        made = _make_folds(options, summary, group_numbers)
        with open_scorer(summary, made, options.learner.maximize) as scorer:
            return Tuner(
                coordinator=coordinator,
                options=options,
                portfolio=Portfolio.for_data(
                    summary, options.learner.params, options.fixed_names, options.max_trees
                ),
                data=summary,
                folds=made,
                scorer=scorer,
                saved_fits=SavedFits(checkpoint, coordinator, summary),
                deadline=deadline,
            ).run()


def _make_folds(options: TuneOptions, data: DataSummary, groups: np.ndarray | None) -> list[Fold]:
    if not isinstance(options.folds, int):
        return given_folds(options.folds, data, groups)
    is_stratified = data.has_classes and data.query_starts is None and groups is None
    seed = options.learner.params.seed % 2**32
    return even_folds(data, options.folds, stratified=is_stratified, shuffle=True, seed=seed, groups=groups)
