"""A checksum of a dataset's rows that does not depend on which rank holds them.

It is the sum, modulo 2**64, of each cell's value times an odd key of its row's position and one of its
column's. So any blocks add up to the same, and one changed value always shows. It guards against accidents,
not against forgery. Checkpoints store it: to change it is to change their format.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.adapters.sparse import CsrMatrix
from gpuboost.data.ingest.blocks import EncodedBlock, EncodedRows
from gpuboost.data.sort_keys import MISSING_KEY, key_of_bits
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of, to_host
from gpuboost.runtime.cpu.threads import Threads, kernel
from gpuboost.runtime.cuda.launch import Kernel, StridedMatrix, blocks_for, filling_grid

ROLES = ("label", "weight", "base_margin")  # A block's arrays beside its features.

_MODULUS = 2**64
_FIRST_COLUMN_KEY = 2**62  # Beyond any row's position.
# Odd, so that what is hashed along with the labels cannot pass for them.
_BASE_MARGIN_KEY, _GROUP_KEY = 0xD6E8FEB86659FD93, 0xA0761D6478BD642F
_HOST_BATCH_ROWS = 2048  # Their keys stay in cache.
_ADD_CHECKSUM = Kernel("add_checksum", Path(__file__).parents[2] / "kernels" / "cuda" / "checksum.cu")
_GPU_THREADS, _GPU_CELLS_PER_BLOCK, _GPU_BLOCKS_PER_PROCESSOR = 256, 2048, 8


@dataclass(frozen=True)
class DataChecksum:
    """A dataset's number of rows and its checksums. Checkpoints store the fields by name."""

    rows: int
    features: int
    labels: int  # It also covers the base margins and the bounds of query groups.
    weights: int | None


class ChecksumBuilder:
    """Adds up a `DataChecksum` from parts of the rows, which may come in any order.

    Values count as `order_key` sees them, so all NaNs and absent entries are alike. Dense rows are read where
    they lie. `first_row` is a position among the rows of all ranks.
    """

    def __init__(self, rows: EncodedRows, threads: Threads, comm: Communicator) -> None:
        self._rows, self._threads, self._comm = rows, threads, comm
        self._features = self._labels = self._weights = 0

    def add_features(self, values: Array | CsrMatrix, first_row: int) -> None:
        self._features += self._sum_of(values, first_row)

    def add_role(self, role: str, values: Array, first_row: int) -> None:
        """Add some rows of one of a block's `ROLES`, shaped as the block has them."""
        total = self._sum_of(values.T, first_row)
        if role == "weight":
            self._weights += total
        else:
            self._labels += total if role == "label" else _BASE_MARGIN_KEY * total

    def add_groups(self, block: EncodedBlock) -> None:
        if block.group_starts is not None:
            starts = block.group_starts + block.first_row
            self._labels += _GROUP_KEY * int(_key(starts.view(np.uint64)).sum())

    def finish(self) -> DataChecksum:
        """Return the checksum of all ranks' blocks. Every rank calls it, once it has added its own."""
        of_ranks = self._comm.allgather((self._features, self._labels, self._weights))
        features, labels, weights = (sum(part) % _MODULUS for part in zip(*of_ranks, strict=True))
        return DataChecksum(
            rows=self._rows.total_rows,
            features=features,
            labels=labels,
            weights=weights if self._rows.is_weighted else None,
        )

    def _sum_of(self, array: Array | CsrMatrix, first_row: int) -> int:
        self._comm.raise_if_aborted()
        if isinstance(array, CsrMatrix):
            return _sum_of_sparse(array, first_row, self._threads)
        values = array if array.ndim == 2 else array[:, None]
        if is_on_gpu(values):
            return sum_on_gpu(values, first_row)
        return sum_on_host(values, first_row, self._threads)


def checksum_rows(rows: EncodedRows, threads: Threads, comm: Communicator) -> DataChecksum:
    """Return the checksum of all ranks' rows, in a pass of its own."""
    builder = ChecksumBuilder(rows, threads, comm)
    for block in rows.blocks:
        builder.add_features(block.values, block.first_row)
        builder.add_groups(block)
        for role in ROLES:
            if (values := getattr(block, role)) is not None:
                builder.add_role(role, values, block.first_row)
    return builder.finish()


def sum_on_gpu(values: Array, first_row: int) -> int:
    """Return the checksum of a dense matrix by a GPU kernel."""
    firsts = int(first_row), _FIRST_COLUMN_KEY
    if _lies_by_column(values):  # Rows and columns count alike, so a warp can always read adjacent cells.
        values, firsts = values.T, firsts[::-1]
    total = namespace_of(values).zeros(1, np.uint64)
    blocks, _ = filling_grid(blocks_for(values.size, _GPU_CELLS_PER_BLOCK), 1, _GPU_BLOCKS_PER_PROCESSOR)
    _ADD_CHECKSUM(blocks, _GPU_THREADS, StridedMatrix.of(values), *firsts, total)
    return int(to_host(total)[0])


def sum_on_host(values: np.ndarray, first_row: int, threads: Threads) -> int:
    """Return the checksum of a dense matrix by a CPU kernel."""
    by_column = _lies_by_column(values)
    lines = (values.T if by_column else values).view(np.int32)
    lines.flags.writeable = False  # Or numba compiles the kernel for both kinds.
    column_keys, sums = _column_keys(values.shape[1]), []

    def add_range(begin: int, end: int) -> None:
        sums.append(int(_sum_rows(lines, by_column, column_keys, first_row, begin, end)))

    threads.parallel_for(len(values), values.shape[1], add_range)
    return sum(sums) % _MODULUS


def _sum_of_sparse(matrix: CsrMatrix, first_row: int, threads: Threads) -> int:
    column_keys, sums = _column_keys(matrix.width), []

    def add_range(chunk: CsrMatrix, first_row: int, begin: int, end: int) -> None:
        indptr, bits = chunk.indptr[begin : end + 1], chunk.data.view(np.int32)
        sums.append(int(_sum_entries(indptr, chunk.indices, bits, column_keys, first_row + begin)))

    for begin, chunk in matrix.host_chunks():
        threads.parallel_for(
            chunk.rows, len(chunk.data) // chunk.rows + 1, add_range, chunk, first_row + begin
        )
    return sum(sums) % _MODULUS


def _lies_by_column(values: Array) -> bool:
    return bool(values.flags.f_contiguous or values.strides[0] < values.strides[1])


def _column_keys(width: int) -> np.ndarray:
    return _key(np.arange(width, dtype=np.uint64) + np.uint64(_FIRST_COLUMN_KEY))


def _key(position: Array) -> Array:
    mixed = (position + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed ^ (mixed >> np.uint64(29))) | np.uint64(1)


_one_key = kernel(_key)


@kernel
def _sum_rows(
    lines: np.ndarray, by_column: bool, column_keys: np.ndarray, first_row: int, begin: int, end: int
) -> np.uint64:
    total, row_keys = np.uint64(0), np.empty(_HOST_BATCH_ROWS, np.uint64)
    for batch in range(begin, end, _HOST_BATCH_ROWS):
        rows = min(_HOST_BATCH_ROWS, end - batch)
        for row in range(rows):
            row_keys[row] = _one_key(np.uint64(first_row + batch + row))
        if by_column:
            for column in range(len(lines)):
                total += column_keys[column] * _sum_line(lines[column, batch : batch + rows], row_keys)
        else:
            for row in range(rows):
                total += row_keys[row] * _sum_line(lines[batch + row], column_keys)
    return total


@kernel
def _sum_line(bits: np.ndarray, keys: np.ndarray) -> np.uint64:
    total = np.uint64(0)
    for index in range(len(bits)):
        total += np.uint64(np.uint32(key_of_bits(bits[index]))) * keys[index]
    return total


@kernel
def _sum_entries(
    indptr: np.ndarray, indices: np.ndarray, bits: np.ndarray, column_keys: np.ndarray, first_row: int
) -> np.uint64:
    """A row's sum is that of a row of missing values, corrected for each entry."""
    total, missing = np.uint64(0), np.uint64(MISSING_KEY)
    all_missing = missing * column_keys.sum()
    for row in range(len(indptr) - 1):
        line = all_missing
        for entry in range(indptr[row], indptr[row + 1]):
            line += (np.uint64(np.uint32(key_of_bits(bits[entry]))) - missing) * column_keys[indices[entry]]
        total += line * _one_key(np.uint64(first_row + row))
    return total
