"""What the trees say of themselves: importances, and a table of their nodes."""

from typing import TYPE_CHECKING, Any

import numpy as np

from gpuboost.checks import one_of
from gpuboost.data.columns import Category
from gpuboost.model.contents import Contents
from gpuboost.model.trees import LEAF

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
