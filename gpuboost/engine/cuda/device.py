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
from gpuboost.engine.structures import MASK_WORDS, Draw, Features, Level, Search, SplitParams, Tree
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
_COUNT_IMPORTANCES = Kernel("count_importances", _HERE / "sampling.cu")
_CHOOSE_ODDS = Kernel("choose_odds", _HERE / "sampling.cu")
_SAMPLE_ROWS = Kernel("sample_rows", _HERE / "sampling.cu")
_KEEP_FEATURES = Kernel("keep_features", _HERE / "features.cu")
_FORBID_INTERACTIONS = Kernel("forbid_interactions", _HERE / "features.cu")
_MAKE_ROOT = Kernel("make_root", _HERE / "splits.cu")
_FIND_THRESHOLDS = Kernel("find_thresholds", _HERE / "splits.cu")
_FIND_CATEGORIES = Kernel("find_categories", _HERE / "categories.cu")
_APPLY_SPLITS = Kernel("apply_splits", _HERE / "splits.cu")
_PLAN_SPANS = Kernel("plan_spans", _HERE / "routing.cu")
_ROUTE_ROWS = {lean: Kernel("route_rows" + "_lean" * lean, _HERE / "routing.cu") for lean in (False, True)}
_ADD_LEAVES = {lean: Kernel("add_leaves" + "_lean" * lean, _HERE / "routing.cu") for lean in (False, True)}

# These follow the kernels' own constants.
_WARP, _THREADS = 32, 256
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
    sampled: Array | None


class CudaDevice:
    name = "cuda"
    xp = cupy
    has_queue = True

    def __init__(self, comm: Communicator) -> None:
        self.apply: Apply = apply_on_gpu
        self._comm = comm
        self._processors = _processors_of(cupy.cuda.runtime.getDevice())
        self._replays: list[Replay] = []

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        dtype = np.dtype(dtype)
        return cupy.zeros((*shape, dtype.itemsize), np.uint8) if dtype.names else cupy.zeros(shape, dtype)

    def upload(self, array: Array) -> Array:
        is_records = array.dtype.names is not None
        return cupy.asarray(array[..., None].view(np.uint8) if is_records else array, blocking=True)

    def wait(self) -> None:
        self._comm.wait_for(cupy.cuda.get_current_stream())

    def download(self, array: Array) -> np.ndarray:
        self.wait()
        return array.get()

    def write(self, source: np.ndarray, target: Array) -> None:
        target.set(source)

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

    def new_routes(self, rows: int, is_sampled: bool) -> Routes:
        segments, spans = (self.upload(np.array([root], np.int32)) for root in ((0, rows, 0), (0, rows)))
        sampled = cupy.empty(rows, np.uint8) if is_sampled else None
        return Routes(cupy.empty(rows, np.uint16), cupy.empty(rows, np.int32), segments, spans, sampled)

    def widen_routes(self, routes: Any, tree: Tree) -> Routes:
        nodes, positions = (
            len(tree.masks),
            routes.positions.astype(np.uint16 if _is_lean(tree) else np.uint32, copy=False),
        )
        segments, spans = _lengthened(routes.segments, nodes), _lengthened(routes.spans, nodes // 2 + 2)
        return routes._replace(positions=positions, segments=segments, spans=spans)

    def count_importances(self, gradients: Array, counts: Array) -> None:
        blocks, _ = self._filling(blocks_for(len(gradients), 4096), 1, 8)
        _COUNT_IMPORTANCES(blocks, _THREADS, gradients, len(gradients), counts)

    def choose_odds(self, counts: Array, wanted_rows: float, odds: Array) -> None:
        _CHOOSE_ODDS(1, _THREADS, counts, wanted_rows, odds)

    def sample_rows(
        self, routes: Any, runs: Array, draw: Draw, odds: Array, gradients: Array | None, scaled: Array | None
    ) -> None:
        rows = len(routes.sampled)
        routes.spans[0].fill(0)
        arguments = (routes, rows, runs, len(runs), draw, odds, gradients, scaled)
        _SAMPLE_ROWS(blocks_for(rows, _ROUTED_ROWS_PER_BLOCK), _THREADS, *arguments)

    def keep_features(self, offered: Array, count: int, draw: Draw, kept: Array) -> None:
        _KEEP_FEATURES(len(kept), _THREADS, offered, len(offered), count, draw, kept)

    def forbid_interactions(
        self, tree: Tree, level: Level, lanes: LaneTables, groups: Array, allowed: Array
    ) -> None:
        _FORBID_INTERACTIONS(len(allowed), _THREADS, tree, level.depth, lanes, groups, *groups.shape, allowed)

    def build_histograms(
        self,
        bins: Any,
        gradients: Array,
        routes: Any,
        tree: Tree,
        level: Level,
        lanes: LaneTables,
        features: Features,
        search: Search,
    ) -> None:
        tiles = len(bins.tiles.data)
        # One block fills a processor. Many tiles do not divide them evenly, and a second wave evens them out.
        grid = self._filling(len(gradients), tiles, 1 if tiles <= 8 else 2)
        arguments = (bins.tiles, gradients, routes, tree, level, lanes, features, search)
        _BUILD_HISTOGRAMS(grid, _HISTOGRAM_THREADS, *arguments, shared_bytes=_HISTOGRAM_BYTES)

    def find_splits(
        self,
        tree: Tree,
        level: Level,
        lanes: LaneTables,
        features: Features,
        search: Search,
        params: SplitParams,
    ) -> None:
        if not level.depth:
            _MAKE_ROOT(1, _WARP, tree, lanes, search, params)
        arguments = (tree, level, lanes, features, search, params)
        _FIND_THRESHOLDS(
            (level.pairs, blocks_for(lanes.count_, _SPLIT_LANES_PER_BLOCK)), _SPLIT_THREADS, *arguments
        )
        _FIND_CATEGORIES((2 * level.pairs, len(features.categorical_lanes)), _THREADS, *arguments)

    def apply_splits(
        self,
        tree: Tree,
        level: Level,
        lanes: LaneTables,
        features: Features,
        search: Search,
        params: SplitParams,
        most: int,
    ) -> None:
        _APPLY_SPLITS(1, _THREADS, tree, level, lanes, features, search, params, most)

    def route_rows(self, bins: Any, routes: Any, tree: Tree, depth: int) -> None:
        blocks = blocks_for(bins.tiles.rows, _ROUTED_ROWS_PER_BLOCK)
        _ROUTE_ROWS[_is_lean(tree)](blocks, _THREADS, bins.for_routing, routes, tree, depth)
        _PLAN_SPANS(1, _THREADS, routes, tree, depth)

    def add_leaves(
        self, bins: Any, routes: Any | None, tree: Tree, margins: Array, scale: float = 1.0
    ) -> None:
        positions = None if routes is None else routes.positions
        blocks = blocks_for(len(margins), _ROUTED_ROWS_PER_BLOCK)
        _ADD_LEAVES[_is_lean(tree)](blocks, _THREADS, bins.for_routing, positions, tree, scale, margins)

    def _filling(self, most: int, groups: int, blocks_per_processor: int) -> tuple[int, int]:
        """A grid of `groups` rows that fills the GPU, with at most `most` blocks in each."""
        return min(most, max(1, self._processors * blocks_per_processor // groups)), groups


def _is_lean(tree: Tree) -> bool:
    return len(tree.masks) <= 2**16 and tree.mask_words == MASK_WORDS


def _lengthened(array: Array, length: int) -> Array:
    longer = cupy.zeros((length, *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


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
