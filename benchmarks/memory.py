"""Compares the peak of GPU memory with XGBoost's, over sizes of dense data and shares of missing values.

    python -m benchmarks.memory

It exits with 1 if gpuboost takes more on any of them.
"""

import sys
from functools import partial

from benchmarks.shapes import Shape, make_rows, with_missing
from benchmarks.speed.reporting import apart, print_header, print_row
from benchmarks.speed.systems import SYSTEMS
from benchmarks.speed.trees import PEAKS

# Rows, features and missing shares. Most widths lie just past a tile's, where padding is at its worst.
SIZES = [
    (60_000_000, 5, [0]),
    (60_000_000, 13, [0, 0.9]),
    (40_000_000, 17, [0]),
    (1_000_000, 28, [0.9]),
    (11_000_000, 28, [0, 0.5, 0.8, 0.95, 0.99]),
    (40_000_000, 28, [0, 0.1]),
    (40_000_000, 33, [0]),
    (20_000_000, 49, [0, 0.8, 0.95]),
    (20_000_000, 64, [0, 0.87]),
    (20_000_000, 65, [0]),
    (20_000_000, 100, [0, 0.8, 0.87, 0.9, 0.99]),
    (20_000_000, 113, [0.87]),
    (5_000_000, 520, [0, 0.83, 0.87, 0.95]),
    (1_200_000, 968, [0.8, 0.95]),
    (4_000_000, 2000, [0.8, 0.87]),
]
CASES = [(rows, features, missing) for rows, features, shares in SIZES for missing in shares]


def peak_bytes(system: str, rows: int, features: int, missing: float) -> int:
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()  # Or the earlier inputs would fill the GPU.
    shape = Shape(rows, features, "binary:logistic", recast=partial(with_missing, missing))
    values, label = make_rows(shape)
    train = partial(SYSTEMS[system], values[:rows], label[:rows], shape.all_params, 2)
    train()  # Loads the kernels.
    return PEAKS[system](train)[0]


def all_peaks(system: str) -> list[int]:
    return [peak_bytes(system, *case) for case in CASES]


def main() -> None:
    peaks = list(zip(apart(all_peaks, "xgboost"), apart(all_peaks, "gpuboost"), strict=True))
    print_header("Rows x features", "Missing", "Peak, MB: XGBoost", "gpuboost")
    for (rows, features, missing), pair in zip(CASES, peaks, strict=True):
        print_row(f"{rows:,} x {features}", f"{missing:.0%}", *(f"{peak / 1e6:,.0f}" for peak in pair))
    if more := sum(ours > theirs for theirs, ours in peaks):
        sys.exit(f"Missed on {more} of {len(peaks)}.")


if __name__ == "__main__":
    main()
