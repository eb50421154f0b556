"""Vector leaves: their values, from the gradients of all outputs, and their way into the margins.

The kernels that traverse a tree add one number to each row. So on the device a node's value is its number,
and traversing from zero gives each row's leaf. On the host, the `value` of a node's record is its vector.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.engine.folds import RowSubset
from gpuboost.errors import TrainingError
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.layouts import Bins
from gpuboost.kernels.structs import NODE, SplitParams, Tree
from gpuboost.runtime.arrays import Array

_MAX_NODES = 1 << 24  # float32 tells this many apart.


class VectorTree(NamedTuple):
    """A tree with vector leaves, on the device."""

    numbered: Tree
    values: Array  # float32 [outputs, nodes]


def node_type(leaf_size: int) -> np.dtype:
    """Return the record of a grown tree's nodes on the host, for leaves that hold so many values."""
    if leaf_size == 1:
        return NODE
    return np.dtype([("gain", "f4"), ("cover", "f4"), ("value", "f4", (leaf_size,))])


def numbered_nodes(numbers: np.ndarray) -> np.ndarray:
    """Return nodes that have these numbers for values."""
    if len(numbers) > _MAX_NODES:
        raise TrainingError(
            f"A tree with vector leaves can have {_MAX_NODES:,} nodes, and this one has {len(numbers):,}. "
            "Lower max_depth or max_leaves."
        )
    nodes = np.zeros(len(numbers), NODE)
    nodes["value"] = numbers
    return nodes


def upload_tree(tree: Tree, backend: Backend) -> Tree | VectorTree:
    """Copy a grown tree of either kind to the device."""
    if tree.nodes.dtype == NODE:
        return _uploaded(tree, backend)
    numbered = tree._replace(nodes=numbered_nodes(np.arange(len(tree.nodes))))
    return VectorTree(_uploaded(numbered, backend), backend.upload(tree.nodes["value"].T.copy()))


def _uploaded(tree: Tree, backend: Backend) -> Tree:
    return tree._replace(**{part: backend.upload(getattr(tree, part)) for part in tree._fields[:-1]})


def add_tree(
    tree: Tree | VectorTree, bins: Bins, margins: Array, backend: Backend, scale: float = 1.0
) -> None:
    """Add `scale` times a tree to a page's margins: one output's, or for vector leaves all."""
    if isinstance(tree, Tree):
        backend.add_leaves(bins, None, tree, margins, scale)
        return
    leaves = backend.zeros((margins.shape[1],), np.float32)
    backend.add_leaves(bins, None, tree.numbered, leaves)
    backend.add_leaf_vectors(leaves, tree.values, margins, scale)


def sum_by_node(
    tree: Tree,
    leaves: Sequence[Array],
    gradients: Sequence[Array],
    units: Array,
    subset: RowSubset | None,
    backend: Backend,
    comm: Communicator,
) -> np.ndarray:
    """Return float64 `[nodes, outputs, 2]`: the gradient pairs of all ranks' rows that reach each node.

    `leaves` are by page, and `gradients` by page of any `subset`.
    """
    on_device = backend.zeros((len(units), len(tree.nodes), 2), np.int64)
    for number, pairs in enumerate(gradients):
        own = leaves[subset.sources[number] if subset else number]
        if subset:
            whole, own = own, backend.zeros((pairs.shape[1],), np.float32)
            backend.take_rows(whole, subset.rows[number], own)
        backend.sum_by_leaf(pairs, units, own, on_device)
    comm.reduce_in_place(on_device)
    sums, left = backend.download(on_device).swapaxes(0, 1).copy(), tree.conditions["left"]
    for splits in reversed(_splits_by_level(left)):
        sums[splits] = sums[left[splits]] + sums[left[splits] + 1]
    return sums * backend.download(units)


def _splits_by_level(left: np.ndarray) -> list[np.ndarray]:
    levels, nodes = [], np.zeros(1, np.int32)
    while len(splits := nodes[left[nodes] > 0]):
        levels.append(splits)
        nodes = np.concatenate([left[splits], left[splits] + 1])
    return levels


def with_vector_leaves(tree: Tree, sums: np.ndarray, params: SplitParams, eta: float) -> Tree:
    """Return the tree with the values, covers and gains of all outputs, in place of the sketch's."""
    weights, scores = newton_step(sums, params.reg_lambda, params.reg_alpha, params.max_delta_step)
    nodes, left = np.zeros(len(sums), node_type(sums.shape[1])), tree.conditions["left"]
    splits, scores = np.flatnonzero(left), scores.sum(axis=1)
    with np.errstate(over="ignore"):  # The trainer refuses values that are not finite.
        nodes["value"] = np.clip(weights * eta, -params.max_leaf_value, params.max_leaf_value)
        nodes["cover"] = sums[..., 1].sum(axis=1)
        nodes["gain"][splits] = np.maximum(
            scores[left[splits]] + scores[left[splits] + 1] - scores[splits], 0
        )
    return tree._replace(nodes=nodes)


def newton_step(
    sums: np.ndarray, reg_lambda: float, reg_alpha: float, max_weight: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the leaf weights and scores of sums `[..., 2]` of gradient pairs, by the kernels' formulas."""
    gradient, hessian = sums[..., 0], sums[..., 1]
    shrunk, damped = np.sign(gradient) * np.maximum(np.abs(gradient) - reg_alpha, 0), hessian + reg_lambda
    weights = np.divide(-shrunk, damped, out=np.zeros_like(shrunk), where=hessian != 0)
    weights = np.clip(weights, -max_weight, max_weight)
    return weights, -weights * (2 * shrunk + damped * weights)
