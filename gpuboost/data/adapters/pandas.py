"""Converts pandas columns to Arrow, including those that Arrow would refuse or misread."""

import datetime
from collections.abc import Sequence
from decimal import Decimal
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa

_TEMPORAL = {"dates": datetime.date, "durations": datetime.timedelta, "times of day": datetime.time}
_PLAIN_NUMBERS = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))  # Booleans, integers, floats to 64 bits.


def series_to_arrow(series: Any) -> pa.Array | pa.ChunkedArray:
    """Convert a series to Arrow. A float's NaN stays NaN.

    Arrow marks nulls a bit at a time, so the common types go round that.
    """
    series = plain_series(series)
    if isinstance(series.dtype, np.dtype) and series.dtype.kind == "f" and series.dtype.itemsize >= 4:
        return pa.array(series.to_numpy(), from_pandas=False)
    if series.dtype.name != "category":
        return pa.array(series, from_pandas=True)
    empty, codes = pa.array(series.array[:0], from_pandas=True), np.ascontiguousarray(series.array.codes)
    has_nulls = codes.min(initial=0) < 0
    present = pa.py_buffer(np.packbits(codes >= 0, bitorder="little")) if has_nulls else None
    return pa.DictionaryArray.from_buffers(
        empty.type, len(codes), [present, pa.py_buffer(codes)], empty.dictionary
    )


def plain_numbers(frame: Any, positions: Sequence[int]) -> tuple[list[int], np.ndarray]:
    """Return which of those columns have one of NumPy's usual types of numbers, and these as float64."""
    import pandas as pd

    frame = frame if type(frame) is pd.DataFrame else pd.DataFrame(frame)  # A subclass may insist on columns.
    dtypes = frame.dtypes.tolist()
    found = [number for number, position in enumerate(positions) if dtypes[position] in _PLAIN_NUMBERS]
    chosen = [positions[number] for number in found]
    is_whole = chosen == list(range(len(dtypes)))
    return found, (frame if is_whole else frame.take(chosen, axis=1)).to_numpy(np.float64)


def plain_series(series: Any) -> Any:
    """Convert a series of a type that Arrow would refuse or misread to one that it reads."""
    import pandas as pd

    dtype = series.dtype
    if isinstance(dtype, pd.SparseDtype):
        return plain_series(series.sparse.to_dense())
    if isinstance(dtype, pd.PeriodDtype):
        return series.dt.start_time
    if isinstance(dtype, pd.CategoricalDtype):
        kind = dtype.categories.inferred_type
        if kind == "period":
            return plain_series(series.astype(dtype.categories.dtype))
        return series.cat.rename_categories(str) if kind == "interval" else series  # From `pandas.cut`.
    if not isinstance(dtype, np.dtype):
        return series
    if dtype.kind == "O":
        return _plain_objects(series)
    if dtype.kind == "f" and dtype.itemsize > 8:
        return series.astype(np.float64)
    return series if dtype.isnative else series.astype(dtype.newbyteorder("="))


def _plain_objects(series: Any) -> Any:
    """Give objects one type.

    Arrow goes by the first value: after a date it drops a time's hours, and takes a number for a date.
    """
    import pandas as pd

    inferred = pd.api.types.infer_dtype(series)
    if inferred in ("string", "boolean", "floating", "empty"):
        return series
    present = series.dropna()
    if inferred == "integer" and -(2**63) <= present.min() <= present.max() < 2**63:
        return series
    types = set(map(type, present))
    for name, family in _TEMPORAL.items():
        if {issubclass(each, family) for each in types} == {True, False}:
            raise TypeError(f"it mixes {name} with other values")
    if types and all(issubclass(each, datetime.date) for each in types) and types != {datetime.date}:
        zoned = {getattr(value, "tzinfo", None) is not None for value in present}
        if len(zoned) > 1:
            raise TypeError("only some of its times have a zone")
        if len(types) > 1:
            return pd.to_datetime(series, utc=True in zoned)
    if types and all(issubclass(each, Number) for each in types) and not types & {complex, bool}:
        return _object_numbers(series.where(series.notna(), np.nan))
    return series


def _object_numbers(series: Any) -> Any:
    """Convert decimals of any width or infinite, integers of any size, and mixtures of them."""
    numbers = series.astype(np.float64)
    if 2**53 <= numbers.abs().max() < 1e38 and (numbers.dropna() % 1 == 0).all():
        # Long ids stay exact, so that it shows if float32 merges them.
        return series.map(lambda value: Decimal(int(value)), na_action="ignore")
    return numbers
