"""Predicts for the rows of files, in this process or on reserved workers."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from distributed import Client

from gpuboost.cluster import (
    RankContext,
    holds_gpus,
    partitions_from_calls,
    persevere,
    reserve_for_job,
    run_job,
)
from gpuboost.data.files import Part, Wanted, open_table
from gpuboost.data.files.csv.forms import MISSING
from gpuboost.data.schema import Schema
from gpuboost.data.tables import require_columns
from gpuboost.model.inputs import moved_to
from gpuboost.model.predictor import Predictor
from gpuboost.runtime.arrays import to_host
from gpuboost.runtime.threads import available_cores
from gpuboost.training.devices import device_in_process


@dataclass(frozen=True)
class Predicted:
    """For the rows of one part of the files."""

    results: np.ndarray
    kept: dict[str, pa.ChunkedArray]  # From CSV they come as text, which keeps `007` and `NA`.


def predict_files(
    client: Client | None,
    predictor: Predictor,
    path: str | os.PathLike[str],
    n_gpus: int | None,
    keep: Sequence[str] = (),
    **request: Any,
) -> Iterator[Predicted]:
    """Yield the predictions in row order, a part of the files at a time, with the columns to `keep`."""
    parts = _open_parts(path, predictor.schema, keep, n_gpus or 1)
    predict = partial(_predict_table, predictor, len(keep))
    if client is None:
        on_gpu = n_gpus is not None and device_in_process(None, n_gpus, None) == "cuda"
        yield from (predict(on_gpu, available_cores(), part()) for part in parts)
        return
    partitions = partitions_from_calls(parts)
    with reserve_for_job(client, n_gpus, None, near=[], resumes=True, **request) as held:
        work = partial(_predict_on_rank, partial(predict, holds_gpus(held)))
        done = persevere(held, lambda attempt: run_job(held, work, [partitions]), lambda: 0, None)
    by_part = {index: results for of_rank in done.results for index, results in of_rank.items()}
    yield from (by_part[index] for index in range(len(parts)))


def _open_parts(path: str | os.PathLike[str], schema: Schema, keep: Sequence[str], count: int) -> list[Part]:
    """Each part reads the features, then the columns to keep, which may be among them."""
    texts = schema.texts
    table = open_table(
        path,
        columns=[*schema.names, *keep] if schema.has_names else None,
        min_parts=count,
        text_columns={*texts, *(set(keep) - set(schema.names))} if schema.has_names else (),
        keep_empty_rows=True,
        defer_refusals=not schema.has_names,
    )
    require_columns(keep, table.names)
    features = schema.names if schema.has_names else list(table.names)
    if len(features) > len(schema.names):  # Columns go by position, so an id must be set aside.
        features = [name for name in features if name not in keep]
    wanted = [*(Wanted.of(name, texts) for name in features), *(Wanted.text(name, MISSING) for name in keep)]
    return [part.choosing(wanted) for part in table.parts]


def _predict_on_rank(
    predict: Callable[[int, pa.Table], Predicted], rank: RankContext
) -> dict[int, Predicted]:
    return {index: predict(rank.threads, table) for index, table in rank.inputs[0]}


def _predict_table(predictor: Predictor, kept: int, on_gpu: bool, threads: int, table: pa.Table) -> Predicted:
    width = table.num_columns - kept
    values = predictor.schema.read(table.select(range(width)))
    values = moved_to("cuda" if on_gpu else "cpu", values)
    copies = dict(zip(table.column_names[width:], table.columns[width:], strict=True))
    return Predicted(to_host(predictor.from_encoded(values, threads)), copies)
