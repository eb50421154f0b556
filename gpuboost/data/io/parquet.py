"""Reads Parquet files, with one schema for all of them and the types that their writer had."""

import base64
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gpuboost.data.adapters.columns import is_numeric, names_without_index, value_type
from gpuboost.data.io.files import InputFile
from gpuboost.data.io.splits import (
    MAX_SPLIT_BYTES,
    ColumnRequest,
    ColumnSelection,
    FileScan,
    RowGroup,
    choose_columns,
)
from gpuboost.errors import DataError

# Spark's and Hive's timestamps. In Arrow's default unit, nanoseconds, they wrap round outside 1677 to 2262.
_INT96_UNIT = "us"
_BUFFER_BYTES = 1 << 18
_BATCH_ROWS = 1 << 16
_COLUMNS_PER_SPLIT = 8  # So many of its widest must fit in `MAX_SPLIT_BYTES`, if it is read by columns.
_PERIOD = "pandas.period"


class StoredColumn(NamedTuple):
    """A column as one file stores it."""

    name: str
    type: pa.DataType  # What it means, which may not be the type in which Arrow decodes it.
    period: str | None = None  # The frequency, if it holds the ordinals of pandas' periods.


@dataclass(frozen=True)
class ParquetReader:
    """The reader of one Parquet file, which converts its columns to the table's types."""

    file: InputFile
    schema: pa.Schema  # Of the whole table.
    # By the table's names, only the columns that this file stores otherwise: every split carries them.
    overrides: Mapping[str, StoredColumn]
    uses_threads: bool = True  # Arrow's own.
    batch_rows: int = _BATCH_ROWS
    constants: Mapping[str, pa.Scalar] = dataclasses.field(
        default_factory=dict
    )  # The columns that are not read from it.
    skips_rows: bool = False  # Whether some of its rows are deleted or filtered out.

    def read(self, row_groups: Sequence[RowGroup], requests: Sequence[ColumnRequest]) -> Iterator[pa.Table]:
        names = [self.stored(column.name).name for column in requests if column.name not in self.constants]
        for batch in self._batches(row_groups, list(dict.fromkeys(names))):
            table = pa.Table.from_batches([batch])
            with self.file.errors():
                columns = [self._converted(table, column) for column in requests]
            if columns:
                yield pa.table(columns, names=[column.name for column in requests])
            else:
                yield table.select([])  # Unlike a new table, it keeps the number of rows.

    def _batches(self, row_groups: Sequence[RowGroup], names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield the stored columns of the rows that the row groups keep."""
        is_whole = all(group.kept is None for group in row_groups)
        mask = None if is_whole else np.concatenate([group.mask() for group in row_groups])
        with self._opened() as stream:
            groups = [group.start for group in row_groups]
            # Unbuffered, Arrow holds whole column chunks. But a remote file reads far ahead after each seek.
            buffer_size = _BUFFER_BYTES if self.file.is_local else 0
            parquet = pq.ParquetFile(
                stream, buffer_size=buffer_size, pre_buffer=False, coerce_int96_timestamp_unit=_INT96_UNIT
            )
            batch_rows = self.batch_rows if is_whole else _BATCH_ROWS
            for batch in parquet.iter_batches(batch_rows, groups, names, use_threads=self.uses_threads):
                if mask is None:
                    yield batch
                    continue
                kept, mask = mask[: len(batch)], mask[len(batch) :]
                yield batch.filter(kept) if names else batch.slice(0, kept.sum())

    def stored(self, name: str) -> StoredColumn:
        return self.overrides.get(name) or StoredColumn(name, self.schema.field(name).type)

    def _converted(self, table: pa.Table, request: ColumnRequest) -> pa.ChunkedArray | pa.Array:
        stored = self.stored(request.name)
        constant = self.constants.get(request.name)
        values = table[stored.name] if constant is None else pa.repeat(constant, len(table))
        if request.is_number and stored.period:
            return values.cast(pa.int64())
        target = self.schema.field(request.name).type
        return _convert(values, stored, value_type(target) if request.is_number else target)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes] | pa.NativeFile]:
        """Open a local file with Arrow, since each read of a Python file takes the GIL."""
        with (
            self.file.open() as stream,
            pa.OSFile(self.file.path) if self.file.is_local else stream as opened,
        ):
            yield opened


@dataclass(frozen=True)
class Footer:
    """A Parquet file's schema and metadata."""

    file: InputFile
    schema: pa.Schema
    metadata: pq.FileMetaData

    def _metadata_by_group(self) -> list[pq.RowGroupMetaData]:
        return [self.metadata.row_group(i) for i in range(self.metadata.num_row_groups)]

    def is_all_missing(self, name: str) -> bool:
        paths = [column.path for column in self.metadata.schema]
        if name not in paths:
            return False
        chunks = [group.column(paths.index(name)) for group in self._metadata_by_group() if group.num_rows]
        return all(chunk.is_stats_set and chunk.statistics.null_count == chunk.num_values for chunk in chunks)

    def row_groups(self, n_columns: int, by_columns: bool) -> list[RowGroup]:
        row_groups = []
        for i, group in enumerate(self._metadata_by_group()):
            # The stored size is that of encoded values, which can be far below their size in memory.
            column_bytes = max(group.total_byte_size // max(group.num_columns, 1), 8 * group.num_rows)
            nbytes = n_columns * column_bytes
            if by_columns and nbytes > MAX_SPLIT_BYTES:
                # Each split of a row group decodes all the rows before it, so it stays whole if it can.
                stored = (group.column(at).total_uncompressed_size for at in range(group.num_columns))
                nbytes = min(nbytes, max(_COLUMNS_PER_SPLIT * max(column_bytes, *stored), MAX_SPLIT_BYTES))
            row_groups.append(RowGroup(start=i, stop=i + 1, rows=group.num_rows, nbytes=nbytes))
        return row_groups


def read_footers(files: Sequence[InputFile]) -> list[Footer]:
    """Read the files' footers, several at once."""
    with ThreadPoolExecutor() as pool:  # These threads wait for storage, so they may outnumber the cores.
        return list(pool.map(_read_footer, files))


def scan_parquet(footers: Sequence[Footer], selection: ColumnSelection, by_columns: bool) -> FileScan:
    """Settle one type for each selected column of the files."""
    spellings = choose_columns(
        [(footer.file, names_without_index(footer.schema)) for footer in footers], selection
    )
    stored = [
        _stored_columns(footer.schema, footer.metadata, spelling)
        for footer, spelling in zip(footers, spellings, strict=True)
    ]
    schema = pa.schema(
        [(name, _column_type(footers, [each[name] for each in stored])) for name in spellings[0]]
    )
    as_in_table = set(map(StoredColumn, schema.names, schema.types))
    overrides = [
        {name: one for name, one in each.items() if one not in as_in_table or one.name != name}
        for each in stored
    ]
    readers = [
        ParquetReader(footer.file, schema, each) for footer, each in zip(footers, overrides, strict=True)
    ]
    row_groups = [footer.row_groups(len(schema), by_columns) for footer in footers]
    return FileScan(
        schema, list(zip(readers, row_groups, strict=True)), pandas_types=_pandas_types(footers[0].schema)
    )


def _read_footer(file: InputFile) -> Footer:
    with file.open() as stream:
        parquet = pq.ParquetFile(stream, coerce_int96_timestamp_unit=_INT96_UNIT)
        return Footer(file, parquet.schema_arrow, parquet.metadata)


def _column_type(footers: Sequence[Footer], columns: Sequence[StoredColumn]) -> pa.DataType:
    if len({column.type for column in columns}) == 1:
        return columns[0].type
    pairs = list(zip(footers, columns, strict=True))
    # A writer that had no values to go by gave the column an arbitrary type.
    with_values = [
        (footer, column) for footer, column in pairs if not footer.is_all_missing(column.name)
    ] or pairs[:1]
    return _common_type([(footer.file, column) for footer, column in with_values])


def _pandas_types(schema: pa.Schema) -> dict[str, str]:
    """Return "categorical" or "string" for the columns of which pandas recorded that."""
    found = {}
    for column in (schema.pandas_metadata or {}).get("columns", ()):
        name = column.get("field_name", column.get("name"))
        if name is not None and column.get("pandas_type") == "categorical":
            found[str(name)] = "categorical"
        elif column.get("pandas_type") == "unicode" or column.get("numpy_type") in ("str", "string"):
            found[str(name)] = "string"
    return found


def _stored_columns(
    schema: pa.Schema, metadata: pq.FileMetaData, spelling: Mapping[str, str]
) -> dict[str, StoredColumn]:
    """Describe a file's columns. Arrow restores only categoricals of strings; the footer tells others."""
    encoded = (metadata.metadata or {}).get(b"ARROW:schema")
    written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded))) if encoded else ()
    dictionaries = {field.name: field.type for field in written if pa.types.is_dictionary(field.type)}
    in_pandas = _pandas_types(schema)

    def column(name: str) -> StoredColumn:
        field = schema.field(name)
        if period := _frequency(field):
            return StoredColumn(name, pa.timestamp("us"), period)
        if name in dictionaries and pa.types.is_duration(dictionaries[name].value_type):
            return StoredColumn(name, dictionaries[name].value_type)
        is_categorical = name in dictionaries or in_pandas.get(name) == "categorical"
        if is_categorical and is_numeric(field.type):
            return StoredColumn(name, pa.dictionary(pa.int32(), field.type))
        return StoredColumn(name, field.type)

    return {name: column(spelled) for name, spelled in spelling.items()}


def _frequency(field: pa.Field) -> str | None:
    """Return a period column's frequency. It is in the field's metadata until pandas registers its type."""
    if getattr(field.type, "extension_name", None) == _PERIOD:
        return field.type.freq
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == _PERIOD.encode():
        return json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
    return None


def _common_type(columns: Sequence[tuple[InputFile, StoredColumn]]) -> pa.DataType:
    """Return a type that holds the column's values in all the files."""
    types = [column.type for _, column in columns]
    if len(set(types)) == 1:
        return types[0]
    has_times = any(pa.types.is_timestamp(value_type(each)) for each in types)
    common, (first_file, first) = pa.null(), columns[0]
    for file, column in columns:
        if pa.types.is_null(common):
            first_file, first = file, column
        try:
            pair = [pa.schema([("", each)]) for each in (common, _comparable(column.type, has_times))]
            common = pa.unify_schemas(pair, promote_options="permissive").field(0).type
        except pa.ArrowException as error:
            are_times = pa.types.is_timestamp(common) and pa.types.is_temporal(value_type(column.type))
            hint = (
                "Give its times a zone in all files or in none."
                if are_times
                else "Write the files with one type for it."
            )
            raise DataError(
                f"column {column.name!r} is {first.type} in {first_file} but {column.type} in {file}. {hint}"
            ) from error
    if all(map(pa.types.is_dictionary, types)):
        return pa.dictionary(pa.int32(), common, all(each.ordered for each in types))
    return common


def _comparable(arrow_type: pa.DataType, has_times: bool) -> pa.DataType:
    arrow_type = value_type(arrow_type)
    # A zone only says how to show an instant. Nanoseconds cannot hold all the years of a coarser unit.
    if pa.types.is_timestamp(arrow_type):
        return pa.timestamp("us", "UTC" if arrow_type.tz else None)
    if has_times and pa.types.is_date(arrow_type):
        return pa.timestamp("us")
    return pa.large_string() if pa.types.is_string_view(arrow_type) else arrow_type


def _convert(
    values: pa.ChunkedArray, stored: StoredColumn, target: pa.DataType
) -> pa.ChunkedArray | pa.Array:
    """Turn what Arrow decoded into the table's type. A period becomes its start, as it does in a frame."""
    if stored.period:
        import pandas as pd

        ordinals = values.cast(pa.int64()).fill_null(pd.NaT.value).to_numpy()
        values = pa.array(pd.PeriodIndex.from_ordinals(ordinals, freq=stored.period).start_time)
    elif pa.types.is_duration(stored.type):
        values = values.cast(stored.type)
    if values.type == target:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), target)
    # Among floats a large integer may round, and times may lose nanoseconds; nothing else may be lost.
    options = pc.CastOptions(target, allow_time_truncate=True, allow_float_truncate=True)
    if pa.types.is_dictionary(target) and not pa.types.is_dictionary(values.type):
        values = values.dictionary_encode()
    return pc.cast(values, options=options)
