"""Moves rows down a tree, and lists them by node with a counting sort."""

from typing import Any

import numpy as np

from gpuboost.engine.structures import Level, Tree
from gpuboost.runtime.threads import kernel


@kernel
def move_down(
    by_lane: np.ndarray,
    tree: Tree,
    level: Level,
    positions: np.ndarray,
    counts: np.ndarray,
    begin: int,
    end: int,
) -> None:
    """`counts[0]` counts the rows that stay in a leaf, and `counts[1:]` those of the next level's nodes."""
    rules, masks, before_children = tree.rules, tree.masks, tree.level_starts[level.depth + 1] - 1
    for row in range(begin, end):
        node = positions[row] if level.depth else np.int32(0)
        if rules[node].left:
            node = _child(rules, masks, node, by_lane[rules[node].lane, row])
        positions[row] = node
        counts[max(node - before_children, 0)] += 1


@kernel
def plan_spans(tree: Tree, level: Level, counts: np.ndarray, buckets: int, spans: np.ndarray) -> None:
    """Turn each thread's `counts` into where it lists its rows, and note the built nodes' spans."""
    place, before_children = 0, tree.level_starts[level.depth + 1] - 1
    for bucket in range(buckets):
        start = place
        for thread in range(len(counts)):
            place, counts[thread, bucket] = place + counts[thread, bucket], place
        slot = tree.nodes[before_children + bucket].slot
        if bucket and slot >= level.next_first_slot:
            spans[slot, 0], spans[slot, 1] = start, place


@kernel
def list_rows(
    positions: np.ndarray, first_child: int, listed_rows: np.ndarray, places: np.ndarray, begin: int, end: int
) -> None:
    for row in range(begin, end):
        bucket = max(positions[row] - first_child + 1, 0)
        listed_rows[places[bucket]] = row
        places[bucket] += 1


@kernel
def add_leaves(
    by_lane: np.ndarray, tree: Tree, positions: np.ndarray, margins: np.ndarray, begin: int, end: int
) -> None:
    """With no `positions`, rows start at the root."""
    nodes, rules, masks = tree.nodes, tree.rules, tree.masks
    for row in range(begin, end):
        node = positions[row] if len(positions) else np.int32(0)
        while rules[node].left:
            node = _child(rules, masks, node, by_lane[rules[node].lane, row])
        margins[row] += nodes[node].value


@kernel
def _child(rules: np.ndarray, masks: np.ndarray, node: Any, found: int) -> np.int32:
    return np.int32(rules[node].left + (masks[node, found >> 5] >> (found & 31) & 1))
