"""Times gpuboost beside XGBoost on one GPU, each in a process of its own, and prints a Markdown table.

    python benchmarks/tree_speed.py [--shapes higgs epsilon] [--systems gpuboost]

Both start from the same float32 arrays on the GPU. It exits with 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Shape:
    rows: int
    features: int
    objective: str


# The sizes of NVIDIA's gbm-bench data sets.
SHAPES = {
    "fraud": Shape(285_000, 30, "binary:logistic"),
    "year": Shape(515_000, 90, "reg:squarederror"),
    "higgs": Shape(11_000_000, 28, "binary:logistic"),
    "epsilon": Shape(400_000, 2000, "binary:logistic"),
    "airline": Shape(115_000_000, 13, "binary:logistic"),
}
PARAMS = {"max_depth": 8, "max_bin": 256, "eta": 0.1, "device": "cuda"}
ROUNDS, REPEATS, HELD_OUT_ROWS = 100, 3, 200_000
LEAST_SPEEDUP, LEAST_MEAN_SPEEDUP, MOST_EXTRA_LOSS = 3, 4, 0.01


@dataclass(frozen=True)
class Result:
    binning_ms: float
    tree_ms: float
    loss: float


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
    return values, (signal > 0).astype(cupy.float32) if shape.objective == "binary:logistic" else signal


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
    binned = xgb.QuantileDMatrix(values, label, max_bin=params["max_bin"])
    middle = now()
    model = xgb.train(params, binned, rounds)
    return middle - start, now() - middle, lambda rows: model.inplace_predict(rows, predict_type="margin")


SYSTEMS = {"xgboost": run_xgboost, "gpuboost": run_gpuboost}


def measure(system: str, shape: Shape) -> Result:
    import cupy

    values, label = make_rows(shape)
    cupy.get_default_memory_pool().free_all_blocks()
    arguments = (values[: shape.rows], label[: shape.rows], {**PARAMS, "objective": shape.objective})
    SYSTEMS[system](*arguments, 2)  # Loads the kernels.
    runs = [SYSTEMS[system](*arguments, ROUNDS) for _ in range(REPEATS)]
    margin, truth = runs[-1][2](values[shape.rows :]), label[shape.rows :]
    if shape.objective == "binary:logistic":
        loss = (cupy.logaddexp(0, margin) - truth * margin).mean()
    else:
        loss = cupy.sqrt(((margin - truth) ** 2).mean())
    binning, training = (statistics.median(run[phase] for run in runs) for phase in (0, 1))
    return Result(binning * 1e3, training * 1e3 / ROUNDS, float(loss))


def measure_apart(system: str, shape: str) -> Result:
    command = [sys.executable, __file__, "--here", "--systems", system, "--shapes", shape]
    return Result(
        **json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    )


def compare(shapes: list[str]) -> list[str]:
    """Print the table, and return the targets that were missed."""
    print("| Shape | Rows x features | Tree, ms: XGBoost | gpuboost | Times as fast ", end="")
    print("| Binning, ms: XGBoost | gpuboost | Held-out loss: XGBoost | gpuboost |\n|---|---|" + "--:|" * 7)
    speedups, missed = [], []
    for name in shapes:
        theirs, ours = measure_apart("xgboost", name), measure_apart("gpuboost", name)
        speedups.append(theirs.tree_ms / ours.tree_ms)
        print(
            f"| {name} | {SHAPES[name].rows:,} x {SHAPES[name].features:,} "
            f"| {theirs.tree_ms:.2f} | {ours.tree_ms:.2f} | {speedups[-1]:.1f} "
            f"| {theirs.binning_ms:.1f} | {ours.binning_ms:.1f} | {theirs.loss:.4f} | {ours.loss:.4f} |",
            flush=True,
        )
        checks = {
            "tree time": speedups[-1] >= LEAST_SPEEDUP,
            "binning time": ours.binning_ms <= theirs.binning_ms,
            "loss": ours.loss <= theirs.loss * (1 + MOST_EXTRA_LOSS),
        }
        missed += [f"{name}: {what}" for what, holds in checks.items() if not holds]
    mean = statistics.geometric_mean(speedups)
    print(f"\nGeometric mean: {mean:.1f} times as fast.")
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
