"""One rank's whole job: from its partitions to finished rounds."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from functools import partial

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.cuts import find_cuts
from gpuboost.data.lanes import Lanes, LaneTables, lay_out
from gpuboost.data.pages import Binned, bin_pages
from gpuboost.data.paging import PagedBins, Tier
from gpuboost.data.schema import Schema
from gpuboost.data.tables import listed
from gpuboost.engine.assembly import assemble
from gpuboost.engine.base_score import find_base_score
from gpuboost.engine.basis import Basis
from gpuboost.engine.boosting import DIVERGED, Booster, TrainingSet
from gpuboost.engine.cpu.device import CpuDevice
from gpuboost.engine.cpu.waves import Waves
from gpuboost.engine.deltas import Delta, Relay, join
from gpuboost.engine.device import Device
from gpuboost.engine.disassembly import disassemble
from gpuboost.engine.job import Fitted, Host, Job, Pieces
from gpuboost.engine.loading import Loaded, load
from gpuboost.engine.memory_plan import DataSet, MemoryPlan, Planner
from gpuboost.engine.needs import row_needs, tree_needs
from gpuboost.engine.scores import margins_under, start_scores
from gpuboost.errors import DataError, TrainingError
from gpuboost.model.contents import Contents
from gpuboost.model.ensemble import Ensemble
from gpuboost.runtime.cuda import why_no_gpu
from gpuboost.runtime.room import Room, open_room


def fit(job: Job, inputs: Sequence[Pieces], host: Host, send: Callable[[Delta], object]) -> Fitted:
    """Rank 0 calls `send` with finished rounds, in order, at most about ten times a second."""
    if host.device == "cuda" and (obstacle := why_no_gpu()):
        raise TrainingError(
            f'Cannot train on a GPU here: {obstacle}. For the CPU engine, set device="cpu" in params.'
        )
    threads = job.params.nthread if job.params.nthread > 0 else host.threads
    with open_room(host.device, job.params.memory_limit, host.site) as room:
        is_first, run = host.comm.rank == 0, _Run(job, host, room, Waves(threads, host.comm))
        loaded = load(job, inputs, host.comm, run.threads, room)
        run.end_phase("loading")
        own_rows, rest = loaded.rows[0].own_rows, None
        if not job.resumption or job.resumption.earlier:
            with open_device(host.device, host.comm, threads) as device:
                rest = run.train(loaded, device, send if is_first else lambda delta: None)
            run.end_phase("training")  # Freeing its graph and buffers is part of its cost.
    return Fitted(
        rest if is_first else None, own_rows, run.seconds, loaded.warnings, loaded.bytes_moved, run.pages
    )


def open_device(name: str, comm: Communicator, threads: int) -> AbstractContextManager[Device]:
    if name == "cpu":
        return closing(CpuDevice(comm, threads))
    from gpuboost.engine.cuda.device import open_cuda

    return open_cuda(comm)


class _Run:
    def __init__(self, job: Job, host: Host, room: Room, threads: Waves) -> None:
        self.seconds = dict.fromkeys(("loading", "binning", "training"), 0.0)
        self.pages = dict.fromkeys((tier.value for tier in Tier), 0)
        self._job, self._comm, self._room, self.threads = job, host.comm, room, threads
        self._hears_halt, self._is_halted = host.is_halted, False
        self._earlier = job.resumption.earlier if job.resumption else None
        self._phase_start = time.perf_counter()

    def end_phase(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[phase], self._phase_start = now - self._phase_start, now

    def train(self, loaded: Loaded, device: Device, send: Callable[[Delta], object]) -> Delta:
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

    def _between_batches(self, relay: Relay) -> None:
        relay.send_if_due()
        if self._job.may_halt:  # Through the hosts, while the GPUs work.
            self._is_halted = any(self._comm.allgather(self._hears_halt()))

    def _prepare(self, loaded: Loaded, device: Device) -> tuple[Basis, TrainingSet]:
        job, ensemble, scratch = self._job, self._ensemble_so_far(loaded.schema), self._room.scratch
        working = (self._room.device_bytes() // 4, self._room.host_bytes // 4)
        cuts = find_cuts(loaded.rows[0], loaded.schema, job.params.max_bin, device, self._comm, *working)
        lanes = lay_out(loaded.schema, cuts)
        tables = lanes.tables(device.upload)
        plan = self._plan(loaded, lanes, tables, device)
        # Before binning, which frees the rows.
        grown = [
            ensemble and margins_under(ensemble, one, device, self.threads, plan.slab_bytes)
            for one in loaded.rows
        ]
        binned = [
            bin_pages(rows, tables, PagedBins(placement, device, scratch), device, plan.slab_bytes)
            for rows, placement in zip(loaded.rows, plan.placements, strict=True)
        ]
        self.end_phase("binning")
        basis = (
            job.resumption.basis if job.resumption else self._first_basis(loaded, lanes, binned[0], device)
        )
        blank = basis.blank.ensemble
        if plan.is_tight:
            device.release()
        scored = [start_scores(one, loaded.problem, blank, grown.pop(0), device) for one in binned]
        evals = {name: scored[index] for name, index in job.evals.items()}
        return basis, TrainingSet(loaded.schema, lanes, tables, plan.trees, scored[0], evals)

    def _plan(self, loaded: Loaded, lanes: Lanes, tables: LaneTables, device: Device) -> MemoryPlan:
        params, problem, scored = self._job.params, loaded.problem, set(self._job.evals.values())
        sets = [
            DataSet.of(
                rows,
                row_needs(rows, problem, params, index == 0, index in scored, device.name),
                lanes,
                tables,
                device,
                index == 0,
            )
            for index, rows in enumerate(loaded.rows)
        ]
        needs = tree_needs(lanes, params, loaded.rows[0].total_rows, problem.outputs, device.name)
        plan = Planner(sets, needs, device, self._room).plan(params.subsample, self._comm)
        self.pages = plan.pages
        device.confine(self._room.scratch, plan.mapped_bytes, plan.thread_bytes)
        if plan.is_tight:
            device.release()
        return plan

    def _ensemble_so_far(self, schema: Schema) -> Ensemble | None:
        job = self._job
        if job.resumption and self._earlier and not job.params.has_dropout:  # Which replays them on bins.
            return job.ensemble_with(job.resumption.basis.blank, [self._earlier.trees])
        return job.ensemble_with(replace(job.initial, schema=schema), []) if job.initial else None

    def _first_basis(self, loaded: Loaded, lanes: Lanes, data: Binned, device: Device) -> Basis:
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
