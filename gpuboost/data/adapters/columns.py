"""Reads one column, in Arrow or on a GPU, as numbers, categories or dates."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from gpuboost.data.adapters.cudf import DeviceColumn
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of, to_host
from gpuboost.runtime.elementwise import apply_on_gpu

Column: TypeAlias = pa.ChunkedArray | DeviceColumn
Category: TypeAlias = int | str

MAX_CATEGORIES = 5_000_000
MAX_NAME_LENGTH = 10_000  # Of a column, a category or a class, in characters.

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_MAX_DECLARED = 4096  # Each unused category may be listed at every split in a model's file.
_MAX_ORDERED = 100_000  # Every partition's order is read in full, and compared with the others.
_INT64_LIMIT = 2**63
_ROWS_PER_LOOK_UP = 64  # Marking the codes of so many rows takes as long as looking up a value in Python.
_MIN_LOOK_UPS = 64  # A dictionary with no more values than this is always looked up whole.
_CACHED_ROWS = 1 << 17  # Their temporaries stay in a core's cache.


class FeatureKind(StrEnum):
    """How a feature's values are read."""

    NUMBER = "number"
    CATEGORY = "category"
    DATE = "date"
    EMPTY = "empty"  # Training saw no value of it, so no tree reads it.


def names_without_index(schema: pa.Schema) -> list[str]:
    """Return an Arrow schema's columns, without those that store a pandas index."""
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in schema.names if name not in index]


def kind_of(column: Column, name: str) -> FeatureKind | None:
    """Return the kind of a column; `None` if it has no values, and so fits any kind."""
    if _is_all_missing(column):
        return None
    dtype = value_type(column.type)
    if pa.types.is_timestamp(dtype) or pa.types.is_date(dtype):
        return FeatureKind.DATE
    if _is_duration(dtype) or is_numeric(column.type):
        return FeatureKind.NUMBER
    if is_string(dtype) or (pa.types.is_dictionary(column.type) and _is_plain(dtype)):
        return FeatureKind.CATEGORY
    raise DataError(
        f"Column {name!r} holds {column.type}, which trees cannot split. "
        "Convert it to numbers or text, or leave it out."
    )


def require_short(names: Iterable[Any], what: str) -> None:
    """Raise if a name is longer than `MAX_NAME_LENGTH`."""
    for name in names:
        if isinstance(name, str) and len(name) > MAX_NAME_LENGTH:
            raise DataError(
                f"{what} {name[:40]!r}... has {len(name):,} characters, and the limit is "
                f"{MAX_NAME_LENGTH:,}. Shorten it, or leave the column out."
            )


def _is_all_missing(column: Column) -> bool:
    if column.null_count == len(column):
        return True
    if isinstance(column, DeviceColumn):
        return False
    may_be_nan = pa.types.is_floating(column.type) and _is_missing(column[0].as_py())
    runs = (column[begin : begin + _CACHED_ROWS] for begin in range(0, len(column), _CACHED_ROWS))
    return may_be_nan and all(np.isnan(as_numbers(run)).all() for run in runs)


def _is_duration(dtype: pa.DataType) -> bool:
    """Whether it is a duration, or a time of day: the duration since midnight."""
    return pa.types.is_duration(dtype) or pa.types.is_time(dtype)


def _is_plain(dtype: pa.DataType) -> bool:
    return not (pa.types.is_nested(dtype) or isinstance(dtype, pa.BaseExtensionType))


def is_string(dtype: pa.DataType) -> bool:
    return pa.types.is_string(dtype) or pa.types.is_large_string(dtype) or pa.types.is_string_view(dtype)


def is_numeric(dtype: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(check(dtype) for check in checks)


def value_type(dtype: pa.DataType) -> pa.DataType:
    """Return the type of a dictionary's values, or any other type as it is."""
    return dtype.value_type if pa.types.is_dictionary(dtype) else dtype


def has_zone(column: Column) -> bool:
    return getattr(value_type(column.type), "tz", None) is not None


def declared_order(column: Column) -> tuple[Category, ...] | None:
    """Return an ordered categorical's categories from first to last, whether they occur or not."""
    if not (pa.types.is_dictionary(column.type) and column.type.ordered):
        return None
    dictionaries = _dictionaries(column)
    if max(map(len, dictionaries)) > _MAX_ORDERED:
        return None
    return common_order(tuple(map(as_category, one.to_pylist())) for one in dictionaries)


def declared_categories(column: Column) -> set[Category]:
    """Return a categorical's categories, whether they occur or not; none if it declares very many."""
    few = (one for one in _dictionaries(column) if len(one) <= _MAX_DECLARED)
    return {as_category(value) for one in few for value in one.to_pylist() if not _is_missing(value)}


def _dictionaries(column: Column) -> list[pa.Array]:
    if not pa.types.is_dictionary(column.type):
        return []
    return (
        [column.dictionary] if isinstance(column, DeviceColumn) else [one.dictionary for one in column.chunks]
    )


def common_order(orders: Iterable[tuple[Category, ...] | None]) -> tuple[Category, ...] | None:
    """Return the order that contains all the others, if there is one."""
    distinct = set(orders)
    if None in distinct:
        return None
    longest = max(filter(None, distinct), key=len, default=())

    def is_within_longest(order: Any) -> bool:
        rest = iter(longest)
        return all(category in rest for category in order)

    return longest if all(map(is_within_longest, distinct)) else None


def integer_type(column: Column) -> str:
    """Return NumPy's name for the type of a categorical's integers."""
    dtype = value_type(column.type)
    return str(dtype) if pa.types.is_integer(dtype) else "int64"


def common_integer_type(first: str, second: str) -> str:
    """Return the name of an integer type that holds both types, or else int64."""
    common = np.result_type(first, second)
    return common.name if common.kind in "iu" else "int64"


def as_numbers(column: Column) -> Array:
    """Return a numeric array, with NaN where a value is missing. Durations come in seconds."""
    if _is_duration(value_type(column.type)):
        return seconds_since(column, 0)
    if isinstance(column, DeviceColumn):
        if column.dictionary is not None:
            return _by_code(column, column.values, as_numbers(pa.chunked_array([column.dictionary])))
        is_ready = pa.types.is_floating(column.type)
        return column.values if is_ready else column.with_nans(column.values)
    column = _decoded(column)
    is_plain = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if column.type != pa.float32() and (column.null_count or not is_plain):
        column = column.cast(pa.float64(), safe=False)
    return column.to_numpy()


def as_float32(numbers: Array) -> Array:
    """Convert an array to float32. Both devices round alike."""
    if is_on_gpu(numbers) and numbers.dtype == np.float64:
        if numbers.flags.f_contiguous and not numbers.flags.c_contiguous:  # `ravel` would copy it.
            return as_float32(numbers.T).T
        narrow = namespace_of(numbers).empty(numbers.size, np.float32)
        apply_on_gpu(_narrowed, (numbers.ravel(),), (narrow,))
        return narrow.reshape(numbers.shape)
    with np.errstate(over="ignore"):  # Beyond float32's range is infinite, which trees can split.
        return numbers.astype(np.float32, copy=False)


def narrow_into(target: Array, numbers: Array) -> None:
    """Write `as_float32(numbers)` into `target`, on the host without a temporary array."""
    with np.errstate(over="ignore"):
        target[...] = as_float32(numbers) if is_on_gpu(numbers) else numbers


def split_chunks(column: Column) -> Sequence[Column]:
    """Split a numeric column into its chunks if they are long, so that they need not be joined."""
    if isinstance(column, DeviceColumn) or not is_numeric(column.type):
        return [column]
    is_worthwhile = 1 < column.num_chunks <= len(column) // (_CACHED_ROWS // 4)
    return [pa.chunked_array([chunk]) for chunk in column.chunks] if is_worthwhile else [column]


def _narrowed(wide: Array) -> Array:
    """Cast to float32. As an elementwise function it keeps subnormals, which CuPy's cast flushes to zero."""
    return wide.astype(np.float32)


def missing_rows(column: Column) -> Array | None:
    """Mark the rows that are null; `None` if there are none."""
    if not column.null_count:
        return None
    return column.missing if isinstance(column, DeviceColumn) else column.is_null().to_numpy()


def string_codes(column: Column) -> tuple[Array, pa.Array]:
    """Return each row's code and the distinct values, for a string column without nulls."""
    if isinstance(column, DeviceColumn):
        return column.factorize()
    chunks = [
        _without_views(chunk.dictionary).cast(pa.large_string()).take(chunk.indices)
        if pa.types.is_dictionary(chunk.type)
        else chunk.cast(pa.large_string())
        for chunk in column.chunks
    ]
    encoded = pa.concat_arrays(chunks).dictionary_encode()
    return encoded.indices.to_numpy(), encoded.dictionary


def seconds_since(column: Column, origin: int) -> Array:
    """Return seconds from `origin`, itself in seconds since 1970 UTC.

    A time without a zone is read as UTC.
    """
    if isinstance(column, DeviceColumn):
        if column.dictionary is not None:
            return _by_code(
                column, column.values, seconds_since(pa.chunked_array([column.dictionary]), origin)
            )
        return column.with_nans(_seconds(column.values, column.type.unit, origin))
    column = _decoded(column)
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    if pa.types.is_time(column.type):
        column = column.cast(pa.time64("ns"))
    seconds = _seconds(column.cast(pa.int64()).fill_null(0).to_numpy(), column.type.unit, origin)
    return np.where(column.is_null().to_numpy(), np.nan, seconds)


def _seconds(ticks: Array, unit: str, origin: int) -> Array:
    """Whole seconds are split off first, so that the unit cannot change the rounding."""
    per_second = _TICKS_PER_SECOND[unit]
    seconds = ticks // per_second
    return (seconds - origin) + (ticks - seconds * per_second) / per_second


def distinct_values(column: Column, enough: int) -> set[Any]:
    """Return the values that occur, or at least `enough` of them.

    A categorical's unused categories do not count: they differ by partition.
    """
    found: set[Any] = set()
    for values in _used_values(column):
        # Two more, since null and NaN may be among them.
        found.update(value for value in _as_list(values[: enough + 2]) if not _is_missing(value))
    return found


def distinct_categories(column: Column, limit: int) -> set[Category] | None:
    """Return the categories that occur, or `None` if they are more than `limit`."""
    dtype = value_type(column.type)
    if not is_string(dtype) and not pa.types.is_signed_integer(dtype):
        categories = {as_category(value) for value in distinct_values(column, limit + 1)}
        return categories if len(categories) <= limit else None
    # These are categories as they are, so too many are refused before they become Python's objects.
    values = pa.chunked_array(_used_values(column)).drop_null()
    return None if len(values) > limit and len(values.unique()) > limit else set(_as_list(values))


def _used_values(column: Column) -> list[pa.Array]:
    """Return for each chunk the values of its dictionary that occur."""
    return [_without_views(dictionary).take(used) for used, dictionary in _used_codes(column)]


def _as_list(values: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Return `values.to_pylist()`. By way of NumPy, the usual categories take a fraction of the time."""
    is_integer = pa.types.is_integer(values.type) and not values.null_count
    if is_integer or pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
        return values.to_numpy(zero_copy_only=False).tolist()
    return values.to_pylist()


def _used_codes(column: Column) -> list[tuple[Any, pa.Array]]:
    if isinstance(column, DeviceColumn):
        codes, dictionary = column.factorize()
        return [(to_host(column.xp.unique(codes[~column.missing])), dictionary)]
    return [(_used_in(chunk), chunk.dictionary) for chunk in _dictionary_chunks(column)]


def _used_in(chunk: pa.DictionaryArray) -> np.ndarray:
    is_used = np.zeros(len(chunk.dictionary) + 1, bool)
    for positions in _positions(chunk):
        is_used[positions] = True
        if is_used[1:].all():
            break
    return np.flatnonzero(is_used[1:])


def look_up(
    column: Column,
    code_of: Callable[[Any], float],
    known: Mapping[Any, float] | None = None,
    out: Array | None = None,
) -> Array:
    """Return `code_of(value)` for each row as float32, and NaN for a value that is missing.

    `known` has the codes of some values, which saves a call for each. The result may be written into `out`.
    """
    codes = known or {}

    def table_for(dictionary: pa.Array) -> np.ndarray:
        found = [
            codes[one] if one in codes else np.nan if _is_missing(one) else code_of(one)
            for one in _as_list(dictionary)
        ]
        return np.array([np.nan, *found], np.float32)

    def table_of_used(chunk: pa.DictionaryArray) -> np.ndarray:
        table, used = np.empty(len(chunk.dictionary) + 1, np.float32), _used_in(chunk)
        table[np.append(0, used + 1)] = table_for(_without_views(chunk.dictionary).take(used))
        return table

    if isinstance(column, DeviceColumn):
        rows, dictionary = column.factorize()
        return _by_code(column, rows, table_for(dictionary)[1:])
    values, done = out if isinstance(out, np.ndarray) else np.empty(len(column), np.float32), 0
    for chunk in _dictionary_chunks(column):
        # Each partition of a categorical has the dictionary of all, of which it may use little.
        is_large = len(chunk.dictionary) > max(len(chunk) // _ROWS_PER_LOOK_UP, _MIN_LOOK_UPS)
        table = table_of_used(chunk) if is_large else table_for(chunk.dictionary)
        for positions in _positions(chunk):
            # The default mode would buffer `out`.
            table.take(positions, out=values[done : done + len(positions)], mode="clip")
            done += len(positions)
    return values


def _positions(chunk: pa.DictionaryArray) -> Iterator[np.ndarray]:
    """Yield each row's position in the dictionary, from 1, with 0 for a null. Each run overwrites the last.

    Arrow's `fill_null` is many times slower.
    """
    indices = chunk.indices
    present, codes = indices.buffers()
    scratch = np.empty(min(len(indices), _CACHED_ROWS), np.intp)
    for begin in range(indices.offset, last := indices.offset + len(indices), _CACHED_ROWS):
        end = min(begin + _CACHED_ROWS, last)
        positions = scratch[: end - begin]
        positions[:] = np.frombuffer(codes, indices.type.to_pandas_dtype(), end)[begin:]
        positions += 1
        if indices.null_count:
            octets = np.frombuffer(present, np.uint8)[begin // 8 : end // 8 + 1]
            positions *= np.unpackbits(octets, bitorder="little")[begin % 8 :][: end - begin]
        yield positions


def _by_code(column: DeviceColumn, codes: Array, table: np.ndarray) -> Array:
    return column.with_nans(column.xp.asarray(table)[codes])


def as_category(value: Any) -> Category:
    """Return a value as an integer or a string, the two types of category in XGBoost's file.

    pandas makes 3 into 3.0 beside a missing value.
    """
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return int(value) if isinstance(value, int) and abs(value) < _INT64_LIMIT else str(value)


def _without_views(values: pa.Array) -> pa.Array:
    """Arrow cannot `take` from the string views that Polars makes."""
    return values.cast(pa.large_string()) if pa.types.is_string_view(values.type) else values


def _decoded(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def dictionary_encode(column: Column) -> Column:
    """Dictionary-encode a string column of the host, with the smallest type of index."""
    if isinstance(column, DeviceColumn) or not is_string(column.type):
        return column
    (encoded,) = _dictionary_chunks(column)
    index = pa.from_numpy_dtype(np.min_scalar_type(-1 - len(encoded.dictionary)))
    return pa.chunked_array(
        [pa.DictionaryArray.from_arrays(encoded.indices.cast(index), encoded.dictionary, safe=False)]
    )


def _dictionary_chunks(column: pa.ChunkedArray) -> list[pa.DictionaryArray]:
    if not pa.types.is_dictionary(column.type):
        if pa.types.is_null(column.type) or is_string(column.type):
            column = column.cast(pa.large_string())
        column = pa.chunked_array([column.combine_chunks().dictionary_encode()])
    return column.chunks


def _is_missing(value: Any) -> bool:
    return value is None or value != value
