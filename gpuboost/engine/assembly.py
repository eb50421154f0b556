"""Restates grown trees, which speak of lanes and bins, in features, thresholds and categories."""

from collections.abc import Sequence

import numpy as np

from gpuboost.data.lanes import FIRST_CATEGORY_BIN, PER_LANE, Lanes
from gpuboost.engine.structures import CATEGORICAL, MASK_WORDS, MISSING_LEFT, NODE, RULE, Tree
from gpuboost.model.trees import LEAF, LOWEST_VALUE, Trees


def assemble(grown: Sequence[Tree], lanes: Lanes) -> Trees:
    nodes = _joined([tree.nodes for tree in grown], NODE)
    rules = _joined([tree.rules for tree in grown], RULE)
    is_split = rules["left"] > 0
    is_categorical = is_split & (rules["flags"] & CATEGORICAL > 0)
    lane = np.where(is_split, rules["lane"], 0)
    # Bin 1 starts below every value, bin 2 at the first cut.
    cut = rules["bin"].astype(np.int64) - 2
    threshold = np.where(cut < 0, LOWEST_VALUE, lanes.cuts[lane, cut])

    category_starts, categories = np.zeros(len(nodes) + 1, np.int64), np.empty(0, np.int32)
    if is_categorical.any():
        masks = _joined([tree.masks for tree in grown], np.dtype(np.uint8))
        masks = masks.reshape(len(nodes), lanes.most_for_categories, 4 * MASK_WORDS)[is_categorical]
        split, categories = _listed_categories(masks, lane[is_categorical], lanes)
        category_starts[1:][is_categorical] = np.bincount(split, minlength=len(masks))
        category_starts = category_starts.cumsum()
    return Trees(
        starts=np.cumulative_sum([len(tree.nodes) for tree in grown], dtype=np.int64, include_initial=True),
        left=np.where(is_split, rules["left"], LEAF),
        right=np.where(is_split, rules["left"] + 1, LEAF),
        feature=np.where(is_split, lanes.feature[lane], 0),
        threshold=np.where(is_split & ~is_categorical, threshold, 0),
        missing_left=is_split & (rules["flags"] & MISSING_LEFT > 0),
        value=nodes["value"].copy(),
        gain=np.minimum(nodes["gain"], -LOWEST_VALUE),
        cover=np.minimum(nodes["cover"], -LOWEST_VALUE),
        category_starts=category_starts,
        categories=categories.astype(np.int32),
    )


def _listed_categories(
    masks: np.ndarray, first_lanes: np.ndarray, lanes: Lanes
) -> tuple[np.ndarray, np.ndarray]:
    """Each category that goes right, with its split. Past a feature's own lanes, a mask holds leftovers."""
    own_lanes = np.bincount(lanes.feature)[lanes.feature[first_lanes]]
    split, lane = np.nonzero((np.arange(masks.shape[1]) < own_lanes[:, None]) & masks.any(axis=2))
    part, category = np.nonzero(
        np.unpackbits(masks[split, lane], axis=1, bitorder="little")[:, FIRST_CATEGORY_BIN:]
    )
    return split[part], lane[part] * PER_LANE + category


def _joined(arrays: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    # np.concatenate compares the fields of every pair of record arrays, which takes longer than a small tree.
    return np.frombuffer(b"".join(array.tobytes() for array in arrays), dtype)
