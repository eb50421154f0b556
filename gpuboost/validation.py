"""Validators for the parameters that users pass.

A validator is called with a parameter's name and value. It returns the value as a plain Python object, or
raises `DataError`. `boolean`, `byte_count` and `duration` are validators, and `integer`, `number`,
`proportion` and `one_of` make them: `integer(0, 64)("max_depth", value)`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from gpuboost.errors import DataError

Validator: TypeAlias = Callable[[str, Any], Any]

MAX_NUMBER = 3.4e38  # Kernels work in float32.


def integer(minimum: float, maximum: float = math.inf) -> Callable[[str, Any], int]:
    """Return a validator for integers from `minimum` to `maximum`, both included."""

    def validate(name: str, value: Any) -> int:
        # Search libraries may pass integers as floats.
        is_integer = isinstance(value, Integral) or (isinstance(value, Real) and float(value).is_integer())
        if isinstance(value, bool) or not is_integer or not minimum <= int(value) <= maximum:
            bounds = f"from {minimum:,} to {maximum:,}" if maximum < math.inf else f"of at least {minimum}"
            raise DataError(f"{name} must be an integer {bounds}; got {value!r}.")
        return int(value)

    return validate


def number(minimum: float = -MAX_NUMBER, maximum: float = MAX_NUMBER) -> Callable[[str, Any], float]:
    """Return a validator for finite numbers from `minimum` to `maximum`, both included."""

    def validate(name: str, value: Any) -> float:
        if _is_between(value, minimum, maximum):
            return float(value)
        if maximum < MAX_NUMBER:
            raise DataError(f"{name} must be a number from {minimum} to {maximum}; got {value!r}.")
        bounds = f" of at least {minimum}" if minimum > -MAX_NUMBER else ""
        raise DataError(f"{name} must be a finite number{bounds}, within float32's range; got {value!r}.")

    return validate


def proportion(allow_zero: bool) -> Callable[[str, Any], float]:
    """Return a validator for numbers up to 1 that are above 0, or also 0 with `allow_zero`."""

    def validate(name: str, value: Any) -> float:
        if not _is_between(value, 0, 1) or not (allow_zero or value):
            bounds = "from 0 to 1" if allow_zero else "above 0 and at most 1"
            raise DataError(f"{name} must be a number {bounds}; got {value!r}.")
        return float(value)

    return validate


def byte_count(name: str, value: Any) -> int:
    """Validate a positive size, given in bytes or as a string such as "8GB"."""
    from dask.utils import parse_bytes

    with suppress(ValueError, OverflowError):
        count = parse_bytes(value) if isinstance(value, str) else value
        if _is_between(count, 1, 2**62):
            return int(count)
    raise DataError(f'{name} must be a positive number of bytes, or a string such as "8GB"; got {value!r}.')


def duration(name: str, value: Any) -> float:
    """Validate a positive time, given in seconds, as a timedelta or as a string such as "10m"."""
    from dask.utils import parse_timedelta

    with suppress(ValueError, TypeError, LookupError):
        seconds = value if isinstance(value, Real) else parse_timedelta(value)
        if _is_between(seconds, 0, MAX_NUMBER) and seconds:
            return float(seconds)
    raise DataError(f'{name} must be a positive number of seconds, or a string such as "10m"; got {value!r}.')


def boolean(name: str, value: Any) -> bool:
    """Validate a boolean, which may also be given as 0 or 1."""
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise DataError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def one_of(*choices: str) -> Callable[[str, Any], str]:
    """Return a validator for strings among `choices`."""

    def validate(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise DataError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
        return value

    return validate


def _is_between(value: Any, minimum: float, maximum: float) -> bool:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    # As a Python number, since NumPy would round the bounds to the value's own type.
    return is_number and minimum <= getattr(value, "item", lambda: value)() <= maximum


def unknown_parameter_error(
    name: object, known: Sequence[str], equivalents: Mapping[str, str], fallback_hint: str
) -> DataError:
    """Return the error for a parameter that is not among `known`, with a suggestion.

    It suggests the nearest known name, or the entry of `equivalents` for another library's name. If no name
    is near, the message ends with `fallback_hint`.
    """
    nearest = get_close_matches(str(name), [*known, *equivalents], n=1, cutoff=0.75)
    if not nearest:
        hint = fallback_hint
    elif nearest[0] in known:
        hint = f"Did you mean {nearest[0]!r}?"
    else:
        hint = f"For {nearest[0]}, use {equivalents[nearest[0]]}."
    return DataError(f"Unknown parameter {name!r}. {hint}")


# Other libraries' names for parameters. The nearest spelling among ours often means something else.
# For `train`: a key says what to use here, and its value lists LightGBM's, CatBoost's and scikit-learn's.
_FOR_BOOSTING = {
    "reg_alpha": "l1",
    "reg_lambda": "l2_leaf_reg l2",
    "gamma": "min_impurity_decrease",
    "eta": "shrinkage",
    "max_depth": "depth",
    "num_leaves": "max_leaf max_leaf_nodes",
    "max_bin": "border_count",
    "min_child_samples, which bounds the rows of each child": "min_samples_split",
    "subsample": "bagging max_samples",
    "sampling_method='gradient_based' with a subsample": "data_sample_strategy top_rate other_rate",
    "colsample_bylevel": "rsm",
    "colsample_bynode": "max_features",
    "max_delta_step": "poisson_max_delta_step",
    "monotone_constraints": "monotonic_cst",
    "interaction_constraints": "interaction_cst",
    "category_smoothing, which smooths a category's mean": "cat_smooth cat_l2 min_data_per_group",
    "objective": "loss loss_function",
    "eval_metric": "scoring",
    "eval_metric with a cutoff, as in 'ndcg@5'": "eval_at ndcg_eval_at ndcg_at",
    "eval_metric: its last one decides early stopping": "first_metric_only",
    "lambdarank_num_pair_per_sample": "lambdarank_truncation_level",
    "missing=0": "zero_as_missing",
    "rate_drop": "drop_rate",
    "seed": "bagging_seed feature_fraction_seed",
    "nthread": "thread_count",
    "device": "task_type gpu_id predictor",
    "class_weight": "class_weights",
    "class_weight='balanced'": "is_unbalance auto_class_weights",
    "the columns' types: text and categoricals are categories": (
        "categorical_feature categorical_features cat_features"
    ),
    "train's num_boost_round": "num_iterations num_round num_rounds num_trees iterations max_iter",
    "train's early_stopping_rounds": "early_stopping early_stopping_round n_iter_no_change od_wait",
    "train's progress": "silent",
}
# For `train_forest`, with XGBoost's and LightGBM's names.
_FOR_FORESTS = {
    "n_estimators": "num_parallel_tree num_boost_round num_trees",
    "max_leaf_nodes": "max_leaves num_leaves",
    "max_features": "colsample_bynode colsample_bylevel colsample_bytree feature_fraction",
    "max_samples": "subsample bagging_fraction",
    "min_samples_leaf": "min_child_weight min_child_samples min_data_in_leaf",
    "min_impurity_decrease": "gamma min_split_loss min_impurity_split",
    "criterion": "objective",
    "class_weight": "scale_pos_weight",
    "random_state": "seed",
    "n_jobs": "nthread",
}
BOOSTING_EQUIVALENTS, FOREST_EQUIVALENTS = (
    {name: ours for ours, names in table.items() for name in names.split()}
    for table in (_FOR_BOOSTING, _FOR_FORESTS)
)
