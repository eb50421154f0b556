"""The parameter `class_weight`, as in scikit-learn: its validator, and the weight it gives each class."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from gpuboost.data.diagnostics import format_list
from gpuboost.data.ingest.labels import Classes
from gpuboost.errors import DataError
from gpuboost.validation import Validator, number, one_of

ClassWeight: TypeAlias = str | tuple[tuple[Hashable, float], ...] | None  # A rule's name, or a dict's items.


def class_weight_validator(*rules: str) -> Validator:
    """Return a validator for a dict by class, or the name of one of `rules`."""

    def check(name: str, value: Any) -> ClassWeight:
        if not isinstance(value, Mapping):
            return one_of(*rules)(f"{name}, if it is no dict,", value)
        plain = {key.item() if isinstance(key, np.generic) else key: weight for key, weight in value.items()}
        return tuple((key, number(0)(f"{name}[{key!r}]", plain[key])) for key in sorted(plain, key=repr))

    return check


def weights_by_class(given: ClassWeight, classes: Classes, totals: np.ndarray) -> np.ndarray:
    """Return each class's weight. `totals` are the sums of the weights of each class's rows."""
    if not isinstance(given, tuple):
        return balanced(totals) if given == "balanced" else np.ones(len(classes))
    by_class = dict(given)
    unknown = [key for key in by_class if key not in classes]
    # As in scikit-learn, a spare key is harmless if every class has its own: a fold may lack a class.
    if unknown and len(by_class) - len(unknown) < len(classes):
        raise DataError(
            f"class_weight names {format_list(unknown)}, but the classes are {format_list(classes)}."
        )
    weights = np.array([by_class.get(one, 1.0) for one in classes])
    if totals.any() and not weights[totals > 0].any():
        raise DataError("class_weight is zero for every class that has rows.")
    return weights


def balanced(totals: np.ndarray) -> np.ndarray:
    """Return the weights that give each class with rows the same total, and keep the sum of all."""
    divisors = np.where(totals > 0, totals, 1).astype(np.float64)
    return totals.sum() / ((np.count_nonzero(totals) or 1) * divisors)
