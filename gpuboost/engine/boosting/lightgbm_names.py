"""Translates LightGBM's parameters into XGBoost's, where the meaning is the same.

An objective, a metric or a setting that is only similar is refused, with its counterpart.
"""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

from gpuboost.errors import DataError


def _by_alias(table: Mapping[str, str]) -> dict[str, str]:
    return {alias: ours for ours, aliases in table.items() for alias in aliases.split()}


NAMES = _by_alias(
    {
        "eta": "shrinkage_rate",
        "reg_alpha": "lambda_l1 l1_regularization",
        "reg_lambda": "lambda_l2 l2_regularization",
        "gamma": "min_gain_to_split min_split_gain",
        "min_child_weight": "min_sum_hessian_in_leaf min_sum_hessian_per_leaf min_sum_hessian min_hessian",
        "min_child_samples": "min_data_per_leaf min_data",
        "colsample_bytree": "feature_fraction sub_feature",
        "colsample_bynode": "feature_fraction_bynode sub_feature_bynode",
        "max_delta_step": "max_tree_output max_leaf_output",
        "max_bin": "max_bins",
        "monotone_constraints": "monotone_constraint",
        "objective": "application objective_type",
        "num_class": "num_classes",
        "seed": "random_seed",
        "nthread": "num_threads num_thread",
        "device": "device_type",
    }
)
OBJECTIVE_NAMES = _by_alias(
    {
        "reg:squarederror": "regression regression_l2 l2 mean_squared_error mse rmse l2_root",
        "reg:absoluteerror": "regression_l1 l1 mean_absolute_error mae",
        "reg:quantileerror": "quantile",
        "count:poisson": "poisson",
        "reg:gamma": "gamma",
        "reg:tweedie": "tweedie",
        "binary:logistic": "binary",
        "reg:logistic": "cross_entropy xentropy",
        "multi:softprob": "multiclass softmax",
        "rank:ndcg": "lambdarank",
    }
)
METRIC_NAMES = _by_alias(
    {
        "rmse": "l2_root root_mean_squared_error",
        "mae": "l1 mean_absolute_error regression_l1",
        "logloss": "binary_logloss binary cross_entropy xentropy",
        "error": "binary_error",
        "mlogloss": "multi_logloss multiclass softmax",
        "merror": "multi_error",
    }
)
_SIMILAR_OBJECTIVES = _by_alias(
    {
        "reg:pseudohubererror, with huber_slope for alpha or fair_c": "huber fair",
        "reg:absoluteerror, with the weights 1 / max(1, |label|)": "mape",
        "multi:softprob, or binary:logistic with a label for each class": "multiclassova multiclass_ova ova",
        "rank:ndcg": "rank_xendcg xendcg",
    }
)
_SIMILAR_METRICS = _by_alias(
    {
        "rmse, its square root": "l2 mse mean_squared_error regression regression_l2",
        "aucpr, which interpolates the curve": "average_precision",
        "poisson-nloglik": "poisson",
        "gamma-nloglik": "gamma",
        "gamma-deviance": "gamma_deviance",
        "tweedie-nloglik@1.5": "tweedie",
        "mphe": "huber fair",
    }
)
_SIMILAR_BOOSTING = {
    "dart": "rate_drop=0.1 and skip_drop=0.5",
    "goss": "sampling_method='gradient_based' with a subsample",
    "rf": "train_forest",
}
_LEAVES, _METRIC, _BOOSTING = ("num_leaves", "num_leaf"), ("metric", "metrics"), ("boosting", "boosting_type")
_BAGGING_FRACTION, _BAGGING_FREQUENCY = ("bagging_fraction", "sub_row"), ("bagging_freq", "subsample_freq")
WITHOUT_EFFECT = ("verbose", "force_col_wise", "force_row_wise", "deterministic")
KNOWN = (*NAMES, *_LEAVES, *_METRIC, *_BOOSTING, *_BAGGING_FRACTION, *_BAGGING_FREQUENCY, *WITHOUT_EFFECT)
_DEFAULT_QUANTILE = 0.9


class Setting(NamedTuple):
    """One of a user's parameters, in XGBoost's terms."""

    name: str
    value: Any
    spelling: str  # As the user wrote it, for messages.


def translated(given: Mapping[str, Any]) -> Iterator[Setting]:
    """Yield all of `given` under XGBoost's names. One of LightGBM's may give several settings, or none."""
    named = {NAMES.get(name, name): value for name, value in given.items() if value is not None}
    # There, alpha is the quantile, and not the L1 penalty.
    is_quantile = _is(named.get("objective"), "quantile")
    if is_quantile and not named.keys() & {"alpha", "quantile_alpha"}:
        yield Setting("quantile_alpha", _DEFAULT_QUANTILE, "alpha")
    for spelling, value in given.items():
        if value is None and spelling in KNOWN:
            continue
        if _limits_poisson_leaves(spelling, value, named):
            if _is(value, 0):
                continue
            raise DataError(
                f"With Poisson's objective, gpuboost lacks LightGBM's {spelling}. XGBoost's max_delta_step, "
                'with objective="count:poisson", is its poisson_max_delta_step and limits the leaves too.'
            )
        name = "quantile_alpha" if is_quantile and spelling == "alpha" else NAMES.get(spelling, spelling)
        for ours, translation in _translations(name, value, named).items():
            yield Setting(ours, translation, spelling)


def objective_name(objective: Any) -> Any:
    """Return XGBoost's name for an objective of LightGBM's, and anything else as it is."""
    return _value("objective", objective, OBJECTIVE_NAMES, _SIMILAR_OBJECTIVES)


def _translations(name: str, value: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    if name in _LEAVES:  # LightGBM grows the best leaf first, to any depth.
        if _is(value, 0) or _is(value, 1):
            raise DataError(f"{name} must be at least 2; got {value!r}.")
        depth = {} if "max_depth" in named else {"max_depth": 0}
        return {"max_leaves": value, "grow_policy": "lossguide", **depth}
    if name in (*_METRIC, "eval_metric"):
        return _metrics(value)
    if name in (*_BAGGING_FRACTION, *_BAGGING_FREQUENCY):
        _require_bagging_in_every_round(named)
        return {"subsample": value} if name in _BAGGING_FRACTION else {}
    if name in _BOOSTING:
        return {"booster": _value(name, value, {"gbdt": "gbtree"}, _SIMILAR_BOOSTING)}
    if name == "objective":
        return {name: objective_name(value)}
    if name == "max_depth" and _is(value, -1):
        return {name: 0}
    return {} if name in WITHOUT_EFFECT else {name: value}


def _limits_poisson_leaves(spelling: str, value: Any, named: Mapping[str, Any]) -> bool:
    """Whether it is LightGBM's limit on leaves, under the objective whose hessians XGBoost's also scales."""
    objective = named.get("objective")
    is_theirs = _is(objective, "poisson") or (_is(objective, "count:poisson") and spelling in NAMES)
    return is_theirs and value is not None and NAMES.get(spelling, spelling) == "max_delta_step"


def _metrics(value: Any) -> dict[str, Any]:
    if _is(value, "None"):
        return {"disable_default_eval_metric": True}
    if isinstance(value, str):
        value = [one.strip() for one in value.split(",")]
    if isinstance(value, list | tuple | set):
        listed = sorted(value, key=str) if isinstance(value, set) else value
        value = [_value("the metric", one, METRIC_NAMES, _SIMILAR_METRICS) for one in listed]
    return {"eval_metric": value}


def _require_bagging_in_every_round(named: Mapping[str, Any]) -> None:
    """LightGBM draws rows in every so many rounds, and never by default. gpuboost draws for every tree."""
    frequency = next((named[name] for name in _BAGGING_FREQUENCY if name in named), 0)
    fraction = next((named[name] for name in (*_BAGGING_FRACTION, "subsample") if name in named), 1)
    if not (_is(frequency, 1) or _is(fraction, 1)):
        theirs = f"rows once in {frequency} rounds" if frequency else "no rows"
        raise DataError(
            f"With bagging_freq={frequency!r}, LightGBM draws {theirs}, but gpuboost draws rows for every "
            f"tree. Set bagging_freq=1 or give only subsample={fraction!r}, or leave both out."
        )


def _value(name: str, value: Any, same: Mapping[str, str], similar: Mapping[str, str]) -> Any:
    if not isinstance(value, str):
        return value
    if value in similar:
        raise DataError(f"gpuboost lacks LightGBM's {value!r} as {name}. The nearest is {similar[value]}.")
    return same.get(value, value)


def _is(value: Any, plain: str | int) -> bool:
    """Compare a value that may be of any type, such as an array."""
    return isinstance(value, str | Real) and value == plain
