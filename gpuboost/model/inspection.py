"""What the trees say of themselves: importances, and a table of their nodes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from gpuboost.checks import one_of
from gpuboost.data.columns import Category
from gpuboost.model.contents import Contents
from gpuboost.model.trees import LEAF
from gpuboost.runtime.arrays import Array, namespace_of

if TYPE_CHECKING:
    import pandas as pd

IMPORTANCES = ("gain", "cover", "weight", "total_gain", "total_cover")


def importance(contents: Contents, kind: str) -> dict[str, float]:
    one_of(*IMPORTANCES)("kind", kind)
    trees, names = contents.ensemble.trees, contents.schema.names
    is_split = trees.left != LEAF
    features = trees.feature[is_split]
    counts = np.bincount(features, minlength=len(names))
    scores: np.ndarray = counts
    if kind != "weight":
        amounts = trees.gain if kind.endswith("gain") else trees.cover
        totals = np.bincount(features, amounts[is_split], minlength=len(names))
        scores = totals if kind.startswith("total") else totals / np.maximum(counts, 1)
    return {names[feature]: float(scores[feature]) for feature in np.flatnonzero(counts)}


def categories_at(contents: Contents, node: int) -> list[Category]:
    """Those that go right; their codes, if they have no names."""
    trees = contents.ensemble.trees
    codes = trees.categories[trees.category_starts[node] : trees.category_starts[node + 1]].tolist()
    names = contents.schema.features[trees.feature[node]].categories
    return [names[code] for code in codes] if names else codes


def trees_to_dataframe(contents: Contents) -> "pd.DataFrame":
    import pandas as pd

    trees = contents.ensemble.trees
    is_split, is_categorical = trees.left != LEAF, trees.is_categorical
    tree = np.repeat(np.arange(len(trees)), np.diff(trees.starts))
    node, prefix = np.arange(len(tree)) - trees.roots, pd.Series(tree).astype("str") + "-"

    def ids(numbers: np.ndarray) -> Any:
        return (prefix + pd.Series(numbers).astype("str")).where(numbers != LEAF)

    sets = np.full(len(tree), None)
    for position in np.flatnonzero(is_categorical).tolist():
        sets[position] = categories_at(contents, position)
    columns = {
        "Tree": tree,
        "Target": contents.ensemble.output_of_trees[tree],
        "Node": node,
        "ID": ids(node),
        "Feature": np.where(is_split, np.array(contents.schema.names, object)[trees.feature], "Leaf"),
        "Split": np.where(is_split & ~is_categorical, trees.threshold, np.nan).astype(np.float64),
        "Yes": ids(np.where(is_categorical, trees.right, trees.left)),
        "No": ids(np.where(is_categorical, trees.left, trees.right)),
        "Missing": ids(np.where(trees.missing_left, trees.left, trees.right)),
        "Gain": np.where(is_split, trees.gain, trees.value).astype(np.float64),
        "Cover": trees.cover.astype(np.float64),
        "Category": sets,
    }
    return pd.DataFrame(columns)[~trees.is_pruned].reset_index(drop=True)


def impurity_importances(contents: Contents) -> np.ndarray:
    """A forest's, as scikit-learn has them: each tree that gains anything has the same say."""
    trees, count = contents.ensemble.trees, contents.ensemble.parallel_trees
    tree = np.repeat(np.arange(len(trees)) % count, np.diff(trees.starts))
    gains = np.where(trees.left == LEAF, 0, trees.gain)
    totals = np.bincount(tree, gains, minlength=count)
    shares = gains / np.where(totals > 0, totals, 1)[tree]
    scores = np.bincount(trees.feature, shares, minlength=len(contents.schema.features))
    return scores / (scores.sum() or 1)


def whole_leaves(leaves: Array, contents: Contents) -> Array:
    """From a forest's leaves in each output's copy of its trees, one number for each leaf of the tree itself.

    The copy for a class that is in a leaf reaches that leaf, as do all copies for targets.
    """
    xp, ensemble = namespace_of(leaves), contents.ensemble
    by_output = leaves.reshape(len(leaves), ensemble.outputs, -1)
    if not contents.classes:
        return by_output[:, 0].astype(np.int64)
    values = xp.asarray(ensemble.trees.value)[leaves + xp.asarray(ensemble.trees.starts[:-1])]
    first = (values > 0).reshape(by_output.shape).argmax(axis=1)
    return xp.take_along_axis(by_output, first[:, None], axis=1)[:, 0] * ensemble.outputs + first
