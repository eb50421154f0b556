"""Predicts for the rows of files, in this process or on reserved workers."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from distributed import Client

from gpuboost.cluster import RankContext, holds_gpus, partitions_from_calls, reserve_for_job, run_job
from gpuboost.data.files import open_table
from gpuboost.data.files.csv.forms import MISSING
from gpuboost.errors import GPUBoostError
from gpuboost.model.predictor import Predictor
from gpuboost.runtime.arrays import to_host
from gpuboost.runtime.cuda import why_no_gpu
from gpuboost.runtime.threads import available_cores
from gpuboost.training.devices import device_in_process


def predict_files(
    client: Client | None,
    predictor: Predictor,
    path: str | os.PathLike[str],
    n_gpus: int | None,
    **request: Any,
) -> Iterator[np.ndarray]:
    """Yield the predictions in row order, a part of the files at a time."""
    schema = predictor.schema
    texts = {
        feature.name: known
        for feature in schema.features
        if (known := [category for category in feature.categories if isinstance(category, str)])
    }
    columns = schema.names if schema.has_names else None
    parts = open_table(
        path, columns=columns, min_parts=n_gpus or 1, text_columns=texts, keep_empty_rows=True
    ).parts
    if client is None:
        on_gpu = n_gpus is not None and device_in_process(None, n_gpus, None) == "cuda"
        yield from (_predict_table(predictor, on_gpu, available_cores(), part()) for part in parts)
        return
    partitions = partitions_from_calls(parts)
    with reserve_for_job(client, n_gpus, None, near=[], **request) as held:
        done = run_job(held, partial(_predict_on_rank, predictor, holds_gpus(held)), [partitions])
    by_part = {index: results for of_rank in done.results for index, results in of_rank.items()}
    yield from (by_part[index] for index in range(len(parts)))


def read_verbatim(path: str | os.PathLike[str], columns: Sequence[str]) -> pa.Table:
    """The rows that `predict_files` sees. From CSV they come as text, which keeps `007` and `NA`."""
    table = open_table(
        path, columns=columns, text_columns=dict.fromkeys(columns, MISSING), keep_empty_rows=True
    )
    return pa.concat_tables(part() for part in table.parts)


def _predict_on_rank(predictor: Predictor, on_gpu: bool, rank: RankContext) -> dict[int, np.ndarray]:
    return {index: _predict_table(predictor, on_gpu, rank.threads, table) for index, table in rank.inputs[0]}


def _predict_table(predictor: Predictor, on_gpu: bool, threads: int, table: pa.Table) -> np.ndarray:
    values = predictor.schema.read(table)
    if on_gpu:
        if obstacle := why_no_gpu():
            raise GPUBoostError(f"Cannot predict on a GPU here: {obstacle}.")
        import cupy

        values = cupy.asarray(values)
    return to_host(predictor.from_encoded(values, threads))
