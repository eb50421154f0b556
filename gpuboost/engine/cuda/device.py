"""Launches the CUDA kernels. `engine/device.py` says what each does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.lanes import BINS, LaneTables
from gpuboost.engine.cuda.replay import Replay
from gpuboost.engine.exact import LIMBS
from gpuboost.engine.structures import Level, Search, SplitParams, Tree, TreeShape
from gpuboost.runtime.allowance import return_unused_memory
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda import Kernel, Values, blocks_for, borrowed_stream
from gpuboost.runtime.formulas import Apply, apply_on_gpu
from gpuboost.runtime.share import current_share, sparing_captures

_HERE = Path(__file__).parent
_COLLECT_DISTINCT = Kernel("collect_distinct", _HERE / "binning.cu")
_BIN_ROWS = Kernel("bin_rows", _HERE / "binning.cu")
_ADD_EXACTLY = Kernel("add_exactly", _HERE / "exact.cu")
_CHOOSE_UNITS = Kernel("choose_units", _HERE / "exact.cu")
_BUILD_HISTOGRAMS = Kernel("build_histograms", _HERE / "histograms.cu")
_FIND_SPLITS = Kernel("find_splits", _HERE / "splits.cu")
_APPLY_SPLITS = Kernel("apply_splits", _HERE / "splits.cu")
_PLAN_SPANS = Kernel("plan_spans", _HERE / "routing.cu")
_ROUTE_ROWS = {size: Kernel(f"route_rows_{8 * size}", _HERE / "routing.cu") for size in (2, 4)}
_ADD_LEAVES = {size: Kernel(f"add_leaves_{8 * size}", _HERE / "routing.cu") for size in (2, 4)}

# These follow the kernels' own constants.
_THREADS = 256
_TILE_LANES = 32
_ROUTED_ROWS_PER_BLOCK = 8 * _THREADS
_HISTOGRAM_THREADS = 1024
_HISTOGRAM_BYTES = BINS * 2 * _TILE_LANES * 4
_SPLIT_THREADS, _SPLIT_LANES_PER_BLOCK = 128, 2
_MOST_SUMMED_PER_BLOCK = 1 << 20

# Routing reads one byte a row, so a copy by columns spares it most of its traffic. On wider data
# histograms dwarf that, and the copy would only double the memory.
_MOST_LANES_WITH_COLUMNS = 64

# Allocating would take most of a small job's time, so this much stays in CuPy's pool for the next job.
MOST_KEPT_BYTES = 1 << 29


class Tiles(NamedTuple):
    data: Array | None
    rows: int
    width_log2: int


class Bins(NamedTuple):
    tiles: Tiles
    columns: Tiles

    @property
    def for_routing(self) -> Tiles:
        return self.tiles if self.columns.data is None else self.columns


class Routes(NamedTuple):
    positions: Array
    listed_rows: Array
    segments: Array
    spans: Array


class CudaDevice:
    name = "cuda"
    xp = cupy
    batch_cells = 1 << 34

    def __init__(self, comm: Communicator) -> None:
        self.apply: Apply = apply_on_gpu
        self._comm = comm
        self._processors = _processors_of(cupy.cuda.runtime.getDevice())
        self._replays: list[Replay] = []

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        dtype = np.dtype(dtype)
        return cupy.zeros((*shape, dtype.itemsize), np.uint8) if dtype.names else cupy.zeros(shape, dtype)

    def upload(self, array: Array) -> Array:
        return cupy.asarray(array, blocking=True)

    def wait(self) -> None:
        self._comm.wait_for(cupy.cuda.get_current_stream())

    def download(self, array: Array) -> np.ndarray:
        self.wait()
        return array.get()

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        self._replays.append(Replay(step))
        return self._replays[-1]

    def close(self) -> None:
        """NCCL cannot finish an abort while a graph lives, and a traceback may keep one alive for long."""
        while self._replays:
            self._replays.pop().close()

    def collect_distinct(self, values: Array, slots: Array, counts: Array, limit: int) -> None:
        grid = self._filling(blocks_for(len(values), 256), blocks_for(values.shape[1], _TILE_LANES), 8)
        _COLLECT_DISTINCT(grid, _THREADS, Values.of(values), slots, slots.shape[1], counts, limit)

    def new_bins(self, rows: int, lanes: int, for_histograms: bool) -> Bins:
        width = min(max(4, 1 << (lanes - 1).bit_length()), _TILE_LANES)
        tiles = cupy.empty((blocks_for(lanes, width), rows, width), np.uint8) if for_histograms else None
        with_columns = lanes <= _MOST_LANES_WITH_COLUMNS or not for_histograms
        columns = cupy.empty((lanes, rows), np.uint8) if with_columns else None
        return Bins(Tiles(tiles, rows, width.bit_length() - 1), Tiles(columns, rows, 0))

    def bin_rows(self, values: Array, lanes: LaneTables, bins: Any, first_row: int) -> None:
        tiles = blocks_for(lanes.count_, 1 << bins.tiles.width_log2)
        grid = self._filling(blocks_for(len(values), 512), tiles, 12)
        _BIN_ROWS(grid, _THREADS, Values.of(values), lanes, bins.tiles, bins.columns, first_row)

    def add_exactly(self, values: Array, limbs: Array, absolute: bool = False) -> None:
        batch, rows, columns = values.shape
        blocks, _ = self._filling(blocks_for(rows * columns, 4096), batch, 8)
        blocks = max(blocks, blocks_for(rows * columns, _MOST_SUMMED_PER_BLOCK))
        _ADD_EXACTLY((blocks, batch), _THREADS, values, rows * columns, columns, int(absolute), limbs)

    def choose_units(self, magnitudes: Array, total_rows: int, units: Array) -> None:
        _CHOOSE_UNITS(units.size, LIMBS, magnitudes, total_rows, units)

    def new_routes(self, rows: int, shape: TreeShape) -> Routes:
        segments, spans = np.zeros((shape.nodes, 3), np.int32), np.zeros((shape.slots, 2), np.int32)
        segments[0, 1] = spans[0, 1] = rows  # The root's never change.
        positions, listed_rows = cupy.empty(rows, shape.position_type), cupy.empty(rows, np.int32)
        return Routes(positions, listed_rows, self.upload(segments), self.upload(spans))

    def narrow(self, tree: Tree, level: Level) -> Level:
        return level

    def build_histograms(
        self,
        bins: Any,
        gradients: Array,
        routes: Any,
        tree: Tree,
        level: Level,
        lanes: LaneTables,
        search: Search,
    ) -> None:
        tiles = len(bins.tiles.data)
        # One block fills a processor. Many tiles do not divide them evenly, and a second wave evens them out.
        grid = self._filling(len(gradients), tiles, 1 if tiles <= 8 else 2)
        arguments = (bins.tiles, gradients, routes, tree, level, lanes, search)
        _BUILD_HISTOGRAMS(grid, _HISTOGRAM_THREADS, *arguments, shared_bytes=_HISTOGRAM_BYTES)

    def find_splits(
        self, tree: Tree, level: Level, lanes: LaneTables, search: Search, params: SplitParams
    ) -> None:
        grid = (level.pairs, blocks_for(lanes.count_, _SPLIT_LANES_PER_BLOCK))
        _FIND_SPLITS(grid, _SPLIT_THREADS, tree, level, lanes, search, params)

    def apply_splits(
        self, tree: Tree, level: Level, lanes: LaneTables, search: Search, params: SplitParams
    ) -> None:
        _APPLY_SPLITS(1, _THREADS, tree, level, lanes, search, params)

    def route_rows(self, bins: Any, routes: Any, tree: Tree, level: Level) -> None:
        blocks = blocks_for(bins.tiles.rows, _ROUTED_ROWS_PER_BLOCK)
        _ROUTE_ROWS[routes.positions.itemsize](blocks, _THREADS, bins.for_routing, routes, tree, level)
        _PLAN_SPANS(1, _THREADS, routes, tree, level)

    def add_leaves(self, bins: Any, routes: Any | None, tree: Tree, margins: Array) -> None:
        positions = None if routes is None else routes.positions
        launch = _ADD_LEAVES[2 if positions is None else positions.itemsize]
        launch(
            blocks_for(len(margins), _ROUTED_ROWS_PER_BLOCK),
            _THREADS,
            bins.for_routing,
            positions,
            tree,
            margins,
        )

    def _filling(self, most: int, groups: int, blocks_per_processor: int) -> tuple[int, int]:
        """A grid of `groups` rows that fills the GPU, with at most `most` blocks in each."""
        return min(most, max(1, self._processors * blocks_per_processor // groups)), groups


@cache
def _processors_of(device_id: int) -> int:
    return int(cupy.cuda.Device(device_id).attributes["MultiProcessorCount"])


@contextmanager
def open_cuda(comm: Communicator) -> Iterator[CudaDevice]:
    """Work on a stream of our own, since the default one cannot be captured in a graph."""
    cupy.cuda.get_current_stream().synchronize()
    return_unused_memory()
    device, pool = CudaDevice(comm), cupy.get_default_memory_pool()
    with borrowed_stream(non_blocking=True) as stream, sparing_captures():
        try:
            yield device
        finally:
            device.close()
            if current_share() is None and pool.free_bytes() > MOST_KEPT_BYTES:
                pool.free_all_blocks(stream)
