"""A rank's side of a job: computing and fetching its partitions as the job's function asks for them."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dask.typing import Key
from distributed import Worker, get_worker
from distributed.utils_comm import gather_from_workers

from gpuboost.cluster.partitions.graph import PartitionComputer, PartitionTask
from gpuboost.cluster.worker.rank import Rank, torch_environment
from gpuboost.collective import Communicator
from gpuboost.errors import GPUBoostError
from gpuboost.runtime.worker_cache import WorkerCache

_FETCH_ATTEMPTS = 3
_MAX_GPU_FEEDER_THREADS = 16  # In a container without a limit, the cores that are seen may be anyone's.


class PartitionLost(GPUBoostError):
    """A persisted partition's worker went away between staging and fetching. Staging again may bring it back.

    It is no `DataError`, since those are replaced on their way by ones that name a row's location.
    """


@dataclass(frozen=True)
class WorkerContext:
    """The argument of a job's function on each rank: communicator, inputs, and calls to the client."""

    comm: Communicator
    threads: int
    # For each input, this rank's (partition index, value) in rising index. Values must not be changed.
    inputs: Sequence[Iterator[tuple[int, Any]]]
    send: Callable[[Any], None]  # To the client's `on_message`; never blocks.
    # Whether `on_message` asked for a stop. Ranks learn so at different times, and must agree to act.
    stop_requested: Callable[[], bool]
    query_client: Callable[[Any], Any]  # Waits for the answer of the client's `on_query`.
    cache: WorkerCache  # It lasts as long as the reservation, and outlasts a fault on another worker.
    idle_cores: int  # Its part of the host's cores that no worker has threads for.

    def threads_for(self, device: str) -> int:
        """Return how many threads the job may use on that device.

        A GPU worker has one thread to keep tasks from sharing the GPU, not for want of cores.
        """
        if device != "cuda":
            return self.threads
        return max(self.threads, min(self.threads + self.idle_cores, _MAX_GPU_FEEDER_THREADS))


@dataclass(frozen=True)
class ClientQuery:
    """A rank's request for an answer from the client's `on_query`, as opposed to a partition's value."""

    query: Any


@dataclass(frozen=True)
class RankJob:
    """One rank's part of a job, as the client sends it."""

    prepared: object  # First, so that a `CallOnUnpack` here runs before the imports that the rest needs.
    fn: Callable[[WorkerContext], Any]
    # One for each input. A task may hold rows, so it is dropped once used.
    shards: Sequence[deque[PartitionTask]]
    persisted: Mapping[Key, int]  # Bytes of the sources on workers. All other sources are in the client.
    group: range  # The ranks that share the inputs.

    def __call__(self, rank: Rank) -> tuple[Any, int]:
        """Call the function. Return its result, and the bytes fetched from other workers."""
        fetcher = _SourceFetcher(rank, self.persisted)
        computer = PartitionComputer(
            (partition for shard in self.shards for partition in shard), fetcher.fetch, fetcher.is_held
        )
        inputs = [_partitions(shard, computer, rank) for shard in self.shards]
        context = WorkerContext(
            comm=rank.join_group(self.group),
            threads=rank.worker.state.nthreads,
            inputs=inputs,
            send=rank.send,
            stop_requested=rank.stop_requested.is_set,
            query_client=lambda query: rank.from_client(ClientQuery(query)),
            cache=rank.cache,
            idle_cores=max(rank.idle_cores, 0),
        )
        return self.fn(context), fetcher.bytes_moved


def call_with_partitions(
    fn: Callable[..., Any], args: Sequence[Any], as_tuples: bool, context: WorkerContext
) -> Any:
    """Call `fn(comm, partitions, *args)` for `Reservation.run`. The input's partitions are tuples."""
    partitions = [tuple(blocks) if as_tuples else blocks[0] for _, blocks in context.inputs[0]]
    with torch_environment(context.comm, get_worker()):
        return fn(context.comm, partitions, *args)


def _partitions(
    shard: deque[PartitionTask], computer: PartitionComputer, rank: Rank
) -> Iterator[tuple[int, Any]]:
    while shard:
        yield shard[0].index, computer.compute(shard.popleft(), rank.comm.raise_if_aborted)


class _SourceFetcher:
    """Fetches the sources of partition tasks, from this worker, another worker or the client."""

    def __init__(self, rank: Rank, persisted: Mapping[Key, int]) -> None:
        self.bytes_moved = 0
        self._rank = rank
        self._persisted = persisted

    def fetch(self, key: Key) -> Any:
        if key not in self._persisted:
            return self._rank.from_client(key)
        return self._rank.wait_on(self._from_cluster(self._rank.worker, key)).pop()

    def is_held(self, key: Key) -> bool:
        """Whether this worker keeps the key in memory anyway.

        Once Dask spills, what the rank kept of its data would stay in memory for the rank alone.
        """
        data = self._rank.worker.data
        return key in data and not getattr(data, "slow", None)

    async def _from_cluster(self, worker: Worker, key: Key) -> list[Any]:
        """Fetch a persisted key. Dask is not told of the copy, so it keeps none.

        The value comes in a list, so that the caller can take out the only reference to it.
        """
        # Dask may drop a replica between the question and the fetch, or not yet know that a worker is dead.
        for attempt in range(_FETCH_ATTEMPTS):
            await asyncio.sleep(attempt / 10)
            if key in worker.data:
                return [worker.data[key]]
            who_has = await worker.scheduler.who_has(keys=[key])
            data, *_ = await gather_from_workers(who_has, rpc=worker.rpc, who=worker.address)
            if key in data:
                self.bytes_moved += self._persisted[key]
                return [data.pop(key)]
        raise PartitionLost(
            f"The persisted partition {key} was lost with its worker before {worker.address} could fetch it."
        )
