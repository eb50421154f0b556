"""Recognizes a data set that lies in files, and opens LIBSVM files for training.

It runs on the client. LIBSVM files hold their own labels, and perhaps weights and query ids.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import dask

from gpuboost.data import Dataset
from gpuboost.data.adapters.frames import slice_rows
from gpuboost.data.binning.bin_columns import MAX_BIN_COLUMNS
from gpuboost.data.io import file_source, is_files
from gpuboost.data.io.libsvm import LibsvmField, LibsvmSplit, LibsvmTable, libsvm_files, open_libsvm
from gpuboost.data.io.sources import require_no_file_options
from gpuboost.data.roles import ROLE_NAMES, ColumnRoles, expand_group_sizes, require_aligned
from gpuboost.engine.job_size import DataShape
from gpuboost.errors import DataError

_ENTRY_BYTES = 8  # Of a sparse matrix: a value and its column.


def resolve_files(dataset: Dataset) -> Dataset:
    """Return the dataset with any files as a `FileSource`, which holds its options, or a `LibsvmTable`."""
    if not is_files(dataset.source):
        require_no_file_options(dataset)
        return dataset
    source = file_source(dataset.source, dataset.filters, dataset.storage_options)
    dataset = replace(dataset, source=source, filters=None, storage_options=None)
    if not (files := libsvm_files(source)):
        return dataset
    for role in (*ROLE_NAMES, "features"):
        _require_values(getattr(dataset, role), role)
    table = open_libsvm(files)
    if not table.rows:
        raise DataError(f"{source.origin} has no rows.")
    in_files = {role: LibsvmField(role, table.rows) for role in table.roles if getattr(dataset, role) is None}
    return replace(dataset, source=table, **in_files)  # type: ignore[arg-type]


def _require_values(given: Any, role: str) -> None:
    are_names = isinstance(given, list | tuple) and any(isinstance(one, str) for one in given[:1])
    if given is not None and (role == "features" or isinstance(given, str | int) or are_names):
        raise DataError(f"LIBSVM files have no named columns. Leave out {role}={given!r}.")
    if dask.is_dask_collection(given):
        raise DataError(f"With LIBSVM files, the {role} cannot be a Dask collection. Compute it first.")


def with_libsvm_training_width(dataset: Dataset, min_width: int) -> Dataset:
    """Check the width of LIBSVM files, and pad it to that of an initial model."""
    table = dataset.source
    if not isinstance(table, LibsvmTable):
        return dataset
    if table.width > MAX_BIN_COLUMNS:
        raise DataError(
            f"{table.widest_line} has the index {table.width - 1:,}, but the highest that can be trained on "
            f"is {MAX_BIN_COLUMNS - 1:,}. Number the features without gaps, drop rare ones, or hash them "
            "into fewer."
        )
    return replace(dataset, source=replace(table, width=max(table.width, min_width)))


def libsvm_shape(table: LibsvmTable) -> DataShape:
    """Return the files' shape. Their density is judged by the memory that their rows would take."""
    entries = sum(group.nbytes for _, groups in table.files for group in groups) / _ENTRY_BYTES
    return DataShape(table.rows, table.width, min(entries / max(table.rows * table.width, 1), 1.0))


def check_libsvm_arrays(roles: ColumnRoles, arrays: list[Any]) -> list[Any]:
    """Return the arrays with group sizes expanded, having checked that each has a value for each row."""
    if isinstance(roles.group, int) and not isinstance(arrays[roles.group], LibsvmField):
        arrays = expand_group_sizes(roles, arrays)
    for role, position in roles.array_positions.items():
        require_aligned(arrays[0], arrays[position], role)
    return arrays


def libsvm_partitions(splits: Sequence[LibsvmSplit], arrays: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Return a partition for each split: the split, then its rows of each array."""
    partitions, begin = [], 0
    for split in splits:
        end = begin + split.rows
        partitions.append(
            (split, *(one if isinstance(one, LibsvmField) else slice_rows(one, begin, end) for one in arrays))
        )
        begin = end
    return partitions
