"""Cuts a column like a table whose blocks' lengths are known only once they are computed.

It is all in the graph, so every block is computed once, on the reserved workers. The column is joined on
one of them, and each slice goes to its block of the table.
"""

from collections.abc import Sequence
from typing import Any

from dask.task_spec import List, Task, TaskRef
from dask.typing import Key

from gpuboost.cluster.graph import unchanged
from gpuboost.cluster.partitions import fresh_keys
from gpuboost.data.pairing import block_of, join, shape_of


def recut(column: Sequence[Any], table: Sequence[Any], tasks: dict[Key, Any]) -> list[TaskRef]:
    """Both are expressions for blocks of rows. Adds to `tasks`, and returns the column's new blocks."""
    shapes, slices, (joined,) = fresh_keys(len(table)), fresh_keys(len(table)), fresh_keys(1)
    # As tasks of their own, so that a frame that the column is packed with stays where it is.
    blocks = fresh_keys(len(column))
    tasks |= {key: Task(key, unchanged, block) for key, block in zip(blocks, column, strict=True)}
    tasks |= {key: Task(key, shape_of, block) for key, block in zip(shapes, table, strict=True)}
    tasks[joined] = Task(joined, join, List(*map(TaskRef, blocks)), List(*map(TaskRef, shapes)))
    tasks |= {key: Task(key, block_of, TaskRef(joined), index) for index, key in enumerate(slices)}
    return [TaskRef(key) for key in slices]
