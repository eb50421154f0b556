"""The boosting round, the same for both devices."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.lanes import Lanes
from gpuboost.data.schema import Schema
from gpuboost.engine.device import Device, as_records
from gpuboost.engine.evaluation import start_meters
from gpuboost.engine.exact import LIMBS
from gpuboost.engine.gradients import start_gradients
from gpuboost.engine.grower import Grower
from gpuboost.engine.params import Params
from gpuboost.engine.problem import Problem
from gpuboost.engine.scores import Scored
from gpuboost.engine.steps import Setting
from gpuboost.engine.stopping import Metrics
from gpuboost.engine.structures import MASK_WORDS, NODE, RULE, Tree
from gpuboost.errors import TrainingError
from gpuboost.runtime.arrays import Array

DIVERGED = "The ranks grew different trees. Check that all workers run one release, on sound GPUs."

_MOST_BATCH_ROUNDS = 32
_MOST_BATCH_NODES = 1 << 20


@dataclass(frozen=True)
class TrainingSet:
    schema: Schema
    lanes: Lanes
    trained: Scored
    evals: Mapping[str, Scored]  # `trained` itself may be among them.


@dataclass(frozen=True)
class Round:
    trees: list[Tree]  # On the host, cut to size; one an output.
    metrics: Metrics


class _Results(NamedTuple):
    """What a round leaves on the device. Each has a row an output."""

    nodes: Array
    rules: Array
    masks: Array
    level_starts: Array
    units: Array

    def tree(self, output: int) -> Tree:
        return Tree(self.nodes[output], self.rules[output], self.masks[output], self.level_starts[output])


class Booster:
    def __init__(
        self,
        rows: TrainingSet,
        problem: Problem,
        params: Params,
        device: Device,
        comm: Communicator,
        first_round: int,
    ) -> None:
        """`first_round` is how many rounds the model had before this job, whose own are counted from 0."""
        self._rows, self._problem, self._device, self._comm = rows, problem, device, comm
        self._grower = Grower(rows.trained.data, rows.lanes, params, device, comm)
        self._trained = rows.trained.pages
        self._held_out = [p for s in rows.evals.values() if s is not rows.trained for p in s.pages]
        self._meters = {n: start_meters(Setting(s, problem, device, comm)) for n, s in rows.evals.items()}
        self._all_meters = [meter for meters in self._meters.values() for meter in meters.values()]
        self._objective = start_gradients(Setting(rows.trained, problem, device, comm))
        self._first_round, self._seed = first_round, params.seed
        self._round_key = device.zeros((1,), np.int64)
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
                self._round_key.fill(zlib.crc32(b"%d %d" % (self._seed, self._first_round + first + index)))
                if not self._objective.is_recordable:
                    self._objective.compute(self._gradients, self._round_key)
                run_round()
                for meter in self._all_meters:
                    if not meter.is_recordable:
                        meter.measure()
                    meter.keep()
                for kept, array in zip(batch, self._results, strict=True):
                    kept[index] = array
            if has_queue:
                meanwhile()
            done = _Results(*(self._device.download(kept[:rounds]) for kept in batch))
            done = done._replace(nodes=as_records(done.nodes, NODE), rules=as_records(done.rules, RULE))
            self._require_same_leaves(done)
            values = {n: {m: meter.collect() for m, meter in of.items()} for n, of in self._meters.items()}
            for index in range(rounds):
                metrics = {n: {m: v[index] for m, v in of.items()} for n, of in values.items()}
                yield Round(self._read(_Results(*(array[index] for array in done)), first + index), metrics)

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
        for meter in self._all_meters:
            if meter.is_recordable:
                meter.measure()

    def _compute_gradients(self) -> None:
        device = self._device
        if self._objective.is_recordable:
            self._objective.compute(self._gradients, self._round_key)
        self._magnitudes.fill(0)
        for gradients in self._gradients:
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

    def _read(self, results: _Results, number: int) -> list[Tree]:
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
        return trees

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
