"""Applies a model to a Dask collection, partition by partition. Imported only when given one."""

import uuid
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd

from gpuboost.data.schema import Schema
from gpuboost.data.tables import select_columns
from gpuboost.errors import DataError
from gpuboost.model.encoding import encode
from gpuboost.model.predictor import Predictor
from gpuboost.runtime.arrays import to_host

# Dask already runs a task on every thread.
_THREADS = 1


def predict_lazily(collection: Any, predictor: Predictor) -> Any:
    # As a task of its own, the model travels once to each worker, not once a partition.
    shared = dask.delayed(predictor, name=f"gpuboost-model-{uuid.uuid4().hex}", traverse=False)
    if isinstance(collection, dd.DataFrame):
        frame = _only_features(collection, predictor.schema)
        return frame.map_partitions(_predict_frame, shared, meta=_predict_frame(frame._meta, predictor))
    array = _in_whole_rows(collection)
    meta = predictor(_no_rows(array), _THREADS)
    if predictor.columns is None:
        return array.map_blocks(_predict_array, shared, drop_axis=1, meta=meta)
    return array.map_blocks(
        _predict_array, shared, chunks=(array.chunks[0], (len(predictor.columns),)), meta=meta
    )


def encode_lazily(collection: Any, schema: Schema) -> Any:
    if isinstance(collection, dd.DataFrame):
        frame = _only_features(collection, schema)
        return frame.map_partitions(encode, schema, meta=encode(frame._meta, schema))
    array = _in_whole_rows(collection)
    return array.map_blocks(encode, schema=schema, meta=encode(_no_rows(array), schema))


def _only_features(frame: Any, schema: Schema) -> Any:
    return select_columns(frame, schema.names) if schema.has_names else frame


def _in_whole_rows(array: Any) -> Any:
    if not isinstance(array, da.Array) or array.ndim != 2:
        raise DataError("A Dask collection of features must be a DataFrame or a 2-D array.")
    return array.rechunk({1: -1}) if len(array.chunks[1]) > 1 else array


def _no_rows(array: Any) -> Any:
    return np.empty_like(array._meta, shape=(0, array.shape[1]))


def _predict_array(block: Any, predictor: Predictor) -> Any:
    return predictor(block, _THREADS)


def _predict_frame(partition: Any, predictor: Predictor) -> pd.DataFrame | pd.Series:
    results, index = to_host(predictor(partition, _THREADS)), partition.index
    index = index if isinstance(index, pd.Index) else index.to_pandas()
    if predictor.columns is None:
        return pd.Series(
            results, index=index, name="prediction", dtype="str" if results.dtype == object else None
        )
    return pd.DataFrame(results, index=index, columns=list(predictor.columns))
