"""Gradient boosting as a `Learner`."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.binning.bin_columns import BinColumns
from gpuboost.data.binning.category_codes import StatisticsLayout
from gpuboost.data.ingest.blocks import EncodedRows
from gpuboost.data.ingest.labels import Classes
from gpuboost.data.schema import Schema
from gpuboost.engine.boosting.constraints import (
    constraints_by_position,
    with_category_sets,
    with_ordinal_features,
)
from gpuboost.engine.boosting.dart import apply_dart_weights
from gpuboost.engine.boosting.init_model import continued_history
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.boosting.statistics_layout import likely_pairs, statistics_layout
from gpuboost.engine.boosting.trainer import BoostingTrainer
from gpuboost.engine.context import TrainContext
from gpuboost.engine.job import DatasetSpec
from gpuboost.engine.learner import Learner, Trainer
from gpuboost.engine.memory.estimates import (
    MemoryEstimate,
    add_fold_memory,
    estimate_row_memory,
    estimate_tree_memory,
)
from gpuboost.engine.task import LabelInfo, LearningTask
from gpuboost.engine.tree_batches import TreeBatch, join_trees
from gpuboost.errors import DataError
from gpuboost.model.derived import union
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.model_data import ModelData
from gpuboost.model.trees import Trees
from gpuboost.objectives.custom import CustomFunction


@dataclass(frozen=True)
class BoostingLearner(Learner):
    """Gradient-boosted trees, with XGBoost's parameters."""

    params: BoostingParams
    _: KW_ONLY
    validation_fraction: float | None = None  # Of the rows, which are held out as the last evaluation set.
    # Whether its dataset has columns for `likely_pairs`, so that it can be shared with a learner that names
    # those as its `category_pairs`.
    bins_likely_pairs: bool = False

    model_kind = "boosted trees"
    can_refresh: ClassVar[bool] = False

    def estimate_memory(
        self,
        rows: Sequence[EncodedRows],
        spec: DatasetSpec,
        columns: BinColumns,
        task: LearningTask,
        device: str,
        ranks: int,
    ) -> MemoryEstimate:
        # Input number `len(spec.roles)`, if there is one, is the copy of the training rows that is scored.
        params, evaluated = self.params, {*spec.evals.values(), len(spec.roles)}
        if spec.fold_evals or self.validation_fraction:
            evaluated.add(0)
        by_input = [
            estimate_row_memory(one, task, params, i == 0, i in evaluated, device)
            for i, one in enumerate(rows)
        ]
        if columns.has_sets_beside_statistics:  # For `GradientNoise`.
            by_input[0] = replace(by_input[0], temporary_row_bytes=by_input[0].temporary_row_bytes + 8)
        if spec.has_folds or self.validation_fraction:
            for index in {0, *range(len(spec.roles), len(rows))}:  # The training rows, and any copy.
                by_input[index] = add_fold_memory(by_input[index], rows[0], task, params, device)
        return MemoryEstimate(
            by_input, estimate_tree_memory(columns, params, rows[0].total_rows, task, device, ranks)
        )

    def trainer(self, context: TrainContext) -> Trainer:
        return BoostingTrainer(context, self.params, self.validation_fraction)

    def build_model(self, grown: TreeBatch, extras: Sequence[Any] = ()) -> ModelData:
        assert grown.header is not None
        params, empty = self.params, grown.header.empty_model
        best = self.early_stopping(grown.history).best_round
        kept = grown if best is None else grown.until(best + 1)
        return replace(
            empty,
            ensemble=self._ensemble(empty, [kept.trees]),
            history=continued_history(self.init_model, grown.history) if self.init_model else grown.history,
            best_iteration=None if best is None else self.first_round + best,
            constraints=constraints_by_position(
                params.monotone_constraints, params.interaction_constraints, empty.schema
            ),
            custom_objective=self.custom_objective_name,
        )

    @property
    def custom_objective_name(self) -> str | None:
        return CustomFunction(self.params.objective).name if callable(self.params.objective) else None

    @property
    def row_sample_rate(self) -> float:
        # A sketch is not compacted, so no memory is set aside for that.
        return 1.0 if self.params.asks_for_vector_leaves else self.params.subsample

    @property
    def binning_key(self) -> Hashable:
        # A monotone constraint makes an ordered categorical feature ordinal.
        constrained = frozenset(feature for feature, sign in self.params.monotone_constraints if sign)
        loss, pairs = self.params.loss, self.bins_likely_pairs or self.params.category_pairs
        # A category has a statistic for each output.
        outputs = (
            self.params.num_target or 1,
            *(np.size(loss.quantile_alpha), np.size(loss.expectile_alpha)),
        )
        return super().binning_key, constrained, self.params.max_plain_categories, pairs, outputs

    def for_binning(self) -> Self:
        smallest = super().for_binning()
        params = replace(
            smallest.params,
            monotone_constraints=self.params.monotone_constraints,
            category_statistics=self.params.uses_category_statistics,
            max_cat_to_onehot=self.params.max_plain_categories + 1,
            category_pairs=() if self.bins_likely_pairs else self.params.category_pairs,
        )
        return replace(smallest, params=params, bins_likely_pairs=self.bins_likely_pairs)

    def truncated(self, rounds: int) -> Self:
        eta = self.params.eta
        params = replace(self.params, eta=eta[:rounds] if isinstance(eta, tuple) else eta)
        return replace(self, params=params, rounds=rounds)

    def define_task(self, labels: LabelInfo, comm: Communicator, classes: Classes | None) -> LearningTask:
        if self.params.process_type == "update" and not self.can_refresh:
            raise DataError('Only `train` and an estimator\'s `fit` take process_type="update".')
        task = super().define_task(labels, comm, classes)
        if self.params.leaf_size(task.outputs) > 1:
            _require_suits_vector_leaves(self.params)
        if not self.early_stopping_rounds:
            return task
        if not task.metrics:
            raise DataError("early_stopping_rounds needs a metric to watch. Set eval_metric in params.")
        may_be_logistic = task.custom_objective and not task.classes and labels.summary.within_unit_range
        if may_be_logistic and not self.params.eval_metric:
            raise DataError(
                "early_stopping_rounds would watch the rmse of the margins, which means nothing if the "
                "objective takes them for log odds. Set eval_metric in params, or give the label as booleans."
            )
        return task

    def adapt_schema(self, schema: Schema) -> Schema:
        return with_ordinal_features(schema, self.params.monotone_constraints)

    def statistics_layout(self, schema: Schema, task: LearningTask, rows: int) -> StatisticsLayout:
        pairs = (
            likely_pairs(schema, task.outputs, rows) if self.bins_likely_pairs else self.params.category_pairs
        )
        return statistics_layout(schema, self.params, pairs, task.outputs)

    def starting_ensemble(self, schema: Schema, earlier: TreeBatch | None) -> Ensemble | None:
        """A resumed job goes on from its earlier rounds as from an `init_model`.

        That holds for trees from any release, whatever its cuts were. DART cannot, since it drops single
        trees; its trainer replays them on the bins.
        """
        if earlier and earlier.header and not self.params.uses_dart:
            return self._ensemble(earlier.header.empty_model, [earlier.trees])
        return self._ensemble(replace(self.init_model, schema=schema), []) if self.init_model else None

    def _ensemble(self, empty: ModelData, grown: Sequence[Trees]) -> Ensemble:
        """Join the trees of `init_model` and this job's own."""
        own, per_round = empty.ensemble.derived, empty.ensemble.trees_per_round
        parts, derived = [], own
        if self.init_model:
            initial = self.init_model.recoded(empty.schema)
            derived = union([own, initial.derived])
            parts.append(initial.derived.renumber(initial.trees, derived))
        for trees in grown:
            weighted = apply_dart_weights(trees, self.params, per_round, self.first_round)
            parts.append(with_category_sets(weighted, empty.schema))
        trees = join_trees(parts)
        used = derived.used_by(trees)
        return replace(empty.ensemble, trees=derived.renumber(trees, used), derived=used)


def _require_suits_vector_leaves(params: BoostingParams) -> None:
    unsuited = {
        "monotone_constraints": any(sign for _, sign in params.monotone_constraints),
        'sampling_method="gradient_based"': params.subsample < 1 and params.sampling_method != "uniform",
    }
    if found := [name for name, is_given in unsuited.items() if is_given]:
        raise DataError(f'Vector leaves (multi_strategy="multi_output_tree") do not work with {found[0]}.')
