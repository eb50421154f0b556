"""Binned data that any number of jobs can grow on, and the memory that each of them gets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuboost.collective import Communicator
from gpuboost.data.blocks import Block, Rows, Shape
from gpuboost.data.cuts import find_cuts
from gpuboost.data.lanes import Lanes, LaneTables, lay_out
from gpuboost.data.pages import Binned, bin_pages
from gpuboost.data.paging import PagedBins
from gpuboost.data.schema import Schema
from gpuboost.engine.device import Device
from gpuboost.engine.forest.needs import forest_needs, with_forest_checked
from gpuboost.engine.job import Job
from gpuboost.engine.loading import Loaded
from gpuboost.engine.memory_plan import DataSet, MemoryPlan, Planner
from gpuboost.engine.needs import Needs, fold_needs, largest, row_needs, tree_needs
from gpuboost.engine.problem import Problem
from gpuboost.engine.scores import margins_under
from gpuboost.model.ensemble import Ensemble
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.room import Room
from gpuboost.runtime.threads import Threads


@dataclass(frozen=True)
class Demand:
    """A job, as far as its memory depends on it."""

    job: Job
    problem: Problem
    is_folded: bool = False
    is_metered: bool = False  # Whether its fold's rows have their metrics taken.

    def needs(self, rows: Sequence[Rows], lanes: Lanes, device: str) -> Needs:
        problem, params = self.problem, self.job.params
        if self.job.forest:
            return forest_needs(rows[0], lanes, problem, self.job.forest, device)
        scored = {*self.job.evals.values(), *[0] * self.is_metered}
        by_set = [row_needs(one, problem, params, i == 0, i in scored, device) for i, one in enumerate(rows)]
        if self.is_folded:
            by_set[0] = fold_needs(by_set[0], rows[0], problem, params, device)
        return Needs(by_set, tree_needs(lanes, params, rows[0].total_rows, problem.outputs, device))


@dataclass(frozen=True)
class Prepared:
    """No job writes to it. If it is resident, several may read it at once."""

    loaded: Loaded  # Of its rows only the shapes are left.
    lanes: Lanes
    tables: LaneTables
    binned: list[Binned]  # By input.
    plan: MemoryPlan


def prepare(
    demands: Sequence[Demand],
    loaded: Loaded,
    device: Device,
    comm: Communicator,
    room: Room,
    threads: Threads,
) -> tuple[Prepared, list[Array | None]]:
    """Leaves room for any one of `demands`. Also returns the margins under the first one's earlier trees."""
    job, working = demands[0].job, (room.device_bytes() // 4, room.host_bytes // 4)
    cuts = find_cuts(loaded.rows[0], loaded.schema, job.params.max_bin, device, comm, *working)
    lanes = lay_out(loaded.schema, cuts)
    tables = lanes.tables(device.upload)
    needs = largest([demand.needs(loaded.rows, lanes, device.name) for demand in demands])
    sets = [
        DataSet.of(rows, of_rows, lanes, tables, device, index == 0)
        for index, (rows, of_rows) in enumerate(zip(loaded.rows, needs.rows, strict=True))
    ]
    if job.forest:
        sets = [with_forest_checked(sets[0], needs.trees, job.forest, lanes, device, room, comm)]
    plan = Planner(sets, needs.trees, device, room).plan(job.params.subsample, comm)
    device.confine(room.scratch, plan.mapped_bytes, plan.thread_bytes)
    if plan.is_tight:
        device.release()
    # Before binning, which frees the rows.
    shapes, ensemble = [*map(_shapes_of, loaded.rows)], _ensemble_so_far(job, loaded.schema)
    grown = [
        ensemble and margins_under(ensemble, one, device, threads, plan.slab_bytes) for one in loaded.rows
    ]
    binned = [
        bin_pages(rows, tables, PagedBins(placement, device, room.scratch), device, plan.slab_bytes)
        for rows, placement in zip(loaded.rows, plan.placements, strict=True)
    ]
    return Prepared(replace(loaded, rows=shapes), lanes, tables, binned, plan), grown


def _shapes_of(rows: Rows) -> Rows:
    blocks = [
        Block(one.first_row, None, None, None, None, one.group_starts, Shape(one.rows, one.xp, one.entries))
        for one in rows.blocks
    ]
    return replace(rows, blocks=blocks)


def _ensemble_so_far(job: Job, schema: Schema) -> Ensemble | None:
    resumption = None if job.forest else job.resumption
    if resumption and resumption.earlier and not job.params.has_dropout:  # Which replays them on bins.
        return job.ensemble_with(resumption.basis.blank, [resumption.earlier.trees])
    return job.ensemble_with(replace(job.initial, schema=schema), []) if job.initial else None
