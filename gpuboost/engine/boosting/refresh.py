"""Refreshing: a model's trees keep their splits, and get the leaves that new rows would have given them.

The splits need not lie on the new rows' cuts, so the trees are traversed on the unbinned rows.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from gpuboost.data.ingest.blocks import EncodedBlock
from gpuboost.data.schema import Schema
from gpuboost.engine.boosting.evaluation import make_evaluators
from gpuboost.engine.boosting.gradients import make_gradient_computer
from gpuboost.engine.boosting.interfaces import DatasetContext
from gpuboost.engine.boosting.learner import BoostingLearner
from gpuboost.engine.boosting.margins import init_prediction_cache, prediction_chunks
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.boosting.quantize import GradientQuantizer, choose_scaling
from gpuboost.engine.context import TrainContext
from gpuboost.engine.learner import Trainer
from gpuboost.engine.random import hashed
from gpuboost.engine.tree.vector_leaves import newton_step
from gpuboost.engine.tree_batches import GrownRounds, TreeBatch, join_trees, slice_trees
from gpuboost.errors import DataError, TrainingError
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.model_data import ModelData
from gpuboost.model.predict.batches import Encoded, slice_batch
from gpuboost.model.trees import Trees


@dataclass(frozen=True)
class RefreshLearner(BoostingLearner):
    """XGBoost's `process_type="update"`. A round refreshes the trees of one round of `init_model`."""

    model_kind = "refreshed trees"
    can_refresh = True

    @classmethod
    def of(cls, asked: BoostingLearner) -> Self:
        """Return the learner for a call's arguments, or raise if they do not suit refreshing."""
        params, initial = asked.params, asked.init_model
        if initial is None:
            raise DataError('process_type="update" refreshes a model. Pass one as `init_model=`.')
        if asked.rounds < (rounds := initial.ensemble.rounds):
            raise DataError(
                f"Refreshing {asked.rounds:,} rounds would drop the rest of init_model's {rounds:,}. "
                f"Pass num_boost_round={rounds}."
            )
        unsuited = {
            "early_stopping_rounds": asked.early_stopping_rounds,
            "validation_fraction": asked.validation_fraction,
            "DART": params.uses_dart,
            "vector leaves": initial.ensemble.trees.has_vector_leaves,
            "monotone_constraints, which new leaves could break": params.refresh_leaf
            and any(sign for _, sign in params.monotone_constraints),
        }
        if found := [name for name, is_given in unsuited.items() if is_given]:
            raise DataError(f'process_type="update" does not work with {found[0]}.')
        return cls(params, rounds, init_model=initial)

    @property
    def first_round(self) -> int:
        return 0

    @property
    def needs_raw_rows(self) -> bool:
        return True

    def starting_ensemble(self, schema: Schema, earlier: TreeBatch | None) -> None:
        """The trainer has the unbinned rows, and adds earlier rounds itself."""

    def trainer(self, context: TrainContext) -> Trainer:
        assert self.init_model is not None
        return _Refresher(context, self.params, self.init_model.recoded(context.dataset.raw.schema))

    def build_model(self, grown: TreeBatch, extras: Sequence[Any] = ()) -> ModelData:
        assert grown.header is not None
        assert self.init_model is not None
        empty = grown.header.empty_model
        return replace(
            empty,
            ensemble=replace(empty.ensemble, trees=grown.trees),
            history=grown.history,
            constraints=self.init_model.constraints,
            custom_objective=self.custom_objective_name,
        )


class _Chunk(NamedTuple):
    """Unbinned rows on the device, which lie in one page."""

    values: Encoded
    page: int
    rows: slice  # Of the page.


class _Refresher(Trainer):
    """Refreshes rounds on one rank. Sums are integers, so every rank and partitioning gives the same."""

    def __init__(self, context: TrainContext, params: BoostingParams, initial: Ensemble) -> None:
        job, dataset, task, backend = context.job, context.dataset, context.task, context.backend
        self._context, self._params, self._initial = context, params, initial
        empty = replace(initial, trees=slice_trees(initial.trees, 0, 0), settings=task.objective.settings)
        self.header = job.resumption.header if job.resumption else dataset.raw.header(empty)
        self._blocks = [dataset.raw_blocks, *dataset.raw_eval_blocks]
        self._inputs = [
            DatasetContext(
                init_prediction_cache(data, task, empty, None, backend), task, backend, context.comm
            )
            for data in dataset.binned[: len(self._blocks)]
        ]
        training = self._inputs[0].cache.data
        self._regularization = choose_scaling(self._inputs[0]).regularization
        self._objective = make_gradient_computer(self._inputs[0], has_wide_sums=True)
        self._quantizer = GradientQuantizer(task.outputs, training.total_rows, backend, context.comm, True)
        self._gradients = [
            backend.row_array((task.outputs, one.rows, 2), np.float32) for one in training.pages
        ]
        self._metrics = {name: make_evaluators(self._inputs[at]) for name, at in job.data.evals.items()}
        if job.earlier_rounds:
            self._add_to_margins(job.earlier_rounds.trees)

    def grow(
        self, numbers: range, meanwhile: Callable[[], None], runs_to_end: bool = False
    ) -> Iterator[GrownRounds]:
        backend, size = self._context.backend, self._initial.trees_per_round
        for number in numbers:
            meanwhile()
            self._context.comm.raise_if_aborted()
            key = backend.upload(np.array([hashed(self._params.seed, number)], np.int64))
            self._objective.compute(self._gradients, key)
            self._quantizer.choose(self._gradients)
            trees = slice_trees(self._initial.trees, number * size, (number + 1) * size)
            trees = self._refreshed(trees, self._node_sums(trees), number)
            self._add_to_margins(trees)
            yield GrownRounds(range(number, number + 1), trees, self._evaluate())

    def export(self, grown: Sequence[GrownRounds]) -> Trees:
        return join_trees([self.header.empty_model.ensemble.trees, *(one.trees for one in grown)])

    def replay(self, grown: Sequence[GrownRounds]) -> None:
        self._add_to_margins(self.export(grown))

    def finish(self) -> Sequence[Any]:
        return ()

    def _node_sums(self, trees: Trees) -> np.ndarray:
        """Return float64 `[nodes, 2]`: the gradients and hessians of all ranks' rows that reach each node."""
        context, backend, ensemble = self._context, self._context.backend, replace(self._initial, trees=trees)
        xp, units, outputs = backend.xp, backend.download(self._quantizer.units), ensemble.output_of_trees
        if not np.isfinite(units).all():
            raise TrainingError(
                "The gradients overflowed float32. Scale the labels or weights down, or lower eta."
            )
        on_device = xp.zeros((2, len(trees.left)), np.int64)
        for values, page, rows in self._chunks(0):
            leaves = ensemble.leaves(values, range(1), context.threads)
            for tree, output in enumerate(outputs.tolist()):
                nodes = leaves[:, tree] + int(trees.starts[tree])
                for half, target in enumerate(on_device):
                    scaled = (
                        self._gradients[page][output, rows, half].astype(np.float64) / units[output, half]
                    )
                    # CUDA adds only unsigned 64-bit integers atomically, which gives the same bits.
                    xp.add.at(target.view(np.uint64), nodes, xp.rint(scaled).astype(np.int64).view(np.uint64))
        sums = context.comm.allreduce(backend.download(on_device)).T
        splits, (left, right) = trees.splits_and_children()
        while (sums[splits] != (of_children := sums[left] + sums[right])).any():  # One level at a time.
            sums[splits] = of_children
        return sums * np.repeat(units[outputs], np.diff(trees.starts), axis=0)

    def _refreshed(self, trees: Trees, sums: np.ndarray, number: int) -> Trees:
        """Return the trees with the covers, gains and values of those sums, by the grower's formulas."""
        params, objective = self._params, self._context.task.objective
        reg_lambda = self._regularization if params.reg_lambda is None else params.reg_lambda
        weight, score = newton_step(sums, reg_lambda, params.reg_alpha, objective.max_delta_step or math.inf)
        gain = np.zeros(len(weight), np.float32)
        splits, (left, right) = trees.splits_and_children()
        gain[splits] = score[left] + score[right] - score[splits]
        trees = replace(trees, gain=gain, cover=sums[:, 1].astype(np.float32))
        if not params.refresh_leaf:
            return trees
        step = np.clip(
            weight * params.eta_at(number), -objective.max_margin_change, objective.max_margin_change
        )
        return replace(trees, value=(step / params.num_parallel_tree).astype(np.float32))

    def _add_to_margins(self, trees: Trees) -> None:
        ensemble = replace(self._initial, trees=trees)
        for number, one in enumerate(self._inputs):
            for values, page, rows in self._chunks(number):
                margins = one.cache.pages[page].margins[:, rows]
                margins[:] = ensemble.margins(values, range(ensemble.rounds), self._context.threads, margins)

    def _evaluate(self) -> dict[str, dict[str, float]]:
        for metrics in self._metrics.values():
            for metric in metrics.values():
                metric.measure()
                metric.keep()
        return {
            name: {key: one.collect(1)[0] for key, one in of.items()} for name, of in self._metrics.items()
        }

    def _chunks(self, input_number: int) -> Iterator[_Chunk]:
        pages = self._inputs[input_number].cache.data.pages
        page_starts = list(accumulate((page.rows for page in pages), initial=0))
        for first, end, values in self._uploaded(self._blocks[input_number]):
            for page, start in enumerate(page_starts[:-1]):
                begin, stop = max(first, start), min(end, page_starts[page + 1])
                if begin < stop:
                    part = slice_batch(values, begin - first, stop - first)
                    yield _Chunk(part, page, slice(begin - start, stop - start))

    def _uploaded(self, blocks: Sequence[EncodedBlock]) -> Iterator[tuple[int, int, Encoded]]:
        """Yield ranges of the rank's rows, with their values on the device."""
        ensemble, backend, filled = self._initial, self._context.backend, 0
        results = ensemble.trees_per_round + ensemble.derived.row_bytes // 4 + 4
        for block in blocks:
            for span, values in prediction_chunks(
                block, ensemble, results, backend, self._context.dataset.plan.chunk_bytes
            ):
                yield filled + span.start, filled + span.stop, values
            filled += block.rows
