"""Predicts for the rows of files, in this process or on reserved workers."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import distributed
import numpy as np
import pyarrow as pa
from distributed import Client

from gpuboost.cluster import (
    Reservation,
    WorkerContext,
    holds_gpus,
    partitions_from_calls,
    reserve_for_job,
    run_job,
    run_with_retries,
)
from gpuboost.data import Dataset
from gpuboost.model.predict import batches
from gpuboost.model.predict.files import Split, open_splits, read_split
from gpuboost.model.predict.inputs import margin_columns
from gpuboost.model.predict.predictor import Predictor
from gpuboost.runtime.cpu.threads import available_cores
from gpuboost.training.executor import device_in_process

_SPLIT_RESULT_BYTES = 1 << 25
_BATCH_RESULT_BYTES = 1 << 26  # For each worker. The caller holds one batch's results at a time.
_KEPT_VALUE_BYTES = 32  # A guess: a string has no fixed size.


@dataclass(frozen=True)
class FilePredictions:
    """The predictions for one split of the files, and the columns that were to be kept."""

    results: np.ndarray
    kept: dict[str, pa.ChunkedArray]  # From CSV they come as strings, which keeps `007` and `NA`.


def predict_files(
    client: Client | None,
    predictor: Predictor,
    path: str | os.PathLike[str],
    n_gpus: int | None,
    keep: Sequence[str] = (),
    encoding: str | None = None,
    base_margin: Sequence[str] = (),
    **request: Any,
) -> Iterator[FilePredictions]:
    """Yield the predictions in row order, a split of the files at a time, with the columns to `keep`."""
    row_bytes = predictor.row_bytes + len(keep) * _KEPT_VALUE_BYTES
    margins = margin_columns(predictor.base_margin_for(base_margin or None))
    opened = open_splits(Dataset(path, encoding=encoding), predictor.schema, margins, keep, n_gpus or 1)
    splits = (smaller for split in opened for smaller in _with_small_results(split, row_bytes))
    predict = partial(_predict_rows, predictor, margins, len(keep))
    read = partial(read_split, len(predictor.schema.features))
    if client is None:
        on_gpu = n_gpus is not None and device_in_process(None, n_gpus, None) == "cuda"
        yield from (predict(on_gpu, available_cores(), read(split)) for split in splits)
        return
    with reserve_for_job(client, n_gpus, None, near=[], resumes=True, **request) as reservation:
        work = partial(_predict_on_rank, partial(predict, holds_gpus(reservation)))
        for batch in _batches(splits, row_bytes, len(reservation.workers)):
            yield from _predict_batch(reservation, work, [partial(read, split) for split in batch])


def _with_small_results(split: Split, row_bytes: int) -> Iterator[Split]:
    """Split further if need be, since leaves or contributions may be many times the size of their rows."""
    if split.rows * row_bytes <= _SPLIT_RESULT_BYTES:
        yield split
        return
    for begin, end in batches.batch_bounds(split.rows, _SPLIT_RESULT_BYTES, row_bytes):
        yield split.slice(begin, end)


def _batches(splits: Iterable[Split], row_bytes: int, workers: int) -> Iterator[list[Split]]:
    batch: list[Split] = []
    filled = 0
    for split in splits:
        batch.append(split)
        filled += split.rows * row_bytes
        if filled >= workers * _BATCH_RESULT_BYTES and len(batch) % workers == 0:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch


def _predict_batch(
    reservation: Reservation,
    work: Callable[[WorkerContext], dict[int, FilePredictions]],
    batch: Sequence[Callable[[], Any]],
) -> list[FilePredictions]:
    """Predict one batch of splits. A fault or a preemption costs only the batch that was under way."""
    partitions = partitions_from_calls(batch)
    done = run_with_retries(
        reservation, lambda attempt: run_job(reservation, work, [partitions]), lambda: 0, None
    )
    by_split = {index: results for of_rank in done.results for index, results in of_rank.items()}
    return [by_split[index] for index in range(len(batch))]


def _predict_on_rank(
    predict: Callable[[int, Any], FilePredictions], rank: WorkerContext
) -> dict[int, FilePredictions]:
    return {index: predict(rank.threads, table) for index, table in rank.inputs[0]}


def _predict_rows(
    predictor: Predictor, margins: Sequence[str], kept: int, on_gpu: bool, threads: int, rows: Any
) -> FilePredictions:
    predict = replace(predictor, device="cuda" if on_gpu else "cpu")
    if not isinstance(rows, pa.Table):
        return FilePredictions(predict(rows, threads), {})
    width = rows.num_columns - kept
    results = predict(rows.select(range(width)), threads, margins or None, distributed.warn)
    return FilePredictions(results, dict(zip(rows.column_names[width:], rows.columns[width:], strict=True)))
