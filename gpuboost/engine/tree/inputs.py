"""The inputs of a tree grower, and the functions that set up a `LevelBuilder`'s parts from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.binning.bin_columns import BinColumns
from gpuboost.data.binning.pages import BinnedMatrix
from gpuboost.data.schema import Schema
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.boosting.quantize import GradientScaling
from gpuboost.engine.cost_model import LIGHTER_SHARE
from gpuboost.engine.folds import RowSubset
from gpuboost.engine.memory.plan import TreeBudget
from gpuboost.engine.tree.bin_format import choose_bin_format
from gpuboost.engine.tree.column_sampling import ColumnSampler
from gpuboost.engine.tree.exchange import HistogramExchange
from gpuboost.engine.tree.histogram_pool import all_columns_bytes
from gpuboost.engine.tree.message_plan import HistogramSizes, plan_messages
from gpuboost.engine.tree.row_counts import RowCounter
from gpuboost.kernels.backend import Backend, ColumnCompactor
from gpuboost.kernels.layouts import BinColumnTables, ColumnUse, DenseBins
from gpuboost.kernels.structs import (
    RoundState,
    SplitParams,
)
from gpuboost.objectives import Objective

_USUAL_DEPTH = 10  # Of a tree with no limit.


@dataclass(frozen=True)
class GrowerInputs:
    """Everything that trees are grown from, other than the gradients."""

    data: BinnedMatrix
    schema: Schema
    bin_columns: BinColumns
    tables: BinColumnTables
    budget: TreeBudget
    params: BoostingParams
    objective: Objective
    scaling: GradientScaling
    round_state: RoundState
    subset: RowSubset | None = None  # If only these rows are learned from, only they have gradients.
    category_pairs: Sequence[tuple[int, ...]] = ()  # Those whose statistics may be split on.
    leaf_size: int = 1  # The outputs of a vector leaf.

    @property
    def sketch_size(self) -> int:
        """For how many outputs a tree builds histograms."""
        return self.params.sketch_size_for(self.leaf_size, self.objective.name)


def make_column_compactor(
    inputs: GrowerInputs, sampler: ColumnSampler, backend: Backend
) -> ColumnCompactor | None:
    """Return a compactor, or None if it would not make trees faster.

    Each rank decides for itself, since the histograms are the same either way.
    """
    params, bins = inputs.params, inputs.data.bins
    if not inputs.budget.is_resident or len(inputs.data.pages) != 1:
        return None
    (page,) = bins
    if not isinstance(page, DenseBins):
        return None
    passes = 1 + LIGHTER_SHARE * (min(params.max_depth or _USUAL_DEPTH, _USUAL_DEPTH) - 1)
    use = ColumnUse(
        max_columns=sampler.max_columns_of_a_tree,
        max_bins=int(np.diff(inputs.bin_columns.first_bin).max()),
        passes=passes * params.subsample * inputs.sketch_size,
        samples_by_tree=sampler.samples_by_tree,
        merged=inputs.bin_columns.merged,
    )
    return backend.new_column_compactor(page, inputs.tables, use, inputs.budget.spare_bytes // 2)


def spare_bytes_per_partitioner(inputs: GrowerInputs, counts_rows: bool) -> int:
    """Return what a page's partitioner may spend on a copy of the gradients.

    That is nothing if the histograms sum several sets of gradients, as they do for counts and for a sketch.
    Otherwise the pages share a quarter of the spare memory. Another half is left to a compact page or lanes.
    """
    if counts_rows or inputs.leaf_size > 1 or not inputs.budget.is_resident:
        return 0
    return inputs.budget.spare_bytes // (4 * max(len(inputs.data.pages), 1))


def make_exchange(
    inputs: GrowerInputs, counts_rows: bool, backend: Backend, comm: Communicator
) -> HistogramExchange | None:
    """Return None for one rank, or if memory is so short that histograms must be summed where they lie."""
    if comm.size == 1:
        return None
    columns, budget, data = inputs.bin_columns, inputs.budget.histogram_bytes, inputs.data
    sizes = HistogramSizes.of(
        columns, inputs.params, data.total_rows, len(inputs.schema.features) + len(inputs.category_pairs)
    )
    bin_format = choose_bin_format(
        (inputs.subset.data if inputs.subset else data).total_rows,
        inputs.scaling,
        comm.size,
        has_unit_hessians=all(comm.allgather(_has_unit_hessians(inputs))),
        counts_rows=counts_rows,
    )
    plan = plan_messages(sizes, bin_format, comm.size)
    # Messages get a third of the budget: a level's histograms and their parents' take twice as much.
    nodes = plan.nodes_per_message(backend.name, budget // 3)
    if plan.buffer_bytes(nodes) + inputs.sketch_size * all_columns_bytes(columns) > budget:
        return None
    return HistogramExchange(plan, nodes, columns, backend, comm)


def _has_unit_hessians(inputs: GrowerInputs) -> bool:
    """Whether each of this rank's rows has a hessian of exactly 1."""
    params, objective = inputs.params, inputs.objective
    return (
        objective.name == "reg:squarederror"
        and inputs.leaf_size == 1
        and not callable(params.objective)
        and objective.settings.scale_pos_weight == 1
        and (params.subsample == 1 or params.sampling_method == "uniform")
        and all(page.weight is None for page in inputs.data.pages)
    )


def make_row_counter(inputs: GrowerInputs, backend: Backend) -> RowCounter | None:
    """Return None unless `min_child_samples` needs the rows counted."""
    if inputs.params.min_child_samples <= 1:  # Every child has a hessian, and so a row.
        return None
    learned = inputs.subset.data if inputs.subset else inputs.data
    local_rows = sum(page.rows for page in inputs.data.pages)
    return RowCounter(learned.total_rows, local_rows, inputs.scaling, backend)


def make_split_params(inputs: GrowerInputs, count_bits: int) -> SplitParams:
    """Return the parameters as kernels take them, with their defaults filled in."""
    params, objective, default = inputs.params, inputs.objective, inputs.scaling.regularization
    max_delta_step = objective.max_delta_step
    min_child_weight = default if params.min_child_weight is None else params.min_child_weight
    return SplitParams(
        reg_lambda=default if params.reg_lambda is None else params.reg_lambda,
        reg_alpha=params.reg_alpha,
        # An output of a sketch sums its members' hessians too, and so gains about the mean of their gains.
        gamma=params.gamma * (inputs.sketch_size / inputs.leaf_size),
        min_child_weight=min_child_weight * inputs.leaf_size,  # It bounds the mean over the outputs.
        max_delta_step=max_delta_step or math.inf,
        max_leaf_value=objective.max_margin_change / params.num_parallel_tree,
        is_bounded=bool(max_delta_step or any(sign for _, sign in params.monotone_constraints)),
        max_cat_threshold=params.max_cat_threshold,
        max_cat_to_onehot=params.max_cat_to_onehot,
        max_plain_categories=params.max_plain_categories,
        min_child_samples=params.min_child_samples if count_bits else 0,
        count_bits=count_bits,
    )
