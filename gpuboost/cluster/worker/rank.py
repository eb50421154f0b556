"""One rank of one run: the thread on a worker that calls the function, and its messages to the scheduler."""

import asyncio
import concurrent.futures
import gc
import os
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from dask.system import CPU_COUNT
from distributed import Worker
from distributed.comm.addressing import parse_address, unparse_host_port

from gpuboost.cluster.serialize import copy_payload, pack, pack_error, summarize_error, unpack
from gpuboost.collective import Aborted, Communicator, SingleRank
from gpuboost.collective.host import HostTransport
from gpuboost.collective.nccl import CountingNcclCommunicator
from gpuboost.runtime.cuda.fraction import gpu_fraction
from gpuboost.runtime.cuda.sticky_errors import has_sticky_cuda_error
from gpuboost.runtime.tracebacks import clear_traceback_locals, clearing_frames_kept_by_imports
from gpuboost.runtime.worker_cache import WorkerCache
from scheduler_plugins.dask_internals import bind_thread_to
from scheduler_plugins.protocol import Message, Op, RankSpec, message

T = TypeVar("T")
# Ranks that share a process share its environment. The newest rank's values override the others.
_layers: dict[object, Mapping[str, str | None]] = {}
_lock = threading.Lock()
_ORIGINAL = object()


class Rank:
    """A thread that connects to its peers, runs one job and reports the outcome.

    `start`, `handle`, `locate` and `stop` are for the worker's event loop. The other methods are for the
    rank's thread.
    """

    def __init__(
        self, worker: Worker, spec: RankSpec, nccl: CountingNcclCommunicator, cache: WorkerCache
    ) -> None:
        self.worker, self.cache = worker, cache
        self.outbox: asyncio.Queue[Message] = asyncio.Queue()
        self.exited = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._nccl = nccl
        self._host = (
            HostTransport(spec.rank, spec.size, spec.secret, worker.security) if spec.size > 1 else None
        )
        self.comm = Communicator(self._host or SingleRank(), nccl)
        self.comm.preempted = spec.preempted
        idle_on_host = CPU_COUNT - sum(spec.host_threads)
        self.idle_cores = int(idle_on_host * spec.gpu_fraction) // max(len(spec.host_threads), 1)
        self.has_sticky_error = False
        self.stop_requested = threading.Event()
        self._gpu_fraction, self._secret = spec.gpu_fraction, spec.secret
        self._group: Communicator | None = None
        self._group_host: HostTransport | None = None
        self._replies: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._request_lock = threading.Lock()
        self._thread: threading.Thread
        self._stopped: concurrent.futures.Future[str | None] = concurrent.futures.Future()

    def start(self, job: Message) -> None:
        """Start the thread."""
        self._nccl.begin_run()
        self._thread = threading.Thread(target=self._run, args=(job,), name="gpuboost-rank", daemon=True)
        self._thread.start()

    def handle(self, received: Message) -> None:
        """Act on a message from the scheduler."""
        if received["op"] == Op.NOTICE:
            self.comm.preempted = True
        elif received["op"] == Op.FINISH_EARLY:
            self.stop_requested.set()
        elif received["op"] != Op.PEER_RETURNED:
            self._replies.put(received)
        elif self._host:
            host_calls, gpu_calls = received["calls"]
            self._host.peer_returned(received["rank"], host_calls)
            if reason := self._nccl.peer_returned(received["rank"], gpu_calls):
                self.comm.abort(reason)

    def locate(self) -> Message | None:
        """Return the innermost function that the thread is in, outside the standard library."""
        if (innermost := sys._current_frames().get(self._thread.ident or 0)) is None:
            return None
        frames = [
            (f.f_globals.get("__name__", ""), f.f_code, line) for f, line in traceback.walk_stack(innermost)
        ]
        own = [frame for frame in frames if frame[0].partition(".")[0] not in sys.stdlib_module_names]
        if not own:
            return None
        _, code, line = own[0]
        is_in_collective = any(module.startswith("gpuboost.collective.") for module, _, _ in own)
        is_done = code is Rank._run.__code__
        function = f"{code.co_name} ({Path(code.co_filename).name}:{line})"
        return {
            "place": "a collective" if is_in_collective else function,
            "waits_for_peers": is_in_collective or is_done,
        }

    def stop(self, reason: str | None) -> None:
        """Let the thread exit. With a `reason`, abort its collectives first."""
        if reason is not None:
            self.comm.abort(reason)
            if self._group:
                self._group.abort(reason)
        if not self._stopped.done():
            self._stopped.set_result(reason)
            self._replies.put(message(Op.STOP))

    def send(self, value: object) -> None:
        """Send a value to the client's `on_message`, without blocking."""
        self._post(message(Op.MESSAGE, payload=pack(value)))

    def join_group(self, members: range) -> Communicator:
        """Return a communicator of those ranks alone. Every rank calls this once, with its own group."""
        if len(members) == self.comm.size:
            return self.comm
        host, own = None, self.comm.rank - members.start
        if len(members) > 1:
            secret = f"{self._secret}-{members.start}"
            host = self._group_host = HostTransport(own, len(members), secret, self.worker.security)
        self._group = Communicator(host or SingleRank())
        addresses = self.comm.allgather(host.listen(_own_interface(self.worker)) if host else "")
        if host:
            host.connect(addresses[members.start : members.stop])
        return self._group

    def from_client(self, item: object) -> Any:
        """Ask the client for an item's value, and wait for it."""
        return unpack(self._request(message(Op.WANT, item=item)).pop("payload"))

    def wait_on(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the worker's event loop, unless the rank is stopped first."""
        future: concurrent.futures.Future[Any] = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        concurrent.futures.wait([future, self._stopped], return_when=concurrent.futures.FIRST_COMPLETED)
        self.comm.raise_if_aborted()
        return future.result()

    def _run(self, job: Message) -> None:
        try:
            with clearing_frames_kept_by_imports():
                self._post(self._run_job(job))
            # The connections stay open until all is decided, so no peer mistakes this end for a failure.
            if self._stopped.result() is not None:
                gc.collect()  # A traceback's cycles hold device memory, and graphs that block NCCL's abort.
            if self._group:
                self._group.abort("the run has ended")  # This frees its NCCL communicator.
            for host in filter(None, (self._host, self._group_host)):
                host.close()
            self.has_sticky_error = has_sticky_cuda_error()
        finally:
            self._on_loop(self.exited.set)

    def _run_job(self, job: Message) -> Message:
        """Run the job, and return the message that reports its outcome."""
        try:
            bind_thread_to(self.worker)
            self._join_peers()
            with gpu_fraction(self._gpu_fraction):
                payload = pack(self._unpack_job(job)(self))
            self.comm.raise_if_aborted()
        except Aborted as error:
            # A broken connection's error outlives the job, and would keep all its memory.
            clear_traceback_locals(error)
            return message(Op.ABORTED, reason=str(error))
        except BaseException as error:
            outcome = error_message(error)
            clear_traceback_locals(error)
            return outcome
        calls = (self._host.call_counter.calls if self._host else 0, self._nccl.call_counter.calls)
        return message(Op.RETURNED, payload=payload, calls=calls)

    def _unpack_job(self, job: Message) -> Callable[["Rank"], Any]:
        payload = job.pop("payload")
        return unpack(copy_payload(payload) if self.worker.address.startswith("inproc:") else payload)

    def _join_peers(self) -> None:
        if self._host:
            address = self._host.listen(_own_interface(self.worker))
            self._host.connect(self._request(message(Op.LISTENING, address=address))["addresses"])

    def _request(self, request: Message) -> Message:
        with self._request_lock:
            self.comm.raise_if_aborted()
            self._post(request)
            reply = self._replies.get()
            self.comm.raise_if_aborted()
            return reply

    def _post(self, outgoing: Message) -> None:
        self._on_loop(lambda: self.outbox.put_nowait(outgoing))

    def _on_loop(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The worker has closed.
            self._loop.call_soon_threadsafe(callback)


def error_message(error: BaseException) -> Message:
    """Return the RAISED message that reports an exception."""
    return message(
        Op.RAISED,
        payload=pack_error(error),
        text=summarize_error(error),
        sticky_error=has_sticky_cuda_error(),
    )


def host_of(worker: Worker) -> str:
    """Return the address at which other workers reach this one's machine."""
    return "127.0.0.1" if worker.address.startswith("inproc:") else worker.ip


def _own_interface(worker: Worker) -> str:
    scheme, _ = parse_address(worker.address)
    encrypted = scheme in ("tls", "wss") or worker.security.require_encryption
    return f"{'tls' if encrypted else 'tcp'}://{unparse_host_port(host_of(worker))}"


def call_with_comm(fn: Callable[..., T], args: Sequence[Any], rank: Rank) -> T:
    """Call `fn(comm, *args)` for `Reservation.run`, with the environment variables of `torch.distributed`."""
    with torch_environment(rank.comm, rank.worker):
        return fn(rank.comm, *args)


def torch_environment(comm: Communicator, worker: Worker) -> AbstractContextManager[None]:
    """Return a context that sets the variables of `torch.distributed`. Every rank must call this."""
    host, port = comm.broadcast(free_port(host_of(worker)) if comm.rank == 0 else None, 0)
    return _environment_layer(torch_variables(comm.rank, comm.size, host, port))


def torch_variables(rank: int, size: int, host: str, port: int) -> dict[str, str]:
    """Return the variables that torchrun would set if each worker were a node with one GPU."""
    variables = {
        **dict.fromkeys(("RANK", "GROUP_RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        "LOCAL_RANK": 0,  # Every worker sees its own GPU as device 0.
        "LOCAL_WORLD_SIZE": 1,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
    }
    return {name: str(value) for name, value in variables.items()}


def free_port(host: str) -> tuple[str, int]:
    """Return the host, and a port that is free on it."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return host, probe.getsockname()[1]


@contextmanager
def _environment_layer(variables: Mapping[str, str]) -> Iterator[None]:
    layer = object()
    with _lock:
        _layers.setdefault(_ORIGINAL, {name: os.environ.get(name) for name in variables})
        _layers[layer] = variables
        _apply_newest_layer()
    try:
        yield
    finally:
        with _lock:
            del _layers[layer]
            _apply_newest_layer()
            if len(_layers) == 1:
                _layers.clear()


def _apply_newest_layer() -> None:
    for name, value in next(reversed(_layers.values())).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
