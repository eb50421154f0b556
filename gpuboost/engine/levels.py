"""The steps that add a level to a tree, and the memory that they work in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.lanes import Lanes
from gpuboost.data.pages import Binned
from gpuboost.data.schema import Schema
from gpuboost.engine.device import Device
from gpuboost.engine.feature_choice import FeatureChoice
from gpuboost.engine.params import Params
from gpuboost.engine.randomness import hashed
from gpuboost.engine.row_sampling import SAMPLERS
from gpuboost.engine.structures import CANDIDATE, Clock, Draw, Level, Search, SplitParams, Tree
from gpuboost.errors import TrainingError
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.share import current_share

CELL_BYTES = 16


@dataclass(frozen=True)
class Ground:
    """All that trees grow from, but for the gradients."""

    data: Binned
    schema: Schema
    lanes: Lanes
    params: Params
    largest_step: float  # 0 for no bound.
    clock: Clock


class Levels:
    """After `make_room` and `track`, no step allocates or reads a result on the host."""

    def __init__(self, ground: Ground, device: Device, comm: Communicator) -> None:
        params, pages = ground.params, ground.data.pages
        self._ground, self._device, self._comm = ground, device, comm
        self._lanes = ground.lanes.tables(device.upload)
        self._params = _split_params(params, ground.largest_step)
        self._choice = FeatureChoice(ground.schema, ground.lanes, params, device, ground.clock.key)
        is_sampled = params.subsample < 1
        sampler = SAMPLERS[params.sampling_method]
        self._sampler = sampler(ground.data, params.subsample, device, comm) if is_sampled else None
        self._routes = [device.new_routes(page.rows, is_sampled) for page in pages]
        # Levels take turns, so that the parents' are still there.
        self._histograms = [device.zeros((0, ground.lanes.cells, 2), np.int64)] * 2
        self._candidates = self._best_ranks = device.zeros((0,), np.int64)
        self._gradients: Sequence[Array] = ()

    def track(self, tree: Tree) -> None:
        """Make room to follow rows through trees of that capacity."""
        self._routes = [self._device.widen_routes(routes, tree) for routes in self._routes]

    def make_room(self, level: Level) -> None:
        device, lanes, turn, nodes = self._device, self._ground.lanes, level.depth % 2, 2 * level.pairs
        try:
            if level.slots > len(self._histograms[turn]):
                self._histograms[turn] = device.zeros((0, lanes.cells, 2), np.int64)  # Frees them first.
                self._histograms[turn] = device.zeros((level.slots, lanes.cells, 2), np.int64)
            if nodes > len(self._best_ranks):
                self._candidates = device.zeros((nodes, len(lanes)), CANDIDATE)
                self._best_ranks = device.zeros((nodes,), np.int64)
                self._choice.make_room(nodes)
        except MemoryError:
            raise self._too_large(level) from None

    def begin(self, number: int, gradients: Sequence[Array], units: Array) -> None:
        """`number` is the tree's in its round."""
        self._number, self._gradients, self._units = number, gradients, units
        if self._sampler:
            draw = Draw(self._ground.clock.key, hashed("rows", number))
            self._gradients, self._units = self._sampler.sample(gradients, units, self._routes, draw)

    def find_splits(self, tree: Tree, level: Level) -> Search:
        device, lanes, turn = self._device, self._lanes, level.depth % 2
        histograms, parents = self._histograms[turn], self._histograms[1 - turn]
        search = Search(
            histograms, parents, self._candidates, self._best_ranks, self._units, self._ground.clock.eta
        )
        pages = list(zip(self._ground.data.pages, self._routes, self._gradients, strict=True))
        for page, routes, _ in pages if level.depth else ():
            device.route_rows(page.bins, routes, tree, level.depth - 1)
        self._features = features = self._choice.choose(tree, self._number, level, lanes)
        built = histograms[: level.pairs]
        built.fill(0)
        for page, routes, pairs in pages:
            device.build_histograms(page.bins, pairs, routes, tree, level, lanes, features, search)
        self._comm.reduce_in_place(built)
        device.find_splits(tree, level, lanes, features, search, self._params)
        return search

    def apply_splits(self, tree: Tree, level: Level, search: Search, most: int) -> None:
        self._device.apply_splits(tree, level, self._lanes, self._features, search, self._params, most)

    def add_leaves(self, tree: Tree, last: Level, margins: Sequence[Array]) -> None:
        for page, routes, margin in zip(self._ground.data.pages, self._routes, margins, strict=True):
            self._device.add_leaves(page.bins, routes if last.depth else None, tree, margin)

    def _too_large(self, level: Level) -> TrainingError:
        lanes, device = self._ground.lanes, self._device.name
        slots = level.slots + len(self._histograms[1 - level.depth % 2])
        needed = slots * lanes.cells * CELL_BYTES + 2 * level.pairs * len(lanes) * CANDIDATE.itemsize
        share = current_share() if device == "cuda" else None
        room = f"in {share}. Ask for a larger `n_gpus`" if share else f"on the {device} device"
        return TrainingError(
            f"Level {level.depth + 1} of a tree over {lanes.cells:,} bins needs {needed / 1e9:,.1f} GB of "
            f"histograms, more than is free {room}. Lower max_depth or max_bin, or set max_leaves."
        )


def _split_params(params: Params, largest_step: float) -> SplitParams:
    return SplitParams(
        reg_lambda=params.reg_lambda,
        reg_alpha=params.reg_alpha,
        gamma=params.gamma,
        min_child_weight=params.min_child_weight,
        largest_step=largest_step or math.inf,
        is_bounded=bool(largest_step or any(sign for _, sign in params.monotone_constraints)),
        max_cat_threshold=params.max_cat_threshold,
        max_cat_to_onehot=params.max_cat_to_onehot,
    )
