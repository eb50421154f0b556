"""The boosting round, which is the same on both backends."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from gpuboost.data.binning.pages import BinnedMatrix
from gpuboost.data.diagnostics import format_list
from gpuboost.engine.boosting.base_score import estimate_base_score
from gpuboost.engine.boosting.category_statistics import CategoryStatistics
from gpuboost.engine.boosting.dart import Dart
from gpuboost.engine.boosting.divergence import DivergenceCheck
from gpuboost.engine.boosting.evaluation import make_evaluators
from gpuboost.engine.boosting.gradients import make_gradient_computer, make_quantizer
from gpuboost.engine.boosting.interfaces import DatasetContext
from gpuboost.engine.boosting.margins import PredictionCache, init_prediction_cache, predict_margins
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.boosting.quantize import choose_scaling
from gpuboost.engine.context import TrainContext
from gpuboost.engine.early_stopping import metrics_at
from gpuboost.engine.folds import VALIDATION_SET, RowMask, RowSubset, ScoredSubset, hold_out
from gpuboost.engine.learner import Trainer
from gpuboost.engine.model_header import ModelHeader
from gpuboost.engine.random import hashed
from gpuboost.engine.round_buffers import STRETCH_ROUNDS, RoundQueue
from gpuboost.engine.tree.export import export_trees, import_trees
from gpuboost.engine.tree.grower import make_grower
from gpuboost.engine.tree.inputs import GrowerInputs
from gpuboost.engine.tree.vector_leaves import VectorTree, add_tree, upload_tree
from gpuboost.engine.tree_batches import GrownRounds, RanksDisagree, join_trees
from gpuboost.errors import DataError, TrainingError
from gpuboost.kernels.layouts import SparseLayout
from gpuboost.kernels.structs import RoundState, Tree
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.trees import Trees
from gpuboost.runtime.arrays import Array

# Rounds are handed to a GPU in batches of about this many histogram additions, so that it seldom waits.
_BATCH_ADDITIONS = 1 << 34
_SPARSE_ENTRY_ADDITIONS = 4  # A sparse entry takes about as long as so many.
_ROUND_STATE = np.dtype([("key", "i8"), ("eta", "f8")])


class _RoundStep(NamedTuple):
    """One step of a boosting round, and whether it can be part of a CUDA graph."""

    run: Callable[[], None]
    can_capture: bool


class BoostingTrainer(Trainer):
    """Grows boosting rounds on one rank, and keeps the margins of its rows up to date."""

    def __init__(
        self, context: TrainContext, params: BoostingParams, validation_fraction: float | None = None
    ) -> None:
        job, dataset, task, backend = context.job, context.dataset, context.task, context.backend
        self._context, self._params, self._backend, self._comm = context, params, backend, context.comm
        self._first_round = job.learner.first_round
        self._trees_per_round = params.trees_per_round(task.outputs)
        self._leaf_size = params.leaf_size(task.outputs)
        self._exported: list[Trees] = []

        learned, validation = _split_rows(context, params, validation_fraction)
        subset = RowSubset(dataset.binned[0], learned, backend) if learned else None
        if job.resumption:
            self.header = job.resumption.header
        else:
            self.header = _new_header(context, params, subset.data if subset else dataset.binned[0])
        self._bin_columns = dataset.bin_columns
        if dataset.category_codes:
            self._start_statistics(subset)
        if dataset.plan.is_tight:
            backend.free_cached_memory()
        self._start_margins(subset, learned, validation)
        self._start_steps(subset)
        if self._dart and job.earlier_rounds:
            self._dart.replay(import_trees(job.earlier_rounds.trees, self._bin_columns))

    def _round_steps(self) -> list[_RoundStep]:
        """Return the steps of one boosting round, in order."""
        metrics = [metric for of_set in self._metrics.values() for metric in of_set.values()]
        subsets = [one for one in dict.fromkeys(self._evals.values()) if isinstance(one, ScoredSubset)]
        steps = [_RoundStep(self._round_states.advance, can_capture=True)]
        if self._fold:
            steps.append(_RoundStep(self._fold.refresh, can_capture=True))
        steps.append(_RoundStep(self._compute_gradients, self._objective.is_capturable))
        if self._dart:
            steps.append(_RoundStep(self._dart.restore, can_capture=False))
        steps.append(_RoundStep(self._grow_trees, self._grower.is_capturable))
        steps.append(_RoundStep(self._grower.keep, self._grower.is_capturable))
        steps += [_RoundStep(subset.refresh, can_capture=True) for subset in subsets]
        for metric in metrics:
            steps += [_RoundStep(step, metric.is_capturable) for step in (metric.measure, metric.keep)]
        return steps

    def _compute_gradients(self) -> None:
        self._objective.compute(self._gradients, self._round.key)

    def _grow_trees(self) -> None:
        """Grow a tree for each output, or one for all, and add it to all margins."""
        self._quantizer.choose(self._gradients)
        self._backend.run_concurrently([partial(self._grow_lane, lane) for lane in self._grower.lanes])

    def _grow_lane(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            output = self._params.outputs_of_tree(number, self._context.task.outputs)
            gradients = [pairs[output] for pairs in self._gradients]
            margins = [page.margins[output] for page in self._training.pages]
            tree = self._grower.grow(number, gradients, self._quantizer.units[output], margins)
            self._add_leaves(self._held_out, tree, output)

    def grow(
        self, numbers: range, meanwhile: Callable[[], None], runs_to_end: bool = False
    ) -> Iterator[GrownRounds]:
        """Yield one round at a time. A GPU runs a batch of rounds ahead, and `meanwhile` overlaps with it."""
        backend, steps, size = self._backend, self._captured(self._round_steps()), self._batch_rounds()
        # Short rounds are yielded while the next batch runs, or the GPU would wait for the caller.
        yields_late = runs_to_end and size == STRETCH_ROUNDS
        finished: Iterator[GrownRounds] = iter(())
        for first in numbers[::size]:
            batch = range(first, min(first + size, numbers.stop))
            if not backend.is_async:
                meanwhile()
            try:
                self._enqueue(batch, steps)
            finally:  # An error must not lose the rounds before it.
                yield from finished
            if backend.is_async:
                meanwhile()
            finished = map(self._checked, self._collect(batch))
            if not yields_late:
                yield from finished
        yield from finished

    def _enqueue(self, batch: range, steps: Sequence[Callable[[], None]]) -> None:
        tree_weight = self._dart.begin_round() if self._dart else 1.0
        self._round_states.load(self._states_of(batch, tree_weight))
        for _ in batch:
            self._comm.raise_if_aborted()
            _run_all(steps)

    def export(self, grown: Sequence[GrownRounds]) -> Trees:
        trees = export_trees(
            [tree for one in grown for tree in one.trees], self._bin_columns, self._leaf_size
        )
        if self._comm.size > 1:
            self._exported.append(trees)
        return trees

    def replay(self, grown: Sequence[GrownRounds]) -> None:
        trees = [tree for one in grown for tree in one.trees]
        if self._dart:
            self._dart.replay(trees)
            return
        for number, tree in enumerate(trees):
            output = self._params.outputs_of_tree(number, self._context.task.outputs)
            self._add_leaves([self._training, *self._held_out], upload_tree(tree, self._backend), output)

    def finish(self) -> Sequence[object]:
        """Raise if the training loss has run away, or the ranks disagree. It overwrites the margins."""
        if self._fold:
            self._fold.refresh()
        self._divergence.require_converging()
        if self._comm.size > 1:
            empty = self.header.empty_model.ensemble
            grown = replace(empty, trees=join_trees([empty.trees, *self._exported]))
            if len(set(self._comm.allgather(grown.fingerprint))) > 1:
                raise RanksDisagree
        return ()

    def margins(self) -> list[Array]:
        return [page.margins for page in self._predicted.pages]

    def _start_statistics(self, subset: RowSubset | None) -> None:
        """Fill the columns of category statistics, and find the starting margins that depend on them."""
        context, empty = self._context, self.header.empty_model
        job, dataset = context.job, context.dataset
        statistics = CategoryStatistics(context, self._params, subset, empty.ensemble)
        if job.resumption and statistics.derived.tables != empty.ensemble.derived.tables:
            raise TrainingError(
                "Training cannot resume, because the category statistics came out differently this time. "
                "A custom objective must give the same derivatives for the same margins."
            )
        ensemble = replace(empty.ensemble, derived=statistics.derived)
        self.header = replace(self.header, empty_model=replace(empty, ensemble=ensemble))
        self._bin_columns = statistics.with_cuts(dataset.bin_columns)
        if dataset.raw_blocks and (
            earlier := job.learner.starting_ensemble(empty.schema, job.earlier_rounds)
        ):
            rows = replace(dataset.raw.rows[0], blocks=dataset.raw_blocks)
            dataset.starting_margins[0] = predict_margins(
                earlier,
                rows,
                self._backend,
                context.threads,
                dataset.plan.chunk_bytes,
                statistics.as_in_training,
            )
            dataset.raw_blocks.clear()

    def _start_margins(
        self, subset: RowSubset | None, learned: RowMask | None, validation: RowMask | None
    ) -> None:
        context, backend, empty = self._context, self._backend, self.header.empty_model.ensemble
        starting, spec = context.dataset.starting_margins, context.job.data
        by_input = [
            init_prediction_cache(rows, context.task, empty, starting.pop(0) if starting else None, backend)
            for rows in context.dataset.binned
        ]
        self._training, self._held_out = by_input[0], by_input[1:]
        self._fold = ScoredSubset(subset, self._training, backend) if subset else None
        self._learned = self._fold or self._training  # The rows that the objective learns from.

        self._predicted = next(one for one in by_input if one.data is context.dataset.scored_training_rows)

        @cache
        def scored(mask: RowMask | None) -> PredictionCache:
            among = self._predicted
            if mask is learned and among is self._training:
                return self._learned
            return ScoredSubset(RowSubset(among.data, mask, backend), among, backend) if mask else among

        self._evals: dict[str, PredictionCache] = {}
        for name in spec.fold_evals if context.fold else ():
            self._evals[name] = scored(learned if name == "train" else getattr(context.fold, name))
        for name, index in spec.evals.items():
            self._evals[name] = by_input[index] if index else scored(learned)
        if validation:
            self._evals[VALIDATION_SET] = scored(validation)

    def _start_steps(self, subset: RowSubset | None) -> None:
        context, params, backend, comm = self._context, self._params, self._backend, self._comm
        dataset, task, tables = context.dataset, context.task, self.header.empty_model.ensemble.derived.tables
        # On the device, so that one captured graph serves every round.
        state = backend.zeros((2,), np.int64)
        self._round = RoundState(state[:1], state[1:].view(np.float64))
        self._round_states = RoundQueue(state, STRETCH_ROUNDS, backend)
        learned = DatasetContext(self._learned, task, backend, comm)
        scaling = choose_scaling(learned)
        inputs = GrowerInputs(
            data=self._training.data,
            schema=dataset.raw.schema,
            bin_columns=dataset.bin_columns,
            tables=dataset.tables,
            budget=context.budget,
            params=params,
            objective=task.objective,
            scaling=scaling,
            round_state=self._round,
            subset=subset,
            category_pairs=[table.sources for table in tables if table.keys is not None],
            leaf_size=self._leaf_size,
        )
        self._grower = make_grower(inputs, self._trees_per_round, backend, comm)
        self._objective = make_gradient_computer(learned, scaling.has_wide_sums)
        self._gradients = [
            backend.row_array((task.outputs, page.rows, 2), np.float32) for page in self._learned.data.pages
        ]
        self._quantizer = make_quantizer(self._objective, learned, scaling.has_wide_sums)
        base_margin = task.objective.link.base_margin(self.header.empty_model.ensemble.base_score)
        self._divergence = DivergenceCheck(
            learned, self._objective, self._gradients, base_margin, self._round.key
        )
        if self._first_round:
            self._divergence.set_baseline()
        self._metrics = {
            name: make_evaluators(DatasetContext(rows, task, backend, comm))
            for name, rows in self._evals.items()
        }
        self._dart = None
        if params.uses_dart:
            inputs_with_margins = [self._training, *self._held_out]
            self._dart = Dart(inputs_with_margins, params, task.outputs, self._first_round, backend)

    def _captured(self, steps: Sequence[_RoundStep]) -> list[Callable[[], None]]:
        """Join neighbouring steps that can be captured into one graph."""
        runs: list[Callable[[], None]] = []
        for can_capture, neighbours in groupby(steps, lambda step: step.can_capture):
            run = partial(_run_all, [step.run for step in neighbours])
            runs.append(self._backend.capture(run) if can_capture else run)
        return runs

    def _batch_rounds(self) -> int:
        """Return how many rounds to enqueue at once.

        It depends on sizes, not on time, since every rank must enqueue the same collectives before it waits.
        """
        # Any DART round may drop the trees of the one before, and a vector leaf's values come from the host.
        if self._dart or self._leaf_size > 1 or not self._backend.is_async:
            return 1
        additions = max(self._trees_per_round * self._bins_summed_at_root() // self._comm.size, 1)
        rounds = max(1, min(_BATCH_ADDITIONS // additions, self._grower.max_pending_rounds, STRETCH_ROUNDS))
        return 1 << rounds.bit_length() - 1  # It must divide a stretch.

    def _bins_summed_at_root(self) -> int:
        """Return how many bins of all ranks' rows a tree adds to its first histogram."""
        placement, columns = self._training.data.bins.placement, len(self._context.dataset.bin_columns)
        if isinstance(placement.layout, SparseLayout):
            own = sum(_SPARSE_ENTRY_ADDITIONS * shape.entries for shape in placement.page_shapes)
        else:
            rows = sum(shape.rows for shape in placement.page_shapes)
            own = rows * math.ceil(columns * self._params.colsample_bytree)
        return sum(self._comm.allgather(own))

    def _states_of(self, batch: range, tree_weight: float) -> np.ndarray:
        params = self._params
        keys = (hashed(params.seed, self._first_round + number) for number in batch)
        etas = (params.eta_at(number) * tree_weight / params.num_parallel_tree for number in batch)
        return np.array(list(zip(keys, etas, strict=True)), _ROUND_STATE).view(np.int64).reshape(-1, 2)

    def _add_leaves(
        self, inputs: Sequence[PredictionCache], tree: Tree | VectorTree, output: int | slice
    ) -> None:
        for one in inputs:
            for bins, page in zip(one.data.bins, one.pages, strict=True):
                add_tree(tree, bins, page.margins[output], self._backend)

    def _collect(self, batch: range) -> Iterator[GrownRounds]:
        """Bring a batch's trees and metrics to the host. It waits for the trees only once they are needed."""
        trees, size = self._grower.collect(len(batch)), self._trees_per_round
        if self._comm.size > 1 or self._dart:  # Both need the trees before the next batch starts.
            arrived = list(trees)
            self._require_same_leaves(arrived)
            if self._dart:
                self._dart.keep(arrived)
            trees = iter(arrived)
        values = {
            name: {m: one.collect(len(batch)) for m, one in of.items()} for name, of in self._metrics.items()
        }
        return (
            GrownRounds(batch[index : index + 1], list(islice(trees, size)), metrics_at(values, index))
            for index in range(len(batch))
        )

    def _require_same_leaves(self, trees: Sequence[Tree]) -> None:
        """Compare the ranks now, since rounds that are sent outlive this attempt and its final check."""
        if self._comm.size == 1:
            return
        checksum = zlib.crc32(b"".join(tree.nodes["value"].tobytes() for tree in trees))
        total = self._backend.upload(np.array([checksum], np.int64))
        self._comm.reduce_in_place(total)
        if self._backend.download(total)[0] != checksum * self._comm.size:
            raise RanksDisagree

    def _checked(self, grown: GrownRounds) -> GrownRounds:
        if not all(np.isfinite(tree.nodes["value"]).all() for tree in grown.trees):
            raise TrainingError(
                f"The gradients overflowed float32 in round {grown.rounds.start}. "
                "Scale the labels or weights down, or lower eta."
            )
        return grown


def _split_rows(
    context: TrainContext, params: BoostingParams, validation_fraction: float | None
) -> tuple[RowMask | None, RowMask | None]:
    """Return the rows to learn from, unless all, and any that are held out for validation."""
    learned = context.fold.train if context.fold else None
    if not validation_fraction:
        return learned, None
    rows, key = context.dataset.raw.rows[0], hashed(params.seed, "validation")
    split = hold_out(learned, rows, validation_fraction, key, context.comm)
    return split.train, split.test


def _new_header(context: TrainContext, params: BoostingParams, learned: BinnedMatrix) -> ModelHeader:
    objective, init_model = context.task.objective, context.job.learner.init_model
    base_score = estimate_base_score(learned, context.task, params, context.backend, context.comm)
    if init_model:
        if params.base_score is not None and not np.array_equal(base_score, init_model.ensemble.base_score):
            raise DataError(
                f"base_score is {params.base_score}, but init_model was trained with "
                f"{format_list(init_model.ensemble.base_score.tolist())}. Leave it out of params."
            )
        base_score = init_model.ensemble.base_score
    no_trees = export_trees([], context.dataset.bin_columns, params.leaf_size(context.task.outputs))
    ensemble = Ensemble(no_trees, objective.name, base_score, objective.settings, params.num_parallel_tree)
    return context.dataset.raw.header(ensemble)


def _run_all(steps: Sequence[Callable[[], None]]) -> None:
    for step in steps:
        step()
