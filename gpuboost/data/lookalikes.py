"""Finds text that was probably numbers or dates: Dask makes text of decimals and `date` objects unasked."""

from collections.abc import Sequence
from typing import Any

from gpuboost.data.files.csv.forms import DATES, FEW_VALUES, Form, form_of
from gpuboost.data.schema import Schema
from gpuboost.data.tables import listed

# Whole numbers alone are ids, which are rightly text.
_MEASURES = DATES | {Form.POINT, Form.POINT_OR_THOUSANDS}
_SAMPLE = 100


def lookalike_warnings(schema: Schema, label_name: str, classes: Sequence[Any] | None) -> list[str]:
    names = [feature.name for feature in schema.features if _are_measures(feature.categories)]
    found = [f"column {listed(names)}"] * bool(names) + [f"the {label_name}"] * _are_measures(classes or ())
    if not found:
        return []
    return [
        f"The values of {' and '.join(found)} look like numbers or dates, but were read as categories, which "
        "have no order. Convert them, unless they are codes. Dask makes text of Python objects such as "
        "decimals and dates, so convert those before it gets them."
    ]


def _are_measures(values: Sequence[Any]) -> bool:
    if len(values) <= FEW_VALUES or not isinstance(values[0], str):
        return False
    forms = set()
    for value in values[:: 1 + len(values) // _SAMPLE]:
        forms.add(form_of(value))
        if Form.WORD in forms:
            return False
    return bool(forms & _MEASURES) and forms <= _MEASURES | {Form.INTEGER, Form.FLOAT, Form.PLACEHOLDER}
