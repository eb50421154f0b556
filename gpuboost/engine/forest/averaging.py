"""Makes grown trees into a model whose sum is their mean."""

from dataclasses import replace

import numpy as np

from gpuboost.model.ensemble import FOREST_OBJECTIVE, Ensemble
from gpuboost.model.trees import BY_NODE, Trees
from gpuboost.runtime.threads import Threads, available_cores


def averaged(trees: Trees, outputs: int) -> Ensemble:
    """One round of parallel trees, which is how XGBoost stores its own forests."""
    count = len(trees) // outputs
    if outputs > 1:
        trees = _reordered(trees, np.arange(len(trees)).reshape(count, outputs).T.ravel())
    trees = replace(trees, value=_divided(trees.value, count))
    return Ensemble(trees, FOREST_OBJECTIVE, np.zeros(outputs, np.float32), parallel_trees=count)


def _divided(values: np.ndarray, count: int) -> np.ndarray:
    def divide(begin: int, end: int) -> None:
        np.divide(values[begin:end], np.float32(count), out=quotients[begin:end])

    quotients = np.empty_like(values)
    Threads(available_cores()).over(len(values), 1, divide)
    return quotients


def _reordered(trees: Trees, order: np.ndarray) -> Trees:
    def joined(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return np.concatenate([values[starts[tree] : starts[tree + 1]] for tree in order])

    return Trees(
        starts=np.cumulative_sum(np.diff(trees.starts)[order], include_initial=True),
        category_starts=np.cumulative_sum(
            joined(np.diff(trees.category_starts), trees.starts), include_initial=True
        ),
        categories=joined(trees.categories, trees.category_starts[trees.starts]),
        **{name: joined(getattr(trees, name), trees.starts) for name in BY_NODE},
    )
