"""Exact TreeSHAP, in time proportional to a tree's nodes.

Take a leaf of value v. For each feature j on its path, let z_j be the part of the cover that the path keeps
at the splits on j, and o_j be 1 if the row follows the path at all of them and else 0. Shapley's weights are
Beta integrals, so the leaf gives feature i

    the integral from 0 to 1 of  v * prod_j f_j(t) * (o_i - z_i) / f_i(t),  f_j(t) = z_j (1 - t) + o_j t.

That is a polynomial of a degree below the number of features on the path, which Gauss-Legendre quadrature
integrates exactly with half as many points. One traversal serves a tree's leaves: going down it
multiplies the f_j, and coming up it sums the leaves' products and credits each split's feature. A feature
that is split again takes back what its earlier split put in.

All rows visit the nodes in one order, so they fill a CPU's vectors or a GPU's warps without diverging.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuboost.model.ensemble import Ensemble
from gpuboost.model.predict import batches
from gpuboost.model.predict.batches import Encoded, dense_columns, library_of, shape_of
from gpuboost.model.predict.traverse import (
    CATEGORICAL,
    FEATURE,
    MISSING_LEFT,
    PAYLOAD,
    PackedTrees,
    category_goes_left,
    number_goes_left,
)
from gpuboost.model.trees import LEAF, Trees
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of
from gpuboost.runtime.cpu.threads import Threads, kernel
from gpuboost.runtime.cuda.launch import Kernel, StridedMatrix, blocks_for

POINTS = 4  # Of the quadrature, in one pass. Paths of more than 8 features take several passes.
# A split is visited on the way to its left child, between its children, and on the way back.
DOWN, ACROSS, UP = range(3)
# A row's state at a split. It is off the path if it left that at an earlier split on the same feature.
OFF_PATH, WENT_LEFT, WENT_RIGHT = range(3)
# A step's words. PLACE is level * 4 + DOWN, ACROSS or UP. EARLIER is level * 4 + the state that a row must
# have at the last split on the same feature, to be on the path. Roots are at level 1, and all rows count
# as having gone left at level 0.
NODE, SPLIT, PLACE, EARLIER = range(4)
FACTOR, CREDIT = range(2)

_NO_EARLIER = WENT_LEFT
_MAX_SPLITS = 1 << 15  # In a traversal of several trees. Its tables take 192 bytes a split and pass.


_ADD_CONTRIBUTIONS = Kernel("add_contributions", Path(__file__).with_name("shap.cu"))
_GPU_THREADS = 128
_LEVEL_BYTES = 4 * POINTS + 1  # Of a row's stack.
_MAX_SHARED_BYTES = 48 * 1024
_CPU_BATCH_ROWS = 256
_CPU_STEPS_PER_SPLIT = 8


class Traversal(NamedTuple):
    """The steps of a depth-first traversal of trees that add to one output. `shap.cu` has the same layout."""

    steps: Array  # int32 [3 * splits, 4]
    tables: Array  # float32 [passes, splits, FACTOR or CREDIT, child, state, POINTS]
    splits: int
    passes: int
    levels: int  # Level 0 included.


class Condition(NamedTuple):
    """A feature that is taken out of the game, as always known or as never known."""

    feature: int
    is_known: bool


def contributions(
    ensemble: Ensemble, values: Encoded, rounds: range, threads: Threads, base_margin: Array | None
) -> Array:
    """Return the SHAP values as float32 `[rows, outputs, features + 1]`.

    The last column is the expected margin, so each row sums to its margin.
    """
    xp, (rows, features) = library_of(values), shape_of(values)
    if not rows:
        return xp.zeros((0, ensemble.outputs, features + 1), np.float32)
    narrow, columns = narrowed(ensemble, values)
    trees = np.array(ensemble.trees_of(rounds), np.int64)
    found = of_dense_rows(narrow, columns, trees, threads, narrow.starting_margins(columns, base_margin))
    return by_input(found, ensemble, features)


def narrowed(ensemble: Ensemble, values: Encoded) -> tuple[Ensemble, Array]:
    """Return the model and the dense rows of only the features that it uses. Wide rows have few of those."""
    used, narrow = ensemble.narrowed
    columns = dense_columns(ensemble.derived.appended_to(values), used)
    # A warp reads one feature of 32 rows.
    return narrow, namespace_of(columns).asfortranarray(columns) if is_on_gpu(columns) else columns


def by_input(found: Array, ensemble: Ensemble, features: int) -> Array:
    """Widen the last axis from the used features and the bias to all inputs and the bias.

    A derived feature's value is shared equally among its sources.
    """
    xp, used, sources = namespace_of(found), ensemble.narrowed[0], ensemble.derived.sources
    results, inputs = (
        xp.zeros((*found.shape[:-1], features + 1), np.float32),
        int(used.searchsorted(features)),
    )
    results[..., xp.asarray(used[:inputs])] = found[..., :inputs]
    results[..., features] = found[..., -1]
    # One at a time, so that both devices add in the same order.
    for column, feature in enumerate(used[inputs:].tolist(), inputs):
        owners = sources[feature - features]
        share = found[..., column] * np.float32(1 / len(owners))
        for source in owners:
            results[..., source] += share
    return results


def of_dense_rows(
    ensemble: Ensemble,
    values: Array,
    chosen: np.ndarray,
    threads: Threads,
    start: Array | None = None,
    condition: Condition | None = None,
) -> Array:
    """Return the SHAP values of the `chosen` trees. The bias includes the `[outputs, rows]` of `start`."""
    xp, (rows, features) = namespace_of(values), values.shape
    results = xp.zeros((rows, ensemble.outputs, features + 1), np.float32)
    if start is not None:
        results[:, :, features] = start.T
    packed = ensemble.gpu_trees if is_on_gpu(values) else ensemble.packed
    output_of = ensemble.output_of_trees[chosen]
    for output in range(ensemble.outputs):
        if ensemble.trees.has_vector_leaves:
            trees, of_output = ensemble.trees.for_output(output), chosen
        else:
            trees, of_output = ensemble.trees, chosen[output_of == output]
        mean = 0.0
        for traversal, trees_mean in plan_traversals(trees, of_output, features, condition):
            mean += trees_mean
            if is_on_gpu(values):
                _add_on_gpu(values, packed, traversal, results, output)
            else:
                cost = traversal.splits * traversal.passes * _CPU_STEPS_PER_SPLIT
                threads.parallel_for(rows, cost, _add_on_cpu, values, packed, traversal, results, output)
        results[:, output, features] += np.float32(mean)
    return results


# The work that does not depend on the row.


def plan_traversals(
    trees: Trees, chosen: np.ndarray, features: int, condition: Condition | None = None
) -> Iterator[tuple[Traversal, float]]:
    """Yield traversals that cover the `chosen` trees, each with the sum of its trees' mean values."""
    sizes = np.diff(trees.starts) // 2  # The splits, unless some were pruned.
    for group in np.split(chosen, np.flatnonzero(np.diff(np.cumsum(sizes[chosen]) // _MAX_SPLITS)) + 1):
        max_splits = int(sizes[group].sum())
        steps, edges = np.empty((3 * max_splits, 4), np.int32), np.empty((max_splits, 2, 3))
        nodes = (trees.left, trees.right, trees.feature, trees.cover, trees.value)
        splits, levels, width, mean = _lay_out(trees.starts[group], *nodes, features, steps, edges)
        steps, passes = steps[: 3 * splits], -(-width // (2 * POINTS))
        tables = np.empty((passes, splits, 2, 2, 3, POINTS), np.float32)
        if splits:
            _fill_tables(edges, *_quadrature(passes), tables)
        if condition:
            split_features = trees.feature[steps[steps[:, PLACE] & 3 == DOWN, NODE]]
            _condition(np.flatnonzero(split_features == condition.feature), condition.is_known, edges, tables)
        yield Traversal(steps=steps, tables=tables, splits=splits, passes=passes, levels=levels), mean


def _condition(splits: np.ndarray, is_known: bool, edges: np.ndarray, tables: np.ndarray) -> None:
    """Give those splits no credit, and o_j for f_j if their feature is known, or else z_j."""
    fraction, scale = edges[splits, :, 0, None], edges[splits, :, 2, None]
    follows = np.arange(3) == np.array([[WENT_LEFT], [WENT_RIGHT]])  # By child and state.
    tables[:, splits, FACTOR] = (scale * (follows if is_known else fraction))[..., None]
    tables[:, splits, CREDIT] = 0


@cache
def _quadrature(passes: int) -> tuple[np.ndarray, np.ndarray]:
    points, weights = np.polynomial.legendre.leggauss(passes * POINTS)
    return ((points + 1) / 2).reshape(passes, POINTS), (weights / 2).reshape(passes, POINTS)


@kernel
def _lay_out(
    roots: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    feature: np.ndarray,
    cover: np.ndarray,
    value: np.ndarray,
    features: int,
    steps: np.ndarray,
    edges: np.ndarray,
) -> tuple[int, int, int, float]:
    """Return the splits, the levels, the most features on a path, and the sum of the trees' means.

    `edges[split, child]` gets the child's part of the cover, the z of the split's feature above the split,
    and the child's value if it is a leaf, else 1.
    """
    path = np.zeros((len(edges) + 2, 4), np.int32)  # The next step at each level.
    reach = np.ones(len(path))  # The fraction of the root's cover.
    last_split = np.full(features, _NO_EARLIER, np.int32)
    count, splits, levels, width, widest, mean = 0, 0, 1, 0, 0, 0.0
    for root in roots:
        level = 0 if left[root] == LEAF else 1
        mean += 0.0 if level else value[root]
        path[1, NODE], path[1, PLACE] = root, 4 + DOWN
        while level:
            node, visit = path[level, NODE], path[level, PLACE] & 3
            if visit == DOWN:
                path[level, SPLIT], path[level, EARLIER] = splits, last_split[feature[node]]
                if path[level, EARLIER] == _NO_EARLIER:
                    width += 1
                splits, levels, widest = splits + 1, max(levels, level + 1), max(widest, width)
            split, earlier = path[level, SPLIT], path[level, EARLIER]
            for word in range(4):
                steps[count, word] = path[level, word]
            count += 1
            if visit == UP:
                last_split[feature[node]] = earlier
                if earlier == _NO_EARLIER:
                    width -= 1
                level -= 1
                continue

            path[level, PLACE] += 1
            last_split[feature[node]] = level * 4 + WENT_LEFT + visit
            child = root + (left[node] if visit == DOWN else right[node])
            fraction = _cover_fraction(cover[child], cover[root + left[node]], cover[root + right[node]])
            above = 1.0
            if earlier != _NO_EARLIER:
                edge = path[earlier >> 2, SPLIT], (earlier & 3) - WENT_LEFT
                above = edges[edge[0], edge[1], 0] * edges[edge[0], edge[1], 1]
            edges[split, visit, 0], edges[split, visit, 1] = fraction, above
            edges[split, visit, 2] = value[child] if left[child] == LEAF else 1.0
            if left[child] == LEAF:
                mean += reach[level] * fraction * value[child]
            else:
                level += 1
                path[level, NODE], path[level, PLACE] = child, level * 4 + DOWN
                reach[level] = reach[level - 1] * fraction
    return splits, levels, widest, mean


@kernel
def _cover_fraction(cover: float, left: float, right: float) -> float:
    """Return a child's fraction of its parent's cover. Where no row was seen, the children count alike."""
    total = np.float64(left) + right
    return cover / total if total > 0 and min(left, right) >= 0 else 0.5


@kernel
def _fill_tables(edges: np.ndarray, points: np.ndarray, weights: np.ndarray, tables: np.ndarray) -> None:
    """FACTOR is the new f over the old. CREDIT is the new (o - z) / f less the old, times the weight."""
    for index in range(len(tables)):
        for split in range(tables.shape[1]):
            table = tables[index, split]
            for child in range(2):
                fraction, above, scale = (
                    edges[split, child, 0],
                    edges[split, child, 1],
                    edges[split, child, 2],
                )
                follows, leaves, z = WENT_LEFT + child, WENT_RIGHT - child, above * fraction
                for point in range(POINTS):
                    t, weight = points[index, point], weights[index, point]
                    old, new = above + (1 - above) * t, z + (1 - z) * t
                    table[FACTOR, child, OFF_PATH, point] = scale * fraction
                    table[FACTOR, child, follows, point] = scale * new / old
                    table[FACTOR, child, leaves, point] = scale * z * (1 - t) / old
                    table[CREDIT, child, OFF_PATH, point] = 0
                    table[CREDIT, child, follows, point] = weight * ((1 - z) / new - (1 - above) / old)
                    table[CREDIT, child, leaves, point] = weight * (-1 / (1 - t) - (1 - above) / old)


# The work for each row. Both devices do the same arithmetic in the same order.


def _add_on_gpu(
    values: Array, packed: PackedTrees, traversal: Traversal, results: Array, output: int
) -> None:
    xp, features = namespace_of(values), values.shape[1]
    traversal = traversal._replace(steps=xp.asarray(traversal.steps), tables=xp.asarray(traversal.tables))
    stack_bytes = traversal.levels * _LEVEL_BYTES * _GPU_THREADS
    shared_bytes = stack_bytes if stack_bytes <= _MAX_SHARED_BYTES else 0
    scratch_bytes = features * 8 * _GPU_THREADS + stack_bytes - shared_bytes
    blocks = min(blocks_for(len(values), _GPU_THREADS), max(batches.gpu_batch_bytes() // scratch_bytes, 1))
    sums = xp.empty((blocks, features, _GPU_THREADS), np.float64)
    stacks = None if shared_bytes else xp.empty((blocks, stack_bytes), np.uint8)
    arguments = (StridedMatrix.of(values), packed, traversal, sums, stacks, output, results.shape[1], results)
    _ADD_CONTRIBUTIONS(blocks, _GPU_THREADS, *arguments, shared_bytes=shared_bytes)


@kernel
def _add_on_cpu(
    values: np.ndarray,
    trees: PackedTrees,
    traversal: Traversal,
    results: np.ndarray,
    output: int,
    begin: int,
    end: int,
) -> None:
    for first in range(begin, end, _CPU_BATCH_ROWS):
        rows = min(_CPU_BATCH_ROWS, end - first)
        columns, sums = np.empty((values.shape[1], rows), np.float32), np.zeros((values.shape[1], rows))
        for row in range(rows):
            for feature in range(len(columns)):
                columns[feature, row] = values[first + row, feature]
        for index in range(traversal.passes):
            _make_pass(
                columns,
                trees.nodes,
                trees.sets,
                traversal.steps,
                traversal.tables[index],
                traversal.levels,
                sums,
            )
        for row in range(rows):
            for feature in range(len(columns)):
                results[first + row, output, feature] += np.float32(sums[feature, row])


@kernel
def _make_pass(
    columns: np.ndarray,
    nodes: np.ndarray,
    sets: np.ndarray,
    steps: np.ndarray,
    tables: np.ndarray,
    levels: int,
    sums: np.ndarray,
) -> None:
    """Add one pass of the quadrature to `sums`.

    Every innermost loop runs over the rows, without a branch, so that it becomes vector code.

    `carried` is the product on the way down, and the sum of the leaves on the way up. A level's `kept` is
    the product above the split until its right child is entered, and from then on its left child's sum.
    """
    rows = columns.shape[1]
    carried, kept = np.empty((POINTS, rows), np.float32), np.empty((levels, POINTS, rows), np.float32)
    states, credits = np.full((levels, rows), WENT_LEFT, np.int32), np.empty(rows, np.float32)
    for step in range(len(steps)):
        node, split = steps[step, NODE], steps[step, SPLIT]
        level, visit = steps[step, PLACE] >> 2, steps[step, PLACE] & 3
        if visit == DOWN:
            _find_states(columns, nodes, sets, node, level, steps[step, EARLIER], states)
            if level == 1:
                carried[:] = 1
            for point in range(POINTS):
                factors = _by_state(tables, split, FACTOR, 0, point)
                for row in range(rows):
                    product = carried[point, row]
                    kept[level, point, row] = product
                    carried[point, row] = product * _pick(factors, states[level, row])
        elif visit == ACROSS:
            for point in range(POINTS):
                factors = _by_state(tables, split, FACTOR, 1, point)
                for row in range(rows):
                    product = kept[level, point, row]
                    kept[level, point, row] = carried[point, row]
                    carried[point, row] = product * _pick(factors, states[level, row])
        else:
            credits[:] = 0
            for point in range(POINTS):
                of_left = _by_state(tables, split, CREDIT, 0, point)
                of_right = _by_state(tables, split, CREDIT, 1, point)
                for row in range(rows):
                    left, right, state = kept[level, point, row], carried[point, row], states[level, row]
                    credits[row] += left * _pick(of_left, state) + right * _pick(of_right, state)
                    carried[point, row] = left + right
            feature = nodes[node, FEATURE] & (MISSING_LEFT - 1)
            for row in range(rows):
                sums[feature, row] += credits[row]


@kernel
def _find_states(
    columns: np.ndarray,
    nodes: np.ndarray,
    sets: np.ndarray,
    node: int,
    level: int,
    earlier: int,
    states: np.ndarray,
) -> None:
    payload, word, rows = nodes[node, PAYLOAD], nodes[node, FEATURE], columns.shape[1]
    feature, above, needed = word & (MISSING_LEFT - 1), earlier >> 2, np.int32(earlier & 3)
    if word & CATEGORICAL:
        for row in range(rows):
            states[level, row] = WENT_RIGHT - category_goes_left(payload, word, columns[feature, row], sets)
    else:
        for row in range(rows):
            states[level, row] = WENT_RIGHT - number_goes_left(payload, word, columns[feature, row])
    for row in range(rows if above else 0):
        states[level, row] *= states[above, row] == needed


@kernel
def _by_state(
    tables: np.ndarray, split: int, kind: int, child: int, point: int
) -> tuple[float, float, float]:
    return (
        tables[split, kind, child, OFF_PATH, point],
        tables[split, kind, child, WENT_LEFT, point],
        tables[split, kind, child, WENT_RIGHT, point],
    )


@kernel
def _pick(by_state: tuple[float, float, float], state: int) -> float:
    off_path, went_left, went_right = by_state
    unless_left = went_right if state == WENT_RIGHT else off_path
    return went_left if state == WENT_LEFT else unless_left
