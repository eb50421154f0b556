"""The boosting round, the same for both devices."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.lanes import Lanes
from gpuboost.engine.device import Device, as_records
from gpuboost.engine.exact import LIMBS
from gpuboost.engine.grower import Grower
from gpuboost.engine.params import Params
from gpuboost.engine.problem import Problem
from gpuboost.engine.scores import Evaluation, Scored, ScoredPage, total_weight
from gpuboost.engine.stopping import Metrics
from gpuboost.engine.structures import MASK_WORDS, NODE, RULE, Tree
from gpuboost.errors import TrainingError
from gpuboost.runtime.arrays import Array

DIVERGED = "The ranks grew different trees. Check that all workers run one release, on sound GPUs."

_MOST_BATCH_ROUNDS = 32
_MOST_BATCH_NODES = 1 << 20


@dataclass(frozen=True)
class TrainingSet:
    lanes: Lanes
    trained: Scored
    evals: Mapping[str, Scored]  # `trained` itself may be among them.


@dataclass(frozen=True)
class Round:
    trees: list[Tree]  # On the host, cut to size; one an output.
    metrics: Metrics


class _Results(NamedTuple):
    """What a round leaves on the device. The first five have a row an output."""

    nodes: Array
    rules: Array
    masks: Array
    level_starts: Array
    units: Array
    losses: Array  # int64 [evals, metrics, LIMBS]

    def tree(self, output: int) -> Tree:
        return Tree(self.nodes[output], self.rules[output], self.masks[output], self.level_starts[output])


class Booster:
    def __init__(
        self, rows: TrainingSet, problem: Problem, params: Params, device: Device, comm: Communicator
    ) -> None:
        self._rows, self._problem, self._device, self._comm = rows, problem, device, comm
        self._grower = Grower(rows.trained.data, rows.lanes, params, device, comm)
        self._trained = rows.trained.pages
        self._held_out: list[ScoredPage] = []
        self._evaluations = {name: self._start_evaluation(scored) for name, scored in rows.evals.items()}
        self._gradients = [
            device.xp.empty((problem.outputs, scored.page.rows, 2), np.float32) for scored in self._trained
        ]
        self._magnitudes = device.zeros((problem.outputs, 2, LIMBS), np.int64)
        self._results = self._allocate_results()

    def rounds(self, numbers: range, meanwhile: Callable[[], None]) -> Iterator[Round]:
        """The device may run some rounds ahead of the one that was last yielded.

        `meanwhile` is for the host's own work. It is called once a batch, when a GPU has its hands full.
        """
        run_round = self._device.record(self._round)
        size = min(self._batch_rounds(), max(len(numbers), 1))
        batch = [self._device.xp.empty((size, *array.shape), array.dtype) for array in self._results]
        has_queue = self._device.batch_cells > 0
        for first in numbers[::size]:
            rounds = min(size, numbers.stop - first)
            if not has_queue:
                meanwhile()
            for index in range(rounds):
                self._comm.raise_if_aborted()
                run_round()
                for kept, array in zip(batch, self._results, strict=True):
                    kept[index] = array
            if has_queue:
                meanwhile()
            done = _Results(*(self._device.download(kept[:rounds]) for kept in batch))
            done = done._replace(nodes=as_records(done.nodes, NODE), rules=as_records(done.rules, RULE))
            self._require_same_leaves(done)
            self._comm.reduce_in_place(done.losses)
            for index in range(rounds):
                yield self._read(_Results(*(array[index] for array in done)), first + index)

    def _round(self) -> None:
        device, results = self._device, self._results
        self._compute_gradients()
        for output in range(self._problem.outputs):
            tree = results.tree(output)
            gradients = [pairs[output] for pairs in self._gradients]
            self._grower.grow(
                tree, gradients, results.units[output], [s.margins[output] for s in self._trained]
            )
            for scored in self._held_out:
                device.add_leaves(scored.page.bins, None, tree, scored.margins[output])
        if self._evaluations:
            results.losses.fill(0)
        for evaluation, limbs in zip(self._evaluations.values(), results.losses, strict=True):
            evaluation.add_losses(limbs)

    def _compute_gradients(self) -> None:
        device, objective = self._device, self._problem.objective
        self._magnitudes.fill(0)
        for scored, gradients in zip(self._trained, self._gradients, strict=True):
            context = objective.link.row_context(device.apply, scored.margins, scored.scratch)
            for output, (margin, pairs) in enumerate(zip(scored.margins, gradients, strict=True)):
                inputs = (margin, scored.page.label, scored.page.weight_or_one, float(output), *context)
                device.apply(objective.gradient_pair, inputs, (pairs[:, 0], pairs[:, 1]))
            device.add_exactly(gradients, self._magnitudes, absolute=True)
        self._comm.reduce_in_place(self._magnitudes)
        device.choose_units(self._magnitudes, self._rows.trained.data.total_rows, self._results.units)

    def _require_same_leaves(self, batch: _Results) -> None:
        """Rounds outlive this attempt, so they cannot wait for the fingerprints at its end."""
        if self._comm.size == 1:
            return
        values, checksum = batch.nodes["value"], 0
        for tree, size in np.ndenumerate(batch.level_starts[..., -1]):
            checksum = zlib.crc32(values[tree][:size].tobytes(), checksum)
        total = self._device.upload(np.array([checksum], np.int64))
        self._comm.reduce_in_place(total)
        if self._device.download(total)[0] != checksum * self._comm.size:
            raise TrainingError(DIVERGED)

    def _read(self, results: _Results, number: int) -> Round:
        trees = []
        for output, size in enumerate(results.level_starts[:, -1]):
            whole = results.tree(output)
            trees.append(
                Tree(whole.nodes[:size].copy(), whole.rules[:size].copy(), whole.masks[:size].copy(), None)
            )
        if np.isnan(results.units).any() or not all(np.isfinite(tree.nodes["value"]).all() for tree in trees):
            raise TrainingError(
                f"The gradients overflowed float32 in round {number}. "
                "Scale the labels or weights down, or lower eta."
            )
        evaluations = zip(self._evaluations.items(), results.losses, strict=True)
        return Round(trees, {name: evaluation.finish(limbs) for (name, evaluation), limbs in evaluations})

    def _start_evaluation(self, scored: Scored) -> Evaluation:
        if scored is not self._rows.trained:
            self._held_out += scored.pages
        weight = total_weight(scored.data, self._device, self._comm)
        return Evaluation(scored.pages, weight, self._problem, self._device)

    def _allocate_results(self) -> _Results:
        device, outputs, shape = self._device, self._problem.outputs, self._grower.shape
        level_starts = np.zeros((outputs, shape.max_depth + 2), np.int32)
        level_starts[:, 1] = 1
        return _Results(
            nodes=device.zeros((outputs, shape.nodes), NODE),
            rules=device.zeros((outputs, shape.nodes), RULE),
            masks=device.zeros((outputs, shape.nodes, MASK_WORDS), np.uint32),
            level_starts=device.upload(level_starts),
            units=device.zeros((outputs, 2), np.float64),
            losses=device.zeros((len(self._evaluations), len(self._problem.metrics), LIMBS), np.int64),
        )

    def _batch_rounds(self) -> int:
        """From sizes, not from time: every rank must enqueue the same collectives before it waits."""
        outputs = self._problem.outputs
        cells = outputs * len(self._rows.lanes) * self._rows.trained.data.total_rows // self._comm.size
        affordable = min(
            self._device.batch_cells // max(cells, 1),
            _MOST_BATCH_NODES // (outputs * self._grower.shape.nodes),
        )
        return max(1, min(affordable, _MOST_BATCH_ROUNDS))
