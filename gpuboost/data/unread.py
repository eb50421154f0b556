"""Parquet that a rank reads a few columns at a time, since a row group may be larger than its memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Unread:
    names: Sequence[str]
    read: Callable[[Sequence[str]], Any]  # Gives a frame of those columns.


def unread_partitions(frame: Any) -> list[Unread] | None:
    """`None` unless the Dask collection is just `read_parquet`, perhaps of some columns."""
    if not hasattr(type(frame), "known_divisions") or frame.ndim != 2:
        return None
    from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine

    # Simplifying a whole query would be work for nothing, and may compute.
    if not all(type(node).__name__ in ("Projection", "ReadParquetFSSpec") for node in frame.expr.walk()):
        return None
    *_, reading = frame.expr.walk()
    graph, names = reading.__dask_graph__(), list(frame.columns)
    tasks = [graph[key] for key in reading.__dask_keys__()]
    if not all(isinstance(name, str) for name in names):
        return None
    if not all(getattr(getattr(task, "func", None), "engine", None) is ArrowDatasetEngine for task in tasks):
        return None
    return [Unread(names, partial(_read_columns, task.func, task.args)) for task in tasks]


def _read_columns(function: Any, arguments: Sequence[Any], names: Sequence[str]) -> Any:
    """As Dask's optimiser narrows the reading, so that all of `read_parquet`'s options hold."""
    return function.project_columns(list(names))(*arguments)
