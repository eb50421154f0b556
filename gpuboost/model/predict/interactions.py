"""SHAP interaction values, from SHAP values under a condition.

The interaction of features i and j is half the difference between i's SHAP value when j is always known, and
when it never is. What is left of i's own SHAP value is its main effect, on the diagonal.
"""

import numpy as np

from gpuboost.model.ensemble import Ensemble
from gpuboost.model.predict.batches import Encoded, library_of, shape_of
from gpuboost.model.predict.shap import Condition, by_input, narrowed, of_dense_rows
from gpuboost.model.trees import LEAF, Trees
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cpu.threads import Threads


def interactions(
    ensemble: Ensemble, values: Encoded, rounds: range, threads: Threads, base_margin: Array | None
) -> Array:
    """Return float32 `[rows, outputs, features + 1, features + 1]`. Its lines add up to the contributions."""
    xp, (rows, features) = library_of(values), shape_of(values)
    if not rows:
        return xp.zeros((0, ensemble.outputs, features + 1, features + 1), np.float32)
    narrow, columns = narrowed(ensemble, values)
    trees, used = np.array(ensemble.trees_of(rounds), np.int64), columns.shape[1]
    main_effects = of_dense_rows(
        narrow, columns, trees, threads, narrow.starting_margins(columns, base_margin)
    )
    found = xp.zeros((*main_effects.shape, used + 1), np.float32)
    for feature in range(used):
        chosen = np.intersect1d(trees, _trees_with(narrow.trees, feature))
        known, unknown = (
            of_dense_rows(narrow, columns, chosen, threads, condition=Condition(feature, is_known))
            for is_known in (True, False)
        )
        found[..., feature, :used] = (known - unknown)[..., :used] * np.float32(0.5)
        main_effects -= found[..., feature, :]
    diagonal = xp.arange(used + 1)
    found[..., diagonal, diagonal] = main_effects
    return by_input(by_input(found, ensemble, features).swapaxes(-1, -2), ensemble, features)


def _trees_with(trees: Trees, feature: int) -> np.ndarray:
    """Return the trees that split on the feature, some of them several times."""
    nodes = np.flatnonzero((trees.feature == feature) & (trees.left != LEAF))
    return trees.starts.searchsorted(nodes, side="right") - 1
