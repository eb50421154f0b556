"""Telling what the caller or Dask holds anyway. It costs a rank no memory, so the disk would save none."""

import mmap
from collections.abc import Iterable
from typing import Any

from gpuboost.data.sparse import is_sparse


class Lent(tuple[Any, ...]):
    """A partition's pieces, of which those at `positions` are held by someone else too."""

    positions: frozenset[int] = frozenset()


def marked(partition: Any, held: Iterable[Any]) -> Any:
    """Notes which of a partition's pieces are among `held`, or views of one."""
    if not isinstance(partition, tuple):
        return partition
    owners = {id(owner_of(one)) for value in held for one in (value if type(value) is tuple else [value])}
    pieces = Lent(partition)
    pieces.positions = frozenset(at for at, piece in enumerate(pieces) if id(owner_of(piece)) in owners)
    return pieces


def is_lent(pieces: Any, position: int) -> bool:
    is_marked = isinstance(pieces, Lent) and position in pieces.positions
    return is_marked or isinstance(owner_of(pieces[position]), mmap.mmap)


def owner_of(value: Any) -> Any:
    """The object whose memory an array is a view of. Anything else is its own."""
    if is_sparse(value):
        return value
    while hasattr(type(value), "strides") and getattr(value, "base", None) is not None:
        value = value.base
    return value
