"""The `data` of `Reservation.run` as partitions, which are divided among the ranks as `train`'s are."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask

from gpuboost.cluster.partitions.align import partitions_of
from gpuboost.cluster.partitions.graph import Partitions, partitions_from_calls, partitions_from_values
from gpuboost.cluster.partitions.shards import shard_bounds, shard_splits
from gpuboost.data.adapters.frames import collect_lazy, is_frame, row_count, slice_rows
from gpuboost.data.adapters.sparse import checked_csr, is_sparse
from gpuboost.data.io import TableSplit, open_table
from gpuboost.data.io.lazy_parquet import refuse_tables_read_by_dask
from gpuboost.data.io.libsvm import LibsvmSplit, libsvm_files, open_libsvm
from gpuboost.errors import DataError


def open_partitions(data: Any, capacities: Sequence[int]) -> Partitions:
    """Return partitions that are each a tuple: of a block of every item of a tuple, or else of one block."""
    if isinstance(data, str | os.PathLike):
        return _of_files(data, capacities)
    items = [collect_lazy(item) for item in (data if isinstance(data, tuple) else [data])]
    if not items or any(map(dask.is_dask_collection, items)):
        for item in items:
            refuse_tables_read_by_dask(item)
        return partitions_of(*items)
    return _of_memory(items, capacities)


def _of_files(path: str | os.PathLike[str], capacities: Sequence[int]) -> Partitions:
    splits: list[TableSplit | LibsvmSplit]
    if files := libsvm_files(path):
        splits = list(open_libsvm(files).splits(len(capacities)))
    else:
        splits = list(open_table(path, min_splits=len(capacities)).splits)
    shards, ranks = shard_splits(splits, capacities)
    return replace(partitions_from_calls([partial(_read, split) for split in shards]), assigned_ranks=ranks)


def _read(split: TableSplit | LibsvmSplit) -> tuple[Any]:
    return (split.read() if isinstance(split, LibsvmSplit) else split().to_pandas(),)


def _of_memory(items: Sequence[Any], capacities: Sequence[int]) -> Partitions:
    for item in items:
        if not (is_frame(item) or len(getattr(item, "shape", ())) > 0):
            raise DataError(
                "data must be a Dask collection, a frame, an array, a tuple of those, or one path or glob; "
                f"got a {type(item).__name__}."
            )
    if len(lengths := {row_count(item) for item in items}) > 1:
        raise DataError(f"The items of data must have the same number of rows; got {sorted(lengths)}.")
    items = [checked_csr(item) if is_sparse(item) and item.ndim == 2 else item for item in items]
    bounds = dict(enumerate(shard_bounds(lengths.pop(), capacities)))
    ranks = [rank for rank, (begin, end) in bounds.items() if begin < end]
    slices = [tuple(slice_rows(item, *bounds[rank]) for item in items) for rank in ranks]
    return replace(partitions_from_values(slices), assigned_ranks=ranks)
