"""The records that the boosting kernels take. `cuda/structs.cuh` declares the same layouts.

A column is a one-byte column of bins, of which most features have one. A histogram lists the bins of all
columns in turn. A slot is the place of one node's histogram in a level's buffer.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.runtime.arrays import Array

# `gradient` and `hessian` are sums in fixed point. A leaf's weight, which is its value before eta, is kept
# between `lower_bound` and `upper_bound`. `parent_slot` is where the parent's histogram lies, or `BUILT`.
NODE = np.dtype(
    [
        ("gradient", "i8"),
        ("hessian", "i8"),
        ("gain", "f4"),
        ("value", "f4"),
        ("cover", "f4"),
        ("lower_bound", "f4"),
        ("upper_bound", "f4"),
        ("parent", "i4"),
        ("parent_slot", "i8"),
    ]
)
BUILT = -1
HISTOGRAM_BIN_BYTES = 16  # A gradient and a hessian sum.
# All that partitioning a row needs, in one load. `left` is 0 in a leaf; the right child follows the left.
# In a numeric column, `bin` is the first that goes right. A categorical split names the first column of
# its feature.
SPLIT_CONDITION = np.dtype([("left", "i4"), ("column", "u2"), ("bin", "u1"), ("flags", "u1")])
MISSING_LEFT, CATEGORICAL, BUILDS_RIGHT = 1, 2, 4
# A bit for each bin of a categorical column, set if it goes right.
MASK_WORDS = 8
# A column's best split of a node. `gradient` and `hessian` are the left child's. A categorical feature's
# is in its first column, and each of its columns holds its own part of the mask.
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
# A split key is the gain's bits, with the lowest of them replaced by the inverted column number.
# So one integer maximum finds the best, and the first column wins a tie.
COLUMN_BITS = 16
# A gain below this fraction of the node's own score is rounding error.
GAIN_NOISE = 2.0**-40
# Sampling by gradient counts rows by their importance's exponent and first three bits of mantissa.
IMPORTANCE_BUCKETS = 2048


class Tree(NamedTuple):
    """A tree in terms of columns and bins. Its nodes are numbered level by level, with no gaps."""

    nodes: Array  # NODE [capacity]
    conditions: Array  # SPLIT_CONDITION [capacity]
    masks: Array  # uint32 [capacity, mask_words]
    level_starts: Array  # int32 [levels + 2]
    mask_words: int  # Enough for all columns of any categorical feature.


class Level(NamedTuple):
    """The nodes at one depth, or a batch of these nodes and of the columns.

    Nodes come in sibling pairs, and the root counts as a pair. The lighter node of each pair is *built*: its
    histogram is summed from its rows, into slot `pair`. Its sibling's histogram is the parent's minus that
    one, and is kept in slot `pairs + pair`. If the parents' histograms are gone, both nodes are built, and
    the slots follow the nodes.
    """

    depth: int
    first_pair: int
    pairs: int  # At most this many.
    first_column: int
    end_column: int
    first_bin: int
    total_bins: int
    builds_both: bool
    keep_histograms: bool  # Whether the next level will subtract from these.

    @property
    def built_by_pair(self) -> int:
        """How many of a pair's two histograms are summed from rows."""
        return 2 if self.builds_both else 1

    @property
    def built(self) -> int:
        """How many histograms are summed from rows."""
        return self.built_by_pair * self.pairs

    @property
    def slots(self) -> int:
        """How many histograms the level stores."""
        return 2 * self.pairs if self.builds_both or (self.keep_histograms and self.depth) else self.pairs


class SplitBuffers(NamedTuple):
    """The histograms and split candidates of a level, or of one batch of it."""

    histograms: Array  # int64 [slots, bins, 2]
    parents: Array  # Likewise, of the level above.
    candidates: Array  # CANDIDATE [nodes, columns]
    # CANDIDATE [nodes of the level, columns of a mask]: the best of its batches so far, or empty.
    best_splits: Array
    best_split_keys: Array  # int64 [nodes of the level]; 0 for no split, and between levels
    units: Array  # float64 [2]: what 1 stands for in a gradient and in a hessian sum
    eta: Array  # float64 [1]
    # float64 [1, or a sketch's outputs]: see `GradientNoise`. Read only past `max_plain_categories`.
    noise: Array


class AllowedFeatures(NamedTuple):
    """The features that a level may split on, and their constraints."""

    directions: Array  # int8 [features]: the sign of a monotone constraint
    categories: Array  # int32 [features]: how many each has
    categorical_columns: Array  # int32: the first of each categorical feature
    in_tree: Array  # uint8 [features]: the others need no histograms
    in_node: Array  # uint8 [nodes of a level, features], or one row for all
    node_step: int  # From one row of `in_node` to the next node's: the features, or 0.


class SplitParams(NamedTuple):
    """The parameters that score splits and set leaf values."""

    reg_lambda: float
    reg_alpha: float
    gamma: float
    min_child_weight: float
    max_delta_step: float  # The root's bounds.
    max_leaf_value: float  # Of a leaf, after eta. It has no say in which splits are made.
    is_bounded: bool  # Whether any node has bounds.
    max_cat_threshold: int
    max_cat_to_onehot: int
    max_plain_categories: int
    min_child_samples: int
    count_bits: int  # The low bits of a hessian sum that count its rows; 0 without `min_child_samples`.


class RoundState(NamedTuple):
    """The values that change from round to round. They are on the device, since a CUDA graph's arguments are
    fixed.
    """

    key: Array  # int64 [1]: a hash of the seed and the round
    eta: Array  # float64 [1]


class RandomStream(NamedTuple):
    """A counter-based stream of random numbers, any of which can be computed from its position."""

    key: Array  # `RoundState.key`.
    salt: int  # Tells the draws of one round apart.
