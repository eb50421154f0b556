"""Every use of Dask's private interfaces by the fence: on the scheduler, a worker and a client.

Dask has no public way to keep tasks off a worker. Here a worker is paused in the scheduler's mind alone,
which keeps tasks, stolen work and scattered data away, and the few tasks that belong there are let through.
"""

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol
from uuid import uuid4

import dask
import distributed
from dask.typing import Key
from distributed import Client, Future, Scheduler, Worker
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

_EVICT, _EVICTED = "gpuboost-evict", "gpuboost-evicted"
_NOT_STARTED = ("waiting", "ready", "constrained")
_TIMEOUTS = ("idle_timeout", "no_workers_timeout")
_NEEDED = (
    "_create_taskstate_from_graph",
    "_reschedule",
    "decide_worker_non_rootish",
    "handle_worker_status_change",
    "idle_since",
    "is_rootish",
    "send_task_to_worker",
    "transitions",
    "valid_workers",
    "worker_objective",
    "worker_send",
    *_TIMEOUTS,
)

try:
    from distributed.scheduler import decide_worker
    from distributed.shuffle._core import P2PBarrierTask, barrier_key
    from distributed.worker import _worker_cvar
    from distributed.worker_state_machine import FreeKeysEvent
except ImportError as error:
    raise ImportError(
        f"gpuboost does not work with distributed {distributed.__version__}: {error}"
    ) from error


@dataclass(frozen=True)
class Origin:
    """Where a graph was submitted. Plugins see only the annotations of tasks that are new."""

    annotations: Mapping[str, Any] = field(default_factory=dict)
    task: Key | None = None


class Rules(Protocol):
    def homes(self, task: TaskState) -> Collection[WorkerState]:
        """The closed workers to which the task is confined; none for an ordinary task."""

    def placed(self, task: TaskState, worker: WorkerState) -> None:
        """A confined task is on its way to this worker."""

    def evicted(self, ticket: int) -> None:
        """A worker has handed back the tasks that `Gate.evict` asked for."""


class Gate:
    """Closes workers to ordinary tasks."""

    def __init__(self, scheduler: Scheduler, rules: Rules) -> None:
        check_compatible(scheduler)
        self.origin = Origin()  # Of the graph that is arriving.
        self._scheduler = scheduler
        self._rules = rules
        self._closed: dict[str, Status] = {}  # The status that each would otherwise have.
        self._timeouts: dict[str, float | None] = {}
        self._set_status = scheduler.handle_worker_status_change
        _wrap(scheduler, "_create_taskstate_from_graph", self._on_graph)
        _wrap(scheduler, "handle_worker_status_change", self._on_status)
        _wrap(scheduler, "is_rootish", self._is_rootish)
        _wrap(scheduler, "decide_worker_non_rootish", self._decide)
        _wrap(scheduler, "valid_workers", self._valid_workers)
        _wrap(scheduler, "send_task_to_worker", self._send_stolen)
        if shuffles := scheduler.plugins.get("shuffle"):
            _wrap(shuffles, "_calculate_worker_for", self._plan_shuffle)
        scheduler.stream_handlers["worker-status-change"] = scheduler.handle_worker_status_change
        scheduler.stream_handlers[_EVICTED] = self._on_evicted

    def close(self, address: str) -> None:
        worker = self._scheduler.workers.get(address)
        if worker is None or address in self._closed:
            return
        if not self._closed:
            self._suspend_timeouts()
        self._closed[address] = worker.status
        if worker.status in (Status.init, Status.running):
            self._set_status(Status.paused, worker, _stimulus())

    def open(self, address: str) -> None:
        status = self._closed.pop(address, None)
        if status is None:
            return
        self._set_status(status, address, _stimulus())
        if not self._closed:
            self._restore_timeouts()

    def evict(self, address: str, ticket: int) -> bool:
        """Ask a worker to hand back others' tasks that have not started. False if it has none."""
        worker = self._scheduler.workers.get(address)
        keys = [task.key for task in worker.processing if not self._admits(task, address)] if worker else []
        if keys:
            # On the stream that carries the tasks, so that it overtakes none of them.
            self._scheduler.worker_send(address, {"op": _EVICT, "keys": keys, "ticket": ticket})
        return bool(keys)

    def reconsider(self, tasks: Iterable[TaskState]) -> None:
        """Place again those of the tasks that are ready but wait for a worker."""
        stuck = [task for task in tasks if task.state in ("queued", "no-worker")]
        stuck.sort(key=lambda task: task.priority or (), reverse=True)  # The last is placed first.
        self._scheduler.transitions({task.key: "released" for task in stuck}, _stimulus())

    def load(self, address: str) -> float:
        worker = self._scheduler.workers.get(address)
        if worker is None or self._closed.get(address, worker.status) not in (Status.init, Status.running):
            return float("inf")
        return len(worker.processing) / worker.nthreads

    def _admits(self, task: TaskState, address: str) -> bool:
        homes = self._rules.homes(task)
        return any(home.address == address for home in homes) if homes else address not in self._closed

    def _on_graph(self, usual: Callable, **graph: Any) -> Any:
        self.origin = Origin(graph.get("global_annotations") or {}, graph.get("submitting_task"))
        return usual(**graph)

    def _on_status(self, usual: Callable, status: str | Status, worker: Any, stimulus_id: str) -> None:
        address = worker if isinstance(worker, str) else worker.address
        if address in self._closed:
            self._closed[address] = status = Status[status] if isinstance(status, str) else status
            if status == Status.running:  # Its memory has fallen, or its retirement was called off.
                status = Status.paused
        usual(status, worker, stimulus_id)

    def _is_rootish(self, usual: Callable, task: TaskState) -> bool:
        # Root tasks are queued for whichever open worker comes free.
        return usual(task) and not (self._closed and self._rules.homes(task))

    def _decide(self, usual: Callable, task: TaskState) -> WorkerState | None:
        if not self._closed or not (homes := set(self._rules.homes(task))):
            return usual(task)
        worker = decide_worker(task, homes, homes, partial(self._scheduler.worker_objective, task))
        if worker is not None:
            self._rules.placed(task, worker)
        return worker

    def _valid_workers(self, usual: Callable, task: TaskState) -> set[WorkerState] | None:
        # Leaves work stealing without a thief for a confined task.
        homes = self._rules.homes(task) if self._closed else ()
        return set(homes) if homes else usual(task)

    def _send_stolen(self, usual: Callable, worker: str, task: TaskState) -> None:
        # The theft may have been agreed before the thief was closed.
        if self._admits(task, worker):
            usual(worker, task)
        else:
            self._scheduler._reschedule(task.key, stimulus_id=_stimulus())

    def _plan_shuffle(self, usual: Callable, spec: Any) -> dict[Any, str]:
        """A shuffle spreads its output over its barrier's workers, paused or not: show it the right ones."""
        barrier = self._scheduler.tasks[barrier_key(spec.id)]
        own = barrier.worker_restrictions
        homes = {worker.address for worker in self._rules.homes(barrier)}
        barrier.worker_restrictions = homes or set(own or self._scheduler.workers) - set(self._closed) or own
        try:
            return usual(spec)
        finally:
            barrier.worker_restrictions = own

    def _on_evicted(self, keys: Iterable[Key], ticket: int, worker: str) -> None:
        for key in keys:
            if key in self._scheduler.tasks:
                self._scheduler._reschedule(key, worker, stimulus_id=_stimulus())
        self._rules.evicted(ticket)

    def _suspend_timeouts(self) -> None:
        # Ranks are not tasks, so Dask would take a reserved cluster for an idle or an empty one.
        for name in _TIMEOUTS:
            self._timeouts[name] = getattr(self._scheduler, name)
            setattr(self._scheduler, name, None)

    def _restore_timeouts(self) -> None:
        self._scheduler.idle_since = None
        for name, seconds in self._timeouts.items():
            setattr(self._scheduler, name, seconds)


def check_compatible(scheduler: Scheduler) -> None:
    missing = [name for name in _NEEDED if not hasattr(scheduler, name)]
    if "worker-status-change" not in scheduler.stream_handlers:
        missing.append("worker-status-change")
    if "shuffle" in scheduler.plugins and not hasattr(scheduler.plugins["shuffle"], "_calculate_worker_for"):
        missing.append("_calculate_worker_for")
    if missing:
        raise RuntimeError(
            f"gpuboost cannot reserve workers with distributed {distributed.__version__}, whose scheduler "
            f"lacks {', '.join(missing)}. Upgrade dask-gpuboost, or install an earlier distributed."
        )
    if scheduler.validate:
        raise RuntimeError(
            "gpuboost cannot reserve workers while distributed.scheduler.validate is set: "
            "that check rejects tasks on reserved workers. Turn it off."
        )


def is_shuffle_barrier(task: object) -> bool:
    return isinstance(task, P2PBarrierTask)


def is_shuffle_output(task: TaskState) -> bool:
    """Whether a running shuffle has pinned the task to the one worker that has its rows."""
    return "shuffle_original_restrictions" in (task.annotations or ())


def resources_of(worker: Worker) -> Mapping[str, float]:
    return worker.state.total_resources


def bind_thread_to(worker: Worker) -> None:
    """Make `get_worker` work in this thread, as it does in a task."""
    _worker_cvar.set(worker)


def accept_evictions(worker: Worker) -> None:
    """The worker's half of `Gate.evict`. Only it knows which tasks have started."""

    def evict(keys: Iterable[Key], ticket: int) -> None:
        tasks = worker.state.tasks
        unstarted = [key for key in keys if key in tasks and tasks[key].state in _NOT_STARTED]
        worker.handle_stimulus(FreeKeysEvent(keys=unstarted, stimulus_id=_stimulus()))
        worker.batched_send({"op": _EVICTED, "keys": unstarted, "ticket": ticket})

    worker.stream_handlers[_EVICT] = evict


def annotate_submissions(client: Client, annotations: Callable[[], dict[str, Any]]) -> None:
    """Annotate each graph in the thread that submits it.

    `dask.annotate` around user code would outlive its block in the layers built there, and makes
    Dask DataFrames warn.
    """
    submit: Callable = type(client)._graph_to_futures
    weak_client = weakref.ref(client)

    def submit_annotated(*args: Any, **kwargs: Any) -> Any:
        with dask.annotate(**annotations()):
            return submit(weak_client(), *args, **kwargs)

    vars(client)["_graph_to_futures"] = submit_annotated


async def until_done(future: Future) -> None:
    """`distributed.wait` needs a default client, and awaiting a future would fetch its value."""
    if future._state is not None:
        await future._state.wait()


def _wrap(owner: object, name: str, wrapper: Callable) -> None:
    """Route a method through `wrapper`, which gets the original as its first argument."""
    setattr(owner, name, partial(wrapper, getattr(owner, name)))


def _stimulus() -> str:
    return f"gpuboost-{uuid4().hex}"
