"""Scans Parquet files whose columns a table declares, as Delta, Iceberg and PyArrow's datasets do."""

from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from gpuboost.data.adapters.columns import value_type
from gpuboost.data.adapters.frames import find_columns
from gpuboost.data.io.chosen_rows import keep_chosen_rows
from gpuboost.data.io.filters import RowFilter
from gpuboost.data.io.listing import DeclaredColumn, ListedFile, Listing, Statistics
from gpuboost.data.io.parquet import Footer, ParquetReader, StoredColumn, read_footers
from gpuboost.data.io.splits import ColumnSelection, FileScan, choose_columns
from gpuboost.errors import DataError


def scan_declared(
    listing: Listing, expression: pc.Expression | None, selection: ColumnSelection, by_columns: bool
) -> FileScan:
    """Read the footers of the files that can match, and find the selected columns and the chosen rows."""
    assert listing.columns is not None
    declared = {column.name: column for column in listing.columns}
    (spelling,) = choose_columns([(listing.root, listing.selected or list(declared))], selection)
    wanted = {name: declared[spelled] for name, spelled in spelling.items()}
    files, row_filter, filtered = listing.files, None, {}
    if expression is not None:
        row_filter = RowFilter.bind(expression, _schema(declared))
        filtered = {name: declared[name] for name in row_filter.schema.names}
        may_match = row_filter.may_match([_logged_statistics(file, filtered) for file in files])
        files = [file for file, is_kept in zip(files, may_match, strict=True) if is_kept]
    schema = _schema(wanted)
    if not files:
        return FileScan(schema, [(ParquetReader(listing.root, schema, {}), [])])
    footers, scanned, filter_readers = read_footers([one.file for one in files]), [], []
    for file, footer in zip(files, footers, strict=True):
        stored = _stored_names(footer, listing.columns)
        scanned.append(
            (_reader(file, footer, stored, wanted, schema), footer.row_groups(len(schema), by_columns))
        )
        filter_readers.append(_reader(file, footer, stored, filtered, _schema(filtered)))
    return keep_chosen_rows(FileScan(schema, list(scanned)), files, footers, row_filter, filter_readers)


def _schema(columns: Mapping[str, DeclaredColumn]) -> pa.Schema:
    return pa.schema([(name, column.type) for name, column in columns.items()])


def _logged_statistics(file: ListedFile, columns: Mapping[str, DeclaredColumn]) -> Statistics:
    bounds = {name: file.bounds(column) for name, column in columns.items() if name not in file.partition}
    return {name: one for name, one in bounds.items() if one} | dict(file.partition)


def _stored_names(footer: Footer, columns: Sequence[DeclaredColumn]) -> dict[str, str]:
    """Return the file's name for each of the table's columns that it has."""
    ids = ((field.metadata or {}).get(b"PARQUET:field_id") for field in footer.schema)
    by_id = {int(one): name for one, name in zip(ids, footer.schema.names, strict=True) if one is not None}
    if by_id and all(column.field_id is not None for column in columns):
        return {column.name: by_id[column.field_id] for column in columns if column.field_id in by_id}
    if any(column.stored_names is None for column in columns):
        raise DataError(
            f"{footer.file} has no field ids, by which its table identifies columns. Rewrite the table."
        )
    names = {name: column.name for column in columns for name in column.stored_names or ()}
    return {names[name]: spelled for name, spelled in find_columns(list(names), footer.schema.names).items()}


def _reader(
    file: ListedFile,
    footer: Footer,
    stored_names: Mapping[str, str],
    columns: Mapping[str, DeclaredColumn],
    schema: pa.Schema,
) -> ParquetReader:
    overrides, constants = {}, {}
    for name, column in columns.items():
        if column.name in file.partition:
            constants[name] = file.partition[column.name]
        elif column.name not in stored_names:
            constants[name] = pa.scalar(column.default, value_type(column.type))
        else:
            field = footer.schema.field(stored_names[column.name])
            _require_readable(footer, field, column)
            if field.name != name:
                overrides[name] = StoredColumn(field.name, column.type)
    return ParquetReader(file.file, schema, overrides, constants=constants)


def _require_readable(footer: Footer, field: pa.Field, column: DeclaredColumn) -> None:
    """Refuse what converting to the declared type would change in silence."""
    is_mapped = column.field_id is not None or column.stored_names != (column.name,)
    if pa.types.is_nested(column.type) and is_mapped:  # Its fields may have been renamed.
        raise DataError(
            f"column {column.name!r} is {column.type}, and nested columns are not read. Leave it out."
        )
    loses_fractions = pa.types.is_floating(field.type) and pa.types.is_integer(column.type)
    if loses_fractions and not footer.is_all_missing(field.name):
        raise DataError(
            f"column {column.name!r} is declared as {column.type}, but is {field.type} in {footer.file}. "
            "Declare a type that holds its values."
        )
