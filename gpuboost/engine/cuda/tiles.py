"""Dense bins as kernels take them."""

from typing import NamedTuple

from gpuboost.data.layouts import DenseBins
from gpuboost.runtime.arrays import Array

TILE_LANES = 32


class Tiles(NamedTuple):
    data: Array | None
    rows: int
    width_log2: int


def tile_width(lanes: int) -> int:
    return min(max(4, 1 << (lanes - 1).bit_length()), TILE_LANES)


def tiles_of(bins: DenseBins) -> Tiles:
    _, rows, width = bins.tiles.shape
    return Tiles(bins.tiles, rows, width.bit_length() - 1)


def columns_of(bins: DenseBins) -> Tiles:
    return Tiles(bins.columns, bins.columns.shape[1], 0)
