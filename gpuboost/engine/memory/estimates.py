"""Conservative estimates of the memory that a job needs beside its bins, and how boosting arrives at them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from gpuboost.data.binning.bin_columns import BinColumns
from gpuboost.data.binning.category_codes import StatisticsLayout
from gpuboost.data.ingest.blocks import EncodedRows
from gpuboost.data.schema import Schema
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.task import LearningTask
from gpuboost.engine.tree.histogram_pool import full_level, min_pool_bytes, pool_bytes_for
from gpuboost.engine.tree.message_plan import estimate_message_memory
from gpuboost.kernels.structs import CANDIDATE, MASK_WORDS, NODE, SPLIT_CONDITION
from gpuboost.objectives import Metric
from gpuboost.objectives.objectives import BaseScoreMethod, Task

# Bytes for each row.
_FLOAT = 4
_PARTITIONER = {"cpu": 8, "cuda": 10}  # The row's node, and its place in the nodes' lists.
_ROOT_LIST = {"cpu": 4, "cuda": 0}  # Pages share one list of the root's rows, unless they are sampled.
_SORTING = 160  # If an objective or a metric sorts the rows.
_CUSTOM_FUNCTION = 48  # For each output: the function's copies and temporaries.

_MAX_DEPTH = 40  # Beyond this, only the number of rows bounds a level.
_PARTITIONER_NODE_BYTES = 16
_VECTOR_LEAF_BYTES = 24  # For each node and output: its sums, and its value in this tree and the last.
_PAGE_OVERHEAD_BYTES = {"cpu": 1024, "cuda": 5120}  # A GPU's pool rounds each array up to 512 bytes.
SPECULATION = 4  # A tree with a leaf limit grows about this many times its nodes before it is pruned.
# The trees that wait on the device to be downloaded.
_PENDING_ROUNDS, _MAX_PENDING_TREE_BYTES = 65, 1 << 28


@dataclass(frozen=True)
class RowMemory:
    """The memory that grows with the rows of one dataset on one rank."""

    mappable_bytes: int  # In row arrays, which the CPU backend can map from disk.
    unmappable_bytes: int
    temporary_row_bytes: int  # For each row of the page that is being worked on.


@dataclass(frozen=True)
class TreeMemory:
    """The memory for growing trees."""

    min_histogram_bytes: int  # With less, no tree can grow.
    max_histogram_bytes: int  # More would not be used.
    tree_bytes: int
    page_overhead_bytes: int  # For each page.


@dataclass(frozen=True)
class MemoryEstimate:
    """All memory that a job needs on one rank, beside its bins."""

    rows: Sequence[RowMemory]  # By dataset.
    trees: TreeMemory


def max_estimate(estimates: Sequence[MemoryEstimate]) -> MemoryEstimate:
    """Return the field-wise maximum, which leaves room for any one of the jobs."""

    def maxima(records: Iterable[Any]) -> Iterator[int]:
        return map(max, zip(*map(astuple, records), strict=True))

    by_dataset = zip(*(one.rows for one in estimates), strict=True)
    rows = [RowMemory(*maxima(of_dataset)) for of_dataset in by_dataset]
    return MemoryEstimate(rows, TreeMemory(*maxima(one.trees for one in estimates)))


def estimate_row_memory(
    rows: EncodedRows,
    task: LearningTask,
    params: BoostingParams,
    is_trained: bool,
    is_evaluated: bool,
    device: str,
) -> RowMemory:
    """Estimate what boosting holds for one dataset's rows: labels, margins, gradients and metrics."""
    objective, outputs = task.objective, task.outputs
    # The base score's gradient pairs, and the margins of earlier trees, are gone before the gradients come.
    floats_per_output = 3 if params.uses_dart else 2
    mappable = _FLOAT * (_input_columns(rows) + objective.link.scratch_rows + outputs * floats_per_output)
    unmappable, temporary = 0, 2 * _FLOAT

    if is_trained:
        mappable += _FLOAT * outputs + _PARTITIONER[device]
        temporary += _ROOT_LIST[device]
        if params.subsample < 1:
            mappable += 1 + _ROOT_LIST[device] + (0 if params.sampling_method == "uniform" else 2 * _FLOAT)
            temporary += 2 * _FLOAT
        if params.min_child_samples > 1:
            mappable += 2 * _FLOAT  # The pair that counts the row.
        if params.leaf_size(outputs) > 1:  # The sketch, and the row's leaf.
            mappable += _FLOAT * (2 * params.sketch_size_for(outputs, objective.name) + 1)
        if objective.task == Task.RANKING or objective.name == "survival:cox":
            unmappable += _SORTING
        elif objective.levels or objective.base_score_method == BaseScoreMethod.MEDIAN:
            unmappable += 10 * _FLOAT  # Sorted labels, or sums over the expectiles.
        if task.custom_objective:
            temporary += _CUSTOM_FUNCTION * outputs

    sorting = 0
    if is_evaluated:
        temporary += _FLOAT * (2 * outputs + 2)
        for metric in task.metrics:
            if not isinstance(metric, Metric):
                temporary += _CUSTOM_FUNCTION * outputs
            elif not metric.loss:
                sorting += _SORTING + _FLOAT * outputs
    # Without query groups, a metric that sorts gathers the rows of all ranks.
    has_groups = any(block.group_starts is not None for block in rows.blocks)
    sorted_rows = rows.local_rows if has_groups else rows.total_rows
    return RowMemory(
        mappable * rows.local_rows, unmappable * rows.local_rows + sorting * sorted_rows, temporary
    )


def add_fold_memory(
    memory: RowMemory, rows: EncodedRows, task: LearningTask, params: BoostingParams, device: str
) -> RowMemory:
    """Add what training on a fold takes.

    That is a row's index, copies of all that an objective sees of it, its margins after the best round, and
    one tree's gradient pair and mark.
    """
    copied = _input_columns(rows) + 2 * task.outputs + task.objective.link.scratch_rows
    per_row = _FLOAT * (3 + copied) + 1 + _ROOT_LIST[device]
    if params.subsample < 1:
        per_row += _PARTITIONER[device]
    return replace(memory, mappable_bytes=memory.mappable_bytes + per_row * rows.local_rows)


def add_statistics_memory(
    needs: MemoryEstimate, layout: StatisticsLayout, schema: Schema, rows: Sequence[EncodedRows], device: str
) -> MemoryEstimate:
    """Add what category statistics take: the tables, each row's fold, and on the CPU each row's codes."""
    if not layout.sources:
        return needs
    per_row = 2 + (_FLOAT * len(layout.features) if device == "cpu" else 0)
    by_input = [
        replace(memory, mappable_bytes=memory.mappable_bytes + per_row * one.local_rows)
        for memory, one in zip(needs.rows, rows, strict=True)
    ]
    tables, temporaries = layout.table_bytes(schema, rows[0].total_rows)
    by_input[0] = replace(by_input[0], unmappable_bytes=by_input[0].unmappable_bytes + tables)
    # The tables are made before the first tree, in the memory that histograms then take.
    minimum = max(needs.trees.min_histogram_bytes, temporaries)
    return MemoryEstimate(by_input, replace(needs.trees, min_histogram_bytes=minimum))


def _input_columns(rows: EncodedRows) -> int:
    """Count a row's labels, weight and base margins."""
    return rows.label_columns + rows.margin_columns + (1 if rows.is_weighted else 0)


def estimate_tree_memory(
    columns: BinColumns, params: BoostingParams, total_rows: int, task: LearningTask, device: str, ranks: int
) -> TreeMemory:
    """Estimate the histograms and nodes of boosted trees that grow as large as the parameters allow."""
    depth = min(params.max_depth or _MAX_DEPTH, _MAX_DEPTH)
    max_pairs = min(total_rows // 2, params.max_leaves or total_rows)
    pairs = [max(1, min(2**level // 2, max_pairs)) for level in range(depth + 1)]  # Of siblings, by level.
    last_levels = [
        full_level(columns, level, pairs[level], level + 1 != params.max_depth)
        for level in range(max(depth - 3, 0), depth)
    ]
    messages = estimate_message_memory(columns, params, total_rows, device, ranks)

    nodes = min(2 * sum(pairs), 2 * (SPECULATION * params.max_leaves or total_rows))
    parts = columns.max_per_categorical
    tree = nodes * (
        NODE.itemsize + SPLIT_CONDITION.itemsize + 4 * MASK_WORDS * parts + _PARTITIONER_NODE_BYTES
    )
    sketch_size = params.sketch_size_for(task.outputs, task.objective.name)
    vectors = nodes * task.outputs * _VECTOR_LEAF_BYTES if params.leaf_size(task.outputs) > 1 else 0
    pending = min(tree * params.trees_per_round(task.outputs) * _PENDING_ROUNDS, _MAX_PENDING_TREE_BYTES)
    candidates = 2 * pairs[depth - 1] * (CANDIDATE.itemsize * parts + len(columns))
    partitioner = _PARTITIONER_NODE_BYTES * min(nodes, total_rows // 8 + 1)
    return TreeMemory(
        min_histogram_bytes=sketch_size * min_pool_bytes(columns),
        max_histogram_bytes=sketch_size * pool_bytes_for(last_levels) + messages,
        tree_bytes=max(3 * tree, pending) + candidates + vectors,
        page_overhead_bytes=_PAGE_OVERHEAD_BYTES[device] + partitioner,
    )
