"""Dense bins as kernels take them."""

from typing import NamedTuple

from gpuboost.data.layouts import DenseBins
from gpuboost.runtime.arrays import Array

BLOCK_LANES = 32  # The most that one block bins or sums.
# Memory is fetched this many bytes at a time, so what one block brings in for a row serves a second.
_WIDEST_TILE, _LEAST_LANES_TO_PAD = 64, 512
_FEW_PAST_A_BLOCK = range(33, 41)  # A whole second block would nearly double their memory.


class Tiles(NamedTuple):
    data: Array | None
    rows: int
    width_log2: int


def tile_width(lanes: int) -> int:
    if lanes in _FEW_PAST_A_BLOCK:
        return BLOCK_LANES // 2
    if lanes >= _LEAST_LANES_TO_PAD or -lanes % _WIDEST_TILE < BLOCK_LANES:
        return _WIDEST_TILE
    return min(max(4, 1 << (lanes - 1).bit_length()), BLOCK_LANES)


def lanes_of_block(lanes: int) -> int:
    return min(tile_width(lanes), BLOCK_LANES)


def tiles_of(bins: DenseBins) -> Tiles:
    _, rows, width = bins.tiles.shape
    return Tiles(bins.tiles, rows, width.bit_length() - 1)


def columns_of(bins: DenseBins) -> Tiles:
    return Tiles(bins.columns, bins.columns.shape[1], 0)
