"""The columns that Hive folders such as year=2024/ hold, and scanning such folders with a filter."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gpuboost.data.adapters.columns import names_without_index, value_type
from gpuboost.data.adapters.frames import find_columns
from gpuboost.data.io.chosen_rows import keep_chosen_rows
from gpuboost.data.io.files import InputFile
from gpuboost.data.io.filters import RowFilter
from gpuboost.data.io.listing import ListedFile
from gpuboost.data.io.parquet import ParquetReader, read_footers, scan_parquet
from gpuboost.data.io.splits import ColumnSelection, FileScan, all_names
from gpuboost.errors import DataError

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_PARTITION_TYPES = (
    pa.int64(),
    pa.float64(),
    pa.bool_(),
    pa.date32(),
    pa.timestamp("us"),
    pa.timestamp("us", "UTC"),
)


class PartitionValue(NamedTuple):
    """One file's value of a Hive partition column, in each of the types that may be requested."""

    string: pa.Scalar
    inferred: pa.Scalar  # Of the type that the names of all the folders suggest.
    typed: pa.Scalar  # The same, unless pandas recorded that it wrote strings or categories.


def names_in_folders(files: Sequence[InputFile], stored: Sequence[str]) -> list[str]:
    """Return the partition columns, without those that the files store too."""
    names = all_names([name for name, _ in file.partition_values] for file in files)
    repeated = find_columns(names, stored)
    return [name for name in names if name not in repeated]


def scan_filtered(
    files: Sequence[InputFile], expression: pc.Expression, selection: ColumnSelection, by_columns: bool
) -> FileScan:
    """Scan the Parquet files whose folders can match, and find the rows that the filter chooses.

    The first file's footer is read in any case, since a filter cannot be judged without the columns' types.
    """
    (first,) = read_footers(files[:1])
    stored = names_without_index(first.schema)
    sample = scan_parquet([first], ColumnSelection(stored), by_columns)
    in_folders = names_in_folders(files, stored)
    values = [
        {name: _plain(value.typed) for name, value in of_file.items()}
        for of_file in partition_values(files, in_folders, (), sample.pandas_types)
    ]
    folder_fields = [pa.field(name, value.type) for name, value in values[0].items()]
    try:
        row_filter = RowFilter.bind(expression, pa.schema([*sample.schema, *folder_fields]))
        filtered = [name for name in stored if name in row_filter.schema.names]
        kept = [at for at, may_match in enumerate(row_filter.may_match(values)) if may_match]
    except DataError:
        filtered, kept = [name for name in stored if name in str(expression)], list(range(len(files)))
        # A column that has no values in the first file may have its true type only in others.
        if not any(
            first.is_all_missing(name) or sample.schema.field(name).type == pa.null() for name in filtered
        ):
            raise
    if not kept:
        empty = scan_parquet([first], selection, by_columns)
        return replace(empty, files=[(empty.files[0][0], [])])
    footers = read_footers([files[at] for at in kept])
    named = scan_parquet(footers, ColumnSelection(filtered), False)
    schema = pa.schema([*named.schema, *folder_fields])
    readers = [
        replace(reader, schema=schema, constants=values[at])
        for at, (reader, _) in zip(kept, named.files, strict=True)
        if isinstance(reader, ParquetReader)
    ]
    scan, listed = scan_parquet(footers, selection, by_columns), [ListedFile(files[at]) for at in kept]
    return keep_chosen_rows(scan, listed, footers, RowFilter.bind(expression, schema), readers)


def _plain(value: pa.Scalar) -> pa.Scalar:
    return pa.scalar(value.as_py(), value_type(value.type))


def partition_values(
    files: Sequence[InputFile],
    names: Sequence[str],
    text_columns: Collection[str],
    pandas_types: Mapping[str, str],
) -> list[dict[str, PartitionValue]]:
    """Return each file's value of each Hive partition column."""
    columns = {}
    for name in names:
        text = pa.array([_partition_value(file, name) for file in files], pa.string())
        inferred = text if name in text_columns else _infer_type(text)
        written = pandas_types.get(find_columns([name], list(pandas_types)).get(name, name))
        typed = inferred
        # Days are usually made strings just to name the folders.
        if written and not pa.types.is_temporal(inferred.type):
            typed = text if written == "string" else inferred.dictionary_encode()
        columns[name] = list(map(PartitionValue, text, inferred, typed))
    return [{name: values[i] for name, values in columns.items()} for i in range(len(files))]


def _partition_value(file: InputFile, name: str) -> str | None:
    values = dict(file.partition_values)
    if not (spelling := find_columns([name], list(values))):
        raise DataError(f"{file} is not in a '{name}=...' folder, as other files are. Move it into one.")
    return None if values[spelling[name]] == _HIVE_NULL else values[spelling[name]]


def _infer_type(text: pa.Array) -> pa.Array:
    for arrow_type in _PARTITION_TYPES:
        try:
            return text.cast(arrow_type)
        except pa.ArrowInvalid:
            continue
    return text
