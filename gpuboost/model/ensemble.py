"""The arithmetic of a model: from encoded features to margins and predictions."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from gpuboost.losses import LossSettings, Objective, objective_for
from gpuboost.model.packing import Packed, pack
from gpuboost.model.trees import LEAF, Trees
from gpuboost.model.walking import add_margins_on_cpu, add_margins_on_gpu
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of
from gpuboost.runtime.formulas import apply_on_cpu, apply_on_gpu
from gpuboost.runtime.threads import Threads


def is_probability(base_score: np.ndarray | np.float32) -> bool:
    """Whether its margin is finite in float32."""
    return bool(np.all((np.finfo(np.float32).tiny <= base_score) & (base_score < 1)))


@dataclass(frozen=True, eq=False)
class Ensemble:
    trees: Trees  # Round by round, and within a round output by output.
    objective_name: str
    base_score: np.ndarray  # float32 [outputs]
    settings: LossSettings = field(default_factory=LossSettings)
    parallel_trees: int = 1  # For each output, in each round.

    @property
    def objective(self) -> Objective:
        return objective_for(self.objective_name, self.settings)

    @property
    def outputs(self) -> int:
        return len(self.base_score)

    @property
    def rounds(self) -> int:
        return len(self.trees) // (self.outputs * self.parallel_trees)

    @cached_property
    def fingerprint(self) -> str:
        """Covers all that decides a margin, and nothing else."""
        trees, digest = self.trees, hashlib.sha256(self.objective_name.encode())
        for array in (
            trees.starts,
            trees.left,
            trees.right,
            trees.feature,
            trees.category_starts,
            trees.categories,
        ):
            digest.update(array.astype("<i8").tobytes())
        for array in (
            self.base_score,
            np.where(trees.left == LEAF, trees.value, trees.threshold),
            trees.missing_left,
        ):
            digest.update((array.astype("<f4") + np.float32(0)).tobytes())  # The sum makes -0 into 0.
        return digest.hexdigest()[:32]

    def margins(self, values: Array, rounds: range, threads: Threads) -> Array:
        """float32 `[outputs, rows]`, on the device that holds `values`."""
        xp = namespace_of(values)
        margins = xp.empty((self.outputs, len(values)), np.float32)
        margins[:] = xp.asarray(self.objective.link.base_margin(self.base_score)[:, None])
        if is_on_gpu(values):
            add_margins_on_gpu(values, self._packed, rounds, margins)
        else:
            add_margins_on_cpu(values, self._packed, rounds, margins, threads)
        return margins

    def predictions(self, margins: Array, threads: Threads) -> Array:
        """Overwrites `margins`."""
        link = self.objective.link
        scratch = namespace_of(margins).empty((link.scratch_rows, margins.shape[1]), np.float32)
        link.predict(
            apply_on_gpu if is_on_gpu(margins) else partial(apply_on_cpu, threads), margins, scratch, margins
        )
        return margins

    @cached_property
    def _packed(self) -> Packed:
        return pack(self.trees)
