"""One run with partitioned inputs: staging them, sharding them, and launching the ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dask.typing import Key

from gpuboost.cluster.client.grant import GrantedWorkers, ResizePending
from gpuboost.cluster.client.launch import launch
from gpuboost.cluster.client.staging import stage_inputs
from gpuboost.cluster.partitions.graph import PartitionGraph, Partitions
from gpuboost.cluster.partitions.placement import KeyLocation, shard_partitions
from gpuboost.cluster.serialize import CallOnUnpack, Payload, pack
from gpuboost.cluster.worker.job import ClientQuery, RankJob, WorkerContext


@dataclass(frozen=True)
class JobResult:
    """What the ranks of a job returned, and what it cost to get the data to them."""

    results: list[Any]  # In rank order.
    bytes_moved: int  # Between workers.
    workers: list[str]
    stopped_for_resize: bool = False  # Whether the ranks were asked to return early for one.


@dataclass(frozen=True)
class RankGroup:
    """Consecutive ranks that run one function on their own inputs, with a communicator of their own."""

    fn: Callable[[WorkerContext], Any]
    inputs: Sequence[Partitions]
    capacities: Sequence[int]  # One for each of its ranks.
    # Each rank calls it before it unpickles `fn`, which may import much. What it starts runs meanwhile.
    prepare: Callable[[], None] | None = None


def launch_groups(
    grant: GrantedWorkers,
    groups: Sequence[RankGroup],
    *,
    on_message: Callable[[Any], object] | None = None,
    on_query: Callable[[Any], Any] = lambda query: None,
    stops_for_resize: bool = False,
) -> JobResult:
    """Run the groups side by side on the granted workers. The keywords are those of `run_rank_groups`."""
    if stops_for_resize and grant.pending_resize:
        raise ResizePending(f"Reservation {grant.id} is about to be resized.")
    inputs = list(dict.fromkeys(each for group in groups for each in group.inputs))
    values = {key: value for each in inputs for key, value in each.values.items()}

    def supply(item: Any) -> Any:
        return on_query(item.query) if isinstance(item, ClientQuery) else values[item]

    staged = stage_inputs(grant, inputs)
    try:
        graphs, jobs = dict(zip(inputs, staged.graphs, strict=True)), list[Payload]()
        for group in groups:
            ranks = range(len(jobs), len(jobs) + len(group.capacities))
            jobs += _rank_jobs(
                group, ranks, grant.workers[ranks.start : ranks.stop], graphs, staged.locations
            )
        run = launch(grant, jobs, on_message, supply, stops_for_resize=stops_for_resize)
    finally:
        for future in staged.futures:
            future.release()
    bytes_moved = staged.bytes_moved + sum(fetched for _, fetched in run.results)
    results = [result for result, _ in run.results]
    return JobResult(results, bytes_moved, list(grant.workers), run.stopped_for_resize)


def _rank_jobs(
    group: RankGroup,
    ranks: range,
    workers: Sequence[str],
    graphs: Mapping[Partitions, PartitionGraph],
    locations: Mapping[Key, KeyLocation],
) -> list[Payload]:
    """Shard a group's inputs, and return the serialized `RankJob` of each of its ranks."""
    capacities = dict(zip(workers, group.capacities, strict=True))
    shards_by_input = [
        shard_partitions(graphs[each], each.assigned_ranks, locations, capacities) for each in group.inputs
    ]
    jobs, prepared = [], CallOnUnpack(group.prepare) if group.prepare else None
    for rank in range(len(workers)):
        shards = [by_rank[rank] for by_rank in shards_by_input]
        sources = {key for shard in shards for partition in shard for key in partition.sources}
        persisted = {key: locations[key].nbytes for key in sources & locations.keys()}
        job = RankJob(prepared=prepared, fn=group.fn, shards=shards, persisted=persisted, group=ranks)
        jobs.append(pack(job))
    return jobs
