"""Which rank takes which partition."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

# Rows leave their holder only if it would otherwise carry this many times the mean load.
_TOLERATED_LOAD = 1.5


@dataclass(frozen=True)
class Piece:
    weight: float = 1  # Its bytes where they are known; lazy partitions count alike.
    held: Mapping[int, float] = field(default_factory=dict)  # Bytes that are already on a rank, by rank.


def place(pieces: Sequence[Piece], n_ranks: int) -> list[list[int]]:
    """Each rank's partition indexes, rising."""
    shares: list[list[int]] = [[] for _ in range(n_ranks)]
    loads = [0.0] * n_ranks
    # Those with a home first, then the heaviest, so that the rest can fill the gaps.
    for index in sorted(range(len(pieces)), key=lambda i: (not pieces[i].held, -pieces[i].weight)):
        piece = pieces[index]
        rank = min(range(n_ranks), key=lambda rank: (-piece.held.get(rank, 0), loads[rank]))
        shares[rank].append(index)
        loads[rank] += piece.weight
    if max(loads) > _TOLERATED_LOAD * sum(loads) / n_ranks:
        while _move_one(pieces, shares, loads):
            pass
    return [sorted(share) for share in shares]


def _move_one(pieces: Sequence[Piece], shares: list[list[int]], loads: list[float]) -> bool:
    """Move a partition from the fullest rank to the emptiest, if that is worth its bytes."""
    fullest, emptiest = loads.index(max(loads)), loads.index(min(loads))
    gap = loads[fullest] - loads[emptiest]
    index = next((i for i in shares[fullest] if 0 < _TOLERATED_LOAD * pieces[i].weight <= gap), None)
    if index is None:
        return False
    shares[fullest].remove(index)
    shares[emptiest].append(index)
    loads[fullest] -= pieces[index].weight
    loads[emptiest] += pieces[index].weight
    return True
