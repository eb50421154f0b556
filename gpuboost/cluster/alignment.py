"""Pairing the row blocks of several Dask collections."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask
from dask.delayed import Delayed
from dask.task_spec import List, Task, TaskRef
from dask.typing import Key
from dask.utils import get_default_shuffle_method
from distributed import Future, futures_of

from gpuboost.cluster.graph import Graph, as_tasks
from gpuboost.cluster.partitions import Partitions, fresh_keys
from gpuboost.errors import DataError

_SHUFFLE_METHOD = "dataframe.shuffle.method"


def partitions_of(*collections: Any) -> Partitions:
    """Partition i is the tuple of each Dask DataFrame's, Series' or Array's i-th block of rows.

    Call it before reserving: like `optimize`, it may compute, say the divisions of a `set_index`.
    """
    aligned = _aligned(collections)
    # A shuffle through one machine's disk is Dask's choice when it sees no cluster.
    method = get_default_shuffle_method().replace("disk", "tasks")
    return replace(_build(aligned, method), without_p2p=partial(_build, aligned, "tasks"))


def _aligned(collections: Sequence[Any]) -> list[Any]:
    if not collections:
        raise DataError("There is no data: pass at least one Dask collection.")
    for collection in collections:
        if not (_is_array(collection) or _is_frame(collection)) or collection.ndim == 0:
            raise DataError(f"Expected a Dask DataFrame, Series or Array; got {type(collection).__name__}.")
    first = collections[0]
    aligned = [_align(collection, first) for collection in collections]
    counts = [c.numblocks[0] if _is_array(c) else c.npartitions for c in aligned]
    if len(set(counts)) > 1:
        raise DataError(
            f"The inputs cannot be aligned: they have {' and '.join(map(str, counts))} partitions, of "
            "unknown lengths. Take them from one frame, or make them arrays with known chunks "
            "(`to_dask_array(lengths=True)`, `compute_chunk_sizes()`)."
        )
    return aligned


def _align(collection: Any, first: Any) -> Any:
    if _is_array(collection) and _is_array(first):
        return _align_array(collection, first)
    if _is_frame(collection) and _is_frame(first) and collection is not first:
        return _align_frame(collection, first)
    return collection


def _align_array(array: Any, first: Any) -> Any:
    rows, wanted = array.shape[0], first.shape[0]
    if math.isnan(rows) or math.isnan(wanted) or array.chunks[0] == first.chunks[0]:
        return array
    if rows != wanted:
        raise DataError(f"The inputs cannot be aligned: they have {wanted} and {rows} rows.")
    return array.rechunk({0: first.chunks[0]}, method="tasks")


def _align_frame(frame: Any, first: Any) -> Any:
    if not (frame.known_divisions and first.known_divisions) or frame.divisions == first.divisions:
        return frame
    spans = [(each.divisions[0], each.divisions[-1]) for each in (first, frame)]
    if spans[0] != spans[1]:
        raise DataError(f"The inputs cannot be aligned: their indexes span {spans[0]} and {spans[1]}.")
    return frame.repartition(divisions=first.divisions)


def _build(collections: Sequence[Any], shuffle_method: str) -> Partitions:
    frames = [collection for collection in collections if _is_frame(collection)]
    arrays = [collection for collection in collections if _is_array(collection)]
    raw, frame_keys = _lower(frames, shuffle_method) if frames else ({}, [])
    for array in arrays:
        raw.update(array.__dask_graph__())
    count = len(frame_keys) if frames else arrays[0].numblocks[0]
    if any(array.numblocks[0] != count for array in arrays):
        raise DataError("The inputs cannot be aligned: Dask repartitions the frame. Persist it first.")
    tasks, outputs = as_tasks(raw), fresh_keys(count)
    layout = "".join("f" if _is_frame(collection) else "a" for collection in collections)
    for index, key in enumerate(outputs):
        blocks = [_row_block(array, (index,)) for array in arrays]
        packed = TaskRef(frame_keys[index]) if frames else None
        tasks[key] = Task(key, _assemble, index, layout, packed, *blocks)
    futures = futures_of([*raw.values(), *_delayed_inputs(frames)])
    return Partitions(Graph(tasks, outputs), futures={future.key: future for future in futures})


def _delayed_inputs(frames: Sequence[Any]) -> list[Delayed | Future]:
    """The graph of `from_delayed` names the futures among these, but does not hold them."""
    operands = (operand for frame in frames for node in frame.expr.walk() for operand in node.operands)
    return [operand for operand in operands if isinstance(operand, Delayed | Future)]


def _lower(frames: Sequence[Any], shuffle_method: str) -> tuple[dict[Key, Any], list[Key]]:
    """One graph for all the frames, so that columns of one file are read together."""
    import dask.dataframe as dd

    packed = dd.map_partitions(
        _pack, *frames, meta=frames[0]._meta, enforce_metadata=False, clear_divisions=True
    )
    # Dask's optimiser without its tuning step, which merges small reads differently for each frame.
    with dask.config.set({_SHUFFLE_METHOD: shuffle_method}):
        expression = packed.expr.simplify().lower_completely().simplify().lower_completely()
        return dict(expression.__dask_graph__()), expression.__dask_keys__()


def _row_block(array: Any, position: tuple[int, ...]) -> Any:
    """The task that joins an array's chunks along every axis after the given ones."""
    axis = len(position)
    if axis == array.ndim:
        return TaskRef((array.name, *position))
    parts = [_row_block(array, (*position, index)) for index in range(array.numblocks[axis])]
    return parts[0] if len(parts) == 1 else Task(None, _concatenate, List(*parts), axis)


def _concatenate(parts: list[Any], axis: int) -> Any:
    from dask.array.dispatch import concatenate_lookup

    return concatenate_lookup.dispatch(type(parts[0]))(parts, axis=axis)


def _pack(*blocks: Any) -> tuple[Any, ...]:
    return blocks


def _assemble(index: int, layout: str, frames: Sequence[Any] | None, *arrays: Any) -> tuple[Any, ...]:
    blocks_of = {"f": iter(frames or ()), "a": iter(arrays)}
    blocks = tuple(next(blocks_of[kind]) for kind in layout)
    lengths = [block.shape[0] for block in blocks]
    if len(set(lengths)) > 1:
        raise DataError(
            f"The inputs are not aligned: in partition {index} they have "
            f"{' and '.join(map(str, lengths))} rows. Take them from one frame, or chunk them alike."
        )
    return blocks


# By their attributes, so that arrays alone never import dask.dataframe.
def _is_array(collection: Any) -> bool:
    return dask.is_dask_collection(collection) and hasattr(type(collection), "numblocks")


def _is_frame(collection: Any) -> bool:
    return hasattr(type(collection), "known_divisions") and hasattr(type(collection), "map_partitions")
