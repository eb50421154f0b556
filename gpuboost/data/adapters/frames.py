"""Reads every kind of frame, array and series, and matches the names of columns."""

import ast
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from types import ModuleType
from typing import Any, TypeAlias

import narwhals as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuboost.data.adapters.columns import Column, as_float32, is_numeric, names_without_index, narrow_into
from gpuboost.data.adapters.cudf import DeviceColumn, from_cudf
from gpuboost.data.adapters.pandas import series_to_arrow
from gpuboost.data.adapters.sparse import CsrMatrix, is_sparse, read_sparse
from gpuboost.data.column_pool import SERIAL, ColumnPool
from gpuboost.data.diagnostics import format_list
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import Array, namespace_of

# One value for each row: a column, or a numeric array on either device.
Vector: TypeAlias = Column | Array

_CHUNK_CELLS = 1 << 22  # The cells of a host array that are converted at once.


@dataclass(frozen=True)
class Frame:
    """A table of named columns, in Arrow or on a GPU."""

    columns: dict[str, Column]
    rows: int
    strings: frozenset[str] = frozenset()  # The columns that were plain strings before they were coded.

    @property
    def width(self) -> int:
        return len(self.columns)

    @property
    def xp(self) -> ModuleType:
        first = next(iter(self.columns.values()), None)
        return first.xp if isinstance(first, DeviceColumn) else np

    def slice(self, begin: int, end: int) -> "Frame":
        end = min(end, self.rows)
        return Frame({name: column[begin:end] for name, column in self.columns.items()}, end - begin)


@dataclass(frozen=True)
class DenseMatrix:
    """A table of unnamed numeric columns: float32 `[rows, width]` with any strides, on either device."""

    values: Array

    @property
    def rows(self) -> int:
        return self.values.shape[0]

    @property
    def width(self) -> int:
        return self.values.shape[1]

    @property
    def xp(self) -> ModuleType:
        return namespace_of(self.values)

    def slice(self, begin: int, end: int) -> "DenseMatrix":
        return DenseMatrix(self.values[begin:end])


Table: TypeAlias = Frame | DenseMatrix | CsrMatrix


def _is_array(source: Any) -> bool:
    """Whether it is an array.

    Ask this first: narwhals tries every frame library, which a small job notices.
    """
    return hasattr(type(source), "strides")


def is_frame(source: object) -> bool:
    """Whether it is a data frame of any library."""
    if _is_array(source):
        return False
    checks = (
        nw.dependencies.is_pandas_dataframe,  # The last would find it too, but slowly.
        nw.dependencies.is_cudf_dataframe,
        nw.dependencies.is_polars_lazyframe,
        nw.dependencies.is_into_dataframe,
    )
    return isinstance(source, pa.RecordBatch) or any(check(source) for check in checks)


def collect_lazy(source: Any, names: Sequence[str] | None = None) -> Any:
    """Compute a lazy Polars frame, or only its columns `names`, and make a table of a record batch."""
    if source is None or _is_array(source):
        return source
    if nw.dependencies.is_polars_lazyframe(source):
        return (source if names is None else source.select(names)).collect()
    return pa.Table.from_batches([source]) if isinstance(source, pa.RecordBatch) else source


def row_count(source: Any) -> int:
    """Return the length of a frame, an array or a sparse matrix."""
    return source.shape[0] if is_sparse(source) else len(source)


def column_names(frame: Any) -> list[str]:
    """Return the names of a frame's columns, as strings."""
    return list(_names(frame))


def read_table(source: Any, names: Sequence[str] | None = None, pool: ColumnPool = SERIAL) -> Table:
    """Read a frame or a 2-D array. `names` picks a frame's columns; the others are never touched."""
    if is_sparse(source):
        return read_sparse(source, pool)
    if not is_frame(source):
        return DenseMatrix(_read_matrix(source, pool))
    return read_frame(source, names, pool)


def read_frame(source: Any, names: Sequence[str] | None = None, pool: ColumnPool = SERIAL) -> Frame:
    """Read a frame's columns `names`, or all of them."""
    originals = _names(source)
    if names is not None:
        originals = {name: originals[own] for name, own in match_columns(names, list(originals)).items()}
    source = collect_lazy(source, None if names is None else list(originals.values()))
    is_cudf = nw.dependencies.is_cudf_dataframe(source)
    frame = source if is_cudf else nw.from_native(source, eager_only=True)
    chosen = list(originals)
    # Picked here, since no frame promises that several threads may index it.
    series = {
        name: frame[originals[name]] if is_cudf else frame.get_column(originals[name]) for name in chosen
    }

    def read(name: str) -> Column:
        return from_cudf(series[name]) if is_cudf else to_arrow(series[name], name)

    return Frame(dict(zip(chosen, pool.map(read, chosen, len(frame), is_cudf), strict=True)), len(frame))


def read_vector(source: Any, role: str) -> Vector:
    """Read a series, a list, a 1-D array, or a frame or array of one column."""
    if _is_array(source) and (array := as_dense_array(source)).ndim == 1 and array.dtype.kind in "biuf":
        return array
    if is_frame(source):
        table = read_frame(source)
        if table.width == 1:
            return next(iter(table.columns.values()))
        raise DataError(f"The {role} must be one column; this frame has {table.width}.")
    if nw.dependencies.is_cudf_series(source):
        return from_cudf(source)
    if nw.dependencies.is_into_series(source):
        return to_arrow(nw.from_native(source, series_only=True), role)
    if isinstance(source, pa.Array) or hasattr(source, "categories"):  # As an array, it would lose its type.
        return to_arrow(source, role)
    array = as_dense_array(source)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise DataError(f"The {role} must have one value a row; its shape is {array.shape}.")
    if array.dtype.kind == "O":
        import pandas as pd

        return read_vector(pd.Series(array, dtype=object), role)
    if array.dtype.kind in "biuf":
        return array
    return to_arrow(source if isinstance(source, list | tuple) else array, role)


def read_vectors(source: Any, role: str) -> dict[str, Vector]:
    """Read one or more columns like `read_vector`. Those of an array are named by position."""
    if is_frame(source):
        found = read_frame(source).columns
    elif _is_two_dimensional(source):
        lines = as_dense_array(source).T
        found = {str(position): read_vector(line, role) for position, line in enumerate(lines)}
    else:
        found = {role: read_vector(source, role)}
    if not found:
        raise DataError(f"The {role} has no columns.")
    return found


def _is_two_dimensional(source: Any) -> bool:
    if isinstance(source, list | tuple):
        return bool(source) and np.ndim(source[0]) == 1
    return getattr(source, "ndim", 1) == 2


def select_columns(frame: Any, names: Sequence[str]) -> Any:
    """Narrow a frame. Dask then reads no other columns."""
    originals = _names(frame)
    chosen = [originals[own] for own in match_columns(names, list(originals)).values()]
    return frame.select(chosen) if hasattr(type(frame), "select") else frame[chosen]


def slice_rows(source: Any, begin: int, end: int) -> Any:
    """Slice a frame or an array by position."""
    return source.iloc[begin:end] if hasattr(source, "iloc") else source[begin:end]


def fold(name: str) -> str:
    """Return the form that names share if they differ only in letter case, or in how accents are stored.

    A column of several levels is named by a tuple here, and by its parts with spaces between in XGBoost.
    """
    if name.startswith("(") and name.endswith(")"):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            parts = ast.literal_eval(name)
            name = " ".join(map(str, parts)) if isinstance(parts, tuple) else name
    return unicodedata.normalize("NFC", name.casefold())


def find_columns(wanted: Sequence[str], present: Sequence[str]) -> dict[str, str]:
    """Return the column that each name means, for those that mean one.

    That is the column of the same name, or else the only one that has it in another letter case.
    No two names get the same column.
    """
    known = set(present)
    if known.issuperset(wanted):
        return {name: name for name in wanted}
    spare: dict[str, list[str]] = {}
    for name in known.difference(wanted):
        spare.setdefault(fold(name), []).append(name)
    claims = Counter(fold(name) for name in set(wanted) - known)
    found = {}
    for name in wanted:
        if name in known:
            found[name] = name
        elif len(spare.get(fold(name), ())) == claims[fold(name)] == 1:
            found[name] = spare[fold(name)][0]
    return found


def match_columns(wanted: Sequence[str], present: Sequence[str], origin: str = "The data") -> dict[str, str]:
    """Return the column that each name means, like `find_columns`, but raise if one means none."""
    found = find_columns(wanted, present)
    if absent := [name for name in wanted if name not in found]:
        spare = sorted(set(present).difference(found.values()))
        nearest = get_close_matches(fold(absent[0]), set(map(fold, spare)), n=1)
        similar = " or ".join(repr(name) for name in spare if [fold(name)] == nearest)
        hint = f"Did you mean {similar}?" if similar else f"Its columns are {format_list(present, 20)}."
        raise DataError(f"{origin} has no column {format_list(absent)}. {hint}")
    return found


def _names(frame: Any) -> dict[str, Any]:
    """Map each column's name as a string to its name in the frame."""
    if isinstance(frame, pa.Table | pa.RecordBatch):
        originals = names_without_index(frame.schema)
    elif nw.dependencies.is_pandas_dataframe(frame) and frame.columns.inferred_type == "string":
        originals = frame.columns.tolist()  # Many times faster than iterating.
    else:
        originals = list(
            frame.collect_schema() if nw.dependencies.is_polars_lazyframe(frame) else frame.columns
        )
    names = {str(name): name for name in originals}
    if len(names) < len(originals):
        repeated = [name for name, count in Counter(map(str, originals)).items() if count > 1]
        raise DataError(f"More than one column is named {format_list(repeated)}. Rename or drop the copies.")
    return names


def to_arrow(values: Any, name: str) -> pa.ChunkedArray:
    """Read the values of the column `name`."""
    try:
        column = (
            _series_to_arrow(values) if isinstance(values, nw.Series) else pa.array(values, from_pandas=True)
        )
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise DataError(f"Column {name!r} cannot be read: {error}. Give all its values one type.") from error
    if pa.types.is_run_end_encoded(column.type):
        column = pc.run_end_decode(column)
    return column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])


def _series_to_arrow(series: nw.Series[Any]) -> pa.Array | pa.ChunkedArray:
    if series.implementation.is_pandas():
        return series_to_arrow(series.to_native())
    if series.implementation.is_pyarrow() and is_numeric(series.to_native().type):
        return series.to_native()  # `to_arrow` would join its chunks, which only a dictionary gains by.
    if series.implementation.is_polars() and series.dtype in (nw.Int128, nw.UInt128):  # Arrow has neither.
        series = series.cast(nw.Float64)
    return series.to_arrow()


def _read_matrix(source: Any, pool: ColumnPool) -> Array:
    array = as_dense_array(source)
    if array.ndim != 2:
        given = f"shape {array.shape}" if array.ndim else f"a {type(source).__name__}"
        raise DataError(f"Features must be a frame or a 2-D array; got {given}.")
    try:
        if array.dtype.kind in "biufO":
            return _as_float32(array, pool)
    except (TypeError, ValueError):
        pass
    raise DataError(
        f"An array of features must hold numbers, not {array.dtype}. Pass text and dates in a frame."
    )


def _as_float32(array: Array, pool: ColumnPool) -> Array:
    if array.dtype == np.float32 or not isinstance(array, np.ndarray):
        return as_float32(array)
    narrow, step = np.empty_like(array, np.float32), max(_CHUNK_CELLS // max(array.shape[1], 1), 1)

    def convert(begin: int) -> None:
        chunk = array[begin : begin + step]
        if chunk.dtype.kind == "O":  # Nullable columns' `to_numpy` gives pandas' NA.
            import pandas as pd

            chunk = np.where(pd.isna(chunk), np.nan, chunk)
        narrow_into(narrow[begin : begin + step], chunk)

    # Objects hold the GIL.
    pool.map(convert, range(0, len(array), step), 0 if array.dtype.kind == "O" else step * array.shape[1])
    return narrow


def as_dense_array(source: Any) -> Array:
    """Return a dense array, with NaN for what is masked."""
    if is_sparse(source):  # Labels, such as scikit-learn's indicators. What is absent there is zero.
        return source.toarray()
    if isinstance(source, np.ma.MaskedArray):
        return np.ma.filled(source.astype(np.float64 if source.dtype.kind in "biuf" else object), np.nan)
    try:
        return namespace_of(source).asarray(source)
    except ValueError as error:
        raise DataError(f"The rows cannot be read as an array: {error}") from error
