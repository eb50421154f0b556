"""Reads sparse features. As in XGBoost, an absent entry is missing, and a stored zero is a zero."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np

from gpuboost.data.column_pool import SERIAL, ColumnPool
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of, to_host

_CHUNK_SIZE = 1 << 21  # In rows and in entries.


@dataclass(frozen=True)
class CsrMatrix:
    """A table in compressed sparse rows, on either device. A slice shares `indices` and `data` whole."""

    indptr: Array  # [rows + 1], into the next two.
    indices: Array  # The columns.
    data: Array  # float32
    width: int

    @classmethod
    def from_dense(cls, values: Array) -> "CsrMatrix":
        """Store the values of dense rows that are not missing."""
        rows, indices = (values == values).nonzero()
        indptr = rows.searchsorted(namespace_of(values).arange(len(values) + 1))
        return cls(indptr, indices, values[rows, indices], values.shape[1])

    @property
    def rows(self) -> int:
        return len(self.indptr) - 1

    @property
    def nnz(self) -> int:
        """The number of values that its rows store."""
        return int(self.indptr[-1] - self.indptr[0])

    @property
    def xp(self) -> ModuleType:
        return namespace_of(self.data)

    def slice(self, begin: int, end: int) -> "CsrMatrix":
        return replace(self, indptr=self.indptr[begin : end + 1])

    def host_chunks(self) -> Iterator[tuple[int, "CsrMatrix"]]:
        """Yield chunks on the host, each with its first row.

        `indptr` is int64 from 0, and `indices` int32.
        """
        begin = 0
        while begin < self.rows:
            indptr = to_host(self.indptr[begin : begin + _CHUNK_SIZE + 1]).astype(np.int64)
            last = 0
            while (first := last) < len(indptr) - 1:
                last = max(int(indptr.searchsorted(indptr[first] + _CHUNK_SIZE, side="right")) - 1, first + 1)
                stored = slice(int(indptr[first]), int(indptr[last]))
                indices = _for_kernels(self.indices[stored], np.int32)
                data = _for_kernels(self.data[stored], np.float32)
                yield (
                    begin + first,
                    CsrMatrix(indptr[first : last + 1] - stored.start, indices, data, self.width),
                )
            begin += last

    def dense(self, columns: np.ndarray | None = None) -> Array:
        """Return float32 `[rows, columns]`, with NaN for absent entries; by default, all columns."""
        xp, first, end = self.xp, int(self.indptr[0]), int(self.indptr[-1])
        stored, indices = xp.arange(first, end), self.indices[first:end]
        if columns is not None:
            targets = np.full(self.width, -1, np.int32)
            targets[columns] = np.arange(len(columns))
            indices = xp.asarray(targets)[indices]
            stored, indices = stored[indices >= 0], indices[indices >= 0]
        values = xp.full((self.rows, self.width if columns is None else len(columns)), np.nan, np.float32)
        rows = xp.searchsorted(self.indptr.astype(np.int64), stored, side="right") - 1
        values[rows, indices] = self.data[stored]
        return values


def indptr_of_dense(values: Array) -> Array:
    """Return the `indptr` that `CsrMatrix.from_dense` would make."""
    indptr = namespace_of(values).zeros(len(values) + 1, np.int64)
    (values == values).sum(axis=1).cumsum(out=indptr[1:])
    return indptr


def _for_kernels(array: Array, dtype: type) -> np.ndarray:
    view: np.ndarray = np.ascontiguousarray(to_host(array), dtype).view()
    view.flags.writeable = False  # Or numba compiles each kernel for both kinds.
    return view


def is_sparse(source: object) -> bool:
    """Whether it is a sparse matrix or array of SciPy or CuPy, in any format."""
    return hasattr(type(source), "tocsr")


def checked_csr(source: Any, pool: ColumnPool = SERIAL) -> Any:
    """Convert a sparse matrix to CSR, and check its indices.

    SciPy and CuPy accept offsets and indices that any kernel would follow out of their arrays.
    """
    if source.format in ("csr", "csc"):
        _check_indptr(source.indptr, len(source.indices))
    if source.format == "csc":
        _check_indices(source.indices, source.shape[0], "rows", pool)
    matrix = source.tocsr()
    _check_indices(matrix.indices, matrix.shape[1], "columns", pool)
    return matrix


def read_sparse(source: Any, pool: ColumnPool = SERIAL) -> CsrMatrix:
    """Read a SciPy or CuPy sparse matrix as float32."""
    if source.ndim != 2 or source.dtype.kind not in "biuf":
        raise DataError(f"Sparse features must be 2-D and real; got {source.dtype} of shape {source.shape}.")
    matrix = checked_csr(source, pool)
    if not matrix.has_canonical_format:  # A cell that is stored twice is the sum.
        matrix = matrix.copy()
        matrix.sum_duplicates()
    with np.errstate(over="ignore"):
        data = matrix.data.astype(np.float32, copy=False)
    return CsrMatrix(matrix.indptr, matrix.indices, data, matrix.shape[1])


def _check_indptr(indptr: Array, entries: int) -> None:
    if bool((indptr[1:] < indptr[:-1]).any()) or not 0 <= int(indptr[0]) <= int(indptr[-1]) <= entries:
        raise DataError(
            f"The sparse matrix's indptr must rise from 0 to its {entries:,} entries. Correct it."
        )


def _check_indices(indices: Array, count: int, axis: str, pool: ColumnPool) -> None:
    if not len(indices):
        return
    unsigned = indices.view(f"u{indices.itemsize}")
    spans = [(0, len(indices))] if is_on_gpu(indices) else pool.threads.divide(len(indices), 1)
    if max(pool.threads.map(lambda span: int(unsigned[slice(*span)].max()), spans, len(indices))) >= count:
        raise DataError(
            f"The sparse matrix has {count:,} {axis}, but its indices run from {int(indices.min()):,} "
            f"to {int(indices.max()):,}. Correct its shape or its indices."
        )
