"""Persisting a collection evenly over a reservation's workers."""

import inspect
from typing import Any
from uuid import uuid4

import dask
from dask.base import get_name_from_key, replace_name_in_key
from dask.core import flatten
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from dask.utils import key_split
from distributed import Client, Future

from gpuboost.cluster import scope
from gpuboost.cluster.graph import unchanged
from gpuboost.cluster.lease import Lease
from gpuboost.cluster.staging import wait_for_all
from gpuboost.errors import DataError, ReservationError


def spread(lease: Lease, collection: Any) -> Any:
    if not dask.is_dask_collection(collection):
        raise DataError(f"persist takes one Dask collection; got a {type(collection).__name__}.")
    grant = lease.grant
    grant.raise_if_over()
    if grant.share < 1:
        raise ReservationError(
            "A fraction of a GPU serves `train` and `run` only. To persist, reserve a whole one."
        )
    with scope.spreading_over(lease):
        result, futures = _under_new_keys(lease.client, lease.client.persist(collection))
    try:
        if failed := wait_for_all(grant, futures):
            raise DataError(
                f"The partition {failed.key} could not be persisted: what it is made from was cancelled "
                "or lost. Build the collection again."
            )
    except BaseException:
        for future in futures:  # The traceback would keep them, and so their computation, alive.
            future.release()
        raise
    return result


def _under_new_keys(client: Client, persisted: Any) -> tuple[Any, list[Future]]:
    """The old keys may be in memory elsewhere, where their other users want them to stay."""
    keys: list[Key] = list(flatten(persisted.__dask_keys__()))
    rename = {name: f"{key_split(name)}-{uuid4().hex}" for name in set(map(get_name_from_key, keys))}
    sources = {replace_name_in_key(key, rename): key for key in keys}
    copies = {key: Task(key, unchanged, TaskRef(source)) for key, source in sources.items()}
    futures = client.get({**persisted.__dask_graph__(), **copies}, list(copies), sync=False)
    rebuild, args = persisted.__dask_postpersist__()
    # A DataFrame takes whichever keys it is given.
    options = {"rename": rename} if "rename" in inspect.signature(rebuild).parameters else {}
    return rebuild(dict(zip(copies, futures, strict=True)), *args, **options), futures
