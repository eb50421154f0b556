"""Blending: chooses weights for the candidates, and joins weighted models into one ensemble.

It averages margins and not predictions, since only that is again a sum of trees.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpuboost.engine.tree_batches import join_trees
from gpuboost.model.derived import union
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.trees import Trees

_STEPS = 10  # No weight is below one part in so many, since a lighter model would not repay its trees.


def choose_weights(
    margins: Sequence[np.ndarray], cost: Callable[[np.ndarray], float], sizes: Sequence[int], max_size: float
) -> np.ndarray:
    """Return a weight for each candidate, by greedy selection with replacement (Caruana and others, 2004).

    The `sizes` of those with any weight add up to `max_size` at most. Each alone must be within it.
    """
    picks, total = np.zeros(len(margins), np.int64), np.zeros_like(margins[0])
    best: tuple[float, np.ndarray] | None = None
    for step in range(1, _STEPS + 1):
        room = max_size - np.dot(picks > 0, sizes)
        allowed = [index for index, size in enumerate(sizes) if picks[index] or size <= room]
        found, index = min((cost((total + margins[index]) / np.float32(step)), index) for index in allowed)
        picks[index] += 1
        total += margins[index]
        if best is None or found < best[0]:
            best = found, picks / step
    assert best is not None
    return best[1]


def weighted_mean(members: Sequence[tuple[float, Ensemble]], uses_base_score: bool) -> Ensemble:
    """Return the ensemble whose margin is the weighted mean of the members'. The weights add up to 1."""
    first, derived = members[0][1], union([ensemble.derived for _, ensemble in members])
    link, parts = first.objective.link, []
    for weight, ensemble in members:
        trees = ensemble.derived.renumber(ensemble.trees, derived)
        offsets = link.base_margin(ensemble.base_score) - link.base_margin(first.base_score)
        values = trees.value + _in_first_round(ensemble, offsets) if uses_base_score else trees.value
        parts.append(_scaled(replace(trees, value=values), weight))
    return replace(first, trees=join_trees(parts), derived=derived)


def _in_first_round(ensemble: Ensemble, by_output: np.ndarray) -> np.ndarray:
    """Return for each node what it must add, so that the trees together add `by_output`."""
    by_tree = np.zeros((len(ensemble.trees), *ensemble.trees.value.shape[1:]), np.float32)
    by_tree[: ensemble.trees_per_round : ensemble.parallel_trees] = by_output
    return np.repeat(by_tree, np.diff(ensemble.trees.starts), axis=0)


def _scaled(trees: Trees, weight: float) -> Trees:
    """Gains are scaled too, so that a member counts in importances as it does in predictions."""
    return replace(trees, value=trees.value * np.float32(weight), gain=trees.gain * np.float32(weight))
