"""Checking a submitted call of `train`, `train_forest`, `cv` or `tune` at once, as it may wait for hours."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fsspec.implementations.local import LocalFileSystem

import gpuboost
from gpuboost.data import Dataset
from gpuboost.engine.boosting.params import parse_params
from gpuboost.engine.forest.params import parse_forest_params
from gpuboost.training.executor import require_known_keywords
from gpuboost.training.train import check_validation_fraction
from gpuboost.tuning.options import parse_options

_FUNCTIONS = ("train", "train_forest", "cv", "tune")


@dataclass
class TrainingCall:
    """A call of one of gpuboost's own functions, with all its arguments as keywords."""

    function: str  # Its public name, which is the same in later releases.
    kwargs: dict[str, Any]
    paths: list[str] = field(default_factory=list)  # The local ones that the job's workers must see.

    def make_absolute(self, data: Any, *, is_output: bool = False) -> Any:
        """Return the data with its local path made absolute, as it would be for a call in this process."""
        if isinstance(data, Dataset):
            return replace(data, source=self.make_absolute(data.source))
        if not isinstance(data, str | os.PathLike) or "://" in os.fspath(data).removeprefix("file://"):
            return data
        path = LocalFileSystem._strip_protocol(data)
        self.paths.append(os.path.dirname(path) if is_output else path.partition("?format=")[0])
        return path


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
    if name == "train_forest":
        parse_forest_params(arguments.get("params"))
    elif name == "tune":
        parse_options(**{key: arguments.get(key) for key in inspect.signature(parse_options).parameters})
    else:
        check_validation_fraction(arguments.get("validation_fraction"))
        rounds = arguments.get("num_boost_round")
        parse_params(arguments.get("params"), rounds if isinstance(rounds, int) else 1)
    for key in arguments.keys() & {"data", "init_model", "checkpoint"}:
        arguments[key] = call.make_absolute(arguments[key], is_output=key == "checkpoint")
    if isinstance(evals := arguments.get("evals"), Mapping):
        data = dict(given)["data"]  # An evaluation set that is the data itself is loaded only once.
        arguments["evals"] = {
            key: arguments["data"] if rows is data else call.make_absolute(rows)
            for key, rows in evals.items()
        }
    return call
