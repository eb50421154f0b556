"""Grows a forest's trees on one rank, a batch of trees at a time."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpuboost.collective import Communicator, SingleRank
from gpuboost.data.binning.bin_columns import NUMERIC
from gpuboost.data.binning.pages import BinnedMatrix, Page
from gpuboost.engine.boosting.margins import total_weight
from gpuboost.engine.context import TrainContext
from gpuboost.engine.forest.bootstrap import BootstrapSampler, choose_statistics
from gpuboost.engine.forest.export import ForestExporter
from gpuboost.engine.forest.grower import ForestGrower, GrowthLimits
from gpuboost.engine.forest.memory import bytes_per_tree, histogram_shape
from gpuboost.engine.forest.out_of_bag import OutOfBagPredictions, predict_out_of_bag
from gpuboost.engine.forest.params import ForestParams
from gpuboost.engine.forest.replicate import replicate
from gpuboost.engine.forest.splitter import SampledBatch, Splitter
from gpuboost.engine.learner import Trainer
from gpuboost.engine.model_header import ModelHeader
from gpuboost.engine.tree.export import export_trees
from gpuboost.engine.tree_batches import GrownRounds, RanksDisagree, TreeBatch, join_trees
from gpuboost.errors import DataError
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.layouts import Bins
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.trees import Trees


class ForestTrainer(Trainer):
    """Grows independent trees. The ranks grow each tree together or, with `replicate`, divide the trees."""

    def __init__(self, context: TrainContext, params: ForestParams) -> None:
        dataset, task, backend, comm = context.dataset, context.task, context.backend, context.comm
        data, columns, budget = _learned_rows(context), dataset.bin_columns, context.budget
        _require_fitting_labels(context, params, data)
        if dataset.plan.is_tight:
            backend.free_cached_memory()
        self._context, self._comm, self._has_oob_score = context, comm, params.oob_score
        self._divides_trees = params.replicate and comm.size > 1
        has_vector_leaves, resumption = params.has_vector_leaves(task.outputs), context.job.resumption
        self.header = resumption.header if resumption else _new_header(context, has_vector_leaves)
        self._all_trees = [context.job.earlier_rounds] if context.job.earlier_rounds else []  # For oob_score.

        weight = total_weight(data, backend, comm)
        statistics = choose_statistics(
            data.pages, task.classes, task.targets, weight, data.total_rows, backend, comm
        )
        self._bins: Iterable[Bins] = data.bins
        pages, peers = data.pages, comm  # The ranks that grow one tree.
        if self._divides_trees:
            copy = replicate(data, columns, budget.histogram_bytes, backend, comm)
            pages, self._bins, self.bytes_moved = [copy.page], [copy.bins], copy.bytes_moved
            peers = Communicator(SingleRank())
        self._sampler = BootstrapSampler(pages, task.classes, statistics, params, params.seed, backend, peers)
        size = histogram_shape(columns, task, params)
        limits = GrowthLimits(
            len(columns.first_bin_columns) - 1,
            params.max_depth,
            params.max_leaf_nodes,
            params.min_rows(self._sampler.rows)[1],
            bool((columns.first_category != NUMERIC).any()),
        )
        splitter = Splitter(columns, dataset.tables, size, budget.histogram_bytes, backend, peers)
        self._grower = ForestGrower(splitter, limits, backend)
        self._exporter = ForestExporter(columns, backend, has_vector_leaves)
        self._batch_trees = 1 + budget.tree_bytes // bytes_per_tree(data.total_rows, task, params)

    def grow(
        self, numbers: range, meanwhile: Callable[[], None], runs_to_end: bool = False
    ) -> Iterator[GrownRounds]:
        """Yield batches of trees in the model's form, in which each leaf holds its own mean."""
        ranks = self._comm.size if self._divides_trees else 1
        batches = -(-len(numbers) // (self._batch_trees * ranks))
        for index in range(batches):
            meanwhile()
            batch = _part(numbers, index, batches)
            trees = self._grow_apart(batch) if self._divides_trees else self._grow_together(batch)
            if self._has_oob_score:
                self._all_trees.append(TreeBatch(batch, trees, history={}, header=None))
            yield GrownRounds(batch, trees, metrics={})

    def export(self, grown: Sequence[GrownRounds]) -> Trees:
        return self._joined([one.trees for one in grown])

    def replay(self, grown: Sequence[GrownRounds]) -> None:
        """Do nothing, since no tree depends on the ones before it."""

    def finish(self) -> list[OutOfBagPredictions]:
        """Return the out-of-bag predictions of this rank's rows, if they were asked for."""
        context, dataset = self._context, self._context.dataset
        resources = context.backend, context.threads, dataset.plan.chunk_bytes
        return predict_out_of_bag(dataset.raw_blocks, self._all_trees, self._sampler, *resources)

    def _grow_together(self, numbers: range) -> Trees:
        trees = self._grow(numbers)
        if self._comm.size > 1 and len(set(self._comm.allgather(zlib.crc32(trees.value.data)))) > 1:
            raise RanksDisagree
        return trees

    def _grow_apart(self, numbers: range) -> Trees:
        """Only rank 0 gets the trees, unless all need them for the out-of-bag score."""
        comm, own = self._comm, _part(numbers, self._comm.rank, self._comm.size)
        trees = self._grow(own) if own else None
        parts = comm.exchange(
            [trees if self._has_oob_score or not rank else None for rank in range(comm.size)]
        )
        return self._joined([part for part in parts if part])

    def _grow(self, numbers: range) -> Trees:
        samples, roots, has_weight = self._sampler.draw(numbers)
        batch = SampledBatch(self._bins, samples, self._sampler.statistics, self._sampler.criterion(roots))
        grown = self._grower.grow(batch, self._sampler.keys(numbers, "features"), roots, has_weight)
        return self._exporter.export(grown, replace(batch, samples=()))

    def _joined(self, parts: Sequence[Trees]) -> Trees:
        return join_trees(parts) if parts else self.header.empty_model.ensemble.trees


def _new_header(context: TrainContext, has_vector_leaves: bool) -> ModelHeader:
    # Until the trees are averaged, the objective only says how the label was read.
    task, no_trees = context.task, export_trees([], context.dataset.bin_columns)
    if has_vector_leaves:
        no_trees = replace(no_trees, value=np.empty((0, task.outputs), np.float32))
    ensemble = Ensemble(no_trees, task.objective.name, np.full(task.outputs, 0.5, np.float32))
    return context.dataset.raw.header(ensemble)


def _learned_rows(context: TrainContext) -> BinnedMatrix:
    """Return the training rows, with a weight of zero for those outside the fold."""
    data = context.dataset.binned[0]
    if context.fold is None:
        return data
    chosen = zip(data.pages, context.fold.train.of_pages(data), strict=True)
    return replace(data, pages=[_restricted(page, rows, context.backend) for page, rows in chosen])


def _restricted(page: Page, rows: np.ndarray, backend: Backend) -> Page:
    weight = np.zeros(page.rows, np.float32)
    weight[rows] = 1 if page.weight is None else backend.download(page.weight)[rows]
    return replace(page, weight=backend.upload(weight))


def _require_fitting_labels(context: TrainContext, params: ForestParams, data: BinnedMatrix) -> None:
    if context.task.classes and context.task.targets > 1:
        raise DataError("A forest takes one column of classes. Train one for each, or give them as numbers.")
    if params.class_weight is not None and not context.task.classes:
        raise DataError('class_weight needs classes. If the label\'s numbers are such, set criterion="gini".')
    if params.criterion == "poisson":
        counts = [
            context.backend.download((page.labels * page.weight_or_one < 0).sum()) for page in data.pages
        ]
        if negative := sum(context.comm.allgather(sum(map(int, counts)))):
            raise DataError(
                f"The label is negative {negative:,} times, which the criterion poisson does not allow."
            )


def _part(numbers: range, index: int, parts: int) -> range:
    return numbers[len(numbers) * index // parts : len(numbers) * (index + 1) // parts]
