"""Prediction beside XGBoost's, with the same model and from the caller's rows."""

import statistics
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from benchmarks.shapes import Shape, make_normal_rows, now
from benchmarks.speed.reporting import apart, beside, failed, print_header, print_row
from gpuboost.runtime.arrays import to_host
from gpuboost.runtime.cpu.threads import available_cores

TRAINING = Shape(300_000, 50, "reg:squarederror")
TREES_BY_DEPTH = {6: 1000, 12: 200}
CATEGORIES = (3, 10, 30, 100, 1000)
_MIN_SECONDS, _MIN_REPEATS = 1.0, 3


class Case(NamedTuple):
    """Some rows to predict for, and how many times as fast as XGBoost that must be."""

    rows: int
    kind: str  # An "array", a pandas "frame" of numbers, or one that is "mixed" with categories.
    depth: int
    min_speedup: float = 0


CASES = {
    "cpu": [
        *(Case(200_000, "array", depth, 1.5) for depth in TREES_BY_DEPTH),
        *(Case(1, "frame", depth, 4) for depth in TREES_BY_DEPTH),
        Case(200_000, "mixed", 6),
        Case(1, "mixed", 6),
    ],
    "cuda": [Case(2_000_000, "array", 6), Case(2_000_000, "array", 12, 3), Case(1000, "array", 12, 2)],
}


def compare(device: str) -> list[str]:
    """Print the table, and return the targets that were missed."""
    with tempfile.TemporaryDirectory() as folder:
        apart(train_models, device, Path(folder))
        theirs, ours = (apart(measure_all, one, device, Path(folder)) for one in ("xgboost", "gpuboost"))
        if device == "cuda" and find_spec("nvforest"):
            _print_nvforest(ours, apart(measure_all, "nvforest", device, Path(folder)))
    where = f"{available_cores()} threads" if device == "cpu" else "the GPU"
    print_header(f"Rows, on {where}", "Trees", "Depth", "XGBoost, ms", "gpuboost", "Times as fast")
    missed = []
    for case, (their_ms, due), (our_ms, found) in zip(CASES[device], theirs, ours, strict=True):
        name = f"{case.rows:,}, {case.kind}"
        print_row(name, f"{TREES_BY_DEPTH[case.depth]:,}", str(case.depth), *beside(their_ms, our_ms))
        checks = {"time": their_ms / our_ms >= case.min_speedup, "values": np.allclose(found, due, atol=1e-4)}
        missed += failed(f"predicting {name} at depth {case.depth}", checks)
    return missed


def _print_nvforest(ours: list[tuple[float, np.ndarray]], theirs: list[tuple[float, np.ndarray]]) -> None:
    print_header(
        "Rows, on the GPU", "Depth", "nvForest, ms", "gpuboost", "Times as fast", "Largest difference"
    )
    for case, (their_ms, due), (our_ms, found) in zip(CASES["cuda"], theirs, ours, strict=True):
        difference = np.abs(due.ravel() - found).max()
        print_row(f"{case.rows:,}", str(case.depth), *beside(their_ms, our_ms), f"{difference:.0e}")


def train_models(device: str, folder: Path) -> None:
    """XGBoost trains them, so that neither library gets trees that were made for it."""
    import xgboost as xgb

    values, label = (one[: TRAINING.rows] for one in make_normal_rows(TRAINING, np))
    for case in CASES[device]:
        if not (path := _path_of(case, folder)).exists():
            rows = xgb.QuantileDMatrix(_as_kind(values, case.kind), label, enable_categorical=True)
            params = {"max_depth": case.depth, "eta": 0.1, "device": device}
            xgb.train(params, rows, TREES_BY_DEPTH[case.depth]).save_model(path)


def measure_all(system: str, device: str, folder: Path) -> list[tuple[float, np.ndarray]]:
    """Return each case's median milliseconds, and its first predictions."""
    results, xp = [], import_module("cupy" if device == "cuda" else "numpy")
    for case in CASES[device]:
        values = np.random.default_rng(1).standard_normal((case.rows, TRAINING.features), np.float32)
        rows = xp.asarray(values) if case.kind == "array" else _as_kind(values, case.kind)
        predict = _predictor(system, device, _path_of(case, folder), rows)
        first, times = to_host(predict(rows)[:1000]), []
        while len(times) < _MIN_REPEATS or sum(times) < _MIN_SECONDS:
            start = now(device)
            predict(rows)
            times.append(now(device) - start)
        results.append((statistics.median(times) * 1e3, first))
    return results


def _predictor(system: str, device: str, path: Path, rows: Any) -> Any:
    if system == "nvforest":  # It tries its layouts on the rows.
        return (
            import_module("nvforest")
            .load_model(path, device="gpu")
            .optimize(data=rows[None], unique_batches=1)
            .predict
        )
    if system == "gpuboost":
        return import_module("gpuboost").load(path).predict
    return import_module("xgboost").Booster({"device": device}, model_file=path).inplace_predict


def _path_of(case: Case, folder: Path) -> Path:
    return folder / f"{case.depth}-{case.kind == 'mixed'}.ubj"


def _as_kind(values: np.ndarray, kind: str) -> Any:
    if kind == "array":
        return values
    frame = pd.DataFrame(values).add_prefix("f")
    for name, count in zip(frame, CATEGORIES if kind == "mixed" else (), strict=False):
        codes = ((np.tanh(frame[name]) + 1) / 2 * count).astype(int).clip(upper=count - 1)
        frame[name] = pd.Categorical.from_codes(codes, [f"c{code}" for code in range(count)])
    return frame
