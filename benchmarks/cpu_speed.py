"""Times the CPU engine beside XGBoost's hist, each in a process of its own, and prints a Markdown table.

    python -m benchmarks.cpu_speed [--threads 2 16]

Both start from the same float32 array or pandas frame. It exits with 1 if gpuboost's round is the slower.
The flights are read from the folder that GPUBOOST_TEST_DATA names, and are left out without it, as are counts
of threads that the machine lacks.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuboost.runtime.threads import available_cores

PARAMS = {"objective": "binary:logistic", "max_depth": 8, "max_bin": 256, "eta": 0.1, "device": "cpu"}
ROUNDS, REPEATS = 100, 3
HIGGS_ROWS, HIGGS_FEATURES, HELD_OUT_ROWS = 1_000_000, 28, 200_000
LEAST_SPEEDUP = 1


class Rows(NamedTuple):
    values: Any
    label: np.ndarray


class Run(NamedTuple):
    binning_s: float
    training_s: float
    margins_of: Callable[[Any], np.ndarray]


@dataclass(frozen=True)
class Result:
    rows: int
    features: int
    binning_ms: float
    round_ms: float
    loss: float


def make_higgs() -> tuple[Rows, Rows]:
    """Normal features; the label is the sign of a slope along them, an interaction, a wave, and noise."""
    rng, rows = np.random.default_rng(0), HIGGS_ROWS + HELD_OUT_ROWS
    values = rng.standard_normal((rows, HIGGS_FEATURES), dtype=np.float32)
    slopes = rng.standard_normal(HIGGS_FEATURES, dtype=np.float32) / HIGGS_FEATURES**0.5
    signal = np.einsum("rf,f", values, slopes) + values[:, 0] * values[:, 1] + np.sin(2 * values[:, 2])
    label = (signal + rng.standard_normal(rows, dtype=np.float32) > 0).astype(np.float32)
    return Rows(values[:HIGGS_ROWS], label[:HIGGS_ROWS]), Rows(values[HIGGS_ROWS:], label[HIGGS_ROWS:])


def read_flights() -> tuple[Rows, Rows]:
    import pandas as pd

    rows = pd.read_parquet(os.path.join(os.environ["GPUBOOST_TEST_DATA"], "flights.parquet"))
    is_test, label = rows.pop("is_test").to_numpy(), rows.pop("target").to_numpy(np.float32)
    return Rows(rows[~is_test], label[~is_test]), Rows(rows[is_test], label[is_test])


def run_gpuboost(rows: Rows, threads: int, rounds: int) -> Run:
    """All of the call that is not growing trees counts as binning."""
    import gpuboost as gb

    params, start = {**PARAMS, "nthread": threads}, time.perf_counter()
    model = gb.train(None, (rows.values, rows.label), params=params, num_boost_round=rounds, progress=False)
    total, training = time.perf_counter() - start, model.report.seconds["training"]
    return Run(total - training, training, lambda values: model.predict(values, "margin"))


def run_xgboost(rows: Rows, threads: int, rounds: int) -> Run:
    import xgboost as xgb

    options: dict[str, Any] = {"max_bin": PARAMS["max_bin"], "nthread": threads, "enable_categorical": True}
    start = time.perf_counter()
    binned = xgb.QuantileDMatrix(rows.values, rows.label, **options)
    middle = time.perf_counter()
    model = xgb.train({**PARAMS, "tree_method": "hist", "nthread": threads}, binned, rounds)
    end = time.perf_counter()
    return Run(middle - start, end - middle, partial(model.inplace_predict, predict_type="margin"))


SHAPES = {"higgs": make_higgs, **({"flights": read_flights} if "GPUBOOST_TEST_DATA" in os.environ else {})}
SYSTEMS = {"xgboost": run_xgboost, "gpuboost": run_gpuboost}


def measure(system: str, shape: str, threads: int) -> Result:
    trained, held_out = SHAPES[shape]()
    SYSTEMS[system](trained, threads, 2)  # Loads the kernels, and starts the threads.
    runs = [SYSTEMS[system](trained, threads, ROUNDS) for _ in range(REPEATS)]
    margins = runs[-1].margins_of(held_out.values).astype(np.float64)
    rows, features = trained.values.shape
    return Result(
        rows,
        features,
        binning_ms=statistics.median(run.binning_s for run in runs) * 1e3,
        round_ms=statistics.median(run.training_s for run in runs) * 1e3 / ROUNDS,
        loss=float((np.logaddexp(0, margins) - held_out.label * margins).mean()),
    )


def measure_apart(system: str, shape: str, threads: int) -> Result:
    command = [sys.executable, "-m", __spec__.name, "--here", system, shape, "--threads", str(threads)]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return Result(**json.loads(output.splitlines()[-1]))


def compare(threads: list[int]) -> list[str]:
    """Print the table, and return the targets that were missed."""
    print("| Shape | Rows x features | Threads | Round, ms: XGBoost | gpuboost | Times as fast ", end="")
    print("| Binning, ms: XGBoost | gpuboost | Held-out loss: XGBoost | gpuboost |\n|---|---|" + "--:|" * 8)
    cores, missed = available_cores(), []
    for shape, count in ((shape, count) for shape in SHAPES for count in threads if count <= cores):
        theirs, ours = measure_apart("xgboost", shape, count), measure_apart("gpuboost", shape, count)
        speedup = theirs.round_ms / ours.round_ms
        print(
            f"| {shape} | {ours.rows:,} x {ours.features} | {count} "
            f"| {theirs.round_ms:.1f} | {ours.round_ms:.1f} | {speedup:.2f} "
            f"| {theirs.binning_ms:.0f} | {ours.binning_ms:.0f} | {theirs.loss:.4f} | {ours.loss:.4f} |",
            flush=True,
        )
        if speedup < LEAST_SPEEDUP:
            missed.append(f"{shape} on {count} threads: round time")
    if lacking := [str(count) for count in threads if count > cores]:
        print(f"\nNot run on {', '.join(lacking)} threads: there are {cores} cores.")
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 16])
    parser.add_argument("--here", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        system, shape = options.here
        print(json.dumps(asdict(measure(system, shape, options.threads[0]))))
    elif missed := compare(options.threads):
        sys.exit(f"Missed: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
