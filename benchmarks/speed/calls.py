"""Whole calls of `train` on dask-cuda workers, beside `xgboost.dask`."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from dask.system import CPU_COUNT
from distributed import Client, wait

from benchmarks.shapes import PLAIN, REPEATS, ROUNDS, Shape, loss_of, make_rows
from benchmarks.speed.reporting import apart, failed, gpu_count, is_as_good, print_header, print_row

HIGGS, SMALL = PLAIN["higgs"], Shape(10_000, 28, "binary:logistic")
PARTITIONS = 8
ON_GPU, FROM_PARQUET, ONE_ROUND = "higgs, on the GPU", "higgs, from Parquet", "One round on 10,000 rows"
MIN_SPEEDUPS, MAX_ONE_ROUND_SECONDS, MAX_FIRST_JOB_SECONDS = {ON_GPU: 4, FROM_PARQUET: 2}, 0.2, 5
_CACHES = ("XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR")

Margins = Callable[[Any], Any]
Timing = tuple[float, float]  # Seconds, and the held-out loss.


def compare(gpus: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        apart(_write_files, Path(folder), gpus)
        ours, theirs = (apart(measure, system, Path(folder), gpus) for system in (GPUBoost, XGBoost))
    header = "Seconds: xgboost.dask", "gpuboost", "Times as fast", "Held-out loss: xgboost.dask", "gpuboost"
    print_header(f"Call, on {gpu_count(gpus)}", *header)
    for name, (seconds, loss) in ours.items():
        other, other_loss = theirs[name]
        print_row(
            name,
            f"{other:.3f}",
            f"{seconds:.3f}",
            f"{other / seconds:.1f}",
            f"{other_loss:.4f}",
            f"{loss:.4f}",
        )
    checks = {name: theirs[name][0] / ours[name][0] >= minimum for name, minimum in MIN_SPEEDUPS.items()}
    checks |= {f"loss of {name}": is_as_good(ours[name][1], theirs[name][1]) for name in ours}
    return failed("call", checks | {ONE_ROUND: ours[ONE_ROUND][0] <= MAX_ONE_ROUND_SECONDS})


def time_first_job(gpus: int) -> list[str]:
    seconds = statistics.median(apart(first_job, gpus) for _ in range(REPEATS))
    print(f"\nThe first job, with nothing compiled: {seconds:.1f} s.")
    return failed("first job", {"time": seconds <= MAX_FIRST_JOB_SECONDS})


class GPUBoost:
    """Makes the timed calls with gpuboost."""

    def __init__(self, client: Client, gpus: int) -> None:
        self._client, self._gpus = client, gpus

    def on_arrays(self, values: Any, label: Any, rounds: int) -> Margins:
        return self._train((values, label), rounds)

    def on_files(self, folder: Path, rounds: int) -> Margins:
        return self._train(str(folder), rounds, label="label")

    def _train(self, data: Any, rounds: int, **options: Any) -> Margins:
        import gpuboost as gb

        options |= {"params": HIGGS.all_params, "num_boost_round": rounds, "progress": False}
        model = gb.train(self._client, data, n_gpus=self._gpus, **options)
        return lambda rows: model.predict(rows, "margin")


class XGBoost:
    """Makes the timed calls with `xgboost.dask`."""

    def __init__(self, client: Client, gpus: int) -> None:
        self._client, self._gpus = client, gpus

    def on_arrays(self, values: Any, label: Any, rounds: int) -> Margins:
        import xgboost
        import xgboost.dask

        local = xgboost.collective.Config(tracker_host_ip="127.0.0.1")
        with xgboost.config_context(use_cuda_async_pool=True):
            binned = xgboost.dask.DaskQuantileDMatrix(self._client, values, label)
            model = xgboost.dask.train(self._client, HIGGS.all_params, binned, rounds, coll_cfg=local)[
                "booster"
            ]
        return lambda rows: model.inplace_predict(rows, predict_type="margin")

    def on_files(self, folder: Path, rounds: int) -> Margins:
        """Dask's own reader would decode on one core, and XGBoost would bin its frames on the CPU."""
        import cupy

        meta, threads = cupy.empty((0, 0), cupy.float32), max(CPU_COUNT // self._gpus, 1)
        parts = (dask.delayed(_read_onto_gpu)(path, threads) for path in sorted(folder.iterdir()))
        rows = [da.from_delayed(part, (np.nan, HIGGS.features + 1), meta=meta) for part in parts]
        rows = da.concatenate(rows, allow_unknown_chunksizes=True).persist()
        return self.on_arrays(rows[:, :-1], rows[:, -1], rounds)


def measure(system: type[GPUBoost | XGBoost], folder: Path, gpus: int) -> dict[str, Timing]:
    with _cluster(gpus) as client:
        trainer = system(client, gpus)
        small, large = (_on_workers(shape, gpus) for shape in (SMALL, HIGGS))
        trainer.on_arrays(*small, 2)  # Loads the kernels.
        return {
            ONE_ROUND: _timed(lambda: trainer.on_arrays(*small, 1), SMALL),
            ON_GPU: _timed(lambda: trainer.on_arrays(*large, ROUNDS), HIGGS),
            FROM_PARQUET: _timed(lambda: trainer.on_files(folder, ROUNDS), HIGGS),
        }


def first_job(gpus: int) -> float:
    """100 rounds on a frame of the fraud shape, on workers that have just started."""
    frame = _as_frame(PLAIN["fraud"])
    with tempfile.TemporaryDirectory() as empty:
        os.environ |= dict.fromkeys(_CACHES, empty)
        with _cluster(gpus) as client:
            start = time.perf_counter()
            import gpuboost as gb

            gb.train(client, frame, n_gpus=gpus, label="label", params=HIGGS.all_params, progress=False)
            return time.perf_counter() - start


@contextmanager
def _cluster(gpus: int) -> Iterator[Client]:
    from dask_cuda import LocalCUDACluster

    with (
        LocalCUDACluster(n_workers=gpus, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        yield client


def _timed(train: Callable[[], Margins], shape: Shape) -> Timing:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        margins = train()
        times.append(time.perf_counter() - start)
    values, label = (rows[shape.rows :] for rows in make_rows(shape))
    return statistics.median(times), loss_of(margins(values), label, shape.objective)


def _on_workers(shape: Shape, gpus: int) -> list[Any]:
    """The features and the label, in partitions on the GPUs."""
    import cupy

    meta, step = cupy.empty((0, 0), cupy.float32), shape.rows // (PARTITIONS * gpus)
    chunks = da.core.normalize_chunks((step, -1), (shape.rows, shape.features + 1))
    rows = da.map_blocks(_partition, shape, step, chunks=chunks, meta=meta)
    arrays = [part.map_blocks(cupy.ascontiguousarray) for part in (rows[:, :-1], rows[:, -1])]
    arrays = Client.current().persist(arrays)
    wait(arrays)
    return arrays


def _partition(shape: Shape, step: int, block_id: tuple[int, int]) -> Any:
    import cupy

    own = slice(block_id[0] * step, min((block_id[0] + 1) * step, shape.rows))
    return cupy.column_stack([rows[own] for rows in make_rows(shape)])


def _read_onto_gpu(path: Path, threads: int) -> Any:
    import cupy

    pa.set_cpu_count(threads)
    columns = pq.read_table(path).columns
    return cupy.stack([cupy.asarray(column.to_numpy()) for column in columns], axis=1)


def _as_frame(shape: Shape) -> pd.DataFrame:
    values, label = (rows[: shape.rows].get() for rows in make_rows(shape))
    return pd.DataFrame(values).add_prefix("f").assign(label=label)


def _write_files(folder: Path, gpus: int) -> None:
    dd.from_pandas(_as_frame(HIGGS), PARTITIONS * gpus).to_parquet(folder, write_index=False)
