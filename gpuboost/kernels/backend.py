"""The interface between the engine and the kernels.

The engine is written once against `Backend`. `CpuBackend` and `CudaBackend` implement it, and give the same
results bit for bit. Each kernel is compiled when it is first called.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from gpuboost.kernels.forest_structs import (
    BootstrapSample,
    CompactHistograms,
    Criterion,
    NodeBatch,
    Statistics,
)
from gpuboost.kernels.layouts import BinColumnTables, Bins, ColumnUse, DenseBins, DenseLayout, SparseBins
from gpuboost.kernels.message_structs import BinFormat, SentBins
from gpuboost.kernels.ranking_structs import (
    GroupLayout,
    LambdaSums,
    PairSampling,
    PositionBias,
    RocSums,
    SortOrder,
    SwapDeltas,
)
from gpuboost.kernels.structs import AllowedFeatures, Level, RandomStream, SplitBuffers, SplitParams, Tree
from gpuboost.kernels.vector_structs import SketchHistograms
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.elementwise import Apply, ElementwiseFunction, Inputs
from gpuboost.runtime.scratch import Scratch, ScratchBuffer

# No number has these bits, so they mark a free slot in a table of values.
FREE_SLOT = -1


class StagingBuffer(Protocol):
    """A buffer on the device into which pages of external memory are loaded, one at a time."""

    data: Array  # uint8

    def load(self, source: np.ndarray | ScratchBuffer) -> None:
        """Start to load a page once the kernels launched so far have run, and return at once."""

    def wait_loaded(self) -> None:
        """Make later kernels see the page. Raise if the page was damaged on disk."""

    def on_host(self, size: int) -> np.ndarray:
        """Return the first `size` bytes on the host. They are valid until the buffer is used again."""

    def copy_to_host(self, size: int) -> np.ndarray:
        """Return a lasting copy of the first `size` bytes, in host memory from which `load` is fast."""


class ColumnCompactor(Protocol):
    """A compact page, which stands in for a dense one while a tree is grown."""

    page: DenseBins

    def gather(self, in_tree: Array) -> None:
        """Fill the page with column 0 and the columns of the features that are set in uint8 `in_tree`."""


class Backend(Protocol):
    """The arrays and kernels of one device, for one rank."""

    name: str  # "cpu" or "cuda"
    is_async: bool  # Whether kernels run after their calls have returned.
    apply: Apply  # Runs an elementwise function over arrays.

    # Arrays and resources

    @property
    def xp(self) -> ModuleType:
        """The array module: NumPy or CuPy."""

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Allocate zeros. On a GPU, a record type becomes bytes along one more axis; see `as_records`."""

    def row_array(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Allocate an uninitialized array that has an item for every row. The CPU may map it from a file."""

    def upload(self, array: Array) -> Array:
        """Return the array where the kernels can read it, without a copy if it is there already."""

    def write(self, source: np.ndarray, target: Array) -> None:
        """Copy a host array into an existing contiguous array on the device."""

    def download(self, array: Array) -> np.ndarray:
        """Call `wait`, and then return the array on the host."""

    def start_download(self, array: Array) -> Callable[[], np.ndarray]:
        """Copy the array as the kernels launched so far leave it, if possible without waiting for them.

        The result is a function, to be called once, that waits for the copy and returns it.
        """

    def wait(self) -> None:
        """Wait for the kernels and collectives launched so far. Raise if the job was aborted."""

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Return a callable that repeats `step`, on a GPU as a CUDA graph.

        `step` must make the same calls on the same arrays every time, the first too. A call may only record
        its kernels, or be abandoned halfway, so it must not set up anything for later calls.
        """

    def run_concurrently(self, steps: Sequence[Callable[[], None]]) -> None:
        """Run independent steps, on a GPU at the same time.

        The first runs on the current stream. The others get streams of their own, and must not allocate.
        """

    def copy_in_turn(self, source: Array, target: Array, counters: Array) -> None:
        """Copy row `n` of one int64 matrix to row `n` of another, where `n` counts the earlier calls.

        Each of the int64 `counters` holds `n`, and is incremented. A matrix with fewer rows uses its last.
        """

    def new_staging_buffer(self, size: int, reads_disk: bool) -> StagingBuffer:
        """Allocate a staging buffer of `size` bytes."""

    def set_host_limits(self, scratch: Scratch, mapped_bytes: int, thread_bytes: int) -> None:
        """Give the CPU backend its limits from the `MemoryPlan`. The CUDA backend ignores them."""

    def free_cached_memory(self) -> None:
        """Free the memory that is cached for reuse, so that large arrays fit."""

    def close(self) -> None:
        """Free the backend's CUDA graphs, threads and files."""

    # Binning

    def dense_layouts(self, bin_columns: int) -> tuple[DenseLayout, DenseLayout]:
        """Return the fastest and the smallest layout for dense training rows."""

    def collect_distinct(self, values: Array, slots: Array, counts: Array, limit: int) -> None:
        """Add the bits of each feature's values, other than NaN, to the feature's hash table.

        `slots` is int32 `[features, a power of two above limit]`. `counts` says how many values each table
        holds. A feature is abandoned once its count passes `limit`.
        """

    def bin_rows(self, values: Array, bin_columns: BinColumnTables, bins: DenseBins, first_row: int) -> None:
        """Bin float32 rows into a dense page, starting at the page's row `first_row`."""

    def bin_entries(
        self, features: Array, values: Array, bin_columns: BinColumnTables, bins: SparseBins, first: int
    ) -> None:
        """Bin sparse entries into a page, starting at the page's entry `first`. `features` is int32."""

    # Gradient quantization

    def add_exactly(self, values: Array, limbs: Array, absolute: bool = False) -> None:
        """Sum float32 `[batch, rows, 1 or 2]` over its rows, exactly, into int64 `[batch, 1 or 2, LIMBS]`."""

    def apply_and_add_magnitudes(
        self, function: ElementwiseFunction, inputs: Inputs, pairs: Array, magnitudes: Array
    ) -> None:
        """Write a function's two results to float32 `[rows, 2]`, and add their absolute values to exact sums.

        It equals `apply` followed by `add_exactly`, but a GPU makes only one pass over the rows.
        """

    def choose_units(self, magnitudes: Array, total_rows: int, units: Array, is_wide: bool = False) -> None:
        """Choose a fixed-point unit from each exact sum of absolute values, and reset the sums to zero.

        A unit is the power of two that the integer 1 stands for. It is NaN if the sum overflowed.
        """

    # Row and column sampling

    def count_importances(self, gradients: Array, counts: Array) -> None:
        """Count float32 `[rows, 2]` gradient pairs by importance, into int64 `[IMPORTANCE_BUCKETS]`."""

    def choose_sample_rate(self, counts: Array, wanted_rows: float, rate: Array) -> None:
        """Set float64 `[1]` to the probability per unit of importance that samples `wanted_rows`."""

    def sample_rows(
        self,
        partitioner: Any,
        runs: Array,
        random: RandomStream,
        rate: Array,
        gradients: Array | None,
        scaled: Array | None,
    ) -> None:
        """Mark and list, in the partitioner, the rows that the tree will learn from.

        Without `gradients`, each row is taken with probability `rate`. With them, that is multiplied by the
        row's importance, and `scaled` gets its gradient pair divided by the probability, or zeros.
        """

    def sampled_rows(self, partitioner: Any) -> Array:
        """Wait for the rows that `sample_rows` took, and return them. `partition_rows` overwrites them."""

    def select_fold_rows(
        self, partitioner: Any, chosen: Array, sample: Any | None, gradients: Array, spread: Array
    ) -> None:
        """Mark and list the `chosen` rows, or those of them that the partitioner `sample` has marked.

        Their gradient pairs are scattered to their rows in `spread`. Other rows keep their marks.
        """

    def take_rows(self, values: Array, chosen: Array, taken: Array) -> None:
        """Copy `values[..., chosen]` into `taken`. Both are contiguous float32, and `chosen` is int32."""

    def take_entries(self, bins: SparseBins, chosen: Array, starts: Array, taken: Array) -> None:
        """Copy the entries of row `chosen[i]` into `taken` from `starts[i]` on, as far as they fit."""

    def sample_features(
        self, offered: Array, count: int, random: RandomStream, kept: Array, weights: Array | None = None
    ) -> None:
        """Set, in each row of uint8 `kept`, a random `count` of the features that are set in `offered`.

        With float64 `weights` from 1e-30 to 1, each next feature is drawn in proportion to its weight.
        """

    def new_column_compactor(
        self, page: DenseBins, bin_columns: BinColumnTables, use: ColumnUse, max_bytes: int
    ) -> ColumnCompactor | None:
        """Return a compactor for a resident page, unless it would not pay or would need more memory."""

    def forbid_interactions(
        self, tree: Tree, depth: int, bin_columns: BinColumnTables, groups: Array, allowed: Array
    ) -> None:
        """Allow each node only the features on its path, and those of the groups that hold the path."""

    # Row partitioning. A partitioner is the backend's own record of which node each row of a page is in.

    def new_partitioner(self, rows: int, is_sampled: bool, spare_bytes: int = 0) -> Any:
        """Allocate a partitioner with no row marked. Call `grow_partitioner` before using it.

        It may spend `spare_bytes` on a copy of the gradients that `partition_rows` is given. Then
        `build_histograms` must be given the same ones.
        """

    def grow_partitioner(self, partitioner: Any, tree: Tree) -> Any:
        """Return the partitioner enlarged for all the nodes that `tree` can hold."""

    def reset_partitioner(self, partitioner: Any, rows: int) -> None:
        """Make an unsampled partitioner serve a page of fewer rows than it was allocated for."""

    def partition_rows(
        self, bins: Bins, gradients: Array, partitioner: Any, tree: Tree, level: Level, to_clear: Array | None
    ) -> bool:
        """Move a page's rows down to the level's depth, and list the rows of each node that is built.

        Return whether it has also set the histograms `to_clear` to zero, which it does where that saves time.
        """

    def add_leaves(
        self,
        bins: Bins,
        partitioner: Any | None,
        tree: Tree,
        margins: Array,
        scale: float = 1.0,
        depth: int = 0,
    ) -> None:
        """Add `scale` times each row's leaf value to its margin.

        At `depth` 0, rows start at the root, and no partitioner is needed. Otherwise the partitioner must
        have moved them to that depth, from which each is at most one step from its leaf.
        """

    # Histograms and splits

    def build_histograms(
        self,
        bins: Bins,
        gradients: Array,
        partitioner: Any,
        tree: Tree,
        level: Level,
        bin_columns: BinColumnTables,
        features: AllowedFeatures,
        buffers: SplitBuffers,
        is_first: bool,
        is_wide: bool = False,
        sketch: SketchHistograms | None = None,
    ) -> None:
        """Add a page's float32 `[rows, 2]` gradient pairs to the level's built histograms.

        The page that `is_first` starts them from zero. Hessians round up, so that a row with any weight
        always counts. Column 0 is always built, for the root's sum. `is_wide` is as given to `choose_units`.
        With a `sketch`, the gradients have a first axis of its outputs, and the histograms of all are built.
        """

    def fill_missing(self, level: Level, bin_columns: BinColumnTables, buffers: SplitBuffers) -> None:
        """Give each column's missing bin the rest of the node's total, after the last sparse page."""

    def make_root(
        self, tree: Tree, bin_columns: BinColumnTables, buffers: SplitBuffers, params: SplitParams
    ) -> None:
        """Create the root from the first column's histogram. Its value is NaN if gradients overflowed."""

    def evaluate_splits(
        self,
        tree: Tree,
        level: Level,
        bin_columns: BinColumnTables,
        features: AllowedFeatures,
        buffers: SplitBuffers,
        params: SplitParams,
        sketch: SketchHistograms | None = None,
    ) -> None:
        """Get the siblings' histograms by subtraction, and find each node's best split.

        With a `sketch`, gains and hessians are summed over its outputs, and candidates have no sums.
        """

    def apply_splits(
        self,
        tree: Tree,
        level: Level,
        bin_columns: BinColumnTables,
        features: AllowedFeatures,
        buffers: SplitBuffers,
        params: SplitParams,
        max_pairs: int,
    ) -> None:
        """Split each node that has a split key, and create the next level, of at most `max_pairs`."""

    # Vector leaves. Gradients are float32 `[outputs, rows, 2]`, and `leaves` are node numbers in float32.

    def sketch_gradients(self, gradients: Array, members: Array, chosen: Array | None, sketch: Array) -> None:
        """Deal the int32 `members` in turn to the outputs of `sketch`, and write the sum of each one's pairs.

        A member is twice an output, plus 1 to negate its gradients. Row `i` goes to any `chosen[i]`.
        """

    def sum_by_leaf(self, gradients: Array, units: Array, leaves: Array, sums: Array) -> None:
        """Add each row's pairs, quantized as for a histogram, to its leaf in int64 `[outputs, nodes, 2]`."""

    def add_leaf_vectors(self, leaves: Array, values: Array, margins: Array, scale: float = 1.0) -> None:
        """Add `scale` times each row's leaf in float32 `[outputs, nodes]` to `[outputs, rows]`."""

    # Messages between ranks

    def list_sent_bins(self, needed: Array, sent: SentBins) -> None:
        """Fill `sent` from uint8 `[levels, features]`, which says what each level may split on."""

    def pack_histograms(
        self, histograms: Array, sent: SentBins, length: int, bin_format: BinFormat, message: Array
    ) -> None:
        """Pack the first `length` listed bins of `[slots, bins, 2]` into int64 `[shards, slots, words]`."""

    def unpack_histograms(
        self, shard: Array, sent: SentBins, length: int, bin_format: BinFormat, histograms: Array
    ) -> None:
        """Write this rank's shard of a message, `[slots, words]`, to its bins. Other bins are left alone."""

    def pick_best_splits(self, gathered: Array, best_split_keys: Array, best_splits: Array) -> None:
        """Give each node the split with the highest key. A row of `gathered` has one rank's two arrays."""

    # Random forests

    def max_small_node_rows(self, bins: int, statistics: int) -> int:
        """Return the most rows that a node may have for `evaluate_small_nodes`.

        `bins` is the largest number of bins in a column.
        """

    def parts_per_node(self, nodes: int) -> int:
        """Return into how many parts to divide each node's columns, to keep the device busy."""

    def bootstrap_rows(
        self,
        sample: BootstrapSample,
        statistics: Statistics,
        runs: Array,
        keys: Array,
        poisson_cdf: Array,
        sums: Array,
    ) -> None:
        """Draw each tree's rows into its root, and add them to int64 `[trees, ROOT_COPIES, statistics]`.

        `poisson_cdf` is float64 `[MAX_DRAWS]`: the probability of being drawn at most 0, 1, ... times.
        """

    def sample_node_columns(self, batch: NodeBatch, first_bin_columns: Array, features: int) -> None:
        """Fill each node's slots with the columns of its next `features` random features."""

    def list_small_node_rows(
        self, sample: BootstrapSample, places: Array, ends: Array, listed: Array
    ) -> None:
        """List the rows of each node whose place is `NOWHERE`, backwards from its item of `ends`.

        That item is left at the start of the node's rows.
        """

    def evaluate_small_nodes(
        self,
        bins: Bins,
        sample: BootstrapSample,
        listed: Array,
        starts: Array,
        batch: NodeBatch,
        bin_columns: BinColumnTables,
        statistics: Statistics,
        criterion: Criterion,
    ) -> None:
        """Find the best splits of nodes whose rows are all in this page, with histograms kept in cache."""

    def mark_occupied_bins(
        self, bins: Bins, sample: BootstrapSample, batch: NodeBatch, histograms: CompactHistograms
    ) -> None:
        """Set the bit of each bin that holds one of the page's rows."""

    def count_occupied_bins(self, occupied: Array, counts: Array) -> None:
        """Count the set bits of each slot."""

    def build_forest_histograms(
        self,
        bins: Bins,
        sample: BootstrapSample,
        batch: NodeBatch,
        histograms: CompactHistograms,
        statistics: Statistics,
    ) -> None:
        """Add a page's rows to the compact histograms."""

    def evaluate_large_nodes(
        self,
        batch: NodeBatch,
        histograms: CompactHistograms,
        bin_columns: BinColumnTables,
        statistics: Statistics,
        criterion: Criterion,
    ) -> None:
        """Find the best splits from the compact histograms, which it overwrites."""

    def partition_forest_rows(
        self, bins: Bins, sample: BootstrapSample, splits: Array, children: Array
    ) -> None:
        """Move each open node's rows, by its split, to one of its int64 `[open nodes, 2]` children."""

    # Ranking

    def sort_groups(self, layout: GroupLayout, scores: Array, ranking: SortOrder, spare: Array) -> None:
        """Sort each query group by its float32 scores. `spare` is scratch space as large as the keys."""

    def add_pair_gradients(
        self,
        layout: GroupLayout,
        ranking: SortOrder,
        margins: Array,
        swaps: SwapDeltas,
        pairing: PairSampling,
        round_key: Array,
        bias: PositionBias,
        lambdas: LambdaSums,
    ) -> None:
        """Add each pair's LambdaMART gradient and hessian to both of its rows."""

    def write_pair_gradients(
        self,
        layout: GroupLayout,
        ranking: SortOrder,
        lambdas: LambdaSums,
        weights: Array,
        normalize: int,
        out: Array,
    ) -> None:
        """Write the sums to float32 `[rows, 2]`, times each group's weight.

        With `normalize`, they are also multiplied by log2(1 + s) / s, for the group's sum of lambdas s.
        """

    def count_lower_scores(self, layout: GroupLayout, scores: Array, counts: Array) -> None:
        """Count, for each row, 2 for each later row of its group with a lower score and 1 for a tie."""

    def roc_area(
        self, ranking: SortOrder, sums: RocSums, all_pairs: float, scale: float, area: Array
    ) -> None:
        """Set int64 `[1]` to `scale` times the area under the ROC curve of one sorted group.

        `all_pairs` is the product of the positive and the negative weight.
        """


def as_records(array: Array, dtype: np.dtype, shape: tuple[int, ...] = (-1,)) -> Array:
    """View a host array as records. A GPU array stays as it is, since kernels need only its address."""
    return array.view(dtype).reshape(shape) if isinstance(array, np.ndarray) else array
