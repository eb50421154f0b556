"""Reading of the trees in XGBoost's model document, in the layouts of version 1.0 and later."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from gpuboost.model.io.xgboost_writer import DELETED
from gpuboost.model.trees import LEAF, LOWEST_VALUE, Trees, require


def has_vector_leaves(trees: Sequence[Any], outputs: int) -> bool:
    """Return whether the document's trees have vector leaves. Either all or none must have them."""
    sizes = {max(int(tree["tree_param"]["size_leaf_vector"]), 1) for tree in trees}  # It was once 0.
    require(sizes <= {1, outputs}, "its leaves do not have a value for each output")
    require(
        len(sizes) <= 1,
        "only some of its trees have vector leaves. Train all rounds with the same multi_strategy",
    )
    return max(sizes, default=1) > 1


def read_trees(trees: Sequence[Any], weights: Any, leaf_size: int = 1) -> Trees:
    """Join the document's trees into flat arrays. DART's `weights`, if any, go into the leaves.

    `leaf_size` is the number of values in a leaf.
    """
    sizes = [int(tree["tree_param"]["num_nodes"]) for tree in trees]
    require([tree["id"] for tree in trees] == list(range(len(trees))), "its trees are out of order")
    require(
        leaf_size == 1 or all("leaf_weights" in tree for tree in trees),
        "its vector leaves are in the layout of XGBoost 3.1 and earlier, which lacks gains and covers. "
        "Train it with XGBoost 3.2 or later",
    )
    trees = [_in_current_layout(tree) for tree in trees]

    def joined(key: str, dtype: type, width: int = 1) -> np.ndarray:
        lengths = [size * width for size in sizes]
        require([len(tree[key]) for tree in trees] == lengths, f"a tree's {key} has the wrong length")
        return np.concatenate([np.empty(0, dtype), *(read_array(tree[key], dtype) for tree in trees)])

    left, feature = joined("left_children", np.int32), joined("split_indices", np.int32)
    conditions, is_leaf = joined("split_conditions", np.float32), left == LEAF
    is_categorical = joined("split_type", np.int32) != 0
    category_counts = np.zeros(len(left), np.int64)
    category_counts[is_categorical] = [size for tree in trees for size in _set_sizes(tree)]
    categories = np.concatenate(
        [np.empty(0, np.int32), *(read_array(t["categories"], np.int32) for t in trees)]
    )
    # Pruning leaves a node's old split behind.
    categories = categories[np.repeat(~is_leaf, category_counts)]
    category_counts[is_leaf] = 0
    right, value = joined("right_children", np.int32), joined("base_weights", np.float32, leaf_size)
    value = value.reshape(-1, leaf_size)
    if leaf_size == 1:
        value[is_leaf, 0] = conditions[is_leaf]
    elif trees:
        value[is_leaf] = np.concatenate([_leaf_vectors(tree, leaf_size) for tree in trees])
        right[is_leaf] = LEAF
    with np.errstate(over="ignore", invalid="ignore"):  # What overflows is refused as not finite.
        value *= np.repeat(_tree_weights(weights, len(trees)), sizes)[:, None]
    return Trees(
        starts=np.cumulative_sum(sizes, dtype=np.int64, include_initial=True),
        left=left,
        right=right,
        feature=np.where(is_leaf & (feature == DELETED), 0, feature),
        # XGBoost splits off missing values at an infinite threshold.
        threshold=np.where(is_leaf | is_categorical, 0, conditions.clip(LOWEST_VALUE, -LOWEST_VALUE)),
        missing_left=(joined("default_left", np.int32) != 0) & ~is_leaf,
        value=value if leaf_size > 1 else value.ravel(),
        gain=joined("loss_changes", np.float32),
        cover=joined("sum_hessian", np.float32),
        category_starts=np.cumulative_sum(category_counts, include_initial=True),
        categories=categories,
    )


def read_array(items: Any, dtype: type) -> np.ndarray:
    """Convert a JSON list or a UBJSON typed array, and refuse items of another kind."""
    if isinstance(items, np.ndarray):
        if np.can_cast(items.dtype, dtype):
            return items.astype(dtype)
        items = items.tolist()
    # NumPy would parse text, and cut 1.5 down to a child's number.
    allowed = {int, float} if dtype is np.float32 else {int}
    require(type(items) is list and set(map(type, items)) <= allowed, "a list of numbers is malformed")
    with np.errstate(over="ignore"):  # What overflows is refused as not finite.
        return np.array(items, dtype)


def read_integers(items: Any) -> list[int]:
    """Convert a JSON list or a UBJSON typed array to a list of integers."""
    return read_array(items, np.int64).tolist()


def _in_current_layout(tree: Any) -> Any:
    """Upgrade a tree of an early version, which had no categories and wrote flags as booleans."""
    flags = tree["default_left"]
    if type(flags) is list and flags and type(flags[0]) is bool:
        tree = tree | {"default_left": [int(flag) if type(flag) is bool else flag for flag in flags]}
    keys = ("categories", "categories_nodes", "categories_segments", "categories_sizes")
    absent: dict[str, list[int]] = {key: [] for key in keys}
    return absent | ({} if "split_type" in tree else {"split_type": [0] * len(flags)}) | tree


def _leaf_vectors(tree: Any, leaf_size: int) -> np.ndarray:
    """Return the values of a tree's leaves, in the nodes' order. A leaf's right child says where they are."""
    is_leaf = read_array(tree["left_children"], np.int32) == LEAF
    places = read_array(tree["right_children"], np.int32)[is_leaf]
    weights = read_array(tree["leaf_weights"], np.float32)
    require(len(weights) == len(places) * leaf_size, "a tree's leaf_weights has the wrong length")
    require(np.sort(places) == np.arange(len(places)), "a tree's leaves and leaf_weights disagree")
    return weights.reshape(-1, leaf_size)[places]


def _set_sizes(tree: Any) -> list[int]:
    nodes = np.flatnonzero(read_array(tree["split_type"], np.int32)).tolist()
    sizes = read_integers(tree["categories_sizes"])
    bounds = [0, *accumulate(sizes)]
    # Sets that overlapped could make a small file fill the memory.
    require(
        read_integers(tree["categories_nodes"]) == nodes
        and read_integers(tree["categories_segments"]) == bounds[:-1]
        and min(sizes, default=1) > 0
        and (len(sizes), bounds[-1]) == (len(nodes), len(tree["categories"])),
        "a tree's categories disagree",
    )
    return sizes


def _tree_weights(stored: Any, trees: int) -> np.ndarray:
    weights = read_array(stored, np.float32)
    require(len(weights) <= trees, "it has more weights than trees")
    return np.pad(weights, (0, trees - len(weights)), constant_values=1)


def are_integers(items: Any) -> bool:
    """Return whether `items` is a list of integers that fit int64."""
    return are_all(items, int) and all(-(2**63) <= item < 2**63 for item in items)


def are_all(items: Any, kind: type) -> bool:
    """Return whether `items` is a list whose items all have exactly this type."""
    if kind is str:
        "".join(item for item in items if type(item) is str).encode()  # JSON can spell what UTF-8 cannot.
    return type(items) is list and all(type(item) is kind for item in items)
