"""Tree traversal on the CPU, which takes a block of rows through one tree after the other.

1. The block's values are copied into columns in which a missing value compares as its split needs.
2. Each split of a tree's top levels is tested on all rows, with vector instructions. A row that goes right
   rules out the exits below the left child, and takes the first exit that remains. That is the method of
   QuickScorer (Lucchese and others, 2015).
3. From its exit each row walks on to its leaf. All rows take a step before any takes the next, and no
   numeric step branches, so the processor works on many rows at once.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.data.adapters.sparse import CsrMatrix
from gpuboost.model.predict.batches import CsrRows, Encoded, shape_of
from gpuboost.model.predict.traverse import (
    CATEGORICAL,
    FEATURE,
    LEFT,
    MISSING_LEFT,
    PAYLOAD,
    RIGHT,
    category_goes_left,
    pack,
)
from gpuboost.model.trees import LEAF, LOWEST_VALUE, Trees
from gpuboost.runtime.cpu.threads import Threads, inlined, kernel, no_alloc_kernel, subroutine

_TOP_LEVELS = 5  # Their 32 exits fill a uint32, and each further level would double the splits to test.
_MIN_VECTOR_ROWS = 16
_LEVELS_BETWEEN_DROPS = 4  # Dropping the rows that are done costs about as much as a step.
# Many rows repay fetching a deep tree, while a block's columns should stay in the cache.
_MAX_BLOCK_ROWS, _MAX_BLOCK_VALUES = 1024, 1 << 20
_LINE_VALUES = 16  # In a cache line.
_STEPS_PER_TREE = 8  # A row's work in one tree, for choosing the number of threads.
_NODES_PER_COLUMN = 4  # Trees with more nodes than this for each column read most of the columns.


class CpuTrees(NamedTuple):
    """Trees like `PackedTrees`, whose splits name a block's columns, and whose leaves are their own children.

    A row goes right if its value is at least the threshold. So a feature may have two columns: one in which
    missing values stay NaN and go left, and one in which they become infinite and go right.
    """

    starts: np.ndarray  # int64 [trees + 1]
    depths: np.ndarray  # int32 [trees]
    nodes: np.ndarray  # int32 [nodes, 4]. Only a categorical split has flags beside its column.
    floats: np.ndarray  # The same as float32, for thresholds and leaf values.
    vectors: np.ndarray  # float32 [nodes, outputs]: the values of vector leaves. Otherwise it is [0, 0].
    sets: np.ndarray
    features: np.ndarray  # int64 [columns]
    missing_values: np.ndarray  # float32 [columns]
    # int64 [features, 2]: each feature's two columns. One that no split reads is the block's spare column.
    columns: np.ndarray


def as_cpu_trees(trees: Trees) -> CpuTrees:
    """Convert trees to the layout that the CPU's kernels read."""
    starts, nodes, sets = pack(trees)
    is_leaf, is_categorical = trees.left == LEAF, trees.is_categorical
    is_numeric = ~is_leaf & ~is_categorical
    # A column's key is twice its feature, plus 1 if its missing values go right.
    keys = np.where(is_leaf, 0, 2 * trees.feature + (is_numeric & ~trees.missing_left))
    is_used = np.bincount(keys, minlength=(keys.max(initial=0) | 1) + 1) > 0
    is_used[0] = True  # So that there is a column even without trees.
    used, columns = np.flatnonzero(is_used), np.where(is_used, is_used.cumsum() - 1, is_used.sum())
    flags = np.where(is_categorical, nodes[:, FEATURE] & (CATEGORICAL | MISSING_LEFT), 0)
    nodes[:, FEATURE] = columns[keys] | flags
    nodes[is_numeric & (trees.threshold <= LOWEST_VALUE), PAYLOAD] = np.float32(-np.inf).view(np.int32)
    nodes[is_leaf, LEFT:] = (np.flatnonzero(is_leaf) - trees.roots[is_leaf])[:, None]
    return CpuTrees(
        starts=starts,
        depths=_depths_of(starts, nodes),
        nodes=nodes,
        floats=nodes.view(np.float32),
        vectors=np.ascontiguousarray(
            trees.value if trees.has_vector_leaves else np.empty((0, 0), np.float32)
        ),
        sets=sets,
        features=used // 2,
        missing_values=np.where(used % 2, np.inf, np.nan).astype(np.float32),
        columns=columns.reshape(-1, 2),
    )


@kernel
def _depths_of(starts: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return each tree's depth. Children come after their parents."""
    depths, of_nodes = np.zeros(len(starts) - 1, np.int32), np.zeros(len(nodes), np.int32)
    for tree in range(len(depths)):
        root = starts[tree]
        for node in range(root, starts[tree + 1]):
            depths[tree] = max(depths[tree], of_nodes[node])
            below = of_nodes[node] + 1
            of_nodes[root + nodes[node, LEFT]] = of_nodes[root + nodes[node, RIGHT]] = below
    return depths


def add_margins(
    values: Encoded,
    trees: CpuTrees,
    chosen: range,
    parallel_trees: int,
    margins: np.ndarray,
    threads: Threads,
) -> None:
    """Add each row's leaf values to `margins`, which is `[outputs, rows]`. `chosen` are whole rounds."""
    _run(values, trees, chosen, threads, parallel_trees, margins=margins)


def find_leaves(values: Encoded, trees: CpuTrees, chosen: range, threads: Threads) -> np.ndarray:
    """Return the leaf that each row ends in, as int32 `[rows, chosen trees]`."""
    leaves = np.empty((shape_of(values)[0], len(chosen)), np.int32)
    _run(values, trees, chosen, threads, leaves=leaves)
    return leaves


class _Scratch(NamedTuple):
    """One thread's memory for a block of rows."""

    # float32 [columns + 1, at least the rows]. The last column takes sparse entries that no split reads.
    block: np.ndarray
    wanted: np.ndarray  # int64: the columns that must be filled
    positions: np.ndarray  # uint32 [rows]: the node that each is in
    spare: np.ndarray  # uint32 [rows]
    top: np.ndarray  # uint32: the nodes of a tree's top levels, in heap order
    sums: np.ndarray  # float32 [rows, outputs]: the margins, laid out so that a vector leaf is added at once


def _run(
    values: Encoded,
    trees: CpuTrees,
    chosen: range,
    threads: Threads,
    parallel_trees: int = 1,
    margins: np.ndarray | None = None,
    leaves: np.ndarray | None = None,
) -> None:
    dense, csr = (None, CsrRows.of(values)) if isinstance(values, CsrMatrix) else (values, None)
    bounds, wanted = (chosen.start, chosen.stop), _columns_read_by(trees, chosen)
    vector_size = 0 if margins is None else trees.vectors.shape[1]
    block_rows = max(min(_MAX_BLOCK_VALUES // (len(trees.features) + vector_size), _MAX_BLOCK_ROWS), 1)

    def run_range(begin: int, end: int) -> None:
        step = max(min(block_rows, end - begin), 1)
        scratch = _Scratch(
            # Columns that lie a power of two apart would compete for the same places in the cache.
            block=np.empty((len(trees.features) + 1, step + min(step // 4, _LINE_VALUES)), np.float32),
            wanted=wanted,
            positions=np.empty(step, np.uint32),
            spare=np.empty(step, np.uint32),
            top=np.empty(2 << _TOP_LEVELS, np.uint32),
            sums=np.empty((step, vector_size), np.float32),
        )
        _traverse(dense, csr, trees, *bounds, parallel_trees, margins, leaves, scratch, begin, end)

    threads.parallel_for(shape_of(values)[0], len(chosen) * _STEPS_PER_TREE, run_range)


def _columns_read_by(trees: CpuTrees, chosen: range) -> np.ndarray:
    """Return the columns that those trees read, or all columns if the trees are likely to read most."""
    words = trees.nodes[trees.starts[chosen.start] : trees.starts[chosen.stop], FEATURE]
    if len(words) > _NODES_PER_COLUMN * len(trees.features):
        return np.arange(len(trees.features))
    return np.flatnonzero(np.bincount(words & (MISSING_LEFT - 1)))


@no_alloc_kernel
def _traverse(
    dense: np.ndarray | None,
    csr: CsrRows | None,
    trees: CpuTrees,
    first_tree: int,
    end_tree: int,
    parallel_trees: int,
    margins: np.ndarray | None,
    leaves: np.ndarray | None,
    scratch: _Scratch,
    begin: int,
    end: int,
) -> None:
    block, wanted, positions, spare, top, sums = scratch
    for first in range(begin, end, len(positions)):
        rows = min(len(positions), end - first)
        if dense is not None:
            _copy_dense(dense[first : first + rows], trees, wanted, block)
        if csr is not None:
            _copy_sparse(csr, max(first - len(positions), begin), first, first + rows, trees, block)
        if margins is not None:
            _transpose(margins[: sums.shape[1], first : first + rows], sums)
        for tree in range(first_tree, end_tree):
            root, depth = trees.starts[tree], trees.depths[tree]
            nodes, floats = trees.nodes[root:], trees.floats[root:]
            if rows < _MIN_VECTOR_ROWS:  # The processor then overlaps the trees instead.
                for row in range(rows):
                    node = np.uint32(0)
                    while nodes[node, LEFT] != node:
                        node = _child(block, nodes, floats, trees.sets, node, row)
                    positions[row] = node
            else:
                levels = min(depth, _TOP_LEVELS)
                reached = _pass_top(block, nodes, floats, levels, top, spare[:rows], positions)
                _walk(block, nodes, floats, trees.sets, depth - reached, spare[:rows], positions)
            if sums.shape[1]:
                _add_vectors(trees.vectors[root:], positions[:rows], sums)
            elif margins is not None:
                own = margins[tree // parallel_trees % len(margins), first:]
                for row in range(rows):
                    own[row] += floats[positions[row], PAYLOAD]
            if leaves is not None:
                for row in range(rows):
                    leaves[first + row, tree - first_tree] = positions[row]
        if margins is not None:
            _transpose(sums[:rows], margins[:, first:])


@inlined
def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            target[column, row] = source[row, column]


@subroutine
def _add_vectors(vectors: np.ndarray, positions: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(positions)):
        leaf = positions[row]
        for output in range(sums.shape[1]):
            sums[row, output] += vectors[leaf, output]


@subroutine
def _copy_dense(values: np.ndarray, trees: CpuTrees, wanted: np.ndarray, block: np.ndarray) -> None:
    # Row-major values are copied a few rows at a time, which then stay in the cache however wide they are.
    step = len(values) if values.strides[0] == values.itemsize else _LINE_VALUES
    for first in range(0, len(values), step):
        rows = values[first : first + step]
        for column in wanted:
            feature, missing = np.uint64(trees.features[column]), trees.missing_values[column]
            target = block[column, first:]
            for row in range(len(rows)):
                value = rows[row, feature]
                target[row] = value if value == value else missing


@subroutine
def _copy_sparse(csr: CsrRows, before: int, begin: int, end: int, trees: CpuTrees, block: np.ndarray) -> None:
    """Erase the previous block, which began at row `before`, and write the rows from `begin` to `end`.

    After the first block only stored entries are touched, so a row's cost does not depend on its width.
    """
    if before == begin:  # This is the first block.
        for column in range(len(trees.features)):
            for row in range(end - begin):
                block[column, row] = trees.missing_values[column]
    for row in range(before, begin):
        for entry in range(csr.indptr[row], csr.indptr[row + 1]):
            _set_value(block, trees, row - before, csr.indices[entry], np.float32(np.nan))
    for row in range(begin, end):
        for entry in range(csr.indptr[row], csr.indptr[row + 1]):
            _set_value(block, trees, row - begin, csr.indices[entry], csr.data[entry])


@inlined
def _set_value(block: np.ndarray, trees: CpuTrees, row: int, feature: int, value: np.float32) -> None:
    if feature < len(trees.columns):
        block[trees.columns[feature, 0], row] = value
        block[trees.columns[feature, 1], row] = value if value == value else np.inf


@subroutine
def _pass_top(
    block: np.ndarray,
    nodes: np.ndarray,
    floats: np.ndarray,
    levels: int,
    top: np.ndarray,
    exits: np.ndarray,
    positions: np.ndarray,
) -> int:
    """Move the rows down `levels`, or to a leaf or a categorical split above that.

    It returns the least depth at which a row may still be at a split.
    A row's `exits` have a bit for each node of the last level that it may still reach.
    """
    reached, top[1] = levels, 0
    for row in range(len(exits)):
        exits[row] = 0xFFFFFFFF
    for level in range(levels):
        width = 1 << (levels - level - 1)  # The exits below each child.
        for place in range(1 << level, 2 << level):
            node = top[place]
            top[2 * place] = top[2 * place + 1] = node
            if nodes[node, FEATURE] & CATEGORICAL:
                reached = min(reached, level)
            elif nodes[node, LEFT] != node:
                top[2 * place], top[2 * place + 1] = nodes[node, LEFT], nodes[node, RIGHT]
                not_left = np.uint32(~(((1 << width) - 1) << 2 * width * (place - (1 << level))))
                column, threshold = block[nodes[node, FEATURE]], floats[node, PAYLOAD]
                for row in range(len(exits)):
                    exits[row] &= not_left if column[row] >= threshold else np.uint32(0xFFFFFFFF)
    last_level = top[1 << levels :]
    for row in range(len(exits)):
        positions[row] = last_level[_lowest_bit(exits[row])]
    return reached


@inlined
def _lowest_bit(bits: np.uint32) -> np.uint32:
    """Return the position of the lowest set bit, which is the exponent of that bit alone as a float."""
    alone = np.int64(bits) & -np.int64(bits)
    return np.uint32((np.float32(alone).view(np.int32) >> 23) - 127)


@subroutine
def _walk(
    block: np.ndarray,
    nodes: np.ndarray,
    floats: np.ndarray,
    sets: np.ndarray,
    steps: int,
    walking: np.ndarray,
    positions: np.ndarray,
) -> None:
    """Move each row `steps` further down. `walking` is room to list those that may not be in a leaf yet."""
    count = len(walking)
    for row in range(count):
        walking[row] = row
    for step in range(steps):
        if step and step % _LEVELS_BETWEEN_DROPS == 0:
            before, count = count, 0
            for turn in range(before):
                listed = walking[np.uint64(count)] = walking[turn]
                count += nodes[positions[listed], LEFT] != positions[listed]
            if not count:
                return
        for turn in range(count):
            listed = walking[turn]
            positions[listed] = _child(block, nodes, floats, sets, positions[listed], listed)


@inlined
def _child(
    block: np.ndarray, nodes: np.ndarray, floats: np.ndarray, sets: np.ndarray, node: np.uint32, row: int
) -> np.uint32:
    """Return where a row of the block goes from `node`."""
    word = np.uint32(nodes[node, FEATURE])
    if word & CATEGORICAL:
        value = block[np.uint32(word & (MISSING_LEFT - 1)), row]
        is_right = not category_goes_left(nodes[node, PAYLOAD], int(word), value, sets)
    else:
        is_right = block[word, row] >= floats[node, PAYLOAD]
    return np.uint32(nodes[node, np.uint64(LEFT + is_right)])
