"""A rank's rows as float32, each knowing its place among the rows of all ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data import precision
from gpuboost.data.labels import (
    Classes,
    LabelSurvey,
    check_weights,
    encode_labels,
    encode_weights,
    survey_labels,
)
from gpuboost.data.partitions import Partition, Roles, read_partitions
from gpuboost.data.schema import Feature, Schema
from gpuboost.data.survey import merge, survey
from gpuboost.data.tables import Matrix
from gpuboost.errors import DataError
from gpuboost.losses.objectives import Task
from gpuboost.runtime.arrays import Array, is_on_gpu

# Host rows go to a GPU a block at a time.
_HOST_BLOCK_CELLS = 1 << 26


@dataclass(frozen=True)
class Block:
    first_row: int  # Among the rows of all ranks, in the data's own order.
    values: Array  # [rows, features]
    label: Array
    weight: Array | None

    @property
    def rows(self) -> int:
        return len(self.label)


@dataclass(frozen=True)
class Rows:
    """This rank's share of a data set."""

    blocks: list[Block]
    total_rows: int
    is_weighted: bool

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
        self.has_groups = False
        self.label_name = _called("label", roles.label)
        self.partitions, self.bytes_moved = read_partitions(partitions, roles, comm)
        self._roles, self._comm = roles, comm
        self._first_rows, self.total_rows = self._count_rows()
        self.labels: LabelSurvey = survey_labels(self.partitions, self.label_name, comm)
        if roles.weight is not None:
            check_weights(self.partitions, _called("weight", roles.weight), comm)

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
            for column, values in enumerate(_exact_samples(partition, schema, share, has_amounts)):
                if values is not None:
                    samples[column].append(values)
        names = [*(f"column {name!r}" for name in schema.names), f"the {self.label_name}"]
        found = [names[column] for column in precision.blurred(samples, self._comm)]
        if not found:
            return ()
        shown = ", ".join(found[:8]) + (f" and {len(found) - 8:,} more" if len(found) > 8 else "")
        return (
            f"Training works in float32, whose 7 digits merge different values of {shown}. "
            "Convert ids to text or categories; from other values, subtract a typical one.",
        )

    def encode(self, schema: Schema, task: Task, classes: Classes | None) -> Rows:
        """Lets go of each partition as soon as it is encoded."""
        blocks: list[Block] = []
        while self.partitions:
            self._comm.raise_if_aborted()
            partition = self.partitions.pop(0)
            with partition.place.naming():
                blocks += self._encode_partition(partition, schema, task, classes)
        return Rows(blocks, self.total_rows, self._roles.weight is not None)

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
    ) -> Iterable[Block]:
        table, weight = partition.features, partition.weight
        label = encode_labels(partition.label, self.labels, task, classes, self.label_name)
        if weight is not None:
            weight = encode_weights(weight)
        on_gpu = isinstance(table, Matrix) and is_on_gpu(table.values)
        step = table.rows if on_gpu else max(1, _HOST_BLOCK_CELLS // max(table.width, 1))
        for begin in range(0, table.rows, step):
            self._comm.raise_if_aborted()
            rows = slice(begin, begin + step)
            yield Block(
                self._first_rows[partition.index] + begin,
                schema.encode(table.slice(rows.start, rows.stop), self._comm.raise_if_aborted),
                label[rows],
                None if weight is None else weight[rows],
            )


def _exact_samples(
    partition: Partition, schema: Schema, size: int, with_label: bool
) -> Iterator[np.ndarray | None]:
    """Yield a sample of each feature, then of the label, as they are before float32."""
    table, exact = partition.features, partition.exact_rows
    rows = precision.sampled_rows(table.rows, partition.index)[:size]
    for position, feature in enumerate(schema.features):
        if isinstance(table, Matrix):
            yield None if exact is None else exact[:size, position]
        else:
            yield precision.exact_values(table.columns[feature.name], rows, feature)
    if with_label:
        yield precision.exact_values(partition.label, rows, Feature("label"))


def _called(role: str, place: str | int | None) -> str:
    return f"{role} {place!r}" if isinstance(place, str) else role
