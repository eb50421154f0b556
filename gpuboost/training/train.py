"""`train`, which grows gradient-boosted trees."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from distributed import Client

from gpuboost.cluster import Reservation, awaitable
from gpuboost.data import Dataset
from gpuboost.engine.boosting.init_model import inherit, initial_model
from gpuboost.engine.boosting.learner import BoostingLearner
from gpuboost.engine.boosting.params import parse_params
from gpuboost.engine.boosting.refresh import RefreshLearner
from gpuboost.engine.folds import VALIDATION_SET
from gpuboost.engine.job import DatasetSpec, Job
from gpuboost.errors import DataError
from gpuboost.model import Model
from gpuboost.training.callbacks import Callback, check_callbacks
from gpuboost.training.driver import run_training
from gpuboost.training.executor_spec import ExecutorSpec, JobWorkers
from gpuboost.training.file_keywords import FileKeywords
from gpuboost.training.inputs import resolve_datasets
from gpuboost.training.state import TrainingState
from gpuboost.validation import boolean, integer, number

_XGBOOST_EQUIVALENTS = {
    "xgb_model": "`init_model=`",
    "verbose_eval": "`progress=`, or `callbacks=[print]`",
    "evals_result": "the model's `history`",
    "obj": "`objective` in params",
    "custom_metric": "`eval_metric` in params",
    "feval": "`eval_metric` in params",
}


class DatasetOfClasses(Dataset):
    """A dataset whose label names classes even if it holds plain numbers, as a classifier's does."""


@awaitable
def train(
    client: Client | Reservation | None,
    data: Any,
    n_gpus: JobWorkers | float | None = None,
    *,
    n_workers: JobWorkers | None = None,
    elastic: bool = False,
    label: Any = None,
    filters: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    num_boost_round: int = 100,
    evals: Mapping[str, Any] | None = None,
    validation_fraction: float | None = None,
    early_stopping_rounds: int | None = None,
    maximize: bool | None = None,
    callbacks: Sequence[Callback] | None = None,
    init_model: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    keep_data: bool = False,
    progress: bool | None = None,
    **request: Any,
) -> Model:
    """Reserve workers, grow gradient-boosted trees on them, and release them.

    After a lost worker or a preemption the job resumes, and gives the same model.

    Parameters
    ----------
    client
        A Dask `Client`; a `Reservation`, to use its workers; or `None`, to train in this process.
    data
        With `label`: a frame, Parquet or CSV paths, a Delta or Iceberg table, or a PyArrow dataset. Or else
        LIBSVM paths, a pair `(X, y)`, or a `Dataset`.
    n_gpus, n_workers
        How many GPU workers, or how many CPU workers. With neither: one GPU if there is any, else one
        CPU worker. As in `reserve`, also a range `(min, max)`, or a fraction of one GPU. With `"auto"`, as
        many as hold the data and add speed; `model.report.sizing` says why.
    elastic
        With a range or `"auto"`: whether the job grows into idle workers where that pays, and gives them
        back when others need them. The model is the same.
    label
        The column to learn, in `data` and in `evals`; or a list of them.
    filters
        Which rows of `data` to use, as in `Dataset`. An evaluation set in files must then be a `Dataset` with
        `filters` of its own, which are `[]` for all its rows.
    storage_options
        The options of fsspec's file system, such as credentials, for the paths of `data` and for those of
        `evals` in the same bucket or on the same host.
    params
        XGBoost's parameters.
    num_boost_round
        How many boosting rounds to grow.
    evals
        Data to score after every round, by name. The scores are in `model.history`.
    validation_fraction
        Hold out about this fraction of the rows, in whole query groups, as a last evaluation set that is
        named "validation". A hash of `seed` and of the rows' positions chooses them.
    early_stopping_rounds
        Stop when the last metric of the last evaluation set has not improved for this many rounds. The model
        then ends at its best round.
    maximize
        Whether that metric improves by rising. By default its name decides.
    callbacks
        Each is called as `callback(round, metrics)` in this process, once for every round, in order.
        `metrics[eval_name][metric]` is a number. Returning `True` ends the model at that round.
    init_model
        A `Model`, a model file, a fitted estimator or XGBoost's Booster. The rounds are added to a copy.
    checkpoint
        A path or an fsspec URL where this process keeps the finished rounds. The same call resumes from it.
    keep_data
        With a `Reservation`: leave the binned data on its workers, for the next call with the same rows.
    progress
        Whether to show a progress bar; by default, only in a terminal or a notebook. Without a bar,
        progress and the reason for a wait are logged, unless this is `False`.
    **request
        Keywords of `reserve`, such as `timeout`.

    Returns
    -------
    Model
        The trained model. With an asynchronous client, an awaitable that gives it.
    """
    for name in request.keys() & _XGBOOST_EQUIVALENTS:
        raise TypeError(f"train takes no keyword {name!r}. Use {_XGBOOST_EQUIVALENTS[name]}.")
    executor_spec = ExecutorSpec.for_call(train, client, n_gpus, n_workers, elastic, request)
    initial = None if init_model is None else initial_model(init_model)
    schema, keywords = initial.schema if initial else None, FileKeywords(filters, storage_options)
    datasets = resolve_datasets(data, label, evals, schema, keywords=keywords, checkpoint=checkpoint)
    rounds = integer(0)("num_boost_round", num_boost_round)
    parsed, callbacks = parse_params(params, rounds), check_callbacks(callbacks)
    fraction = check_validation_fraction(validation_fraction, datasets.evals)
    learner = BoostingLearner(
        inherit(initial, parsed, params or {}) if initial else parsed,
        rounds,
        early_stopping_rounds=_check_early_stopping(early_stopping_rounds, bool(datasets.evals or fraction)),
        maximize=None if maximize is None else boolean("maximize", maximize),
        init_model=initial,
        validation_fraction=fraction,
    )
    if parsed.process_type == "update":
        learner = RefreshLearner.of(learner)
    inputs = datasets.open(executor_spec.expected_ranks, with_key=executor_spec.check_keep_data(keep_data))
    spec = DatasetSpec(
        inputs.roles,
        evals=inputs.evals,
        has_classes=isinstance(data, DatasetOfClasses),
        # Without workers to lose or a checkpoint, nothing could resume.
        has_checksums=client is not None or checkpoint is not None,
        cache_key=inputs.key,
    )
    state = TrainingState(Job(learner, spec, is_stoppable=bool(callbacks)))
    return run_training(
        state, inputs, executor_spec, callbacks=callbacks, checkpoint=checkpoint, progress=progress
    )


def check_validation_fraction(fraction: Any, evals: Collection[str] = ()) -> float | None:
    """Validate `validation_fraction`, beside evaluation sets of those names."""
    if fraction is None:
        return None
    if not 0 < (checked := number()("validation_fraction", fraction)) < 1:
        raise DataError(f"validation_fraction must be above 0 and below 1; got {fraction!r}.")
    if VALIDATION_SET in evals:
        raise DataError(f"validation_fraction's rows are named {VALIDATION_SET!r}. Rename that one of evals.")
    return checked


def _check_early_stopping(early_stopping_rounds: Any, has_evals: bool) -> int | None:
    if early_stopping_rounds is None:
        return None
    if not has_evals:
        raise DataError("early_stopping_rounds needs rows to watch. Pass `evals=` or `validation_fraction=`.")
    return integer(1)("early_stopping_rounds", early_stopping_rounds)
