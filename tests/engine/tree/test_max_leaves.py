import heapq

import numpy as np
import pytest

from gpuboost.engine.tree.max_leaves import LeafLimit
from gpuboost.kernels.structs import COLUMN_BITS
from tests.kernels import naive


def grown(device, seed, **params):
    values, bin_columns = naive.random_features(3000, 5, seed)
    gradients = naive.random_gradients(3000, seed)
    # No single split gains much from the first term, so children gain more than their parents.
    gradients[:, 0] += 3 * np.sign(values[:, 0] * values[:, 4]) + np.nan_to_num(values[:, 1]) * seed
    return naive.TreeFixture(device, values, bin_columns, gradients, min_child_weight=3, **params).grow()


def splits_by_path(tree, leaves, merit):
    """Splits the best leaf of `tree` again and again. A path is a string of l and r."""
    found, waiting = {}, [(0, 0, "")]
    while waiting and len(found) < leaves - 1:
        _, node, path = heapq.heappop(waiting)
        if left := tree.conditions["left"][node]:
            found[path] = (tree.conditions[["column", "bin", "flags"]][node].item(), tree.nodes["gain"][node])
            for side, child in zip("lr", (left, left + 1), strict=True):
                heapq.heappush(waiting, (-merit[child], child, path + side))
    return found


@pytest.mark.parametrize("policy", ["lossguide", "depthwise"])
@pytest.mark.parametrize(("seed", "depth"), [(0, 0), (1, 0), (2, 5)])
def test_a_limited_tree_is_what_splitting_one_leaf_at_a_time_gives(device, policy, seed, depth):
    whole = grown(device, seed, max_depth=depth)
    merit = whole.nodes["gain"] if policy == "lossguide" else np.zeros(len(whole.nodes))
    for leaves in (1, 2, 3, 7, 20, 100):
        tree = grown(device, seed, max_depth=depth, max_leaves=leaves, grow_policy=policy)
        assert len(tree.nodes) == min(2 * leaves - 1, len(whole.nodes))
        assert splits_by_path(tree, np.inf, tree.nodes["gain"]) == splits_by_path(whole, leaves, merit)
        assert not tree.nodes["gain"][tree.conditions["left"] == 0].any()


def split_one_at_a_time(priorities, lefts, splits):
    chosen, waiting = set(), [(-priorities[0], 0)]
    while waiting and waiting[0][0] and len(chosen) < splits:
        _, node = heapq.heappop(waiting)
        chosen.add(node)
        for child in (lefts[node], lefts[node] + 1) if node in lefts else ():
            heapq.heappush(waiting, (-priorities[child], child))
    return chosen


@pytest.mark.parametrize("by_gain", [True, False])
@pytest.mark.parametrize("distinct_gains", [2, 3, 10, 10**9])
def test_each_level_admits_what_a_heap_would_even_among_many_ties(by_gain, distinct_gains):
    rng = np.random.default_rng(distinct_gains)
    for leaves in rng.integers(1, 80, 200).tolist():
        limit, priorities, lefts, width = LeafLimit(leaves, by_gain), [], {}, 1
        while width:
            gains = rng.integers(1, distinct_gains + 1, width) * (rng.random(width) < 0.9)
            keys = np.where(gains, gains << COLUMN_BITS | rng.integers(100, size=width), 0)
            level = np.arange(width) + len(priorities)
            priorities += (gains if by_gain else np.sign(gains)).tolist()
            chosen = split_one_at_a_time(priorities, lefts, leaves - 1)
            expected = keys * np.isin(level, list(chosen))
            assert limit.admit(keys) == np.count_nonzero(gains) - np.count_nonzero(expected)
            np.testing.assert_array_equal(keys, expected)
            lefts |= {node: len(priorities) + 2 * pair for pair, node in enumerate(level[keys > 0])}
            width = 2 * np.count_nonzero(keys)
        kept = np.flatnonzero(limit.leaf_ancestors(len(priorities)) == np.arange(len(priorities)))
        assert set(kept) == {0} | {lefts[node] + side for node in chosen for side in (0, 1)}
