"""Lists the page layouts that a dataset can take, from which the planner picks the fastest that fits.

On a GPU, memory buys speed: a column-major copy of the bins makes a tree about a quarter faster, aligned rows
a seventh, and dense pages up to four times.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpuboost.data.adapters.sparse import CsrMatrix
from gpuboost.data.binning.bin_columns import NUMERIC, BinColumns
from gpuboost.data.binning.external_memory import EntryCounter, PageSplitter
from gpuboost.data.ingest.blocks import EncodedRows
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.layouts import BinColumnTables, DenseLayout, PageLayout, PageShape, SparseLayout
from gpuboost.runtime.arrays import to_host

# Sparse input with under one entry in this many values stays sparse. Dense pages may grow a tree faster, but
# every absent value would first have to be filled in and binned.
_SPARSE_INPUT_RATIO = 8
# What an entry and a row of a sparse page cost a tree on an H100, in units of one dense value. Sparse pages
# are faster from about 98% missing.
_GPU_ENTRY_COST, _GPU_ROW_COST = 36, 24
_MIN_CPU_SPARSE_SAVING = 1.5  # On the CPU, sparse pages that are barely smaller are slower, even if paged.
_MAX_SMALL_VALUES = 1 << 24  # So few are not worth converting to another form.
_SAMPLED_VALUES = 1 << 16


@dataclass(frozen=True)
class LayoutOption:
    """One way to store a dataset's bins: a layout, and the splitter that cuts the rows into such pages."""

    layout: PageLayout
    splitter: PageSplitter

    @property
    def size(self) -> int:
        """The bytes of all bins, as one page."""
        return self.layout.size(self.splitter.whole)


@dataclass(frozen=True)
class LayoutOptions:
    """A dataset's layouts, from the fastest to the smallest. They need not differ."""

    fastest: LayoutOption
    without_copy: LayoutOption  # The fastest layout without its column-major copy.
    compact: LayoutOption  # Without that copy, and with the least padding.
    sparse: LayoutOption | None = None  # If the rows may be stored sparse to save memory.
    min_sparse_saving: float = 1.0  # How many times smaller they must then be.

    @classmethod
    def only(cls, option: LayoutOption) -> "LayoutOptions":
        return cls(option, option, option)

    @cached_property
    def smallest(self) -> LayoutOption:
        """The layout of last resort. Finding it may take a pass over the rows, to count their entries."""
        sparse, dense_bytes = self.sparse, self.compact.size / self.min_sparse_saving
        if sparse and _holds_for_rows(lambda shape: sparse.layout.size(shape) < dense_bytes, sparse.splitter):
            return sparse
        return self.compact


@dataclass(frozen=True)
class LayoutChooser:
    """Finds the layouts that suit each of a job's datasets on one backend."""

    columns: BinColumns
    tables: BinColumnTables
    backend: Backend
    working_bytes: int  # For counting entries.
    keeps_dense_rows: bool  # A forest reads single bins, for which it must search in sparse pages.

    def options(self, rows: EncodedRows, is_trained: bool) -> LayoutOptions:
        values = rows.local_rows * len(self.columns)
        counted = PageSplitter(rows, EntryCounter(self.backend.upload, self.working_bytes))
        is_sparse_input = all(block.entries is not None for block in rows.blocks)
        if is_sparse_input and counted.whole.entries * _SPARSE_INPUT_RATIO < values:
            return LayoutOptions.only(self._sparse(counted))

        dense = self._dense(rows, is_trained)
        # A sparse entry can hold neither a category nor its statistics.
        has_categories = (self.columns.first_category != NUMERIC).any() or len(self.columns.statistic_columns)
        if self.keeps_dense_rows or has_categories or values <= _MAX_SMALL_VALUES:
            return dense

        builds_on_gpu = is_trained and self.backend.name != "cpu"
        if builds_on_gpu and _holds_for_rows(lambda shape: _sparse_gpu_cost(shape) < values, counted):
            return LayoutOptions.only(self._sparse(counted))
        saving = _MIN_CPU_SPARSE_SAVING if self.backend.name == "cpu" else 1.0
        return replace(dense, sparse=self._sparse(counted), min_sparse_saving=saving)

    def _dense(self, rows: EncodedRows, is_trained: bool) -> LayoutOptions:
        fastest, compact = self._dense_layouts(is_trained)
        # An evaluation set is stored by columns alone, so it has no copy to drop.
        without_copy = replace(fastest, has_columns=not is_trained)
        if self.keeps_dense_rows and self.backend.name != "cpu":  # A GPU's forest never reads the copy.
            fastest = without_copy
        return LayoutOptions(
            fastest=LayoutOption(fastest, PageSplitter(rows)),
            without_copy=LayoutOption(without_copy, PageSplitter(rows)),
            compact=LayoutOption(compact, PageSplitter(rows)),
        )

    def _dense_layouts(self, is_trained: bool) -> tuple[DenseLayout, DenseLayout]:
        if is_trained:
            return self.backend.dense_layouts(len(self.columns))
        column_major = DenseLayout(len(self.columns), 0, True)  # An evaluation set builds no histograms.
        return column_major, column_major

    def _sparse(self, counted: PageSplitter) -> LayoutOption:
        first_columns = self.backend.upload(self.columns.first_bin_columns)
        return LayoutOption(SparseLayout(self.tables.feature, first_columns), counted)


def _sparse_gpu_cost(shape: PageShape) -> int:
    return _GPU_ENTRY_COST * shape.entries + _GPU_ROW_COST * shape.rows


def _holds_for_rows(condition: Callable[[PageShape], bool], counted: PageSplitter) -> bool:
    """Test the rows' numbers of rows and entries. Counting takes a pass, so a sample must pass first."""
    return condition(_estimated_shape(counted.rows)) and condition(counted.whole)


def _estimated_shape(rows: EncodedRows) -> PageShape:
    """Estimate the number of entries from a few rows of the middle block."""
    block = rows.blocks[len(rows.blocks) // 2]
    if block.entries is not None:
        return PageShape(rows.local_rows, block.entries * rows.local_rows // block.rows)
    values = block.values
    assert not isinstance(values, CsrMatrix)
    sample = to_host(values[:: values.size // _SAMPLED_VALUES + 1])
    present = int(np.count_nonzero(sample == sample))
    return PageShape(rows.local_rows, present * rows.local_rows // len(sample))
