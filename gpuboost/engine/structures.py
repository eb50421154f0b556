"""The memory that kernels share. `cuda/structures.cuh` spells out the same layouts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuboost.runtime.arrays import Array

# `gradient` and `hessian` are sums in fixed point. `slot` says which histogram is the node's.
NODE = np.dtype(
    [("gradient", "i8"), ("hessian", "i8"), ("gain", "f4"), ("value", "f4"), ("cover", "f4"), ("slot", "i4")]
)
# All that routing a row needs, in one load. `left` is 0 in a leaf; the right child follows the left.
# In a numeric lane, `bin` is the first that goes right.
RULE = np.dtype([("left", "i4"), ("lane", "u2"), ("bin", "u1"), ("flags", "u1")])
MISSING_LEFT, CATEGORICAL, BUILDS_RIGHT = 1, 2, 4
# A bit for each bin of a categorical lane, set if it goes right.
MASK_WORDS = 8
# A lane's best split of a node. `gradient` and `hessian` are the left child's.
CANDIDATE = np.dtype(
    [
        ("gradient", "i8"),
        ("hessian", "i8"),
        ("gain", "f8"),
        ("bin", "i4"),
        ("flags", "i4"),
        ("mask", "u4", MASK_WORDS),
    ]
)
# A candidate's rank is its gain's bits with the lowest of them replaced by the lane's, inverted.
# So one integer maximum finds the best, and the first lane wins a tie.
LANE_BITS = 16
# A gain below this share of the node's own score is rounding error.
GAIN_NOISE = 2.0**-40


class Tree(NamedTuple):
    """Nodes are numbered level by level, with no gaps."""

    nodes: Array  # NODE [capacity]
    rules: Array  # RULE [capacity]
    masks: Array  # uint32 [capacity, MASK_WORDS]
    level_starts: Array  # int32 [max_depth + 2]


class Level(NamedTuple):
    """The nodes at one depth, as sibling pairs; the root counts as a pair.

    Rows are summed for the lighter node of each pair, into slot `first_slot + pair`. Its sibling's
    histogram is a subtraction, done in place in the parent's slot.
    """

    depth: int
    pairs: int  # At most this many.
    first_slot: int
    next_pairs: int
    next_first_slot: int


class Search(NamedTuple):
    """Where a level's splits are found."""

    histograms: Array  # int64 [slots, cells, 2]
    candidates: Array  # CANDIDATE [nodes of a level, lanes]
    best_ranks: Array  # int64 [nodes of a level]; 0 for no split, and between levels
    units: Array  # float64 [2]: what 1 stands for in a gradient and in a hessian sum


class SplitParams(NamedTuple):
    eta: float
    reg_lambda: float
    reg_alpha: float
    gamma: float
    min_child_weight: float
    max_cat_threshold: int


@dataclass(frozen=True)
class TreeShape:
    """Bounds on a tree's size. They are the same on every rank."""

    max_depth: int
    total_rows: int

    def pairs(self, depth: int) -> int:
        return max(1, min(2**depth, self.total_rows) // 2)

    def level(self, depth: int) -> Level:
        first_slot = sum(self.pairs(above) for above in range(depth))
        return Level(
            depth, self.pairs(depth), first_slot, self.pairs(depth + 1), first_slot + self.pairs(depth)
        )

    @property
    def slots(self) -> int:
        return self.level(self.max_depth).first_slot

    @property
    def nodes(self) -> int:
        return 2 * self.level(self.max_depth).next_first_slot - 1

    @property
    def widest_split_level(self) -> int:
        return 2 * self.pairs(self.max_depth - 1)

    @property
    def position_type(self) -> type:
        """Every level reads and writes each row's node number, so it is kept short."""
        return np.uint16 if self.nodes <= 2**16 else np.uint32
