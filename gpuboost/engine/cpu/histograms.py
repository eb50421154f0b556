"""Sums gradient pairs by bin."""

import numpy as np

from gpuboost.engine.cpu.intrinsics import add_pair, prefetch
from gpuboost.runtime.threads import kernel

_ROWS_AHEAD = 12


@kernel
def build_histograms(
    by_row: np.ndarray,
    gradients: np.ndarray,
    units: np.ndarray,
    listed_rows: np.ndarray,
    spans: np.ndarray,
    first_cell: np.ndarray,
    wanted_lanes: np.ndarray,
    histograms: np.ndarray,
    spill: np.ndarray,
    begin: int,
    end: int,
) -> None:
    """Add items `begin` to `end` of the `spans` of `listed_rows`, counted one span after the other.

    A span that starts before `begin` is being written by another thread, so its part goes to `spill`.
    """
    gradient_scale, hessian_scale = np.float32(1 / units[0]), np.float32(1 / units[1])
    lanes, before = by_row.shape[1], 0
    for pair in range(len(spans)):
        start, rows = spans[pair, 0], spans[pair, 1] - spans[pair, 0]
        histogram = spill if before < begin else histograms[pair]
        for item in range(start + max(begin - before, 0), start + min(end - before, rows)):
            ahead = listed_rows[min(item + _ROWS_AHEAD, start + rows - 1)]
            prefetch(by_row, ahead * lanes)
            prefetch(gradients, ahead * 2)
            row = np.uint64(listed_rows[item])
            gradient = np.int64(np.rint(gradients[row, 0] * gradient_scale))
            hessian = np.int64(np.ceil(gradients[row, 1] * hessian_scale))
            if len(wanted_lanes) == lanes:
                for lane in range(lanes):
                    add_pair(histogram, first_cell[lane] + by_row[row, lane], gradient, hessian)
            else:
                for lane in wanted_lanes:
                    add_pair(histogram, first_cell[lane] + by_row[row, lane], gradient, hessian)
        before += rows
