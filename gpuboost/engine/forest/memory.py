"""Estimates the memory that a forest needs beside its bins, which decides how many trees grow at once."""

from dataclasses import replace

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.binning.bin_columns import BinColumns
from gpuboost.data.ingest.blocks import EncodedRows
from gpuboost.engine.forest.bootstrap import statistic_count
from gpuboost.engine.forest.params import ForestParams
from gpuboost.engine.forest.splitter import HistogramShape
from gpuboost.engine.memory.estimates import SPECULATION, MemoryEstimate, RowMemory, TreeMemory
from gpuboost.engine.memory.layouts import LayoutOptions
from gpuboost.engine.memory.plan import DatasetFootprint
from gpuboost.engine.task import LearningTask
from gpuboost.errors import TrainingError
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.layouts import DenseLayout, PageShape, SparseLayout
from gpuboost.runtime.arrays import format_bytes
from gpuboost.runtime.budget import MemoryBudget

WORKSPACE_BYTES = 200_000_000
_SAMPLE_BYTES = 9  # For each row in each tree: its node, its count, and its place in a list.
# At the peak, which is in the export. The model has a copy of a node for each output, or one with a vector.
_NODE_BYTES, _STATISTIC_BYTES, _COPY_BYTES, _VECTOR_ITEM_BYTES = 100, 28, 64, 8
_TYPICAL_DEPTH = 32
_DRAWN_FRACTION = 0.7  # Of the rows, by a bootstrap of full size; on the safe side.
# A batch has about this many rows, over all its trees: enough to hide what a step costs in Python.
_BATCH_ROWS, _MAX_BATCH_TREES = {"cpu": 1 << 20, "cuda": 1 << 23}, 64
_PAGE_OVERHEAD_BYTES = 2048


def histogram_shape(columns: BinColumns, task: LearningTask, params: ForestParams) -> HistogramShape:
    """Return the largest histogram that a node of this forest can have."""
    features = params.features_per_split(len(columns.first_bin_columns) - 1, bool(task.classes))
    return HistogramShape.of(columns, features, statistic_count(task.classes, task.targets))


def estimate_forest_memory(
    rows: EncodedRows, columns: BinColumns, task: LearningTask, params: ForestParams, device: str
) -> MemoryEstimate:
    """Estimate a forest's memory.

    One tree must fit, so it counts with the rows. What is set aside for trees is for the rest of a batch.
    """
    shape, total = histogram_shape(columns, task, params), rows.total_rows
    batch_trees = max(1, min(_BATCH_ROWS[device] // total, _MAX_BATCH_TREES))
    one_node = int(shape.large_node_bytes(total))
    all_nodes = 16 * shape.slots * shape.statistics * total * batch_trees
    row_memory = RowMemory(
        mappable_bytes=_row_bytes(rows) * rows.local_rows,
        unmappable_bytes=_node_bytes(total, task, params),
        temporary_row_bytes=4 * rows.label_columns + 4,
    )
    tree_memory = TreeMemory(
        min_histogram_bytes=one_node,
        max_histogram_bytes=max(one_node, min(WORKSPACE_BYTES, all_nodes)),
        tree_bytes=(min(batch_trees, params.n_estimators) - 1) * bytes_per_tree(total, task, params),
        page_overhead_bytes=_PAGE_OVERHEAD_BYTES,
    )
    return MemoryEstimate([row_memory], tree_memory)


def check_forest_fits(
    dataset: DatasetFootprint,
    trees: TreeMemory,
    params: ForestParams,
    columns: BinColumns,
    backend: Backend,
    budget: MemoryBudget,
    comm: Communicator,
) -> DatasetFootprint:
    """Refuse a forest for which more workers would not help, and return the footprint to plan with.

    With `replicate`, that footprint includes the copy of all rows, and has one layout on all ranks.
    """
    memory, available = dataset.row_memory, budget.device_bytes()
    one_tree = memory.unmappable_bytes + trees.min_histogram_bytes
    if one_tree > available:
        raise TrainingError(
            f"One of these trees may need {format_bytes(one_tree)} on each worker, "
            f"and {format_bytes(max(available, 0))} is available. "
            f"Lower max_depth or max_samples, or raise min_samples_leaf or {budget.limited_by}."
        )
    if not params.replicate or comm.size == 1:
        return dataset

    local = dataset.layouts.smallest
    is_dense = bool(dataset.rows.local_rows) and isinstance(local.layout, DenseLayout)
    *whole, dense_ranks = comm.allreduce(np.array([*local.splitter.whole, is_dense])).tolist()
    sparse = SparseLayout(backend.upload(columns.feature), backend.upload(columns.first_bin_columns))
    layout = backend.dense_layouts(len(columns))[1] if dense_ranks else sparse
    copy = layout.size(PageShape(*whole)) + _row_bytes(dataset.rows) * dataset.rows.total_rows
    if copy + one_tree > available:
        raise TrainingError(
            f"With replicate, each worker needs {format_bytes(copy + one_tree)}, and "
            f"{format_bytes(available)} is available. Leave it out: the forest will be the same."
        )
    return replace(
        dataset,
        layouts=LayoutOptions.only(replace(local, layout=layout)),
        row_memory=replace(memory, unmappable_bytes=memory.unmappable_bytes + copy),
    )


def bytes_per_tree(rows: int, task: LearningTask, params: ForestParams) -> int:
    """Return what one more tree adds to a batch: its bootstrap sample and its nodes."""
    return _SAMPLE_BYTES * rows + _node_bytes(rows, task, params)


def _row_bytes(rows: EncodedRows) -> int:
    return 4 * (rows.label_columns + 1) + _SAMPLE_BYTES


def _node_bytes(rows: int, task: LearningTask, params: ForestParams) -> int:
    drawn = rows * min(params.draws_per_row(rows), _DRAWN_FRACTION) if params.bootstrap else rows
    leaves = min(
        int(drawn) // params.min_rows(rows)[0] + 1,
        2 ** min(params.max_depth or 62, 62),
        SPECULATION * (params.max_leaf_nodes or rows),
    )
    node = _NODE_BYTES + _STATISTIC_BYTES * statistic_count(task.classes, task.targets)
    if params.has_vector_leaves(task.outputs):
        return 2 * leaves * (node + _COPY_BYTES + _VECTOR_ITEM_BYTES * task.outputs)
    copies = 2 * leaves * task.outputs
    if task.classes:  # A split is copied only for the classes of its rows.
        copies = min(copies, 2 * int(drawn) * min(params.max_depth or _TYPICAL_DEPTH, _TYPICAL_DEPTH))
    return 2 * leaves * node + copies * _COPY_BYTES
