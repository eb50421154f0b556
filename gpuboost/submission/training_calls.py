"""Checking a submitted call of `train`, `train_forest`, `cv` or `tune` at once, as it may wait for hours."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from distributed import Client
from fsspec.implementations.local import LocalFileSystem

import gpuboost
from gpuboost.data import Dataset
from gpuboost.data.io import file_source, is_files
from gpuboost.data.io.filters import parse_filters
from gpuboost.data.io.sources import paths_in
from gpuboost.engine.boosting.learner import BoostingLearner
from gpuboost.engine.boosting.params import parse_params
from gpuboost.engine.forest.learner import ForestLearner
from gpuboost.engine.forest.params import parse_forest_params
from gpuboost.engine.job import DatasetSpec, Job
from gpuboost.engine.learner import Learner
from gpuboost.errors import DataError
from gpuboost.search.splits import count_folds
from gpuboost.training.executor_spec import AUTO_WITHIN_GRANT, ExecutorSpec, require_known_keywords
from gpuboost.training.file_keywords import FileKeywords
from gpuboost.training.inputs import resolve_datasets
from gpuboost.training.size_choice import Demand
from gpuboost.training.train import check_validation_fraction
from gpuboost.tuning.options import parse_options

_FUNCTIONS = ("train", "train_forest", "cv", "tune")
_TUNE_OPTIONS = tuple(inspect.signature(parse_options).parameters)


@dataclass
class TrainingCall:
    """A call of one of gpuboost's own functions, with all its arguments as keywords."""

    function: str  # Its public name, which is the same in later releases.
    kwargs: dict[str, Any]
    paths: list[str] = field(default_factory=list)  # The local ones that the job's workers must see.

    def make_absolute(self, data: Any, *, is_output: bool = False) -> Any:
        """Return the data with its local path made absolute, as it would be for a call in this process.

        A library's table or dataset becomes a source that can be stored, at the version that it has now.
        """
        if isinstance(data, Dataset):
            parse_filters(data.filters)
            return replace(data, source=self.make_absolute(data.source))
        if isinstance(data, list) and paths_in(data):
            return list(map(self.make_absolute, data))
        if is_files(data) and not paths_in(data):
            return file_source(data)
        if not isinstance(data, str | os.PathLike) or "://" in os.fspath(data).removeprefix("file://"):
            return data
        path = LocalFileSystem._strip_protocol(data)
        self.paths.append(os.path.dirname(path) if is_output else path.partition("?format=")[0])
        return path

    def sized(
        self, client: Client, keywords: dict[str, Any], rest: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the call's keywords for the queue and the rest, with `elastic` and "auto" dealt with.

        The queue needs numbers. For "auto" it gets a range, of which the job gives back what does not pay.
        """
        keywords, rest = dict(keywords), dict(rest)
        counts = keywords.pop("n_gpus", None), keywords.pop("n_workers", None)
        function, elastic = getattr(gpuboost, self.function), rest.pop("elastic", False)
        spec = ExecutorSpec.for_call(function, client, *counts, elastic, keywords)
        sizes = {"n_gpus": spec.n_gpus, "n_workers": spec.n_workers}
        if spec.is_auto:
            name = "n_gpus" if spec.n_gpus else "n_workers"
            sizes[name], rest[name] = self._likely_range(spec), AUTO_WITHIN_GRANT
        return keywords | sizes | ({"elastic": True} if spec.elastic else {}), rest

    def _likely_range(self, spec: ExecutorSpec) -> tuple[int, int]:
        """Choose by the data's shape. If only the job can find that, any number may be right."""
        arguments, (learner, fits) = self.kwargs, self.check_work()
        chooser, most = spec.chooser(learner.params.device), None
        with suppress(DataError):  # The files may be yet to come, or only for the workers to see.
            keywords = FileKeywords(arguments.get("filters"), arguments.get("storage_options"))
            label, evals = arguments.get("label"), arguments.get("evals")
            datasets = resolve_datasets(arguments["data"], label, evals, keywords=keywords)
            inputs = datasets.open(spec.expected_ranks)
            most = None if fits else inputs.max_ranks
            if all(shape.rows is not None for shape in inputs.shapes):
                data = DatasetSpec(inputs.roles, evals=inputs.evals, has_folds=bool(fits))
                demand = Demand(Job(learner, data), fits, arguments.get("workers_per_fit"))
                choice = chooser.choose(demand, inputs.shapes, inputs.max_ranks)
                workers = len(chooser.survey.workers) or choice.least
                return choice.least if choice.least <= workers else 1, choice.most
        workers = max(len(chooser.survey.workers), 1)
        return 1, min(workers, most or workers)

    def check_work(self) -> tuple[Learner, int | None]:
        """Check the parameters. Return the learner and, for a search, about how many fits it takes."""
        arguments = self.kwargs
        if self.function == "train_forest":
            forest = parse_forest_params(arguments.get("params"))
            return ForestLearner(forest, forest.n_estimators), None
        if self.function == "tune":
            options = parse_options(**{key: arguments.get(key) for key in _TUNE_OPTIONS})
            return options.stopping_learner, options.fits
        check_validation_fraction(arguments.get("validation_fraction"))
        defaults = inspect.signature(getattr(gpuboost, self.function)).parameters
        rounds = arguments.get("num_boost_round", defaults["num_boost_round"].default)
        rounds = int(rounds) if isinstance(rounds, Integral) else 1
        params, patience = (
            parse_params(arguments.get("params"), rounds),
            arguments.get("early_stopping_rounds"),
        )
        learner = BoostingLearner(params, rounds, early_stopping_rounds=patience)
        if self.function == "train":
            return learner, None
        return learner, count_folds(
            arguments.get("folds"), count_folds(arguments.get("nfold"), defaults["nfold"].default)
        )


def as_training_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> TrainingCall | None:
    """Return the checked call, or None if the function is none of those."""
    name = getattr(function, "__name__", None)
    if name not in _FUNCTIONS or function is not getattr(gpuboost, name):
        return None
    require_known_keywords(function, kwargs)
    _, *given = inspect.signature(function).bind(None, *args, **kwargs).arguments.items()
    call = TrainingCall(name, dict(given))
    arguments = call.kwargs
    arguments |= arguments.pop("request", {})
    call.check_work()
    parse_filters(arguments.get("filters"))
    for key in arguments.keys() & {"data", "init_model", "checkpoint"}:
        arguments[key] = call.make_absolute(arguments[key], is_output=key == "checkpoint")
    if isinstance(evals := arguments.get("evals"), Mapping):
        data = dict(given)["data"]  # An evaluation set that is the data itself is loaded only once.
        arguments["evals"] = {
            key: arguments["data"] if rows is data else call.make_absolute(rows)
            for key, rows in evals.items()
        }
    return call
