"""Grows a tree level by level, with a static or a dynamic grower. Both give the same tree.

Trees with vector leaves have a dynamic grower of their own.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, count, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.engine.cost_model import useful_lanes
from gpuboost.engine.round_buffers import STRETCH_ROUNDS, RoundLog
from gpuboost.engine.tree.histogram_pool import (
    MAX_STATIC_DEPTH,
    full_level,
    max_pairs_by_level,
    pool_bytes_for,
)
from gpuboost.engine.tree.inputs import GrowerInputs
from gpuboost.engine.tree.level import EvaluatedLevel, LevelBuilder
from gpuboost.engine.tree.max_leaves import LeafLimit, prune
from gpuboost.engine.tree.vector_leaves import (
    VectorTree,
    numbered_nodes,
    sum_by_node,
    upload_tree,
    with_vector_leaves,
)
from gpuboost.kernels.backend import Backend, as_records
from gpuboost.kernels.structs import MASK_WORDS, NODE, SPLIT_CONDITION, Tree
from gpuboost.runtime.arrays import Array

# Past this, the worst case costs more than asking the device for each level's size.
_MAX_STATIC_HISTOGRAM_BYTES = 1 << 31
# Deep trees seldom fill their room. From here on, not downloading the rest repays a wait for their sizes.
_MIN_TRIMMED_BYTES = 1 << 22
# An upper bound on a lane's memory for each row: the partitioners' arrays, and the copies of its gradient
# pair for the row list, for sampling, for counting rows and for measuring noise.
_LANE_ROW_BYTES = 64
_FIRST_NODES, _FIRST_HISTOGRAM_BYTES = 1 << 7, 1 << 30


class TreeGrower(Protocol):
    """Grows the trees of each boosting round, and holds them until they are collected."""

    is_capturable: bool  # Whether a CUDA graph can replay `grow` and `keep`.
    max_pending_rounds: int  # How many rounds may be kept before they are collected.
    # A lane lists trees of a round that grow one after another. Different lanes may grow at the same time.
    lanes: Sequence[Sequence[int]]

    def grow(
        self, number: int, gradients: Sequence[Array], units: Array, margins: Sequence[Array]
    ) -> Tree | VectorTree:
        """Fit a round's tree `number` to each page's gradient pairs, and add it to each page's margins.

        A page's `gradients` are float32 `[rows, 2]`, and its `margins` float32 `[rows]`. `units` is the
        gradient and the hessian that the integer 1 stands for, from a `GradientQuantizer`. For vector leaves,
        each has a first axis of outputs. The result is on the device, and valid until the next call.
        """

    def keep(self) -> None:
        """Set the round's trees aside. It is called after each round."""

    def collect(self, rounds: int) -> Iterator[Tree]:
        """Return, on the host, the trees of the `rounds` that were kept since the last call.

        They may still be on their way, so that more rounds can be launched first. Iterating waits for them.
        """


def make_grower(inputs: GrowerInputs, trees: int, backend: Backend, comm: Communicator) -> TreeGrower:
    """Choose a grower for `trees` a round. The choice depends on sizes alone, so all ranks agree."""
    depth, leaves, budget = inputs.params.max_depth, inputs.params.max_leaves, inputs.budget
    levels = LevelBuilder(inputs, backend, comm)
    if inputs.leaf_size > 1:
        return VectorGrower(inputs, trees, levels, backend, comm)
    if (
        backend.is_async
        and budget.is_resident
        and 0 < depth <= MAX_STATIC_DEPTH
        and not 0 < leaves < 2**depth
    ):
        plan = _StaticTreePlan(inputs, trees)
        if (
            plan.histogram_bytes <= min(levels.pool.max_bytes, _MAX_STATIC_HISTOGRAM_BYTES)
            and plan.max_pending_rounds > 0
        ):
            # Ranks must make their collectives in one order, and each lane would need a compact page.
            lanes = 1 if comm.size > 1 or levels.column_compactor else _count_lanes(inputs, plan)
            builders = [levels, *(LevelBuilder(inputs, backend, comm) for _ in range(1, lanes))]
            return StaticGrower(plan, builders, backend)
    return DynamicGrower(inputs, trees, levels, backend)


def _count_lanes(inputs: GrowerInputs, plan: "_StaticTreePlan") -> int:
    rows, columns = inputs.data.total_rows, len(inputs.bin_columns)
    lane_bytes = plan.histogram_bytes + _LANE_ROW_BYTES * rows + plan.layout.nodes * (columns + NODE.itemsize)
    useful = useful_lanes(plan.trees // plan.parallel_trees, rows * columns)
    return min(useful, 1 + inputs.budget.spare_bytes // (2 * lane_bytes))


class _TreeLayout:
    """Where the parts of a tree lie among its bytes. A tree is contiguous, so one copy sets a round aside."""

    def __init__(self, nodes: int, depth: int, mask_words: int) -> None:
        """`nodes` is even, which keeps every part aligned."""
        self.nodes, self._depth, self._mask_words = nodes, depth, mask_words
        node_bytes = (NODE.itemsize, SPLIT_CONDITION.itemsize, 4 * mask_words)
        self._sizes = [*(nodes * size for size in node_bytes), 4 * (MAX_STATIC_DEPTH + 4)]
        self._starts = list(accumulate(self._sizes, initial=0))
        self.tree_bytes = self._starts[-1]

    def tree_in(self, data: Array) -> Tree:
        """View bytes as a tree."""
        nodes, conditions, masks, starts = (data[..., a:b] for a, b in pairwise(self._starts))
        shape = (*data.shape[:-1], self.nodes)
        return Tree(
            nodes=as_records(nodes, NODE, shape),
            conditions=as_records(conditions, SPLIT_CONDITION, shape),
            masks=masks.view(np.uint32).reshape(*shape, -1),
            level_starts=starts.view(np.int32),
            mask_words=self._mask_words,
        )

    def trees_in(self, download: Callable[[], np.ndarray]) -> Iterator[Tree]:
        """Finish a download, and view its bytes as trees. The GPU may be waiting, so this takes few steps."""
        *parts, words = self.tree_in(download())
        sizes = parts[-1][:, self._depth + 1].tolist()
        for nodes, conditions, masks, starts, size in zip(*parts, sizes, strict=True):
            yield Tree(
                nodes=nodes[:size],
                conditions=conditions[:size],
                masks=masks[:size],
                level_starts=starts[:2],
                mask_words=words,
            )

    def trimmed(self, data: Array, backend: Backend) -> tuple["_TreeLayout", Array]:
        """Return trees on the device with room only for the nodes of the largest, and their layout."""
        # An allocation below may wait for the GPU too, but would hang if NCCL's link had broken.
        backend.wait()
        sizes = data.view(np.int32)[:, self._starts[-2] // 4 + self._depth + 1]
        layout = _TreeLayout(int(backend.download(sizes.max())) + 1, self._depth, self._mask_words)
        parts = [
            data[:, start : start + size] for start, size in zip(self._starts, layout._sizes, strict=False)
        ]
        return layout, backend.xp.concatenate(parts, axis=1)


class _StaticTreePlan:
    """The levels and memory of the largest tree that the depth and the row count allow."""

    def __init__(self, inputs: GrowerInputs, trees: int) -> None:
        depth = inputs.params.max_depth
        self.trees, self.parallel_trees = trees, inputs.params.num_parallel_tree
        self.pairs = max_pairs_by_level(depth, inputs.data.total_rows)
        self.levels = [
            full_level(inputs.bin_columns, level, self.pairs[level], level < depth - 1)
            for level in range(depth)
        ]
        self.histogram_bytes = pool_bytes_for(self.levels)
        self.layout = _TreeLayout(2 * sum(self.pairs), depth, _mask_words(inputs))
        # Beside the round that is growing, each that is kept is copied once more to be collected.
        by_memory = (inputs.budget.tree_bytes // (trees * self.layout.tree_bytes) - 1) // 2
        self.max_pending_rounds = min(by_memory, STRETCH_ROUNDS)


class StaticGrower:
    """A grower that launches every level at its largest size, so that the host never waits within a round."""

    is_capturable = True

    def __init__(self, plan: _StaticTreePlan, builders: Sequence[LevelBuilder], backend: Backend) -> None:
        """There is a builder for each lane. An output's trees share a lane, since they add to its margins."""
        self.max_pending_rounds = plan.max_pending_rounds
        self._plan, self._builders, self._backend = plan, builders, backend
        self._lane_of = np.arange(plan.trees) // plan.parallel_trees % len(builders)
        self.lanes: Sequence[Sequence[int]] = [
            np.flatnonzero(self._lane_of == lane).tolist() for lane in range(len(builders))
        ]
        self._round = backend.zeros((plan.trees, plan.layout.tree_bytes), np.uint8)
        self._trees = [plan.layout.tree_in(data) for data in self._round]
        self._kept = RoundLog(self._round, plan.max_pending_rounds, backend)
        for levels in builders:
            levels.fit_to(self._trees[0])
            levels.reserve(plan.levels[-1].pairs)
            levels.pool.reserve(plan.histogram_bytes)

    def grow(self, number: int, gradients: Sequence[Array], units: Array, margins: Sequence[Array]) -> Tree:
        tree, levels = self._trees[number], self._builders[self._lane_of[number]]
        levels.start_tree(number, gradients, units)
        for level, next_pairs in zip(self._plan.levels, self._plan.pairs[1:], strict=True):
            evaluated = levels.evaluate_splits(
                tree, level.depth, level.pairs, is_last=not level.keep_histograms
            )
            levels.apply_splits(tree, evaluated, next_pairs)
        levels.update_margins(tree, level.depth, margins)
        return tree

    def keep(self) -> None:
        self._kept.append()

    def collect(self, rounds: int) -> Iterator[Tree]:
        layout = self._plan.layout
        kept = self._kept.take(rounds).reshape(-1, layout.tree_bytes)
        if kept.nbytes >= _MIN_TRIMMED_BYTES:
            layout, kept = layout.trimmed(kept, self._backend)
        return layout.trees_in(self._backend.start_download(kept))


class _GrownShape(NamedTuple):
    """What the host knows of a tree whose levels have been grown on the device."""

    size: int
    last_depth: int  # Of the last level that was searched.
    leaf_ancestors: np.ndarray | None  # Under `max_leaves`; see `LeafLimit`.


class DynamicGrower:
    """A grower that reads each level's splits on the host, and so can grow trees of any depth."""

    is_capturable = False
    max_pending_rounds = 1 << 31

    def __init__(self, inputs: GrowerInputs, trees: int, levels: LevelBuilder, backend: Backend) -> None:
        self.lanes: Sequence[Sequence[int]] = [range(trees)]
        self._params, self._levels, self._backend = inputs.params, levels, backend
        self._tree = _new_tree(_FIRST_NODES, _mask_words(inputs), backend)
        self._grown: list[Tree] = []
        levels.fit_to(self._tree)
        levels.pool.reserve(_FIRST_HISTOGRAM_BYTES // inputs.sketch_size)

    def grow(
        self, number: int, gradients: Sequence[Array], units: Array, margins: Sequence[Array]
    ) -> Tree | VectorTree:
        self._levels.start_tree(number, gradients, units)
        size, last_depth, leaf_ancestors = self._grow_levels()
        if leaf_ancestors is not None:  # Rows are already in the nodes that will be pruned.
            self._tree.nodes[:size] = self._tree.nodes[self._backend.upload(leaf_ancestors)]
        self._levels.update_margins(self._tree, last_depth, margins)
        self._grown.append(self._download(size, leaf_ancestors))
        return self._tree

    def keep(self) -> None:
        pass

    def collect(self, rounds: int) -> Iterator[Tree]:
        grown, self._grown = self._grown, []
        return iter(grown)

    def _grow_levels(self) -> _GrownShape:
        params, levels = self._params, self._levels
        limit = LeafLimit(params.max_leaves, params.grow_policy == "lossguide") if params.max_leaves else None
        size = width = 1  # The nodes of the tree, and of its deepest level.
        for depth in count():
            is_last = depth + 1 == params.max_depth
            evaluated = levels.evaluate_splits(self._tree, depth, (width + 1) // 2, is_last)
            width = 2 * self._choose_splits(evaluated, width, limit)
            size += width
            self._reserve_nodes(size)
            levels.apply_splits(self._tree, evaluated, width // 2)
            if is_last or not width:
                break
        return _GrownShape(size, depth, limit.leaf_ancestors(size) if limit else None)

    def _choose_splits(self, evaluated: EvaluatedLevel, width: int, limit: LeafLimit | None) -> int:
        """Cancel the splits that `max_leaves` rules out, and return how many of the `width` nodes split."""
        on_device = evaluated.buffers.best_split_keys[:width]
        split_keys = self._backend.download(on_device)
        if limit and limit.admit(split_keys):
            self._backend.write(split_keys, on_device)
        return int(np.count_nonzero(split_keys))

    def _reserve_nodes(self, size: int) -> None:
        if size <= len(self._tree.nodes):
            return
        old, self._tree = self._tree, _new_tree(1 << size.bit_length(), self._tree.mask_words, self._backend)
        for before, after in zip(old[:-1], self._tree[:-1], strict=True):
            after[: len(before)] = before
        self._levels.fit_to(self._tree)

    def _download(self, size: int, leaf_ancestors: np.ndarray | None) -> Tree:
        downloads = [self._backend.start_download(array[:size]) for array in self._tree[:3]]
        nodes, conditions, masks = (finish() for finish in downloads)
        grown = Tree(
            nodes=as_records(nodes, NODE),
            conditions=as_records(conditions, SPLIT_CONDITION),
            masks=masks,
            level_starts=np.array([0, 1], np.int32),
            mask_words=self._tree.mask_words,
        )
        return grown if leaf_ancestors is None else prune(grown, leaf_ancestors)


class VectorGrower(DynamicGrower):
    """A grower that finds splits from a gradient sketch, and then fits each leaf to all outputs."""

    def __init__(
        self, inputs: GrowerInputs, trees: int, levels: LevelBuilder, backend: Backend, comm: Communicator
    ) -> None:
        super().__init__(inputs, trees, levels, backend)
        self._inputs, self._comm = inputs, comm
        self._leaves = [backend.row_array((page.rows,), np.float32) for page in inputs.data.pages]

    def grow(
        self, number: int, gradients: Sequence[Array], units: Array, margins: Sequence[Array]
    ) -> Tree | VectorTree:
        inputs, levels, backend = self._inputs, self._levels, self._backend
        levels.start_tree(number, gradients, units)
        size, last_depth, leaf_ancestors = self._grow_levels()
        self._find_leaves(size, last_depth, leaf_ancestors)
        grown = self._download(size, leaf_ancestors)
        sums = sum_by_node(grown, self._leaves, gradients, units, inputs.subset, backend, self._comm)
        assert levels.sketch is not None
        if np.isnan(backend.download(levels.sketch.units)).any():  # The sketch overflowed.
            sums[:] = np.nan
        eta = float(backend.download(inputs.round_state.eta)[0])
        self._grown.append(with_vector_leaves(grown, sums, levels.params, eta))
        tree = upload_tree(self._grown[-1], backend)
        assert isinstance(tree, VectorTree)
        for leaves, page_margins in zip(self._leaves, margins, strict=True):
            backend.add_leaf_vectors(leaves, tree.values, page_margins)
        return tree

    def _find_leaves(self, size: int, last_depth: int, leaf_ancestors: np.ndarray | None) -> None:
        """Note each row's leaf, by the number that it has once the tree is pruned."""
        numbers = np.arange(size)
        if leaf_ancestors is not None:
            numbers = np.cumsum(leaf_ancestors == numbers)[leaf_ancestors] - 1
        for leaves in self._leaves:
            leaves.fill(0)
        numbered = self._tree._replace(nodes=self._backend.upload(numbered_nodes(numbers)))
        self._levels.update_margins(numbered, last_depth, self._leaves)


def _new_tree(nodes: int, mask_words: int, backend: Backend) -> Tree:
    return Tree(
        nodes=backend.zeros((nodes,), NODE),
        conditions=backend.zeros((nodes,), SPLIT_CONDITION),
        masks=backend.zeros((nodes, mask_words), np.uint32),
        level_starts=backend.zeros((nodes // 2 + 3,), np.int32),
        mask_words=mask_words,
    )


def _mask_words(inputs: GrowerInputs) -> int:
    return MASK_WORDS * inputs.bin_columns.max_per_categorical
