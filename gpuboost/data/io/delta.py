"""Lists the live files of a Delta table, with the deltalake package."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.fs
from fsspec.implementations.local import LocalFileSystem

from gpuboost.data.diagnostics import format_list
from gpuboost.data.io.files import InputFile, from_arrow
from gpuboost.data.io.filters import bounds_of
from gpuboost.data.io.listing import Bounds, DeclaredColumn, ListedFile, Listing, Snapshot
from gpuboost.errors import DataError
from gpuboost.extras import import_extra
from gpuboost.runtime.storage import redact, storage_errors

# A table with any other reader feature is refused, as that may change what its files mean.
_READER_FEATURES = frozenset(
    {
        "columnMapping",
        "deletionVectors",
        "timestampNtz",
        "typeWidening",
        "v2Checkpoint",
        "vacuumProtocolCheck",
        "variantType",
    }
)
# s3fs's options, and deltalake's names for them. Azure's have the same names in both.
_S3_OPTIONS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
    "profile": "aws_profile",
    "anon": "aws_skip_signature",
    "requester_pays": "aws_request_payer",
}
_HINT = "Check the path and the credentials, and that the log of this version has not been cleaned up."


@dataclass(frozen=True, kw_only=True, repr=False)
class DeltaSnapshot(Snapshot):
    """One version of a Delta table."""

    uri: str
    options: Mapping[str, str]  # deltalake's.
    root: InputFile  # The table's folder, in the file system that reads the data.

    def list(self) -> Listing:
        table = _load(self.uri, self.options, self.version[0])
        if table.metadata().id != self.table_id:
            raise DataError(f"{self} has been replaced by another table since its version was chosen.")
        if unknown := sorted(set(table.protocol().reader_features or ()) - _READER_FEATURES):
            raise DataError(
                f"{self} uses the Delta feature {format_list(unknown)}, which gpuboost cannot read. "
                "Read its live rows with another tool, and pass those or write them to another folder."
            )
        with storage_errors(self.uri, "The Delta table {} cannot be read", _HINT, self.options):
            columns, actions = _columns(table), pa.table(table.get_add_actions())
            masks = _deletion_vectors(table) if "deletion_vector" in actions.column_names else {}
        # The log's own order changes when it is compacted, and the order of the rows decides the model.
        actions = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
        files = [self._listed(actions.slice(at, 1), columns, masks) for at in range(len(actions))]
        return Listing(files, self.root, columns)

    def _listed(
        self, action: pa.Table, columns: Sequence[DeclaredColumn], masks: Mapping[str, pa.Array]
    ) -> ListedFile:
        path = unquote(action["path"][0].as_py())
        uri = path if _is_absolute(path) else f"{unquote(self.uri).rstrip('/')}/{path}"
        file = self._file(path)
        values = action["partition"][0] if "partition" in action.column_names else {}
        partition = {one.name: values[one.name].cast(one.type) for one in columns if one.name in values}
        bounds = partial(_bounds, action, columns)
        if "deletion_vector" not in action.column_names or not action["deletion_vector"][0].is_valid:
            return ListedFile(file, partition, bounds)
        if uri not in masks:
            raise DataError(f"{file} has a deletion vector that deltalake does not give. Rewrite the table.")
        return ListedFile(file, partition, bounds, partial(_live_rows, file, masks[uri]))

    def _file(self, path: str) -> InputFile:
        fs = self.root.fs
        if not _is_absolute(path):
            return InputFile(fs, f"{self.root.path}/{path}" if self.root.path else path)
        if not self.root.path:
            raise DataError(f"{self} has files outside its folder, as a shallow clone does. Pass its URL.")
        return InputFile(fs, fs._strip_protocol(path))


def open_delta_path(root: InputFile) -> DeltaSnapshot:
    """Return the latest version of the table in a folder. Only its log is read by deltalake."""
    options = {} if root.is_local else _delta_options(root.fs)
    table = _load(root.path if root.is_local else root.fs.unstrip_protocol(root.path), options, None)
    return _snapshot(table, options, root, is_named=False)


def open_delta_object(table: Any) -> tuple[DeltaSnapshot, None]:
    """Return the version that a `DeltaTable` has loaded. It has no filter."""
    from deltalake.fs import DeltaStorageHandler

    uri, options = table.table_uri, dict(table._storage_options or {})
    with storage_errors(uri, "The Delta table {} cannot be read", _HINT, options):
        if uri.startswith("file:"):
            root = InputFile(LocalFileSystem(), LocalFileSystem._strip_protocol(unquote(uri)))
        else:  # Only deltalake understands its options.
            root = InputFile(
                from_arrow(pyarrow.fs.PyFileSystem(DeltaStorageHandler(uri, options)), options), ""
            )
    return _snapshot(table, options, root, is_named=True), None


def _snapshot(table: Any, options: Mapping[str, str], root: InputFile, is_named: bool) -> DeltaSnapshot:
    return DeltaSnapshot(
        url=str(root) if root.is_local else redact(table.table_uri),
        table_id=table.metadata().id,
        version=(table.version(),),
        is_named=is_named,
        uri=table.table_uri,
        options=options,
        root=root,
    )


def _load(uri: str, options: Mapping[str, str], version: int | None) -> Any:
    deltalake = import_extra("deltalake", f"The Delta table {redact(uri)}", "delta")
    with storage_errors(uri, "The Delta table {} cannot be read", _HINT, options):
        return deltalake.DeltaTable(uri, version, dict(options) or None)


def _delta_options(fs: Any) -> dict[str, str]:
    """Return a file system's options, also those from fsspec's configuration, as deltalake names them."""
    given = {**(fs.storage_options.get("client_kwargs") or {}), **fs.storage_options}
    options = {
        name: str(value).lower() if isinstance(value, bool) else value
        for name, value in given.items()
        if isinstance(value, str | bool)
    }
    if "s3" in fs.protocol:
        options = {_S3_OPTIONS.get(name, name): value for name, value in options.items()}
        if options.get("aws_endpoint_url", "").startswith("http://"):
            options["aws_allow_http"] = "true"
    elif "gs" in fs.protocol and (token := options.pop("token", "")).endswith(".json"):
        options["google_application_credentials"] = token
    return options


def _is_absolute(path: str) -> bool:
    return "://" in path or path.startswith(("/", "file:"))


def _columns(table: Any) -> list[DeclaredColumn]:
    mode = table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()
    return [
        DeclaredColumn(
            name=field.name,
            type=field.type,
            field_id=int(field.metadata[b"delta.columnMapping.id"]) if mode == "id" else None,
            stored_names=(
                field.name
                if mode == "none"
                else field.metadata[b"delta.columnMapping.physicalName"].decode(),
            ),
        )
        for field in pa.schema(table.schema().to_arrow())
    ]


def _deletion_vectors(table: Any) -> dict[str, pa.Array]:
    """Return whether each row is live, by the URI of its file."""
    vectors = pa.table(table.deletion_vectors())
    pairs = zip(vectors["filepath"].to_pylist(), vectors["selection_vector"], strict=True)
    return {unquote(uri): mask.values for uri, mask in pairs}


def _live_rows(file: InputFile, mask: pa.Array, lengths: Sequence[int]) -> np.ndarray:
    if len(mask) > sum(lengths):
        raise file.changed_error()
    # A vector may end with its last deleted row.
    return np.pad(mask.to_numpy(zero_copy_only=False), (0, sum(lengths) - len(mask)), constant_values=True)


def _bounds(action: pa.Table, columns: Sequence[DeclaredColumn], column: DeclaredColumn) -> Bounds | None:
    """Return the bounds that the log has, widened by what a writer may have cut off."""
    (stored,) = column.stored_names or ()
    if pa.types.is_decimal(column.type) or pa.types.is_nested(column.type):  # Decimals are logged as floats.
        return None
    if any(other.name == stored for other in columns if other is not column):
        return None

    def logged(kind: str) -> Any:
        values = action[kind][0] if kind in action.column_names else None
        return values[stored].as_py() if values is not None and values.is_valid and stored in values else None

    try:
        low, high = logged("min"), logged("max")
        if high is not None and pa.types.is_timestamp(column.type):
            high += timedelta(milliseconds=1)
    except (OverflowError, ValueError):  # A time beyond the years that Python has.
        return None
    if isinstance(high, str):
        high += "\U0010ffff"
    return bounds_of(low, high, column.type, logged("null_count") != 0)
