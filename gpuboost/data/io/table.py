"""Opens Parquet or CSV files as one table, whether paths name them or a table's log lists them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import pyarrow as pa

from gpuboost.data.diagnostics import RowLocation
from gpuboost.data.io.csv.reader import CsvReader, scan_csv
from gpuboost.data.io.declared import scan_declared
from gpuboost.data.io.files import InputFile
from gpuboost.data.io.hive import PartitionValue, names_in_folders, partition_values, scan_filtered
from gpuboost.data.io.parquet import ParquetReader, read_footers, scan_parquet
from gpuboost.data.io.sources import file_source, refuse_filter
from gpuboost.data.io.splits import (
    ColumnRequest,
    ColumnSelection,
    FileReader,
    FileScan,
    FileSplit,
    RowGroup,
    RowGroupSlice,
    split_file,
)
from gpuboost.errors import DataError


@dataclass(frozen=True, kw_only=True)
class TableSplit(FileSplit):
    """Consecutive rows of one Parquet or CSV file. Calling it reads them as an Arrow table."""

    reader: FileReader
    partition_values: Mapping[str, PartitionValue]
    requests: tuple[ColumnRequest, ...]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.requests]

    @property
    def location(self) -> RowLocation:
        if isinstance(self.reader, ParquetReader) and self.reader.skips_rows:
            return RowLocation(f"{self.file} (counting only live and chosen rows)", self.first_row)
        return super().location

    def select(self, requests: Sequence[ColumnRequest]) -> "TableSplit":
        """Return the same rows with other columns."""
        return replace(self, requests=tuple(requests))

    def __call__(self) -> pa.Table:
        stored = iter(
            self._read([each for each in self.requests if each.name not in self.partition_values]).columns
        )
        columns = [
            self._repeat(each) if each.name in self.partition_values else next(stored)
            for each in self.requests
        ]
        return pa.table(columns, names=self.names)

    def _repeat(self, request: ColumnRequest) -> pa.Array:
        value = self.partition_values[request.name]
        if request.string_nulls is not None:
            return pa.repeat(value.string, self.rows)
        return pa.repeat(value.inferred if request.is_number else value.typed, self.rows)

    def _read(self, requests: Sequence[ColumnRequest]) -> pa.Table:
        start, stop = self.row_range.start, self.row_range.stop
        kept, seen = [], 0
        for batch in self.reader.read(self.row_range.row_groups, requests):
            kept.append(batch.slice(0, stop - seen).slice(max(start - seen, 0)))
            seen += len(batch)
            if seen >= stop:
                return pa.concat_tables(kept)
            if seen <= start:
                kept.clear()
        raise self.file.changed_error()


@dataclass(frozen=True)
class FileTable:
    """Scanned Parquet or CSV files. The splits' tables have one schema, and in order they are the rows."""

    names: tuple[str, ...]
    splits: tuple[TableSplit, ...]
    date_orders: Mapping[str, str]

    def select(self, requests: Sequence[ColumnRequest]) -> list[TableSplit]:
        """Return splits that read these columns. A deferred error of one of them is raised now."""
        first = self.splits[0]
        for each in requests:
            if isinstance(first.reader, CsvReader) and each.name not in first.partition_values:
                first.reader.column(each)
        return [split.select(requests) for split in self.splits]


@dataclass(frozen=True)
class _EmptyReader:
    """The reader of a table that has no rows."""

    file: InputFile
    schema: pa.Schema

    def read(self, row_groups: Sequence[RowGroup], requests: Sequence[ColumnRequest]) -> Iterator[pa.Table]:
        yield self.schema.empty_table().select([column.name for column in requests])


def open_table(
    source: Any,
    *,
    columns: Sequence[str] | None = None,
    also: Sequence[str] = (),
    encoding: str | None = None,
    min_splits: int = 1,
    text_columns: Collection[str] = (),
    keep_empty_rows: bool = False,
    defer_errors: bool = False,
    by_columns: bool = False,
) -> FileTable:
    """Scan what `file_source` takes, settle each column's type, and divide the rows into splits.

    `columns` and `also` are those of a `ColumnSelection`, and find a name in another letter case too.
    `text_columns` stay strings whatever they look like, where the files do not store a type.
    `keep_empty_rows` reads a CSV line of bare delimiters as a row of missing values.
    With `defer_errors`, a CSV column of doubtful type is refused only if it is read, and not as strings.
    `by_columns` promises that a large Parquet split is read a few columns at a time, so it may be larger.
    A table without rows has one empty split.
    """
    _check_encoding(encoding)
    source, selection = file_source(source), ColumnSelection(columns, also)
    listing = source.origin.list()
    files = [replace(one.file, encoding=encoding) for one in listing.files]
    if listing.columns is not None:
        scan = scan_declared(listing, source.filter, selection, by_columns)
    elif not _are_parquet(files):
        refuse_filter(source, "CSV")
        scan = scan_csv(files, selection, text_columns, keep_empty_rows, defer_errors)
    elif source.filter is None:
        scan = scan_parquet(read_footers(files), selection, by_columns)
    else:
        scan = scan_filtered(files, source.filter, selection, by_columns)
    stored = scan.schema.names
    if columns is None:
        names = (*stored, *names_in_folders(files, stored))
    else:
        names = tuple(dict.fromkeys([*columns, *also]))
    # All files' folders settle the types, so that those do not depend on a filter.
    values = partition_values(files, sorted(set(names).difference(stored)), text_columns, scan.pandas_types)
    by_folders = {file.partition_values: of_file for file, of_file in zip(files, values, strict=True)}
    scanned = [by_folders.get(reader.file.partition_values, {}) for reader, _ in scan.files]
    splits = tuple(_splits(scan, scanned, tuple(map(ColumnRequest, names)), min_splits))
    return FileTable(names, splits, scan.date_orders)


def _are_parquet(files: Sequence[InputFile]) -> bool:
    by_format = {file.is_parquet(): file for file in files}
    if len(by_format) > 1:
        raise DataError(
            f"{by_format[True]} is Parquet, but {by_format[False]} is not. "
            "Choose the files of one format with a glob, such as *.parquet."
        )
    return True in by_format


def _check_encoding(encoding: str | None) -> None:
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, TypeError):
        raise DataError(f"encoding must name a text encoding, such as 'cp1252'; got {encoding!r}.") from None


def _splits(
    scan: FileScan,
    partition_values: Sequence[Mapping[str, PartitionValue]],
    requests: tuple[ColumnRequest, ...],
    min_splits: int,
) -> Iterator[TableSplit]:
    rows = sum(group.rows for _, row_groups in scan.files for group in row_groups)
    if not rows:
        file = scan.files[0][0].file
        yield TableSplit(
            file=file,
            row_range=RowGroupSlice((), 0, 0),
            first_row=0,
            reader=_EmptyReader(file, scan.schema),
            partition_values=partition_values[0],
            requests=requests,
        )
        return
    for (reader, row_groups), values in zip(scan.files, partition_values, strict=True):
        for first_row, row_range in split_file(row_groups, Fraction(min_splits, rows)):
            yield TableSplit(
                file=reader.file,
                row_range=row_range,
                first_row=first_row,
                reader=reader,
                partition_values=values,
                requests=requests,
            )
