"""Sparse features. As in XGBoost, an absent entry is missing, and a stored zero is a zero."""

from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np

from gpuboost.errors import DataError
from gpuboost.runtime.arrays import Array, namespace_of


@dataclass(frozen=True)
class Sparse:
    """Compressed rows, on either device."""

    bounds: Array  # [rows + 1], into the next two.
    positions: Array
    entries: Array  # float32
    width: int

    @property
    def rows(self) -> int:
        return len(self.bounds) - 1

    @property
    def xp(self) -> ModuleType:
        return namespace_of(self.entries)

    def slice(self, begin: int, end: int) -> "Sparse":
        return replace(self, bounds=self.bounds[begin : end + 1])

    def dense(self, columns: np.ndarray | None = None) -> Array:
        """float32 `[rows, columns]`; by default, all columns."""
        xp, first, end = self.xp, int(self.bounds[0]), int(self.bounds[-1])
        stored, positions = xp.arange(first, end), self.positions[first:end]
        if columns is not None:
            targets = np.full(self.width, -1, np.int32)
            targets[columns] = np.arange(len(columns))
            positions = xp.asarray(targets)[positions]
            stored, positions = stored[positions >= 0], positions[positions >= 0]
        values = xp.full((self.rows, self.width if columns is None else len(columns)), np.nan, np.float32)
        rows = xp.searchsorted(self.bounds.astype(np.int64), stored, side="right") - 1
        values[rows, positions] = self.entries[stored]
        return values


def is_sparse(source: object) -> bool:
    """SciPy's and CuPy's matrices and arrays, in any format."""
    return hasattr(type(source), "tocsr")


def read_sparse(source: Any) -> Sparse:
    if source.ndim != 2 or source.dtype.kind not in "biuf":
        raise DataError(f"Sparse features must be 2-D and real; got {source.dtype} of shape {source.shape}.")
    matrix = source.tocsr()
    if not matrix.has_canonical_format:  # A cell that is stored twice is the sum.
        matrix = matrix.copy()
        matrix.sum_duplicates()
    with np.errstate(over="ignore"):
        entries = matrix.data.astype(np.float32, copy=False)
    return Sparse(matrix.indptr, matrix.indices, entries, matrix.shape[1])
