"""Turns a dict or a list of records, as a web service gets them, into a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gpuboost.data.adapters.frames import match_columns, to_arrow
from gpuboost.errors import DataError


def are_records(source: Any) -> bool:
    """Whether it is a dict, or a list that starts with one."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    return isinstance(first, Mapping)


def records_as_table(source: Any, names: Sequence[str]) -> pa.Table:
    """Return the fields `names` of one record, of a list of records, or of a dict of columns.

    A record that lacks one is refused, since a misspelt field would otherwise count as missing.
    """
    if isinstance(source, Mapping):
        fields = _fields(source, names, "The dict")
        is_record = not any(map(_is_column, fields.values()))
        columns = {name: [value] for name, value in fields.items()} if is_record else fields
    else:
        records = [_fields(one, names, f"Record {at:,}") for at, one in enumerate(source)]
        columns = {name: [one[name] for one in records] for name in names}
    if len({len(column) if _is_column(column) else None for column in columns.values()}) > 1:
        raise DataError("A dict must hold one value for each feature, or lists of one length.")
    return pa.table({name: to_arrow(column, name) for name, column in columns.items()})


def _fields(record: Any, names: Sequence[str], origin: str) -> dict[str, Any]:
    if not isinstance(record, Mapping):
        raise DataError(f"{origin} is a {type(record).__name__}. Give every record as a dict.")
    present = {str(key): value for key, value in record.items()}
    keys = match_columns(names, list(present), origin)
    return {name: present[key] for name, key in keys.items()}


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or np.ndim(value) > 0
