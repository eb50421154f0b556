"""A worker's tasks and threads."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from dask.typing import Key
from distributed import Worker, secede
from distributed.threadpoolexecutor import thread_state as pool_state
from distributed.utils import thread_state
from distributed.worker import _worker_cvar
from distributed.worker_state_machine import FreeKeysEvent

from scheduler_plugins.internals.hooks import EVICT, EVICTED, INSPECT, INSPECTED, stimulus

_NOT_STARTED = ("waiting", "ready", "constrained")


def resources_of(worker: Worker) -> Mapping[str, float]:
    return worker.state.total_resources


def bind_thread_to(worker: Worker) -> None:
    """Make `get_worker` work in this thread, as it does in a task."""
    _worker_cvar.set(worker)


def current_task() -> Key | None:
    return getattr(thread_state, "key", None)


def leave_thread_pool() -> None:
    """If this thread runs a task, let its worker start another in its place."""
    if current_task() is not None and hasattr(pool_state, "executor"):
        with suppress(KeyError):  # It has left already.
            secede()


def accept_evictions(worker: Worker) -> None:
    """The worker's half of `Gate.evict` and `Tasks.abandoned`. Only it knows what its threads do."""

    def evict(keys: Iterable[Key], ticket: int | None) -> None:
        tasks = worker.state.tasks
        unstarted = [key for key in keys if key in tasks and tasks[key].state in _NOT_STARTED]
        worker.handle_stimulus(FreeKeysEvent(keys=unstarted, stimulus_id=stimulus()))
        worker.batched_send({"op": EVICTED, "keys": unstarted, "ticket": ticket})

    def inspect(start: int, stop: int, seceded: bool, ticket: int) -> None:
        # A cancelled task stays in these sets until its thread returns.
        running = worker.state.all_running_tasks if seceded else worker.state.executing
        keys = [task.key for task in running if start <= task.run_id < stop]
        worker.batched_send({"op": INSPECTED, "keys": keys, "ticket": ticket})

    worker.stream_handlers.update({EVICT: evict, INSPECT: inspect})
