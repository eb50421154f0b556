"""The size of a job: its work, and the fewest ranks that hold its data without paging.

The client guesses both from the shape of the data. A rank knows them once it has binned its rows.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from gpuboost.data.binning.bin_columns import MAX_BIN_COLUMNS, BinColumns, build_bin_columns, max_cuts
from gpuboost.data.ingest.blocks import BlockShape, EncodedBlock, EncodedRows
from gpuboost.data.schema import Feature, Schema
from gpuboost.engine.binned_dataset import BinnedDataset
from gpuboost.engine.cost_model import Workload
from gpuboost.engine.job import Job
from gpuboost.engine.memory.plan import is_resident
from gpuboost.engine.task import LearningTask
from gpuboost.kernels.layouts import VALUES_PER_COLUMN, PageShape, SparseLayout
from gpuboost.objectives import objective_for


@dataclass(frozen=True)
class DataShape:
    """The size of one dataset, as far as it is known without reading it."""

    rows: int | None
    features: int
    density: float = 1.0  # The share of the values that it stores. Below 1, it is sparse.


@dataclass(frozen=True)
class JobSize:
    """A job, with all that decides its memory and its time."""

    job: Job
    rows: Sequence[EncodedRows]  # By input. They have no blocks.
    columns: BinColumns
    task: LearningTask
    density: float

    @classmethod
    def guess(cls, job: Job, shapes: Sequence[DataShape]) -> Self:
        """Take every feature for a continuous one, and the label for what the parameters say of it."""
        training = shapes[0]
        # Data that is too wide is refused when it is loaded, with the right advice.
        features = min(max(training.features, 1), MAX_BIN_COLUMNS)
        stored = math.ceil((training.rows or 0) * training.density)
        most_cuts = MAX_BIN_COLUMNS // features * VALUES_PER_COLUMN
        cuts = np.zeros(min(max_cuts(job.learner.params.max_bin), stored, most_cuts), np.float32)
        schema = Schema(tuple(Feature(str(number)) for number in range(features)), has_names=False)
        rows = [
            EncodedRows([], max(shape.rows or 0, 1), is_weighted=roles.weight is not None)
            for shape, roles in zip(shapes, job.data.roles, strict=True)
        ]
        return cls(
            job, rows, build_bin_columns(schema, [cuts] * features), _guess_task(job), training.density
        )

    @classmethod
    def of(cls, job: Job, dataset: BinnedDataset) -> Self:
        """Describe a job whose rows are binned. This rank's rows are taken to be as dense as the others."""
        raw, features = dataset.raw, len(dataset.raw.schema.features)
        own = raw.rows[0]
        stored = sum(one.rows * features if one.entries is None else one.entries for one in own.blocks)
        density = stored / (own.local_rows * features) if stored else 1.0
        return cls(job, [replace(one, blocks=[]) for one in raw.rows], dataset.bin_columns, raw.task, density)

    @property
    def workload(self) -> Workload:
        return Workload.of(
            self.job.learner.params,
            self.rows[0].total_rows,
            len(self.columns),
            self.task.outputs,
            bins=self.columns.total_bins,
            density=self.density,
            is_weighted=self.rows[0].is_weighted,
            has_classes=bool(self.task.classes),
        )

    def fewest_ranks(self, device: str, memory: float, most: int) -> int:
        """Return how many ranks with that much memory hold the bins unpaged; `most + 1` if `most` do not."""
        if memory == math.inf:
            return 1
        return 1 + bisect_left(range(1, most + 1), True, key=lambda ranks: self._fits(device, memory, ranks))

    def _fits(self, device: str, memory: float, ranks: int) -> bool:
        shards = [_shard(one, ranks) for one in self.rows]
        needs = self.job.learner.estimate_memory(
            shards, self.job.data, self.columns, self.task, device, ranks
        )
        rows = [shard.local_rows for shard in shards]
        dense = sum(rows) * len(self.columns)
        sparse = SparseLayout(None, None).size(PageShape(sum(rows), int(dense * self.density)))
        return is_resident(needs, rows, min(dense, sparse), int(memory), device)


@dataclass(frozen=True)
class RanksReady:
    """What rank 0 tells the driver once the rows are binned, if the job `reports_size`."""

    workload: Workload
    fewest_ranks: int  # That would hold the bins unpaged, and at most the present number.
    threads: int


def _guess_task(job: Job) -> LearningTask:
    params = job.learner.params
    classes = params.num_class or (2 if job.data.has_classes else 0)
    name = "multi:softprob" if params.num_class else "binary:logistic" if classes else "reg:squarederror"
    objective = objective_for(params.objective if isinstance(params.objective, str) else name, params.loss)
    label = job.data.roles[0].label
    targets = len(objective.levels or ()) or (len(label) if isinstance(label, tuple) else 1)
    if objective.name.startswith("multi:"):
        classes = classes or 3
    return LearningTask(objective, tuple(range(classes)) or None, metrics=(), targets=targets)


def _shard(whole: EncodedRows, ranks: int) -> EncodedRows:
    shape = BlockShape(math.ceil(whole.total_rows / ranks), np, None)
    return replace(whole, blocks=[EncodedBlock(0, None, None, None, shape=shape)])
