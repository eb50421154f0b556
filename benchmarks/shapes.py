"""The data that the benchmarks train on, and the loss on its held-out rows."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.real_data import read_split
from gpuboost.runtime.arrays import to_host

PARAMS = {"max_depth": 8, "max_bin": 256, "eta": 0.1, "device": "cuda"}
ROUNDS, REPEATS, HELD_OUT_ROWS = 100, 3, 200_000
FLIGHTS_COPIES = 30
MAX_GROWTH = 11  # Of the time, for ten times the rows.


@dataclass(frozen=True)
class Shape:
    rows: int
    features: int
    objective: str
    params: dict[str, Any] = field(default_factory=dict)
    recast: Callable[[Any, Any], Any] | None = None  # Changes a normal column, once the label is made.

    @property
    def all_params(self) -> dict[str, Any]:
        return {**PARAMS, "objective": self.objective, **self.params}


def _skewed(column: Any, rng: Any) -> Any:
    """84% zeros, and a long tail."""
    return (column > 1) * 10**column


def _of_few_values(column: Any, rng: Any) -> Any:
    return column.round().clip(-2, 2)


def with_missing(share: float, column: Any, rng: Any) -> Any:
    import cupy

    return cupy.where(rng.random(len(column), dtype=column.dtype) < share, cupy.nan, column)


_HIGGS, _EPSILON = Shape(11_000_000, 28, "binary:logistic"), Shape(400_000, 2000, "binary:logistic")
FLIGHTS = Shape(7_856_310, 23, "binary:logistic")
# The sizes of NVIDIA's gbm-bench data sets.
PLAIN = {
    "fraud": Shape(285_000, 30, "binary:logistic"),
    "year": Shape(515_000, 90, "reg:squarederror"),
    "higgs": _HIGGS,
    "epsilon": _EPSILON,
    "airline": Shape(115_000_000, 13, "binary:logistic"),
}
# Wide data of five values a feature, of which a tree samples a tenth.
WIDE = {
    f"wide-{depth}": Shape(
        2_000_000, 2400, "reg:squarederror", {"max_depth": depth, "colsample_bytree": 0.1}, _of_few_values
    )
    for depth in (6, 10)
}
SHAPES = (
    PLAIN
    | WIDE
    | {
        "depth-6": replace(_HIGGS, params={"max_depth": 6}),
        "depth-12": replace(_HIGGS, params={"max_depth": 12}),
        "skewed": replace(_HIGGS, recast=_skewed),
        "few-values": replace(_HIGGS, recast=_of_few_values),
        "missing": replace(_HIGGS, recast=partial(with_missing, 0.8)),
        **({"flights": FLIGHTS} if "GPUBOOST_TEST_DATA" in os.environ else {}),
        "classes": Shape(581_000, 54, "multi:softprob", {"num_class": 7}),
        "lossguide": replace(_HIGGS, params={"grow_policy": "lossguide", "max_leaves": 255, "max_depth": 0}),
        "sampled": replace(_EPSILON, params={"subsample": 0.5, "colsample_bytree": 0.5}),
    }
)


def make_rows(shape: Shape) -> tuple[Any, Any]:
    """On the GPU, but for the flights' features. The held-out rows come last."""
    import cupy

    if shape is not FLIGHTS:
        return make_normal_rows(shape, cupy)
    values, label, rows = read_flights(FLIGHTS_COPIES)
    assert rows == FLIGHTS.rows
    return values, cupy.asarray(label)


def make_normal_rows(shape: Shape, xp: Any) -> tuple[Any, Any]:
    """The label is a slope along up to 64 of the features, an interaction, a wave, and noise."""
    rng, rows = xp.random.default_rng(0), shape.rows + HELD_OUT_ROWS
    values = rng.standard_normal((rows, shape.features), dtype=xp.float32)
    signal = (
        rng.standard_normal(rows, dtype=xp.float32) + values[:, 0] * values[:, 1] + xp.sin(2 * values[:, 2])
    )
    slopes = rng.standard_normal(min(shape.features, 64), dtype=xp.float32)
    for feature, slope in enumerate(slopes / len(slopes) ** 0.5):
        signal += slope * values[:, feature]
    if classes := shape.params.get("num_class", 2 if shape.objective == "binary:logistic" else 0):
        bounds = xp.linspace(-2, 2, classes - 1) if classes > 2 else xp.zeros(1)
        signal = (signal[:, None] > bounds).sum(axis=1).astype(xp.float32)
    if shape.recast:
        for column in values.T:
            column[:] = shape.recast(column, rng)
    return values, signal


def read_flights(copies: int) -> tuple[Any, np.ndarray, int]:
    """Copies of the training rows, and then the test rows; their labels; and where the test rows begin."""
    data = read_split("flights")
    rows = pd.concat([*[data.X] * copies, data.test_X], ignore_index=True)
    label = np.concatenate([*[data.y] * copies, data.test_y], dtype=np.float32)
    return rows, label, len(data.X) * copies


def loss_of(margin: Any, truth: Any, objective: str) -> float:
    """Log loss, or RMSE."""
    margin, truth = to_host(margin).astype(np.float64), to_host(truth)
    if objective == "binary:logistic":
        return float((np.logaddexp(0, margin) - truth * margin).mean())
    if objective == "multi:softprob":
        own = margin[np.arange(len(truth)), truth.astype(int)]
        return float((np.logaddexp.reduce(margin, axis=1) - own).mean())
    return float(np.sqrt(((margin - truth) ** 2).mean()))


def now(device: str = "cuda") -> float:
    """Once the device has finished its work."""
    if device == "cuda":
        import cupy

        cupy.cuda.Device().synchronize()
    return time.perf_counter()
