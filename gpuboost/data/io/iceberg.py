"""Lists the live files of an Iceberg table, with PyIceberg."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from struct import error as StructError
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fsspec.implementations.local import LocalFileSystem

from gpuboost.data.io.files import InputFile, from_arrow
from gpuboost.data.io.filters import bounds_of
from gpuboost.data.io.listing import Bounds, DeclaredColumn, ListedFile, Listing, Snapshot
from gpuboost.errors import DataError
from gpuboost.extras import import_extra
from gpuboost.runtime.storage import redact, storage_errors

METADATA_SUFFIX = ".metadata.json"
VERSION_HINT = "metadata/version-hint.text"  # Only tables that need no catalog have it.
_HINT = "Check the credentials, and that the snapshot has not expired."


@dataclass(frozen=True, repr=False)
class _FsspecIO:
    """What PyIceberg needs of a `FileIO` to read a log, through a file system of the user's options."""

    fs: fsspec.AbstractFileSystem

    @property
    def properties(self) -> Mapping[str, Any]:
        return self.fs.storage_options

    def new_input(self, location: str) -> Any:
        from pyiceberg.io.fsspec import FsspecInputFile

        return FsspecInputFile(location, self.fs)


@dataclass(frozen=True, kw_only=True, repr=False)
class IcebergSnapshot(Snapshot):
    """One snapshot of an Iceberg table. Its version is the snapshot's id and the schema's."""

    metadata: Any
    io: Any
    selected: tuple[str, ...] | None = None

    def contents_key(self) -> Any:
        return super().contents_key(), self.selected

    def list(self) -> Listing:
        from pyiceberg.io.pyarrow import _read_deletes
        from pyiceberg.table import DataScan

        snapshot_id, schema_id = self.version
        if snapshot_id is not None and self.metadata.snapshot_by_id(snapshot_id) is None:
            raise DataError(
                f"{self} no longer has the snapshot {snapshot_id}. Start afresh from a later one."
            )
        with self._errors():
            schema = self.metadata.schema_by_id(schema_id)
            columns = _columns(schema, self.metadata.name_mapping())
            scan = DataScan(self.metadata, self.io, snapshot_id=snapshot_id)
            read_deletes = cache(partial(_read_deletes, self.io))  # One file may serve many data files.
            tasks = [] if snapshot_id is None else scan.plan_files()
            files = [self._listed(task, schema, columns, read_deletes) for task in tasks]
        return Listing(files, InputFile(LocalFileSystem(), self.url), columns, self.selected)

    def _errors(self) -> AbstractContextManager[None]:
        return storage_errors(self.url, "The Iceberg table {} cannot be read", _HINT, self.io.properties)

    def _listed(
        self, task: Any, schema: Any, columns: Sequence[DeclaredColumn], read_deletes: Callable[[Any], Any]
    ) -> ListedFile:
        from pyiceberg.transforms import IdentityTransform

        data, file = task.file, self._file(task.file.file_path)
        if data.file_format != "PARQUET":
            raise DataError(f"{file} is {data.file_format.name}. Rewrite the table {self} in Parquet.")
        by_id = {column.field_id: column for column in columns}
        partition = {
            by_id[field.source_id].name: pa.scalar(data.partition[at], by_id[field.source_id].type)
            for at, field in enumerate(self.metadata.specs()[data.spec_id].fields)
            if isinstance(field.transform, IdentityTransform) and field.source_id in by_id
        }

        def live_rows(lengths: Sequence[int]) -> np.ndarray | None:
            if not task.delete_files:
                return None
            live = np.ones(sum(lengths), bool)
            with self._errors():
                for deletes in map(read_deletes, task.delete_files):
                    if data.file_path in deletes:
                        live[deletes[data.file_path].to_numpy()] = False
            return live

        return ListedFile(file, partition, partial(_bounds, data, schema), live_rows)

    def _file(self, location: str) -> InputFile:
        """Return a data file in the very file system that PyIceberg would read it with."""
        opened = self.io.new_input(location)
        if hasattr(opened, "_filesystem"):
            return InputFile(from_arrow(opened._filesystem, self.io.properties), opened._path)
        return InputFile(opened._fs, opened._fs._strip_protocol(location))


def open_iceberg_path(place: InputFile) -> IcebergSnapshot:
    """Return the current snapshot of a metadata file, or of a table's folder that has a version hint."""
    import_extra("pyiceberg", f"The Iceberg table {place}", "iceberg")
    from pyiceberg.serializers import FromInputFile

    io, is_named = _FsspecIO(place.fs), place.path.endswith(METADATA_SUFFIX)
    with place.errors("Check that it is an Iceberg table, and the credentials."):
        path = place.path if is_named else _current_metadata(place.fs, place.path)
        metadata = FromInputFile.table_metadata(io.new_input(path))
    return _snapshot(metadata, io, metadata.current_snapshot(), metadata.schema(), is_named)


def open_iceberg_object(given: Any) -> tuple[IcebergSnapshot, pc.Expression | None]:
    """Return the snapshot that a `Table` or its `scan()` reads, and the scan's filter."""
    from pyiceberg.expressions.visitors import bind
    from pyiceberg.io.pyarrow import expression_to_pyarrow
    from pyiceberg.table import ALWAYS_TRUE, Table

    scan = given.scan() if isinstance(given, Table) else given
    if scan.limit is not None:
        raise DataError("An Iceberg scan with a limit is not read. Leave that out, or pass its `to_arrow()`.")
    metadata, is_named = scan.table_metadata, scan.snapshot_id is not None
    problem, hint = "The scan of {} cannot be read", "Check its snapshot, its fields and its filter."
    with storage_errors(metadata.location, problem, hint, scan.io.properties):
        # A column may have been renamed since an earlier snapshot.
        schema = scan.update(selected_fields=("*",)).projection()
        selected = tuple(field.name for field in scan.projection().fields)
        expression = None
        if scan.row_filter != ALWAYS_TRUE:
            expression = expression_to_pyarrow(bind(schema, scan.row_filter, scan.case_sensitive), schema)
    chosen = None if "*" in scan.selected_fields else selected
    return _snapshot(metadata, scan.io, scan.snapshot(), schema, is_named, chosen), expression


def _snapshot(
    metadata: Any,
    io: Any,
    snapshot: Any,
    schema: Any,
    is_named: bool,
    selected: tuple[str, ...] | None = None,
) -> IcebergSnapshot:
    return IcebergSnapshot(
        url=redact(metadata.location),
        table_id=str(metadata.table_uuid),
        version=(snapshot and snapshot.snapshot_id, schema.schema_id),
        is_named=is_named,
        metadata=metadata,
        io=io,
        selected=selected,
    )


def _current_metadata(fs: fsspec.AbstractFileSystem, root: str) -> str:
    hint = fs.cat_file(f"{root}/{VERSION_HINT}").decode().strip()
    if not hint.isdigit():
        return f"{root}/metadata/{hint.removesuffix(METADATA_SUFFIX)}{METADATA_SUFFIX}"
    # The hint is written after the commit, so it may lag. In such a table, each of these files is a commit.
    names = (
        re.search(r"/v(\d+)(\.gz)?\.metadata\.json$", one) for one in fs.ls(f"{root}/metadata", detail=False)
    )
    return max(filter(None, names), key=lambda name: int(name[1])).string


def _columns(schema: Any, name_mapping: Any) -> list[DeclaredColumn]:
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    names = {one.field_id: tuple(one.names) for one in name_mapping or ()}
    return [
        DeclaredColumn(
            name=field.name,
            type=schema_to_pyarrow(field.field_type, include_field_ids=False),
            field_id=field.field_id,
            stored_names=None if name_mapping is None else names.get(field.field_id, ()),
            default=field.initial_default,
        )
        for field in schema.fields
    ]


def _bounds(data_file: Any, schema: Any, column: DeclaredColumn) -> Bounds | None:
    from pyiceberg.conversions import from_bytes

    at = column.field_id
    encoded = [(bounds or {}).get(at) for bounds in (data_file.lower_bounds, data_file.upper_bounds)]
    if None in encoded or getattr(column.type, "extension_name", None):
        return None
    try:
        low, high = (from_bytes(schema.find_type(at), one) for one in encoded)
    except (StructError, ValueError):  # The column's type has been widened since.
        return None
    return bounds_of(low, high, column.type, (data_file.null_value_counts or {}).get(at) != 0)
