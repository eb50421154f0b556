"""A job's input, cut into pieces that can be made or fetched one at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from dask.task_spec import Task
from dask.typing import Key
from distributed import Future, default_client

from gpuboost.cluster.graph import Graph, Maker


@dataclass(frozen=True, eq=False, repr=False)
class Partitions:
    graph: Graph
    # The graph's sources: pieces in this process, and persisted data, which the futures keep alive.
    values: Mapping[Key, Any] = field(default_factory=dict)
    futures: Mapping[Key, Future] = field(default_factory=dict)
    # Builds the same partitions without P2P shuffles, which need a cluster.
    without_p2p: "Callable[[], Partitions] | None" = None
    # Each partition's rank, if they were cut for the ranks.
    homes: Sequence[int] | None = None

    def __len__(self) -> int:
        return len(self.graph.outputs)

    def local(self) -> Iterator[tuple[int, Any]]:
        """Compute the partitions in this process, one at a time, as (index, value)."""
        source = self.without_p2p() if self.without_p2p and self.graph.has_p2p_shuffle else self
        recipes = source.graph.recipes(share_steps=True)
        maker = Maker(recipes, source._fetch)
        return ((recipe.index, maker.make(recipe)) for recipe in recipes)

    def _fetch(self, key: Key) -> Any:
        if key in self.values:
            return self.values[key]
        return (self.futures.get(key) or Future(key, default_client())).result()


def partitions_from_calls(calls: Sequence[Callable[[], Any]]) -> Partitions:
    """Each picklable call makes one partition, on its rank."""
    keys = fresh_keys(len(calls))
    return Partitions(Graph({key: Task(key, call) for key, call in zip(keys, calls, strict=True)}, keys))


def partitions_from_values(values: Sequence[Any]) -> Partitions:
    """Each value is one partition, sent to its rank when the rank asks for it."""
    keys = fresh_keys(len(values))
    return Partitions(Graph({}, keys), values=dict(zip(keys, values, strict=True)))


def fresh_keys(count: int) -> list[Key]:
    name = f"gpuboost-partition-{uuid4().hex}"
    return [(name, index) for index in range(count)]
