"""One pass over all the CSV files, which settles every column's type before any part is read."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from gpuboost.data.files.csv.cells import split_cells
from gpuboost.data.files.csv.columns import BadValue, Column, choose_column, usual_decimal_mark
from gpuboost.data.files.csv.forms import MISSING, Tally, tidy
from gpuboost.data.files.csv.layout import Layout, find_layout, split_rows
from gpuboost.data.files.csv.text import Block, open_text, read_blocks
from gpuboost.data.files.listing import File
from gpuboost.data.files.pieces import Piece, Scan, choose_columns
from gpuboost.errors import DataError


@dataclass(frozen=True)
class CsvReader:
    layout: Layout
    columns: Mapping[str, Column]

    @property
    def file(self) -> File:
        return self.layout.file

    def read(self, pieces: Sequence[Piece]) -> Iterator[pa.Table]:
        position = pieces[0].start
        missing = tuple(word for word in MISSING if all(word in c.missing for c in self.columns.values()))
        with open_text(self.file, position) as stream:
            for piece in pieces:
                data = stream.read(piece.stop - position)
                position = piece.stop
                cells = dict(zip(self.layout.header, split_cells(self.layout, data, missing), strict=True))
                yield pa.table({name: self._convert(name, cells[name]) for name in self.columns})

    def _convert(self, name: str, values: pa.Array) -> pa.Array:
        try:
            return self.columns[name].convert(values)
        except pa.ArrowInvalid as error:  # Such as 2024-02-30, which has the form of a date.
            raise DataError(f"{self.file.path}, column {name!r}: {error}. Correct the value.") from None


def scan_csv(
    files: Sequence[File],
    columns: Sequence[str] | None,
    text_columns: Mapping[str, Collection[str]],
    keep_empty_rows: bool,
) -> Scan:
    layouts = [replace(find_layout(file), keeps_empty_rows=keep_empty_rows) for file in files]
    names = choose_columns([(each.file, [name for name in each.header if name]) for each in layouts], columns)
    # Columns that were not asked for are tallied too: they may be the ones that show the decimal mark.
    to_tally = [name for each in layouts for name in each.header if name and name not in text_columns]
    tallies = {} if all(name in text_columns for name in names) else {name: Tally() for name in to_tally}
    pieces = [_tally_file(layout, tallies, refuse_unnamed=columns is None) for layout in layouts]

    marks = usual_decimal_mark(tallies.values(), {layout.delimiter for layout in layouts})
    chosen = {}
    for name in names:
        try:
            chosen[name] = (
                choose_column(tallies[name], *marks) if name in tallies else _text(text_columns[name])
            )
        except BadValue as bad:
            raise DataError(f"{_find_value(layouts, name, bad.value)}, column {name!r}: {bad}") from None
    schema = pa.schema([(name, column.type) for name, column in chosen.items()])
    return Scan(
        schema, [(CsvReader(each, chosen), found) for each, found in zip(layouts, pieces, strict=True)]
    )


def _text(known: Collection[str]) -> Column:
    return Column(pa.string(), missing=tuple(word for word in MISSING if not word or word not in known))


def _blocks(layout: Layout) -> Iterator[Block]:
    return read_blocks(layout.file, layout.delimiter, layout.start, layout.line)


def _tally_file(layout: Layout, tallies: Mapping[str, Tally], refuse_unnamed: bool) -> list[Piece]:
    pieces, last = [], None
    for block in _blocks(layout):
        try:
            cells = split_cells(layout, block.data)
        except pa.ArrowInvalid as error:
            raise _ragged_row_error(layout, block, error) from None
        for i, (name, values) in enumerate(zip(layout.header, cells, strict=True)):
            if name in tallies:
                tallies[name].add(values)
            # A first column without a name is pandas' index; a later, empty one is a trailing delimiter.
            elif refuse_unnamed and i and not name and len(held := tidy(values).drop_null()):
                raise DataError(
                    f"{layout.file.path}, line {layout.line - 1}: column {i + 1} has no name, but holds "
                    f"{held[0].as_py()!r}. Name it or remove it."
                )
        rows, size = len(cells[0]), len(block.data)
        pieces.append(Piece(block.start, block.start + size, rows, max(size, 8 * rows * len(cells))))
        last = cells[0] if rows else last
    if last is not None:
        _refuse_total(layout, last)
    return pieces


def _refuse_total(layout: Layout, first_column: pa.Array) -> None:
    """A spreadsheet's closing sum would be one more row, with values far beyond the others."""
    value = first_column[-1]
    is_total = (value.as_py() or "").strip(" :").lower() in ("total", "totals", "grand total", "sum")
    if is_total and first_column.index(value).as_py() == len(first_column) - 1 > 0:
        raise DataError(f"{layout.file.path}: the last row, {value.as_py()!r}, looks like a sum. Remove it.")


def _ragged_row_error(layout: Layout, block: Block, error: Exception) -> DataError:
    for row in split_rows(block.data.decode(), layout.delimiter):
        if len(row.cells) != len(layout.header):
            return DataError(
                f"{layout.file.path}, line {block.line + row.line - 1}: the header has {len(layout.header)} "
                f"columns, but {layout.delimiter.join(row.cells)[:80]!r} has {len(row.cells)}. Complete or "
                f"remove the line, and put quotes round any value that holds {layout.delimiter!r}."
            )
    return DataError(f"{layout.file.path}: {error}. Remove any spaces before opening quotes.")


def _find_value(layouts: Sequence[Layout], name: str, value: str) -> str:
    """Say where a column first holds a value. Searching again spares good files the bookkeeping."""
    needle = value.replace('"', '""').encode()
    for layout in layouts:
        i = layout.header.index(name)
        for block in _blocks(layout):
            if needle in block.data:
                for row in split_rows(block.data.decode(), layout.delimiter):
                    if row.cells[i : i + 1] == [value]:
                        return f"{layout.file.path}, line {block.line + row.line - 1}"
    return layouts[0].file.path
