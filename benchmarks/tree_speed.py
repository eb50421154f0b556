"""Times gpuboost beside XGBoost on one GPU, each in a process of its own, and prints a Markdown table.

    python -m benchmarks.tree_speed [--shapes higgs lossguide] [--systems gpuboost]

Both start from the same float32 arrays on the GPU. It exits with 1 if a target is missed. The flights are
read from the folder that GPUBOOST_TEST_DATA names, and are left out without it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from benchmarks.peaks import peak_of_async_pool, peak_of_cupy


@dataclass(frozen=True)
class Shape:
    rows: int
    features: int
    objective: str
    params: dict[str, Any] = field(default_factory=dict)


# The sizes of NVIDIA's gbm-bench data sets.
PLAIN = {
    "fraud": Shape(285_000, 30, "binary:logistic"),
    "year": Shape(515_000, 90, "reg:squarederror"),
    "higgs": Shape(11_000_000, 28, "binary:logistic"),
    "epsilon": Shape(400_000, 2000, "binary:logistic"),
    "airline": Shape(115_000_000, 13, "binary:logistic"),
}
FLIGHTS = Shape(7_856_310, 23, "binary:logistic")
SHAPES = PLAIN | {
    "classes": Shape(581_000, 54, "multi:softprob", {"num_class": 7}),
    "lossguide": replace(
        PLAIN["higgs"], params={"grow_policy": "lossguide", "max_leaves": 255, "max_depth": 0}
    ),
    "sampled": replace(PLAIN["epsilon"], params={"subsample": 0.5, "colsample_bytree": 0.5}),
    **({"flights": FLIGHTS} if "GPUBOOST_TEST_DATA" in os.environ else {}),
}
PARAMS = {"max_depth": 8, "max_bin": 256, "eta": 0.1, "device": "cuda"}
ROUNDS, REPEATS, HELD_OUT_ROWS = 100, 3, 200_000
FLIGHTS_COPIES = 30
LEAST_PLAIN_SPEEDUP, LEAST_MEAN_SPEEDUP, LEAST_OTHER_SPEEDUP, MOST_EXTRA_LOSS = 3, 4, 4, 0.01


@dataclass(frozen=True)
class Result:
    binning_ms: float
    round_ms: float
    loss: float
    peak_mb: float


def make_rows(shape: Shape) -> tuple[Any, Any]:
    """Normal features; the label is a slope along up to 64 of them, an interaction, a wave, and noise."""
    import cupy

    rng, rows = cupy.random.default_rng(0), shape.rows + HELD_OUT_ROWS
    values = rng.standard_normal((rows, shape.features), dtype=cupy.float32)
    signal = (
        rng.standard_normal(rows, dtype=cupy.float32)
        + values[:, 0] * values[:, 1]
        + cupy.sin(2 * values[:, 2])
    )
    slopes = rng.standard_normal(min(shape.features, 64), dtype=cupy.float32)
    for feature, slope in enumerate(slopes / len(slopes) ** 0.5):
        signal += slope * values[:, feature]
    if classes := shape.params.get("num_class", 2 * (shape.objective == "binary:logistic")):
        bounds = cupy.linspace(-2, 2, classes - 1) if classes > 2 else cupy.zeros(1)
        signal = (signal[:, None] > bounds).sum(axis=1).astype(cupy.float32)
    return values, signal


def read_flights() -> tuple[Any, Any]:
    """Copies of the training rows, and then the test rows."""
    import cupy
    import pandas as pd

    rows = pd.read_parquet(os.path.join(os.environ["GPUBOOST_TEST_DATA"], "flights.parquet"))
    is_test = rows.pop("is_test")
    assert (~is_test).sum() * FLIGHTS_COPIES == FLIGHTS.rows
    rows = pd.concat([*[rows[~is_test]] * FLIGHTS_COPIES, rows[is_test]], ignore_index=True)
    return rows, cupy.asarray(rows.pop("target"), cupy.float32)


def now() -> float:
    import cupy

    cupy.cuda.Device().synchronize()
    return time.perf_counter()


def run_gpuboost(values: Any, label: Any, params: dict[str, Any], rounds: int) -> tuple[float, float, Any]:
    """All of the call that is not growing trees counts as binning."""
    import gpuboost as gb

    start = now()
    model = gb.train(None, (values, label), params=params, num_boost_round=rounds, progress=False)
    total, training = now() - start, model.report.seconds["training"]
    return total - training, training, lambda rows: model.predict(rows, "margin")


def run_xgboost(values: Any, label: Any, params: dict[str, Any], rounds: int) -> tuple[float, float, Any]:
    import xgboost as xgb

    xgb.set_config(use_cuda_async_pool=True)  # Its fastest allocator.
    start = now()
    types = (
        ["c" if dtype == "category" else "q" for dtype in values.dtypes]
        if hasattr(values, "dtypes")
        else None
    )
    options = {"max_bin": params["max_bin"], "feature_types": types, "enable_categorical": True}
    binned = xgb.QuantileDMatrix(as_codes(values), label, **options)
    middle = now()
    model = xgb.train(params, binned, rounds)
    return (
        middle - start,
        now() - middle,
        lambda rows: model.inplace_predict(as_codes(rows), predict_type="margin"),
    )


def as_codes(values: Any) -> Any:
    """Given a frame, XGBoost would bin it on the CPU, and move the bins to the GPU in its first round."""
    import cupy

    if not hasattr(values, "dtypes"):
        return values
    columns = [c.cat.codes.where(c.notna()) if c.dtype == "category" else c for _, c in values.items()]
    return cupy.stack([cupy.asarray(column.to_numpy("float32")) for column in columns], axis=1)


SYSTEMS = {"xgboost": run_xgboost, "gpuboost": run_gpuboost}
PEAKS = {"xgboost": peak_of_async_pool, "gpuboost": peak_of_cupy}


def measure(system: str, shape: Shape) -> Result:
    import cupy

    values, label = read_flights() if shape is FLIGHTS else make_rows(shape)
    cupy.get_default_memory_pool().free_all_blocks()
    arguments = (
        values[: shape.rows],
        label[: shape.rows],
        {**PARAMS, "objective": shape.objective, **shape.params},
    )
    SYSTEMS[system](*arguments, 2)  # Loads the kernels.
    peak, _ = PEAKS[system](lambda: SYSTEMS[system](*arguments, 2)[:2])
    runs = [SYSTEMS[system](*arguments, ROUNDS) for _ in range(REPEATS)]
    margin, truth = cupy.asarray(runs[-1][2](values[shape.rows :])), label[shape.rows :]
    if shape.objective == "binary:logistic":
        loss = (cupy.logaddexp(0, margin) - truth * margin).mean()
    elif shape.objective == "multi:softprob":
        loss = (
            cupy.log(cupy.exp(margin).sum(axis=1)) - margin[cupy.arange(len(truth)), truth.astype(int)]
        ).mean()
    else:
        loss = cupy.sqrt(((margin - truth) ** 2).mean())
    binning, training = (statistics.median(run[phase] for run in runs) for phase in (0, 1))
    return Result(binning * 1e3, training * 1e3 / ROUNDS, float(loss), peak / 1e6)


def measure_apart(system: str, shape: str) -> Result:
    command = [sys.executable, "-m", __spec__.name, "--here", "--systems", system, "--shapes", shape]
    return Result(
        **json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    )


def compare(shapes: list[str]) -> list[str]:
    """Print the table, and return the targets that were missed."""
    print("| Shape | Rows x features | Round, ms: XGBoost | gpuboost | Times as fast ", end="")
    print("| Binning, ms: XGBoost | gpuboost | Held-out loss: XGBoost | gpuboost ", end="")
    print("| Peak, MB: XGBoost | gpuboost |\n|---|---|" + "--:|" * 9)
    speedups, missed = {}, []
    for name in shapes:
        theirs, ours = measure_apart("xgboost", name), measure_apart("gpuboost", name)
        speedups[name] = theirs.round_ms / ours.round_ms
        print(
            f"| {name} | {SHAPES[name].rows:,} x {SHAPES[name].features:,} "
            f"| {theirs.round_ms:.2f} | {ours.round_ms:.2f} | {speedups[name]:.1f} "
            f"| {theirs.binning_ms:.1f} | {ours.binning_ms:.1f} | {theirs.loss:.4f} | {ours.loss:.4f} "
            f"| {theirs.peak_mb:,.0f} | {ours.peak_mb:,.0f} |",
            flush=True,
        )
        checks = {
            "round time": speedups[name] >= (LEAST_PLAIN_SPEEDUP if name in PLAIN else LEAST_OTHER_SPEEDUP),
            "binning time": name not in PLAIN or ours.binning_ms <= theirs.binning_ms,
            "memory": ours.peak_mb <= theirs.peak_mb,
            "loss": ours.loss <= theirs.loss * (1 + MOST_EXTRA_LOSS),
        }
        missed += [f"{name}: {what}" for what, holds in checks.items() if not holds]
    if not set(PLAIN) <= set(shapes):
        return missed
    mean = statistics.geometric_mean(speedups[name] for name in PLAIN)
    print(f"\nGeometric mean of the first five: {mean:.1f} times as fast.")
    return missed if mean >= LEAST_MEAN_SPEEDUP else [*missed, "geometric mean"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        print(json.dumps(asdict(measure(options.systems[0], SHAPES[options.shapes[0]]))))
    elif len(set(options.systems)) == 1:
        for shape in options.shapes:
            print(shape, measure_apart(options.systems[0], shape), flush=True)
    elif missed := compare(options.shapes):
        sys.exit(f"Missed: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
