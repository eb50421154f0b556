"""The parameters of gradient boosting, with XGBoost's names and defaults. LightGBM's names are translated."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from gpuboost.data.ingest.labels import MAX_CLASSES
from gpuboost.engine.boosting import lightgbm_names
from gpuboost.engine.boosting.constraints import (
    FeatureWeights,
    InteractionConstraints,
    MonotoneConstraints,
    check_feature_weights,
    check_interaction_constraints,
    check_monotone_constraints,
)
from gpuboost.engine.class_weights import ClassWeight, class_weight_validator
from gpuboost.engine.params import COMMON_ALIASES, COMMON_VALIDATORS, CommonParams
from gpuboost.errors import DataError
from gpuboost.objectives import ObjectiveParams, check_metrics, check_objective
from gpuboost.objectives.params import OBJECTIVE_VALIDATORS
from gpuboost.validation import (
    BOOSTING_EQUIVALENTS,
    Validator,
    boolean,
    integer,
    number,
    one_of,
    proportion,
    unknown_parameter_error,
)

_MAX_PARALLEL_TREES = 65_536
_MAX_PLAIN_CATEGORIES = 16
# A sketch mixes its outputs' hessians. That costs nothing where all are equal, and accuracy where not.
_SQUARED_ERROR_SKETCH_SIZE, _SKETCH_SIZE = 8, 32
_MAX_INT32 = 2**31 - 1


@dataclass(frozen=True)
class BoostingParams(CommonParams):
    """The validated parameters of gradient boosting."""

    boost_from_average: bool = True
    class_weight: ClassWeight = None
    eta: float | tuple[float, ...] = 0.3  # A tuple has one for each round.
    num_parallel_tree: int = 1
    multi_strategy: str = "one_output_per_tree"
    sketch_size: int | None = None  # It depends on the objective.
    max_depth: int = 6  # 0 is no limit, here and next.
    max_leaves: int = 0
    grow_policy: str = "depthwise"
    min_child_weight: float | None = None  # 1, unless the hessians are tiny. Likewise the next.
    reg_lambda: float | None = None
    min_child_samples: int = 0
    reg_alpha: float = 0.0
    gamma: float = 0.0
    max_cat_to_onehot: int = 4
    max_cat_threshold: int = 64
    category_statistics: bool | None = None  # True, unless a checkpoint from before them says otherwise.
    category_smoothing: float = 5.0  # In rows.
    category_pairs: InteractionConstraints = ()
    subsample: float = 1.0
    sampling_method: str = "uniform"
    colsample_bytree: float = 1.0
    colsample_bylevel: float = 1.0
    colsample_bynode: float = 1.0
    feature_weights: FeatureWeights = ()
    monotone_constraints: MonotoneConstraints = ()
    interaction_constraints: InteractionConstraints = ()
    rate_drop: float = 0.0
    skip_drop: float = 0.0
    one_drop: bool = False
    sample_type: str = "uniform"
    normalize_type: str = "tree"
    process_type: str = "default"
    refresh_leaf: bool = True

    @property
    def loaded_class_weight(self) -> ClassWeight:
        return self.class_weight

    @property
    def uses_dart(self) -> bool:
        return (self.rate_drop > 0 or self.one_drop) and self.skip_drop < 1

    @property
    def uses_category_statistics(self) -> bool:
        return self.category_statistics is not False

    @property
    def max_plain_categories(self) -> int:
        """The most categories of a feature that has no statistics, and is split as in XGBoost."""
        if not self.uses_category_statistics:
            return _MAX_INT32
        return max(_MAX_PLAIN_CATEGORIES, self.max_cat_to_onehot - 1)

    @property
    def asks_for_vector_leaves(self) -> bool:
        return self.multi_strategy == "multi_output_tree"

    def leaf_size(self, outputs: int) -> int:
        """Return how many values a leaf holds in a model with so many outputs."""
        return outputs if self.asks_for_vector_leaves else 1

    def sketch_size_for(self, outputs: int, objective: str) -> int:
        """Return the size of a tree's gradient sketch, or 1 if it has none. A node has so many histograms."""
        is_squared_error = objective == "reg:squarederror" and not callable(self.objective)
        default = _SQUARED_ERROR_SKETCH_SIZE if is_squared_error else _SKETCH_SIZE
        return min(self.leaf_size(outputs), self.sketch_size or default)

    def separate_outputs(self, outputs: int) -> int:
        """Return how many outputs have trees of their own. With vector leaves, all count as one."""
        return outputs // self.leaf_size(outputs)

    def trees_per_round(self, outputs: int) -> int:
        return self.separate_outputs(outputs) * self.num_parallel_tree

    def outputs_of_tree(self, number: int, outputs: int) -> int | slice:
        """Return the index, among arrays by output, of what a model's tree `number` adds to."""
        return slice(None) if self.leaf_size(outputs) > 1 else number // self.num_parallel_tree % outputs

    def eta_at(self, round_number: int) -> float:
        return self.eta[round_number] if isinstance(self.eta, tuple) else self.eta


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or np.ndim(value) == 1


def _number_or_list(minimum: float) -> Validator:
    def check(name: str, value: Any) -> float | tuple[float, ...]:
        one = number(minimum)
        return tuple(one(name, item) for item in value) if _is_list(value) else one(name, value)

    return check


def _class_count(name: str, value: Any) -> int | None:
    """0 is XGBoost's default, and 1 means the same to it."""
    count = integer(0, MAX_CLASSES)(name, value)
    return count if count > 1 else None


def _missing_value(name: str, value: Any) -> float | None:
    if isinstance(value, Real) and not math.isfinite(value):
        return None if math.isnan(value) else float(value)
    return number()(name, value)


_CHECKS: dict[str, Validator] = {
    "objective": check_objective,
    "num_class": _class_count,
    "num_target": integer(1, MAX_CLASSES),
    "eval_metric": check_metrics,
    "disable_default_eval_metric": boolean,
    "base_score": _number_or_list(-3.4e38),
    "boost_from_average": boolean,
    "class_weight": class_weight_validator("balanced"),
    "eta": _number_or_list(0),
    "num_parallel_tree": integer(1, _MAX_PARALLEL_TREES),
    "multi_strategy": one_of("one_output_per_tree", "multi_output_tree"),
    "sketch_size": integer(1, MAX_CLASSES),
    "max_depth": integer(0, _MAX_INT32),
    "max_leaves": integer(0, _MAX_INT32),
    "grow_policy": one_of("depthwise", "lossguide"),
    "missing": _missing_value,
    "min_child_weight": number(0),
    "min_child_samples": integer(0, _MAX_INT32),
    "reg_lambda": number(0),
    "reg_alpha": number(0),
    "gamma": number(0),
    "max_cat_to_onehot": integer(1, _MAX_INT32),
    "max_cat_threshold": integer(1, _MAX_INT32),
    "category_statistics": boolean,
    "category_smoothing": number(0),
    "category_pairs": check_interaction_constraints,
    "subsample": proportion(allow_zero=False),
    "sampling_method": one_of("uniform", "gradient_based"),
    "colsample_bytree": proportion(allow_zero=False),
    "colsample_bylevel": proportion(allow_zero=False),
    "colsample_bynode": proportion(allow_zero=False),
    "feature_weights": check_feature_weights,
    "monotone_constraints": check_monotone_constraints,
    "interaction_constraints": check_interaction_constraints,
    "rate_drop": proportion(allow_zero=True),
    "skip_drop": proportion(allow_zero=True),
    "one_drop": boolean,
    "sample_type": one_of("uniform", "weighted"),
    "normalize_type": one_of("tree", "forest"),
    "process_type": one_of("default", "update"),
    "refresh_leaf": boolean,
    **COMMON_VALIDATORS,
    **OBJECTIVE_VALIDATORS,
}
_ALIASES = {
    "learning_rate": "eta",
    "lambda": "reg_lambda",
    "alpha": "reg_alpha",
    "min_split_loss": "gamma",
    "min_data_in_leaf": "min_child_samples",
    "min_samples_leaf": "min_child_samples",
    **COMMON_ALIASES,
}
# These tune XGBoost's internals, and cannot change a model.
_WITHOUT_EFFECT = (
    "verbosity",
    "validate_parameters",
    "seed_per_iteration",
    "max_cached_hist_node",
    "sparse_threshold",
    "debug_synchronize",
    "fail_on_invalid_gpu_id",
    "use_rmm",
    "use_cuda_async_pool",
)
# XGBoost's other parameters, with the values that describe what we do.
_FIXED: dict[str, tuple[Any, ...]] = {
    "booster": ("gbtree", "dart"),
    "tree_method": ("hist", "auto"),
    "enable_categorical": (True,),
    "updater": ("grow_quantile_histmaker", "grow_gpu_hist", "refresh"),
    "default_direction": ("learn",),
    "opt_dense_col": (),
    "feature_selector": (),
    "top_k": (),
}
_ARGUMENTS_OF_TRAIN = {
    "n_estimators": "num_boost_round",
    "num_boost_round": "num_boost_round",
    "early_stopping_rounds": "early_stopping_rounds",
    "callbacks": "callbacks",
    "maximize": "maximize",
    "xgb_model": "init_model",
    "n_gpus": "n_gpus",
}


def parse_params(given: Mapping[str, Any] | None, rounds: int = 0) -> BoostingParams:
    """Validate a user's parameters.

    A value of `None` leaves the default. A schedule of `eta` is written out for `rounds` rounds.
    """
    if not isinstance(given, Mapping | None):
        raise DataError(f"params must be a dict; got a {type(given).__name__}.")
    values: dict[str, Any] = {}
    for name, value, spelling in _settings(given):
        if name not in _CHECKS:
            _require_harmless(name, value)
        elif value is not None:
            checked = _CHECKS[name](spelling, _scheduled(value, rounds) if name == "eta" else value)
            if values.setdefault(name, checked) != checked:
                raise DataError(
                    f"{spelling} is given under two names, as {values[name]!r} and {checked!r}. Keep one."
                )
    if ((given or {}).get("updater") == "refresh") != (values.get("process_type") == "update"):
        raise DataError('process_type="update" and updater="refresh" go together. Give both, or neither.')
    loss = ObjectiveParams(**{name: values.pop(name) for name in OBJECTIVE_VALIDATORS if name in values})
    return BoostingParams(loss=loss, **values)


def given_names(given: Mapping[str, Any] | None) -> set[str]:
    """Return the fields of `BoostingParams` that a user's parameters set, under any of their names."""
    return {setting.name for setting in _settings(given) if setting.value is not None}


def _settings(given: Mapping[str, Any] | None) -> Iterator[lightgbm_names.Setting]:
    for setting in lightgbm_names.translated(given or {}):
        yield setting._replace(name=_ALIASES.get(setting.name, setting.name))


def _scheduled(eta: Any, rounds: int) -> Any:
    if callable(eta):
        return [eta(number) for number in range(rounds)]
    if _is_list(eta) and len(eta) < rounds:
        raise DataError(f"eta lists {len(eta):,} steps for {rounds:,} rounds. Give one for each round.")
    return list(eta)[:rounds] if _is_list(eta) else eta


def _require_harmless(name: str, value: Any) -> None:
    if name in _FIXED:
        is_plain = isinstance(value, str | Real | np.bool_)
        if value is not None and not (is_plain and value in _FIXED[name]):
            allowed = f", or set it to {_FIXED[name][0]!r}" if _FIXED[name] else ""
            raise DataError(f"{name}={value!r} is not supported. Leave it out{allowed}.")
    elif name in _ARGUMENTS_OF_TRAIN:
        raise DataError(f"{name} does not belong in params. Pass `{_ARGUMENTS_OF_TRAIN[name]}=` to train.")
    elif name not in _WITHOUT_EFFECT:
        known = [*_CHECKS, *_ALIASES, *_FIXED, *_WITHOUT_EFFECT, *lightgbm_names.KNOWN]
        raise unknown_parameter_error(
            name, known, BOOSTING_EQUIVALENTS, f"The parameters are {', '.join(_CHECKS)}."
        )
