"""The records that the ranking kernels take. `cuda/ranking_structs.cuh` declares the same layouts.

A slot is a position in the sorted order of rows, and a place is a position within one group.
"""

from typing import NamedTuple

from gpuboost.runtime.arrays import Array

# What swapping a pair is worth.
PAIRWISE, NDCG, MAP = 0, 1, 2
MAX_COST = 100.0  # Of one pair, in `PositionBias.costs`.
ROC_TILE = 1024  # The slots that one block of a GPU sums.


class GroupLayout(NamedTuple):
    """The division of rows into query groups. Sorting moves a row to a slot within its group's range."""

    rows: int
    max_size: int
    starts: Array  # int64 [groups + 1]
    group_of: Array  # int32, by row or slot


class SortOrder(NamedTuple):
    """Each group's rows by descending score. Of equal scores, the earlier row comes first."""

    keys: Array  # int64, by slot: the high half rises as the score falls, and the low half is the row.
    rows: Array  # int32, by slot
    slots: Array  # int32, by row


class SwapDeltas(NamedTuple):
    """The tables for how much a group's metric changes when two of its rows swap. Unused ones are empty."""

    kind: int
    gains: Array  # float64, by row; they rise with the label.
    discounts: Array  # NDCG: float64, by place in a group.
    inverse_ideals: Array  # NDCG: float64, by group.
    hits: Array  # MAP: float64, by slot: the relevant rows down to here.
    reciprocals: Array  # MAP: float64, by slot: the sum of 1 / place over those.


class PairSampling(NamedTuple):
    """The way that pairs are formed.

    If `by_label` is empty, each row is paired with the top `partners` rows. Otherwise it draws that many rows
    at random from those with other labels.
    """

    partners: int
    divides_by_distance: int
    by_label: Array  # int32: the rows in the order of their labels.
    equal_from: Array  # int64: the range of `by_label` that shares each one's label.
    equal_to: Array
    positions: Array  # int64, by row, among all ranks' rows.


class PositionBias(NamedTuple):
    """The position bias of pairs among a group's first rows, by the input places of the better and the worse
    row.
    """

    places: int
    scale: float  # The units in a cost of 1.
    costs: Array  # int64 [places, places]: each pair adds its own, before its factor.
    factors: Array  # float64 [places, places]: multiplies what a pair is worth.


class LambdaSums(NamedTuple):
    """The sums of LambdaMART's derivatives over pairs, in fixed point, so that their order cannot matter."""

    scales: Array  # float64, by group: the units in 1.
    gradients: Array  # int64, by slot
    hessians: Array  # int64, by slot
    lambda_sums: Array  # int64, by group: the sum of its pairs' gradients.


class RocSums(NamedTuple):
    """The weights of the two classes in fixed point, and scratch space for their sums."""

    positive: Array  # int64, by row
    negative: Array  # int64, by row
    before_slots: Array  # int64 [rows + 1]
    before_tiles: Array  # int64 [rows // ROC_TILE + 1]
