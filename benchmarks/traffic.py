"""What one tree asks of the links between GPUs. `tests/engine/test_traffic.py` holds the engine to it."""

from typing import NamedTuple

from gpuboost.data.lanes import Lanes
from gpuboost.engine.stripes import plan_stripes
from gpuboost.engine.structures import CELL_BYTES
from gpuboost.engine.workspace import most_pairs


class Collective(NamedTuple):
    kind: str
    size: int  # The bytes of the whole array: before scattering, or after gathering.


def collectives_of_tree(lanes: Lanes, depth: int, rows: int, gpus: int) -> list[Collective]:
    stripes, found = plan_stripes(lanes, depth, rows, gpus), []
    for level, pairs in enumerate(most_pairs(depth, rows)[:-1]):
        if stripes and level:
            found.append(Collective("reduce-scatter", gpus * pairs * stripes.cells * CELL_BYTES))
        else:
            found.append(Collective("all-reduce", pairs * lanes.cells * CELL_BYTES))
        if stripes:
            found.append(Collective("all-gather", gpus * 2 * pairs * stripes.offer_bytes))
    return found
