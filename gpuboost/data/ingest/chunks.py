"""Splits a partition's features into row chunks, and encodes each as far as it can without the schema.

Numeric columns become float32 at once, so that the partition can be freed. The other columns are pending:
their codes depend on the schema, which is known only when all ranks have read all their partitions.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from gpuboost.data.adapters import columns
from gpuboost.data.adapters.columns import Column, FeatureKind
from gpuboost.data.adapters.frames import DenseMatrix, Frame, Table, read_table, slice_rows
from gpuboost.data.adapters.sparse import CsrMatrix, is_sparse, read_sparse
from gpuboost.data.categories import UnseenCategories
from gpuboost.data.column_pool import ColumnPool
from gpuboost.data.ingest.spill import ColumnsOnDisk, Handle, SpillBuffer, is_on_disk
from gpuboost.data.schema import Feature, Schema
from gpuboost.runtime.arrays import Array, is_on_gpu

_CELL_BYTES = 4
_CELLS_PER_ENTRY = 2  # A sparse entry has a value and an index.


@dataclass(frozen=True, kw_only=True)
class FeatureChunk:
    """The features of a range of a partition's rows, partly encoded."""

    begin: int  # Within the partition.
    rows: int
    width: int
    xp: ModuleType
    matrices: list[Handle[Array | CsrMatrix]]  # float32 [rows, some columns], side by side.
    entries: int | None = None  # The stored values, if it is sparse.
    # The rest is for frames.
    names: tuple[str, ...] | None = None
    pending: dict[str, Handle[Column]] = field(default_factory=dict)
    # The columns of `matrices`: all that are not pending, and the pending ones that have space reserved.
    matrix_names: tuple[str, ...] = ()

    def encode(
        self, schema: Schema, spill_buffer: SpillBuffer, pool: ColumnPool, unseen: UnseenCategories
    ) -> Handle[Array | CsrMatrix]:
        """Finish the encoding, and return the handle of float32 `[rows, features]`."""
        values = self._encode_pending(schema, spill_buffer, pool, unseen)
        return values if schema.missing is None else spill_buffer.keep(schema.with_nan_for_missing(values()))

    def _encode_pending(
        self, schema: Schema, spill_buffer: SpillBuffer, pool: ColumnPool, unseen: UnseenCategories
    ) -> Handle[Array | CsrMatrix]:
        """Matrices on disk are not written again: the pending columns join them at each read."""
        if self.names is None:
            schema.require_array(self.width)
            return self.matrices[0]
        order = schema.matched(self.names)
        positions = {name: position for position, name in enumerate(order)}
        is_spilled = any(map(is_on_disk, self.matrices))

        def fill(values: Array, their_columns: Iterable[int]) -> Array:
            targets = dict(zip(self.pending, their_columns, strict=True))

            def fill_one(name: str) -> None:
                feature = schema.features[positions[name]]
                feature.encode_into(values[:, targets[name]], self.pending[name](), unseen)

            pool.map(fill_one, list(targets), self.rows, self.xp is not np)
            return values

        has_final_order = len(self.matrices) == 1 and tuple(order) == self.matrix_names
        if has_final_order and not (self.pending and is_spilled):
            if self.pending:
                fill(self.matrices[0](), [positions[name] for name in self.pending])
            return self.matrices[0]
        count = len(self.pending)
        encoded = fill(self.xp.empty((self.rows, count), np.float32, order="F"), range(count))
        targets = [positions[name] for name in (*self.matrix_names, *self.pending)]
        assemble = partial(_assemble, targets, (self.rows, self.width), self.xp, pool)
        if is_spilled:
            return partial(assemble, [*self.matrices, spill_buffer.keep(encoded)])
        return spill_buffer.keep(assemble([*self.matrices, lambda: encoded]))


class Chunker:
    """Reads a partition's features in row chunks that fit the budget, and stores them as `FeatureChunk`s."""

    def __init__(
        self, spill_buffer: SpillBuffer, max_cells: int, known: Schema | None, pool: ColumnPool
    ) -> None:
        self._spill_buffer, self._max_cells, self._pool = spill_buffer, max_cells, pool
        self._staging = np.empty(0, np.float32)
        # In these columns a number may stand for a category.
        features = known.features if known else ()
        self._not_numeric = {feature.name for feature in features if feature.kind != FeatureKind.NUMBER}

    def split(
        self, source: Any, names: Sequence[str] | None, width: int | None
    ) -> Iterator[tuple[Any, Table]]:
        """Yield each row chunk, as a slice of `source` and as a table. Reading may copy, so it comes second.

        A frame's `names` may be only some of its `width` features.
        """
        if is_sparse(source):
            yield from ((None, table) for table in self._split_sparse(read_sparse(source, self._pool)))
            return
        if names is None and getattr(source, "ndim", None) != 2:
            yield source, read_table(source)  # A list, or something to refuse.
            return
        rows, step = len(source), self._rows_per_chunk(source, width)
        for begin in range(0, max(rows, 1), step):
            part = source if step >= rows else slice_rows(source, begin, begin + step)
            yield part, _dictionary_encode(read_table(part, names, self._pool), self._pool)

    def store(self, table: Table, begin: int, is_borrowed: bool) -> FeatureChunk:
        """Encode a table's numeric columns, and hold it in the spill buffer."""
        buffer, on_gpu = self._spill_buffer, table.xp is not np
        chunk = partial(FeatureChunk, begin=begin, rows=table.rows, width=table.width, xp=table.xp)
        if isinstance(table, CsrMatrix):
            return chunk(matrices=[buffer.keep(table, is_borrowed)], entries=table.nnz)
        if isinstance(table, DenseMatrix):
            return chunk(matrices=[buffer.keep(table.values, is_borrowed)])
        pending = {
            name: buffer.keep(column, is_borrowed and not pa.types.is_dictionary(column.type))
            for name, column in table.columns.items()
            if name in self._not_numeric or not columns.is_numeric(column.type)
        }
        # In memory, space for the pending columns saves a copy. On disk it would be wasted.
        reserves_space = buffer.fits(table.rows * table.width * _CELL_BYTES, on_gpu)
        names = tuple(name for name in table.columns if reserves_space or name not in pending)
        spills = not on_gpu and not buffer.fits(table.rows * len(names) * _CELL_BYTES, on_gpu=False)
        shape = table.rows, len(names)
        values = self._staging_matrix(*shape) if spills else table.xp.empty(shape, np.float32, order="F")

        def fill(position: int) -> None:
            Feature(names[position]).encode_into(values[:, position], table.columns[names[position]])

        numeric = [position for position, name in enumerate(names) if name not in pending]
        self._pool.map(fill, numeric, table.rows, on_gpu)
        matrix = buffer.spill(values) if spills else buffer.keep(values)
        return chunk(matrices=[matrix], names=tuple(table.columns), pending=pending, matrix_names=names)

    def release(self) -> None:
        """Free the staging matrix. Call it before the next partition is computed, when memory peaks."""
        self._spill_buffer.finish_spill()
        self._staging = np.empty(0, np.float32)

    def columns_at_once(self, rows: int) -> int:
        """Return how many Parquet columns to read together. As read, a value takes two cells or so."""
        return max(self._chunk_cells(on_gpu=False) // (2 * max(rows, 1)), 1)

    def _staging_matrix(self, rows: int, width: int) -> np.ndarray:
        """Reuse one matrix on the way to disk: the first touch of fresh memory costs more than the copy."""
        self._spill_buffer.finish_spill()
        if len(self._staging) < rows * width:
            self._staging = np.empty(rows * width, np.float32)
        return self._staging[: rows * width].reshape(width, rows).T

    def _rows_per_chunk(self, source: Any, width: int | None) -> int:
        on_gpu = hasattr(type(source), "to_cupy") or (width is None and is_on_gpu(source))
        if on_gpu and width is None and source.dtype == np.float32:
            return max(len(source), 1)  # It is where it will be binned, and needs no converting.
        return max(self._chunk_cells(on_gpu) // max(source.shape[1] if width is None else width, 1), 1)

    def _chunk_cells(self, on_gpu: bool) -> int:
        allowed = self._spill_buffer.block_bytes(on_gpu)
        return self._max_cells if allowed is None else min(allowed // _CELL_BYTES, self._max_cells)

    def _split_sparse(self, table: CsrMatrix) -> Iterator[CsrMatrix]:
        """A row counts as an entry, since it has an offset and a label."""
        xp, limit = table.xp, self._chunk_cells(table.xp is not np) // _CELLS_PER_ENTRY
        if len(table.data) + table.rows <= limit:
            yield table
            return
        costs, begin = table.indptr + xp.arange(table.rows + 1), 0
        while begin < table.rows:
            beyond = int(xp.searchsorted(costs, costs[begin : begin + 1] + limit, side="right")[0])
            end = max(beyond - 1, begin + 1)
            yield table.slice(begin, end)
            begin = end


def hstack_chunks(chunks: Sequence[FeatureChunk]) -> FeatureChunk:
    """Join chunks that hold different columns of the same rows."""
    if len(chunks) == 1:
        return chunks[0]
    return replace(
        chunks[0],
        width=sum(chunk.width for chunk in chunks),
        matrices=[matrix for chunk in chunks for matrix in chunk.matrices],
        names=tuple(name for chunk in chunks for name in chunk.names or ()),
        matrix_names=tuple(name for chunk in chunks for name in chunk.matrix_names),
        pending={name: column for chunk in chunks for name, column in chunk.pending.items()},
    )


def _assemble(
    targets: Sequence[int],
    shape: tuple[int, int],
    xp: ModuleType,
    pool: ColumnPool,
    matrices: Sequence[Handle[Array]],
) -> Array:
    """Copy the columns of `matrices`, in turn, to the columns `targets` of a new matrix."""
    values = xp.empty(shape, np.float32, order="F")
    done = 0

    def copy(move: tuple[Array, int]) -> None:
        values[:, move[1]] = move[0]

    for matrix in matrices:
        if isinstance(matrix, ColumnsOnDisk) and (run := _as_slice(targets[done : done + matrix.width])):
            matrix.read_into(values[:, run])
            done += matrix.width
        else:
            moves = list(zip(matrix().T, targets[done:], strict=False))
            pool.map(copy, moves, shape[0], xp is not np)
            done += len(moves)
            del moves  # Before the next is read.
    return values


def _as_slice(positions: Sequence[int]) -> slice | None:
    is_run = positions and list(positions) == list(range(positions[0], positions[0] + len(positions)))
    return slice(positions[0], positions[-1] + 1) if is_run else None


def _dictionary_encode(table: Table, pool: ColumnPool) -> Table:
    """Shrink string columns to a few bytes a row. Schema inference and encoding both start from the codes."""
    if not isinstance(table, Frame):
        return table
    strings = {name: column for name, column in table.columns.items() if columns.is_string(column.type)}
    coded = pool.map(columns.dictionary_encode, list(strings.values()), table.rows, table.xp is not np)
    return Frame(table.columns | dict(zip(strings, coded, strict=True)), table.rows, frozenset(strings))
