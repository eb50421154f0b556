"""Moves rows down a tree, and lists them by node with a counting sort."""

from typing import Any

import numpy as np

from gpuboost.data.lanes import BINS, OTHER_LANES_BIN
from gpuboost.engine.cpu.sparse import bin_at, foresee_bin
from gpuboost.engine.structures import BUILT, CATEGORICAL, MASK_WORDS, Level, Tree
from gpuboost.runtime.threads import inlined, kernel

_ROWS_AHEAD = 48


@kernel
def move_down(
    bins: Any,
    tree: Tree,
    depth: int,
    positions: np.ndarray,
    sampled: np.ndarray,
    counts: np.ndarray,
    begin: int,
    end: int,
) -> None:
    """`counts[1:]` counts the sampled rows of the next level's nodes, and `counts[0]` all others."""
    rules, masks, first_child = tree.rules, tree.masks, tree.level_starts[depth + 1]
    for row in range(begin, end):
        if depth:
            foresee_bin(bins, rules, positions, min(row + _ROWS_AHEAD, end - 1))
        node = positions[row] if depth else np.int32(0)
        if rules[node].left:
            node = _child(bins, rules, masks, node, row)
        positions[row] = node
        counts[_bucket(node - first_child, sampled, row)] += 1


@kernel
def plan_spans(tree: Tree, level: Level, counts: np.ndarray, buckets: int, spans: np.ndarray) -> None:
    """Turn each thread's `counts` into where it lists its rows, and note the built nodes' spans."""
    place, before_children = 0, tree.level_starts[level.depth] - 1
    for bucket in range(buckets):
        start = place
        for thread in range(len(counts)):
            place, counts[thread, bucket] = place + counts[thread, bucket], place
        if bucket and (level.builds_both or tree.nodes[before_children + bucket].parent_slot == BUILT):
            span = spans[bucket if level.builds_both else (bucket + 1) // 2]
            span[0], span[1] = start, place


@kernel
def list_rows(
    first_child: int,
    listed_rows: np.ndarray,
    positions: np.ndarray,
    sampled: np.ndarray,
    places: np.ndarray,
    begin: int,
    end: int,
) -> None:
    for row in range(begin, end):
        bucket = _bucket(positions[row] - first_child, sampled, row)
        listed_rows[places[bucket]] = row
        places[bucket] += 1


@kernel
def add_leaves(
    bins: Any,
    tree: Tree,
    positions: np.ndarray,
    scale: np.float32,
    margins: np.ndarray,
    begin: int,
    end: int,
) -> None:
    """With no `positions`, rows start at the root."""
    nodes, rules, masks = tree.nodes, tree.rules, tree.masks
    for row in range(begin, end):
        if len(positions):
            foresee_bin(bins, rules, positions, min(row + _ROWS_AHEAD, end - 1))
        node = positions[row] if len(positions) else np.int32(0)
        while rules[node].left:
            node = _child(bins, rules, masks, node, row)
        margins[row] += nodes[node].value * scale


@inlined
def _bucket(in_level: int, sampled: np.ndarray, row: int) -> int:
    return max(in_level + 1, 0) * (sampled[row] if len(sampled) else True)


@inlined
def _child(bins: Any, rules: np.ndarray, masks: np.ndarray, node: Any, row: int) -> np.int32:
    rule = rules[node]
    bit = np.int64(bin_at(bins, rule.lane, row))
    if masks.shape[1] > MASK_WORDS and rule.flags & CATEGORICAL:
        while bit % BINS == OTHER_LANES_BIN:
            bit += BINS - OTHER_LANES_BIN + bin_at(bins, rule.lane + bit // BINS + 1, row)
    return np.int32(rule.left + (masks[node, bit >> 5] >> (bit & 31) & 1))
