"""Divides a rank's memory budget between its rows, its histograms and its pages, before any is allocated.

The bins take the fastest layout with which all of them stay resident on the device. If there is none, they
take the smallest, and the pages that do not fit go to external memory: the host's, and then the disk.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpuboost.collective import Communicator
from gpuboost.data.binning.external_memory import PagePlacement, StorageTier
from gpuboost.data.ingest.blocks import EncodedRows
from gpuboost.engine.memory.estimates import MemoryEstimate, RowMemory, TreeMemory
from gpuboost.engine.memory.layouts import LayoutChooser, LayoutOption, LayoutOptions
from gpuboost.engine.tree.compaction import plan_compaction
from gpuboost.errors import TrainingError
from gpuboost.kernels.backend import Backend
from gpuboost.runtime.arrays import format_bytes
from gpuboost.runtime.budget import MemoryBudget
from gpuboost.runtime.scratch import SCRATCH_ADVICE

_USABLE_FRACTION = 0.97  # The rest is for small arrays, and for what a pool wastes.
_RESERVED_BYTES = 1 << 14
# The budget over these is the limit for the trees, for the CPU threads' private buffers, and for the parts
# of mapped rows that are in use.
_TREES_DIVISOR, _THREADS_DIVISOR, _MAPPED_DIVISOR = 16, 16, 8
_MAX_PAGE_BYTES, _MAX_CHUNK_BYTES = 1 << 27, 1 << 30
_EFFICIENT_PAGE_BYTES = 1 << 22  # On the CPU. Below this, the calls for a page weigh against its work.
_MIN_ROUNDED_ROWS = 1 << 16
_STAGING_BUFFERS, _GPU_TRAINING_STAGING_BUFFERS = 2, 3
_HOST_FRACTION = 0.7  # For a GPU's pages. The rest is for the rows that are yet to be binned.


@dataclass(frozen=True)
class TreeBudget:
    """The memory in which one fit grows its trees.

    All fields but the last two are the same on every rank, since they shape the all-reduces.
    """

    histogram_bytes: int
    tree_bytes: int
    is_resident: bool  # Whether all pages of all ranks are on their devices.
    compact_rows: int = 0  # How many sampled rows can be gathered on the device.
    spare_bytes: int = 0  # What nothing else needs, and the fit may spend on speed.


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """Where one rank's pages go, and what remains for everything else."""

    placements: list[PagePlacement]  # By dataset.
    trees: TreeBudget
    chunk_bytes: int  # To work in while binning.
    mapped_bytes: int  # If not 0, row arrays are on disk, and about this much of them may be in memory.
    thread_bytes: int  # For the CPU's threads.
    unused_bytes: int = 0

    @property
    def is_tight(self) -> bool:
        """Whether freed blocks that a pool keeps could get in the way."""
        return self.chunk_bytes < _MAX_CHUNK_BYTES or not self.trees.is_resident

    @property
    def pages(self) -> dict[str, int]:
        """The bytes of bins in each storage tier."""
        return {tier.value: sum(sum(one.sizes_in(tier)) for one in self.placements) for tier in StorageTier}


@dataclass(frozen=True, kw_only=True)
class DatasetFootprint:
    """What one dataset asks of a rank's memory."""

    rows: EncodedRows
    row_memory: RowMemory
    layouts: LayoutOptions
    buffers: int  # For staging the pages that are not resident.

    @classmethod
    def of(
        cls, rows: EncodedRows, row_memory: RowMemory, chooser: LayoutChooser, is_trained: bool
    ) -> "DatasetFootprint":
        trains_on_gpu = is_trained and chooser.backend.name != "cpu"
        return cls(
            rows=rows,
            row_memory=row_memory,
            layouts=chooser.options(rows, is_trained),
            buffers=_GPU_TRAINING_STAGING_BUFFERS if trains_on_gpu else _STAGING_BUFFERS,
        )

    @cached_property
    def temporary_bytes(self) -> int:
        """The temporaries for all rows, if they were one page."""
        return self.row_memory.temporary_row_bytes * self.rows.local_rows

    def oversize_bytes(self, page_bytes: int) -> int:
        """Return what is added by a query group or a row that is too large for a page of `page_bytes`."""
        smallest = self.layouts.smallest
        group = smallest.splitter.largest_group
        bins, temporary = smallest.layout.size(group), self.row_memory.temporary_row_bytes * group.rows
        return self.buffers * max(bins - page_bytes, 0) + max(temporary - page_bytes, 0)


@dataclass(frozen=True, kw_only=True)
class _Division:
    """One way to divide a budget, in bytes."""

    layouts: Sequence[LayoutOption]  # By dataset.
    histograms: int
    trees: int
    left: int  # For the resident pages, if there are others; else unused.
    page: float = math.inf  # The size limit of a page.
    mapped: int = 0

    @property
    def is_paged(self) -> bool:
        return self.page < math.inf


class MemoryPlanner:
    """Makes one rank's `MemoryPlan`. The first of the datasets is the one that is trained on."""

    def __init__(
        self, datasets: Sequence[DatasetFootprint], trees: TreeMemory, backend: Backend, budget: MemoryBudget
    ) -> None:
        self._datasets, self._trees, self._budget = datasets, trees, budget
        self._is_cpu = backend.name == "cpu"
        self._mappable = sum(one.row_memory.mappable_bytes for one in datasets)
        self._unmappable = sum(one.row_memory.unmappable_bytes for one in datasets)

    def plan(self, sample_rate: float, comm: Communicator) -> MemoryPlan:
        """Plan for trees that each sample `sample_rate` of the rows. All ranks must call it together."""
        available = self._budget.device_bytes()
        division = self._divide_or_refuse(available, comm)
        placements = [
            self._split(dataset, option, division.page)
            for dataset, option in zip(self._datasets, division.layouts, strict=True)
        ]
        compact_rows = 0
        if division.is_paged:
            compact_rows, compact_bytes = plan_compaction(placements[0], sample_rate, division.left)
            placements = self._assign_tiers(placements, division.left - compact_bytes)
        self._require_disk(placements, self._mappable if division.mapped else 0)

        by_rank = comm.allgather((division.histograms, division.trees, not division.is_paged))
        histograms, trees, is_resident = map(min, zip(*by_rank, strict=True))
        unused = 0 if division.is_paged else division.left
        return MemoryPlan(
            placements=placements,
            trees=TreeBudget(
                histogram_bytes=histograms,
                tree_bytes=trees,
                is_resident=is_resident,
                compact_rows=compact_rows,
                spare_bytes=unused,
            ),
            chunk_bytes=min(division.histograms + division.trees + unused, _MAX_CHUNK_BYTES),
            mapped_bytes=division.mapped,
            thread_bytes=available // _THREADS_DIVISOR,
            unused_bytes=0 if division.is_paged else unused + division.histograms - histograms,
        )

    def budgets_needed(self) -> float:
        """Return about how many times this budget the bins need to be resident; 1 if it is enough."""
        available, factor = max(self._budget.device_bytes(), 1), 1.0
        while (division := self._divide(int(available * factor))) is None or division.is_paged:
            factor *= 1.1
        return factor

    def _divide_or_refuse(self, available: int, comm: Communicator) -> _Division:
        """The rank that needs most raises the error, so that the size in it is enough for all."""
        division = self._divide(available)
        needed = 0 if division else self._min_budget(available)
        if needed < max(comm.allgather(needed)):
            comm.barrier()  # That rank's error ends it.
        if division is None:
            raise self._too_small_error(needed, available)
        return division

    def _divide(self, available: int) -> _Division | None:
        """Return None if the job cannot run in `available` bytes."""
        trees, rest = _set_aside(available, self._trees, self._is_cpu)
        free = rest - self._unmappable
        beside_rows = free - self._mappable
        division = self._resident(beside_rows, trees) or self._paged(beside_rows, trees)
        if self._is_cpu and self._mappable > free // 2 and self._is_cramped(division):
            mapped = available // _MAPPED_DIVISOR
            if roomier := self._paged(free - mapped, trees):
                return replace(roomier, mapped=mapped)
        return division

    def _resident(self, free: int, trees: int) -> _Division | None:
        max_histograms = self._trees.max_histogram_bytes
        temporary = sum(one.temporary_bytes for one in self._datasets)
        for layouts in self._layouts_by_speed():
            left = free - temporary - sum(one.size for one in layouts)
            if left >= _resident_histogram_bytes(self._trees, free):
                histograms = min(max_histograms, left)
                return _Division(layouts=layouts, histograms=histograms, trees=trees, left=left - histograms)
        return None

    def _layouts_by_speed(self) -> Iterator[list[LayoutOption]]:
        """Lazily, since finding the smallest may take a pass over the rows."""
        yield [one.layouts.fastest for one in self._datasets]
        yield [one.layouts.without_copy for one in self._datasets]
        yield [one.layouts.compact for one in self._datasets]
        yield [one.layouts.smallest for one in self._datasets]

    def _paged(self, free: int, trees: int) -> _Division | None:
        """Histograms come before resident pages: each histogram batch of a level reads all others again."""
        layouts = [one.layouts.smallest for one in self._datasets]
        for histograms in (
            _histogram_bytes(self._trees, free // 2),
            _histogram_bytes(self._trees, free // 8),
        ):
            page, left = self._page_bytes(free - histograms)
            if left >= 0:
                return _Division(layouts=layouts, histograms=histograms, trees=trees, left=left, page=page)
        return None

    def _is_cramped(self, division: _Division | None) -> bool:
        """Whether the rows leave so little that mapping them pays, though it keeps the disk writing."""
        return (
            division is None
            or division.histograms < self._trees.max_histogram_bytes
            or division.page < _EFFICIENT_PAGE_BYTES
        )

    def _page_bytes(self, free: int) -> tuple[int, int]:
        """Return a page's size, and the bytes that are left for resident pages."""
        buffers = sum(one.buffers for one in self._datasets) + 1  # The last is for a page's temporaries.
        page = min(free // (2 * buffers), _MAX_PAGE_BYTES)
        if page <= 0:
            return 0, -1
        total = sum(max(one.layouts.smallest.size, one.temporary_bytes) for one in self._datasets)
        oversize = sum(one.oversize_bytes(page) for one in self._datasets)
        return page, free - buffers * page - oversize - total * self._trees.page_overhead_bytes // page

    def _min_budget(self, too_little: int) -> int:
        enough = max(too_little, _RESERVED_BYTES)
        while self._divide(enough) is None:
            enough += enough // 50
        return enough

    def _split(self, dataset: DatasetFootprint, option: LayoutOption, page_bytes: float) -> PagePlacement:
        """Split the rows into pages, all of which are on the device for now."""
        row_bytes = option.size / max(dataset.rows.local_rows, 1)
        rows = page_bytes / max(dataset.row_memory.temporary_row_bytes, row_bytes)
        if _MIN_ROUNDED_ROWS <= rows < math.inf and not self._is_cpu:
            rows = 2 ** math.floor(math.log2(rows))  # The driver hands out 2 MiB at a time, which these fill.
        shapes = option.splitter.pages(option.layout, page_bytes, rows)
        return PagePlacement(option.layout, shapes, [StorageTier.DEVICE] * len(shapes), dataset.buffers)

    def _assign_tiers(self, placements: Sequence[PagePlacement], on_device: int) -> list[PagePlacement]:
        """Fill the device and then the host with pages, and leave the rest on disk."""
        staging = [one.buffers * one.largest_page for one in placements]
        on_host = 0 if self._is_cpu else int(self._budget.host_bytes * _HOST_FRACTION) - sum(staging)
        assigned = []
        for one, staging_bytes in zip(placements, staging, strict=True):
            sizes, tiers = one.sizes_in(StorageTier.DEVICE), [StorageTier.DISK] * len(one.tiers)
            if sum(sizes) <= on_device + staging_bytes:
                on_device += staging_bytes  # A dataset that is wholly resident needs no staging buffers.
            on_device = _promote(tiers, sizes, StorageTier.DEVICE, on_device)
            on_host = _promote(tiers, sizes, StorageTier.HOST, on_host)
            assigned.append(replace(one, tiers=tiers))
        return assigned

    def _require_disk(self, placements: Sequence[PagePlacement], mapped: int) -> None:
        scratch = self._budget.scratch
        needed = mapped + sum(sum(one.sizes_in(StorageTier.DISK)) for one in placements)
        if needed and needed > (free := scratch.free_bytes()):
            raise TrainingError(
                f"The rows that do not fit in memory need {format_bytes(needed, math.ceil)} in the scratch "
                f"folder {scratch.folder}, which has {format_bytes(free, math.floor)} free. {SCRATCH_ADVICE}"
            )

    def _too_small_error(self, needed: int, available: int) -> TrainingError:
        rows, kind = sum(one.rows.local_rows for one in self._datasets), "host" if self._is_cpu else "GPU"
        unpaged = self._unmappable if self._is_cpu else self._unmappable + self._mappable
        cause = f" What is kept for each row takes {format_bytes(unpaged)} of that." if unpaged else ""
        return TrainingError(
            f"Even in pages, this job needs {format_bytes(needed, math.ceil)} of {kind} memory on a worker "
            f"with {rows:,} rows, and {format_bytes(max(available, 0), math.floor)} is available.{cause} "
            f"Use more workers, or raise {self._budget.limited_by}."
        )


def is_resident(needs: MemoryEstimate, rows: Sequence[int], bins: int, available: int, device: str) -> bool:
    """Whether a plan would keep `bins` bytes on the device, beside that many rows of each dataset."""
    free = _set_aside(available, needs.trees, device == "cpu")[1]
    free -= sum(one.mappable_bytes + one.unmappable_bytes for one in needs.rows)
    temporary = sum(one.temporary_row_bytes * count for one, count in zip(needs.rows, rows, strict=True))
    return free - temporary - bins >= _resident_histogram_bytes(needs.trees, free)


def _set_aside(available: int, trees: TreeMemory, is_cpu: bool) -> tuple[int, int]:
    """Return the bytes for trees, and those that are left for rows, histograms and bins."""
    for_trees = min(trees.tree_bytes, available // _TREES_DIVISOR)
    for_threads = available // _THREADS_DIVISOR if is_cpu else 0
    return for_trees, int(available * _USABLE_FRACTION) - _RESERVED_BYTES - for_trees - for_threads


def _resident_histogram_bytes(trees: TreeMemory, free: int) -> int:
    """With less than this for histograms, the bins are paged instead."""
    return _histogram_bytes(trees, free // 4)


def _histogram_bytes(trees: TreeMemory, offered: int) -> int:
    return max(trees.min_histogram_bytes, min(trees.max_histogram_bytes, offered))


def _promote(tiers: list[StorageTier], sizes: Sequence[int], tier: StorageTier, free: int) -> int:
    """Move pages from the disk to `tier`, and return what is left of its `free` bytes.

    They are spread evenly, so that work on them overlaps the loading of the others.
    """
    on_disk = [page for page, current in enumerate(tiers) if current == StorageTier.DISK]
    total, seen, taken = sum(sizes[page] for page in on_disk), 0, 0
    for page in on_disk:
        seen += sizes[page]
        if (taken + sizes[page]) * total <= seen * free:
            tiers[page] = tier
            taken += sizes[page]
    return free - taken
