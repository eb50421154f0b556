"""Estimates the rows of Dask collections, which only computing reveals, from a few of their partitions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from distributed import Future

from gpuboost.cluster import Partitions, Reservation, WorkerContext, run_job
from gpuboost.cluster.client.survey import client_of
from gpuboost.data.adapters.frames import row_count
from gpuboost.data.adapters.sparse import is_sparse
from gpuboost.data.io.lazy_parquet import LazyParquetPartition
from gpuboost.engine.job_size import DataShape
from gpuboost.training.inputs import Source

_PARTITIONS_PER_SAMPLE, _MAX_SAMPLES = 16, 4


class ShapeSampler:
    """Finds the shapes of a job's sources on reserved workers.

    A graph whose partitions depend on each other, such as a shuffle, has to be computed whole. Its result
    then stays in the cluster's memory until `close`, and the job does not compute it again.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        self.shapes = [source.shape for source in sources]
        self.bytes_moved = 0
        self._unknown = {index: one.partitions for index, one in enumerate(sources) if one.shape.rows is None}
        self._kept: list[Future] = []

    @property
    def is_done(self) -> bool:
        return not self._unknown

    @property
    def computes_everything(self) -> bool:
        return not all(partitions.graph.is_separable() for partitions in self._unknown.values())

    def sample(self, reservation: Reservation) -> None:
        while self._unknown:
            index, partitions = next(iter(self._unknown.items()))
            counts = self._count(reservation, partitions, _spread)
            if not any(rows for rows, *_ in counts) and partitions.graph.is_separable():
                counts = self._count(reservation, partitions, _from_end_to_end)
            rows, values, stored = (sum(one[field] for one in counts) for field in range(3))
            total = rows * len(partitions) // max(len(counts), 1)
            self.shapes[index] = DataShape(
                total, self.shapes[index].features, stored / values if values else 1.0
            )
            del self._unknown[index]

    def close(self) -> None:
        while self._kept:
            self._kept.pop().release()

    def _count(
        self, reservation: Reservation, partitions: Partitions, choose: Callable[[Sequence[Any]], list[Any]]
    ) -> list[tuple[int, int, int]]:
        graph, is_separable = partitions.graph, partitions.graph.is_separable()
        if is_separable:
            partitions = replace(partitions, graph=replace(graph, outputs=choose(graph.outputs)))

        def keep(_: object) -> None:  # While the run lasts, it holds futures of the same keys.
            if not is_separable:
                self._kept += [Future(key, client_of(reservation)) for key in graph.outputs]

        done = run_job(reservation, _count_rows, [partitions], on_message=keep)
        self.bytes_moved += done.bytes_moved
        return [count for of_rank in done.results for count in of_rank]


def _spread(keys: Sequence[Any]) -> list[Any]:
    count = min(max(len(keys) // _PARTITIONS_PER_SAMPLE, 1), _MAX_SAMPLES, len(keys))
    return [keys[(2 * number + 1) * len(keys) // (2 * count)] for number in range(count)]


def _from_end_to_end(keys: Sequence[Any]) -> list[Any]:
    """A filter on sorted rows, such as one on a date, may leave rows in only some of the partitions."""
    places = {number * (len(keys) - 1) // (_MAX_SAMPLES - 1) for number in range(_MAX_SAMPLES)}
    return [keys[place] for place in sorted(places)] if keys else []


def _count_rows(context: WorkerContext) -> list[tuple[int, int, int]]:
    """Return the rows of this rank's first partitions, and of sparse ones all and the stored values."""
    if context.comm.rank == 0:
        context.send(None)
    counts = []
    for _, (table, *_) in islice(context.inputs[0], _MAX_SAMPLES):
        if isinstance(table, LazyParquetPartition):
            table = table.read(table.names[:1])
        rows = row_count(table)
        counts.append((rows, rows * table.shape[1], table.nnz) if is_sparse(table) else (rows, 0, 0))
    return counts
