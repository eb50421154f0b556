"""Grows one tree, level by level. No step reads a result on the host, so a GPU can run it as one graph."""

from collections.abc import Sequence

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.lanes import Lanes
from gpuboost.data.pages import Binned
from gpuboost.engine.device import Device
from gpuboost.engine.params import Params
from gpuboost.engine.structures import CANDIDATE, Level, Search, Tree, TreeShape
from gpuboost.errors import TrainingError
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.share import current_share

_CELL_BYTES = 16


class Grower:
    def __init__(
        self, data: Binned, lanes: Lanes, params: Params, device: Device, comm: Communicator
    ) -> None:
        self.shape = TreeShape(params.max_depth, data.total_rows)
        self._device, self._comm = device, comm
        self._pages = data.pages
        self._lanes = lanes.tables(device.upload)
        self._params = params.for_splits
        self._levels = [self.shape.level(depth) for depth in range(params.max_depth)]
        self._search = _allocate_search(self.shape, lanes, device)
        self._routes = [device.new_routes(page.rows, self.shape) for page in data.pages]

    def grow(self, tree: Tree, gradients: Sequence[Array], units: Array, margins: Sequence[Array]) -> None:
        """Fit `tree` to each page's gradient pairs, and add its leaves to each page's margins."""
        device, search = self._device, self._search._replace(units=units)
        for above, bounds in zip([None, *self._levels], self._levels, strict=False):
            level = device.narrow(tree, bounds)
            if above is not None:
                for page, routes in zip(self._pages, self._routes, strict=True):
                    device.route_rows(page.bins, routes, tree, above)
            if level.pairs:
                self._sum_gradients(tree, level, gradients, search)
                device.find_splits(tree, level, self._lanes, search, self._params)
            device.apply_splits(tree, level, self._lanes, search, self._params)
        for page, routes, margin in zip(self._pages, self._routes, margins, strict=True):
            device.add_leaves(page.bins, routes if len(self._levels) > 1 else None, tree, margin)

    def _sum_gradients(self, tree: Tree, level: Level, gradients: Sequence[Array], search: Search) -> None:
        built = search.histograms[level.first_slot : level.first_slot + level.pairs]
        built.fill(0)
        for page, routes, pairs in zip(self._pages, self._routes, gradients, strict=True):
            self._device.build_histograms(page.bins, pairs, routes, tree, level, self._lanes, search)
        self._comm.reduce_in_place(built)


def _allocate_search(shape: TreeShape, lanes: Lanes, device: Device) -> Search:
    try:
        return Search(
            histograms=device.zeros((shape.slots, lanes.cells, 2), np.int64),
            candidates=device.zeros((shape.widest_split_level, len(lanes)), CANDIDATE),
            best_ranks=device.zeros((shape.widest_split_level,), np.int64),
            units=None,
        )
    except MemoryError:
        needed = (
            shape.slots * lanes.cells * _CELL_BYTES
            + shape.widest_split_level * len(lanes) * CANDIDATE.itemsize
        )
        share = current_share() if device.name == "cuda" else None
        room = f"in {share}. Ask for a larger `n_gpus`" if share else f"on the {device.name} device"
        raise TrainingError(
            f"Trees of depth {shape.max_depth} over {lanes.cells:,} bins need up to "
            f"{needed / 1e9:,.1f} GB of histograms, more than is free {room}. "
            "Each level less halves the need; so does half the max_bin."
        ) from None
