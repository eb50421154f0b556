"""Lazy prediction for Dask collections, with a task for each partition.

This module is imported only when a Dask collection is passed.
"""

import math
import uuid
from importlib import import_module
from numbers import Real
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd

from gpuboost.data.adapters.frames import column_names, select_columns
from gpuboost.data.adapters.sparse import is_sparse
from gpuboost.data.schema import Schema
from gpuboost.errors import DataError, GPUBoostError
from gpuboost.model.predict.inputs import (
    encode,
    margin_columns,
    read_base_margin,
    read_features,
    require_margin_columns,
)
from gpuboost.model.predict.predictor import Predictor
from gpuboost.model.stored_form import ExtraColumns
from gpuboost.runtime.arrays import Array, to_host
from gpuboost.runtime.cuda.launch import why_no_gpu

# Dask already runs a task on every thread.
_THREADS = 1


def predict_lazily(collection: Any, predictor: Predictor, base_margin: Any = None) -> Any:
    """Return the predictions for a Dask frame or array, as a collection of the same kind."""
    shared = _as_task(predictor)
    if isinstance(collection, dd.DataFrame):
        return _predict_for_frame(collection, predictor, shared, base_margin)
    return _predict_for_array(_in_whole_rows(collection), predictor, shared, base_margin)


def encode_lazily(collection: Any, schema: Schema, extra: ExtraColumns) -> Any:
    """Return `Model.encode` of a Dask frame or array, as a collection of the same kind."""
    shared = _as_task(schema), _as_task(extra)
    if isinstance(collection, dd.DataFrame):
        frame = _narrowed(collection, schema, [])
        return frame.map_partitions(encode, *shared, meta=encode(frame._meta, schema, extra))
    array = _in_whole_rows(collection)
    meta = encode(_no_rows(array), schema, extra)
    if is_sparse(array._meta):
        meta = array._meta.tocsr().astype(meta.dtype)
    return array.map_blocks(encode, *shared, meta=meta)


def _as_task(value: Predictor | Schema | ExtraColumns) -> Any:
    """Wrap a value as a task, so that it is sent once to each worker and Dask does not search its fields.

    If it were scattered, it would be lost with its worker, and would tie the result to one client.
    """
    return dask.delayed(value, name=f"gpuboost-model-{uuid.uuid4().hex}", traverse=False)


def _predict_for_frame(frame: Any, predictor: Predictor, shared: Any, base_margin: Any) -> Any:
    if names := margin_columns(base_margin):
        require_margin_columns(names, column_names(frame))
    frame = _narrowed(frame, predictor.schema, names)
    is_partitioned = not (names or isinstance(base_margin, Real | None))
    margins = _aligned_with_frame(base_margin, frame) if is_partitioned else base_margin
    _check(predictor, frame._meta, margins._meta if is_partitioned else margins)
    meta = _like(frame._meta, np.empty((0, *predictor.row_shape), predictor.dtype), predictor)
    if is_partitioned:
        return frame.map_partitions(_predict_partition, shared, margins, meta=meta)
    return frame.map_partitions(_predict_partition, shared, base_margin=margins, meta=meta)


def _predict_for_array(array: Any, predictor: Predictor, shared: Any, base_margin: Any) -> Any:
    is_chunked = not isinstance(base_margin, Real | None)
    margins = _aligned_with_array(base_margin, array) if is_chunked else base_margin
    _check(predictor, _no_rows(array), _no_rows(margins) if is_chunked else margins)
    new_axes = dict(zip("abc", predictor.row_shape, strict=False))
    like = np.empty(0) if predictor.dtype == object else _no_rows(array)  # A GPU cannot hold text.
    return da.blockwise(
        _predict_block,
        ("i", *new_axes),
        *(array, "ij", shared, None, margins, "ik" if is_chunked else None),
        new_axes=new_axes,
        align_arrays=False,
        concatenate=True,
        meta=np.empty_like(like, predictor.dtype, shape=(0,) * (1 + len(new_axes))),
    )


def _check(predictor: Predictor, no_rows: Any, no_margins: Any) -> None:
    """Raise now the errors that every partition would. The caller need not have the workers' GPU."""
    read_base_margin(no_margins, no_rows, 0, predictor.model_data.ensemble.outputs)
    read_features(no_rows, predictor.model_data, margin_columns(no_margins))


def _narrowed(frame: Any, schema: Schema, others: list[str]) -> Any:
    return select_columns(frame, list(dict.fromkeys(schema.names + others))) if schema.has_names else frame


def _aligned_with_frame(margins: Any, frame: Any) -> Any:
    if not isinstance(margins, dd.Series | dd.DataFrame):
        raise DataError(
            "For a Dask frame, base_margin must name its columns, or be a Dask series or frame with "
            f"its index; got a {type(margins).__name__}."
        )
    if margins.known_divisions and frame.known_divisions and margins.divisions != frame.divisions:
        if all(margins.divisions[end] == frame.divisions[end] for end in (0, -1)):
            return margins.repartition(divisions=frame.divisions)
    elif margins.npartitions == frame.npartitions:
        return margins
    raise DataError("base_margin is not partitioned as the rows are. Make it a column, and pass its name.")


def _aligned_with_array(margins: Any, array: Any) -> Any:
    if margin_columns(margins) or isinstance(margins, dd.Series | dd.DataFrame):
        raise DataError("For a Dask array, base_margin must be an array too.")
    margins = da.asarray(margins)
    if margins.ndim not in (1, 2):
        raise DataError(f"base_margin must have one or two dimensions; it has {margins.ndim}.")
    margins = _in_whole_rows(margins[:, None] if margins.ndim == 1 else margins)
    if margins.shape[0] == array.shape[0]:
        return margins.rechunk({0: array.chunks[0]})
    if math.isnan(margins.shape[0] + array.shape[0]) and margins.numblocks[0] == array.numblocks[0]:
        return margins
    raise DataError(
        f"base_margin has {margins.shape[0]:,} rows in {margins.numblocks[0]} chunks, and the features have "
        f"{array.shape[0]:,} in {array.numblocks[0]}. Give both the same rows."
    )


def _in_whole_rows(array: Any) -> Any:
    if not isinstance(array, da.Array) or array.ndim != 2:
        raise DataError("A Dask collection of features must be a DataFrame or a 2-D array.")
    return array.rechunk({1: -1}) if len(array.chunks[1]) > 1 else array


def _no_rows(array: Any) -> Any:
    meta = array._meta
    return np.empty_like(meta.tocsr().data if is_sparse(meta) else meta, shape=(0, array.shape[1]))


def _predict_block(block: Any, predictor: Predictor, base_margin: Any) -> Any:
    if predictor.device == "cuda" and (reason := why_no_gpu()):
        raise GPUBoostError(
            f'A partition with device="cuda" was given to a worker that has no GPU to use: {reason}. '
            "Compute it inside `with gpuboost.reserve(client, n_gpus=...):`, which keeps its tasks on GPU "
            "workers, or leave `device` out."
        )
    return predictor(block, _THREADS, base_margin, distributed.warn)  # Which tells the client too.


def _predict_partition(partition: Any, predictor: Predictor, base_margin: Any) -> Any:
    return _like(partition, _predict_block(partition, predictor, base_margin), predictor)


def _like(partition: Any, results: Array, predictor: Predictor) -> Any:
    """Return the results as a series or frame of the partition's library, with its index."""
    if isinstance(partition, pd.DataFrame):
        library, results = pd, to_host(results)
    else:
        library = import_module("cudf")
    dtype, columns = "str" if results.dtype == object else None, predictor.columns
    if columns is None:
        return library.Series(results, index=partition.index, name="prediction", dtype=dtype)
    table = results.reshape(len(results), len(columns))
    return library.DataFrame(table, index=partition.index, columns=list(columns), dtype=dtype)
