"""Category statistics, which describe a feature with many categories, or a pair of features.

The best set of many categories is slow to find, and fits noise. So trees split two numbers by thresholds:

- The *mean* is the smoothed Newton step of the category's rows from the base score, less that of all rows.
  For squared error that is how far its mean label lies from the overall one, and every other objective has
  one too. There is one for each output.
- The *count* is the number of the category's rows.

A training row's own label must not be in its mean, or the trees would learn to read it back. So the rows are
divided into folds by a hash of their positions, and each sees the sums over the other folds. All other rows,
and later the model, see the sums over all folds. Sums are integers, so no partitioning can change them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np

from gpuboost.data.binning.bin_columns import BinColumns
from gpuboost.data.binning.category_codes import FOLDS, Sources
from gpuboost.data.binning.pages import BinnedMatrix, Page
from gpuboost.engine.boosting.category_means import OccupiedCells, Statistic
from gpuboost.engine.boosting.gradients import make_gradient_computer
from gpuboost.engine.boosting.interfaces import DatasetContext
from gpuboost.engine.boosting.margins import init_prediction_cache
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.boosting.quantize import GradientQuantizer
from gpuboost.engine.boosting.statistics_layout import MAX_MEANS, require_allowed_pairs
from gpuboost.engine.context import TrainContext
from gpuboost.engine.folds import RowSubset, runs_of
from gpuboost.engine.random import hashed, hashed_positions
from gpuboost.errors import DataError
from gpuboost.kernels.layouts import DenseBins
from gpuboost.model.derived import CategoryTable, DerivedFeatures
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.trees import LOWEST_VALUE
from gpuboost.objectives.links import STEP
from gpuboost.runtime.arrays import Array

_NOT_LEARNED = FOLDS  # In place of the fold of a row that adds to no sum.
_CELLS = FOLDS + 1  # Of a table's entry.


@dataclass(frozen=True)
class _LearnedPage:
    """The rows of one page that a fit learns from."""

    span: slice  # The whole page, among this rank's rows.
    rows: Array | None  # Which of the page's rows they are, unless all.
    chunks: list[tuple[slice, slice]]  # Ranges of the page's rows, each with the learned rows in it.
    folds: Array  # uint8 [rows]
    gradients: Array  # float32 [outputs, rows, 2], at the base score


class _Cells(NamedTuple):
    """Where a range of a page's learned rows add to a table's sums. A cell is one fold of one entry."""

    page: _LearnedPage
    rows: slice
    cells: Array  # int64 [rows]


@dataclass(frozen=True)
class _BinnedTable:
    """A table with its statistics' cuts, and the bin that each fold of each entry sees."""

    table: CategoryTable
    cuts: list[np.ndarray]  # By statistic.
    bins: Array  # uint8 [statistics, entries * _CELLS]


class CategoryStatistics:
    """One fit's statistics. Making them writes them into the dataset's bins. All ranks do so together."""

    def __init__(
        self, context: TrainContext, params: BoostingParams, subset: RowSubset | None, empty: Ensemble
    ) -> None:
        """`subset` has the rows to learn from, unless all. `empty` has the base score."""
        dataset = context.dataset
        assert dataset.category_codes is not None
        self._context, self._params, self._backend = context, params, context.backend
        self._codes = dataset.category_codes
        # The dataset may have columns for pairs that only other fits use.
        sources = [one for one in self._codes.layout.sources if len(one) == 1 or params.category_pairs]
        require_allowed_pairs(sources, params, dataset.raw.schema)

        pages = self._learned_pages(subset, empty)
        self._folds = self._backend.row_array((dataset.raw.rows[0].local_rows,), np.uint8)
        self._folds.fill(_NOT_LEARNED)
        for page in pages:
            self._folds[page.span][slice(None) if page.rows is None else page.rows] = page.folds
        self._tables = [self._binned_table(one, pages) for one in sources]
        del pages
        for number, data in enumerate(dataset.binned):
            self._write_bins(number, data)
        self.derived = DerivedFeatures(
            len(dataset.raw.schema.features), tuple(one.table for one in self._tables)
        )

    def with_cuts(self, columns: BinColumns) -> BinColumns:
        """Return the bin columns with these statistics' cuts."""
        cuts = columns.cuts.copy()
        by_statistic = (found for one in self._tables for found in one.cuts)
        for column, found in zip(columns.statistic_columns, by_statistic, strict=False):
            cuts[column, : len(found)] = found
        return replace(columns, cuts=cuts)

    def as_in_training(self, derived: DerivedFeatures, values: Array, rows: slice) -> Array:
        """Append derived features to a range of training rows, out of fold where a table is one of these.

        So earlier trees on the same rows give the very margins that they gave while they grew.
        """
        values = derived.appended_to(values)
        for one in self._tables:
            if one.table in derived.tables:
                start, cells = derived.starts[derived.tables.index(one.table)], self._cells(one, 0, rows)
                for statistic, (cuts, bins) in enumerate(zip(one.cuts, one.bins, strict=True)):
                    lower_ends = np.concatenate([np.full(2, LOWEST_VALUE, np.float32), cuts])
                    values[:, start + statistic] = self._backend.upload(lower_ends)[bins[cells]]
        return values

    def _learned_pages(self, subset: RowSubset | None, empty: Ensemble) -> list[_LearnedPage]:
        """Compute the rows' folds and gradients, and what turns the gradients' sums into means."""
        context, backend, whole = self._context, self._backend, self._context.dataset.binned[0]
        data, outputs = subset.data if subset else whole, context.task.outputs
        if context.task.objective.link is STEP:  # At the hinge's base score, one class may have no gradient.
            empty = replace(empty, base_score=np.zeros_like(empty.base_score))
        cache = init_prediction_cache(data, context.task, empty, None, backend)
        gradients = [backend.row_array((outputs, page.rows, 2), np.float32) for page in data.pages]
        key = hashed(self._params.seed, "category statistics")
        computer = make_gradient_computer(DatasetContext(cache, context.task, backend, context.comm), True)
        computer.compute(gradients, backend.upload(np.array([key], np.int64)))
        quantizer = GradientQuantizer(outputs, data.total_rows, backend, context.comm, is_wide=True)
        quantizer.choose(gradients)
        self._units = backend.download(quantizer.units)
        if not np.isfinite(self._units).all():
            raise DataError("The gradients overflow float32. Scale the labels or weights down.")

        spans = list(_spans(whole))
        chosen = zip(subset.sources, subset.rows, strict=True) if subset else enumerate([None] * len(spans))
        pages = [
            _LearnedPage(
                spans[number],
                rows,
                self._chunks_of(whole.pages[number], rows),
                self._folds_of(page, key),
                pairs,
            )
            for (number, rows), page, pairs in zip(chosen, data.pages, gradients, strict=True)
        ]
        self._outputs = self._chosen_outputs(pages)
        return pages

    def _chunks_of(self, page: Page, rows: Array | None) -> list[tuple[slice, slice]]:
        chunks = list(self._codes.chunks(page.rows))
        if rows is None:
            return list(zip(chunks, chunks, strict=True))
        ends = rows.searchsorted(self._backend.upload(np.array([one.stop for one in chunks], np.int32)))
        return list(zip(chunks, starmap(slice, pairwise([0, *ends.tolist()])), strict=True))

    def _folds_of(self, page: Page, key: int) -> Array:
        """A query group is in one fold, since the gradients of its rows depend on each other's labels."""
        xp, upload = self._backend.xp, self._backend.upload
        starts, firsts = upload(page.runs[:, 0].copy()), upload(runs_of(page)[0].copy())
        groups = None if page.group_starts is None else upload(page.group_starts)
        folds = self._backend.row_array((page.rows,), np.uint8)
        for chunk in self._codes.chunks(page.rows):
            rows = xp.arange(chunk.start, chunk.stop)
            if groups is not None:
                rows = groups[groups.searchsorted(rows, side="right") - 1]
            run = starts.searchsorted(rows, side="right") - 1
            folds[chunk] = hashed_positions(firsts[run] + rows - starts[run], key) % FOLDS
        if page.weight is not None:
            folds[~page.has_weight] = _NOT_LEARNED
        return folds

    def _chosen_outputs(self, pages: Sequence[_LearnedPage]) -> list[int]:
        outputs = range(self._context.task.outputs)
        if len(outputs) <= MAX_MEANS:
            return list(outputs)
        totals = np.zeros(len(outputs), np.int64)
        for page in pages:
            for chunk in self._codes.chunks(len(page.folds)):
                totals += [int(self._integers(page, chunk, output, 1).sum()) for output in outputs]
        hessians = self._context.comm.allreduce(totals) * self._units[:, 1]
        return sorted(np.argsort(-hessians, kind="stable")[:MAX_MEANS].tolist())

    def _integers(self, page: _LearnedPage, chunk: slice, output: int, half: int) -> Array:
        """Return a chunk's gradients (half 0) or hessians (half 1) in fixed point."""
        scaled = page.gradients[output, chunk, half].astype(np.float64) / self._units[output, half]
        return self._backend.xp.rint(scaled).astype(np.int64)

    def _binned_table(self, sources: Sources, pages: Sequence[_LearnedPage]) -> _BinnedTable:
        backend, xp, keys = self._backend, self._backend.xp, self._codes.keys.get(sources)
        cells: Callable[[], Iterable[_Cells]] = partial(self._learned_cells, sources, pages)
        if len(self._folds) <= self._codes.chunk_rows:  # One chunk's cells fit in memory, and are reused.
            cells = list(cells()).copy
        has_sets = len(sources) == 1 and sources[0] in self._context.dataset.bin_columns.features_in_sets
        occupied = OccupiedCells.of(self._sums(sources, cells(), None)[0], has_sets, backend)

        def statistics() -> Iterator[Statistic]:
            is_any_informative = False
            for output in self._outputs:
                scale = float(self._units[output, 0] / self._units[output, 1])
                mean = occupied.mean(
                    self._sums(sources, cells(), output), scale, self._params.category_smoothing
                )
                is_any_informative |= mean.is_informative
                yield mean
            yield occupied.count(is_any_informative)

        values, cuts = [], []
        bins = xp.empty((len(self._outputs) + 1, len(occupied.entry_rows), _CELLS), np.uint8)
        for own_bins, statistic in zip(bins, statistics(), strict=True):
            on_device = backend.upload(np.append(statistic.cuts, np.float32(np.inf)))  # Never empty.
            own_bins[:] = 1 + on_device.searchsorted(statistic.of_entries, side="right")[:, None]
            own_bins[occupied.entry, occupied.fold] = 1 + on_device.searchsorted(
                statistic.of_cells, side="right"
            )
            values.append(backend.download(statistic.of_entries))
            cuts.append(statistic.cuts)
        names = ["mean"] if self._context.task.outputs == 1 else [f"mean {one}" for one in self._outputs]
        table = CategoryTable(sources, (*names, "count"), np.stack(values), keys)
        return _BinnedTable(table, cuts, bins.reshape(len(bins), -1))

    def _sums(self, sources: Sources, chunks: Iterable[_Cells], output: int | None) -> Array:
        """Return int64 `[sums, entries, FOLDS]` over all ranks: of an output's gradient pairs, or of rows."""
        xp = self._backend.xp
        sums = xp.zeros((1 if output is None else 2, self._codes.entry_count(sources) * _CELLS), np.int64)
        for page, chunk, cells in chunks:
            for half, target in enumerate(sums):
                added = xp.ones_like(cells) if output is None else self._integers(page, chunk, output, half)
                # CUDA adds only unsigned 64-bit integers atomically, which gives the same bits.
                xp.add.at(target.view(np.uint64), cells, added.view(np.uint64))
        self._context.comm.reduce_in_place(sums)
        self._backend.wait()
        return sums.reshape(len(sums), -1, _CELLS)[:, :, :FOLDS]

    def _learned_cells(self, sources: Sources, pages: Sequence[_LearnedPage]) -> Iterator[_Cells]:
        for page in pages:
            first = page.span.start
            for chunk, learned in page.chunks:
                span = slice(first + chunk.start, first + chunk.stop)
                entries = self._codes.entries(sources, 0, span, self._backend)
                if page.rows is not None:
                    entries = entries.take(page.rows[learned] - chunk.start)
                yield _Cells(page, learned, entries * _CELLS + page.folds[learned])

    def _cells(self, binned: _BinnedTable, input_number: int, rows: slice) -> Array:
        entries = self._codes.entries(binned.table.sources, input_number, rows, self._backend)
        return entries * _CELLS + (_NOT_LEARNED if input_number else self._folds[rows])

    def _write_bins(self, input_number: int, data: BinnedMatrix) -> None:
        columns = self._context.dataset.bin_columns.statistic_columns.reshape(
            -1, self._codes.layout.statistics
        )
        for page_bins, span in zip(data.bins.rewriting(), _spans(data), strict=True):
            assert isinstance(page_bins, DenseBins)
            for chunk in self._codes.chunks(span.stop - span.start):
                rows = slice(span.start + chunk.start, span.start + chunk.stop)
                for binned, of_table in zip(self._tables, columns.tolist(), strict=False):
                    cells = self._cells(binned, input_number, rows)
                    for column, bins in zip(of_table, binned.bins, strict=True):
                        page_bins.write(column, chunk, bins.take(cells))


def _spans(data: BinnedMatrix) -> Iterator[slice]:
    """Yield each page's range among this rank's rows."""
    firsts = accumulate((page.rows for page in data.pages), initial=0)
    return (slice(first, first + page.rows) for first, page in zip(firsts, data.pages, strict=False))
