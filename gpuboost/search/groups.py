"""Reads the argument `groups`, which names the rows that must stay together in one fold."""

from dataclasses import replace
from typing import Any

import dask
import numpy as np
import pyarrow as pa

from gpuboost.data import Dataset
from gpuboost.data.adapters.frames import column_names, is_frame, match_columns, select_columns
from gpuboost.data.io import is_files, open_table
from gpuboost.data.roles import require_aligned, resolve_roles
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import to_host
from gpuboost.training.inputs import Datasets


def read_groups(datasets: Datasets, groups: Any) -> tuple[Datasets, np.ndarray | None]:
    """Return the datasets without any column that `groups` names, and each row's group as a number from 0.

    A Dask collection is computed now, as later the search may hold all workers.
    """
    if groups is None:
        return datasets, None
    training = datasets.all[0]
    if isinstance(groups, str):
        training, groups = _take_column(training, groups)
    elif not (dask.is_dask_collection(groups) or hasattr(groups, "__len__")):
        raise DataError(f"groups must be a column's name, or a value for each row; got {groups!r}.")
    elif is_frame(training.source) and not any(map(dask.is_dask_collection, (training.source, groups))):
        require_aligned(training.source, groups, "groups")
    return replace(datasets, all=(training, *datasets.all[1:])), _numbered(groups)


def _take_column(dataset: Dataset, name: str) -> tuple[Dataset, Any]:
    source = dataset.source
    if is_files(source):
        present = list(open_table(source, encoding=dataset.encoding, defer_errors=True).names)
        name = match_columns([name], present)[name]
        table = open_table(source, columns=[name], encoding=dataset.encoding, text_columns=[name])
        values = pa.concat_tables([split() for split in table.splits])
    elif is_frame(frame := getattr(source, "_meta", source)):
        present = column_names(frame)
        name = match_columns([name], present)[name]
        values = select_columns(source, [name])
    else:
        raise DataError(f"The data has no column named {name!r}. Pass groups as a value for each row.")
    taken = {name, *match_columns(resolve_roles(dataset)[0].named_columns, present).values()}
    return replace(dataset, features=dataset.features or [one for one in present if one not in taken]), values


def _numbered(groups: Any) -> np.ndarray:
    import pandas as pd

    groups = groups.compute() if dask.is_dask_collection(groups) else groups
    groups = groups.to_pandas() if hasattr(groups, "to_pandas") else groups
    values = np.asarray(to_host(groups) if hasattr(groups, "__cuda_array_interface__") else groups)
    if values.shape[1:] not in ((), (1,)):
        raise DataError(f"groups must have one value a row; its shape is {values.shape}.")
    numbers = pd.factorize(values.ravel())[0]
    if missing := int((numbers < 0).sum()):
        raise DataError(f"groups is missing in {missing:,} rows. Drop or fill them.")
    return numbers
