"""Training parameters, under XGBoost's names, aliases and defaults."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from gpuboost.data.labels import MOST_CLASSES
from gpuboost.data.lanes import PER_LANE
from gpuboost.engine.structures import SplitParams
from gpuboost.errors import DataError
from gpuboost.losses import METRICS, OBJECTIVES

MOST_DEPTH = 24
MOST_BINS = 65_536
MOST_THREADS = 4096
_LARGEST_NUMBER = 3.4e38  # Kernels work in float32.


@dataclass(frozen=True)
class Params:
    objective: str | None = None
    num_class: int | None = None
    eval_metric: tuple[str, ...] = ()
    base_score: float | None = None
    eta: float = 0.3
    max_depth: int = 6
    max_bin: int = 256
    min_child_weight: float = 1.0
    reg_lambda: float = 1.0
    reg_alpha: float = 0.0
    gamma: float = 0.0
    max_cat_threshold: int = 64
    device: str | None = None
    nthread: int = 0  # All that the process may use, unless positive.

    @property
    def for_splits(self) -> SplitParams:
        most_categories = min(self.max_cat_threshold, PER_LANE)
        return SplitParams(
            self.eta, self.reg_lambda, self.reg_alpha, self.gamma, self.min_child_weight, most_categories
        )


def whole_number(least: float, most: float = math.inf) -> Callable[[str, Any], int]:
    def check(name: str, value: Any) -> int:
        # Search libraries hand out whole numbers as floats.
        is_whole = isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer())
        if isinstance(value, bool) or not is_whole or not least <= int(value) <= most:
            span = f"from {least:,} to {most:,}" if most < math.inf else f"of at least {least}"
            raise DataError(f"{name} must be a whole number {span}; got {value!r}.")
        return int(value)

    return check


def _number(least: float = -_LARGEST_NUMBER) -> Callable[[str, Any], float]:
    def check(name: str, value: Any) -> float:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        # As a Python number, since NumPy would round the bounds to the value's own type.
        if not (is_number and least <= getattr(value, "item", lambda: value)() <= _LARGEST_NUMBER):
            span = f" of at least {least}" if least > -_LARGEST_NUMBER else ""
            raise DataError(f"{name} must be a finite number{span}, within float32's range; got {value!r}.")
        return float(value)

    return check


def _one_of(*choices: str) -> Callable[[str, Any], str]:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise DataError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
        return value

    return check


def _metrics(name: str, value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, list | tuple) else [value]
    return tuple(dict.fromkeys(_one_of(*METRICS)(name, one) for one in names))


def _device(name: str, value: Any) -> str:
    return "cpu" if _one_of("cpu", "cuda", "cuda:0", "gpu")(name, value) == "cpu" else "cuda"


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "objective": _one_of(*OBJECTIVES),
    "num_class": whole_number(2, MOST_CLASSES),
    "eval_metric": _metrics,
    "base_score": _number(),
    "eta": _number(0),
    "max_depth": whole_number(1, MOST_DEPTH),
    "max_bin": whole_number(2, MOST_BINS),
    "min_child_weight": _number(0),
    "reg_lambda": _number(0),
    "reg_alpha": _number(0),
    "gamma": _number(0),
    "max_cat_threshold": whole_number(1),
    "device": _device,
    "nthread": whole_number(-1, MOST_THREADS),
}
_ALIASES = {
    "learning_rate": "eta",
    "lambda": "reg_lambda",
    "alpha": "reg_alpha",
    "min_split_loss": "gamma",
    "n_jobs": "nthread",
}
# Nothing in training is random yet, and nothing is logged.
_WITHOUT_EFFECT = ("seed", "random_state", "verbosity", "validate_parameters")
# XGBoost's other parameters, with the values that describe what we do.
_FIXED: dict[str, tuple[Any, ...]] = {
    "booster": ("gbtree",),
    "tree_method": ("hist", "auto"),
    "grow_policy": ("depthwise",),
    "sampling_method": ("uniform",),
    "subsample": (1,),
    "colsample_bytree": (1,),
    "colsample_bylevel": (1,),
    "colsample_bynode": (1,),
    "scale_pos_weight": (1,),
    "num_parallel_tree": (1,),
    "max_leaves": (0,),
    "max_delta_step": (0,),
    "enable_categorical": (True,),
    "process_type": ("default",),
    "multi_strategy": ("one_output_per_tree",),
    "max_cat_to_onehot": (),
    "monotone_constraints": (),
    "interaction_constraints": (),
    "missing": (),
    "updater": (),
    "rate_drop": (),
    "skip_drop": (),
    "huber_slope": (),
    "quantile_alpha": (),
    "tweedie_variance_power": (),
}
_ARGUMENTS_OF_TRAIN = {
    "n_estimators": "num_boost_round",
    "num_boost_round": "num_boost_round",
    "early_stopping_rounds": "early_stopping_rounds",
    "n_gpus": "n_gpus",
}


def parse_params(given: Mapping[str, Any] | None) -> Params:
    """A value of `None` leaves the default."""
    if not isinstance(given, Mapping | None):
        raise DataError(f"params must be a dict; got a {type(given).__name__}.")
    values: dict[str, Any] = {}
    for spelling, value in (given or {}).items():
        name = _ALIASES.get(spelling, spelling)
        if name not in _CHECKS:
            _require_harmless(name, value)
        elif value is not None:
            checked = _CHECKS[name](spelling, value)
            if values.setdefault(name, checked) != checked:
                raise DataError(
                    f"{spelling} is given under two names, as {values[name]!r} and {checked!r}. Keep one."
                )
    return Params(**values)


def _require_harmless(name: str, value: Any) -> None:
    if name in _FIXED:
        if value is not None and not (isinstance(value, str | Real) and value in _FIXED[name]):
            allowed = f", or set it to {_FIXED[name][0]!r}" if _FIXED[name] else ""
            raise DataError(f"{name}={value!r} is not supported. Leave it out{allowed}.")
    elif name in _ARGUMENTS_OF_TRAIN:
        raise DataError(f"{name} does not belong in params. Pass `{_ARGUMENTS_OF_TRAIN[name]}=` to train.")
    elif name not in _WITHOUT_EFFECT:
        nearest = get_close_matches(str(name), [*_CHECKS, *_ALIASES, *_FIXED, *_WITHOUT_EFFECT], n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"The parameters are {', '.join(_CHECKS)}."
        raise DataError(f"Unknown parameter {name!r}. {hint}")
