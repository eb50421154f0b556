"""Gathers a tree's sampled rows on the device, so that pages are read for that and for the leaves alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuboost.data.layouts import DenseBins, DenseLayout, Extent
from gpuboost.data.paging import PagedBins
from gpuboost.engine.device import Device
from gpuboost.engine.structures import Tree
from gpuboost.runtime.arrays import Array


class Compactor:
    def __init__(self, bins: PagedBins, most_rows: int, device: Device) -> None:
        layout = bins.placement.layout
        assert isinstance(layout, DenseLayout)
        self._bins, self._layout, self._device = bins, layout, device
        self._data = device.xp.empty(layout.size(Extent(most_rows, 0)), np.uint8)
        self._gradients = device.xp.empty((most_rows, 2), np.float32)
        self._routes = device.new_routes(most_rows, is_sampled=False)

    def track(self, tree: Tree) -> None:
        self._routes = self._device.widen_routes(self._routes, tree)

    def gather(self, routes: Sequence[Any], gradients: Sequence[Array]) -> bool:
        """From each page's routes and gradients. Fails if the draw gave no rows, or too many."""
        taken = [self._device.sampled_rows(own) for own in routes]
        total, filled = sum(map(len, taken)), 0
        if not 0 < total <= len(self._gradients):
            return False
        compact = self._layout.view(self._data, Extent(total, 0))
        for bins, rows, pairs in zip(self._bins, taken, gradients, strict=True):
            target = slice(filled, filled + len(rows))
            _in_words(compact)[:, target] = _in_words(bins).take(rows, axis=1)
            self._gradients[target] = pairs.take(rows, axis=0)
            filled = target.stop
        self._compact, self._rows = compact, total
        self._device.restart_routes(self._routes, total)
        return True

    @property
    def page(self) -> tuple[DenseBins, Any, Array]:
        """The bins, routes and gradients of what was gathered."""
        return self._compact, self._routes, self._gradients[: self._rows]


def _in_words(bins: Any) -> Array:
    return bins.tiles if bins.tiles.shape[2] % 4 else bins.tiles.view(np.uint32)
