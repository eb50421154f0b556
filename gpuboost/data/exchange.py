"""Moves the rows of query groups that straddle ranks."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import Any

from gpuboost.collective import Communicator
from gpuboost.data.blocks import Block, shape_of
from gpuboost.data.keeping import Keeper, alone, size_of
from gpuboost.data.sparse import Sparse
from gpuboost.runtime.arrays import Array, to_host


def exchange_blocks(
    leaving: deque[tuple[int, Block]], keeper: Keeper, comm: Communicator
) -> tuple[list[Block], int]:
    """Send each to its rank, about a block's worth at a time. Returns those that came, and their bytes."""
    arrived, size = [], 0
    while any(comm.allgather(bool(leaving))):
        parcels: list[list[Any]] = [[] for _ in range(comm.size)]
        room = keeper.block_bytes() or math.inf
        while leaving and room > 0:
            rank, block = leaving.popleft()
            arrays = [_on_host(one) for one in (block.stored, block.label, block.weight, block.base_margin)]
            parcels[rank].append((block.first_row, arrays, block.group_starts))
            room -= _bytes_of(arrays)
        for first_row, arrays, starts in chain.from_iterable(comm.exchange(parcels)):
            size += _bytes_of(arrays)
            stored, label, weight, margin = (None if one is None else keeper.keep(one) for one in arrays)
            arrived.append(Block(first_row, stored, label, weight, margin, starts, shape_of(arrays[0])))
    return arrived, size


def _on_host(held: Array | Sparse | None) -> Array | Sparse | None:
    if isinstance(held, Sparse):
        held = alone(held)
        return Sparse(to_host(held.bounds), to_host(held.positions), to_host(held.entries), held.width)
    return None if held is None else to_host(held)


def _bytes_of(arrays: Sequence[Array | Sparse | None]) -> int:
    return sum(size_of(array) for array in arrays if array is not None)
