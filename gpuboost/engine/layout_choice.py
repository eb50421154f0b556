"""Which layouts a data set's pages may take.

On a GPU two choices buy speed with memory. Routing reads one byte a row, so a copy of the bins by columns
makes a tree about a quarter faster. And dense pages are faster than sparse ones unless nearly all values are
missing. Both get only the memory that leaves a job no larger than XGBoost's would be, by the sizes that
`benchmarks/memory.py` compares.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpuboost.data.blocks import Rows
from gpuboost.data.extents import Cutter, EntryCounter
from gpuboost.data.lanes import NUMERIC, Lanes, LaneTables
from gpuboost.data.layouts import DenseLayout, Extent, Layout, SparseLayout
from gpuboost.data.slabs import stored_entries
from gpuboost.data.sparse import Sparse
from gpuboost.engine.device import Device
from gpuboost.runtime.arrays import to_host

# An entry costs several times a dense cell's time, and four times its memory.
_CELLS_PER_SPARSE_ENTRY = 8
_FEW_CELLS = 1 << 24  # Not worth a look at the rows.
_LOOKED_AT_CELLS = 1 << 16
_MODEST_BYTES = 1e9  # For bins and rows together, if no value is missing.
_OWN_ROW_BYTES, _SPARE_ROW_BYTES = 22, 22


@dataclass(frozen=True)
class LayoutChooser:
    lanes: Lanes
    tables: LaneTables
    device: Device
    working_bytes: int
    keeps_dense_rows: bool  # A forest reads single bins, for which it must search in sparse pages.

    def choose(self, rows: Rows, is_trained: bool) -> tuple[tuple[Layout, Layout], Cutter]:
        """The fastest layout and the smallest, and what cuts the rows into their pages."""
        lanes, glance = len(self.lanes), Glance(rows, len(self.lanes))
        fastest, smallest = self.device.dense_layouts(lanes)
        if not is_trained:
            fastest = smallest = DenseLayout(lanes, 0, 100)
        if all(block.entries is not None for block in rows.blocks) or self._may_be_thinned(glance, smallest):
            cutter = Cutter(rows, EntryCounter(self.device.upload, self.working_bytes))
            if cutter.whole.entries * _CELLS_PER_SPARSE_ENTRY < cutter.whole.rows * lanes:
                sparse = SparseLayout(self.tables.feature, self.device.upload(self.lanes.first_lanes))
                return (sparse, sparse), cutter
        if is_trained and self.device.name != "cpu":
            fastest = with_affordable_columns(fastest, glance)
        return (fastest, smallest), Cutter(rows)

    def _may_be_thinned(self, glance: "Glance", dense: DenseLayout) -> bool:
        """Whether to count the values of dense rows. A sparse entry cannot hold a category."""
        if self.keeps_dense_rows or glance.is_small or (self.lanes.first_category != NUMERIC).any():
            return False
        if glance.present_share * _CELLS_PER_SPARSE_ENTRY >= 1:
            return False
        return self.device.name == "cpu" or dense.size(Extent(1, 0)) > glance.affordable_row_bytes


@dataclass(frozen=True)
class Glance:
    """Estimates from a few rows."""

    rows: Rows
    lanes: int

    @property
    def is_small(self) -> bool:
        return self.rows.own_rows * self.lanes <= _FEW_CELLS

    @cached_property
    def present_share(self) -> float:
        block = self.rows.blocks[len(self.rows.blocks) // 2]
        stored = block.stored
        if isinstance(stored, Sparse):
            return stored_entries(stored) / (block.rows * stored.width)
        sample = to_host(stored[:: block.rows * self.lanes // _LOOKED_AT_CELLS + 1])
        return float(np.mean(sample == sample))

    @property
    def affordable_row_bytes(self) -> float:
        """For a row's bins on a GPU."""
        packed = min(self.lanes, 8 + 3 * self.present_share * self.lanes)  # Without its missing values.
        return max(
            _MODEST_BYTES * self.present_share / self.rows.own_rows - _OWN_ROW_BYTES,
            packed + _SPARE_ROW_BYTES,
            2 * packed + 8 - _OWN_ROW_BYTES,  # XGBoost holds its bins twice while it makes them.
        )


def with_affordable_columns(layout: DenseLayout, glance: Glance) -> DenseLayout:
    if not layout.column_percent or glance.is_small:
        return layout
    spare = glance.affordable_row_bytes - replace(layout, column_percent=0).size(Extent(1, 0))
    return replace(layout, column_percent=int(np.clip(100 * spare / layout.lanes, 0, 100)))
