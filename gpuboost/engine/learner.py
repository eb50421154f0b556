"""The interface between a tree algorithm and the rest of gpuboost.

An algorithm is a `Learner`, which describes it and travels to every rank, and a `Trainer`, which grows its
trees there. With those two it gets reservations, recovery from faults and checkpoints.

After a fault or from a checkpoint, a new trainer is made with `context.job.resumption` set, and is asked to
grow only the remaining rounds. It must take its `header` from that resumption. If a round depends on earlier
ones, the learner must also define `starting_ensemble`, whose margins the trainer then finds in
`context.dataset.starting_margins`. `Trainer.replay` has no part in this; only searches call it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from gpuboost.collective import Communicator
from gpuboost.data.binning.bin_columns import BinColumns
from gpuboost.data.binning.category_codes import NO_STATISTICS, StatisticsLayout
from gpuboost.data.ingest.blocks import EncodedRows
from gpuboost.data.ingest.labels import Classes
from gpuboost.data.schema import Schema
from gpuboost.engine.early_stopping import EarlyStopping
from gpuboost.engine.memory.estimates import MemoryEstimate
from gpuboost.engine.memory.plan import DatasetFootprint
from gpuboost.engine.model_header import ModelHeader
from gpuboost.engine.params import CommonParams
from gpuboost.engine.task import LabelInfo, LearningTask, define_task
from gpuboost.engine.tree_batches import GrownRounds, TreeBatch
from gpuboost.kernels.backend import Backend
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.model_data import History, ModelData
from gpuboost.model.trees import Trees
from gpuboost.objectives import OBJECTIVES
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.budget import MemoryBudget

if TYPE_CHECKING:
    from gpuboost.engine.context import TrainContext
    from gpuboost.engine.job import DatasetSpec


@dataclass(frozen=True)
class Learner(ABC):
    """A tree algorithm with its parameters. It holds no data and no state.

    A subclass must define `model_kind` and the abstract methods. The other members have defaults. Checkpoints
    and searches call `cls(params, rounds)`, so its settings belong in `params`, each with a default.
    """

    params: CommonParams
    rounds: int  # A round is the unit of progress and of resuming: a boosting round, or a forest's tree.
    _: KW_ONLY
    early_stopping_rounds: int | None = None
    maximize: bool | None = None  # By default, the monitored metric's name decides.
    init_model: ModelData | None = None  # The model that the rounds are added to.

    # What it trains, as in "a forest". Checkpoints store it, so it must not change.
    model_kind: ClassVar[str]
    round_name: ClassVar[str] = "rounds"  # For the progress bar.
    # Whether the trainer looks up single bins, which is slow in sparse pages.
    reads_single_bins: ClassVar[bool] = False

    @abstractmethod
    def estimate_memory(
        self,
        rows: Sequence[EncodedRows],
        spec: "DatasetSpec",
        columns: BinColumns,
        task: LearningTask,
        device: str,
        ranks: int,
    ) -> MemoryEstimate:
        """Estimate the memory that a trainer needs beside the bins.

        `rows` and the estimate's `rows` have an entry for each input of `spec`, the training data first.
        """

    @abstractmethod
    def trainer(self, context: "TrainContext") -> "Trainer":
        """Start training on one rank. All ranks call this together."""

    @abstractmethod
    def build_model(self, grown: TreeBatch, extras: Sequence[Any] = ()) -> ModelData:
        """Make the model from all rounds, and from what the ranks' `Trainer.finish` returned.

        It runs on the client. The model predicts the sum of its trees, so any averaging is done here.
        """

    @property
    def first_round(self) -> int:
        """The number that this job's round 0 has in the model."""
        return self.init_model.ensemble.rounds if self.init_model else 0

    @property
    def row_sample_rate(self) -> float:
        """The fraction of the rows that one tree reads."""
        return 1.0

    @property
    def needs_raw_rows(self) -> bool:
        """Whether the trainer reads the rows as they were before binning."""
        return False

    @property
    def binning_key(self) -> Hashable:
        """All that a binned dataset depends on besides the rows. Learners with equal keys can share one."""
        params = self.params
        label_kind = OBJECTIVES[params.objective].task if isinstance(params.objective, str) else None
        layout = params.max_bin, params.memory_limit, self.reads_single_bins
        return layout, label_kind, params.num_class, params.missing, params.loaded_class_weight

    def for_binning(self) -> Self:
        """Return the smallest learner with this `binning_key`.

        A search bins its data for that one, so that a bad candidate cannot fail the others.
        """
        names = ("objective", "num_class", "num_target", "loss", "max_bin", "memory_limit", "missing")
        kept = {name: getattr(self.params, name) for name in names}
        if self.params.loaded_class_weight is not None:
            kept["class_weight"] = self.params.loaded_class_weight
        return type(self)(type(self.params)(**kept, disable_default_eval_metric=True, max_depth=1), 1)

    def truncated(self, rounds: int) -> Self:
        """Return the learner that grows only the first `rounds` of this one's."""
        return replace(self, rounds=rounds)

    def early_stopping(self, history: History) -> EarlyStopping:
        """Return the early-stopping rule, having shown it the metrics of the rounds so far."""
        return EarlyStopping(self.early_stopping_rounds, self.maximize, history)

    def define_task(self, labels: LabelInfo, comm: Communicator, classes: Classes | None) -> LearningTask:
        """Settle the objective, the classes and the metrics. `classes` are given if they are known."""
        return define_task(labels, self.params, comm, classes)

    def adapt_schema(self, schema: Schema) -> Schema:
        """Return the schema that the rows are encoded with, given the one that was inferred."""
        return schema

    def statistics_layout(self, schema: Schema, task: LearningTask, rows: int) -> StatisticsLayout:
        """Return the categorical features whose bin columns the trainer will fill with statistics."""
        return NO_STATISTICS

    def adapt_memory_plan(
        self,
        training: DatasetFootprint,
        needs: MemoryEstimate,
        columns: BinColumns,
        backend: Backend,
        budget: MemoryBudget,
        comm: Communicator,
    ) -> DatasetFootprint:
        """Change or refuse what the memory planner is told about the training rows."""
        return training

    def starting_ensemble(self, schema: Schema, earlier: TreeBatch | None) -> Ensemble | None:
        """Return the trees whose predictions training starts from. `earlier` are a resumed job's rounds."""
        return None


class Trainer(ABC):
    """One rank's state while it grows a job's trees. All ranks make the same calls in the same order."""

    # A resumed job's is `job.resumption.header`; a new job makes one with `dataset.raw.header`.
    header: ModelHeader
    bytes_moved = 0  # Of rows that were copied to this rank.

    @abstractmethod
    def grow(
        self, numbers: range, meanwhile: Callable[[], None], runs_to_end: bool = False
    ) -> Iterator[GrownRounds]:
        """Grow those rounds in order. A resumed job's `numbers` start after its earlier rounds.

        Call `meanwhile` between rounds, equally often on all ranks. It sends the finished rounds to the
        driver, and may run a collective to learn whether to stop.

        `runs_to_end` promises that the caller neither stops early nor reads the margins on the way. The
        trainer may then run further ahead of the rounds that it has yielded.
        """

    @abstractmethod
    def export(self, grown: Sequence[GrownRounds]) -> Trees:
        """Convert rounds, perhaps none, to the model's form. Every round must have equally many trees.

        Unlike the other calls, each rank makes this one at its own times, so it must run no collective.
        """

    @abstractmethod
    def replay(self, grown: Sequence[GrownRounds]) -> None:
        """Advance past the next rounds, which another trainer of a search has grown on the same dataset."""

    @abstractmethod
    def finish(self) -> Sequence[Any]:
        """Check the outcome once all rounds are exported, and return any extras for `build_model`."""

    def margins(self) -> list[Array]:
        """Return each training page's float32 `[outputs, rows]`, if this trainer tracks predictions."""
        raise NotImplementedError
