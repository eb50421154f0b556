"""The reverse of `assembly.py`, for trees that must be walked again on the bins that they grew on."""

import numpy as np

from gpuboost.data.lanes import BINS, FIRST_CATEGORY_BIN, PER_LANE, Lanes
from gpuboost.data.quantiles import order_key
from gpuboost.engine.structures import CATEGORICAL, MASK_WORDS, MISSING_LEFT, NODE, RULE, Tree
from gpuboost.model.trees import LEAF, LOWEST_VALUE, Trees


def disassemble(trees: Trees, lanes: Lanes) -> list[Tree]:
    nodes, rules = np.zeros(len(trees.left), NODE), _rules(trees, lanes)
    nodes["value"] = trees.value
    words, no_levels = MASK_WORDS * lanes.most_for_categories, np.zeros(2, np.int32)
    spans = map(slice, trees.starts[:-1], trees.starts[1:])
    return [
        Tree(nodes[own], rules[own], _masks(trees, own, rules[own], words), no_levels, words) for own in spans
    ]


def _rules(trees: Trees, lanes: Lanes) -> np.ndarray:
    rules, is_categorical = np.zeros(len(trees.left), RULE), np.diff(trees.category_starts) > 0
    rules["left"] = np.maximum(trees.left, 0)
    rules["flags"] = trees.missing_left * MISSING_LEFT + is_categorical * CATEGORICAL
    rules["lane"], rules["bin"] = np.searchsorted(lanes.feature, trees.feature), 1
    at_cut = (trees.left != LEAF) & ~is_categorical & (trees.threshold > LOWEST_VALUE)
    lane, cut = np.nonzero(~np.isnan(lanes.cuts))
    all_keys = _keys(lanes.feature[lane], lanes.cuts[lane, cut])
    found = np.searchsorted(all_keys, _keys(trees.feature[at_cut], trees.threshold[at_cut]))
    rules["lane"][at_cut], rules["bin"][at_cut] = lane[found], cut[found] + 2
    return rules


def _keys(features: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    return (features.astype(np.int64) << 32) + order_key(cuts)


def _masks(trees: Trees, own: slice, rules: np.ndarray, words: int) -> np.ndarray:
    starts = trees.category_starts[own.start : own.stop + 1]
    goes_right = (np.arange(32 * words) >= rules["bin"][:, None]) & (np.diff(starts) == 0)[:, None]
    lane, category = np.divmod(trees.categories[starts[0] : starts[-1]], PER_LANE)
    goes_right[
        np.repeat(np.arange(len(rules)), np.diff(starts)), lane * BINS + FIRST_CATEGORY_BIN + category
    ] = True
    goes_right[:, 0] = ~trees.missing_left[own]
    return np.packbits(goes_right, axis=1, bitorder="little").view(np.uint32)
