"""Dense bins as kernels take them."""

from typing import NamedTuple

from gpuboost.data.layouts import DenseBins, DenseLayout
from gpuboost.runtime.arrays import Array

BLOCK_LANES = 32  # The most that one block bins or sums.
# Memory is fetched this many bytes at a time, so what one block brings in for a row serves a second.
_WIDEST_TILE, _LEAST_LANES_TO_PAD = 64, 512
RUN_LANES = 16  # A thread loads so many at once.
_MOST_LANES_IN_ONE_TILE = 144  # Beyond this, half a block of padding is little.
# On wider data histograms dwarf routing, and a copy by columns would only double the memory.
_MOST_LANES_WITH_COLUMNS = 64


class Tiles(NamedTuple):
    data: Array | None
    rows: int
    width: int
    width_log2: int  # Rounded up.

    @classmethod
    def of(cls, data: Array | None, rows: int, width: int) -> "Tiles":
        return cls(data, rows, width, (width - 1).bit_length())


def dense_layouts(lanes: int) -> tuple[DenseLayout, DenseLayout]:
    fastest, smallest = _tile_widths(lanes)
    percent = 100 if lanes <= _MOST_LANES_WITH_COLUMNS else 0
    return DenseLayout(lanes, fastest, percent), DenseLayout(lanes, smallest, 0)


def _tile_widths(lanes: int) -> tuple[int, int]:
    """The fastest and the smallest. A lone tile pads least, but its rows straddle the fetches."""
    aligned = _aligned_width(lanes)
    if lanes <= BLOCK_LANES or lanes > _MOST_LANES_IN_ONE_TILE or -lanes % BLOCK_LANES < RUN_LANES:
        return aligned, aligned
    lone = lanes + -lanes % RUN_LANES
    # Narrow data gains more from the room that this leaves for a copy by columns.
    return lone if lanes < _WIDEST_TILE else aligned, lone


def _aligned_width(lanes: int) -> int:
    if lanes >= _LEAST_LANES_TO_PAD or -lanes % _WIDEST_TILE < BLOCK_LANES:
        return _WIDEST_TILE
    return min(max(4, 1 << (lanes - 1).bit_length()), BLOCK_LANES)


def lanes_of_block(lanes: int) -> int:
    return min(_aligned_width(lanes), BLOCK_LANES)


def tiles_of(bins: DenseBins) -> Tiles:
    return Tiles.of(bins.tiles, *bins.tiles.shape[1:])


def columns_of(bins: DenseBins) -> Tiles:
    return Tiles.of(bins.columns, bins.columns.shape[1], 1)
