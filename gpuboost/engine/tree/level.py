"""The steps that add a level to a tree.

1. Sample the columns, and apply the interaction constraints. At the root, compact the columns if that pays.
2. Partition the rows by the previous level's splits, and build the histograms. For `min_child_samples`, count
   the rows too.
3. Sum the histograms over the ranks. A large level sends some nodes while it builds the next.
4. Evaluate the splits. If each rank evaluates a shard of the features, share the best.
5. Apply the best splits, which creates the next level.

For vector leaves, each output of a gradient sketch has histograms of its own, and step 4 reads them all.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.engine.cost_model import LIGHTER_SHARE
from gpuboost.engine.random import hashed
from gpuboost.engine.tree.column_sampling import ColumnSampler
from gpuboost.engine.tree.compaction import Compactor
from gpuboost.engine.tree.gradient_noise import GradientNoise
from gpuboost.engine.tree.gradient_sketch import GradientSketch
from gpuboost.engine.tree.histogram_pool import HistogramPool
from gpuboost.engine.tree.inputs import (
    GrowerInputs,
    make_column_compactor,
    make_exchange,
    make_row_counter,
    make_split_params,
    spare_bytes_per_partitioner,
)
from gpuboost.engine.tree.row_sampling import make_row_sampler
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.layouts import Bins, SparseLayout
from gpuboost.kernels.structs import (
    CANDIDATE,
    AllowedFeatures,
    Level,
    RandomStream,
    SplitBuffers,
    Tree,
)
from gpuboost.kernels.vector_structs import SketchHistograms
from gpuboost.runtime.arrays import Array


class EvaluatedLevel(NamedTuple):
    """A level whose best splits are known but not yet applied."""

    level: Level
    features: AllowedFeatures
    buffers: SplitBuffers


class _Stage(NamedTuple):
    """Some sibling pairs of a level, with the buffers in which their histograms are built."""

    level: Level
    buffers: SplitBuffers  # Of a sketch's first output.
    sketch: SketchHistograms | None

    def by_output(self) -> list[SplitBuffers]:
        return self.sketch.by_output(self.buffers) if self.sketch else [self.buffers]

    def divided(self, count: int) -> list["_Stage"]:
        """Return that many stages, with about equal parts of the pairs."""
        if count == 1:
            return [self]
        level, buffers, sketch = self
        stages = []
        for first, end in pairwise(level.pairs * number // count for number in range(count + 1)):
            slot = first * level.built_by_pair
            stages.append(
                _Stage(
                    level._replace(first_pair=level.first_pair + first, pairs=end - first),
                    buffers._replace(histograms=buffers.histograms[slot:]),
                    sketch._replace(first=sketch.first + slot * level.total_bins) if sketch else None,
                )
            )
        return stages


class LevelBuilder:
    """Runs the steps of each level for a grower, and owns their buffers.

    After `fit_to` and `reserve`, no step on resident pages allocates or reads a result on the host.
    """

    def __init__(self, inputs: GrowerInputs, backend: Backend, comm: Communicator) -> None:
        params, data, budget = inputs.params, inputs.data, inputs.budget
        self._inputs, self._backend, self._comm = inputs, backend, comm
        self._counter = make_row_counter(inputs, backend)
        count_bits = self._counter.bits if self._counter else 0
        self.params = make_split_params(inputs, count_bits)
        self._exchange = make_exchange(inputs, bool(self._counter), backend, comm)
        message_bytes = self._exchange.bytes if self._exchange else 0
        pool_bytes, is_wide = budget.histogram_bytes - message_bytes, inputs.scaling.has_wide_sums
        self.pool = HistogramPool(inputs.bin_columns, pool_bytes, backend, inputs.sketch_size)
        self.sketch = None
        if inputs.leaf_size > 1:
            self.sketch = GradientSketch(inputs.sketch_size, data, inputs.subset, is_wide, backend, comm)
        self._column_sampler = ColumnSampler(
            inputs.schema,
            inputs.bin_columns,
            inputs.category_pairs,
            params,
            backend,
            inputs.round_state.key,
            draws_ahead=bool(self._exchange),
        )
        if self._exchange and not self._column_sampler.varies_by_tree:
            self._exchange.choose_features(self._column_sampler.needed)
        self.column_compactor = make_column_compactor(inputs, self._column_sampler, backend)
        self._bins: Iterable[Bins] = [self.column_compactor.page] if self.column_compactor else data.bins
        if self.column_compactor and not self._column_sampler.samples_by_tree:
            self.column_compactor.gather(self._column_sampler.in_tree)
        self._row_sampler = make_row_sampler(data, inputs.subset, params, backend, comm, is_wide)
        self._compactor = Compactor(data.bins, budget.compact_rows, backend) if budget.compact_rows else None
        self._measures_noise = inputs.bin_columns.has_sets_beside_statistics
        page_rows = max((page.rows for page in data.pages), default=0)
        self._noise = GradientNoise(page_rows if self._measures_noise else 0, backend, comm)
        spare_bytes = spare_bytes_per_partitioner(inputs, bool(self._counter))
        self._partitioners = [
            backend.new_partitioner(page.rows, bool(self._row_sampler), spare_bytes) for page in data.pages
        ]
        self._best_split_keys = backend.zeros((0,), np.int64)
        self._no_best_splits = self._best_splits = backend.zeros((0, 0), CANDIDATE)

    def fit_to(self, tree: Tree) -> None:
        """Enlarge the row partitioners for trees of that capacity."""
        self._partitioners = [
            self._backend.grow_partitioner(partitioner, tree) for partitioner in self._partitioners
        ]
        if self._compactor:
            self._compactor.fit_to(tree)

    def reserve(self, pairs: int) -> None:
        """Allocate the per-node buffers for a level of that many sibling pairs."""
        if 2 * pairs > len(self._best_split_keys):
            self._best_split_keys = self._backend.zeros((2 * pairs,), np.int64)
            self._column_sampler.reserve(2 * pairs)

    def start_tree(self, number: int, gradients: Sequence[Array], units: Array) -> None:
        """Sample the rows for the round's tree `number`, and compact them if the memory plan says so."""
        if self.sketch:
            random = RandomStream(self._inputs.round_state.key, hashed("sketch", number))
            self.sketch.compute(gradients, units, random)
            if self._measures_noise:
                self.sketch.measure_noise(self._noise)
            # Rows are sampled and counted as for a tree of the sketch's first output.
            gradients, units = [pairs[0] for pairs in gradients], self.sketch.units[0]
        elif self._measures_noise:
            self._noise.measure(gradients, units)
        if self._row_sampler:
            random = RandomStream(self._inputs.round_state.key, hashed("rows", number))
            gradients, units = self._row_sampler.sample(gradients, units, self._partitioners, random)
        self._number, self._gradients, self._units = number, gradients, units
        self._is_compact = bool(self._compactor and self._compactor.gather(self._partitioners, gradients))
        if self._counter:
            self._units = self._counter.coarsened(units)
            learned = [self._compactor.page[2]] if self._compactor and self._is_compact else gradients
            self._count_pairs = self._counter.count_pairs(learned)
            if self.sketch:
                self.sketch.units[0] = self._units

    def evaluate_splits(self, tree: Tree, depth: int, pairs: int, is_last: bool) -> EvaluatedLevel:
        """Find the best split of each node of a level, in batches if its histograms do not fit at once."""
        self.reserve(pairs)
        features = self._column_sampler.choose(tree, self._number, depth, pairs, self._inputs.tables)
        if self.column_compactor and not depth and self._column_sampler.samples_by_tree:
            self.column_compactor.gather(features.in_tree)
        exchange = self._exchange
        if exchange and not depth and self._column_sampler.varies_by_tree:
            exchange.choose_features(self._column_sampler.needed)
        owned, is_sharded = (exchange.owned(features), exchange.is_sharded) if exchange else (features, False)
        batches = self.pool.batches(depth, pairs, is_last)
        best_splits = self._best_splits_for(pairs) if is_sharded or len(batches) > 1 else self._no_best_splits
        for batch in batches:
            sketch = self.pool.sketch_histograms(batch, self.sketch.units) if self.sketch else None
            buffers = self._buffers_for(batch, best_splits)
            self._build_and_sum(
                tree, features, _Stage(batch, buffers, sketch), depth > 0 and batch is batches[0]
            )
            if not depth and not batch.first_column:
                self._backend.make_root(tree, self._inputs.tables, buffers, self.params)
            self._backend.evaluate_splits(
                tree, batch, self._inputs.tables, owned, buffers, self.params, sketch
            )
        if exchange and is_sharded:
            exchange.share_best_splits(2 * pairs, buffers)
        return EvaluatedLevel(batch, features, buffers)

    def apply_splits(self, tree: Tree, evaluated: EvaluatedLevel, max_pairs: int) -> None:
        """Split the level's nodes, which creates a next level of at most `max_pairs` sibling pairs."""
        level, features, buffers = evaluated
        self._backend.apply_splits(
            tree, level, self._inputs.tables, features, buffers, self.params, max_pairs
        )

    def update_margins(self, tree: Tree, last_depth: int, margins: Sequence[Array]) -> None:
        """Add each row's leaf value to its margin."""
        depth = 0 if self._is_compact else last_depth
        for bins, partitioner, margin in zip(self._bins, self._partitioners, margins, strict=True):
            self._backend.add_leaves(bins, partitioner, tree, margin, depth=depth)

    def _buffers_for(self, level: Level, best_splits: Array) -> SplitBuffers:
        histograms, parents, candidates = self.pool.enter(level)
        return SplitBuffers(
            histograms=histograms,
            parents=parents,
            candidates=candidates,
            best_splits=best_splits,
            best_split_keys=self._best_split_keys,
            units=self._units,
            eta=self._inputs.round_state.eta,
            noise=self.sketch.noise if self.sketch else self._noise.value,
        )

    def _build_and_sum(
        self, tree: Tree, features: AllowedFeatures, batch: _Stage, must_partition: bool
    ) -> None:
        """Build a batch's histograms, and sum them over the ranks."""
        build = partial(self._partition_and_build_histograms, tree, features)
        stages = batch.divided(self._count_stages(batch.level))
        build(stages[0], batch.level if must_partition else None)
        if self._comm.size == 1:
            return
        for stage, following in zip_longest(stages, stages[1:]):
            meanwhile = partial(build, following, None) if following else None
            for output, buffers in enumerate(stage.by_output()):
                built = buffers.histograms[: stage.level.built]
                if self._exchange:
                    self._exchange.sum_histograms(built, stage.level.depth, None if output else meanwhile)
                else:
                    self._comm.reduce_in_place(built)

    def _count_stages(self, level: Level) -> int:
        """Return in how many stages to build a batch, which is the same on every rank.

        External memory gets one stage, since each would read all pages again.
        """
        inputs = self._inputs
        if not self._exchange or not inputs.budget.is_resident:
            return 1
        rows = inputs.data.total_rows * inputs.params.subsample * LIGHTER_SHARE / self._comm.size
        return self._exchange.stages(level, rows * self._column_sampler.max_columns_of_a_tree)

    def _partition_and_build_histograms(
        self, tree: Tree, features: AllowedFeatures, stage: _Stage, to_partition: Level | None
    ) -> None:
        """Partition and sum each page while it is loaded, so that only counting reads it a second time."""
        backend, tables, is_wide = self._backend, self._inputs.tables, self._inputs.scaling.has_wide_sums
        level, buffers, sketch = stage
        if not self._partitioners:  # This rank has no rows.
            for of_output in stage.by_output():
                of_output.histograms[: level.built].fill(0)
        for number, (bins, partitioner, own) in enumerate(self._pages()):
            must_clear = number == 0
            if to_partition:
                to_clear = buffers.histograms[: level.built] if must_clear and not sketch else None
                is_cleared = backend.partition_rows(bins, own, partitioner, tree, to_partition, to_clear)
                must_clear = must_clear and not is_cleared
            pairs = self.sketch.pages[number] if self.sketch else own
            backend.build_histograms(
                bins, pairs, partitioner, tree, level, tables, features, buffers, must_clear, is_wide, sketch
            )
        if self._counter:
            self._counter.make_room(buffers.histograms[: level.built])
            counting = buffers._replace(units=self._counter.count_units)
            for (bins, partitioner, _), pairs in zip(self._pages(), self._count_pairs, strict=True):
                backend.build_histograms(
                    bins, pairs, partitioner, tree, level, tables, features, counting, is_first=False
                )
        if isinstance(self._inputs.data.bins.placement.layout, SparseLayout):
            for of_output in stage.by_output():
                backend.fill_missing(level, tables, of_output)

    def _pages(self) -> Iterable[tuple[Bins, Any, Array]]:
        if self._compactor and self._is_compact:
            return [self._compactor.page]
        return zip(self._bins, self._partitioners, self._gradients, strict=True)

    def _best_splits_for(self, pairs: int) -> Array:
        if 2 * pairs > len(self._best_splits):
            self._best_splits = self._backend.zeros(
                (2 * pairs, self._inputs.bin_columns.max_per_categorical), CANDIDATE
            )
        return self._best_splits
