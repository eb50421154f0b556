"""Lists the files of a PyArrow dataset, with its schema, its partition values and any filter on it."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
from fsspec.implementations.local import LocalFileSystem

from gpuboost.data.adapters.columns import names_without_index, value_type
from gpuboost.data.io.files import InputFile, from_arrow
from gpuboost.data.io.listing import DeclaredColumn, ListedFile, Listing
from gpuboost.data.io.table_formats import refuse_table_formats
from gpuboost.errors import DataError


@dataclass(frozen=True, repr=False)
class ArrowDataset:
    """The Parquet fragments of a dataset."""

    fragments: Sequence[Any]
    files: Sequence[InputFile]  # Of each fragment.
    schema: pa.Schema

    def __repr__(self) -> str:
        return f"the dataset of {self.files[0]}"

    def list(self) -> Listing:
        columns = [
            DeclaredColumn(name=field.name, type=field.type, stored_names=(field.name,))
            for field in self.schema
        ]
        files = [
            ListedFile(file, self._partition(fragment), live_rows=partial(_rows_of_fragment, fragment, file))
            for fragment, file in zip(self.fragments, self.files, strict=True)
        ]
        return Listing(files, self.files[0], columns, selected=names_without_index(self.schema))

    def contents_key(self) -> Any:
        return str(self.schema), [
            (file.contents_key(), str(fragment.partition_expression), _row_group_ids(fragment, file))
            for fragment, file in zip(self.fragments, self.files, strict=True)
        ]

    def _partition(self, fragment: Any) -> dict[str, pa.Scalar]:
        from pyarrow.dataset import get_partition_keys

        return {
            name: pa.scalar(value).cast(value_type(self.schema.field(name).type))
            for name, value in get_partition_keys(fragment.partition_expression).items()
            if name in self.schema.names
        }


def open_arrow_dataset(dataset: Any) -> tuple[ArrowDataset, pc.Expression | None]:
    """Return a dataset's files, and the filter that `Dataset.filter` has attached to it."""
    import pyarrow.dataset as ds

    if not isinstance(dataset, ds.FileSystemDataset) or not isinstance(dataset.format, ds.ParquetFileFormat):
        raise DataError(
            f"Of PyArrow's datasets, only those of Parquet files are read, and this {type(dataset).__name__} "
            "is not one. Pass its paths, or its `to_table()`."
        )
    # PyArrow has no public way to see the filter, or the fragments of a filtered dataset.
    fragments, options = list(dataset._get_fragments(None)), dataset._scan_options
    if options.keys() - {"filter"} or not fragments or dataset.filesystem is None:
        raise DataError("The dataset has no files, or has options besides a filter. Pass its `to_table()`.")
    arrow_fs, paths = dataset.filesystem, [one.path for one in fragments]
    while isinstance(arrow_fs, pyarrow.fs.SubTreeFileSystem):  # A table's log may lie above its base.
        arrow_fs, paths = (
            arrow_fs.base_fs,
            [posixpath.join(arrow_fs.base_path, path.lstrip("/")) for path in paths],
        )
    if isinstance(fs := from_arrow(arrow_fs), LocalFileSystem):
        paths = list(map(os.path.abspath, paths))
    # A dataset of a table's folder has its dead files too. One that deltalake made has only the live ones.
    is_from_log = type(getattr(dataset.filesystem, "handler", None)).__name__ == "DeltaStorageHandler"
    if not is_from_log:
        refuse_table_formats(fs, posixpath.commonpath([posixpath.dirname(one) for one in paths]), paths)
    files = [InputFile(fs, path) for path in paths]
    return ArrowDataset(fragments, files, dataset.schema), options.get("filter")


def _row_group_ids(fragment: Any, file: InputFile) -> list[int]:
    with file.errors():
        return [group.id for group in fragment.row_groups]


def _rows_of_fragment(fragment: Any, file: InputFile, lengths: Sequence[int]) -> np.ndarray | None:
    """A fragment may be only some of its file's row groups."""
    is_included = np.isin(np.arange(len(lengths)), _row_group_ids(fragment, file))
    return None if is_included.all() else np.repeat(is_included, lengths)
