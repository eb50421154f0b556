"""CPU kernels that narrow the features that a node may split on."""

import numpy as np

from gpuboost.kernels.cpu.math import log
from gpuboost.kernels.cpu.random import random_bits, stream_seed
from gpuboost.kernels.structs import RandomStream, Tree
from gpuboost.runtime.cpu.spin_pool import ThreadSlot, run_in_parts
from gpuboost.runtime.cpu.threads import kernel

_FEATURE_BITS, _KEY_BITS = 16, 48


@kernel
def sample_features(
    offered: np.ndarray,
    count: int,
    random: RandomStream,
    kept: np.ndarray,
    weights: np.ndarray,
    thread: ThreadSlot,
    begin: int,
    end: int,
) -> None:
    """Keep a random `count` of the offered features in each of a range of rows of `kept`.

    `weights` may be empty. `cuda/column_sampling.cu` explains the keys.
    """
    if run_in_parts(thread, begin, end):
        return
    keys = np.empty(len(offered), np.int64)
    for row in range(begin, end):
        stream = stream_seed(random, row)
        for feature in range(len(offered)):
            draw = np.int64(random_bits(stream, feature) >> np.uint64(32))
            if len(weights) and offered[feature]:
                draw = np.int64(np.float32(-log((draw + 0.5) / 2.0**32) / weights[feature]).view(np.int32))
            keys[feature] = draw << _FEATURE_BITS | feature if offered[feature] else 1 << _KEY_BITS
        low, high, below = 0, 1 << _KEY_BITS, -1
        while below != count:
            bound, below = (low + high) // 2, 0
            for feature in range(len(keys)):
                below += keys[feature] < bound
            low, high = (bound, high) if below < count else (low, bound)
        for feature in range(len(offered)):
            kept[row, feature] = keys[feature] < bound


@kernel
def forbid_interactions(
    tree: Tree,
    depth: int,
    column_features: np.ndarray,
    groups: np.ndarray,
    allowed: np.ndarray,
    begin: int,
    end: int,
) -> None:
    """Clear, for a range of a level's nodes, the features that interaction constraints rule out."""
    path, reachable = np.empty(depth, np.int64), np.empty(groups.shape[1], np.uint8)
    for in_level in range(begin, end):
        node = tree.level_starts[depth] + in_level
        reachable[:] = 0
        for step in range(depth):
            node = tree.nodes[node].parent
            path[step] = column_features[tree.conditions[node].column]
            reachable[path[step]] = 1
        for members in groups:
            holds_path = 1
            for step in range(depth):
                holds_path &= members[path[step]]
            for feature in range(len(members) * holds_path):
                reachable[feature] |= members[feature]
        for feature in range(len(reachable)):
            allowed[in_level, feature] &= reachable[feature]
