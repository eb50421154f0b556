"""On wide data, each rank gets the sums of one stripe of the lanes, searches it, and offers its best splits.

That takes two collectives a level, but about half the bytes of an all-reduce.
"""

from dataclasses import dataclass

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.lanes import Lanes
from gpuboost.engine.device import Device
from gpuboost.engine.structures import CANDIDATE, CELL_BYTES, Level, Search
from gpuboost.engine.workspace import MOST_PLANNED_DEPTH, bytes_for, cut_places, most_pairs, whole_level
from gpuboost.runtime.arrays import Array

# For each built node. With less, the second collective's latency costs more than a fast link saves.
_LEAST_SAVED_BYTES = 1 << 19


@dataclass(frozen=True)
class StripePlan:
    lanes: Lanes
    first_lanes: np.ndarray  # [ranks + 1]
    pairs: list[int]  # At most, for each level that is searched.

    @property
    def ranks(self) -> int:
        return len(self.first_lanes) - 1

    @property
    def first_cells(self) -> np.ndarray:
        return self.lanes.first_cell[self.first_lanes]

    @property
    def cells(self) -> int:
        """Of the widest stripe. A reduce-scatter takes equal parts."""
        return int(np.diff(self.first_cells).max())

    @property
    def offer_bytes(self) -> int:
        """For a node: its best split, and that one's rank."""
        return 8 + CANDIDATE.itemsize * self.lanes.most_for_categories

    @property
    def workspace_bytes(self) -> int:
        widest, last = int(np.diff(self.first_lanes).max()), len(self.pairs) - 1
        return bytes_for(
            [Level(d, 0, n, 0, widest, 0, self.cells, False, d < last) for d, n in enumerate(self.pairs)]
        )

    @property
    def bytes(self) -> int:
        sent = self.ranks * (self.cells * CELL_BYTES + 2 * self.offer_bytes)
        return self.workspace_bytes + self.pairs[-1] * (self.lanes.cells * CELL_BYTES + sent)


def plan_stripes(
    lanes: Lanes, max_depth: int, total_rows: int, ranks: int, max_leaves: int = 0
) -> StripePlan | None:
    """None where an all-reduce is better. It goes by sizes alone, since all ranks must choose alike."""
    if ranks == 1 or not 0 < max_depth <= MOST_PLANNED_DEPTH:
        return None
    if 0 < max_leaves < 2**max_depth:  # Room for a full tree would be mostly wasted.
        return None
    places = cut_places(lanes)
    first_lanes = places[lanes.first_cell[places].searchsorted(np.arange(ranks + 1) * lanes.cells / ranks)]
    plan = StripePlan(lanes, first_lanes, most_pairs(max_depth, total_rows)[:-1])
    all_reduced = 2 * lanes.cells * CELL_BYTES / ranks
    saved = (ranks - 1) * (all_reduced - plan.cells * CELL_BYTES - 2 * plan.offer_bytes)
    return plan if saved >= _LEAST_SAVED_BYTES and np.diff(first_lanes).all() else None


class Stripes:
    def __init__(self, plan: StripePlan, device: Device, comm: Communicator) -> None:
        self._lanes, self._device, self._comm = plan.lanes, device, comm
        first_lane, end_lane = plan.first_lanes[comm.rank : comm.rank + 2].tolist()
        self._own_cells = slice(*plan.first_cells[comm.rank : comm.rank + 2].tolist())
        self._window = (first_lane, end_lane, self._own_cells.start, plan.cells)
        self._first_cells, self._offer_words = device.upload(plan.first_cells), plan.offer_bytes // 8
        pairs, xp = plan.pairs[-1], device.xp
        self._whole = xp.empty((pairs, plan.lanes.cells, 2), np.int64)
        self._packed = xp.empty(comm.size * pairs * plan.cells * 2, np.int64)
        self._offers = xp.empty(comm.size * 2 * pairs * self._offer_words, np.int64)

    def window(self, depth: int, pairs: int, is_last: bool) -> Level:
        return Level(depth, 0, pairs, *self._window, False, not is_last)

    def whole(self, level: Level, search: Search) -> tuple[Level, Search]:
        """Where this rank sums its own rows, for all lanes."""
        return whole_level(self._lanes, level.depth, level.pairs, False), search._replace(
            histograms=self._whole
        )

    def reduce(self, level: Level, search: Search) -> None:
        """Give the window its sums over all ranks."""
        own, ranks = search.histograms[: level.built], self._comm.size
        packed = self._packed[: ranks * own.size].reshape(ranks, *own.shape)
        self._device.pack_stripes(self._whole[: level.built], self._first_cells, packed)
        self._comm.reduce_scatter(packed, own)

    def take_root(self, search: Search) -> None:
        """Give the window its part of the root's sums, which are over all ranks already."""
        own = self._whole[0, self._own_cells]
        search.histograms[0, : len(own)] = own

    def agree(self, level: Level, search: Search) -> None:
        """Give each node the best of all ranks' splits."""
        nodes, comm = 2 * level.pairs, self._comm
        ranks, winners = search.best_ranks[:nodes], _in_words(search.winners[:nodes])
        offers = self._offers[: comm.size * nodes * self._offer_words].reshape(comm.size, -1)
        offers[comm.rank, :nodes], offers[comm.rank, nodes:] = ranks, winners.ravel()
        comm.gather_in_place(offers)
        self._device.pick_offers(offers, ranks, winners)


def _in_words(records: Array) -> Array:
    return records.view(np.int64).reshape(len(records), -1)
