"""A rank's rows as float32, each knowing its place among the rows of all ranks."""

from copy import copy
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpuboost.data.keeping import Kept
from gpuboost.data.slabs import stored_entries
from gpuboost.data.sparse import Sparse
from gpuboost.runtime.arrays import Array, namespace_of


class Shape(NamedTuple):
    """What is known of a block without reading it."""

    rows: int
    xp: ModuleType
    entries: int | None


class Block:
    """`stored`, `label`, `weight` and `base_margin` may read from disk at each access."""

    def __init__(
        self,
        first_row: int,
        stored: Array | Sparse | Kept[Array | Sparse],
        label: Array | Kept[Array],
        weight: Array | Kept[Array] | None,
        base_margin: Array | Kept[Array] | None = None,
        group_starts: np.ndarray | None = None,
        shape: Shape | None = None,
    ) -> None:
        self.first_row = first_row  # Among the rows of all ranks, in the data's own order.
        self.group_starts = group_starts  # On the host: the rows of it at which a query group begins.
        self._stored, self._label, self._weight, self._base_margin = stored, label, weight, base_margin
        # `entries` are those that are stored, if it is sparse.
        self.rows, self.xp, self.entries = shape or shape_of(self.stored)

    @property
    def stored(self) -> Array | Sparse:
        """`[rows, features]`"""
        return _got(self._stored)

    @property
    def label(self) -> Array:
        """`[columns, rows]`; a lone column may be 1-D."""
        return _got(self._label)

    @property
    def weight(self) -> Array | None:
        return _got(self._weight)

    @property
    def base_margin(self) -> Array | None:
        """`[columns, rows]`"""
        return _got(self._base_margin)

    def holding(self, stored: Array) -> "Block":
        """With the same features in another place."""
        moved = copy(self)
        moved._stored, moved.xp = stored, namespace_of(stored)
        return moved


def _got(held: Any) -> Any:
    return held() if callable(held) else held


def shape_of(stored: Array | Sparse) -> Shape:
    if isinstance(stored, Sparse):
        return Shape(stored.rows, stored.xp, stored_entries(stored))
    return Shape(len(stored), namespace_of(stored), None)


@dataclass(frozen=True)
class Rows:
    """This rank's share of a data set."""

    blocks: list[Block]  # By `first_row`. A query group is whole, but may span several.
    total_rows: int
    is_weighted: bool
    label_columns: int = 1
    margin_columns: int = 0  # 0 without a base margin.

    @property
    def own_rows(self) -> int:
        return sum(block.rows for block in self.blocks)
