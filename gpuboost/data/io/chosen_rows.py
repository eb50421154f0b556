"""Finds the rows of Parquet files that are live and that a filter chooses.

The client does this once, and notes the result in the row groups. Every split then knows its length before it
is read, and all attempts of a job read the same rows.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpuboost.data.adapters.columns import value_type
from gpuboost.data.io.filters import RowFilter, bounds_of
from gpuboost.data.io.listing import Bounds, ListedFile, Statistics
from gpuboost.data.io.parquet import Footer, ParquetReader
from gpuboost.data.io.splits import ColumnRequest, FileScan, RowGroup

_THREADS = 8  # Each holds a batch of the filter's columns, and a byte for each row of its file.
# The kinds of type whose statistics are used. Within a kind, converting keeps the order of values.
_ORDERED_KINDS = (
    pa.types.is_integer,
    lambda one: one in (pa.float32(), pa.float64()),
    lambda one: one in (pa.string(), pa.large_string()),
    pa.types.is_boolean,
    pa.types.is_date32,
    pa.types.is_timestamp,
    pa.types.is_decimal,
)


def keep_chosen_rows(
    scan: FileScan,
    files: Sequence[ListedFile],
    footers: Sequence[Footer],
    row_filter: RowFilter | None,
    filter_readers: Sequence[ParquetReader],
) -> FileScan:
    """Return the scan without the other rows. `filter_readers` read each file's columns of the filter."""
    all_groups = [groups for _, groups in scan.files]
    with ThreadPoolExecutor(_THREADS) as pool:
        chosen = list(pool.map(partial(_choose, row_filter), files, footers, filter_readers, all_groups))
    pairs = zip(scan.files, chosen, strict=True)
    return replace(
        scan,
        files=[(replace(reader, skips_rows=kept != groups), kept) for (reader, groups), kept in pairs],  # type: ignore[type-var]
    )


def _choose(
    row_filter: RowFilter | None,
    file: ListedFile,
    footer: Footer,
    reader: ParquetReader,
    groups: Sequence[RowGroup],
) -> list[RowGroup]:
    lengths = [group.rows for group in groups]
    live = file.live_rows(lengths)
    if not groups or (live is None and row_filter is None):
        return list(groups)
    masks = np.split(np.ones(sum(lengths), bool) if live is None else live, np.cumsum(lengths)[:-1])
    if row_filter:
        _apply(row_filter, footer, reader, list(zip(groups, masks, strict=True)))
    return [group.keeping(mask) for group, mask in zip(groups, masks, strict=True) if mask.any()]


def _apply(
    row_filter: RowFilter,
    footer: Footer,
    reader: ParquetReader,
    groups: Sequence[tuple[RowGroup, np.ndarray]],
) -> None:
    """Clear the masks where the filter fails. Only row groups that the statistics leave open are read."""
    statistics = _statistics(footer, reader, row_filter.schema)
    verdicts = zip(groups, row_filter.may_match(statistics), row_filter.may_fail(statistics), strict=True)
    undecided = []
    for (group, mask), may_match, may_fail in verdicts:
        if not may_match:
            mask[:] = False
        elif may_fail and mask.any():
            undecided.append((group, mask))
    if not undecided:
        return
    batches = reader.read(
        [group for group, _ in undecided], list(map(ColumnRequest, row_filter.schema.names))
    )
    chosen = np.concatenate([row_filter.apply(batch) for batch in batches])
    if len(chosen) != sum(group.rows for group, _ in undecided):
        raise reader.file.changed_error()
    for _, mask in undecided:
        mask &= chosen[: len(mask)]
        chosen = chosen[len(mask) :]


def _statistics(footer: Footer, reader: ParquetReader, schema: pa.Schema) -> list[Statistics]:
    """Return what the footer says about these columns in each row group."""
    paths = [column.path for column in footer.metadata.schema]
    found = [dict(reader.constants) for _ in range(footer.metadata.num_row_groups)]
    for field in schema:
        stored = reader.stored(field.name)
        if field.name in reader.constants or stored.period or paths.count(stored.name) != 1:
            continue
        stored_type = value_type(footer.schema.field(stored.name).type)
        if not any(is_kind(stored_type) and is_kind(field.type) for is_kind in _ORDERED_KINDS):
            continue
        for at, known in enumerate(found):
            chunk = footer.metadata.row_group(at).column(paths.index(stored.name))
            if (one := _chunk_statistics(chunk, stored_type, field.type)) is not None:
                known[field.name] = one
    return list(found)


def _chunk_statistics(
    chunk: pq.ColumnChunkMetaData, stored: pa.DataType, target: pa.DataType
) -> pa.Scalar | Bounds | None:
    if (statistics := chunk.statistics) is None:
        return None
    nulls = statistics.null_count if statistics.has_null_count else None
    if nulls == chunk.num_values:
        return pa.scalar(None, target)
    try:
        bounds = bounds_of(statistics.min, statistics.max, stored, nulls != 0)
        return bounds and Bounds(bounds.low.cast(target), bounds.high.cast(target), nulls != 0)
    except (
        pa.ArrowException,
        ValueError,
        OverflowError,
    ):  # Such as a string that was cut within a character.
        return None
