"""Turns partitions into encoded blocks, once the ranks have agreed on the schema and the labels."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data import zeros
from gpuboost.data.adapters import vectors
from gpuboost.data.adapters.frames import Vector
from gpuboost.data.categories import UnseenCategories
from gpuboost.data.column_pool import ColumnPool
from gpuboost.data.diagnostics import format_list
from gpuboost.data.ingest.blocks import BlockShape, EncodedBlock, EncodedRows
from gpuboost.data.ingest.chunks import Chunker, FeatureChunk
from gpuboost.data.ingest.class_weights import sum_by_class, times_class_weights
from gpuboost.data.ingest.infer_schema import infer_schema, parse_string_features
from gpuboost.data.ingest.labels import (
    Classes,
    LabelSummary,
    check_base_margins,
    check_weights,
    encode_labels,
    summarize_labels,
)
from gpuboost.data.ingest.partition import Partition
from gpuboost.data.ingest.query_groups import RowRange, exchange_blocks, find_groups
from gpuboost.data.ingest.reader import PartitionReader
from gpuboost.data.ingest.spill import Handle, SpillBuffer, owner_of
from gpuboost.data.roles import ColumnRoles, names_in
from gpuboost.data.schema import Schema
from gpuboost.errors import DataError
from gpuboost.objectives.objectives import Task
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cpu.threads import Threads

_HOST_BLOCK_CELLS = 1 << 26  # The most in a block. Host rows go to a GPU a block at a time.
_ENCODED_ROLES = ("label", "weight", "base_margin")


class IngestedPartitions:
    """One input's partitions on this rank, read and checked, but not yet encoded.

    All ranks construct it together, and call its methods in the same order: `find_schema`,
    `precision_warnings`, `class_totals` and `weigh_classes` for training data, then `encode`, then
    `unseen_warnings` and `zero_counts`.
    """

    def __init__(
        self,
        partitions: Iterable[tuple[int, Sequence[Any]]],
        roles: ColumnRoles,
        comm: Communicator,
        is_interval: bool = False,
        spill_buffer: SpillBuffer | None = None,
        known: Schema | None = None,
        infers_schema: bool = True,
        threads: Threads | None = None,
    ) -> None:
        """Read the partitions, and check their labels, weights, margins and query groups.

        With `is_interval` the label has two columns, and the upper may be infinite. `known` is an initial
        model's schema, or for an evaluation set, training's.
        """
        self._roles, self._comm, self._spill_buffer = roles, comm, spill_buffer or SpillBuffer()
        # Each thread has its temporaries, and Arrow keeps freed memory for each.
        threads = threads if threads and not self._spill_buffer.is_tight else Threads(1)
        self._pool = ColumnPool(threads, comm.raise_if_aborted)
        reader = PartitionReader(
            roles,
            comm,
            spill_buffer=self._spill_buffer,
            chunker=Chunker(self._spill_buffer, _HOST_BLOCK_CELLS, known, self._pool),
            pool=self._pool,
            infers_schema=infers_schema,
        )
        self.partitions, self.bytes_moved = reader.read(partitions)
        self._summary, self._sample = reader.summary, reader.sample
        self._unseen, self._zero_counts = UnseenCategories(), list[zeros.ZeroCounts]()
        self._class_weights: np.ndarray | None = None
        self._first_rows, self.total_rows = self._count_rows()

        self.label_name = self._describe("label")
        self.labels: LabelSummary = summarize_labels(self.partitions, self.label_name, comm, is_interval)
        self._margin_columns, self._groups = 0, None
        if roles.weight is not None:
            check_weights(self.partitions, self._describe("weight"), comm)
        if roles.base_margin is not None:
            self._margin_columns = check_base_margins(self.partitions, self._describe("base_margin"), comm)
        if roles.group is not None:
            self._groups = find_groups(self.partitions, self._first_rows, self._describe("group"), comm)

    @property
    def has_groups(self) -> bool:
        return self._groups is not None

    def find_schema(self, missing: float | None = None, earlier: Schema | None = None) -> Schema:
        """Infer the schema of the partitions of all ranks.

        Strings that the trees of an `earlier` schema took for categories stay so, whatever they look like.
        """
        schema, strings = infer_schema(self._comm.allgather(self._summary), missing)
        schema = schema.with_date_orders(self._roles.date_orders)
        settled = {feature.name for feature in earlier.features if feature.categories} if earlier else set()
        schema = parse_string_features(schema, strings - settled, self.total_rows)
        margin = self._roles.base_margin
        return schema if margin is None else replace(schema, base_margin=names_in(margin))

    def precision_warnings(self, schema: Schema, classes: Classes | None) -> tuple[str, ...]:
        """Return a warning if float32 merges different values of a feature or a numeric label."""
        labelled = self.partitions if classes is None and "text" not in self.labels.kinds else []
        lossy = self._sample.lossy_columns(schema, labelled, self.total_rows, self._comm)
        if not lossy:
            return ()
        names = [f"column {name!r}" for name in schema.names]
        names += [f"the {self.label_name}"] * self.labels.columns
        found = list(dict.fromkeys(names[column] for column in lossy))
        shown = ", ".join(found[:8]) + (f" and {len(found) - 8:,} more" if len(found) > 8 else "")
        return (
            f"Training works in float32, whose 7 digits merge different values of {shown}. "
            "Convert ids to text or categories; from other values, subtract a typical one.",
        )

    def class_totals(self, task: Task, classes: Classes) -> np.ndarray:
        """Return the sum of the weights of each class's rows, over all ranks."""

        def batches() -> Iterator[tuple[Array, Vector | None]]:
            for partition in self.partitions:
                labels, weights = partition.vectors("label"), partition.vectors("weight")
                for chunk in partition.chunks:
                    rows = slice(chunk.begin, chunk.begin + chunk.rows)
                    with partition.location.error_context():
                        label = encode_labels([labels[0][rows]], self.labels, task, classes, self.label_name)
                    yield label, weights[0][rows] if weights else None

        return sum_by_class(batches(), len(classes), self._comm)

    def weigh_classes(self, by_class: np.ndarray) -> None:
        """Have `encode` multiply each row's weight by that of its class."""
        self._class_weights = by_class

    def encode(self, schema: Schema, task: Task, classes: Classes | None) -> EncodedRows:
        """Encode the partitions, and free each as soon as it is done.

        The rows of a query group that spans ranks go to one of them, which adds to `bytes_moved`.
        """
        blocks, outgoing = [], deque[tuple[int, EncodedBlock]]()
        while self.partitions:
            partition = self.partitions.pop(0)
            with partition.location.error_context():
                for rank, block in self._encode_partition(partition, schema, task, classes):
                    if rank == self._comm.rank:
                        blocks.append(block)
                    else:
                        outgoing.append((rank, block))
        if self._groups:
            received, bytes_moved = exchange_blocks(outgoing, self._spill_buffer, self._comm)
            blocks = sorted([*blocks, *received], key=lambda block: block.first_row)
            self.bytes_moved += bytes_moved
        return EncodedRows(
            blocks=blocks,
            total_rows=self.total_rows,
            is_weighted=self._roles.weight is not None or self._class_weights is not None,
            label_columns=self.labels.columns,
            margin_columns=self._margin_columns,
        )

    def unseen_warnings(self) -> list[str]:
        """Return a warning for each column whose categories training has mostly not seen."""
        total = UnseenCategories()
        for of_rank in self._comm.allgather(self._unseen):
            total.update(of_rank)
        return total.warnings()

    def zero_counts(self) -> zeros.ZeroCounts:
        """Count the zeros and the missing values in the dataset's first rows, whichever ranks hold them."""
        return zeros.sum_counts(one for of_rank in self._comm.allgather(self._zero_counts) for one in of_rank)

    def _describe(self, role: str) -> str:
        """Name a role for a message, as in "label 'price'"."""
        return f"{role} {format_list(names_in(self._roles.specs[role]))}".rstrip()

    def _count_rows(self) -> tuple[dict[int, int], int]:
        """Return each partition's first row among all rows, and the number of those."""
        mine = [(partition.index, partition.rows) for partition in self.partitions]
        first_rows, total = {}, 0
        for index, rows in sorted(size for sizes in self._comm.allgather(mine) for size in sizes):
            first_rows[index] = total
            total += rows
        if not total:
            raise DataError("The data has no rows.")
        return first_rows, total

    def _encode_partition(
        self, partition: Partition, schema: Schema, task: Task, classes: Classes | None
    ) -> Iterator[tuple[int, EncodedBlock]]:
        """Yield a block for each chunk, or for each rank's part of it, with the rank that is to hold it."""
        columns = {role: partition.vectors(role) for role in _ENCODED_ROLES}
        first_row = self._first_rows[partition.index]
        ranges, starts = [RowRange(0, partition.rows, self._comm.rank)], None
        if self._groups:
            ranges, starts = self._groups.ranges[partition.index], self._groups.starts[partition.index]
        while partition.chunks:
            self._comm.raise_if_aborted()
            chunk, values = partition.chunks.popleft(), None
            for rows in ranges:
                begin, end = max(rows.begin, chunk.begin), min(rows.end, chunk.begin + chunk.rows)
                if begin >= end:
                    continue
                label, weight, margin = self._encode_roles(
                    partition, columns, slice(begin, end), task, classes
                )
                values = values or self._encode_chunk(chunk, first_row, schema)
                part, shape = _slice_chunk(values, chunk, begin - chunk.begin, end - chunk.begin)
                own_starts = (
                    None if starts is None else starts[slice(*starts.searchsorted([begin, end]))] - begin
                )
                yield (
                    rows.rank,
                    EncodedBlock(
                        first_row=first_row + begin,
                        values=part,
                        label=label,
                        weight=weight,
                        base_margin=margin,
                        group_starts=own_starts,
                        shape=shape,
                    ),
                )

    def _encode_chunk(self, chunk: FeatureChunk, partition_first_row: int, schema: Schema) -> Handle[Any]:
        values = chunk.encode(schema, self._spill_buffer, self._pool, self._unseen)
        if (rows := zeros.rows_to_examine(chunk.width) - partition_first_row - chunk.begin) > 0:
            self._zero_counts.append(zeros.count_zeros(values(), rows))
        return values

    def _encode_roles(
        self,
        partition: Partition,
        columns: dict[str, list[Vector]],
        rows: slice,
        task: Task,
        classes: Classes | None,
    ) -> tuple[Handle[Array], Handle[Array] | None, Handle[Array] | None]:
        """Encode the label, the weight and the base margin of some rows."""

        def keep(role: str, values: Array) -> Handle[Array]:
            is_borrowed = role in partition.borrowed_roles and owner_of(values) is owner_of(columns[role][0])
            return self._spill_buffer.keep(values, is_borrowed)

        labels, weights, margins = ([column[rows] for column in columns[role]] for role in _ENCODED_ROLES)
        label = encode_labels(labels, self.labels, task, classes, self.label_name)
        if self._class_weights is not None:
            weights = [times_class_weights(label, weights[0] if weights else None, self._class_weights)]
        return (
            keep("label", label),
            keep("weight", vectors.float32_of(weights[0])) if weights else None,
            keep("base_margin", vectors.stacked([*map(vectors.float32_of, margins)])) if margins else None,
        )


def _slice_chunk(
    values: Handle[Any], chunk: FeatureChunk, begin: int, end: int
) -> tuple[Handle[Any], BlockShape]:
    if end - begin == chunk.rows:
        return values, BlockShape(chunk.rows, chunk.xp, chunk.entries)
    if chunk.entries is None:
        return lambda: values()[begin:end], BlockShape(end - begin, chunk.xp, None)
    return lambda: values().slice(begin, end), BlockShape.of(values().slice(begin, end))
