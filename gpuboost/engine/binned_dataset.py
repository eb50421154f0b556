"""The binned dataset: a rank's rows as histogram bins, laid out by a plan for the job's memory."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.binning.bin_columns import BinColumns, build_bin_columns
from gpuboost.data.binning.category_codes import CategoryCodes
from gpuboost.data.binning.cuts import find_cuts
from gpuboost.data.binning.external_memory import PagedBins
from gpuboost.data.binning.pages import BinnedMatrix, bin_pages
from gpuboost.data.ingest.blocks import BlockShape, EncodedBlock, EncodedRows
from gpuboost.data.ingest.checksum import ChecksumBuilder
from gpuboost.engine.boosting.margins import predict_margins
from gpuboost.engine.job import Job
from gpuboost.engine.learner import Learner
from gpuboost.engine.load import RawDataset
from gpuboost.engine.memory.estimates import MemoryEstimate, add_statistics_memory, max_estimate
from gpuboost.engine.memory.layouts import LayoutChooser
from gpuboost.engine.memory.plan import DatasetFootprint, MemoryPlan, MemoryPlanner, TreeBudget
from gpuboost.engine.task import LearningTask
from gpuboost.engine.tree_batches import GrownRounds
from gpuboost.errors import DataError, TrainingError
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.layouts import BinColumnTables
from gpuboost.runtime.arrays import Array, format_bytes
from gpuboost.runtime.budget import MemoryBudget
from gpuboost.runtime.cpu.threads import Threads

_TREES_DIVISOR = 16  # A fit's trees may take its memory over this, and its histograms get the rest.
_MAX_UNPAGED_FRACTION = 0.75  # Of the budget. A learner that needs more is bound to fail.
# From here on, giving back what the cuts left in the pool takes little of a job's time, and lowers its peak.
_LARGE_BINS_BYTES = 1 << 28
# No more than the largest chunk of values, so the copy does not raise the peak.
_MIN_UPLOADED_BYTES, _MAX_UPLOADED_BYTES, _MAX_UPLOADED_FRACTION = 1 << 23, 1 << 28, 1 / 8


@dataclass(eq=False, kw_only=True)
class BinnedDataset:
    """One rank's binned inputs. Fits can share resident bins, unless they write category statistics there."""

    raw: RawDataset  # Of its rows only the shapes are left.
    bin_columns: BinColumns
    tables: BinColumnTables
    # By input. Trees learn from category statistics out of fold, while a model predicts from those of all
    # rows. So training rows that have any, and are to be scored, come once more as a last input.
    binned: list[BinnedMatrix]
    category_codes: CategoryCodes | None  # If some columns are for category statistics.
    plan: MemoryPlan
    planned: MemoryEstimate  # What the plan has left room for.
    backend: Backend  # Its threads and files serve the pages that are not resident.
    # What had to be taken from the rows before binning freed them. A cached dataset has neither.
    starting_margins: list[Array | None]  # By input. The trainer empties the list.
    # Of the training rows: for a learner that `needs_raw_rows`, or for starting margins that are still None
    # because they depend on the fit's category statistics.
    raw_blocks: list[EncodedBlock]
    raw_eval_blocks: list[list[EncodedBlock]]  # Of each further input, for a learner that `needs_raw_rows`.
    # What loading and binning have cost. Nothing, for a job that finds the dataset in the cache.
    bytes_moved: int
    seconds: dict[str, float] = field(default_factory=dict)
    # The rounds of a search's unfinished trials, by id. They refer to these bins, and last as long.
    trial_rounds: dict[int, list[GrownRounds]] = field(default_factory=dict)

    def free(self) -> None:
        """Drop the arrays at once, since a traceback may keep this object."""
        for held in (
            self.binned,
            self.starting_margins,
            self.raw_blocks,
            self.raw_eval_blocks,
            self.trial_rounds,
        ):
            held.clear()
        del self.tables, self.category_codes

    @property
    def scored_training_rows(self) -> BinnedMatrix:
        """The training rows as a model sees them in prediction. `Trainer.margins` refers to these pages."""
        return self.binned[-1 if len(self.binned) > len(self.raw.spec.roles) else 0]

    @property
    def own_bins_bytes(self) -> int:
        """The memory that `with_own_bins` takes."""
        return self.plan.pages["device"] if self.category_codes else 0

    def with_own_bins(self) -> "BinnedDataset":
        """Return the dataset for a fit that runs beside others."""
        if not self.category_codes:
            return self
        return replace(self, binned=[replace(one, bins=one.bins.copied()) for one in self.binned])

    def spare_bytes(self, budget: MemoryBudget) -> int:
        """Return the memory that all fits on this dataset may take together."""
        trees = self.plan.trees
        spare = (
            trees.histogram_bytes + trees.tree_bytes + self.plan.unused_bytes + self.row_bytes(self.planned)
        )
        # Other processes may have taken some of a GPU's memory since the plan was made.
        is_measurable = self.backend.name == "cuda" and trees.is_resident
        return min(spare, budget.device_bytes()) if is_measurable else spare

    def row_bytes(self, needs: MemoryEstimate) -> int:
        """Return a fit's memory for its rows, less what the plan has put on disk or with the pages."""
        total = sum(one.unmappable_bytes for one in needs.rows)
        if not self.plan.mapped_bytes:
            total += sum(one.mappable_bytes for one in needs.rows)
        if self.plan.trees.is_resident:
            total += sum(
                one.temporary_row_bytes * rows.local_rows
                for one, rows in zip(needs.rows, self.raw.rows, strict=True)
            )
        return total

    def tree_budget(self, job: Job, task: LearningTask, spare_bytes: int, comm: Communicator) -> TreeBudget:
        """Divide `spare_bytes` for a job that the plan was not made for, or that runs beside others."""
        learner, planned = job.learner, self.plan.trees
        needs = _estimate(learner, job, self.raw, self.bin_columns, task, self.backend.name, comm.size)
        left, minimum = spare_bytes - self.row_bytes(needs), needs.trees.min_histogram_bytes
        trees = min(
            needs.trees.tree_bytes, max(planned.tree_bytes, left // _TREES_DIVISOR), max(left - minimum, 0)
        )
        histograms = min(max(needs.trees.max_histogram_bytes, minimum), left - trees)
        histograms, trees = map(min, zip(*comm.allgather((histograms, trees)), strict=True))
        if histograms < minimum:
            raise TrainingError(
                f"This job needs {format_bytes(minimum - histograms)} more memory than is left beside "
                "the binned data. Use more workers for each fit, or raise memory_limit."
            )
        compact_rows = planned.compact_rows if learner.row_sample_rate < 1 else 0
        return replace(
            planned,
            histogram_bytes=histograms,
            tree_bytes=trees,
            compact_rows=compact_rows,
            spare_bytes=left - trees - histograms,
        )


class DatasetTooLarge(TrainingError):
    """The bins would need external memory. The argument is how many times as many workers might hold them."""


def bin_dataset(
    job: Job,
    raw: RawDataset,
    backend: Backend,
    budget: MemoryBudget,
    threads: Threads,
    comm: Communicator,
    *,
    other_learners: Sequence[Learner] = (),
    must_fit: bool = False,
) -> BinnedDataset:
    """Find the cuts, plan the memory, and bin the rows, which frees them.

    The plan leaves room for the job's learner or any one of `other_learners`. With `must_fit`, bins that do
    not fit in the device's memory raise `DatasetTooLarge`.
    """
    learner, training = job.learner, raw.rows[0]
    kept = [list(rows.blocks) for rows in raw.rows] if learner.needs_raw_rows else [[]]
    raw_blocks, *raw_eval_blocks = kept

    working_bytes = budget.device_bytes() // 4, budget.host_bytes // 4
    uploaded = None if learner.reads_single_bins else _upload_if_small(raw, backend, budget)
    cuts = find_cuts(
        uploaded or training,
        raw.schema,
        learner.params.max_bin,
        backend,
        comm,
        *working_bytes,
        threads=threads,
    )
    layout = learner.statistics_layout(raw.schema, raw.task, training.total_rows)
    if layout.sources and job.data.scores_training_rows:
        raw = replace(raw, rows=[*raw.rows, replace(training, blocks=list(training.blocks))])
    columns = build_bin_columns(raw.schema, cuts, layout)
    if backend.name == "cpu":
        columns = columns.staggered()

    # Under a memory limit this also frees the pool's cached blocks. It must come before the tables are
    # uploaded, or a small table could keep a large block in use.
    available = budget.device_bytes()
    needs = estimate_for_all(job, other_learners, raw, columns, backend.name, comm.size, available)
    tables = columns.tables(backend.upload)
    planner = _planner(learner, raw, needs, columns, tables, backend, budget, comm)
    if (
        uploaded and planner.budgets_needed() == 1
    ):  # The copy must not be why bins are paged, or the job is refused.
        training.blocks[:] = uploaded.blocks
    del uploaded
    if must_fit and (factor := max(comm.allgather(planner.budgets_needed()))) > 1:
        raise DatasetTooLarge(factor)
    plan = planner.plan(learner.row_sample_rate, comm)
    backend.set_host_limits(budget.scratch, plan.mapped_bytes, plan.thread_bytes)
    if plan.is_tight or plan.pages["device"] > _LARGE_BINS_BYTES:
        backend.free_cached_memory()

    shapes, margins = [_shapes_of(rows) for rows in raw.rows], []
    if ensemble := learner.starting_ensemble(raw.schema, job.earlier_rounds):
        predict = partial(
            predict_margins, ensemble, backend=backend, threads=threads, chunk_bytes=plan.chunk_bytes
        )
        must_wait = bool(layout.sources and ensemble.derived.tables)
        margins = [None if must_wait else predict(training), *map(predict, raw.rows[1:])]
        raw_blocks = list(training.blocks) if must_wait else raw_blocks
    codes = None
    if layout.sources:
        codes = CategoryCodes(layout, raw.schema, raw.rows, backend, comm, plan.chunk_bytes)
    # A pair has no values to bin. Any will do, since its bins are replaced.
    sources = backend.upload(np.minimum(columns.feature, columns.inputs - 1))
    raw, binned = _bin_rows(raw, tables._replace(feature=sources), plan, backend, budget, threads, comm)
    return BinnedDataset(
        raw=replace(raw, rows=shapes),
        bin_columns=columns,
        tables=tables,
        binned=binned,
        category_codes=codes,
        plan=plan,
        planned=needs,
        backend=backend,
        starting_margins=margins,
        raw_blocks=raw_blocks,
        raw_eval_blocks=raw_eval_blocks,
        bytes_moved=raw.bytes_moved,
    )


def estimate_for_all(
    job: Job,
    other_learners: Sequence[Learner],
    raw: RawDataset,
    columns: BinColumns,
    device: str,
    ranks: int,
    budget_bytes: int,
) -> MemoryEstimate:
    """Return the largest memory estimate. Other learners that are bound to fail are left to fail alone."""
    estimates = [_estimate(job.learner, job, raw, columns, raw.task, device, ranks)]
    for learner in other_learners:
        with suppress(DataError):
            needs = _estimate(learner, job, raw, columns, raw.task_for(learner), device, ranks)
            if (
                needs.rows[0].unmappable_bytes + needs.trees.min_histogram_bytes
                <= budget_bytes * _MAX_UNPAGED_FRACTION
            ):
                estimates.append(needs)
    return max_estimate(estimates)


def _estimate(
    learner: Learner,
    job: Job,
    raw: RawDataset,
    columns: BinColumns,
    task: LearningTask,
    device: str,
    ranks: int,
) -> MemoryEstimate:
    needs = learner.estimate_memory(raw.rows, job.data, columns, task, device, ranks)
    return add_statistics_memory(
        needs,
        learner.statistics_layout(raw.schema, task, raw.rows[0].total_rows),
        raw.schema,
        raw.rows,
        device,
    )


def _planner(
    learner: Learner,
    raw: RawDataset,
    needs: MemoryEstimate,
    columns: BinColumns,
    tables: BinColumnTables,
    backend: Backend,
    budget: MemoryBudget,
    comm: Communicator,
) -> MemoryPlanner:
    chooser = LayoutChooser(columns, tables, backend, budget.device_bytes() // 4, learner.reads_single_bins)
    sets = [
        DatasetFootprint.of(rows, of_rows, chooser, index == 0)
        for index, (rows, of_rows) in enumerate(zip(raw.rows, needs.rows, strict=True))
    ]
    sets[0] = learner.adapt_memory_plan(sets[0], needs, columns, backend, budget, comm)
    return MemoryPlanner(sets, needs.trees, backend, budget)


def _bin_rows(
    raw: RawDataset,
    tables: BinColumnTables,
    plan: MemoryPlan,
    backend: Backend,
    budget: MemoryBudget,
    threads: Threads,
    comm: Communicator,
) -> tuple[RawDataset, list[BinnedMatrix]]:
    """Bin each input. Checksums that are due are taken on the way, since a block may come from disk."""
    is_due, binned, checksums = raw.spec.has_checksums and raw.checksums is None, [], []
    for rows, placement in zip(raw.rows, plan.placements, strict=True):
        hasher = ChecksumBuilder(rows, threads, comm) if is_due else None
        bins = PagedBins(placement, backend, budget.scratch)
        binned.append(bin_pages(rows, tables, bins, backend, plan.chunk_bytes, hasher))
        if hasher:
            checksums.append(hasher.finish())
    return raw.with_checksums(checksums) if is_due else raw, binned


def _upload_if_small(raw: RawDataset, backend: Backend, budget: MemoryBudget) -> EncodedRows | None:
    """Copy small training rows to the GPU. Otherwise the cuts and the bins each bring them over the bus."""
    rows = raw.rows[0]
    if backend.name == "cpu" or any(one.xp is not np or one.entries is not None for one in rows.blocks):
        return None
    max_bytes = min(budget.device_bytes() * _MAX_UPLOADED_FRACTION, _MAX_UPLOADED_BYTES)
    if not _MIN_UPLOADED_BYTES <= 4 * rows.local_rows * len(raw.schema.features) <= max_bytes:
        return None
    return replace(rows, blocks=[one.with_values(backend.upload(one.values)) for one in rows.blocks])


def _shapes_of(rows: EncodedRows) -> EncodedRows:
    blocks = [
        EncodedBlock(
            one.first_row, None, None, None, None, one.group_starts, BlockShape(one.rows, one.xp, one.entries)
        )
        for one in rows.blocks
    ]
    return replace(rows, blocks=blocks)
