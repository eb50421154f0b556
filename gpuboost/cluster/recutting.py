"""Cuts a column like a table whose blocks' lengths are known only once they are computed.

It is all in the graph, so every block is computed once, on the reserved workers. The column is joined on
one of them, and each slice goes to its block of the table.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from gpuboost.cluster.partitions import fresh_keys
from gpuboost.errors import DataError


class _Shape(NamedTuple):
    rows: int
    counts_from_zero: bool  # Its index is only the rows' positions.


class _Joined(NamedTuple):
    values: Any
    bounds: list[int]
    drops_index: bool


def recut(column: Sequence[Any], table: Sequence[Any], tasks: dict[Key, Any]) -> list[TaskRef]:
    """Both are expressions for blocks of rows. Adds to `tasks`, and returns the column's new blocks."""
    shapes, slices, (joined,) = fresh_keys(len(table)), fresh_keys(len(table)), fresh_keys(1)
    # As tasks of their own, so that a frame that the column is packed with stays where it is.
    blocks = fresh_keys(len(column))
    tasks |= {key: Task(key, _same, block) for key, block in zip(blocks, column, strict=True)}
    tasks |= {key: Task(key, _shape, block) for key, block in zip(shapes, table, strict=True)}
    tasks[joined] = Task(joined, _join, List(*map(TaskRef, blocks)), List(*map(TaskRef, shapes)))
    tasks |= {key: Task(key, _slice, TaskRef(joined), index) for index, key in enumerate(slices)}
    return [TaskRef(key) for key in slices]


def lengths_differ(first: int, other: int) -> DataError:
    return DataError(
        f"The inputs cannot be aligned: they have {first:,} and {other:,} rows. Give them the same rows."
    )


def concatenate(parts: list[Any], axis: int) -> Any:
    from dask.array.dispatch import concatenate_lookup

    return concatenate_lookup.dispatch(type(parts[0]))(parts, axis=axis)


def _shape(block: Any) -> _Shape:
    if not hasattr(block, "iloc"):
        return _Shape(block.shape[0], counts_from_zero=True)
    return _Shape(len(block), block.index.equals(block.reset_index(drop=True).index))


def _join(blocks: list[Any], shapes: list[_Shape]) -> _Joined:
    bounds, rows = [0, *accumulate(shape.rows for shape in shapes)], sum(len(block) for block in blocks)
    if rows != bounds[-1]:
        raise lengths_differ(bounds[-1], rows)
    if not hasattr(blocks[0], "iloc"):
        return _Joined(concatenate(blocks, 0), bounds, drops_index=False)
    from dask.dataframe.dispatch import concat

    # An empty block's type is often only a guess.
    values = concat([block for block in blocks if len(block)] or blocks[:1])
    # Each file that Dask reads has its rows numbered afresh. Such indexes say nothing about pairs.
    is_positional = all(shape.counts_from_zero for shape in shapes) and _only_counts(values.index.to_numpy())
    return _Joined(values, bounds, is_positional)


def _only_counts(index: np.ndarray) -> bool:
    """Whether it is runs of 0, 1, 2..."""
    return index.dtype.kind == "i" and bool(((index == 0) | (np.diff(index, prepend=-1) == 1)).all())


def _slice(joined: _Joined, index: int) -> Any:
    rows = slice(*joined.bounds[index : index + 2])
    block = (joined.values.iloc[rows] if hasattr(joined.values, "iloc") else joined.values[rows]).copy()
    return block.reset_index(drop=True) if joined.drops_index else block


def _same(block: Any) -> Any:
    return block
