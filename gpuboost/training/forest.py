"""`train_forest`, which grows a random forest."""

import os
from collections.abc import Mapping
from typing import Any

from distributed import Client

from gpuboost.cluster import Reservation, awaitable
from gpuboost.data.diagnostics import warn
from gpuboost.engine.forest.learner import ForestLearner
from gpuboost.engine.forest.out_of_bag import OutOfBagPredictions
from gpuboost.engine.forest.params import CLASSIFICATION_CRITERIA, parse_forest_params
from gpuboost.engine.job import DatasetSpec, Job
from gpuboost.errors import DataError
from gpuboost.model import Model
from gpuboost.training.driver import run_training
from gpuboost.training.executor_spec import ExecutorSpec, JobWorkers
from gpuboost.training.inputs import resolve_datasets
from gpuboost.training.state import TrainingState


@awaitable
def train_forest(
    client: Client | Reservation | None,
    data: Any,
    n_gpus: JobWorkers | float | None = None,
    *,
    n_workers: JobWorkers | None = None,
    elastic: bool = False,
    label: Any = None,
    params: Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **request: Any,
) -> Model:
    """Reserve workers, grow a random forest on all their rows, and release them.

    A boolean, string or categorical label makes a classifier, and a numeric one a regressor, unless
    `criterion` says otherwise. What is not listed here is as in `train`.

    Parameters
    ----------
    params
        The parameters of scikit-learn's random forests, such as `n_estimators`.
    """
    executor_spec = ExecutorSpec.for_call(train_forest, client, n_gpus, n_workers, elastic, request)
    return grow_forest(executor_spec, data, label, params, checkpoint, progress)[0]


def grow_forest(
    executor_spec: ExecutorSpec,
    data: Any,
    label: Any,
    params: Mapping[str, Any] | None,
    checkpoint: str | os.PathLike[str] | None,
    progress: bool | None,
) -> tuple[Model, OutOfBagPredictions | None]:
    """Do the work of `train_forest`, and also return any out-of-bag predictions for the estimators."""
    parsed = parse_forest_params(params)
    datasets = resolve_datasets(data, label, None, checkpoint=checkpoint)
    for role in ("group", "base_margin"):
        if getattr(datasets.all[0], role) is not None:
            raise DataError(f"A forest has no use for the data's {role}. Leave it out.")
    inputs = datasets.open(executor_spec.expected_ranks)
    spec = DatasetSpec(
        inputs.roles,
        has_classes=parsed.criterion in CLASSIFICATION_CRITERIA,
        has_checksums=executor_spec.client is not None or checkpoint is not None,
    )
    state = TrainingState(Job(ForestLearner(parsed, parsed.n_estimators), spec))
    model = run_training(state, inputs, executor_spec, checkpoint=checkpoint, progress=progress)
    out_of_bag = OutOfBagPredictions.concatenate(state.extras) if state.extras else None
    if out_of_bag and (unknown := int((~out_of_bag.has_prediction).sum())):
        warn(f"Every tree drew {unknown:,} of the rows, so the out-of-bag score omits them. Grow more.")
    return model, out_of_bag
