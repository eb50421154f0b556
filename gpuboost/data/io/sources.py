"""Recognizes the data that lies in files: paths, Delta and Iceberg tables, and PyArrow's datasets."""

import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc

from gpuboost.data.dataset import Dataset
from gpuboost.data.diagnostics import format_list
from gpuboost.data.io.arrow_dataset import open_arrow_dataset
from gpuboost.data.io.delta import open_delta_object, open_delta_path
from gpuboost.data.io.files import InputFile, list_files
from gpuboost.data.io.filters import both, parse_filters
from gpuboost.data.io.iceberg import METADATA_SUFFIX, VERSION_HINT, open_iceberg_object, open_iceberg_path
from gpuboost.data.io.listing import ListedFile, Listing, Origin
from gpuboost.errors import DataError
from gpuboost.runtime.storage import is_http, redact, resolve, storage_errors

# A library's module, its classes, and what opens one. Whoever holds such an object has imported the module.
_OBJECTS = (
    ("deltalake", ("DeltaTable",), open_delta_object),
    ("pyiceberg.table", ("Table", "DataScan"), open_iceberg_object),
    ("pyarrow.dataset", ("Dataset", "Scanner"), open_arrow_dataset),
)


@dataclass(frozen=True)
class FileSource:
    """Files that are yet to be listed, and a filter on their rows. A table's version is already fixed."""

    origin: Origin
    filter: pc.Expression | None = None


@dataclass(frozen=True, repr=False)
class Paths:
    """Files, folders and globs, whose rows follow each other."""

    paths: tuple[str, ...]
    options: Mapping[str, Any] | None

    def __repr__(self) -> str:
        shown = [redact(path) for path in self.paths]
        return shown[0] if len(shown) == 1 else format_list(shown, 3)

    def list(self) -> Listing:
        files = each_once([file for path in self.paths for file in list_files(path, self.options)])
        return Listing([ListedFile(file) for file in files], files[0])

    def contents_key(self) -> Any:
        return [one.file.contents_key() for one in self.list().files]


def paths_in(data: Any) -> list[str]:
    """Return the paths if the data is one or a list of them, and otherwise none."""
    items = data if isinstance(data, list) else [data]
    return list(map(os.fspath, items)) if all(isinstance(one, str | os.PathLike) for one in items) else []


def is_files(data: Any) -> bool:
    """Whether the data lies in files, so that `file_source` takes it."""
    return isinstance(data, FileSource) or bool(paths_in(data)) or _opener_of(data) is not None


def file_source(data: Any, filters: Any = None, storage_options: Any = None) -> FileSource:
    """Return the source of data that `is_files`. Of a table, it reads the log to fix the version."""
    expression = parse_filters(filters)
    if not isinstance(storage_options, Mapping | None):
        raise DataError(f"storage_options must be a dict; got a {type(storage_options).__name__}.")
    if paths := paths_in(data):
        options = dict(storage_options) if storage_options else None
        table = _table_at(paths[0], options) if len(paths) == 1 else None
        return FileSource(table or Paths(tuple(paths), options), expression)
    if storage_options:
        raise DataError("storage_options is for paths. A table or a dataset has its own, so leave it out.")
    if isinstance(data, FileSource):
        return FileSource(data.origin, both(data.filter, expression))
    origin, attached = _opener_of(data)(data)
    return FileSource(origin, both(attached, expression))


def require_no_file_options(dataset: Dataset) -> None:
    """Raise if a dataset whose rows are not in files has a filter or storage options."""
    if parse_filters(dataset.filters) is not None:
        raise DataError(
            f"filters needs Parquet files or a table, but the data is a {type(dataset.source).__name__}. "
            "Choose its rows before you pass it."
        )
    if dataset.storage_options:
        raise DataError("storage_options is for paths. Leave it out, or give it to what reads the data.")


def files_of(data: Any) -> list[InputFile]:
    """Return the live files of data that `is_files`."""
    return [one.file for one in file_source(data).origin.list().files]


def each_once(files: Sequence[InputFile]) -> list[InputFile]:
    """Return the files, having checked that the paths in a list do not overlap."""
    counts = Counter((file.fs, file.path) for file in files)
    for file in files:
        if counts[file.fs, file.path] > 1:
            raise DataError(f"{file} is among the paths more than once. Name each file once.")
    return list(files)


def refuse_filter(source: FileSource, kind: str) -> None:
    """Raise if text files have a filter."""
    if source.filter is not None:
        raise DataError(
            f"filters needs Parquet files or a table, but {source.origin} is {kind}. "
            "Convert it to Parquet, or read it and pass the rows that you want."
        )


def _opener_of(data: Any) -> Any:
    for module, classes, opener in _OBJECTS:
        if isinstance(data, tuple(getattr(sys.modules.get(module), name, ()) for name in classes)):
            return opener
    return None


def _table_at(url: str, options: Mapping[str, Any] | None) -> Origin | None:
    """Return the Delta or Iceberg table that a path names, if it names one."""
    if is_http(url) or "?" in url:  # A web server may answer for any path.
        return None
    fs, path = resolve(url, options)
    root = path.rstrip("/")
    is_delta = is_iceberg = False
    with (
        storage_errors(url, "{} cannot be read", "Check the path and the credentials.", fs.storage_options),
        suppress(PermissionError),  # The right to read a file need not include the right to look beside it.
    ):
        if fs.isfile(path) and fs.size(path):
            is_iceberg = path.endswith(METADATA_SUFFIX)
        else:
            is_delta = fs.exists(f"{root}/_delta_log")
            is_iceberg = not is_delta and fs.exists(f"{root}/{VERSION_HINT}")
    fs.invalidate_cache()
    if is_delta:
        return open_delta_path(InputFile(fs, root))
    return open_iceberg_path(InputFile(fs, root)) if is_iceberg else None
