"""Opening files as one table."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import pyarrow as pa

from gpuboost.data.columns import is_text, value_type
from gpuboost.data.files.csv.scan import scan_csv
from gpuboost.data.files.hive import folder_columns
from gpuboost.data.files.listing import list_files
from gpuboost.data.files.parquet import scan_parquet
from gpuboost.data.files.pieces import Reader, Span, cut
from gpuboost.errors import DataError


@dataclass(frozen=True)
class FileTable:
    """The parts' tables all have one schema; concatenated in order, they are the rows."""

    names: tuple[str, ...]
    parts: tuple[Callable[[], pa.Table], ...]
    text_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Part:
    reader: Reader
    span: Span
    constants: dict[str, pa.Scalar]
    names: tuple[str, ...]

    def __call__(self) -> pa.Table:
        start, stop = self.span.start, self.span.stop
        kept, seen = [], 0
        for batch in self.reader.read(self.span.pieces):
            if seen + len(batch) > start:
                kept.append(batch.slice(0, stop - seen).slice(max(start - seen, 0)))
            seen += len(batch)
            if seen >= stop:
                break
        if seen < stop:
            raise DataError(
                f"{self.reader.file.path} changed while it was read. Try again once it is written."
            )
        table = pa.concat_tables(kept)
        columns = [
            pa.repeat(self.constants[name], stop - start) if name in self.constants else table[name]
            for name in self.names
        ]
        return pa.table(columns, names=self.names)


def open_table(
    source: str | os.PathLike[str],
    *,
    columns: Sequence[str] | None = None,
    min_parts: int = 1,
    text_columns: Sequence[str] | Mapping[str, Collection[str]] = (),
    keep_empty_rows: bool = False,
) -> FileTable:
    """Look through a file, folder or glob, settle each column's type, and cut the rows into parts.

    `text_columns` stay text whatever they look like, where the files do not store a type. A mapping
    also gives values that each is known to hold: those are not missing, even if they are spelled `NA`.
    `keep_empty_rows` reads a CSV line of bare delimiters as a row of missing values.
    A table without rows has one empty part.
    """
    files = list_files(source)
    by_format = {file.is_parquet(): file for file in files}
    if len(by_format) > 1:
        raise DataError(
            f"{by_format[True].path} is Parquet, but {by_format[False].path} is not. "
            "Choose the files of one format with a glob, such as *.parquet."
        )
    if columns is not None:
        columns = list(dict.fromkeys(columns))
    texts = text_columns if isinstance(text_columns, Mapping) else dict.fromkeys(text_columns, ())
    scan = (
        scan_parquet(files, columns)
        if True in by_format
        else scan_csv(files, columns, texts, keep_empty_rows)
    )
    stored = set(scan.schema.names)
    in_folders = dict.fromkeys(name for file in files for name, _ in file.folder_values)
    wanted = [name for name in in_folders if name not in stored and (columns is None or name in columns)]
    constants = folder_columns(files, wanted, list(texts))
    names = tuple([*scan.schema.names, *constants] if columns is None else columns)

    rows = sum(piece.rows for _, pieces in scan.files for piece in pieces)
    if not rows:
        fields = [*scan.schema, *(pa.field(name, values.type) for name, values in constants.items())]
        return FileTable(names, (partial(pa.table, pa.schema(fields).empty_table().select(names)),))
    parts = tuple(
        Part(reader, span, {name: values[i] for name, values in constants.items()}, names)
        for i, (reader, pieces) in enumerate(scan.files)
        for span in cut(pieces, Fraction(min_parts, rows))
    )
    types = {**{field.name: field.type for field in scan.schema}, **{n: v.type for n, v in constants.items()}}
    return FileTable(names, parts, tuple(name for name in names if is_text(value_type(types[name]))))
