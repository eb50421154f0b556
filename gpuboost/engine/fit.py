"""One rank's whole job: from its partitions to finished rounds."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.blocks import RawRows, Rows
from gpuboost.data.cuts import find_cuts
from gpuboost.data.digest import digest_rows
from gpuboost.data.lanes import Lanes, lay_out
from gpuboost.data.lookalikes import lookalike_warnings
from gpuboost.data.pages import Binned, bin_pages
from gpuboost.data.partitions import Roles, naming_evaluation_set
from gpuboost.data.schema import Schema
from gpuboost.data.tables import listed
from gpuboost.engine.assembly import assemble
from gpuboost.engine.base_score import find_base_score
from gpuboost.engine.basis import Basis, Digests, require_same_data
from gpuboost.engine.boosting import DIVERGED, Booster, TrainingSet
from gpuboost.engine.continuation import continued_problem, continued_schema, trees_under
from gpuboost.engine.cpu.device import CpuDevice
from gpuboost.engine.cpu.waves import Waves
from gpuboost.engine.deltas import Delta, Relay, join, join_trees
from gpuboost.engine.device import Device
from gpuboost.engine.disassembly import disassemble
from gpuboost.engine.dropout import shrunk
from gpuboost.engine.params import Params
from gpuboost.engine.problem import Problem, define_problem
from gpuboost.engine.scores import margins_under, require_margin_width, start_scores
from gpuboost.engine.stopping import Watch
from gpuboost.errors import DataError, TrainingError
from gpuboost.model.contents import Contents, History
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.trees import Trees
from gpuboost.runtime.cuda import why_no_gpu

Pieces = Iterable[tuple[int, Sequence[Any]]]


@dataclass(frozen=True)
class Resumption:
    basis: Basis
    earlier: Delta | None  # All rounds so far. None if no more are due, and only the data is to be checked.


@dataclass(frozen=True)
class Job:
    """The same on every rank. Input 0 is the training data."""

    params: Params
    rounds: int
    patience: int | None
    roles: tuple[Roles, ...]  # By input.
    evals: Mapping[str, int]  # Each evaluation set's input.
    is_resumable: bool = False  # Whether the data is hashed.
    resumption: Resumption | None = None
    maximize: bool | None = None  # By default, as the watched metric has it.
    initial: Contents | None = None  # The model that the rounds are added to.
    may_halt: bool = False  # Whether the caller may ask for an early end.
    has_classes: bool = False  # Whether even a label of plain numbers names classes.

    @property
    def first_round(self) -> int:
        """The place of the job's own round 0 among the model's rounds."""
        return self.initial.ensemble.rounds if self.initial else 0

    def watch(self, earlier: History) -> Watch:
        return Watch(self.patience, self.maximize, earlier)

    def ensemble_with(self, blank: Contents, own: Sequence[Trees]) -> Ensemble:
        """The initial model's trees, and then the job's own."""
        initial = [trees_under(blank.schema, self.initial)] if self.initial else []
        per_round = blank.ensemble.outputs * blank.ensemble.parallel_trees
        own = [shrunk(trees, self.params, per_round, self.first_round) for trees in own]
        return replace(blank.ensemble, trees=join_trees([*initial, *own]))


@dataclass(frozen=True)
class Host:
    """What a rank works with."""

    device: str
    threads: int
    comm: Communicator
    is_halted: Callable[[], bool] = lambda: False  # Whether this rank has heard the caller ask for an end.


@dataclass(frozen=True)
class Fitted:
    rest: Delta | None  # The rounds that were not sent. Only rank 0 gives them.
    rows: int
    seconds: dict[str, float]
    warnings: tuple[str, ...] = ()  # For the caller's process to raise.
    bytes_moved: int = 0  # To this rank, in pairing labels with their rows.


def fit(job: Job, inputs: Sequence[Pieces], host: Host, send: Callable[[Delta], object]) -> Fitted:
    """Rank 0 calls `send` with finished rounds, in order, at most about ten times a second."""
    if host.device == "cuda" and (obstacle := why_no_gpu()):
        raise TrainingError(
            f'Cannot train on a GPU here: {obstacle}. For the CPU engine, set device="cpu" in params.'
        )
    threads = job.params.nthread if job.params.nthread > 0 else host.threads
    is_first = host.comm.rank == 0
    run = _Run(job, host, Waves(threads, host.comm))
    loaded = run.load(inputs)
    run.end_phase("loading")
    own_rows = loaded.rows[0].own_rows
    if job.resumption and not job.resumption.earlier:
        return Fitted(
            None, own_rows, run.seconds | {"binning": 0.0, "training": 0.0}, run.warnings, run.bytes_moved
        )
    with open_device(host.device, host.comm, threads) as device:
        rest = run.train(loaded, device, send if is_first else lambda delta: None)
    run.end_phase("training")  # Freeing its graph and buffers is part of its cost.
    return Fitted(rest if is_first else None, own_rows, run.seconds, run.warnings, run.bytes_moved)


def open_device(name: str, comm: Communicator, threads: int) -> AbstractContextManager[Device]:
    if name == "cpu":
        return nullcontext(CpuDevice(comm, threads))
    from gpuboost.engine.cuda.device import open_cuda

    return open_cuda(comm)


@dataclass(frozen=True)
class _Loaded:
    schema: Schema
    problem: Problem
    rows: list[Rows]  # By input.
    digests: Digests | None


class _Run:
    def __init__(self, job: Job, host: Host, threads: Waves) -> None:
        self.seconds: dict[str, float] = {}
        self.warnings: tuple[str, ...] = ()
        self.bytes_moved = 0
        self._job, self._comm, self._threads = job, host.comm, threads
        self._hears_halt, self._is_halted = host.is_halted, False
        self._earlier = job.resumption.earlier if job.resumption else None
        self._phase_start = time.perf_counter()

    def end_phase(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[phase], self._phase_start = now - self._phase_start, now

    def load(self, inputs: Sequence[Pieces]) -> _Loaded:
        job, comm = self._job, self._comm
        is_interval, roles = job.params.objective == "survival:aft", job.roles[0]
        if job.initial:
            roles = replace(roles, texts=roles.choosing(job.initial.schema, job.initial.classes).texts)
        raw = RawRows(inputs[0], roles, comm, is_interval)
        schema, problem = self._interpret(raw)
        rows = [self._encode(raw, schema, problem)]
        names = {index: name for name, index in job.evals.items()}
        for index in range(1, len(inputs)):
            with naming_evaluation_set(names[index]):
                roles = job.roles[index].choosing(schema, problem.classes)
                rows.append(self._encode(RawRows(inputs[index], roles, comm, is_interval), schema, problem))
        digests = self._digests(rows) if job.is_resumable else None
        if job.resumption and digests:
            require_same_data(job.resumption.basis, schema, problem, digests)
        return _Loaded(schema, problem, rows, digests)

    def train(self, loaded: _Loaded, device: Device, send: Callable[[Delta], object]) -> Delta:
        job, earlier = self._job, self._earlier
        basis, rows = self._prepare(loaded, device)
        booster = Booster(rows, loaded.problem, job.params, device, self._comm, job.first_round)
        if earlier and booster.dropout:
            booster.dropout.replay(disassemble(earlier.trees, rows.lanes))
        numbers = range(earlier.rounds.stop if earlier else 0, job.rounds)
        watch = job.watch(earlier.history if earlier else {})
        relay = Relay(basis, rows.lanes, numbers.start, send)
        try:
            for finished in booster.rounds(numbers, meanwhile=partial(self._between_batches, relay)):
                relay.add(finished)
                watch.add(finished.metrics)
                if watch.should_stop or self._is_halted:
                    break
        except BaseException:
            with suppress(Exception):  # The first error says more.
                relay.send()
            raise
        rest = relay.take()
        if self._comm.size > 1:
            grown = replace(basis.blank.ensemble, trees=join(relay.taken).trees)
            if len(set(self._comm.allgather(grown.fingerprint))) > 1:
                raise TrainingError(DIVERGED)
        return rest

    def _interpret(self, raw: RawRows) -> tuple[Schema, Problem]:
        if self._job.has_classes and "number" in raw.labels.kinds:
            raw.labels = replace(raw.labels, kinds=raw.labels.kinds - {"number"} | {"category"})
        schema, problem = raw.find_schema(), define_problem(raw, self._job.params, self._comm)
        if self._job.patience and not problem.metrics:
            raise DataError("early_stopping_rounds needs a metric to watch. Set eval_metric in params.")
        self.warnings = (
            *raw.precision_warnings(schema, problem.classes),
            *lookalike_warnings(schema, raw.label_name, problem.classes),
            *problem.warnings,
        )
        if initial := self._job.initial:
            schema, warnings = continued_schema(initial.schema, schema)
            problem = continued_problem(initial, problem)
            self.warnings += warnings
        return schema, problem

    def _encode(self, raw: RawRows, schema: Schema, problem: Problem) -> Rows:
        rows = raw.encode(schema, problem.objective.task, problem.classes)
        require_margin_width(rows, problem.outputs)
        self.bytes_moved += raw.bytes_moved
        return rows

    def _between_batches(self, relay: Relay) -> None:
        relay.send_if_due()
        if self._job.may_halt:  # Through the hosts, while the GPUs work.
            self._is_halted = any(self._comm.allgather(self._hears_halt()))

    def _digests(self, rows: list[Rows]) -> Digests:
        found = [digest_rows(one, self._threads, self._comm) for one in rows]
        return Digests(found[0], {name: found[index] for name, index in self._job.evals.items()})

    def _prepare(self, loaded: _Loaded, device: Device) -> tuple[Basis, TrainingSet]:
        job, ensemble = self._job, self._ensemble_so_far(loaded.schema)
        # Before binning, which frees the rows.
        grown = [ensemble and margins_under(ensemble, one, device, self._threads) for one in loaded.rows]
        lanes, binned = self._bin(loaded.schema, loaded.rows, device)
        self.end_phase("binning")
        basis = (
            job.resumption.basis if job.resumption else self._first_basis(loaded, lanes, binned[0], device)
        )
        blank = basis.blank.ensemble
        scored = [start_scores(one, loaded.problem, blank, grown.pop(0), device) for one in binned]
        return basis, TrainingSet(
            loaded.schema, lanes, scored[0], {name: scored[index] for name, index in job.evals.items()}
        )

    def _ensemble_so_far(self, schema: Schema) -> Ensemble | None:
        job = self._job
        if job.resumption and self._earlier and not job.params.has_dropout:  # Which replays them on bins.
            return job.ensemble_with(job.resumption.basis.blank, [self._earlier.trees])
        return job.ensemble_with(replace(job.initial, schema=schema), []) if job.initial else None

    def _bin(self, schema: Schema, rows: list[Rows], device: Device) -> tuple[Lanes, list[Binned]]:
        lanes = lay_out(schema, find_cuts(rows[0], schema, self._job.params.max_bin, device, self._comm))
        tables = lanes.tables(device.upload)
        return lanes, [
            bin_pages(one, tables, device, self._comm, for_histograms=one is rows[0]) for one in rows
        ]

    def _first_basis(self, loaded: _Loaded, lanes: Lanes, data: Binned, device: Device) -> Basis:
        objective, params = loaded.problem.objective, self._job.params
        base_score = find_base_score(data, loaded.problem, params, device, self._comm)
        if initial := self._job.initial:
            if params.base_score is not None and not np.array_equal(base_score, initial.ensemble.base_score):
                raise DataError(
                    f"base_score is {params.base_score}, but init_model was trained with "
                    f"{listed(initial.ensemble.base_score.tolist())}. Leave it out of params."
                )
            base_score = initial.ensemble.base_score
        ensemble = Ensemble(
            assemble([], lanes), objective.name, base_score, objective.settings, params.num_parallel_tree
        )
        return Basis(Contents(ensemble, loaded.schema, loaded.problem.classes, {}, None), loaded.digests)
