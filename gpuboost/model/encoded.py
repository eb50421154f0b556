"""Rows as the trees see them: float32 `[rows, features]`, dense or sparse, on either device."""

from types import ModuleType
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuboost.data.sparse import Sparse
from gpuboost.runtime.arrays import Array, namespace_of, to_host

Encoded: TypeAlias = Array | Sparse


class Stored(NamedTuple):
    """Sparse rows in the types that kernels take. `predict.cu` has the same layout."""

    bounds: Array  # int64 [rows + 1], from 0
    positions: Array  # int32, rising within a row
    entries: Array  # float32
    rows: int

    @classmethod
    def of(cls, sparse: Sparse) -> "Stored":
        xp, first, end = sparse.xp, int(sparse.bounds[0]), int(sparse.bounds[-1])
        return cls(
            sparse.bounds.astype(np.int64) - first,
            xp.ascontiguousarray(sparse.positions[first:end], np.int32),
            xp.ascontiguousarray(sparse.entries[first:end]),
            sparse.rows,
        )


def shape_of(values: Encoded) -> tuple[int, int]:
    return (values.rows, values.width) if isinstance(values, Sparse) else values.shape


def library_of(values: Encoded) -> ModuleType:
    return values.xp if isinstance(values, Sparse) else namespace_of(values)


def some_rows(values: Encoded, begin: int, end: int) -> Encoded:
    return values.slice(begin, end) if isinstance(values, Sparse) else values[begin:end]


def some_columns(values: Encoded, columns: np.ndarray) -> Array:
    if isinstance(values, Sparse):
        return values.dense(columns)
    xp = namespace_of(values)
    return xp.ascontiguousarray(values[:, xp.asarray(columns)])


def moved_to(xp: ModuleType, values: Encoded) -> Encoded:
    if library_of(values) is xp:
        return values
    move = to_host if xp is np else xp.asarray
    if not isinstance(values, Sparse):
        return move(values)
    stored = Stored.of(values)  # Without the entries of other rows.
    return Sparse(move(stored.bounds), move(stored.positions), move(stored.entries), values.width)
