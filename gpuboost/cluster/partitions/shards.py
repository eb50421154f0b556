"""Dividing the rows of files, or of the client's memory, among ranks."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

from gpuboost.data.io.splits import FileSplit

S = TypeVar("S", bound=FileSplit)


def shard_bounds(rows: int, capacities: Sequence[int]) -> list[tuple[int, int]]:
    """Return each rank's first row and the row after its last, in proportion to the capacities."""
    total = sum(capacities)
    return list(pairwise(rows * before // total for before in accumulate(capacities, initial=0)))


def shard_splits(splits: Sequence[S], capacities: Sequence[int]) -> tuple[list[S], list[int]]:
    """Return the same rows in splits that each lie within one rank's shard, and each split's rank."""
    edges: list[int] = list(accumulate((split.rows for split in splits), initial=0))
    if not edges[-1]:
        return list(splits), [0] * len(splits)
    ends: list[int] = [end for _, end in shard_bounds(edges[-1], capacities)]
    sharded, ranks = [], []
    for begin, end in pairwise(sorted({*edges, *ends})):
        index = bisect_right(edges, begin) - 1
        sharded.append(splits[index].slice(begin - edges[index], end - edges[index]))
        ranks.append(bisect_right(ends, begin))
    return sharded, ranks
