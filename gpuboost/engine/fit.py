"""One rank's whole job: from its partitions to the model."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.blocks import RawRows, Rows
from gpuboost.data.cuts import find_cuts
from gpuboost.data.lanes import lay_out
from gpuboost.data.pages import bin_pages
from gpuboost.data.partitions import Roles, naming_evaluation_set
from gpuboost.data.schema import Schema
from gpuboost.engine.assembly import assemble
from gpuboost.engine.boosting import Booster, TrainingSet
from gpuboost.engine.cpu.device import CpuDevice
from gpuboost.engine.device import Device
from gpuboost.engine.params import Params
from gpuboost.engine.problem import Problem, define_problem
from gpuboost.engine.scores import mean_targets
from gpuboost.engine.stopping import Watch
from gpuboost.engine.structures import Tree
from gpuboost.errors import TrainingError
from gpuboost.model.contents import Contents
from gpuboost.model.ensemble import Ensemble
from gpuboost.runtime.cuda import why_no_gpu

Pieces = Iterable[tuple[int, Sequence[Any]]]
OnRound = Callable[[int, dict[str, dict[str, float]]], None]


@dataclass(frozen=True)
class Job:
    """The same on every rank. Input 0 is the training data."""

    params: Params
    rounds: int
    patience: int | None
    roles: tuple[Roles, ...]  # By input.
    evals: Mapping[str, int]  # Each evaluation set's input.


@dataclass(frozen=True)
class Host:
    """What a rank works with."""

    device: str
    threads: int
    comm: Communicator


@dataclass(frozen=True)
class Fitted:
    contents: Contents | None  # Every rank has the same, so all but one may drop theirs.
    rows: int
    seconds: dict[str, float]


def fit(job: Job, inputs: Sequence[Pieces], host: Host, on_round: OnRound) -> Fitted:
    if host.device == "cuda" and (obstacle := why_no_gpu()):
        raise TrainingError(
            f'Cannot train on a GPU here: {obstacle}. For the CPU engine, set device="cpu" in params.'
        )
    run = _Run(job, host.comm)
    schema, problem, rows = run.load(inputs)
    run.end_phase("loading")
    own_rows = rows[0].own_rows
    threads = job.params.nthread if job.params.nthread > 0 else host.threads
    with open_device(host.device, host.comm, threads) as device:
        contents = run.train(schema, problem, rows, device, on_round)
    run.end_phase("training")  # Freeing its graph and buffers is part of its cost.
    return Fitted(contents, own_rows, run.seconds)


def open_device(name: str, comm: Communicator, threads: int) -> AbstractContextManager[Device]:
    if name == "cpu":
        return nullcontext(CpuDevice(comm, threads))
    from gpuboost.engine.cuda.device import open_cuda

    return open_cuda(comm)


class _Run:
    def __init__(self, job: Job, comm: Communicator) -> None:
        self.seconds: dict[str, float] = {}
        self._job, self._comm = job, comm
        self._phase_start = time.perf_counter()

    def end_phase(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[phase], self._phase_start = now - self._phase_start, now

    def load(self, inputs: Sequence[Pieces]) -> tuple[Schema, Problem, list[Rows]]:
        job, comm = self._job, self._comm
        raw = RawRows(inputs[0], job.roles[0], comm)
        schema, problem = raw.find_schema(), define_problem(raw, job.params, comm)
        rows = [raw.encode(schema, problem.objective.task, problem.classes)]
        names = {index: name for name, index in job.evals.items()}
        for index in range(1, len(inputs)):
            with naming_evaluation_set(names[index]):
                raw = RawRows(inputs[index], job.roles[index].choosing(schema), comm)
                rows.append(raw.encode(schema, problem.objective.task, problem.classes))
        return schema, problem, rows

    def train(
        self, schema: Schema, problem: Problem, rows: list[Rows], device: Device, on_round: OnRound
    ) -> Contents:
        binned = self._bin(schema, rows, device)
        self.end_phase("binning")
        base_score = self._base_score(binned, problem, device)
        base_margin = problem.objective.link.base_margin(base_score)
        booster = Booster(binned, problem, self._job.params, base_margin, device, self._comm)
        watch, grown = Watch(self._job.patience), list[Tree]()
        for number, result in enumerate(booster.rounds(self._job.rounds)):
            grown += result.trees
            on_round(number, result.metrics)
            if watch.should_stop_after(result.metrics):
                break
        kept = grown if watch.best_round is None else grown[: (watch.best_round + 1) * problem.outputs]
        ensemble = Ensemble(assemble(kept, binned.lanes), problem.objective.name, base_score)
        return Contents(ensemble, schema, problem.classes, watch.history, watch.best_round)

    def _bin(self, schema: Schema, rows: list[Rows], device: Device) -> TrainingSet:
        lanes = lay_out(schema, find_cuts(rows[0], schema, self._job.params.max_bin, device, self._comm))
        tables = lanes.tables(device.upload)
        binned = [bin_pages(one, tables, device, self._comm, for_histograms=one is rows[0]) for one in rows]
        return TrainingSet(lanes, binned[0], {name: binned[index] for name, index in self._job.evals.items()})

    def _base_score(self, binned: TrainingSet, problem: Problem, device: Device) -> np.ndarray:
        means = mean_targets(binned.data, problem, device, self._comm)
        given = self._job.params.base_score
        return problem.objective.link.base_score(means) if given is None else np.full_like(means, given)
