"""Reads LIBSVM files, whose lines are `label[:weight] [qid:id] index:value ... [# comment]`.

The client scans the text for the number of rows and the width, and the workers then read their splits.
Arrow does the parsing. scikit-learn's reader cannot serve: it refuses weights and unsorted or repeated
indices, returns too few query ids if a line lacks one, and its errors name no line.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpuboost.data.io.files import PARQUET_SUFFIXES, InputFile, list_files
from gpuboost.data.io.sources import Paths, each_once, file_source, refuse_filter
from gpuboost.data.io.splits import FileSplit, RowGroup, split_file
from gpuboost.data.io.text import BLOCK_BYTES, TextBlock, read_blocks, read_row_groups
from gpuboost.errors import DataError
from gpuboost.runtime.cpu.threads import Threads, available_cores
from gpuboost.runtime.storage import is_http, redact, without_query

_SUFFIX = re.compile(r"\.(libsvm|svm|svmlight)(\.(gz|bz2|xz|lzma|zip|zst|lz4))?$", re.IGNORECASE)
_FORMAT_OPTION = re.compile(r"(.*)\?((?:.*&)?format=libsvm(?:[&#].*)?)")
_SUPPORTED_OPTIONS = ("format=libsvm", "indexing_mode=0")
_ROW_BYTES, _ENTRY_BYTES = 32, 8  # In memory.
_MAX_THREADS = 8  # Each holds a block, and several times its size in arrays.

_PLAIN_SPACES = bytes.maketrans(b"\r\t\v\f", b"\n   ")
_NO_QUERY = -1
_MAX_INDEX = 2**31 - 2
# What precedes a line's entries. Anything malformed is left to the entries, where it fails to parse.
_LINE_HEAD = r"^\s*(?P<label>\S[^\s:]*)(?P<weight>:\S*)?(?:\s+qid:(?P<qid>\d{1,18})(?:\s|$))?"
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)


class LibsvmRows(NamedTuple):
    """Rows that were read. The vectors are named after `Dataset`'s keywords."""

    features: Any  # SciPy's CSR array.
    label: np.ndarray
    weight: np.ndarray
    group: np.ndarray


@dataclass(frozen=True)
class LibsvmField:
    """A placeholder for the labels, the weights or the query ids that the files hold."""

    role: str  # A field of `LibsvmRows`.
    rows: int

    def __len__(self) -> int:
        return self.rows


@dataclass(frozen=True, kw_only=True)
class LibsvmSplit(FileSplit):
    """Consecutive rows of one LIBSVM file, which any worker can read."""

    width: int  # Of all the files.

    def read(self, width: int | None = None) -> LibsvmRows:
        """Read the rows, without the entries beyond `width`."""
        from scipy.sparse import vstack

        matrices, *vectors = zip(*self._read_blocks(self.width if width is None else width), strict=True)
        return LibsvmRows(vstack(matrices, format="csr"), *map(np.concatenate, vectors))

    def read_partition(self, arrays: Sequence[Any], width: int | None) -> tuple[Any, ...]:
        """Return the features, then `arrays` with each `LibsvmField` replaced by its values."""
        rows = self.read(width)
        vectors = (getattr(rows, one.role) if isinstance(one, LibsvmField) else one for one in arrays)
        return rows.features, *vectors

    def _read_blocks(self, width: int) -> Iterator[LibsvmRows]:
        from scipy.sparse import csr_array

        seen, groups = 0, self.row_range.row_groups
        for group, block in zip(groups, read_row_groups(self.file, groups), strict=True):
            parsed = _parse(self.file, block, with_values=True)
            if len(parsed.lines) != group.rows or parsed.width > self.width:
                raise self.file.changed_error()
            shape = (group.rows, max(width, parsed.width))
            matrix = csr_array((parsed.values, parsed.indices, parsed.indptr), shape)
            matrix.sum_duplicates()
            kept = slice(max(self.row_range.start - seen, 0), self.row_range.stop - seen)
            yield LibsvmRows(
                features=matrix[kept, :width],
                label=parsed.labels[kept],
                weight=parsed.weights[kept],
                group=parsed.queries[kept],
            )
            seen += group.rows
            if seen >= self.row_range.stop:
                return


@dataclass(frozen=True, kw_only=True)
class LibsvmTable:
    """LIBSVM files that have been scanned, and whose rows are still to be read."""

    files: list[tuple[InputFile, list[RowGroup]]]
    rows: int
    width: int  # The largest index plus one.
    widest_line: str  # The file and the line that have that index.
    roles: tuple[str, ...]  # Which of label, weight and group the files hold.

    def __len__(self) -> int:
        return self.rows

    def splits(self, min_splits: int) -> Iterator[LibsvmSplit]:
        """Yield the splits in the order of the rows. There are none if there are no rows."""
        for file, row_groups in self.files:
            for first_row, row_range in split_file(row_groups, Fraction(min_splits, self.rows)):
                yield LibsvmSplit(file=file, row_range=row_range, first_row=first_row, width=self.width)


def libsvm_files(source: Any) -> list[InputFile]:
    """Return the files of what `file_source` takes if they are LIBSVM, and otherwise none."""
    source = file_source(source)
    if not isinstance(paths := source.origin, Paths):
        return []
    found = [_files_if_libsvm(path, paths.options) for path in paths.paths]
    if not any(found):
        return []
    if not all(found):
        raise DataError(f"Only some of {paths} are LIBSVM. Choose files of one format.")
    refuse_filter(source, "LIBSVM")
    return each_once([file for files in found for file in files])


def _files_if_libsvm(path: str, options: Mapping[str, Any] | None) -> list[InputFile]:
    if asked := _FORMAT_OPTION.fullmatch(path):
        others = [option for option in re.split("&|(?=#)", asked[2]) if option not in _SUPPORTED_OPTIONS]
        for option in others:
            is_xgboost_option = option.startswith(("#", "indexing_mode="))
            if is_xgboost_option or not is_http(path):  # Over HTTP, the rest of the query is the server's.
                shown = option if is_xgboost_option else option.partition("=")[0]
                raise DataError(
                    f"{redact(asked[1])} has the option {shown!r}, which is not supported. Leave it out."
                )
        return list_files(f"{asked[1]}?{'&'.join(others)}" if others else asked[1], options)
    if without_query(path).lower().endswith((*PARQUET_SUFFIXES, ".csv")):
        return []
    files = list_files(path, options)
    by_format = {bool(_SUFFIX.search(file.name)): file for file in files}
    if len(by_format) > 1:
        raise DataError(
            f"{by_format[True]} is LIBSVM, but {by_format[False]} is not. "
            "Choose the files of one format with a glob, such as *.libsvm."
        )
    return files if True in by_format else []


class _BlockSummary(NamedTuple):
    """What the scan found in one block. Each string names a file and a line, or is empty."""

    file: InputFile
    row_group: RowGroup
    width: int
    has_weights: bool
    widest_line: str
    line_with_qid: str
    line_without_qid: str


def open_libsvm(files: Sequence[InputFile]) -> LibsvmTable:
    """Scan the files for their rows and their width. The values are checked when a split is read."""
    threads = Threads(min(available_cores(), _MAX_THREADS))
    blocks = ((file, block) for file in files for block in read_blocks(file))
    summaries: list[_BlockSummary] = []
    while batch := list(islice(blocks, threads.count)):
        summaries += filter(None, threads.map(lambda each: _summarize(*each), batch, BLOCK_BYTES))

    with_qid = next((one.line_with_qid for one in summaries if one.line_with_qid), None)
    without_qid = next((one.line_without_qid for one in summaries if one.line_without_qid), None)
    if with_qid and without_qid:
        raise DataError(f"{without_qid} has no qid, but {with_qid} has. Give one on all lines or on none.")
    row_groups: dict[InputFile, list[RowGroup]] = {}
    for one in summaries:
        row_groups.setdefault(one.file, []).append(one.row_group)
    width, widest_line = max(((one.width, one.widest_line) for one in summaries), default=(0, ""))
    holds = {"label": True, "weight": any(one.has_weights for one in summaries), "group": bool(with_qid)}
    return LibsvmTable(
        files=list(row_groups.items()),
        rows=sum(one.row_group.rows for one in summaries),
        width=width,
        widest_line=widest_line,
        roles=tuple(role for role, is_held in holds.items() if is_held),
    )


def _summarize(file: InputFile, block: TextBlock) -> _BlockSummary | None:
    parsed = _parse(file, block, with_values=False)
    rows, entries, has_qid = len(parsed.lines), len(parsed.indices), parsed.queries != _NO_QUERY
    if not rows:
        return None

    def line_of(row: int | np.integer) -> str:
        return f"{file}, line {parsed.lines[row]}"

    widest_row = parsed.indptr.searchsorted(parsed.indices.argmax(), side="right") - 1 if entries else 0
    return _BlockSummary(
        file=file,
        row_group=block.row_group(rows, rows * _ROW_BYTES + entries * _ENTRY_BYTES),
        width=parsed.width,
        has_weights=parsed.has_weights,
        widest_line=line_of(widest_row),
        line_with_qid=line_of(has_qid.argmax()) if has_qid.any() else "",
        line_without_qid="" if has_qid.all() else line_of(has_qid.argmin()),
    )


@dataclass(frozen=True, kw_only=True)
class _ParsedBlock:
    """The rows of one block, with their entries in CSR form."""

    lines: np.ndarray  # [rows]: the number of each row's line in the file.
    labels: np.ndarray  # [rows]
    weights: np.ndarray  # [rows]: 1 where a line has none.
    has_weights: bool
    queries: np.ndarray  # [rows]: `_NO_QUERY` where a line has none.
    indptr: np.ndarray  # [rows + 1]
    indices: np.ndarray  # [entries]
    values: np.ndarray | None  # [entries], if they were asked for.

    @property
    def width(self) -> int:
        return int(self.indices.max(initial=-1)) + 1


def _parse(file: InputFile, block: TextBlock, with_values: bool) -> _ParsedBlock:
    data = re.sub(rb"#[^\r\n]*", b"", block.data) if b"#" in block.data else block.data
    try:
        return _parse_with_arrow(data, block.line, with_values)
    except pa.ArrowInvalid as error:
        # Arrow does not know the line. Searching again spares good files the bookkeeping.
        for number, line in enumerate(data.splitlines(), block.line):
            for position, token in enumerate(line.split()):
                if problem := _problem_with(token.decode(errors="replace"), position):
                    raise DataError(f"{file}, line {number}: {problem}") from None
        raise DataError(f"{file}, from line {block.line}: {error}") from None


def _parse_with_arrow(data: bytes, first_line: int, with_values: bool) -> _ParsedBlock:
    """Parse lines without comments, or raise ArrowInvalid."""
    if any(space in data for space in b"\r\t\v\f"):
        data = data.replace(b"\r\n", b"\n").translate(_PLAIN_SPACES)
    lines = pc.split_pattern(pa.array([data], pa.binary()), "\n").flatten()
    heads = pc.extract_regex(lines, _LINE_HEAD)
    is_row = heads.is_valid()  # Only a blank line does not match.
    labels, weights, queries = heads.filter(is_row).flatten()
    has_weight = pc.not_equal(weights, b"")
    rests = pc.replace_substring_regex(lines.filter(is_row), _LINE_HEAD, " ", max_replacements=1)
    indptr, indices, values = _parse_entries(rests, with_values)
    weights = pc.if_else(has_weight, pc.binary_replace_slice(weights, 0, 1, ""), b"1")
    queries = pc.if_else(pc.equal(queries, b""), b"%d" % _NO_QUERY, queries)
    return _ParsedBlock(
        lines=first_line + np.flatnonzero(is_row),
        labels=labels.cast(pa.float64()).to_numpy(),
        weights=weights.cast(pa.float64()).to_numpy(),
        has_weights=has_weight.true_count > 0,
        queries=queries.cast(pa.int64()).to_numpy(),
        indptr=indptr,
        indices=indices,
        values=values,
    )


def _parse_entries(rows: pa.Array, with_values: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the CSR arrays of rows such as ` 3:0.5 7:1`, each of which starts with a space.

    With a line for each entry, they are a CSV file of two columns whose delimiter is the colon.
    """
    _, offsets, buffer = rows.buffers()
    starts = np.frombuffer(offsets, np.int32, len(rows) + 1)
    text = np.frombuffer(buffer, np.uint8, starts[-1])
    indptr = np.flatnonzero(text == ord(":")).searchsorted(starts).astype(np.int32)
    newline = np.uint8(ord("\n"))
    entries = np.append(np.where(text == ord(" "), newline, text), newline)  # Arrow refuses an empty file.
    table = pyarrow.csv.read_csv(
        pa.BufferReader(entries),
        pyarrow.csv.ReadOptions(column_names=["index", "value"], use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=":", quote_char=False),
        pyarrow.csv.ConvertOptions(
            column_types={"index": pa.uint32(), "value": pa.float64()},
            null_values=[],
            include_columns=["index", "value"] if with_values else ["index"],
        ),
    )
    indices = table["index"].to_numpy()
    if indices.max(initial=0) > _MAX_INDEX or np.any((text == ord("x")) | (text == ord("X"))):
        raise pa.ArrowInvalid("an index is too large or hexadecimal")
    with np.errstate(over="ignore"):
        values = table["value"].to_numpy().astype(np.float32) if with_values else None
    return indptr, indices.astype(np.int32), values


def _problem_with(token: str, position: int) -> str | None:
    """Say what is wrong, if anything, with the token at this position of a line."""
    key, colon, value = token.partition(":")
    shown = repr(token[:40])
    if position == 0:
        if key == "qid":
            return f"{shown} is not a label. Start each line with a number, or with label:weight."
        return _problem_with_number("label", key) or _problem_with_number("weight", value if colon else "1")
    if not value:
        return f"{shown} is not index:value. Write both, with no space between them."
    if key == "qid":
        if position == 1 and re.fullmatch("[0-9]{1,18}", value):
            return None
        return f"{shown} is not a query id. Give one after the label, as 1 to 18 digits."
    if not re.fullmatch("[0-9]{1,18}", key) or int(key) > _MAX_INDEX:
        return f"{shown} does not start with an index, an integer from 0 to {_MAX_INDEX:,}. Correct it."
    return _problem_with_number("value", value)


def _problem_with_number(role: str, text: str) -> str | None:
    if _NUMBER.fullmatch(text):
        return None
    return (
        f"the {role} {text[:40]!r} is not a number. "
        "Write one number, with a decimal point if any, and put spaces between the items of a line."
    )
