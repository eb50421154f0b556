"""The tree ensemble, which turns encoded features into margins and predictions."""

import hashlib
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpuboost.model.derived import DerivedFeatures
from gpuboost.model.predict import cpu_traverse, dense_trees, traverse
from gpuboost.model.predict.batches import Encoded, library_of, shape_of
from gpuboost.model.trees import LEAF, Trees
from gpuboost.objectives import Objective, ObjectiveParams, objective_for
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of
from gpuboost.runtime.cpu.threads import Threads
from gpuboost.runtime.cuda.uploads import UploadCache
from gpuboost.runtime.elementwise import apply_on_cpu, apply_on_gpu

FOREST_OBJECTIVE = "reg:squarederror"  # Its values are plain sums of leaves.


@dataclass(frozen=True, eq=False)
class Ensemble:
    """A model's trees with their objective and base score. It knows nothing of column names or classes."""

    trees: Trees  # Round by round, and within a round output by output unless the leaves are vectors.
    objective_name: str
    base_score: np.ndarray  # float32 [outputs]
    settings: ObjectiveParams = field(default_factory=ObjectiveParams)
    parallel_trees: int = 1  # In each round: for each output, or with vector leaves for all at once.
    derived: DerivedFeatures = field(default_factory=DerivedFeatures)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the cached properties, which a worker can derive."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @cached_property
    def objective(self) -> Objective:
        return objective_for(self.objective_name, self.settings)

    @property
    def outputs(self) -> int:
        return len(self.base_score)

    @property
    def tree_groups(self) -> int:
        """The groups of parallel trees in a round: one for each output, or with vector leaves one for all."""
        return 1 if self.trees.has_vector_leaves else self.outputs

    @property
    def trees_per_round(self) -> int:
        return self.tree_groups * self.parallel_trees

    @property
    def rounds(self) -> int:
        return len(self.trees) // self.trees_per_round

    @property
    def output_of_trees(self) -> np.ndarray:
        """For each tree, the output that it adds to. With vector leaves it is 0, as in XGBoost's file."""
        return np.arange(len(self.trees)) % self.trees_per_round // self.parallel_trees

    def trees_of(self, rounds: range) -> range:
        """Return the numbers of the trees that belong to `rounds`."""
        return range(rounds.start * self.trees_per_round, rounds.stop * self.trees_per_round)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides a margin, and of nothing else."""
        trees, checksum = self.trees, hashlib.sha256(self.objective_name.encode())
        if self.parallel_trees > 1:
            checksum.update(f" x{self.parallel_trees}".encode())
        for array in (
            trees.starts,
            trees.left,
            trees.right,
            trees.feature,
            trees.category_starts,
            trees.categories,
        ):
            checksum.update(array.astype("<i8").tobytes())
        vectors = [trees.value[trees.left == LEAF]] if trees.has_vector_leaves else []
        for array in (self.base_score, trees.payloads, trees.missing_left, *vectors):
            checksum.update((array.astype("<f4") + np.float32(0)).tobytes())  # The sum makes -0 into 0.
        for table in self.derived.tables:
            keys = () if table.keys is None else table.keys
            checksum.update(np.concatenate([table.sources, keys], dtype="<i8", casting="unsafe").tobytes())
            checksum.update((table.values.astype("<f4") + np.float32(0)).tobytes())
        return checksum.hexdigest()[:32]

    def starting_margins(self, values: Encoded, base_margin: Array | None = None) -> Array:
        """Return the margins before any tree, as float32 `[outputs, rows]` where `values` are.

        `base_margin` replaces `base_score`.
        """
        xp = library_of(values)
        start = self._base_margin if base_margin is None else base_margin
        margins = xp.empty((self.outputs, shape_of(values)[0]), np.float32)
        if base_margin is None and start.size == 1:
            margins.fill(start.item())
        else:
            margins[:] = xp.asarray(start)
        return margins

    def margins(
        self, values: Encoded, rounds: range, threads: Threads, base_margin: Array | None = None
    ) -> Array:
        """Return `starting_margins` with the leaves of `rounds` added."""
        margins, values = self.starting_margins(values, base_margin), self.derived.appended_to(values)
        arguments = (self.trees_of(rounds), self.parallel_trees, margins)
        if library_of(values) is np:
            cpu_traverse.add_margins(values, self._cpu_trees, *arguments, threads)
        elif self.trees.has_vector_leaves:
            vectors = self._uploads.array(self.trees.value)
            traverse.add_vector_margins(values, self.gpu_trees, self.trees_of(rounds), vectors, margins)
        elif is_on_gpu(values) and margins.size <= traverse.FEW_MARGINS:
            traverse.add_few_margins(values, self.gpu_trees, *arguments)
        elif is_on_gpu(values) and self.outputs <= dense_trees.MAX_OUTPUTS and self._dense_trees:
            dense_trees.add_margins(values, self._uploads.record(self._dense_trees), *arguments)
        else:
            traverse.add_margins(values, self.gpu_trees, *arguments)
        return margins

    def leaves(self, values: Encoded, rounds: range, threads: Threads) -> Array:
        """Return the node, numbered within its tree, that each row ends in, as int32 `[rows, trees]`."""
        values, trees = self.derived.appended_to(values), self.trees_of(rounds)
        if library_of(values) is np:
            return cpu_traverse.find_leaves(values, self._cpu_trees, trees, threads)
        return traverse.find_leaves(values, self.gpu_trees, trees)

    def predictions(self, margins: Array, threads: Threads) -> Array:
        """Apply the objective's link to `margins` in place, and return them."""
        link = self.objective.link
        if link.is_identity:
            return margins
        scratch = namespace_of(margins).empty((link.scratch_rows, margins.shape[1]), np.float32)
        link.predict(
            apply_on_gpu if is_on_gpu(margins) else partial(apply_on_cpu, threads), margins, scratch, margins
        )
        return margins

    @cached_property
    def _base_margin(self) -> np.ndarray:
        return self.objective.link.base_margin(self.base_score)[:, None]

    @cached_property
    def packed(self) -> traverse.PackedTrees:
        return traverse.pack(self.trees)

    @cached_property
    def _uploads(self) -> UploadCache:
        return UploadCache()

    @property
    def gpu_trees(self) -> traverse.PackedTrees:
        """`packed` on the current GPU, where it stays between predictions."""
        return self._uploads.record(self.packed)

    @cached_property
    def _cpu_trees(self) -> cpu_traverse.CpuTrees:
        return cpu_traverse.as_cpu_trees(self.trees)

    @cached_property
    def _dense_trees(self) -> dense_trees.DenseTrees | None:
        return dense_trees.as_dense_trees(self.trees)

    @cached_property
    def narrowed(self) -> tuple[np.ndarray, "Ensemble"]:
        """The features that the trees use, derived ones too, and the same model for rows of only those."""
        used = np.union1d(self.trees.feature, [0])  # Never none.
        positions = used.searchsorted(self.trees.feature).astype(np.int32)
        return used, replace(self, trees=replace(self.trees, feature=positions), derived=DerivedFeatures())
