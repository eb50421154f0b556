"""Converts between grown trees, which refer to columns and bins, and a model's features and thresholds."""

from collections.abc import Sequence

import numpy as np

from gpuboost.data.binning.bin_columns import NUMERIC, BinColumns
from gpuboost.data.sort_keys import order_key
from gpuboost.engine.tree.vector_leaves import node_type
from gpuboost.kernels.layouts import BINS, FIRST_CATEGORY_BIN, VALUES_PER_COLUMN
from gpuboost.kernels.structs import CATEGORICAL, MASK_WORDS, MISSING_LEFT, SPLIT_CONDITION, Tree
from gpuboost.model.trees import LEAF, LOWEST_VALUE, Trees


def export_trees(grown: Sequence[Tree], bin_columns: BinColumns, leaf_size: int = 1) -> Trees:
    """Convert grown trees, whose leaves hold `leaf_size` values, to the model's form."""
    # Deep trees have millions of nodes, and fresh memory is slow. So fields are copied once, then edited.
    nodes = [np.empty(0, node_type(leaf_size)), *(tree.nodes for tree in grown)]
    conditions = [np.empty(0, SPLIT_CONDITION), *(tree.conditions for tree in grown)]
    value, gain, cover = _joined_fields(nodes, "value", "gain", "cover")
    left, column, first_right_bin, flags = _joined_fields(conditions, "left", "column", "bin", "flags")
    is_split = left > 0
    column *= is_split
    flags *= is_split
    is_categorical = flags & CATEGORICAL > 0
    np.putmask(left, ~is_split, LEAF)
    feature = bin_columns.model_feature[column]
    feature *= is_split
    # Bin 1 starts below every value, bin 2 at the first cut.
    threshold = bin_columns.cuts[column, first_right_bin - 2]
    np.putmask(threshold, first_right_bin < 2, LOWEST_VALUE)
    np.putmask(threshold, ~is_split | is_categorical, 0)

    starts = np.cumulative_sum([len(tree.nodes) for tree in grown], dtype=np.int64, include_initial=True)
    category_starts, categories = np.zeros(len(left) + 1, np.int64), np.empty(0, np.int32)
    if is_categorical.any():
        by_tree = zip(grown, np.split(is_categorical, starts[1:-1]), strict=True)
        masks = np.concatenate([tree.masks[has_set] for tree, has_set in by_tree]).view(np.uint8)
        masks = masks.reshape(-1, bin_columns.max_per_categorical, 4 * MASK_WORDS)
        split, categories = _listed_categories(masks, column[is_categorical], bin_columns)
        category_starts[1:][is_categorical] = np.bincount(split, minlength=len(masks))
        category_starts.cumsum(out=category_starts)
    return Trees(
        starts=starts,
        left=left,
        right=left + is_split,
        feature=feature,
        threshold=threshold,
        missing_left=flags & MISSING_LEFT > 0,
        value=value,
        gain=np.minimum(gain, -LOWEST_VALUE, out=gain),
        cover=np.minimum(cover, -LOWEST_VALUE, out=cover),
        category_starts=category_starts,
        categories=categories.astype(np.int32),
    )


def _joined_fields(records: Sequence[np.ndarray], *fields: str) -> list[np.ndarray]:
    return [np.concatenate([array[field] for array in records]) for field in fields]


def _listed_categories(
    masks: np.ndarray, first_bin_columns: np.ndarray, bin_columns: BinColumns
) -> tuple[np.ndarray, np.ndarray]:
    """Return each category that goes right, with its split. A mask holds leftovers past its feature's
    columns.
    """
    categorical_columns = np.bincount(bin_columns.feature[bin_columns.first_category != NUMERIC])
    feature_columns = categorical_columns[bin_columns.feature[first_bin_columns]]
    split, column = np.nonzero((np.arange(masks.shape[1]) < feature_columns[:, None]) & masks.any(axis=2))
    part, category = np.nonzero(
        np.unpackbits(masks[split, column], axis=1, bitorder="little")[:, FIRST_CATEGORY_BIN:]
    )
    return split[part], column[part] * VALUES_PER_COLUMN + category


def import_trees(trees: Trees, bin_columns: BinColumns) -> list[Tree]:
    """Convert a model's trees back, so that they can be traversed on the bins that they were grown on."""
    leaf_size = trees.value.shape[1] if trees.has_vector_leaves else 1
    nodes, conditions = np.zeros(len(trees.left), node_type(leaf_size)), _split_conditions(trees, bin_columns)
    nodes["value"] = trees.value
    words, no_levels = MASK_WORDS * bin_columns.max_per_categorical, np.zeros(2, np.int32)
    spans = map(slice, trees.starts[:-1], trees.starts[1:])
    return [
        Tree(
            nodes=nodes[nodes_of_tree],
            conditions=conditions[nodes_of_tree],
            masks=_masks(trees, nodes_of_tree, conditions[nodes_of_tree], words),
            level_starts=no_levels,
            mask_words=words,
        )
        for nodes_of_tree in spans
    ]


def _split_conditions(trees: Trees, bin_columns: BinColumns) -> np.ndarray:
    conditions, is_categorical = (
        np.zeros(len(trees.left), SPLIT_CONDITION),
        np.diff(trees.category_starts) > 0,
    )
    conditions["left"] = np.maximum(trees.left, 0)
    conditions["flags"] = np.where(trees.missing_left, MISSING_LEFT, 0) | np.where(
        is_categorical, CATEGORICAL, 0
    )
    conditions["column"], conditions["bin"] = np.searchsorted(bin_columns.feature, trees.feature), 1
    at_cut = (trees.left != LEAF) & ~is_categorical & (trees.threshold > LOWEST_VALUE)
    column, cut = np.nonzero(~np.isnan(bin_columns.cuts))
    all_keys = _keys(bin_columns.model_feature[column], bin_columns.cuts[column, cut])
    order = np.argsort(all_keys)
    found = order[all_keys[order].searchsorted(_keys(trees.feature[at_cut], trees.threshold[at_cut]))]
    conditions["column"][at_cut], conditions["bin"][at_cut] = column[found], cut[found] + 2
    return conditions


def _keys(features: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    return (features.astype(np.int64) << 32) + order_key(cuts)


def _masks(trees: Trees, nodes_of_tree: slice, conditions: np.ndarray, words: int) -> np.ndarray:
    starts = trees.category_starts[nodes_of_tree.start : nodes_of_tree.stop + 1]
    goes_right = (np.arange(32 * words) >= conditions["bin"][:, None]) & (np.diff(starts) == 0)[:, None]
    column, category = np.divmod(trees.categories[starts[0] : starts[-1]], VALUES_PER_COLUMN)
    goes_right[
        np.repeat(np.arange(len(conditions)), np.diff(starts)), column * BINS + FIRST_CATEGORY_BIN + category
    ] = True
    goes_right[:, 0] = ~trees.missing_left[nodes_of_tree]
    return np.packbits(goes_right, axis=1, bitorder="little").view(np.uint32)
