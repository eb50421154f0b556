"""The arguments that say where a job runs: checking them, and opening the executor that they ask for."""

import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from numbers import Integral
from typing import Any, Literal, TypeAlias

from distributed import Client

from gpuboost.cluster import Reservation, WorkerCount, elastic_range_of, holds_gpus, reserve, reserve_for_job
from gpuboost.cluster.client.survey import client_of
from gpuboost.errors import ReservationError
from gpuboost.training.auto_size import AutoSize
from gpuboost.training.executor import (
    ClusterExecutor,
    Executor,
    LocalExecutor,
    device_in_process,
    device_on_workers,
)
from gpuboost.training.inputs import Inputs
from gpuboost.training.progress import Progress
from gpuboost.training.size_choice import Demand, SizeChooser
from gpuboost.validation import boolean

JobWorkers: TypeAlias = WorkerCount | Literal["auto"]

AUTO = "auto"
# What `submit` stores in place of "auto": the job is granted a range, and keeps as much of it as pays.
AUTO_WITHIN_GRANT = "auto, within the grant"
_MAX_EXPECTED_RANKS = 4096
_AUTO_EXPECTED_RANKS = 2  # Data that is split at all can be split again for any number.


@dataclass(frozen=True, kw_only=True)
class ExecutorSpec:
    """Where a caller has asked a job to run: the arguments that `train` shares with `reserve`."""

    client: Client | Reservation | None
    n_gpus: Any
    n_workers: Any
    elastic: bool
    request: Mapping[str, Any]  # The other keywords of `reserve`.

    @classmethod
    def for_call(
        cls,
        called: Callable[..., Any],
        client: Any,
        n_gpus: Any,
        n_workers: Any,
        elastic: Any,
        request: Mapping[str, Any],
    ) -> "ExecutorSpec":
        """Check a public function's arguments. Errors name the function that was `called`."""
        if not isinstance(client, Client | Reservation | None):
            raise TypeError(f"client must be a Client, a Reservation or None; got a {type(client).__name__}.")
        require_known_keywords(called, request)
        elastic = boolean("elastic", elastic)
        spec = cls(client=client, n_gpus=n_gpus, n_workers=n_workers, elastic=elastic, request=request)
        if not isinstance(client, Client) and (unused := spec._first_reserving_argument()):
            raise ReservationError(
                f"{called.__name__} got `{unused}=`, which it cannot use here: "
                "it reserves only through a Client."
            )
        spec._check_size()
        return spec

    @property
    def is_auto(self) -> bool:
        """Whether gpuboost chooses the number of workers."""
        return any(isinstance(count, str) for count in (self.n_gpus, self.n_workers))

    @contextmanager
    def open(
        self, inputs: Inputs, demand: Demand, device: str | None, progress: Progress
    ) -> Iterator[Executor]:
        """Open the executor. With a `Client`, that reserves workers near the data until the block ends."""
        with ExitStack() as cleanup:
            if self.client is None:
                yield cleanup.enter_context(closing(self._local(inputs, device)))
                return
            start, reservation, auto = time.perf_counter(), self.client, None
            reserve = partial(self._reserve, inputs, progress)
            if self.is_auto:
                chooser = self.chooser(device)
                auto = cleanup.enter_context(closing(AutoSize(chooser, demand, inputs, progress.on_wait)))
                if isinstance(reservation, Client):
                    auto.acquire(reserve, self.elastic)
                else:
                    auto.settle(reservation)
                reservation = auto.reservation
            elif isinstance(reservation, Client):
                reservation = cleanup.enter_context(reserve())
            waited = 0.0 if reservation is self.client else time.perf_counter() - start
            device = device_on_workers(device, holds_gpus(reservation))
            executor = ClusterExecutor(reservation, inputs, device, progress, auto)
            executor.retries.seconds_waited = waited
            yield executor

    def chooser(self, device: str | None) -> SizeChooser:
        """Return what chooses the size for "auto", given the parameter `device`."""
        assert self.client is not None
        wants_gpus = self.n_gpus is not None
        return SizeChooser(
            client_of(self.client), self.request, wants_gpus, device_on_workers(device, wants_gpus)
        )

    def check_keep_data(self, keep_data: Any) -> bool:
        """Return the argument `keep_data`, or raise if there are no workers that would keep it."""
        if boolean("keep_data", keep_data) and not isinstance(self.client, Reservation):
            raise ReservationError(
                "keep_data needs workers that stay. Call this with the Reservation that `reserve` returns."
            )
        return bool(keep_data)

    @property
    def expected_ranks(self) -> int:
        """A hint for partitioning the data. The scheduler judges the request itself."""
        if self.client and self.is_auto:
            return _AUTO_EXPECTED_RANKS
        if isinstance(self.client, Reservation):
            most = (elastic_range_of(self.client) or (1, 1))[1]
            return max(len(self.client.workers), min(most, _MAX_EXPECTED_RANKS))
        named, count = self.request.get("workers"), self.n_gpus or self.n_workers
        count = count[-1] if isinstance(count, list | tuple) and count else count
        count = count or (len(named) if isinstance(named, list | tuple | set) else 1)
        is_gang = isinstance(count, Integral) and int(count) > 1 and self.client
        return min(int(count), _MAX_EXPECTED_RANKS) if is_gang else 1

    def _first_reserving_argument(self) -> str | None:
        counts = {"n_gpus": self.n_gpus, "n_workers": self.n_workers} if self.client else {}
        given = [name for name, count in counts.items() if count and count != AUTO_WITHIN_GRANT]
        return next(iter([*self.request, *given, *(["elastic"] if self.elastic else [])]), None)

    def _check_size(self) -> None:
        counts = {"n_gpus": self.n_gpus, "n_workers": self.n_workers}
        for name, count in counts.items():
            if isinstance(count, str) and count not in (AUTO, AUTO_WITHIN_GRANT):
                raise ReservationError(
                    f'{name} must be a number, a range (min, max) or "auto"; got {count!r}.'
                )
        if self.is_auto and self.n_gpus is not None and self.n_workers is not None:
            raise ReservationError("Pass n_gpus or n_workers, not both.")
        if self.elastic and not any(isinstance(count, str | tuple | list) for count in counts.values()):
            name = "n_workers" if self.n_workers else "n_gpus"
            raise ReservationError(
                f'elastic=True needs a range of workers, such as {name}=(1, 4), or "auto".'
            )

    def _local(self, inputs: Inputs, device: str | None) -> LocalExecutor:
        if not self.is_auto:
            return LocalExecutor(inputs, device_in_process(device, self.n_gpus, self.n_workers))
        executor = LocalExecutor(inputs, device_in_process(device, None, self.n_workers and 1))
        executor.sizing = "Chose this process, as there is no client."
        return executor

    def _reserve(
        self, inputs: Inputs, progress: Progress, count: tuple[int, int] | None = None, /, **changes: Any
    ) -> Reservation:
        assert isinstance(self.client, Client)
        progress.set_phase("waiting for workers")
        n_gpus, n_workers = (count if count and given else given for given in (self.n_gpus, self.n_workers))
        return reserve_for_job(
            self.client,
            n_gpus,
            n_workers,
            near=inputs.partitions,
            resumes=True,
            on_wait=progress.on_wait,
            elastic=self.elastic,
            **{**self.request, **changes},
        )


def require_known_keywords(called: Callable[..., Any], request: Mapping[str, Any]) -> None:
    """Raise for a keyword that neither the function nor `reserve` takes."""
    if not request:
        return
    known = [*inspect.signature(called).parameters, *inspect.signature(reserve).parameters]
    for name in request:
        if name in known:
            continue
        hints = [f" Did you mean {nearest!r}?" for nearest in get_close_matches(name, known, 1, 0.75)]
        if name in ("filters", "storage_options"):
            hints = [f" Pass `Dataset(path, {name}=...)`."]
        raise TypeError(f"{called.__name__} takes no keyword {name!r}.{''.join(hints)}")
