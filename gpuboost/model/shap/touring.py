"""Takes rows on the tours, on either device. Both do the same arithmetic in the same order."""

from pathlib import Path

import numpy as np

from gpuboost.model import slabs
from gpuboost.model.encoded import Encoded, library_of, shape_of, some_columns
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.packing import CATEGORICAL, FEATURE, MISSING_LEFT, PAYLOAD, Packed
from gpuboost.model.shap.tours import (
    ACROSS,
    CREDIT,
    DOWN,
    EARLIER,
    FACTOR,
    NODE,
    PLACE,
    POINTS,
    SPLIT,
    STRAYED,
    WENT_LEFT,
    WENT_RIGHT,
    Tour,
    plan_tours,
)
from gpuboost.model.walking import category_goes_left, number_goes_left
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of
from gpuboost.runtime.cuda import Kernel, Values, blocks_for
from gpuboost.runtime.threads import Threads, kernel

_ADD_CONTRIBUTIONS = Kernel("add_contributions", Path(__file__).parent.with_name("contributions.cu"))
_GPU_THREADS = 128
_LEVEL_BYTES = 4 * POINTS + 1  # Of a row's stack.
_MOST_SHARED_BYTES = 48 * 1024
_CPU_BATCH_ROWS = 256
_CPU_STEPS_PER_SPLIT = 8


def contributions(
    ensemble: Ensemble, values: Encoded, rounds: range, threads: Threads, base_margin: Array | None
) -> Array:
    """float32 `[rows, outputs, features + 1]`. The last is the expected margin, so each sums to a margin."""
    xp, (rows, features) = library_of(values), shape_of(values)
    results = xp.zeros((rows, ensemble.outputs, features + 1), np.float32)
    if rows:
        named, narrow = ensemble.narrowed  # Of wide rows, most features get nothing.
        found = _of_dense_rows(narrow, some_columns(values, named), rounds, threads, base_margin)
        results[:, :, xp.asarray(np.append(named, features))] = found
    return results


def _of_dense_rows(
    ensemble: Ensemble, values: Array, rounds: range, threads: Threads, base_margin: Array | None
) -> Array:
    xp, (rows, features) = namespace_of(values), values.shape
    results = xp.zeros((rows, ensemble.outputs, features + 1), np.float32)
    results[:, :, features] = ensemble.starting_margins(values, base_margin).T
    packed, chosen = Packed(*map(xp.asarray, ensemble.packed)), np.array(ensemble.trees_of(rounds), np.int64)
    if is_on_gpu(values):
        values = xp.asfortranarray(values)  # A warp reads one feature of 32 rows.
    output_of = ensemble.output_of_trees[chosen]
    for output in range(ensemble.outputs):
        mean = 0.0
        for tour, own_mean in plan_tours(ensemble.trees, chosen[output_of == output], features):
            mean += own_mean
            if is_on_gpu(values):
                _add_on_gpu(values, packed, tour, results, output)
            else:
                cost = tour.splits * tour.passes * _CPU_STEPS_PER_SPLIT
                threads.over(rows, cost, _add_on_cpu, values, packed, tour, results, output)
        results[:, output, features] += np.float32(mean)
    return results


def _add_on_gpu(values: Array, packed: Packed, tour: Tour, results: Array, output: int) -> None:
    xp, features = namespace_of(values), values.shape[1]
    tour = tour._replace(steps=xp.asarray(tour.steps), tables=xp.asarray(tour.tables))
    stack_bytes = tour.levels * _LEVEL_BYTES * _GPU_THREADS
    shared_bytes = stack_bytes if stack_bytes <= _MOST_SHARED_BYTES else 0
    scratch_bytes = features * 8 * _GPU_THREADS + stack_bytes - shared_bytes
    blocks = min(blocks_for(len(values), _GPU_THREADS), max(slabs.gpu_bytes() // scratch_bytes, 1))
    sums = xp.empty((blocks, features, _GPU_THREADS), np.float64)
    stacks = None if shared_bytes else xp.empty((blocks, stack_bytes), np.uint8)
    arguments = (Values.of(values), packed, tour, sums, stacks, output, results.shape[1], results)
    _ADD_CONTRIBUTIONS(blocks, _GPU_THREADS, *arguments, shared_bytes=shared_bytes)


@kernel
def _add_on_cpu(
    values: np.ndarray, trees: Packed, tour: Tour, results: np.ndarray, output: int, begin: int, end: int
) -> None:
    for first in range(begin, end, _CPU_BATCH_ROWS):
        rows = min(_CPU_BATCH_ROWS, end - first)
        columns, sums = np.empty((values.shape[1], rows), np.float32), np.zeros((values.shape[1], rows))
        for row in range(rows):
            for feature in range(len(columns)):
                columns[feature, row] = values[first + row, feature]
        for index in range(tour.passes):
            _make_pass(columns, trees.nodes, trees.sets, tour.steps, tour.tables[index], tour.levels, sums)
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
    """Every innermost loop runs over the rows, without a branch, so that it becomes vector code.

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
        tables[split, kind, child, STRAYED, point],
        tables[split, kind, child, WENT_LEFT, point],
        tables[split, kind, child, WENT_RIGHT, point],
    )


@kernel
def _pick(by_state: tuple[float, float, float], state: int) -> float:
    strayed, went_left, went_right = by_state
    unless_left = went_right if state == WENT_RIGHT else strayed
    return went_left if state == WENT_LEFT else unless_left
