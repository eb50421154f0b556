"""A rank's rows as float32, each knowing its place among the rows of all ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data import precision, vectors
from gpuboost.data.columns import Column
from gpuboost.data.groups import Span, find_groups
from gpuboost.data.labels import (
    Classes,
    LabelSurvey,
    check_base_margins,
    check_weights,
    encode_labels,
    survey_labels,
)
from gpuboost.data.partitions import Partition, Role, Roles, names_in, read_partitions
from gpuboost.data.schema import Feature, Schema
from gpuboost.data.sparse import Sparse
from gpuboost.data.survey import merge, survey
from gpuboost.data.tables import Frame, Table, listed
from gpuboost.errors import DataError
from gpuboost.losses.objectives import Task
from gpuboost.runtime.arrays import Array, namespace_of, to_host

# A block at a time, host rows go to a GPU and sparse rows are made dense.
_HOST_BLOCK_CELLS = 1 << 26


@dataclass(frozen=True)
class Block:
    first_row: int  # Among the rows of all ranks, in the data's own order.
    stored: Array | Sparse  # [rows, features]
    label: Array  # [columns, rows]; a lone column may be 1-D.
    weight: Array | None
    base_margin: Array | None = None  # [columns, rows]
    group_starts: np.ndarray | None = None  # On the host: the rows of it at which a query group begins.

    @property
    def rows(self) -> int:
        return self.label.shape[-1]

    @property
    def entries(self) -> int | None:
        """How many are stored, if it is sparse."""
        stored = self.stored
        return int(stored.bounds[-1] - stored.bounds[0]) if isinstance(stored, Sparse) else None

    @property
    def values(self) -> Array:
        """Sparse rows are made dense anew each time, so that only one block is dense at once."""
        return self.stored.dense() if isinstance(self.stored, Sparse) else self.stored

    @property
    def xp(self) -> ModuleType:
        return self.stored.xp if isinstance(self.stored, Sparse) else namespace_of(self.stored)

    def cells(self, rows: Array, features: np.ndarray) -> Array:
        if isinstance(self.stored, Sparse):
            return self.stored.dense(features)[rows]
        return self.stored[rows[:, None], self.xp.asarray(features)]


@dataclass(frozen=True)
class Rows:
    """This rank's share of a data set."""

    blocks: list[Block]  # By `first_row`. A query group is whole, but may span several.
    total_rows: int
    is_weighted: bool
    label_columns: int = 1
    margin_columns: int = 0  # 0 without a base margin.

    @property
    def own_rows(self) -> int:
        return sum(block.rows for block in self.blocks)


class RawRows:
    """This rank's partitions, held as they came until the ranks have agreed on what they mean."""

    def __init__(
        self,
        partitions: Iterable[tuple[int, Sequence[Any]]],
        roles: Roles,
        comm: Communicator,
        is_interval: bool = False,
    ) -> None:
        """The labels of an interval are two columns, and the upper may be infinite."""
        self.label_name = _called("label", roles.label)
        self.partitions, self.bytes_moved = read_partitions(partitions, roles, comm)
        self._roles, self._comm = roles, comm
        self._first_rows, self.total_rows = self._count_rows()
        self.labels: LabelSurvey = survey_labels(self.partitions, self.label_name, comm, is_interval)
        if roles.weight is not None:
            check_weights(self.partitions, _called("weight", roles.weight), comm)
        self._margin_columns = 0
        if roles.base_margin is not None:
            name = _called("base_margin", roles.base_margin)
            self._margin_columns = check_base_margins(self.partitions, name, comm)
        self._groups = None
        if roles.group is not None:
            self._groups = find_groups(self.partitions, self._first_rows, _called("group", roles.group), comm)

    @property
    def has_groups(self) -> bool:
        return self._groups is not None

    def find_schema(self) -> Schema:
        mine = merge(survey(partition, self._comm.raise_if_aborted) for partition in self.partitions)
        merged = merge(self._comm.allgather(mine))
        assert merged is not None
        return merged.schema()

    def precision_warnings(self, schema: Schema, classes: Classes | None) -> tuple[str, ...]:
        """The same on every rank. Call it before `encode`."""
        samples = defaultdict(list)
        has_amounts = classes is None and "text" not in self.labels.kinds
        for partition in self.partitions:
            share = math.ceil(precision.SAMPLE_ROWS * partition.features.rows / self.total_rows)
            for column, values in _exact_samples(partition, schema, share, has_amounts):
                if values is not None:
                    samples[column].append(values)
        if not (blurred := precision.blurred(samples, self._comm)):
            return ()
        names = [
            *(f"column {name!r}" for name in schema.names),
            *[f"the {self.label_name}"] * self.labels.columns,
        ]
        found = list(dict.fromkeys(names[column] for column in blurred))
        shown = ", ".join(found[:8]) + (f" and {len(found) - 8:,} more" if len(found) > 8 else "")
        return (
            f"Training works in float32, whose 7 digits merge different values of {shown}. "
            "Convert ids to text or categories; from other values, subtract a typical one.",
        )

    def encode(self, schema: Schema, task: Task, classes: Classes | None) -> Rows:
        """Lets go of each partition as soon as it is encoded. Adds to `bytes_moved`."""
        by_rank: list[list[Block]] = [[] for _ in range(self._comm.size)]
        while self.partitions:
            self._comm.raise_if_aborted()
            partition = self.partitions.pop(0)
            with partition.place.naming():
                for rank, block in self._encode_partition(partition, schema, task, classes):
                    by_rank[rank].append(block if rank == self._comm.rank else _on_host(block))
        blocks, by_rank[self._comm.rank] = by_rank[self._comm.rank], []
        if self._groups:
            received = [block for of_rank in self._comm.exchange(by_rank) for block in of_rank]
            self.bytes_moved += sum(map(_bytes_of_rows, received))
            blocks = sorted(blocks + received, key=lambda block: block.first_row)
        is_weighted = self._roles.weight is not None
        return Rows(blocks, self.total_rows, is_weighted, self.labels.columns, self._margin_columns)

    def _count_rows(self) -> tuple[dict[int, int], int]:
        mine = [(partition.index, partition.features.rows) for partition in self.partitions]
        first_rows, total = {}, 0
        for index, rows in sorted(size for sizes in self._comm.allgather(mine) for size in sizes):
            first_rows[index] = total
            total += rows
        if not total:
            raise DataError("The data has no rows.")
        return first_rows, total

    def _encode_partition(
        self, partition: Partition, schema: Schema, task: Task, classes: Classes | None
    ) -> Iterator[tuple[int, Block]]:
        """Yield blocks, each with the rank that is to hold it."""
        table = partition.features
        labels = encode_labels(partition.labels.values(), self.labels, task, classes, self.label_name)
        weight = None if partition.weight is None else vectors.float32_of(partition.weight)
        margins = [vectors.float32_of(margin) for margin in partition.base_margins.values()]
        base_margin = vectors.stacked(margins) if margins else None
        starts = self._groups.starts[partition.index] if self._groups else None
        for begin, end, rank in self._spans_of_blocks(partition):
            self._comm.raise_if_aborted()
            block = Block(
                self._first_rows[partition.index] + begin,
                self._encode_features(table.slice(begin, end), schema),
                labels[:, begin:end],
                None if weight is None else weight[begin:end],
                None if base_margin is None else base_margin[:, begin:end],
                None if starts is None else starts[slice(*starts.searchsorted([begin, end]))] - begin,
            )
            yield rank, block

    def _encode_features(self, table: Table, schema: Schema) -> Array | Sparse:
        if isinstance(table, Sparse):
            schema.require_fit(table)
            return table
        return schema.encode(table, self._comm.raise_if_aborted)

    def _spans_of_blocks(self, partition: Partition) -> Iterator[Span]:
        table = partition.features
        is_one_block = table.xp is not np and not isinstance(table, Sparse)
        step = table.rows if is_one_block else max(1, _HOST_BLOCK_CELLS // max(table.width, 1))
        spans = (
            self._groups.spans[partition.index] if self._groups else [Span(0, table.rows, self._comm.rank)]
        )
        for first, end, rank in spans:
            yield from (Span(begin, min(begin + step, end), rank) for begin in range(first, end, step))


def _arrays_of(block: Block) -> list[Array | None]:
    return [block.values, block.label, block.weight, block.base_margin]


def _on_host(block: Block) -> Block:
    values, label, weight, margin = (None if one is None else to_host(one) for one in _arrays_of(block))
    return Block(block.first_row, values, label, weight, margin, block.group_starts)


def _bytes_of_rows(block: Block) -> int:
    return sum(array.nbytes for array in _arrays_of(block) if array is not None)


def _exact_samples(
    partition: Partition, schema: Schema, size: int, with_label: bool
) -> Iterator[tuple[int, np.ndarray | None]]:
    """Yield samples as they are before float32, each with its number among the features and the labels."""
    table, exact, width = partition.features, partition.exact_rows, len(schema.features)
    if exact is not None:
        yield from enumerate(exact[:size].T)
    given = {}
    if isinstance(table, Frame):
        given = {number: (table.columns[one.name], one) for number, one in enumerate(schema.features)}
    for number, label in enumerate(partition.labels.values() if with_label else (), width):
        if isinstance(label, Column) or precision.is_wide(label):
            given[number] = label, Feature("label")
    if given:  # Drawing the rows is a good part of a small job's loading.
        rows = precision.sampled_rows(table.rows, partition.index)[:size]
        for number, (vector, feature) in given.items():
            yield number, precision.exact_values(vector, rows, feature)


def _called(called: str, role: Role) -> str:
    return f"{called} {listed(names_in(role))}".rstrip()
