"""How a page's bins lie in one run of bytes, which can then be kept anywhere."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuboost.runtime.arrays import Array

# A sparse entry is its feature above a code: 0 if missing, else 1 plus the cuts passed in all of its lanes.
CODE_BITS = 16


class Extent(NamedTuple):
    rows: int
    entries: int  # Counted only in sparse pages.


class DenseBins(NamedTuple):
    """Either may be `None`."""

    tiles: Array  # uint8 [tiles, rows, lanes of a tile], for histograms
    columns: Array  # uint8 [lanes, some or all rows from the first], where routing reads one byte a row


class SparseBins(NamedTuple):
    rows: int
    starts: Array  # int64 [rows + 1]
    entries: Array  # uint32, rising within a row
    lane_features: Array  # int32 [lanes]
    first_lanes: Array  # int32 [features + 1]


@dataclass(frozen=True)
class DenseLayout:
    lanes: int
    tile_width: int  # 0 for no tiles.
    column_percent: int  # Of the rows. The CPU takes only 0 or 100.

    def size(self, extent: Extent) -> int:
        return extent.rows * self._tiled_lanes + self._column_rows(extent) * self.lanes

    def view(self, data: Array, extent: Extent) -> DenseBins:
        end, column_rows = extent.rows * self._tiled_lanes, self._column_rows(extent)
        return DenseBins(
            data[:end].reshape(-1, extent.rows, self.tile_width) if self.tile_width else None,
            data[end : self.size(extent)].reshape(self.lanes, column_rows) if column_rows else None,
        )

    def _column_rows(self, extent: Extent) -> int:
        return extent.rows * self.column_percent // 100

    @property
    def _tiled_lanes(self) -> int:
        return self.tile_width and self.lanes + -self.lanes % self.tile_width


@dataclass(frozen=True, eq=False)
class SparseLayout:
    lane_features: Array
    first_lanes: Array

    def size(self, extent: Extent) -> int:
        return 8 * (extent.rows + 1) + 4 * extent.entries

    def view(self, data: Array, extent: Extent) -> SparseBins:
        end = 8 * (extent.rows + 1)
        starts, entries = data[:end].view(np.int64), data[end : self.size(extent)].view(np.uint32)
        return SparseBins(extent.rows, starts, entries, self.lane_features, self.first_lanes)


Bins: TypeAlias = DenseBins | SparseBins
Layout: TypeAlias = DenseLayout | SparseLayout
