"""Trains on one GPU on data that is larger than its budget, very wide, or sparse.

    python -m benchmarks.large_data [streaming growth xgboost cells sparse wide]

Each case has a process of its own. It exits with 1 if a target is missed.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks.peaks import peak_of_async_pool, peak_of_cupy
from benchmarks.shapes import MAX_GROWTH, PARAMS, SHAPES, Shape, make_rows, now

STREAMED, STREAMED_ROUNDS, MIN_COPY_FRACTION = Shape(20_000_000, 100, "binary:logistic"), 15, 0.8
STREAMED_BUDGET = 770_000_000  # A quarter of what the job takes in memory without a second copy of its bins.
BINARY = {**PARAMS, "objective": "binary:logistic"}
SPARSE_ROWS, SPARSE_COLUMNS, ENTRIES_PER_ROW = 11_000_000, 21_692, 20
WIDE_BYTES = 8e9


def rows_of(shape: Shape) -> tuple[Any, Any]:
    values, label = make_rows(shape)
    return values[: shape.rows], label[: shape.rows]


def train(rows: Any, rounds: int, is_evaluated: bool = False, **params: Any) -> Any:
    import gpuboost as gb

    evals = {"own": rows} if is_evaluated else None
    return gb.train(None, rows, params=BINARY | params, num_boost_round=rounds, evals=evals, progress=False)


def ms_a_round(model: Any) -> float:
    return model.report.seconds["training"] / model.num_boosted_rounds * 1e3


def pinned_copy_rate() -> float:
    import cupy
    import cupyx

    source, target, copies = cupyx.empty_pinned(1 << 28, np.uint8), cupy.empty(1 << 28, np.uint8), 20
    target.set(source)
    start = now()
    for _ in range(copies):
        target.set(source)
    return copies * source.nbytes / (now() - start)


def streaming() -> bool:
    rows = rows_of(STREAMED)
    train((rows[0][:99_999], rows[1][:99_999]), 2, memory_limit="12MB")  # Loads the kernels.
    whole, resident = peak_of_cupy(lambda: train(rows, STREAMED_ROUNDS))
    peak, paged = peak_of_cupy(lambda: train(rows, STREAMED_ROUNDS, memory_limit=STREAMED_BUDGET))
    seconds, pages = paged.report.seconds["training"], paged.report.pages
    # A tree reads a page once a level, and once for its leaves.
    rate, copy_rate = (
        pages["host"] * (PARAMS["max_depth"] + 1) * STREAMED_ROUNDS / seconds,
        pinned_copy_rate(),
    )
    print(f"In memory: peak {whole / 1e9:.2f} GB, {ms_a_round(resident):.1f} ms a tree")
    budget = f"A budget of {STREAMED_BUDGET / 1e9:.2f} GB"
    print(f"{budget}: peak {peak / 1e9:.2f} GB, {ms_a_round(paged):.0f} ms a tree")
    print(f"Pages {pages} stream at {rate / 1e9:.1f} GB/s")
    print(f"That is {rate / copy_rate:.0%} of a pinned copy's {copy_rate / 1e9:.1f}")
    print(f"Same fingerprint: {paged.fingerprint == resident.fingerprint}")
    return (
        paged.fingerprint == resident.fingerprint
        and peak <= STREAMED_BUDGET
        and rate >= MIN_COPY_FRACTION * copy_rate
    )


def growth() -> bool:
    """Whole calls on a tenth of the rows and on all: in memory, and with 80 bytes of budget for each row.

    At depth 6, since deeper histograms would not fit the smaller budget, and slow that run down.
    """
    values, label = rows_of(STREAMED)

    def seconds(rows: int, limit: int | None) -> float:
        start = now()
        train(
            (values[:rows], label[:rows]), STREAMED_ROUNDS, max_depth=6, memory_limit=limit and limit * rows
        )
        return now() - start

    factors = []
    for name, limit in (("In memory", None), ("In pages", 80)):
        small, large = (min(seconds(STREAMED.rows // part, limit) for _ in range(2)) for part in (10, 1))
        factors.append(large / small)
        print(f"{name}: {small:.2f} s and {large:.2f} s, {factors[-1]:.1f} times as long")
    return max(factors) <= MAX_GROWTH


def xgboost() -> bool:
    import xgboost as xgb

    values, label = rows_of(STREAMED)
    spans = list(pairwise(range(0, len(label) + 1, 1_000_000)))

    class Batches(xgb.DataIter):
        def reset(self) -> None:
            self.left = iter(spans)

        def next(self, take: Callable[..., None]) -> bool:
            if span := next(self.left, None):
                take(data=values[slice(*span)], label=label[slice(*span)])
            return span is not None

    xgb.set_config(use_cuda_async_pool=True)
    batches = Batches(on_host=True, min_cache_page_bytes=1 << 27)
    batches.reset()
    before = free_bytes()
    binned = xgb.ExtMemQuantileDMatrix(batches, max_bin=PARAMS["max_bin"], cache_host_ratio=1.0)
    held = before - free_bytes()
    xgb.train(BINARY, binned, 1)
    start = now()
    peak, _ = peak_of_async_pool(lambda: xgb.train(BINARY, binned, STREAMED_ROUNDS))
    print(
        f"ExtMemQuantileDMatrix holds {held / 1e9:.2f} GB on the GPU, of {values.size / 1e9:.1f} GB of bins"
    )
    print(f"Training: peak {peak / 1e9:.2f} GB more, {(now() - start) / STREAMED_ROUNDS * 1e3:.0f} ms a tree")
    return held < values.size / 4


def free_bytes() -> int:
    """Without what pools have cached."""
    import cupy
    from cupy.cuda import runtime

    runtime.deviceSynchronize()
    runtime.memPoolTrimTo(runtime.deviceGetDefaultMemPool(runtime.getDevice()), 0)
    cupy.get_default_memory_pool().free_all_blocks()
    return int(runtime.memGetInfo()[0])


def loss_falls(rows: Any, rounds: int = 10, **params: Any) -> tuple[bool, int]:
    """Whether the loss falls in every round and is that of the model's own predictions; and the peak."""
    import cupy

    start = time.perf_counter()
    peak, model = peak_of_cupy(lambda: train(rows, rounds, is_evaluated=True, **params))
    seconds, history = time.perf_counter() - start, model.history["own"]["logloss"]
    margin = cupy.asarray(model.predict(rows[0], "margin"))
    loss = float((cupy.logaddexp(0, margin) - rows[1] * margin).mean(dtype=np.float64))
    print(f"{rows[0].shape}: loss {history[0]:.4f} to {history[-1]:.4f} (predicted: {loss:.4f})")
    print(f"{seconds:.1f} s in all, {ms_a_round(model):.0f} ms a tree, with compiling")
    print(f"Peak {peak / 1e9:.2f} GB, pages {model.report.pages}")
    return all(np.diff(history) < 0) and abs(loss - history[-1]) < 1e-4, peak


def cells() -> bool:
    rows = rows_of(Shape(45_000_000, 100, "binary:logistic"))
    return rows[0].size > 2**32 and loss_falls(rows)[0]


def sparse() -> bool:
    """A row's entries lie in bands of columns that grow in width, so some are frequent and most are rare."""
    import cupy
    from cupyx.scipy.sparse import csr_matrix

    rng, shape = cupy.random.default_rng(0), (SPARSE_ROWS, ENTRIES_PER_ROW)
    bands = cupy.asarray(np.round(np.linspace(0, 1, ENTRIES_PER_ROW + 1) ** 3 * SPARSE_COLUMNS), np.int32)
    columns = bands[:-1] + (rng.random(shape, np.float32) ** 2 * (cupy.diff(bands) - 0.01)).astype(np.int32)
    entries = cupy.where(columns % 2, np.float32(1), rng.standard_normal(shape, np.float32))
    slopes = rng.standard_normal(SPARSE_COLUMNS, np.float32)
    label = (
        (entries * slopes[columns]).sum(axis=1) + rng.standard_normal(SPARSE_ROWS, np.float32) > 0
    ).astype(np.float32)
    bounds = cupy.arange(0, columns.size + 1, ENTRIES_PER_ROW, dtype=np.int32)
    return loss_falls(
        (csr_matrix((entries.ravel(), columns.ravel(), bounds), (SPARSE_ROWS, SPARSE_COLUMNS)), label)
    )[0]


def wide() -> bool:
    """The input is on the GPU too, and counts."""
    rows = rows_of(SHAPES["epsilon"])
    is_falling, peak = loss_falls(rows, max_depth=12, memory_limit=0.98 * (WIDE_BYTES - rows[0].nbytes))
    print(f"With the input: {(peak + rows[0].nbytes) / 1e9:.2f} GB")
    return is_falling and peak + rows[0].nbytes <= WIDE_BYTES


CASES = {case.__name__: case for case in (streaming, growth, xgboost, cells, sparse, wide)}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(CASES):
        sys.exit(f"Unknown: {', '.join(unknown)}.\n\n{__doc__}")
    if len(names) == 1:
        print(f"## {names[0]}", flush=True)
        sys.exit(0 if CASES[names[0]]() else f"Missed: {names[0]}.")
    sys.exit(
        max(subprocess.run([sys.executable, "-m", __spec__.name, name]).returncode != 0 for name in names)
    )


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))
