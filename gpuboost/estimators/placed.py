"""Where an estimator trains, and what becomes of its client when it is cloned, copied or pickled."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, Self

import dask
from distributed import Client, get_client
from sklearn.base import BaseEstimator

from gpuboost.cluster import Reservation, enclosing_reservation
from gpuboost.cluster.client.async_api import is_asynchronous
from gpuboost.cluster.client.submitted import current_job
from gpuboost.data import Dataset
from gpuboost.errors import ReservationError
from gpuboost.training.executor_spec import ExecutorSpec, JobWorkers


def _current_client() -> Client | None:
    with suppress(ValueError):  # This process has none.
        return get_client()
    return None


@dataclass(frozen=True)
class LeftBehind:
    """The placeholder for the client or reservation of an estimator that was pickled.

    Users' pickles name this class, so it must keep its name and its module.
    """

    scheduler: str | None  # The address of a client's.

    def find_again(self) -> Client | Reservation:
        """Return a submitted job's reservation, or the current client if it has the same scheduler.

        It raises otherwise. No connection is opened to the stored address, which may now be another's.
        """
        if current_job.files and (reservation := enclosing_reservation()):
            return reservation
        client = _current_client()
        if client and client.scheduler and client.scheduler.address == self.scheduler:
            return client
        raise ReservationError(
            "This estimator was pickled, and its client or reservation stayed behind. To fit it, call "
            "`set_params(client=...)`, with None for this process. If `n_jobs` sent it here, use "
            '`joblib.parallel_config(backend="threading")`.'
        )


@dataclass(frozen=True)
class _SharedClient:
    """A client in an estimator's state: copies share it, and a pickle holds a `LeftBehind` instead."""

    client: Client | Reservation

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        scheduler = getattr(self.client, "scheduler", None)
        return LeftBehind, (scheduler and scheduler.address,)


@dataclass(kw_only=True, eq=False, repr=False)
class ClusterEstimator(BaseEstimator):
    """The base of the estimators and searches, with the parameters that say where they train.

    Subclasses are dataclasses too, so each field is a parameter of the constructor.
    """

    client: Client | Reservation | LeftBehind | None = None
    n_gpus: JobWorkers | float | None = None
    n_workers: JobWorkers | None = None
    elastic: bool = False
    request: Mapping[str, Any] | None = None

    def _placement(self, data: Dataset) -> dict[str, Any]:
        """Return the keywords of `train` that say where to train on `data`."""
        client = self.client.find_again() if isinstance(self.client, LeftBehind) else self.client
        if client is None and dask.is_dask_collection(data.source):
            asks_for_workers = bool(self.n_gpus or self.n_workers or self.elastic or self.request)
            client = (None if asks_for_workers else enclosing_reservation()) or _current_client()
        if is_asynchronous(client):
            raise TypeError("An estimator needs a blocking client. With this one, use `await train(...)`.")
        if not isinstance(self.request, Mapping | None):
            raise TypeError(f"request must be a dict of `reserve`'s keywords; got {self.request!r}.")
        size = {"n_gpus": self.n_gpus, "n_workers": self.n_workers, "elastic": self.elastic}
        return {"client": client, **size, **(self.request or {})}

    def _executor_spec(self, called: Callable[..., Any], data: Dataset) -> ExecutorSpec:
        request = self._placement(data)
        client, n_gpus, n_workers, elastic = map(request.pop, ("client", "n_gpus", "n_workers", "elastic"))
        return ExecutorSpec.for_call(called, client, n_gpus, n_workers, elastic, request)

    def __sklearn_clone__(self) -> Self:
        without_client = copy.copy(self)
        without_client.client = None
        clone = BaseEstimator.__sklearn_clone__(without_client)
        clone.client = self.client
        return clone

    def __getstate__(self) -> dict[str, Any]:
        client = _SharedClient(self.client) if isinstance(self.client, Client | Reservation) else self.client
        return {**super().__getstate__(), "client": client}

    def __setstate__(self, state: dict[str, Any]) -> None:
        client = state["client"]
        super().__setstate__(
            {**state, "client": client.client if isinstance(client, _SharedClient) else client}
        )


CLUSTER_PARAMS = tuple(field.name for field in fields(ClusterEstimator))
