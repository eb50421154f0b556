"""What a rank is asked to do, what it works with, and what it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from gpuboost.collective import Communicator
from gpuboost.data.roles import ColumnRoles
from gpuboost.engine.learner import Learner
from gpuboost.engine.model_header import ModelHeader
from gpuboost.engine.tree_batches import TreeBatch
from gpuboost.model.model_data import ModelData
from gpuboost.runtime.budget import ProcessLimits
from gpuboost.runtime.worker_cache import WorkerCache

RankPartitions = Iterable[tuple[int, Sequence[Any]]]  # One input's partitions on a rank, with their indices.


@dataclass(frozen=True)
class DatasetSpec:
    """How to read a job's inputs. Input 0 is the training data, and the others are evaluation sets."""

    roles: tuple[ColumnRoles, ...]  # By input.
    _: KW_ONLY
    evals: Mapping[str, int] = field(default_factory=dict)  # Each evaluation set's input.
    has_classes: bool = False  # Whether even a label of plain numbers names classes.
    # They show whether a later attempt has loaded the same rows. A job cannot resume without them.
    has_checksums: bool = False
    cache_key: str | None = None  # Names the inputs, if their bins are to stay on the workers.
    has_folds: bool = False
    fold_evals: tuple[str, ...] = ()  # Which of a fold's masks, "train" and "test", are evaluation sets.
    wants_training_margins: bool = False  # Whether a search scores each fold's training rows too.

    @property
    def scores_training_rows(self) -> bool:
        return 0 in self.evals.values() or "train" in self.fold_evals or self.wants_training_margins


@dataclass(frozen=True)
class Resumption:
    """What earlier attempts at a job have left."""

    header: ModelHeader
    earlier: TreeBatch | None  # All rounds so far. None if the job is complete, and only its data is checked.


@dataclass(frozen=True)
class Job:
    """One attempt to train a model. Every rank gets the same."""

    learner: Learner
    data: DatasetSpec
    _: KW_ONLY
    resumption: Resumption | None = None
    is_stoppable: bool = False  # Whether the driver may ask for an early end.
    must_fit: bool = False  # Whether to raise `DatasetTooLarge` rather than use external memory.
    reports_size: bool = False  # Whether rank 0 sends `RanksReady` before the first round.

    @property
    def earlier_rounds(self) -> TreeBatch | None:
        return self.resumption.earlier if self.resumption else None

    @property
    def earlier_model(self) -> ModelData | None:
        """The model whose reading of the data this job keeps to, unless it starts afresh."""
        return self.learner.init_model or (self.resumption.header.empty_model if self.resumption else None)

    @property
    def uses_cache(self) -> bool:
        """Whether its bins are cached. Earlier trees rule that out, since they need the raw rows."""
        return self.data.cache_key is not None and self.earlier_model is None


@dataclass(frozen=True, kw_only=True)
class TrainingRank:
    """One rank's device, partitions and peers, and its line to the driver. An `Executor` provides it."""

    device: str
    threads: int
    comm: Communicator
    inputs: Sequence[RankPartitions]
    send: Callable[[Any], object]
    ask: Callable[[], Any] = lambda: None  # Waits for the driver's answer.
    is_stop_requested: Callable[[], bool] = lambda: False  # Ranks hear of it at different times.
    limits: ProcessLimits = field(default_factory=ProcessLimits)
    cache: WorkerCache = field(default_factory=WorkerCache)

    def threads_for(self, job: Job) -> int:
        nthread = job.learner.params.nthread
        return nthread if nthread > 0 else self.threads


@dataclass(frozen=True, kw_only=True)
class RankResult:
    """What a rank returns at the end of an attempt."""

    last_batch: TreeBatch | None = None  # The rounds that were not sent. Only rank 0 gives them.
    extras: Sequence[Any] = ()  # For `Learner.build_model`.
    rows: int
    seconds: dict[str, float]
    pages: dict[str, int]  # The bytes of bins, by where they were kept.
    warnings: tuple[str, ...]  # For the caller's process to raise.
    bytes_moved: int  # To this rank.
    is_paused: bool = False  # Whether it stopped for a resize, and left the final checks to a later attempt.
