"""Times prediction for sparse rows at several widths, and saving and loading so wide a model."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import xgboost as xgb

import gpuboost as gb

ENTRIES_PER_ROW = 20


def sparse_rows(rows: int, width: int) -> Any:
    """As with words, a few columns are common and most are rare."""
    rng, count = np.random.default_rng(0), rows * ENTRIES_PER_ROW
    positions = (width * rng.random(count, np.float32) ** 3).astype(np.int32).clip(max=width - 1)
    bounds = np.arange(0, count + 1, ENTRIES_PER_ROW, np.int32)
    matrix = scipy.sparse.csr_matrix((rng.random(count, np.float32), positions, bounds), (rows, width))
    matrix.sum_duplicates()
    return matrix


def seconds(work: Callable[..., object], *args: Any, **options: Any) -> float:
    """The best of three."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work(*args, **options)
        times.append(time.perf_counter() - start)
    return min(times)


def measure(rows: int, width: int, device: str, path: Path) -> str:
    matrix = sparse_rows(rows, width)
    some = matrix[:5000]
    data = xgb.DMatrix(some, some @ np.random.default_rng(1).normal(size=width))
    booster = xgb.train({"max_depth": 8, "max_bin": 8}, data, 100)
    model = gb.load(booster)
    np.testing.assert_allclose(model.predict(some, device=device), booster.inplace_predict(some), atol=1e-4)
    return (
        f"{width:,} columns: gpuboost {rows / seconds(model.predict, matrix, device=device):,.0f} rows/s, "
        f"XGBoost on the CPU {rows / seconds(booster.inplace_predict, matrix):,.0f}; "
        f"one row {seconds(model.predict, matrix[:1], device=device) * 1e3:.1f} ms, "
        f"save {seconds(model.save, path) * 1e3:.0f} ms, load {seconds(gb.load, path) * 1e3:.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for width in (200, 21_692, 65_535):
            print(measure(options.rows, width, options.device, Path(folder, "model.ubj")))


if __name__ == "__main__":
    main()
