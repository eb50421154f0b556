"""The parameters of a random forest, under scikit-learn's names and defaults."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from gpuboost.engine.class_weights import ClassWeight, class_weight_validator
from gpuboost.engine.params import COMMON_ALIASES, COMMON_VALIDATORS, CommonParams
from gpuboost.errors import DataError
from gpuboost.validation import (
    FOREST_EQUIVALENTS,
    Validator,
    boolean,
    integer,
    number,
    one_of,
    proportion,
    unknown_parameter_error,
)

CLASSIFICATION_CRITERIA, REGRESSION_CRITERIA = ("gini", "entropy"), ("squared_error", "poisson")
_CRITERION_ALIASES = {"log_loss": "entropy", "friedman_mse": "squared_error"}


@dataclass(frozen=True)
class ForestParams(CommonParams):
    """The validated parameters of a random forest.

    Where both are allowed, an int counts rows or features, and a float is a fraction of them.
    """

    n_estimators: int = 100
    criterion: str | None = None  # By default the label decides, here and next.
    max_features: int | float | str = "default"
    max_leaf_nodes: int | None = None
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 1
    min_weight_fraction_leaf: float = 0.0
    min_impurity_decrease: float = 0.0
    bootstrap: bool = True
    max_samples: int | float | None = None
    class_weight: ClassWeight = None
    oob_score: bool = False
    replicate: bool = False
    multi_strategy: str = "one_output_per_tree"

    def has_vector_leaves(self, outputs: int) -> bool:
        """Return whether the model holds each tree once for all outputs, and not a copy for each."""
        return self.multi_strategy == "multi_output_tree" and outputs > 1

    def features_per_split(self, features: int, has_classes: bool) -> int:
        """Return how many features each node samples."""
        given = self.max_features
        if given == "default":
            given = "sqrt" if has_classes else 1.0
        if isinstance(given, str):
            return max(1, math.isqrt(features) if given == "sqrt" else features.bit_length() - 1)
        return max(1, int(given * features)) if isinstance(given, float) else min(given, features)

    def draws_per_row(self, rows: int) -> float:
        """Return how often a bootstrap sample draws a row, on average."""
        if isinstance(self.max_samples, int):
            if self.max_samples > rows:
                raise DataError(f"max_samples is {self.max_samples:,}, but there are {rows:,} rows.")
            return self.max_samples / rows
        return max(self.max_samples or 1.0, 1 / rows)

    def min_rows(self, rows: int) -> tuple[int, int]:
        """Return the minimum number of rows in a leaf, and in a node that is to be split."""
        leaf, split = (
            math.ceil(given * rows) if isinstance(given, float) else given
            for given in (self.min_samples_leaf, self.min_samples_split)
        )
        return leaf, max(split, 2 * leaf)


def _count_or_fraction(minimum: int) -> Validator:
    def check(name: str, value: Any) -> int | float:
        is_count = isinstance(value, Integral) or (isinstance(value, Real) and float(value) > 1)
        return (integer(minimum, 2**62) if is_count else proportion(allow_zero=False))(name, value)

    return check


def _max_features(name: str, value: Any) -> int | float | str:
    return (one_of("sqrt", "log2") if isinstance(value, str) else _count_or_fraction(1))(name, value)


def _criterion(name: str, value: Any) -> str:
    chosen = one_of(*CLASSIFICATION_CRITERIA, *REGRESSION_CRITERIA, *_CRITERION_ALIASES)(name, value)
    return _CRITERION_ALIASES.get(chosen, chosen)


_CHECKS: dict[str, Validator] = {
    "n_estimators": integer(1, 2**31 - 1),
    "criterion": _criterion,
    "max_features": _max_features,
    "max_depth": integer(1, 2**62),
    "max_leaf_nodes": integer(2, 2**62),
    "min_samples_split": _count_or_fraction(2),
    "min_samples_leaf": _count_or_fraction(1),
    "min_weight_fraction_leaf": number(0, 0.5),
    "min_impurity_decrease": number(0),
    "bootstrap": boolean,
    "max_samples": _count_or_fraction(1),
    "class_weight": class_weight_validator("balanced", "balanced_subsample"),
    "oob_score": boolean,
    "replicate": boolean,
    "multi_strategy": one_of("one_output_per_tree", "multi_output_tree"),
    **{
        name: COMMON_VALIDATORS[COMMON_ALIASES.get(name, name)]
        for name in ("random_state", "n_jobs", "max_bin", "device", "memory_limit")
    },
}
# scikit-learn's other parameters, with the values that describe what we do.
_FIXED = {"ccp_alpha": 0, "warm_start": False, "monotonic_cst": None, "categorical_features": "from_dtype"}


def parse_forest_params(given: Mapping[str, Any] | None) -> ForestParams:
    """Validate a user's parameters.

    A value of `None` leaves the default, except that for `max_features` it means all features.
    """
    if not isinstance(given, Mapping | None):
        raise DataError(f"params must be a dict; got a {type(given).__name__}.")
    values: dict[str, Any] = {}
    for name, value in (given or {}).items():
        if name not in _CHECKS:
            _require_harmless(name, value)
        elif value is not None:
            values[COMMON_ALIASES.get(name, name)] = _CHECKS[name](name, value)
        elif name == "max_features":
            values[name] = 1.0
    if values.get("criterion") in REGRESSION_CRITERIA:
        values["objective"] = "reg:squarederror"  # The label is read as numbers, whatever its type.
    params = ForestParams(**values)
    for name in ("max_samples", "oob_score"):
        if getattr(params, name) and not params.bootstrap:
            raise DataError(f"{name} needs bootstrap=True.")
    return params


def _require_harmless(name: str, value: Any) -> None:
    if name in _FIXED:
        if value is not None and not (isinstance(value, Real | str) and value == _FIXED[name]):
            raise DataError(f"{name}={value!r} is not supported. Leave it out.")
    elif name != "verbose":
        known = list(_CHECKS)
        raise unknown_parameter_error(name, known, FOREST_EQUIVALENTS, f"A forest's are {', '.join(known)}.")
